"""Numbered messages, sent to every kind of source at a steady rate."""

import json
import threading
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from soak.rig import TOKEN, Rig
from testbed.brokers import Broker, Message, Queue

#: One message in so many is not JSON, and must become a dead letter.
BAD_EVERY = 211
TICK_S = 0.25
#: Each message is a second later than the one before.
FIRST_TIME_S = 1_700_000_400


def is_bad(number: int) -> bool:
    return number % BAD_EVERY == BAD_EVERY - 1


def text_of(number: int) -> str:
    return f"é{zlib.crc32(str(number).encode()):x}" * (1 + number % 23)


def body_of(number: int) -> bytes:
    row = {"id": number, "text": text_of(number), "at": (FIRST_TIME_S + number) * 1000}
    return json.dumps(row).encode()[: -1 if is_bad(number) else None]


@dataclass
class Source:
    #: The consumer's `from` and `dedup`.
    keys: dict[str, Any]
    stores_once: bool
    #: Sends the numbers in order, and says how many were acknowledged.
    send: Callable[[range], int]
    sent: int = 0


def from_broker(
    rig: Rig,
    broker: Broker,
    queue: Queue,
    keys: dict[str, Any] | None = None,
    *,
    stores_once: bool = True,
    body: Callable[[int], bytes] = body_of,
) -> Source:
    def send(numbers: range) -> int:
        lock = rig.in_use[broker.service_name]
        if not lock.acquire(blocking=False):
            return 0
        try:
            broker.publish(queue, [Message(body(n), headers={"n": str(n)}) for n in numbers])
        finally:
            lock.release()
        return len(numbers)

    return Source({"from": queue.source} | (keys or {}), stores_once, send)


def from_file(rig: Rig, name: str) -> Source:
    path = rig.forebay.write(name, "")

    def send(numbers: range) -> int:
        # Unfinished JSON would be taken for the start of a pretty-printed document.
        lines = [b"not JSON" if is_bad(number) else body_of(number) for number in numbers]
        with path.open("ab") as file:
            file.write(b"".join(line + b"\n" for line in lines))
        return len(numbers)

    return Source({"from": f"file:{name}"}, True, send)


def from_inbox(rig: Rig) -> Source:
    """A message without its 202 is posted again, and may be there already."""

    def send(numbers: range) -> int:
        for count, number in enumerate(numbers):
            if rig.request("/inbox/soak", body_of(number), n=str(number))[0] != 202:
                return count
        return len(numbers)

    keys = {"from": {"address": "inbox:soak", "token": TOKEN}, "dedup": {"header": "n"}}
    return Source(keys, True, send)


class Feeder:
    """A thread for each source and its messages a second, from `start` until `stop`."""

    def __init__(self, rates: Iterable[tuple[Source, float]]) -> None:
        self._stopping = threading.Event()
        self._errors: list[BaseException] = []
        self._threads = [threading.Thread(target=self._feed, args=each) for each in rates]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def check(self) -> None:
        if self._errors:
            raise RuntimeError("the soak could not send its messages") from self._errors[0]

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _feed(self, source: Source, rate: float) -> None:
        count = max(1, round(rate * TICK_S))
        try:
            while not self._stopping.wait(count / rate):
                source.sent += source.send(range(source.sent, source.sent + count))
        except BaseException as error:
            self._errors.append(error)
