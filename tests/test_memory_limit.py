"""A message that cannot fit `memory_limit` is a dead letter, and large ones that can all arrive."""

import gzip
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import fastavro
import pytest
from pyarrow import parquet

from testbed.feed import consume, deliver, feed, reasons
from testbed.inbox import Inbox

MIB = 1 << 20


def limit(forebay, size):
    config = forebay.dir / "forebay.toml"
    rest = [it for it in config.read_text().splitlines() if not it.startswith("memory_limit")]
    config.write_text("\n".join([f'memory_limit = "{size}"', *rest]))


def peak_bytes(forebay, running, lanes, dead_letters):
    """Stop the process once each lane has that many letters, and give the most that it held."""
    for index in range(lanes):
        forebay.wait_for("c", index, dead_letters=dead_letters, pending=0)
    status = Path(f"/proc/{running.pid}/status").read_text()
    running.stop()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10


def copies(expression):
    return [f"{expression} AS copy{number}" for number in range(24)]


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ({"id": 1, "text": "x" * (9 * MIB)}, {}),
        ({"id": 1, "list": [1] * (3 * MIB // 2)}, {}),
        ({"id": 1, "list": [1] * (3 * MIB // 4)}, {"where": "id > 0"}),
        ({"id": 1, "text": "x" * MIB}, {"select": ["id", *copies("text")]}),
        ({"id": 1, "text": "x" * MIB}, {"select": ["id", *copies("upper(text)")]}),
        (f"<r><id>1</id>{'<e/>' * 500_000}</r>", {"format": "xml"}),
    ],
    ids=["body", "rows", "shaped", "copied", "computed", "document"],
)
def test_what_cannot_fit_is_a_dead_letter_until_the_limit_is_raised(forebay, message, options):
    consume(forebay, "changelog:lake", **options)
    limit(forebay, "64MiB")
    after = "<r><id>2</id></r>" if "format" in options else {"id": 2}
    lane = deliver(forebay, [message, after])
    assert (lane["delivered"], lane["dead_letters"]) == (1, 1)
    assert "does not fit the `memory_limit` of 64MiB" in reasons(forebay)[0]

    limit(forebay, "1GiB")
    forebay.cli("dead-letters", "replay", "c")
    assert deliver(forebay)["delivered"] == 2
    assert forebay.rows("lake", "id::INT AS id") == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize(
    "options",
    [
        {"where": "len(items) > 0"},
        {"select": ["items", "items AS again"]},
        {
            "where": "len(items) > 0",
            "schema": {"columns": [{"name": "items", "type": "array<int>"}]},
        },
    ],
    ids=["where", "select", "declared"],
)
def test_a_shaped_message_is_not_charged_for_those_before_it(forebay, options):
    counts = range(50_000, 50_020)
    for count in counts:
        forebay.write(f"in/{count}", avro_list(count))
    consume(forebay, "changelog:lake", **{"from": "file:in"} | options, format="avro")
    limit(forebay, "64MiB")
    lane = deliver(forebay)
    assert (lane["delivered"], lane["dead_letters"]) == (20, 0)
    assert [it["n"] for it in forebay.rows("lake", "len(items) AS n")] == list(counts)


@pytest.mark.parametrize(
    "options",
    [
        {"where": "id < length(note)", "select": ["id"]},
        {"select": ["id", "length(note) AS n"]},
        {"select": ["id", "upper(note) AS a", "note AS b"]},
    ],
    ids=["where", "input", "output"],
)
def test_a_parent_field_counts_only_for_the_rows_of_its_own_message(forebay, options):
    consume(forebay, "changelog:lake", rows="items", **options)
    limit(forebay, "64MiB")
    items = [{"id": number} for number in range(100)]
    lane = deliver(forebay, [{"note": "x" * 10_000, "items": items}] * 40)
    assert (lane["delivered"], lane["dead_letters"]) == (40, 0)
    assert sorted(it["id"] for it in forebay.rows("lake", "id")) == sorted([*range(100)] * 40)


@pytest.mark.parametrize(
    ("count", "options", "length"),
    [
        (150, {}, 50_000),
        (
            150,
            {"schema": {"columns": [{"name": "note", "type": "string", "path": "$.note"}]}},
            50_000,
        ),
        (1000, {"mask": {"note": "hash"}, "mask_key": "a dummy key"}, 64),
    ],
    ids=["inferred", "declared", "masked"],
)
def test_a_parent_field_counts_as_what_it_takes_in_the_rows(forebay, count, options, length):
    consume(forebay, "changelog:lake", rows="items", **options)
    limit(forebay, "64MiB")
    items = [{"id": number} for number in range(count)]
    assert deliver(forebay, [{"note": "x" * 50_000, "items": items}])["dead_letters"] == 0
    assert forebay.rows("lake", "length(note::TEXT) AS n") == [{"n": length}] * count


def test_many_flat_rows_count_as_one_document(forebay):
    consume(forebay, "changelog:lake", rows="items", where="id < 0")
    limit(forebay, "64MiB")
    assert deliver(forebay, [{"items": [{"id": 1}] * 200_000}])["dead_letters"] == 1
    assert "`memory_limit` of 64MiB, of which it may take a third" in reasons(forebay)[0]


def test_what_a_mask_adds_counts_towards_the_document(forebay):
    consume(forebay, "changelog:lake", mask={"tags": "hash"}, mask_key="a dummy key")
    limit(forebay, "64MiB")
    assert deliver(forebay, [{"tags": ["x"] * 300_000}])["dead_letters"] == 1
    assert "`memory_limit` of 64MiB, of which it may take a third" in reasons(forebay)[0]


def test_a_table_too_wide_for_the_limit_is_written_whole_in_smaller_row_groups(forebay):
    consume(forebay, "changelog:lake")
    limit(forebay, "512MiB")
    rows = [{f"c{at}": f"{row} {at} " * 4000 for at in range(40)} for row in range(30)]
    assert deliver(forebay, rows)["delivered"] == 30
    assert forebay.rows("lake", ", ".join(rows[0])) == rows
    files = [parquet.read_metadata(it) for it in (forebay.dir / "lake").glob("*.parquet")]
    assert sum(it.num_row_groups for it in files) > len(files)


def test_a_reload_says_that_a_new_limit_needs_a_restart(forebay):
    consume(forebay, "changelog:lake")
    limit(forebay, "64MiB")
    forebay.start().wait_for_log("ready")
    assert "memory_limit" not in forebay.cli("reload").stdout
    limit(forebay, "1GiB")
    assert "the old one holds until Forebay restarts" in forebay.cli("reload").stdout


def avro_list(count):
    items = {"type": "array", "items": "int"}
    schema = {"type": "record", "name": "M", "fields": [{"name": "items", "type": items}]}
    container = io.BytesIO()
    fastavro.writer(container, schema, [{"items": [1] * count}])
    return container.getvalue()


def protobuf_list(count):
    # A packed field of 100 ones, again and again.
    return (b"\x0a\x64" + b"\x01" * 100) * (count // 100)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (avro_list, {"format": "avro"}),
        (protobuf_list, {"format": "protobuf", "protobuf": {"schema_file": "m.proto"}}),
    ],
    ids=["avro", "protobuf"],
)
def test_a_binary_record_counts_as_what_it_decodes_to(forebay, body, options):
    forebay.write("m.proto", 'syntax = "proto3"; message M { repeated int32 items = 1; }')
    forebay.write("in/1", body(600_000))
    forebay.write("in/2", body(100))
    consume(forebay, "changelog:lake", **{"from": "file:in"} | options)
    limit(forebay, "64MiB")
    lane = deliver(forebay)
    assert (lane["delivered"], lane["dead_letters"]) == (1, 1)
    assert "does not fit the `memory_limit` of 64MiB" in reasons(forebay)[0]

    limit(forebay, "1GiB")
    forebay.cli("dead-letters", "replay", "c")
    assert deliver(forebay)["delivered"] == 2
    assert sorted(it["n"] for it in forebay.rows("lake", "len(items) AS n")) == [100, 600_000]


def test_lanes_take_turns_with_large_messages_and_their_dead_letters(forebay):
    targets = [f"changelog:lake{number}" for number in range(3)]
    consume(forebay, *targets, dead_letters_to="changelog:dead")
    limit(forebay, "64MiB")
    feed(forebay, [{"id": n, "text": "x" * (7 * MIB)} for n in range(2)] + ["{" * (7 * MIB)])
    lanes = forebay.run_until_idle()["consumers"]["c"]["targets"]
    assert [(lane["delivered"], lane["forwarded"]) for lane in lanes] == [(2, 1)] * 3
    assert forebay.rows("lake2", "length(text) AS n") == [{"n": 7 * MIB}] * 2


def test_lanes_take_turns_with_large_dead_letters_that_are_replayed(forebay):
    lanes, size = 12, 16 * MIB
    consume(forebay, *[f"changelog:lake{number}" for number in range(lanes)])
    limit(forebay, "64MiB")
    feed(forebay, [{"text": "x" * size}])
    at_first = peak_bytes(forebay, forebay.start(), lanes, dead_letters=1)
    forebay.cli("dead-letters", "replay", "c")
    replayed = peak_bytes(forebay, forebay.start(), lanes, dead_letters=1)
    # Side by side, each lane would add a copy or more.
    assert replayed < at_first + lanes * size / 3


def test_lanes_hold_no_copy_each_of_a_large_message_stored_with_others(forebay, slow_disk):
    def store_together(*bodies):
        running = inbox.start()
        assert inbox.post(b"{}") == 202
        # What arrives during one sync is stored in one frame.
        slow_disk.stall()
        with ThreadPoolExecutor(3) as pool:
            replies = [pool.submit(inbox.post, b"{}")]
            slow_disk.wait_until_held()
            for body in bodies:
                replies.append(pool.submit(inbox.post, body))
                wait(replies, timeout=1)
            slow_disk.resume()
        assert {reply.result() for reply in replies} == {202}
        return running

    lanes, size = 12, 16 * MIB
    targets = [f"changelog:lake{number}" for number in range(lanes)]
    inbox = Inbox(forebay, to=targets, mode="payload", batch={"ttl": 0, "bytes": "1MiB"})
    limit(forebay, "64MiB")
    large = json.dumps({"text": "x" * size}).encode()
    alone = peak_bytes(forebay, store_together(large), lanes, dead_letters=1)
    mixed = peak_bytes(forebay, store_together(b"{}", large), lanes, dead_letters=2)
    assert mixed < alone + lanes * size / 3


def test_no_lane_hangs_in_waiting_for_small_messages_that_grow(forebay):
    for number in range(3):
        forebay.write(f"in/{number}", avro_list(200_000))
    targets = [f"changelog:lake{number}" for number in range(4)]
    consume(forebay, *targets, **{"from": "file:in"}, format="avro")
    limit(forebay, "64MiB")
    assert deliver(forebay)["delivered"] == 3
    for number in range(4):
        assert forebay.rows(f"lake{number}", "len(items) AS n") == [{"n": 200_000}] * 3


def test_a_compressed_body_counts_as_what_it_becomes(forebay, rabbitmq):
    queue = rabbitmq.create()
    bodies = [json.dumps({"text": "x" * (size * MIB)}).encode() for size in (7, 9)]
    rabbitmq.publish(queue, map(gzip.compress, bodies))
    connections = {"rabbitmq": rabbitmq.connection()}
    consume(
        forebay, "changelog:a", "changelog:b", connections=connections, **{"from": queue.source}
    )
    limit(forebay, "64MiB")
    lanes = forebay.run_until_idle()["consumers"]["c"]["targets"]
    assert [(lane["delivered"], lane["dead_letters"]) for lane in lanes] == [(1, 1)] * 2
    assert "`memory_limit`" in reasons(forebay)[0]
