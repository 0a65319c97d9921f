# SPDX-License-Identifier: MIT OR Apache-2.0
"""Answers SQL over HTTPS, from a database that its host cannot read."""

import hmac
import json
import os
import sqlite3
import ssl
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

ADDRESS = ("127.0.0.1", 8443)
MAX_QUERY = 1 << 16

# The owner has delivered the token, and the key that opens data/.
authorization = f"Bearer {os.environ['TOKEN']}".encode()
database = sqlite3.connect("data/patients.db", isolation_level=None)
# TLS ends inside the enclave, since the host sees all that passes through a socket.
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("data/tls.crt", "data/tls.key")


class Handler(BaseHTTPRequestHandler):
    """Takes one statement for each POST."""

    timeout = 10

    def do_POST(self) -> None:
        given = self.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(given, authorization):
            return self.answer(HTTPStatus.UNAUTHORIZED, "the token is wrong")
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_QUERY:
            return self.answer(HTTPStatus.BAD_REQUEST, f"send at most {MAX_QUERY} bytes")
        try:
            rows = database.execute(self.rfile.read(int(length)).decode()).fetchall()
        except (sqlite3.Error, UnicodeError) as error:
            return self.answer(HTTPStatus.BAD_REQUEST, str(error))
        return self.answer(HTTPStatus.OK, rows)

    def answer(self, status: HTTPStatus, value: object) -> None:
        body = json.dumps(value, default=bytes.hex).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """The host reads stderr, so requests are not logged."""


class Server(TCPServer):
    """Serves one connection at a time."""

    allow_reuse_address = True

    def handle_error(self, *_: object) -> None:
        """A traceback could quote a request."""


with Server(ADDRESS, Handler) as server:
    # The handshake then happens at the first read, under the handler's timeout.
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    print("The service is ready", flush=True)
    server.serve_forever()
