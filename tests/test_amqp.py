"""AMQP 1.0 and Solace beyond the conformance suite, with Qpid Proton on the other side."""

import json
import struct
import threading
import time
import uuid

import proton
import pytest
from proton.handlers import MessagingHandler
from proton.reactor import Container

from testbed import free_port, wait_until

LAKE = {"address": "changelog:lake", "batch": {"ttl": "200ms"}}
DOCUMENT = '{"id": 7, "city": "Köln"}'.encode()


@pytest.fixture(params=["amqp_rabbitmq", "amqp_artemis"])
def amqp(request):
    return request.getfixturevalue(request.param)


class Encoded(proton.Message):
    """Sections that Proton would not write itself."""

    def __init__(self, *sections):
        super().__init__()
        self.sections = b"".join(sections)

    def encode(self):
        return self.sections


def data_section(body):
    return b"\x00\x53\x75\xb0" + struct.pack(">I", len(body)) + body


def configure(forebay, connection, source, *to, **keys):
    consumers = {"c": {"from": source, "to": list(to or [LAKE]), **keys}}
    forebay.config(connections={connection["type"]: connection}, consumers=consumers)


def causes(forebay, expect=1):
    tests = json.loads(forebay.cli("check", "--connect", "--json", expect=expect).stdout)["tests"]
    return {"ok" if test["ok"] else test["cause"] for test in tests}


def numbered(count):
    return [str(number).encode() for number in range(count)]


def test_a_document_is_the_same_row_in_any_kind_of_body_and_passes_through_as_that_kind(
    forebay, amqp
):
    namespace = b"http://schemas.microsoft.com/2003/10/Serialization/"
    wrapped = b"\x40\x06string\x08%c%s\x99%c%s" % (
        len(namespace),
        namespace,
        len(DOCUMENT),
        DOCUMENT,
    )
    source, target = amqp.create(), amqp.create()
    sent = [
        proton.Message(DOCUMENT, inferred=True),
        Encoded(data_section(DOCUMENT[:20]), data_section(DOCUMENT[20:])),
        proton.Message(DOCUMENT.decode()),
        proton.Message(DOCUMENT),
        proton.Message(wrapped, inferred=True),
    ]
    amqp.send_native(source, sent)
    unchanged = {"address": target.target, "mode": "passthrough"}
    keys = {"mode": "payload", "unwrap": "datacontract"}
    configure(forebay, amqp.connection(), source.source, LAKE, unchanged, **keys)
    forebay.start()
    forebay.wait_for("c", delivered=5)
    assert forebay.rows("lake", "id, city") == [json.loads(DOCUMENT)] * 5
    assert [(message.body, message.native.inferred) for message in amqp.drain(target, 5)] == [
        (DOCUMENT, True),
        (DOCUMENT, True),
        (DOCUMENT.decode(), False),
        (DOCUMENT, False),
        (wrapped, True),
    ]


def test_typed_properties_and_structured_bodies_pass_through_as_they_were(forebay, amqp):
    headers = {
        "null": None,
        "bool": True,
        "byte": proton.byte(-1),
        "ushort": proton.ushort(300),
        "int": proton.int32(-7),
        "long": -(1 << 62),
        "ulong": proton.ulong((1 << 64) - 1),
        "float": proton.float32(0.5),
        "double": 0.1,
        "char": proton.char("é"),
        "time": proton.timestamp(1_700_000_000_123),
        "uuid": uuid.UUID(int=7),
        "binary": b"\xff\x00",
    }
    fields = {
        "id": uuid.UUID(int=1),
        "correlation_id": "c-1",
        "subject": "order",
        "reply_to": "answers",
        "content_type": "text/plain",
        "creation_time": 1_700_000_000.5,
        "group_id": "g",
        "group_sequence": 3,
        "priority": 4,
    }
    source, target = amqp.create(), amqp.create()
    sent = [
        proton.Message({"a": [1, proton.symbol("b")]}, properties=headers, **fields),
        proton.Message([1, "two"], inferred=True),
    ]
    amqp.send_native(source, sent)
    configure(forebay, amqp.connection(), source.source, target.target)
    forebay.start()
    mapped, sequence = amqp.drain(target, 2)
    assert repr(mapped.headers) == repr(headers)
    assert {name: getattr(mapped.native, name) for name in fields} == fields
    assert repr(mapped.body) == repr(sent[0].body)
    assert (sequence.body, sequence.native.inferred) == ([1, "two"], True)


def test_a_message_that_cannot_be_read_is_a_dead_letter_and_holds_up_no_other(
    forebay, amqp_artemis
):
    queue = amqp_artemis.create()
    broken = Encoded(data_section(b"first half"), b"\x00\x53\x75\xa0\x09cut")
    amqp_artemis.send_native(queue, [broken, proton.Message("after")])
    configure(forebay, amqp_artemis.connection(), queue.source, "file:out.jsonl")
    running = forebay.start()
    forebay.wait_for("c", delivered=1, dead_letters=1)
    running.stop()
    assert "not a well-formed AMQP" in forebay.cli("dead-letters", "list", "c", "--json").stdout
    assert amqp_artemis.count(queue) == 0


def test_credit_comes_back_only_with_settlement(forebay, amqp, slow_disk):
    queue = amqp.create()
    amqp.publish(queue, ["first"])
    source = {"address": queue.source, "max_in_flight": 5}
    configure(forebay, amqp.connection(), source, "file:out.jsonl")
    running = forebay.start()
    forebay.wait_for("c", delivered=1)
    slow_disk.stall()
    amqp.publish(queue, numbered(50))
    slow_disk.wait_until_held()
    # Time for wrong credit to take effect. Too little can only hide it.
    time.sleep(0.5)
    assert amqp.count(queue) == 45
    slow_disk.resume()
    forebay.wait_for("c", delivered=51)
    running.stop()
    assert amqp.count(queue) == 0


def test_a_backlog_larger_than_the_credit_and_the_buffer_keeps_its_order(forebay, amqp):
    source, target = amqp.create(), amqp.create()
    bodies = numbered(1500) + [bytes([65 + number]) * 1_000_000 for number in range(20)]
    amqp.publish(source, bodies)
    limited = {"address": source.source, "max_in_flight": 400}
    configure(forebay, amqp.connection(), limited, target.target)
    forebay.start()
    forebay.wait_for("c", delivered=len(bodies))
    assert [hash(message.body) for message in amqp.drain(target)] == list(map(hash, bodies))


def test_tls_needs_the_private_authority(forebay, amqp):
    source, target = amqp.create(), amqp.create()
    amqp.publish(source, numbered(3))
    connection = {"type": "amqp", "url": amqp.settings["TLS_URL"].removesuffix("/%2f")}
    configure(forebay, connection, source.source, target.target)
    assert causes(forebay) == {"tls"}
    connection["tls"] = {"ca_file": amqp.settings["CA_FILE"]}
    configure(forebay, connection, source.source, target.target)
    forebay.start()
    assert [message.body for message in amqp.drain(target, 3)] == numbered(3)


def test_a_mechanism_that_the_broker_lacks_is_named_beside_those_it_has(forebay, amqp_rabbitmq):
    connection = amqp_rabbitmq.connection() | {"options": {"sasl_mechanism": "external"}}
    configure(forebay, connection, amqp_rabbitmq.create().source)
    said = forebay.cli("check", "--connect", expect=1).stdout
    assert "PLAIN" in said and "not EXTERNAL" in said


def test_a_broker_that_falls_silent_is_given_up_and_reached_again(forebay, amqp_artemis):
    queue, proxy = amqp_artemis.create(), amqp_artemis.proxy()
    connection = amqp_artemis.connection(via=proxy) | {"options": {"heartbeat": "1s"}}
    configure(forebay, connection, queue.source, "file:out.jsonl")
    running = forebay.start()
    running.wait_for_log("listening to")
    proxy.freeze()
    running.wait_for_log("missed two heartbeats")
    proxy.thaw()
    amqp_artemis.publish(queue, ["after"])
    forebay.wait_for("c", delivered=1)


def test_a_full_queue_pauses_the_lane_and_makes_no_dead_letter(forebay, amqp_rabbitmq):
    arguments = {"x-max-length": 3, "x-overflow": "reject-publish"}
    target = amqp_rabbitmq.create(arguments=arguments)
    forebay.write("in/1.jsonl", b"\n".join(numbered(6)) + b"\n")
    configure(forebay, amqp_rabbitmq.connection(), "file:in", target.target)
    forebay.start()
    wait_until(lambda: forebay.lane("c").get("error"), "the lane to pause")
    assert sorted(message.body for message in amqp_rabbitmq.drain(target, 6)) == numbered(6)
    forebay.wait_for("c", delivered=6, dead_letters=0)


def test_a_message_that_reaches_no_queue_is_not_counted_as_sent(forebay, amqp_rabbitmq):
    forebay.config(connections={"amqp": amqp_rabbitmq.connection()})
    publish = ["publish", "amqp:/exchanges/amq.direct/unbound", "--timeout", "1s"]
    done = forebay.cli(*publish, stdin="x\n", expect=1)
    assert done.stdout == "0 sent, 0 rejected, 1 unsent\n"


def test_a_password_is_not_shown_when_its_url_is_wrong(forebay):
    for kind in ("amqp", "solace"):
        configure(forebay, {"type": kind, "url": "amqp://me:hunter2@localhost/vhost"}, f"{kind}:q")
        said = forebay.cli("check", expect=2).stderr
        assert "options.hostname" in said and "hunter2" not in said


@pytest.mark.parametrize("kind", ["amqp_artemis", "solace", "servicebus"])
def test_a_message_that_expires_in_the_spool_still_arrives(request, forebay, amqp_rabbitmq, kind):
    """RabbitMQ is the source since it hands an expiry time on without heeding it."""
    broker, now = request.getfixturevalue(kind), int(time.time())
    source, target = amqp_rabbitmq.create(), broker.create()
    sent = {
        b"passed": {"expiry_time": now - 60, "creation_time": now - 120},
        b"passed, with a ttl": {"expiry_time": now - 60, "creation_time": now - 660, "ttl": 600},
        b"ahead": {"expiry_time": now + 3600},
        b"a month": {"ttl": 30 * 86400},
    }
    natives = [proton.Message(body, inferred=True, **times) for body, times in sent.items()]
    amqp_rabbitmq.send_native(source, natives)
    forebay.config(
        connections={"amqp": amqp_rabbitmq.connection(), "to": broker.connection()},
        consumers={"c": {"from": source.source, "to": [f"to:{target.target.partition(':')[2]}"]}},
    )
    forebay.start()
    forebay.wait_for("c", delivered=4)
    arrived = {message.body: message.native for message in broker.drain(target)}
    assert set(arrived) == set(sent)
    if kind == "servicebus":
        restarted = arrived[b"passed, with a ttl"]
        assert restarted.time_to_live.total_seconds() == 600
        assert not restarted.raw_amqp_message.properties.absolute_expiry_time
    else:
        assert (arrived[b"passed"].expiry_time, arrived[b"passed, with a ttl"].ttl) == (0, 600)
        assert arrived[b"ahead"].expiry_time == now + 3600


def test_a_huge_message_stays_at_the_broker_until_the_limit_is_raised(forebay, amqp_artemis):
    queue = amqp_artemis.create()
    amqp_artemis.publish(queue, [b"x" * 5_000_000, b"after"])
    connection = amqp_artemis.connection() | {"max_message_size": "1MiB"}
    configure(forebay, connection, queue.source, "file:out.jsonl", max_message_size="1MiB")
    consumer = forebay.run_until_idle(idle="2s")["consumers"]["c"]
    assert (consumer["received"], consumer["targets"][0]["delivered"]) == (1, 1)
    assert "raise the consumer's `max_message_size`" in consumer["notices"][0]["message"]
    configure(forebay, connection, queue.source, "file:out.jsonl")
    consumer = forebay.run_until_idle(idle="2s")["consumers"]["c"]
    assert (consumer["targets"][0]["delivered"], consumer.get("notices", [])) == (2, [])


def test_a_check_does_not_vouch_for_the_name_of_a_solace_queue(forebay, solace):
    configure(forebay, solace.connection(), solace.create().source)
    assert "Solace makes a missing queue" in forebay.cli("check", "--connect").stderr


def test_solace_direct_is_transient_and_persistent_is_durable(forebay, solace):
    topic = solace.create_topic()
    forebay.config(connections={"solace": solace.connection()})
    forebay.cli("publish", topic.target, "--direct", stdin="direct\n")
    forebay.cli("publish", topic.target, stdin="persistent\n")
    arrived = {message.body: message.native.durable for message in solace.drain(topic, 2)}
    assert arrived == {b"direct": False, b"persistent": True}


def test_a_solace_topic_gives_what_is_published_while_it_is_listened_to(forebay, solace):
    topic = solace.create_topic()
    solace.publish(topic, ["before"])
    configure(forebay, solace.connection(), topic.target, "file:out.jsonl")
    forebay.start().wait_for_log("listening to")
    solace.publish(topic, ["during"])
    forebay.wait_for("c", delivered=1)
    assert (forebay.dir / "out.jsonl").read_text() == "during\n"


class RefusingBroker(MessagingHandler):
    """Gives each reason once, as Solace does, then accepts. It leaves settling to the sender."""

    def __init__(self, *reasons):
        super().__init__(auto_accept=False, auto_settle=False)
        self.reasons, self.accepted, self.settled = list(reasons), [], 0
        self.port, self.stopping = free_port(), False
        self.container = Container(self)
        self.container.listen(f"127.0.0.1:{self.port}")
        self.thread = threading.Thread(target=self.container.run, daemon=True)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stopping = True
        self.thread.join()

    def on_start(self, _):
        if self.stopping:
            self.container.stop()
        else:
            self.container.schedule(0.05, self)

    on_timer_task = on_start

    def on_link_opening(self, event):
        event.link.target.copy(event.link.remote_target)
        event.link.rcv_settle_mode = proton.Link.RCV_SECOND

    def on_message(self, event):
        if self.reasons:
            info = {proton.symbol("solace.response_text"): self.reasons.pop(0)}
            refusal = proton.Condition("amqp:not-allowed", "SMF AD ack response error", info)
            event.delivery.local.condition = refusal
            event.delivery.update(proton.Delivery.REJECTED)
        else:
            self.accepted.append(bytes(event.message.body))
            event.delivery.update(proton.Delivery.ACCEPTED)

    def on_settled(self, event):
        self.settled += 1
        event.delivery.settle()


@pytest.mark.parametrize(
    ("reason", "accepted"), [("Document Is Too Large", []), ("Spool Over Quota", [b"x"])]
)
def test_a_refusal_is_judged_by_the_reason_in_its_info_and_is_settled(forebay, reason, accepted):
    with RefusingBroker(reason) as broker:
        forebay.write("in/1.jsonl", "x\n")
        connection = {"type": "solace", "url": f"amqp://127.0.0.1:{broker.port}"}
        configure(forebay, connection, "file:in", "solace:queue://q")
        running = forebay.start()
        forebay.wait_for("c", delivered=len(accepted), dead_letters=1 - len(accepted))
        wait_until(lambda: broker.settled > 0, "a delivery to be settled")
        running.stop()
    assert broker.accepted == accepted
    assert reason in running.log + forebay.cli("dead-letters", "list", "c", "--json").stdout


class SettlingBroker(RefusingBroker):
    """Has one message, and forgets it as it sends it."""

    def __init__(self):
        super().__init__()
        self.held = [b"x"]

    def on_link_opening(self, event):
        event.link.source.copy(event.link.remote_source)
        event.link.snd_settle_mode = proton.Link.SND_SETTLED

    def on_sendable(self, event):
        if self.held:
            event.sender.send(proton.Message(self.held.pop(), inferred=True))


def test_a_broker_that_settles_as_it_sends_is_read_only_as_a_topic(forebay):
    with SettlingBroker() as broker:
        connection = {"type": "amqp", "url": f"amqp://127.0.0.1:{broker.port}"}
        configure(forebay, connection, "amqp:q", "file:out.jsonl")
        running = forebay.start()
        running.wait_for_log("not listening")
        running.stop()
        assert "settles messages as it sends them" in running.log
        assert broker.held == [b"x"]

        topic = {"address": "amqp:q", "capabilities": ["topic"]}
        configure(forebay, connection, topic, "file:out.jsonl")
        running = forebay.start()
        forebay.wait_for("c", delivered=1)
        running.stop()
    assert (forebay.dir / "out.jsonl").read_text() == "x\n"


class DetachingBroker(RefusingBroker):
    """Ends a `link`, `session` or `connection` at every message that starts with `bad`."""

    def __init__(self, condition, what="link"):
        super().__init__()
        self.condition, self.what, self.detached = condition, what, 0

    def on_message(self, event):
        ending = getattr(event, self.what)
        if ending.state & proton.Endpoint.LOCAL_CLOSED:
            return
        if bytes(event.message.body).startswith(b"bad"):
            ending.condition = proton.Condition(self.condition, "not this one")
            ending.close()
            self.detached += 1
        else:
            super().on_message(event)


def send_to(forebay, broker, lines):
    forebay.write("in/1.jsonl", lines)
    connection = {"type": "amqp", "url": f"amqp://127.0.0.1:{broker.port}"}
    configure(forebay, connection, "file:in", "amqp:q")
    return forebay.start()


@pytest.mark.parametrize(
    ("what", "condition"),
    [
        ("link", "amqp:link:message-size-exceeded"),
        ("link", "amqp:decode-error"),
        ("session", "amqp:link:message-size-exceeded"),
        ("connection", "amqp:decode-error"),
    ],
)
def test_only_the_messages_that_a_broker_hangs_up_over_are_dead_letters(forebay, what, condition):
    with DetachingBroker(condition, what) as broker:
        running = send_to(forebay, broker, "0\n1\nbad\nbad too\n2\n3\nbad last\n")
        forebay.wait_for("c", delivered=4, dead_letters=3)
        running.stop()
    assert list(dict.fromkeys(broker.accepted)) == numbered(4)
    assert condition in forebay.cli("dead-letters", "list", "c", "--json").stdout


def test_a_detach_that_may_be_about_the_address_makes_no_dead_letter(forebay):
    with DetachingBroker("amqp:invalid-field") as broker:
        running = send_to(forebay, broker, "bad\n")
        wait_until(lambda: broker.detached >= 3, "the message to be tried again")
        forebay.wait_for("c", delivered=0, dead_letters=0, pending=1)
        running.stop()
