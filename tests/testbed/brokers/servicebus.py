"""Service Bus through Microsoft's client. A message's key is its session id."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from azure.servicebus import (
    NEXT_AVAILABLE_SESSION,
    ServiceBusClient,
    ServiceBusMessage,
    ServiceBusReceiveMode,
)
from azure.servicebus.amqp import AmqpMessageBodyType
from azure.servicebus.exceptions import MessageSizeExceededError, OperationTimeoutError

from testbed.brokers.base import Broker, Message, Queue, Traits, text_if_possible
from testbed.brokers.eventhubs import with_key
from testbed.host import unique
from testbed.proxy import Proxy
from testbed.servicebus import StandIn


class ServiceBus(Broker):
    """Any namespace, with queues that exist already."""

    type = "servicebus"
    url_setting = "CONNECTION_STRING"
    # The limit is that of the Standard tier. Only a session promises order.
    traits = Traits(261_000, peek_is_a_delivery=False, ordered=None, short_lease_s=60)
    live_settings = {"CONNECTION_STRING": "as the portal shows it, with Listen and Send"}
    #: How long an entity must give nothing to count as empty.
    quiet_s = 5.0

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.connection_string = self.url
        self.url = self.url.partition("Endpoint=")[2].partition(";")[0]
        self._with_sessions: set[str] = set()

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        text = self.connection_string.replace(self.url, self.url_via(via))
        return {"type": self.type, "connection_string": text}

    def connection_with_password(self, password: str) -> dict[str, Any]:
        return {"type": self.type, "connection_string": with_key(self.connection_string, password)}

    def _queue(self, name: str) -> Queue:
        topic = name.partition("/subscriptions/")[0]
        return Queue(topic, f"{self.type}:{name}", f"{self.type}:{topic}")

    @cached_property
    def client(self) -> Any:
        return self.cleanup.enter_context(
            ServiceBusClient.from_connection_string(self.connection_string)
        )

    def receiver(self, queue: Queue, **options: Any) -> Any:
        topic, _, subscription = queue.source.partition(":")[2].partition("/subscriptions/")
        if subscription:
            return self.client.get_subscription_receiver(topic, subscription, **options)
        return self.client.get_queue_receiver(topic, **options)

    def send(self, queue: Queue, messages: list[Message]) -> None:
        with self.client.get_queue_sender(queue.name) as sender:
            batch, key = sender.create_message_batch(), None
            for message in messages:
                native = _native(message)
                if native.session_id != key:
                    sender.send_messages(batch)
                    batch, key = sender.create_message_batch(), native.session_id
                try:
                    batch.add_message(native)
                except MessageSizeExceededError:
                    sender.send_messages(batch)
                    sender.send_messages(native)
                    batch = sender.create_message_batch()
            sender.send_messages(batch)

    def receive(self, queue: Queue) -> list[Message]:
        options: dict[str, Any] = {"receive_mode": ServiceBusReceiveMode.PEEK_LOCK}
        if queue.name in self._with_sessions:
            options |= {"session_id": NEXT_AVAILABLE_SESSION, "max_wait_time": self.quiet_s}
        # The time-out is the service's way to say that no session has a message.
        with suppress(OperationTimeoutError), self.receiver(queue, **options) as receiver:
            taken = receiver.receive_messages(2000, self.quiet_s)
            for native in taken:
                receiver.complete_message(native)
            return [_message(native) for native in taken]
        return []

    def count(self, queue: Queue) -> int:
        """By peeking, which also sees the messages that are locked."""
        with self.receiver(queue) as receiver:
            return sum(map(len, iter(lambda: receiver.peek_messages(250), [])))


class ServiceBusStandIn(ServiceBus):
    """With a stand-in of its own, in this process."""

    traits = Traits(261_000, peek_is_a_delivery=False, short_lease={"lock_s": 5}, short_lease_s=5)
    quiet_s = 0.3

    def __init__(self) -> None:
        self.stand_in = StandIn()
        super().__init__(self.stand_in.settings)
        self.cleanup.enter_context(self.stand_in)

    def create(self, name: str | None = None, *, topic: bool = False, **options: Any) -> Queue:
        """A queue, or a topic with one subscription. `options` are the fields of `Entity`."""
        name = name or unique("q")
        path = f"{name}/subscriptions/all" if topic else name
        if topic:
            self.stand_in.create(name, kind="topic")
        if self.stand_in.create(path, **options).sessions:
            self._with_sessions.add(name)
        return self._queue(path)

    def delete(self, queue: Queue) -> None:
        self.stand_in.delete(queue.source.partition(":")[2])
        self.stand_in.delete(queue.name)


def _native(message: Message) -> ServiceBusMessage:
    key = text_if_possible(message.key)
    assert not isinstance(key, bytes), "a session id is text"
    headers: Any = message.headers or None
    return ServiceBusMessage(message.body or b"", session_id=key, application_properties=headers)


def _message(native: Any) -> Message:
    """The client gives text as bytes, so text and binary values cannot be told apart."""
    is_data = native.body_type == AmqpMessageBodyType.DATA
    body = b"".join(native.body) if is_data else native.body
    properties = (native.application_properties or {}).items()
    headers = {name.decode(): text_if_possible(value) for name, value in properties}
    return Message(body, native.session_id, headers, native)
