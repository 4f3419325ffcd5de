"""Renaming a consumer, reloading the config, and spools that no consumer owns."""

import signal

import pytest

from testbed import unique, wait_until

HELD = {"batch": {"ttl": "1h"}}


def messages(numbers):
    return [f'{{"n":{n}}}' for n in numbers]


def numbers(forebay, folder="lake"):
    return sorted(row["n"] for row in forebay.rows(folder, "n"))


def to_lake(source="file:in", lake="lake", **keys):
    return {"from": source, "mode": "payload", "to": [f"changelog:{lake}"]} | keys


def spool_three(forebay, name):
    forebay.write("in/a.jsonl", "\n".join(messages(range(3))) + "\n")
    running = forebay.start()
    forebay.wait_for(name, pending=3)
    return running


def groups(kafka, part):
    listed = kafka.admin.list_consumer_groups().result().valid
    return sorted(group.group_id for group in listed if part in group.group_id)


@pytest.mark.parametrize("way", ["config", "folder", "command", "live command"])
def test_a_renamed_kafka_consumer_keeps_its_group_and_repeats_no_row(forebay, kafka, way):
    topic, old = kafka.create(partitions=3), unique("old")
    new = f"{old}-new"

    def configure(name):
        consumers = {name: to_lake(topic.source, batch={"ttl": "100ms"})}
        forebay.config(connections={"kafka": kafka.connection()}, consumers=consumers)

    configure(old)
    kafka.publish(topic, messages(range(30)))
    running = forebay.start()
    forebay.wait_for(old, delivered=30)
    if way != "live command":
        running.stop()
    if way == "folder":
        (forebay.data_dir / "consumers" / old).rename(forebay.data_dir / "consumers" / new)
    if "command" in way:
        forebay.cli("rename", old, new)
    else:
        configure(new)
    kafka.publish(topic, messages(range(30, 40)))
    if way == "live command":
        forebay.wait_for(new, delivered=40)
        running.stop()
    status = forebay.run_until_idle()
    assert numbers(forebay) == [*range(40)]
    assert list(forebay.status()["consumers"]) == [new]
    assert groups(kafka, old) == [f"forebay-{old}"]
    assert f'group = "forebay-{old}"' in status["consumers"][new]["notices"][0]["message"]
    assert f"renamed from `{old}`" in status["consumers"][new]["spool"]["actions"][0]["what"]


def test_a_new_consumer_under_a_renamed_ones_name_does_not_share_its_group(forebay, kafka):
    topic, name = kafka.create(partitions=4), unique("c")
    connections = {"kafka": kafka.connection()}
    forebay.config(connections=connections, consumers={name: to_lake(topic.source)})
    kafka.publish(topic, messages(range(20)))
    forebay.run_until_idle()
    forebay.cli("rename", name, "kept")
    consumers = {"kept": to_lake(topic.source), name: to_lake(topic.source, "pond")}
    forebay.config(connections=connections, consumers=consumers)
    kafka.publish(topic, messages(range(20, 40)))
    forebay.run_until_idle()
    assert numbers(forebay) == numbers(forebay, "pond") == [*range(40)]


def test_a_backlog_follows_a_rename_in_the_config_and_check_says_so(forebay):
    forebay.config(consumers={"old": to_lake(**HELD)})
    spool_three(forebay, "old").stop()
    forebay.config(consumers={"new": to_lake()})
    assert "`new` takes over the spool and lanes of `old`" in forebay.cli("check").stderr
    forebay.run_until_idle(idle="100ms")
    assert numbers(forebay) == [0, 1, 2]
    assert "already" in forebay.cli("rename", "old", "new").stdout


def test_check_run_and_status_name_a_stranded_backlog_until_it_is_mended(forebay):
    forebay.config(consumers={"old": to_lake(**HELD)})
    spool_three(forebay, "old").kill()
    forebay.config(consumers={"new": to_lake("file:other", "pond")})
    (forebay.dir / "other").mkdir()
    warning = "`old` is not in the config, and its spool holds 3 undelivered messages"
    assert warning in forebay.cli("check").stderr
    assert warning in forebay.cli("status").stdout
    forebay.start().wait_for_log(warning)
    assert [notice["kind"] for notice in forebay.status()["notices"]] == ["stranded"]

    forebay.cli("rename", "old", "new")
    wait_until(lambda: forebay.lane("new")["accepted"] == 3)
    assert forebay.status()["notices"] == []


def test_two_spools_that_a_new_consumer_could_continue_halt_it(forebay):
    forebay.config(consumers={"a": to_lake(), "b": to_lake()})
    (forebay.dir / "in").mkdir()
    forebay.run_until_idle(idle="100ms")
    forebay.config(consumers={"c": to_lake()})
    assert "forebay rename OLD c" in forebay.cli("run", "--until-idle", "100ms", expect=1).stderr
    forebay.cli("rename", "b", "c")
    forebay.run_until_idle(idle="100ms")


@pytest.mark.parametrize("first", ["old", "other"])
def test_a_split_that_would_fill_a_target_twice_is_refused_until_it_takes_two_steps(forebay, first):
    forebay.config(consumers={"old": to_lake(to=["changelog:lake", "changelog:pond"])})
    forebay.write("in/a.jsonl", "\n".join(messages(range(3))) + "\n")
    forebay.run_until_idle(idle="100ms")
    split = {first: to_lake(), "new": to_lake(lake="pond")}
    forebay.config(consumers=split)
    for command in ["check"], ["run", "--until-idle", "100ms"]:
        assert "that `old` has delivered there" in forebay.cli(*command, expect=2).stderr
    assert numbers(forebay, "pond") == [0, 1, 2]
    for consumers in {first: to_lake()}, split:
        forebay.config(consumers=consumers)
        forebay.run_until_idle(idle="100ms")
    assert (numbers(forebay), numbers(forebay, "pond")) == ([0, 1, 2], [0, 0, 1, 1, 2, 2])


@pytest.mark.parametrize("disabled", ["old", "new"])
def test_check_refuses_a_split_with_a_disabled_consumer_as_run_does(forebay, disabled):
    forebay.config(consumers={"old": to_lake(to=["changelog:lake", "changelog:pond"])})
    forebay.write("in/a.jsonl", "\n".join(messages(range(3))) + "\n")
    forebay.run_until_idle(idle="100ms")
    split = {"old": to_lake(), "new": to_lake(lake="pond")}
    split[disabled]["enabled"] = False
    forebay.config(consumers=split)
    for command in ["check"], ["run", "--until-idle", "100ms"]:
        assert "that `old` has delivered there" in forebay.cli(*command, expect=2).stderr


def test_a_consumer_that_is_renamed_with_its_connections_repeats_no_row(forebay, kafka, postgres):
    topic, table = kafka.create(), unique("t")

    def configure(name, bus, db):
        consumer = to_lake(f"{bus}:{topic.name}", to=[f"{db}:{table}"])
        connections = {bus: kafka.connection(), db: postgres.connection()}
        forebay.config(connections=connections, consumers={f"{name}-{table}": consumer})

    for start, names in enumerate([("a", "k1", "db1"), ("b", "k2", "db1"), ("c", "k2", "db2")]):
        configure(*names)
        if names[2] == "db2":
            assert "forebay rename" in forebay.cli("check", expect=2).stderr
            forebay.cli("rename", f"b-{table}", f"c-{table}")
        kafka.publish(topic, messages([start]))
        forebay.run_until_idle()
    assert [row["n"] for row in postgres.query(f"select n from {table} order by n")] == [0, 1, 2]


def test_a_live_consumer_is_renamed_together_with_its_targets_connection(forebay, postgres):
    table = unique("t")

    def configure(name, db):
        consumer = to_lake(to=[f"{db}:{table}"])
        forebay.config(connections={db: postgres.connection()}, consumers={name: consumer})

    configure("old", "db1")
    forebay.write("in/a.jsonl", "\n".join(messages(range(3))) + "\n")
    forebay.start()
    forebay.wait_for("old", delivered=3)
    configure("new", "db2")
    assert "forebay rename old new" in forebay.cli("reload", expect=2).stderr
    forebay.cli("rename", "old", "new")
    forebay.write("in/b.jsonl", messages([3])[0] + "\n")
    wait_until(lambda: postgres.query(f"select n from {table} where n = 3"))
    assert [row["n"] for row in postgres.query(f"select n from {table} order by n")] == [0, 1, 2, 3]


def test_a_stopped_consumer_that_is_renamed_in_the_config_stays_stopped(forebay):
    forebay.config(consumers={"old": to_lake(**HELD)})
    spool_three(forebay, "old").kill()
    forebay.cli("stop", "old")
    forebay.config(consumers={"new": to_lake()})
    assert forebay.run_until_idle(idle="100ms")["consumers"]["new"]["targets"][0]["pending"] == 3
    forebay.cli("start", "new")
    forebay.run_until_idle(idle="100ms")
    assert numbers(forebay) == [0, 1, 2]


def test_rename_edits_the_config_in_place_and_a_stopped_consumer_stays_stopped(forebay):
    text = """# Orders
[consumers.{0}]  # ours
from = "file:in"
to = ["file:out.jsonl"]

[consumers.{0}.spool]
max_size = "2MiB"

[consumers.z]
from = "file:z"
to = ["file:z.jsonl"]
"""
    forebay.config(text.format("old"))
    forebay.cli("stop", "old")
    forebay.cli("rename", "old", "new")
    assert (forebay.dir / "forebay.toml").read_text() == text.format("new")
    assert "stopped until" in forebay.cli("run", "new", expect=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("a", "b", "has a consumer `b` already"),
        ("aa", "c", "did you mean `a`"),
        ("a", "../c", "cannot have such a name"),
        ("a", "gone", "has a spool of its own"),
    ],
)
def test_a_wrong_rename_changes_nothing(forebay, old, new, complaint):
    consumers = {name: to_lake(lake=name) for name in ["a", "b", "gone"]}
    forebay.config(consumers=consumers)
    forebay.write("in/a.jsonl", '{"n":1}\n')
    forebay.run_until_idle(idle="100ms")
    del consumers["gone"]
    forebay.config(consumers=consumers)

    def files():
        return {path: path.read_bytes() for path in forebay.dir.rglob("*") if path.is_file()}

    before = files()
    assert complaint in forebay.cli("rename", old, new, expect=2).stderr
    assert files() == before


def test_reload_prints_what_changed_and_a_failed_one_is_a_notice(forebay):
    forebay.config(consumers={"a": to_lake(**HELD), "b": to_lake(lake="b")})
    assert "no `forebay run` is live" in forebay.cli("reload", expect=1).stderr
    running = spool_three(forebay, "a")
    consumers = {"a": to_lake(batch={"ttl": "10ms"}), "c": to_lake(lake="c")}

    forebay.config(consumers=consumers | {"d": to_lake(mdoe="x")})
    assert "did you mean `mode`" in forebay.cli("reload", expect=2).stderr
    running.process.send_signal(signal.SIGHUP)
    wait_until(lambda: running.log.count("was not reloaded") == 2)
    assert [notice["kind"] for notice in forebay.status()["notices"]] == ["reload"]

    forebay.config(consumers=consumers)
    printed = forebay.cli("reload").stdout.splitlines()
    assert printed == ["Reloaded the config.", "Started: c", "Restarted: a", "Stopped: b"]
    forebay.wait_for("a", delivered=3)
    assert "reload" not in [notice["kind"] for notice in forebay.status()["notices"]]
