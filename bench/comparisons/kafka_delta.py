"""A preloaded Kafka topic to a Delta table on the local disk."""

from bench import kafka, orders, spark, to_table
from bench.harness import Bench, Comparison, Goal, Measurement, Trial
from testbed.tables import Table

SPARK = "Spark"


def compare(bench: Bench) -> Comparison:
    count, broker, make = bench.scaled(1_000_000), kafka.connect(bench), to_table.delta(bench)
    topic = kafka.topic_of(broker, orders.bodies(count))

    def structured_streaming(trial: Trial, table: Table) -> Measurement:
        arguments = [broker.url, topic.name, table.folder]
        return spark.measure(trial, "spark_delta", *arguments, with_tables=True)

    contenders = to_table.forebays(make, count, broker, topic)
    contenders[SPARK] = to_table.into(make, count, structured_streaming)
    goals = [Goal("rate", SPARK, 4), *to_table.GOALS]
    return Comparison(f"{count:,} orders, Kafka to Delta", count, contenders, goals)
