//! Streams one Parquet file to a folder, holding at most a row group in memory.

mod encoder;
mod footer;
mod originals;
mod waiting;

use std::fmt::Display;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use forebay_core::{Fault, blocking, memory};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use tokio::task::JoinHandle;

use self::encoder::{Cores, Encoder, Work};
pub(crate) use self::footer::Footer;
#[cfg(feature = "lake")]
pub(crate) use self::footer::Tail;
pub(crate) use self::originals::OriginalsReader;
use self::originals::OriginalsWriter;
pub(crate) use self::waiting::{MAX_OPEN_FILES, WaitingRows};
use crate::folder::Upload;
use crate::pgp::{Encryptor, Recipients};

/// Of the files' metadata.
pub(crate) const VERSION: u32 = 1;
pub(crate) const VERSION_KEY: &str = "forebay.format";
const PAGE_BYTES: usize = 256 << 10;
/// Past this a column is written plain. A larger dictionary misses the CPU's cache at every value.
const DICTIONARY_BYTES: usize = 64 << 10;

/// How far decoding may run ahead of encoding, so that neither waits for the other's slow chunks.
const QUEUED_BYTES: usize = 6 << 20;
/// With this much queued, the encoder is behind.
const BEHIND_BYTES: usize = QUEUED_BYTES / 2;
/// Only a large message makes this much at once.
const LARGE_BYTES: usize = 4 * QUEUED_BYTES;
/// What an open column of long texts takes: a compressor, a dictionary, a page and its bounds.
const OPEN_COLUMN_BYTES: usize = 4 << 20;
/// The rows of a wide file's row group, before they are encoded.
const GATHERED_BYTES: usize = 16 << 20;

pub(crate) struct ParquetFile {
    /// `None` while it is `encoding`.
    encoder: Option<Box<Encoder>>,
    /// One chunk is encoded on another thread while the next is decoded.
    encoding: Option<JoinHandle<parquet::errors::Result<Box<Encoder>>>>,
    /// Those that came meanwhile, and their size.
    queued: (Vec<RecordBatch>, usize),
    /// Whether `memory_limit` has no room for all its columns to be open at once.
    is_wide: bool,
    encryptor: Option<Encryptor>,
    upload: Box<dyn Upload>,
    size_bytes: u64,
    row_count: u64,
    originals: OriginalsWriter,
}

fn properties(schema: &Schema) -> WriterProperties {
    let version = KeyValue::new(VERSION_KEY.to_owned(), VERSION.to_string());
    let mut properties = WriterProperties::builder()
        .set_key_value_metadata(Some(vec![version]))
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_data_page_size_limit(PAGE_BYTES)
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .set_column_dictionary_enabled("_seq".into(), false)
        .set_column_encoding("_seq".into(), Encoding::DELTA_BINARY_PACKED);
    if forebay_rows::is_passthrough(schema) {
        properties = properties
            .set_column_dictionary_enabled("body".into(), false)
            .set_column_statistics_enabled("body".into(), EnabledStatistics::None);
    }
    properties.build()
}

fn cannot_encode(error: impl Display) -> Fault {
    Fault::halt(format!("cannot encode these rows as Parquet: {error}"))
}

fn cannot_encrypt(error: impl Display) -> Fault {
    Fault::retry(format!("cannot encrypt a change log file: {error}"))
}

impl ParquetFile {
    pub(crate) fn new(
        upload: Box<dyn Upload>,
        schema: SchemaRef,
        recipients: Option<Arc<Recipients>>,
    ) -> Result<Self, Fault> {
        let properties = properties(&schema);
        let encoder = Encoder::new(schema, properties).map_err(cannot_encode)?;
        let open_bytes = encoder.file.schema_descr().num_columns() * OPEN_COLUMN_BYTES;
        Ok(Self {
            encoder: Some(Box::new(encoder)),
            encoding: None,
            queued: Default::default(),
            is_wide: open_bytes > memory::max_message_bytes(),
            encryptor: recipients.map(Encryptor::new).transpose().map_err(cannot_encrypt)?,
            upload,
            size_bytes: 0,
            row_count: 0,
            originals: OriginalsWriter::default(),
        })
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// `originals` has those of each row, or nothing.
    pub(crate) async fn write<'a>(
        &mut self,
        rows: &RecordBatch,
        originals: impl IntoIterator<Item = Option<&'a str>>,
    ) -> Result<(), Fault> {
        for (row, json) in (self.row_count..).zip(originals) {
            json.map_or(Ok(()), |json| self.originals.add(row, json)).map_err(cannot_encode)?;
        }
        self.row_count += rows.num_rows() as u64;
        self.queued.0.push(rows.clone());
        self.queued.1 += rows.get_array_memory_size();
        let is_busy = self.encoding.as_ref().is_some_and(|it| !it.is_finished());
        let waits = match self.is_wide {
            true => self.queued.1 < GATHERED_BYTES,
            false => is_busy && self.queued.1 < QUEUED_BYTES,
        };
        if waits { Ok(()) } else { self.encode_queued().await }
    }

    /// Waits for the encoder, sets it to work, and sends the row groups that it had finished.
    async fn encode_queued(&mut self) -> Result<(), Fault> {
        if self.queued.0.is_empty() {
            return Ok(());
        }
        let finished = std::mem::take(self.encoder().await?.file.inner_mut());
        let mut encoder = self.encoder.take().expect("it is idle");
        let (chunks, size_bytes) = std::mem::take(&mut self.queued);
        let is_last = self.is_wide || size_bytes >= LARGE_BYTES;
        let work = Work::begin();
        let is_behind = size_bytes >= BEHIND_BYTES;
        let cores = if is_behind && work.has_cores_to_spare() { Cores::All } else { Cores::One };
        let encode = move || {
            let _work = work;
            let written =
                if is_last { encoder.end_row_group(&chunks) } else { encoder.write(chunks, cores) };
            written.map(|()| encoder)
        };
        self.encoding = Some(tokio::task::spawn_blocking(encode));
        if finished.is_empty() { Ok(()) } else { self.send(finished).await }
    }

    async fn encoder(&mut self) -> Result<&mut Encoder, Fault> {
        if let Some(encoding) = self.encoding.take() {
            self.encoder = Some(encoding.await.map_err(cannot_encode)?.map_err(cannot_encode)?);
        }
        self.encoder.as_deref_mut().ok_or_else(|| cannot_encode("an earlier chunk has failed"))
    }

    /// Sends what it holds, and frees its encoders' memory.
    pub(crate) async fn end_row_group(&mut self) -> Result<(), Fault> {
        self.encode_queued().await?;
        let encoder = self.encoder().await?;
        blocking(|| encoder.end_row_group(&[])).map_err(cannot_encode)?;
        let finished = std::mem::take(encoder.file.inner_mut());
        self.send(finished).await
    }

    /// The encoder tracks its file offset itself, so its output buffer can be emptied for this.
    async fn send(&mut self, mut bytes: Vec<u8>) -> Result<(), Fault> {
        if let Some(encryptor) = &mut self.encryptor {
            bytes = blocking(|| encryptor.encrypt(&bytes)).map_err(cannot_encrypt)?;
        }
        self.size_bytes += bytes.len() as u64;
        self.upload.write(bytes).await
    }

    /// Gives its footer and its size before encryption.
    pub(crate) async fn finish(mut self) -> Result<(ParquetMetaData, u64), Fault> {
        let originals = std::mem::take(&mut self.originals).finish().map_err(cannot_encode)?;
        self.encode_queued().await?;
        let encoder = self.encoder().await?;
        originals.into_iter().for_each(|entry| encoder.file.append_key_value_metadata(entry));
        let footer = blocking(|| encoder.end_row_group(&[]).and_then(|()| encoder.file.finish()));
        let (footer, file) = (footer.map_err(cannot_encode)?, &mut encoder.file);
        let (size_bytes, rest) = (file.bytes_written() as u64, std::mem::take(file.inner_mut()));
        self.send(rest).await?;
        if let Some(encryptor) = self.encryptor {
            self.upload.write(blocking(|| encryptor.finish()).map_err(cannot_encrypt)?).await?;
        }
        self.upload.finish().await.map(|()| (footer, size_bytes))
    }
}
