"""Persistent, confirmed messages to one classic queue."""

from bench import amqp_wire, rabbitmq
from bench.harness import Bench, Comparison
from bench.publishing import beside_bare_client


def compare(bench: Bench) -> Comparison:
    broker = rabbitmq.connect(bench)
    return beside_bare_client(
        broker,
        "lapin",
        bench.scaled(100_000),
        lambda queue, count: amqp_wire.drain(broker.url, queue.name, count),
    )
