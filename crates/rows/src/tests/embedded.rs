//! JSON inside strings, and documents that follow one another.

use serde_json::{Value, json};

use crate::testing::{decode, spec};

fn rows(keys: &str, body: &Value) -> Result<Value, String> {
    let mut decoded = decode(&spec(keys), &[body.to_string()]);
    if let Some(reason) = decoded.reasons().first() {
        return Err((*reason).to_owned());
    }
    decoded.rows.iter_mut().for_each(|row| _ = row.as_object_mut().unwrap().remove("_rescued"));
    Ok(decoded.rows.into())
}

#[test]
fn a_path_reads_a_string_as_it_would_the_json_in_it() {
    let order = json!({"id": 7, "lines": [{"n": 1.5, "note": "{\"a\": 1}"}, {"n": 2}]});
    let columns = |list: &str| format!("schema.columns = [{list}]");
    for keys in [
        "rows = '$.m'".to_owned(),
        "rows = '$.m.lines[*]'".to_owned(),
        "rows = '$.m.lines'\nmask = { note = 'drop' }".to_owned(),
        columns(
            "{ name = 'a', type = 'double', path = 'm.lines[0].n' }, { name = 'm', type = 'json' }",
        ),
        columns("{ name = 'm', type = 'struct<id:int,lines:array<struct<n:double>>>' }"),
        format!(
            "rows = '$.m.lines[*]'\n{}",
            columns("{ name = 'id', type = 'int', path = '$.m.id' }")
        ),
        format!("rows = '$.own[*]'\n{}", columns("{ name = 'id', type = 'int', path = '$.m.id' }")),
    ] {
        let [plain, quoted] =
            [order.clone(), order.to_string().into()].map(|m| json!({"m": m, "own": [{}]}));
        let expected = rows(&keys, &plain).unwrap();
        assert_eq!(rows(&keys, &quoted), Ok(expected.clone()), "{keys}");
        assert_eq!(rows(&keys, &quoted.to_string().into()), Ok(expected), "twice, with {keys}");
    }
}

#[test]
fn a_path_into_what_holds_no_json_is_rejected() {
    let column = "schema.columns = [{ name = 'a', type = 'int', path = 'm.a' }]";
    let outer =
        "rows = '$.own[*]'\nschema.columns = [{ name = 'a', type = 'int', path = '$.m.a' }]";
    for keys in ["rows = '$.m.a'", column, outer] {
        for m in [json!("text"), json!(5), json!("{\"a\": 1")] {
            assert!(rows(keys, &json!({"m": m, "own": [{}]})).is_err(), "{keys}: {m}");
        }
    }
    assert!(rows(column, &json!({"m": [1]})).is_err());
    assert!(rows("", &json!("{\"a\": 1")).is_err());
    for m in [json!(""), json!([]), Value::Null] {
        assert_eq!(rows(column, &json!({"m": m})), Ok(json!([{"a": null}])));
    }
}

#[test]
fn a_string_that_no_path_enters_stays_as_it_is() {
    assert_eq!(rows("", &json!({"m": "{\"a\":1}"})), Ok(json!([{"m": "{\"a\":1}"}])));
    assert_eq!(
        rows("", &json!(["[1] x", "{a}"])),
        Ok(json!([{"value": "[1] x"}, {"value": "{a}"}]))
    );
    let value = "schema.columns = [{ name = 'value', type = 'string' }]";
    assert_eq!(rows(value, &json!("{\"a\":1}")), Ok(json!([{"value": "{\"a\":1}"}])));
}

#[test]
fn documents_may_follow_one_another_on_one_line() {
    let decoded = decode(&spec(""), &[r#"{"a":1}{"a":2} [{"a":3}]"#, r#"{"a":1},{"a":2}"#, "1 2"]);
    assert_eq!(decoded.rows.iter().map(|it| &it["a"]).collect::<Vec<_>>(), [1, 2, 3]);
    assert_eq!(decoded.reasons().len(), 2);
}

#[test]
fn epochs_may_count_days_or_nanoseconds() {
    let keys = "schema.columns = [{ name = 'd', type = 'date', pattern = 'epoch_days' }, \
                { name = 't', type = 'timestamp', pattern = 'epoch_ns' }]";
    let row = json!({"d": 20148, "t": 1_740_787_200_123_456_789_i64});
    assert_eq!(
        rows(keys, &row),
        Ok(json!([{"d": "2025-03-01", "t": "2025-03-01T00:00:00.123456Z"}]))
    );
}
