"""Runs a command for which every name under a domain is one address, and no other name exists.

Usage: wildcard_dns.py DOMAIN ADDRESS COMMAND...

It needs root, and a network namespace whose port 53 is free.
"""

import socket
import subprocess
import sys
import tempfile
import threading

RESOLVER = "127.0.0.1"
TYPE_A = b"\0\x01"
NO_SUCH_NAME = 3
# The name is a pointer to the question's.
ANSWER = b"\xc0\x0c" + TYPE_A + b"\0\x01\0\0\0\x3c\0\x04"


def reply(query: bytes, domain: str, address: str) -> bytes:
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode().lower())
        at += 1 + length
    known = ".".join(labels).endswith(f".{domain}")
    answers = int(known and query[at + 1 : at + 3] == TYPE_A)
    status = 0 if known else NO_SUCH_NAME
    header = query[:2] + bytes([0x81, 0x80 | status, 0, 1, 0, answers, 0, 0, 0, 0])
    return header + query[12 : at + 5] + (ANSWER + socket.inet_aton(address)) * answers


def serve(resolver: socket.socket, domain: str, address: str) -> None:
    while True:
        query, client = resolver.recvfrom(512)
        resolver.sendto(reply(query, domain, address), client)


def main(domain: str, address: str, *command: str) -> int:
    resolver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    resolver.bind((RESOLVER, 53))
    threading.Thread(target=serve, args=(resolver, domain, address), daemon=True).start()
    with tempfile.NamedTemporaryFile("w") as settings:
        print("nameserver", RESOLVER, file=settings, flush=True)
        script = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
        return subprocess.call(["unshare", "--mount", "sh", "-c", script, settings.name, *command])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
