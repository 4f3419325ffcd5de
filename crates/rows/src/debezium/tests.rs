use forebay_core::{Batch, Mark, Message};
use serde_json::{Value, json};

use super::{NEW_KEY, OLD_KEY, PLACEHOLDER};
use crate::fuzz::at_once;
use crate::keyed::SourceKind;
use crate::testing::{Keyed, drain, spec};
use crate::{RowSpec, Schemas};

const AUTO: &str = "unwrap = 'debezium'\nkey = 'auto'\n";
const NULL: Value = Value::Null;

fn envelope(op: &str, before: Value, after: Value) -> Value {
    let source = json!({
        "connector": "postgresql", "name": "shop", "db": "shop", "schema": "public",
        "table": "orders", "ts_ms": 1000, "lsn": 20, "sequence": r#"["10","20"]"#,
    });
    json!({"before": before, "after": after, "source": source, "op": op, "ts_ms": 2000})
}

fn in_topic(topic: &str, mut message: Message) -> Message {
    message.id = Some(format!("{topic}:0:1"));
    message.with_property("partition", 0).with_property("offset", 1_i64)
}

fn message(event: &Value) -> Message {
    let mut message = Message::new(event.to_string());
    let id = [&event["after"]["id"], &event["before"]["id"]].into_iter().find(|it| !it.is_null());
    message.key = id.map(|id| json!({"id": id}).to_string().into());
    let name = |key: &str| event["source"][key].as_str().unwrap_or_default();
    in_topic(&format!("shop.{}.{}", name("schema"), name("table")), message)
}

fn event(op: &str, before: Value, after: Value) -> Message {
    message(&envelope(op, before, after))
}

fn with_source(mut event: Value, source: Value) -> Message {
    source.as_object().unwrap().iter().for_each(|(key, it)| event["source"][key] = it.clone());
    message(&event)
}

fn tombstone(topic: &str, id: i64) -> Message {
    in_topic(topic, Message::default().with_key(json!({"id": id}).to_string()))
}

/// Gives a message's key and body Kafka Connect's envelope.
fn with_schemas(mut message: Message, fields: &Value) -> Message {
    let wrap = |schema: Value, payload: &[u8]| {
        format!(r#"{{"schema":{schema},"payload":{}}}"#, str::from_utf8(payload).unwrap()).into()
    };
    let image = |name| json!({"type": "struct", "fields": fields, "field": name});
    let value = json!({"type": "struct", "fields": [image("before"), image("after")]});
    message.body = message.body.map(|it| wrap(value, &it));
    message.key = message.key.map(|it| wrap(json!({"type": "struct", "fields": [fields[0]]}), &it));
    message
}

fn batch(messages: impl Into<Vec<Message>>) -> Batch {
    Batch::in_memory(Mark::default(), messages.into())
}

#[test]
fn a_target_with_no_key_gets_every_change() {
    let messages = [
        event("r", NULL, json!({"id": 1, "name": "ann", "n": 0})),
        event("u", NULL, json!({"id": 1, "name": PLACEHOLDER, "n": 2})),
        event("d", json!({"id": 1, "name": "", "n": 0}), NULL),
        tombstone("shop.public.orders", 1),
        event("d", json!({"id": 2, "name": "bob", "n": 0}), NULL),
        event("t", NULL, NULL),
    ];
    let history = at_once(drain(spec("unwrap = 'debezium'").pipeline(&batch(messages)))).unwrap();
    let rows = history.rows.iter().map(|it| json!([it["_op"], it["id"], it["name"], it["n"]]));
    let expected = json!([
        ["snapshot", 1, "ann", 0],
        ["update", 1, null, 2],
        ["delete", 1, null, null],
        ["delete", 2, "bob", 0],
        ["truncate", null, null, null],
    ]);
    assert_eq!(Value::from_iter(rows), expected);
    assert_eq!(history.columns()[3..], ["_op string", "_changed_at timestamp", "_rescued json"]);
    assert!(history.rows[0]["_changed_at"].as_str().unwrap().starts_with("1970-01-01T00:00:01"));
    assert_eq!(history.outcome.no_rows, 1);
}

#[test]
fn a_keyed_target_gets_each_operation_and_no_other_column() {
    let mut table = Keyed::new(spec(AUTO));
    let changes = table.take([
        event("c", NULL, json!({"id": 1, "name": "ann"})),
        event("d", json!({"id": 1, "name": ""}), NULL),
        tombstone("shop.public.orders", 1),
        event("t", NULL, NULL),
    ]);
    assert_eq!(
        changes,
        ["Upsert {id:1,name:ann}", "Delete {id:1}", "Delete {id:1}", "Truncate {}"]
    );
    assert_eq!(table.columns, ["id bigint", "name string", "_rescued json"]);
    let has_source = table.versions.iter().map(|it| it.source.is_some());
    assert_eq!(Vec::from_iter(has_source), [true, true, false, true]);
}

#[test]
fn every_form_of_placeholder_leaves_its_column_unchanged() {
    let list = |kind| json!({"type": "array", "items": {"type": kind}});
    let forms = [
        (json!({"type": "string"}), json!(PLACEHOLDER)),
        (json!({"type": "string", "name": "io.debezium.data.Json"}), json!(PLACEHOLDER)),
        (json!({"type": "bytes"}), json!("X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==")),
        (list("string"), json!([PLACEHOLDER])),
        (list("string"), json!(["b68a35a7-17ad-35b3-af2a-ae46edb4545a"])),
        (list("int32"), json!(PLACEHOLDER.as_bytes())),
        (json!({"type": "string"}), json!(json!({PLACEHOLDER: PLACEHOLDER}).to_string())),
        (json!({"type": "map", "values": {"type": "string"}}), json!({PLACEHOLDER: PLACEHOLDER})),
    ];
    for (mut field, value) in forms {
        field["field"] = "big".into();
        let fields = json!([{"type": "int32", "field": "id"}, field]);
        let update = with_schemas(event("u", NULL, json!({"id": 1, "big": value})), &fields);
        let changes = Keyed::new(spec(AUTO)).take([update.clone(), update]);
        assert_eq!(changes, ["Upsert {id:1} ~big"; 2], "{value}");
    }
}

#[test]
fn an_unchanged_value_comes_from_before_or_needs_a_column() {
    let (mut table, after) = (Keyed::new(spec(AUTO)), json!({"id": 1, "big": PLACEHOLDER}));
    assert!(table.take([event("u", NULL, after.clone())]).is_empty());
    table.assert_rejected(&["`big` was left out as unchanged"]);
    let changes = table.take([
        event("u", json!({"id": 1, "big": "long"}), after.clone()),
        event("u", json!({"id": 1, "big": ""}), after),
    ]);
    assert_eq!(changes, ["Upsert {id:1,big:long}", "Upsert {id:1} ~big"]);
}

#[test]
fn a_change_of_key_moves_the_row() {
    let date = json!({"type": "int32", "name": "io.debezium.time.Date", "field": "id"});
    let fields = json!([date, {"type": "string", "field": "big", "default": "none"}]);
    let messages = [
        event("d", json!({"id": 1, "big": "none"}), NULL).with_header(NEW_KEY, r#"{"id":2}"#),
        tombstone("shop.public.orders", 1).with_header(NEW_KEY, r#"{"id":2}"#),
        event("c", NULL, json!({"id": 2, "big": PLACEHOLDER})).with_header(OLD_KEY, r#"{"id":1}"#),
        event("c", NULL, json!({"id": 2, "big": "x"})).with_header(OLD_KEY, r#"{"id":1}"#),
    ];
    let expected = [
        "Delete {id:1970-01-02}",
        "Move {id:1970-01-03}",
        "Delete {id:1970-01-02}",
        "Upsert {id:1970-01-03} ~big",
        "Upsert {id:1970-01-03,big:x}",
    ];
    let declared = "schema.columns = [{ name = 'id', type = 'date', nullable = false }, \
                    { name = 'big', type = 'string', nullable = false }]";
    for keys in [AUTO, "unwrap = 'debezium'\nkey = ['id']", &format!("{AUTO}{declared}")] {
        let typed = messages.clone().map(|it| with_schemas(it, &fields));
        assert_eq!(Keyed::new(spec(keys)).take(typed), expected, "{keys}");
    }
    assert_eq!(Keyed::new(spec(&format!("{AUTO}{declared}"))).take(messages), expected);
}

#[test]
fn a_key_of_the_users_own_follows_before() {
    let mut table = Keyed::new(spec("unwrap = 'debezium'\nkey = ['mail']"));
    let row = |mail: &str| json!({"id": 1, "mail": mail});
    let changes = table.take([
        event("u", row("a"), row("b")),
        event("d", row("b"), NULL).with_header(NEW_KEY, r#"{"id":2}"#),
        tombstone("shop.public.orders", 1),
        event("d", row(""), NULL),
    ]);
    assert_eq!(changes, ["Delete {mail:a}", "Upsert {mail:b,id:1}", "Delete {mail:b}"]);
    table.assert_rejected(&["REPLICA IDENTITY FULL"]);
}

#[test]
fn positions_follow_the_databases_log() {
    let at = |op, source| with_source(envelope(op, NULL, json!({"id": 1})), source);
    let wal = |op, sequence: &str| at(op, json!({"sequence": sequence}));
    let binlog = |file: &str, pos: u32, row: u32| {
        at("u", json!({"connector": "mysql", "server_id": 1, "file": file, "pos": pos, "row": row}))
    };
    let logs = [
        vec![
            wal("r", r#"[null,"5"]"#),
            wal("c", r#"[null,"7"]"#),
            wal("u", r#"["9","30"]"#),
            wal("u", r#"["40","12"]"#),
            at("u", json!({"sequence": null, "lsn": 300})),
        ],
        vec![binlog("b.9", 700, 0), binlog("b.9", 700, 1), binlog("b.10", 4, 0)],
    ];
    let positions = logs.map(|log| {
        let mut table = Keyed::new(spec(AUTO));
        table.take(log);
        let positions = Vec::from_iter(table.versions.iter().map(|it| it.source.unwrap()));
        assert!(positions.is_sorted_by(|a, b| a.scope == b.scope && a.position < b.position));
        positions
    });
    let kinds = Vec::from_iter(positions[0][..3].iter().map(|it| it.kind));
    assert_eq!(kinds, [SourceKind::Snapshot, SourceKind::FirstInLog, SourceKind::Log]);
    assert_eq!((positions[1].len(), positions[1][0].changed_micros), (3, 1_000_000));
    let mut table = Keyed::new(spec(AUTO));
    table.take([at("r", json!({"snapshot": "incremental"}))]);
    assert_eq!(table.versions[0].source, None);
}

#[test]
fn what_changes_no_row_has_no_route() {
    let keys = json!({"mode": "payload", "unwrap": "debezium", "key": "auto"});
    let keys = forebay_core::settings::Settings::from_json(keys);
    let routed = RowSpec::parse_routed(&keys, &Schemas::default(), "", &["_table".into()]).unwrap();
    let key =
        r#"{"schema":{"type":"struct","fields":[],"name":"a.b.lines.Key"},"payload":{"id":1}}"#;
    let mut router = routed.router(&batch([
        message(&json!({"ts_ms": 1})),
        message(&json!({"status": "BEGIN", "id": "5:7", "event_count": null, "ts_ms": 1})),
        message(&json!({"source": {"db": "shop"}, "ddl": "drop table a", "tableChanges": []})),
        message(&json!({"op": "m", "source": {"table": ""}, "message": {"prefix": "p"}})),
        event("c", NULL, json!({"id": 1})),
        tombstone("shop.public.parts", 1),
        Message::default().with_key(key),
    ]));
    let routed = at_once(router.next_chunk()).unwrap().unwrap();
    let names = routed.iter().map(|(_, routes)| &router.route(routes[0]).0[0]);
    assert_eq!(Vec::from_iter(names), ["orders", "parts", "lines"]);
    let outcome = router.finish();
    assert_eq!((outcome.no_rows, outcome.rejections.len()), (4, 0));
}

#[test]
fn a_bad_event_is_one_dead_letter() {
    let (mut table, mut keyless) = (Keyed::new(spec(AUTO)), event("c", NULL, json!({"id": 1})));
    keyless.key = None;
    let changes = table.take([
        keyless,
        event("x", NULL, json!({"id": 1})),
        message(&json!({"id": 1, "status": "new", "ts_ms": 5})),
        event("c", NULL, NULL),
        event("c", NULL, json!("{}")),
        Message::new("[1]"),
        event("c", NULL, json!({"id": 2})),
    ]);
    assert_eq!(changes, ["Upsert {id:2}"]);
    let reasons = ["has no key", "operation \"x\"", "no `op`", "no row in", "MongoDB", "no object"];
    table.assert_rejected(&reasons);
}

#[test]
fn one_table_takes_one_source_unless_its_key_tells_them_apart() {
    let insert = |schema: &str| {
        with_source(envelope("c", NULL, json!({"id": 1})), json!({"schema": schema}))
    };
    let mut table = Keyed::new(spec(AUTO));
    table.take([insert("a")]);
    let changes = table.take([insert("b"), tombstone("shop.b.orders", 1), insert("a")]);
    assert_eq!(changes, ["Upsert {id:1}"]);
    table.assert_rejected(&[
        "is to `shop.b.orders`, and the target holds the rows of `shop.a.orders`",
    ]);

    let mut table = Keyed::new(spec("unwrap = 'debezium'\nkey = ['_schema', 'id']"));
    let changes = table.take([
        insert("a"),
        insert("b"),
        tombstone("shop.b.orders", 1),
        event("t", NULL, NULL),
    ]);
    let expected =
        ["Upsert {id:1,_schema:a}", "Upsert {id:1,_schema:b}", "Delete {id:1,_schema:b}"];
    assert_eq!(changes, expected);
    table.assert_rejected(&["was truncated"]);
}

#[test]
fn values_with_no_schema_raise_notices_or_follow_a_declared_one() {
    let row = json!({
        "id": 1, "amount": "JxA=", "ordered_on": 20513, "created_at": 1_772_359_200_000_000_i64,
        "free": {"scale": 2, "value": "JxA="},
    });
    let batch = batch([event("c", NULL, row.clone())]);
    at_once(drain(spec(AUTO).pipeline(&batch))).unwrap();
    let notices = String::from_iter(batch.notices().list().into_iter().map(|it| it.message));
    assert!(notices.contains("`amount`, `free` may be decimals"), "{notices}");
    assert!(notices.contains("`ordered_on`, `created_at` may be dates"), "{notices}");

    let declared = "schema.columns = [{ name = 'id', type = 'int' }, \
                    { name = 'day', type = 'date', path = '$.ordered_on' }, \
                    { name = 'created_at', type = 'timestamp_ntz' }, { name = 'free', type = 'int' }]";
    let changes = Keyed::new(spec(&format!("{AUTO}{declared}"))).take([event("c", NULL, row)]);
    assert!(changes[0].starts_with("Upsert {id:1,day:2026-03-01,created_at:2026-03-01T10:00:00"));
    assert!(changes[0].ends_with("free:100}"), "{changes:?}");
}

#[test]
fn a_path_to_after_points_to_the_envelope() {
    let mut table = Keyed::new(spec("rows = '$.after'\nkey = ['id']"));
    table.take([
        event("d", json!({"id": 1}), NULL),
        event("u", NULL, json!({"id": 1, "big": PLACEHOLDER})),
    ]);
    table.assert_rejected(&["`unwrap = \"debezium\"`"; 2]);
}

#[cfg(feature = "sql")]
#[test]
fn where_keeps_the_table_equal_to_the_rows_that_match() {
    let mut table =
        Keyed::new(spec(&format!("{AUTO}where = \"_table = 'orders' and state <> 'x'\"")));
    let row = |state: &str| json!({"id": 1, "state": state});
    let other = |event| with_source(event, json!({"table": "parts"}));
    let changes = table.take([
        event("c", NULL, row("new")),
        event("c", NULL, row("x")),
        event("u", NULL, row("x")),
        event("u", NULL, row(PLACEHOLDER)),
        event("d", json!({"id": 2, "state": null}), NULL),
        event("t", NULL, NULL),
        other(envelope("u", NULL, row("x"))),
        other(envelope("d", row("new"), NULL)),
        other(envelope("t", NULL, NULL)),
        tombstone("shop.public.parts", 1),
    ]);
    assert_eq!(
        changes,
        ["Upsert {id:1,state:new}", "Delete {id:1}", "Delete {id:2}", "Truncate {}"]
    );
    table.assert_rejected(&["`where` needs `state`"]);
    assert_eq!(table.outcome.filtered, 5);
}

#[cfg(feature = "sql")]
#[test]
fn a_value_stays_unchanged_through_mask_and_select() {
    let row = |big: &str| json!({"id": 1, "n": "a", "big": big, "secret": big});
    let messages = [event("c", NULL, row("long")), event("u", NULL, row(PLACEHOLDER))];
    let masked = format!("{AUTO}mask = {{ big = 'last(1)', secret = 'drop' }}\n");
    let select = "select = ['*', 'upper(big) as loud', 'big as copy', '_table']";
    let changes = Keyed::new(spec(&format!("{masked}{select}"))).take(messages.clone());
    assert_eq!(changes[1], "Upsert {id:1,n:a,_table:orders} ~big ~loud ~copy");
    let mut table = Keyed::new(spec(&format!("{masked}select = ['id', 'concat(n, big) as both']")));
    assert_eq!(table.take(messages).len(), 1);
    table.assert_rejected(&["`select` needs `big`"]);
}
