"""A source database, its mirrors in each keyed target, and whether they are equal.

A mirror's values are put into a copy of the source's table, so that Postgres spells both sides.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from testbed.brokers.kafka import Kafka
from testbed.forebay import Forebay
from testbed.host import unique
from testbed.iceberg import Catalog
from testbed.postgres import Postgres
from testbed.tables import Rows, Table, Tools

#: Each keyed target, with a program that reads it.
BY_DUCKDB = ["postgres", "delta by duckdb", "iceberg by duckdb"]
READERS = [*BY_DUCKDB, "delta by spark", "iceberg by spark"]
#: Spark has no infinite times, and shows the number that stands for one.
SPARKS_ENDS = {
    "+5881580-07-11": "infinity",
    "-5877641-06-24": "-infinity",
    "+294247-01-10 04:00:54.775807": "infinity",
    "-290308-12-21 19:59:05.224193": "-infinity",
}


def new_database(server: Postgres) -> Postgres:
    """An empty one, which goes when the server's fixture does."""
    name = unique("d")
    server.query(f"CREATE DATABASE {name}")
    server.cleanup.callback(server.query, f"DROP DATABASE {name} WITH (FORCE)")
    return Postgres({"URL": f"{server.url.rpartition('/')[0]}/{name}"})


def column_types(database: Postgres, table: str) -> dict[str, str]:
    """Without Forebay's own."""
    columns = database.query(
        "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute "
        "WHERE attrelid = %s::regclass AND attnum > 0 AND attname !~ '^[_.]' ORDER BY attnum",
        [table],
    )
    return {it["attname"]: it["format_type"] for it in columns}


def text_rows(database: Postgres, table: str) -> Rows:
    columns = ", ".join(f"{name}::text" for name in column_types(database, table))
    return database.query(f"SELECT {columns} FROM {table}")


def _literal(value: Any, kind: str) -> str | None:
    """What a reader gave, as the text that Postgres takes for this type."""
    if isinstance(value, str) and (
        (kind.endswith("[]") and value.startswith("[")) or (kind == "point" and "{" in value)
    ):
        value = json.loads(value, parse_float=str)
    match value:
        case None:
            return None
        case True | False | "true" | "false" if kind == "bit(1)":
            return str(int(value in (True, "true")))
        case bytes():
            return f"\\x{value.hex()}"
        case list():
            items = (_literal(it, kind.removesuffix("[]")) for it in value)
            return "{" + ",".join("NULL" if it is None else json.dumps(it) for it in items) + "}"
        case {"x": x, "y": y}:
            return f"({x},{y})"
    return SPARKS_ENDS.get(value, str(value))


def spelt(source: Postgres, table: str, rows: Iterable[Mapping[str, Any]]) -> Rows:
    """The rows as this table would have them, in text and in order. `json` counts as `jsonb`."""
    types = column_types(source, table)
    columns = ", ".join(f"{n} {'jsonb' if kind == 'json' else kind}" for n, kind in types.items())
    with source.connect() as connection, connection.cursor() as cursor:
        cursor.execute(f"CREATE TEMPORARY TABLE twin ({columns})".encode())
        with cursor.copy(b"COPY twin FROM STDIN") as copy:
            for row in rows:
                copy.write_row([_literal(row.get(name), kind) for name, kind in types.items()])
        # Debezium drops the zeros at the end of a number whose column has no scale.
        texts = ", ".join(
            f"trim_scale({name})::text AS {name}" if kind == "numeric" else f"{name}::text"
            for name, kind in types.items()
        )
        return cursor.execute(f"SELECT {texts} FROM twin ORDER BY twin::text".encode()).fetchall()


@dataclass
class Mirror:
    """The consumer `mirror`, with a target of each kind."""

    forebay: Forebay
    database: Postgres
    catalog: Catalog
    tools: Tools
    namespace: str

    def configure(self, kafka: Kafka, prefix: str, **options: object) -> None:
        # A killed node's partitions are free again after a second.
        quick = {"session.timeout.ms": "1000", "heartbeat.interval.ms": "300"}
        connections = {
            "log": kafka.connection() | {"options": quick},
            "db": self.database.connection(),
            "ice": self.catalog.connection(),
        }
        keyed = ["db:{_table}", "delta:lake/{_table}", f"ice:{self.namespace}.{{_table}}"]
        consumer = {
            "from": {"address": f"log:{prefix}", "topic_pattern": rf"{prefix}\.public\..*"},
            "mode": "payload",
            "unwrap": "debezium",
            "to": [*({"address": it, "key": "auto"} for it in keyed), "changelog:history/{_table}"],
        }
        self.forebay.config(connections=connections, consumers={"mirror": consumer | options})

    def deliver(self, messages: int) -> None:
        """Run until every target has had this many, of which none may be a dead letter."""
        running = self.forebay.start()
        for index in range(4):
            self.forebay.wait_for("mirror", index, accepted=messages, pending=0)
        running.stop()
        assert self.forebay.json("dead-letters", "list", "mirror")["dead_letters"] == []

    def lake_table(self, kind: str, name: str) -> Table:
        if kind == "delta":
            return Table.delta(self.tools, self.forebay.dir / "lake" / name)
        return Table.iceberg(self.tools, self.catalog, f"{self.namespace}.{name}")

    def lake_types(self, kind: str, name: str) -> dict[str, str]:
        """As DuckDB names them, without Forebay's own."""
        code = "duck().sql(f'DESCRIBE FROM {t.duckdb_scan()}').fetchall()"
        columns = self.lake_table(kind, name).run(code)
        return {it[0]: it[1] for it in columns if not it[0].startswith("_")}

    def rows(self, reader: str, name: str) -> Rows:
        """Times come as text, since Python's have too small a range."""
        if reader == "postgres":
            return text_rows(self.database, name)
        kind, _, program = reader.split()
        columns = ", ".join(
            f"CAST({column} AS string) AS {column}" if it.startswith(("DATE", "TIME")) else column
            for column, it in self.lake_types(kind, name).items()
        )
        table = self.lake_table(kind, name)
        if program == "spark":
            return table.sql(f"SELECT {columns} FROM {{t}}")
        code = "listed(duck().sql(f'SELECT {columns} FROM {t.duckdb_scan()}').arrow())"
        rows: Rows = table.run(code, columns=columns)
        return rows

    def assert_equal(
        self,
        source: Postgres,
        name: str,
        readers: Iterable[str] = READERS,
        decode: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        expected = spelt(source, name, text_rows(source, name))
        assert expected, "an empty table shows nothing"
        for reader in readers:
            rows = self.rows(reader, name)
            assert {*rows[0]} <= {*expected[0]}, f"the columns of {name} in {reader}"
            found = spelt(source, name, map(decode, rows))
            wrong = [
                (column, str(value)[:60], str(wanted[column])[:60])
                for row, wanted in zip(found, expected, strict=False)
                for column, value in row.items()
                if value != wanted[column]
            ]
            assert found == expected, f"{name} in {reader}, {len(found)} rows: {wrong[:9]}"
