//! Writes a value in the binary form of a column's type, unless that would change it.
//!
//! Postgres rounds what does not fit `numeric(p,s)`, `real` or `timestamp(p)`, and trims what does
//! not fit `varchar(n)`, all silently. So those checks are made here.

use bytes::BufMut;
use chrono::{NaiveTime, Timelike};
use forebay_core::Value;
use forebay_rows::types::Type as RowType;
use forebay_rows::{Infinity, Scalar};
use tokio_postgres::types::{Kind, Type};

use super::number::{Limits, to_integer, with_number, write_numeric};
use crate::cell::{DAY_MICROS, parse_time, to_text};

/// The time from 1970 to 2000, the epoch of Postgres.
pub(super) const EPOCH_DAYS: i64 = 10_957;
/// What Postgres adds to the length or precision in a type's modifier.
const MODIFIER_BASE: i32 = 4;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum ColumnType {
    Bool,
    Int {
        size_bytes: usize,
    },
    Real,
    Double,
    Numeric(Limits),
    Text {
        max_chars: usize,
    },
    /// As text. Debezium sends a single bit as a boolean.
    Bits,
    Bytes,
    Json,
    Jsonb,
    Uuid,
    Date,
    Time {
        step_micros: i64,
    },
    Timestamp {
        has_zone: bool,
        step_micros: i64,
    },
    Array {
        element_oid: u32,
        element: Box<ColumnType>,
    },
}

/// Why a value does not fit; it completes "the value …".
pub(super) type MismatchReason = &'static str;

pub(super) const OTHER_KIND: MismatchReason = "is of another kind";
pub(super) const NOT_A_TIME: MismatchReason = "is not an ISO 8601 date or time";
const INEXACT: MismatchReason = "would be rounded, or is out of range";
pub(super) const HAS_NUL: MismatchReason = "has a NUL character, which Postgres cannot store";

impl ColumnType {
    /// How to send values for a column, and as which type. If that is not the column's own, the
    /// server has to cast them. `None` when there is no telling whether it would round.
    pub(super) fn of(column: &Type, modifier: i32) -> Option<(Self, Type)> {
        let limit = (modifier >= MODIFIER_BASE).then(|| modifier - MODIFIER_BASE);
        let text = |max_chars| Self::Text { max_chars };
        let step_micros =
            if (0..6).contains(&modifier) { 10i64.pow(6 - modifier as u32) } else { 1 };
        let fit = match *column {
            Type::BOOL => Self::Bool,
            Type::INT2 => Self::Int { size_bytes: 2 },
            Type::INT4 => Self::Int { size_bytes: 4 },
            Type::INT8 => Self::Int { size_bytes: 8 },
            Type::FLOAT4 => Self::Real,
            Type::FLOAT8 => Self::Double,
            Type::NUMERIC => Self::Numeric(limit.map_or(Limits::ANY, |limit| {
                // The scale is 11 bits with a sign.
                let places = i64::from(((limit & 0x7FF) ^ 1024) - 1024);
                Limits { whole: i64::from(limit >> 16) - places, places }
            })),
            Type::TEXT | Type::NAME => text(usize::MAX),
            Type::VARCHAR | Type::BPCHAR => text(limit.map_or(usize::MAX, |it| it as usize)),
            Type::BYTEA => Self::Bytes,
            Type::JSON => Self::Json,
            Type::JSONB => Self::Jsonb,
            Type::UUID => Self::Uuid,
            Type::DATE => Self::Date,
            Type::TIME => Self::Time { step_micros },
            Type::TIMESTAMP => Self::Timestamp { has_zone: false, step_micros },
            Type::TIMESTAMPTZ => Self::Timestamp { has_zone: true, step_micros },
            Type::MONEY => {
                return Some((Self::Numeric(Limits { whole: 17, places: 2 }), Type::NUMERIC));
            }
            Type::BIT | Type::VARBIT => return Some((Self::Bits, Type::TEXT)),
            Type::CHAR => return None,
            Type::INTERVAL | Type::TIMETZ if modifier >= 0 => return None,
            _ => match column.kind() {
                Kind::Enum(_) => text(usize::MAX),
                Kind::Array(element) => return Self::of_array(column, element, modifier),
                // This is inside an array, where the domain's own modifier is not reported.
                Kind::Domain(_) | Kind::Composite(_) => return None,
                _ => return Some((text(usize::MAX), Type::TEXT)),
            },
        };
        Some((fit, column.clone()))
    }

    fn of_array(column: &Type, element: &Type, modifier: i32) -> Option<(Self, Type)> {
        let (fit, sent) = Self::of(element, modifier)?;
        let array = match sent {
            _ if sent == *element => column.clone(),
            Type::NUMERIC => Type::NUMERIC_ARRAY,
            _ => Type::TEXT_ARRAY,
        };
        Some((Self::Array { element_oid: sent.oid(), element: Box::new(fit) }, array))
    }

    /// Whether any value of this type could fit.
    pub(super) fn may_take(&self, kind: &RowType) -> bool {
        let is_time = matches!(kind, RowType::Date | RowType::Timestamp | RowType::TimestampNtz);
        match (self, kind) {
            (Self::Text { .. } | Self::Bits | Self::Json | Self::Jsonb, _) => true,
            (Self::Array { element, .. }, RowType::Array(item)) => element.may_take(item),
            (Self::Array { .. }, _) => false,
            (_, RowType::String | RowType::Json) => true,
            (Self::Bool, _) => *kind == RowType::Boolean,
            (Self::Bytes | Self::Uuid, _) => *kind == RowType::Binary,
            (Self::Date | Self::Timestamp { .. }, _) => is_time,
            (Self::Time { .. }, _) => false,
            _ => kind.is_number(),
        }
    }

    /// Appends a scalar that is not null. JSON and arrays are the caller's to write.
    #[inline]
    pub(super) fn write(&self, cell: Scalar, out: &mut Vec<u8>) -> Result<(), MismatchReason> {
        match (self, cell) {
            (Self::Text { max_chars }, _) => write_text(cell, *max_chars, out)?,
            (Self::Bits, Scalar::Bool(true) | Scalar::Text("true")) => out.push(b'1'),
            (Self::Bits, Scalar::Bool(false) | Scalar::Text("false")) => out.push(b'0'),
            (Self::Bits, _) => write_text(cell, usize::MAX, out)?,
            (Self::Int { size_bytes }, _) => {
                let value = match cell {
                    Scalar::Int(value) => value.into(),
                    Scalar::Long(value) => value,
                    _ => with_number(cell, to_integer).ok_or(OTHER_KIND)?.ok_or(INEXACT)?,
                };
                let spare_bits = 64 - 8 * size_bytes;
                if (value << spare_bits) >> spare_bits != value {
                    return Err(INEXACT);
                }
                out.extend_from_slice(&value.to_be_bytes()[8 - size_bytes..]);
            }
            (Self::Bool, Scalar::Bool(value)) => out.push(value.into()),
            (Self::Bool, Scalar::Text(text @ ("true" | "false"))) => {
                out.push((text == "true").into())
            }
            (Self::Double, Scalar::Double(value)) => out.put_f64(value),
            (Self::Double, Scalar::Float(value)) if !value.is_finite() => out.put_f64(value.into()),
            (Self::Double, _) => out.put_f64(same_float(cell, Scalar::Double)?),
            (Self::Real, Scalar::Float(value)) => out.put_f32(value),
            (Self::Real, Scalar::Double(value)) if !value.is_finite() => out.put_f32(value as f32),
            (Self::Real, _) => out.put_f32(same_float(cell, Scalar::Float)?),
            (Self::Numeric(limits), _) => {
                let written =
                    with_number(cell, |it| limits.allow(it).then(|| write_numeric(it, out)));
                written.ok_or(OTHER_KIND)?.ok_or(INEXACT)?;
            }
            (Self::Bytes, Scalar::Bytes(bytes)) => out.extend_from_slice(bytes),
            (Self::Bytes, Scalar::Text(text)) => out.extend_from_slice(text.as_bytes()),
            (Self::Uuid, Scalar::Bytes(bytes)) if bytes.len() == 16 => out.extend_from_slice(bytes),
            (Self::Uuid, Scalar::Bytes(bytes)) => {
                self.write(Scalar::Text(&String::from_utf8_lossy(bytes)), out)?;
            }
            (Self::Uuid, Scalar::Text(text)) => match Value::from_text("uuid", text) {
                Some(Value::Uuid(bytes)) => out.extend_from_slice(&bytes),
                _ => return Err("is not a UUID"),
            },
            (Self::Date, _) if let Some(infinity) = Infinity::of(cell) => {
                out.put_i32(if infinity == Infinity::Future { i32::MAX } else { i32::MIN });
            }
            (Self::Timestamp { .. }, _) if let Some(infinity) = Infinity::of(cell) => {
                out.put_i64(if infinity == Infinity::Future { i64::MAX } else { i64::MIN });
            }
            (Self::Date, _) => {
                let days = micros_since_2000(cell, false, DAY_MICROS)? / DAY_MICROS;
                out.put_i32(days as i32);
            }
            (Self::Timestamp { has_zone, step_micros }, _) => {
                out.put_i64(micros_since_2000(cell, *has_zone, *step_micros)?);
            }
            (Self::Time { .. }, Scalar::Text(text)) if is_end_of_day(text) => {
                out.put_i64(DAY_MICROS)
            }
            (Self::Time { step_micros }, Scalar::Text(text)) => {
                let time: NaiveTime = text.parse().map_err(|_| "is not a time of day")?;
                let micros = i64::from(time.num_seconds_from_midnight()) * 1_000_000
                    + i64::from(time.nanosecond() / 1000);
                if micros % step_micros != 0 {
                    return Err(INEXACT);
                }
                out.put_i64(micros);
            }
            _ => return Err(OTHER_KIND),
        }
        Ok(())
    }
}

fn is_end_of_day(time: &str) -> bool {
    time.strip_prefix("24:00:00").is_some_and(|rest| matches!(rest.trim_end_matches('0'), "" | "."))
}

fn write_text(cell: Scalar, max_chars: usize, out: &mut Vec<u8>) -> Result<(), MismatchReason> {
    let text = match cell {
        Scalar::Text(text) => text.into(),
        Scalar::Bytes(bytes) => std::str::from_utf8(bytes).map_err(|_| "is not UTF-8")?.into(),
        _ => to_text(cell).ok_or(OTHER_KIND)?,
    };
    if memchr::memchr(0, text.as_bytes()).is_some() {
        return Err(HAS_NUL);
    }
    if text.len() > max_chars && text.chars().count() > max_chars {
        return Err("is too long");
    }
    out.extend_from_slice(text.as_bytes());
    Ok(())
}

/// The float whose shortest decimal form is the number in `cell`.
fn same_float<Float: std::str::FromStr + Copy>(
    cell: Scalar,
    as_cell: fn(Float) -> Scalar<'static>,
) -> Result<Float, MismatchReason> {
    let float = to_text(cell).and_then(|text| text.parse().ok()).ok_or(OTHER_KIND)?;
    let is_same = with_number(cell, |exact| with_number(as_cell(float), |near| near == exact));
    if is_same.ok_or(OTHER_KIND)? == Some(true) { Ok(float) } else { Err(INEXACT) }
}

fn micros_since_2000(
    cell: Scalar,
    needs_zone: bool,
    step_micros: i64,
) -> Result<i64, MismatchReason> {
    let micros = match parse_time(cell) {
        Scalar::Timestamp(micros) => Some(micros),
        Scalar::LocalTimestamp(_) | Scalar::Date(_) if needs_zone => {
            return Err("has no offset; declare it as a `timestamp` to read it in `time_zone`");
        }
        Scalar::LocalTimestamp(micros) => Some(micros),
        Scalar::Date(days) => i64::from(days).checked_mul(DAY_MICROS),
        _ => return Err(NOT_A_TIME),
    };
    let micros = micros.and_then(|micros| micros.checked_sub(EPOCH_DAYS * DAY_MICROS));
    micros.filter(|micros| micros % step_micros == 0 && *micros != i64::MIN).ok_or(INEXACT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fits(column: &Type, modifier: i32, cell: Scalar) -> bool {
        let (fit, _) = ColumnType::of(column, modifier).unwrap();
        fit.write(cell, &mut Vec::new()).is_ok()
    }

    #[test]
    fn a_time_may_end_at_its_minutes() {
        let read = |text, needs_zone| micros_since_2000(Scalar::Text(text), needs_zone, 1).ok();
        let ten = Some(10 * 3_600_000_000);
        for text in ["2000-01-01 10:00", "2000-01-01T10:00"] {
            assert_eq!([read(text, false), read(text, true)], [ten, None], "{text}");
        }
        for text in ["2000-01-01T10:00Z", "2000-01-01 12:00+02:00"] {
            assert_eq!(read(text, true), ten, "{text}");
        }
        for text in ["2000-01-01T10", "2000-01-01T10:60", "2000-01-01T10:00.5", "2000-01-01T10:0é"]
        {
            assert_eq!(read(text, false), None, "{text}");
        }
    }

    #[test]
    fn a_number_fits_only_where_it_stays_the_same() {
        let numeric_9_2 = (9 << 16 | 2) + MODIFIER_BASE;
        assert!(fits(&Type::NUMERIC, numeric_9_2, Scalar::Double(1.23)));
        assert!(!fits(&Type::NUMERIC, numeric_9_2, Scalar::Double(1.234)));
        assert!(!fits(&Type::NUMERIC, numeric_9_2, Scalar::Long(10_000_000)));
        assert!(fits(&Type::INT2, -1, Scalar::Long(-32_768)));
        assert!(!fits(&Type::INT2, -1, Scalar::Long(32_768)));
        assert!(!fits(&Type::INT8, -1, Scalar::Double(2.9)));
        assert!(!fits(&Type::FLOAT8, -1, Scalar::Long(9_007_199_254_740_993)));
        assert!(fits(&Type::FLOAT4, -1, Scalar::Double(0.1)));
        assert!(!fits(&Type::FLOAT4, -1, Scalar::Double(0.123_456_789)));
    }

    #[test]
    fn a_time_fits_only_a_column_that_is_fine_enough() {
        assert!(fits(&Type::TIMESTAMPTZ, 3, Scalar::Text("2025-03-30T02:30:00.123+02:00")));
        assert!(!fits(&Type::TIMESTAMPTZ, 3, Scalar::Timestamp(1)));
        assert!(fits(&Type::TIMESTAMP, -1, Scalar::Text("2025-03-30 02:30:00.1234567+01")));
        assert!(!fits(&Type::DATE, -1, Scalar::Text("2025-03-30T02:30:00Z")));
    }

    #[test]
    fn the_ends_of_time_are_postgres_own() {
        let written = |column: Type, cell| {
            let mut out = Vec::new();
            ColumnType::of(&column, 3).unwrap().0.write(cell, &mut out).unwrap();
            out
        };
        assert_eq!(written(Type::DATE, Scalar::Date(-i32::MAX)), i32::MIN.to_be_bytes());
        assert_eq!(written(Type::TIMESTAMP, Scalar::Text("infinity")), i64::MAX.to_be_bytes());
        assert_eq!(
            written(Type::TIMESTAMPTZ, Scalar::Timestamp(-i64::MAX)),
            i64::MIN.to_be_bytes()
        );
        assert_eq!(written(Type::TIME, Scalar::Text("24:00:00.000")), DAY_MICROS.to_be_bytes());
        assert!(!fits(&Type::TIME, -1, Scalar::Text("24:00:00.001")));
    }

    #[test]
    fn trailing_spaces_are_not_trimmed_to_fit() {
        assert!(fits(&Type::VARCHAR, 2 + MODIFIER_BASE, Scalar::Text("éé")));
        assert!(!fits(&Type::VARCHAR, 2 + MODIFIER_BASE, Scalar::Text("ab ")));
    }
}
