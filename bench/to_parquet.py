"""Contenders that leave orders as Parquet, and the check that every value is the input's."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import duckdb
import pyarrow.parquet

from bench import orders
from bench.columns import DUCKDB_COLUMNS
from bench.harness import Contender, Measurement, Trial, check_equal

#: The folder, in a trial's own, that receives the Parquet files.
OUTPUT = "out"


def consumer(source: str | dict[str, str], **options: object) -> dict[str, object]:
    """Forebay's `consumers` table: the payloads of `source` as rows, with default settings."""
    return {"orders": {"from": source, "mode": "payload", "to": [f"changelog:{OUTPUT}"], **options}}


def _digest(table: str, paths: list[str]) -> object:
    """The number of rows, and a sum of hashes of all their values that ignores their order."""
    values = ", ".join(f"{name}::{kind}::VARCHAR" for name, kind in DUCKDB_COLUMNS.items())
    query = f"SELECT count(*), sum(hash(concat_ws('|', {values}))) FROM {table}"
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        return database.execute(query, [paths]).fetchone()


@cache
def _input_digest(count: int) -> object:
    return _digest(f"read_ndjson(?, columns = {DUCKDB_COLUMNS})", [str(orders.json_lines(count))])


def check_files(count: int, paths: list[str], owner: str) -> None:
    """Fails unless these files, or patterns, hold exactly the first `count` orders."""
    found = _digest("read_parquet(?, union_by_name = true)", paths)
    check_equal(found, _input_digest(count), f"the count and digest of {owner}'s rows")


def checked(count: int, contenders: dict[str, Contender]) -> dict[str, Contender]:
    """The same contenders, each of which must now leave exactly the first `count` orders."""

    def check(name: str, contender: Contender) -> Contender:
        def run(trial: Trial) -> Measurement:
            (trial.dir / OUTPUT).mkdir()
            measurement = contender(trial)
            check_files(count, [str(trial.dir / OUTPUT / "**/*.parquet")], name)
            return measurement

        return run

    return {name: check(name, contender) for name, contender in contenders.items()}


def holds_rows(trial: Trial, count: int) -> Callable[[], bool]:
    """The finishing line for a peer that does not end by itself."""
    rows: dict[Path, int] = {}

    def reached() -> bool:
        for path in (trial.dir / OUTPUT).rglob("*.parquet"):
            if path not in rows:
                rows[path] = pyarrow.parquet.read_metadata(path).num_rows
        return sum(rows.values()) >= count

    return reached
