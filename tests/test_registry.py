"""Confluent's own serializers with a stand-in for the registry, and Pub/Sub's schemas."""

import io
import json
from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import pytest
from confluent_kafka import schema_registry as confluent
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from testbed.brokers import Message
from testbed.feed import reasons, trouble
from testbed.host import unique
from testbed.parquet import payload_rows
from testbed.protos import descriptor_set, message_class

AT = datetime(2025, 3, 1, 10, tzinfo=UTC)
ORDER = {"id": 7, "at": AT, "line": {"sku": "é", "price": 2.0}}


def record(name, **fields):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": k, "type": v} for k, v in fields.items()],
    }


def avro(forebay, client, conf):
    line = confluent.Schema(json.dumps(record("Line", sku="string", price="double")), "AVRO")
    client.register_schema("line", line)
    at = {"type": "long", "logicalType": "timestamp-millis"}
    order = json.dumps(record("Order", id="long", at=at, line="Line"))
    schema = confluent.Schema(order, "AVRO", [confluent.SchemaReference("Line", "line", 1)])
    key = AvroSerializer(client, json.dumps(record("Key", id="int")), conf=conf)
    return (key, {"id": 7}), (AvroSerializer(client, schema, conf=conf), ORDER)


def protobuf(forebay, client, conf):
    forebay.write(
        "shop/line.proto", 'syntax = "proto3"; message Line { string sku = 1; double price = 2; }'
    )
    forebay.write(
        "order.proto",
        """syntax = "proto3"; import "shop/line.proto"; import "google/protobuf/timestamp.proto";
        message Key { int32 id = 1; }
        message Shop { map<string, string> tags = 1;
          message Order { int64 id = 1; google.protobuf.Timestamp at = 2; Line line = 3; } }""",
    )
    descriptors = descriptor_set(forebay.dir, "order.proto")
    key, order = message_class(descriptors, "Key"), message_class(descriptors, "Shop.Order")
    values = key(id=7), order(**ORDER | {"at": {"seconds": int(AT.timestamp())}})
    return [(ProtobufSerializer(type(it), client, conf), it) for it in values]


def json_schema(forebay, client, conf):
    def schema(title, **properties):
        return json.dumps({"title": title, "type": "object", "properties": properties})

    line = schema("Line", sku={"type": "string"}, price={"type": ["null", "number"]})
    client.register_schema("line", confluent.Schema(line, "JSON"))
    at = {"type": "string", "format": "date-time"}
    order = schema("Order", id={"type": "integer"}, at=at, line={"$ref": "line.json"})
    order = confluent.Schema(order, "JSON", [confluent.SchemaReference("line.json", "line", 1)])
    key = JSONSerializer(schema("Key", id={"type": "integer"}), client, conf=conf)
    value = {"id": 7, "at": AT.isoformat(), "line": {"sku": "é", "price": 2}}
    return (key, {"id": 7}), (JSONSerializer(order, client, conf=conf), value)


SERIALIZERS = {"avro": avro, "protobuf": protobuf, "json": json_schema}


def consume(forebay, broker, source, format, settings, **keys):
    to = {"address": "changelog:lake", "batch": {"ttl": "100ms"}}
    consumer = {"from": source, "mode": "payload", "format": format, format: settings, "to": [to]}
    forebay.config(connections={broker.type: broker.connection()}, consumers={"c": consumer | keys})


def own_group(topic):
    return {"address": topic.source, "group": unique("g")}


def serialized(topic, key, value):
    headers = []
    key = key[0](key[1], SerializationContext(topic.name, MessageField.KEY, headers))
    body = value[0](value[1], SerializationContext(topic.name, MessageField.VALUE, headers))
    return Message(body, key, headers)


@pytest.mark.parametrize("format", SERIALIZERS)
def test_keys_and_values_with_ids_in_the_frame_or_in_headers(forebay, kafka, registry, format):
    topic, client = kafka.create(), confluent.SchemaRegistryClient(registry.client_config)
    for place in (confluent.prefix_schema_id_serializer, confluent.header_schema_id_serializer):
        conf = {"schema.id.serializer": place, "subject.name.strategy.type": "TOPIC"}
        kafka.publish(topic, [serialized(topic, *SERIALIZERS[format](forebay, client, conf))])
    consume(forebay, kafka, own_group(topic), format, registry.settings, metadata=["key"])

    registry.outage = 503
    running = forebay.start()
    trouble(forebay, "schema registry")
    registry.outage = None
    assert forebay.wait_for("c", delivered=2)["dead_letters"] == 0
    running.stop()
    rows = payload_rows(forebay.dir / "lake")
    assert rows == [ORDER | {"_key": '{"id":7}'}] * 2
    assert isinstance(rows[0]["line"]["price"], float)


def framed(schema_id, schema, value):
    out = io.BytesIO(b"\0" + schema_id.to_bytes(4))
    out.seek(5)
    fastavro.schemaless_writer(out, schema, value)
    return out.getvalue()


def test_one_id_means_another_schema_in_each_context(forebay, kafka, registry):
    topics = {field: kafka.create() for field in ["home", "eu"]}
    for (field, topic), context in zip(topics.items(), ["", ":.eu:"], strict=True):
        schema = record("R", **{field: "long"})
        assert registry.add(f"{context}{topic.name}-value", schema)["id"] == 1
        kafka.publish(topic, [framed(1, schema, {field: 5})])
    source = {
        "address": "kafka:both",
        "group": unique("g"),
        "topics": [it.name for it in topics.values()],
    }
    consume(forebay, kafka, source, "avro", registry.settings)
    forebay.start()
    forebay.wait_for("c", delivered=2)
    assert sorted(forebay.rows("lake", "home, eu"), key=str) == [
        {"home": 5, "eu": None},
        {"home": None, "eu": 5},
    ]

    consume(forebay, kafka, source, "avro", registry.settings | {"context": "eu"})
    forebay.write("sample.bin", b"\0\0\0\0\1\2")
    assert (
        json.loads(forebay.cli("preview", "c", "--sample", "sample.bin", "--json").stdout)["eu"]
        == 1
    )


def test_a_number_that_starts_like_a_frame_stays_a_binary_key(forebay, kafka, registry):
    topic, key = kafka.create(), b"\0\0\0\0\1\4ab"
    registry.add("other-key", '"string"')
    registry.add(f"{topic.name}-value", record("R", n="int"))
    kafka.publish(topic, [Message(b"\0\0\0\0\2\2", key)])
    consume(forebay, kafka, own_group(topic), "avro", registry.settings, metadata=["key"])
    forebay.start()
    forebay.wait_for("c", delivered=1)
    assert payload_rows(forebay.dir / "lake") == [{"n": 1, "_key": key}]


def test_a_registry_gives_proto_text_that_imports_its_own_files(forebay, registry):
    text = """syntax = "proto3"; import "confluent/meta.proto";
        import "confluent/type/decimal.proto";
        message Value { confluent.type.Decimal total = 1 [(confluent.field_meta) = {
          params: [{ key: "scale", value: "2" }] }]; }"""
    registry.add("s", text, schemaType="PROTOBUF")
    registry.add("s", record("R", n="int"))
    forebay.write("in/1", b"\0\0\0\0\1\0" + b"\x0a\x06\x0a\x02\x07\xcf\x18\x02")
    forebay.write("in/2", b"\0\0\0\0\2\2")
    consumer = {
        "from": "file:in",
        "mode": "payload",
        "format": "protobuf",
        "to": ["changelog:lake"],
    }
    forebay.config(consumers={"c": consumer | {"protobuf": registry.settings}})
    forebay.run_until_idle(idle="200ms")
    assert payload_rows(forebay.dir / "lake") == [{"total": Decimal("19.99")}]
    assert 'it is Avro, not Protobuf; set `format = "avro"`' in reasons(forebay)[0]


def test_json_in_a_registrys_framing_needs_no_registry(forebay):
    for number, body in enumerate([b'{"id": 1}', b'{"id": 2}', b"\x02\x02a"]):
        forebay.write(f"in/{number}.bin", b"\0\0\0\0\x2a" + body)
    forebay.config(
        consumers={"c": {"from": "file:in", "mode": "payload", "to": ["changelog:lake"]}}
    )
    forebay.run_until_idle(idle="200ms")
    assert payload_rows(forebay.dir / "lake") == [{"id": 1}, {"id": 2}]
    assert "a schema registry's framing" in reasons(forebay)[0]


@pytest.mark.parametrize("has_schema_file", [False, True])
def test_each_revision_of_a_pubsub_schema_reads_its_own_messages(forebay, pubsub, has_schema_file):
    first = record("R", id="long")
    note = {"name": "note", "type": ["null", "string"], "default": None}
    second = first | {"fields": [*first["fields"], note]}
    parent = f"projects/{pubsub.settings['PROJECT']}"
    definition = {"type_": "AVRO", "definition": json.dumps(first)}
    schema = pubsub.schemas.create_schema(
        parent=parent, schema=definition, schema_id=unique("s")
    ).name
    queue = pubsub.create(schema_settings={"schema": schema, "encoding": "BINARY"})
    pubsub.publish(queue, [b"\2"])
    pubsub.schemas.commit_schema(
        name=schema, schema={"name": schema, **definition, "definition": json.dumps(second)}
    )
    pubsub.publish(queue, [b"\4\2\2n"])
    forebay.write("s.avsc", json.dumps(second))
    consume(
        forebay, pubsub, queue.source, "avro", {"schema_file": "s.avsc"} if has_schema_file else {}
    )
    forebay.start()
    assert forebay.wait_for("c", delivered=2)["dead_letters"] == 0
    assert sorted(forebay.rows("lake", "id, note"), key=str) == [
        {"id": 1, "note": None},
        {"id": 2, "note": "n"},
    ]
