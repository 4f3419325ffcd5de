"""A preloaded Kafka topic of Protobuf to Parquet."""

import shutil
import tempfile
from pathlib import Path

from bench import kafka, orders
from bench.harness import FOREBAY, Bench, Comparison, Goal, Measurement, Trial
from bench.to_parquet import OUTPUT, checked, consumer
from testbed.protos import descriptor_set, message_class

PEER = "protobuf and pyarrow"
PROTO = Path(__file__).parents[1] / "order.proto"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1_000_000)
    folder = Path(bench.services.enter_context(tempfile.TemporaryDirectory()))
    shutil.copy(PROTO, folder)
    descriptors = descriptor_set(folder, PROTO.name)
    order, broker = message_class(descriptors, "Order"), kafka.connect(bench)
    topic = kafka.topic_of(
        broker, [order(**it).SerializeToString() for it in orders.generate(count)]
    )

    def forebay(trial: Trial) -> Measurement:
        schema = {"schema_file": str(PROTO)}
        consumers = consumer(kafka.from_the_start(topic), format="protobuf", protobuf=schema)
        connections = {broker.type: broker.connection()}
        return trial.forebay_until_idle(count, connections=connections, consumers=consumers)

    def python(trial: Trial) -> Measurement:
        return trial.peer("protobuf_parquet", descriptors, broker.url, topic.name, count, OUTPUT)

    contenders = checked(count, {FOREBAY: forebay, PEER: python})
    return Comparison(
        f"{count:,} orders, Protobuf to Parquet", count, contenders, [Goal("rate", PEER, 3)]
    )
