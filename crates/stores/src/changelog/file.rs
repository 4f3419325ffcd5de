//! Streams one Parquet file to a folder, holding at most a row group in memory.

use std::fmt::Display;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use forebay_core::{Fault, blocking};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::originals::OriginalsWriter;
use super::pgp::{Encryptor, Recipients};
use super::{FORMAT_VERSION, VERSION_KEY};
use crate::folder::Upload;

/// The compressed size at which a row group ends. Until then it is held in memory.
const ROW_GROUP_BYTES: usize = 8 << 20;
const PAGE_BYTES: usize = 256 << 10;
/// Past this a column is written plain. A larger dictionary misses the CPU's cache at every value.
const DICTIONARY_BYTES: usize = 64 << 10;

pub(super) struct ParquetFile {
    encoder: ArrowWriter<Vec<u8>>,
    encryptor: Option<Encryptor>,
    upload: Box<dyn Upload>,
    size_bytes: u64,
    row_count: u64,
    originals: OriginalsWriter,
}

fn properties(schema: &Schema) -> WriterProperties {
    let version = KeyValue::new(VERSION_KEY.to_owned(), FORMAT_VERSION.to_string());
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
    pub(super) fn new(
        upload: Box<dyn Upload>,
        schema: SchemaRef,
        recipients: Option<Arc<Recipients>>,
    ) -> Result<Self, Fault> {
        let properties = Some(properties(&schema));
        Ok(Self {
            encoder: ArrowWriter::try_new(Vec::new(), schema, properties).map_err(cannot_encode)?,
            encryptor: recipients.map(Encryptor::new).transpose().map_err(cannot_encrypt)?,
            upload,
            size_bytes: 0,
            row_count: 0,
            originals: OriginalsWriter::default(),
        })
    }

    pub(super) fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// `originals` has those of each row, or nothing.
    pub(super) async fn write<'a>(
        &mut self,
        rows: &RecordBatch,
        originals: impl IntoIterator<Item = Option<&'a str>>,
    ) -> Result<(), Fault> {
        for (row, json) in (self.row_count..).zip(originals) {
            json.map_or(Ok(()), |json| self.originals.add(row, json)).map_err(cannot_encode)?;
        }
        self.row_count += rows.num_rows() as u64;
        blocking(|| self.encoder.write(rows)).map_err(cannot_encode)?;
        if self.encoder.in_progress_size() >= ROW_GROUP_BYTES {
            self.end_row_group().await?;
        }
        Ok(())
    }

    /// Sends what it holds, and frees its encoders' memory.
    pub(super) async fn end_row_group(&mut self) -> Result<(), Fault> {
        blocking(|| self.encoder.flush()).map_err(cannot_encode)?;
        self.send().await
    }

    async fn send(&mut self) -> Result<(), Fault> {
        // The encoder tracks its file offset itself, so its output buffer can be emptied.
        let mut bytes = std::mem::take(self.encoder.inner_mut());
        if let Some(encryptor) = &mut self.encryptor {
            bytes = blocking(|| encryptor.encrypt(&bytes)).map_err(cannot_encrypt)?;
        }
        self.size_bytes += bytes.len() as u64;
        self.upload.write(bytes).await
    }

    pub(super) async fn finish(mut self) -> Result<(), Fault> {
        if let Some(entry) = std::mem::take(&mut self.originals).finish().map_err(cannot_encode)? {
            self.encoder.append_key_value_metadata(entry);
        }
        blocking(|| self.encoder.finish()).map_err(cannot_encode)?;
        self.send().await?;
        if let Some(encryptor) = self.encryptor {
            self.upload.write(blocking(|| encryptor.finish()).map_err(cannot_encrypt)?).await?;
        }
        self.upload.finish().await
    }
}
