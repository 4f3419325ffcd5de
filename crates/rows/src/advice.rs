//! Notices that a config may not suit the messages.

use std::collections::{BTreeMap, HashSet};

use forebay_core::{Notices, Outcome};
use indexmap::IndexSet;
use parking_lot::Mutex;

use crate::infer::{Role, Shape};
use crate::payload::Payload;
use crate::schema::{ColumnSettings, Path, PathStep, TableSchema};
use crate::{RowSpec, SchemaSettings};

/// The notice of a declared column that seems to miss its field.
pub const MISSPELT_COLUMNS: &str = "misspelt_columns";
const MAX_NAMES: usize = 20;
/// How alike a column's name and a field's must be for one to pass for a slip of the other.
const LIKENESS: f64 = 0.7;

/// What a batch has shown.
pub(crate) struct Findings<'a> {
    pub(crate) spec: &'a RowSpec,
    pub(crate) payload: &'a Payload,
    /// The schema as the batch found it.
    pub(crate) found: &'a TableSchema,
    /// For each declared column, how many values it had, and whether it had an explicit null.
    pub(crate) filled: &'a [(u64, bool)],
    pub(crate) outcome: &'a Outcome,
}

/// What the batches have shown since the lane started.
#[derive(Default)]
pub(crate) struct Advice(Mutex<Memory>);

#[derive(Default)]
struct Memory {
    rescued: IndexSet<String>,
    ignored: IndexSet<String>,
    /// The declared columns whose field has come, if only as null.
    present: HashSet<String>,
    /// For a declared column whose field has not, a key that has come and is like it.
    alike: BTreeMap<String, String>,
}

fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let names = names.into_iter().take(MAX_NAMES).map(|it| it.as_ref().to_owned());
    names.collect::<Vec<_>>().join(", ")
}

/// Adds paths up to the limit, and lists them all if there are any.
fn gather(known: &mut IndexSet<String>, paths: &IndexSet<String>) -> Option<String> {
    known.extend(paths.iter().cloned());
    known.truncate(MAX_NAMES);
    let more = if known.len() == MAX_NAMES { " and others" } else { "" };
    (!known.is_empty()).then(|| listed(&*known) + more)
}

impl Advice {
    pub(crate) fn give(&self, notices: &Notices, findings: &Findings<'_>) {
        let (Findings { spec, payload, found, outcome, .. }, memory) =
            (findings, &mut *self.0.lock());
        if outcome.rows == 0 {
            if spec.decoding.has_row_path && outcome.no_rows > 0 && found.columns().is_empty() {
                let message = "`rows` finds no row in the first messages, which count as delivered \
                               all the same; `forebay preview` shows what it finds";
                notices.raise("no_rows", message);
            }
            return;
        }
        notices.clear("no_rows");
        if let Some(declared) = spec.declared_schema() {
            if let Some(paths) = gather(&mut memory.ignored, payload.ignored_paths()) {
                let remedy = "add columns for those that you need, or set `unknown = \"rescue\"`";
                notices.raise("ignored_fields", format!("the schema ignores {paths}; {remedy}"));
            }
            return memory.empty_columns(notices, declared, findings);
        }
        if let Some(paths) = gather(&mut memory.rescued, payload.rescued_paths()) {
            let causes = if paths.contains("['#") {
                "a number after `#` is a field that the Protobuf schema lacks, so update the schema"
            } else {
                "placeholders such as \"n/a\", digits that a column rounds, repeated keys, or \
                 fields that can have no column"
            };
            notices.raise("rescued", format!("`_rescued` has values from {paths}: {causes}"));
        }
        let pairs = payload.inferred().map(namesakes).filter(|it| !it.is_empty());
        notices.set("namesakes", pairs.map(|it| format!("fields share a name: {}", it.join("; "))));
    }
}

impl Memory {
    fn empty_columns(
        &mut self,
        notices: &Notices,
        declared: &SchemaSettings,
        findings: &Findings<'_>,
    ) {
        let (mut empty, mut keys) = (Vec::new(), None);
        for (column, (values, has_null)) in declared.columns.iter().zip(findings.filled) {
            let name = &column.name;
            if *values > 0 || findings.found.column(name).is_some_and(|it| it.seen.values > 0) {
                self.alike.remove(name);
                continue;
            }
            empty.push(format!("`{name}`"));
            if *has_null || self.present.contains(name) {
                self.present.insert(name.clone());
                self.alike.remove(name);
            } else if !self.alike.contains_key(name) {
                let keys = keys.get_or_insert_with(|| findings.payload.unknown_keys());
                let alike = most_like(&last_key(column, findings.spec.is_xml()), keys);
                self.alike.extend(alike.map(|key| (name.clone(), key.to_owned())));
            }
        }
        let guesses =
            self.alike.iter().map(|(name, key)| format!("for `{name}`, did you mean `{key}`?"));
        let guesses = listed(guesses).replace("?,", "?");
        let misspelt = match empty.len() == declared.columns.len() && self.present.is_empty() {
            true => Some(
                "every column of the schema is null so far; check the names, `path` and `rows`",
            ),
            false => (!guesses.is_empty()).then_some("no message has had some columns' fields"),
        };
        let separator = if guesses.is_empty() { "" } else { ": " };
        notices.set(MISSPELT_COLUMNS, misspelt.map(|it| format!("{it}{separator}{guesses}")));
        let message = || format!("no message has had a value for {}", listed(&empty));
        notices.set("null_columns", (!empty.is_empty()).then(message));
    }
}

/// The key that a column's value has in its object.
fn last_key(column: &ColumnSettings, xml: bool) -> String {
    let path = column.path.as_deref().and_then(|text| Path::parse(text, xml).ok());
    match path.and_then(|mut it| it.steps.pop()) {
        Some(PathStep::Key(key)) => key,
        _ => column.name.clone(),
    }
}

fn most_like<'a>(wanted: &str, keys: &[&'a str]) -> Option<&'a str> {
    let plain = |name: &str| name.to_lowercase().replace(['_', '-', ' ', '@'], "");
    let wanted = plain(wanted);
    let scored =
        keys.iter().map(|key| (strsim::normalized_damerau_levenshtein(&wanted, &plain(key)), *key));
    let best = scored.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1)));
    best.filter(|it| it.0 >= LIKENESS).map(|it| it.1)
}

/// Says what each of two columns holds, wherever one got a suffix since the other had its name.
fn namesakes(schema: &TableSchema) -> Vec<String> {
    let meaning = |column: &Shape| match column.role {
        Role::Outer => {
            format!("`{}` is {} around the row", column.name, Path::of_outer(column.key(), false))
        }
        _ => format!("`{}` is the row's own `{}`", column.name, column.key()),
    };
    let pair = |second: &Shape| {
        let (stem, number) = second.key.as_ref().and(second.name.rsplit_once('_'))?;
        let is_suffix =
            number.parse::<u32>().is_ok() && !second.key().ends_with(&format!("_{number}"));
        let first = schema
            .column(stem)
            .filter(|it| is_suffix && matches!(it.role, Role::Own | Role::Outer))?;
        Some(format!("{}, and {}", meaning(first), meaning(second)))
    };
    schema.columns().iter().filter_map(pair).take(MAX_NAMES).collect()
}
