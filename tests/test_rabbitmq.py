"""RabbitMQ as a source and a target: the real broker, with pika on the other side."""

import json
import struct
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pika
import pytest

from testbed import free_port, wait_until
from testbed.brokers import Message
from testbed.host import unique
from testbed.proxy import Proxy

LAKE = {"address": "changelog:lake", "batch": {"ttl": "200ms"}}


def configure(forebay, connection, source, *to, **keys):
    consumers = {"c": {"from": source, "to": list(to or [LAKE]), **keys}}
    forebay.config(connections={"rabbitmq": connection}, consumers=consumers)


def captured(forebay):
    return [row["body"] for row in forebay.rows("lake")]


def bodies_in(rabbitmq, queue, at_least=0):
    return [message.body for message in rabbitmq.drain(queue, at_least)]


def numbered(*span):
    return [b"%d" % number for number in range(*span)]


def consumers_of(rabbitmq, queue):
    with rabbitmq.channel() as channel:
        return channel.queue_declare(queue.name, passive=True).method.consumer_count


@pytest.mark.parametrize("quorum", [False, True])
def test_typed_headers_and_properties_pass_from_queue_to_queue(forebay, rabbitmq, quorum):
    source, target = rabbitmq.create(quorum=quorum), rabbitmq.create(quorum=quorum)
    headers = {
        "text": "Köln",
        "bytes": b"\xff\x00",
        "flag": True,
        "small": -5,
        "large": 2**53 + 1,
        "amount": Decimal("-1.23"),
        "at": datetime(2024, 2, 29, 12, tzinfo=UTC),
        "nothing": None,
        "nested": {"list": [1, "two", {"three": 3}]},
    }
    fields = {
        "content_type": "text/plain",
        "content_encoding": "identity",
        "correlation_id": "c-1",
        "reply_to": "replies",
        "expiration": "600000",
        "message_id": "m-1",
        "timestamp": 1_700_000_000,
        "type": "order",
        "user_id": "forebay",
        "app_id": "shop",
        "priority": 3,
        "delivery_mode": 2,
    }
    with rabbitmq.channel() as channel:
        channel.confirm_delivery()
        for queue, body in [(target, b"direct"), (source, bytes(range(256)) * 2000)]:
            channel.basic_publish(
                "", queue.name, body, pika.BasicProperties(headers=headers, **fields)
            )
    configure(forebay, rabbitmq.connection(), source.source, target.target)
    forebay.run_until_idle()
    direct, forwarded = rabbitmq.drain(target, 2)
    assert forwarded.body == body
    assert forwarded.headers == direct.headers
    assert {name: getattr(forwarded.native, name) for name in fields} == fields
    assert rabbitmq.count(source) == 0


def test_kills_cuts_and_a_restart_lose_nothing_and_dedup_leaves_no_duplicate(
    forebay, private_rabbitmq
):
    rabbitmq, proxy = private_rabbitmq, private_rabbitmq.proxy()
    plain, keyed, copy = rabbitmq.create(), rabbitmq.create(quorum=True), rabbitmq.create()
    exact = LAKE | {"address": "changelog:exact"}
    consumers = {
        "c": {"from": plain.source, "to": [LAKE, copy.target]},
        "keyed": {"from": keyed.source, "to": [exact], "dedup": {"header": "id"}},
    }
    forebay.config(connections={"rabbitmq": rabbitmq.connection(proxy)}, consumers=consumers)
    sent = []

    def publish(count):
        bodies = numbered(len(sent), len(sent) + count)
        for queue in (plain, keyed):
            rabbitmq.publish(
                queue, [Message(body, headers={"id": body.decode()}) for body in bodies]
            )
        sent.extend(bodies)

    def traffic(number):
        for part in range(3):
            publish(100)
            if (number % 4, part) == (2, 1):
                proxy.cut()

    forebay.kill_repeatedly(traffic)
    running = forebay.start()
    publish(500)
    rabbitmq.restart()
    publish(500)
    forebay.wait_for("keyed", delivered=len(sent))
    wait_until(lambda: set(captured(forebay)) == set(sent), "every message", interval=1)
    forebay.wait_for("c", 1, pending=0)
    running.stop()
    forebay.run_until_idle()
    assert sorted(row["body"] for row in forebay.rows("exact")) == sorted(sent)
    assert set(bodies_in(rabbitmq, copy)) == set(sent)
    assert rabbitmq.count(plain) == rabbitmq.count(keyed) == 0


class ChannelBreaker(Proxy):
    """Acknowledges an unknown tag, so that the broker closes the channel alone, with 406."""

    async def _pump(self, reader, writer, *, upward):
        if upward:
            self.broker = writer
        await super()._pump(reader, writer, upward=upward)

    def break_channel(self):
        ack = struct.pack(">BHIHHQBB", 1, 1, 13, 60, 80, 1 << 40, 0, 0xCE)
        self._call(lambda: self.broker.write(ack))


def test_a_closed_channel_or_a_recreated_queue_gets_its_consumer_back(forebay, rabbitmq):
    queue = rabbitmq.create()
    with ChannelBreaker(rabbitmq.url) as proxy:
        configure(forebay, rabbitmq.connection(proxy), queue.source)
        running = forebay.start()
        wait_until(lambda: consumers_of(rabbitmq, queue), "a consumer")
        proxy.break_channel()
        running.wait_for_log("PRECONDITION_FAILED")
        rabbitmq.publish(queue, [b"0"])
        forebay.wait_for("c", delivered=1)

        rabbitmq.delete(queue)
        running.wait_for_log(f"no queue '{queue.name}'")
        rabbitmq.publish(rabbitmq.create(queue.name), [b"1"])
        forebay.wait_for("c", delivered=2)
    assert captured(forebay) == numbered(2)


def test_a_frozen_link_is_given_up_after_missed_heartbeats(forebay, rabbitmq):
    queue, proxy = rabbitmq.create(), rabbitmq.proxy()
    configure(forebay, rabbitmq.connection(proxy) | {"options": {"heartbeat": "1"}}, queue.source)
    running = forebay.start()
    wait_until(lambda: consumers_of(rabbitmq, queue), "a consumer")
    proxy.freeze(requests=False)
    running.wait_for_log("missed two heartbeats")
    proxy.thaw()
    rabbitmq.publish(queue, [b"0"])
    wait_until(lambda: captured(forebay), "the message")


def test_tags_of_a_dead_channel_never_acknowledge_new_messages(forebay, slow_disk, rabbitmq):
    queue, proxy = rabbitmq.create(), rabbitmq.proxy()
    configure(forebay, rabbitmq.connection(proxy), queue.source)
    running = forebay.start()
    wait_until(lambda: consumers_of(rabbitmq, queue), "a consumer")
    slow_disk.stall()
    rabbitmq.publish(queue, numbered(50))
    slow_disk.wait_until_held()
    proxy.refuse()
    # Another consumer takes the first fifty, so that their tags come to mean other messages.
    assert bodies_in(rabbitmq, queue, 50) == numbered(50)
    rabbitmq.publish(queue, numbered(50, 100))
    proxy.thaw()
    slow_disk.resume()
    wait_until(lambda: captured(forebay)[-50:] == numbered(50, 100), "the new messages")
    running.stop()
    assert "unknown delivery tag" not in running.log
    assert rabbitmq.count(queue) == 0


def test_bad_and_empty_messages_free_their_prefetch_slots(forebay, rabbitmq):
    queue = rabbitmq.create()
    rabbitmq.publish(queue, [b""] * 11 + [b'{"a":'] * 11 + [b"[]"] * 11 + [b'{"a":1}'])
    source = {"address": queue.source, "max_in_flight": 10}
    configure(forebay, rabbitmq.connection(), source, mode="payload")
    [lane] = forebay.run_until_idle()["consumers"]["c"]["targets"]
    assert (lane["delivered"], lane["dead_letters"], lane["pending"]) == (12, 22, 0)
    assert forebay.rows("lake", "a") == [{"a": 1}]
    assert rabbitmq.count(queue) == 0


def test_a_property_that_is_not_text_does_not_block_the_queue(forebay, rabbitmq):
    queue = rabbitmq.create()
    with rabbitmq.channel() as channel:
        channel.confirm_delivery()
        for body, correlation_id in [(b"0", "a"), (b"odd", b"\xff\xfe"), (b"1", "b")]:
            channel.basic_publish(
                "", queue.name, body, pika.BasicProperties(correlation_id=correlation_id)
            )
    configure(forebay, rabbitmq.connection(), queue.source)
    running = forebay.start()
    forebay.wait_for("c", dead_letters=1)
    wait_until(lambda: set(captured(forebay)) == {b"0", b"1"}, "the other messages")
    running.stop()
    assert rabbitmq.count(queue) == 0


def test_large_messages_wait_at_the_broker_while_the_disk_is_stalled(forebay, slow_disk, rabbitmq):
    queue, proxy = rabbitmq.create(), rabbitmq.proxy()
    configure(forebay, rabbitmq.connection(proxy) | {"options": {"heartbeat": "2"}}, queue.source)
    running = forebay.start()
    wait_until(lambda: consumers_of(rabbitmq, queue), "a consumer")
    slow_disk.stall()
    rabbitmq.publish(queue, [bytes(1 << 20)] * 100)
    passed = []

    def stopped():
        passed.append(proxy.bytes_down)
        return len(passed) > 30 and passed[-1] == passed[-30] > 0

    wait_until(stopped, "the flow to stop for longer than two heartbeats")
    # The engine's 16 MiB, the connector's 8 and the kernel's buffers.
    assert proxy.bytes_down < 70 << 20
    slow_disk.resume()
    forebay.wait_for("c", delivered=100)
    assert "heartbeats" not in running.log


def test_a_long_pause_gives_up_the_consumer_and_its_deliveries(forebay, rabbitmq):
    source, target = rabbitmq.create(), rabbitmq.create()
    rabbitmq.delete(target)
    bodies = [body.ljust(50_000) for body in numbered(60)]
    rabbitmq.publish(source, bodies)
    spool = {"max_size": "1MiB"}
    configure(forebay, rabbitmq.connection(), source.source, target.target, spool=spool)
    forebay.start().wait_for_log("the spool is full")
    wait_until(lambda: consumers_of(rabbitmq, source) == 0, "the consumer to go", interval=1)
    forebay.wait_for("c", pending=60 - rabbitmq.count(source))
    rabbitmq.create(target.name)
    assert bodies_in(rabbitmq, target, 60) == bodies


def dropping_what_is_given_back(rabbitmq, bodies):
    queue = rabbitmq.create(quorum=True, arguments={"x-delivery-limit": 0})
    rabbitmq.publish(queue, bodies)
    return queue


@pytest.mark.parametrize(
    "sizes",
    [[20_000] * 600, [1_500_000] * 6, [10] * 300 + [100_000] * 40 + [10] * 300],
    ids=["even", "over the quota", "mixed"],
)
def test_a_full_spool_spends_no_delivery_of_a_quorum_queue(forebay, rabbitmq, sizes):
    bodies = [body.ljust(size) for body, size in zip(numbered(len(sizes)), sizes, strict=True)]
    source, target = dropping_what_is_given_back(rabbitmq, bodies), rabbitmq.create()
    rabbitmq.delete(target)
    spool = {"max_size": "1MiB"}
    configure(forebay, rabbitmq.connection(), source.source, target.target, spool=spool)
    running = forebay.start()
    running.wait_for_log("the spool is full")

    def holds_nothing():
        return forebay.lane("c")["pending"] + rabbitmq.count(source) == len(bodies)

    wait_until(holds_nothing, "each message to be in the spool or ready in the queue")
    if len(set(sizes)) == 1:
        spool_bytes = forebay.status()["consumers"]["c"]["spool"]["size_bytes"]
        assert spool_bytes < (5 << 18) + 3 * sizes[0]
    rabbitmq.create(target.name)
    forebay.wait_for("c", delivered=len(bodies))
    assert bodies_in(rabbitmq, target, len(bodies)) == bodies
    running.stop()
    assert rabbitmq.count(source) == 0


def test_a_clean_stop_spends_no_delivery_of_a_quorum_queue(forebay, slow_disk, rabbitmq):
    queue = dropping_what_is_given_back(rabbitmq, numbered(3000))
    source = {"address": queue.source, "max_in_flight": 50, "max_messages": 5}
    configure(forebay, rabbitmq.connection(), source)
    slow_disk.delay(0.05)
    running = forebay.start()
    wait_until(lambda: forebay.lane("c")["accepted"], "the first messages")
    running.stop()
    stored = forebay.lane("c")["accepted"]
    assert stored < 3000
    assert rabbitmq.count(queue) == 3000 - stored


def test_a_message_that_could_wait_for_no_consumer_arrives_at_a_queue_that_has_none(
    forebay, rabbitmq
):
    source, target = rabbitmq.create(), rabbitmq.create()
    configure(forebay, rabbitmq.connection(), source.source, target.target)
    forebay.start()
    wait_until(lambda: consumers_of(rabbitmq, source), "a consumer")
    with rabbitmq.channel() as channel:
        channel.basic_publish("", source.name, b"now", pika.BasicProperties(expiration="0"))
    forebay.wait_for("c", delivered=1)
    assert bodies_in(rabbitmq, target) == [b"now"]


def test_with_ack_delivered_messages_stay_at_the_broker_until_the_target_has_them(
    forebay, rabbitmq
):
    source, target = rabbitmq.create(), rabbitmq.create()
    rabbitmq.delete(target)
    rabbitmq.publish(source, numbered(20))
    configure(forebay, rabbitmq.connection(), source.source, target.target, ack="delivered")
    running = forebay.start()
    forebay.wait_for("c", pending=20)
    running.kill()
    wait_until(lambda: rabbitmq.count(source) == 20, "the messages to return")
    rabbitmq.create(target.name)
    forebay.run_until_idle()
    assert set(bodies_in(rabbitmq, target, 20)) == set(numbered(20))
    assert rabbitmq.count(source) == 0


def feed(forebay, name, bodies):
    forebay.write(f"in/{name}.jsonl", b"".join(body + b"\n" for body in bodies))


def test_messages_for_a_queue_deleted_in_mid_run_stay_pending(forebay, rabbitmq):
    queue = rabbitmq.create()
    configure(forebay, rabbitmq.connection(), "file:in", queue.target)
    feed(forebay, "a", numbered(5))
    running = forebay.start()
    forebay.wait_for("c", delivered=5)
    rabbitmq.delete(queue)
    feed(forebay, "b", numbered(5, 500))
    running.wait_for_log("no queue")
    forebay.wait_for("c", delivered=5, pending=495, dead_letters=0)
    rabbitmq.create(queue.name)
    assert bodies_in(rabbitmq, queue, 495) == numbered(5, 500)


def test_a_return_among_routed_messages_is_never_taken_for_a_success(forebay, rabbitmq):
    source, found, late = rabbitmq.create(), rabbitmq.create(), rabbitmq.create()
    exchange = unique("x")
    with rabbitmq.channel() as channel:
        channel.exchange_declare(exchange, "direct", durable=True, auto_delete=True)
        channel.queue_bind(found.name, exchange, "found")
    sent = [Message(b"%d" % n, "late" if n % 50 == 49 else "found") for n in range(200)]
    rabbitmq.publish(source, sent)
    target = {"address": "rabbitmq:routed", "exchange": exchange}
    configure(forebay, rabbitmq.connection(), source.source, target)
    forebay.start().wait_for_log("no queue for the routing key `late`")
    with rabbitmq.channel() as channel:
        channel.queue_bind(late.name, exchange, "late")
    forebay.wait_for("c", delivered=200)
    for queue, key in [(found, "found"), (late, "late")]:
        assert set(bodies_in(rabbitmq, queue)) == {each.body for each in sent if each.key == key}


def test_a_full_queue_holds_the_lane_back_and_loses_nothing(forebay, rabbitmq):
    queue = rabbitmq.create(arguments={"x-max-length": 10, "x-overflow": "reject-publish"})
    configure(forebay, rabbitmq.connection(), "file:in", queue.target)
    feed(forebay, "a", numbered(15))
    forebay.start().wait_for_log("queue is full")
    assert bodies_in(rabbitmq, queue, 15) == numbered(15)


def test_a_body_over_the_brokers_limit_is_a_dead_letter_and_the_next_flows(forebay, rabbitmq):
    queue = rabbitmq.create()
    connection = rabbitmq.connection() | {"max_message_size": "32MiB"}
    configure(forebay, connection, "file:in", queue.target)
    feed(forebay, "a", [b"x" * (17 << 20), b"next"])
    forebay.start()
    forebay.wait_for("c", delivered=1, dead_letters=1)
    assert bodies_in(rabbitmq, queue) == [b"next"]


def test_a_memory_alarm_is_waited_out_without_loss_or_duplicates(forebay, private_rabbitmq):
    queue = private_rabbitmq.create()
    configure(forebay, private_rabbitmq.connection(), "file:in", queue.target)
    private_rabbitmq.memory_alarm(True)
    feed(forebay, "a", numbered(300))
    forebay.start().wait_for_log("is blocking publishers")
    forebay.wait_for("c", delivered=0, pending=300)
    assert [notice["kind"] for notice in forebay.lane("c")["notices"]] == ["blocked"]
    private_rabbitmq.memory_alarm(False)
    forebay.wait_for("c", delivered=300)
    assert bodies_in(private_rabbitmq, queue) == numbered(300)
    assert forebay.lane("c")["notices"] == []


def test_a_run_until_idle_fails_on_a_broker_that_stays_blocked(forebay, private_rabbitmq):
    configure(forebay, private_rabbitmq.connection(), "file:in", private_rabbitmq.create().target)
    private_rabbitmq.memory_alarm(True)
    feed(forebay, "a", numbered(3))
    failed = forebay.cli("run", "--until-idle", "100ms", expect=1)
    assert "is blocking publishers" in failed.stderr.splitlines()[-1]


def check(forebay, expect):
    done = forebay.cli("check", "--connect", expect=expect)
    return done.stdout + done.stderr


def test_tls_needs_the_private_authority(forebay, rabbitmq):
    source, target = rabbitmq.create(), rabbitmq.create()
    rabbitmq.publish(source, numbered(3))
    connection = {"type": "rabbitmq", "url": rabbitmq.settings["TLS_URL"]}
    configure(forebay, connection, source.source, target.target)
    assert "UnknownIssuer" in check(forebay, expect=1)
    tls = {
        "ca_file": forebay.write("ca.pem", Path(rabbitmq.settings["CA_FILE"]).read_text()).name,
        "cert_file": rabbitmq.settings["CLIENT_CERT_FILE"],
        "key_file": rabbitmq.settings["CLIENT_KEY_FILE"],
    }
    configure(forebay, connection | {"tls": tls}, source.source, target.target)
    forebay.run_until_idle()
    assert bodies_in(rabbitmq, target) == numbered(3)


def test_check_neither_takes_nor_sends_a_message(forebay, rabbitmq):
    source, target = rabbitmq.create(), rabbitmq.create()
    rabbitmq.publish(source, [b"0"])
    configure(forebay, rabbitmq.connection(), source.source, target.target)
    check(forebay, expect=0)
    with rabbitmq.channel() as channel:
        assert not channel.basic_get(source.name)[0].redelivered
    assert rabbitmq.count(target) == 0


def test_a_refused_login_pauses_both_ends_and_never_shows_the_password(forebay, rabbitmq):
    source, target = rabbitmq.create(), rabbitmq.create()
    user, password = unique("user"), "not-for-the-log"
    url = f"amqp://{user}:{password}@{rabbitmq.url.split('@')[1]}"
    consumers = {
        "in": {"from": source.source, "to": [LAKE]},
        "out": {"from": "file:in", "to": [target.target]},
    }
    forebay.config(connections={"rabbitmq": {"type": "rabbitmq", "url": url}}, consumers=consumers)
    rabbitmq.publish(source, [b"0"])
    feed(forebay, "a", numbered(3))
    running = forebay.start()
    running.wait_for_log("refused the login")
    forebay.wait_for("out", pending=3, dead_letters=0)
    shown = json.dumps(forebay.status()) + check(forebay, expect=1)

    rabbitmq.ctl("add_user", user, password)
    rabbitmq.cleanup.callback(rabbitmq.ctl, "delete_user", user)
    rabbitmq.ctl("set_permissions", user, "^$", "^$", "^$")
    shown += check(forebay, expect=1)
    assert f"read access to queue '{source.name}'" in shown
    assert "write access to exchange 'amq.default'" in shown
    rabbitmq.ctl("set_permissions", user, "^$", "^amq.default$", f"^{source.name}$")
    forebay.wait_for("in", delivered=1)
    assert bodies_in(rabbitmq, target, 3) == numbered(3)
    assert password not in shown + running.log


def test_it_goes_on_with_the_next_host_when_one_is_down(forebay, rabbitmq):
    queue, first, second = rabbitmq.create(), rabbitmq.proxy(), rabbitmq.proxy()
    hosts = [f"127.0.0.1:{free_port()}", f"127.0.0.1:{second.port}"]
    consumer = {"from": queue.source, "to": ["changelog:lake"], "batch": {"ttl": "50ms"}}
    connection = rabbitmq.connection(first) | {"hosts": hosts}
    forebay.config(connections={"rabbitmq": connection}, consumers={"c": consumer})
    forebay.start()
    rabbitmq.publish(queue, ["a"])
    forebay.wait_for("c", delivered=1)
    first.refuse()
    rabbitmq.publish(queue, ["b"])
    forebay.wait_for("c", delivered=2)
    second.refuse()
    wait_until(lambda: hosts[0] in str(forebay.status()["consumers"]["c"]["source"]["error"]))

    forebay.config(connections={"rabbitmq": connection | {"hosts": ["amqp://u:hunter2@h"]}})
    refusal = forebay.cli("check", expect=2).stderr
    assert "this is not a host" in refusal and "hunter2" not in refusal
