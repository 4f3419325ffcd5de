"""Seeded streams give the same windows, of the same types, here and in a live Spark."""

import json
import random
from collections import Counter

import pyarrow.parquet
import pytest
from pyspark.sql import functions
from pyspark.sql.pandas.types import from_arrow_schema

from conftest import skipped_if_not_installed
from testbed.feed import consume, deliver
from testbed.spark import local_session

COLUMNS = {
    "ts": "timestamp",
    "key": "string",
    "flag": "boolean",
    "ratio": "double",
    "whole": "int",
    "amount": "decimal(20,2)",
    "note": "string",
    "day": "date",
}
AGGREGATE = {
    "rows": "count(*)",
    **{f"{each}_note": f"{each}(note)" for each in ["count", "min", "max"]},
    **{f"{each}_{of}": f"{each}({of})" for each in ["sum", "avg"] for of in ["whole", "amount"]},
    **{f"{each}_ratio": f"{each}(ratio)" for each in ["sum", "avg", "min"]},
    "max_amount": "max(amount)",
    "min_day": "min(day)",
}
#: Spans in milliseconds, the watermark's delay, and the key.
CASES = {
    "tumbling": ({"size": 1000}, 700, ["key", "flag"]),
    "tumbling_without_a_key": ({"size": 700}, 0, []),
    "sliding": ({"size": 1000, "slide": 300}, 500, ["ratio"]),
    "sessions": ({"gap": 150}, 900, ["key"]),
    "sessions_without_delay": ({"gap": 400}, 0, ["key", "flag"]),
}
BATCHES = 4


@pytest.fixture(scope="module")
def spark():
    with skipped_if_not_installed(), local_session() as session:
        yield session


def random_row(rng, around_ms):
    # Most times lie on a grid, so that they meet the bounds of windows and the watermark.
    micros = (around_ms + 50 * rng.randint(-40, 10)) * 1000 + rng.choice([0, 0, 0, 1, -1, 999])
    row = {
        "ts": f"2026-01-01T00:00:{micros // 10**6:02}.{micros % 10**6:06}Z",
        "key": rng.choice(["a", "A", "", "é"]),
        "flag": rng.random() < 0.5,
        # Sums of these are exact in any order.
        "ratio": rng.choice([-0.0, 0.0, 0.25, -1.5, 1024.0]),
        "whole": rng.randint(-(2**31), 2**31 - 1),
        "amount": f"{rng.randint(-(10**17), 10**17)}.{rng.randrange(100):02}",
        "note": rng.choice(["x", "Z", "ß", "\uff5e", "😀", ""]),
        "day": f"19{rng.randint(60, 80)}-02-28",
    }
    return {name: None if rng.random() < 0.08 else value for name, value in row.items()}


def spark_windows(spark, folder, spans, delay_ms, by):
    schema = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
    rows = spark.readStream.schema(schema).option("mode", "FAILFAST").json(str(folder))
    lengths = [f"{ms} milliseconds" for ms in spans.values()]
    window = (functions.session_window if "gap" in spans else functions.window)("ts", *lengths)
    grouped = rows.withWatermark("ts", f"{delay_ms} milliseconds").groupBy(window.alias("w"), *by)
    totals = grouped.agg(*(functions.expr(text).alias(name) for name, text in AGGREGATE.items()))
    return totals.selectExpr("w.start AS window_start", "w.end AS window_end", *by, *AGGREGATE)


def as_counter(tables):
    return Counter(tuple(row.values()) for table in tables for row in table.to_pylist())


@pytest.mark.parametrize("case", CASES)
def test_each_batch_closes_the_same_windows_as_in_spark(spark, forebay, tmp_path, case):
    (spans, delay_ms, by), rng, folder = CASES[case], random.Random(case), tmp_path / "in"
    folder.mkdir()
    consume(
        forebay,
        "changelog:lake",
        schema={"columns": [{"name": name, "type": kind} for name, kind in COLUMNS.items()]},
        watermark={"column": "ts", "delay": f"{delay_ms}ms"},
        window={key: f"{ms}ms" for key, ms in spans.items()} | {"by": by, "aggregate": AGGREGATE},
    )
    windows = spark_windows(spark, folder, spans, delay_ms, by)
    writer = windows.writeStream.format("memory").queryName(case)
    query = writer.option("checkpointLocation", str(tmp_path / "checkpoint")).start()
    try:
        for number in range(BATCHES):
            rows = [random_row(rng, 5000 + 900 * number) for _ in range(120)]
            if number == BATCHES - 1:
                # One alone would pass for a wrong date.
                rows += [{"ts": "2026-01-02T00:00:00Z"}] * 2
            (tmp_path / "next").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            (tmp_path / "next").rename(folder / f"{number}.json")
            lane = deliver(forebay, [rows])
            query.processAllAvailable()
            files = (forebay.dir / "lake").rglob("*.parquet")
            ours = [pyarrow.parquet.read_table(file, columns=windows.columns) for file in files]
            assert as_counter(ours) == as_counter([spark.table(case).toArrow()]), number
    finally:
        query.stop()
    assert from_arrow_schema(ours[0].schema).simpleString() == windows.schema.simpleString()
    assert lane["rows"] > 5
    assert lane["late_rows"] > 50
