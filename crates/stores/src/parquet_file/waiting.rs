//! Rows that wait for others of their partition, so that row groups are not tiny.

use std::collections::HashMap;
use std::hash::Hash;

use arrow_array::{Array, RecordBatch, StringArray};
use arrow_schema::SchemaRef;
use arrow_select::interleave::interleave_record_batch;
use forebay_core::{Fault, blocking};

use super::ParquetFile;

/// Further partitions get a file each time that the waiting rows are written.
pub(crate) const MAX_OPEN_FILES: usize = 32;
const WAITING_BYTES: usize = 24 << 20;
const ROWS_A_WRITE: usize = 8192;

/// A chunk, and a row of it.
type Place = (usize, usize);

pub(crate) struct WaitingRows<Partition> {
    chunks: Vec<RecordBatch>,
    originals: Vec<Option<StringArray>>,
    pub(crate) places: HashMap<Partition, Vec<Place>>,
    size_bytes: usize,
}

impl<Partition> Default for WaitingRows<Partition> {
    fn default() -> Self {
        Self { chunks: Vec::new(), originals: Vec::new(), places: HashMap::new(), size_bytes: 0 }
    }
}

impl<Partition: Hash + Eq> WaitingRows<Partition> {
    /// Gives the chunk's number, for the `places` of its rows.
    pub(crate) fn add(&mut self, rows: RecordBatch, originals: Option<&StringArray>) -> usize {
        self.size_bytes += rows.get_array_memory_size() + rows.num_rows() * size_of::<Place>();
        self.originals.push(originals.cloned());
        self.chunks.push(rows);
        self.chunks.len() - 1
    }

    pub(crate) fn is_full(&self) -> bool {
        self.size_bytes >= WAITING_BYTES
    }

    /// # Panics
    /// If no chunk was added.
    pub(crate) fn schema(&self) -> SchemaRef {
        self.chunks[0].schema()
    }

    /// The largest first, so that they get the open files.
    pub(crate) fn take_partitions(&mut self) -> Vec<(Partition, Vec<Place>)> {
        let mut partitions: Vec<_> = self.places.drain().collect();
        partitions.sort_by_key(|(_, places)| std::cmp::Reverse(places.len()));
        partitions
    }

    /// Writes these rows as a row group.
    pub(crate) async fn write(
        &self,
        places: &[Place],
        file: &mut ParquetFile,
    ) -> Result<(), Fault> {
        let chunks: Vec<&RecordBatch> = self.chunks.iter().collect();
        for places in places.chunks(ROWS_A_WRITE) {
            let rows = blocking(|| interleave_record_batch(&chunks, places));
            let rows = rows.map_err(|error| Fault::halt(format!("cannot partition: {error}")))?;
            let original = |&(chunk, row): &Place| {
                self.originals[chunk].as_ref().filter(|it| it.is_valid(row)).map(|it| it.value(row))
            };
            file.write(&rows, places.iter().map(original).collect::<Vec<_>>()).await?;
        }
        file.end_row_group().await
    }
}
