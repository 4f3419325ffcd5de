"""Avro written by fastavro, through the binary, and read back from Parquet."""

import io
import json
import re
import struct
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import fastavro
import pytest
from fastavro.schema import fingerprint, to_parsing_canonical_form

from testbed.feed import reasons
from testbed.parquet import payload_rows
from testbed.waiting import wait_until

CODECS = ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"]
FINGERPRINT = "rabin_fingerprint_le_hex"


def record(name, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "shop", "fields": listed}


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


ORDER = record(
    "Order",
    id="long",
    note=["null", "string"],
    total=["null", logical("bytes", "decimal", precision=9, scale=2)],
    at=logical("long", "timestamp-micros"),
    day=logical("int", "date"),
    raw="bytes",
    lines={"type": "array", "items": record("Line", sku="string", price="double")},
    tags={"type": "map", "values": "int"},
    state={"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]},
)
ORDERS = [
    {
        "id": 2**63 - 1,
        "note": "é😀",
        "total": Decimal("-1.23"),
        "at": datetime(9999, 12, 31, 23, 59, 59, 999999, UTC),
        "day": date(1, 1, 1),
        "raw": b"\x00\xff",
        "lines": [{"sku": "a", "price": 0.1}, {"sku": "", "price": -1e300}],
        "tags": {"x": 1},
        "state": "PAID",
    },
    {
        "id": -98,
        "note": None,
        "total": None,
        "at": datetime(1, 1, 1, tzinfo=UTC),
        "day": date(2024, 2, 29),
        "raw": b"",
        "lines": [],
        "tags": {},
        "state": "NEW",
    },
]


def datum(schema, value):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, value)
    return out.getvalue()


def container(schema, values, codec="null"):
    out = io.BytesIO()
    fastavro.writer(out, schema, values, codec=codec, sync_interval=1)
    return out.getvalue()


def confluent(schema_id, body):
    return b"\0" + schema_id.to_bytes(4) + body


def single_object(schema, value):
    print_hex = fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO")
    return b"\xc3\x01" + bytes.fromhex(print_hex) + datum(schema, value)


def as_json(schema, value):
    out = io.StringIO()
    fastavro.json_writer(out, schema, [value])
    return out.getvalue().encode()


def consumer(source, lake, **options):
    to = [f"changelog:lake/{lake}"]
    return {"from": source, "mode": "payload", "format": "avro", "to": to, **options}


def write_messages(forebay, bodies, folder="in"):
    for number, body in enumerate(bodies):
        forebay.write(f"{folder}/{number:03}", body)


def read_rows(forebay, lake):
    return payload_rows(forebay.dir / "lake" / lake)


def comparable(value):
    """What fastavro read, in the form that the documentation gives for its column."""
    if isinstance(value, dict):
        return {key: comparable(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [comparable(inner) for inner in value]
    if isinstance(value, UUID):
        return str(value)
    return "NaN" if value != value else value


def expected_column(kind, value):
    """For the logical types that fastavro leaves as they are, or that become text."""
    kind = next(it for it in kind if it != "null") if isinstance(kind, list) else kind
    name = kind.get("logicalType") if isinstance(kind, dict) else None
    if name == "duration":
        parts = ["months", "days", "milliseconds"]
        return dict(zip(parts, struct.unpack("<3I", value), strict=True))
    if name in ["timestamp-nanos", "local-timestamp-nanos"]:
        moment = datetime.fromtimestamp(value // 1000 / 1e6, UTC)
        return moment.replace(tzinfo=None) if name.startswith("local") else moment
    if name == "decimal" and kind["precision"] > 38:
        return f"{value:f}"
    return comparable(value)


def test_public_containers_give_their_known_counts_sums_and_values(
    forebay, shared_data, monkeypatch
):
    # fastavro would turn months into 30 days each.
    monkeypatch.delitem(fastavro.read.LOGICAL_READERS, "fixed-duration")
    facts = json.loads((shared_data / "facts.json").read_text())["files"]
    paths = {re.sub(r"\W", "_", path.name): path for path in shared_data.glob("avro/**/*.avro")}
    assert len(paths) == sum(fact["format"] == "avro container" for fact in facts.values()) > 0
    forebay.config(consumers={name: consumer(f"file:{paths[name]}", name) for name in paths})
    forebay.run_until_idle()

    for name, path in paths.items():
        fact, rows = facts[str(path.relative_to(shared_data))], read_rows(forebay, name)
        assert len(rows) == fact["records"], name
        assert list(rows[0]) == fact["fields"], name
        sums = fact.get("decimal_sum", {"temp": fact["temp_sum"]} if "temp_sum" in fact else {})
        for column, total in sums.items():
            assert sum(Decimal(row[column]) for row in rows) == Decimal(total), name
        with path.open("rb") as file:
            reader = fastavro.reader(file)
            kinds = {field["name"]: field["type"] for field in reader.writer_schema["fields"]}
            expected = [{key: expected_column(kinds[key], it[key]) for key in it} for it in reader]
        assert comparable(rows) == expected, name


def test_public_schemas_read_their_single_object_and_json_messages(forebay, shared_data):
    folder = shared_data / "avro/apache-avro"
    facts = json.loads((shared_data / "facts.json").read_text())["files"]
    weather = (folder / "weather.json").read_text()
    forebay.write("weather.jsonl", weather)
    interop = json.loads((folder / "interop.avsc").read_text())
    value = {
        **dict.fromkeys(["intField", "longField", "floatField", "doubleField"], 2),
        **{"stringField": "s", "boolField": True, "bytesField": b"b", "nullField": None},
        **{"arrayField": [0.5], "mapField": {"k": {"label": "l"}}, "enumField": "C"},
        **{"fixedField": b"f" * 16, "unionField": 1.5},
        "recordField": {"label": "a", "children": [{"label": "b", "children": []}]},
    }
    prefix = b"\xc3\x01" + bytes.fromhex(facts["avro/apache-avro/interop.avsc"][FINGERPRINT])
    forebay.write("interop.bin", prefix + datum(interop, value))
    sources = {
        "single": (folder / "messageV1/test_message.bin", "messageV1/test_schema.avsc"),
        "weather": ("weather.jsonl", "weather.avsc"),
        "interop": ("interop.bin", "interop.avsc"),
    }
    forebay.config(
        consumers={
            name: consumer(f"file:{source}", name, avro={"schema_file": str(folder / schema)})
            for name, (source, schema) in sources.items()
        }
    )
    forebay.run_until_idle()

    message = facts["avro/apache-avro/messageV1/test_message.bin"]["value"]
    assert read_rows(forebay, "single") == [message]
    assert read_rows(forebay, "weather") == [json.loads(line) for line in weather.splitlines()]
    del value["nullField"]
    value["unionField"] = "1.5"
    value["recordField"]["children"] = ['{"label":"b","children":[]}']
    assert read_rows(forebay, "interop") == [value]


def test_every_framing_and_codec_gives_the_same_rows(forebay, registry):
    registry.add("s", ORDER, id=7)
    forebay.write("order.avsc", json.dumps(ORDER))
    encodings = [datum, single_object, as_json]
    containers = [container(ORDER, ORDERS, codec) for codec in CODECS]
    write_messages(forebay, [encode(ORDER, it) for encode in encodings for it in ORDERS], "given")
    write_messages(forebay, [confluent(7, datum(ORDER, it)) for it in ORDERS], "registry")
    write_messages(forebay, containers, "containers")
    options = {"given": {"schema_file": "order.avsc"}, "registry": registry.settings}
    forebay.config(
        consumers={
            name: consumer(f"file:{name}", name, avro=options.get(name))
            for name in ["given", "registry", "containers"]
        }
    )
    forebay.run_until_idle()

    assert read_rows(forebay, "given") == ORDERS * len(encodings)
    assert read_rows(forebay, "registry") == ORDERS
    assert read_rows(forebay, "containers") == ORDERS * len(CODECS)


@pytest.mark.parametrize(("encoding", "encode"), [("BINARY", datum), ("JSON", as_json)])
def test_pubsub_messages_are_read_by_the_consumers_own_schema(forebay, pubsub, encoding, encode):
    from google.cloud.pubsub_v1 import SchemaServiceClient
    from google.pubsub_v1.services.schema_service.transports import SchemaServiceGrpcTransport

    writer = record("Reading", id="long", unit=["null", "string"])
    readings = [{"id": 1, "unit": "kg"}, {"id": 2**53 + 1, "unit": None}]
    queue = pubsub.create()
    channel = pubsub.publisher.transport.grpc_channel
    schemas = SchemaServiceClient(transport=SchemaServiceGrpcTransport(channel=channel))
    schema = schemas.create_schema(
        parent=f"projects/{pubsub.settings['PROJECT']}",
        schema={"type_": "AVRO", "definition": json.dumps(writer)},
        schema_id=queue.name,
    )
    pubsub.delete(queue)
    topic = pubsub.topic_path(queue)
    settings = {"schema": schema.name, "encoding": encoding}
    pubsub.publisher.create_topic(request={"name": topic, "schema_settings": settings})
    pubsub.subscriber.create_subscription(name=pubsub.subscription_path(queue), topic=topic)
    pubsub.publish(queue, [encode(writer, it) for it in readings])
    columns = [
        {"name": "id", "type": "bigint", "nullable": False},
        {"name": "unit", "type": "string"},
    ]
    listener = consumer(queue.source, "c", schema={"columns": columns}, batch={"ttl": "100ms"})
    forebay.config(connections={"pubsub": pubsub.connection()}, consumers={"c": listener})
    forebay.start()
    forebay.wait_for("c", delivered=2)

    assert sorted(read_rows(forebay, "c"), key=lambda row: row["id"]) == readings


def test_interleaved_schema_versions_share_files(forebay, registry, rabbitmq):
    versions = [record("V", id="long"), record("V", id="long", tag=["null", "string"])]
    for number, schema in enumerate(versions):
        registry.add("s", schema, id=number + 1)
    expected = [{"id": n, "tag": f"t{n}" if n % 2 else None} for n in range(10_000)]
    parsed, queue = [fastavro.parse_schema(it) for it in versions], rabbitmq.create()
    bodies = (confluent(n % 2 + 1, datum(parsed[n % 2], it)) for n, it in enumerate(expected))
    rabbitmq.publish(queue, bodies)
    batch = {"messages": 5000, "ttl": "1h"}
    listener = consumer(queue.source, "c", avro=registry.settings, batch=batch)
    forebay.config(connections={"rabbitmq": rabbitmq.connection()}, consumers={"c": listener})
    forebay.start()
    forebay.wait_for("c", delivered=10_000)

    assert read_rows(forebay, "c") == expected
    assert len(list((forebay.dir / "lake").rglob("*.parquet"))) == 2
    assert len(registry.requests) == 2


def test_a_registry_outage_pauses_and_makes_no_dead_letters(forebay, registry):
    line = record("Line", sku="string")
    reference = {"name": "shop.Line", "subject": "lines/value", "version": 3}
    registry.add("lines/value", line, version=3, id=9)
    registry.add("s", record("Order", line="shop.Line"), id=1, references=[reference])
    write_messages(forebay, [confluent(1, datum(line, {"sku": sku})) for sku in "ab"])
    listener = consumer("file:in", "c", avro=registry.settings, batch={"ttl": "100ms"})
    forebay.config(consumers={"c": listener})
    registry.outage = "hang up"
    running = forebay.start()

    for outage in ["hang up", 503, 404]:
        registry.outage = outage
        wait_until(lambda: (outage, "/api/schemas/ids/1") in registry.requests)  # noqa: B023
        forebay.wait_for("c", pending=2, dead_letters=0)
    running.wait_for_log("schema registry")
    registry.outage = None
    forebay.wait_for("c", delivered=2, dead_letters=0)

    assert read_rows(forebay, "c") == [{"line": {"sku": "a"}}, {"line": {"sku": "b"}}]
    assert "dummy/secret" not in running.log


def test_an_unknown_id_and_a_damaged_datum_cost_only_themselves(forebay, registry):
    schema = record("R", id="long")
    registry.add("s", schema)
    registry.add("s", "message R {}", schemaType="PROTOBUF")
    good = confluent(1, datum(schema, {"id": 5}))
    write_messages(forebay, [confluent(9, b"\2"), confluent(2, b"\2"), good + b"!", b"\2", good])
    forebay.config(consumers={"c": consumer("file:in", "c", avro=registry.settings)})
    forebay.run_until_idle()

    assert read_rows(forebay, "c") == [{"id": 5}]
    expected = ["does not have it", "is Protobuf", "bytes are left over (1)", "a zero byte"]
    for part, reason in zip(expected, reasons(forebay), strict=True):
        assert part in reason
