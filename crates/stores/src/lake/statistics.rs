//! A file's counts and bounds, by which readers skip it. They come from its own footer.

use forebay_rows::types::Type;
use iceberg::spec::{Datum, PrimitiveType};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::statistics::Statistics;

use super::columns::{Column, Kind};

/// Iceberg's own default. More would make the metadata of a wide table slow to read.
const MAX_COLUMNS: usize = 100;

/// Of a single value that is in no list or map.
#[derive(Clone)]
pub(super) struct ColumnStatistics {
    /// By the names in the file.
    pub(super) path: Vec<String>,
    pub(super) id: Option<i32>,
    pub(super) size_bytes: u64,
    pub(super) nulls: Option<u64>,
    pub(super) nans: Option<u64>,
    /// No value is below the first or above the second, except NaN.
    pub(super) bounds: Option<[Datum; 2]>,
}

pub(super) fn statistics(footer: &ParquetMetaData, columns: &[Column]) -> Vec<ColumnStatistics> {
    let leaves = footer.file_metadata().schema_descr().columns().iter().enumerate();
    let of_leaf = |place: usize, path: &[String]| {
        let column = leaf(columns, path)?;
        let chunks: Vec<_> = footer.row_groups().iter().map(|it| it.column(place)).collect();
        let sum = |count: fn(&Statistics) -> Option<u64>| {
            chunks.iter().map(|it| it.statistics().and_then(count)).sum::<Option<u64>>()
        };
        Some(ColumnStatistics {
            path: path.to_vec(),
            id: column.id,
            size_bytes: chunks.iter().map(|it| it.compressed_size() as u64).sum(),
            nulls: sum(Statistics::null_count_opt),
            nans: sum(Statistics::nan_count_opt),
            bounds: bounds(&chunks, &primitive_type(&column.row_type())?),
        })
    };
    leaves.filter_map(|(place, it)| of_leaf(place, it.path().parts())).take(MAX_COLUMNS).collect()
}

fn leaf<'a>(columns: &'a [Column], path: &[String]) -> Option<&'a Column> {
    let column = columns.iter().find(|it| it.stored_name == path[0])?;
    match (&column.kind, &path[1..]) {
        (Kind::Scalar(_), []) => Some(column),
        (Kind::Struct(fields), rest @ [_, ..]) => leaf(fields, rest),
        _ => None,
    }
}

fn bounds(chunks: &[&ColumnChunkMetaData], kind: &PrimitiveType) -> Option<[Datum; 2]> {
    let mut all: Option<[Datum; 2]> = None;
    for chunk in chunks {
        let own = chunk.statistics()?;
        if own.null_count_opt() == Some(chunk.num_values() as u64) {
            continue;
        }
        let datum = |bytes: Option<&[u8]>| {
            let mut bytes = bytes?.to_vec();
            // Parquet keeps a short decimal as a little-endian integer.
            if let (PrimitiveType::Decimal { .. }, Statistics::Int32(_) | Statistics::Int64(_)) =
                (kind, own)
            {
                bytes.reverse();
            }
            Datum::try_from_bytes(&bytes, kind.clone()).ok().filter(|it| !it.is_nan())
        };
        let (least, most) = (datum(own.min_bytes_opt())?, datum(own.max_bytes_opt())?);
        all = Some(match all {
            Some([low, high]) => {
                [if least < low { least } else { low }, if most > high { most } else { high }]
            }
            None => [least, most],
        });
    }
    all
}

/// `None` for a type that has parts.
pub(super) fn primitive_type(kind: &Type) -> Option<PrimitiveType> {
    Some(match *kind {
        Type::Boolean => PrimitiveType::Boolean,
        Type::Int => PrimitiveType::Int,
        Type::BigInt => PrimitiveType::Long,
        Type::Float => PrimitiveType::Float,
        Type::Double => PrimitiveType::Double,
        Type::Decimal { precision, scale } => {
            PrimitiveType::Decimal { precision: precision.into(), scale: scale.into() }
        }
        Type::String | Type::Json => PrimitiveType::String,
        Type::Binary => PrimitiveType::Binary,
        Type::Date => PrimitiveType::Date,
        Type::Timestamp => PrimitiveType::Timestamptz,
        Type::TimestampNtz => PrimitiveType::Timestamp,
        Type::Array(_) | Type::Map(_) | Type::Struct(_) => return None,
    })
}
