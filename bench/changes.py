"""The keyed workload: a table of accounts, and seeded changes to random keys, as DuckDB's SQL.

Of ten changes, seven update a row of the table, two add a row and one deletes a row. `seq` orders
them. A delete has `op = 'D'`.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import duckdb

from bench.harness import Measurement, Trial, check_equal
from testbed.host import cached
from testbed.tables import Table

COLUMNS = {
    "id": "bigint",
    "seq": "bigint",
    "op": "string",
    "email": "string",
    "status": "string",
    "balance": "double",
    "visits": "bigint",
    "note": "string",
}
KEYED = {"key": ["id"], "version": "seq", "delete_when": "op = 'D'"}
PRIME = 2**31 - 1


def _random(salt: int, below: int) -> str:
    """By arithmetic, since DuckDB's own generator and hash differ between its versions."""
    mixed = f"((seq * 1103515245 + {salt * 987_654_321}) % {PRIME})"
    return f"({mixed} * {mixed} % {PRIME} % {below})"


def _rows(first: int, count: int, key: str, op: str) -> str:
    return f"""
        SELECT {key} AS id, seq, {op} AS op, 'u' || {_random(1, 10**9)} || '@example.org' AS email,
            ['open', 'paid', 'packed'][1 + {_random(2, 3)}] AS status,
            {_random(3, 10**6)} / 100 AS balance, {_random(4, 1000)} AS visits,
            CASE WHEN {_random(5, 3)} > 0 THEN 'ask for ' || {_random(6, 10**5)} END AS note
        FROM range({first}, {first + count}) AS numbers(seq)"""


def saved(query: str, suffix: str) -> Path:
    """The query's rows in a cached `jsonl`, `csv` or `parquet` file."""

    def write(folder: Path) -> None:
        folder.mkdir()
        duckdb.execute(f"COPY ({query}) TO '{folder}/rows.{suffix}'")

    name = f"changes-{zlib.crc32(query.encode()):08x}-{suffix}"
    return cached(name, "rows.*", write) / f"rows.{suffix}"


@dataclass(frozen=True)
class Accounts:
    rows: int

    def table(self) -> str:
        return _rows(0, self.rows, "seq", "'I'")

    def changes(self, count: int, after: int = 0) -> str:
        kind = _random(7, 10)
        key = f"CASE WHEN {kind} < 2 THEN seq ELSE {_random(8, self.rows)} END"
        op = f"CASE WHEN {kind} < 2 THEN 'I' WHEN {kind} = 2 THEN 'D' ELSE 'U' END"
        return _rows(self.rows + after, count, key, op)

    def check(self, table: Table, count: int) -> None:
        """Whether the table is what the first `count` changes leave."""
        expected = f"""
            WITH changes AS ({self.changes(count)})
            FROM ({self.table()}) ANTI JOIN changes USING (id)
            UNION ALL FROM (FROM changes QUALIFY seq = max(seq) OVER (PARTITION BY id))
            WHERE op <> 'D'"""
        digest = f"SELECT count(*), sum(hash({', '.join(COLUMNS)})) FROM"
        found = table.run("duck().sql(f'{digest} {t.duckdb_scan()}').fetchone()", digest=digest)
        wanted = table.run("duck().sql(query).fetchone()", query=f"{digest} ({expected})")
        check_equal(found, wanted, "the table's rows and their digest")


class Lane:
    """A consumer of a folder, which goes on from where its last run ended."""

    def __init__(self, trial: Trial, target: object, connections: object) -> None:
        self.trial, self.connections, self.messages = trial, connections, 0
        self.consumer = {"from": "file:in", "mode": "payload", "to": [target]}
        (trial.dir / "in").mkdir()

    def deliver(self, query: str, count: int, **options: object) -> Measurement:
        (self.trial.dir / f"in/{self.messages:010}.jsonl").hardlink_to(saved(query, "jsonl"))
        self.messages += count
        consumers = {"accounts": {**self.consumer, **options}}
        return self.trial.forebay_until_idle(
            self.messages, connections=self.connections, consumers=consumers
        )
