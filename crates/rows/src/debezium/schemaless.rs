//! Events with no schema, in which a date is a bare number and a decimal may be base64.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_core::Notices;
use indexmap::IndexSet;
use num_bigint::BigInt;
use serde::Deserialize;

use crate::reader::{Kind, Read, Reader, Scalar, each_field};
use crate::tape::Tape;
use crate::types::Type;

/// How many rows of a batch are looked at.
const SAMPLED_ROWS: usize = 50;
const MAX_NAMES: usize = 10;
/// As milliseconds these would be past the year 9999, and as nanoseconds before 1979.
const ONLY_MICROS: std::ops::Range<u64> = 253_402_300_800_000..253_402_300_800_000_000;
/// The years 2001 to 2096, in days, and in milliseconds.
const LIKELY_DAYS: std::ops::Range<i64> = 11_400..46_000;
const LIKELY_MILLIS: std::ops::Range<i64> = 1_000_000_000_000..4_000_000_000_000;
/// Of the base64 of a decimal that has its own scale.
const MAX_DECIMAL_BYTES: usize = 64;

/// What a value means in a declared column with no `pattern`, where it can mean only one thing.
pub(crate) fn as_declared<'a>(value: Scalar<'a>, kind: &Type) -> Scalar<'a> {
    let Scalar::Long(number) = value else { return value };
    let is_micros = ONLY_MICROS.contains(&number.unsigned_abs());
    match kind {
        Type::Date => number.try_into().map_or(value, Scalar::Date),
        Type::Timestamp if is_micros => Scalar::Timestamp(number),
        Type::TimestampNtz if is_micros => Scalar::LocalTimestamp(number),
        _ => value,
    }
}

/// Passes a value, and adds what it means in such a column to a tape.
pub(crate) fn copy_as_declared(reader: &mut impl Reader, kind: &Type, out: &mut Tape) -> Read {
    match reader.peek()? {
        Kind::Scalar => out.scalar(as_declared(reader.scalar()?, kind)),
        Kind::Object if kind.is_number() => {
            let start = reader.place();
            let Some(digits) = scaled_decimal(reader)? else {
                reader.seek(start);
                return out.copy_from(reader);
            };
            out.scalar(Scalar::Number(&digits));
        }
        _ => out.copy_from(reader)?,
    }
    Ok(())
}

/// The same for a column that is inferred. JSON has no number for these floats, and a column of
/// text spells each as it came.
pub(crate) fn copy_undeclared(out: &mut Tape, reader: &mut impl Reader) -> Read {
    if reader.peek()? != Kind::Scalar {
        return out.copy_from(reader);
    }
    out.scalar(match reader.scalar()? {
        Scalar::Text("NaN") => Scalar::Double(f64::NAN),
        Scalar::Text("Infinity") => Scalar::Double(f64::INFINITY),
        Scalar::Text("-Infinity") => Scalar::Double(f64::NEG_INFINITY),
        value => value,
    });
    Ok(())
}

/// Passes a value, and spells it if it is a decimal that brings its scale.
fn scaled_decimal(reader: &mut impl Reader) -> Read<Option<String>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Scaled {
        scale: i32,
        value: String,
    }
    let mut json = Vec::new();
    reader.copy_json(&mut json)?;
    let scaled = serde_json::from_slice::<Scaled>(&json).ok();
    Ok(scaled.filter(|it| it.value.len() <= MAX_DECIMAL_BYTES).and_then(
        |Scaled { scale, value }| {
            let unscaled = BigInt::from_signed_bytes_be(&BASE64_STANDARD.decode(value).ok()?);
            Some(format!("{unscaled}e{}", -i64::from(scale)))
        },
    ))
}

/// The fields whose values look as if their meaning was lost.
#[derive(Default)]
pub(crate) struct Hints {
    rows: usize,
    decimals: IndexSet<String>,
    times: IndexSet<String>,
}

impl Hints {
    /// Looks at the row at `at`, if it is among the first.
    pub(crate) fn look(&mut self, tape: &Tape, at: usize) -> Read {
        self.rows += 1;
        if self.rows > SAMPLED_ROWS {
            return Ok(());
        }
        each_field(&mut tape.reader_at(at), |reader| {
            let name = reader.key()?.0.to_owned();
            let (is_decimal, is_time) = match reader.peek()? {
                Kind::Object => (scaled_decimal(reader)?.is_some(), false),
                Kind::Array => return reader.skip(),
                Kind::Null | Kind::Scalar => match reader.scalar()? {
                    Scalar::Text(text) => (is_like_decimal(text), false),
                    Scalar::Long(number) => (false, is_like_time(&name, number)),
                    _ => return Ok(()),
                },
            };
            if is_decimal {
                self.decimals.insert(name);
            } else if is_time {
                self.times.insert(name);
            }
            Ok(())
        })
    }

    /// A declared schema has columns that say what a number is.
    pub(crate) fn give(&self, notices: &Notices, is_declared: bool) {
        let listed = |names: &IndexSet<String>| {
            Vec::from_iter(names.iter().take(MAX_NAMES).map(|it| format!("`{it}`"))).join(", ")
        };
        if !self.decimals.is_empty() {
            let message = format!(
                "{} may be decimals in base64, which cannot be read without their schema; set \
                 `schemas.enable=true` on Debezium's converter, or `decimal.handling.mode=string`",
                listed(&self.decimals)
            );
            notices.raise("debezium_decimals", message);
        }
        if !(self.times.is_empty() || is_declared) {
            let message = format!(
                "{} may be dates or times, which stay numbers without their schema; set \
                 `schemas.enable=true` on Debezium's converter, or declare a `schema`",
                listed(&self.times)
            );
            notices.raise("debezium_times", message);
        }
    }
}

fn is_like_decimal(text: &str) -> bool {
    text.len() <= 16 && text.ends_with('=') && BASE64_STANDARD.decode(text).is_ok()
}

fn is_like_time(name: &str, number: i64) -> bool {
    let name = name.to_lowercase();
    let has = |words: &[&str]| words.iter().any(|it| name.contains(it));
    let is_instant = LIKELY_MILLIS.contains(&number) || LIKELY_MILLIS.contains(&(number / 1000));
    (name.ends_with("_on") || has(&["date", "day"])) && LIKELY_DAYS.contains(&number)
        || (name.ends_with("at") || has(&["date", "time", "_ts"])) && is_instant
}
