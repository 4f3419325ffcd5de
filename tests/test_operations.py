"""Keys, damage, restored copies, dead letters and lanes, through the commands."""

import base64
import os
import shutil
import stat
import struct

import pytest

from testbed import wait_until
from testbed.inbox import Inbox


def new_key():
    return base64.b64encode(os.urandom(32)).decode()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def files_to(*lanes, **keys):
    return {"from": "file:in", "mode": "payload", "to": list(lanes)} | keys


def feed(forebay, numbers):
    forebay.write(f"in/{numbers[0]:04}.jsonl", "".join(f'{{"n":{n}}}\n' for n in numbers))


def numbers(forebay, folder="lake"):
    return [row["n"] for row in forebay.rows(folder, "n")]


def deliver(forebay):
    return forebay.run_until_idle(idle="100ms")


def fail_to_deliver(forebay):
    return forebay.cli("run", "--until-idle", "100ms", expect=1).stderr


@pytest.fixture
def backlog(forebay):
    """Two consumers, each with three messages that are in its spool and nowhere else."""
    slow = {"batch": {"ttl": "1h"}}
    forebay.config(
        consumers={"c": files_to("changelog:lake", **slow), "d": files_to("changelog:pond", **slow)}
    )
    feed(forebay, range(3))

    def fill():
        running = forebay.start()
        forebay.wait_for("c", pending=3)
        forebay.wait_for("d", pending=3)
        running.kill()
        shutil.rmtree(forebay.dir / "in")
        (forebay.dir / "in").mkdir()

    return fill


def test_a_wrong_or_missing_key_changes_no_file(forebay, backlog):
    backlog()
    key_file = forebay.dir / "forebay.key"
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    key = key_file.read_text()
    with (forebay.dir / "forebay.toml").open("a") as config:
        config.write('[consumers.added]\nfrom = "file:in"\nto = ["file:out"]')
    for content, cause in [(None, "missing"), (new_key(), "wrong key"), ("oops", "not a key")]:
        key_file.unlink(missing_ok=True)
        if content:
            key_file.write_text(content)
        before = snapshot(forebay.dir)
        for command in ["run", "spool verify c", "spool repair c", "spool fork c", "key rotate"]:
            assert cause in forebay.cli(*command.split(), expect=1).stderr, command
        status = forebay.cli("status", expect=1)
        assert "halted" in status.stdout
        assert cause in status.stderr
        assert snapshot(forebay.dir) == before
    key_file.write_text(key)
    deliver(forebay)
    assert numbers(forebay) == [0, 1, 2]


@pytest.mark.parametrize("live", [False, True])
def test_after_a_rotation_only_the_new_key_opens_every_spool(forebay, backlog, live):
    backlog()
    old_key = (forebay.dir / "forebay.key").read_text()
    running = forebay.start() if live else None
    if running:
        running.wait_for_log("ready")
    forebay.cli("key", "rotate")
    if running:
        feed(forebay, [3])
        forebay.wait_for("c", accepted=4)
        running.stop()
    assert stat.S_IMODE((forebay.dir / "forebay.key").stat().st_mode) == 0o600
    forebay.env["FOREBAY_KEY"] = old_key
    for name in "cd":
        assert "wrong key" in forebay.cli("spool", "verify", name, expect=1).stderr
    del forebay.env["FOREBAY_KEY"]
    deliver(forebay)
    assert numbers(forebay) == numbers(forebay, "pond") == list(range(3 + live))


def test_a_rotation_killed_at_any_sync_leaves_every_spool_readable(forebay, backlog, slow_disk):
    backlog()
    slow_disk.delay(0.05)
    for syncs in range(1, 100):
        goal = slow_disk.syncs + syncs
        rotation = forebay.start("key", "rotate")
        wait_until(lambda: slow_disk.syncs >= goal or not rotation.alive, interval=0.005)  # noqa: B023
        if slow_disk.syncs < goal:
            break
        rotation.kill()
        for name in "cd":
            forebay.cli("spool", "verify", name)
    assert syncs > 4
    assert rotation.wait() == 0
    assert len((forebay.dir / "forebay.key").read_text().split()) == 1
    slow_disk.delay(0)
    deliver(forebay)
    assert numbers(forebay) == numbers(forebay, "pond") == [0, 1, 2]


def test_a_key_from_the_environment_is_rotated_without_a_key_file(forebay, backlog):
    old, new = new_key(), new_key()
    forebay.env["FOREBAY_KEY"] = old
    backlog()
    assert "NEW,OLD" in forebay.cli("key", "rotate", expect=2).stderr
    forebay.env["FOREBAY_KEY"] = f"{new},{old}"
    forebay.cli("key", "rotate")
    forebay.env["FOREBAY_KEY"] = new
    deliver(forebay)
    assert numbers(forebay) == numbers(forebay, "pond") == [0, 1, 2]
    assert not (forebay.dir / "forebay.key").exists()


def test_no_body_header_or_column_name_is_in_clear_text_in_the_data_folder(forebay):
    waiting = {"address": "changelog:later", "batch": {"ttl": "1h"}}
    inbox = Inbox(
        forebay, mode="payload", to=["changelog:lake", waiting], dedup={"header": "x-canary-name"}
    )
    running = inbox.start()
    assert inbox.post(b'{"canary_column": "canary value"}', {"x-canary-name": "canary-1"}) == 202
    assert inbox.post(b"canary, not JSON", {"x-canary-name": "canary-2"}) == 202
    forebay.wait_for("c", delivered=1, dead_letters=1)
    stored = [snapshot(forebay.data_dir)]
    running.stop()
    stored.append(snapshot(forebay.data_dir))
    assert forebay.rows("lake", "canary_column") == [{"canary_column": "canary value"}]
    for path, content in [*stored[0].items(), *stored[1].items()]:
        assert b"canary" not in content + path.name.encode(), path


def test_damage_halts_one_consumer_and_repair_gives_up_only_what_is_damaged(forebay):
    inbox = Inbox(forebay, mode="payload", batch={"ttl": "1h"})
    running = inbox.start()
    for number in range(100):
        assert inbox.post(b'{"n":%d,"pad":"%s"}' % (number, os.urandom(500).hex().encode())) == 202
    running.kill()
    forebay.cli("spool", "verify", "c")
    segment = max(snapshot(forebay.data_dir).items(), key=lambda it: len(it[1].rstrip(b"\0")))[0]
    content = bytearray(segment.read_bytes())
    content[len(content.rstrip(b"\0")) * 395 // 1000] ^= 1
    segment.write_bytes(content)

    with (forebay.dir / "forebay.toml").open("a") as config:
        config.write('[consumers.d]\nfrom = "file:in"\nmode = "payload"\nto = ["changelog:pond"]')
    feed(forebay, [7])
    assert "spool repair" in fail_to_deliver(forebay)
    assert numbers(forebay, "pond") == [7]
    assert segment.name in forebay.cli("spool", "verify", "c", expect=1).stdout

    repaired = forebay.cli("spool", "repair", "c").stdout
    forebay.cli("spool", "verify", "c")
    lane = deliver(forebay)["consumers"]["c"]["targets"][0]
    assert (lane["delivered"], lane["lost"]) == (99, 1)
    [lost] = set(range(100)) - set(numbers(forebay))
    assert str(lost) in repaired


def test_a_newer_format_halts_one_consumer_and_changes_none_of_its_files(forebay, backlog):
    backlog()
    folder = forebay.data_dir / "consumers/c"
    segment = max(folder.glob("messages/*.seg"))
    original = segment.read_bytes()
    segment.write_bytes(original[:4] + struct.pack("<HH", 2, 0xFFFF - 2) + original[8:])
    before = snapshot(folder)
    running = forebay.start()
    running.wait_for_log("ready")
    consumers = forebay.status()["consumers"]
    assert (consumers["c"]["state"], consumers["d"]["state"]) == ("halted", "running")
    for command in ["spool verify c", "spool repair c", "start c"]:
        assert "Upgrade Forebay" in forebay.cli(*command.split(), expect=1).stderr, command
    assert snapshot(folder) == before

    segment.write_bytes(original)
    forebay.cli("start", "c")
    assert forebay.status()["consumers"]["c"]["state"] == "running"
    assert forebay.lane("c")["pending"] == 3


def test_a_restored_data_folder_halts_and_skips_nothing_until_it_is_forked(forebay):
    forebay.config(consumers={"c": files_to("changelog:lake")})
    feed(forebay, [0, 1])
    deliver(forebay)
    shutil.copytree(forebay.data_dir, forebay.dir / "backup")
    feed(forebay, [2, 3])
    deliver(forebay)
    shutil.rmtree(forebay.data_dir)
    shutil.copytree(forebay.dir / "backup", forebay.data_dir)
    (forebay.dir / "in/0002.jsonl").unlink()
    feed(forebay, [4, 5])

    assert "spool fork" in fail_to_deliver(forebay)
    assert numbers(forebay) == [0, 1, 2, 3]
    assert forebay.lane("c")["pending"] == 2
    forebay.cli("spool", "fork", "c")
    deliver(forebay)
    assert sorted(numbers(forebay)) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("live", [False, True])
def test_a_dead_letter_is_replayed_after_a_fix_once_and_into_its_lane_alone(forebay, live):
    def config(kind):
        copy = {"address": "file:copy.jsonl", "mode": "passthrough"}
        schema = {"columns": [{"name": "n", "type": kind}]}
        forebay.config(
            consumers={"c": files_to("file:rows.jsonl", copy, schema=schema, batch={"ttl": 0})}
        )

    config("int")
    forebay.write("in/a.jsonl", '{"n":1}\n{"n":9007199254740993}\n{"n":\n')
    running = forebay.start()
    forebay.wait_for("c", delivered=1, dead_letters=2)
    if not live:
        running.stop()
    wide, cut = forebay.json("dead-letters", "list", "c")["dead_letters"]
    assert (wide["lane"], wide["column"]) == ("file:rows.jsonl", "n")
    assert forebay.cli("dead-letters", "show", "c", cut["id"], "--body").stdout == '{"n":'

    config("bigint")
    assert "2 dead letters" in forebay.cli("dead-letters", "replay", "c").stdout
    if not live:
        assert forebay.lane("c")["pending"] == 2
        assert "0 dead letters" in forebay.cli("dead-letters", "replay", "c").stdout
        deliver(forebay)
    forebay.wait_for("c", delivered=2, dead_letters=1, pending=0)
    forebay.wait_for("c", 1, delivered=3, pending=0)
    assert (forebay.dir / "rows.jsonl").read_text() == '{"n":1}\n{"n":9007199254740993}\n'
    assert (forebay.dir / "copy.jsonl").read_text() == (forebay.dir / "in/a.jsonl").read_text()

    forebay.cli("dead-letters", "drop", "c", expect=2)
    forebay.cli("dead-letters", "drop", "c", "--all")
    forebay.wait_for("c", delivered=2, dead_letters=0, discarded=1)


def test_an_id_names_one_dead_letter_of_one_lane(forebay):
    forebay.config(consumers={"c": files_to("file:a", "file:b")})
    forebay.write("in/a.jsonl", "first\nsecond\n")
    deliver(forebay)
    assert "--lane" in forebay.cli("dead-letters", "drop", "c", "0", expect=2).stderr
    refused = forebay.cli("dead-letters", "drop", "c", "0", "9", "--lane", "file:b", expect=2)
    assert "no dead letter 9" in refused.stderr
    forebay.cli("dead-letters", "drop", "c", "0", "--lane", "file:b")
    left = forebay.json("dead-letters", "list", "c")["dead_letters"]
    assert [(it["lane"], it["id"]) for it in left] == [("file:a", 0), ("file:a", 1), ("file:b", 1)]
    assert forebay.json("dead-letters", "show", "c", "1", "--lane", "file:b")["body"] == "second"
    assert [it["what"] for it in forebay.lane("c", 1)["actions"]] == ["dropped dead letters: 1"]


def test_a_new_lane_is_backfilled_from_what_the_spool_keeps(forebay):
    forebay.config(consumers={"c": files_to("changelog:lake", spool={"keep": "1h"})})
    feed(forebay, [0, 1, 2])
    deliver(forebay)
    forebay.config(
        consumers={"c": files_to("changelog:lake", "changelog:pond", spool={"keep": "1h"})}
    )
    assert "3 messages" in forebay.cli("lane", "rewind", "c", "changelog:pond", "--yes").stdout
    deliver(forebay)
    assert numbers(forebay) == numbers(forebay, "pond") == [0, 1, 2]
