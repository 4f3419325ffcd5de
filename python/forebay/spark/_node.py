"""One node's lane, over HTTP. It uses no proxy and follows no redirect."""

import json
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

from forebay.spark._options import Options

Json = dict[str, Any]

_PROTOCOL = 1
_SILENCE_S = 60
_OUTAGES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)


class SourceError(Exception):
    """Forebay cannot give exactly the rows that the query needs."""


class Node:
    def __init__(self, options: Options, index: int) -> None:
        self._url, self._token = options.urls[index], options.tokens[index]
        self._path = f"/spark/{quote(options.consumer, safe='')}/{quote(options.lane, safe='')}"
        self._authority, self._retry_seconds = options.authority, options.retry_seconds

    def __str__(self) -> str:
        return self._url + self._path

    def describe(self) -> Json:
        description = self.ask("describe")
        if description.get("protocol") != _PROTOCOL:
            raise SourceError(f"{self} speaks another protocol; use the same version of Forebay")
        return description

    def ask(self, what: str, **details: object) -> Json:
        """Every request may be repeated."""
        with self.open(what, **details) as reply:
            try:
                answer: Json = json.load(reply)
            except (OSError, HTTPException, ValueError) as error:
                raise SourceError(f"the reply of {self} cannot be read: {error!r}") from None
        return answer

    @contextmanager
    def open(self, what: str, **details: object) -> Iterator[HTTPResponse]:
        """A successful reply. It waits for a node that is restarting."""
        body = json.dumps({"ask": what, **details}).encode()
        deadline, pause = time.monotonic() + self._retry_seconds, 0.1
        while True:
            with closing(self._connection()) as connection:
                reply = self._send(connection, body)
                if not isinstance(reply, str):
                    yield reply
                    return
            if time.monotonic() >= deadline:
                raise SourceError(f"cannot reach {self} for {self._retry_seconds} s: {reply}")
            time.sleep(pause)
            pause = min(2 * pause, 2)

    def _connection(self) -> HTTPConnection:
        parts = urlsplit(self._url)
        if parts.scheme == "http":
            return HTTPConnection(parts.netloc, timeout=_SILENCE_S)
        context = ssl.create_default_context(cadata=self._authority)
        return HTTPSConnection(parts.netloc, timeout=_SILENCE_S, context=context)

    def _send(self, connection: HTTPConnection, body: bytes) -> HTTPResponse | str:
        """The reply, or the outage that may pass."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        try:
            connection.request("POST", urlsplit(self._url).path + self._path, body, headers)
            reply = connection.getresponse()
            if reply.status == HTTPStatus.OK:
                return reply
            reason = _reason(reply)
        except ssl.SSLCertVerificationError as error:
            raise SourceError(f"{self}: {error}; check the option `caFile`") from None
        except (OSError, HTTPException) as error:
            return repr(error)
        if reply.status in _OUTAGES:
            return reason
        raise SourceError(f"{self}: {reason}")


def _reason(reply: HTTPResponse) -> str:
    try:
        return str(json.loads(reply.read(1 << 16))["error"])
    except (ValueError, KeyError, TypeError):
        return f"it answered {reply.status} {reply.reason}"
