"""What the comparisons that end in a Delta or Iceberg table share."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from bench import kafka
from bench.harness import FOREBAY, Bench, Contender, Goal, Measurement, Trial
from bench.to_parquet import check_files, checked, consumer
from testbed.brokers import Queue
from testbed.brokers.kafka import Kafka
from testbed.iceberg import Catalog
from testbed.tables import Table, Tools

CHANGE_LOG = "forebay to a change log"
GOALS = [Goal("rate", CHANGE_LOG, 0.85), Goal("memory", None, 256)]
MakeTable = Callable[[Trial], Table]


def tools(bench: Bench) -> Tools:
    folder = Path(bench.services.enter_context(tempfile.TemporaryDirectory()))
    return bench.services.enter_context(closing(Tools(folder)))


def delta(bench: Bench) -> MakeTable:
    readers = tools(bench)
    return lambda trial: Table.delta(readers, trial.dir / "table")


def iceberg(bench: Bench) -> MakeTable:
    readers, catalog = tools(bench), Catalog(bench.services.settings("iceberg"))
    return lambda _: Table.iceberg(readers, catalog)


def into(make: MakeTable, count: int, write: Callable[[Trial, Table], Measurement]) -> Contender:
    """A contender whose new table must then hold exactly the first `count` orders."""

    def run(trial: Trial) -> Measurement:
        table = make(trial)
        measurement = write(trial, table)
        check_files(count, [it.removeprefix("file:") for it in table.run("t.files()")], "the table")
        return measurement

    return run


def forebays(make: MakeTable, count: int, broker: Kafka, topic: Queue) -> dict[str, Contender]:
    """Forebay from a topic into the table, and into a change log."""

    def run(trial: Trial, table: Table | None = None) -> Measurement:
        connections = {broker.type: broker.connection(), **(table.connections if table else {})}
        to = {"to": [table.target]} if table else {}
        consumers = consumer(kafka.from_the_start(topic), **to)
        return trial.forebay_until_idle(count, connections=connections, consumers=consumers)

    return {FOREBAY: into(make, count, run), **checked(count, {CHANGE_LOG: run})}
