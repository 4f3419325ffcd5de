//! Entry points for fuzzers. Each panics when it finds a fault, and only then.

use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};

use forebay_core::settings::Settings;
use forebay_core::text::UTF_8;
use forebay_core::{Batch, Mark, Message};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::format::Visitor;
use crate::json::{JsonParser, JsonTypes};
use crate::reader::{Read, Reader};
use crate::schema::{Path, parse_type};
use crate::table::{Pattern, Zone};
use crate::tape::Tape;
use crate::{RowSpec, Schemas, Step, write_json_lines};

fn payload_spec(mut keys: serde_json::Value) -> Option<RowSpec> {
    keys["mode"] = "payload".into();
    RowSpec::parse(&Settings::from_json(keys), &Schemas::default(), "fuzz").ok()
}

/// Decodes a body as JSON, with and without a schema, and compares the verdict with serde's.
pub fn json(body: &[u8]) {
    static SPECS: LazyLock<Vec<RowSpec>> = LazyLock::new(|| {
        let kinds = [
            "int",
            "float",
            "decimal(9,2)",
            "string",
            "binary",
            "date",
            "timestamp",
            "json",
            "array<bigint>",
            "map<string,double>",
            "struct<a:boolean,b:timestamp_ntz>",
        ];
        let column = |(name, kind): (char, &str)| json!({"name": name, "type": kind});
        let mut columns: Vec<_> = ('a'..).zip(kinds).map(column).collect();
        columns.push(json!({"name": "root", "type": "string", "path": "$.x[0].y"}));
        columns.push(json!({"name": "t", "type": "timestamp", "pattern": "epoch_ms"}));
        let schema = json!({"columns": columns});
        let specs = [
            json!({}),
            json!({"rows": "$.a[*].b", "unwrap": "datacontract"}),
            json!({"schema": schema, "unknown": "rescue", "time_zone": "Europe/Berlin"}),
            json!({"schema": schema, "rows": "$.a"}),
        ];
        specs.map(|keys| payload_spec(keys).expect("the keys are valid")).into()
    });
    let accepted = accepts(&SPECS[0], body);
    // A row that is a string must hold valid JSON if it starts so.
    if serde_json::from_slice::<serde_json::Value>(body).is_ok_and(|it| it.is_object()) {
        assert!(accepted, "valid JSON was refused");
    }
    let is_one_plain_line = body.iter().all(|byte| (b' '..0x7F).contains(byte));
    if accepted && is_one_plain_line {
        let mut documents = serde_json::Deserializer::from_slice(body).into_iter::<IgnoredAny>();
        assert!(documents.all(|it| it.is_ok()), "bad JSON was taken");
    }
    SPECS[1..].iter().for_each(|spec| decode(spec, body));
}

/// Reads text as each part of a schema. A first line that is a pattern is tried on the rest.
pub fn schema(text: &[u8]) {
    let Ok(text) = std::str::from_utf8(text) else { return };
    if let Ok(kind) = parse_type(text) {
        assert_eq!(parse_type(&kind.to_string()), Ok(kind), "a type does not read back");
    }
    _ = (
        Path::parse(text, false),
        Path::parse(text, true),
        Pattern::parse(text),
        Zone::parse(text),
    );
    let Some((pattern, time)) = text.split_once('\n') else { return };
    let column = json!({"name": "value", "type": "timestamp", "pattern": pattern});
    let keys =
        json!({"format": "string", "schema": {"columns": [column]}, "time_zone": "Asia/Tehran"});
    payload_spec(keys).inspect(|spec| decode(spec, time.as_bytes()));
}

/// Reads the first line as a JSON Schema, and the rest as JSON that it describes.
pub fn json_schema(text: &[u8]) {
    struct Copy(Vec<u8>);

    impl Visitor for Copy {
        fn document(&mut self, reader: &mut impl Reader) -> Read {
            reader.copy_json(&mut self.0)
        }
    }

    let Some((schema, body)) = str::from_utf8(text).ok().and_then(|it| it.split_once('\n')) else {
        return;
    };
    let Ok(types) = JsonTypes::of_json_schema(schema, &[("other".into(), schema.into())], true)
    else {
        return;
    };
    _ = JsonParser::new(UTF_8, false).parse(
        body.as_bytes(),
        Some(&types),
        &mut Tape::default(),
        &mut Copy(Vec::new()),
    );
}

/// Decodes a body, and checks that its rows are valid JSON. `spec` must not name a registry.
pub fn decode(spec: &RowSpec, body: &[u8]) {
    accepts(spec, body);
}

fn accepts(spec: &RowSpec, body: &[u8]) -> bool {
    let batch = Batch::in_memory(Mark::default(), vec![Message::new(body.to_vec()); 2]);
    let mut pipeline = spec.pipeline(&batch);
    loop {
        match at_once(pipeline.next()).expect("only a registry can be out") {
            Step::Start(_) => {}
            Step::Rows(rows) => {
                let mut lines = Vec::new();
                write_json_lines(&rows.batch, &mut lines).expect("our own types can be written");
                let mut lines = lines.split_inclusive(|byte| *byte == b'\n');
                assert!(lines.all(|line| serde_json::from_slice::<IgnoredAny>(line).is_ok()));
            }
            Step::Done(outcome) => {
                assert_ne!(outcome.rejections.len(), 1, "one body got two verdicts");
                let state = outcome.state.unwrap_or_default();
                crate::StoredSchema::read(&state).expect("a stored schema reads back");
                return outcome.rejections.is_empty() && batch.early_rejections().is_empty();
            }
        }
    }
}

/// The result of a future that never has to wait.
pub(crate) fn at_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("decoding had to wait"),
    }
}
