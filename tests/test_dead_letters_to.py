"""`dead_letters_to`: dead letters go on with their reasons, before the acknowledgement."""

import base64
import json

import pytest

from testbed import Message, unique, wait_until

BAD = Message(b"\xff not JSON", "k", {"origin": "shop"})


def configure(forebay, broker, queue, letters, connections=None, **keys):
    source = (
        {"address": queue.source, "group": queue.name} if broker.type == "kafka" else queue.source
    )
    consumer = {"from": source, "mode": "payload", "to": ["changelog:lake"], **keys}
    connections = {broker.type: broker.connection(), **(connections or {})}
    forebay.config(
        connections=connections, consumers={"c": consumer | {"dead_letters_to": letters}}
    )


def lane(forebay):
    return forebay.run_until_idle(idle="300ms")["consumers"]["c"]["targets"][0]


def test_a_topic_gets_the_original_and_its_reason(forebay, kafka):
    topic, dead = kafka.create(), kafka.create()
    configure(forebay, kafka, topic, dead.target, ack="delivered", max_message_size="100B")
    for _ in range(2):
        kafka.publish(topic, ['{"id":1}', BAD, "x" * 200])
        status = lane(forebay)
    assert (status["delivered"], status["forwarded"], status["dead_letters"]) == (2, 4, 0)
    first, large, *_ = letters = kafka.receive(dead)
    assert [it.body for it in letters] == [BAD.body, b"x" * 200] * 2
    assert (first.key, first.headers["origin"]) == ("k", "shop")
    assert first.headers["forebay-error-target"] == "changelog:lake"
    assert "UTF-8" in first.headers["forebay-error-reason"]
    assert "max_message_size" in large.headers["forebay-error-reason"]
    assert "Drained" in forebay.cli("drain").stdout


def test_a_file_gets_them_from_every_lane(forebay, kafka):
    topic = kafka.create()
    configure(forebay, kafka, topic, "file:dead.jsonl", to=["changelog:a", "changelog:b"])
    kafka.publish(topic, [BAD])
    lane(forebay)
    letters = [json.loads(line) for line in (forebay.dir / "dead.jsonl").read_text().splitlines()]
    assert [base64.b64decode(it["payload"]) for it in letters] == [BAD.body] * 2
    assert {it["headers"]["forebay-error-target"] for it in letters} == {
        "changelog:a",
        "changelog:b",
    }


def test_a_table_gets_them_although_its_lanes_have_all_the_connections(forebay, kafka, postgres):
    topic, name = kafka.create(), unique("t")
    db = {"db": postgres.connection() | {"max_connections": 1}}
    configure(forebay, kafka, topic, f"db:{name}_dead", db, to=[f"db:{name}"])
    kafka.publish(topic, ['{"id":1}', BAD])
    lane(forebay)
    reason = (
        """jsonb_path_query_first(headers, '$[*] ? (@.name == "forebay-error-reason").value')"""
    )
    (letter,) = postgres.query(f"SELECT body, {reason} AS reason FROM {name}_dead")
    assert letter["body"] == BAD.body and "UTF-8" in letter["reason"]


def test_a_lake_table_gets_them(forebay, kafka, table):
    topic = kafka.create()
    configure(forebay, kafka, topic, table.address, table.connections)
    for _ in range(2):
        kafka.publish(topic, [BAD])
        lane(forebay)
    assert [row["body"] for row in table.rows()] == [BAD.body] * 2


def test_nothing_is_acknowledged_or_repeated_while_their_target_is_down(
    forebay, rabbitmq, postgres
):
    queue, out, name, proxy = rabbitmq.create(), rabbitmq.create(), unique("t"), postgres.proxy()
    proxy.refuse()
    db = {"db": postgres.connection(proxy)}
    configure(forebay, rabbitmq, queue, f"db:{name}", db, to=[out.target], ack="delivered")
    rabbitmq.publish(queue, ['{"id":1}', "not JSON"])
    running = forebay.start()
    running.wait_for_log(f"cannot send dead letters to db:{name}")
    running.kill()
    wait_until(lambda: rabbitmq.count(queue) >= 1, "the broker to have the dead letter still")
    assert len(rabbitmq.drain(out, 1)) == 1

    proxy.thaw()
    assert lane(forebay)["dead_letters"] == 0
    assert {row["body"] for row in postgres.query(f"TABLE {name}")} == {b"not JSON"}


@pytest.mark.parametrize("ack", ["spooled", "delivered"])
def test_one_that_their_target_refuses_stays_here_or_pauses_the_lane(forebay, kafka, ack):
    topic, small = kafka.create(), kafka.create(config={"max.message.bytes": "1000"})
    configure(forebay, kafka, topic, small.target, ack=ack, batch={"ttl": "50ms"})
    kafka.publish(topic, [base64.b64encode(bytes(range(256)) * 3 + unique("x").encode() * 9) * 400])
    forebay.start()
    if ack == "spooled":
        assert forebay.wait_for("c", dead_letters=1)["forwarded"] == 0
    else:
        error = wait_until(lambda: forebay.lane("c")["error"], "the lane to pause")
        assert error["needs_action"] and "it refuses that of message 0" in error["message"]


@pytest.mark.parametrize(
    ("to", "keys", "words"),
    [
        (
            "log:dead",
            {"mask": {"email": "null"}},
            "the fields that the `mask` of `changelog:lake` hides",
        ),
        ("log:a", {}, "read its own dead letters"),
        (
            "log:a.dead",
            {"from": {"address": "log:x", "topic_pattern": "a.*"}},
            "its own dead letters",
        ),
        ("changelog:./lake", {}, "one of the consumer's targets"),
        ("changelog:dead/{kind}", {}, "no column to route by"),
        ({"address": "log:dead", "select": ["id"]}, {}, "go on as they came"),
        ("bus:dead", {}, "unknown connection `bus`"),
    ],
)
def test_check_refuses(forebay, to, keys, words):
    def check(expect, **more):
        consumer = {
            "from": "log:a",
            "mode": "payload",
            "to": ["changelog:lake"],
            "dead_letters_to": to,
        }
        log = {"type": "kafka", "brokers": "127.0.0.1:1"}
        forebay.config(connections={"log": log}, consumers={"c": consumer | keys | more})
        return forebay.cli("check", expect=expect).stderr

    assert words in check(2)
    if "mask" in keys:
        check(0, dead_letters_unmasked=True)
