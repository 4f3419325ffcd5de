//! As many of a batch's changes as are held in memory at once, under the table's columns.

use std::collections::BTreeMap;
use std::ops::Range;

use arrow_array::{Array, RecordBatch};
use forebay_core::{Fault, Rejection};
use forebay_rows::Rows;
use forebay_rows::keyed::{Changes, Op, Version};
use roaring::RoaringBitmap;

use crate::key_hash::KeyHash;
use crate::lake::columns::{Column, place_of};
use crate::lake::conform::{Naming, find_forbidden};
use crate::lake::format::Layout;
use crate::lake::schema::RESCUED;

const SLICE_BYTES: usize = 48 << 20;
/// About what a change takes beside its values, until it is written.
const CHANGE_BYTES: usize = 400;

#[derive(Default)]
pub(super) struct Slice {
    pub(super) chunks: Vec<RecordBatch>,
    pub(super) changes: Vec<Change>,
    /// By a column's place, the changes that leave it as it is.
    pub(super) unchanged: BTreeMap<usize, RoaringBitmap>,
    /// Those of all columns.
    pub(super) incomplete: RoaringBitmap,
    pub(super) originals: BTreeMap<u32, String>,
    pub(super) is_partial: bool,
    size_bytes: usize,
}

pub(super) struct Change {
    pub(super) seq: u64,
    pub(super) key: KeyHash,
    pub(super) op: Op,
    pub(super) version: Version,
    /// A chunk, and a row of it.
    pub(super) values: (usize, usize),
}

/// A pipeline's chunk, under the table's columns.
pub(super) struct Chunk<'a> {
    rows: &'a Rows,
    pub(super) changes: &'a Changes,
    values: RecordBatch,
    keys: Vec<KeyHash>,
    unchanged: BTreeMap<usize, RoaringBitmap>,
}

impl<'a> Chunk<'a> {
    pub(super) fn new(rows: &'a Rows, columns: &[Column]) -> Result<Self, Fault> {
        let changes = rows.changes.as_ref().expect("the target is keyed");
        let with = |op| (0..).zip(&changes.ops).filter(move |it| *it.1 == op).map(|it| it.0);
        let [upserts, moves]: [RoaringBitmap; 2] =
            [Op::Upsert, Op::Move].map(|it| with(it).collect());
        let places = Naming::Rows.places(columns, rows.batch.schema_ref().fields());
        let key: Vec<_> = changes.key.iter().filter_map(|it| place_of(columns, it)).collect();
        let mut unchanged = BTreeMap::new();
        for (column, place) in places.iter().enumerate().filter(|it| !key.contains(&it.0)) {
            let own = match place.map(|it| changes.unchanged.get(&it)) {
                // What is rescued belongs to one message, and would replace later values.
                _ if columns[column].name == RESCUED => RoaringBitmap::new(),
                Some(Some(rows)) => rows.set_indices_u32().collect::<RoaringBitmap>() & &upserts,
                None if changes.is_partial => upserts.clone(),
                _ => RoaringBitmap::new(),
            };
            if !(own.is_empty() && moves.is_empty()) {
                unchanged.insert(column, own | &moves);
            }
        }
        let values = Naming::Rows.conform(&rows.batch, (columns, &Naming::Rows.schema(columns)))?;
        let keys = KeyHash::of_rows(&values, &changes.key)?;
        Ok(Self { rows, changes, values, keys, unchanged })
    }

    /// Finds the messages with a value that the table cannot take.
    pub(super) fn check(
        &self,
        (layout, columns): (&Layout, &[Column]),
        rejections: &mut BTreeMap<u64, Rejection>,
    ) {
        let is_written = |row: usize| matches!(self.changes.ops[row], Op::Upsert | Op::Move);
        let mut reject = |row: usize, it| _ = rejections.entry(self.rows.seqs[row]).or_insert(it);
        let counts = |column, row| {
            is_written(row)
                && !self.unchanged.get(&column).is_some_and(|it| it.contains(row as u32))
        };
        find_forbidden(&self.values, columns, counts, &mut reject);
        if !layout.partitioning.fields.is_empty() {
            layout.partitioning.route(&self.values, |row, partition| match partition {
                Err(rejection) if is_written(row) => reject(row, rejection),
                _ => {}
            });
        }
    }
}

impl Slice {
    pub(super) fn is_full(&self) -> bool {
        self.size_bytes >= SLICE_BYTES
    }

    /// Takes these rows of a chunk, which have no truncate.
    pub(super) fn push(&mut self, chunk: &Chunk<'_>, rows: Range<usize>) {
        if rows.is_empty() {
            return;
        }
        let (first, originals) = (self.changes.len() as u32, chunk.rows.originals());
        let number = |row: usize| first + (row - rows.start) as u32;
        for (column, own) in &chunk.unchanged {
            let own = own.range(rows.start as u32..rows.end as u32).map(|it| number(it as usize));
            let own: RoaringBitmap = own.collect();
            if !own.is_empty() {
                self.incomplete |= &own;
                *self.unchanged.entry(*column).or_default() |= own;
            }
        }
        for row in rows.clone() {
            if let Some(originals) = originals.filter(|it| it.is_valid(row)) {
                self.originals.insert(number(row), originals.value(row).to_owned());
            }
            self.changes.push(Change {
                seq: chunk.rows.seqs[row],
                key: chunk.keys[row],
                op: chunk.changes.ops[row],
                version: chunk.changes.versions[row],
                values: (self.chunks.len(), row),
            });
        }
        self.size_bytes += chunk.values.get_array_memory_size() + rows.len() * CHANGE_BYTES;
        self.chunks.push(chunk.values.clone());
        self.is_partial = chunk.changes.is_partial;
    }

    pub(super) fn leaves(&self, change: u32, column: usize) -> bool {
        self.unchanged.get(&column).is_some_and(|it| it.contains(change))
    }
}
