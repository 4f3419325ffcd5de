"""Nothing is lost to a crash, a stalled disk, a cut connection, a restart or a missing queue."""

import time

import pytest

from testbed import wait_until


def numbered(start, stop):
    return [str(number).encode() for number in range(start, stop)]


def captured(forebay):
    return sorted((forebay.dir / "out.jsonl").read_bytes().split(), key=int)


def trouble(status):
    return (status["error"] or {}).get("message", "")


def collect(broker, queue, expected):
    """Wait until each body has arrived at least once, and no other has."""
    arrived = set()

    def has_grown():
        before = len(arrived)
        arrived.update(message.body for message in broker.drain(queue))
        return len(arrived) > before

    # Patient for as long as messages come, since some brokers take a sync for each.
    while not arrived >= set(expected):
        wait_until(has_grown, f"more than {len(arrived)} of {len(expected)} different messages")
    assert arrived == set(expected)


def stall_with_messages_in_hand(forebay, broker, queue, name, slow_disk):
    """Start with one message through, so that the sync which sticks is that of five more."""
    broker.publish(queue, numbered(0, 1))
    running = forebay.start()
    forebay.wait_for(name, delivered=1)
    slow_disk.stall()
    broker.publish(queue, numbered(1, 6))
    slow_disk.wait_until_held()
    return running


def test_messages_that_were_not_yet_on_disk_come_again_after_a_crash(
    forebay, new_forebay, broker, consume, name, slow_disk, proxy_if_local
):
    queue = broker.create(**broker.traits.short_lease)
    # Google's emulator notices a client's death only through the proxy.
    consume(queue.source, "file:out.jsonl", connection=broker.connection(via=proxy_if_local))
    running = stall_with_messages_in_hand(forebay, broker, queue, name, slow_disk)
    # Time for a wrong acknowledgement to reach the broker. Too little can only hide one.
    time.sleep(1)
    running.kill()

    # The unsynced write is still in the page cache, so a power cut is a node with no data.
    successor = new_forebay()
    consume(queue.source, "file:out.jsonl", node=successor)
    successor.write("out.jsonl", "")
    successor.start()
    wait_until(lambda: set(captured(successor)) >= set(numbered(1, 6)), "the redeliveries")


def test_a_lease_outlasts_a_stalled_disk(forebay, broker, consume, name, slow_disk):
    queue = broker.create(**broker.traits.short_lease)
    consume(queue.source, "file:out.jsonl")
    running = stall_with_messages_in_hand(forebay, broker, queue, name, slow_disk)
    time.sleep(max(2, broker.traits.short_lease_s * 1.5))
    if broker.traits.short_lease_s:
        assert broker.receive(queue) == [], "another consumer got a message that Forebay holds"
    slow_disk.resume()
    forebay.wait_for(name, delivered=6)
    running.stop()
    assert captured(forebay) == numbered(0, 6)
    assert forebay.status()["consumers"][name]["duplicates"] == 0


def test_cut_connections_lose_nothing_at_either_end(forebay, broker, consume, name, proxy):
    source, target = broker.create(**broker.traits.short_lease), broker.create()
    consume(source.source, target.target, connection=broker.connection(via=proxy))
    running = forebay.start()
    for start in range(0, 60, 20):
        broker.publish(source, numbered(start, start + 10))
        wait_until(lambda start=start: forebay.lane(name)["accepted"] > start, "a delivery")
        proxy.freeze(requests=False)
        broker.publish(source, numbered(start + 10, start + 20))
        proxy.cut()
        proxy.thaw()
    collect(broker, target, numbered(0, 60))
    lane = forebay.wait_for(name, pending=0, dead_letters=0)
    running.stop()
    assert lane["accepted"] == 60 or not broker.traits.ids


def test_a_broker_that_restarts_is_resumed_at_both_ends(request, forebay, broker, consume, name):
    if not broker.traits.durable:
        pytest.skip("this test server forgets its messages when it restarts")
    broker = request.getfixturevalue(f"private_{request.node.callspec.params['broker']}")
    source, target = broker.create(), broker.create()
    consume(source.source, target.target, connection=broker.connection())
    forebay.start()
    broker.publish(source, numbered(0, 500))
    wait_until(lambda: forebay.lane(name)["delivered"], "a delivery")
    broker.publish(source, numbered(500, 1000))
    broker.restart()
    broker.publish(source, numbered(1000, 1010))
    collect(broker, target, numbered(0, 1010))
    forebay.wait_for(name, pending=0, dead_letters=0)


def test_a_target_deleted_in_mid_run_pauses_its_lane_until_it_is_back(
    forebay, broker, consume, name
):
    target = broker.create()
    forebay.write("in/1.jsonl", "before\n")
    consume("file:in", target.target)
    forebay.start()
    forebay.wait_for(name, delivered=1)
    broker.delete(target)
    forebay.write("in/2.jsonl", "after\n")
    wait_until(lambda: target.name in trouble(forebay.lane(name)), "status to name the queue")
    forebay.wait_for(name, delivered=1, pending=1, dead_letters=0)
    broker.create(target.name)
    forebay.wait_for(name, delivered=2)
    collect(broker, target, [b"after"])


def test_a_source_that_is_missing_is_named_and_picked_up_once_it_exists(
    forebay, broker, consume, name
):
    if broker.traits.pushes:
        pytest.skip("this broker pushes, so a source has no queue that could be missing")
    queue = broker.create()
    broker.delete(queue)
    consume(queue.source, "file:out.jsonl")
    forebay.start()
    wait_until(
        lambda: queue.name in trouble(forebay.status()["consumers"][name]["source"]),
        "status to name the queue",
    )
    broker.publish(broker.create(queue.name), numbered(0, 1))
    forebay.wait_for(name, delivered=1)
