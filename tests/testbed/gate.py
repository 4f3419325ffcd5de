"""An HTTP server that lets in only an issuer's tokens, alone or in front of another server."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

from testbed.host import LOOPBACK
from testbed.issuer import Issuer


class Gate(ThreadingHTTPServer):
    def __init__(self, issuer: Issuer) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.issuer, self.url = issuer, f"http://{LOOPBACK}:{self.server_port}"
        #: The URL to pass requests on to. Without one, each gets `reply`.
        self.upstream, self.reply = "", b""
        self.revoked: set[str] = set()
        self.refusal_status = 401
        #: The token and the body of each request that was let in.
        self.admitted: list[tuple[str, bytes]] = []


class _Handler(BaseHTTPRequestHandler):
    server: Gate

    def do_GET(self) -> None:
        gate, token = self.server, self.headers.get("Authorization", "").removeprefix("Bearer ")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if token in gate.revoked or not gate.issuer.claims(token):
            # As careless servers do, it echoes the token.
            refusal = {"error": {"message": f"no use for {token}"}}
            self._answer(gate.refusal_status, json.dumps(refusal).encode())
            return
        gate.admitted.append((token, body))
        if not gate.upstream:
            self._answer(200, gate.reply)
            return
        with closing(HTTPConnection(urlsplit(gate.upstream).netloc)) as upstream:
            upstream.request(self.command, self.path, body, {"Content-Type": "application/json"})
            reply = upstream.getresponse()
            self._answer(reply.status, reply.read())

    def do_POST(self) -> None:
        self.do_GET()

    def _answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def running(issuer: Issuer) -> Iterator[Gate]:
    with Gate(issuer) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
