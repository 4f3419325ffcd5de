//! Logical types: what a number or some bytes stand for.
//!
//! A value that cannot mean what its type says, such as the 25th hour, is passed on as the plain
//! number or bytes. Its column then widens, or its message is rejected, as for any other.

mod connect;
mod infinity;
#[cfg(test)]
mod tests;

use std::fmt::Write;

use forebay_core::Rejection;
use num_bigint::BigInt;

pub use self::connect::{ConnectType, TextMeaning};
pub use self::infinity::Infinity;
use crate::avro::Cursor;
use crate::output::Output;
use crate::reader::{Kind, Scalar};
use crate::types::{Field, Type};

const MAX_COLUMN_DIGITS: usize = 38;
/// Printing a number takes time by the square of its length.
const MAX_DECIMAL_BYTES: usize = 1024;
const MAX_SCALE: usize = 2048;
const DURATION_PARTS: [&str; 3] = ["months", "days", "milliseconds"];

/// `digits` are those of a second's fraction.
#[derive(Debug, Clone, Copy)]
pub enum NumberMeaning {
    Int,
    Long,
    Date,
    Time {
        digits: u32,
    },
    Timestamp {
        digits: u32,
        is_local: bool,
    },
    DateOrInfinity,
    TimestampOrInfinity {
        digits: u32,
        is_local: bool,
    },
    /// A database's time of day, which may be 24:00:00, and in MySQL also later or negative.
    TimeSpan {
        digits: u32,
    },
    Duration {
        digits: u32,
    },
}

impl NumberMeaning {
    pub fn is_int(self) -> bool {
        matches!(
            self,
            Self::Int
                | Self::Date
                | Self::DateOrInfinity
                | Self::Time { digits: 3 }
                | Self::TimeSpan { digits: 3 }
        )
    }

    pub fn column_type(self) -> Type {
        match self {
            Self::Int => Type::Int,
            Self::Long => Type::BigInt,
            Self::Date | Self::DateOrInfinity => Type::Date,
            Self::Time { .. } | Self::TimeSpan { .. } | Self::Duration { .. } => Type::String,
            Self::Timestamp { is_local, .. } | Self::TimestampOrInfinity { is_local, .. } => {
                if is_local {
                    Type::TimestampNtz
                } else {
                    Type::Timestamp
                }
            }
        }
    }

    #[inline]
    pub fn write(self, number: i64, out: &mut Output) -> Result<(), Rejection> {
        let int = || {
            i32::try_from(number)
                .map_err(|_| Rejection::new(format!("{number} is too large for an int")))
        };
        let finite_timestamp = |digits, is_local| {
            let micros = match digits {
                3 => number.checked_mul(1000),
                6 => Some(number),
                _ => Some(number.div_euclid(1000)),
            };
            micros.map_or(Scalar::Long(number), |micros| timestamp(micros, is_local))
        };
        out.scalar(match self {
            Self::Int => Scalar::Int(int()?),
            Self::Long => Scalar::Long(number),
            Self::Date => Scalar::Date(int()?),
            Self::DateOrInfinity => {
                Scalar::Date(connect::infinite_days(number).map_or(int()?, Infinity::days))
            }
            Self::Time { digits } if !(0..86_400 * 10i64.pow(digits)).contains(&number) => {
                Scalar::Long(number)
            }
            Self::Time { digits } | Self::TimeSpan { digits } => {
                return write_time(number, digits, out);
            }
            Self::Duration { digits } => return connect::write_duration(number, digits, out),
            Self::Timestamp { digits, is_local } => finite_timestamp(digits, is_local),
            Self::TimestampOrInfinity { digits, is_local } => {
                match connect::infinite_ticks(number) {
                    Some(infinity) => timestamp(infinity.micros(), is_local),
                    None => finite_timestamp(digits, is_local),
                }
            }
        })
    }
}

fn timestamp(micros: i64, is_local: bool) -> Scalar<'static> {
    if is_local { Scalar::LocalTimestamp(micros) } else { Scalar::Timestamp(micros) }
}

fn write_time(ticks: i64, digits: u32, out: &mut Output) -> Result<(), Rejection> {
    let (sign, ticks) = (if ticks < 0 { "-" } else { "" }, ticks.unsigned_abs());
    let (seconds, fraction) = (ticks / 10u64.pow(digits), ticks % 10u64.pow(digits));
    let (hour, minute, second) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    let width = digits as usize;
    out.text(|text| write!(text, "{sign}{hour:02}:{minute:02}:{second:02}.{fraction:0width$}"))
}

#[derive(Debug, Clone, Copy)]
pub enum BytesMeaning {
    Plain,
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// Has a scale or more digits than a decimal column can.
    WideDecimal {
        scale: i64,
    },
    /// Each value has its own scale.
    BigDecimal,
    Uuid,
    Duration,
    /// Has at least this many.
    Bits {
        length: usize,
    },
}

impl BytesMeaning {
    pub fn decimal(precision: usize, scale: usize) -> Self {
        if precision.max(scale) <= MAX_COLUMN_DIGITS {
            Self::Decimal { precision: precision as u8, scale: scale as u8 }
        } else {
            Self::WideDecimal { scale: scale.try_into().unwrap_or(i64::MAX) }
        }
    }

    pub fn column_type(self) -> Type {
        match self {
            Self::Plain => Type::Binary,
            Self::Decimal { precision, scale } => Type::Decimal { precision, scale },
            Self::WideDecimal { .. } | Self::BigDecimal | Self::Uuid | Self::Bits { .. } => {
                Type::String
            }
            Self::Duration => {
                Type::Struct(DURATION_PARTS.map(|part| Field::new(part, Type::BigInt)).into())
            }
        }
    }

    pub fn write(self, bytes: &[u8], out: &mut Output) -> Result<(), Rejection> {
        match self {
            Self::Decimal { scale, .. } => match small_integer(bytes) {
                Some(unscaled) => out.scalar(Scalar::Decimal { unscaled, scale }),
                None => write_wide_decimal(bytes, scale.into(), out),
            },
            Self::WideDecimal { scale } => write_wide_decimal(bytes, scale, out),
            Self::Bits { length } => connect::write_bits(bytes, length, out),
            Self::BigDecimal => {
                let mut inner = Cursor::new(bytes);
                write_wide_decimal(inner.bytes()?, inner.long()?, out)
            }
            Self::Uuid if bytes.len() == 16 => out.text(|text| {
                bytes.iter().enumerate().try_for_each(|(at, byte)| {
                    let dash = if matches!(at, 4 | 6 | 8 | 10) { "-" } else { "" };
                    write!(text, "{dash}{byte:02x}")
                })
            }),
            Self::Duration => out.nested(Kind::Object, |out| {
                DURATION_PARTS.iter().zip(bytes.as_chunks().0).try_for_each(|(part, count)| {
                    out.key(part)?;
                    out.scalar(Scalar::Long(u32::from_le_bytes(*count).into()))
                })
            }),
            Self::Plain | Self::Uuid => out.scalar(Scalar::Bytes(bytes)),
        }
    }
}

/// Reads big-endian two's complement, if it fits.
fn small_integer(bytes: &[u8]) -> Option<i128> {
    let sign = if bytes.first().is_some_and(|first| *first >= 0x80) { -1 } else { 0 };
    bytes.iter().try_fold(sign, |value: i128, byte| {
        (value >> 119 == sign).then(|| value << 8 | i128::from(*byte))
    })
}

fn write_wide_decimal(unscaled: &[u8], scale: i64, out: &mut Output) -> Result<(), Rejection> {
    if unscaled.len() > MAX_DECIMAL_BYTES || scale.unsigned_abs() > MAX_SCALE as u64 {
        return Err(Rejection::new("a decimal has more than two thousand digits"));
    }
    let printed = BigInt::from_signed_bytes_be(unscaled).to_string();
    let (sign, digits) = printed.split_at(usize::from(printed.starts_with('-')));
    let places = scale.unsigned_abs() as usize;
    out.text(|text| {
        if scale <= 0 {
            let places = if printed == "0" { 0 } else { places };
            return write!(text, "{printed}{:0<places$}", "");
        }
        let (whole, fraction) = digits.split_at(digits.len().saturating_sub(places));
        write!(text, "{sign}{whole:0>1}.{fraction:0>places$}")
    })
}
