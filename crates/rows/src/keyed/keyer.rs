//! Makes the changes of a chunk whose columns are final.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use forebay_core::{Batch, Rejection, SpoolId, Timestamp};

use super::order::ColumnOrder;
use super::{Changes, Draft, Keying, Op};
use crate::debezium::PLACEHOLDER;
use crate::envelope::ORIGIN_NAMES;
use crate::pipeline::Effects;
use crate::reader::Scalar;
use crate::spec::Spec;
use crate::types::Field;
use crate::{Cells, Rows};

pub(crate) struct Keyer {
    spec: Arc<Spec>,
    /// The columns that could not have their fields' names.
    renamed: Vec<Field>,
    spool: SpoolId,
    planned_at: Timestamp,
}

impl Keyer {
    /// `None` unless the target is keyed. `fields` are the columns that it gets.
    pub(crate) fn new(spec: &Arc<Spec>, fields: &[Field], batch: &Batch) -> Option<Self> {
        spec.keying.as_ref()?;
        let renamed = fields.iter().filter(|it| it.key.is_some()).cloned().collect();
        let (spool, planned_at) = (batch.mark().spool, batch.planned_at());
        Some(Self { spec: spec.clone(), renamed, spool, planned_at })
    }

    /// Sets [`Rows::changes`], and rejects each message with a row that is no sound change.
    pub(crate) fn apply(&self, rows: &mut Rows, effects: &mut Effects) {
        let Keying { key, version, is_partial, .. } =
            self.spec.keying.as_ref().expect("it is keyed");
        // A window numbers its rows in the order in which they close.
        let derived = |seq: &u64| Draft::upsert(self.spool, *seq, self.planned_at);
        let drafts = rows.drafts.take();
        let mut drafts = drafts.unwrap_or_else(|| rows.seqs.iter().map(derived).collect());
        // Shaping lets through only one key.
        let names = match drafts.iter().find_map(|it| it.key.as_ref()) {
            Some(fields) => fields.iter().map(|it| self.column_of(it).to_owned()).collect(),
            None => key.columns().to_vec(),
        };
        let key = check_key(&names, rows, &drafts, effects);
        if let Some(column) = version {
            read_versions(column, rows, &mut drafts, effects);
        }
        if self.spec.reads_after {
            refuse_placeholders(rows, effects);
        }
        let unchanged = if *is_partial {
            self.absent(rows, &drafts)
        } else {
            self.unchanged(rows, &drafts, effects)
        };
        rows.changes = Some(Changes {
            key,
            ops: drafts.iter().map(|it| it.op).collect(),
            versions: drafts.iter().map(|it| it.version).collect(),
            unchanged,
            is_partial: *is_partial,
        });
    }

    fn column_of<'a>(&'a self, field: &'a str) -> &'a str {
        self.renamed.iter().find(|it| it.key() == field).map_or(field, |it| &it.name)
    }

    fn absent(&self, rows: &Rows, drafts: &[Draft]) -> BTreeMap<usize, BooleanBuffer> {
        let upserts: BooleanBuffer = drafts.iter().map(|it| it.op == Op::Upsert).collect();
        let fields = rows.batch.schema_ref().fields().iter().enumerate();
        let own =
            fields.filter(|it| self.spec.parts.iter().all(|part| part.0.name != *it.1.name()));
        let absent = own.filter_map(|(place, _)| Some((place, &rows.absent(place)? & &upserts)));
        absent.filter(|it| it.1.count_set_bits() > 0).collect()
    }

    fn unchanged(
        &self,
        rows: &Rows,
        drafts: &[Draft],
        effects: &mut Effects,
    ) -> BTreeMap<usize, BooleanBuffer> {
        let mut unchanged = BTreeMap::new();
        for (row, draft) in drafts.iter().enumerate() {
            for name in draft.unchanged.iter().map(|it| self.column_of(it)) {
                let Some(place) = place_of(rows, name) else {
                    effects.reject(rows.seqs[row], Changes::unavailable(name));
                    continue;
                };
                let bits = unchanged.entry(place).or_insert_with(|| {
                    let mut bits = BooleanBufferBuilder::new(drafts.len());
                    bits.append_n(drafts.len(), false);
                    bits
                });
                bits.set_bit(row, true);
            }
        }
        unchanged.into_iter().map(|(place, mut bits)| (place, bits.finish())).collect()
    }
}

/// Where `rows` picks Debezium's `after` by hand, its placeholder would replace the real value.
fn refuse_placeholders(rows: &Rows, effects: &mut Effects) {
    for (field, column) in rows.batch.schema_ref().fields().iter().zip(rows.batch.columns()) {
        let texts = column.as_string_opt::<i32>().into_iter().flatten();
        for (row, _) in texts.enumerate().filter(|it| it.1 == Some(PLACEHOLDER)) {
            let name = field.name();
            let reason = format!(
                "column `{name}`: the value is Debezium's placeholder for one that has not changed; \
                 write `unwrap = \"debezium\"` in place of `rows`, and replay this message"
            );
            effects.reject(rows.seqs[row], Rejection::new(reason).in_column(name));
        }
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
            Err(_) if !draft.needs_version => draft.version.source = None,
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
