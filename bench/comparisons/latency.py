"""A steady trickle from one RabbitMQ queue to another, timed from publish to arrival."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import quantiles

import pika

from bench import orders, rabbitmq
from bench.harness import (
    FOREBAY,
    Bench,
    Comparison,
    Contender,
    Goal,
    Measurement,
    Trial,
    check_equal,
)
from testbed import wait_until
from testbed.brokers import Queue
from testbed.brokers.rabbitmq import RabbitMq

DIRECT, MEDIAN, TAIL = "pika, consume and publish", "p50 ms", "p99 ms"
RATE = 1000
WARM_UP = 500
LONGEST_WAIT_S = 30

Mover = Callable[[Trial, Queue, Queue, Callable[[], bool]], Measurement]


def probe(broker: RabbitMq, source: Queue, target: Queue, bodies: list[bytes]) -> list[float]:
    """Each message's milliseconds on the way."""
    sent_at: list[float] = []
    arrivals: list[tuple[float, bytes]] = []
    persistent = pika.BasicProperties(delivery_mode=2)

    def arrived(_channel: object, _method: object, _properties: object, body: bytes) -> None:
        arrivals.append((time.monotonic(), body))

    with broker.channel() as channel:
        wait_until(lambda: rabbitmq.state(channel, source).consumer_count, "a subscriber")
        channel.basic_consume(target.name, arrived, auto_ack=True)
        started = time.monotonic()
        for number, body in enumerate(bodies):
            while (wait_s := started + number / RATE - time.monotonic()) > 0:
                channel.connection.process_data_events(wait_s)
            sent_at.append(time.monotonic())
            channel.basic_publish("", source.name, body, persistent)
        while len(arrivals) < len(bodies) and time.monotonic() < sent_at[-1] + LONGEST_WAIT_S:
            channel.connection.process_data_events(0.1)
    check_equal(
        [body for _, body in arrivals] == bodies, True, "whether all arrived once, in order"
    )
    return [(at - sent) * 1000 for (at, _), sent in zip(arrivals, sent_at, strict=True)]


def compare(bench: Bench) -> Comparison:
    count = WARM_UP + bench.scaled(8000)
    bodies = orders.bodies(count)
    broker = rabbitmq.connect(bench)

    def forebay(trial: Trial, source: Queue, target: Queue, end: Callable[[], bool]) -> Measurement:
        consumers = {"orders": {"from": source.source, "to": [target.target]}}
        return trial.forebay(
            end, connections={broker.type: broker.connection()}, consumers=consumers
        )

    def direct(trial: Trial, source: Queue, target: Queue, end: Callable[[], bool]) -> Measurement:
        return trial.peer("pika_forward", broker.url, source.name, target.name, until=end)

    def contender(move: Mover) -> Contender:
        def run(trial: Trial) -> Measurement:
            with (
                rabbitmq.queue_of(broker, []) as source,
                rabbitmq.queue_of(broker, []) as target,
                ThreadPoolExecutor(1) as background,
            ):
                probing = background.submit(probe, broker, source, target, bodies)
                measurement = move(trial, source, target, probing.done)
                percentiles = quantiles(probing.result()[WARM_UP:], n=100)
            return replace(measurement, figures={MEDIAN: percentiles[49], TAIL: percentiles[98]})

        return run

    contenders = {FOREBAY: contender(forebay), DIRECT: contender(direct)}
    title = f"Passthrough latency at {RATE:,} messages a second"
    return Comparison(title, count, contenders, [Goal(TAIL, DIRECT, 5, adds=True)], spools=False)
