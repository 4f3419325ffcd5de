"""Pub/Sub's behaviour that the emulator lacks, against a stand-in with TLS and tokens."""

import json
from contextlib import closing
from threading import Barrier

import pytest

from testbed import wait_until
from testbed.brokers import Message
from testbed.pubsub_stand_in import Code, PubSubStandIn, service_account


@pytest.fixture
def server(tmp_path):
    with closing(PubSubStandIn(tmp_path / "stand-in")) as server:
        yield server
    assert server.violations == []


def capture(forebay, server, source=None, **options):
    consumer = {"from": source or server.source, "to": ["file:out.jsonl"]}
    forebay.config(connections={"gcp": server.connection(**options)}, consumers={"c": consumer})


def numbered(count):
    return [b"%d" % number for number in range(count)]


def test_a_stream_that_ends_fails_or_falls_silent_is_replaced_without_noise(forebay, server):
    capture(forebay, server, stream_idle_timeout="3s")
    running = forebay.start()
    for number, fate in enumerate([Code.OK, Code.UNAVAILABLE, None]):
        wait_until(lambda: server.streams, "a stream")
        server.end_stream(fate)
        server.offer([b"%d" % number])
        wait_until(lambda: len(server.acked) > number, f"a message after {fate}")  # noqa: B023
    assert forebay.status()["consumers"]["c"]["state"] == "running"
    running.stop()
    assert server.acked == numbered(3)
    assert len(server.streams) >= 4
    assert "WARN" not in running.log and "ERROR" not in running.log


@pytest.mark.parametrize("ack_id_bytes", [200, 700])
def test_acks_and_extensions_of_one_large_commit_stay_within_the_request_limits(
    forebay, slow_disk, server, ack_id_bytes
):
    server.ack_id_bytes = ack_id_bytes
    capture(forebay, server, {"address": server.source, "ack_deadline": "20s"})
    forebay.start()
    wait_until(lambda: server.streams, "a stream")
    assert server.streams[0].stream_ack_deadline_seconds == 20
    slow_disk.stall()
    bodies = numbered(5000)
    server.offer(bodies)
    extended = {(body, 20) for body in bodies}
    wait_until(lambda: set(server.deadlines) == extended, "every lease to be extended")
    assert server.acked == []
    slow_disk.resume()
    wait_until(lambda: sorted(server.acked) == sorted(bodies), "every acknowledgement")


def test_a_server_that_ignores_flow_control_is_not_read_past_the_cap(forebay, slow_disk, server):
    capture(forebay, server, {"address": server.source, "ack_deadline": "10s", "max_in_flight": 8})
    forebay.start()
    wait_until(lambda: server.streams, "a stream")
    assert server.streams[0].max_outstanding_messages == 8
    slow_disk.stall()
    server.offer([body.ljust(1 << 18) for body in numbered(40)])
    wait_until(lambda: len(server.deadlines) >= 16, "a second round of extensions")
    assert len(set(server.deadlines)) == 8
    slow_disk.resume()
    forebay.wait_for("c", delivered=40)


def test_a_full_spool_holds_no_lease_and_gives_nothing_back(forebay, server):
    server.heeds_flow_control = True
    blocker = forebay.write("out", "a file where the folder should be")
    consumer = {"from": server.source, "to": ["file:out/o.jsonl"], "spool": {"max_size": "1MiB"}}
    forebay.config(connections={"gcp": server.connection()}, consumers={"c": consumer})
    server.offer([body.ljust(20_000) for body in numbered(200)])
    running = forebay.start()
    running.wait_for_log("the spool is full")
    wait_until(lambda: not server.outstanding(), "what was sent to be acknowledged")
    assert 50 < len(server.acked) < 80
    blocker.unlink()
    forebay.wait_for("c", delivered=200)
    running.stop()
    assert [body for body, seconds in server.deadlines if seconds == 0] == []


def test_exactly_once_acks_are_retried_only_where_the_failure_is_transient(forebay, server):
    server.ack_failures = {
        b"1": "TRANSIENT_FAILURE_UNORDERED_ACK_ID",
        b"2": "PERMANENT_FAILURE_INVALID_ACK_ID",
    }
    server.offer(numbered(4))
    capture(forebay, server)
    forebay.run_until_idle()
    assert server.acked == [b"0", b"3", b"1"]
    assert len(server.streams) == 1


def test_a_refused_key_pauses_both_ends_until_the_file_is_replaced(forebay, server):
    good_key, (wrong_key, _) = server.key_file.read_text(), service_account()
    server.key_file.write_text(wrong_key)
    server.offer([b"pulled"])
    forebay.write("in.jsonl", "one\ntwo\n")
    consumers = {
        "in": {"from": server.source, "to": ["file:out.jsonl"]},
        "out": {"from": "file:in.jsonl", "to": [server.target]},
    }
    forebay.config(connections={"gcp": server.connection()}, consumers=consumers)
    running = forebay.start()
    running.wait_for_log("refused the credentials")
    forebay.wait_for("out", pending=2, dead_letters=0)
    assert server.streams == []
    server.key_file.write_text(good_key)
    forebay.wait_for("out", delivered=2)
    forebay.wait_for("in", delivered=1)
    assert [message.data for message in server.published] == [b"one", b"two"]
    assert json.loads(wrong_key)["private_key"].splitlines()[1] not in running.log


def test_check_tells_an_untrusted_certificate_from_a_missing_permission(forebay, server):
    def check(connection, expect):
        consumers = {"c": {"from": server.source, "to": [server.target]}}
        forebay.config(connections={"gcp": connection}, consumers=consumers)
        done = forebay.cli("check", "--connect", expect=expect)
        return done.stdout + done.stderr

    server.denied = {"ListTopics", "GetTopic", "GetSubscription"}
    check(server.connection(), expect=0)
    assert "UnknownIssuer" in check(server.connection() | {"tls": {}}, expect=1)
    server.denied.add("pubsub.topics.publish")
    assert "pubsub.topics.publish is missing" in check(server.connection(), expect=1)


def test_an_account_that_may_only_consume_can_listen(forebay, server):
    server.denied = {"GetSubscription"}
    server.offer([b"one"])
    capture(forebay, server)
    forebay.run_until_idle()
    assert server.acked == [b"one"]


def test_a_topic_name_that_is_refused_pauses_the_lane_and_makes_no_dead_letter(forebay, server):
    server.denied.add("GetTopic")
    consumer = {"from": "file:in", "to": ["gcp:google-events"]}
    forebay.config(connections={"gcp": server.connection()}, consumers={"c": consumer})
    forebay.write("in/1.jsonl", "1\n2\n")
    running = forebay.start()
    wait_until(lambda: "Invalid resource name" in running.log or forebay.lane("c")["dead_letters"])
    lane = forebay.lane("c")
    assert (lane["pending"], lane["dead_letters"]) == (2, 0)


def test_a_failed_request_leaves_no_gap_in_a_key_and_an_invalid_message_is_set_aside(
    forebay, pubsub, server
):
    queue = pubsub.create(enable_message_ordering=True)
    bodies = [b"%04d" % number for number in range(2400)]
    pubsub.publish(queue, [Message(body, key) for key in "ab" for body in bodies])
    outages = [Code.UNAVAILABLE]

    def on_publish(messages):
        if outages:
            return outages.pop()
        if any((each.ordering_key, each.data) == ("a", b"0700") for each in messages):
            return Code.INVALID_ARGUMENT

    server.on_publish = on_publish
    forebay.config(
        connections={"pubsub": pubsub.connection(), "gcp": server.connection()},
        consumers={"c": {"from": queue.source, "to": [server.target]}},
    )
    forebay.start()
    forebay.wait_for("c", delivered=4799, dead_letters=1)
    for key, expected in [("a", bodies[:700] + bodies[701:]), ("b", bodies)]:
        arrived = [each.data for each in server.published if each.ordering_key == key]
        assert list(dict.fromkeys(arrived)) == expected


def test_a_busy_stream_gets_company_and_all_is_acknowledged(forebay, server):
    capture(forebay, server)
    forebay.start()
    offered = 0

    def has_two_streams():
        nonlocal offered
        if offered - len(server.acked) < 100:
            server.offer([b"%d" % n + b"." * 200_000 for n in range(offered, offered + 50)])
            offered += 50
        return len({it.client_id for it in server.streams}) > 1

    wait_until(has_two_streams, interval=0.05)
    forebay.wait_for("c", delivered=offered)
    wait_until(lambda: len(server.acked) == offered)
    first, second, *_ = server.streams
    assert second.max_outstanding_bytes * 4 == first.max_outstanding_bytes


def test_many_keys_are_published_side_by_side(forebay, pubsub, server):
    """One connection carries 64 requests, and the server answers none until it has 70."""
    queue, all_there = pubsub.create(enable_message_ordering=True), Barrier(70, timeout=60)
    pubsub.publish(queue, [Message(b"x", f"key {number}") for number in range(70)])

    def on_publish(_):
        all_there.wait()

    server.on_publish = on_publish
    consumer = {"from": queue.source, "to": [server.target], "batch": {"messages": 70, "ttl": "1h"}}
    connections = {"pubsub": pubsub.connection(), "gcp": server.connection()}
    forebay.config(connections=connections, consumers={"c": consumer})
    forebay.start()
    forebay.wait_for("c", delivered=70)
    assert len({it.ordering_key for it in server.published}) == 70
