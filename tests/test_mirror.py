"""Real Debezium on a real Postgres, mirrored into every keyed target through `kill -9`."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psycopg
from psycopg.types.json import Jsonb

from conftest import skipped_if_not_installed
from testbed import debezium, unique, wait_until
from testbed.mirror import column_types

TABLES = ["accounts", "lines", "scratch", "extremes"]
SCHEMA = """
CREATE EXTENSION hstore;
CREATE TABLE accounts (
    id int PRIMARY KEY, name text NOT NULL, balance numeric(12,2), tier int DEFAULT 3,
    seen timestamptz, notes text, doc jsonb, photo bytea, tags text[], scores int[]);
ALTER TABLE accounts ALTER notes SET STORAGE EXTERNAL, ALTER doc SET STORAGE EXTERNAL,
    ALTER photo SET STORAGE EXTERNAL, ALTER tags SET STORAGE EXTERNAL,
    ALTER scores SET STORAGE EXTERNAL;
CREATE TABLE lines (sku text, day date, price numeric, PRIMARY KEY (sku, day));
ALTER TABLE lines REPLICA IDENTITY FULL;
CREATE TABLE scratch (id bigint PRIMARY KEY, note text) PARTITION BY RANGE (id);
CREATE TABLE scratch_low PARTITION OF scratch FOR VALUES FROM (MINVALUE) TO (30);
CREATE TABLE scratch_rest PARTITION OF scratch DEFAULT;
CREATE TABLE extremes (
    id int PRIMARY KEY, day date, micros timestamp, millis timestamp(3), zoned timestamptz,
    clock time, span interval, exact numeric, ratio float8, flags bit(10), doc jsonb, code uuid);
"""
EXTREMES = """
INSERT INTO extremes VALUES
    (%(first)s, 'infinity', 'infinity', 'infinity', 'infinity', '24:00', '100000 hours', 1e100,
        'Infinity', B'0000000001', 'null', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'),
    (%(first)s + 1, '-infinity', '-infinity', '-infinity', '-infinity', '00:00', '-2.5 seconds',
        -1e-50, 'NaN', B'1000000000', '"text"', NULL),
    (%(first)s + 2, '0001-01-01', '9999-12-31 23:59:59.999999', '1969-12-31 23:59:59.999',
        '1500-06-01 12:00+05', '01:02:03.000004', '0', 1.50, -0.1, B'0000000000',
        '{"n": 0.1234567890123456789012345}', NULL)
"""
OPS = {"r": "snapshot", "c": "insert", "u": "update", "d": "delete", "t": "truncate"}
ROUNDS = 8


class Workload:
    """Few keys, so that changes meet, and long values, which Postgres keeps out of line."""

    def __init__(self, connection, seed):
        self.connection, self.rng = connection, random.Random(seed)

    def key(self):
        return self.rng.randrange(60)

    def long_values(self):
        rng = self.rng
        size = rng.choice([0, 3, 1200])
        text, numbers = rng.randbytes(size).hex(), [rng.randrange(1000) for _ in range(size)]
        values = {"notes": text, "doc": Jsonb({"text": text}), "photo": rng.randbytes(2 * size)}
        return values | {"tags": [text, "b c"], "scores": numbers}

    def statement(self):
        rng, key, long = self.rng, self.key(), self.long_values()
        column, amount = rng.choice([*long]), f"{rng.randrange(-(10**6), 10**6)}e-2"
        line = [f"sku {rng.randrange(4)}", f"2026-03-0{rng.randint(1, 9)}"]
        insert = (
            f"INSERT INTO accounts (id, name, tier, {', '.join(long)}) VALUES (%s{', %s' * 7})",
            [key, f"Zoë {key}", rng.choice([None, 1]), *long.values()],
        )
        by_line = "WHERE (sku, day) = (%s, %s)"
        choices = [
            *[insert] * 4,
            *[("UPDATE accounts SET balance = %s, seen = now() WHERE id = %s", [amount, key])] * 3,
            (f"UPDATE accounts SET {column} = %s WHERE id = %s", [long[column], key]),
            (f"UPDATE accounts SET {column} = NULL WHERE id = %s", [key]),
            *[("UPDATE accounts SET id = %s WHERE id = %s", [self.key(), key])] * 2,
            ("UPDATE accounts SET tier = tier + 1 WHERE id %% 10 = %s", [key % 10]),
            ("DELETE FROM accounts WHERE id = %s", [key]),
            *[("INSERT INTO lines VALUES (%s, %s, %s)", [*line, amount])] * 2,
            (f"UPDATE lines SET price = price / 7 {by_line}", line),
            (f"UPDATE lines SET day = day + 1 {by_line}", line),
            (f"DELETE FROM lines {by_line}", line),
            ("INSERT INTO scratch VALUES (%s, %s)", [key, amount]),
        ]
        return rng.choice(choices)

    def run(self, transactions):
        for _ in range(transactions):
            statements = [self.statement() for _ in range(self.rng.choice([1, 1, 4]))]
            try:
                with self.connection.transaction():
                    for statement in statements:
                        self.connection.execute(*statement)
            except psycopg.errors.UniqueViolation:
                pass

    def run_until(self, ended):
        while not ended.wait(0.05):
            self.run(1)

    def round(self, number):
        self.run(40)
        if number == 2:
            self.connection.execute("ALTER TABLE accounts ADD COLUMN discount numeric(5,2)")
            self.connection.execute("UPDATE accounts SET discount = id / 8.0 WHERE id % 2 = 0")
        if number == 4:
            self.connection.execute("TRUNCATE scratch")
        self.run(40)


def test_every_table_equals_its_source_after_kills(mirror, private_postgres, kafka, tmp_path):
    source, forebay, prefix = private_postgres, mirror.forebay, unique("shop")
    topics = {name: kafka.create(f"{prefix}.public.{name}", partitions=3) for name in TABLES}
    sent = {name: [] for name in TABLES}

    def read_topics():
        for name, topic in topics.items():
            sent[name] += kafka.receive(topic)
        return sum(map(len, sent.values()))

    source.query(SCHEMA)
    source.query(EXTREMES, {"first": 1})
    connector = {**debezium.postgres_connector(source.url, prefix), **debezium.LOSSLESS}
    connector["table.exclude.list"] = "public.scratch_.*"
    mirror.configure(kafka, prefix, batch={"ttl": "100ms"})
    worker = debezium.Debezium(tmp_path / "debezium", kafka.url, connector)
    source.cleanup.callback(worker.destroy)
    with source.connect() as connection, ThreadPoolExecutor(1) as thread:
        workload, has_snapshot = Workload(connection, seed=21), Event()
        workload.run(200)
        writing = thread.submit(workload.run_until, has_snapshot)
        try:
            with skipped_if_not_installed():
                worker.start()
        finally:
            has_snapshot.set()
        writing.result()
        source.query(EXTREMES, {"first": 11})
        forebay.kill_repeatedly(workload.round, ROUNDS, window=3)
    source.query("INSERT INTO scratch VALUES (-1, 'the last change')")
    wait_until(
        lambda: read_topics() and any(b"the last change" in it.body for it in sent["scratch"]),
        "Debezium to catch up",
    )
    worker.stop()
    mirror.deliver(read_topics())

    events = {
        name: [json.loads(it.body)["payload"] for it in messages if it.body]
        for name, messages in sent.items()
    }
    moved = [it.body for it in sent["accounts"] if "__debezium.oldkey" in it.headers]
    assert any(b"__debezium_unavailable_value" in it for it in moved), "the workload is too tame"
    for name in TABLES:
        mirror.assert_equal(source, name)
        history = forebay.rows(f"history/{name}", "_op")
        assert Counter(it["_op"] for it in history) == Counter(OPS[it["op"]] for it in events[name])
    assert not any(
        "__debezium" in str(it)
        for it in forebay.rows("history/accounts", "notes, doc, photo, tags")
    )
    texts = dict.fromkeys(["clock", "span", "exact", "flags", "code"], "text")
    natural = column_types(source, "extremes") | {"millis": "timestamp without time zone"} | texts
    assert column_types(mirror.database, "extremes") == natural
