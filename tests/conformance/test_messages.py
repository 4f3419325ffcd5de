"""Messages arrive as they were sent, with the vendor's own client at each end."""

import base64
import json
from itertools import product

import pytest

from conftest import BROKERS, PAIRED
from testbed import Message, live, unique

TEXT = '{"city": "Köln 🚂"}\r\n'.encode()
BINARY = bytes(range(256))
NOTE = "forebay-encoding"


def samples(traits):
    """What the vendor's client can send, each with its number in a header."""
    bodies = [TEXT, b"x" * (traits.largest_body_bytes - 100)]
    bodies += [] if traits.text_only else [BINARY, b""]
    messages = [Message(body, headers={"n": str(n)}) for n, body in enumerate(bodies)]
    key = "customer-7" if traits.keys else None
    return [*messages, Message(b"keyed", key, {"n": "9", "Trace-Id": "ünï cødé"})]


def in_order(messages):
    return sorted(messages, key=lambda message: message.headers["n"])


def brief(messages):
    """Comparable, and short enough to read when the comparison fails."""
    return [(m.body[:300], len(m.body), hash(m.body), m.key, m.headers) for m in in_order(messages)]


def test_body_key_and_headers_pass_through_untouched_and_are_acknowledged(
    forebay, new_forebay, broker, consume, name
):
    source, target = broker.create(), broker.create()
    sent = samples(broker.traits)
    broker.publish(source, sent)
    consume(source.source, target.target)
    running = forebay.start()
    forebay.wait_for(name, delivered=len(sent))
    running.stop()
    assert brief(broker.drain(target, len(sent))) == brief(sent)

    # A node with an empty spool could not tell a redelivery, and gets none before a newer message.
    fresh = new_forebay()
    consume(source.source, "file:out.jsonl", node=fresh)
    broker.publish(source, ["newer"])
    fresh.start()
    fresh.wait_for(name, accepted=1, delivered=1)
    assert (fresh.dir / "out.jsonl").read_text() == "newer\n"


def test_the_largest_body_is_sent_and_a_larger_one_is_a_dead_letter_that_names_the_limit(
    forebay, broker, consume, name
):
    target, largest = broker.create(), broker.traits.largest_body_bytes
    forebay.write("in/1.txt", b"x" * largest)
    forebay.write("in/2.txt", b"x" * (largest * 11 // 10))
    forebay.write("in/3.txt", b"after")
    consume("file:in", target.target)
    forebay.start()
    forebay.wait_for(name, delivered=2, dead_letters=1)
    assert sorted(len(message.body) for message in broker.drain(target, 2)) == [5, largest]
    assert "at most" in forebay.cli("dead-letters", "list", name, "--json").stdout


def check_pairs(forebay, pairs):
    """Each first of a pair has one consumer, with a lane to each of its seconds."""
    consumers, expected = {}, []
    for first in dict.fromkeys(first for first, _ in pairs):
        source = first.create()
        sent = [Message(TEXT, headers={"n": f"{n:02}", "from": first.type}) for n in range(12)]
        first.publish(source, sent)
        lanes = [(second, second.create(), sent) for each, second in pairs if each is first]
        to = [target.target for _, target, _ in lanes]
        consumers[unique(first.type)] = {"from": source.source, "to": to}
        expected += lanes
    connections = {broker.type: broker.connection() for pair in pairs for broker in pair}
    forebay.config(connections=connections, consumers=consumers)
    forebay.start()
    assert len(expected) == len(pairs)
    for second, target, sent in expected:
        assert in_order(second.drain(target, len(sent))) == sent, second.type


def test_every_pair_of_the_main_brokers_passes_messages_through(request, forebay):
    brokers = [request.getfixturevalue(kind) for kind in PAIRED]
    check_pairs(forebay, list(product(brokers, brokers)))


@pytest.mark.parametrize("broker", [kind for kind in BROKERS if kind not in PAIRED], indirect=True)
def test_each_other_broker_passes_messages_to_and_from_rabbitmq(forebay, broker, rabbitmq):
    check_pairs(forebay, [(broker, rabbitmq), (rabbitmq, broker)])


def awkward_records():
    """Body, key and headers of Kafka records that other brokers cannot carry as they are."""
    reserved = [("AWS.x", b"1"), ("googx", b"2"), ("CC", b"3"), ("twice", b"a"), ("twice", b"b")]
    twelve = reserved + [(f"h{number}", b"v") for number in range(6)]
    return [
        (b"twelve headers", b"\xff\x00", [("n", b"0"), *twelve]),
        (BINARY, b"k", [("n", b"1")]),
        (b"", b"", [("n", b"2"), ("empty", b""), ("null", None), ("binary", b"\xff")]),
        (None, b"tombstone", [("n", b"3")]),
        (b"long header", None, [("n", b"4"), ("stack", "é".encode() * 1500), ("a b:é", b"x")]),
        (b"not our note", None, [("n", b"5"), (NOTE, b"mine")]),
    ]


def test_what_a_broker_cannot_carry_is_encoded_and_comes_back_exactly(forebay, kafka, broker):
    if broker.traits.pushes and live.chosen():
        pytest.skip("a live queue of this broker does not push what it was sent back to Forebay")
    start, middle, end = kafka.create(), broker.create(), kafka.create()
    records = awkward_records()
    kafka.publish(start, [Message(*record) for record in records])
    forebay.config(
        connections={"kafka": kafka.connection(), broker.type: broker.connection()},
        consumers={
            unique("out"): {"from": start.source, "to": [middle.target]},
            unique("back"): {"from": middle.source, "to": [end.target]},
        },
    )
    forebay.start()

    def comparable(body, key, headers):
        # The stand-in for MSMQ dates its messages before the topic's retention.
        headers = [header for header in headers if header[0] != "forebay-published-at"]
        return body, key, sorted(headers, key=lambda header: header[0])

    back = [message.native for message in in_order(kafka.drain(end, len(records)))]
    assert [comparable(r.value(), r.key(), r.headers()) for r in back] == [
        comparable(*record) for record in records
    ]


def test_a_consumer_without_forebay_can_decode_by_the_documented_rule(forebay, kafka, broker, name):
    start, target = kafka.create(), broker.create()
    kafka.publish(start, [Message(BINARY, b"\xff\x00", [("twice", b"a"), ("twice", b"b")])])
    forebay.config(
        connections={"kafka": kafka.connection(), broker.type: broker.connection()},
        consumers={name: {"from": start.source, "to": [target.target]}},
    )
    forebay.start()
    (message,) = broker.drain(target, 1)
    note = json.loads(message.headers.get(NOTE, "{}"))
    assert (note.get("body") == "base64") == broker.traits.text_only
    assert (base64.b64decode(message.body) if "body" in note else message.body) == BINARY
    key = base64.b64decode(note["key_base64"]) if "key_base64" in note else message.key
    assert key == b"\xff\x00"
    assert [message.headers["twice"], *(text for _, _, text in note.get("headers", []))][-1] == "b"


def test_a_header_too_large_for_any_encoding_is_a_dead_letter_that_names_it(
    forebay, kafka, pubsub, rabbitmq, name
):
    start, targets = kafka.create(), {broker: broker.create() for broker in (pubsub, rabbitmq)}
    kafka.publish(start, [Message(b"x", headers={"stack-trace": "y" * 200_000}), b"after"])
    forebay.config(
        connections={broker.type: broker.connection() for broker in (kafka, *targets)},
        consumers={name: {"from": start.source, "to": [q.target for q in targets.values()]}},
    )
    forebay.start()
    for index, (broker, target) in enumerate(targets.items()):
        forebay.wait_for(name, index, delivered=1, dead_letters=1)
        assert [message.body for message in broker.drain(target, 1)] == [b"after"]
    assert forebay.cli("dead-letters", "list", name, "--json").stdout.count("`stack-trace`") == 2
