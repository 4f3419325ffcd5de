"""Windows over a backlog: partitions and files that are read one after another, and outliers."""

import json
import signal
import time
from collections import Counter
from datetime import datetime

import pytest

from testbed import unique, wait_until
from testbed.feed import consume, deliver, feed
from testbed.waiting import PATIENCE_S

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000
#: 2025-03-01
START = 1_740_787_200_000
COLUMNS = [
    {"name": "ts", "type": "timestamp", "pattern": "epoch_ms"},
    {"name": "key", "type": "string"},
]
WINDOW = {"size": "10m", "by": ["key"], "aggregate": {"count": "count(*)"}}
SMALL_BATCHES = {"messages": 100, "ttl": 0}


def windowed(forebay, broker=None, source=None, watermark=None, **options):
    keys = {
        "schema": {"columns": COLUMNS},
        "watermark": {"column": "ts", "delay": "10m"} | (watermark or {}),
        "window": WINDOW,
    }
    if broker:
        keys["connections"] = {broker.type: broker.connection()}
    if source:
        keys["from"] = source
    consume(forebay, "file:out/windows.jsonl", **keys | options)


def rows(span_ms, step_ms, start=START):
    return [{"ts": start + at, "key": f"k{at // step_ms % 7}"} for at in range(0, span_ms, step_ms)]


def lines(some):
    return "".join(json.dumps(row) + "\n" for row in some)


def produce(producer, topic, some, partitions):
    """One partition after another, each with its share of the rows in order."""
    for share, partition in enumerate(partitions):
        bodies, stored = [json.dumps(row).encode() for row in some[share :: len(partitions)]], {}

        def note(error, record, stored=stored):
            stored[record.offset()] = error or record.value()

        for body in bodies:
            producer.produce(topic.name, body, partition=partition, on_delivery=note)
        assert producer.flush(PATIENCE_S) == 0
        is_in_order = [stored[offset] for offset in sorted(stored)] == bodies
        assert is_in_order, f"the test's own rows are missing or out of order in {partition=}"


def closed(some):
    """The windows that the newest row closes, as (start, key, count)."""
    size, watermark = 10 * MINUTE, max(row["ts"] for row in some) - 10 * MINUTE
    counts = Counter((row["ts"] // size * size, row["key"]) for row in some)
    return sorted((*it, count) for it, count in counts.items() if it[0] + size <= watermark)


def emitted(forebay):
    path = forebay.dir / "out/windows.jsonl"
    windows = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])

    def start_ms(window):
        return round(datetime.fromisoformat(window["window_start"]).timestamp() * 1000)

    return sorted((start_ms(window), window["key"], window["count"]) for window in windows)


def finish(forebay):
    return forebay.run_until_idle(idle="10ms")["consumers"]["c"]["targets"][0]


@pytest.mark.parametrize("service", ["kafka", "eventhubs"])
def test_a_days_backlog_on_24_partitions_gives_the_windows_of_one(request, new_forebay, service):
    broker, day = request.getfixturevalue(service), rows(DAY, SECOND)
    for partitions in [1, 24]:
        forebay, topic = new_forebay(), broker.create(partitions=partitions)
        produce(broker.producer(), topic, day, range(partitions))
        windowed(forebay, broker, topic.source)
        lane = finish(forebay)
        assert (lane["delivered"], lane["late_rows"]) == (len(day), 0)
        assert emitted(forebay) == closed(day)


def test_partitions_are_read_side_by_side_so_that_few_windows_wait(forebay, kafka):
    """Each row has its own key. All their windows take three times `max_state`."""
    topic, padding = kafka.create(partitions=24), "x" * 1000
    some = [{"ts": START + n * SECOND, "key": f"k{n}", "more": padding} for n in range(48_000)]
    # The Java client's size, and more than a live producer mostly fills.
    produce(kafka.producer({"batch.size": 16_384}), topic, some, range(24))
    windowed(forebay, kafka, topic.source, window=WINDOW | {"max_state": "512KiB"})
    assert finish(forebay)["late_rows"] == 0
    assert emitted(forebay) == closed(some)


def test_rows_that_were_overtaken_within_their_partition_are_late_and_kept(forebay, kafka):
    """A producer without idempotence writes this order when it sends its first batches again."""
    topic, some = kafka.create(), rows(2 * HOUR, 18 * SECOND)
    produce(kafka.producer(), topic, some[200:300] + some[:200] + some[300:], [0])
    windowed(forebay, kafka, topic.source, batch=SMALL_BATCHES)
    # The first batch ends at 1:29:42, which closes the windows up to 1:10.
    assert finish(forebay)["late_rows_kept"] == 200
    assert emitted(forebay) == closed(some[200:])


def test_a_backlog_that_waits_in_the_spool_gives_the_same_windows_through_kills(forebay, kafka):
    topic, some = kafka.create(partitions=12), rows(6 * HOUR, SECOND)
    produce(kafka.producer(), topic, some, range(12))
    windowed(forebay, kafka, topic.source, window=WINDOW | {"max_state": "1KiB"})
    running = forebay.start()
    assert forebay.wait_for("c", accepted=len(some), state="paused")["delivered"] < 100
    running.stop()

    # From here on only the spool knows how the partitions stood.
    forebay.write("empty", "")
    windowed(forebay, source="file:empty", batch=SMALL_BATCHES)
    for share in [0.1, 0.4, 0.93]:
        running = forebay.start()
        wait_until(lambda share=share: forebay.lane("c")["delivered"] >= share * len(some))
        running.kill()
    assert finish(forebay)["late_rows"] == 0
    assert emitted(forebay) == closed(some)


def test_a_backlog_that_grows_while_forebay_is_frozen_makes_no_row_late(forebay, kafka):
    topic, some = kafka.create(partitions=6), rows(6 * HOUR, 10 * SECOND)
    producer = kafka.producer()
    windowed(forebay, kafka, topic.source, batch=SMALL_BATCHES)
    running = forebay.start()
    produce(producer, topic, some[:6], range(6))
    forebay.wait_for("c", delivered=6)
    running.process.send_signal(signal.SIGSTOP)
    produce(producer, topic, some[6:], range(6))
    # What the brokers said of the partitions' ends is believed for three seconds.
    time.sleep(3)
    running.process.send_signal(signal.SIGCONT)
    assert forebay.wait_for("c", delivered=len(some))["late_rows"] == 0
    wait_until(lambda: emitted(forebay) == closed(some), "the windows")


def test_an_open_transaction_holds_the_watermark_and_its_marker_does_not(forebay, kafka):
    topic, some = kafka.create(partitions=2), rows(2 * HOUR, MINUTE)
    writer = kafka.producer({"transactional.id": unique()})
    # Or it looks the topic up only at its next periodic scan.
    writer.list_topics(topic.name, PATIENCE_S)
    writer.init_transactions(PATIENCE_S)
    writer.begin_transaction()
    produce(writer, topic, some[:60:2], [0])
    produce(kafka.producer(), topic, some[1:60:2] + some[60:], [1])
    windowed(forebay, kafka, topic.source)
    running = forebay.start()
    forebay.wait_for("c", delivered=90)
    wait_until(lambda: forebay.status()["consumers"]["c"]["source"]["state"] == "idle")
    assert emitted(forebay) == []
    running.stop()

    writer.commit_transaction(PATIENCE_S)
    assert finish(forebay)["late_rows"] == 0
    assert emitted(forebay) == closed(some)


def test_a_partition_of_dead_letters_holds_the_watermark_only_while_it_has_more(forebay, kafka):
    topic, some = kafka.create(partitions=3), rows(2 * HOUR, 10 * SECOND)
    producer = kafka.producer()
    produce(producer, topic, some, [0, 1])
    produce(producer, topic, [{"ts": "soon"}] * 300, [2])
    windowed(forebay, kafka, topic.source, batch=SMALL_BATCHES)
    lane = finish(forebay)
    assert (lane["dead_letters"], lane["late_rows"]) == (300, 0)
    assert emitted(forebay) == closed(some)


def write_files(forebay, some, count=3):
    for share in range(count):
        forebay.write(f"in/{share}.jsonl", lines(some[share::count]))


def test_files_that_cover_the_same_hours_make_no_row_late(forebay):
    write_files(forebay, some := rows(3 * HOUR, 10 * SECOND))
    windowed(forebay, source="file:in", batch=SMALL_BATCHES)
    assert finish(forebay)["late_rows"] == 0
    assert emitted(forebay) == closed(some)


def test_a_change_log_that_two_nodes_wrote_makes_no_row_late(forebay, new_forebay):
    some = rows(3 * HOUR, 10 * SECOND)
    for share in range(2):
        node = new_forebay()
        consume(node, f"changelog:{forebay.dir / 'log'}", mode="passthrough")
        deliver(node, some[share::2])
    windowed(forebay, source="changelog:log", batch=SMALL_BATCHES)
    assert finish(forebay)["late_rows"] == 0
    assert emitted(forebay) == closed(some)


def test_waiting_that_fills_the_state_names_the_way_to_stop_waiting(forebay):
    days = [rows(DAY, 5 * MINUTE, START + day * DAY) for day in range(3)]
    for number, day in enumerate(days):
        forebay.write(f"in/{number}.jsonl", lines(day))
    keys = {"source": "file:in", "batch": {"messages": 20, "ttl": 0}}
    keys["window"] = WINDOW | {"max_state": "32KiB"}
    windowed(forebay, **keys)
    running = forebay.start()
    assert "`wait_for_backlog = false`" in forebay.wait_for("c", state="paused")["error"]["message"]
    running.stop()
    windowed(forebay, watermark={"wait_for_backlog": False}, **keys)
    assert finish(forebay)["late_rows"] == 0
    assert emitted(forebay) == closed([row for day in days for row in day])


def test_idle_closes_nothing_while_the_source_cannot_be_reached(forebay, rabbitmq):
    queue, proxy = rabbitmq.create(), rabbitmq.proxy()
    message = json.dumps({"ts": START, "key": "a"})
    rabbitmq.publish(queue, [message])
    windowed(forebay, rabbitmq, queue.source)
    assert forebay.run_until_idle()["consumers"]["c"]["targets"][0]["open_windows"] == 1

    rabbitmq.publish(queue, [message])
    proxy.refuse()
    connections = {rabbitmq.type: rabbitmq.connection(via=proxy)}
    windowed(forebay, None, queue.source, {"idle": "1s"}, connections=connections)
    forebay.start().wait_for_log("not listening")
    # Twice `idle`. Too little can only hide a fault.
    time.sleep(2)
    proxy.thaw()
    assert forebay.wait_for("c", delivered=2, open_windows=0)["late_rows"] == 0
    assert emitted(forebay) == [(START, "a", 2)]


def test_by_default_a_row_from_next_year_is_alone_late(forebay):
    some = rows(3 * HOUR, 10 * SECOND)
    outlier = {"ts": round(time.time() * 1000) + 366 * DAY, "key": "outlier"}
    windowed(forebay, batch=SMALL_BATCHES)
    assert deliver(forebay, [some[0], outlier, *some[1:]])["late_rows"] == 1
    (late,) = forebay.json("late-rows", "list", "c")["late_rows"]
    assert (late["row"]["key"], "future" in late["reason"]) == ("outlier", True)
    assert emitted(forebay) == closed(some)


@pytest.mark.parametrize("place", [0, 150, 199], ids=["first", "inside_a_batch", "ending_a_batch"])
def test_an_old_row_that_is_far_ahead_of_its_neighbours_makes_none_late(forebay, place):
    some, outlier = rows(3 * HOUR, 10 * SECOND), {"ts": START + 200 * DAY, "key": "outlier"}
    windowed(forebay, batch=SMALL_BATCHES)
    assert deliver(forebay, [*some[:place], outlier, *some[place:]])["late_rows"] == 0
    assert emitted(forebay) == closed(some)
    deliver(forebay, [{"ts": START + 201 * DAY}])
    assert emitted(forebay)[-1] == (outlier["ts"], "outlier", 1)


def test_a_wrong_date_that_ends_one_file_makes_no_row_of_the_next_late(forebay):
    some, outlier = rows(3 * HOUR, 10 * SECOND), {"ts": START + 200 * DAY, "key": "outlier"}
    windowed(forebay, batch=SMALL_BATCHES)
    deliver(forebay, [*some[:150], outlier])
    assert deliver(forebay, some[150:])["late_rows"] == 0
    assert emitted(forebay) == closed(some)


def test_a_backlog_with_more_keys_than_the_state_can_hold_goes_in_smaller_batches(forebay):
    """Each key is in ten windows, and about 70 seconds of them are open at any time."""
    count, late = 30_000, {"ts": START - DAY, "key": "late"}
    window = {"size": "1m", "slide": "6s", "by": ["key"], "aggregate": {"count": "count(*)"}}
    keys = {"schema": {"columns": COLUMNS}, "watermark": {"column": "ts", "delay": "10s"}}
    consume(forebay, "changelog:lake", window=window | {"max_state": "1MiB"}, **keys)
    deliver(forebay, [{"ts": START, "key": "first"}])
    some = [{"ts": START + 100 * number, "key": f"k{number}"} for number in range(count)]
    # Attempts that fail must leave no trace, in the windows or among the late rows.
    for place in range(0, count, 1000):
        some.insert(place, late)
    feed(forebay, [*some, {"ts": START + HOUR}])
    lane = finish(forebay)
    assert (lane["error"], lane["late_rows"], lane["late_rows_kept"]) == (None, 30, 30)
    counts = Counter(window["count"] for window in forebay.rows("lake", "count"))
    assert counts == {1: 10 * (count + 1)}
