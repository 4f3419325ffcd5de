use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_core::settings::Settings;
use forebay_core::{Batch, Header, Mark, Message};
use serde_json::{Value, json};

use crate::fuzz::at_once;
use crate::testing::{decode, drain, spec, try_spec};
use crate::{RowSpec, Schemas};

fn gzip(body: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(body).unwrap();
    encoder.finish().unwrap()
}

fn sns(message: &str) -> Value {
    json!({"Type": "Notification", "TopicArn": "arn", "MessageId": "m", "Message": message})
}

fn event(more: Value) -> Value {
    let mut event = json!({"specversion": "1.0", "id": "e", "type": "t", "source": "s"});
    event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    event
}

#[test]
fn envelopes_and_gzip_come_off_from_the_outside_in() {
    let event = event(json!({"data_base64": BASE64_STANDARD.encode(gzip(b"<a><n>7</n></a>"))}));
    let body = gzip(sns(&event.to_string()).to_string().as_bytes());
    let decoded = decode(
        &spec("format = 'xml'\nunwrap = ['sns', 'cloudevents']\nmetadata = ['message_id']"),
        &[body],
    );
    assert_eq!(["n", "_event_id", "_message_id"].map(|it| &decoded.rows[0][it]), ["7", "e", "m"]);
}

#[test]
fn a_notification_needs_no_topic_and_a_raw_message_may_have_a_type() {
    let bodies = [
        json!({"Type": "Notification", "MessageId": "m", "Message": "{\"n\": 1}"}),
        json!({"Type": "Sale", "Message": "thanks", "n": 2}),
    ];
    let decoded = decode(&spec("unwrap = 'sns'"), &bodies.map(|it| it.to_string()));
    assert_eq!([&decoded.rows[0]["n"], &decoded.rows[1]["n"]], [1, 2]);
}

#[test]
fn a_mask_on_the_subjects_header_holds_for_its_column() {
    let keys = "unwrap = 'cloudevents'\nmask.'_headers.ce_subject' = 'last(1)'";
    let decoded = decode(&spec(keys), &[event(json!({"subject": "ann"})).to_string()]);
    assert_eq!(decoded.rows[0]["_event_subject"], "**n");
}

#[test]
fn only_http_has_percent_signs_in_its_attributes_decoded() {
    let headers =
        ["specversion", "id", "type", "source"].map(|it| Header::new(format!("ce-{it}"), "a%20b"));
    let keys = Settings::from_json(json!({"mode": "payload", "unwrap": "cloudevents"}));
    for (source, id) in [("inbox:hooks", "a b"), ("pubsub:events", "a%20b")] {
        let mut message = Message::new("{}");
        message.headers = headers.to_vec();
        let batch = Batch::in_memory(Mark::default(), vec![message]);
        let spec = RowSpec::parse(&keys, &Schemas::default(), source).unwrap();
        assert_eq!(at_once(drain(spec.pipeline(&batch))).unwrap().rows[0]["_event_id"], id);
    }
}

#[test]
fn an_events_data_is_read_whatever_it_is() {
    let bodies = [
        json!({"data": {"n": 1}}),
        json!({"data": "{\"n\": 2}"}),
        json!({"data": "text"}),
        json!({}),
    ]
    .map(event);
    let bodies = [&bodies[..], &[json!([event(json!({"data": {"n": 3}}))])]].concat();
    let decoded = decode(
        &spec("unwrap = 'cloudevents'"),
        &bodies.iter().map(Value::to_string).collect::<Vec<_>>(),
    );
    let found: Value =
        decoded.rows.iter().map(|it| json!([it["n"], it["value"], it["_event_type"]])).collect();
    assert_eq!(
        found,
        json!([
            [1, null, "t"],
            [2, null, "t"],
            [null, "text", "t"],
            [null, null, "t"],
            [3, null, "t"]
        ])
    );
}

#[test]
fn a_wrong_envelope_is_rejected_with_its_cause() {
    let decimal = json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}, "field": "d"});
    for (wrapper, body, cause) in [
        (
            "sns",
            json!({"Type": "SubscriptionConfirmation", "TopicArn": "a", "Message": "m"}),
            "SubscribeURL",
        ),
        ("sns", json!({"Type": "Notification", "TopicArn": "a"}), "missing field `Message`"),
        ("cloudevents", json!({"n": 1}), "no `specversion`"),
        ("cloudevents", event(json!({"id": null})), "no `id`"),
        ("cloudevents", event(json!({"time": "noon"})), "RFC 3339"),
        ("cloudevents", event(json!({"data_base64": "?"})), "not base64"),
        ("cloudevents", json!([event(json!({})), event(json!({}))]), "each event of a batch"),
        ("connect", json!({"n": 1}), "schemas.enable"),
        (
            "connect",
            json!({"schema": {"type": "struct", "fields": [decimal]}, "payload": {"d": "1.5"}}),
            "`d`: \"1.5\" is not the decimal(38,2)",
        ),
    ] {
        let decoded = decode(&spec(&format!("unwrap = '{wrapper}'")), &[body.to_string()]);
        assert!(decoded.reasons()[0].contains(cause), "{:?}", decoded.reasons());
    }
    assert!(try_spec("unwrap = ['connect', 'sns']").is_err());
}

#[test]
fn connects_schema_gives_the_types_even_of_nulls() {
    let named = |field: &str, kind: &str, name: &str| json!({"field": field, "type": kind, "name": name, "parameters": {"scale": "2"}});
    let fields = json!([
        {"field": "i", "type": "int16"},
        {"field": "f", "type": "float"},
        {"field": "b", "type": "bytes"},
        {"field": "m", "type": "map", "keys": {"type": "int32"}, "values": {"type": "double"}},
        named("d", "bytes", "org.apache.kafka.connect.data.Decimal"),
        named("day", "int32", "org.apache.kafka.connect.data.Date"),
        named("time", "int32", "org.apache.kafka.connect.data.Time"),
        named("at", "int64", "org.apache.kafka.connect.data.Timestamp"),
    ]);
    let body = |payload| {
        json!({"schema": {"type": "struct", "fields": fields}, "payload": payload}).to_string()
    };
    let spec = spec("unwrap = 'connect'");
    assert_eq!(
        decode(&spec, &[body(json!({"i": null}))]).columns()[..8],
        [
            "i int",
            "f float",
            "b binary",
            "m map<string,double>",
            "d decimal(38,2)",
            "day date",
            "time string",
            "at timestamp"
        ]
    );
    let full = json!({"i": 1, "f": 0.1, "b": "AP8=", "m": [[1, 2]], "d": 19.9, "day": 1, "time": 1500, "at": 1500});
    let decoded = decode(&spec, &[body(full), body(Value::Null)]);
    assert_eq!(
        decoded.lines,
        [
            r#"{"i":1,"f":0.1,"b":"AP8=","m":{"1":2.0},"d":19.90,"day":"1970-01-02","time":"00:00:01.500","at":"1970-01-01T00:00:01.500Z","_rescued":null}"#
        ]
    );
    assert_eq!(decoded.outcome.no_rows, 1);
}
