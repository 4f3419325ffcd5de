"""RabbitMQ's streams as a source, on the real broker."""

import os

import pytest

from testbed import wait_until

STREAM = {"x-queue-type": "stream"}
#: Retention deletes whole segments, when a new one is started.
SHORT = STREAM | {"x-max-length-bytes": 40_000, "x-stream-max-segment-size-bytes": 10_000}


@pytest.fixture
def stream(rabbitmq):
    return rabbitmq.create(arguments=STREAM)


def configure(forebay, rabbitmq, source, to="changelog:lake", **keys):
    consumer = {"from": source, "to": [to], "batch": {"ttl": "200ms"}, **keys}
    forebay.config(connections={"rabbitmq": rabbitmq.connection()}, consumers={"c": consumer})


def captured(forebay):
    return [row["body"] for row in forebay.rows("lake")]


def numbered(*span):
    return [b"%d" % number for number in range(*span)]


def notices(forebay):
    return {it["kind"]: it["message"] for it in forebay.status()["consumers"]["c"]["notices"]}


def first_message(rabbitmq, stream):
    """Its offset and its body."""
    with rabbitmq.channel() as channel:
        channel.basic_qos(prefetch_count=1)
        deliveries = channel.consume(stream.name, arguments={"x-stream-offset": "first"})
        _, properties, body = next(deliveries)
        return properties.headers["x-stream-offset"], body


@pytest.mark.parametrize("max_in_flight", [1, 10_000])
def test_it_starts_at_the_first_message_and_reads_what_came_while_it_was_stopped(
    forebay, rabbitmq, stream, max_in_flight
):
    configure(forebay, rabbitmq, {"address": stream.source, "max_in_flight": max_in_flight})
    for start in (0, 20, 40):
        rabbitmq.publish(stream, numbered(start, start + 20))
        forebay.run_until_idle()
        assert captured(forebay) == numbered(start + 20)
    assert forebay.run_until_idle()["consumers"]["c"]["received"] == 60
    assert notices(forebay) == {}


def test_kills_lose_and_repeat_nothing(forebay, rabbitmq, stream):
    configure(forebay, rabbitmq, stream.source)
    sent = []

    def publish(_):
        for _ in range(3):
            bodies = numbered(len(sent), len(sent) + 100)
            rabbitmq.publish(stream, bodies)
            sent.extend(bodies)

    forebay.kill_repeatedly(publish, times=6)
    forebay.run_until_idle()
    assert captured(forebay) == sent


@pytest.mark.parametrize("again", [numbered(100, 130), numbered(5)], ids=["longer", "shorter"])
def test_a_stream_that_is_made_again_is_read_from_its_start(forebay, rabbitmq, stream, again):
    configure(forebay, rabbitmq, stream.source)
    rabbitmq.publish(stream, numbered(20))
    forebay.run_until_idle()
    rabbitmq.delete(stream)
    rabbitmq.publish(rabbitmq.create(stream.name, arguments=STREAM), again)
    forebay.run_until_idle()
    assert captured(forebay) == numbered(20) + again
    assert "was made again" in notices(forebay)["new_stream"]

    rabbitmq.publish(stream, [b"last"])
    forebay.run_until_idle()
    assert captured(forebay) == [*numbered(20), *again, b"last"]


def test_the_holes_in_a_streams_offsets_are_no_gap(forebay, rabbitmq):
    """The broker starts each segment with a record of its own, which takes an offset."""
    stream = rabbitmq.create(arguments=STREAM | {"x-stream-max-segment-size-bytes": 1 << 20})
    configure(forebay, rabbitmq, stream.source)
    bodies = [body.ljust(1 << 20) for body in numbered(8)]
    for some in bodies[:4], bodies[4:]:
        for body in some:
            rabbitmq.publish(stream, [body])
        forebay.run_until_idle()
    assert (captured(forebay), notices(forebay)) == (bodies, {})
    last_offset = forebay.rows("lake", "headers")[-1]["headers"][0]["value"]
    assert int(last_offset) > 7


def overrun(rabbitmq, stream, past):
    """Publish until retention has deleted the offset `past`. Returns the bodies."""
    bodies = []

    def has_passed():
        for _ in range(4):
            bodies.append(os.urandom(11_000))
            rabbitmq.publish(stream, bodies[-1:])
        return first_message(rabbitmq, stream)[0] > past

    wait_until(has_passed, "retention")
    return bodies


def test_retention_that_passes_the_position_halts_until_the_gap_is_accepted(forebay, rabbitmq):
    stream = rabbitmq.create(arguments=SHORT)
    configure(forebay, rabbitmq, stream.source)
    rabbitmq.publish(stream, numbered(3))
    forebay.run_until_idle()
    later = overrun(rabbitmq, stream, past=5)
    running = forebay.start()
    running.wait_for_log("has a gap: retention deleted offsets 3 to ")
    assert forebay.status()["consumers"]["c"]["source"]["error"]["needs_action"]
    running.stop()
    assert captured(forebay) == numbered(3)

    configure(forebay, rabbitmq, {"address": stream.source, "on_gap": "skip"})
    forebay.run_until_idle()
    kept = later[later.index(first_message(rabbitmq, stream)[1]) :]
    assert captured(forebay) == numbered(3) + kept
    assert "offsets 3 to " in notices(forebay)["gap"]


def test_retention_that_overtakes_a_connected_reader_is_a_gap_too(forebay, slow_disk, rabbitmq):
    stream = rabbitmq.create(arguments=SHORT)
    configure(forebay, rabbitmq, {"address": stream.source, "max_in_flight": 1})
    rabbitmq.publish(stream, [b"0"])
    running = forebay.start()
    forebay.wait_for("c", delivered=1)
    slow_disk.stall()
    overrun(rabbitmq, stream, past=10)
    slow_disk.resume()
    running.wait_for_log("has a gap")


def test_offsets_are_the_streams_own_when_messages_came_from_another(forebay, rabbitmq, stream):
    copy = rabbitmq.create(arguments=STREAM)
    rabbitmq.publish(copy, numbered(100, 110))
    rabbitmq.publish(stream, numbered(5))
    consumers = {
        "copy": {"from": stream.source, "to": [copy.target]},
        "c": {"from": copy.source, "to": ["changelog:lake"]},
    }
    forebay.config(connections={"rabbitmq": rabbitmq.connection()}, consumers=consumers)
    forebay.run_until_idle()
    rabbitmq.publish(stream, numbered(5, 8))
    forebay.run_until_idle()
    assert captured(forebay) == numbered(100, 110) + numbered(8)


def test_check_finds_the_guarantee_and_a_peek_needs_no_leave(forebay, rabbitmq, stream):
    rabbitmq.publish(stream, [b'{"city": "Bonn"}'])
    configure(forebay, rabbitmq, stream.source, mode="payload")
    [lane] = forebay.json("check", "--connect")["consumers"]["c"]["targets"]
    assert lane["guarantee"] == "exactly once"
    assert "Bonn" in forebay.cli("preview", "c").stdout

    configure(forebay, rabbitmq, rabbitmq.create(quorum=True).source)
    [lane] = forebay.json("check", "--connect")["consumers"]["c"]["targets"]
    assert lane["guarantee"] == "at least once"


def test_a_stream_that_was_made_again_and_trimmed_has_a_gap(forebay, rabbitmq, stream):
    configure(forebay, rabbitmq, stream.source)
    rabbitmq.publish(stream, numbered(20))
    forebay.run_until_idle()
    with rabbitmq.channel() as channel:
        channel.queue_delete(stream.name)
        channel.queue_declare(stream.name, durable=True, arguments=SHORT)
    overrun(rabbitmq, stream, past=1)
    forebay.start().wait_for_log("has a gap: retention deleted offsets 0 to ")


def test_retention_that_ends_at_the_last_message_read_is_no_gap(forebay, rabbitmq):
    stream = rabbitmq.create(arguments=SHORT)
    configure(forebay, rabbitmq, stream.source)
    bodies = [os.urandom(50_000), b"in the next segment"]
    rabbitmq.publish(stream, bodies[:1])
    forebay.run_until_idle()
    rabbitmq.publish(stream, bodies[1:])
    wait_until(lambda: first_message(rabbitmq, stream) == (2, bodies[1]), "retention")
    forebay.run_until_idle()
    assert captured(forebay) == bodies


@pytest.fixture(params=["rabbitmq", "amqp_rabbitmq"])
def reader(request, forebay):
    """A stream, and a function that has Forebay read it over either version of AMQP."""
    broker = request.getfixturevalue(request.param)
    stream = broker.create(arguments=STREAM)

    def read(watchdog="60s", **options):
        source = {"address": stream.source, **options}
        consumer = {"from": source, "to": ["changelog:lake"], "batch": {"ttl": "200ms"}}
        consumers = {"c": consumer | {"watchdog": watchdog}}
        forebay.config(connections={broker.type: broker.connection()}, consumers=consumers)
        return forebay.start()

    return stream, read


def assert_halts(forebay, running, text):
    running.wait_for_log(text)
    assert "compressed sub-batches" in running.log
    assert forebay.status()["consumers"]["c"]["source"]["error"]["needs_action"]


def test_compressed_messages_between_others_halt_the_source(forebay, rabbitmq, reader):
    stream, read = reader
    rabbitmq.append(stream, "0", ["1", "2"], "3")
    for _ in range(2):
        running = read()
        assert_halts(forebay, running, "sent nothing for offsets 1 to 2")
        forebay.wait_for("c", accepted=1, delivered=1)
        running.stop()
    assert captured(forebay) == [b"0"]


def test_compressed_messages_that_nothing_follows_halt_the_source(forebay, rabbitmq, reader):
    stream, read = reader
    running = read(watchdog="1s")
    running.wait_for_log("listening to")
    rabbitmq.append(stream, "0", ["1"])
    assert_halts(forebay, running, "does not send its newest messages")
    assert captured(forebay) == [b"0"]


def test_compressed_messages_before_the_first_halt_a_new_consumer(forebay, rabbitmq, reader):
    stream, read = reader
    rabbitmq.append(stream, ["0", "1", "2"], "3", "4")
    running = read()
    assert_halts(forebay, running, "holds 5 offsets, but sends nothing before offset 3")
    running.stop()
    read(on_gap="skip")
    forebay.wait_for("c", delivered=2)
    assert captured(forebay) == [b"3", b"4"]


def test_offsets_that_other_consumers_store_can_be_skipped(forebay, rabbitmq, reader):
    stream, read = reader
    rabbitmq.append(stream, "0", None, None, "1", None, None, None)
    wait_until(lambda: rabbitmq.count(stream) == 7, "the broker's count")
    read(on_hidden_offsets="skip")
    forebay.wait_for("c", delivered=2)
    assert (captured(forebay), notices(forebay)) == ([b"0", b"1"], {})


def test_a_new_consumer_starts_where_retention_has_left_the_stream(forebay, rabbitmq):
    stream = rabbitmq.create(arguments=SHORT)
    bodies = overrun(rabbitmq, stream, past=5)
    configure(forebay, rabbitmq, stream.source)
    forebay.start()
    kept = bodies[bodies.index(first_message(rabbitmq, stream)[1]) :]
    forebay.wait_for("c", delivered=len(kept))
    assert captured(forebay) == kept
