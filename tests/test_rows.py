"""JSON from a file, through the spool, to Parquet that DuckDB and pyarrow read."""

import base64
import json
import re
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from testbed import query_changelog
from testbed.feed import consume, deliver, reasons
from testbed.values import OURS, differences, exact_json

PATH_STEP = re.compile(r"\.(\w+)|\[(\d+)\]|\['((?:[^'\\]|\\.)*)'\]")


def leaves(value, path=()):
    """Every scalar by its path. A float is its shortest digits, and true is not 1."""
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {at: leaf for key, part in parts for at, leaf in leaves(part, (*path, key)).items()}
    if isinstance(value, float):
        value = Decimal(repr(value))
    return {} if value is None else {path: (isinstance(value, bool), value)}


def kept(row):
    """Every scalar that a row holds, in its columns or in `_rescued`."""
    found = leaves({name: value for name, value in row.items() if name not in OURS})
    for path, value in exact_json(row["_rescued"] or "{}").items():
        steps = (int(index) if index else a or b for a, index, b in PATH_STEP.findall(path))
        rescued = leaves(value, tuple(steps))
        assert not rescued.keys() & found.keys(), f"{path} is in a column too"
        found |= rescued
    return found


def documents(path):
    text = path.read_text()
    return [exact_json(it) for it in (text.splitlines() if path.suffix == ".jsonl" else [text])]


def facts_of(shared_data, *folders):
    facts = json.loads((shared_data / "facts.json").read_text())["files"]
    return {name: fact for name, fact in facts.items() if name.startswith(folders)}


def land(forebay, sources):
    """Run a consumer for each name's file and options, into a change log of that name."""
    consumers = {
        name: {"from": f"file:{path}", "mode": "payload", "to": [f"changelog:{name}"]} | options
        for name, (path, options) in sources.items()
    }
    forebay.config(consumers=consumers)
    status = forebay.run_until_idle(idle="200ms")["consumers"]
    lanes = {name: consumer["targets"][0] for name, consumer in status.items()}
    assert not any(lane["dead_letters"] or lane["pending"] for lane in lanes.values())
    return lanes


def test_every_shared_json_file_gives_its_counts_and_values(forebay, shared_data):
    files = facts_of(shared_data, "webhooks/", "cloudevents/", "cdc/")
    names = {f"c{number}": name for number, name in enumerate(files)}
    lanes = land(forebay, {c: (shared_data / name, {}) for c, name in names.items()})
    assert len(lanes) == 27
    for consumer, name in names.items():
        rows, fact = forebay.rows(consumer), files[name]
        for row, message in zip(rows, documents(shared_data / name), strict=True):
            # `_rescued` has placeholders, and the digits that a double rounds.
            rescued = exact_json(row["_rescued"] or "{}")
            places = {it.split(": ")[0] for it in differences(row, message)}
            assert places == rescued.keys(), name
        if name.startswith("cdc/flink-cdc"):
            events = {key: rows[0][key].get("payload", rows[0][key]) for key in fact["ops"]}
            assert {key: event["op"] for key, event in events.items()} == fact["ops"]
            continue
        assert len(rows) == lanes[consumer]["rows"] == fact["records"], name
        if "ops" in fact:
            assert Counter(row.get("payload", row)["op"] for row in rows) == fact["ops"]
        if fact.get("paths_with_mixed_types") == {}:
            assert lanes[consumer]["rescued"] == 0, name


def test_row_paths_give_the_known_counts_and_sums(forebay, shared_data):
    files = facts_of(shared_data, "webhooks/push", "webhooks/workflow_job", "avro/apache-avro/w")
    push, job = files["webhooks/push.jsonl"], files["webhooks/workflow_job.jsonl"]
    weather = "avro/apache-avro/weather.json"
    lanes = land(
        forebay,
        {
            "commits": (shared_data / "webhooks/push.jsonl", {"rows": f"$.{push['row_path']}[*]"}),
            "steps": (shared_data / "webhooks/workflow_job.jsonl", {"rows": job["row_path"]}),
            "weather": (shared_data / weather, {}),
        },
    )
    commits = forebay.rows("commits")
    assert (len(commits), lanes["commits"]["delivered"]) == (push["row_count"], push["records"])
    assert len({row["_seq"] for row in commits}) == push["records"] - push["messages_with_no_rows"]

    steps = forebay.rows("steps", "workflow_job_id, action, name")
    assert len(steps) == job["row_count"]
    assert [tuple(row.values()) for row in steps] == [
        (event["workflow_job"]["id"], event["action"], step["name"])
        for event in documents(shared_data / "webhooks/workflow_job.jsonl")
        for step in event["workflow_job"]["steps"]
    ]
    [total] = query_changelog(forebay.dir / "weather", "SELECT count(*) n, sum(temp) t FROM log")
    assert total == {"n": files[weather]["records"], "t": files[weather]["temp_sum"]}


def test_every_document_that_a_json_parser_must_accept_keeps_its_values(forebay, shared_data):
    cases = json.loads((shared_data / "json/must_accept.json").read_text())
    bodies = {name: base64.b64decode(cases[name]) for name in sorted(cases)}
    for name, body in bodies.items():
        forebay.write(f"in/{name}", body)
    lanes = land(forebay, {"all": ("in", {})})
    assert lanes["all"]["delivered"] == len(bodies) == 95

    def parse(text):
        # As lists of pairs, objects keep the values of repeated keys.
        return json.loads(
            text,
            parse_float=Decimal,
            object_pairs_hook=lambda it: dict(enumerate(v for _, v in it)),
        )

    expected = []
    for document in map(parse, bodies.values()):
        expected += document if isinstance(document, list) else [document]
    [file] = (forebay.dir / "all").glob("*.parquet")
    is_json = {it.name: it.metadata == {b"forebay.type": b"json"} for it in pq.read_schema(file)}
    for row, document in zip(forebay.rows("all"), expected, strict=True):
        values = {name: value for name, value in row.items() if value is not None}
        held = [
            parse(value) if is_json[name] else value
            for name, value in values.items()
            if name not in OURS - {"_rescued"}
        ]
        assert Counter(leaves(held).values()) == Counter(leaves(document).values())


def test_large_numbers_reach_parquet_and_a_file_with_every_digit(forebay):
    message = '{"id":9007199254740993,"u":18446744073709551615,"amt":12345678901234567.89}'
    types = {"id": "bigint", "u": "decimal(20,0)", "amt": "decimal(19,2)"}
    columns = [{"name": name, "type": kind} for name, kind in types.items()]
    consume(forebay, "changelog:lake", "file:out.jsonl", schema={"columns": columns})
    assert deliver(forebay, [message, '{"id":1.5}'])["dead_letters"] == 1
    assert forebay.rows("lake", "id, u, amt") == [exact_json(message)]
    assert (forebay.dir / "out.jsonl").read_text() == message + "\n"
    assert "column `id`: 1.5" in reasons(forebay)[0]


def test_nulls_and_empty_values_take_the_stored_types_across_restarts(forebay):
    consume(forebay, "changelog:lake")
    empty = {"id": 1, "city": None, "opts": {}, "tags": []}
    for message in [empty, {"id": 2, "city": "Pune", "opts": {"a": 1}, "tags": ["x"]}, empty]:
        deliver(forebay, [message])
    _, full, emptied = map(pq.read_schema, sorted((forebay.dir / "lake").rglob("*.parquet")))
    assert emptied == full
    assert emptied.field("city").type == pa.string()
    assert [list(row.values()) for row in forebay.rows("lake", "city, opts, tags")] == [
        [None, {"a": None}, []],
        ["Pune", {"a": 1}, ["x"]],
        [None, {"a": None}, []],
    ]


def test_a_new_field_late_in_a_large_batch_is_in_the_same_file(forebay):
    consume(forebay, "changelog:lake", batch={"ttl": "1h"})
    messages = [{"n": n, "text": "x" * 10_000} for n in range(500)] + [{"n": 0.5, "late": True}]
    assert deliver(forebay, messages)["rescued"] == 0
    [file] = (forebay.dir / "lake").rglob("*.parquet")
    table = pq.read_table(file)
    assert table["n"].to_pylist() == [message["n"] for message in messages]
    assert table["late"].null_count == 500


def test_the_deepest_and_widest_documents_still_read_as_a_table(forebay):
    deep = '{"a":[' * 64 + "1" + "]}" * 64
    wide = json.dumps({f"k{number}": number for number in range(4100)})
    consume(forebay, "changelog:lake")
    lane = deliver(forebay, [deep, wide, f"[{deep}]"])
    assert (lane["rows"], lane["rescued"], lane["dead_letters"]) == (2, 101, 1)
    [file] = (forebay.dir / "lake").rglob("*.parquet")
    assert kept(pq.read_table(file).to_pylist()[1]) == leaves(json.loads(wide))
    assert forebay.rows("lake", "k3998")[1] == {"k3998": 3998}
    assert "deeper than 128" in reasons(forebay)[0]


def test_far_dates_are_microseconds_in_utc_whatever_the_hosts_zone(forebay):
    forebay.env["TZ"] = "Asia/Tokyo"
    consume(forebay, "changelog:lake", schema={"columns": [{"name": "at", "type": "timestamp"}]})
    times = ["9999-12-31T23:59:59Z", "0001-01-01T00:00:00Z", "2025-03-30T02:30:00"]
    deliver(forebay, [{"at": time} for time in times])
    [file] = (forebay.dir / "lake").rglob("*.parquet")
    column = pq.read_table(file)["at"]
    assert column.type == pa.timestamp("us", "UTC")
    assert column.to_pylist() == [datetime.fromisoformat(it).replace(tzinfo=UTC) for it in times]


def test_the_log_warns_once_of_a_field_whose_values_are_rescued(forebay):
    consume(forebay, "changelog:lake", batch={"messages": 1, "ttl": "1h"})
    forebay.write("in.jsonl", '{"price":1}\n{"price":"n/a"}\n{"price":"-"}\n')
    assert forebay.cli("run", "--until-idle", "200ms").stderr.count("$.price") == 1


@pytest.mark.parametrize(("field", "warnings"), [("cost", 1), ("Price", 0)])
def test_the_log_warns_once_when_a_schema_matches_no_field(forebay, field, warnings):
    schema = {"columns": [{"name": "price", "type": "bigint"}]}
    consume(forebay, "changelog:lake", schema=schema, batch={"messages": 1, "ttl": "1h"})
    forebay.write("in.jsonl", f'{{"{field}":1}}\n{{"other":2}}\n')
    log = forebay.cli("run", "--until-idle", "200ms").stderr
    assert log.count("every column of the schema is null") == warnings
    assert len(forebay.rows("lake", "price")) == 2


def test_each_mode_gives_its_own_columns_from_the_same_messages(forebay):
    targets = [{"address": f"changelog:{it}", "mode": it} for it in ("passthrough", "message")]
    consume(forebay, "changelog:payload", *targets, metadata=["source"])
    deliver(forebay, ['{"a":1}'])
    assert forebay.rows("payload", "a, _source") == [{"a": 1, "_source": "file:in.jsonl"}]
    assert forebay.rows("message", "payload, headers") == [{"payload": '{"a":1}', "headers": {}}]
    assert forebay.rows("passthrough", "body, key") == [{"body": b'{"a":1}', "key": None}]
