//! Reads a change log back in the order of capture.
//!
//! A lane's batches come in their own order, and those of different lanes by their time. Within
//! a batch, the rows of all its files are merged by `_seq` and `_row`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::fmt::Display;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, BooleanArray, RecordBatch};
use arrow_schema::SchemaRef;
use arrow_select::filter::filter_record_batch;
use arrow_select::interleave::interleave_record_batch;
use forebay_core::{Fault, Mark, Notices, Timestamp, blocking};
use forebay_rows::Scalar;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::{FileMetaData, ParquetMetaData};
use parquet::file::reader::ChunkReader;

use super::commit::stream_of;
use super::foreign::{self, EARLIEST, doubt_since, is_foreign};
use super::head::unsettled_batches;
use super::name::FileName;
use super::{FORMAT_VERSION, PrivateKey, newer_format};
use crate::cell::to_micros;
use crate::folder::{Entry, Folder, disk_fault};
use crate::parquet_file::VERSION_KEY;

const CHUNK_BYTES: i64 = 1 << 20;
const CHUNK_ROWS: usize = 2048;
const SPARK_SCHEMA_KEY: &str = "org.apache.spark.sql.parquet.row.metadata";

#[derive(Clone)]
pub struct ChangeLog {
    pub(super) folder: Arc<dyn Folder>,
    key: Option<Arc<PrivateKey>>,
}

/// The files that one commit made.
#[derive(Debug, Clone)]
pub struct LogBatch {
    pub mark: Mark,
    pub time: Timestamp,
    pub files: Vec<Entry>,
}

impl LogBatch {
    pub(super) fn stream(&self) -> String {
        stream_of(self.mark.spool, self.mark.lane)
    }

    pub(super) fn file_names(&self) -> Vec<String> {
        self.files.iter().map(|it| it.name.clone()).collect()
    }
}

/// Where reading starts.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Since {
    #[default]
    Start,
    Time(Timestamp),
    /// At the batch that this file belongs to.
    File(FileName),
}

impl std::str::FromStr for Since {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(micros) = to_micros(Scalar::Text(text)) {
            return Ok(Self::Time(Timestamp::from_micros(micros)));
        }
        FileName::parse(text).map(Self::File).ok_or_else(|| {
            format!(
                "`{text}` is neither a time like 2025-03-30T10:00:00Z nor a file's name from \
                 `forebay changelog list`"
            )
        })
    }
}

impl Since {
    fn includes(self, batch: &LogBatch) -> bool {
        match self {
            Self::Start => true,
            // A file's time is rounded down to the millisecond.
            Self::Time(time) => batch.time.as_micros() + 1000 > time.as_micros(),
            Self::File(name) if stream_of(name.mark.spool, name.mark.lane) == batch.stream() => {
                batch.mark.batch >= name.mark.batch
            }
            Self::File(name) => batch.time >= name.time,
        }
    }

    /// Selects the rows that were not received earlier. Rows with no such time are all selected.
    pub(super) fn wanted(self, rows: &RecordBatch) -> BooleanArray {
        let is_message_row = ["message_id", "properties"].map(|it| rows.column_by_name(it));
        let name = if is_message_row.contains(&None) { "_received_at" } else { "received_at" };
        let column = rows.column_by_name(name).filter(|column| column.null_count() == 0);
        match (self, column.and_then(|it| it.as_primitive_opt::<TimestampMicrosecondType>())) {
            (Self::Time(since), Some(times)) => {
                BooleanArray::from_unary(times, |micros| micros >= since.as_micros())
            }
            _ => vec![true; rows.num_rows()].into(),
        }
    }

    /// Leaves out the rows that were received earlier.
    pub fn trim(self, rows: RecordBatch) -> RecordBatch {
        filter_record_batch(&rows, &self.wanted(&rows)).unwrap_or(rows)
    }
}

/// What a folder holds at one moment.
struct Listing {
    /// Each lane's batches by their numbers.
    lanes: BTreeMap<String, BTreeMap<u64, LogBatch>>,
    /// For each lane that has a head, the first batch that is not all in place.
    ends: BTreeMap<String, u64>,
    foreign: Vec<Entry>,
}

impl Listing {
    /// The time from which rows that are wanted may be missing.
    fn doubt_since(&self, since: Since, unread: &BTreeMap<String, u64>) -> Option<Timestamp> {
        let start = match since {
            // A lane without a head may have been compacted whole.
            Since::Start if unread.is_empty() => return Some(EARLIEST),
            Since::Start => EARLIEST,
            Since::Time(time) => time,
            Since::File(name) => name.time,
        };
        if self.lanes.is_empty() {
            return Some(start);
        }
        let doubts = self.lanes.iter().filter_map(|(stream, batches)| {
            let skipped = batches.values().take_while(|batch| !since.includes(batch)).last();
            let mut first = skipped.map_or(1, |batch| batch.mark.batch + 1);
            if let Since::File(FileName { mark, .. }) = since
                && stream_of(mark.spool, mark.lane) == *stream
            {
                first = mark.batch;
            }
            let first = first.max(*unread.get(stream).unwrap_or(&0));
            doubt_since(batches, first, *self.ends.get(stream).unwrap_or(&0))
        });
        doubts.min().map(|doubt| doubt.max(start))
    }

    fn in_order(self, since: Since) -> Vec<LogBatch> {
        let mut batches = Vec::new();
        for lane in self.lanes.into_values() {
            // Sorted by the latest time so far, a lane keeps its order when its clock steps back.
            let mut latest = EARLIEST;
            for mut batch in lane.into_values().filter(|batch| since.includes(batch)) {
                batch.files.sort_by(|a, b| a.name.cmp(&b.name));
                latest = latest.max(batch.time);
                batches.push((latest, batch));
            }
        }
        batches.sort_by_key(|(time, _)| *time);
        batches.into_iter().map(|(_, batch)| batch).collect()
    }
}

impl ChangeLog {
    pub fn new(folder: Arc<dyn Folder>, key: Option<PrivateKey>) -> Self {
        Self { folder, key: key.map(Arc::new) }
    }

    pub(super) fn reporting_to(&self, notices: &Notices) -> Self {
        Self { folder: self.folder.clone().reporting_to(notices), key: self.key.clone() }
    }

    /// The batches whose files are all in place, in the order of capture.
    pub async fn batches(&self, since: Since) -> Result<Vec<LogBatch>, Fault> {
        Ok(self.list().await?.in_order(since))
    }

    /// Like [`batches`](Self::batches), unless rows that are wanted may be in files that Forebay
    /// did not write. `unread` has the first wanted batch of each lane that is partly read.
    pub async fn replayable_batches(
        &self,
        since: Since,
        unread: &BTreeMap<String, u64>,
    ) -> Result<Vec<LogBatch>, Fault> {
        let listing = self.list().await?;
        if let Some(doubt) = listing.doubt_since(since, unread) {
            foreign::refuse(&self.folder.location(), &listing.foreign, doubt)?;
        }
        Ok(listing.in_order(since))
    }

    async fn list(&self) -> Result<Listing, Fault> {
        let ends = unsettled_batches(&*self.folder).await?;
        let entries = self.folder.list("").await?;
        let after = unsettled_batches(&*self.folder).await?;
        let mut lanes: BTreeMap<_, _> =
            ends.keys().map(|it| (it.clone(), BTreeMap::new())).collect();
        let mut foreign = Vec::new();
        for entry in entries {
            let Some(FileName { time, mark, .. }) = FileName::parse(&entry.name) else {
                if is_foreign(&entry) {
                    foreign.push(entry);
                }
                continue;
            };
            let stream = stream_of(mark.spool, mark.lane);
            // A listing takes time, and may have seen only some files of a newer batch.
            if after.contains_key(&stream) && mark.batch >= *ends.get(&stream).unwrap_or(&0) {
                continue;
            }
            let batch = lanes.entry(stream).or_default().entry(mark.batch);
            batch.or_insert(LogBatch { mark, time, files: Vec::new() }).files.push(entry);
        }
        Ok(Listing { lanes, ends, foreign })
    }

    pub async fn read(&self, batch: &LogBatch) -> Result<BatchReader, Fault> {
        self.read_files(&batch.file_names()).await
    }

    /// Reads all the files of one batch.
    pub(super) async fn read_files(&self, names: &[String]) -> Result<BatchReader, Fault> {
        let mut reader = BatchReader { files: Vec::new(), next_rows: BinaryHeap::new() };
        for name in names {
            let mut file = self.open(name, names.len()).await?;
            blocking(|| file.load())?;
            reader.next_rows.extend(file.key()?.map(|key| Reverse((key, reader.files.len()))));
            reader.files.push(file);
        }
        Ok(reader)
    }

    pub(super) async fn open(&self, name: &str, file_count: usize) -> Result<OpenFile, Fault> {
        const MAX_DESCRIPTORS: usize = 32;
        let place = format!("{}/{name}", self.folder.location());
        let encrypted = name.ends_with(".pgp");
        let path = self.folder.local_path(name);
        if let Some(path) = path.filter(|_| !encrypted && file_count <= MAX_DESCRIPTORS) {
            let file = std::fs::File::open(&path).map_err(|it| disk_fault("read", &path, &it))?;
            return blocking(|| OpenFile::new(file, place));
        }
        let content = self.folder.read(name).await?;
        let (mut content, _) = content.ok_or_else(|| Fault::retry(format!("{place} is gone")))?;
        if encrypted {
            let key = self.key.as_ref().ok_or_else(|| {
                Fault::halt(format!(
                    "{place} is encrypted; give its private key as `pgp.private_key` in the \
                     config, or `--private-key` to a command"
                ))
            })?;
            content = blocking(|| key.decrypt(&content))
                .map_err(|reason| Fault::halt(format!("cannot read {place}: {reason}")))?;
        }
        blocking(|| OpenFile::new(content, place))
    }
}

pub(super) fn damaged(place: &str, error: impl Display) -> Fault {
    Fault::halt(format!(
        "{place} is not a whole change log file ({error}); restore it, or move it away to go on \
         without its rows"
    ))
}

pub(super) struct OpenFile {
    metadata: Arc<ParquetMetaData>,
    place: String,
    /// Dropped as soon as it has given its last row, since a batch may have thousands of files.
    decoder: Option<ParquetRecordBatchReader>,
    unread_rows: i64,
    rows: RecordBatch,
    next_row: usize,
}

/// Spark's writer cannot label a file, so its engine labels the first column.
fn format_version(file: &FileMetaData) -> Option<u32> {
    let label = |key| file.key_value_metadata()?.iter().find(|it| it.key == key)?.value.as_ref();
    if let Some(version) = label(VERSION_KEY) {
        return version.parse().ok();
    }
    let schema: serde_json::Value = serde_json::from_str(label(SPARK_SCHEMA_KEY)?).ok()?;
    schema["fields"][0]["metadata"][VERSION_KEY].as_u64()?.try_into().ok()
}

impl OpenFile {
    fn new(content: impl ChunkReader + 'static, place: String) -> Result<Self, Fault> {
        let builder = ParquetRecordBatchReaderBuilder::try_new(content)
            .map_err(|error| damaged(&place, error))?;
        let metadata = builder.metadata().clone();
        match format_version(metadata.file_metadata()) {
            Some(version) if version > FORMAT_VERSION => return Err(newer_format(&place, version)),
            Some(_) => {}
            None if FileName::parse(&place).is_none() => {}
            None => return Err(damaged(&place, "it has no format version")),
        }
        let row_bytes = metadata
            .row_groups()
            .iter()
            .map(|group| group.total_byte_size().checked_div(group.num_rows()).unwrap_or(0));
        let chunk_rows = CHUNK_BYTES / row_bytes.max().unwrap_or(0).max(1);
        let unread_rows = metadata.file_metadata().num_rows();
        let rows = RecordBatch::new_empty(builder.schema().clone());
        let builder = builder.with_batch_size((chunk_rows as usize).clamp(1, CHUNK_ROWS));
        let decoder = Some(builder.build().map_err(|error| damaged(&place, error))?);
        Ok(Self { metadata, place, decoder, unread_rows, rows, next_row: 0 })
    }

    pub(super) fn schema(&self) -> SchemaRef {
        self.rows.schema()
    }

    pub(super) fn footer(&self) -> &FileMetaData {
        self.metadata.file_metadata()
    }

    pub(super) fn next_chunk(&mut self) -> Result<Option<RecordBatch>, Fault> {
        self.load()?;
        Ok((self.rows.num_rows() > 0).then(|| self.rows.clone()))
    }

    fn load(&mut self) -> Result<(), Fault> {
        let rows = self.decoder.as_mut().and_then(Iterator::next).transpose();
        let rows = rows.map_err(|error| damaged(&self.place, error))?;
        self.rows = rows.unwrap_or_else(|| RecordBatch::new_empty(self.rows.schema()));
        self.next_row = 0;
        self.unread_rows -= self.rows.num_rows() as i64;
        if self.unread_rows <= 0 {
            self.decoder = None;
        }
        Ok(())
    }

    /// The `_seq` and `_row` of its next loaded row.
    fn key(&self) -> Result<Option<(i64, i32)>, Fault> {
        let column = |name| self.rows.column_by_name(name);
        let seqs = column("_seq").and_then(|it| it.as_primitive_opt::<Int64Type>());
        let rows = column("_row").and_then(|it| it.as_primitive_opt::<Int32Type>());
        let (seqs, rows) =
            seqs.zip(rows).ok_or_else(|| damaged(&self.place, "it lacks `_seq` or `_row`"))?;
        let at = self.next_row;
        Ok((at < self.rows.num_rows()).then(|| (seqs.value(at), rows.value(at))))
    }
}

/// One batch's rows, a chunk at a time.
pub struct BatchReader {
    files: Vec<OpenFile>,
    next_rows: BinaryHeap<Reverse<((i64, i32), usize)>>,
}

impl BatchReader {
    pub fn next_chunk(&mut self) -> Result<Option<RecordBatch>, Fault> {
        blocking(|| {
            let [file] = &mut self.files[..] else { return self.merge() };
            let rows = file.rows.clone();
            file.load()?;
            Ok((rows.num_rows() > 0).then_some(rows))
        })
    }

    /// Takes rows in order until one file's loaded rows run out, or the next has other columns.
    fn merge(&mut self) -> Result<Option<RecordBatch>, Fault> {
        let (mut sources, mut places) = (Vec::<RecordBatch>::new(), Vec::new());
        let mut source_of_file = BTreeMap::new();
        while let Some(&Reverse((_, index))) = self.next_rows.peek() {
            let file = &mut self.files[index];
            let differs = |first: &RecordBatch| {
                first.schema_ref().fields() != file.rows.schema_ref().fields()
            };
            if !source_of_file.contains_key(&index) && sources.first().is_some_and(differs) {
                break;
            }
            self.next_rows.pop();
            let source = *source_of_file.entry(index).or_insert_with(|| {
                sources.push(file.rows.clone());
                sources.len() - 1
            });
            places.push((source, file.next_row));
            file.next_row += 1;
            let ran_out = file.next_row == file.rows.num_rows();
            if ran_out {
                file.load()?;
            }
            self.next_rows.extend(file.key()?.map(|key| Reverse((key, index))));
            if ran_out || places.len() == CHUNK_ROWS {
                break;
            }
        }
        if places.is_empty() {
            return Ok(None);
        }
        let merged = interleave_record_batch(&sources.iter().collect::<Vec<_>>(), &places);
        merged.map(Some).map_err(|error| damaged(&self.files[0].place, error))
    }
}
