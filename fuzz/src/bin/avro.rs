//! Avro in every framing but the registry's, schemas as containers carry them, and container files.
#![no_main]

use std::sync::LazyLock;

use forebay_rows::RowSpec;
use serde_json::json;

static SPECS: LazyLock<Vec<RowSpec>> = LazyLock::new(|| {
    let with_file = json!({"avro": {"schema_file": "order.avsc"}});
    forebay_fuzz::specs("avro", [with_file, json!({"rows": "$.lines[*]"})])
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let body = container_from(input).unwrap_or_else(|| input.to_vec());
    forebay_fuzz::decode(&SPECS, &body);
    forebay_fuzz::split(&body);
});

/// Makes a container of a line of schema and one record, since a mutation of a real container's
/// schema seldom leaves its lengths right.
fn container_from(input: &[u8]) -> Option<Vec<u8>> {
    let (schema, rest) = input.strip_prefix(b"#")?.split_at(memchr::memchr(b'\n', input)? - 1);
    let counted = |bytes: &[u8]| {
        let zigzag = bytes.len() * 2;
        [&[zigzag as u8 | 0x80, (zigzag >> 7) as u8 | 0x80, (zigzag >> 14) as u8], bytes].concat()
    };
    let (head, sync) = (b"Obj\x01\x02\x16avro.schema", &[7; 16]);
    Some([head, &counted(schema)[..], b"\0", sync, b"\x02", &counted(&rest[1..]), sync].concat())
}
