//! The files of one batch, while they are written under their staged names.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow_schema::SchemaRef;
use forebay_core::{Batch, Fault, Rejection, blocking};
use forebay_rows::Rows;

use super::head::Head;
use super::name::FileName;
use super::partition::Partitioning;
use crate::folder::{Folder, Move};
use crate::parquet_file::{MAX_OPEN_FILES, ParquetFile, WaitingRows};
use crate::pgp::Recipients;

/// A store must copy a file within one request's time.
pub(super) const MAX_FILE_BYTES: u64 = 512 << 20;
/// How often a batch starts new files for rare columns before its files take them all.
const MAX_RESTARTS: usize = 3;

/// Where a log's files go, and how.
#[derive(Clone)]
pub(super) struct Layout {
    pub(super) folder: Arc<dyn Folder>,
    pub(super) partitioning: Arc<Partitioning>,
    pub(super) recipients: Option<Arc<Recipients>>,
}

pub(super) struct StagedBatch<'a> {
    layout: &'a Layout,
    head: &'a mut Head,
    batch: &'a Batch,
    /// Each file's staged name, and its partition folder.
    files: Vec<(String, String)>,
    /// By partition folder; an unpartitioned log has the one folder "".
    open: HashMap<String, ParquetFile>,
    waiting: WaitingRows<String>,
    /// The places of the columns that the open files lack; `None` before the first rows.
    left_out: Option<Vec<usize>>,
    restarts: usize,
    pub(super) row_count: u64,
    pub(super) rejections: BTreeMap<u64, Rejection>,
}

impl<'a> StagedBatch<'a> {
    pub(super) fn new(layout: &'a Layout, head: &'a mut Head, batch: &'a Batch) -> Self {
        Self {
            layout,
            head,
            batch,
            files: Vec::new(),
            open: HashMap::new(),
            waiting: WaitingRows::default(),
            left_out: None,
            restarts: 0,
            row_count: 0,
            rejections: BTreeMap::new(),
        }
    }

    pub(super) async fn discard(&mut self) -> Result<(), Fault> {
        self.open.clear();
        self.rejections.clear();
        (self.waiting, self.row_count, self.left_out, self.restarts) = Default::default();
        for (staged, _) in std::mem::take(&mut self.files) {
            self.layout.folder.remove(&staged).await?;
        }
        Ok(())
    }

    pub(super) async fn add(&mut self, mut rows: Rows) -> Result<(), Fault> {
        let missing = self.layout.partitioning.missing_column(&rows.batch);
        let message =
            missing.map(|column| format!("`partition_by` names `{column}`, which the rows lack"));
        self.batch.notices().set("partition_column", message);
        self.leave_out_idle_columns(&mut rows).await?;
        if self.layout.partitioning.is_empty() {
            let mut file = self.file_for("", rows.batch.schema()).await?;
            file.write(&rows.batch, rows.originals().into_iter().flatten()).await?;
            self.row_count += rows.batch.num_rows() as u64;
            return self.keep_or_finish(String::new(), file).await;
        }
        blocking(|| self.sort_into_partitions(rows));
        if self.waiting.is_full() {
            self.write_waiting().await?;
        }
        Ok(())
    }

    /// Ends the open files if these rows have a column that they lack.
    async fn leave_out_idle_columns(&mut self, rows: &mut Rows) -> Result<(), Fault> {
        let idle = rows.idle_columns();
        let mut left_out = self.left_out.take().unwrap_or_else(|| idle.to_vec());
        let count = left_out.len();
        left_out.retain(|place| idle.binary_search(place).is_ok());
        if left_out.len() < count {
            self.end_files().await?;
            self.restarts += 1;
            if self.restarts == MAX_RESTARTS {
                left_out.clear();
            }
        }
        if !left_out.is_empty() {
            let kept =
                (0..rows.batch.num_columns()).filter(|it| left_out.binary_search(it).is_err());
            rows.batch =
                rows.batch.project(&kept.collect::<Vec<_>>()).expect("these are its columns");
        }
        self.left_out = Some(left_out);
        Ok(())
    }

    fn sort_into_partitions(&mut self, rows: Rows) {
        let chunk = self.waiting.add(rows.batch.clone(), rows.originals());
        let waiting = &mut self.waiting;
        let rejected_before = self.rejections.len();
        self.layout.partitioning.route(&rows.batch, |row, folder| match folder {
            Ok(folder) => match waiting.places.get_mut(folder) {
                Some(places) => places.push((chunk, row)),
                None => drop(waiting.places.insert(folder.to_owned(), vec![(chunk, row)])),
            },
            Err(rejection) => drop(self.rejections.entry(rows.seqs[row]).or_insert(rejection)),
        });
        if self.rejections.len() > rejected_before {
            // A dead letter is a whole message, so its other rows go too.
            waiting.places.retain(|_, places| {
                places
                    .retain(|it| it.0 != chunk || !self.rejections.contains_key(&rows.seqs[it.1]));
                !places.is_empty()
            });
        }
    }

    async fn write_waiting(&mut self) -> Result<(), Fault> {
        let mut waiting = std::mem::take(&mut self.waiting);
        for (folder, places) in waiting.take_partitions() {
            let mut file = self.file_for(&folder, waiting.schema()).await?;
            waiting.write(&places, &mut file).await?;
            self.row_count += places.len() as u64;
            self.keep_or_finish(folder, file).await?;
        }
        Ok(())
    }

    async fn file_for(&mut self, folder: &str, schema: SchemaRef) -> Result<ParquetFile, Fault> {
        if let Some(file) = self.open.remove(folder) {
            return Ok(file);
        }
        let staged = self.head.next_staged_name();
        let upload = self.layout.folder.create(&staged).await?;
        self.files.push((staged, folder.to_owned()));
        ParquetFile::new(upload, schema, self.layout.recipients.clone())
    }

    async fn keep_or_finish(&mut self, folder: String, file: ParquetFile) -> Result<(), Fault> {
        if self.open.len() >= MAX_OPEN_FILES || file.size_bytes() >= MAX_FILE_BYTES {
            return file.finish().await.map(drop);
        }
        self.open.insert(folder, file);
        Ok(())
    }

    async fn end_files(&mut self) -> Result<(), Fault> {
        self.write_waiting().await?;
        for (_, file) in std::mem::take(&mut self.open) {
            file.finish().await?;
        }
        Ok(())
    }

    /// Ends the files, and says what each is to be called.
    pub(super) async fn finish(&mut self) -> Result<Vec<Move>, Fault> {
        self.end_files().await?;
        let (time, mark) = (self.batch.planned_at(), self.batch.mark());
        let encrypted = self.layout.recipients.is_some();
        // A replay takes a small file with the number 0 for a whole batch.
        let parts = u32::from(self.restarts > 0)..;
        let named = self.files.iter().zip(parts).map(|((staged, folder), part)| Move {
            staged: staged.clone(),
            name: format!("{folder}{}", FileName { time, mark, part, encrypted }),
        });
        Ok(named.collect())
    }
}
