"""A change log owns its schema: lanes adopt it, widen it, and replay it with its types."""

import json
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from testbed import query_changelog, read_changelog, unique, wait_until
from testbed.feed import consume, deliver, feed, reasons, trouble


def types(folder, column):
    """The types that the files have for a column."""
    return {str(pq.read_schema(file).field(column).type) for file in folder.rglob("*.parquet")}


def values(forebay, column="v"):
    return [row[column] for row in forebay.rows("lake", column)]


def declared(**kinds):
    return {"columns": [{"name": name, "type": kind} for name, kind in kinds.items()]}


@pytest.mark.parametrize("has_record", [True, False])
def test_a_fresh_data_folder_adopts_the_logs_types_and_names(new_forebay, tmp_path, has_record):
    first, second, lake = new_forebay(), new_forebay(), tmp_path / "lake"
    for node in (first, second):
        consume(node, f"changelog:{lake}")
    deliver(first, [{"n": 1, "price": 1.5, "zip": "A1", "id": "lower", "ID": "upper"}])
    if not has_record:
        (lake / "_forebay/schema").unlink()
    deliver(second, [{"ID": "upper", "id": "lower", "zip": 501, "price": 2, "n": 2}])
    assert (types(lake, "price"), types(lake, "zip")) == ({"double"}, {"string"})
    assert query_changelog(lake, "SELECT id, ID_2, zip FROM log ORDER BY n") == [
        {"id": "lower", "ID_2": "upper", "zip": "A1"},
        {"id": "lower", "ID_2": "upper", "zip": "501"},
    ]


def test_numbers_that_become_text_are_as_they_were_written(forebay):
    consume(forebay, {"address": "changelog:lake", "partition_by": ["k"]})
    for value in ["7", "1.50", "2E3", '"n/a"', '"A7"']:
        deliver(forebay, [f'{{"k":"a","v":{value}}}'])
    assert values(forebay) == ["7", "1.50", "2E3", "n/a", "A7"]
    assert types(forebay.dir / "lake", "v") == {"string"}
    assert not any(values(forebay, "_rescued"))


def test_kills_in_the_middle_of_a_rewrite_lose_and_double_nothing(forebay, slow_disk):
    consume(forebay, "changelog:lake", batch={"messages": 2, "ttl": "10ms"})
    lake, sent = forebay.dir / "lake", [*range(60), 0.5, 61]
    deliver(forebay, [{"v": it} for it in sent[:60]])
    feed(forebay, [{"v": it} for it in sent[60:]])
    slow_disk.delay(0.02)

    def wide():
        return sum(
            str(pq.read_schema(it).field("v").type) == "double" for it in lake.glob("*.parquet")
        )

    for _ in range(3):
        before, running = wide(), forebay.start()
        wait_until(lambda: wide() > before, "a rewritten file", interval=0.005)  # noqa: B023
        running.kill()
        assert types(lake, "v") == {"int64", "double"}
        assert values(forebay) == sent[:60]
    slow_disk.delay(0)
    assert deliver(forebay)["dead_letters"] == 0
    assert (values(forebay), types(lake, "v")) == (sent, {"double"})
    assert not list(lake.rglob("*.staged"))


def test_two_nodes_widen_one_log_at_once(new_forebay, tmp_path):
    nodes, lake = [new_forebay(), new_forebay()], tmp_path / "lake"
    sent = [
        {"id": n, "a": n + 0.5 * (n == 200), "b": n + 0.5 * (n == 211)} | {f"c{n // 50}": n}
        for n in range(400)
    ]
    lines = [json.dumps(message).replace(".0", "") for message in sent]
    for first, node in enumerate(nodes):
        consume(node, f"changelog:{lake}", batch={"messages": 5, "ttl": "20ms"})
        feed(node, lines[first::2])
    for node in nodes:
        node.start()
    for node in nodes:
        node.wait_for("c", delivered=200, dead_letters=0)
    assert types(lake, "a") == types(lake, "b") == {"double"}
    rows = query_changelog(lake, "SELECT * EXCLUDE (_spool, _seq, _row) FROM log ORDER BY id")
    assert [{k: v for k, v in row.items() if v is not None} for row in rows] == sent


@pytest.mark.parametrize("service", ["s3", "azure_blob"])
def test_a_log_in_an_object_store_widens(forebay, request, service):
    connections = {"store": request.getfixturevalue(service).connection()}
    consume(forebay, "store:lake", connections=connections)
    for value in [1, 2.5, "x"]:
        deliver(forebay, [{"v": value}])
    rows = forebay.cli("changelog", "cat", "store:lake").stdout.splitlines()
    assert [json.loads(row)["v"] for row in rows] == ["1", "2.5", "x"]


def test_one_stray_message_is_a_dead_letter_of_an_established_column_until_it_is_widened(forebay):
    consume(forebay, "changelog:lake")
    deliver(forebay, [{"v": n} for n in range(10_000)])
    assert deliver(forebay, [{"v": "oops"}, {"v": "12"}, "{broken"])["dead_letters"] == 2
    assert "column `v`" in reasons(forebay)[0] and "forebay schema widen" in reasons(forebay)[0]
    assert (types(forebay.dir / "lake", "v"), values(forebay)[-1]) == ({"int64"}, 12)

    asked = forebay.cli("schema", "widen", "c", expect=2)
    assert "`v` from bigint to string" in asked.stdout and "replay 1 dead letter" in asked.stderr
    forebay.cli("schema", "widen", "c", "--yes")
    assert deliver(forebay)["dead_letters"] == 1
    assert sorted(values(forebay)) == sorted([*map(str, range(10_000)), "oops", "12"])


@pytest.mark.parametrize("is_running", [False, True])
def test_a_log_past_max_rewrite_widens_by_command(forebay, is_running):
    consume(forebay, {"address": "changelog:lake", "max_rewrite": "1KiB"}, batch={"ttl": "50ms"})
    deliver(forebay, [{"v": 1}])
    assert deliver(forebay, [{"v": 2.5}, {"v": 3, "new": True}])["dead_letters"] == 1
    assert "larger than its `max_rewrite` of 1KiB" in reasons(forebay)[0]
    if not is_running:
        forebay.cli("schema", "widen", "c", "v", "double", "--yes")
    forebay.start().wait_for_log("ready")
    if is_running:
        forebay.cli("schema", "widen", "c", "v", "double", "--yes")
    feed(forebay, [{"v": 4.5}])
    forebay.wait_for("c", delivered=4, dead_letters=0)
    assert sorted(values(forebay)) == [1, 2.5, 3, 4.5]
    assert types(forebay.dir / "lake", "v") == {"double"}


def test_an_encrypted_log_widens_with_its_private_key(forebay, gpg):
    gpg("--quick-generate-key", "k", "future-default")
    forebay.write("k.gpg", gpg("--export", "k"))
    key = ["--private-key", forebay.write("k.key", gpg("--export-secret-keys", "k"))]
    consume(forebay, {"address": "changelog:lake", "pgp": {"recipients": ["k.gpg"]}})
    deliver(forebay, [{"secret_name": 1}])
    assert deliver(forebay, [{"secret_name": 2.5}])["dead_letters"] == 1
    assert "--private-key" in reasons(forebay)[0]
    assert "--private-key" in forebay.cli("schema", "widen", "c", "--yes", expect=2).stderr
    forebay.cli("schema", "widen", "c", "--yes", *key)
    assert deliver(forebay)["dead_letters"] == 0
    rows = forebay.cli("changelog", "cat", "lake", *key).stdout.splitlines()
    assert [row.split(",")[0] for row in rows] == ['{"secret_name":1.0', '{"secret_name":2.5']
    stored = [it.read_bytes() for it in (forebay.dir / "lake").rglob("*") if it.is_file()]
    assert not any(b"secret_name" in content for content in stored)


def test_a_declared_int_becomes_a_bigint_by_command(forebay):
    consume(forebay, "changelog:lake", schema=declared(v="int"))
    assert deliver(forebay, [{"v": 1}, {"v": 3_000_000_000}])["dead_letters"] == 1
    consume(forebay, "changelog:lake", schema=declared(v="bigint"))
    refused = forebay.cli("check", "--connect", expect=None)
    assert refused.returncode != 0 and "forebay schema widen" in refused.stdout + refused.stderr
    forebay.cli("schema", "widen", "c", "--yes")
    forebay.cli("check", "--connect")
    assert deliver(forebay)["dead_letters"] == 0
    assert (values(forebay), types(forebay.dir / "lake", "v")) == ([1, 3_000_000_000], {"int64"})


def test_a_type_that_the_log_cannot_take_is_found_by_check_and_a_new_target_starts_afresh(forebay):
    def aim(folder, kind):
        target = {"name": "lake", "address": f"changelog:{folder}"}
        consume(forebay, target, schema=declared(v=kind), batch={"ttl": "50ms"})

    aim("old", "string")
    deliver(forebay, [{"v": "a"}])
    aim("old", "bigint")
    refused = forebay.cli("check", "--connect", expect=None)
    assert refused.returncode != 0 and "has been written as string" in refused.stdout
    feed(forebay, [{"v": 2}])
    running = forebay.start()
    trouble(forebay, "deliver to a new target")
    running.stop()
    aim("lake", "bigint")
    forebay.cli("check", "--connect")
    deliver(forebay)
    assert values(forebay) == [2]


KINDS = {
    "price": "decimal(19,2)",
    "at": "timestamp",
    "local": "timestamp_ntz",
    "day": "date",
    "raw": "binary",
    "small": "int",
    "share": "float",
    "any": "json",
    "lines": "array<struct<net:decimal(9,2),due:date>>",
    "stock": "map<string,int>",
    "never": "bigint",
}
TYPED = (
    '{"price":12345678901234567.80,"at":"2025-03-01T10:00:00.123456Z","local":"2025-03-01T10:00:00",'
    '"day":"2025-03-01","raw":"AP8=","small":7,"share":0.1,"any":{"a":[1,null]},'
    '"lines":[{"net":1.10,"due":"2025-04-01"}],"stock":{"a":1}}'
)


@pytest.fixture
def typed_log(new_forebay):
    node = new_forebay()
    consume(node, "changelog:lake", schema=declared(**KINDS))
    assert deliver(node, [TYPED, {}])["rows"] == 2
    return node.dir / "lake"


def test_a_replay_into_a_log_has_equal_types_and_values(forebay, typed_log):
    copy = {"from": f"changelog:{typed_log}", "mode": "payload", "to": ["changelog:lake"]}
    forebay.config(consumers={"c": copy})
    forebay.run_until_idle(idle="200ms")
    [old], [new] = typed_log.glob("*.parquet"), (forebay.dir / "lake").glob("*.parquet")
    assert pq.read_table(new, columns=list(KINDS)) == pq.read_table(old, columns=list(KINDS))
    assert read_changelog(typed_log, "price")[0] == {"price": Decimal("12345678901234567.80")}


@pytest.mark.parametrize("is_made", [False, True])
def test_a_replay_into_a_table_has_equal_types_and_values(forebay, typed_log, postgres, is_made):
    table = unique()
    if is_made:
        columns = "price numeric(19,2), at timestamptz, local timestamp, day date, raw bytea"
        postgres.query(f"CREATE TABLE {table} ({columns})")
    copy = {"from": f"changelog:{typed_log}", "mode": "payload", "to": [f"db:{table}"]}
    forebay.config(connections={"db": postgres.connection()}, consumers={"c": copy})
    forebay.run_until_idle(idle="200ms")
    columns = "price, at, local, day, raw, small"
    [old] = typed_log.glob("*.parquet")
    rows = postgres.query(f"SELECT {columns} FROM {table} ORDER BY 1")
    assert rows == pq.read_table(old, columns=columns.split(", ")).to_pylist()
