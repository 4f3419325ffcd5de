use forebay_core::{Batch, Mark, Message, SpoolId, Timestamp, Value};
use serde_json::json;

use crate::fuzz::at_once;
use crate::testing::{Decoded, batch, decode, drain, spec};
use crate::{Pipeline, Rows, Step, is_passthrough, to_messages};

fn full_message(body: &'static str) -> Message {
    let mut message = Message::new(body)
        .with_key(vec![0xFF, 0])
        .with_header("tag", "a")
        .with_header("raw", vec![0xFE])
        .with_header("tag", 7)
        .with_header("none", Value::Null)
        .with_property("routing_key", "eu");
    (message.id, message.published_at) = (Some("m1".into()), Some(Timestamp::from_micros(1)));
    message
}

fn batch_of(messages: &[Message]) -> Batch {
    let mark =
        Mark { spool: SpoolId(0xAB), next_seq: 10 + messages.len() as u64, ..Mark::default() };
    Batch::in_memory(mark, messages.to_vec())
}

fn rows_of(keys: &str, messages: &[Message]) -> Decoded {
    at_once(drain(spec(keys).pipeline(&batch_of(messages)))).unwrap()
}

fn first_rows(pipeline: &mut Pipeline) -> Rows {
    assert!(matches!(at_once(pipeline.next()), Ok(Step::Start(_))));
    let Ok(Step::Rows(rows)) = at_once(pipeline.next()) else { panic!("no rows") };
    rows
}

#[test]
fn passthrough_rows_replay_as_the_original_messages() {
    let messages = [full_message("x"), Message::default(), Message::new(""), Message::new("null")];
    let pipeline = spec("mode = 'passthrough'").pipeline(&batch_of(&messages));
    let rows = first_rows(&mut pipeline.with_origin());
    assert!(is_passthrough(rows.batch.schema_ref()));
    assert_eq!(to_messages(&rows.batch, false).unwrap(), messages);
    assert_eq!(to_messages(&rows.batch.slice(1, 2), true).unwrap(), messages[1..3]);
}

#[test]
fn other_rows_replay_as_json_without_their_origin() {
    let rows = first_rows(&mut spec("").pipeline(&batch(&[r#"{"a":1}"#])).with_origin());
    assert_eq!(
        to_messages(&rows.batch, false).unwrap()[0].body.as_deref(),
        Some(&br#"{"a":1,"_rescued":null}"#[..])
    );
}

#[test]
fn message_mode_gives_one_row_with_maps_of_strings() {
    let mut decoded =
        rows_of("mode = 'message'", &[full_message("é"), Message::new(vec![b'a', 0xFF])]);
    assert!(decoded.rows[0]["received_at"].take().is_string());
    let expected = json!({
        "message_id": "m1", "key": "/wA=", "published_at": "1970-01-01T00:00:00.000001Z",
        "received_at": null, "headers": {"tag": "a,7", "raw": "/g==", "none": null},
        "properties": {"routing_key": "eu"}, "payload": "é",
    });
    assert_eq!(decoded.rows, [expected]);
    assert_eq!(decoded.outcome.rejections[0].1.byte_offset, Some(1));

    let binary = rows_of("mode = 'message'\nformat = 'bytes'", &[Message::new(vec![0xFF])]);
    assert_eq!(binary.columns().last().unwrap(), "payload binary");
}

#[test]
fn chosen_metadata_and_headers_are_repeated_on_each_row() {
    let keys = "metadata = ['source', 'message_id']\nheaders = ['*']";
    let pipeline = spec(keys).pipeline(&batch_of(&[Message::new("bad"), full_message("[5,6]")]));
    let row = |value: i32| {
        json!({
            "value": value, "_source": "bus:orders", "_message_id": "m1",
            "_headers": {"tag": "a,7", "raw": "/g==", "none": null}, "_rescued": null,
            "_spool": "00000000000000ab", "_seq": 11, "_row": value - 5,
        })
    };
    let lines = at_once(drain(pipeline.with_origin())).unwrap().lines;
    assert_eq!(lines, [row(5).to_string(), row(6).to_string()]);
}

#[test]
fn string_and_bytes_give_one_column_and_bad_text_is_rejected() {
    let bodies: [&[u8]; 2] = [b" a\n", b"\xE9"];
    let text = decode(&spec("format = 'string'"), &bodies);
    assert_eq!(text.rows, [json!({"value": " a\n"})]);
    assert!(text.reasons()[0].contains("not UTF-8"));
    assert_eq!(decode(&spec("format = 'bytes'"), &bodies).rows[1], json!({"value": "6Q=="}));
    let named = spec("format = 'string'\nschema.columns = [{ name = 'line', type = 'string' }]");
    assert_eq!(decode(&named, &["x"]).rows, [json!({"line": "x"})]);
}

#[test]
fn a_tombstone_an_empty_body_and_the_text_null_stay_distinct() {
    let messages =
        [Message::default(), Message::new(""), Message::new("null")].map(|it| it.with_key("k"));
    let column = |keys, name: &str| -> serde_json::Value {
        rows_of(keys, &messages).rows.iter().map(|row| row[name].clone()).collect()
    };
    assert_eq!(column("mode = 'message'", "payload"), json!([null, "", "null"]));
    assert_eq!(column("format = 'string'", "value"), json!([null, "", "null"]));
    assert_eq!(column("metadata = ['key']\ntombstones = 'row'", "_key"), json!(["k", "k"]));

    let rejected = |keys| {
        rows_of(keys, &messages).outcome.rejections.iter().map(|it| it.0).collect::<Vec<_>>()
    };
    assert_eq!((rejected(""), rows_of("", &messages).rows.len()), (vec![11], 1));
    assert_eq!(rejected("tombstones = 'reject'"), [10, 11]);
}

#[test]
fn each_row_becomes_a_json_message_with_its_key_headers_and_origin() {
    let source = Message::new(r#"[{"n":9007199254740993},{"n":1e400}]"#)
        .with_key("k")
        .with_header("trace", "1")
        .with_header("Content-Type", "text/plain");
    let keys = "schema.columns = [{ name = 'n', type = 'json' }]";
    let mut stream = spec(keys).message_form().read(&batch_of(&[Message::new("[]"), source]));
    let sent = at_once(stream.next()).unwrap().unwrap();
    let expected = |body| {
        Message::new(body)
            .with_key("k")
            .with_header("trace", "1")
            .with_property("content_type", "application/json")
    };
    assert_eq!(sent[0].message, expected(r#"{"n":9007199254740993}"#));
    assert_eq!(sent[1].message, expected(r#"{"n":1e400}"#));
    assert_eq!(sent[1].origin.unwrap().to_string(), "00000000000000ab-11-1");
    assert_eq!(at_once(stream.next()), Ok(None));
    assert_eq!(stream.finish().rows, 2);
}

#[test]
fn a_message_with_many_rows_is_sent_in_several_chunks_and_in_order() {
    let body = json!((0..20_000).collect::<Vec<_>>()).to_string();
    let mut stream = spec("").message_form().read(&batch(&[body]));
    let chunks: Vec<_> = std::iter::from_fn(|| at_once(stream.next()).unwrap()).collect();
    assert!(chunks.len() > 1);
    assert!(chunks.iter().flatten().map(|it| it.origin.unwrap().row).eq(0..20_000));
}
