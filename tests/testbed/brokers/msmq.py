"""MSMQ through SRMP. Headers are JSON in a message's extension, as the docs give it."""

import json
import threading
from typing import Any, ClassVar
from urllib.parse import urlsplit

import pytest

from testbed.brokers.base import Broker, Message, Queue, Traits
from testbed.host import LOOPBACK, free_port, unique
from testbed.proxy import Proxy
from testbed.srmp.manager import LocalQueue, QueueManager, post
from testbed.srmp.reading import Received
from testbed.srmp.writing import Request


class Msmq(Broker):
    """A Windows machine. SRMP can only write to its queues."""

    type = "msmq"
    service_name = "msmq"
    url_setting = "URL"
    traits = Traits((4 << 20) - (32 << 10), keys=False, pushes=True)
    live_settings: ClassVar[dict[str, str]] = {
        "URL": "the machine with MSMQ HTTP Support, such as http://host",
        "LISTEN": "a free address on this machine, such as 127.0.0.1:8080",
    }

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        listen = self.settings["LISTEN"]
        senders = [listen.rpartition(":")[0].strip("[]")]
        return {"type": "msmq", "url": self.url_via(via), "listen": listen, "allow_from": senders}

    def create(self, name: str | None = None) -> Queue:
        pytest.skip("SRMP cannot make a queue")

    def delete(self, queue: Queue) -> None:
        pytest.skip("SRMP cannot delete a queue")

    def send(self, queue: Queue, messages: list[Message]) -> None:
        pytest.skip("only an application on Windows can make it send")

    def receive(self, queue: Queue) -> list[Message]:
        pytest.skip("SRMP cannot read a queue")

    def count(self, queue: Queue) -> int:
        pytest.skip("SRMP cannot read a queue")


class TwoWayProxy(Proxy):
    """Also cuts and freezes the connections that go the other way."""

    def __init__(self, upstream: str, back: Proxy) -> None:
        self._back = back
        super().__init__(upstream)

    def cut(self) -> None:
        super().cut()
        self._back.cut()

    def freeze(self, *, requests: bool = True) -> None:
        super().freeze(requests=requests)
        self._back.freeze(requests=requests)

    def thaw(self) -> None:
        super().thaw()
        self._back.thaw()


class MsmqStandIn(Msmq):
    """Each queue is both ends: Forebay writes to it, and it pushes what it holds to Forebay."""

    traits = Traits(Msmq.traits.largest_body_bytes, keys=False, pushes=True, durable=True)

    def __init__(self) -> None:
        self.manager = QueueManager()
        super().__init__({"URL": self.manager.url, "LISTEN": f"{LOOPBACK}:{free_port()}"})
        self._push_to = f"http://{self.settings['LISTEN']}"
        self._outgoing: dict[str, list[Request]] = {}
        self._closed = threading.Event()

    def proxy(self) -> Proxy:
        back = self.cleanup.enter_context(Proxy(self._push_to))
        self._push_to = back.url(self._push_to)
        return self.cleanup.enter_context(TwoWayProxy(self.url, back))

    def restart(self, *, crash: bool = False) -> None:
        self.manager.stop()
        self.manager.start()

    def create(self, name: str | None = None) -> Queue:
        name = name or f"private$/{unique('q')}"
        self.manager.queues[name] = LocalQueue()
        if name not in self._outgoing:
            self._outgoing[name] = []
            threading.Thread(target=self._push, args=[name], daemon=True).start()
        return self._queue(name)

    def delete(self, queue: Queue) -> None:
        del self.manager.queues[queue.name]

    def send(self, queue: Queue, messages: list[Message]) -> None:
        for message in messages:
            packed = json.dumps({"forebay": 1, "headers": message.headers}).encode()
            request = self._request(queue.name, message.body, packed if message.headers else None)
            self._outgoing[queue.name].append(request)

    def receive(self, queue: Queue) -> list[Message]:
        with self.manager.lock:
            held = self.manager.queues[queue.name].messages
            taken, held[:] = held[:], []
        return [_message(each) for each in taken]

    def count(self, queue: Queue) -> int:
        return len(self.manager.queues[queue.name].messages) + len(self._outgoing[queue.name])

    def close(self) -> None:
        self._closed.set()
        super().close()
        self.manager.stop()
        assert self.manager.broken_rules == []

    def _request(self, name: str, body: bytes | None, extension: bytes | None) -> Request:
        return Request(f"http://{self.settings['LISTEN']}/msmq/{name}", body or b"", extension)

    def _push(self, name: str) -> None:
        """As MC-MQSRM 3.1.7.2.5: only a 200 or a 400 ends a message."""
        outgoing, pause_s = self._outgoing[name], 0.0
        while not self._closed.wait(pause_s):
            with self.manager.lock:
                held = self.manager.queues.get(name, LocalQueue()).messages
                # An empty report is ignored, and so shows whether anyone consumes this queue.
                is_waiting = bool(held) and not outgoing
            if is_waiting and self._post(self._report(name)) == 200:
                with self.manager.lock:
                    moved, held[:] = held[:], []
                outgoing += [
                    self._request(name, m.body, m.attachments.get("extension")) for m in moved
                ]
            status = self._post(outgoing[0]) if outgoing else 0
            if status == 400:
                self.manager.broken_rules.append(f"Forebay refused {outgoing[0].envelope()}")
            if status in (200, 400):
                outgoing.pop(0)
            pause_s = 0 if status == 200 else 0.2

    def _report(self, name: str) -> Request:
        return Request(self._request(name, b"", None).to, b"", message_class=1)

    def _post(self, request: Request) -> int:
        return post(self._push_to + urlsplit(request.to).path, request.wire())


def _message(received: Received) -> Message:
    packed = json.loads(received.attachments.get("extension", b"{}"))
    return Message(received.body, None, packed.get("headers", {}), received)
