"""What the RabbitMQ comparisons share: preloaded queues, and mq-bridge's side of them."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from bench import amqp_wire
from bench.harness import Bench
from testbed.brokers import Queue
from testbed.brokers.rabbitmq import RabbitMq


def connect(bench: Bench) -> RabbitMq:
    return bench.services.enter_context(closing(RabbitMq(bench.services.settings("rabbitmq"))))


@contextmanager
def queue_of(broker: RabbitMq, bodies: Sequence[bytes]) -> Iterator[Queue]:
    """A new durable classic queue that holds these persistent messages."""
    queue = broker.create()
    amqp_wire.fill(broker.url, queue.name, bodies)
    yield queue
    broker.delete(queue)


def state(channel: Any, queue: Queue) -> Any:
    return channel.queue_declare(queue.name, passive=True).method


def mq_bridge_endpoint(broker: RabbitMq, queue: Queue, **options: object) -> dict[str, object]:
    return {"amqp": {"url": broker.url, "queue": queue.name, **options}}
