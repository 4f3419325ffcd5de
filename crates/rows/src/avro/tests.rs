use std::io::Write;

use forebay_core::settings::Settings;
use serde_json::{Value, json};

use super::cursor::write_length;
use crate::testing::{Decoded, decode, spec, try_spec};
use crate::{RowSpec, Schemas};

fn long(number: i64) -> Vec<u8> {
    let (mut zigzag, mut bytes) = ((number << 1 ^ number >> 63) as u64, Vec::new());
    while zigzag > 0x7F {
        bytes.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    [bytes, vec![zigzag as u8]].concat()
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    write_length(bytes.len(), &mut out);
    [&out, bytes].concat()
}

fn record(fields: Value) -> Value {
    json!({"type": "record", "name": "R", "fields": fields})
}

fn field(kind: Value) -> Value {
    record(json!([{"name": "v", "type": kind}]))
}

fn block_of(schema: &Value, codec: &str, count: i64, stored: &[u8]) -> Vec<u8> {
    let (schema, sync) = (counted(schema.to_string().as_bytes()), [9; 16]);
    let header = [b"Obj\x01\x04\x16avro.schema", &schema[..], b"\x14avro.codec"].concat();
    [&header[..], &counted(codec.as_bytes()), &[0], &sync, &long(count), &counted(stored), &sync]
        .concat()
}

fn container(schema: &Value, datum: &[u8]) -> Vec<u8> {
    block_of(schema, "null", 1, datum)
}

fn read(bodies: &[impl AsRef<[u8]>]) -> Decoded {
    decode(&spec("format = 'avro'"), bodies)
}

fn with_schema_file(schema: &Value) -> RowSpec {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write!(file, "\u{FEFF}{schema:#}").unwrap();
    let keys = json!({"mode": "payload", "format": "avro", "avro": {"schema_file": file.path()}});
    RowSpec::parse(&Settings::from_json(keys), &Schemas::default(), "bus:orders").unwrap()
}

/// The column of a record's one field, and the JSON text of each datum's value.
fn column(kind: Value, datums: &[Vec<u8>]) -> (String, Vec<String>) {
    let decoded = decode(&with_schema_file(&field(kind)), datums);
    assert_eq!((decoded.reasons(), decoded.outcome.rescued), (vec![], 0));
    let value = |line: &String| {
        let row: indexmap::IndexMap<&str, &serde_json::value::RawValue> =
            serde_json::from_str(line).unwrap();
        row.get("v").map_or("null", |raw| raw.get()).to_owned()
    };
    (decoded.columns().remove(0), decoded.lines.iter().map(value).collect())
}

fn logical(kind: &str, name: &str) -> Value {
    json!({"type": kind, "logicalType": name})
}

fn decimal(precision: u32, scale: u32) -> Value {
    json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale})
}

#[test]
fn a_decimal_in_a_nullable_union_is_a_plain_decimal_column() {
    let datums = [b"\x02\x04\xFF\x85".to_vec(), b"\x02\x04\x00\x80".to_vec(), vec![0]];
    let (column, values) = column(json!(["null", decimal(9, 2)]), &datums);
    assert_eq!((&*column, values.join(" ")), ("v decimal(9,2)", "-1.23 1.28 null".into()));
}

#[test]
fn each_logical_type_has_its_documented_column_and_form() {
    let fixed =
        |size, name| json!({"type": "fixed", "name": "F", "size": size, "logicalType": name});
    let widest = 10i128.pow(38) - 1;
    let padded = [&[0xFF; 4][..], &(-widest).to_be_bytes()].concat();
    for (kind, datum, expected) in [
        (decimal(38, 0), counted(&padded), format!("decimal(38,0) -{widest}")),
        (decimal(60, 3), counted(&[0xFB]), r#"string "-0.005""#.into()),
        (
            decimal(60, 1),
            counted(&[[1].as_slice(), &[0; 16]].concat()),
            r#"string "34028236692093846346337460743176821145.6""#.into(),
        ),
        (logical("bytes", "big-decimal"), counted(&[2, 12, 3]), r#"string "1200""#.into()),
        (logical("int", "date"), long(-1), r#"date "1969-12-31""#.into()),
        (logical("int", "time-millis"), long(47_100_250), r#"string "13:05:00.250""#.into()),
        (logical("long", "time-micros"), long(1), r#"string "00:00:00.000001""#.into()),
        (
            logical("long", "timestamp-nanos"),
            long(-1),
            r#"timestamp "1969-12-31T23:59:59.999999Z""#.into(),
        ),
        (logical("long", "unheard-of"), long(i64::MIN), format!("bigint {}", i64::MIN)),
        (
            fixed(16, "uuid"),
            (0..16).collect(),
            r#"string "00010203-0405-0607-0809-0a0b0c0d0e0f""#.into(),
        ),
        (json!(["int", "null", "long"]), vec![0, 6], "bigint 3".into()),
        (json!(["string", "long"]), vec![2, 6], "json 3".into()),
    ] {
        let (column, values) = column(kind, &[datum]);
        assert_eq!(format!("{column} {}", values[0]), format!("v {expected}"));
    }
}

#[test]
fn far_dates_fit_and_a_local_time_stays_local() {
    let far = [long(253_402_300_799_000), long(-62_135_596_800_000)];
    let (kind, values) = column(logical("long", "timestamp-millis"), &far);
    assert_eq!(
        (&*kind, values.join(" ")),
        ("v timestamp", r#""9999-12-31T23:59:59Z" "0001-01-01T00:00:00Z""#.into())
    );
    let local = logical("long", "local-timestamp-millis");
    let (kind, values) = column(local.clone(), &[long(1_743_301_800_000)]);
    assert_eq!((&*kind, &*values[0]), ("v timestamp_ntz", r#""2025-03-30T02:30:00""#));

    let keys = "format = 'avro'\ntime_zone = 'Asia/Tokyo'\nschema.columns = [{ name = 'v', type = 'timestamp' }]";
    let zoned = decode(&spec(keys), &[container(&field(local), &long(1_743_301_800_000))]);
    assert_eq!(zoned.rows[0]["v"], "2025-03-29T17:30:00Z");
}

#[test]
fn a_value_beyond_its_logical_type_widens_its_column() {
    for (kind, datum, expected) in [
        (logical("long", "timestamp-millis"), long(i64::MAX), json!(i64::MAX.to_string())),
        (logical("int", "time-millis"), long(-5), json!("-5")),
        (decimal(2, 1), counted(&[127]), json!(12.7)),
    ] {
        assert_eq!(
            read(&[container(&field(kind), &datum)]).rows,
            [json!({"v": expected, "_rescued": null})]
        );
    }
}

#[test]
fn a_union_names_its_branch_where_values_could_pass_for_one_another() {
    let event = |name: &str, field: &str| json!({"type": "record", "name": name, "fields": [{"name": field, "type": "long"}]});
    let symbol = |name: &str| json!({"type": "enum", "name": name, "symbols": ["OPEN"]});
    let (first, second) = (vec![0, 0], vec![2, 0]);
    for (branches, kind, expected) in [
        (
            json!([event("a.In", "n"), event("a.Out", "n")]),
            "struct<_type:string,n:bigint>",
            r#"{"_type":"In","n":0} {"_type":"Out","n":0}"#,
        ),
        (
            json!([event("a.E", "n"), event("b.E", "m")]),
            "json",
            r#"{"_type":"a.E","n":0} {"_type":"b.E","m":0}"#,
        ),
        (
            json!([symbol("Door"), symbol("Till")]),
            "struct<_type:string,value:string>",
            r#"{"_type":"Door","value":"OPEN"} {"_type":"Till","value":"OPEN"}"#,
        ),
        (
            json!(["string", "bytes"]),
            "json",
            r#"{"_type":"string","value":""} {"_type":"bytes","value":""}"#,
        ),
        (json!([event("E", "n"), "long"]), "json", r#"{"n":0} 0"#),
    ] {
        let (column, values) = column(branches, &[first.clone(), second.clone()]);
        assert_eq!((column, values.join(" ")), (format!("v {kind}"), expected.to_owned()));
    }
}

#[test]
fn a_bad_datum_names_its_field_and_costs_only_itself() {
    let inner = json!({"type": "record", "name": "I", "fields": [{"name": "s", "type": ["null", "string"]}]});
    let spec = with_schema_file(&record(
        json!([{"name": "n", "type": "int"}, {"name": "i", "type": inner}]),
    ));
    let too_large = [long(1 << 31), vec![0]].concat();
    for (body, column, expected) in [
        (&b"\x02\x02\x08ab"[..], Some("i.s"), "ends in the middle"),
        (b"\x02\x02\x02\xE9", Some("i.s"), "not UTF-8"),
        (b"\x02\x04", Some("i.s"), "past the end of its enum or union"),
        (b"\x02\x02\x01", Some("i.s"), "negative"),
        (&[0xFF; 11], Some("n"), "more than 64 bits"),
        (&too_large, Some("n"), "too large for an int"),
        (b"\x02\x00\x00\x00", None, "bytes are left over (2)"),
        (b"\xC3\x01\0\0\0\0\0\0\0\0\x02\x00", None, "single-object encoding with another schema"),
        (b"\0\0\0\0\x07\x02\x00", None, "needs `avro.registry`"),
        (br#"{"n": 1.5, "i": {"s": null}}"#, Some("n"), "`1.5` is not of the type"),
        (br#"{"n": 1, "i": {}}"#, Some("i.s"), "missing"),
        (br#"{"n": 1, "i": {"s": null}, "x": 1}"#, None, "`x` is not in the Avro schema"),
    ] {
        let decoded = decode(&spec, &[body, b"\x54\x00"]);
        let [(0, rejection)] = &decoded.outcome.rejections[..] else { panic!("{expected}") };
        assert!(rejection.reason.contains(expected), "{expected}: {rejection}");
        assert_eq!(rejection.column.as_deref(), column, "{expected}");
        assert_eq!((decoded.rows.len(), &decoded.rows[0]["n"]), (1, &json!(42)));
    }
}

#[test]
fn a_few_bytes_cannot_stand_for_unbounded_work() {
    let nulls = field(json!({"type": "array", "items": "null"}));
    let doubling =
        (0..40).fold(json!({"type": "record", "name": "T0", "fields": []}), |inner, n| {
            let fields =
                json!([{"name": "a", "type": inner}, {"name": "b", "type": format!("T{n}")}]);
            json!({"type": "record", "name": format!("T{}", n + 1), "fields": fields})
        });
    let bomb = zstd::bulk::compress(&vec![0; 65 << 20], 1).unwrap();
    for (body, expected) in [
        (container(&nulls, &long(i64::MAX)), "its values expand"),
        (block_of(&json!("null"), "null", i64::MAX, b""), "its values expand"),
        (container(&doubling, b""), "its values expand"),
        (container(&field(json!("R")), b""), "deeper than 128"),
        (container(&field(json!("bytes")), &long(i64::MAX)), "ends in the middle"),
        (container(&field(decimal(9, 0)), &counted(&[1; 2000])), "two thousand digits"),
        (block_of(&nulls, "zstandard", 1, &bomb), "more than 64 MiB"),
        (block_of(&nulls, "snappy", 1, b"\xFF\xFF\xFF\xFF\x0F----"), "more than 64 MiB"),
    ] {
        let decoded = read(&[body]);
        assert!(
            decoded.reasons().concat().contains(expected),
            "{expected}: {:?}",
            decoded.reasons()
        );
    }
}

#[test]
fn a_damaged_container_gives_none_of_its_rows() {
    let schema = field(json!("int"));
    let whole = block_of(&schema, "null", 2, &[2, 4]);
    let mut unsynced = whole.clone();
    *unsynced.last_mut().unwrap() = 0;
    for (body, expected) in [
        ([&whole[..], &[2, 2]].concat(), "cut short"),
        (unsynced, "no sync marker"),
        (whole[..20].to_vec(), "header is damaged"),
        (block_of(&schema, "null", 1, &[2, 4]), "bytes are left over (1)"),
        (block_of(&schema, "null", 3, &[2, 4]), "Avro record 3: the data ends"),
        (block_of(&schema, "snappy", 1, b"\x01\x00\x02----"), "checksum"),
        (block_of(&schema, "deflate", 1, b"\xFF"), "does not decompress"),
        (block_of(&schema, "lz4", 1, b""), "`lz4`"),
        (container(&json!("nothing"), b""), "schema in the Avro container"),
        (vec![2], "`avro.schema_file`"),
    ] {
        let decoded = read(&[body, container(&schema, &[6])]);
        assert!(
            decoded.reasons().concat().contains(expected),
            "{expected}: {:?}",
            decoded.reasons()
        );
        assert_eq!((decoded.rows.len(), &decoded.rows[0]["v"]), (1, &json!(3)));
    }
}

#[test]
fn leftover_bytes_are_reported_before_a_column_that_does_not_fit() {
    let spec = spec("format = 'avro'\nschema.columns = [{ name = 'v', type = 'decimal(1,0)' }]");
    let misfit = [long(1), counted(&[99])].concat();
    let decoded = decode(&spec, &[misfit.clone(), [misfit, vec![0]].concat()]);
    let [whole, longer] = decoded.reasons()[..] else { panic!("{:?}", decoded.reasons()) };
    assert!(whole.starts_with("column `v`: 99"), "{whole}");
    assert!(longer.starts_with("bytes are left over (1)"), "{longer}");
    assert!(longer.contains("was not written with the consumer's `schema`"), "{longer}");
}

#[test]
fn a_rejected_row_of_a_container_names_its_record_and_block() {
    let spec = spec("format = 'avro'\nschema.columns = [{ name = 'v', type = 'int' }]");
    let first = container(&field(json!("long")), &long(1));
    let second = [long(2), counted(&[long(2), long(1 << 40)].concat()), vec![9; 16]].concat();
    let decoded = decode(&spec, &[[&first[..], &second].concat()]);
    let [(0, rejection)] = &decoded.outcome.rejections[..] else { panic!("one dead letter") };
    assert!(rejection.reason.starts_with("Avro record 3: column `v`: "), "{rejection}");
    assert_eq!(rejection.column.as_deref(), Some("v"));
    assert_eq!(rejection.byte_offset, Some(first.len() as u64));
    assert!(decoded.rows.is_empty());
}

#[test]
fn names_and_defaults_that_other_writers_allow_are_read() {
    let fields = json!([{"name": "größe", "type": "int", "default": "none"}]);
    let schema = json!({"type": "record", "name": "my-db.2024.Row", "fields": fields});
    assert_eq!(read(&[container(&schema, &[2])]).rows[0]["größe"], 1);
}

#[test]
fn a_readers_schema_renames_fills_and_widens_and_drops_nothing() {
    let line = |fields| json!(["null", {"type": "record", "name": "Line", "fields": fields}]);
    let writer = record(json!([
        {"name": "number", "type": "int"},
        {"name": "old", "type": "boolean"},
        {"name": "line", "type": line(json!([{"name": "n", "type": "int"}]))},
    ]));
    let reader = record(json!([
        {"name": "id", "type": "long", "aliases": ["number"]},
        {"name": "line", "type": line(json!([{"name": "n", "type": "double"}, {"name": "unit", "type": ["string", "null"], "default": "kg"}]))},
    ]));
    let decoded = decode(&with_schema_file(&reader), &[container(&writer, &[2, 1, 2, 4])]);
    assert_eq!(
        decoded.columns()[..3],
        ["id bigint", "line struct<n:double,unit:string>", "old boolean"]
    );
    let row = &decoded.rows[0];
    assert_eq!(
        json!([row["id"], row["line"]["n"].as_f64(), row["line"]["unit"], row["old"]]),
        json!([1, 2.0, "kg", true])
    );
}

#[test]
fn the_consumers_schema_stands_for_the_writers_unless_it_reshapes_the_record() {
    let keys = |more: &str| {
        let id = "{ name = 'id', type = 'int', nullable = false }";
        format!(
            "format = 'avro'\nschema.columns = [{id}, {{ name = 'at', type = 'timestamp'{more} }}]"
        )
    };
    let rows = decode(&spec(&keys("")), &[[2, 2, 2]]).rows;
    assert_eq!(rows, [json!({"id": 1, "at": "1970-01-01T00:00:00.000001Z"})]);
    for more in [", path = 'when'", ", pattern = 'epoch_ms'"] {
        let decoded = decode(&spec(&keys(more)), &[[2, 2, 2]]);
        assert!(decoded.reasons().concat().contains("`avro.schema_file`"));
    }
}

#[test]
fn a_setting_that_cannot_work_is_refused_at_its_key_and_not_quoted() {
    for (table, key) in [
        ("schema_file = 'missing.avsc'", "schema_file"),
        ("registry = 'me:hunter2@host'", "registry"),
        ("username = 'me'", "username"),
        ("registry = 'http://localhost', password = 'hunter2'", "password"),
    ] {
        let error = try_spec(&format!("format = 'avro'\navro = {{ {table} }}")).unwrap_err();
        assert_eq!(error.path, ["avro", key]);
        assert!(!error.to_string().contains("hunter2"));
    }
}
