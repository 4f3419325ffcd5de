"""Several nodes on one target: the offsets in its commits, and loading a topic again."""

import json
import shutil
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import pytest
from confluent_kafka import Consumer, KafkaException, TopicPartition

from testbed import Message, read_changelog, unique, wait_until
from testbed.brokers.kafka import Kafka
from testbed.tables import Table

STREAM = {"x-queue-type": "stream"}
WINDOWS = {
    "schema": {"columns": [{"name": "at", "type": "timestamp"}]},
    "watermark": {"column": "at", "delay": "1m"},
    "window": {"size": "1m", "aggregate": {"n": "count(*)"}},
}
TARGETS = ["postgres", "changelog", "delta", "iceberg"]


@dataclass
class Target:
    address: str
    connections: dict
    rows: Any

    def ids(self):
        return sorted(row["id"] for row in self.rows())


@pytest.fixture
def target(request, tmp_path):
    kind, get = getattr(request, "param", "changelog"), request.getfixturevalue
    if kind == "postgres":
        db, name = get("postgres"), unique("t")
        return Target(f"db:{name}", {"db": db.connection()}, lambda: db.query(f"TABLE {name}"))
    if kind == "changelog":
        return Target(f"changelog:{tmp_path}/log", {}, lambda: read_changelog(tmp_path / "log"))
    if kind == "bucket":
        s3 = get("s3")
        copy = lambda: read_changelog(s3.download(tmp_path / unique("copy")) / "log")  # noqa: E731
        return Target("s3:log", {"s3": s3.connection()}, copy)
    tools = get("tools")
    lake = (
        Table.delta(tools, tmp_path / "t")
        if kind == "delta"
        else Table.iceberg(tools, get("catalog"))
    )
    made = Target(lake.address, lake.connections, lake.rows)
    made.table = lake
    return made


def configure(node, broker, queue, target, **keys):
    source = {"address": queue.source}
    if isinstance(broker, Kafka):
        # Tests run side by side, and each needs a group to itself.
        source["group"] = queue.name
    consumer = {"from": source, "mode": "payload", "to": [target.address], **keys}
    connections = {queue.source.partition(":")[0]: broker.connection(), **target.connections}
    node.config(connections=connections, consumers={"c": consumer})
    return node


@pytest.fixture
def new_node(new_forebay, target):
    return lambda broker, queue, **keys: configure(new_forebay(), broker, queue, target, **keys)


def orders(*span, **more):
    return [Message(json.dumps({"id": n, **more}).encode(), str(n)) for n in range(*span)]


def deliver(node):
    return node.run_until_idle(idle="300ms")["consumers"]["c"]


def lane(node):
    return deliver(node)["targets"][0]


def kinds(status):
    return [notice["kind"] for notice in status["notices"]]


def reset(kafka, topic, offset=0):
    """As `kafka-consumer-groups --reset-offsets` does, once the group has no member."""

    def commit():
        with suppress(KafkaException):
            return consumer.commit(
                offsets=[TopicPartition(topic.name, 0, offset)], asynchronous=False
            )

    with closing(Consumer(kafka.client_config() | {"group.id": topic.name})) as consumer:
        wait_until(commit, "the group to be empty", interval=0.3)


def spool_only(node, count):
    """Has the node acknowledge what waits, and die before it delivers any of it."""
    text = (node.dir / "forebay.toml").read_text()
    node.write("forebay.toml", text + '\n[consumers.c.batch]\nttl = "1h"\n')
    running = node.start()
    node.wait_for("c", pending=count)
    running.kill()
    node.write("forebay.toml", text)


@pytest.fixture
def kafka(kafka):
    """So that a group does not wait long for a node that was killed."""
    options = {"session.timeout.ms": "2000"}
    connection = kafka.connection() | {"options": options}
    kafka.connection = lambda: connection
    return kafka


@pytest.mark.parametrize("target", [*TARGETS, "bucket"], indirect=True)
def test_a_node_that_returns_delivers_just_what_no_other_has(new_node, kafka, target):
    topic = kafka.create()
    kafka.publish(topic, orders(50))
    away, other = new_node(kafka, topic), new_node(kafka, topic)
    spool_only(away, 50)
    kafka.publish(topic, orders(50, 80))
    # As if the first node had died before it committed the last 30.
    reset(kafka, topic, 20)
    assert lane(other)["rows"] == 60

    status = lane(away)
    assert (status["delivered"], status["duplicates"]) == (50, 30)
    assert target.ids() == [*range(80)]


@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_a_reset_loads_nothing_and_says_so_and_reread_loads_it_all(new_node, kafka, target):
    topic = kafka.create()
    kafka.publish(topic, [*orders(10), "not JSON"])
    first, fresh = new_node(kafka, topic), new_node(kafka, topic)
    assert kinds(deliver(first)) == []

    reset(kafka, topic)
    assert "forebay reread" in deliver(first)["notices"][0]["message"]
    reset(kafka, topic)
    status = lane(fresh)
    assert (kinds(status), status["duplicates"], status["dead_letters"]) == (
        ["offsets_reset"],
        11,
        0,
    )
    assert target.ids() == [*range(10)]

    assert "add --yes" in fresh.cli("reread", "c", expect=2).stderr
    assert "up to 11 messages" in fresh.cli("reread", "c", "--yes").stdout
    deliver(first)
    deliver(fresh)
    assert target.ids() == sorted([*range(10)] * 2)


def test_reread_starts_at_a_time_and_waits_for_the_other_nodes(new_node, kafka, target):
    topic, producer = kafka.create(), kafka.producer()
    for number, day in enumerate([1, 2, 3]):
        producer.produce(topic.name, json.dumps({"id": number}), timestamp=day * 86_400_000)
    producer.flush()
    live, other = (new_node(kafka, topic, batch={"ttl": "100ms"}) for _ in range(2))
    live.start()
    live.wait_for("c", delivered=3)
    assert (
        "stop this consumer on every other node"
        in other.cli("reread", "c", "--yes", expect=1).stderr
    )
    live.cli("reread", "c", "--since", "1970-01-03T00:00:00Z", "--yes")
    live.wait_for("c", delivered=5)
    assert target.ids() == [0, 1, 1, 2, 2]


@pytest.mark.parametrize("name", ["kafka", "eventhubs", "rabbitmq", "amqp_rabbitmq"])
def test_a_fresh_disk_repeats_nothing_and_a_source_that_is_made_anew_loses_nothing(
    request, name, new_node, target
):
    broker = request.getfixturevalue(name)
    is_stream = "rabbitmq" in name
    options = {"arguments": STREAM} if is_stream else {}
    queue = broker.create(**options)
    broker.publish(queue, orders(20))
    old = new_node(broker, queue)
    deliver(old)
    broker.publish(queue, orders(20, 30))
    if not is_stream:
        reset(broker, queue)
    assert lane(new_node(broker, queue))["duplicates"] == 20

    broker.delete(queue)
    broker.publish(broker.create(queue.name, **options), orders(100, 140))
    assert lane(new_node(broker, queue))["duplicates"] == 0
    deliver(old)
    assert target.ids() == [*range(30), *range(100, 140)]


@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_nodes_that_all_read_one_stream_deliver_it_once(new_node, rabbitmq, target):
    stream = rabbitmq.create(arguments=STREAM)
    nodes = [new_node(rabbitmq, stream, batch={"ttl": "50ms"}) for _ in range(3)]
    for node in nodes:
        node.start()
    for start in range(0, 600, 30):
        rabbitmq.publish(stream, [*orders(start, start + 30), "not JSON"])
    settled = [node.wait_for("c", accepted=620, pending=0) for node in nodes]
    assert target.ids() == [*range(600)]
    assert sum(it["dead_letters"] for it in settled) == 20
    assert sum(it["duplicates"] for it in settled) == 2 * 620


def test_routes_and_two_lanes_into_one_table_each_get_their_rows_once(new_forebay, kafka, postgres):
    topic, name = kafka.create(), unique("t")
    kafka.publish(topic, [*orders(10, kind="a"), *orders(10, 15, kind="b")])
    twice = [
        {"address": f"db:{name}", "name": it, "select": ["id", f"'{it}' as lane"]} for it in "xy"
    ]
    db = Target("", {"db": postgres.connection()}, None)
    for step in range(2):
        deliver(configure(new_forebay(), kafka, topic, db, to=[f"db:{name}_{{kind}}", *twice]))
        kafka.publish(topic, orders(20, 22, kind="b") if step == 0 else [])
        reset(kafka, topic)
    counts = [
        postgres.query(f"SELECT count(*) FROM {name}{it}")[0]["count"] for it in ["_a", "_b", ""]
    ]
    assert counts == [10, 7, 34]


def test_a_dropped_route_does_not_get_back_the_offsets_of_its_lost_rows(
    new_forebay, kafka, postgres
):
    topic, name = kafka.create(), unique("t")
    routes = Target(f"db:{name}_{{kind}}", {"db": postgres.connection()}, None)
    node = configure(new_forebay(), kafka, topic, routes)
    kafka.publish(topic, orders(5, kind="a"))
    deliver(node)
    postgres.query(f"DROP TABLE {name}_a")
    kafka.publish(topic, orders(5, 8, kind="a"))
    deliver(node)
    reset(kafka, topic)
    deliver(configure(new_forebay(), kafka, topic, routes))
    assert sorted(it["id"] for it in postgres.query(f"TABLE {name}_a")) == [*range(8)]


def test_a_route_leaves_out_nothing_for_a_node_that_routes_otherwise(new_forebay, kafka, postgres):
    topic, name = kafka.create(), unique("t")
    routes = Target(f"db:{name}_{{kind}}", {"db": postgres.connection()}, None)
    kafka.publish(topic, [*orders(2, kind="a"), *orders(2, 4, kind="b")])
    for select in [["id", "kind"], ["id", "kind", "1 as more"], ["id", "'a' as kind"]]:
        deliver(configure(new_forebay(), kafka, topic, routes, select=select))
        reset(kafka, topic)
    assert sorted(it["id"] for it in postgres.query(f"TABLE {name}_a")) == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("name", ["kafka", "rabbitmq"])
@pytest.mark.parametrize("target", ["postgres", "delta"], indirect=True)
def test_a_late_node_does_not_undo_what_came_after_the_source_was_made_anew(
    request, name, new_node, target
):
    broker, options = (
        request.getfixturevalue(name),
        {"arguments": STREAM} if name == "rabbitmq" else {},
    )
    queue = broker.create(**options)
    broker.publish(queue, orders(5, v="older") + orders(5, v="old"))
    late = new_node(broker, queue, key=["id"])
    spool_only(late, 10)
    broker.delete(queue)
    broker.publish(broker.create(queue.name, **options), orders(3, v="new"))
    deliver(new_node(broker, queue, key=["id"]))
    deliver(late)
    assert sorted((it["id"], it["v"]) for it in target.rows()) == [
        *enumerate(["new"] * 3 + ["old"] * 2)
    ]


def test_a_backlog_is_delivered_though_its_stream_is_deleted(new_node, rabbitmq, target):
    stream = rabbitmq.create(arguments=STREAM)
    rabbitmq.publish(stream, orders(3))
    deliver(new_node(rabbitmq, stream))
    rabbitmq.publish(stream, orders(3, 6))
    late = new_node(rabbitmq, stream)
    spool_only(late, 6)
    rabbitmq.delete(stream)
    late.cli("drain", "--timeout", "20s")
    assert set(target.ids()) == {*range(6)}


def test_reread_loads_what_dedup_remembers_and_still_drops_its_repeats(new_node, kafka, target):
    topic = kafka.create()
    kafka.publish(topic, orders(3) + orders(3))
    node = new_node(kafka, topic, dedup={"property": "key"})
    deliver(node)
    node.cli("reread", "c", "--yes")
    deliver(node)
    assert target.ids() == [0, 0, 1, 1, 2, 2]


def test_a_compacted_and_transactional_topic_leaves_one_range(new_node, kafka, target, tmp_path):
    compacted = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    topic = kafka.create(config=compacted)
    producer = kafka.producer({"transactional.id": unique("p")})
    producer.init_transactions()

    def write(numbers, end=producer.commit_transaction):
        producer.begin_transaction()
        for number in numbers:
            producer.produce(topic.name, json.dumps({"id": number}), str(number))
        producer.flush()
        end()

    write(range(300))
    write(range(0, 300, 2))

    def is_compacted():
        write([999])
        return kafka.count(topic) < 400

    wait_until(is_compacted, "the log cleaner", 120, 1)
    for step in range(3):
        write([-1], producer.abort_transaction)
        write([1000 + step])
        deliver(new_node(kafka, topic, where="id % 3 = 0 or id > 1001"))
    (stored,) = json.loads((tmp_path / "log/_forebay/offsets").read_text())["offsets"][
        "lanes"
    ].values()
    ((epoch,),) = stored["partitions"].values()
    assert len(epoch["ranges"]) == 1 and epoch["ranges"][0][0] == 0
    assert [it for it in target.ids() if it < 999] == [*range(0, 300, 3)]


def test_a_commit_whose_node_died_before_its_files_were_in_place_is_finished_by_another(
    new_node, kafka, target, tmp_path
):
    topic, log = kafka.create(), tmp_path / "log"
    kafka.publish(topic, orders(5))
    deliver(new_node(kafka, topic))
    last = json.loads((log / "_forebay/offsets").read_text())["last"]
    (file,) = last["files"]
    (log / file["name"]).rename(log / file["staged"])
    (head,) = log.glob("_forebay/*/head")
    head.write_text(json.dumps(last | {"mark": None, "files": []}))
    reset(kafka, topic)
    assert lane(new_node(kafka, topic))["duplicates"] == 5
    assert target.ids() == [*range(5)]


@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_offsets_count_for_nothing_once_the_target_has_lost_their_rows(
    new_node, kafka, target, request, tmp_path
):
    topic, kind = kafka.create(), request.node.callspec.params["target"]
    node = new_node(kafka, topic)
    for start in (0, 5):
        kafka.publish(topic, orders(start, start + 5))
        deliver(node)
    if kind == "postgres":
        request.getfixturevalue("postgres").query(f"DROP TABLE {target.address[3:]}")
    elif kind == "changelog":
        max((tmp_path / "log").glob("*.parquet")).unlink()
    elif kind == "delta":
        target.table.sql("RESTORE TABLE {t} TO VERSION AS OF 1")
    else:
        target.table.run(
            "it = t.load(); it.manage_snapshots().rollback_to_snapshot("
            "it.current_snapshot().parent_snapshot_id).commit() and None"
        )
    reset(kafka, topic)
    deliver(new_node(kafka, topic))
    assert set(target.ids()) == {*range(10)}
    assert kind != "delta" or len(target.ids()) == 10, "a Delta table has the earlier offsets too"


def test_a_rewind_delivers_again_and_a_replay_is_not_left_out(new_node, kafka, target):
    topic = kafka.create()
    kafka.publish(topic, orders(3))
    node = new_node(kafka, topic, max_message_size="1B")
    assert lane(node)["dead_letters"] == 3
    configure(node, kafka, topic, target).cli("dead-letters", "replay", "c")
    deliver(node)
    node.cli("lane", "rewind", "c", target.address, "--to", "2", "--yes")
    deliver(node)
    assert target.ids() == [0, 1, 2, 2]


@pytest.mark.parametrize("target", ["postgres", "delta"], indirect=True)
def test_nodes_with_other_settings_deliver_each_message_once_and_say_so(new_node, rabbitmq, target):
    stream, quick = rabbitmq.create(arguments=STREAM), {"ttl": "50ms"}
    slow = new_node(rabbitmq, stream, batch={"ttl": "1h"})
    other = new_node(rabbitmq, stream, batch=quick, select=["id", "id * 1.5 as price"])
    running = slow.start()
    other.start()
    rabbitmq.publish(stream, orders(5, price=2))
    other.wait_for("c", delivered=5)
    slow.wait_for("c", pending=5)
    running.stop()
    assert kinds(slow.lane("c")) == ["other_settings"]
    assert sorted(float(row["price"]) for row in target.rows()) == [0, 1.5, 3, 4.5, 6]


def test_a_deleted_disk_loses_nothing_when_the_acknowledgement_waits(new_node, kafka, target):
    topic = kafka.create()
    kafka.publish(topic, orders(30))
    node = new_node(kafka, topic, ack="delivered")
    spool_only(node, 30)
    shutil.rmtree(node.data_dir)
    deliver(node)
    assert target.ids() == [*range(30)]


def test_check_states_the_guarantee_for_one_node_and_for_several(forebay, kafka, postgres):
    consumers = {
        "table": {"from": "log:a", "ack": "delivered", "to": ["db:t"]},
        "topic": {"from": "log:a", "to": ["log:b"]},
        "stateless": {"from": "log:a", "ack": "delivered", "to": ["log:c"]},
        "files": {"from": "file:in", "to": ["delta:t"]},
        "windows": {"from": "log:a", "mode": "payload", **WINDOWS, "to": ["db:w"]},
    }
    forebay.config(
        connections={"log": kafka.connection(), "db": postgres.connection()}, consumers=consumers
    )
    report = forebay.json("check")["consumers"]
    found = {
        name: (it["targets"][0]["guarantee"], it["targets"][0]["several_nodes"])
        for name, it in report.items()
    }
    assert found == {
        "table": ("exactly once", "exactly once"),
        "topic": ("exactly once", "at least once"),
        "stateless": ("at least once", "at least once"),
        "files": ("exactly once", "at least once"),
        "windows": ("exactly once", "partial windows"),
    }
    printed = forebay.cli("check")
    assert "at least once: the target keeps no offsets" in printed.stdout
    assert "`dead_letters_to` sends them on" in printed.stderr


def test_windows_on_a_topic_that_nodes_share_get_a_notice(new_node, kafka):
    topic = kafka.create(partitions=2)
    first, second = (new_node(kafka, topic, **WINDOWS) for _ in range(2))
    first.start()
    status = lambda: first.status()["consumers"]["c"]  # noqa: E731
    wait_until(lambda: status()["source"]["lag"] == 0, "the first node to join")
    assert kinds(status()) == []
    running = second.start()
    (notice,) = wait_until(lambda: status()["notices"], "the notice")
    assert "Spark" in notice["message"]
    running.stop()
    wait_until(lambda: not status()["notices"], "the notice to end")
