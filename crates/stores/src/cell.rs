//! One value of an Arrow column, whatever its type.

use std::borrow::Cow;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type,
    TimestampMicrosecondType,
};
use arrow_array::{Array, BinaryArray, BooleanArray, ListArray, PrimitiveArray, StringArray};
use arrow_buffer::NullBuffer;
use arrow_schema::{DataType, TimeUnit};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, NaiveDate};
use forebay_core::Timestamp;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cell<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f32),
    Double(f64),
    Decimal {
        unscaled: i128,
        scale: i8,
    },
    Text(&'a str),
    Bytes(&'a [u8]),
    /// Days since 1970.
    Date(i32),
    /// Microseconds since 1970 in UTC.
    Instant(i64),
    /// The same on a clock with no zone.
    LocalTime(i64),
    /// A list, struct or map.
    Nested,
}

/// A column whose type has been looked up once.
pub(crate) struct Cells<'a> {
    nulls: Option<&'a NullBuffer>,
    values: Values<'a>,
}

enum Values<'a> {
    Bool(&'a BooleanArray),
    Int(&'a [i32]),
    BigInt(&'a [i64]),
    Float(&'a [f32]),
    Double(&'a [f64]),
    Decimal(&'a PrimitiveArray<Decimal128Type>),
    Text(&'a StringArray),
    Bytes(&'a BinaryArray),
    Date(&'a [i32]),
    Instant(&'a [i64]),
    LocalTime(&'a [i64]),
    List(&'a ListArray),
    Nested,
}

impl<'a> Cells<'a> {
    pub(crate) fn new(array: &'a dyn Array) -> Self {
        let values = match array.data_type() {
            DataType::Boolean => Values::Bool(array.as_boolean()),
            DataType::Int32 => Values::Int(array.as_primitive::<Int32Type>().values()),
            DataType::Int64 => Values::BigInt(array.as_primitive::<Int64Type>().values()),
            DataType::Float32 => Values::Float(array.as_primitive::<Float32Type>().values()),
            DataType::Float64 => Values::Double(array.as_primitive::<Float64Type>().values()),
            DataType::Decimal128(..) => Values::Decimal(array.as_primitive()),
            DataType::Utf8 => Values::Text(array.as_string()),
            DataType::Binary => Values::Bytes(array.as_binary()),
            DataType::Date32 => Values::Date(array.as_primitive::<Date32Type>().values()),
            DataType::Timestamp(TimeUnit::Microsecond, zone) => {
                let micros = array.as_primitive::<TimestampMicrosecondType>().values();
                if zone.is_some() { Values::Instant(micros) } else { Values::LocalTime(micros) }
            }
            DataType::List(_) => Values::List(array.as_list()),
            _ => Values::Nested,
        };
        Self { nulls: array.nulls(), values }
    }

    #[inline]
    pub(crate) fn get(&self, row: usize) -> Cell<'a> {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return Cell::Null;
        }
        match self.values {
            Values::Bool(values) => Cell::Bool(values.value(row)),
            Values::Int(values) => Cell::Int(values[row].into()),
            Values::BigInt(values) => Cell::Int(values[row]),
            Values::Float(values) => Cell::Float(values[row]),
            Values::Double(values) => Cell::Double(values[row]),
            Values::Decimal(values) => {
                Cell::Decimal { unscaled: values.value(row), scale: values.scale() }
            }
            Values::Text(values) => Cell::Text(values.value(row)),
            Values::Bytes(values) => Cell::Bytes(values.value(row)),
            Values::Date(values) => Cell::Date(values[row]),
            Values::Instant(values) => Cell::Instant(values[row]),
            Values::LocalTime(values) => Cell::LocalTime(values[row]),
            Values::List(_) | Values::Nested => Cell::Nested,
        }
    }

    pub(crate) fn as_list(&self) -> Option<&'a ListArray> {
        if let Values::List(list) = self.values { Some(list) } else { None }
    }
}

impl<'a> Cell<'a> {
    /// A scalar as text that loses nothing: times in RFC 3339, and bytes in base64.
    pub(crate) fn to_text(self) -> Option<Cow<'a, str>> {
        let text = match self {
            Self::Null | Self::Nested => return None,
            Self::Text(text) => return Some(text.into()),
            Self::Bool(value) => value.to_string(),
            Self::Int(value) => value.to_string(),
            Self::Float(value) => format!("{value:?}"),
            Self::Double(value) => format!("{value:?}"),
            Self::Decimal { unscaled, scale } => {
                use arrow_array::types::DecimalType;
                Decimal128Type::format_decimal(unscaled, Decimal128Type::MAX_PRECISION, scale)
            }
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
            Self::Date(days) => NaiveDate::from_epoch_days(days)?.to_string(),
            Self::Instant(micros) => Timestamp::from_micros(micros).to_string(),
            Self::LocalTime(micros) => {
                format!("{:?}", DateTime::from_timestamp_micros(micros)?.naive_utc())
            }
        };
        Some(text.into())
    }

    /// Reads text as an ISO 8601 date or time, cut to the microsecond. Others stay as they are.
    pub(crate) fn parse_time(self) -> Self {
        let Self::Text(text) = self else { return self };
        let text = &*with_seconds(text);
        let spaced = || chrono::NaiveDateTime::parse_from_str(text, "%Y-%m-%d %H:%M:%S%.f");
        if let Ok(time) = DateTime::parse_from_rfc3339(text).or_else(|_| text.parse()) {
            Self::Instant(time.timestamp_micros())
        } else if let Ok(time) = text.parse().or_else(|_| spaced()) {
            Self::LocalTime(time.and_utc().timestamp_micros())
        } else if let Some(date) = text.parse::<NaiveDate>().ok().filter(|_| text.len() == 10) {
            Self::Date(date.to_epoch_days())
        } else {
            self
        }
    }
}

/// ISO 8601 lets a time end at its minutes, and chrono does not.
fn with_seconds(text: &str) -> Cow<'_, str> {
    const TO_MINUTES: usize = "2025-01-01T10:00".len();
    let rest = text.as_bytes().get("2025-01-01".len()..).unwrap_or_default();
    match rest {
        [b'T' | b' ', _, _, b':', _, b'0'..=b'9']
        | [b'T' | b' ', _, _, b':', _, b'0'..=b'9', b'Z' | b'+' | b'-', ..] => {
            format!("{}:00{}", &text[..TO_MINUTES], &text[TO_MINUTES..]).into()
        }
        _ => text.into(),
    }
}
