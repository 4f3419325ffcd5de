//! One column's Arrow buffers while they are filled.
//!
//! A column may be shorter than its table: the nulls of rows that lacked it are added when it is
//! next written or finished, so a row costs only as much as the fields that it has.

use std::sync::Arc;

use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type,
    TimestampMicrosecondType,
};
use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, ListArray, MapArray, PrimitiveArray,
    StringArray, StructArray,
};
use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_buffer::{Buffer, NullBuffer, NullBufferBuilder, OffsetBuffer};
use arrow_schema::{ArrowError, DataType};

use super::members::Members;
use super::rule::Rule;
use super::time::Pattern;
use crate::types::Type;

pub(crate) struct Column {
    pub(super) data: Data,
    len: usize,
    /// Which rows are null, up to the last that is. Later rows are not.
    nulls: NullBufferBuilder,
    pub(super) rule: Rule,
    /// Whether it is a column of the table, and not a part of one.
    pub(crate) is_top: bool,
    /// The rows of a top column that had the field, with no value.
    pub(crate) explicit_nulls: Vec<u32>,
    /// The bytes that a row takes here even when it is null.
    pub(crate) width_bytes: usize,
    pub(super) pattern: Option<Arc<Pattern>>,
}

#[repr(u8)]
pub(super) enum Data {
    Boolean(Vec<bool>),
    Int(Vec<i32>),
    BigInt(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal { values: Vec<i128>, precision: u8, scale: u8 },
    String(Strings),
    Binary(Strings),
    Json(Strings),
    Date(Vec<i32>),
    Timestamp(Vec<i64>),
    TimestampNtz(Vec<i64>),
    List { offsets: Vec<i32>, items: Box<Column> },
    Map { offsets: Vec<i32>, keys: Box<Column>, values: Box<Column> },
    Struct(Box<Members>),
}

impl Data {
    /// The columns of its fields, or of its items.
    pub(super) fn parts(&mut self) -> &mut [Column] {
        match self {
            Self::List { items, .. } | Self::Map { values: items, .. } => {
                std::slice::from_mut(items)
            }
            Self::Struct(members) => &mut members.columns,
            _ => &mut [],
        }
    }
}

/// Offsets fit 32 bits because a chunk ends long before it holds 2 GiB.
pub(super) struct Strings {
    offsets: Vec<i32>,
    bytes: Vec<u8>,
}

impl Strings {
    fn new() -> Self {
        Self { offsets: vec![0], bytes: Vec::new() }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.offsets.push(self.bytes.len() as i32);
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.offsets.windows(2).map(|it| &self.bytes[it[0] as usize..it[1] as usize])
    }

    fn finish(&mut self) -> (OffsetBuffer<i32>, Buffer) {
        (take_offsets(&mut self.offsets), take(&mut self.bytes).into())
    }
}

impl Column {
    pub(crate) fn new(kind: &Type, pattern: Option<&Arc<Pattern>>) -> Self {
        let nested = |kind| Box::new(Self::new(kind, pattern));
        let data = match kind {
            Type::Boolean => Data::Boolean(Vec::new()),
            Type::Int => Data::Int(Vec::new()),
            Type::BigInt => Data::BigInt(Vec::new()),
            Type::Float => Data::Float(Vec::new()),
            Type::Double => Data::Double(Vec::new()),
            &Type::Decimal { precision, scale } => {
                Data::Decimal { values: Vec::new(), precision, scale }
            }
            Type::String => Data::String(Strings::new()),
            Type::Binary => Data::Binary(Strings::new()),
            Type::Json => Data::Json(Strings::new()),
            Type::Date => Data::Date(Vec::new()),
            Type::Timestamp => Data::Timestamp(Vec::new()),
            Type::TimestampNtz => Data::TimestampNtz(Vec::new()),
            Type::Array(item) => Data::List { offsets: vec![0], items: nested(item) },
            Type::Map(value) => {
                Data::Map { offsets: vec![0], keys: nested(&Type::String), values: nested(value) }
            }
            Type::Struct(fields) => Data::Struct(Box::new(Members::of(fields, pattern))),
        };
        let width_bytes = match &data {
            Data::Struct(members) => members.width_bytes(),
            Data::Decimal { .. } => 16,
            _ => 8,
        };
        let (nulls, pattern) = (NullBufferBuilder::new(0), pattern.cloned());
        let (rule, explicit_nulls) = Default::default();
        Self { data, len: 0, nulls, rule, is_top: false, explicit_nulls, width_bytes, pattern }
    }

    pub(crate) fn kind(&self) -> Type {
        match &self.data {
            Data::Boolean(_) => Type::Boolean,
            Data::Int(_) => Type::Int,
            Data::BigInt(_) => Type::BigInt,
            Data::Float(_) => Type::Float,
            Data::Double(_) => Type::Double,
            &Data::Decimal { precision, scale, .. } => Type::Decimal { precision, scale },
            Data::String(_) => Type::String,
            Data::Binary(_) => Type::Binary,
            Data::Json(_) => Type::Json,
            Data::Date(_) => Type::Date,
            Data::Timestamp(_) => Type::Timestamp,
            Data::TimestampNtz(_) => Type::TimestampNtz,
            Data::List { items, .. } => Type::Array(Box::new(items.kind())),
            Data::Map { values, .. } => Type::Map(Box::new(values.kind())),
            Data::Struct(members) => Type::Struct(members.fields()),
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// How many of its rows are not null.
    pub(crate) fn count(&self) -> usize {
        let known = self.nulls.len();
        let valid =
            self.nulls.as_slice().map(|it| UnalignedBitChunk::new(it, 0, known).count_ones());
        self.len - known + valid.unwrap_or(known)
    }

    pub(super) fn is_scalar(&self) -> bool {
        !matches!(self.data, Data::Json(_) | Data::List { .. } | Data::Map { .. } | Data::Struct(_))
    }

    pub(crate) fn has_value(&self, row: usize) -> bool {
        row < self.len && (row >= self.nulls.len() || self.nulls.is_valid(row))
    }

    /// Counts a value that was just added to `data`.
    #[inline(always)]
    pub(super) fn count_value(&mut self) {
        self.len += 1;
    }

    /// Starts a row of a list, map or struct. What is inside follows.
    #[inline(always)]
    pub(super) fn begin_nested(&mut self) {
        if let Data::List { offsets, .. } | Data::Map { offsets, .. } = &mut self.data {
            offsets.push(offsets[self.len]);
        }
        self.len += 1;
    }

    /// Gives the last row of a list or map all the items that were added since it began.
    #[inline(always)]
    pub(super) fn end_nested(&mut self) {
        if let Data::List { offsets, items } | Data::Map { offsets, values: items, .. } =
            &mut self.data
        {
            offsets[self.len] = items.len as i32;
        }
    }

    pub(crate) fn push_null(&mut self) {
        self.pad(self.len + 1);
    }

    /// Adds a null for a field that is there.
    pub(super) fn push_explicit_null(&mut self) {
        if self.is_top {
            self.explicit_nulls.push(self.len as u32);
        }
        self.push_null();
    }

    /// Adds nulls until it has `len` rows.
    pub(crate) fn pad(&mut self, len: usize) {
        if len > self.len {
            self.nulls.append_n_non_nulls(self.len - self.nulls.len());
            self.nulls.append_n_nulls(len - self.len);
            self.resize(len);
        }
    }

    /// Forgets every row from `len` on, half-written ones too.
    pub(crate) fn truncate(&mut self, len: usize) {
        if len >= self.len {
            return;
        }
        self.nulls.truncate(len);
        self.explicit_nulls
            .truncate(self.explicit_nulls.partition_point(|it| (*it as usize) < len));
        self.resize(len);
        match &mut self.data {
            Data::String(strings) | Data::Binary(strings) | Data::Json(strings) => {
                strings.bytes.truncate(strings.offsets[len] as usize);
            }
            Data::List { offsets, items } => items.truncate(offsets[len] as usize),
            Data::Map { offsets, keys, values } => {
                keys.truncate(offsets[len] as usize);
                values.truncate(offsets[len] as usize);
            }
            Data::Struct(members) => members.truncate(len),
            _ => {}
        }
    }

    fn resize(&mut self, len: usize) {
        match &mut self.data {
            Data::Boolean(values) => values.resize(len, false),
            Data::Int(values) | Data::Date(values) => values.resize(len, 0),
            Data::BigInt(values) | Data::Timestamp(values) | Data::TimestampNtz(values) => {
                values.resize(len, 0);
            }
            Data::Float(values) => values.resize(len, 0.0),
            Data::Double(values) => values.resize(len, 0.0),
            Data::Decimal { values, .. } => values.resize(len, 0),
            Data::String(Strings { offsets, .. })
            | Data::Binary(Strings { offsets, .. })
            | Data::Json(Strings { offsets, .. })
            | Data::List { offsets, .. }
            | Data::Map { offsets, .. } => offsets.resize(len + 1, offsets[self.len]),
            Data::Struct(_) => {}
        }
        self.len = len;
    }

    /// Adds a value to a `string`, `binary` or `json` column.
    pub(crate) fn push_bytes(&mut self, value: Option<&[u8]>) {
        match (&mut self.data, value) {
            (Data::String(strings) | Data::Binary(strings) | Data::Json(strings), Some(bytes)) => {
                strings.push(bytes);
                self.len += 1;
            }
            _ => self.push_null(),
        }
    }

    /// Adds a value to a `bigint` or `timestamp` column.
    pub(crate) fn push_long(&mut self, value: Option<i64>) {
        match (&mut self.data, value) {
            (Data::BigInt(values) | Data::Timestamp(values), Some(value)) => {
                values.push(value);
                self.len += 1;
            }
            _ => self.push_null(),
        }
    }

    /// Adds a row to a map of strings, or to a list of structs of strings.
    pub(crate) fn push_entries<T: AsRef<str>, const N: usize>(
        &mut self,
        entries: impl Iterator<Item = [Option<T>; N]>,
    ) {
        self.begin_nested();
        for entry in entries {
            let fill = |column: &mut Column, text: &Option<T>| {
                column.push_bytes(text.as_ref().map(|text| text.as_ref().as_bytes()));
            };
            match &mut self.data {
                Data::Map { keys, values, .. } => {
                    [keys, values].into_iter().zip(&entry).for_each(|(it, text)| fill(it, text));
                }
                Data::List { items, .. } => {
                    items.begin_nested();
                    if let Data::Struct(members) = &mut items.data {
                        for (column, text) in members.columns.iter_mut().zip(&entry) {
                            fill(column, text);
                        }
                    }
                }
                _ => unreachable!("entries go into a map or a list"),
            }
        }
        self.end_nested();
    }

    /// Hands over `len` rows as an array of `data_type`, and starts again empty.
    pub(crate) fn finish(&mut self, len: usize, data_type: &DataType) -> ArrayRef {
        self.try_finish(len, data_type).expect("a column's buffers match its type")
    }

    fn try_finish(&mut self, len: usize, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
        self.pad(len);
        self.nulls.append_n_non_nulls(len - self.nulls.len());
        let nulls = self.nulls.finish();
        self.len = 0;
        self.explicit_nulls.clear();
        Ok(match (&mut self.data, data_type) {
            (Data::Boolean(values), _) => Arc::new(BooleanArray::new(take(values).into(), nulls)),
            (Data::Int(values), _) => primitive::<Int32Type>(values, nulls, data_type),
            (Data::BigInt(values), _) => primitive::<Int64Type>(values, nulls, data_type),
            (Data::Float(values), _) => primitive::<Float32Type>(values, nulls, data_type),
            (Data::Double(values), _) => primitive::<Float64Type>(values, nulls, data_type),
            (Data::Decimal { values, .. }, _) => {
                primitive::<Decimal128Type>(values, nulls, data_type)
            }
            (Data::Date(values), _) => primitive::<Date32Type>(values, nulls, data_type),
            (Data::Timestamp(values) | Data::TimestampNtz(values), _) => {
                primitive::<TimestampMicrosecondType>(values, nulls, data_type)
            }
            (Data::String(strings) | Data::Json(strings), _) => {
                let (offsets, bytes) = strings.finish();
                Arc::new(StringArray::try_new(offsets, bytes, nulls)?)
            }
            (Data::Binary(strings), _) => {
                let (offsets, bytes) = strings.finish();
                Arc::new(BinaryArray::try_new(offsets, bytes, nulls)?)
            }
            (Data::List { offsets, items }, DataType::List(item)) => {
                let items = items.try_finish(items.len, item.data_type())?;
                Arc::new(ListArray::try_new(item.clone(), take_offsets(offsets), items, nulls)?)
            }
            (Data::Map { offsets, keys, values }, DataType::Map(entry, _)) => {
                let DataType::Struct(pair) = entry.data_type() else { unreachable!() };
                let keys = keys.try_finish(keys.len, &DataType::Utf8)?;
                let values = values.try_finish(values.len, pair[1].data_type())?;
                let entries = StructArray::try_new(pair.clone(), vec![keys, values], None)?;
                let offsets = take_offsets(offsets);
                Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, false)?)
            }
            (Data::Struct(members), DataType::Struct(fields)) => {
                let columns = members.columns.iter_mut().zip(fields);
                let arrays = columns.map(|(column, field)| column.finish(len, field.data_type()));
                Arc::new(StructArray::try_new(fields.clone(), arrays.collect(), nulls)?)
            }
            _ => return Err(ArrowError::SchemaError(format!("a column is not {data_type}"))),
        })
    }
}

/// Leaves room for the next chunk, which is likely to be about as large.
fn take<T>(values: &mut Vec<T>) -> Vec<T> {
    let room = (values.len() + values.len() / 8).min(1 << 20);
    std::mem::replace(values, Vec::with_capacity(room))
}

fn take_offsets(offsets: &mut Vec<i32>) -> OffsetBuffer<i32> {
    let taken = take(offsets);
    offsets.push(0);
    OffsetBuffer::new(taken.into())
}

fn primitive<T: ArrowPrimitiveType>(
    values: &mut Vec<T::Native>,
    nulls: Option<NullBuffer>,
    data_type: &DataType,
) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::new(take(values).into(), nulls).with_data_type(data_type.clone()))
}
