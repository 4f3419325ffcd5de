"""A stop delivers what a node holds, and `forebay drain` empties it for good."""

import json
import shutil

import pytest

from testbed import unique, wait_until

NEVER = {"ttl": "1h"}


def orders(*span):
    return [json.dumps({"id": number}) for number in range(*span)]


def configure(forebay, queue, connections, to, top=None, **keys):
    consumer = {"from": queue.source, "mode": "payload", "batch": NEVER, "to": [to], **keys}
    forebay.config(**(top or {}), connections=connections, consumers={"c": consumer})


@pytest.mark.parametrize("ack", ["spooled", "delivered"])
def test_after_sigterm_the_data_folder_can_be_deleted(forebay, rabbitmq, ack):
    queue = rabbitmq.create()
    configure(forebay, queue, {"rabbitmq": rabbitmq.connection()}, "changelog:lake", ack=ack)
    rabbitmq.publish(queue, orders(500))
    running = forebay.start()
    forebay.wait_for("c", pending=500)
    running.stop()
    assert "no message is on this disk alone" in running.log
    shutil.rmtree(forebay.data_dir)
    assert sorted(row["id"] for row in forebay.rows("lake")) == [*range(500)]
    assert rabbitmq.count(queue) == 0


@pytest.fixture
def outage(forebay, rabbitmq, postgres):
    """A running node that holds 20 messages for a database which is down."""
    queue, table, proxy = rabbitmq.create(), unique("t"), postgres.proxy()
    proxy.refuse()
    connections = {"rabbitmq": rabbitmq.connection(), "db": postgres.connection(proxy)}

    def start(**top):
        configure(forebay, queue, connections, f"db:{table}", top)
        rabbitmq.publish(queue, orders(20))
        running = forebay.start()
        forebay.wait_for("c", pending=20)
        return running, proxy, queue, lambda: len(postgres.query(f"TABLE {table}"))

    return start


def test_a_stop_waits_out_a_short_outage(outage):
    running, proxy, _, count = outage()
    running.process.terminate()
    running.wait_for_log("stopping")
    proxy.thaw()
    assert (running.wait(), count()) == (0, 20)


def test_a_stop_gives_up_at_its_timeout_and_drain_finishes_without_a_run(outage, forebay, rabbitmq):
    running, proxy, queue, count = outage(stop_timeout="300ms")
    running.stop()
    assert "left on this disk: c, db:" in running.log and "20 undelivered messages" in running.log
    refused = forebay.cli("drain", "--timeout", "1s", expect=1).stderr
    assert "20 undelivered messages" in refused and "Postgres" in refused

    rabbitmq.publish(queue, orders(20, 25))
    proxy.thaw()
    assert "Drained" in forebay.cli("drain").stdout
    assert (count(), rabbitmq.count(queue)) == (20, 5)


def test_a_live_drain_takes_no_more_and_lasts_until_the_consumer_is_started(
    outage, forebay, rabbitmq
):
    running, proxy, queue, count = outage()
    draining = forebay.start("drain")
    draining.wait_for_log("Waiting for c, db:")
    wait_until(lambda: forebay.status()["consumers"]["c"]["source"]["state"] == "stopped")
    rabbitmq.publish(queue, orders(20, 25))
    proxy.thaw()
    assert (draining.wait(), count()) == (0, 20)
    running.stop()
    assert forebay.run_until_idle()["consumers"]["c"]["received"] == 20

    forebay.cli("start", "c")
    forebay.run_until_idle()
    assert count() == 25


def test_drain_ends_when_a_halted_lane_keeps_the_source_from_acknowledging(
    forebay, rabbitmq, postgres
):
    queue, db = rabbitmq.create(), postgres.connection()
    connections = {"rabbitmq": rabbitmq.connection(), "db": db | {"url": f"{db['url']}_absent"}}
    configure(forebay, queue, connections, "db:t", ack="delivered")
    rabbitmq.publish(queue, orders(5))
    forebay.start()
    forebay.wait_for("c", pending=5)
    assert "5 undelivered messages" in forebay.cli("drain", expect=1).stderr


def test_drain_names_what_a_dropped_table_has_lost(forebay, rabbitmq, postgres):
    queue, table = rabbitmq.create(), unique("t")
    configure(
        forebay,
        queue,
        {"rabbitmq": rabbitmq.connection(), "db": postgres.connection()},
        f"db:{table}",
    )
    rabbitmq.publish(queue, orders(5))
    forebay.run_until_idle()
    postgres.query(f"DROP TABLE {table}")
    running = forebay.start()
    wait_until(lambda: forebay.lane("c")["error"])
    running.stop()
    assert "may have their only copy" in running.log
    assert "may have their only copy" in forebay.cli("drain", expect=1).stderr


def test_drain_names_all_that_it_cannot_deliver(forebay):
    window = {"size": "1h", "aggregate": {"n": "count(*)"}}
    keys = {"mode": "payload", "watermark": {"column": "at", "delay": "1m"}, "window": window}
    keys["schema"] = {"columns": [{"name": "at", "type": "timestamp"}]}
    consumers = {
        "windows": {"from": "file:in", "to": ["changelog:windows"], **keys},
        "gone": {"from": "file:in", "mode": "payload", "to": ["changelog:gone"]},
        "fine": {"from": "file:in", "to": ["changelog:fine"]},
    }
    forebay.write("in/a.jsonl", '{"at":"2025-01-01T00:00:00Z"}\nnot JSON\n')
    forebay.config(consumers=consumers)
    assert "there is no data folder" in forebay.cli("drain", expect=1).stderr
    forebay.run_until_idle(idle="200ms")
    del consumers["gone"]
    forebay.config(consumers=consumers)

    assert "no message of `fine`" in forebay.cli("drain", "fine").stdout
    left = forebay.cli("drain", expect=1).stderr
    assert "windows, changelog:windows: 1 open window" in left
    assert "windows, changelog:windows: 1 dead letter" in left
    assert "gone, changelog:gone: 1 dead letter" in left
    assert "did you mean `fine`" in forebay.cli("drain", "fien", expect=2).stderr

    forebay.cli("windows", "set-aside", "windows")
    assert "1 late row" in forebay.cli("drain", "windows", expect=1).stderr
