"""Messages of 30 MiB, one after another, to four change logs under `memory_limit = "512MiB"`."""

import io
import json
import random
from collections.abc import Callable

import duckdb
import fastavro

from bench import orders
from bench.harness import Bench, Comparison, Contender, Goal, Measurement, Trial, check_equal
from testbed import toml

MESSAGES, TARGETS, LIMIT_MIB = 12, 4, 512


def compare(bench: Bench) -> Comparison:
    size_bytes = bench.scaled(30 << 20)

    def array() -> tuple[bytes, int]:
        rows = list(orders.generate(size_bytes // 520))
        text = json.dumps(rows, ensure_ascii=False, separators=(",", ":"), default=str)
        return text.encode(), len(rows)

    def text() -> tuple[bytes, int]:
        return json.dumps({"text": random.Random(1).randbytes(size_bytes // 2).hex()}).encode(), 1

    def compressed() -> tuple[bytes, int]:
        """A few kilobytes, which take about 140 MiB as they are decoded."""
        field = {"name": "items", "type": {"type": "array", "items": "int"}}
        schema, container = {"type": "record", "name": "List", "fields": [field]}, io.BytesIO()
        fastavro.writer(container, schema, [{"items": [1] * (size_bytes // 10)}], codec="deflate")
        return container.getvalue(), 1

    def contender(make: Callable[[], tuple[bytes, int]], format_name: str = "json") -> Contender:
        def run(trial: Trial) -> Measurement:
            message, rows = make()
            (trial.dir / "in").mkdir()
            for number in range(MESSAGES):
                (trial.dir / f"in/{number:02}.{format_name}").write_bytes(message)
            logs = [f"out{number}" for number in range(TARGETS)]
            consumer = {
                "from": "file:in",
                "mode": "payload",
                "format": format_name,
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

    contenders = {
        "arrays of orders": contender(array),
        "one text each": contender(text),
        "small Avro that grows": contender(compressed, "avro"),
    }
    goals = [Goal("memory", None, LIMIT_MIB, name) for name in contenders]
    return Comparison(
        f"{MESSAGES} large messages to {TARGETS} change logs", None, contenders, goals
    )
