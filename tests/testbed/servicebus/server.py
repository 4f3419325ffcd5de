"""The stand-in's thread and listeners, and what a test may do to it.

Only that thread touches connections and entities, and each control returns once it is in force.
"""

import asyncio
import ssl
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from testbed.certificates import make_certificates
from testbed.host import LOOPBACK, free_port
from testbed.servicebus.connection import Connection
from testbed.servicebus.entities import Entity
from testbed.servicebus.links import Node
from testbed.servicebus.namespace import KEY, KEY_NAME, Namespace
from testbed.servicebus.refusal import Refusal, busy, session_lock_lost

T = TypeVar("T")
TICK_S = 0.05


class StandIn:
    def __init__(self) -> None:
        self.namespace = Namespace()
        self.port, self.tls_port = free_port(), free_port()
        self._folder = tempfile.TemporaryDirectory(prefix="forebay-servicebus-")
        self._certificates = make_certificates(Path(self._folder.name))
        self._connections: set[Connection] = set()
        self._errors: list[dict[str, Any]] = []
        self._closing = False
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _, context: self._errors.append(context))
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._listening = threading.Event()
        self._thread.start()
        assert self._listening.wait(60), "the stand-in did not start"

    @property
    def settings(self) -> dict[str, str]:
        """`UseDevelopmentEmulator` is how Microsoft's clients are told to do without TLS."""
        key = f"SharedAccessKeyName={KEY_NAME};SharedAccessKey={KEY}"
        plain = f"Endpoint=sb://{LOOPBACK}:{self.port}/;{key};UseDevelopmentEmulator=true"
        return {
            "CONNECTION_STRING": plain,
            "TLS_CONNECTION_STRING": f"Endpoint=sb://localhost:{self.tls_port}/;{key}",
            "CA_FILE": str(self._certificates.ca),
        }

    def create(self, path: str, **options: Any) -> Entity:
        """A queue, a topic (`kind="topic"`) or `TOPIC/subscriptions/NAME`; see `Entity`."""
        return self._call(lambda: self.namespace.create(path, options))

    def delete(self, path: str) -> None:
        self._call(lambda: self.namespace.entities.pop(path.lower(), None))

    def entity(self, path: str) -> Entity:
        return self.namespace.find(path.lower())

    def refuse(self, operation: str, times: int = 1, refusal: Refusal | None = None) -> None:
        """Answer the next calls with "busy", or `refusal`. `Namespace.calls` names them."""
        pending = self.namespace.refusals.setdefault(operation, [])
        self._call(lambda: pending.extend([refusal or busy()] * times))

    def detach_links(self) -> None:
        """As the service does to idle links, and when an entity moves. Locks are lost."""
        forced = Refusal("amqp:link:detach-forced", "The link was detached by the service.")
        self._each(lambda each: each.end_links(lambda link: not isinstance(link, Node), forced))

    def expire_locks(self) -> None:
        self._call(lambda: self._work(float("inf")))

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._folder.cleanup()
        assert not self._errors, f"the stand-in itself failed: {self._errors[0]}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each(self, action: Callable[[Connection], None]) -> None:
        self._call(lambda: list(map(action, list(self._connections))))

    def _call(self, action: Callable[[], T]) -> T:
        async def call() -> T:
            result = action()
            self._work()
            return result

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(60)

    def _work(self, now: float | None = None) -> None:
        entities = self.namespace.entities.values()
        losers = [link for entity in entities for link in entity.expire(now or time.time())]
        for connection in list(self._connections):
            connection.end_links(losers.__contains__, session_lock_lost())
            connection.work()

    def _run(self) -> None:
        def connect() -> Connection:
            return Connection(self.namespace, self._connections, self._work)

        async def serve() -> None:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            tls.load_cert_chain(self._certificates.server_bundle())
            servers = [
                await self._loop.create_server(connect, LOOPBACK, self.port),
                await self._loop.create_server(connect, LOOPBACK, self.tls_port, ssl=tls),
            ]
            self._listening.set()
            while not self._closing:
                self._loop.call_soon(self._work)
                await asyncio.sleep(TICK_S)
            for server in servers:
                server.close()
            for connection in list(self._connections):
                connection.socket.abort()
            await asyncio.sleep(0)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())
