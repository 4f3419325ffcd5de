"""A consumer named `c` that listens to an inbox, and a client for it."""

from collections.abc import Iterable, Mapping
from typing import Any

from testbed.api import TOKEN, Api, Reply, bearer
from testbed.forebay import Forebay, Running

INBOX_TOKEN = "inbox+token/123"
SERVER_TOKEN = TOKEN


class Inbox:
    def __init__(self, forebay: Forebay, **keys: Any) -> None:
        self._api = Api(forebay)
        self.forebay, self.port = forebay, self._api.port
        self.configure(**keys)

    def configure(self, **keys: Any) -> None:
        """Write the config, with these keys for the consumer."""
        source = {"address": "inbox:hooks", "token": INBOX_TOKEN}
        consumer = {"from": source, "to": ["changelog:lake"], "batch": {"ttl": 0}} | keys
        self._api.configure(consumers={"c": consumer})

    def start(self) -> Running:
        return self._api.start()

    def request(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        return self._api.send(method, path, headers, body)

    def post(self, body: bytes | Iterable[bytes], headers: Mapping[str, str] | None = None) -> int:
        """Post with the right token. An iterable is sent in chunks, with no length."""
        headers = bearer(INBOX_TOKEN) | dict(headers or {})
        return self.request("POST", "/inbox/hooks", body, headers).status
