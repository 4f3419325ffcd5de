"""A preloaded RabbitMQ queue to Parquet, over AMQP 1.0 and over AMQP 0-9-1."""

from contextlib import closing

from bench import orders, rabbitmq
from bench.harness import FOREBAY, Bench, Comparison, Goal, Measurement, Trial
from bench.to_parquet import checked, consumer
from testbed.brokers.amqp import AmqpOnRabbitMq

NATIVE = "forebay over 0-9-1"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(150_000)
    bodies = orders.bodies(count)
    broker = rabbitmq.connect(bench)
    amqp = bench.services.enter_context(closing(AmqpOnRabbitMq(broker.settings)))
    connections = {each.type: each.connection() for each in (broker, amqp)}

    def drain(trial: Trial, prefix: str) -> Measurement:
        with rabbitmq.queue_of(broker, bodies) as queue:
            consumers = consumer(prefix + queue.name)
            return trial.forebay_until_idle(count, connections=connections, consumers=consumers)

    contenders = {
        FOREBAY: lambda trial: drain(trial, "amqp:/queues/"),
        NATIVE: lambda trial: drain(trial, "rabbitmq:"),
    }
    title = f"{count:,} orders, RabbitMQ to Parquet over AMQP 1.0"
    return Comparison(title, count, checked(count, contenders), [Goal("rate", NATIVE, 0.7)])
