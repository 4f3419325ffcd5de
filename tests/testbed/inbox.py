"""A consumer named `c` that listens to an inbox, and a client for it."""

import http.client
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from testbed.forebay import Forebay, Running
from testbed.host import free_port
from testbed.waiting import PATIENCE_S, wait_until

INBOX_TOKEN = "inbox+token/123"
SERVER_TOKEN = "server-token-456"


@dataclass
class Reply:
    status: int
    text: str


class Inbox:
    def __init__(self, forebay: Forebay, **keys: Any) -> None:
        self.forebay, self.port = forebay, free_port()
        self.configure(**keys)

    def configure(self, **keys: Any) -> None:
        """Write the config, with these keys for the consumer."""
        source = {"address": "inbox:hooks", "token": INBOX_TOKEN}
        self.forebay.config(
            server={"listen": f"127.0.0.1:{self.port}", "token": SERVER_TOKEN},
            consumers={"c": {"from": source, "to": ["changelog:lake"], "batch": {"ttl": 0}} | keys},
        )

    def start(self) -> Running:
        running = self.forebay.start()

        def ready() -> bool:
            running.assert_alive()
            try:
                return self.request("GET", "/readyz").status == 200
            except ConnectionError:
                return False

        wait_until(ready, "the server to be ready")
        return running

    def request(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.read().decode())
        finally:
            connection.close()

    def post(self, body: bytes | Iterable[bytes], headers: Mapping[str, str] | None = None) -> int:
        """Post with the right token. An iterable is sent in chunks, with no length."""
        headers = {"Authorization": f"Bearer {INBOX_TOKEN}", **(headers or {})}
        return self.request("POST", "/inbox/hooks", body, headers).status
