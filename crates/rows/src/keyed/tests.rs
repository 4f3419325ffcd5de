//! Keyed targets of streams that are not Debezium's.

use forebay_core::{Message, Timestamp};

use crate::testing::{Keyed, spec, try_spec};

fn body(json: &str) -> Message {
    Message::new(json.to_owned())
}

fn keyed(key: &str, json: &str) -> Message {
    body(json).with_key(key.to_owned())
}

fn tombstone(key: &str) -> Message {
    Message::default().with_key(key.to_owned())
}

fn target(keys: &str) -> Keyed {
    Keyed::new(spec(keys))
}

#[test]
fn a_row_with_no_key_takes_its_whole_message_to_the_dead_letters() {
    let mut table = target("key = ['ID']");
    let bodies = [r#"{"id":1}"#, r#"[{"id":2},{"id":null}]"#, r#"{"n":3}"#];
    assert_eq!(table.take(bodies.map(body)), ["Upsert {id:1}"]);
    assert_eq!(table.key, ["id"]);
    table.assert_rejected(&["part of the key", "part of the key"]);
}

#[test]
fn a_version_has_the_place_in_the_spool_and_at_the_broker() {
    let mut kafka =
        body(r#"{"id":1}"#).with_property("partition", 3).with_property("offset", 9_i64);
    (kafka.id, kafka.published_at) = (Some("t:3:9".into()), Some(Timestamp::from_micros(5)));
    let streamed = body(r#"{"id":1}"#).with_header("x-stream-offset", 4_i64);
    for keys in ["key = ['id']", "key = ['_seq']\nmode = 'passthrough'"] {
        let mut table = target(keys);
        table.take([kafka.clone(), streamed.clone(), body(r#"{"id":1}"#)]);
        let places = table.versions.iter().map(|it| (it.spool.seq, it.broker.map(|it| it.offset)));
        assert_eq!(Vec::from_iter(places), [(0, Some(9)), (1, Some(4)), (2, None)]);
        assert_eq!(table.versions[0].broker.unwrap().published_micros, 5);
    }
}

#[test]
fn a_version_column_outranks_the_order_of_arrival() {
    let mut table = target("key = ['id']\nversion = 'at'\ntombstones = 'delete'");
    let (newer, older) = ("2026-01-01T10:00:00Z", "2026-01-01T11:00:00+02:00");
    let row = |at| body(&format!(r#"{{"id":1,"at":"{at}"}}"#));
    table.take([row(newer), row(older), body(r#"{"id":1}"#), tombstone("1")]);
    table.assert_rejected(&["`at`: it orders the changes"]);
    let [newer, older, deleted] = table.versions[..] else { panic!("three changes") };
    assert!(older.is_older_than(&newer) && deleted.source.is_none());
}

#[test]
fn auto_takes_the_fields_of_the_messages_key() {
    let mut table = target("key = 'auto'");
    let enveloped = r#"{"schema":{"type":"struct","fields":[]},"payload":{"b":"y","a":2}}"#;
    let changes = table.take([
        keyed(r#"{"a":1,"b":"x"}"#, r#"{"a":1,"n":5}"#),
        tombstone(enveloped),
        keyed("1", r#"{"a":1}"#),
        body(r#"{"a":1}"#),
    ]);
    assert_eq!(changes, ["Upsert {a:1,n:5,b:x}", "Delete {a:2,b:y}"]);
    assert_eq!(table.key, ["a", "b"]);
    table.assert_rejected(&["a single value", "has no key"]);
    table.take([keyed(r#"{"n":5}"#, r#"{"a":1,"n":5}"#)]);
    table.assert_rejected(&["the message's key is (n), and the table's is (a, b)"]);
}

#[test]
fn a_tombstone_deletes_a_named_key_only_when_asked() {
    let messages = [keyed("2", r#"{"id":2}"#), tombstone("2")];
    let mut table = target("key = ['id']");
    assert_eq!(table.take(messages.clone()), ["Upsert {id:2}"]);
    table.assert_rejected(&["`tombstones = \"delete\"`"]);
    let mut table = target("key = ['id']\ntombstones = 'delete'");
    assert_eq!(table.take(messages), ["Upsert {id:2}", "Delete {id:2}"]);
    assert_eq!(table.take([tombstone("\"3\""), Message::default()]), ["Delete {id:3}"]);
    table.assert_rejected(&["tombstone has no key"]);
    assert_eq!(table.columns[0], "id bigint");
}

#[test]
fn a_tombstones_key_is_typed_selected_and_masked_as_a_row_is() {
    let shaping = "select = ['code as id', '10 / n as share']\nmask = { code = 'hash' }\n\
                   mask_key = 'k'\nwhere = 'n > 0'\ntombstones = 'delete'\n";
    let declared = "schema.columns = [{ name = 'code', type = 'decimal(5,2)', path = '$.c' }, \
                    { name = 'n', type = 'int', nullable = false }]\n";
    let cases = [
        ("key = ['id']", "", "1.5", r#"{"code":1.5,"n":5}"#),
        ("key = 'auto'", "", r#"{"code":1.5}"#, r#"{"n":5}"#),
        ("key = ['id']", declared, "1.5", r#"{"c":1.50,"n":5}"#),
        ("key = 'auto'", declared, r#"{"c":1.5}"#, r#"{"c":1.50,"n":5}"#),
    ];
    for (key, schema, message_key, row) in cases {
        let mut table = target(&[shaping, schema, key].concat());
        let changes = table.take([keyed(message_key, row), tombstone(message_key)]);
        table.assert_rejected(&[]);
        let hash = &changes[0]["Upsert {id:".len()..][..64];
        assert_eq!(changes[1], format!("Delete {{id:{hash}}}"), "{key} {schema}");
        assert_eq!(table.key, ["id"]);
    }
}

#[test]
fn a_delete_needs_only_its_key() {
    let mut table = target(
        "key = ['id']\ndelete_when = \"op = 'D'\"\nwhere = \"kind = 'a'\"\n\
         select = ['id', 'cast(n as int) as n']\n\
         schema.columns = [{ name = 'id', type = 'int' }, { name = 'op', type = 'string' }, \
         { name = 'kind', type = 'string' }, { name = 'n', type = 'string', nullable = false }]",
    );
    let bodies = [
        r#"{"id":1,"kind":"a","n":"5"}"#,
        r#"{"id":1,"op":"D"}"#,
        r#"{"id":2,"op":"D","kind":"a","n":"gone"}"#,
        r#"{"id":3,"op":"D","kind":"b"}"#,
        r#"{"id":4,"kind":"a"}"#,
    ];
    let changes = table.take(bodies.map(body));
    assert_eq!(changes, ["Upsert {id:1,n:5}", "Delete {id:1}", "Delete {id:2}"]);
    table.assert_rejected(&["column `n`: the value is null or missing"]);
    assert_eq!(table.outcome.filtered, 1);
}

#[test]
fn partial_tells_an_absent_field_from_a_null() {
    let bodies = [r#"{"id":1,"a":"x","b":"y"}"#, r#"{"id":1,"a":null}"#, r#"{"id":1}"#].map(body);
    let changes = target("key = ['id']\npartial = true").take(bodies.clone());
    assert_eq!(changes[1..], ["Upsert {id:1} ~b ~_rescued", "Upsert {id:1} ~a ~b ~_rescued"]);
    let shaped = "key = ['id']\npartial = true\nmask = { b = 'last(1)' }\n";
    let mut table = target(&format!("{shaped}select = ['id', 'upper(a) as u', 'b as c']"));
    let changes = table.take(bodies.clone());
    assert_eq!(changes[1..], ["Upsert {id:1} ~c ~_rescued", "Upsert {id:1} ~u ~c ~_rescued"]);
    let mut table = target(&format!("{shaped}select = ['id', 'concat(a, b) as both']"));
    assert_eq!(table.take(bodies).len(), 2);
    table.assert_rejected(&["`select` needs `b`"]);
}

#[test]
fn keys_that_cannot_work_are_refused() {
    let window = "watermark = { column = '_received_at', delay = '1s' }\n";
    let cases = [
        ("key = 'id'", "key", "neither a list"),
        ("key = ['a', 'A']", "key", "twice"),
        ("version = 'v'", "version", "no `key`"),
        ("key = []\npartial = true", "partial", "no `key`"),
        ("tombstones = 'delete'", "tombstones", "no `key`"),
        ("key = 'auto'\nmode = 'message'", "key", "whole messages"),
        ("key = ['id']\ndelete_when = 'op ='", "delete_when", "not an SQL expression"),
        (&format!("{window}key = 'auto'"), "key", "watermark or window"),
        ("key = 'auto'\nunwrap = 'debezium'\npartial = true", "partial", "needless"),
        ("unwrap = 'debezium'\nrows = '$.after'", "rows", "finds the rows itself"),
        ("key = 'auto'\nunwrap = 'debezium'\nwhere = \"_table = 'a' or n > 1\"", "where", "both"),
    ];
    for (keys, place, problem) in cases {
        let error = try_spec(keys).unwrap_err();
        assert!(error.path == [place] && error.message.contains(problem), "{keys}: {error:?}");
    }
}
