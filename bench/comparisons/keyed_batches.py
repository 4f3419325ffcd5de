"""Batches of changes of one size, to a keyed table and to one with ten times its rows."""

from dataclasses import replace

from bench import to_table
from bench.changes import KEYED, Accounts, Lane
from bench.harness import Bench, Comparison, Contender, Goal, Measurement, Trial

BATCHES = 20
FIRST, EACH = "ms to start and take one batch", "ms a further batch"


def compare(bench: Bench) -> Comparison:
    size = bench.scaled(10_000)
    batch = {"messages": size, "ttl": "10s"}

    def contender(make: to_table.MakeTable, accounts: Accounts) -> Contender:
        def run(trial: Trial) -> Measurement:
            table, count = make(trial), (1 + BATCHES) * size
            lane = Lane(trial, table.target | KEYED, table.connections)
            lane.deliver(accounts.table(), accounts.rows)
            one = lane.deliver(accounts.changes(size), size, batch=batch)
            many = lane.deliver(accounts.changes(count, after=size), count, batch=batch)
            accounts.check(table, size + count)
            each_s = (many.wall_s - one.wall_s) / BATCHES
            return replace(many, figures={FIRST: one.wall_s * 1000, EACH: each_s * 1000})

        return run

    contenders, goals = {}, []
    for name, make in {"Delta": to_table.delta(bench), "Iceberg": to_table.iceberg(bench)}.items():
        small, large = f"{name}, small", f"{name}, large"
        contenders[small] = contender(make, Accounts(bench.scaled(1_000_000)))
        contenders[large] = contender(make, Accounts(bench.scaled(10_000_000)))
        goals.append(Goal(EACH, small, 2, large))
    title = (
        f"{1 + BATCHES} batches of {size:,} changes, to tables of "
        f"{bench.scaled(1_000_000):,} and {bench.scaled(10_000_000):,} rows"
    )
    return Comparison(title, (1 + BATCHES) * size, contenders, goals, spools=False)
