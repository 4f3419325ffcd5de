"""Upserts into a loaded Postgres table: Forebay from JSON Lines, and `psql` from a CSV file.

Nothing is deleted, and the spool gives the order, so any release of Forebay can be measured.
"""

from collections.abc import Callable

from bench.changes import COLUMNS, Accounts, Lane, saved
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

PEER = r"psql \copy and INSERT ON CONFLICT"
TYPES = {"string": "text", "double": "double precision"}
DEFINITION = ", ".join(f"{name} {TYPES.get(kind, kind)}" for name, kind in COLUMNS.items())
DIGEST = f"count(*), sum(hash_record_extended(ROW({', '.join(COLUMNS)}), id))"
UPDATE = ", ".join(f"{name} = excluded.{name}" for name in COLUMNS if name != "id")


def compare(bench: Bench) -> Comparison:
    accounts, count = Accounts(bench.scaled(500_000)), bench.scaled(500_000)
    server = Postgres(bench.services.settings("postgres"))
    digests: list[object] = []

    def settle(table: str) -> None:
        server.query(f"VACUUM ANALYZE {table}")
        server.query("CHECKPOINT")

    def forebay(trial: Trial, table: str) -> Measurement:
        lane = Lane(trial, {"address": f"db:{table}", "key": ["id"]}, {"db": server.connection()})
        lane.deliver(accounts.table(), accounts.rows)
        settle(table)
        return lane.deliver(accounts.changes(count), count)

    def psql(trial: Trial, table: str) -> Measurement:
        def run(*statements: str) -> Measurement:
            options = ["-X1", "-vON_ERROR_STOP=1", *(f"-c{it}" for it in statements)]
            return trial.measure([server.settings["PSQL"], *options, server.url])

        def copy(into: str, query: str) -> str:
            return rf"\copy {into} FROM '{saved(query, 'csv')}' (FORMAT csv, HEADER)"

        run(copy(table, accounts.table()))
        settle(table)
        return run(
            f"CREATE TEMPORARY TABLE changes ({DEFINITION})",
            copy("changes", accounts.changes(count)),
            f"INSERT INTO {table} SELECT DISTINCT ON (id) * FROM changes ORDER BY id, seq DESC "
            f"ON CONFLICT (id) DO UPDATE SET {UPDATE}",
        )

    def contender(upsert: Callable[[Trial, str], Measurement]) -> Contender:
        def run(trial: Trial) -> Measurement:
            schema = unique("s")
            table = f"{schema}.accounts"
            server.query(
                f"CREATE SCHEMA {schema}; CREATE TABLE {table} ({DEFINITION}, PRIMARY KEY (id)) "
                "WITH (autovacuum_enabled = false)"
            )
            try:
                measurement = upsert(trial, table)
                digests.extend(server.query(f"SELECT {DIGEST} FROM {table}"))
            finally:
                server.query(f"DROP SCHEMA {schema} CASCADE")
            check_equal(digests[-1], digests[0], f"the digest from {upsert.__name__}")
            return measurement

        return run

    # Both would take TLS if offered, but each with a library of its own.
    server.url += "?sslmode=disable"
    contenders = {FOREBAY: contender(forebay), PEER: contender(psql)}
    title = f"{count:,} upserts into a Postgres table of {accounts.rows:,} rows"
    return Comparison(title, count, contenders, [Goal("rate", PEER, 0.5)])
