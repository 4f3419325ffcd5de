//! The logical types of Kafka Connect and Debezium, which have the same names in every format.
//!
//! A name that is not listed needs no reading: a UUID, an enum or XML is its string, a year its
//! number, a vector its array, and a geometry its struct.

use std::fmt::Write;

use forebay_core::Rejection;
use serde_json::Value;

use super::{BytesMeaning, Infinity, MAX_COLUMN_DIGITS, NumberMeaning};
use crate::embedded;
use crate::output::Output;
use crate::reader::{Scalar, Stop};
use crate::table::parse_time;
use crate::types::Type;

/// A longer bit string is one that varies in length, for which Debezium gives the greatest `int`.
const MAX_PADDED_BITS: usize = 1 << 20;

#[derive(Debug, Clone, Copy)]
pub enum ConnectType {
    Number(NumberMeaning),
    Bytes(BytesMeaning),
    Text(TextMeaning),
    /// A struct of `scale` and `value`.
    VariableDecimal,
}

impl ConnectType {
    /// Unless `is_debezium`, a stream's intervals, bits and ISO times stay as they were sent.
    pub fn named(name: &str, parameters: &Value, is_debezium: bool) -> Option<Self> {
        const CONNECT: &str = "org.apache.kafka.connect.data";
        const TIME: &str = "io.debezium.time";
        const DATA: &str = "io.debezium.data";
        let number = |key: &str| {
            let value = &parameters[key];
            value.as_i64().or_else(|| value.as_str()?.parse().ok())
        };
        let count = |key| number(key).and_then(|it| usize::try_from(it).ok());
        let time = |digits| Self::Number(NumberMeaning::TimeSpan { digits });
        let timestamp = |digits, is_local| {
            Self::Number(NumberMeaning::TimestampOrInfinity { digits, is_local })
        };
        Some(match name.rsplit_once('.')? {
            (CONNECT, "Decimal") => Self::Bytes(match count("scale") {
                Some(scale) => {
                    let precision = count("connect.decimal.precision").unwrap_or(MAX_COLUMN_DIGITS);
                    BytesMeaning::decimal(precision.max(scale).max(1), scale)
                }
                None => BytesMeaning::WideDecimal { scale: number("scale")? },
            }),
            (CONNECT | TIME, "Date") => Self::Number(NumberMeaning::DateOrInfinity),
            (CONNECT | TIME, "Time") => time(3),
            (CONNECT, "Timestamp") => timestamp(3, false),
            (TIME, "MicroTime") => time(6),
            (TIME, "NanoTime") => time(9),
            (TIME, "Timestamp") => timestamp(3, true),
            (TIME, "MicroTimestamp") => timestamp(6, true),
            (TIME, "NanoTimestamp") => timestamp(9, true),
            (TIME, "ZonedTimestamp") => Self::Text(TextMeaning::Timestamp { is_local: false }),
            (DATA, "Json") => Self::Text(TextMeaning::Json),
            (DATA, "VariableScaleDecimal") => Self::VariableDecimal,
            _ if !is_debezium => return None,
            (TIME, "IsoDate") => Self::Text(TextMeaning::Date),
            (TIME, "IsoTime") => Self::Text(TextMeaning::Time),
            (TIME, "IsoTimestamp") => Self::Text(TextMeaning::Timestamp { is_local: true }),
            (TIME, "MicroDuration") => Self::Number(NumberMeaning::Duration { digits: 6 }),
            (TIME, "NanoDuration") => Self::Number(NumberMeaning::Duration { digits: 9 }),
            (DATA, "Bits") => Self::Bytes(BytesMeaning::Bits {
                length: count("length").filter(|it| *it <= MAX_PADDED_BITS).unwrap_or(0),
            }),
            _ => return None,
        })
    }
}

/// Debezium ends each of its ISO 8601 types in `Z`, even where the source has no zone.
#[derive(Debug, Clone, Copy)]
pub enum TextMeaning {
    Date,
    Time,
    Timestamp { is_local: bool },
    Json,
}

impl TextMeaning {
    pub fn column_type(self) -> Type {
        match self {
            Self::Date => Type::Date,
            Self::Time => Type::String,
            Self::Timestamp { is_local: false } => Type::Timestamp,
            Self::Timestamp { is_local: true } => Type::TimestampNtz,
            Self::Json => Type::Json,
        }
    }

    /// Writes nothing, and says so, if the text is not of this type.
    pub fn write(self, text: &str, out: &mut Output) -> Result<bool, Rejection> {
        let zoneless = text.strip_suffix('Z').unwrap_or(text);
        let value = match (self, infinite_text(zoneless)) {
            (Self::Json, _) => return write_json(text, out),
            (Self::Time, _) => Some(Scalar::Text(zoneless)),
            (Self::Date, Some(infinity)) => Some(Scalar::Date(infinity.days())),
            (Self::Date, None) => parse_time(zoneless).filter(|it| matches!(it, Scalar::Date(_))),
            (Self::Timestamp { is_local }, Some(infinity)) => {
                Some(super::timestamp(infinity.micros(), is_local))
            }
            (Self::Timestamp { is_local }, None) => match parse_time(text) {
                Some(Scalar::Timestamp(micros)) => Some(super::timestamp(micros, is_local)),
                _ => None,
            },
        };
        value.map_or(Ok(false), |value| out.scalar(value).map(|()| true))
    }
}

fn write_json(text: &str, out: &mut Output) -> Result<bool, Rejection> {
    // As a bare word it stays a document, where a null would be the lack of one.
    if text == "null" {
        return out.scalar(Scalar::Number(text)).map(|()| true);
    }
    out.count(text.len())?;
    match embedded::copy_text(text, out.tape()) {
        Ok(true) => Ok(true),
        // Such as what stands in for an unchanged value.
        Ok(false) if !embedded::may_be_nested(text) => {
            out.scalar(Scalar::Text(text)).map(|()| true)
        }
        Err(Stop::Reject(rejection)) => Err(*rejection),
        _ => Ok(false),
    }
}

// For Postgres's infinities, Debezium sends the far-off times that its driver has for them.

fn infinite_text(zoneless: &str) -> Option<Infinity> {
    match zoneless {
        "+5877611-06-21" | "-5877611-06-21" | "+292278994-08-16T23:00:00" => Some(Infinity::Future),
        "-5877611-06-22" | "-292275055-05-16T23:00:00" => Some(Infinity::Past),
        text => Infinity::of(Scalar::Text(text)),
    }
}

pub(super) fn infinite_days(days: i64) -> Option<Infinity> {
    match days {
        // Older versions give its year the wrong sign.
        2_146_033_979 | -2_147_472_692 => Some(Infinity::Future),
        -2_147_472_691 => Some(Infinity::Past),
        _ => None,
    }
}

pub(super) fn infinite_ticks(ticks: i64) -> Option<Infinity> {
    match ticks {
        i64::MAX | 9_223_372_036_825_200_000 => Some(Infinity::Future),
        i64::MIN | -9_223_372_036_832_400_000 => Some(Infinity::Past),
        _ => None,
    }
}

/// In ISO 8601, with hours as its largest unit and a sign on each part, as Postgres reads it.
pub(super) fn write_duration(ticks: i64, digits: u32, out: &mut Output) -> Result<(), Rejection> {
    let (seconds, fraction) = (ticks / 10i64.pow(digits), (ticks % 10i64.pow(digits)).abs());
    let (hours, minutes, width) = (seconds / 3600, seconds / 60 % 60, digits as usize);
    let sign = if ticks % (60 * 10i64.pow(digits)) < 0 { "-" } else { "" };
    out.text(|text| {
        write!(text, "PT{hours}H{minutes}M{sign}{}.{fraction:0width$}", (seconds % 60).abs())?;
        text.truncate(text.trim_end_matches('0').trim_end_matches('.').len());
        text.write_char('S')
    })
}

/// As ones and zeros. The bytes start with the last bit, and leave out any zeros in front.
pub(super) fn write_bits(bytes: &[u8], length: usize, out: &mut Output) -> Result<(), Rejection> {
    let is_set = |bit: usize| bytes.get(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 == 1);
    let used = (0..bytes.len() * 8).rfind(|bit| is_set(*bit)).map_or(0, |bit| bit + 1);
    out.text(|text| {
        text.extend((0..used.max(length)).rev().map(|bit| if is_set(bit) { '1' } else { '0' }));
        Ok(())
    })
}
