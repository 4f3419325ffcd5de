"""A preloaded subscription of Google's emulator to Parquet. The emulator sets the pace."""

from collections.abc import Callable
from contextlib import closing

from bench import orders
from bench.harness import FOREBAY, Bench, Comparison, Contender, Goal, Measurement, Trial
from bench.to_parquet import OUTPUT, checked, consumer
from testbed.brokers import Message, Queue
from testbed.brokers.pubsub import PubSub

GOOGLE = "Google's client and pyarrow"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(100_000)
    messages = [Message(body) for body in orders.bodies(count)]
    broker = bench.services.enter_context(closing(PubSub(bench.services.settings("pubsub"))))

    def forebay(trial: Trial, queue: Queue) -> Measurement:
        connections = {broker.type: broker.connection()}
        consumers = consumer(queue.source)
        # The emulator pauses for longer than the usual wait, and the goal is on CPU alone.
        return trial.forebay_until_idle(count, "2s", connections=connections, consumers=consumers)

    def google(trial: Trial, queue: Queue) -> Measurement:
        host = broker.url.removeprefix("http://")
        return trial.peer("pubsub_parquet", host, broker.subscription_path(queue), count, OUTPUT)

    def preloaded(drain: Callable[[Trial, Queue], Measurement]) -> Contender:
        def run(trial: Trial) -> Measurement:
            queue = broker.create(ack_deadline_seconds=60)
            broker.send(queue, messages)
            measurement = drain(trial, queue)
            broker.delete(queue)
            return measurement

        return run

    contenders = checked(count, {FOREBAY: preloaded(forebay), GOOGLE: preloaded(google)})
    title = f"{count:,} orders, Pub/Sub to Parquet"
    return Comparison(title, count, contenders, [Goal("cpu", GOOGLE, 0.2)])
