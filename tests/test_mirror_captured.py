"""Messages that Debezium has sent give the tables that they came from."""

import io
import json
from base64 import b64decode
from datetime import date, datetime, timedelta

import fastavro
import pytest

from testbed import unique
from testbed.brokers import Message
from testbed.feed import consume, deliver, reasons
from testbed.mirror import BY_DUCKDB, READERS, column_types, new_database, text_rows

TABLES = ["orders", "all_types", "scratch"]
#: What Debezium's defaults leave out of the messages, as changes to the source.
NOT_SENT = """
UPDATE all_types SET c_default = 42 WHERE id = 3;
UPDATE all_types SET c_timetz = c_timetz AT TIME ZONE 'UTC',
    c_interval = make_interval(secs => 37091106.789) WHERE id IN (1, 2);
"""
NO_NAN = "UPDATE all_types SET c_numeric = NULL, c_numeric_free = NULL WHERE id = 5"
NO_TRUNCATE = "INSERT INTO scratch VALUES (1, 'a'), (2, 'b'), (3, 'c')"
#: The columns that are not `text` in Postgres and `VARCHAR` in a lake.
TYPED = {
    "id c_smallint c_default": ("integer", "INTEGER"),
    "c_bigint": ("bigint", "BIGINT"),
    "c_bool c_bit": ("boolean", "BOOLEAN"),
    "c_real": ("real", "FLOAT"),
    "c_double": ("double precision", "DOUBLE"),
    "c_numeric": ("numeric(12,2)", "DECIMAL(12,2)"),
    "c_numeric38": ("numeric(38,10)", "DECIMAL(38,10)"),
    "c_money": ("numeric(38,2)", "DECIMAL(38,2)"),
    "c_bytea": ("bytea", "BLOB"),
    "c_json c_jsonb": ("jsonb", "VARCHAR"),
    "c_date": ("date", "DATE"),
    "c_ts c_ts3": ("timestamp without time zone", "TIMESTAMP"),
    "c_tstz": ("timestamp with time zone", "TIMESTAMP WITH TIME ZONE"),
    "c_int_arr": ("jsonb", "INTEGER[]"),
    "c_text_arr": ("jsonb", "VARCHAR[]"),
    "c_num_arr": ("jsonb", "DECIMAL(6,2)[]"),
    "c_point": ("jsonb", "STRUCT(x DOUBLE, y DOUBLE, wkb BLOB, srid INTEGER)"),
}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def captured(shared_data):
    return shared_data / "debezium"


@pytest.fixture
def source(postgres, captured):
    """The source as it was at the end."""
    database = new_database(postgres)
    database.query((captured / "01-before-connector.sql").read_text())
    database.query(f"TRUNCATE {', '.join(TABLES)}; ALTER TABLE orders ADD discount numeric(5,2)")
    for name in TABLES:
        for row in lines(captured / f"final/{name}.jsonl"):
            marks = ", ".join(["%s"] * len(row))
            database.query(f"INSERT INTO {name} VALUES ({marks})", [*row.values()])
    database.query(NOT_SENT)
    return database


def replay(mirror, kafka, folder, encode=lambda text, _subject: text.encode(), **options):
    prefix, count = unique("shop"), 0
    for path in sorted(folder.glob("*.jsonl")):
        topic = kafka.create(f"{prefix}.public.{path.stem}")

        def encoded(text, side, topic=topic):
            return text and encode(text, f"{topic.name}-{side}")

        messages = [
            Message(
                encoded(it["value"], "value"),
                encoded(it["key"], "key"),
                dict(it["headers"] or []),
            )
            for it in lines(path)
        ]
        kafka.send(topic, messages)
        count += len(messages)
    mirror.configure(kafka, prefix, batch={"ttl": "100ms"}, **options)
    mirror.deliver(count)


def assert_natural_types(mirror, source):
    typed = {name: kinds for names, kinds in TYPED.items() for name in names.split()}
    kinds = {it: typed.get(it, ("text", "VARCHAR")) for it in column_types(source, "all_types")}
    assert column_types(mirror.database, "all_types") == {n: it[0] for n, it in kinds.items()}
    for lake in ["delta", "iceberg"]:
        assert mirror.lake_types(lake, "all_types") == {n: it[1] for n, it in kinds.items()}


def test_default_settings_give_the_tables(mirror, kafka, captured, source):
    replay(mirror, kafka, captured / "default")
    source.query(f"{NO_NAN}; {NO_TRUNCATE}")
    for name in TABLES:
        mirror.assert_equal(source, name, READERS if name == "all_types" else BY_DUCKDB)
    assert_natural_types(mirror, source)


def test_a_truncate_empties_the_table(mirror, kafka, captured, source):
    replay(mirror, kafka, captured / "truncates")
    mirror.assert_equal(source, "scratch", BY_DUCKDB)
    history = [it["_op"] for it in mirror.forebay.rows("history/scratch")]
    assert history == ["snapshot", "snapshot", "insert", "truncate", "insert"]


def test_a_table_with_the_sources_own_types_is_filled(mirror, kafka, captured, source):
    mirror.database.query((captured / "01-before-connector.sql").read_text())
    mirror.database.query(
        f"TRUNCATE {', '.join(TABLES)}; ALTER TABLE all_types ALTER c_point TYPE jsonb USING NULL"
    )
    types = column_types(mirror.database, "all_types")
    replay(mirror, kafka, captured / "default")
    source.query(NO_NAN)
    for name in ["orders", "all_types"]:
        mirror.assert_equal(source, name, ["postgres"])
    assert column_types(mirror.database, "all_types") == types


def timestamp(micros):
    return (
        "infinity" if micros == 2**63 - 1 else datetime(1970, 1, 1) + micros * timedelta.resolution
    )


def clock(micros):
    seconds, fraction = divmod(micros, 10**6)
    return f"{seconds // 3600}:{seconds // 60 % 60}:{seconds % 60}.{fraction:06}"


#: With no schema, nothing says what these numbers and strings stand for, so they stay as sent.
AS_SENT = {
    "ordered_on c_date": lambda it: date(1970, 1, 1) + timedelta(int(it)),
    "created_at c_ts": lambda it: timestamp(int(it)),
    "c_ts3": lambda it: timestamp(int(it) * 1000),
    "c_time c_interval": lambda it: clock(int(it)),
    "c_time3": lambda it: clock(int(it) * 1000),
    "c_bytea": b64decode,
    "c_bits": lambda it: f"{int.from_bytes(b64decode(it), 'little'):010b}",
}


def test_messages_with_no_schema_give_the_tables(mirror, kafka, captured, source):
    decoders = {name: decode for names, decode in AS_SENT.items() for name in names.split()}

    def decode(row):
        known = (name for name in decoders if row.get(name) is not None)
        return row | {name: decoders[name](row[name]) for name in known}

    replay(mirror, kafka, captured / "tuned")
    for name in TABLES:
        mirror.assert_equal(source, name, BY_DUCKDB, decode)


def avro_type(schema, defined):
    """The Avro schema for one of Kafka Connect's, in the form of Confluent's converter."""
    kind, name, parameters = schema["type"], schema.get("name"), schema.get("parameters")
    numbers = {"int8": "int", "int16": "int", "int32": "int", "int64": "long"}
    avro = {"type": numbers.get(kind, kind)}
    if kind == "struct" and name in defined:
        avro = name
    elif kind == "struct":
        defined.add(name)
        fields = [{"name": it["field"], "type": avro_type(it, defined)} for it in schema["fields"]]
        namespace, _, short = name.rpartition(".")
        avro = {"type": "record", "name": short, "namespace": namespace, "fields": fields}
    elif kind == "array":
        avro["items"] = avro_type(schema["items"], defined)
    elif name == "org.apache.kafka.connect.data.Decimal":
        precision = int(parameters.get("connect.decimal.precision", 64))
        avro |= {"logicalType": "decimal", "scale": int(parameters["scale"])}
        avro["precision"] = precision
    if isinstance(avro, dict):
        own = ["name", "version", "parameters", "default"]
        avro |= {f"connect.{key}": schema[key] for key in own if key in schema}
    if not schema["optional"]:
        return avro
    return [avro, "null"] if "default" in schema else ["null", avro]


def avro_value(schema, value):
    match schema["type"]:
        case _ if value is None:
            return None
        case "struct":
            return {it["field"]: avro_value(it, value[it["field"]]) for it in schema["fields"]}
        case "array":
            return [avro_value(schema["items"], it) for it in value]
        case "bytes":
            return b64decode(value)
        case "float" | "double":
            return float(value)
    return value


def test_avro_gives_the_same_tables(mirror, kafka, captured, source, registry):
    def encode(text, subject):
        sent = json.loads(text)
        schema = avro_type(sent["schema"], set())
        body = io.BytesIO()
        body.write(registry.add(subject, schema)["id"].to_bytes(5, "big"))
        fastavro.schemaless_writer(body, schema, avro_value(sent["schema"], sent["payload"]))
        return body.getvalue()

    replay(mirror, kafka, captured / "default", encode, format="avro", avro=registry.settings)
    source.query(f"{NO_NAN}; {NO_TRUNCATE}")
    for name in TABLES:
        mirror.assert_equal(source, name, BY_DUCKDB)
    assert_natural_types(mirror, source)


def event(op, before, after):
    source = {"table": "parts", "lsn": 100}
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": 1740823200000}


PARTS = [
    {"schema": {"type": "struct", "name": "shop.public.parts.Envelope"}, "payload": event(*it)}
    for it in [
        ("c", None, {"id": 1, "name": "bolt"}),
        ("c", None, {"id": 2, "name": "nut"}),
        ("u", None, {"id": 1, "name": "bolt M6"}),
        ("d", {"id": 2, "name": None}, None),
    ]
]
BY_ID = {"address": "db:t", "key": ["id"]}


@pytest.fixture
def database(postgres):
    return new_database(postgres)


def test_a_delete_under_a_rows_path_is_a_dead_letter_with_the_remedy(forebay, database):
    consume(forebay, BY_ID, connections={"db": database.connection()}, rows="$.payload.after")
    deliver(forebay, PARTS)
    (reason,) = reasons(forebay)
    assert 'unwrap = "debezium"' in reason


def test_a_delete_removes_its_row(forebay, database):
    consume(forebay, BY_ID, connections={"db": database.connection()}, unwrap="debezium")
    assert deliver(forebay, PARTS)["dead_letters"] == 0
    assert text_rows(database, "t") == [{"id": "1", "name": "bolt M6"}]


def test_a_placeholder_leaves_a_declared_column_as_it_is(forebay, database):
    kinds = {"id": "bigint", "title": "string", "body": "string"}
    schema = {"columns": [{"name": name, "type": kind} for name, kind in kinds.items()]}
    connections = {"db": database.connection()}
    consume(forebay, BY_ID, connections=connections, unwrap="debezium", schema=schema)
    deliver(forebay, [event("c", None, {"id": 1, "title": "a", "body": "a long text"})])
    later = {"id": 1, "title": "b", "body": "__debezium_unavailable_value"}
    assert deliver(forebay, [event("u", None, later)])["dead_letters"] == 0
    assert text_rows(database, "t") == [{"id": "1", "title": "b", "body": "a long text"}]


@pytest.mark.parametrize("deletes", [False, True])
def test_a_tombstone_deletes_or_is_a_dead_letter_with_the_remedy(forebay, database, kafka, deletes):
    topic = kafka.create()
    rows = [{"id": "1", "n": "bolt"}, {"id": "2", "n": "nut"}]
    bodies = [b'{"id":1,"n":"bolt"}', b'{"id":2,"n":"nut"}', None]
    kafka.send(topic, [Message(body, key) for body, key in zip(bodies, "122", strict=True)])
    target = BY_ID | ({"tombstones": "delete"} if deletes else {})
    forebay.config(
        connections={"kafka": kafka.connection(), "db": database.connection()},
        consumers={"c": {"from": topic.source, "mode": "payload", "to": [target]}},
    )
    forebay.start()
    forebay.wait_for("c", accepted=3, pending=0)
    assert sorted(text_rows(database, "t"), key=str) == rows[: 1 if deletes else 2]
    assert ['tombstones = "delete"' in it for it in reasons(forebay)] == [True][deletes:]
