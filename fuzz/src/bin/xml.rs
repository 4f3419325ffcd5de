//! XML messages, with and without a schema, and files of them.
#![no_main]

use std::sync::LazyLock;

use forebay_rows::RowSpec;
use serde_json::json;

static SPECS: LazyLock<Vec<RowSpec>> = LazyLock::new(|| {
    let columns = json!([
        {"name": "id", "type": "bigint", "path": "/o/@id"},
        {"name": "at", "type": "timestamp", "path": "../at"},
        {"name": "sum", "type": "decimal(9,2)"},
        {"name": "unit", "type": "string", "path": "sum/@unit"},
        {"name": "tag", "type": "array<string>"},
        {"name": "part", "type": "struct<n:int,raw:binary,more:json>"},
        {"name": "notes", "type": "map<string,string>"},
    ]);
    forebay_fuzz::specs(
        "xml",
        [
            json!({"xml": {"lists": ["tag"]}}),
            json!({"rows": "/o/line"}),
            json!({"rows": "/o/line", "schema": {"columns": columns}, "unknown": "rescue"}),
        ],
    )
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::decode(&SPECS, input);
    forebay_fuzz::split(input);
});
