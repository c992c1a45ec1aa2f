"""Servers for a guest: 8001 on every address, 8002 on loopback alone, and 8003 with TLS."""

import socketserver
import ssl
import threading
from http.server import BaseHTTPRequestHandler


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.headers["Upgrade"] == "websocket":
            self.wfile.write(
                b"HTTP/1.1 101 Switching Protocols\r\n"
                b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
            )
            while data := self.rfile.read1():
                self.wfile.write(data)
            self.close_connection = True
        elif self.path == "/endless":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
            threading.Event().wait()
        else:
            body = f"{self.path}\n{self.headers}".lower().encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


addresses = [("", 8001), ("127.0.0.1", 8002), ("", 8003)]
servers = [socketserver.ThreadingTCPServer(address, Handler) for address in addresses]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("site.crt", "site.key")
servers[2].socket = tls.wrap_socket(servers[2].socket, server_side=True)
for server in servers:
    threading.Thread(target=server.serve_forever).start()
print("ready", flush=True)
threading.Event().wait()
