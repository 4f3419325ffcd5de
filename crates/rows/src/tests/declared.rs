use forebay_core::FaultKind;
use serde_json::json;

use crate::fuzz::at_once;
use crate::testing::{Log, batch, decode, drain, spec, try_spec};

fn columns(columns: &str) -> String {
    format!("schema.columns = [{columns}]")
}

/// What one column makes of a value, as JSON; `None` if the message is rejected.
fn read_with(keys: &str, column: &str, value: &str) -> Option<String> {
    let spec = spec(&format!("{keys}\n{}", columns(&format!("{{ name = 'v', {column} }}"))));
    let decoded = decode(&spec, &[format!(r#"{{"v":{value}}}"#)]);
    if let [(_, rejection)] = &decoded.outcome.rejections[..] {
        assert_eq!(rejection.column.as_deref(), Some("v"), "{rejection}");
    }
    decoded.lines.first().map(|line| line[5..line.len() - 1].to_owned())
}

fn read(kind: &str, value: &str) -> Option<String> {
    read_with("", &format!("type = '{kind}'"), value)
}

#[test]
fn a_value_fits_when_nothing_is_lost() {
    for (kind, value, expected) in [
        ("bigint", "-9223372036854775808", "-9223372036854775808"),
        ("bigint", "2.00", "2"),
        ("bigint", "12e2", "1200"),
        ("bigint", r#""9007199254740993""#, "9007199254740993"),
        ("int", "-0", "0"),
        ("decimal(9,2)", "-0.5", "-0.50"),
        ("decimal(9,2)", "1.230", "1.23"),
        ("decimal(9,2)", "9999999.99", "9999999.99"),
        ("decimal(20,0)", "18446744073709551615", "18446744073709551615"),
        ("decimal(38,2)", "12345678901234567.89", "12345678901234567.89"),
        ("decimal(38,38)", "1e-38", "0.00000000000000000000000000000000000001"),
        ("double", "9007199254740993", "9007199254740992.0"),
        ("double", r#""-Infinity""#, r#""-Infinity""#),
        ("float", "0.1234567890123", "0.12345679"),
        ("string", "1.50", r#""1.50""#),
        ("string", "1E+400", r#""1E+400""#),
        ("boolean", r#""True""#, "true"),
        ("binary", r#""_wA""#, r#""/wA=""#),
        ("date", r#""2024-02-29""#, r#""2024-02-29""#),
        ("json", "{ \"a\" : [1.0,\n\"x y\"] }", r#"{"a":[1.0,"x y"]}"#),
        ("json", r#""text""#, r#""text""#),
        ("array<int>", "[1,null]", "[1,null]"),
        (
            "map<string,date>",
            r#"{"a":null,"b":1,"b":"2020-01-01"}"#,
            r#"{"a":null,"b":"2020-01-01"}"#,
        ),
        ("STRUCT<a: Int, `b c`: string>", r#"{"b c":"x","z":1}"#, r#"{"a":null,"b c":"x"}"#),
    ] {
        assert_eq!(read(kind, value).as_deref(), Some(expected), "{value} as {kind}");
    }
}

#[test]
fn a_value_that_would_change_rejects_its_message() {
    for (kind, value) in [
        ("bigint", "2.9"),
        ("bigint", "9223372036854775808"),
        ("bigint", "1e400"),
        ("bigint", "true"),
        ("bigint", r#""""#),
        ("bigint", r#""1,000""#),
        ("int", "2147483648"),
        ("decimal(9,2)", "1.234"),
        ("decimal(9,2)", "10000000"),
        ("decimal(9,2)", r#""1,5""#),
        ("double", "1e999"),
        ("float", "1e39"),
        ("boolean", "1"),
        ("string", "{}"),
        ("binary", r#""not base64!""#),
        ("date", r#""2023-02-29""#),
        ("date", r#""2023-02-01T10:00:00""#),
        ("date", r#""01/02/2023""#),
        ("timestamp", "1700000000"),
        ("timestamp", r#""2016-12-31T23:59:60Z""#),
        ("timestamp_ntz", r#""2025-01-01T00:00:00+02:00""#),
        ("array<int>", "1"),
        ("array<int>", "[1,1.5]"),
        ("struct<a:int>", "[]"),
    ] {
        assert_eq!(read(kind, value), None, "{value} as {kind}");
    }
}

#[test]
fn far_dates_keep_their_value_and_zoneless_times_take_the_configured_zone() {
    for (zone, value, expected) in [
        ("UTC", "9999-12-31T23:59:59Z", "9999-12-31T23:59:59Z"),
        ("UTC", "0001-01-01T00:00:00Z", "0001-01-01T00:00:00Z"),
        ("UTC", "2025-03-30T02:30:00", "2025-03-30T02:30:00Z"),
        ("UTC", "1969-12-31 23:59:59.9999999-0100", "1970-01-01T00:59:59.999999Z"),
        ("+05:30", "2025-01-01T05:30", "2025-01-01T00:00:00Z"),
        ("Europe/Berlin", "2025-07-01T12:00:00+00:00", "2025-07-01T12:00:00Z"),
        ("Europe/Berlin", "2025-07-01", "2025-06-30T22:00:00Z"),
        // The clocks skip the first of these times, and show the second twice.
        ("Europe/Berlin", "2025-03-30T02:30:00", "2025-03-30T01:30:00Z"),
        ("Europe/Berlin", "2025-10-26T02:30:00", "2025-10-26T00:30:00Z"),
    ] {
        let read = read_with(
            &format!("time_zone = '{zone}'"),
            "type = 'timestamp'",
            &format!("{value:?}"),
        );
        assert_eq!(read, Some(format!("{expected:?}")), "{value} in {zone}");
    }
}

#[test]
fn a_pattern_says_how_a_time_is_written() {
    for (kind, pattern, value, expected) in [
        ("timestamp", "epoch_s", "1700000000.5", Some("2023-11-14T22:13:20.500Z")),
        ("timestamp", "epoch_ms", r#""-1""#, Some("1969-12-31T23:59:59.999Z")),
        ("timestamp", "epoch_us", "-0.5", Some("1969-12-31T23:59:59.999999Z")),
        ("timestamp", "epoch_s", "1700000000000", None),
        (
            "timestamp",
            "%d.%m.%Y %H:%M:%S.%f%z",
            r#""01.02.2025 10:00:00.5+0100""#,
            Some("2025-02-01T09:00:00.500Z"),
        ),
        ("timestamp", "%Y-%m-%d %I:%M", r#""2025-02-01 10:00""#, None),
        ("timestamp_ntz", "%Y%m%d%H", r#""2025020110""#, Some("2025-02-01T10:00:00")),
        ("date", "%m/%d/%Y", r#""2/1/2025""#, Some("2025-02-01")),
        ("date", "%m/%d/%Y", r#""2/1/25""#, None),
    ] {
        let read = read_with("", &format!("type = '{kind}', pattern = '{pattern}'"), value);
        assert_eq!(read, expected.map(|it| format!("{it:?}")), "{value} by {pattern}");
    }
}

#[test]
fn paths_start_at_the_row_the_root_or_an_object_between() {
    let spec = spec(&format!(
        "rows = '$.orders[*].lines[*]'\n{}",
        columns(
            "{ name = 'shop', type = 'string', path = '$.head.shop' },
             { name = 'order', type = 'int', path = '$.orders[*].id' },
             { name = 'sku', type = 'string' },
             { name = 'tag', type = 'string', path = 'tags[1]' },
             { name = 'net', type = 'int', path = \"@['a.b'].net\" },
             { name = 'whole', type = 'json', path = \"['a.b']\" }"
        )
    ));
    let body = r#"{"orders":[{"lines":[{"sku":"a","tags":["x","y"]},{"a.b":{"net":5,"z":0}}],"id":1},
                             {"lines":[{"sku":"c"}]}],"head":{"shop":"s"}}"#;
    assert_eq!(
        decode(&spec, &[body]).lines,
        [
            r#"{"shop":"s","order":1,"sku":"a","tag":"y","net":null,"whole":null}"#,
            r#"{"shop":"s","order":1,"sku":null,"tag":null,"net":5,"whole":{"net":5,"z":0}}"#,
            r#"{"shop":"s","order":null,"sku":"c","tag":null,"net":null,"whole":null}"#,
        ]
    );
    assert!(decode(&spec, &[r#"{"orders":7}"#]).reasons()[0].contains("$.orders is not an array"));
}

#[test]
fn one_misfit_takes_back_every_row_of_its_message_and_no_other() {
    let spec = spec(&columns(
        "{ name = 'n', type = 'int', nullable = false }, { name = 'l', type = 'array<string>' }",
    ));
    let bodies = [
        r#"{"n":1}"#,
        r#"[{"n":2,"l":["a"]},{"l":["b"],"n":2.5}]"#,
        r#"{"l":["c"]}"#,
        r#"{"n":4,"l":["d"]}"#,
    ];
    let decoded = decode(&spec, &bodies);
    assert_eq!(decoded.rows, [json!({"n": 1, "l": null}), json!({"n": 4, "l": ["d"]})]);
    let [(1, misfit), (2, missing)] = &decoded.outcome.rejections[..] else { panic!() };
    assert_eq!(misfit.reason, "column `n`: 2.5 at $.n does not fit int; check its `type`");
    assert_eq!((misfit.byte_offset, missing.column.as_deref()), (Some(34), Some("n")));
}

#[test]
fn other_fields_are_ignored_rescued_or_rejected() {
    let schema = columns(
        "{ name = 's', type = 'struct<a:int>' }, { name = 'x', type = 'int', path = 'p.x' }",
    );
    let with = |unknown: &str| {
        let body = r#"{"s":{"a":1,"b":2},"p":{"x":3,"y":[]},"q":"z"}"#;
        decode(&spec(&format!("unknown = '{unknown}'\n{schema}")), &[body])
    };
    assert_eq!(with("ignore").lines, [r#"{"s":{"a":1},"x":3}"#]);
    assert_eq!(with("rescue").rows[0]["_rescued"], json!({"$.s.b": 2, "$.p.y": [], "$.q": "z"}));
    assert!(with("reject").reasons()[0].contains("$.s.b"));
}

#[test]
fn a_scalar_row_needs_the_column_value() {
    let rows = decode(&spec(&columns("{ name = 'value', type = 'int' }")), &["[1,2]"]).rows;
    assert_eq!(rows, [json!({"value": 1}), json!({"value": 2})]);
    let decoded = decode(&spec(&columns("{ name = 'n', type = 'int' }")), &["1"]);
    assert!(decoded.reasons()[0].contains("no column `value`"));
}

#[test]
fn a_column_that_was_ever_written_keeps_its_type_until_it_is_widened() {
    let body = [r#"{"a":1,"s":{"x":1}}"#];
    let mut log = Log::of(&spec(""), &body, 1);
    let mut run = |schema: &str| log.deliver(&spec(&columns(schema)), &batch(&body));
    run("{ name = 'b', type = 'date' }, { name = 's', type = 'struct<y:int>' }").unwrap();
    for (schema, reason) in [
        ("{ name = 'A', type = 'double' }", "as bigint, and cannot become double until its rows"),
        ("{ name = 's', type = 'struct<x:date>' }", "`s.x` has been written as bigint"),
        ("{ name = 'b', type = 'int' }", "may not hold its values; choose string"),
    ] {
        let fault = run(schema).unwrap_err();
        assert!(fault.kind == FaultKind::Halt && fault.message.contains(reason), "{fault}");
    }
    run("{ name = 'A', type = 'int' }").unwrap();

    let (wider, mut schema) =
        (spec(&columns("{ name = 'a', type = 'double' }")), log.schema.clone());
    wider.widen_to_declared(&mut schema).unwrap();
    log.widen_to(schema);
    log.deliver(&wider, &batch(&[r#"{"a":0.5}"#])).unwrap();
    let values: Vec<_> = log.rows().iter().map(|row| row["a"].as_f64()).collect();
    assert_eq!(values, [Some(1.0), None, Some(1.0), Some(0.5)]);
}

#[test]
fn inference_goes_on_from_the_types_of_earlier_schemas_and_modes() {
    let mut log = Log::default();
    let mut run = |keys: &str, body: &str| log.deliver(&spec(keys), &batch(&[body])).unwrap();
    run("mode = 'passthrough'", "{}");
    run(&columns("{ name = 'n', type = 'bigint' }, { name = 'on', type = 'date' }"), "{}");
    run("", r#"{"n":"2","on":"2025-03-01","key":"k"}"#);
    run("", r#"{"n":2.5}"#);
    assert_eq!(log.rows()[2..], [json!({"n": 2, "on": "2025-03-01", "key_2": "k"})]);
    assert!(
        log.reasons[0]
            .contains("column `n`: 2.5 at $.n does not fit bigint, which is the column's declared")
    );
}

#[test]
fn a_key_fills_a_column_of_another_case_unless_the_object_has_both() {
    let spec = spec(&format!(
        "rows = 'l'\n{}",
        columns(
            "{ name = 'userid', type = 'int' }, { name = 's', type = 'struct<a:int>' },
             { name = 'shop', type = 'int', path = '$.shop' }"
        )
    ));
    let bodies = [
        r#"{"Shop":1,"l":{"UserId":2,"S":{"A":3}}}"#,
        r#"{"shop":1,"SHOP":9,"l":{"UserId":9,"userid":2,"USERID":9,"s":{"a":3,"A":9}}}"#,
    ];
    assert_eq!(decode(&spec, &bodies).lines, [r#"{"userid":2,"s":{"a":3},"shop":1}"#; 2]);
}

#[test]
fn notices_name_ignored_fields_and_columns_without_a_value() {
    let spec = spec(&columns(
        "{ name = 'id', type = 'int' }, { name = 'totl', type = 'int' },
         { name = 'note', type = 'string' }, { name = 'x', type = 'int', path = 'p.x' }",
    ));
    let first = batch(&[r#"{"id":1,"total":2,"note":null,"notes":1,"p":{"x":1,"y":2}}"#]);
    at_once(drain(spec.pipeline(&first))).unwrap();
    let notices: Vec<_> = first.notices().list().into_iter().map(|it| it.message).collect();
    assert!(notices[0].starts_with("the schema ignores $.total, $.notes, $.p.y;"), "{notices:?}");
    assert!(notices[1].ends_with("fields: for `totl`, did you mean `total`?"), "{notices:?}");
    assert_eq!(notices[2], "no message has had a value for `totl`, `note`");
}

#[test]
fn a_wrong_key_is_located_and_explained() {
    let one = |column: &str| columns(&format!("{{ name = 'a', {column} }}"));
    for (keys, expected) in [
        (
            one("type = 'bigin'"),
            "schema.columns.0.type: unknown type `bigin`; did you mean `bigint`?",
        ),
        (one("type = 'decimal(39,2)'"), "schema.columns.0.type: there is no decimal(39,2)"),
        (one("type = 'array<int'"), "schema.columns.0.type: the type needs `>` at its end"),
        (
            one("type = 'int', pattern = '%Y'"),
            "schema.columns.0.pattern: a `pattern` means nothing",
        ),
        (
            one("type = 'date', pattern = 'yyyy-MM-dd'"),
            "schema.columns.0.pattern: the pattern has no `%`",
        ),
        (one("type = 'int', path = 'l[*].n'"), "schema.columns.0.path: a column's path has a `*`"),
        (one("type = 'int', nulable = true"), "schema.columns.0.nulable: unknown key"),
        (
            one("type = 'int' }, { name = 'A', type = 'int'"),
            "schema.columns.1.name: the name \"A\"",
        ),
        (
            columns("{ name = '_seq', type = 'int' }"),
            "schema.columns.0.name: the name \"_seq\" belongs",
        ),
        (columns(""), "schema.columns: the schema has 0 columns"),
        (
            "schema = 'lin'\nschemas.line.columns = [{ name = 'a', type = 'int' }]".into(),
            "schema: unknown schema `lin`; did you mean `line`?",
        ),
        (
            "schemas.line.columns = [{ name = 'a', type = 'x' }]".into(),
            "line.columns.0.type: unknown type",
        ),
        ("rows = '$..a'".into(), "rows: cannot use the path"),
        ("rows = '/a/b'".into(), "rows: cannot use the path \"/a/b\": it is a path for XML"),
        (
            "time_zone = 'Europe/Berln'".into(),
            "time_zone: unknown time zone `Europe/Berln`; write a name such as `Europe/Berlin`",
        ),
        ("metadata = ['id']".into(), "metadata.0: unknown value `id`"),
        ("unknown = 'reject'".into(), "unknown: `unknown` has no effect here"),
    ] {
        let error = try_spec(&keys).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}
