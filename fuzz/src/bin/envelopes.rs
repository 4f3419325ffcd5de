//! SNS, CloudEvents, Kafka Connect, gzip, JSON inside strings, and JSON with a JSON Schema.
#![no_main]

use std::sync::LazyLock;

use forebay_rows::RowSpec;
use serde_json::json;

static SPECS: LazyLock<Vec<RowSpec>> = LazyLock::new(|| {
    let schema = json!({"columns": [
        {"name": "id", "type": "int", "path": "$.Message.id"},
        {"name": "n", "type": "struct<a:json>", "path": "n[0]"},
    ]});
    forebay_fuzz::specs("json", [
        json!({"unwrap": ["sns", "cloudevents"]}),
        json!({"unwrap": "connect", "tombstones": "row"}),
        json!({"rows": "$.Message.lines[*]"}),
        json!({"rows": "$.Message.lines", "schema": schema}),
    ])
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    forebay_fuzz::decode(&SPECS, input);
    forebay_rows::fuzz::json_schema(input);
});
