use forebay_core::{Batch, Mark, Message};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::fuzz::at_once;
use crate::testing::{Decoded, Log, decode, drain, spec, try_spec};

const KEY: &str = "mask_key = 'key'\n";
/// The test vector that is widely published for HMAC-SHA-256 under the key "key".
const FOX: &str = "The quick brown fox jumps over the lazy dog";
const FOX_HASH: &str = "f7bc83f430538424b13298e6aa6fb143ef4d59a14946175997479dbc2d1a3cd8";
const SCHEMA: &str =
    "schema.columns = [{ name = 'id', type = 'int' }, { name = 'total', type = 'decimal(9,2)' },
    { name = 'who', type = 'struct<mail:string,age:int>' }]\n";

fn run(keys: &str, bodies: &[&str]) -> Decoded {
    decode(&spec(keys), bodies)
}

/// The rows without their nulls.
fn rows(decoded: &Decoded) -> Value {
    let mut rows = decoded.rows.clone();
    rows.iter_mut()
        .for_each(|row| row.as_object_mut().expect("a row").retain(|_, it| !it.is_null()));
    rows.into()
}

#[test]
fn a_filtered_row_teaches_its_table_nothing() {
    let bodies = [r#"{"type":"health","v":"up","ping":1}"#, r#"{"TYPE":"sale","v":2}"#, "{}"];
    let decoded = run("where = \"type <> 'health'\"", &bodies);
    assert_eq!(decoded.columns(), ["TYPE string", "v bigint", "_rescued json"]);
    assert_eq!((decoded.outcome.rows, decoded.outcome.filtered), (1, 2));
}

#[test]
fn a_path_into_a_string_of_json_is_neither_null_nor_unmasked() {
    for keys in ["where = 'inner.n = 1'", "mask.'inner.n' = 'null'"] {
        let decoded = run(keys, &[r#"{"inner":"{\"n\":1}"}"#]);
        assert!(decoded.reasons()[0].contains("a string that holds JSON"), "{keys}");
    }
}

#[test]
fn each_value_is_compared_with_its_own_type_whatever_else_the_batch_has() {
    let values = ["9", "1000.5", "\"1001\"", "\"n/a\"", "\"much\"", "null", "9007199254740993"];
    let bodies: Vec<_> = values.iter().map(|it| format!(r#"{{"v":{it}}}"#)).collect();
    for size in [1, 7] {
        let log = Log::of(&spec("where = 'v > 1000'"), &bodies, size);
        assert_eq!(log.rows(), ["1000.5", "1001", "9007199254740993"].map(|it| json!({"v": it})));
        assert!(
            matches!(&log.reasons[..], [only] if only.starts_with("`where` fails on `v > 1000`"))
        );
    }
}

#[test]
fn nothing_wraps_and_a_failure_takes_only_its_own_message() {
    for (expression, bad) in [
        ("v + 1", "9223372036854775807"),
        ("-v", "-9223372036854775808"),
        ("v * v", "1e200"),
        ("10 / v", "0"),
        ("10.5 % v", "0.0"),
        ("10 // v", "0"),
        ("cast(v as int)", "3000000000"),
        ("cast(v as decimal(4,2))", "100"),
    ] {
        let bodies = [r#"{"v":2}"#, &format!(r#"[{{"v":1}},{{"v":{bad}}}]"#), r#"{"v":5}"#];
        let decoded = run(&format!("select = ['{expression} as x']"), &bodies);
        assert_eq!(decoded.rows.len(), 2, "{expression}");
        assert!(matches!(&decoded.reasons()[..], [only] if only.contains(expression)));
    }
}

#[test]
fn whole_numbers_and_decimals_compare_exactly() {
    let body = r#"{"big":9007199254740993,"near":9007199254740992.0,"price":19.99}"#;
    for condition in [
        "big > near",
        "big <> 9007199254740992.0",
        "big not in (near, 1)",
        "price = 19.99",
        "0.1 + 0.2 = 0.3",
    ] {
        assert_eq!(run(&format!("where = '{condition}'"), &[body]).rows.len(), 1, "{condition}");
    }
}

#[test]
fn select_reaches_into_lists_objects_and_what_is_around_the_row() {
    let keys = "rows = '$.lines[*]'\nselect = ['id', 'id_2 as order_id', 'user.name', 'tags[-1] as tag',
        'array_length(parts.n) as parts', 'price * 2 as twice', 'cast(price as decimal(9,2)) as exact', 'absent']";
    let body = r#"{"id":7,"user":{"Name":"Ann"},"lines":[{"id":1,"price":2,"tags":["a","b"],"parts":[{"n":1},{"n":2}]},{"id":2,"price":0.25}]}"#;
    let decoded = run(keys, &[body]);
    assert_eq!(
        decoded.lines,
        [
            r#"{"id":1,"order_id":7,"name":"Ann","tag":"b","parts":2,"twice":4.0,"exact":2.00,"_rescued":null}"#,
            r#"{"id":2,"order_id":7,"name":"Ann","tag":null,"parts":null,"twice":0.5,"exact":0.25,"_rescued":null}"#
        ]
    );
}

#[test]
fn a_star_keeps_the_rest_and_an_entry_replaces_its_namesake() {
    let keys = "metadata = ['source', 'key']\nselect = ['* except (b, _key)', 'upper(c) as c']";
    let decoded = run(keys, &[r#"{"a":{"x":1},"B":2,"c":"q"}"#]);
    assert_eq!(rows(&decoded), json!([{"a": {"x": 1}, "c": "Q", "_source": "bus:orders"}]));
}

#[test]
fn declared_columns_keep_their_types_and_give_expressions_theirs() {
    let keys = format!(
        "{KEY}{SCHEMA}where = 'who.age >= 18'\nmask = {{ who.mail = 'hash' }}
        select = ['id', 'total * 1.19 as gross', 'who', 'left(who.mail, 4) as start']"
    );
    let body = |age| json!({"id": 1, "total": "10", "who": {"mail": FOX, "age": age}}).to_string();
    let decoded = run(&keys, &[&body(17), &body(18)]);
    assert_eq!(
        decoded.columns(),
        ["id int", "gross decimal(13,4)", "who struct<mail:string,age:int>", "start string"]
    );
    assert_eq!(
        rows(&decoded),
        json!([{"id": 1, "gross": 11.9, "who": {"mail": FOX_HASH, "age": 18}, "start": "f7bc"}])
    );
}

#[test]
fn xml_text_is_a_number_beside_one_and_a_repeat_is_a_list() {
    let keys = "format = 'xml'\nwhere = 'price > 9.5'\nselect = ['tag', 'price * 2 as twice', \"price.\\\"@unit\\\" as unit\"]";
    let bodies = [
        "<r><price>9</price></r>",
        "<r><price unit='EUR'> 10 </price><tag>a</tag><tag>b</tag></r>",
    ];
    assert_eq!(
        rows(&run(keys, &bodies)),
        json!([{"tag": ["a", "b"], "twice": 20.0, "unit": "EUR"}])
    );
}

#[test]
fn the_message_is_seen_clear_by_where_and_masked_by_all_else() {
    let keys = format!(
        "{KEY}where = \"_key like 'The%' and _headers['tenant'] = 'eu' and _offset = 5\"
        mask = {{ _key = 'hash', '_headers.card' = 'last(2)' }}\nheaders = ['*']
        select = ['_key', '_topic', '_headers', \"_headers['CARD'] as card\"]"
    );
    let mut message =
        Message::new("{}").with_key(FOX).with_header("tenant", "eu").with_header("card", "4111");
    message.id = Some("shop.a:0:5".into());
    let batch = Batch::in_memory(
        Mark::default(),
        vec![message.with_property("partition", 0).with_property("offset", 5_i64)],
    );
    let decoded = at_once(drain(spec(&keys).pipeline(&batch))).unwrap();
    let headers = json!({"tenant": "eu", "card": "**11"});
    assert_eq!(
        rows(&decoded),
        json!([{"card": "**11", "_key": FOX_HASH, "_topic": "shop.a", "_headers": headers}])
    );
    let sent =
        at_once(spec(&keys).message_form().read(&batch).next()).unwrap().unwrap().remove(0).message;
    assert_eq!(
        (sent.key.as_deref(), sent.header("card")),
        (Some(FOX_HASH.as_bytes()), Some(&"**11".into()))
    );
}

#[test]
fn now_is_the_batchs_time() {
    let (spec, batch) = (spec("select = ['now() as at']"), crate::testing::batch(&["{}"]));
    for _ in 0..2 {
        let decoded = at_once(drain(spec.pipeline(&batch))).unwrap();
        assert_eq!(decoded.rows[0]["at"], batch.planned_at().to_string());
    }
}

#[test]
fn each_mask_gives_its_value() {
    let keys = format!(
        "{KEY}mask = {{ a = 'hash', b = 'null', c = 'drop', 'cards[*].no' = 'last(4)', '**.pin' = 'last(4)' }}"
    );
    let body = json!({"a": [FOX, null], "b": 1, "c": 1, "cards": [{"no": 41112222}], "x": {"y": {"pin": "1234"}}});
    let expected = json!([{"a": [FOX_HASH, null], "cards": [{"no": "****2222"}], "x": {"y": {"pin": "****"}}}]);
    assert_eq!(rows(&run(&keys, &[&body.to_string()])), expected);
}

#[test]
fn a_masked_value_is_nowhere_in_the_rows_whatever_form_it_comes_in() {
    let json = [
        (true, r#"{"WHO":{"Mail":"SECRET"}}"#),
        (
            true,
            r#"{"who":{"mail":"SECRET","mail":"SECRET","m\u0061il":"SECRET"},"Who":{"mail":"SECRET"}}"#,
        ),
        (true, r#"{"who.mail":"SECRET"}"#),
        (false, r#"{"who":[{"mail":["SECRET"]},[{"mail":{"SECRET":"SECRET"}}]]}"#),
        (false, r#"{"who":"{\"mail\":\"SECRET\"}"}"#),
        (false, r#""{\"who\":{\"mail\":\"SECRET\"}}""#),
    ];
    let raw = "schema.columns = [{ name = 'who', type = 'struct<mail:string>' }, { name = 'raw', type = 'json', path = '@' },
        { name = 'to', type = 'string', path = 'who.mail' }, { name = 'all', type = 'map<string,json>', path = 'who' }]\n";
    for schema in ["", raw, &format!("{SCHEMA}unknown = 'rescue'\n")] {
        for (action, (is_taken, body)) in ["hash", "null", "drop", "last(2)"]
            .into_iter()
            .flat_map(|it| json.map(|case| (it, case)))
        {
            let decoded =
                run(&format!("{KEY}{schema}mask = {{ 'who.mail' = '{action}' }}"), &[body]);
            assert!(
                !decoded.lines.concat().contains("SECRET"),
                "{schema} {action}: {:?}",
                decoded.lines
            );
            assert!(
                !is_taken || decoded.lines.len() == 1,
                "{schema} {body}: {:?}",
                decoded.reasons()
            );
        }
    }
    for (keys, body, row_count) in [
        (
            "",
            "<r><who mail='SECRET'><x:mail xmlns:x='u'>SECRET</x:mail><mail kind='SECRET'>SECRET</mail></who></r>",
            1,
        ),
        ("", "<r><who kind='a'>SECRET</who></r>", 0),
        ("", "<r><who>Write to <mail>SECRET</mail></who></r>", 0),
        ("rows = '/r/line'", "<r><who><mail>SECRET</mail></who><line/><line/></r>", 2),
    ] {
        let decoded =
            run(&format!("{KEY}format = 'xml'\n{keys}\nmask = {{ 'who/mail' = 'hash' }}"), &[body]);
        assert!(!decoded.lines.concat().contains("SECRET"), "{:?}", decoded.lines);
        assert_eq!(decoded.lines.len(), row_count, "{body}: {:?}", decoded.reasons());
    }
}

#[test]
fn a_mask_holds_around_the_row_and_by_a_path_from_the_root() {
    let order = r#"{"orders":[{"email":"SECRET","lines":[{"n":1}]}]}"#;
    for (rows, path, body) in [
        ("$.orders[*].lines[*]", "**.email", order),
        ("$.orders[*].lines[*]", "$.orders[*].email", order),
        ("$.orders[*].lines[*]", "orders_email", order),
        ("$.orders", "orders.email", order),
        ("$.emails[*]", "emails", r#"{"emails":["SECRET"]}"#),
        ("$.after", "email", r#"{"before":{"email":"SECRET"},"after":{"email":"SECRET"}}"#),
        ("$", "users.*.email", r#"{"users":[{"email":"SECRET"}]}"#),
        ("$", "u.email", r#"{"u":{"_type":"map","value":{"email":"SECRET"}}}"#),
    ] {
        let decoded =
            run(&format!("{KEY}rows = '{rows}'\nmask = {{ '{path}' = 'hash' }}"), &[body]);
        assert!(
            matches!(&decoded.lines[..], [only] if !only.contains("SECRET")),
            "{path}: {:?} {:?}",
            decoded.lines,
            decoded.reasons()
        );
    }
}

#[test]
fn times_and_money_as_json_has_them_give_the_right_values() {
    let body = r#"{"sec":1743377400,"ms":1743377400123,"ts":"2025-03-30T23:30:00Z","price":19.99,
        "half":1.005,"long":12345678901234567.89,"tiny":1.5e-7,"none":"n/a","tags":["a","b"]}"#;
    for (expression, expected) in [
        ("to_timestamp(sec)", "\"2025-03-30T23:30:00Z\""),
        ("to_timestamp(ms / 1000)", "\"2025-03-30T23:30:00.123Z\""),
        ("epoch_ms(ms)", "\"2025-03-30T23:30:00.123Z\""),
        ("to_timestamp('9999-12-31T00:00:00Z')", "\"9999-12-31T00:00:00Z\""),
        ("hour(ts)", "1"),
        ("hour(to_timestamp(sec))", "1"),
        ("date(ts)", "\"2025-03-31\""),
        ("date('2025-03-30')", "\"2025-03-30\""),
        ("date_trunc('day', ts)", "\"2025-03-30T22:00:00Z\""),
        ("strftime(ts, '%d.%m. %H:%M')", "\"31.03. 01:30\""),
        ("ts + interval '1 hour'", "\"2025-03-31T00:30:00Z\""),
        ("to_unixtime(ts)", "1743377400"),
        ("cast(price * 100 as int)", "1999"),
        ("cast(half as decimal(9,2))", "1.01"),
        ("cast(tiny as decimal(12,8))", "0.00000015"),
        ("cast(long as decimal(38,2))", "12345678901234567.89"),
        ("coalesce(none, 0)", "0.0"),
        ("coalesce(price, 'none')", "\"19.99\""),
        ("try_cast(tags as decimal(9,2))", "null"),
        ("if(len(tags) > 1, size(tags), 0)", "2"),
    ] {
        let decoded = run(
            &format!("time_zone = 'Europe/Berlin'\nselect = [\"{expression} as v\", '1 as n']"),
            &[body],
        );
        let line = decoded.lines.first().unwrap_or_else(|| panic!("{:?}", decoded.reasons()));
        let is_absent = expected == "null" && line.starts_with("{\"n\"");
        assert!(
            is_absent || line.starts_with(&format!("{{\"v\":{expected},")),
            "{expression}: {line}"
        );
    }
    assert!(
        run("select = ['cast(sec as timestamp) as v']", &[body]).reasons()[0]
            .contains("`to_timestamp`")
    );
}

#[test]
fn what_cannot_work_is_refused_at_its_key() {
    let deep = format!("where = '{}'", vec!["a = 1"; 50].join(" or "));
    for (keys, expected) in [
        ("where = 'a >'", "where: this is not an SQL expression"),
        (
            "where = 'lowr(a) = b'",
            "where: unknown function `lowr` at character 1; did you mean `lower`?",
        ),
        ("where = 'lower(a, b) = c'", "where: the expression cannot be worked out"),
        ("where = 'a + 1'", "where: the expression cannot be worked out: it gives Int64"),
        ("where = 'random() < 0.5'", "where: unknown function `random`"),
        ("where = 'a in (select 1)'", "where: an expression cannot hold a query"),
        ("select = ['lpad(a, n) as b']", "select.0: the length of `lpad`"),
        (&deep, "where: the expression is over 48 levels deep"),
        (
            &format!("{SCHEMA}where = 'totl > 1'"),
            "where: unknown column `totl`; did you mean `total`?",
        ),
        (
            &format!("{SCHEMA}select = ['id', 'who.mial']"),
            "select.1: unknown field `mial`; did you mean `mail`?",
        ),
        (
            &format!("{SCHEMA}mask = {{ 'who.mial' = 'null' }}"),
            "unknown column `who.mial`; did you mean `who.mail`?",
        ),
        (&format!("{SCHEMA}mask.id = 'drop'\nselect = ['id']"), "select.0: unknown column `id`"),
        ("select = ['a + 1']", "select.0: this column has no name"),
        ("select = ['a', 'b as A']", "select.1: `A` is an earlier column's name too"),
        ("mask.phone = 'null'\nselect = ['who.phone']", "mask.phone: masks come before `select`"),
        ("where = 'tags[0] = 1'", "the first item is `[1]`"),
        ("select = [\"to_char(at, 'YYYY') as year\"]", "as strftime does"),
        ("mask.a = 'hash'", "mask.a: `hash` needs a key"),
        ("mask.a = 'hsah'", "mask.a: unknown mask `hsah`"),
        ("mode = 'passthrough'\nmask.a = 'null'", "mask: a passthrough target gets whole messages"),
        ("mode = 'message'\nmask.a = 'null'", "mask.a: unknown column `a`"),
    ] {
        let error = try_spec(keys).unwrap_err().to_string();
        assert!(error.contains(expected), "{keys}: {error}");
    }
}

#[test]
fn the_deepest_expression_that_is_allowed_fits_a_threads_stack() {
    let sum = vec!["a"; 47].join(" + ");
    let calls = format!("{}a{}", "abs(".repeat(22), ")".repeat(22));
    let decoded = run(&format!("select = ['{sum} as sum', '{calls} as a']"), &[r#"{"a":1}"#]);
    assert_eq!(rows(&decoded), json!([{"sum": 47, "a": 1}]));
}

fn document() -> impl Strategy<Value = Value> {
    let scalar = prop::sample::select(vec![
        json!(null),
        json!(1),
        json!(2.5),
        json!("n/a"),
        json!("x"),
        json!(true),
    ]);
    let object =
        |values| prop::collection::btree_map("[a-c]", values, 0..3).prop_map(|it| json!(it));
    let value = scalar.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from), object(inner)]
    });
    object(value.boxed())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn shaping_that_changes_nothing_gives_the_same_table(documents in prop::collection::vec(document(), 1..6), size in 1..4usize) {
        let bodies: Vec<_> = documents.iter().map(|it| json!({"id": it, "lines": [it, it]}).to_string()).collect();
        let table = |keys: &str| {
            let log = Log::of(&spec(&format!("rows = '$.lines'\n{keys}")), &bodies, size);
            (log.columns(), log.lines(), log.reasons)
        };
        prop_assert_eq!(table("where = 'true'\nmask.z = 'null'\nselect = ['*']"), table(""));
    }
}
