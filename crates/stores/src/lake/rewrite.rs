//! Reads a table's files, to write their rows again in fewer files or with wider types.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::{RecordBatch, StringArray};
use arrow_schema::{DataType, Field, FieldRef, Schema, TimeUnit};
use forebay_core::{Fault, blocking};
use forebay_rows::{Recast, TableSchema};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::errors::ParquetError;
use parquet::file::reader::ChunkReader;

use super::conform::{Naming, with_row_names};
use super::format::{Change, DataFile, Layout, NewFile, View};
use super::names::is_inside;
use super::staged::StagedFiles;
use super::table::{OpenTable, Verdict};
use crate::folder::disk_fault;
use crate::parquet_file::{Footer, OriginalsReader};
use crate::table::MAX_ATTEMPTS;

/// About what a chunk may take in memory.
const CHUNK_BYTES: i64 = 4 << 20;
const MAX_CHUNK_ROWS: i64 = 8192;

pub(super) struct FileReader {
    place: String,
    chunks: ParquetRecordBatchReader,
    originals: Option<OriginalsReader>,
}

fn damaged(place: &str, error: impl std::fmt::Display) -> Fault {
    Fault::halt(format!("the table's file {place} cannot be read: {error}"))
}

impl FileReader {
    pub(super) async fn open(view: &View, file: &DataFile) -> Result<Self, Fault> {
        let place = format!("{}/{}", view.folder.location(), file.name);
        let opened = match view.folder.local_path(&file.name) {
            Some(path) => {
                let file =
                    std::fs::File::open(&path).map_err(|it| disk_fault("read", &path, &it))?;
                blocking(|| Self::start(&place, file))
            }
            None => {
                let content = view.folder.read(&file.name).await?;
                Self::start(&place, content.ok_or_else(|| damaged(&place, "it is gone"))?.0)
            }
        };
        opened.map_err(|error| damaged(&place, error))
    }

    fn start(place: &str, content: impl ChunkReader + 'static) -> Result<Self, ParquetError> {
        let found = ArrowReaderMetadata::load(
            &content,
            ArrowReaderOptions::new().with_skip_arrow_metadata(true),
        )?;
        let schema = Schema::new(found.schema().fields().iter().map(in_micros).collect::<Vec<_>>());
        let options = ArrowReaderOptions::new().with_schema(schema.into());
        let footer = found.metadata();
        let rows_a_chunk = footer
            .row_groups()
            .iter()
            .map(|it| it.num_rows() * CHUNK_BYTES / it.total_byte_size().max(1));
        let rows_a_chunk = rows_a_chunk.min().unwrap_or(1).clamp(1, MAX_CHUNK_ROWS);
        let metadata = ArrowReaderMetadata::try_new(footer.clone(), options)?;
        let chunks = ParquetRecordBatchReaderBuilder::new_with_metadata(content, metadata);
        let chunks = chunks.with_batch_size(rows_a_chunk as usize).build()?;
        Ok(Self {
            place: place.to_owned(),
            chunks,
            originals: OriginalsReader::of(footer.file_metadata()),
        })
    }

    pub(super) async fn next_chunk(
        &mut self,
    ) -> Result<Option<(RecordBatch, Option<StringArray>)>, Fault> {
        // A disk never waits, and a task can be stopped only where it does.
        tokio::task::yield_now().await;
        let rows =
            blocking(|| self.chunks.next()).transpose().map_err(|it| damaged(&self.place, it))?;
        let originals =
            self.originals.as_mut().zip(rows.as_ref()).map(|(it, rows)| it.take(rows.num_rows()));
        Ok(rows.map(|rows| (rows, originals)))
    }
}

/// Spark's INT96 would be read as nanoseconds, which reach only from 1677 to 2262.
fn in_micros(field: &FieldRef) -> FieldRef {
    let kind = match field.data_type() {
        DataType::Timestamp(TimeUnit::Nanosecond, None) => {
            DataType::Timestamp(TimeUnit::Microsecond, None)
        }
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(in_micros).collect()),
        DataType::List(item) => DataType::List(in_micros(item)),
        DataType::Map(entry, is_sorted) => DataType::Map(in_micros(entry), *is_sorted),
        other => other.clone(),
    };
    Arc::new(Field::clone(field).with_data_type(kind))
}

/// A file's footer, with the names of the table's columns.
pub(super) async fn footer_of(view: &View, file: &DataFile) -> Result<Footer, Fault> {
    let place = format!("{}/{}", view.folder.location(), file.name);
    if !is_inside(&file.name) {
        return Err(damaged(&file.name, "it is outside the table's folder"));
    }
    let footer = Footer::read(&*view.folder, &file.name)
        .await?
        .ok_or_else(|| damaged(&place, "it is gone"))?;
    let mut footer = footer.map_err(|error| damaged(&place, error))?;
    footer.schema = Schema::new(with_row_names(footer.schema.fields(), &view.layout.columns));
    Ok(footer)
}

fn names_in(footer: &Footer) -> Vec<&String> {
    footer.schema.fields().iter().map(|it| it.name()).collect()
}

/// Puts the rows of files of one partition into one. It does nothing if another writer has changed
/// any of them meanwhile.
pub(super) async fn merge(table: &OpenTable, view: &View, files: &[DataFile]) -> Result<(), Fault> {
    let mut staged =
        StagedFiles::new(view.layout.clone(), view.folder.clone(), table.names_after(view));
    let written = async {
        for file in files {
            if !staged.has_all_columns() {
                staged.include(names_in(&footer_of(view, file).await?).into_iter()).await?;
            }
        }
        for file in files {
            let mut reader = FileReader::open(view, file).await?;
            while let Some((rows, originals)) = reader.next_chunk().await? {
                staged.write(&file.partition, (&rows, Naming::Files), originals.as_ref()).await?;
            }
        }
        staged.finish().await
    };
    if let Err(fault) = written.await {
        staged.discard().await;
        return Err(fault);
    }
    let (added, names) = (&staged.finished, &staged.names);
    let change =
        Change { base: &view.layout, new_layout: None, added, removed: files, mark: None, names };
    table.commit(&change, |_, _| Verdict::Commit).await.map(drop)
}

/// A change of types.
pub(super) struct Retyping<'a> {
    pub(super) base: &'a Layout,
    pub(super) layout: Arc<Layout>,
    pub(super) columns: &'a [String],
    pub(super) before: &'a TableSchema,
    pub(super) wider: &'a TableSchema,
}

impl Retyping<'_> {
    /// Replaces the schema and each file that has one of the columns, in one commit. `false` if
    /// another writer has changed the schema, or keeps adding files.
    pub(super) async fn carry_out(&self, table: &OpenTable) -> Result<bool, Fault> {
        // Each of the table's files that has been looked at, with what replaces it.
        let mut done: Vec<(DataFile, Option<Vec<NewFile>>)> = Vec::new();
        for _ in 0..MAX_ATTEMPTS {
            let (view, files) = table.files().await?;
            if *view.layout != *self.base {
                break;
            }
            let live: HashSet<_> = files.iter().map(|it| (&it.name, it.has_deletes)).collect();
            done.retain(|(it, _)| live.contains(&(&it.name, it.has_deletes)));
            let known: HashSet<_> = done.iter().map(|it| it.0.name.clone()).collect();
            for file in files.iter().filter(|it| !known.contains(&it.name)) {
                done.push((file.clone(), self.rewrite(table, &view, file).await?));
            }
            let mut replaced = (Vec::new(), Vec::new());
            for (file, staged) in &done {
                replaced.0.extend(staged.iter().map(|_| file.clone()));
                replaced.1.extend(staged.iter().flatten().cloned());
            }
            let ((removed, added), names) = (&replaced, &table.names_after(&view));
            let change = Change {
                base: self.base,
                new_layout: Some(&self.layout),
                added,
                removed,
                mark: None,
                names,
            };
            let judge = |_: &View, now: &[DataFile]| match now
                .iter()
                .all(|it| live.contains(&(&it.name, it.has_deletes)))
            {
                true => Verdict::Commit,
                false => Verdict::GiveUp,
            };
            if table.commit(&change, judge).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `None` for a file that has none of the columns.
    async fn rewrite(
        &self,
        table: &OpenTable,
        view: &View,
        file: &DataFile,
    ) -> Result<Option<Vec<NewFile>>, Fault> {
        let footer = footer_of(view, file).await?;
        if !self.columns.iter().any(|it| footer.schema.index_of(it).is_ok()) {
            return Ok(None);
        }
        if file.has_deletes {
            return Err(Fault::halt(format!(
                "a column of {} must widen, and {HAS_DELETES}",
                table.format.label()
            )));
        }
        let columns = self.base.stored_columns();
        let schema = Naming::Rows.schema(&columns);
        let mut recast = Recast::new(&schema, false, self.before, self.wider);
        let mut staged =
            StagedFiles::new(self.layout.clone(), view.folder.clone(), table.names_after(view));
        staged.include(names_in(&footer).into_iter()).await?;
        let mut reader = FileReader::open(view, file).await?;
        while let Some((rows, mut originals)) = reader.next_chunk().await? {
            let mut rows = Naming::Files.conform(&rows, (&columns, &schema))?;
            if let Some(recast) = &mut recast {
                (rows, originals) = blocking(|| recast.apply(&rows, originals))?;
            }
            staged.write(&file.partition, (&rows, Naming::Rows), originals.as_ref()).await?;
        }
        staged.finish().await?;
        Ok(Some(staged.finished))
    }
}

pub(super) const HAS_DELETES: &str = "another writer has marked rows as deleted without rewriting \
    their files; have it rewrite them, with `REORG TABLE … APPLY (PURGE)` or `rewrite_data_files`";
