//! A chunk of rows, with what the pipeline knows of each.

use std::collections::BTreeMap;

use arrow_array::{Array, RecordBatch, StringArray, UInt32Array};
use arrow_buffer::BooleanBuffer;
use arrow_select::take::take_record_batch;
use forebay_core::{PartitionId, Record};

use crate::keyed::{Changes, Draft};

/// The rows of whole messages, in order. There is at least one.
#[non_exhaustive]
pub struct Rows {
    pub batch: RecordBatch,
    /// For each row, its message's sequence number.
    pub seqs: Vec<u64>,
    /// For each row, its index among its message's rows.
    pub indexes: Vec<u32>,
    /// Set if the target is keyed.
    pub changes: Option<Changes>,
    /// What `changes` is made of, after the last stage. Derived rows have none.
    pub(crate) drafts: Option<Vec<Draft>>,
    /// The messages that were read for these rows, with any that gave none. Derived rows have none.
    pub(crate) records: Vec<Record>,
    /// `None` once a stage has changed the columns.
    pub(crate) presence: Option<Presence>,
}

/// What the messages had that the columns do not show. Columns go by their places.
#[derive(Clone, Default)]
pub(crate) struct Presence {
    /// The rows that had the column's field, with no value.
    pub(crate) explicit_nulls: BTreeMap<usize, BooleanBuffer>,
    pub(crate) idle: Vec<usize>,
    /// How many of the leading columns are inferred.
    pub(crate) inferred_columns: usize,
    pub(crate) originals: Option<StringArray>,
}

impl Presence {
    fn take(self, kept: &[u32]) -> Self {
        let rows = || kept.iter().map(|row| *row as usize);
        let nulls =
            |(place, it): (_, BooleanBuffer)| (place, rows().map(|row| it.value(row)).collect());
        let texts =
            |it: StringArray| rows().map(|row| it.is_valid(row).then(|| it.value(row))).collect();
        let explicit_nulls = self.explicit_nulls.into_iter().map(nulls).collect();
        Self { explicit_nulls, originals: self.originals.map(texts), ..self }
    }
}

impl Rows {
    /// Rows that a stage made, numbered from `first_seq`, which is at least
    /// [`FIRST_DERIVED_SEQ`](forebay_core::FIRST_DERIVED_SEQ).
    pub fn derived(batch: RecordBatch, first_seq: u64) -> Self {
        let count = batch.num_rows();
        let seqs = (first_seq..).take(count).collect();
        Self {
            batch,
            seqs,
            indexes: vec![0; count],
            drafts: None,
            changes: None,
            records: Vec::new(),
            presence: None,
        }
    }

    /// The rows whose message lacked the field of the column at `place`, if there are any.
    pub fn absent(&self, place: usize) -> Option<BooleanBuffer> {
        let nulls = !self.batch.column(place).nulls()?.inner();
        let absent = match self.presence.as_ref()?.explicit_nulls.get(&place) {
            Some(explicit) => &nulls & &!explicit,
            None => nulls,
        };
        (absent.count_set_bits() > 0).then_some(absent)
    }

    /// The places, in order, of rare columns that no row here has. A target should leave them out,
    /// so that one message with thousands of keys does not make every later one dear.
    pub fn idle_columns(&self) -> &[usize] {
        self.presence.as_ref().map_or(&[], |presence| &presence.idle)
    }

    /// For each row, a JSON object of the values that a young column does not spell as they were
    /// written, by their paths. With these, [`Recast`](crate::Recast) gives each as it was written.
    pub fn originals(&self) -> Option<&StringArray> {
        self.presence.as_ref()?.originals.as_ref()
    }

    /// The source's partitions that its messages came from, once for each run of messages.
    pub fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.records.chunk_by(|a, b| a.partition == b.partition).map(|run| run[0].partition)
    }

    /// The rows for whose position `keeps` is true, if there are any.
    pub fn filter(self, keeps: impl Fn(&Self, usize) -> bool) -> Option<Self> {
        let kept = (0..self.seqs.len() as u32).filter(|row| keeps(&self, *row as usize)).collect();
        self.take(kept)
    }

    /// The rows at these positions, which must ascend, if there are any.
    pub fn take(self, kept: Vec<u32>) -> Option<Self> {
        fn pick<T: Clone>(values: &[T], kept: &[u32]) -> Vec<T> {
            kept.iter().map(|row| values[*row as usize].clone()).collect()
        }
        if kept.is_empty() {
            return None;
        }
        if kept.len() == self.seqs.len() {
            return Some(self);
        }
        Some(Self {
            seqs: pick(&self.seqs, &kept),
            indexes: pick(&self.indexes, &kept),
            drafts: self.drafts.map(|drafts| pick(&drafts, &kept)),
            changes: self.changes.map(|changes| changes.take(&kept)),
            presence: self.presence.map(|presence| presence.take(&kept)),
            batch: take_record_batch(&self.batch, &UInt32Array::from(kept))
                .expect("these are its rows"),
            records: self.records,
        })
    }
}
