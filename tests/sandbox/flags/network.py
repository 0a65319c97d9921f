"""Runs a command on a small network of its own. Start it in new mount and network namespaces.

The network has only loopback. Its files are in ../network:

    zone      lines of "NAME ADDRESS", read for each query
    queries   each name that a name server was asked for
    requests  the host of each request that a web server got
    cert.pem  the web servers' certificate
    www/      files to serve; any other path gives "HOST at ADDRESS"

Name servers are at 127.0.0.53, which /etc/resolv.conf names, and at 127.0.0.54:5353. Every
address has HTTP on 80 and 8080 and HTTPS on 443, and 127.0.0.2 echoes UDP on 7 and 443. Port 22 sends
a greeting, and then the count of the bytes that it got.
"""

import fcntl
import http.server
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
from pathlib import Path

FOLDER = Path("../network").absolute()
ZONE = """\
a.test 127.0.0.2
b.test 127.0.0.2
x.a.test 127.0.0.2
far.test 127.0.0.3
packages.example.org 127.0.0.3
"""
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
HEADER_SIZE, TYPE_A, NO_ERROR, NO_NAME = 12, 1, 0x8180, 0x8183


def note(file: str, line: str) -> None:
    with open(FOLDER / file, "a") as log:
        log.write(line + "\n")


class Names(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        query, server = self.request
        labels, at = [], HEADER_SIZE
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += 1 + query[at]
        name, (kind,) = ".".join(labels), struct.unpack_from("!H", query, at + 1)
        note("queries", name)
        zone = dict(line.split() for line in (FOLDER / "zone").read_text().splitlines())
        record = b""
        if name in zone and kind == TYPE_A:
            record = struct.pack("!HHHIH", 0xC000 | HEADER_SIZE, TYPE_A, 1, 1, 4)
            record += socket.inet_aton(zone[name])
        flags = NO_ERROR if name in zone else NO_NAME
        header = query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0)
        server.sendto(header + query[HEADER_SIZE : at + 5] + record, self.client_address)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        host = self.headers.get("Host", "").split(":")[0]
        note("requests", host)
        file = FOLDER / "www" / self.path.lstrip("/")
        place = f"{host} at {self.connection.getsockname()[0]}\n"
        body = file.read_bytes() if file.is_file() else place.encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self) -> None:
        self.send_error(404)

    def log_message(self, *_: object) -> None:
        pass


class Count(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        self.wfile.write(b"hello\n")
        self.wfile.write(b"%d\n" % len(self.rfile.read()))


class Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        datagram, server = self.request
        server.sendto(datagram, self.client_address)


class Tcp(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def handle_error(self, *_: object) -> None:
        """The relay resets the connections that it refuses."""


def tls_context() -> ssl.SSLContext:
    names = ",".join(f"DNS:{line.split()[0]}" for line in ZONE.splitlines())
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    words = [*command.split(), "-addext", f"subjectAltName={names}"]
    subprocess.run(words, cwd=FOLDER, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(FOLDER / "cert.pem", FOLDER / "key.pem")
    return context


def set_up() -> None:
    if [name for _, name in socket.if_nameindex() if name != "lo" and has_route(name)]:
        sys.exit("this is not a network namespace of its own")
    fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    FOLDER.mkdir(exist_ok=True)
    for name, text in ("zone", ZONE), ("queries", ""), ("requests", ""):
        (FOLDER / name).write_text(text)
    for name, text in (
        ("resolv.conf", "nameserver 127.0.0.53\nsearch corp.test\n"),
        ("hosts", "127.0.0.1 localhost\n127.0.0.2 listed.test\n"),
        ("nsswitch.conf", "hosts: files dns\n"),
    ):
        (FOLDER / name).write_text(text)
        subprocess.run(["mount", "--bind", FOLDER / name, f"/etc/{name}"], check=True)


def has_route(interface: str) -> bool:
    return f"\n{interface}\t" in Path("/proc/net/route").read_text()


def main() -> None:
    set_up()
    secure = Tcp(("", 443), Web)
    secure.socket = tls_context().wrap_socket(
        secure.socket, server_side=True, do_handshake_on_connect=False
    )
    servers = [secure, Tcp(("", 80), Web), Tcp(("", 8080), Web), Tcp(("", 22), Count)]
    servers += [socketserver.UDPServer(at, Names) for at in (("127.0.0.53", 53), ("127.0.0.54", 5353))]
    servers += [socketserver.UDPServer(("127.0.0.2", port), Echo) for port in (7, 443)]
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    os._exit(subprocess.run(sys.argv[1:], check=False).returncode)


main()
