"""One RabbitMQ queue to another, with confirms. The clock stops when the target holds them all."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from bench import amqp_wire, orders, rabbitmq
from bench.harness import (
    FOREBAY,
    POLL_S,
    TIMEOUT_S,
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

Finished = Callable[[], bool]
Mover = Callable[[Trial, RabbitMq, Queue, Queue, Finished], Measurement]


def forebay(
    trial: Trial, broker: RabbitMq, source: Queue, target: Queue, finished: Finished
) -> Measurement:
    consumers = {"orders": {"from": source.source, "to": [target.target]}}
    connections = {broker.type: broker.connection()}
    return trial.forebay(finished, connections=connections, consumers=consumers)


def bridge(
    trial: Trial, broker: RabbitMq, source: Queue, target: Queue, finished: Finished
) -> Measurement:
    route = {
        "input": rabbitmq.mq_bridge_endpoint(broker, source, prefetch_count=5000),
        "output": rabbitmq.mq_bridge_endpoint(broker, target, no_declare_queue=True),
        "batch_size": 1024,
        "concurrency": 4,
    }
    return trial.peer("bridge", json.dumps(route), until=finished)


def shovel(
    _: Trial, broker: RabbitMq, source: Queue, target: Queue, finished: Finished
) -> Measurement:
    definition = {
        "ack-mode": "on-confirm",
        "src-uri": "amqp://",
        "src-queue": source.name,
        "src-prefetch-count": 5000,
        "dest-uri": "amqp://",
        "dest-queue": target.name,
    }
    with broker.channel() as channel, ThreadPoolExecutor(1) as background:
        # The clock starts when the shovel subscribes, which is before `rabbitmqctl` returns.
        setting = background.submit(
            broker.ctl, "set_parameter", "shovel", source.name, json.dumps(definition)
        )
        wait_until(
            lambda: rabbitmq.state(channel, source).consumer_count,
            "the shovel",
            interval=POLL_S / 4,
        )
        started = time.monotonic()
        wait_until(finished, "the shovel to finish", TIMEOUT_S, POLL_S)
        wall_s = time.monotonic() - started
        setting.result()
    broker.ctl("clear_parameter", "shovel", source.name)
    return Measurement(wall_s)


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(80_000)
    bodies = orders.bodies(count)
    broker = rabbitmq.connect(bench)

    def contender(move: Mover) -> Contender:
        def run(trial: Trial) -> Measurement:
            with (
                rabbitmq.queue_of(broker, bodies) as source,
                rabbitmq.queue_of(broker, []) as target,
                broker.channel() as channel,
            ):

                def finished() -> bool:
                    return bool(rabbitmq.state(channel, target).message_count >= count)

                measurement = move(trial, broker, source, target, finished)
                check_equal(broker.count(target), count, f"the messages from {move.__name__}")
                moved = set(amqp_wire.drain(broker.url, target.name, count))
            check_equal(len(moved ^ set(bodies)), 0, f"the bodies that {move.__name__} changed")
            return measurement

        return run

    movers: dict[str, Mover] = {FOREBAY: forebay, "shovel": shovel, "mq-bridge": bridge}
    contenders = {name: contender(move) for name, move in movers.items()}
    goals = [Goal("rate", "shovel", 1), Goal("rate", "mq-bridge", 1.2)]
    return Comparison(f"{count:,} orders, RabbitMQ to RabbitMQ", count, contenders, goals)
