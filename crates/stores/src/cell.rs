//! One value of an Arrow column, whatever its type.

use std::borrow::Cow;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, DecimalType};
use arrow_array::{Array, ListArray};
use arrow_buffer::NullBuffer;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, NaiveDate};
use forebay_core::Timestamp;
use forebay_rows::{Scalar, Scalars};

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
    scalars: Option<Scalars<'a>>,
    list: Option<&'a ListArray>,
}

impl<'a> Cells<'a> {
    pub(crate) fn new(array: &'a dyn Array) -> Self {
        Self { nulls: array.nulls(), scalars: Scalars::new(array), list: array.as_list_opt() }
    }

    #[inline]
    pub(crate) fn get(&self, row: usize) -> Cell<'a> {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return Cell::Null;
        }
        let Some(scalars) = &self.scalars else { return Cell::Nested };
        match scalars.value(row) {
            Scalar::Null => Cell::Null,
            Scalar::Bool(value) => Cell::Bool(value),
            Scalar::Int(value) => Cell::Int(value.into()),
            Scalar::Long(value) => Cell::Int(value),
            Scalar::Float(value) => Cell::Float(value),
            Scalar::Double(value) => Cell::Double(value),
            Scalar::Decimal { unscaled, scale } => Cell::Decimal { unscaled, scale: scale as i8 },
            Scalar::Text(text) | Scalar::Number(text) => Cell::Text(text),
            Scalar::Bytes(bytes) => Cell::Bytes(bytes),
            Scalar::Date(days) => Cell::Date(days),
            Scalar::Timestamp(micros) => Cell::Instant(micros),
            Scalar::LocalTimestamp(micros) => Cell::LocalTime(micros),
        }
    }

    pub(crate) fn as_list(&self) -> Option<&'a ListArray> {
        self.list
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
