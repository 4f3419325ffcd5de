"""Keyed Delta and Iceberg tables beside upkeep and other writers."""

import json
import random
import shutil

import pytest

from testbed import wait_until
from testbed.brokers import Message
from testbed.feed import consume, deliver, feed, reasons, trouble
from testbed.tables import Table

KEYED = {"key": ["id"], "version": "v", "delete_when": "gone"}


def use(forebay, table, keys=None, **options):
    target = table.target | KEYED | (keys or {})
    consume(forebay, target, connections=table.connections, **options)


def put(number, version, **values):
    return {"id": number, "v": version, "gone": False} | values


def delete(number, version):
    return {"id": number, "v": version, "gone": True}


def values(table, *names, reader="duckdb"):
    return [tuple(row[name] for name in ("id", *names)) for row in table.rows(reader)]


def random_changes(seed, count, keys):
    """Changes in no order of their versions, and the rows that they must leave."""
    rng, newest = random.Random(seed), {}
    changes = [
        rng.choice([put, put, put, delete])(rng.randrange(keys), version)
        for version in range(count)
    ]
    for change in changes:
        newest[change["id"]] = change
    rng.shuffle(changes)
    return changes, sorted((it["id"], it["v"]) for it in newest.values() if not it["gone"])


def test_every_reader_sees_deletes_before_and_after_compaction(forebay, table):
    use(forebay, table, {"compact": False}, batch={"messages": 100, "ttl": "1s"})
    changes, expected = random_changes(1, 1200, keys=400)
    deliver(forebay, changes)
    for reader in ["python", "duckdb", "spark"]:
        assert values(table, "v", reader=reader) == expected, reader
    assert table.sql("SELECT count(*) AS n, max(id) AS most FROM {t}") == [
        {"n": len(expected), "most": expected[-1][0]}
    ]
    assert forebay.json("table", "show", table.address)["rows"] == len(expected)
    if table.format == "iceberg":
        assert table.sql("SELECT DISTINCT content FROM {t}.delete_files") == [{"content": 1}]

    use(forebay, table, {"keep_snapshots": "0s"})
    deliver(forebay, [put(1000, 0)])
    forebay.cli("table", "compact", table.address)
    assert len(table.live_files()) == 1
    assert table.stored_files() == table.live_files()
    assert not list(table.folder.glob("deletion_vector*"))
    deliver(forebay, changes)
    assert values(table, "v") == [*expected, (1000, 0)]


def test_upkeep_folds_deletes_while_changes_arrive(forebay, table):
    use(forebay, table, batch={"messages": 20, "ttl": "1s"})
    changes, expected = random_changes(2, 1600, keys=500)
    deliver(forebay, changes)
    assert values(table, "v") == expected
    assert len(table.live_files()) < 25
    assert len(list(table.folder.glob("_forebay/*"))) < 25


def test_partial_changes_find_their_rows_across_partitions(forebay, table):
    keys = {"key": ["shop", "id"], "partition_by": ["shop", "state"], "partial": True}
    use(forebay, table, keys)
    deliver(forebay, [put(n, 1, shop=n % 2, state="new", note=f"n{n}") for n in range(4)])
    deliver(forebay, [put(0, 2, shop=0, state="paid"), put(1, 2, shop=1, note=None)])
    deliver(forebay, [put(0, 3, shop=0, note="x"), delete(3, 2) | {"shop": 1}])
    assert values(table, "shop", "state", "note") == [
        (0, 0, "paid", "x"),
        (1, 1, "new", None),
        (2, 0, "new", "n2"),
    ]


def test_a_column_widens_in_files_that_have_deletes(forebay, table):
    use(forebay, table, {"compact": False})
    deliver(forebay, [put(n, 1, price=n) for n in range(3)])
    deliver(forebay, [delete(1, 2)])
    deliver(forebay, [put(2, 2, price=2.5), put(1, 1, price=9)])
    assert deliver(forebay, [put(0, 0, price=9)])["stale"] == 2
    assert values(table, "price", "_rescued") == [(0, 0, None), (2, 2.5, None)]


def test_a_dropped_route_takes_another_key(forebay, kafka, tools):
    topic, table = kafka.create(), Table.delta(tools, forebay.dir / "lake/a")
    target = {"address": "delta:lake/{t}", "key": "auto", "batch": {"ttl": "20ms"}}
    connections = {kafka.type: kafka.connection()}
    consume(forebay, target, connections=connections, **{"from": topic.source})

    def send(**key):
        kafka.publish(topic, [Message(json.dumps(key | {"t": "a"}).encode(), json.dumps(key))])

    running = forebay.start()
    send(id=1)
    send(id=1, shop=1)
    forebay.wait_for("c", delivered=1, dead_letters=1)
    assert reasons(forebay)[0].endswith('(in the route "lake/a")')
    running.stop()
    shutil.rmtree(table.folder)
    forebay.cli("dead-letters", "replay", "c")
    forebay.start()
    send(id=1, shop=2)
    forebay.wait_for("c", delivered=3, dead_letters=0)
    assert sorted(values(table, "shop")) == [(1, 1), (1, 2)]


def test_a_table_of_spark_follows_its_changes_and_loses_its_twins(forebay, table):
    setting = "'write.delete.mode' = 'merge-on-read', 'write.delete.granularity' = 'partition'"
    table.sql(
        f"CREATE TABLE {{t}} (id BIGINT NOT NULL, name STRING NOT NULL) USING {table.format} "
        f"TBLPROPERTIES ({setting})"
    )
    table.sql(
        "INSERT INTO {t} VALUES (1, 'a'), (1, 'twin'), (2, 'b'), (3, 'c'), (4, 'd'), (5, 'e')"
    )
    use(forebay, table, {"compact": False}, batch={"ttl": "20ms"})
    forebay.start()
    feed(forebay, [put(1, 1, name="A"), put(2, 1), delete(5, 1)])
    forebay.wait_for("c", delivered=2, dead_letters=1)
    assert "requires one" in reasons(forebay)[0]

    table.sql("DELETE FROM {t} WHERE id = 3")
    feed(forebay, [put(4, 1, name="D")])
    forebay.wait_for("c", delivered=3)
    assert values(table, "name") == [(1, "A"), (2, "b"), (4, "D")]

    rewrite = "OPTIMIZE {t}"
    if table.format == "iceberg":
        arguments = f"'{table.place['name']}', options => map('rewrite-all', 'true')"
        rewrite = f"CALL {{catalog}}.system.rewrite_data_files({arguments})"
    table.run("len(t.statement(rewrite).collect())", rewrite=rewrite)
    feed(forebay, [put(1, 0, name="old"), put(2, 2, name="B"), put(5, 0, name="old")])
    forebay.wait_for("c", delivered=6, stale=2)
    assert values(table, "name", reader="spark") == [(1, "A"), (2, "B"), (4, "D")]


def test_two_writers_of_one_table_stay_right(new_forebay, table):
    nodes = [new_forebay(), new_forebay()]
    changes, expected = random_changes(3, 400, keys=60)
    for node, own in zip(nodes, [changes[::2], changes[1::2]], strict=True):
        use(node, table, batch={"messages": 10, "ttl": "20ms"})
        feed(node, own)
        node.start()
    for node in nodes:
        node.wait_for("c", delivered=200)
    assert values(table, "v") == expected


def test_a_restored_table_takes_its_changes_again(forebay, tools, tmp_path):
    table = Table.delta(tools, tmp_path / "t")
    use(forebay, table, {"partial": True}, batch={"ttl": "20ms"})
    deliver(forebay, [put(1, 1, a=1), put(2, 1, a=2)])
    shutil.copytree(table.folder, tmp_path / "backup")
    forebay.start()
    feed(forebay, [put(1, 2, b=1), delete(2, 2)])
    forebay.wait_for("c", delivered=4)
    wait_until(lambda: forebay.lane("c")["table"]["last_upkeep_at"])
    shutil.rmtree(table.folder)
    shutil.copytree(tmp_path / "backup", table.folder)

    feed(forebay, [put(3, 1, a=3)])
    name = trouble(forebay, "forebay lane rewind")["name"]
    forebay.cli("lane", "rewind", "c", name, "--yes")
    wait_until(lambda: table.ids() == [1, 3])
    assert values(table, "a", "b") == [(1, 1, 1), (3, 3, None)]


@pytest.mark.parametrize(
    "setting", [{"delta.appendOnly": "true"}, {"delta.enableDeletionVectors": "false"}]
)
def test_a_delta_table_that_forbids_deletes_is_refused(forebay, tools, tmp_path, setting):
    table = Table.delta(tools, tmp_path / "t")
    make = "DeltaTable.create(t.path, pa.schema({'id': pa.int64()}), configuration=setting) and 0"
    table.run(make, setting=setting)
    use(forebay, table, batch={"ttl": "20ms"})
    feed(forebay, [put(1, 1)])
    forebay.start()
    assert trouble(forebay, next(iter(setting)))["dead_letters"] == 0
