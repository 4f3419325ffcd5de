"""A preloaded RabbitMQ queue to Parquet."""

import json
from dataclasses import replace

from bench import orders, rabbitmq
from bench.harness import FOREBAY, Bench, Comparison, Goal, Measurement, Trial, check_equal
from bench.to_parquet import OUTPUT, checked, consumer, holds_rows

CEILING, BRIDGE, PIKA = "drain and discard", "mq-bridge", "pika and pyarrow"
GOALS = [
    Goal("rate", CEILING, 0.85),
    Goal("rate", BRIDGE, 1),
    Goal("rate", PIKA, 1),
    Goal("cpu", BRIDGE, 0.25),
    Goal("cpu", PIKA, 0.25),
    Goal("memory", None, 100),
]


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(150_000)
    bodies = orders.bodies(count)
    broker = rabbitmq.connect(bench)

    def forebay(trial: Trial) -> Measurement:
        with rabbitmq.queue_of(broker, bodies) as queue:
            connections = {broker.type: broker.connection()}
            consumers = consumer(queue.source)
            return trial.forebay_until_idle(count, connections=connections, consumers=consumers)

    def bridge(trial: Trial) -> Measurement:
        store = {
            "url": (trial.dir / OUTPUT).as_uri(),
            "format": "parquet",
            "compression": "zstd",
            "extension": "parquet",
            # By default it syncs, and so acknowledges, only once a second.
            "fsync": "batch",
        }
        # Without it, files hold a few hundred rows each and cost more CPU.
        buffer = {"max_messages": 2048, "max_delay_ms": 100}
        with rabbitmq.queue_of(broker, bodies) as queue:
            route = {
                "input": rabbitmq.mq_bridge_endpoint(broker, queue, prefetch_count=10_000),
                "output": {"object_store": store, "middlewares": [{"buffer": buffer}]},
                "batch_size": 2048,
            }
            return trial.peer("bridge", json.dumps(route), until=holds_rows(trial, count))

    def pika(trial: Trial) -> Measurement:
        with rabbitmq.queue_of(broker, bodies) as queue:
            return trial.peer("pika_parquet", broker.url, queue.name, count, OUTPUT)

    def ceiling(trial: Trial) -> Measurement:
        with rabbitmq.queue_of(broker, bodies) as queue:
            measurement = trial.peer("discard", broker.url, queue.name, count)
        size, seconds = trial.stdout.split()
        check_equal(int(size), sum(map(len, bodies)), "the bytes drained")
        # Python's start-up is no part of the broker's ceiling.
        return replace(measurement, wall_s=float(seconds))

    writers = checked(count, {FOREBAY: forebay, BRIDGE: bridge, PIKA: pika})
    title = f"{count:,} orders, RabbitMQ to Parquet"
    return Comparison(title, count, {**writers, CEILING: ceiling}, GOALS)
