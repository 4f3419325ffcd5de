"""What is particular to Kafka; tests/conformance has what every broker must do."""

import json
import signal
import time
from collections import Counter
from contextlib import closing

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition

from testbed import Message, unique, wait_until
from testbed.waiting import PATIENCE_S

# The group forgets a killed node after this long.
QUICK_FAILOVER = {"session.timeout.ms": "3000"}


@pytest.fixture
def group():
    return unique("group")


@pytest.fixture
def consume(forebay, kafka, group):
    """Writes a config with the one consumer `c`. Further keywords are options of its source."""

    def configure(source, *targets, node=forebay, options=QUICK_FAILOVER, **source_options):
        if not isinstance(source, str):
            source = {"address": source.source, "group": group, **source_options}
        node.config(
            connections={"kafka": kafka.connection() | {"options": options}},
            consumers={"c": {"from": source, "to": list(targets or ["file:out.jsonl"])}},
        )

    return configure


def numbered(start, stop, padding=0):
    return [Message(b"%d" % n + b" " * padding, key=f"k{n % 17}") for n in range(start, stop)]


def numbers(messages):
    return [int(message.body) for message in messages]


def captured(node):
    path = node.dir / "out.jsonl"
    return [int(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def committed(kafka, group):
    asked = [ConsumerGroupTopicPartitions(group)]
    answer = kafka.admin.list_consumer_group_offsets(asked)[group].result(PATIENCE_S)
    return {each.partition: each.offset for each in answer.topic_partitions}


def commit(kafka, group, queue, offset, **details):
    with closing(Consumer(kafka.client_config() | {"group.id": group})) as consumer:
        position = TopicPartition(queue.name, 0, offset, **details)
        consumer.commit(offsets=[position], asynchronous=False)


def assignments(kafka, group):
    """How many partitions each member has."""
    members = kafka.admin.describe_consumer_groups([group])[group].result(PATIENCE_S).members
    return sorted(len(member.assignment.topic_partitions) for member in members)


def error(node):
    return (node.status()["consumers"]["c"]["source"]["error"] or {}).get("message", "")


def notices(node):
    return [notice["kind"] for notice in node.status()["consumers"]["c"]["notices"]]


def dead_letters(node):
    return node.cli("dead-letters", "list", "c", "--json").stdout


def test_kafka_to_kafka_under_twenty_kills_loses_and_repeats_nothing(forebay, kafka, consume):
    source, target = kafka.create(partitions=3), kafka.create(partitions=3)
    # A static member takes its own place again at once.
    consume(source, target.target, options={"group.instance.id": "only"})

    def traffic(turn):
        for start in range(turn * 1000, turn * 1000 + 1000, 50):
            kafka.publish(source, numbered(start, start + 50))

    forebay.kill_repeatedly(traffic, times=20, window=0.6)
    delivered_before_the_end = forebay.lane("c")["delivered"]
    forebay.run_until_idle(idle="10ms")

    arrived = kafka.drain(target, 20_000)
    assert delivered_before_the_end > 0, "no kill can have hit a transaction"
    assert sorted(numbers(arrived)) == list(range(20_000))
    for key in {message.key for message in arrived}:
        of_key = numbers(message for message in arrived if message.key == key)
        assert of_key == sorted(of_key)


def test_two_nodes_lose_nothing_when_one_is_killed_and_restarted(
    forebay, new_forebay, kafka, consume, group
):
    source, other = kafka.create(partitions=4), new_forebay()
    consume(source)
    consume(source, node=other)
    forebay.start()
    doomed = other.start()
    wait_until(lambda: assignments(kafka, group) == [2, 2], "both nodes to have partitions")
    kafka.publish(source, numbered(0, 2000))
    wait_until(lambda: captured(other), "the second node to deliver")
    kafka.publish(source, numbered(2000, 4000))
    doomed.kill()
    kafka.publish(source, numbered(4000, 6000))
    wait_until(lambda: set(captured(forebay)) >= set(range(4000, 6000)), "the first to take over")

    other.start()
    wait_until(lambda: assignments(kafka, group) == [2, 2], "the second node to rejoin")
    kafka.publish(source, numbered(6000, 8000))
    wait_until(lambda: {*captured(forebay), *captured(other)} == set(range(8000)), "all messages")
    assert max(captured(other)) >= 6000
    for node in (forebay, other):
        assert max(Counter(captured(node)).values()) == 1


def test_an_acknowledgement_after_a_rebalance_does_not_move_offsets_backwards(
    forebay, new_forebay, kafka, consume, group, slow_disk
):
    source, other = kafka.create(partitions=2), new_forebay()
    consume(source)
    consume(source, node=other)
    stalled = forebay.start()
    kafka.publish(source, numbered(0, 100))
    wait_until(lambda: sum(committed(kafka, group).values()) == 100, "the first commit")
    before = committed(kafka, group)
    slow_disk.stall()
    kafka.publish(source, numbered(100, 200))
    slow_disk.wait_until_held()

    other.start()
    wait_until(lambda: assignments(kafka, group) == [1, 1], "a partition to move")
    kafka.publish(source, numbered(200, 300))
    wait_until(lambda: max(captured(other), default=0) >= 280, "the new owner to catch up")

    def moved():
        return {p: at for p, at in committed(kafka, group).items() if at != before[p]}

    ((partition, _),) = wait_until(moved, "a commit by the new owner alone").items()
    ends = Counter(message.native.partition() for message in kafka.drain(source, 300))
    wait_until(lambda: moved() == {partition: ends[partition]}, "its last commit")
    slow_disk.resume()

    def caught_up():
        offsets = committed(kafka, group)
        assert offsets[partition] == ends[partition]
        return offsets == ends and {*captured(forebay), *captured(other)} == set(range(300))

    wait_until(caught_up, "the stalled node to catch up")
    stalled.stop()
    assert committed(kafka, group) == ends


def test_a_backlog_behind_a_stalled_disk_stays_on_the_broker_and_then_arrives_in_order(
    forebay, kafka, consume, group, slow_disk
):
    source = kafka.create()
    consume(source)
    kafka.publish(source, numbered(0, 1))
    running = forebay.start()
    forebay.wait_for("c", delivered=1)

    def resident_mib():
        with open(f"/proc/{running.pid}/statm") as pages:
            return int(pages.read().split()[1]) / 256

    at_rest = resident_mib()
    slow_disk.stall()
    kafka.publish(source, numbered(1, 1500, padding=100_000))
    slow_disk.wait_until_held()
    # Long enough for the partitions to be paused. Too little can only hide a fault.
    time.sleep(2)
    assert resident_mib() - at_rest < 90, "150 MB were waiting"
    assert committed(kafka, group) == {0: 1}
    slow_disk.resume()
    forebay.wait_for("c", delivered=1500)
    assert captured(forebay) == list(range(1500))


def test_a_position_that_aged_out_is_reported_and_passed_only_when_told(forebay, kafka, consume):
    source = kafka.create()
    consume(source)
    kafka.publish(source, numbered(0, 100))
    forebay.run_until_idle(idle="10ms")
    kafka.publish(source, numbered(100, 510))
    (deletion,) = kafka.admin.delete_records([TopicPartition(source.name, 0, 500)]).values()
    deletion.result(PATIENCE_S)

    running = forebay.start()
    wait_until(lambda: "offsets 100 to 499 were deleted" in error(forebay), "the gap in the status")
    assert "on_gap" in error(forebay)
    running.stop()
    assert captured(forebay) == list(range(100))

    consume(source, on_gap="skip")
    assert "offsets 100 to 499 were deleted" in forebay.cli("run", "--until-idle", "10ms").stderr
    assert captured(forebay) == [*range(100), *range(500, 510)]
    assert notices(forebay) == ["gap"]


def test_a_position_beyond_the_end_is_reported_and_reread_only_when_told(
    forebay, kafka, consume, group
):
    source = kafka.create()
    kafka.publish(source, numbered(0, 3))
    commit(kafka, group, source, 100)
    consume(source)
    running = forebay.start()
    wait_until(lambda: "offset 100, but now ends at 3" in error(forebay), "the gap in the status")
    running.stop()
    consume(source, on_gap="skip")
    forebay.run_until_idle(idle="10ms")
    assert captured(forebay) == [0, 1, 2]


def test_a_position_inside_an_open_transaction_is_not_a_gap(forebay, kafka, consume, group):
    source = kafka.create()
    writer = Producer(kafka.client_config() | {"transactional.id": unique()})
    writer.init_transactions(PATIENCE_S)
    writer.begin_transaction()
    for body in [b"0", b"1", b"2"]:
        writer.produce(source.name, body)
    writer.flush(PATIENCE_S)
    # As a reader of uncommitted records leaves its group.
    commit(kafka, group, source, 2)
    consume(source)
    forebay.run_until_idle(idle="10ms")
    writer.commit_transaction(PATIENCE_S)
    forebay.start()
    forebay.wait_for("c", delivered=1)
    assert (captured(forebay), notices(forebay)) == ([2], [])


def test_a_commit_from_before_topics_had_ids_is_believed(forebay, kafka, consume, group):
    source = kafka.create()
    kafka.publish(source, numbered(0, 5))
    commit(kafka, group, source, 3, metadata=f"forebay topic {0:032}")
    consume(source)
    forebay.run_until_idle(idle="10ms")
    assert captured(forebay) == [3, 4]


def test_offsets_that_a_truncated_log_uses_again_are_a_gap(forebay, private_kafka):
    kafka, source = private_kafka, private_kafka.create()

    def configure(**options):
        consumer = {"from": {"address": source.source, **options}, "to": ["file:out.jsonl"]}
        forebay.config(connections={"kafka": kafka.connection()}, consumers={"c": consumer})

    def publish(start, stop):
        # An idempotent producer would notice the loss itself.
        producer = Producer(kafka.client_config())
        for number in range(start, stop):
            producer.produce(source.name, str(number))
        assert producer.flush(PATIENCE_S) == 0

    publish(0, 20)
    (segment,) = kafka.service.folder.glob(f"data/{source.name}-0/*.log")
    kept = segment.read_bytes()
    publish(20, 40)
    configure()
    forebay.run_until_idle(idle="10ms")
    # The broker loses what it had not flushed, as when a stale replica becomes the leader.
    kafka.service.stop()
    segment.write_bytes(kept)
    (kafka.service.folder / "data/.kafka_cleanshutdown").unlink()
    kafka.service.start()
    publish(100, 130)

    refused = forebay.cli("run", "--until-idle", "10ms", expect=1).stderr
    assert "read up to offset 40, but the brokers have since cut it short" in refused
    assert captured(forebay) == list(range(40))
    configure(on_gap="skip")
    for _ in range(2):
        forebay.run_until_idle(idle="10ms")
        assert captured(forebay) == [*range(40), *range(100, 130)]
    assert notices(forebay) == ["gap"]


def test_a_new_group_that_starts_at_the_end_keeps_its_place(forebay, kafka, consume):
    source = kafka.create()
    kafka.publish(source, ["1"])
    consume(source, options={"auto.offset.reset": "latest"})
    forebay.run_until_idle(idle="10ms")
    kafka.publish(source, ["2"])
    forebay.run_until_idle(idle="10ms")
    assert captured(forebay) == [2]


def test_deleted_transaction_markers_are_not_a_gap(forebay, kafka, consume, group):
    source = kafka.create()
    writer = Producer(kafka.client_config() | {"transactional.id": unique()})
    writer.init_transactions(PATIENCE_S)
    for body, end in [(b"1", writer.commit_transaction), (b"2", writer.abort_transaction)]:
        writer.begin_transaction()
        writer.produce(source.name, body)
        writer.flush(PATIENCE_S)
        end(PATIENCE_S)
    consume(source)
    running = forebay.start()
    wait_until(lambda: committed(kafka, group) == {0: 4}, "a commit past both markers")
    running.stop()
    (deletion,) = kafka.admin.delete_records([TopicPartition(source.name, 0, 4)]).values()
    deletion.result(PATIENCE_S)
    kafka.publish(source, ["3"])
    forebay.run_until_idle(idle="10ms")
    assert captured(forebay) == [1, 3]


@pytest.mark.parametrize("while_running", [False, True])
def test_a_recreated_topic_is_reported_and_its_messages_are_not_taken_for_duplicates(
    forebay, kafka, consume, while_running
):
    source = kafka.create()
    consume(source)
    kafka.publish(source, numbered(0, 10))
    running = forebay.start()
    forebay.wait_for("c", delivered=10)
    if not while_running:
        running.stop()
    kafka.delete(source)
    kafka.publish(kafka.create(source.name), numbered(10, 30))
    running = running if while_running else forebay.start()
    running.wait_for_log("created again")
    wait_until(lambda: set(captured(forebay)) == set(range(30)), "the new topic's messages")
    assert captured(forebay) == list(range(30))
    assert notices(forebay) == ["topic_recreated"]


def recreate_unseen(running, kafka, topic, messages):
    """Forebay is frozen meanwhile, so it never finds the topic missing or short."""
    running.process.send_signal(signal.SIGSTOP)
    kafka.delete(topic)
    kafka.create(topic.name)
    producer = kafka.producer()
    for message in messages:
        producer.produce(topic.name, message.body)
    assert producer.flush(PATIENCE_S) == 0
    running.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    "options",
    [{}, {"group.protocol": "consumer"}, {"debug": "cgrp"}],
    ids=["default", "new", "debug"],
)
def test_a_topic_that_is_recreated_between_two_fetches_is_read_once_from_its_start(
    forebay, kafka, consume, options
):
    """The new topic is longer than the old, so the old position is a valid offset in it."""
    source = kafka.create()
    consume(source, options=options)
    kafka.publish(source, numbered(0, 10))
    running = forebay.start()
    forebay.wait_for("c", delivered=10)
    recreate_unseen(running, kafka, source, numbered(10, 40))
    wait_until(lambda: set(captured(forebay)) == set(range(40)), "the new topic's messages")
    assert captured(forebay) == list(range(40))
    assert notices(forebay) == ["topic_recreated"]


def test_a_recreated_topic_is_read_whole_by_a_group_that_began_at_the_end(
    forebay, kafka, consume, group
):
    source = kafka.create()
    kafka.publish(source, numbered(0, 10))
    consume(source, options={"auto.offset.reset": "latest"})
    running = forebay.start()
    wait_until(lambda: committed(kafka, group) == {0: 10}, "the first commit")
    recreate_unseen(running, kafka, source, numbered(10, 40))
    wait_until(lambda: len(captured(forebay)) >= 30, "the new topic's messages")
    assert captured(forebay) == list(range(10, 40))


def test_a_record_that_the_targets_retention_would_delete_at_once_gets_the_present(
    forebay, kafka, consume
):
    for_ever, for_a_day = {"retention.ms": "-1"}, {"retention.ms": "86400000"}
    source, archive, short = (kafka.create(config=it) for it in (for_ever, for_ever, for_a_day))
    now_ms = round(time.time()) * 1000
    times = [1_740_787_200_000, now_ms - 2 * 86_400_000, now_ms - 3_600_000]
    producer = kafka.producer()
    for time_ms in times:
        producer.produce(source.name, b"x", timestamp=time_ms)
    assert producer.flush(PATIENCE_S) == 0
    consume(source, archive.target, short.target)
    forebay.run_until_idle(idle="10ms")

    def records(queue):
        return [(it.native.timestamp()[1], it.native.headers()) for it in kafka.drain(queue, 3)]

    assert records(archive) == [(time_ms, None) for time_ms in times]
    oldest, old, recent = records(short)
    assert min(oldest[0], old[0]) >= now_ms - 1000
    assert oldest[1] == [("forebay-published-at", b"2025-03-01T00:00:00Z")]
    assert recent == (times[2], None)


def test_a_null_an_empty_and_a_text_null_value_stay_distinct(forebay, kafka, consume):
    source, target = kafka.create(), kafka.create()
    headers = [("b", b"1"), ("a", None), ("b", b""), ("a", b"\xff")]
    kafka.publish(source, [Message(body, "k", headers) for body in (None, b"", b"null")])
    kafka.publish(source, [Message(b"x", key) for key in (None, b"")])
    consume(source, target.target, "changelog:lake")
    forebay.run_until_idle(idle="10ms")

    def records(queue):
        natives = [message.native for message in kafka.drain(queue, 5)]
        return [(r.value(), r.key(), r.headers(), r.timestamp()) for r in natives]

    assert records(target) == records(source)
    assert [row["body"] for row in forebay.rows("lake")] == [None, b"", b"null", b"x", b"x"]


def test_keys_go_to_the_partitions_that_the_java_client_chooses(forebay, kafka, consume):
    # Utils.murmur2 of each key, from Kafka's own UtilsTest.
    hashes = {
        "21": -973932308,
        "foobar": -790332482,
        "a-little-bit-long-string": -985981536,
        "a-little-bit-longer-string": -1486304829,
        "lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8": -58897971,
        "abc": 479470107,
    }
    source, target = kafka.create(), kafka.create(partitions=7)
    kafka.publish(source, [Message(b"x", key) for key in hashes])
    consume(source, target.target)
    forebay.run_until_idle(idle="10ms")
    placed = {message.key: message.native.partition() for message in kafka.drain(target, 6)}
    assert placed == {key: (value & 0x7FFFFFFF) % 7 for key, value in hashes.items()}


@pytest.mark.parametrize("transactions", [True, False])
def test_a_message_that_the_broker_refuses_is_one_dead_letter(
    forebay, kafka, consume, transactions
):
    source = kafka.create()
    target = kafka.create(config={"max.message.bytes": "20000", "cleanup.policy": "compact"})
    sent = numbered(0, 300, padding=1000)
    sent[100] = Message(b"100" + b" " * 30_000, "too large")
    sent[200] = Message(b"200", key=None)
    kafka.publish(source, sent)
    consume(source, {"address": target.target, "transactions": transactions})
    forebay.start()
    forebay.wait_for("c", delivered=298, dead_letters=2)
    arrived = numbers(kafka.drain(target, 298))
    arrived = arrived if transactions else list(dict.fromkeys(arrived))
    assert arrived == [n for n in range(300) if n not in (100, 200)]
    assert "max.message.bytes" in dead_letters(forebay)
    assert "needs a key" in dead_letters(forebay)


def mark_group(kafka, prefix):
    groups = kafka.admin.list_consumer_groups().result(PATIENCE_S).valid
    (name,) = [each.group_id for each in groups if each.group_id.startswith(prefix)]
    return name


def test_a_lane_goes_on_without_repeats_after_its_mark_has_expired(forebay, kafka, consume):
    source, target, prefix = kafka.create(), kafka.create(), unique("txn")
    consume(source, {"address": target.target, "transactional_id_prefix": prefix})
    kafka.publish(source, numbered(0, 5))
    forebay.run_until_idle(idle="10ms")
    name = mark_group(kafka, prefix)
    kafka.admin.delete_consumer_groups([name])[name].result(PATIENCE_S)
    kafka.publish(source, numbered(5, 10))
    forebay.run_until_idle(idle="10ms")
    assert numbers(kafka.drain(target, 10)) == list(range(10))


def test_a_lane_fences_an_older_writer_and_aborts_what_it_left_open(forebay, kafka, consume):
    source, target, prefix = kafka.create(), kafka.create(), unique("txn")
    consume(source, {"address": target.target, "transactional_id_prefix": prefix})
    kafka.publish(source, ["1"])
    forebay.run_until_idle(idle="10ms")
    older = Producer(kafka.client_config() | {"transactional.id": mark_group(kafka, prefix)})
    older.init_transactions(PATIENCE_S)
    older.begin_transaction()
    older.produce(target.name, b"666")
    older.flush(PATIENCE_S)

    kafka.publish(source, ["2"])
    forebay.run_until_idle(idle="10ms")
    with pytest.raises(Exception, match="FENCED"):
        older.commit_transaction(PATIENCE_S)
    assert numbers(kafka.drain(target, 2)) == [1, 2]


def test_a_short_idle_time_still_waits_for_the_group_and_the_backlog(
    forebay, kafka, consume, group
):
    source = kafka.create(partitions=3)
    kafka.publish(source, numbered(0, 3000))
    consume(source)
    forebay.run_until_idle(idle="10ms")
    assert sorted(captured(forebay)) == list(range(3000))
    assert sum(committed(kafka, group).values()) == 3000


@pytest.mark.parametrize(
    "options",
    [{"partition.assignment.strategy": "cooperative-sticky"}, {"group.protocol": "consumer"}],
    ids=["cooperative", "broker-side"],
)
def test_incremental_rebalancing_hands_a_partition_over(
    forebay, new_forebay, kafka, consume, group, options
):
    source, other = kafka.create(partitions=2), new_forebay()
    consume(source, options=options)
    consume(source, options=options, node=other)
    kafka.publish(source, numbered(0, 100))
    forebay.start()
    wait_until(lambda: sum(committed(kafka, group).values()) == 100, "the first commit")
    other.start()
    wait_until(lambda: assignments(kafka, group) == [1, 1], "a partition to move")
    kafka.publish(source, numbered(100, 200))
    wait_until(lambda: len(captured(forebay) + captured(other)) >= 200, "all messages")
    assert captured(other)
    assert sorted(captured(forebay) + captured(other)) == list(range(200))


def test_a_peek_starts_at_the_offset_of_the_group_and_does_not_move_it(
    forebay, kafka, consume, group
):
    source = kafka.create()
    kafka.publish(source, ["read before", "waiting"])
    commit(kafka, group, source, 1)
    consume(source)
    assert forebay.json("preview", "c", "--peek")["message_id"] == f"{source.name}:0:1"
    assert committed(kafka, group) == {0: 1}


def test_an_option_that_would_commit_unsaved_messages_is_refused(forebay, consume):
    consume("kafka:orders", options={"enable.auto.offset.store": "true"})
    assert "only once its message is on disk" in forebay.cli("check", expect=2).stderr


def secured(kafka, listener, *, mechanism=None, password=None, tls=None):
    connection = {"type": "kafka", "brokers": kafka.settings[f"{listener}_BROKERS"]}
    if mechanism:
        login = {"username": kafka.settings["USERNAME"], "password": kafka.settings["PASSWORD"]}
        connection["sasl"] = {"mechanism": mechanism, **login}
        connection["sasl"]["password"] = password or login["password"]
    return connection if tls is None else connection | {"tls": tls}


def trusting(kafka):
    return {"ca_file": kafka.settings["CA_FILE"]}


def test_messages_pass_over_tls_and_each_kind_of_sasl(forebay, kafka):
    files = {f"{it}_file": kafka.settings[f"CLIENT_{it.upper()}_FILE"] for it in ("cert", "key")}
    connections = {
        "mutual": secured(kafka, "SSL", tls=trusting(kafka) | files),
        "plain": secured(kafka, "SASL_SSL", mechanism="PLAIN", tls=trusting(kafka)),
        "scram256": secured(kafka, "SASL_PLAINTEXT", mechanism="SCRAM-SHA-256"),
        "scram512": secured(kafka, "SASL_SSL", mechanism="SCRAM-SHA-512", tls=trusting(kafka)),
    }
    source, target = kafka.create(), kafka.create()
    kafka.publish(source, ["1"])
    consumers = {
        unique(name): {"from": f"{name}:{source.name}", "to": [f"{name}:{target.name}"]}
        for name in connections
    }
    forebay.config(connections=connections, consumers=consumers)
    forebay.run_until_idle(idle="10ms")
    assert numbers(kafka.drain(target, 4)) == [1] * 4


def failed_steps(forebay, connections):
    """For each connection, the cause that `check --connect` gives."""
    causes = {}
    for name, connection in connections.items():
        forebay.config(connections={name: connection})
        done = forebay.cli("check", "--connect", "--json", expect=1)
        assert "wrong-secret" not in done.stdout + done.stderr
        (test,) = json.loads(done.stdout)["tests"]
        causes[name] = test["cause"]
    return causes


def test_a_check_tells_refused_credentials_from_a_failure_of_tls(forebay, kafka):
    wrong = {"password": "wrong-secret", "tls": trusting(kafka)}
    credentials = {
        "plain": secured(kafka, "SASL_SSL", mechanism="PLAIN", **wrong),
        "scram": secured(kafka, "SASL_SSL", mechanism="SCRAM-SHA-512", **wrong),
        "no-login": secured(kafka, "SASL_PLAINTEXT"),
    }
    tls = {
        "unknown-authority": secured(kafka, "SSL", tls={}),
        "no-tls": secured(kafka, "SSL"),
        "needless-tls": kafka.connection() | {"tls": trusting(kafka)},
    }
    expected = dict.fromkeys(credentials, "credentials") | dict.fromkeys(tls, "tls")
    assert failed_steps(forebay, credentials | tls) == expected


def test_an_event_hubs_string_for_one_hub_is_refused_for_another(forebay):
    text = "Endpoint=sb://127.0.0.1:1/;SharedAccessKeyName=n;SharedAccessKey=k;EntityPath=Orders"
    connections = {"hubs": {"type": "eventhubs", "connection_string": text}}
    forebay.config(
        connections=connections, consumers={"c": {"from": "hubs:orders", "to": ["file:out"]}}
    )
    forebay.cli("check")
    forebay.config(
        connections=connections, consumers={"c": {"from": "hubs:other", "to": ["file:out"]}}
    )
    assert "is for the hub `Orders`, not `other`" in forebay.cli("check", expect=2).stderr


def test_event_hubs_logs_in_with_its_connection_string(forebay, kafka):
    text = kafka.settings["CONNECTION_STRING"]
    hubs = {"type": "eventhubs", "connection_string": text, "tls": trusting(kafka)}
    source, target = kafka.create(), kafka.create()
    kafka.publish(source, numbered(0, 3))
    consumer = {"from": f"hubs:{source.name}", "to": [f"hubs:{target.name}"]}
    forebay.config(connections={"hubs": hubs}, consumers={unique("c"): consumer})
    assert "at least once" in forebay.cli("check", "--connect").stdout
    forebay.run_until_idle(idle="10ms")
    assert kafka.drain(target, 3) == numbered(0, 3)

    wrong = hubs | {"connection_string": f"{text.rpartition('Key=')[0]}Key=wrong-secret"}
    assert failed_steps(forebay, {"hubs": wrong}) == {"hubs": "credentials"}
