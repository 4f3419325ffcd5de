//! Makes the changes of a chunk whose columns are final.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_core::{Batch, Rejection, SpoolId, Timestamp};

use super::order::ColumnOrder;
use super::{Changes, Draft, Keying, Op};
use crate::envelope::ORIGIN_NAMES;
use crate::pipeline::Effects;
use crate::reader::Scalar;
use crate::{Cells, Rows};

pub(crate) struct Keyer {
    keying: Keying,
    spool: SpoolId,
    planned_at: Timestamp,
}

impl Keyer {
    pub(crate) fn new(keying: &Keying, batch: &Batch) -> Self {
        Self { keying: keying.clone(), spool: batch.mark().spool, planned_at: batch.planned_at() }
    }

    /// Sets [`Rows::changes`], and rejects each message with a row that is no sound change.
    pub(crate) fn apply(&self, rows: &mut Rows, effects: &mut Effects) {
        // A window numbers its rows in the order in which they close.
        let derived = |seq: &u64| Draft::upsert(self.spool, *seq, self.planned_at);
        let drafts = rows.drafts.take();
        let mut drafts = drafts.unwrap_or_else(|| rows.seqs.iter().map(derived).collect());
        let key = check_key(self.keying.key.columns(), rows, &drafts, effects);
        if let Some(column) = &self.keying.version {
            read_versions(column, rows, &mut drafts, effects);
        }
        rows.changes = Some(Changes {
            key,
            ops: drafts.iter().map(|it| it.op).collect(),
            versions: drafts.iter().map(|it| it.version).collect(),
            unchanged: BTreeMap::new(),
            is_partial: false,
        });
    }
}

/// The column with this name, or else one that differs only by case.
fn place_of(rows: &Rows, name: &str) -> Option<usize> {
    let names = || rows.batch.schema_ref().fields().iter().map(|it| it.name());
    names().position(|it| it == name).or_else(|| {
        let name = name.to_lowercase();
        names().position(|it| it.to_lowercase() == name)
    })
}

/// Gives the names as the columns spell them.
fn check_key(
    names: &[String],
    rows: &Rows,
    drafts: &[Draft],
    effects: &mut Effects,
) -> Arc<[String]> {
    let mut spelt = Vec::new();
    for name in names {
        if ORIGIN_NAMES.contains(&name.as_str()) {
            spelt.push(name.clone());
            continue;
        }
        let place = place_of(rows, name);
        spelt.extend(place.map(|it| rows.batch.schema_ref().field(it).name().clone()));
        let column = place.map(|it| rows.batch.column(it));
        if column.is_some_and(|it| it.null_count() == 0) {
            continue;
        }
        for (row, draft) in drafts.iter().enumerate() {
            if draft.op != Op::Truncate && column.is_none_or(|it| it.is_null(row)) {
                let reason = format!(
                    "column `{name}`: it is a part of the key, and its value is null or missing; \
                     correct the sender, or `key`"
                );
                effects.reject(rows.seqs[row], Rejection::new(reason).in_column(name));
            }
        }
    }
    if spelt.len() == names.len() { spelt.into() } else { Arc::default() }
}

fn read_versions(name: &str, rows: &Rows, drafts: &mut [Draft], effects: &mut Effects) {
    let cells = place_of(rows, name).map(|it| Cells::new(rows.batch.column(it)));
    let mut order = ColumnOrder::new(name);
    for (row, draft) in drafts.iter_mut().enumerate() {
        let value = cells.as_ref().map_or(Some(Scalar::Null), |it| it.get(row));
        match value.ok_or("is not a single value").and_then(|it| order.position(it)) {
            Ok(position) => draft.version.source = Some(position),
            Err(problem) => {
                let reason = format!(
                    "column `{name}`: it orders the changes of a key, and its value {problem}; \
                     correct the sender, or `version`"
                );
                effects.reject(rows.seqs[row], Rejection::new(reason).in_column(name));
            }
        }
    }
}
