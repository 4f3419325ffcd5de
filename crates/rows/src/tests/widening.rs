//! Columns that follow their data, and those that have stopped.

use forebay_core::{Batch, Mark, Message};
use serde_json::{Value, json};

use crate::testing::{Log, batch, spec};
use crate::types::Type;
use crate::{Step, fuzz::at_once, to_messages};

fn bodies(values: &[&str]) -> Vec<String> {
    values.iter().map(|value| format!(r#"{{"v":{value}}}"#)).collect()
}

/// The column's type, and each row's value followed by anything rescued.
fn column(log: &Log) -> (String, String) {
    let value = |line: &String| {
        let line = line.strip_prefix(r#"{"v":"#).unwrap().strip_suffix('}').unwrap();
        line.replace(r#","_rescued":null"#, "").replace(r#","_rescued":"#, "")
    };
    (log.columns()[0][2..].to_owned(), log.lines().iter().map(value).collect::<Vec<_>>().join(" "))
}

#[test]
fn a_young_column_takes_the_join_of_its_values_in_any_batches() {
    const ZEROS: &str = "000000000000000000";
    let cases: &[(&[&str], &str, &str)] = &[
        (&["0", "31", "0.75"], "double", "0.0 31.0 0.75"),
        (
            &["9007199254740993", "0.5"],
            "decimal(38,18)",
            &format!("9007199254740993.{ZEROS} 0.5{}", &ZEROS[1..]),
        ),
        (
            &["0.5", "-9007199254740993"],
            "decimal(38,18)",
            &format!("0.5{} -9007199254740993.{ZEROS}", &ZEROS[1..]),
        ),
        (&["1", "18446744073709551615"], "decimal(38,0)", "1 18446744073709551615"),
        (&["9007199254740993", "1e30"], "string", r#""9007199254740993" "1e30""#),
        (
            &[r#""n/a""#, "13.5", r#"" - ""#],
            "double",
            r#"null{"$.v":"n/a"} 13.5 null{"$.v":" - "}"#,
        ),
        (&["true", r#""""#], "boolean", r#"true null{"$.v":""}"#),
        (&["1", r#""n/a""#, r#""x""#], "string", r#""1" "n/a" "x""#),
        (
            &["3", "1.50", "1E3", "3.0", "false", r#""x""#],
            "string",
            r#""3" "1.50" "1E3" "3.0" "false" "x""#,
        ),
        (
            &["0.12345678901234567891", "1"],
            "double",
            r#"0.12345678901234568{"$.v":0.12345678901234567891} 1.0"#,
        ),
        (&["0.12345678901234567891", r#""x""#], "string", r#""0.12345678901234567891" "x""#),
        (&["1e999"], "string", r#""1e999""#),
        (&["1", "2.50", r#""1""#, "true", "[]"], "json", r#"1 2.50 "1" true []"#),
        (&[r#"{"a":1,"b":null}"#, r#"{"a":"x"}"#, "7"], "json", r#"{"a":1,"b":null} {"a":"x"} 7"#),
        (&["[1]", "[0.5,null]", r#"[{"a":1}]"#], "array<json>", r#"[1] [0.5,null] [{"a":1}]"#),
    ];
    for (values, kind, expected) in cases {
        for size in [1, 2, 100] {
            let log = Log::of(&spec(""), &bodies(values), size);
            assert_eq!(
                column(&log),
                ((*kind).to_owned(), (*expected).to_owned()),
                "{values:?} in {size}"
            );
        }
    }
}

#[test]
fn an_object_whose_keys_are_ids_becomes_a_map() {
    let cart = |id: usize| json!({"qty": {format!("sku-{id}"): id, "gone": null}});
    let carts: Vec<_> = (0..200).map(|id| cart(id).to_string()).collect();
    for size in [1, 30, 200] {
        let log = Log::of(&spec(""), &carts, size);
        assert_eq!(log.columns(), ["qty map<string,bigint>"]);
        assert_eq!(log.rows(), (0..200).map(cart).collect::<Vec<_>>());
    }
}

fn established(value: &str, later: &[&str], batch_size: usize) -> Log {
    Log::of(&spec(""), &bodies(&[&vec![value; 10_000], later].concat()), batch_size)
}

#[test]
fn an_established_column_widens_as_a_number_and_never_changes_its_kind() {
    for size in [3000, 20_000] {
        let log = established("1", &[r#""oops""#, "0.5", r#""12.5""#, r#""n/a""#, "[1]"], size);
        let (kind, values) = column(&log);
        assert_eq!(kind, "double");
        assert!(values.ends_with(r#" 1.0 0.5 12.5 null{"$.v":"n/a"}"#));
        let [text, list] = &log.reasons[..] else { panic!("{:?}", log.reasons) };
        let start = r#"column `v`: "oops" at $.v does not fit bigint, and the column is too well"#;
        assert!(text.starts_with(start), "{size}: {text}");
        assert!(
            list.contains("[1] at $.v does not fit double")
                && list.contains("forebay schema widen")
        );
    }
}

#[test]
fn an_established_column_takes_text_only_where_it_is_plainly_a_number() {
    let log =
        established("1", &[r#""00501""#, r#""+49""#, r#""1e3""#, r#""7""#, r#""12.5""#], 4000);
    let (kind, values) = column(&log);
    assert_eq!((kind.as_str(), log.reasons.len()), ("double", 3));
    assert!(values.ends_with(" 1.0 7.0 12.5"));
}

#[test]
fn a_value_that_a_repeated_key_overrides_need_not_fit() {
    let log = Log::of(&spec(""), &[r#"{"a":"x","a":3}"#], 1);
    assert_eq!(log.lines(), [r#"{"a":3,"_rescued":{"$.a":"x"}}"#]);
}

#[test]
fn a_message_that_is_rejected_adds_no_column_and_widens_none() {
    let mut log = established("1", &[], 10_000);
    let later = [r#"{"w":1}"#, r#"{"new":1,"w":"x","v":"oops"}"#];
    log.deliver(&spec(""), &batch(&later)).unwrap();
    assert_eq!(
        (log.columns(), log.reasons.len()),
        (vec!["v bigint".to_owned(), "w bigint".to_owned()], 1)
    );
}

#[test]
fn an_established_struct_gains_fields_but_not_hundreds() {
    let wide: Value = (0..3000).map(|id| (format!("k{id}"), json!(id))).collect();
    let log = established(r#"{"a":1}"#, &[&wide.to_string(), r#"{"b":2}"#], 20_000);
    assert_eq!(log.columns(), ["v struct<a:bigint,b:bigint>"]);
    assert!(log.reasons[0].contains("more than 500 fields"), "{:?}", log.reasons);
}

#[test]
fn a_frozen_table_takes_only_what_needs_no_rewrite() {
    let mut log = Log::of(&spec(""), &[r#"{"v":1,"tags":[],"opts":{}}"#], 1);
    log.schema.freeze("it is frozen");
    let later =
        [r#"{"v":0.5}"#, r#"{"v":2.0,"tags":[{"a":1}],"opts":{"a":1},"new":1}"#, r#"{"new":0.5}"#];
    let before = log.schema.clone();
    log.deliver(&spec(""), &batch(&later)).unwrap();
    assert_eq!(log.columns(), ["v bigint", "tags array<json>", "opts json", "new double"]);
    assert_eq!(before.widenings(&log.schema), []);
    assert_eq!(log.reasons, ["column `v`: 0.5 at $.v does not fit bigint, and it is frozen"]);
}

#[test]
fn a_chosen_type_must_hold_the_columns_values() {
    let mut schema = Log::of(&spec(""), &[r#"{"id":9007199254740993,"l":[{"n":1}]}"#], 1).schema;
    let refusal = schema.widen("id", &Type::Double, false).unwrap_err();
    assert!(refusal.contains("choose decimal(38,18)"), "{refusal}");
    assert!(schema.widen("l.m", &Type::Double, false).unwrap_err().contains("unknown field `m`"));
    schema.widen("l.n", &Type::Double, false).unwrap();
    assert_eq!(schema.columns()[1].kind().to_string(), "array<struct<n:double>>");
}

#[test]
fn every_key_of_a_column_has_one_form() {
    let keys: [&[u8]; 3] = [b"abc", b"\0\0\0\0\x03\n", b"\xFF"];
    let messages = keys.map(|key| Message::new("{}").with_key(key.to_vec()));
    for size in [1, 3] {
        let (mut log, spec) = (Log::default(), spec("metadata = ['key']"));
        for messages in messages.chunks(size) {
            log.deliver(&spec, &Batch::in_memory(Mark::default(), messages.to_vec())).unwrap();
        }
        assert_eq!(log.columns(), ["_key binary"]);
        assert_eq!(
            json!(log.rows()),
            json!([{"_key": "YWJj"}, {"_key": "AAAAAAMK"}, {"_key": "/w=="}])
        );
    }
}

#[test]
fn replayed_rows_keep_their_types_values_and_metadata() {
    let kinds = [
        ("int", "1"),
        ("float", "0.1"),
        ("double", r#""NaN""#),
        ("decimal(38,2)", "123456789012345678901234.50"),
        ("binary", r#""/wA=""#),
        ("date", r#""0001-01-01""#),
        ("timestamp", r#""2025-03-01T10:00:00.123456+01:00""#),
        ("timestamp_ntz", r#""2025-03-01""#),
        ("json", r#"{"a":[1.50,null]}"#),
        ("map<string,array<date>>", r#"{"k":["2025-03-01",null]}"#),
        ("struct<a:decimal(9,2),`b c`:string>", r#"{"a":1,"b c":"n/a"}"#),
        ("decimal(5,1)", "null"),
    ];
    let each = |spell: fn(usize, (&str, &str)) -> String| {
        kinds.into_iter().enumerate().map(|(at, it)| spell(at, it)).collect::<Vec<_>>().join(",")
    };
    let columns = each(|at, (kind, _)| format!("{{ name = 'c{at}', type = '{kind}' }}"));
    let body = format!(r#"{{{},"extra":1}}"#, each(|at, (_, value)| format!(r#""c{at}":{value}"#)));
    let declared =
        spec(&format!("metadata = ['source']\nunknown = 'rescue'\nschema.columns = [{columns}]"));
    let (mut pipeline, original) =
        (declared.pipeline(&batch(&[&body])), Log::of(&declared, &[&body], 1));
    at_once(pipeline.next()).unwrap();
    let Ok(Step::Rows(rows)) = at_once(pipeline.next()) else { panic!("no rows") };

    let (mut replayed, messages) = (Log::default(), to_messages(&rows.batch, true).unwrap());
    replayed.deliver(&spec("").replayed(), &Batch::in_memory(Mark::default(), messages)).unwrap();
    assert_eq!((replayed.columns(), replayed.lines()), (original.columns(), original.lines()));
}
