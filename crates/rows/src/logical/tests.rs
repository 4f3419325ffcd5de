use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::testing::{Decoded, decode, spec};

fn debezium(name: &str) -> Value {
    json!({"name": format!("io.debezium.{name}")})
}

/// The type of the column `v` and the JSON of each of its values, between spaces.
fn shown(decoded: &Decoded) -> String {
    assert_eq!((decoded.reasons(), decoded.outcome.rescued), (vec![], 0));
    let value = |line: &String| {
        let row: indexmap::IndexMap<&str, &RawValue> = serde_json::from_str(line).unwrap();
        row["v"].to_string()
    };
    let column = decoded.columns().iter().find_map(|it| it.strip_prefix("v ").map(str::to_owned));
    column.into_iter().chain(decoded.lines.iter().map(value)).collect::<Vec<_>>().join(" ")
}

fn row_schema(mut field: Value) -> Value {
    field["field"] = "v".into();
    json!({"type": "struct", "fields": [field]})
}

fn from_connect(field: Value, values: Value) -> String {
    let schema = row_schema(field);
    let body = |value| json!({"schema": schema, "payload": {"v": value}}).to_string();
    let bodies: Vec<_> = values.as_array().unwrap().iter().map(body).collect();
    shown(&decode(&spec("unwrap = 'connect'"), &bodies))
}

#[test]
fn infinite_and_far_times_are_times() {
    let (ends, far) = (r#""infinity" "-infinity""#, r#""-0043-03-15T10:00:00"#);
    for (name, values, column) in [
        ("Date", json!([2_146_033_979, -2_147_472_691]), format!("date {ends}")),
        ("MicroTimestamp", json!([i64::MAX, i64::MIN]), format!("timestamp_ntz {ends}")),
        ("NanoTimestamp", json!([i64::MAX, i64::MIN]), format!("timestamp_ntz {ends}")),
        (
            "Timestamp",
            json!([9223372036825200000_i64, -9223372036832400000_i64, -63517788000000_i64]),
            format!("timestamp_ntz {ends} {far}\""),
        ),
        (
            "ZonedTimestamp",
            json!(["infinity", "-infinity", "-0043-03-15T10:00:00.000Z", "+12345-01-01T01:00:00Z"]),
            format!(r#"timestamp {ends} {far}Z" "+12345-01-01T01:00:00Z""#),
        ),
    ] {
        assert_eq!(from_connect(debezium(&format!("time.{name}")), values), column);
    }
}

#[test]
fn a_declared_time_reads_the_text_of_infinity() {
    let spec = spec("schema.columns = [{ name = 'v', type = 'timestamp' }]");
    let bodies = [r#"{"v":"infinity"}"#, r#"{"v":"-infinity"}"#];
    assert_eq!(shown(&decode(&spec, &bodies)), r#"timestamp "infinity" "-infinity""#);
}

#[test]
fn a_databases_time_may_lie_outside_the_day() {
    let micros = json!([86_400_000_000_i64, 3_020_399_000_000_i64, -500_000]);
    assert_eq!(
        from_connect(debezium("time.MicroTime"), micros),
        r#"string "24:00:00.000000" "838:59:59.000000" "-00:00:00.500000""#
    );
}

#[test]
fn a_decimal_of_any_scale_keeps_every_digit() {
    let values = json!([
        {"scale": 20, "value": "EQfV61tbpNfG"},
        {"scale": 43, "value": "/w=="},
        {"scale": -2, "value": "ZA=="},
        {"scale": -2, "value": "AA=="},
    ]);
    assert_eq!(
        from_connect(debezium("data.VariableScaleDecimal"), values),
        format!(r#"string "3.14159265358979323846" "-0.{}1" "10000" "0""#, "0".repeat(42))
    );
    let hundreds =
        json!({"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "-2"}});
    assert_eq!(from_connect(hundreds, json!(["ZA=="])), r#"string "10000""#);
}

#[test]
fn json_is_a_document_even_if_that_is_null() {
    let texts = json!([r#"{"a": [1.50]}"#, r#""text""#, "null", null]);
    let schema = row_schema(debezium("data.Json"));
    let body = |text| json!({"schema": schema, "payload": {"v": text}}).to_string();
    let bodies: Vec<_> = texts.as_array().unwrap().iter().map(body).collect();
    let decoded = decode(&spec("unwrap = 'connect'"), &bodies);
    assert_eq!(shown(&decoded), r#"json {"a":[1.50]} "text" null null"#);
}
