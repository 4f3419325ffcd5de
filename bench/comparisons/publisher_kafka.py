"""Idempotent, acknowledged records to one partition."""

from contextlib import closing

from bench.harness import Bench, Comparison
from bench.publishing import beside_bare_client
from testbed.brokers.kafka import Kafka


def compare(bench: Bench) -> Comparison:
    broker = bench.services.enter_context(closing(Kafka(bench.services.settings("kafka"))))
    return beside_bare_client(
        broker,
        "rdkafka",
        bench.scaled(500_000),
        lambda queue, count: (message.body for message in broker.drain(queue, count)),
    )
