"""Protobuf on Kafka to Parquet: protobuf_parquet DESCRIPTORS BROKERS TOPIC COUNT FOLDER.

It reads each field by name, which is several times as fast as `MessageToDict`.
"""

import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, TopicPartition

from bench.peers.arrow_orders import SYNCED_BATCH, write_orders
from testbed.protos import message_class


def as_tuple(it: Any) -> tuple[Any, ...]:
    customer = it.customer
    return (
        it.id,
        it.reference,
        it.ordered_at,
        it.status,
        it.express,
        it.country,
        (customer.id, customer.email, customer.city),
        it.total,
        it.note if it.HasField("note") else None,
        [(line.sku, line.quantity, line.price) for line in it.lines],
    )


def batches(descriptors: Path, brokers: str, topic: str, count: int) -> Iterator[list[Any]]:
    parse = message_class(descriptors, "Order").FromString
    # By default librdkafka rests for a second whenever its queue is full.
    consumer = Consumer(
        {"bootstrap.servers": brokers, "group.id": "peer", "fetch.queue.backoff.ms": 10}
    )
    partitions = consumer.list_topics(topic).topics[topic].partitions
    consumer.assign([TopicPartition(topic, partition, 0) for partition in partitions])
    while count > 0:
        messages = consumer.consume(min(count, SYNCED_BATCH))
        count -= len(messages)
        yield [as_tuple(parse(message.value())) for message in messages]


if __name__ == "__main__":
    gc.disable()
    descriptors, brokers, topic, count, folder = sys.argv[1:]
    write_orders(folder, batches(Path(descriptors), brokers, topic, int(count)))
