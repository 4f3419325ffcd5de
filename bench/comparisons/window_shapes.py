"""Windows whose cost could grow faster than their rows, each beside its plainest kind."""

import random
from collections.abc import Sequence

import duckdb

from bench.harness import Bench, Comparison, Contender, Goal, Measurement, Trial, check_equal
from bench.to_parquet import OUTPUT, consumer

START_S = 1_500_000_000
COLUMNS = [{"name": "at", "type": "timestamp", "pattern": "epoch_s"}]
TUMBLING, SLIDING = "windows of 1 s", "windows of 1 h, each second"
ORDERED, SHUFFLED = "one key's sessions, in order", "the same, shuffled"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(200_000)

    def contender(seconds: Sequence[int], overlap: int, **window: str) -> Contender:
        def run(trial: Trial) -> Measurement:
            # Two much later rows close every window.
            lines = (f'{{"at": {START_S + it}}}\n' for it in [*seconds, 10**8, 10**8])
            (trial.dir / "in.jsonl").write_text("".join(lines))
            consumers = consumer(
                "file:in.jsonl",
                schema={"columns": COLUMNS},
                watermark={"column": "at", "delay": "100d"},
                window=window | {"aggregate": {"n": "count(*)"}},
            )
            measurement = trial.forebay_until_idle(count + 2, consumers=consumers)
            total = duckdb.execute(
                "SELECT sum(n) FROM read_parquet(?)", [f"{trial.dir / OUTPUT}/*.parquet"]
            )
            check_equal(total.fetchone(), (count * overlap,), "the rows in all windows")
            return measurement

        return run

    dense, apart = [it // 10 for it in range(count)], range(0, 10 * count, 10)
    contenders = {
        TUMBLING: contender(dense, 1, size="1s"),
        SLIDING: contender(dense, 3600, size="1h", slide="1s"),
        ORDERED: contender(apart, 1, gap="1s"),
        SHUFFLED: contender(random.Random(1).sample(apart, count), 1, gap="1s"),
    }
    goals = [Goal("cpu", TUMBLING, 2, SLIDING), Goal("cpu", ORDERED, 2, SHUFFLED)]
    return Comparison(f"{count:,} rows in windows", count, contenders, goals, spools=False)
