//! The values that a change lacks: those that it leaves as they are, and all but a delete's key.

use forebay_core::Rejection;

use super::rules::ChangeRules;
use crate::keyed::{Facts, Op};
use crate::payload::missing_value;
use crate::reader::{Kind, Read, Reader};
use crate::shaping::documents::{Documents, Found, Row, is_alike};
use crate::shaping::input::Input;
use crate::shaping::mask::Action;
use crate::shaping::select::{Selection, Value};
use crate::shaping::settings::Shaping;
use crate::shaping::source::Reading;
use crate::tape::Tape;

/// What a selected column has in place of its value.
#[derive(Clone, Copy)]
pub(in crate::shaping) enum Gap {
    Absent,
    Null,
}

pub(super) fn unavailable(key: &str, name: &str) -> Rejection {
    Rejection::new(format!(
        "`{key}` needs `{name}`, which the change leaves out as unchanged; send whole rows, as \
         Debezium does from a table with `REPLICA IDENTITY FULL`, or change `{key}`"
    ))
    .in_column(name)
}

impl ChangeRules {
    pub(in crate::shaping) fn check_required(&self, reading: &mut Reading<'_>) {
        let Reading { documents, failures, facts, .. } = reading;
        if self.required.is_empty() {
            return;
        }
        for row in documents.rows.iter().filter(|it| it.op == Op::Upsert) {
            let has_value = |name: &&String| match documents.root(row, name) {
                Some(at) => !is_null(documents, at) || facts[row.message].unchanged.contains(name),
                None => false,
            };
            if let Some(name) = self.required.iter().find(|it| !has_value(it)) {
                failures.add(row, missing_value(name).into());
            }
        }
    }

    /// Gives the unchanged columns the names that they have after `mask` and `select`.
    pub(in crate::shaping) fn follow_unchanged(&self, reading: &mut Reading<'_>) {
        let Reading { shaping, documents, failures, facts, .. } = reading;
        for row in documents.rows.iter().filter(|it| it.op == Op::Upsert) {
            let unchanged = &mut facts[row.message].unchanged;
            if unchanged.is_empty() {
                continue;
            }
            unchanged.retain(|name| !is_erased(name, shaping));
            match shaping.selection.as_ref().map(|it| selected(it, unchanged)) {
                Some(Ok(names)) => *unchanged = names,
                Some(Err(rejection)) if self.keying.is_some() => {
                    failures.add(row, rejection.into())
                }
                // The history has a null for what cannot be worked out.
                Some(Err(_)) => *unchanged = tainted(shaping, unchanged),
                None => {}
            }
        }
    }

    /// Whether a delete needs this column.
    fn identifies(&self, name: &str, facts: &Facts) -> bool {
        let Some(keying) = &self.keying else { return true };
        let key = facts.key.as_deref().unwrap_or(keying.key.columns());
        key.iter().chain(&keying.version).any(|it| is_alike(it, name))
    }

    /// `None` if the row has the selected column's value.
    pub(in crate::shaping) fn gap(
        &self,
        (name, value): (&str, &Value),
        (documents, row): (&Documents, &Row),
        facts: &Facts,
    ) -> Read<Option<Gap>> {
        if row.op != Op::Upsert {
            return Ok((!self.identifies(name, facts)).then_some(Gap::Absent));
        }
        if facts.unchanged.iter().any(|it| it == name) {
            return Ok(Some(Gap::Null));
        }
        if !self.keying.as_ref().is_some_and(|it| it.is_partial) {
            return Ok(None);
        }
        let mut absent = Vec::new();
        for input in value.inputs() {
            if is_absent(input, documents, row)? {
                absent.push(input);
            }
        }
        match (&absent[..], value) {
            // A field of a null object is null too.
            ([], Value::Copied(input)) => {
                Ok(matches!(input.find(documents, row)?, Found::Nothing).then_some(Gap::Null))
            }
            ([], _) => Ok(None),
            _ if absent.len() == value.inputs().len() => Ok(Some(Gap::Absent)),
            ([first, ..], _) => Err(unavailable("select", &first.reference.to_string()).into()),
        }
    }

    /// Leaves a delete only its key and its version, so that nothing else has to fit a column.
    pub(in crate::shaping) fn narrow(&self, reading: &mut Reading<'_>) {
        let Reading { documents, failures, facts, .. } = reading;
        let (mut rows, mut scratch) = (std::mem::take(&mut documents.rows), Tape::default());
        for row in rows.iter_mut().filter(|it| it.op != Op::Upsert) {
            let is_needed = |name: &str| self.identifies(name, &facts[row.message]);
            if failures.has(row) || documents.tape.fields_at(row.at).all(|it| is_needed(it.0.0)) {
                continue;
            }
            let mut copy = || {
                scratch.clear();
                scratch.begin(Kind::Object)?;
                documents.copy_fields(row, &mut scratch, is_needed)?;
                scratch.end();
                documents.append(&scratch)
            };
            match copy() {
                Ok(at) => (row.at, row.rescued) = (at, 0..0),
                Err(stop) => failures.add(row, stop),
            }
        }
        documents.rows = rows;
    }
}

fn is_null(documents: &Documents, at: usize) -> bool {
    documents.tape.reader_at(at).peek().is_ok_and(|it| it == Kind::Null)
}

fn is_absent(input: &Input, documents: &Documents, row: &Row) -> Read<bool> {
    let root = documents.root(row, &input.reference.column);
    Ok(input.part.is_none()
        && !root.is_some_and(|at| is_null(documents, at))
        && matches!(input.find(documents, row)?, Found::Nothing))
}

/// Whether a mask leaves nothing of the column's value.
fn is_erased(name: &str, shaping: &Shaping) -> bool {
    shaping.masks.peek(&shaping.masks.start(), name).0.is_some_and(|it| it.action >= Action::Null)
}

fn is_among(input: &Input, names: &[String]) -> bool {
    input.part.is_none() && names.iter().any(|it| is_alike(it, &input.reference.column))
}

/// The selected columns that are made only of these.
fn selected(selection: &Selection, unchanged: &[String]) -> Result<Vec<String>, Rejection> {
    let is_kept = |name: &&String| selection.has_rest() && selection.is_in_rest(name);
    let mut names: Vec<String> = unchanged.iter().filter(is_kept).cloned().collect();
    for (name, value, _) in selection.named() {
        let Some(first) = value.inputs().iter().find(|it| is_among(it, unchanged)) else {
            continue;
        };
        if !value.inputs().iter().all(|it| is_among(it, unchanged)) {
            return Err(unavailable("select", &first.reference.column));
        }
        names.push(name.to_owned());
    }
    Ok(names)
}

/// The named columns that read any of these.
fn tainted(shaping: &Shaping, unchanged: &[String]) -> Vec<String> {
    let named = shaping.selection.iter().flat_map(Selection::named);
    let named = named.filter(|it| it.1.inputs().iter().any(|it| is_among(it, unchanged)));
    named.map(|it| it.0.to_owned()).collect()
}
