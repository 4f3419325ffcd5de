//! Protobuf with every kind of field: bare, in a registry's framing, and as JSON.
#![no_main]

use std::sync::LazyLock;

use forebay_rows::RowSpec;
use serde_json::json;

static SPECS: LazyLock<Vec<RowSpec>> = LazyLock::new(|| {
    let protobuf = json!({"schema_file": "order.proto", "message": "Order"});
    forebay_fuzz::specs("protobuf", [json!({"protobuf": protobuf}), json!({"protobuf": protobuf, "rows": "$.note.lines"})])
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| forebay_fuzz::decode(&SPECS, input));
