"""A node's server, and a client that checks each reply against the OpenAPI document."""

import http.client
import json
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from testbed.forebay import Forebay, Json, Running
from testbed.host import LOOPBACK, free_port
from testbed.waiting import PATIENCE_S, wait_until

TOKEN = "server-token-456"


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class Api:
    def __init__(self, forebay: Forebay, tls: ssl.SSLContext | None = None) -> None:
        self.forebay, self.tls = forebay, tls
        self.port, self.token = free_port(), TOKEN

    def configure(self, server: Json | None = None, **tables: object) -> None:
        """Write the config. A key of `server` that is None is left out."""
        keys = {"listen": f"{LOOPBACK}:{self.port}", "token": TOKEN} | (server or {})
        self.forebay.config("", server={k: v for k, v in keys.items() if v is not None}, **tables)

    def start(self, *args: str) -> Running:
        running = self.forebay.start(*args)

        def ready() -> bool:
            running.assert_alive()
            return self.is_ready()

        wait_until(ready, "the server to be ready")
        return running

    def is_ready(self) -> bool:
        try:
            return self.send("GET", "/readyz").status == 200
        except ConnectionError:
            return False

    def send(
        self, method: str, path: str, headers: Mapping[str, str] | None = None, body: Any = None
    ) -> Reply:
        """One request, with no token unless `headers` has it."""
        connection = (
            http.client.HTTPSConnection(LOOPBACK, self.port, timeout=PATIENCE_S, context=self.tls)
            if self.tls
            else http.client.HTTPConnection(LOOPBACK, self.port, timeout=PATIENCE_S)
        )
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    @cached_property
    def document(self) -> Json:
        document: Json = json.loads(
            self.send("GET", "/api/v1/openapi.json", bearer(self.token)).body
        )
        return document

    def operations(self) -> list[tuple[str, str]]:
        """Each documented method and path, the latter with its `{placeholders}`."""
        paths = self.document["paths"].items()
        return [(method.upper(), path) for path, methods in paths for method in methods]

    def call(
        self, method: str, path: str, body: Any = None, expect: int = 200, **query: Any
    ) -> Any:
        """Call a route below /api/v1 with the token, and return its JSON."""
        path = f"/api/v1{path}"
        parameters = urlencode({name: it for name, it in query.items() if it is not None})
        headers = bearer(self.token) | {"Content-Type": "application/json"}
        content = None if body is None else json.dumps(body)
        reply = self.send(method, f"{path}?{parameters}", headers, content)
        assert reply.status == expect, f"{method} {path} gave {reply.status}: {reply.text}"
        self._check(method, path, reply)
        return json.loads(reply.body)

    def get(self, path: str, expect: int = 200, **query: Any) -> Any:
        return self.call("GET", path, None, expect, **query)

    def post(self, path: str, body: Any = None, expect: int = 200) -> Any:
        return self.call("POST", path, body, expect)

    def _check(self, method: str, path: str, reply: Reply) -> None:
        from jsonschema import Draft202012Validator  # type: ignore[import-untyped]

        template = next(
            template
            for known, template in self.operations()
            if known == method and re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", template), path)
        )
        replies = self.document["paths"][template][method.lower()]["responses"]
        content = replies.get(str(reply.status), replies["default"])["content"]
        schema = content["application/json"]["schema"] | {"components": self.document["components"]}
        Draft202012Validator(schema).validate(json.loads(reply.body))
