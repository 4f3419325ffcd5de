//! What a Parquet file's footer says of its columns.

use arrow_schema::Schema;
use bytes::Bytes;
use forebay_core::Fault;
use forebay_rows::types::Type;
use forebay_rows::{Shape, TableSchema};
use parquet::arrow::parquet_to_arrow_schema;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::statistics::Statistics;

use crate::Folder;

/// Enough for most footers.
const FIRST_READ_BYTES: u64 = 64 << 10;
/// A footer's length, and the magic number.
const TRAILER_BYTES: usize = 8;

/// The end of a file, with all of its footer.
pub(crate) struct Tail(Bytes);

impl Tail {
    /// `None` if the file is gone.
    pub(crate) async fn read(folder: &dyn Folder, name: &str) -> Result<Option<Self>, Fault> {
        let Some(mut tail) = folder.read_tail(name, FIRST_READ_BYTES).await? else {
            return Ok(None);
        };
        if let Some(size_bytes) = size_of_footer(&tail).filter(|it| *it > tail.len()) {
            tail = folder.read_tail(name, size_bytes as u64).await?.unwrap_or_default();
        }
        Ok(Some(Self(tail)))
    }

    pub(crate) fn metadata(&self) -> Result<ParquetMetaData, ParquetError> {
        let Self(tail) = self;
        let start = size_of_footer(tail).and_then(|it| tail.len().checked_sub(it));
        let start = start.ok_or_else(|| ParquetError::General("it has no footer".into()))?;
        ParquetMetaDataReader::decode_metadata(&tail[start..tail.len() - TRAILER_BYTES])
    }

    #[cfg(feature = "lake")]
    pub(crate) fn into_whole_file(self) -> Option<Bytes> {
        Some(self.0).filter(|it| (it.len() as u64) < FIRST_READ_BYTES)
    }
}

pub(crate) struct Footer {
    pub(crate) schema: Schema,
    metadata: ParquetMetaData,
}

impl Footer {
    /// `None` if the file is gone. The inner error says why it is not Parquet.
    pub(crate) async fn read(
        folder: &dyn Folder,
        name: &str,
    ) -> Result<Option<Result<Self, ParquetError>>, Fault> {
        let Some(tail) = Tail::read(folder, name).await? else { return Ok(None) };
        Ok(Some(tail.metadata().and_then(|metadata| {
            let file = metadata.file_metadata();
            let schema = parquet_to_arrow_schema(file.schema_descr(), file.key_value_metadata())?;
            Ok(Self { schema, metadata })
        })))
    }

    /// Whether Forebay could write every column as it is.
    pub(crate) fn has_known_types(&self) -> bool {
        self.schema.fields().iter().all(|field| Type::from_arrow(field).is_some())
    }

    /// Adds the file's values to the counts of a table.
    pub(crate) fn count_values(&self, table: &mut TableSchema) {
        let descriptor = self.metadata.file_metadata().schema_descr();
        for group in self.metadata.row_groups() {
            let mut leaves = group.columns().iter().enumerate().peekable();
            for (place, field) in self.schema.fields().iter().enumerate() {
                let is_own =
                    |(leaf, _): &(usize, _)| descriptor.get_column_root_idx(*leaf) == place;
                let mut next = || leaves.next_if(is_own).map(|(_, chunk)| values_in(chunk));
                if let Some(kind) = Type::from_arrow(field) {
                    let (column, rows) = (table.column_mut(field.name()), group.num_rows() as u64);
                    Shape::count_values(column, &kind, rows, &mut || next().unwrap_or_default());
                }
                while next().is_some() {}
            }
        }
    }
}

fn size_of_footer(tail: &[u8]) -> Option<usize> {
    let length = tail.strip_suffix(b"PAR1")?.last_chunk()?;
    Some(u32::from_le_bytes(*length) as usize + TRAILER_BYTES)
}

/// How many values there are, and the whole part of the greatest magnitude.
fn values_in(chunk: &ColumnChunkMetaData) -> (u64, u128) {
    fn largest<T>(bounds: [Option<&T>; 2], magnitude: impl Fn(&T) -> u128) -> u128 {
        bounds.into_iter().flatten().map(magnitude).max().unwrap_or(0)
    }
    let statistics = chunk.statistics();
    let unscaled = match statistics {
        Some(Statistics::Int64(it)) => {
            largest([it.min_opt(), it.max_opt()], |it| it.unsigned_abs().into())
        }
        Some(Statistics::Float(it)) => largest([it.min_opt(), it.max_opt()], |it| it.abs() as u128),
        Some(Statistics::Double(it)) => {
            largest([it.min_opt(), it.max_opt()], |it| it.abs() as u128)
        }
        Some(Statistics::FixedLenByteArray(it)) => largest([it.min_opt(), it.max_opt()], |it| {
            let sign = if it.data().first().is_some_and(|first| *first >= 0x80) { -1 } else { 0 };
            it.data()
                .iter()
                .fold(sign, |sum: i128, byte| sum << 8 | i128::from(*byte))
                .unsigned_abs()
        }),
        _ => 0,
    };
    let scale = u32::try_from(chunk.column_descr().type_scale()).unwrap_or(0);
    let nulls = statistics.and_then(Statistics::null_count_opt).unwrap_or(0);
    ((chunk.num_values() as u64).saturating_sub(nulls), unscaled / 10_u128.saturating_pow(scale))
}
