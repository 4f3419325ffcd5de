"""`check --connect` says which step failed, and neither it nor a peek takes a message."""

import base64
import json

import pytest

from testbed import wait_until

WRONG_PASSWORD = "not-the-password"


def causes(forebay, expect=1):
    """For the connection, the source and the target: why its test failed, or "ok"."""
    done = forebay.cli("check", "--connect", "--json", expect=expect)
    assert WRONG_PASSWORD not in done.stdout + done.stderr
    return ["ok" if test["ok"] else test["cause"] for test in json.loads(done.stdout)["tests"]]


def test_a_check_that_passes_takes_no_message_and_sends_none(forebay, broker, consume):
    source, target = broker.create(), broker.create()
    broker.publish(source, ["waiting"])
    consume(source.source, target.target)
    assert causes(forebay, expect=0) == ["ok", "ok", "ok"]
    assert (broker.count(source), broker.count(target)) == (1, 0)


def test_a_target_that_passes_the_check_confirms_a_message(forebay, broker, consume):
    """It reads nothing, so it also runs against a live service that can only be written to."""
    target = broker.create()
    forebay.write("in/1.jsonl", "")
    consume("file:in", target.target)
    assert causes(forebay, expect=0) == ["ok", "ok", "ok"]
    done = forebay.cli("publish", target.target, stdin="x\n")
    assert done.stdout == "1 sent, 0 rejected, 0 unsent\n"


def test_a_missing_queue_fails_the_check_by_name(forebay, broker, consume):
    source, target = broker.create(), broker.create()
    broker.delete(source)
    broker.delete(target)
    consume(source.source, target.target)
    assert causes(forebay) == ["ok", "ok" if broker.traits.pushes else "name", "name"]
    assert target.name in forebay.cli("publish", target.target, stdin="x\n", expect=1).stderr


def test_a_broker_out_of_reach_fails_the_check_by_network(forebay, broker, consume, proxy):
    source, target = broker.create(), broker.create()
    consume(source.source, target.target, connection=broker.connection(via=proxy))
    proxy.refuse()
    assert causes(forebay) == ["network", "ok" if broker.traits.pushes else "network", "network"]


def test_refused_credentials_are_named_never_shown_and_make_no_dead_letter(
    forebay, broker, consume, name
):
    refused = broker.connection_with_password(WRONG_PASSWORD)
    if refused is None:
        pytest.skip("this test server checks no credentials")
    source, target = broker.create(), broker.create()
    consume(source.source, target.target, connection=refused)
    assert causes(forebay) == ["credentials"] * 3

    forebay.write("in/1.jsonl", "kept\n")
    consume("file:in", target.target, connection=refused)
    running = forebay.start()
    wait_until(lambda: forebay.lane(name).get("error"), "status to say why the lane is paused")
    lane = forebay.wait_for(name, pending=1, dead_letters=0)
    running.stop()
    assert WRONG_PASSWORD not in running.log + json.dumps(lane)

    consume("file:in", target.target)
    forebay.start()
    assert [message.body for message in broker.drain(target, 1)] == [b"kept"]


def test_a_peek_shows_a_message_and_leaves_it_for_the_consumer(forebay, broker, consume, name):
    if broker.traits.pushes:
        pytest.skip("this broker pushes, so nothing waits to be peeked at")
    queue = broker.create(**broker.traits.short_lease)
    broker.publish(queue, ["peeked at"])
    consume(queue.source, "file:out.jsonl")
    peek = ["preview", name, "--peek", "--json"]
    if broker.traits.peek_is_a_delivery:
        assert "--allow-redelivery" in forebay.cli(*peek, expect=2).stderr
        peek.append("--allow-redelivery")
    assert base64.b64decode(json.loads(forebay.cli(*peek).stdout)["body"]) == b"peeked at"
    forebay.start()
    forebay.wait_for(name, delivered=1)
