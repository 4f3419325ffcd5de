//! Data files that are being written, and that no commit names yet.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow_array::{RecordBatch, StringArray};
use arrow_schema::SchemaRef;
use forebay_core::{Fault, Rejection, blocking};
use forebay_rows::Rows;

use super::columns::{Column, Flavor};
use super::conform::{Naming, find_forbidden};
use super::format::{DataFile, Layout, NewFile};
use super::names::FileNames;
use super::partition::Partition;
use super::statistics::statistics;
use crate::Folder;
use crate::parquet_file::{MAX_OPEN_FILES, ParquetFile, WaitingRows};

const MAX_FILE_BYTES: u64 = 512 << 20;
/// In a table with more columns, a file has only those that its rows use. So one message with
/// thousands of keys does not make every later one dear.
const WIDE_COLUMNS: usize = 100;
/// How often files are ended for a further column, before they take them all.
const MAX_RESTARTS: usize = 3;

pub(super) struct StagedFiles {
    pub(super) layout: Arc<Layout>,
    pub(super) names: FileNames,
    folder: Arc<dyn Folder>,
    /// Those of the open files.
    columns: Vec<Column>,
    schema: SchemaRef,
    has_all_columns: bool,
    restarts: usize,
    open: HashMap<Partition, (String, ParquetFile)>,
    waiting: WaitingRows<Partition>,
    begun: Vec<String>,
    pub(super) finished: Vec<NewFile>,
    pub(super) rejections: BTreeMap<u64, Rejection>,
}

impl StagedFiles {
    pub(super) fn new(layout: Arc<Layout>, folder: Arc<dyn Folder>, names: FileNames) -> Self {
        let has_all_columns = layout.columns.len() <= WIDE_COLUMNS;
        let columns = if has_all_columns { layout.stored_columns() } else { Vec::new() };
        let schema = Naming::Files.schema(&columns);
        let (open, waiting, begun, finished, rejections, restarts) = Default::default();
        Self {
            layout,
            names,
            folder,
            columns,
            schema,
            has_all_columns,
            restarts,
            open,
            waiting,
            begun,
            finished,
            rejections,
        }
    }

    pub(super) fn has_all_columns(&self) -> bool {
        self.has_all_columns
    }

    /// Makes sure that the next rows' files have the columns with these names.
    pub(super) async fn include(
        &mut self,
        names: impl Iterator<Item = &String> + Send,
    ) -> Result<(), Fault> {
        if self.has_all_columns {
            return Ok(());
        }
        let mut wanted: HashSet<_> = names.map(|it| it.to_lowercase()).collect();
        wanted.extend(self.columns.iter().map(|it| it.name.to_lowercase()));
        let is_wanted = |it: &&Column| {
            wanted.contains(&it.name.to_lowercase())
                && self.layout.partitioning.field_of(&it.name).is_none()
        };
        let columns: Vec<_> = self.layout.columns.iter().filter(is_wanted).cloned().collect();
        if columns.len() > self.columns.len() || columns.is_empty() {
            self.finish().await?;
            self.restarts += usize::from(!self.finished.is_empty());
            self.has_all_columns = self.restarts == MAX_RESTARTS || columns.is_empty();
            self.columns =
                if self.has_all_columns { self.layout.stored_columns() } else { columns };
            self.schema = Naming::Files.schema(&self.columns);
        }
        Ok(())
    }

    /// Takes the rows of a batch, except for the messages that the table cannot take.
    pub(super) async fn add(&mut self, rows: Rows) -> Result<(), Fault> {
        let Some((rows, partitions)) = blocking(|| self.admit(rows)) else { return Ok(()) };
        let (fields, idle) =
            (rows.batch.schema_ref().fields().iter().enumerate(), rows.idle_columns());
        let used: Vec<_> =
            fields.filter(|it| idle.binary_search(&it.0).is_err()).map(|it| it.1.name()).collect();
        self.include(used.into_iter()).await?;
        if self.layout.partitioning.fields.is_empty() {
            let partition =
                Partition { spec_id: self.layout.partitioning.spec_id, values: Vec::new() };
            let written = self.write(&partition, (&rows.batch, Naming::Rows), rows.originals());
            return written.await.map(drop);
        }
        let stored = Naming::Rows.conform(&rows.batch, (&self.columns, &self.schema))?;
        let chunk = self.waiting.add(stored, rows.originals());
        for (partition, own) in partitions {
            self.waiting
                .places
                .entry(partition)
                .or_default()
                .extend(own.iter().map(|row| (chunk, *row)));
        }
        if self.waiting.is_full() { self.write_waiting().await } else { Ok(()) }
    }

    /// The rows that are left, and those of each partition.
    fn admit(&mut self, rows: Rows) -> Option<(Rows, HashMap<Partition, Vec<usize>>)> {
        let (rejected_before, mut partitions) =
            (self.rejections.len(), HashMap::<_, Vec<_>>::new());
        let mut reject = |row: usize, it| _ = self.rejections.entry(rows.seqs[row]).or_insert(it);
        find_forbidden(&rows.batch, &self.layout.columns, |_, _| true, &mut reject);
        if !self.layout.partitioning.fields.is_empty() {
            self.layout.partitioning.route(&rows.batch, |row, partition| match partition {
                Ok(partition) => match partitions.get_mut(partition) {
                    Some(own) => own.push(row),
                    None => _ = partitions.insert(partition.clone(), vec![row]),
                },
                Err(rejection) => reject(row, rejection),
            });
        }
        if self.rejections.len() == rejected_before {
            return Some((rows, partitions));
        }
        // A dead letter is a whole message, so its other rows go too.
        let rows = rows.filter(|rows, row| !self.rejections.contains_key(&rows.seqs[row]))?;
        self.admit(rows)
    }

    /// Takes rows whose partition is known, and gives the name of the file that they end.
    pub(super) async fn write(
        &mut self,
        partition: &Partition,
        (rows, naming): (&RecordBatch, Naming),
        originals: Option<&StringArray>,
    ) -> Result<String, Fault> {
        let rows = naming.conform(rows, (&self.columns, &self.schema))?;
        let (name, mut file) = self.file_for(partition).await?;
        file.write(&rows, originals.into_iter().flatten()).await?;
        self.keep_or_finish(partition.clone(), (name.clone(), file)).await.map(|()| name)
    }

    /// Frees the memory of the open files.
    pub(super) async fn end_row_groups(&mut self) -> Result<(), Fault> {
        for (_, file) in self.open.values_mut() {
            file.end_row_group().await?;
        }
        Ok(())
    }

    pub(super) fn is_open(&self, name: &str) -> bool {
        self.open.values().any(|it| it.0 == name)
    }

    async fn write_waiting(&mut self) -> Result<(), Fault> {
        let mut waiting = std::mem::take(&mut self.waiting);
        for (partition, places) in waiting.take_partitions() {
            let (name, mut file) = self.file_for(&partition).await?;
            waiting.write(&places, &mut file).await?;
            self.keep_or_finish(partition, (name, file)).await?;
        }
        Ok(())
    }

    async fn file_for(&mut self, partition: &Partition) -> Result<(String, ParquetFile), Fault> {
        if let Some(open) = self.open.remove(partition) {
            return Ok(open);
        }
        let folder = if self.layout.flavor == Flavor::Iceberg { "data/" } else { "" };
        let name = folder.to_owned() + &self.names.next("parquet");
        self.begun.push(name.clone());
        let upload = self.folder.create(&name).await?;
        Ok((name, ParquetFile::new(upload, self.schema.clone(), None)?))
    }

    async fn keep_or_finish(
        &mut self,
        partition: Partition,
        open: (String, ParquetFile),
    ) -> Result<(), Fault> {
        if self.open.len() >= MAX_OPEN_FILES || open.1.size_bytes() >= MAX_FILE_BYTES {
            return self.finish_one(partition, open).await;
        }
        self.open.insert(partition, open);
        Ok(())
    }

    async fn finish_one(
        &mut self,
        partition: Partition,
        (name, file): (String, ParquetFile),
    ) -> Result<(), Fault> {
        let (footer, size_bytes) = file.finish().await?;
        let rows = footer.file_metadata().num_rows() as u64;
        let file = DataFile { name, size_bytes, rows, partition, deletes: None };
        self.finished.push(NewFile { file, statistics: statistics(&footer, &self.columns) });
        Ok(())
    }

    pub(super) async fn finish(&mut self) -> Result<(), Fault> {
        self.write_waiting().await?;
        for (partition, open) in std::mem::take(&mut self.open) {
            self.finish_one(partition, open).await?;
        }
        Ok(())
    }

    /// Only for files whose commit has not been tried. What it cannot remove is left to upkeep.
    pub(super) async fn discard(self) {
        drop(self.open);
        for name in self.begun {
            if self.folder.remove(&name).await.is_err() {
                return;
            }
        }
    }
}
