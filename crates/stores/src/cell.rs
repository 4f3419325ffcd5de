//! One value of an Arrow column, whatever its type.

use std::borrow::Cow;

use chrono::{DateTime, NaiveDate};
use forebay_rows::{Infinity, Scalar, write_bare};

pub(crate) const DAY_MICROS: i64 = 86_400_000_000;

/// A value as text that loses nothing: times in RFC 3339, and bytes in base64.
pub(crate) fn to_text(cell: Scalar<'_>) -> Option<Cow<'_, str>> {
    let text = match cell {
        Scalar::Null => return None,
        Scalar::Text(text) | Scalar::Number(text) => return Some(text.into()),
        Scalar::Float(value) => format!("{value:?}"),
        Scalar::Double(value) => format!("{value:?}"),
        _ if let Some(infinity) = Infinity::of(cell) => return Some(infinity.text().into()),
        Scalar::Date(days) => NaiveDate::from_epoch_days(days)?.to_string(),
        Scalar::LocalTimestamp(micros) => {
            format!("{:?}", DateTime::from_timestamp_micros(micros)?.naive_utc())
        }
        _ => {
            let mut text = Vec::new();
            write_bare(cell, &mut text);
            String::from_utf8(text).ok()?
        }
    };
    Some(text.into())
}

/// Reads text as an ISO 8601 date or time, cut to the microsecond. Other values stay as they are.
pub(crate) fn parse_time(cell: Scalar) -> Scalar {
    let Scalar::Text(text) = cell else { return cell };
    forebay_rows::parse_time(text).unwrap_or(cell)
}

/// A date or a time as microseconds since 1970. One with no zone is taken to be in UTC.
pub(crate) fn to_micros(cell: Scalar) -> Option<i64> {
    match parse_time(cell) {
        Scalar::Timestamp(micros) | Scalar::LocalTimestamp(micros) => Some(micros),
        Scalar::Date(days) => i64::from(days).checked_mul(DAY_MICROS),
        _ => None,
    }
}
