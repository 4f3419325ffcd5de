"""Messages in the envelopes that their senders put around them."""

import base64
import gzip
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pika
import pytest
from cloudevents.core.bindings import kafka as kafka_binding
from cloudevents.core.v1.event import CloudEvent

from testbed import aws
from testbed.brokers import Message
from testbed.feed import consume, deliver, reasons
from testbed.host import unique
from testbed.parquet import payload_rows
from testbed.values import differences, exact_json

LAKE = {"address": "changelog:lake", "batch": {"ttl": "100ms"}}


def listen(forebay, broker, source, *more_targets, **keys):
    consumer = {"from": source, "mode": "payload", "to": [LAKE, *more_targets], **keys}
    forebay.config(connections={broker.type: broker.connection()}, consumers={"c": consumer})
    forebay.start()


def test_sns_to_sqs_gives_the_message_and_its_attributes_with_or_without_raw_delivery(forebay, sqs):
    queue, copy, sns = sqs.create(), sqs.create(), aws.client("sns", sqs.settings)
    found = sqs.client.get_queue_attributes(
        QueueUrl=sqs.queue_url(queue), AttributeNames=["QueueArn"]
    )
    topic = sns.create_topic(Name=unique("t"))["TopicArn"]
    subscription = sns.subscribe(
        TopicArn=topic, Protocol="sqs", Endpoint=found["Attributes"]["QueueArn"]
    )
    ids = []
    for number, (is_raw, tenant) in enumerate([("false", "eu"), ("false", "us"), ("true", "eu")]):
        sns.set_subscription_attributes(
            SubscriptionArn=subscription["SubscriptionArn"],
            AttributeName="RawMessageDelivery",
            AttributeValue=is_raw,
        )
        attributes = {"tenant": {"DataType": "String", "StringValue": tenant}}
        body = json.dumps({"order": number, "note": 'é "x"\n'})
        ids.append(
            sns.publish(TopicArn=topic, Message=body, MessageAttributes=attributes)["MessageId"]
        )
    whole = {
        "address": copy.target,
        "mode": "passthrough",
        "where": "_headers['tenant'] = 'us' and \"order\" = 1",
    }
    listen(
        forebay, sqs, queue.source, whole, unwrap="sns", headers=["tenant"], metadata=["message_id"]
    )
    forebay.wait_for("c", delivered=3)

    rows = sorted(payload_rows(forebay.dir / "lake"), key=lambda row: row["order"])
    assert [row.pop("_message_id") for row in rows][:2] == ids[:2]
    assert rows == [
        {"order": number, "note": 'é "x"\n', "_headers": {"tenant": tenant}}
        for number, tenant in enumerate(["eu", "us", "eu"])
    ]
    (passed,) = sqs.drain(copy, 1)
    assert json.loads(passed.body)["MessageId"] == ids[1]


def test_cloudevents_of_the_sdk_give_the_same_row_in_each_mode_and_route_by_type(forebay, kafka):
    topic, at = kafka.create(), datetime(2025, 3, 1, 10, 0, 0, 250000, UTC)
    attributes = {"id": "e-1", "type": "sale", "source": "/shop", "time": at, "tenant": "eu"}
    events = [CloudEvent(dict(attributes), data) for data in ({"total": 9.5}, b'{"total": 9.5}')]
    forms = [kafka_binding.to_structured_event, kafka_binding.to_binary_event]
    sent = [form(event) for form in forms for event in events]
    assert b"data_base64" in sent[1].value
    kafka.publish(topic, [Message(it.value, headers=it.headers) for it in sent])
    routed = LAKE | {
        "address": "changelog:routed/{_event_type}",
        "select": ["total", "_event_id as id"],
    }
    listen(
        forebay,
        kafka,
        {"address": topic.source, "group": unique("g")},
        routed,
        unwrap="cloudevents",
        headers=["ce_tenant"],
    )
    forebay.wait_for("c", delivered=4)
    forebay.wait_for("c", 1, delivered=4)

    row = {"total": 9.5, "_event_subject": None, "_headers": {"ce_tenant": "eu"}}
    row |= {f"_event_{key}": attributes[key] for key in ["id", "type", "source", "time"]}
    assert payload_rows(forebay.dir / "lake") == [row] * 4
    assert forebay.rows("routed/sale", "id, total") == [{"id": "e-1", "total": 9.5}] * 4


def test_public_cloudevents_keep_every_value(forebay, shared_data):
    events = []
    for path in sorted((shared_data / "cloudevents").glob("*.json")):
        event = json.loads(path.read_text())
        if not path.name.startswith("structured"):
            data = base64.b64encode(path.read_bytes()).decode()
            event = {
                "specversion": "1.0",
                "id": path.stem,
                "type": "t",
                "source": "s",
                "data_base64": data,
            }
        events.append(event)
    consume(forebay, "changelog:lake", unwrap="cloudevents")
    assert deliver(forebay, events)["delivered"] == len(events) >= 10

    for row, event in zip(forebay.rows("lake"), events, strict=True):
        kept = {
            key: row.pop(f"_event_{key}") for key in ["id", "type", "source", "subject", "time"]
        }
        time = event.get("time") and datetime.fromisoformat(event["time"])
        assert kept == {key: event.get(key) for key in kept} | {"time": time}
        data = (
            json.dumps(event["data"]) if "data" in event else base64.b64decode(event["data_base64"])
        )
        assert differences(row, exact_json(data)) == []


@pytest.mark.parametrize("is_declared", [False, True])
def test_connects_decimals_and_dates_have_their_values(forebay, is_declared):
    decimal = {
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": "2"},
    }
    fields = [
        {"field": "amount", **decimal},
        {"field": "due", "type": "int32", "name": "io.debezium.time.Date"},
    ]
    columns = [{"name": "amount", "type": "decimal(12,2)"}, {"name": "due", "type": "date"}]
    consume(
        forebay,
        "changelog:lake",
        unwrap="connect",
        **({"schema": {"columns": columns}} if is_declared else {}),
    )
    schema = {"type": "struct", "fields": fields}
    deliver(
        forebay,
        [
            {"schema": schema, "payload": {"amount": it, "due": 20148}}
            for it in ["B88=", "A9CQ", "1234"]
        ],
    )
    assert payload_rows(forebay.dir / "lake") == [
        {"amount": Decimal(it), "due": date(2025, 3, 1)} for it in ["19.99", "2500.00", "-26588.24"]
    ]


def test_a_declared_path_reads_the_json_in_a_string_or_is_a_dead_letter(forebay):
    columns = [
        {"name": "order", "type": "bigint", "path": "Message.order"},
        {"name": "total", "type": "decimal(9,2)", "path": "Message.total"},
    ]
    consume(forebay, "changelog:lake", schema={"columns": columns})
    contents = ['{"order": 1, "total": 9.5}', '{"order": 2, "total": 20.25}', "hello", 5]
    deliver(forebay, [{"Message": it} for it in contents])
    assert payload_rows(forebay.dir / "lake") == [
        {"order": 1, "total": 9.5},
        {"order": 2, "total": 20.25},
    ]
    assert ["at $.Message, which has no such part" in it for it in reasons(forebay)] == [True, True]


def test_json_in_a_string_is_an_object_in_a_declared_json_column(forebay, postgres):
    name = unique("t")
    postgres.query(f"create table {name} (id int, props jsonb)")
    columns = [{"name": "id", "type": "int"}, {"name": "props", "type": "json"}]
    consume(
        forebay,
        f"db:{name}",
        connections={"db": postgres.connection()},
        schema={"columns": columns},
    )
    twice = json.dumps(json.dumps({"id": 2, "props": "plain"}))
    deliver(forebay, [{"id": 1, "props": '{"tier": "gold"}'}, twice])
    assert [
        tuple(it.values()) for it in postgres.query(f"select id, props from {name} order by id")
    ] == [
        (1, {"tier": "gold"}),
        (2, "plain"),
    ]


@pytest.mark.parametrize("keys", [{}, {"decompress": "gzip"}])
def test_gzip_and_plain_bodies_of_joined_documents_share_a_queue(forebay, rabbitmq, keys):
    queue = rabbitmq.create()

    def joined(*numbers):
        return "".join(json.dumps({"logEvents": [{"id": it}]}) for it in numbers).encode()

    rabbitmq.publish(
        queue, [joined(1, 2), gzip.compress(joined(3, 4)), gzip.compress(joined(0))[:-4]]
    )
    with rabbitmq.channel() as channel:
        labelled = pika.BasicProperties(content_encoding="gzip")
        channel.basic_publish("", queue.name, gzip.compress(joined(5)), labelled)
    listen(forebay, rabbitmq, queue.source, rows="$.logEvents[*]", **keys)
    forebay.wait_for("c", delivered=3, dead_letters=1)
    assert [row["id"] for row in forebay.rows("lake")] == [1, 2, 3, 4, 5]
    assert "gzip that is damaged" in reasons(forebay)[0]
