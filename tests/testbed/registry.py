"""A stand-in for Confluent's schema registry, over TLS and with a password.

Confluent's own serializers can register with it. As there, each context numbers its schemas from 1.
"""

import json
import ssl
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from uuid import uuid4

from testbed.certificates import make_certificates
from testbed.host import LOOPBACK

Entry = dict[str, Any]
USER, PASSWORD = "key", "dummy/secret"


def _split(subject: str) -> tuple[str, str]:
    """A subject's context, as `:.NAME:` or empty, and its own name."""
    at = subject.index(":", 2) + 1 if subject.startswith(":.") else 0
    return subject[:at], subject[at:]


class Registry(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        certificates = make_certificates(folder)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificates.server_cert, certificates.server_key)
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.entries: list[Entry] = []
        #: A status to answer with, or "hang up".
        self.outage: int | str | None = None
        #: Judges a request's headers, in the place of the user and password.
        self.admits: Callable[[Message], bool] | None = None
        self.requests: list[tuple[int | str | None, str]] = []
        url, ca = f"https://{LOOPBACK}:{self.server_port}/api/", str(certificates.ca)
        #: For a format's table in Forebay's config, and for Confluent's client.
        self.settings = {
            "registry": url,
            "username": USER,
            "password": PASSWORD,
            "tls": {"ca_file": ca},
        }
        self.client_config = {
            "url": url,
            "basic.auth.user.info": f"{USER}:{PASSWORD}",
            "ssl.ca.location": ca,
        }

    def add(self, subject: str, schema: object, **more: object) -> Entry:
        """Register a schema, as text or as JSON, unless the subject has it."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        versions = [it for it in self.entries if it["subject"] == subject]
        for entry in versions:
            if entry["schema"] == text:
                return entry
        context = [it for it in self.entries if _split(it["subject"])[0] == _split(subject)[0]]
        numbers = {"id": len(context) + 1, "version": len(versions) + 1, "guid": str(uuid4())}
        self.entries.append({"subject": subject, "schema": text} | numbers | more)
        return self.entries[-1]

    def find(self, path: list[str], subject: str) -> Entry | None:
        match path:
            case ["schemas", "ids", number]:
                found = [it for it in self.entries if str(it["id"]) == number]
                context, name = _split(subject)
                in_context = [it for it in found if _split(it["subject"])[0] == context]
                by_subject = [it for it in found if _split(it["subject"])[1] == name]
                found = in_context if context else by_subject or in_context
            case ["schemas", "guids", guid]:
                found = [it for it in self.entries if it["guid"] == guid]
            case ["subjects", name, "versions", version]:
                found = [it for it in reversed(self.entries) if it["subject"] == name]
                found = [it for it in found if version in ("latest", str(it["version"]))]
            case _:
                found = []
        return found[0] if found else None


class _Handler(BaseHTTPRequestHandler):
    server: Registry

    def do_GET(self) -> None:
        url, outage = urlsplit(self.path), self.server.outage
        self.server.requests.append((outage, url.path))
        path = [unquote(part) for part in url.path.split("/") if part][1:]
        login = b64encode(f"{USER}:{PASSWORD}".encode()).decode()

        def has_login(headers: Message) -> bool:
            return headers["Authorization"] == f"Basic {login}"

        if isinstance(outage, int):
            self._answer(outage, "<html>")
        elif outage:
            return
        elif not (self.server.admits or has_login)(self.headers):
            self._answer(401, {"error_code": 401})
        elif self.command == "POST":
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self._answer(200, self.server.add(path[1], **sent))
        elif entry := self.server.find(path, parse_qs(url.query).get("subject", [""])[0]):
            self._answer(200, entry)
        else:
            self._answer(404, {"error_code": 40403, "message": "not found"})

    def do_POST(self) -> None:
        self.do_GET()

    def _answer(self, status: int, reply: object) -> None:
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def running(folder: Path) -> Iterator[Registry]:
    with Registry(folder) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
