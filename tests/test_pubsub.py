"""Pub/Sub as a source and a target: Google's emulator, with Google's client on the other side."""

import time

import pytest

from testbed.brokers import Message
from testbed.values import differences, exact_json

LAKE = {"address": "changelog:lake", "batch": {"ttl": "200ms"}}


def configure(forebay, pubsub, source, to=LAKE, via=None, **keys):
    consumers = {"c": {"from": source, "to": [to], **keys}}
    forebay.config(connections={"pubsub": pubsub.connection(via)}, consumers=consumers)


def test_webhook_payloads_land_in_parquet_with_every_value_equal(forebay, pubsub, shared_data):
    files = sorted((shared_data / "webhooks").glob("*.jsonl"))
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    queue = pubsub.create()
    sent = pubsub.publisher.publish(
        topic=pubsub.topic_path(queue), messages=[{"data": line} for line in lines]
    )
    configure(
        forebay, pubsub, queue.source, "changelog:lake", mode="payload", metadata=["message_id"]
    )
    forebay.run_until_idle(idle="3s")

    rows = {row["_message_id"]: row for row in forebay.rows("lake")}
    assert len(rows) == len(lines) > 100
    for message_id, line in zip(sent.message_ids, lines, strict=True):
        row = rows[message_id]
        assert (row.pop("_message_id"), row["_rescued"]) == (message_id, None)
        assert differences(row, exact_json(line)) == []
    assert pubsub.count(queue) == 0


def test_kills_and_cut_connections_lose_and_duplicate_nothing(forebay, pubsub):
    queue, proxy = pubsub.create(), pubsub.proxy()
    configure(forebay, pubsub, queue.source, via=proxy)
    sent = []

    def traffic(number):
        for part in range(4):
            bodies = [b"%d-%d-%d" % (number, part, each) for each in range(50)]
            pubsub.publish(queue, bodies)
            sent.extend(bodies)
            time.sleep(0.05)
            if number % 4 == part == 2:
                proxy.cut()

    forebay.kill_repeatedly(traffic)
    running = forebay.start()
    forebay.wait_for("c", delivered=len(sent))
    # What was stored and not acknowledged returns when its lease of ten seconds ends.
    running.stop()
    forebay.run_until_idle(idle="12s")
    assert sorted(row["body"] for row in forebay.rows("lake")) == sorted(sent)
    assert pubsub.count(queue) == 0


@pytest.mark.parametrize("exactly_once", [False, True])
def test_each_ordering_key_keeps_its_order_from_subscription_to_topic(
    forebay, pubsub, exactly_once
):
    source = pubsub.create(enable_message_ordering=True, enable_exactly_once_delivery=exactly_once)
    target = pubsub.create(enable_message_ordering=True)
    sent = [Message(b"%d" % n, f"key-{n // 20 % 3}", {"n": str(n)}) for n in range(180)]
    pubsub.publish(source, sent)
    configure(forebay, pubsub, source.source, target.target)
    running = forebay.start()
    forebay.wait_for("c", delivered=len(sent))
    running.stop()
    arrived = pubsub.drain(target, len(sent))
    assert sorted(arrived, key=lambda m: m.key) == sorted(sent, key=lambda m: m.key)
    # The emulator fails a plain pull of an ordered subscription that has been emptied.
    assert "WARN" not in running.log


def test_a_clean_stop_leaves_no_stream_to_take_the_next_runs_messages(forebay, pubsub):
    queue = pubsub.create(ack_deadline_seconds=600)
    configure(forebay, pubsub, queue.source)
    forebay.run_until_idle(idle="500ms")
    for number in range(10):
        pubsub.publish(queue, [b"%d" % number])
        time.sleep(0.05)
    assert pubsub.count(queue) == 10


def test_a_stop_on_a_full_spool_spends_no_delivery_attempt(forebay, pubsub):
    dead = {"dead_letter_topic": pubsub.topic_path(pubsub.create()), "max_delivery_attempts": 5}
    queue = pubsub.create(dead_letter_policy=dead)
    pubsub.publish(queue, [(b"%d" % number).ljust(20_000) for number in range(300)])
    blocker = forebay.write("lake", "a file where the folder should be")
    configure(forebay, pubsub, queue.source, spool={"max_size": "1MiB"})
    running = forebay.start()
    running.wait_for_log("the spool is full")
    running.stop()
    blocker.unlink()
    forebay.start()
    forebay.wait_for("c", delivered=300)
    properties = [each for row in forebay.rows("lake", "properties") for each in row["properties"]]
    assert [it["value"] for it in properties if it["name"] == "delivery_attempt"] == ["1"] * 300


def test_a_subscription_of_another_topic_is_not_read(forebay, pubsub):
    queue, other = pubsub.create(), pubsub.create()
    pubsub.publish(queue, [b"one"])
    configure(forebay, pubsub, {"address": queue.source, "topic": other.name})
    running = forebay.start()
    running.wait_for_log(f"belongs to {pubsub.topic_path(queue)}, not to")
    running.stop()
    assert forebay.rows("lake") == []
    configure(forebay, pubsub, {"address": queue.source, "topic": queue.name})
    forebay.run_until_idle(idle="2s")
    assert [row["body"] for row in forebay.rows("lake")] == [b"one"]


def test_the_emulator_is_found_by_its_variable_and_a_deleted_topic_loses_nothing(forebay, pubsub):
    queue = pubsub.create()
    connection = pubsub.connection()
    forebay.env["PUBSUB_EMULATOR_HOST"] = connection.pop("endpoint").removeprefix("http://")
    forebay.config(
        connections={"pubsub": connection},
        consumers={"c": {"from": "file:in", "to": [queue.target]}},
    )
    forebay.write("in/1.jsonl", "one\n")
    running = forebay.start()
    assert pubsub.drain(queue, 1) == [Message(b"one")]
    forebay.wait_for("c", delivered=1)
    pubsub.delete(queue)
    forebay.write("in/2.jsonl", "two\n")
    running.wait_for_log(f"has no {pubsub.topic_path(queue)}")
    pubsub.create(queue.name)
    forebay.wait_for("c", delivered=2, dead_letters=0)
