//! Encodes rows as Parquet, on several cores when one cannot keep pace.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow_array::RecordBatch;
use arrow_schema::{Field, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{
    ArrowColumnWriter, ArrowLeafColumn, ArrowRowGroupWriterFactory, compute_leaves,
};
use parquet::errors::{ParquetError, Result};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use rayon::prelude::*;

/// The compressed size at which a row group ends. Until then it is held in memory.
const ROW_GROUP_BYTES: usize = 8 << 20;
const ROW_GROUP_ROWS: usize = 1 << 20;

pub(super) struct Encoder {
    /// It has the row groups that have ended.
    pub(super) file: SerializedFileWriter<Vec<u8>>,
    factory: ArrowRowGroupWriterFactory,
    schema: SchemaRef,
    /// For each column, a writer for each of its leaves. It is empty between row groups.
    columns: Vec<Vec<ArrowColumnWriter>>,
    row_count: usize,
}

/// How many cores a piece of work may use.
#[derive(Clone, Copy)]
pub(super) enum Cores {
    One,
    All,
}

static AT_WORK: AtomicUsize = AtomicUsize::new(0);

/// Counts an encoder as at work, for as long as it lives.
pub(super) struct Work(());

impl Work {
    pub(super) fn begin() -> Self {
        AT_WORK.fetch_add(1, Relaxed);
        Self(())
    }

    /// Where encoders fill the cores between them, splitting their work only costs time.
    pub(super) fn has_cores_to_spare(&self) -> bool {
        AT_WORK.load(Relaxed) < rayon::current_num_threads()
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        AT_WORK.fetch_sub(1, Relaxed);
    }
}

impl Cores {
    fn each<T: Send>(
        self,
        items: &mut [T],
        work: impl Fn((usize, &mut T)) -> Result<()> + Send + Sync,
    ) -> Result<()> {
        match self {
            Self::One => items.iter_mut().enumerate().try_for_each(work),
            Self::All => items.par_iter_mut().enumerate().try_for_each(work),
        }
    }
}

impl Encoder {
    pub(super) fn new(schema: SchemaRef, properties: WriterProperties) -> Result<Self> {
        let writer = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties))?;
        let (file, factory) = writer.into_serialized_writer()?;
        Ok(Self { file, factory, schema, columns: Vec::new(), row_count: 0 })
    }

    pub(super) fn write(&mut self, chunks: Vec<RecordBatch>, cores: Cores) -> Result<()> {
        self.admit(&chunks)?;
        let fields = self.schema.fields();
        cores.each(&mut self.columns, |(place, writers)| {
            let leaves = leaves_of(&chunks, &fields[place], place)?;
            cores.each(writers, |(leaf, writer)| {
                leaves.iter().try_for_each(|chunk| writer.write(&chunk[leaf]))
            })
        })?;
        drop(chunks);
        let writers = self.columns.iter().flatten();
        let size_bytes: usize = writers.map(ArrowColumnWriter::get_estimated_total_bytes).sum();
        let is_full = size_bytes >= ROW_GROUP_BYTES || self.row_count >= ROW_GROUP_ROWS;
        if is_full { self.end_row_group(&[]) } else { Ok(()) }
    }

    /// Checks and counts rows that are about to be written, and begins their row group.
    fn admit(&mut self, chunks: &[RecordBatch]) -> Result<()> {
        let column_count = self.schema.fields().len();
        if chunks.iter().any(|rows| rows.num_columns() != column_count) {
            return Err(ParquetError::General("they have other columns than their file".into()));
        }
        if self.columns.is_empty() && !chunks.is_empty() {
            let place = self.file.flushed_row_groups().len();
            self.columns.resize_with(column_count, Vec::new);
            for (leaf, writer) in self.factory.create_column_writers(place)?.into_iter().enumerate()
            {
                self.columns[self.file.schema_descr().get_column_root_idx(leaf)].push(writer);
            }
        }
        self.row_count += chunks.iter().map(RecordBatch::num_rows).sum::<usize>();
        Ok(())
    }

    /// Its `last` rows are written a column at a time, and each is closed before the next. Until then
    /// a column holds a compressor, and several copies of its latest values.
    pub(super) fn end_row_group(&mut self, last: &[RecordBatch]) -> Result<()> {
        self.admit(last)?;
        let columns = std::mem::take(&mut self.columns);
        if std::mem::take(&mut self.row_count) == 0 {
            return Ok(());
        }
        let mut row_group = self.file.next_row_group()?;
        for (place, writers) in columns.into_iter().enumerate() {
            let leaves = leaves_of(last, self.schema.field(place), place)?;
            for (leaf, mut writer) in writers.into_iter().enumerate() {
                leaves.iter().try_for_each(|chunk| writer.write(&chunk[leaf]))?;
                writer.close()?.append_to_row_group(&mut row_group)?;
            }
        }
        row_group.close().map(drop)
    }
}

/// For each chunk, the leaves of one of its columns.
fn leaves_of(
    chunks: &[RecordBatch],
    field: &Field,
    place: usize,
) -> Result<Vec<Vec<ArrowLeafColumn>>> {
    chunks.iter().map(|rows| compute_leaves(field, rows.column(place))).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::types::Int64Type;
    use arrow_array::{ArrayRef, Int64Array, ListArray, StringArray, StructArray};

    use super::*;

    fn chunk(from: i64) -> RecordBatch {
        let numbers = || from..from + 3000;
        let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(numbers()));
        let name = |it: i64| (it % 5 > 0).then(|| format!("name {it}"));
        let names: ArrayRef = Arc::new(StringArray::from_iter(numbers().map(name)));
        let lists = numbers().map(|it| Some((0..it % 4).map(Some)));
        let lists: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists));
        let inner = StructArray::try_from(vec![("name", names.clone()), ("list", lists)]).unwrap();
        let columns = [("id", ids), ("inner", Arc::new(inner) as ArrayRef), ("name", names)];
        RecordBatch::try_from_iter(columns).unwrap()
    }

    #[test]
    fn any_number_of_cores_gives_the_file_that_the_library_writes() {
        let groups = [vec![chunk(0), chunk(3000), chunk(6000)], vec![chunk(9000)]];
        let schema = groups[0][0].schema();
        let mut plain = ArrowWriter::try_new(Vec::new(), schema.clone(), None).unwrap();
        for chunks in &groups {
            chunks.iter().for_each(|rows| plain.write(rows).unwrap());
            plain.flush().unwrap();
        }
        let expected = plain.into_inner().unwrap();
        for (cores, kept) in [(Cores::One, 0), (Cores::All, 0), (Cores::All, 1)] {
            let mut encoder = Encoder::new(schema.clone(), WriterProperties::new()).unwrap();
            for chunks in &groups {
                let (first, last) = chunks.split_at(chunks.len() - kept);
                encoder.write(first.to_vec(), cores).unwrap();
                encoder.end_row_group(last).unwrap();
            }
            encoder.end_row_group(&[]).unwrap();
            assert!(encoder.file.into_inner().unwrap() == expected);
        }
    }
}
