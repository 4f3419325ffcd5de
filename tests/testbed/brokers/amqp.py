"""AMQP 1.0 through Apache Qpid Proton. A message's key is its group id."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import proton
from proton.utils import BlockingConnection

from testbed.brokers.base import Broker, Message, Queue, Traits
from testbed.brokers.rabbitmq import RabbitMq
from testbed.host import unique
from testbed.proxy import Proxy
from testbed.waiting import PATIENCE_S

#: Within RabbitMQ's limit, and the one that Forebay assumes where a broker names none.
LARGEST_BODY_BYTES = (16 << 20) - 1000
CREDIT = 10_000
#: How long to wait for a broker that does not answer a request to drain.
DRAIN_S = 10


class Amqp(Broker):
    """Any broker, with queues that exist already. Its subclasses can make them."""

    type = "amqp"
    url_setting = "URL"
    traits = Traits(LARGEST_BODY_BYTES, ids=False)
    live_settings = {"URL": "amqp[s]://USER:PASSWORD@HOST:PORT"}

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        return {"type": self.type, "url": self.url_via(via), **self._tls()}

    def connection_with_password(self, password: str) -> dict[str, Any]:
        url = self.url.replace(f":{urlsplit(self.url).password}@", f":{password}@")
        return self.connection() | {"url": url}

    def _tls(self) -> dict[str, Any]:
        private_ca = self.url.startswith("amqps:") and self.settings.get("CA_FILE")
        return {"tls": {"ca_file": private_ca}} if private_ca else {}

    def address(self, queue: Queue) -> str:
        return queue.source.partition(":")[2]

    @contextmanager
    def client(self) -> Iterator[Any]:
        """A new `BlockingConnection` of Proton."""
        domain = None
        if self.url.startswith("amqps:"):
            domain = proton.SSLDomain(proton.SSLDomain.MODE_CLIENT)
            if ca_file := self.settings.get("CA_FILE"):
                domain.set_trusted_ca_db(ca_file)
            domain.set_peer_authentication(proton.SSLDomain.VERIFY_PEER_NAME)
        mechanism = "PLAIN" if urlsplit(self.url).username else "ANONYMOUS"
        with closing(
            BlockingConnection(self.url, PATIENCE_S, ssl_domain=domain, allowed_mechs=mechanism)
        ) as connection:
            yield connection

    def send(self, queue: Queue, messages: list[Message]) -> None:
        self.send_native(queue, [_native(message) for message in messages])

    def send_native(self, queue: Queue, messages: list[Any]) -> None:
        """Publish `proton.Message`s, for what a `Message` cannot say."""
        with self.client() as client:
            link = client.create_sender(queue.target.partition(":")[2]).link
            deliveries = [link.send(message) for message in messages]
            for delivery in deliveries:
                client.wait(lambda delivery=delivery: delivery.settled)
            refused = [d.remote.condition for d in deliveries if d.remote_state != d.ACCEPTED]
            assert not refused, f"{queue.target} refused messages: {refused}"

    def _take(self, queue: Queue, outcome: Any) -> list[Message]:
        with self.client() as client:
            receiver = client.create_receiver(self.address(queue), credit=0)
            receiver.link.drain(CREDIT)
            with suppress(proton.Timeout):
                client.wait(lambda: not receiver.link.credit, timeout=DRAIN_S)
            taken = []
            while receiver.fetcher.has_message:
                taken.append(_message(receiver.fetcher.pop()))
                receiver.settle(outcome)
            receiver.close()
            return taken

    def receive(self, queue: Queue) -> list[Message]:
        return self._take(queue, proton.Delivery.ACCEPTED)

    def count(self, queue: Queue) -> int:
        """AMQP has no count, so this takes the messages and releases them."""
        return len(self._take(queue, proton.Delivery.RELEASED))


class AmqpOnRabbitMq(Amqp):
    service_name = "rabbitmq"
    traits = Traits(LARGEST_BODY_BYTES, ids=False, durable=True)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.url = self.url.removesuffix("/%2f")

    @cached_property
    def rabbitmq(self) -> RabbitMq:
        """The same server over AMQP 0-9-1."""
        return self.cleanup.enter_context(closing(RabbitMq(self.settings, self._private)))

    def _queue(self, name: str) -> Queue:
        return Queue(name, f"{self.type}:/queues/{name}", f"{self.type}:/queues/{name}")

    def create(self, name: str | None = None, **options: Any) -> Queue:
        return self._queue(self.rabbitmq.create(name, **options).name)

    def delete(self, queue: Queue) -> None:
        self.rabbitmq.delete(queue)


class AmqpOnArtemis(Amqp):
    service_name = "artemis"
    traits = Traits(LARGEST_BODY_BYTES, ids=False, durable=True)

    def manage(self, operation: str, *arguments: object) -> None:
        """Call an operation of the broker's `ActiveMQServerControl`."""
        call = {"_AMQ_ResourceName": "broker", "_AMQ_OperationName": operation}
        with self.client() as client:
            replies = client.create_receiver(None, dynamic=True)
            request = proton.Message(json.dumps(arguments), properties=call)
            request.reply_to = replies.remote_source.address
            client.create_sender("activemq.management").send(request)
            reply = replies.receive()
            assert reply.properties["_AMQ_OperationSucceeded"], reply.body

    @cached_property
    def _addresses(self) -> dict[str, str]:
        """The address of each queue that this test has made and not deleted."""
        return {}

    def _create(self, queue: Queue, address: str, routing: str) -> Queue:
        settings = {"name": queue.name, "address": address, "routing-type": routing}
        self.manage("createQueue", json.dumps(settings | {"auto-create-address": True}))
        self._addresses[queue.name] = address
        if not self._private:
            self.cleanup.callback(self.delete, queue)
        return queue

    def create(self, name: str | None = None) -> Queue:
        name = name or unique("q")
        return self._create(self._queue(name), name, "ANYCAST")

    def delete(self, queue: Queue) -> None:
        if address := self._addresses.pop(queue.name, None):
            self.manage("deleteAddress", address, True)


class Solace(Amqp):
    type = "solace"
    traits = Traits(9_990_000, ids=False)

    def _queue(self, name: str) -> Queue:
        return Queue(name, f"{self.type}:queue://{name}", f"{self.type}:queue://{name}")


class SolaceOnArtemis(Solace, AmqpOnArtemis):
    """Artemis as a stand-in: it reads `queue://` and `topic://` as Solace does, and no more."""

    traits = Traits(9_990_000, ids=False, durable=True)

    def create_topic(self) -> Queue:
        """A topic as the target, and as the source a queue that subscribes to it."""
        topic, name = unique("t"), unique("q")
        queue = Queue(name, f"{self.type}:{topic}::{name}", f"{self.type}:topic://{topic}")
        return self._create(queue, topic, "MULTICAST")


def _native(message: Message) -> Any:
    return proton.Message(
        message.body or b"",
        inferred=True,
        durable=True,
        group_id=message.key,
        properties=message.headers or None,
    )


def _message(native: Any) -> Message:
    def owned(value: Any) -> Any:
        return bytes(value) if isinstance(value, memoryview) else value

    headers = {name: owned(value) for name, value in (native.properties or {}).items()}
    return Message(owned(native.body), native.group_id, headers, native)
