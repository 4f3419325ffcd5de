"""A day's commits at one message a second, made as fast as they go."""

from dataclasses import replace
from statistics import mean

from bench import orders, to_table
from bench.harness import Bench, Comparison, Contender, Goal, Measurement, Trial
from bench.to_parquet import consumer
from testbed.tables import Table

ROWS_A_COMMIT = 10
FILES, EARLY, LATE, GROWTH = "Live files", "ms a commit, early", "ms a commit, late", "Late ÷ early"
#: The commits whose mean counts: around the hundredth, and the last. Each has rounds of upkeep.
WINDOW = 128


def compare(bench: Bench) -> Comparison:
    commits = max(bench.scaled(8640), 2 * WINDOW)
    count = commits * ROWS_A_COMMIT

    def write(trial: Trial, table: Table) -> Measurement:
        batch = {"messages": ROWS_A_COMMIT, "ttl": "10s"}
        consumers = consumer(f"file:{orders.json_lines(count)}", to=[table.target], batch=batch)
        run = trial.forebay_until_idle(count, connections=table.connections, consumers=consumers)
        # A file's name has its batch. A merged file may have the same number, and is larger.
        files = sorted(table.folder.rglob("forebay-*.parquet"), key=lambda it: -it.stat().st_size)
        written_ms = {int(it.name.split("-")[3]): it.stat().st_mtime * 1000 for it in files}
        early, late = (
            mean(written_ms[it + 1] - written_ms[it] for it in range(first, first + WINDOW))
            for first in (100 - WINDOW // 2, commits - WINDOW)
        )
        figures = {FILES: len(table.live_files()), EARLY: early, LATE: late, GROWTH: late / early}
        return replace(run, figures=figures)

    contenders: dict[str, Contender] = {
        "Delta": to_table.into(to_table.delta(bench), count, write),
        "Iceberg": to_table.into(to_table.iceberg(bench), count, write),
    }
    bounds = {FILES: 49, GROWTH: 2}
    goals = [Goal(figure, None, bounds[figure], name) for name in contenders for figure in bounds]
    title = f"{commits:,} commits of {ROWS_A_COMMIT} orders"
    return Comparison(title, None, contenders, goals, spools=False)
