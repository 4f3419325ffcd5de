"""The work of `json-parquet` with a `where`, a five-column `select` and one hash."""

import hashlib
import hmac
from collections.abc import Callable
from pathlib import Path

import duckdb

from bench import orders
from bench.columns import DUCKDB_COLUMNS
from bench.harness import (
    FOREBAY,
    Bench,
    Comparison,
    Contender,
    Goal,
    Measurement,
    Trial,
    check_equal,
)
from bench.peers.duckdb_shaped import KEY, SELECT, WHERE, query
from bench.to_parquet import OUTPUT, checked, consumer

UNSHAPED = "forebay, unshaped"
# DuckDB sums the same products as Forebay, so they agree to the last bit.
DIGEST = "SELECT count(*), sum(hash(id, ordered_at, country, email, gross)), min(email) FROM"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(1_000_000)
    source = orders.json_lines(count)
    plain = consumer(f"file:{source}")
    mask = {"mask": {"customer.email": "hash"}, "mask_key": KEY}
    shaped = consumer(f"file:{source}", where=WHERE, select=SELECT, **mask)
    expected = _expected(source)

    def check(name: str, contender: Contender) -> Callable[[Trial], Measurement]:
        def run(trial: Trial) -> Measurement:
            (trial.dir / OUTPUT).mkdir()
            measurement = contender(trial)
            found = duckdb.execute(f"{DIGEST} read_parquet(?)", [f"{trial.dir / OUTPUT}/*.parquet"])
            check_equal(found.fetchone(), expected, f"the count and digest of {name}'s rows")
            return measurement

        return run

    contenders: dict[str, Contender] = {
        FOREBAY: check(FOREBAY, lambda trial: trial.forebay_until_idle(count, consumers=shaped)),
        **checked(count, {UNSHAPED: lambda it: it.forebay_until_idle(count, consumers=plain)}),
        "DuckDB": check("DuckDB", lambda trial: trial.peer("duckdb_shaped", source, OUTPUT)),
    }
    goals = [Goal("cpu", UNSHAPED, 1.25)]
    return Comparison(f"{count:,} orders, filtered and masked", count, contenders, goals)


def _expected(source: Path) -> object:
    """DuckDB's own result, once Python's HMAC has agreed with the one that is written in SQL."""
    with duckdb.connect() as database:
        database.read_json(str(source), columns=DUCKDB_COLUMNS).create_view("orders")
        clear = database.execute(f"SELECT customer.email FROM orders WHERE {WHERE} LIMIT 1")
        signed = hmac.new(KEY.encode(), clear.fetchall()[0][0].encode(), hashlib.sha256).hexdigest()
        first = database.execute(f"SELECT email FROM ({query()}) LIMIT 1").fetchone()
        check_equal(first, (signed,), "the HMAC in SQL")
        return database.execute(f"{DIGEST} ({query()})").fetchone()
