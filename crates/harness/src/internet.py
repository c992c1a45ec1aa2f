"""The servers of a test's internet: DNS, and HTTP and HTTPS that echo a request's headers."""

import socket
import socketserver
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote

ANSWER = b"\xc0\x0c\0\x01\0\x01\0\0\0\0\0\x04" + socket.inet_aton("198.51.100.7")
SERVER_FAILURE = 2
KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
PREPARATION = [
    "ip link set lo up",
    "ip address add 198.51.100.1/24 dev lo",
    "ip address add 10.99.0.1/24 dev lo",
    f"openssl req -x509 {KEY} -subj /CN=authority -keyout ca.key -out ca.crt",
    (
        f"openssl req -x509 {KEY} -subj /CN=site -keyout site.key -out site.crt"
        " -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
        " -addext subjectAltName=DNS:api.example.test,IP:198.51.100.7"
    ),
]


class Echo(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body, status = f"from {self.client_address[0]}\n{self.headers}".encode(), 200
        if self.path.startswith("/files/"):
            file = Path(unquote(self.path.removeprefix("/files/")))
            body, status = (file.read_bytes(), 200) if file.exists() else (b"", 404)
        self.send_response_only(302 if self.path.startswith("/moved/") else status)
        self.send_header("Location", self.path.replace("/moved/", "/files/"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def resolve(resolver: socket.socket) -> None:
    while True:
        query, client = resolver.recvfrom(512)
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        with open("queries", "a") as log:
            print(".".join(labels), file=log)
        failure = SERVER_FAILURE if labels == ["broken", "test"] else 0
        answers = int(query[at + 1 : at + 3] == b"\0\x01" and not failure)
        header = query[:2] + bytes([0x81, 0x80 | failure, 0, 1, 0, answers, 0, 0, 0, 0])
        resolver.sendto(header + query[12 : at + 5] + ANSWER * answers, client)


def main() -> None:
    for command in PREPARATION:
        subprocess.run(command.split(), check=True, capture_output=True)
    plain, secure = (socketserver.ThreadingTCPServer(("", port), Echo) for port in (80, 443))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("site.crt", "site.key")
    secure.socket = tls.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
    for server in (plain, secure):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.bind(("198.51.100.53", 53))
    print("ready", flush=True)
    resolve(resolver)


main()
