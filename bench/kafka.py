"""What the Kafka comparisons share: a broker and preloaded topics."""

from collections.abc import Sequence
from contextlib import closing

from bench.harness import Bench
from testbed.brokers import Message, Queue
from testbed.brokers.kafka import Kafka
from testbed.host import unique

#: One for each core of the machine that the figures come from, so that Spark can use both.
PARTITIONS = 2
CHUNK = 100_000


def connect(bench: Bench) -> Kafka:
    return bench.services.enter_context(closing(Kafka(bench.services.settings("kafka"))))


def topic_of(broker: Kafka, bodies: Sequence[bytes], partitions: int = PARTITIONS) -> Queue:
    """A topic that holds these messages. Reading leaves them there, so every trial shares it."""
    topic = broker.create(partitions=partitions)
    for start in range(0, len(bodies), CHUNK):
        broker.send(topic, [Message(body) for body in bodies[start : start + CHUNK]])
    return topic


def from_the_start(topic: Queue) -> dict[str, str]:
    """Forebay's `from` for a group that has read nothing yet."""
    return {"address": topic.source, "group": unique("g")}
