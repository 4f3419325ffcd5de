"""What tests may ask of any broker."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from testbed.endpoint import Endpoint
from testbed.waiting import wait_until


@dataclass
class Message:
    """Text is `str` where it is valid UTF-8. `native` is the client's own received object."""

    body: bytes | None
    key: str | bytes | None = None
    headers: dict[str, Any] = field(default_factory=dict)
    native: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Queue:
    """A queue, a topic, or a topic with its subscription.

    `source` and `target` are its addresses for a connection that is named after its type.
    """

    name: str
    source: str
    target: str


@dataclass(frozen=True)
class Traits:
    """What the conformance suite may expect of a broker, as its vendor documents it."""

    #: The largest body that it takes with default settings, less room for its own framing.
    largest_body_bytes: int
    #: Whether a body must be text, and not empty.
    text_only: bool = False
    #: Whether a plain queue gives back a message's key.
    keys: bool = True
    #: Whether a redelivery can be recognised with no help from the publisher.
    ids: bool = True
    peek_is_a_delivery: bool = True
    #: Whether it pushes to a listener, so that a source has no queue to look for or to peek at.
    pushes: bool = False
    #: Whether the test server keeps messages over a restart. It needs a `private_` fixture.
    durable: bool = False
    #: Options of `create` for a queue that keeps order; None if messages without a key have none.
    ordered: dict[str, Any] | None = field(default_factory=dict)
    #: Options of `create` for the shortest lease, and its length; 0 where there are no leases.
    short_lease: dict[str, Any] = field(default_factory=dict)
    short_lease_s: float = 0


class Broker(Endpoint):
    #: The connection's `type`, which is also its name in the addresses of a `Queue`.
    type: ClassVar[str]
    traits: ClassVar[Traits]
    #: The settings that reach a user's own service, each with what it is; see `testbed.live`.
    live_settings: ClassVar[dict[str, str]] = {}

    @abstractmethod
    def create(self, name: str | None = None) -> Queue:
        """Make a queue that lasts until the end of the test; brokers add options of their own."""

    @abstractmethod
    def delete(self, queue: Queue) -> None:
        """Remove a queue; `create` with its name makes it again."""

    def connection_with_password(self, password: str) -> dict[str, Any] | None:
        """A connection that logs in with this password; None if the test server checks none."""
        return None

    @abstractmethod
    def send(self, queue: Queue, messages: list[Message]) -> None:
        """Publish, and return once the broker has confirmed."""

    @abstractmethod
    def receive(self, queue: Queue) -> list[Message]:
        """Take and acknowledge some of the messages that are there; none if it is empty."""

    @abstractmethod
    def count(self, queue: Queue) -> int:
        """How many messages `drain` would give now."""

    def publish(self, queue: Queue, messages: Iterable[Message | bytes | str]) -> None:
        self.send(queue, [_as_message(each) for each in messages])

    def drain(self, queue: Queue, at_least: int = 0) -> list[Message]:
        """Wait for `at_least` messages, then take all that is there, so that extras show."""
        taken: list[Message] = []

        def enough() -> bool:
            while more := self.receive(queue):
                taken.extend(more)
            return len(taken) >= at_least

        try:
            wait_until(enough)
        except TimeoutError:
            raise TimeoutError(f"{queue.target} gave {len(taken)} of {at_least} messages") from None
        return taken

    def adopt(self, name: str) -> Queue:
        """A queue that exists already."""
        return self._queue(name)

    def _queue(self, name: str) -> Queue:
        return Queue(name, f"{self.type}:{name}", f"{self.type}:{name}")


def _as_message(message: Message | bytes | str) -> Message:
    if isinstance(message, Message):
        return message
    return Message(message.encode() if isinstance(message, str) else message)


def text_if_possible(value: str | bytes | None) -> str | bytes | None:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value
