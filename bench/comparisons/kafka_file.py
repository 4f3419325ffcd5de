"""A preloaded Kafka topic to one file, a message a line. Connect's file sink makes no fsync."""

import filecmp
import sys

from bench import kafka, orders
from bench.harness import FOREBAY, Bench, Comparison, Goal, Measurement, Trial, check_equal
from testbed import maven

CONNECT, OUTPUT = "Kafka Connect", "out.jsonl"
ARTIFACTS = [f"org.apache.kafka:connect-{name}:4.3.0" for name in ["runtime", "file"]]
GOALS = [Goal("rate", CONNECT, 3), Goal("cpu", CONNECT, 0.33)]


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1_000_000)
    source = orders.json_lines(count)
    size_bytes = source.stat().st_size
    jars = maven.libraries("kafka-connect", *ARTIFACTS, maven.LOGGER)
    broker = kafka.connect(bench)
    # One partition, since one file has one writer. So the output must equal the input.
    topic = kafka.topic_of(broker, orders.bodies(count), partitions=1)

    def checked(trial: Trial, measurement: Measurement) -> Measurement:
        check_equal(filecmp.cmp(source, trial.dir / OUTPUT, shallow=False), True, "equal files")
        return measurement

    def forebay(trial: Trial) -> Measurement:
        def finished() -> bool:
            file = trial.dir / OUTPUT
            return file.exists() and file.stat().st_size >= size_bytes

        connections = {broker.type: broker.connection()}
        consumers = {"orders": {"from": kafka.from_the_start(topic), "to": [f"file:{OUTPUT}"]}}
        return checked(trial, trial.forebay(finished, connections=connections, consumers=consumers))

    def connect(trial: Trial) -> Measurement:
        arguments = map(str, [jars, broker.url, topic.name, OUTPUT, size_bytes])
        command = [sys.executable, "-m", "bench.peers.kafka_connect", *arguments]
        return checked(trial, trial.measure_self_timed(command))

    contenders = {FOREBAY: forebay, CONNECT: connect}
    return Comparison(f"{count:,} orders, Kafka to a file", count, contenders, GOALS)
