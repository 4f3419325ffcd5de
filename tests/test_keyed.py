"""Tables with a key: what Postgres, Delta and Iceberg must all do alike."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from testbed import unique, wait_until
from testbed.brokers.base import Message
from testbed.feed import consume, deliver, feed, reasons
from testbed.tables import Table

DELETES = {"key": ["id"], "delete_when": "op = 'D'"}
MIRROR = {"key": ["id"], "unwrap": "debezium"}
VERSION = "_forebay_version"
UNCHANGED = "__debezium_unavailable_value"
MAKE_LAKE_TABLE = """
    from deltalake import write_deltalake
    rows = pa.Table.from_pylist(rows)
    if t.is_delta:
        write_deltalake(t.path, rows)
    else:
        t.catalog.create_namespace(t.name.rpartition(".")[0])
        t.catalog.create_table(t.name, rows.schema).append(rows)
    None
"""


@dataclass
class Keyed:
    target: dict
    connections: dict
    read: Callable
    #: Makes the table as its owner would, with rows of `id`, `rev` and `op`.
    make: Callable

    def aim(self, node, keys, **options):
        consume(node, self.target | keys, connections=self.connections, **options)

    def follow(self, node, kafka, topic, keys, ttl="50ms"):
        source = {"address": topic.source, "group": topic.name}
        to = [self.target | keys | {"batch": {"ttl": ttl}}]
        connections = self.connections | {kafka.type: kafka.connection()}
        consume(node, *to, connections=connections, **{"from": source})

    def rows(self, *names):
        return sorted(tuple(row[name] for name in ["id", *names]) for row in self.read())


@pytest.fixture
def in_postgres(postgres):
    schema = unique()
    table = f"{schema}.t"

    def make(rows):
        postgres.query(f"CREATE TABLE {table} (id bigint PRIMARY KEY, rev bigint, op text)")
        for row in rows:
            postgres.query(f"INSERT INTO {table} VALUES (%s, %s, %s)", [*row.values()])

    postgres.query(f"CREATE SCHEMA {schema}")
    target, connections = {"address": f"db:{table}"}, {"db": postgres.connection()}
    yield Keyed(target, connections, lambda: postgres.query(f"SELECT * FROM {table}"), make)
    postgres.query(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(params=["postgres", "delta", "iceberg"])
def keyed(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("in_postgres")
    tools = request.getfixturevalue("tools")
    if request.param == "delta":
        table = Table.delta(tools, tmp_path / "tables/t")
    else:
        table = Table.iceberg(tools, request.getfixturevalue("catalog"))
    return Keyed(
        table.target,
        table.connections,
        lambda: table.rows("duckdb"),
        lambda rows: table.run(MAKE_LAKE_TABLE, rows=rows),
    )


def event(op, lsn, **row):
    """As Debezium's Postgres connector sends it with no schema."""
    source = {"connector": "postgresql", "name": "shop", "db": "shop", "snapshot": "false"}
    source |= {"schema": "public", "table": "t", "ts_ms": 1_790_000_000_000 + lsn}
    source |= {"lsn": lsn, "sequence": json.dumps([str(lsn - 1), str(lsn)])}
    before, after = (row, None) if op == "d" else (None, row or None)
    return {"before": before, "after": after, "source": source, "op": op}


def record(key, value, **headers):
    body = None if value is None else json.dumps(value).encode()
    named = {f"__debezium.{name}": json.dumps({"id": it}) for name, it in headers.items()}
    return Message(body, json.dumps({"id": key}), named)


def test_a_delete_needs_only_its_key_and_a_later_row_starts_afresh(forebay, keyed):
    keyed.aim(forebay, DELETES)
    deliver(forebay, [{"id": n, "op": "I", "a": n, "b": n} for n in (1, 2, 3)])
    deletes = [{"id": n, "op": "D"} for n in (1, 2, 9)]
    lane = deliver(forebay, [*deletes, {"id": 2, "op": "I", "b": 20}, {"op": "D"}])
    assert keyed.rows("a", "b") == [(2, None, 20), (3, 3, 3)]
    assert (lane["delivered"], lane["dead_letters"], lane["stale"]) == (7, 1, 0)


def test_an_object_is_neither_a_key_nor_a_version(forebay, keyed):
    keyed.aim(forebay, {"key": ["id"], "version": "rev"})
    deliver(forebay, [{"id": 1, "rev": 5}])
    odd = [{"id": {"a": 1}, "rev": 6}, {"id": 1, "rev": {"a": 1}}]
    lane = deliver(forebay, [*odd, {"id": 1, "rev": 4}])
    assert (keyed.rows("rev"), lane["dead_letters"], lane["stale"]) == ([(1, 5)], 2, 1)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"select": ["id", "note"]}, "unknown column `rev`"),
        ({"mode": "passthrough"}, 'add mode = "payload"'),
    ],
)
def test_a_key_or_version_that_no_row_can_have_fails_the_check(forebay, options, said):
    consume(forebay, {"address": "delta:t", "key": ["id"], "version": "rev"}, **options)
    assert said in forebay.cli("check", expect=2).stderr


def test_a_body_of_null_is_a_tombstone(forebay, kafka, in_postgres):
    topic = kafka.create()
    kafka.publish(topic, [record(n, {"id": n}) for n in (1, 2)] + [Message(b"null", '{"id": 1}')])
    in_postgres.follow(forebay, kafka, topic, {"key": "auto"})
    forebay.start()
    forebay.wait_for("c", delivered=3)
    assert in_postgres.rows() == [(2,)]


def test_a_partial_row_leaves_absent_columns_and_writes_explicit_nulls(forebay, keyed):
    keyed.aim(forebay, {"key": ["id"], "partial": True})
    deliver(forebay, [{"id": n, "a": "a", "b": "b", "c": "c"} for n in (1, 2)])
    later = [{"id": 1, "a": "x"}, {"id": 2, "b": None}, {"id": 3, "c": "z"}, {"id": 1, "c": "y"}]
    deliver(forebay, later)
    assert keyed.rows("a", "b", "c") == [
        (1, "x", "b", "y"),
        (2, "a", None, "c"),
        (3, None, None, "z"),
    ]


def test_a_version_column_orders_changes_and_a_deleted_key_stays_deleted(forebay, keyed):
    keyed.aim(forebay, DELETES | {"version": "rev"})

    def change(key, rev, op="U"):
        return {"id": key, "rev": rev, "op": op}

    # The table is not there yet when the first delete comes.
    deliver(forebay, [change(4, 5, "D")])
    deliver(forebay, [change(1, 5), change(1, 4), change(2, 1), change(2, 5, "D"), change(3, 5)])
    late = [change(1, 3), change(2, 4), change(3, 4, "D"), change(4, 4), change(5, 1)]
    lane = deliver(forebay, late)
    assert keyed.rows("rev") == [(1, 5), (3, 5), (5, 1)]
    assert (lane["stale"], lane["dead_letters"]) == (5, 0)


@pytest.mark.parametrize(
    ("keys", "left", "dead_letters"),
    [
        ({"key": "auto"}, [(2,)], 0),
        ({"key": ["id"], "tombstones": "delete"}, [(2,)], 0),
        ({"key": ["id"]}, [(1,), (2,)], 1),
    ],
    ids=["auto", "chosen", "unsaid"],
)
def test_a_tombstone_deletes_only_if_the_keys_are_known_to_be_one(
    forebay, kafka, keyed, keys, left, dead_letters
):
    topic = kafka.create()
    kafka.publish(topic, [record(n, {"id": n, "v": n}) for n in (1, 2)] + [record(1, None)])
    keyed.follow(forebay, kafka, topic, keys)
    forebay.start()
    forebay.wait_for("c", delivered=3 - dead_letters, dead_letters=dead_letters)
    assert keyed.rows() == left
    assert ['tombstones = "delete"' in it for it in reasons(forebay)] == [True] * dead_letters


def test_a_node_that_stopped_with_a_part_batch_brings_back_no_old_value(new_forebay, kafka, keyed):
    topic, behind, ahead = kafka.create(), new_forebay(), new_forebay()
    kafka.publish(topic, [record(n, {"id": n, "v": "old"}) for n in range(100)])
    keyed.follow(behind, kafka, topic, {"key": "auto"}, ttl="1h")
    running = behind.start()
    behind.wait_for("c", pending=100)
    wait_until(lambda: kafka.committed(topic.name) == 100)
    running.kill()

    kafka.publish(topic, [record(n, {"id": n, "v": "new"} if n % 2 else None) for n in range(100)])
    keyed.follow(ahead, kafka, topic, {"key": "auto"})
    ahead.start()
    ahead.wait_for("c", delivered=100)
    keyed.follow(behind, kafka, topic, {"key": "auto"})
    behind.start()
    behind.wait_for("c", delivered=100, stale=100)
    assert keyed.rows("v") == [(n, "new") for n in range(1, 100, 2)]


def test_a_replayed_dead_letter_replaces_nothing_newer(forebay, keyed):
    def aim(required):
        columns = [{"name": "id", "type": "int"}, {"name": "op", "type": "string"}]
        columns.append({"name": "note", "type": "string", "nullable": not required})
        keyed.aim(forebay, DELETES, schema={"columns": columns})

    aim(required=True)
    assert deliver(forebay, [{"id": n, "op": "new"} for n in (1, 2, 3)])["dead_letters"] == 3
    deliver(forebay, [{"id": 1, "op": "shipped", "note": ""}, {"id": 2, "op": "D", "note": ""}])
    aim(required=False)
    forebay.cli("dead-letters", "replay", "c")
    lane = deliver(forebay)
    assert keyed.rows("op") == [(1, "shipped"), (3, "new")]
    assert (lane["stale"], lane["dead_letters"]) == (2, 0)


def test_a_rewind_undoes_nothing_that_another_node_wrote_since(new_forebay, keyed):
    first, second = new_forebay(), new_forebay()
    for node in (first, second):
        keyed.aim(node, DELETES)
    deliver(first, [{"id": n, "op": "first"} for n in (1, 2, 3)])
    deliver(second, [{"id": 1, "op": "second"}, {"id": 2, "op": "D"}])
    first.cli("lane", "rewind", "c", first.lane("c")["name"], "--yes")
    assert deliver(first)["stale"] == 2
    assert keyed.rows("op") == [(1, "second"), (3, "first")]


def test_a_truncate_spares_newer_rows_and_outlasts_older_changes(forebay, keyed):
    keyed.aim(forebay, MIRROR)
    deliver(forebay, [event("c", 10, id=1), event("c", 30, id=2)])
    around = [event("c", 11, id=3), event("c", 31, id=4), event("t", 20), event("c", 32, id=5)]
    deliver(forebay, around)
    assert deliver(forebay, [event("c", 12, id=6), event("t", 15)])["stale"] == 2
    assert keyed.rows() == [(2,), (4,), (5,)]


def change_of_key(lsn, old, new):
    delete = record(old, event("d", lsn, id=old), newkey=new)
    create = record(new, event("c", lsn, id=new, n=lsn, text=UNCHANGED), oldkey=old)
    return [delete, record(old, None, newkey=new), create]


def test_unchanged_values_follow_a_row_whose_key_changes(forebay, kafka, keyed):
    topic = kafka.create()
    keyed.follow(forebay, kafka, topic, MIRROR | {"key": "auto"})
    forebay.start()
    kafka.publish(topic, [record(n, event("c", n, id=n, n=n, text=f"t{n}")) for n in (1, 2, 3)])
    forebay.wait_for("c", delivered=3)
    # Through another node, the create may come before its delete.
    *deletes, create = change_of_key(30, 2, 20)
    update = record(3, event("u", 40, id=3, n=0, text=UNCHANGED))
    chain = change_of_key(10, 1, 10) + change_of_key(20, 10, 100)
    kafka.publish(topic, [*chain, create, *deletes, update])
    forebay.wait_for("c", delivered=12, dead_letters=1)
    assert "`text` was left out as unchanged" in reasons(forebay)[0]
    forebay.cli("dead-letters", "replay", "c")
    forebay.wait_for("c", delivered=13, dead_letters=0)
    assert keyed.rows("n", "text") == [(3, 0, "t3"), (20, 30, "t2"), (100, 20, "t1")]


def test_a_change_of_key_waits_for_a_partition_that_is_far_behind(forebay, kafka, in_postgres):
    topic, filler = kafka.create(partitions=4), "x" * 20_000
    for key in range(8):
        rows = [record(key, event("c", 1000 * key + 1, id=key, n=0, text="first"))]
        for lsn in range(1000 * key + 2, 1000 * key + 200):
            rows.append(record(key, event("u", lsn, id=key, n=0, text=f"{lsn}{filler}")))
        rows.append(record(key, event("u", 1000 * key + 200, id=key, n=0, text=f"last {key}")))
        kafka.publish(topic, rows + change_of_key(1000 * key + 300, key, 100 + key))
    in_postgres.follow(forebay, kafka, topic, MIRROR | {"key": "auto"})
    forebay.start()
    forebay.wait_for("c", delivered=8 * 203)
    assert in_postgres.rows("text") == [(100 + key, f"last {key}") for key in range(8)]


def test_random_changes_in_random_batches_give_what_one_at_a_time_would(forebay, keyed):
    rng, rows, revs, stale = random.Random(21), {}, {}, 0
    options = {"version": "rev", "partial": True, "batch": {"messages": 150, "ttl": "1s"}}
    keyed.aim(forebay, DELETES | options)
    for start in range(0, 1800, 900):
        for number in range(start, start + 900):
            key, op = int(200 * rng.random() ** 2), rng.choice("UUUD")
            change = {"id": key, "op": op, "rev": number + rng.choice([0, 0, 0, -5, -400])}
            for name in rng.sample("abc", rng.randint(0, 3) if op == "U" else 0):
                change[name] = rng.choice([None, number, number])
            feed(forebay, [change])
            if change["rev"] < revs.get(key, change["rev"]):
                stale += 1
                continue
            revs[key], before = change["rev"], rows.pop(key, {})
            if op == "U":
                rows[key] = before | change
        lane = deliver(forebay)
        expected = [(key, *map(rows[key].get, ["rev", *"abc"])) for key in sorted(rows)]
        assert keyed.rows("rev", *"abc") == expected
        assert (lane["stale"], lane["dead_letters"]) == (stale, 0)
    assert stale > 100


def test_a_users_own_table_keeps_its_order_too(forebay, keyed):
    keyed.make([{"id": n, "rev": 9, "op": "own"} for n in (1, 2, 3)])
    keyed.aim(forebay, DELETES | {"version": "rev"})
    deliver(forebay, [{"id": 1, "rev": 5, "op": "U"}, {"id": 2, "rev": 5, "op": "D"}])
    assert deliver(forebay, [{"id": n, "rev": 4, "op": "U"} for n in (1, 2)])["stale"] == 2
    assert keyed.rows("rev", "op") == [(1, 5, "U"), (3, 9, "own")]
    own = {"_rescued"} if keyed.target["address"].startswith("db:") else {"_rescued", VERSION}
    assert all({*row} - own == {"id", "rev", "op"} for row in keyed.read())
