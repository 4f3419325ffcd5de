//! CSV as a message, and as a file that is cut into rows.
#![no_main]

use std::sync::LazyLock;

use forebay_rows::RowSpec;
use serde_json::json;

static SPECS: LazyLock<Vec<RowSpec>> = LazyLock::new(|| {
    let schema = json!({"columns": [
        {"name": "id", "type": "int"},
        {"name": "total", "type": "decimal(9,2)", "decimal_comma": true},
        {"name": "tags", "type": "array<string>"},
        {"name": "tier", "type": "string", "path": "more.tier"},
    ]});
    let headless = json!({"header": false, "delimiter": "|", "escape": "\\"});
    forebay_fuzz::specs("csv", [json!({}), json!({"schema": schema}), json!({"csv": headless})])
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let spec = &SPECS[usize::from(input.last().copied().unwrap_or(0)) % SPECS.len()];
    forebay_rows::fuzz::decode(spec, input);
    forebay_fuzz::split_table(spec, input);
});
