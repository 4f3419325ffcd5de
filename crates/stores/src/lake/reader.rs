//! Reads a table's Parquet files, and fetches only the row groups and columns that are asked for.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch, StringArray};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use arrow_select::filter::filter_record_batch;
use forebay_core::{Fault, blocking};
use iceberg::spec::PrimitiveLiteral;
use parquet::DecodeResult;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, RowSelection, RowSelectionPolicy,
};
use parquet::arrow::push_decoder::{ParquetPushDecoder, ParquetPushDecoderBuilder};
use parquet::errors::ParquetError;
use roaring::RoaringBitmap;

use super::columns::Column;
use super::conform::{Naming, with_row_names};
use super::format::{DataFile, View};
use super::names::is_inside;
use crate::Folder;
use crate::parquet_file::{Footer, OriginalsReader, Tail};

/// About what a chunk may take in memory.
const CHUNK_BYTES: i64 = 4 << 20;
const MAX_CHUNK_ROWS: i64 = 8192;

/// What to read of a file. The default is all.
#[derive(Clone, Copy, Default)]
pub(super) struct Selection<'a> {
    pub(super) columns: Option<&'a [Column]>,
    pub(super) rows: Option<&'a RoaringBitmap>,
}

pub(super) struct FileReader {
    folder: Arc<dyn Folder>,
    name: String,
    place: String,
    chunks: ParquetPushDecoder,
    originals: Option<OriginalsReader>,
    /// How many rows have been read.
    position: u32,
}

pub(super) fn damaged(place: &str, error: impl std::fmt::Display) -> Fault {
    Fault::halt(format!("the table's file {place} cannot be read: {error}"))
}

fn place_in(view: &View, name: &str) -> Result<String, Fault> {
    match is_inside(name) {
        true => Ok(format!("{}/{name}", view.folder.location())),
        false => Err(damaged(name, "it is outside the table's folder")),
    }
}

impl FileReader {
    pub(super) async fn open(view: &View, name: &str, part: Selection<'_>) -> Result<Self, Fault> {
        let place = place_in(view, name)?;
        let tail = Tail::read(&*view.folder, name).await?;
        let tail = tail.ok_or_else(|| damaged(&place, "it is gone"))?;
        let (chunks, originals) = Self::start(tail, part).map_err(|it| damaged(&place, it))?;
        let (folder, name) = (view.folder.clone(), name.to_owned());
        Ok(Self { folder, name, place, chunks, originals, position: 0 })
    }

    fn start(
        tail: Tail,
        part: Selection<'_>,
    ) -> Result<(ParquetPushDecoder, Option<OriginalsReader>), ParquetError> {
        let found = ArrowReaderMetadata::try_new(
            tail.metadata()?.into(),
            ArrowReaderOptions::new().with_skip_arrow_metadata(true),
        )?;
        let schema = Schema::new(found.schema().fields().iter().map(in_micros).collect::<Vec<_>>());
        let options = ArrowReaderOptions::new().with_schema(schema.into());
        let footer = found.metadata();
        let row_count = u32::try_from(footer.file_metadata().num_rows())?;
        let rows_a_chunk = footer
            .row_groups()
            .iter()
            .map(|it| it.num_rows() * CHUNK_BYTES / it.total_byte_size().max(1));
        let rows_a_chunk = rows_a_chunk.min().unwrap_or(1).clamp(1, MAX_CHUNK_ROWS);
        let metadata = ArrowReaderMetadata::try_new(footer.clone(), options)?;
        let mut chunks = ParquetPushDecoderBuilder::new_with_metadata(metadata);
        if let Some(columns) = part.columns {
            let places = Naming::Files.places(columns, found.schema().fields());
            let mask = ProjectionMask::roots(found.parquet_schema(), places.into_iter().flatten());
            chunks = chunks.with_projection(mask);
        }
        if let Some(rows) = part.rows {
            let ranges = rows.iter().map(|row| row as usize..row as usize + 1);
            chunks = chunks
                .with_row_selection(RowSelection::from_consecutive_ranges(ranges, row_count as _))
                // The other policy decodes the rows between, however many there are.
                .with_row_selection_policy(RowSelectionPolicy::Selectors);
        }
        let mut chunks = chunks.with_batch_size(rows_a_chunk as usize).build()?;
        if let Some(content) = tail.into_whole_file() {
            chunks.push_range(0..content.len() as u64, content)?;
        }
        Ok((chunks, OriginalsReader::of(footer.file_metadata()).filter(|_| part.rows.is_none())))
    }

    pub(super) async fn next_chunk(&mut self) -> Result<Option<RecordBatch>, Fault> {
        // A disk never waits, and a task can be stopped only where it does.
        tokio::task::yield_now().await;
        loop {
            let decoded = blocking(|| self.chunks.try_decode());
            let ranges = match decoded.map_err(|it| damaged(&self.place, it))? {
                DecodeResult::Data(rows) => return Ok(Some(rows)),
                DecodeResult::Finished => return Ok(None),
                DecodeResult::NeedsData(ranges) => ranges,
            };
            let parts = self.folder.read_ranges(&self.name, &ranges).await?;
            let parts = parts.ok_or_else(|| damaged(&self.place, "it is gone"))?;
            self.chunks.push_ranges(ranges, parts).map_err(|it| damaged(&self.place, it))?;
        }
    }

    /// The next rows that are not `deleted`, with their originals.
    pub(super) async fn next_live(
        &mut self,
        deleted: &RoaringBitmap,
    ) -> Result<Option<(RecordBatch, Option<StringArray>)>, Fault> {
        while let Some(rows) = self.next_chunk().await? {
            let originals = self.originals.as_mut().map(|it| it.take(rows.num_rows()));
            let span = self.position..self.position + rows.num_rows() as u32;
            self.position = span.end;
            match deleted.range_cardinality(span.clone()) as usize {
                0 => return Ok(Some((rows, originals))),
                count if count == span.len() => continue,
                _ => {}
            }
            let live: Vec<_> = span.map(|row| !deleted.contains(row)).collect();
            let of_live = |all: StringArray| {
                all.iter().zip(&live).filter_map(|(it, is_live)| is_live.then_some(it)).collect()
            };
            let originals = originals.map(of_live);
            let rows = filter_record_batch(&rows, &BooleanArray::from(live));
            return Ok(Some((rows.map_err(|it| damaged(&self.place, it))?, originals)));
        }
        Ok(None)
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

/// Gives columns of a data file as a decoder would, those that only Delta's log has included.
pub(super) struct ColumnReader<'a> {
    file: FileReader,
    columns: &'a [Column],
    schema: SchemaRef,
    /// The places of the partitions' columns, each with its value.
    constants: Vec<(usize, &'a str)>,
}

impl<'a> ColumnReader<'a> {
    pub(super) async fn open(
        view: &View,
        file: &'a DataFile,
        columns: &'a [Column],
        rows: Option<&RoaringBitmap>,
    ) -> Result<Self, Fault> {
        let mut constants = Vec::new();
        for (field, value) in view.layout.partitioning.fields.iter().zip(&file.partition.values) {
            let place = columns.iter().position(|it| Some(&it.name) == field.column.as_ref());
            if let (Some(place), Some(PrimitiveLiteral::String(text))) = (place, value) {
                constants.push((place, text.as_str()));
            }
        }
        let part = Selection { columns: Some(columns), rows };
        let file = FileReader::open(view, &file.name, part).await?;
        Ok(Self { file, columns, schema: Naming::Rows.schema(columns), constants })
    }

    pub(super) async fn next_chunk(&mut self) -> Result<Option<RecordBatch>, Fault> {
        let Some(rows) = self.file.next_chunk().await? else { return Ok(None) };
        let (schema, mut arrays, count) =
            Naming::Files.conform(&rows, (self.columns, &self.schema))?.into_parts();
        let failed = |error| damaged(&self.file.place, error);
        for &(place, text) in &self.constants {
            let texts: ArrayRef = Arc::new(StringArray::new_repeated(text, count));
            let strictly = CastOptions { safe: false, ..CastOptions::default() };
            arrays[place] =
                cast_with_options(&texts, arrays[place].data_type(), &strictly).map_err(failed)?;
        }
        RecordBatch::try_new(schema, arrays).map(Some).map_err(failed)
    }
}

/// A file's footer, with the names of the table's columns.
pub(super) async fn footer_of(view: &View, file: &DataFile) -> Result<Footer, Fault> {
    let place = place_in(view, &file.name)?;
    let footer = Footer::read(&*view.folder, &file.name)
        .await?
        .ok_or_else(|| damaged(&place, "it is gone"))?;
    let mut footer = footer.map_err(|error| damaged(&place, error))?;
    footer.schema = Schema::new(with_row_names(footer.schema.fields(), &view.layout.columns));
    Ok(footer)
}
