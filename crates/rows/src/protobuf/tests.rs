//! What Google's library never writes. `tests/test_protobuf.py` has what it does.

use serde_json::{Value, json};

use crate::RowSpec;
use crate::testing::{decode, try_spec};

const SCHEMA: &str = "syntax = 'proto3'; package t;
    message M {
        int32 n = 1; repeated sint32 list = 2; Inner inner = 3; oneof choice { string a = 4; Inner b = 5; }
        M next = 6; repeated Wide wide = 7;
    }
    message Inner { int32 x = 1; int32 y = 2; }";

fn spec_of(schema: &str, keys: &str) -> Result<RowSpec, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.proto");
    let wide: String = (1..200).map(|it| format!("int32 f{it} = {it};")).collect();
    std::fs::write(&path, format!("{schema} message Wide {{ {wide} }}")).unwrap();
    try_spec(&format!(
        "format = 'protobuf'\nprotobuf = {{ schema_file = {path:?}, message = 'M' }}\n{keys}"
    ))
    .map_err(|it| it.to_string())
}

fn row(body: &[u8]) -> Result<Value, String> {
    let decoded = decode(&spec_of(SCHEMA, "").unwrap(), &[body]);
    decoded.rows.first().cloned().ok_or_else(|| decoded.reasons()[0].to_owned())
}

#[test]
fn fields_that_come_again_merge_as_the_encoding_says() {
    let parts: [&[u8]; 9] = [
        b"\x10\x01",
        b"\x08\x01",
        b"\x1A\x02\x08\x05",
        b"\x2A\x02\x08\x07",
        b"\x22\x01z",
        b"\x12\x02\x04\x06",
        b"\x1A\x02\x10\x06",
        b"\x2A\x02\x10\x08",
        b"\x08\x02",
    ];
    let row = row(&parts.concat()).unwrap();
    assert_eq!(
        ["n", "list", "inner", "a", "b"].map(|it| row[it].clone()),
        [
            json!(2),
            json!([-1, 2, 3]),
            json!({"x": 5, "y": 6}),
            Value::Null,
            json!({"x": 0, "y": 8})
        ]
    );
}

#[test]
fn a_field_that_the_schema_lacks_is_rescued_or_follows_unknown() {
    let body = b"\x08\x01\x48\x07\x48\x08\x1A\x03\x52\x01a";
    assert_eq!(
        row(body).unwrap()["_rescued"],
        json!({"$['#9']": [7, 8], "$.inner['#10']": "YQ=="})
    );
    let strict = spec_of(
        SCHEMA,
        "unknown = 'reject'\nschema.columns = [{ name = 'n', type = 'int' }, \
        { name = 'list', type = 'json' }, { name = 'wide', type = 'json' }, { name = 'inner', type = 'json' }, \
        { name = 'a', type = 'json' }, { name = 'b', type = 'json' }, { name = 'next', type = 'json' }]",
    );
    assert!(decode(&strict.unwrap(), &[body]).reasons()[0].contains("$['#9']"));
}

#[test]
fn a_field_that_the_schema_lacks_may_be_a_masked_one() {
    let spec = spec_of(SCHEMA, "mask.'**.mail' = 'drop'").unwrap();
    let decoded = decode(&spec, &[b"\x08\x01\x4A\x03a@b"]);
    assert_eq!(decoded.rows[0]["_rescued"], json!({"$['#9']": "masked"}));
}

#[test]
fn a_number_past_its_32_bits_does_not_wrap() {
    assert_eq!(row(b"\x08\x80\xBC\xC1\x96\x0B").unwrap()["n"], 3_000_000_000_u64);
}

#[test]
fn a_body_that_is_not_the_message_is_rejected_with_its_cause() {
    let nested = (0..200).fold(Vec::new(), |inner: Vec<u8>, _| {
        let mut outer = vec![0x32];
        prost::encoding::encode_varint(inner.len() as u64, &mut outer);
        [outer, inner].concat()
    });
    for (body, cause) in [
        (&b"\x0A\x01x"[..], "in `n`, the field is bytes"),
        (b"\x1A\x05\x08", "ends in the middle"),
        (b"\x22\x01\xFF", "in `a`, a string is not UTF-8"),
        (b"\x48\x07", "none of its fields"),
        (b"{\"order\": 1}", "it is JSON"),
        (b"\0\0\0\0\x07\x02\x02\x08\x01", "names another message"),
        (&nested, "nested deeper than 128"),
        (&b"\x3A\0".repeat(100_000), "its values expand"),
    ] {
        let reason = row(body).unwrap_err();
        assert!(reason.contains(cause), "{reason}");
    }
    assert_eq!(row(b"\0\0\0\0\x07\0\x08\x05").unwrap()["n"], 5);
}

#[test]
fn a_schema_that_cannot_be_used_says_where_and_why() {
    for (schema, cause) in [
        ("syntax = 'proto3';\nmessage M { int32 n = 1 }", "t.proto:2:25"),
        ("syntax = 'proto3'; import 'a/b.proto'; message M {}", "protobuf.import_paths"),
        ("edition = \"2023\"; message M {}", "uses an edition"),
        ("syntax = 'proto3'; message N {}", "unknown message `M`"),
        (&"message M {".repeat(100_000), "nested deeper"),
    ] {
        let error = spec_of(schema, "").unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
