"""Messages of 30 MiB, one after another, to four change logs under `memory_limit = "512MiB"`."""

import json
import random
from collections.abc import Callable

import duckdb

from bench import orders
from bench.harness import Bench, Comparison, Contender, Goal, Measurement, Trial, check_equal
from testbed import toml

MESSAGES, TARGETS, LIMIT_MIB = 12, 4, 512


def compare(bench: Bench) -> Comparison:
    size_bytes = bench.scaled(30 << 20)

    def array() -> tuple[str, int]:
        rows = list(orders.generate(size_bytes // 520))
        return json.dumps(rows, ensure_ascii=False, separators=(",", ":"), default=str), len(rows)

    def text() -> tuple[str, int]:
        return json.dumps({"text": random.Random(1).randbytes(size_bytes // 2).hex()}), 1

    def contender(make: Callable[[], tuple[str, int]]) -> Contender:
        def run(trial: Trial) -> Measurement:
            message, rows = make()
            with (trial.dir / "in.jsonl").open("w") as file:
                file.writelines([f"{message}\n"] * MESSAGES)
            logs = [f"out{number}" for number in range(TARGETS)]
            consumer = {
                "from": "file:in.jsonl",
                "mode": "payload",
                "to": [f"changelog:{it}" for it in logs],
            }
            config = {"memory_limit": f"{LIMIT_MIB}MiB", "consumers": {"large": consumer}}
            (trial.dir / "forebay.toml").write_text(toml.document(config))
            measurement = trial.measure([trial.binary, "run", "--until-idle", "1s"])
            for log in logs:
                found = duckdb.execute(
                    "SELECT count(*) FROM read_parquet(?)", [f"{trial.dir / log}/*.parquet"]
                )
                check_equal(found.fetchone(), (rows * MESSAGES,), f"the rows of {log}")
            return measurement

        return run

    contenders = {"arrays of orders": contender(array), "one text each": contender(text)}
    goals = [Goal("memory", None, LIMIT_MIB, name) for name in contenders]
    return Comparison(
        f"{MESSAGES} large messages to {TARGETS} change logs", None, contenders, goals
    )
