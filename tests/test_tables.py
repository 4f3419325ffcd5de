"""Delta and Iceberg tables, as the libraries of their makers read them."""

import json
import os
import shutil
import time
from datetime import UTC, date, datetime
from itertools import pairwise

import pyarrow.parquet
import pytest

from testbed import wait_until
from testbed.api import Api
from testbed.feed import consume, deliver, feed, notices, reasons, trouble
from testbed.tables import Table


def use(forebay, table, keys=None, **options):
    consume(forebay, table.target | (keys or {}), connections=table.connections, **options)


def numbered(numbers):
    return [{"id": n} for n in numbers]


def values(table, *names, reader="python"):
    return [tuple(row[name] for name in names) for row in table.rows(reader)]


def test_columns_and_nested_fields_are_added_and_widened_with_every_value(forebay, table):
    use(forebay, table)
    deliver(forebay, [{"id": 1, "total": 20, "who": {"zip": 501}, "tags": [], "Order No": "a"}])
    deliver(forebay, [{"id": 2, "total": "n/a", "who": {"zip": 7, "at": {"x": 1}}, "late": True}])
    before = table.live_files()
    lane = deliver(forebay, [{"id": 3, "total": 9.5, "who": {"zip": "N1"}, "tags": [{"k": 1}]}])

    assert lane["dead_letters"] == 0
    assert not before & table.live_files()
    for reader in ["python", "duckdb"]:
        assert values(table, "total", "who", "late", "Order No", reader=reader) == [
            (20, {"zip": "501", "at": None}, None, "a"),
            (None, {"zip": "7", "at": {"x": 1}}, True, None),
            (9.5, {"zip": "N1", "at": None}, None, None),
        ]
    # pyiceberg takes a null list of structs for an empty one.
    assert values(table, "tags", reader="duckdb") == [([],), (None,), ([{"k": 1}],)]
    assert json.loads(table.rows()[1]["_rescued"]) == {"$.total": "n/a"}


def test_a_message_with_many_keys_does_not_widen_every_later_file(forebay, table):
    use(forebay, table)
    deliver(forebay, [{"id": 0} | {f"key_{chr(97 + n % 26)}{n}": n for n in range(600)}])
    before = set(table.folder.rglob("*.parquet"))
    deliver(forebay, numbered(range(1, 3)))
    (later,) = set(table.folder.rglob("*.parquet")) - before
    assert len(pyarrow.parquet.read_schema(later)) < 200
    deliver(forebay, [{"id": 3, "key_f5": 0.5}])
    forebay.cli("table", "compact", table.address)
    assert values(table, "key_f5", "key_b599") == [
        (5, 599),
        (None, None),
        (None, None),
        (0.5, None),
    ]


def test_a_table_past_max_rewrite_widens_on_command(forebay, table):
    use(forebay, table, {"max_rewrite": "1KiB"})
    deliver(forebay, [{"id": 1, "total": 20}])
    deliver(forebay, [{"id": 2, "total": 9.5}, {"id": 3, "total": 1}])
    assert ["forebay schema widen" in it for it in reasons(forebay)] == [True]

    forebay.cli("schema", "widen", "c", "--yes")
    assert deliver(forebay)["dead_letters"] == 0
    assert values(table, "total") == [(20,), (9.5,), (1,)]


def test_a_declared_type_widens_on_command(forebay, table):
    def declare(kind):
        use(forebay, table, schema={"columns": [{"name": "id", "type": kind}]})

    declare("int")
    deliver(forebay, numbered([1]))
    declare("bigint")
    refused = forebay.cli("check", "--connect", expect=1)
    assert "schema widen" in refused.stdout + refused.stderr
    forebay.cli("schema", "widen", "c", "--yes")
    deliver(forebay, numbered([2**40]))
    assert table.ids() == [1, 2**40]


def test_batches_with_no_row_make_no_table_and_no_snapshot(forebay, table):
    use(forebay, table, where="id > 1")
    assert deliver(forebay, [{"id": 1}, "{"])["dead_letters"] == 1
    assert "no table" in forebay.cli("table", "show", table.address, expect=1).stderr
    snapshots = deliver(forebay, numbered([2]))["table"]["snapshots"]
    assert deliver(forebay, numbered([0]))["table"]["snapshots"] == snapshots
    assert deliver(forebay, numbered([3]))["error"] is None
    assert table.ids() == [2, 3]


def test_partitions_take_any_text_and_the_day_in_utc(forebay, table):
    use(forebay, table, {"partition_by": ["land", "day(at)"]})
    rows = [
        {"id": 1, "land": "../ä b%2F", "at": "2025-03-30T23:30:00-02:00"},
        {"id": 2, "land": None, "at": "1969-12-31T23:59:59Z"},
        {"id": 3, "land": "DE"},
        {"id": 4, "land": "DE", "at": "soon"},
    ]
    deliver(forebay, rows)

    assert ["`at`" in it for it in reasons(forebay)] == [True]
    for reader in ["python", "duckdb"]:
        assert values(table, "land", "at", reader=reader) == [
            ("../ä b%2F", datetime(2025, 3, 31, 1, 30, tzinfo=UTC)),
            (None, datetime(1969, 12, 31, 23, 59, 59, tzinfo=UTC)),
            ("DE", None),
        ]
    if table.format == "delta":
        assert values(table, "at_day") == [(date(2025, 3, 31),), (date(1969, 12, 31),), (None,)]
        deliver(forebay, [{"id": 5, "land": ""}])
        assert "read back as null" in reasons(forebay)[1]

    use(forebay, table, {"partition_by": ["id"]})
    feed(forebay, numbered([6]))
    forebay.start()
    trouble(forebay, "is partitioned by")


def test_no_table_is_made_until_a_row_shows_the_type_of_its_partition(forebay, table):
    use(forebay, table, {"partition_by": ["k"]})
    deliver(forebay, numbered([1]))
    assert ["partitioned by `k`" in it for it in reasons(forebay)] == [True]
    deliver(forebay, [{"id": 2, "k": 9}, {"id": 3, "k": 10}])
    forebay.cli("dead-letters", "replay", "c")
    deliver(forebay)
    assert values(table, "k") == [(None,), (9,), (10,)]
    assert "`k`" in notices(forebay)["partition_column"]


@pytest.mark.parametrize("runs", [[3], [1, 2, 3]])
def test_a_field_whose_name_the_table_has_taken_gets_a_suffix(forebay, table, runs):
    use(forebay, table, {"partition_by": ["day(at)"]})
    rows = [{"a.b": 1}, {"a": {"b": 2}, "at_day": "Monday"}, {"a": {"b": 2.5}, "a.b": 3}]
    for start, end in pairwise([0, *runs]):
        deliver(forebay, [{"id": n, "at": "2025-01-06"} | rows[n] for n in range(start, end)])
    inner = "b_2" if table.format == "iceberg" else "b"
    day = "at_day" if (table.format, runs) == ("iceberg", [3]) else "at_day_2"
    assert values(table, "a.b", "a", day, reader="duckdb") == [
        (1, None, None),
        (None, {inner: 2}, "Monday"),
        (3, {inner: 2.5}, None),
    ]


def test_each_route_is_a_table_with_its_own_columns(forebay, table):
    use(forebay, table, {"address": table.address + "_{kind}"})
    deliver(forebay, [{"id": 1, "kind": "sale", "n": 2}, {"id": 2, "kind": "../a", "n": "x"}])
    lane = deliver(forebay, [{"id": 3, "kind": "sale", "n": 0.5}])

    assert lane["table"]["files"] == 2
    key, odd = ("path", "..__2Fa") if table.format == "delta" else ("name", "__2E__2E__2Fa")
    assert table.folder.with_name(f"{table.folder.name}_{odd}").is_dir()
    table.place[key] += "_sale"
    assert values(table, "id", "n") == [(1, 2), (3, 0.5)]


def test_small_files_are_merged_while_a_reader_sees_each_row_once(forebay, table):
    use(forebay, table, batch={"messages": 5, "ttl": "20ms"})
    deliver(forebay, numbered(range(5)))
    feed(forebay, numbered(range(5, 1500)))
    running = forebay.start()

    def is_whole():
        ids = table.ids()
        assert ids == list(range(len(ids)))
        return len(ids) == 1500

    wait_until(is_whole, timeout=240)
    running.stop()
    assert len(table.live_files()) < 40
    shown = forebay.json("table", "show", table.address)
    assert (shown["files"], shown["rows"]) == (len(table.live_files()), 1500)
    if table.format == "iceberg":
        assert 100 <= shown["snapshots"] < 200
    else:
        assert list(table.folder.glob("_delta_log/*.checkpoint.parquet"))

    assert "has 1 file" in forebay.cli("table", "compact", table.address).stdout
    assert [row["id"] for row in table.rows("duckdb")] == list(range(1500))


def test_files_stay_until_their_snapshots_expire(forebay, table):
    use(forebay, table, {"compact": False}, batch={"messages": 1, "ttl": "1s"})
    deliver(forebay, numbered(range(20)))
    assert len(table.live_files()) == 20
    forebay.cli("table", "compact", table.address)
    assert (len(table.live_files()), len(table.stored_files())) == (1, 21)

    use(forebay, table, {"keep_snapshots": "0s"})
    deliver(forebay, numbered([20]))
    forebay.cli("table", "compact", table.address)
    assert table.stored_files() == table.live_files()
    assert forebay.json("table", "show", table.address)["snapshots"] == 1
    deliver(forebay, numbered([21]))
    assert table.ids() == list(range(22))


def test_a_tag_and_a_branch_keep_their_files(forebay, tools, catalog):
    table = Table.iceberg(tools, catalog)
    use(forebay, table, {"keep_snapshots": "0s"})
    for number, kind in enumerate(["tag", "branch"]):
        deliver(forebay, numbered([number]))
        table.run(f"""
            own = t.load()
            newest = own.current_snapshot().snapshot_id
            own.manage_snapshots().create_{kind}(newest, "{kind}").commit()
        """)
    deliver(forebay, numbered([2]))
    forebay.cli("table", "compact", table.address)

    assert table.run("""
        own = t.load()
        {name: len(own.scan().use_ref(name).to_arrow()) for name in own.refs()}
    """) == {"tag": 1, "branch": 2, "main": 3}


def test_what_a_crash_staged_is_removed_and_no_other_file_is(forebay, table):
    use(forebay, table)
    deliver(forebay, numbered([1]))
    (own,) = table.folder.rglob("forebay-*.parquet")
    _, table_id, stream, _, writer, _ = own.name.split("-")
    names = {
        "crashed": f"forebay-{table_id}-{stream}-2-{writer}-0.parquet",
        "of another node": f"forebay-{table_id}-{'0' * 24}-2-{writer}-0.parquet",
        "of another table": f"forebay-00000000-{stream}-2-{writer}-0.parquet",
        "foreign": "part-0.parquet",
    }
    for name in names.values():
        shutil.copy(own, own.with_name(name))
    deliver(forebay, numbered([2]))
    assert [why for why, name in names.items() if name not in table.stored_files()] == ["crashed"]


def test_a_table_that_is_rolled_back_pauses_its_lane_until_a_rewind(forebay, table):
    use(forebay, table)
    deliver(forebay, numbered([1]))
    earlier = table.run(
        "t.load().version() if t.is_delta else t.load().current_snapshot().snapshot_id"
    )
    deliver(forebay, numbered([2]))
    if table.format == "delta":
        table.run("t.load().restore(earlier)", earlier=earlier)
    else:
        table.run(
            "t.load().manage_snapshots().rollback_to_snapshot(earlier).commit()", earlier=earlier
        )

    feed(forebay, numbered([3]))
    running = forebay.start()
    trouble(forebay, "forebay lane rewind")
    forebay.cli("lane", "rewind", "c", forebay.lane("c")["name"], "--yes")
    running.stop()
    deliver(forebay)
    assert table.ids() == [1, 2, 3]


def test_a_delta_folder_that_is_restored_under_a_running_lane_gets_no_gap(forebay, tools, tmp_path):
    table = Table.delta(tools, tmp_path / "t")
    use(forebay, table, batch={"ttl": "20ms"})
    deliver(forebay, numbered([1]))
    shutil.copytree(table.folder, tmp_path / "backup")
    forebay.start()
    feed(forebay, numbered([2]))
    forebay.wait_for("c", delivered=2)
    wait_until(lambda: forebay.lane("c")["table"]["last_upkeep_at"])
    shutil.rmtree(table.folder)
    shutil.copytree(tmp_path / "backup", table.folder)

    feed(forebay, numbered([3]))
    name = trouble(forebay, "forebay lane rewind")["name"]
    forebay.cli("lane", "rewind", "c", name, "--yes")
    wait_until(lambda: table.ids() == [1, 2, 3])


def test_a_delta_commit_that_another_writer_replaces_is_noticed(forebay, tools, tmp_path):
    table = Table.delta(tools, tmp_path / "t")
    use(forebay, table, batch={"ttl": "20ms"})
    deliver(forebay, numbered([1]))
    forebay.start()
    feed(forebay, numbered([2]))
    forebay.wait_for("c", delivered=2)
    max(table.folder.glob("_delta_log/*.json")).write_text('{"commitInfo": {"timestamp": 1}}\n')

    feed(forebay, numbered([3]))
    name = trouble(forebay, "forebay lane rewind")["name"]
    forebay.cli("lane", "rewind", "c", name, "--yes")
    wait_until(lambda: table.ids() == [1, 2, 3])


def test_a_delta_commit_that_is_replaced_under_a_later_one_is_noticed(forebay, tools, tmp_path):
    table = Table.delta(tools, tmp_path / "t")
    use(forebay, table, batch={"messages": 1, "ttl": "1s"})
    deliver(forebay, numbered([1, 2, 3]))
    replaced = sorted(table.folder.glob("_delta_log/*.json"))[-2]
    replaced.write_text(json.dumps({"commitInfo": {"timestamp": int(time.time() * 1000)}}))

    feed(forebay, numbered([4]))
    running = forebay.start()
    trouble(forebay, f"`RESTORE` the table to version {int(replaced.stem)}")
    running.stop()
    table.run("t.load().restore(version)", version=int(replaced.stem))
    forebay.start()
    name = trouble(forebay, "forebay lane rewind")["name"]
    forebay.cli("lane", "rewind", "c", name, "--yes")
    wait_until(lambda: table.ids() == [1, 2, 3, 4])


def test_a_restore_to_a_time_is_noticed_after_many_commits(forebay, tools, tmp_path):
    table = Table.delta(tools, tmp_path / "t")
    use(forebay, table)
    deliver(forebay, numbered([1]))
    between = datetime.now(UTC)
    deliver(forebay, numbered([2]))
    table.run("t.load().restore(between)", between=between)
    last = max(table.folder.glob("_delta_log/*.json"))
    for version in range(int(last.stem) + 1, int(last.stem) + 250):
        last.with_stem(f"{version:020}").write_text('{"commitInfo": {"timestamp": 1}}\n')

    feed(forebay, numbered([3]))
    forebay.start()
    name = trouble(forebay, "forebay lane rewind")["name"]
    forebay.cli("lane", "rewind", "c", name, "--yes")
    wait_until(lambda: table.ids() == [1, 2, 3])


def test_a_stop_while_a_delta_log_is_read_is_clean(forebay, tools, tmp_path):
    table = Table.delta(tools, tmp_path / "t")
    use(forebay, table)
    deliver(forebay, numbered([1]))
    # The library's read of this never ends.
    os.mkfifo(table.folder / "_delta_log/_last_checkpoint")
    feed(forebay, numbered([2]))
    running = forebay.start()
    forebay.wait_for("c", pending=1)
    running.stop()
    assert "panicked" not in running.log


def test_a_restored_data_folder_doubles_nothing(forebay, table, tmp_path):
    use(forebay, table)
    deliver(forebay, numbered([1]))
    data = forebay.dir / "forebay-data"
    shutil.copytree(data, tmp_path / "backup")
    deliver(forebay, numbered([2]))
    shutil.rmtree(data)
    shutil.copytree(tmp_path / "backup", data)

    forebay.start()
    trouble(forebay, "forebay spool fork")
    assert table.ids() == [1, 2]


def test_a_delta_tables_folder_may_have_any_name(forebay):
    consume(forebay, "delta:50%2F ü#?/t")
    deliver(forebay, numbered([1]))
    assert forebay.json("table", "show", "delta:50%2F ü#?/t")["rows"] == 1


def test_a_change_logs_folder_does_not_become_a_table(forebay):
    consume(forebay, "changelog:lake")
    deliver(forebay, numbered([1]))
    consume(forebay, "delta:lake")
    refused = forebay.cli("check", "--connect", expect=1)
    assert "no `_delta_log`" in refused.stdout + refused.stderr


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ({"address": "delta:t", "partition_by": ["bucket(4, id)"]}, "only Iceberg"),
        ({"address": "delta:t", "partition_by": ["week(at)"]}, "week"),
        ({"address": "delta:t", "keep_snapshot": "1d"}, "keep_snapshots"),
        ({"address": "delta:t", "keep_snapshots": 7}, "needs a unit"),
        ({"address": "lake:orders"}, "shop.orders"),
        ({"address": "lake:{kind}.orders"}, "cannot come from a column"),
    ],
)
def test_a_wrong_option_fails_check(forebay, target, problem):
    consume(forebay, target, connections={"lake": {"type": "iceberg", "url": "http://127.0.0.1:1"}})
    assert problem in forebay.cli("check", expect=2).stderr


def test_metrics_have_a_tables_files_and_snapshots(forebay):
    api = Api(forebay)
    lane = {"address": "delta:t", "batch": {"ttl": "20ms"}}
    api.configure(consumers={"c": {"from": "file:in.jsonl", "mode": "payload", "to": [lane]}})
    feed(forebay, [{"id": 1}])
    api.start()
    wait_until(lambda: forebay.lane("c").get("table", {}).get("last_upkeep_at"))
    lines = api.send("GET", "/metrics", {"Authorization": f"Bearer {api.token}"}).text.splitlines()
    found = {it.partition("{")[0]: float(it.split()[-1]) for it in lines if it[0] != "#"}
    assert (found["forebay_table_files"], found["forebay_table_snapshots"]) == (1, 2)
    assert found["forebay_table_last_upkeep_timestamp_seconds"] > 1e9
