"""A preloaded Kafka topic to Parquet."""

from bench import kafka, orders, spark
from bench.harness import FOREBAY, Bench, Comparison, Goal, Measurement, Trial
from bench.to_parquet import OUTPUT, checked, consumer

SPARK = "Spark"
GOALS = [Goal("rate", SPARK, 6), Goal("cpu", SPARK, 0.2), Goal("memory", SPARK, 0.1)]


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1_000_000)
    broker = kafka.connect(bench)
    topic = kafka.topic_of(broker, orders.bodies(count))

    def forebay(trial: Trial) -> Measurement:
        connections = {broker.type: broker.connection()}
        consumers = consumer(kafka.from_the_start(topic))
        return trial.forebay_until_idle(count, connections=connections, consumers=consumers)

    def structured_streaming(trial: Trial) -> Measurement:
        return spark.measure(trial, "spark_parquet", broker.url, topic.name, OUTPUT)

    contenders = checked(count, {FOREBAY: forebay, SPARK: structured_streaming})
    return Comparison(f"{count:,} orders, Kafka to Parquet", count, contenders, GOALS)
