"""The change log as a target and as a source, on disk and in S3."""

import json
import os
import subprocess
from datetime import UTC, datetime
from urllib.parse import unquote

import pyarrow.parquet as pq
import pytest

from testbed import Message, read_changelog, wait_until
from testbed.feed import consume, deliver, feed, reasons


def files(folder, pattern="*.parquet"):
    return sorted(folder.rglob(pattern))


def cat(forebay, *args):
    return [json.loads(row) for row in forebay.cli("changelog", "cat", *args).stdout.splitlines()]


def ids(rows):
    return [row["id"] for row in rows]


def numbered(numbers, **fields):
    return [{"id": n, "group": f"g{n % 7}", **fields} for n in numbers]


def replay(node, source, **tables):
    """Replay a change log into a file, and return all the lines that the file has."""
    node.config(consumers={"r": {"from": source, "to": ["file:out.jsonl"]}}, **tables)
    node.run_until_idle(idle="200ms")
    return [json.loads(line) for line in (node.dir / "out.jsonl").read_text().splitlines()]


def test_a_batch_is_one_versioned_zstd_file_and_nothing_else_is_visible(forebay):
    consume(forebay, "changelog:lake")
    assert deliver(forebay, numbered(range(1000)))["rows"] == 1000
    lake = forebay.dir / "lake"
    (file,) = files(lake)
    assert sorted(path.name for path in lake.iterdir()) == [file.name, "_forebay"]
    metadata = pq.read_metadata(file)
    assert metadata.metadata[b"forebay.format"] == b"1"
    assert metadata.row_group(0).column(0).compression == "ZSTD"
    assert pq.read_table(lake)["id"].to_pylist() == list(range(1000))


def test_a_published_file_is_not_replaced_when_a_kill_beats_the_cursor(forebay, slow_disk):
    """Kills as soon as a file appears, and restarts with other batch boundaries."""
    lake, published, fed = forebay.dir / "lake", {}, 0
    for step in range(6):
        consume(forebay, "changelog:lake", batch={"messages": 30 - step, "ttl": "10ms"})
        slow_disk.delay(0.01)
        feed(forebay, numbered(range(fed, fed := fed + 30)))
        running = forebay.start()
        wait_until(lambda: len(files(lake)) > len(published), "a new file", interval=0.002)
        running.kill()
        for path in files(lake):
            assert published.setdefault(path, path.read_bytes()) == path.read_bytes()
    slow_disk.delay(0)
    deliver(forebay)
    assert {path: path.read_bytes() for path in published} == published
    assert ids(forebay.rows("lake")) == list(range(fed))


def test_partition_values_stay_text_inside_the_folder(forebay):
    values = ["../../up", "/etc", "a=b/c", "Köln %41", "..", "NULL", "x\0y", "00501"]
    consume(forebay, {"address": "changelog:lake", "partition_by": ["k"]})
    rows = [{"k": value} for value in [*values, "", None]]
    lane = deliver(forebay, [*rows, [{"k": "sibling"}, {"k": "x" * 300}]])
    lake = forebay.dir / "lake"
    assert {path.parent.parent for path in files(forebay.dir.parent)} == {lake}
    names = {unquote(path.parent.name) for path in files(lake)}
    assert names == {f"k={value}" for value in [*values, "__HIVE_DEFAULT_PARTITION__"]}
    assert [row["k"] for row in cat(forebay, "lake")] == [*values, "", None]
    assert (lane["rows"], lane["dead_letters"]) == (10, 1)
    assert "`k` is too long" in reasons(forebay)[0]


def test_days_and_hours_are_folders_in_utc(forebay):
    forebay.env["TZ"] = "Asia/Tokyo"
    consume(forebay, {"address": "changelog:lake", "partition_by": ["day(o.at)", "hour(o.at)"]})
    deliver(forebay, [{"o": {"at": "2025-03-30T23:30:00-02:00"}}, {"o": {"at": "soon"}}])
    (file,) = files(forebay.dir / "lake")
    assert file.parts[-3:-1] == ("o_at_day=2025-03-31", "o_at_hour=2025-03-31-01")
    assert "not a date or a time" in reasons(forebay)[0]


def test_more_partitions_than_descriptors_are_written_and_replayed_in_order(forebay, new_forebay):
    consume(forebay, {"address": "changelog:lake", "partition_by": ["k"]})
    feed(forebay, [{"id": n, "k": n % 300} for n in range(900)])
    limited = ["prlimit", "--nofile=128", forebay.binary, "run", "--until-idle", "200ms"]
    subprocess.run(limited, cwd=forebay.dir, env=forebay.env, check=True, timeout=120)
    assert len(files(forebay.dir / "lake")) == 300
    assert ids(replay(new_forebay(), f"changelog:{forebay.dir}/lake")) == list(range(900))


def test_a_half_published_batch_is_finished_even_after_the_config_changed(forebay):
    target = {"address": "changelog:lake", "partition_by": ["group"]}
    consume(forebay, target, batch={"messages": 20, "ttl": "1h"})
    obstacle = forebay.write("lake/group=g6", "a file where a folder must go")
    feed(forebay, numbered(range(20)))
    running = forebay.start()
    wait_until(lambda: forebay.lane("c")["pending"] == 20 and "group=g6" in running.log)
    running.kill()
    assert cat(forebay, "lake") == []
    obstacle.unlink()
    consume(forebay, "changelog:lake")
    assert deliver(forebay)["delivered"] == 20
    assert ids(cat(forebay, "lake")) == list(range(20))
    assert len(files(forebay.dir / "lake")) == 7


def test_two_nodes_write_one_folder_at_once(new_forebay, tmp_path):
    nodes = [new_forebay(), new_forebay()]
    target = {"address": f"changelog:{tmp_path}/lake", "partition_by": ["group"]}
    columns = [{"name": "id", "type": "bigint"}, {"name": "group", "type": "string"}]
    for first, node in enumerate(nodes):
        consume(node, target, schema={"columns": columns}, batch={"messages": 50, "ttl": "50ms"})
        feed(node, numbered(range(first, 1000, 2)))
        node.start()
    for node in nodes:
        node.wait_for("c", delivered=500)
    assert sorted(ids(read_changelog(tmp_path / "lake"))) == list(range(1000))


@pytest.mark.parametrize("broken", ["file:/dev/full", "changelog:blocked/lake"])
def test_a_full_or_unwritable_destination_pauses_its_own_lane_alone(forebay, broken):
    forebay.write("blocked", "not a folder")
    consume(forebay, "file:out.jsonl", broken, batch={"ttl": "50ms"})
    feed(forebay, numbered(range(10)))
    running = forebay.start()
    running.wait_for_log("make room there" if "full" in broken else "correct the path")
    forebay.wait_for("c", 0, delivered=10)
    forebay.wait_for("c", 1, pending=10, dead_letters=0)


def test_a_passthrough_log_replays_keys_headers_and_bodies_byte_for_byte(forebay, kafka):
    messages = [
        Message(bytes(range(256)), key="k", headers={"h": "1", "Ünï": "ü"}),
        Message(b""),
        Message(None, key="gone"),
    ]
    source, target = kafka.create(), kafka.create()
    kafka.publish(source, messages)
    capture = {"from": source.source, "to": ["changelog:lake"], "batch": {"ttl": "50ms"}}
    connections = {kafka.type: kafka.connection()}
    forebay.config(connections=connections, consumers={"c": capture})
    running = forebay.start()
    forebay.wait_for("c", delivered=3)
    running.stop()
    again = {"from": "changelog:lake", "to": [target.target]}
    forebay.config(connections=connections, consumers={"c": capture, "r": again})
    forebay.run_until_idle("r")
    replayed = [(each.body, each.key, each.headers) for each in kafka.drain(target, 3)]
    assert replayed == [(each.body, each.key, each.headers) for each in kafka.drain(source, 3)]


def test_a_replay_starts_at_a_file_or_a_time_and_resumes_without_repeats(forebay, new_forebay):
    consume(forebay, "changelog:lake", mode="passthrough")
    deliver(forebay, numbered(range(3)))
    between = datetime.now(UTC).isoformat()
    deliver(forebay, numbered(range(3, 6)))
    second = forebay.json("changelog", "list", "lake")[1]["file"]
    assert len(cat(forebay, f"lake/{second}")) == len(cat(forebay, "lake", "--since", between)) == 3
    source = {"address": f"changelog:{forebay.dir}/lake"}
    assert ids(replay(new_forebay(), source | {"since": second})) == [3, 4, 5]
    follower = new_forebay()
    assert ids(replay(follower, source | {"since": between})) == [3, 4, 5]
    follower.start()
    deliver(forebay, numbered([6]))
    follower.wait_for("r", delivered=4)
    assert follower.status()["consumers"]["r"]["duplicates"] == 0


def test_a_damaged_or_newer_file_is_named_and_not_skipped(forebay):
    consume(forebay, "changelog:lake")
    deliver(forebay, numbered(range(3)))
    (file,) = files(forebay.dir / "lake")
    table, whole = pq.read_table(file), file.read_bytes()
    pq.write_table(table.replace_schema_metadata({"forebay.format": "2"}), file)
    assert "newer Forebay" in forebay.cli("changelog", "cat", "lake", expect=1).stderr
    file.write_bytes(whole[:-20])
    assert file.name in forebay.cli("changelog", "cat", "lake", expect=1).stderr
    assert "not a change log" in forebay.cli("changelog", "list", "absent", expect=2).stderr


def test_s3_holds_a_partitioned_log_that_replays(forebay, new_forebay, s3, tmp_path):
    connections = {"s3": s3.connection()}
    consume(forebay, {"address": "s3:lake", "partition_by": ["k"]}, connections=connections)
    forebay.cli("check", "--connect")
    # Large and random enough to be uploaded in parts.
    rows = [{"id": n, "k": "ä/b"[n % 2 :], "v": os.urandom(100_000).hex()} for n in range(120)]
    deliver(forebay, rows)
    assert {key.split("/")[1] for key in s3.keys()} == {"_forebay", "k=%2Fb", "k=ä%2Fb"}
    assert read_changelog(s3.download(tmp_path / "copy"), "id, k, v") == rows
    assert len(forebay.json("changelog", "list", "s3:lake")) == 2
    assert ids(replay(new_forebay(), "s3:lake", connections=connections)) == list(range(120))


def test_a_follower_does_not_list_the_bucket_at_each_commit(forebay, new_forebay, s3):
    target = {"address": "s3:lake", "partition_by": ["group"]}
    consume(forebay, target, connections={"s3": s3.connection()})
    follower, proxy, sent = new_forebay(), s3.proxy(), []
    proxy.loses_reply = lambda request: bool(sent.append(request))
    consumer = {"from": "s3:lake", "to": ["file:out.jsonl"]}
    follower.config(connections={"s3": s3.connection(proxy)}, consumers={"c": consumer})
    deliver(forebay, numbered(range(10)))
    follower.start()
    for start in range(10, 80, 10):
        follower.wait_for("c", delivered=start)
        deliver(forebay, numbered(range(start, start + 10)))
    follower.wait_for("c", delivered=80)
    lines = (follower.dir / "out.jsonl").read_text().splitlines()
    assert ids(map(json.loads, lines)) == list(range(80))
    # One as it starts, one or two as it first reads the heads, and one a minute.
    assert 1 <= sum(b"list-type" in it and b"_forebay" not in it for it in sent) <= 4


def test_a_missing_bucket_pauses_the_lane_until_it_exists(forebay, s3):
    late = f"{s3.bucket}-late"
    connection = s3.connection() | {"url": f"s3://{late}"}
    consume(forebay, "s3:lake", connections={"s3": connection}, batch={"ttl": "50ms"})
    feed(forebay, numbered(range(3)))
    running = forebay.start()
    running.wait_for_log("create the bucket")
    s3.client.create_bucket(Bucket=late)
    forebay.wait_for("c", delivered=3)
    assert connection["options"]["secret_access_key"] not in running.log


def test_gnupg_decrypts_a_file_that_was_never_on_disk_in_clear(
    forebay, new_forebay, gpg, slow_disk, tmp_path
):
    gpg("--quick-generate-key", "curve", "future-default", passphrase="open sesame")
    gpg("--quick-generate-key", "rsa", "rsa2048", "encr")
    gpg("--quick-generate-key", "other", "future-default")
    # Two exports in one file, as PowerShell saves them.
    joined = b"".join(gpg("--export", "--armor", name) for name in ["other", "curve"]).decode()
    forebay.write("curve.asc", joined.replace("\n", " \r\n").encode("utf-16"))
    forebay.write("rsa.gpg", gpg("--export", "rsa"))
    consume(forebay, {"address": "changelog:lake", "pgp": {"recipients": ["curve.asc", "rsa.gpg"]}})
    feed(forebay, numbered(range(500), confidential_column="x"))
    slow_disk.delay(0.04)
    running, lake, seen = forebay.start("run", "--until-idle", "200ms"), forebay.dir / "lake", []
    wait_until(lambda: seen.extend(files(lake, "*.staged")) or seen, interval=0.005)
    with seen[0].open("rb") as staged:
        assert running.wait() == 0
        content = staged.read()
    assert b"confidential_column" not in content and not content.startswith(b"PAR1")
    (file,) = files(lake, "*.parquet*")
    assert file.name.endswith(".parquet.pgp") and file.read_bytes() == content

    (tmp_path / "clear").mkdir()
    (tmp_path / "clear/0.parquet").write_bytes(gpg("--decrypt", file, passphrase="open sesame"))
    assert ids(read_changelog(tmp_path / "clear")) == list(range(500))

    assert "--private-key" in forebay.cli("changelog", "cat", "lake", expect=1).stderr
    rsa = forebay.write("rsa.key", gpg("--export-secret-keys", "rsa"))
    assert ids(cat(forebay, "lake", "--private-key", rsa)) == list(range(500))
    curve = gpg("--export-secret-keys", "--armor", "curve", passphrase="open sesame")
    curve = str(forebay.write("curve.key", curve))
    locked = forebay.cli("changelog", "cat", "lake", "--private-key", curve, expect=1)
    assert "passphrase is wrong" in locked.stderr
    pgp = {"private_key": curve, "passphrase": "open sesame"}
    assert len(replay(new_forebay(), {"address": f"changelog:{lake}", "pgp": pgp})) == 500


def test_keys_that_cannot_encrypt_and_clear_folder_names_are_config_errors(forebay, gpg):
    def error(key, **options):
        forebay.write("key.asc", key)
        target = {"address": "changelog:lake", "pgp": {"recipients": ["key.asc"]}}
        consume(forebay, target | options)
        return forebay.cli("check", expect=2).stderr

    gpg("--quick-generate-key", "signer", "ed25519", "sign")
    past = "--faked-system-time=20200101T000000"
    gpg(past, "--quick-generate-key", "old", "future-default", "default", "1y")
    assert "cannot encrypt" in error(gpg("--export", "signer"))
    assert "cannot encrypt" in error(gpg("--export", "old"))
    assert "holds no OpenPGP public key" in error("hello")
    assert "clear_partitions" in error("", partition_by=["customer"])


def test_a_misspelt_column_and_a_log_that_feeds_itself_are_config_errors(forebay):
    schema = {"columns": [{"name": "country", "type": "string"}]}
    consume(forebay, {"address": "changelog:lake", "partition_by": ["contry"]}, schema=schema)
    assert "did you mean `country`" in forebay.cli("check", expect=2).stderr
    forebay.config(consumers={"c": {"from": "changelog:lake", "to": ["changelog:lake/copy"]}})
    assert "its own output" in forebay.cli("check", expect=2).stderr


def test_a_body_that_is_not_one_line_is_a_dead_letter_of_a_file(forebay):
    for name, body in {"a.txt": "one", "b.txt": "two\nlines", "c.txt": "three"}.items():
        forebay.write(f"in/{name}", body)
    forebay.write("out.jsonl", "theirs")
    forebay.config(consumers={"c": {"from": "file:in", "to": ["file:out.jsonl"]}})
    forebay.run_until_idle()
    assert (forebay.dir / "out.jsonl").read_text() == "theirs\none\nthree\n"
    (reason,) = reasons(forebay)
    assert 'mode = "message"' in reason
