"""Spark reads orders that wait in a `spark:` lane, or reads and parses them from Kafka.

Both servers are loaded first. The CPU is Spark's, with its Python workers, and not the server's.
"""

from contextlib import closing

from bench import kafka, orders, spark
from bench.columns import FOREBAY_COLUMNS
from bench.harness import TIMEOUT_S, Bench, Comparison, Goal, Measurement, Trial, check_equal
from testbed import free_port, wait_until
from testbed.forebay import Forebay
from testbed.host import LOOPBACK

FROM_FOREBAY, FROM_KAFKA = "Spark from forebay", "Spark from Kafka"
TOKEN = "bench"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(3_000_000)
    broker = kafka.connect(bench)
    topic = kafka.topic_of(broker, orders.bodies(count))
    digests: list[int] = []

    def read(trial: Trial, *args: str) -> Measurement:
        measurement = spark.measure(trial, "spark_read", *args)
        lines = [line.split() for line in trial.stdout.splitlines() if line.startswith("digest ")]
        check_equal(sum(int(line[1]) for line in lines), count, "the count of rows")
        digests.append(sum(int(line[2]) for line in lines))
        check_equal(digests[-1], digests[0], "the digest of the values, beside the first trial's")
        return measurement

    def from_forebay(trial: Trial) -> Measurement:
        listen = f"{LOOPBACK}:{free_port()}"
        columns = [{"name": name, "type": kind} for name, kind in FOREBAY_COLUMNS.items()]
        consumer = {
            "from": kafka.from_the_start(topic),
            "mode": "payload",
            "schema": {"columns": columns},
            "to": [{"address": "spark:rows", "token": TOKEN}],
        }
        with closing(Forebay(bench.binary, trial.dir / "node")) as node:
            node.env.update(trial.env)
            node.config(
                server={"listen": listen},
                connections={broker.type: broker.connection()},
                consumers={"orders": consumer},
            )
            node.start()
            wait_until(lambda: node.lane("orders")["held"] == count, "the lane's rows", TIMEOUT_S)
            return read(trial, "forebay", f"http://{listen}", TOKEN)

    def from_kafka(trial: Trial) -> Measurement:
        return read(trial, "kafka", broker.url, topic.name)

    contenders = {FROM_FOREBAY: from_forebay, FROM_KAFKA: from_kafka}
    goals = [Goal("rate", FROM_KAFKA, 1, subject=FROM_FOREBAY)]
    return Comparison(f"{count:,} orders into Spark", count, contenders, goals, spools=False)
