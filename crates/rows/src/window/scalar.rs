//! Values as windows hold them. Whatever is not text or binary is an *ordinal*: an integer that
//! sorts as the value does, and is equal where Spark takes two values for the same.

use std::sync::Arc;

use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type,
    TimestampMicrosecondType,
};
use arrow_array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanArray, PrimitiveArray, StringArray,
};

use super::codec::{Input, put_bytes, put_signed};
use crate::scalars::{Cells, Scalars};
use crate::types::{Field, Type};

/// A row of a chunk, and the slot of the window that it is added to.
pub(super) type Pair = (u32, u32);

pub(super) fn is_bytes(kind: &Type) -> bool {
    matches!(kind, Type::String | Type::Binary)
}

/// Zero has no sign, and every NaN is the same and the largest.
pub(super) fn ordinal_of(value: f64) -> i128 {
    let bits = if value.is_nan() { f64::NAN.abs() } else { value + 0.0 }.to_bits() as i64;
    i128::from(if bits < 0 { bits ^ i64::MAX } else { bits })
}

fn float_of(ordinal: i128) -> f64 {
    let bits = ordinal as i64;
    f64::from_bits(if bits < 0 { bits ^ i64::MAX } else { bits } as u64)
}

impl<'a> Cells<'a> {
    /// Visits the row and the slot of each pair whose value is not null.
    #[inline]
    pub(super) fn each(&self, pairs: &[Pair], mut visit: impl FnMut(usize, usize)) {
        let pairs = pairs.iter().map(|&(row, slot)| (row as usize, slot as usize));
        pairs.filter(|(row, _)| !self.is_null(*row)).for_each(|(row, slot)| visit(row, slot));
    }

    #[inline]
    pub(super) fn ordinal(&self, row: usize) -> i128 {
        match self.values {
            Some(Scalars::Bool(values)) => values.value(row).into(),
            Some(Scalars::Int(values) | Scalars::Date(values)) => values[row].into(),
            Some(Scalars::Long(it) | Scalars::Timestamp(it) | Scalars::LocalTimestamp(it)) => {
                it[row].into()
            }
            Some(Scalars::Decimal(values, _)) => values[row],
            _ => ordinal_of(self.float(row)),
        }
    }

    #[inline]
    pub(super) fn float(&self, row: usize) -> f64 {
        match self.values {
            Some(Scalars::Float(values)) => values[row].into(),
            Some(Scalars::Double(values)) => values[row],
            _ => unreachable!("the column's type was checked"),
        }
    }

    #[inline]
    pub(super) fn bytes(&self, row: usize) -> &'a [u8] {
        match self.values {
            Some(Scalars::Text(values)) => values.value(row).as_bytes(),
            Some(Scalars::Bytes(values)) => values.value(row),
            _ => unreachable!("the column's type was checked"),
        }
    }

    /// Appends this column's part of a row's key.
    #[inline]
    pub(super) fn put_key(&self, row: usize, out: &mut Vec<u8>) {
        let is_null = self.is_null(row);
        out.push(u8::from(!is_null));
        match self.values {
            _ if is_null => {}
            Some(Scalars::Text(_) | Scalars::Bytes(_)) => put_bytes(out, self.bytes(row)),
            _ => put_signed(out, self.ordinal(row)),
        }
    }
}

/// Takes one column's part off the front of each key.
pub(super) fn key_column(field: &Field, keys: &mut [Input<'_>]) -> Option<ArrayRef> {
    fn parts<'a, T>(
        keys: &mut [Input<'a>],
        read: fn(&mut Input<'a>) -> Option<T>,
    ) -> Option<Vec<Option<T>>> {
        let part = |key: &mut Input<'a>| match key.array()? {
            [0] => Some(None),
            _ => read(key).map(Some),
        };
        keys.iter_mut().map(part).collect()
    }
    if is_bytes(&field.kind) {
        return bytes_column(field, parts(keys, Input::bytes)?.into_iter());
    }
    Some(ordinal_column(field, parts(keys, Input::signed)?.into_iter()))
}

/// `None` if text is not UTF-8.
pub(super) fn bytes_column<'a>(
    field: &Field,
    values: impl Iterator<Item = Option<&'a [u8]>>,
) -> Option<ArrayRef> {
    let bytes: BinaryArray = values.collect();
    Some(match field.kind {
        Type::String => Arc::new(StringArray::try_from_binary(bytes).ok()?),
        _ => Arc::new(bytes),
    })
}

pub(super) fn ordinal_column(
    field: &Field,
    values: impl Iterator<Item = Option<i128>>,
) -> ArrayRef {
    fn column<T: ArrowPrimitiveType>(
        field: &Field,
        values: impl Iterator<Item = Option<i128>>,
        convert: impl Fn(i128) -> T::Native,
    ) -> ArrayRef {
        let array: PrimitiveArray<T> = values.map(|value| value.map(&convert)).collect();
        Arc::new(array.with_data_type(field.to_arrow().data_type().clone()))
    }
    match field.kind {
        Type::Boolean => Arc::new(values.map(|it| Some(it? != 0)).collect::<BooleanArray>()),
        Type::Int => column::<Int32Type>(field, values, |it| it as i32),
        Type::Date => column::<Date32Type>(field, values, |it| it as i32),
        Type::BigInt => column::<Int64Type>(field, values, |it| it as i64),
        Type::Timestamp | Type::TimestampNtz => {
            column::<TimestampMicrosecondType>(field, values, |it| it as i64)
        }
        Type::Decimal { .. } => column::<Decimal128Type>(field, values, |it| it),
        Type::Float => column::<Float32Type>(field, values, |it| float_of(it) as f32),
        Type::Double => column::<Float64Type>(field, values, float_of),
        _ => unreachable!("the column's type was checked"),
    }
}
