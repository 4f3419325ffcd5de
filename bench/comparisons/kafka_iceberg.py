"""A preloaded Kafka topic to an Iceberg table, through Apache's REST catalog."""

import sys

from bench import kafka, orders, to_table
from bench.harness import Bench, Comparison, Goal, Measurement, Trial
from bench.peers.arrow_orders import SCHEMA
from testbed import maven
from testbed.services.iceberg import VERSION
from testbed.tables import Table

CONNECT = "Kafka Connect"
ARTIFACTS = [
    "org.apache.kafka:connect-runtime:4.3.0",
    *(f"org.apache.iceberg:iceberg-{it}:{VERSION}" for it in ["kafka-connect", "parquet", "orc"]),
    *(f"org.apache.hadoop:hadoop-client-{name}:3.4.1" for name in ["api", "runtime"]),
]


def compare(bench: Bench) -> Comparison:
    count, broker, make = bench.scaled(1_000_000), kafka.connect(bench), to_table.iceberg(bench)
    jars = maven.libraries("kafka-connect-iceberg", *ARTIFACTS, maven.LOGGER)
    topic = kafka.topic_of(broker, orders.bodies(count))

    def connect(trial: Trial, table: Table) -> Measurement:
        create = """
            t.catalog.create_namespace(t.name.partition(".")[0])
            bool(t.catalog.create_table(t.name, schema))
        """
        table.run(create, schema=SCHEMA)
        topics = [topic.name, broker.create().name]
        place = [table.place["url"], table.place["name"], table.folder]
        arguments = map(str, [jars, broker.url, *topics, *place, count])
        command = [sys.executable, "-m", "bench.peers.connect_iceberg", *arguments]
        return trial.measure_self_timed(command)

    contenders = to_table.forebays(make, count, broker, topic)
    contenders[CONNECT] = to_table.into(make, count, connect)
    goals = [Goal("rate", CONNECT, 3), Goal("cpu", CONNECT, 0.25), *to_table.GOALS]
    return Comparison(f"{count:,} orders, Kafka to Iceberg", count, contenders, goals)
