//! Puts together the rows that a slice leaves.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use arrow_select::interleave::interleave;
use forebay_core::Fault;

use super::deleted_keys::stored;
use super::fold::{Fold, KeyState, Source};
use crate::lake::format::VERSION_COLUMN;
use crate::lake::partition::{Partition, Partitioning};

/// The new row of a key.
#[derive(Clone, Copy)]
pub(super) struct NewRow<'a> {
    pub(super) state: &'a KeyState,
    pub(super) change: u32,
    /// The place of its earlier values among those that were read.
    pub(super) stored_row: usize,
}

pub(super) fn cannot_merge(error: impl std::fmt::Display) -> Fault {
    Fault::halt(format!("cannot merge changes into their rows: {error}"))
}

/// With their versions. `earlier` has the columns that some change of the slice leaves as they are.
pub(super) fn values_of(
    fold: &Fold<'_>,
    rows: &[NewRow<'_>],
    earlier: Option<&RecordBatch>,
) -> Result<RecordBatch, Fault> {
    let slice = fold.slice;
    let own: Vec<_> = rows.iter().map(|it| slice.changes[it.change as usize].values).collect();
    let (mut fields, mut arrays) = (slice.chunks[0].schema_ref().fields().to_vec(), Vec::new());
    let mut earlier_columns = earlier.into_iter().flat_map(RecordBatch::columns);
    for column in 0..fields.len() {
        let mut sources: Vec<&dyn Array> =
            slice.chunks.iter().map(|it| it.column(column).as_ref()).collect();
        let array = if slice.unchanged.contains_key(&column) {
            sources.extend(earlier_columns.next().map(Arc::as_ref));
            let pick = |row: &NewRow<'_>| match fold.source_of(row.change, column) {
                Source::Change(change) => slice.changes[change as usize].values,
                Source::Stored(_) => (slice.chunks.len(), row.stored_row),
            };
            interleave(&sources, &rows.iter().map(pick).collect::<Vec<_>>())
        } else {
            interleave(&sources, &own)
        };
        arrays.push(array.map_err(cannot_merge)?);
    }
    fields.push(Field::new(VERSION_COLUMN, DataType::Binary, true).into());
    arrays.push(stored(rows.iter().map(|it| it.state.version())));
    RecordBatch::try_new(Schema::new(fields).into(), arrays).map_err(cannot_merge)
}

pub(super) fn originals_of(fold: &Fold<'_>, rows: &[NewRow<'_>]) -> Option<StringArray> {
    let all = &fold.slice.originals;
    (!all.is_empty()).then(|| rows.iter().map(|it| all.get(&it.change)).collect())
}

/// The places of each partition's rows.
pub(super) fn by_partition(
    partitioning: &Partitioning,
    values: &RecordBatch,
) -> Result<HashMap<Partition, Vec<u32>>, Fault> {
    let (mut found, mut refusal) = (HashMap::<_, Vec<_>>::new(), None);
    partitioning.route(values, |row, partition| match partition {
        Ok(partition) => match found.get_mut(partition) {
            Some(own) => own.push(row as u32),
            None => _ = found.insert(partition.clone(), vec![row as u32]),
        },
        // The changes were checked, so this is a value that another program stored.
        Err(rejection) => refusal = Some(cannot_merge(rejection.reason)),
    });
    refusal.map_or(Ok(found), Err)
}
