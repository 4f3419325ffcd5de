"""Orders into a Postgres table: Forebay from JSON Lines, and `psql` from a ready-made CSV file."""

from collections.abc import Callable

from bench import orders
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
from testbed import unique
from testbed.postgres import Postgres

PEER = r"psql \copy"
COLUMNS = {
    "id": "bigint",
    "reference": "text",
    "ordered_at": "text",
    "status": "text",
    "express": "boolean",
    "country": "text",
    "customer": "jsonb",
    "total": "double precision",
    "note": "text",
    "lines": "jsonb",
}
# Seeded with the id, so that a value in the wrong row changes the sum. Equal numbers in `jsonb`
# hash alike however they are spelt.
DIGEST = f"count(*), sum(hash_record_extended(ROW({', '.join(COLUMNS)}), id))"


def compare(bench: Bench) -> Comparison:
    count = bench.scaled(500_000)
    json_lines, csv_file = orders.json_lines(count), orders.csv_file(count)
    server = Postgres(bench.services.settings("postgres"))
    digests: list[object] = []

    def forebay(trial: Trial, table: str) -> Measurement:
        consumer = {"from": f"file:{json_lines}", "mode": "payload", "to": [f"db:{table}"]}
        return trial.forebay_until_idle(
            count, connections={"db": server.connection()}, consumers={"orders": consumer}
        )

    def psql(trial: Trial, table: str) -> Measurement:
        copy = rf"\copy {table} FROM '{csv_file}' (FORMAT csv, HEADER, ENCODING 'UTF8')"
        return trial.measure([server.settings["PSQL"], "-X", "-c", copy, server.url])

    def contender(load: Callable[[Trial, str], Measurement]) -> Contender:
        def run(trial: Trial) -> Measurement:
            table = unique("orders")
            columns = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
            server.query(f"CREATE TABLE {table} ({columns}) WITH (autovacuum_enabled = false)")
            try:
                server.query("CHECKPOINT")
                measurement = load(trial, table)
                (digest,) = server.query(f"SELECT {DIGEST} FROM {table}")
            finally:
                server.query(f"DROP TABLE {table}")
            digests.append(digest)
            check_equal(digest["count"], count, f"the rows from {load.__name__}")
            check_equal(digest, digests[0], f"the digest from {load.__name__}")
            return measurement

        return run

    # Both would take TLS if offered, but each with a library of its own.
    server.url += "?sslmode=disable"
    contenders = {FOREBAY: contender(forebay), PEER: contender(psql)}
    title = f"{count:,} orders into Postgres"
    return Comparison(title, count, contenders, [Goal("rate", PEER, 0.8)])
