"""Idempotent, acknowledged records to one partition."""

from bench import kafka
from bench.harness import Bench, Comparison
from bench.publishing import beside_bare_client


def compare(bench: Bench) -> Comparison:
    broker = kafka.connect(bench)
    return beside_bare_client(
        broker,
        "rdkafka",
        bench.scaled(500_000),
        lambda queue, count: (message.body for message in broker.drain(queue, count)),
    )
