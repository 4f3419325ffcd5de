//! Shortcuts for this crate's tests.

use arrow_array::{RecordBatch, StringArray};
use arrow_schema::{FieldRef, Schema, SchemaRef};
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Batch, Fault, Mark, Message, Outcome};
use serde_json::Value;

use crate::fuzz::at_once;
use crate::keyed::Version;
use crate::{
    Pipeline, Recast, RowSpec, Schemas, Step, StoredSchema, TableSchema, type_name,
    write_json_lines,
};

/// A consumer's keys as TOML. The mode defaults to payload.
pub(crate) fn try_spec(keys: &str) -> Result<RowSpec, SettingError> {
    let mut keys = Settings::from_json(toml::from_str(keys).unwrap());
    keys.table.entry("mode").or_insert("payload".into());
    let schemas = Settings::from_json(keys.table.get("schemas").cloned().unwrap_or_default());
    RowSpec::parse(&keys, &Schemas::parse(&schemas)?, "bus:orders")
}

pub(crate) fn spec(keys: &str) -> RowSpec {
    try_spec(keys).unwrap()
}

pub(crate) struct Decoded {
    pub(crate) rows: Vec<Value>,
    /// The rows as text, in which numbers have all their digits.
    pub(crate) lines: Vec<String>,
    pub(crate) schema: SchemaRef,
    pub(crate) outcome: Outcome,
    /// How often the target was told to start.
    pub(crate) starts: usize,
}

impl Decoded {
    /// Each column as `name type`.
    pub(crate) fn columns(&self) -> Vec<String> {
        self.schema.fields().iter().map(|it| format!("{} {}", it.name(), type_name(it))).collect()
    }

    pub(crate) fn reasons(&self) -> Vec<&str> {
        self.outcome.rejections.iter().map(|(_, it)| it.reason.as_str()).collect()
    }
}

pub(crate) fn batch(bodies: &[impl AsRef<[u8]>]) -> Batch {
    let messages = bodies.iter().map(|body| Message::new(body.as_ref().to_vec()));
    Batch::in_memory(Mark::default(), messages.collect())
}

pub(crate) fn decode(spec: &RowSpec, bodies: &[impl AsRef<[u8]>]) -> Decoded {
    let batch = batch(bodies);
    let mut decoded = at_once(drain(spec.pipeline(&batch))).unwrap();
    decoded.outcome.rejections.extend(batch.early_rejections());
    decoded
}

/// Decodes batch after batch, as a lane does.
pub(crate) fn in_batches(spec: &RowSpec, batches: &[&[impl AsRef<[u8]>]]) -> Vec<Decoded> {
    let mut state = Vec::new();
    let next = |bodies: &&[_]| {
        let decoded =
            at_once(drain(spec.pipeline(&batch(bodies).with_state(state.clone())))).unwrap();
        state = decoded.outcome.state.clone().unwrap_or(state.clone());
        decoded
    };
    batches.iter().map(next).collect()
}

/// The rows of all the bodies, decoded in batches of this size.
pub(crate) fn rows_in_batches(
    spec: &RowSpec,
    bodies: &[impl AsRef<[u8]>],
    size: usize,
) -> Vec<Value> {
    let batches: Vec<_> = bodies.chunks(size).collect();
    in_batches(spec, &batches).into_iter().flat_map(|decoded| decoded.rows).collect()
}

/// Does what a target does.
pub(crate) async fn drain(mut pipeline: Pipeline) -> Result<Decoded, Fault> {
    let (mut text, mut schema, mut starts) = (Vec::new(), SchemaRef::new(Schema::empty()), 0);
    let outcome = loop {
        match pipeline.next().await? {
            Step::Start(started) => (text, schema, starts) = (Vec::new(), started, starts + 1),
            Step::Rows(rows) => {
                assert_eq!(rows.batch.schema(), schema);
                write_json_lines(&rows.batch, &mut text)?;
            }
            Step::Done(outcome) => break outcome,
        }
    };
    let lines: Vec<String> = String::from_utf8(text).unwrap().lines().map(str::to_owned).collect();
    assert_eq!(lines.len() as u64, outcome.rows);
    // serde refuses what no double can hold, and very deep values. `lines` has those.
    let rows = lines.iter().map(|line| serde_json::from_str(line).unwrap_or_default()).collect();
    Ok(Decoded { rows, lines, schema, outcome, starts })
}

/// A keyed target, which keeps its lane's state from batch to batch.
pub(crate) struct Keyed {
    spec: RowSpec,
    state: Vec<u8>,
    /// These are of the last batch.
    pub(crate) key: Vec<String>,
    pub(crate) versions: Vec<Version>,
    pub(crate) columns: Vec<String>,
    pub(crate) outcome: Outcome,
}

impl Keyed {
    pub(crate) fn new(spec: RowSpec) -> Self {
        let (state, key, versions, columns, outcome) = Default::default();
        Self { spec, state, key, versions, columns, outcome }
    }

    /// Each change as its operation, the values that are not null, and `~` before each unchanged column.
    pub(crate) fn take(&mut self, messages: impl Into<Vec<Message>>) -> Vec<String> {
        let batch =
            Batch::in_memory(Mark::default(), messages.into()).with_state(self.state.clone());
        let (mut pipeline, mut lines) = (self.spec.pipeline(&batch), Vec::new());
        self.outcome = loop {
            let rows = match at_once(pipeline.next()).unwrap() {
                Step::Start(schema) => {
                    let column = |it: &FieldRef| format!("{} {}", it.name(), type_name(it));
                    self.columns = schema.fields().iter().map(column).collect();
                    (lines, self.versions) = Default::default();
                    continue;
                }
                Step::Rows(rows) => rows,
                Step::Done(outcome) => break outcome,
            };
            let (changes, mut text) = (rows.changes.unwrap(), Vec::new());
            write_json_lines(&rows.batch, &mut text).unwrap();
            for (row, line) in String::from_utf8(text).unwrap().lines().enumerate() {
                let mut values: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
                values.retain(|_, value| !value.is_null());
                let unchanged = changes.unchanged.iter().filter(|it| it.1.value(row));
                let names =
                    unchanged.map(|it| format!(" ~{}", rows.batch.schema().field(*it.0).name()));
                let values = Value::from(values).to_string().replace('"', "");
                lines.push(format!("{:?} {values}{}", changes.ops[row], String::from_iter(names)));
            }
            self.key = changes.key.to_vec();
            self.versions.extend(changes.versions);
        };
        self.state = self.outcome.state.clone().unwrap_or(self.state.clone());
        lines
    }

    /// Asserts that the last batch's dead letters say these things, in this order.
    #[track_caller]
    pub(crate) fn assert_rejected(&self, parts: &[&str]) {
        let reasons = Vec::from_iter(self.outcome.rejections.iter().map(|it| &it.1.reason));
        let has_all = reasons.iter().zip(parts).all(|(reason, part)| reason.contains(part));
        assert!(has_all && reasons.len() == parts.len(), "{reasons:#?}");
    }
}

/// Does what a change log does: it owns the schema, and rewrites its rows when that widens.
#[derive(Default)]
pub(crate) struct Log {
    pub(crate) schema: TableSchema,
    chunks: Vec<(RecordBatch, Option<StringArray>)>,
    pub(crate) reasons: Vec<String>,
}

impl Log {
    pub(crate) fn of(spec: &RowSpec, bodies: &[impl AsRef<[u8]>], batch_size: usize) -> Self {
        let mut log = Self::default();
        bodies.chunks(batch_size).for_each(|bodies| log.deliver(spec, &batch(bodies)).unwrap());
        log
    }

    pub(crate) fn deliver(&mut self, spec: &RowSpec, batch: &Batch) -> Result<(), Fault> {
        self.schema.limits.keeps_originals = true;
        let (mut pipeline, mut new) =
            (spec.pipeline(batch).for_table(self.schema.clone()), Vec::new());
        let outcome = loop {
            match at_once(pipeline.next())? {
                Step::Start(_) => new.clear(),
                Step::Rows(rows) => new.push((rows.batch.clone(), rows.originals().cloned())),
                Step::Done(outcome) => break outcome,
            }
        };
        self.reasons.extend(outcome.rejections.into_iter().map(|(_, it)| it.reason));
        // Through its stored form, as the next batch would get it.
        if let Some(state) = outcome.state {
            self.widen_to(StoredSchema::read(&state)?.table().unwrap().clone());
        }
        self.chunks.extend(new);
        Ok(())
    }

    pub(crate) fn widen_to(&mut self, wider: TableSchema) {
        for (rows, originals) in &mut self.chunks {
            if let Some(mut recast) = Recast::new(rows.schema_ref(), true, &self.schema, &wider) {
                (*rows, *originals) = recast.apply(rows, originals.take()).unwrap();
            }
        }
        self.schema = wider;
    }

    /// Each column as `name type`.
    pub(crate) fn columns(&self) -> Vec<String> {
        self.schema.columns().iter().map(|it| format!("{} {}", it.name, it.kind())).collect()
    }

    pub(crate) fn lines(&self) -> Vec<String> {
        let mut text = Vec::new();
        self.chunks.iter().for_each(|(rows, _)| write_json_lines(rows, &mut text).unwrap());
        String::from_utf8(text).unwrap().lines().map(str::to_owned).collect()
    }

    /// Without the columns that are null, since early rows lack the later ones.
    pub(crate) fn rows(&self) -> Vec<Value> {
        let row = |line: &String| {
            let mut row: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
            row.retain(|_, value| !value.is_null());
            row.into()
        };
        self.lines().iter().map(row).collect()
    }
}
