"""Updates, inserts and deletes from JSON Lines, to a large Delta table that each has loaded."""

from dataclasses import replace

from bench import spark, to_table
from bench.changes import COLUMNS, KEYED, Accounts, Lane, saved
from bench.harness import FOREBAY, Bench, Comparison, Goal, Measurement, Trial

SPARK = "Spark's MERGE"
#: Enough for its joins not to spill.
SPARK_HEAP = "4g"


def compare(bench: Bench) -> Comparison:
    accounts, count = Accounts(bench.scaled(5_000_000)), bench.scaled(1_000_000)
    make = to_table.delta(bench)
    parquet, changes = saved(accounts.table(), "parquet"), saved(accounts.changes(count), "jsonl")

    def forebay(trial: Trial) -> Measurement:
        table = make(trial)
        lane = Lane(trial, table.target | KEYED, table.connections)
        lane.deliver(accounts.table(), accounts.rows)
        measurement = lane.deliver(accounts.changes(count), count)
        accounts.check(table, count)
        return measurement

    def merge(trial: Trial) -> Measurement:
        table, schema = make(trial), ", ".join(map(" ".join, COLUMNS.items()))
        trial = replace(trial, env={**trial.env, "SPARK_DRIVER_MEMORY": SPARK_HEAP})
        arguments = [parquet, changes, schema, table.folder]
        measurement = spark.measure(trial, "spark_merge", *arguments, with_tables=True)
        accounts.check(table, count)
        return measurement

    title = f"{count:,} changes to a Delta table of {accounts.rows:,} rows"
    goals = [Goal("rate", SPARK, 3), Goal("memory", None, 512)]
    return Comparison(title, count, {FOREBAY: forebay, SPARK: merge}, goals)
