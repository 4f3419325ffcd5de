//! A `version` column's value as bytes in the same order. They are a stored format.
//!
//! A value keeps its bytes when its column widens, even to text.

use super::{Position, SourceKind, SourcePosition};
use crate::reader::Scalar;
use crate::{Digits, parse_time, write_bare};

const DAY_MICROS: i64 = 86_400_000_000;

/// Only values of one family can be compared.
#[derive(Clone, Copy)]
enum Family {
    Number = 1,
    Time = 2,
    Text = 3,
}

pub(super) struct ColumnOrder {
    /// A hash of the column's name.
    scope: u32,
    text: Vec<u8>,
}

impl ColumnOrder {
    pub(super) fn new(column: &str) -> Self {
        Self { scope: crc32fast::hash(column.to_lowercase().as_bytes()), text: Vec::new() }
    }

    /// The error says what is wrong with the value.
    pub(super) fn position(&mut self, value: Scalar<'_>) -> Result<SourcePosition, &'static str> {
        let value = match value {
            Scalar::Text(text) if is_numeral(text) => Scalar::Number(text),
            Scalar::Text(text) => parse_time(text).unwrap_or(value),
            _ => value,
        };
        let (family, position) = match value {
            Scalar::Null | Scalar::Text("") => return Err("is null or missing"),
            Scalar::Bool(_) => return Err("is a boolean"),
            Scalar::Text(text) => (Family::Text, Position::new(text.as_bytes())),
            Scalar::Bytes(bytes) => (Family::Text, Position::new(bytes)),
            Scalar::Date(days) => (Family::Time, time(DAY_MICROS.saturating_mul(days.into()))),
            Scalar::Timestamp(micros) | Scalar::LocalTimestamp(micros) => {
                (Family::Time, time(micros))
            }
            _ => {
                self.text.clear();
                write_bare(value, &mut self.text);
                let digits = str::from_utf8(&self.text).ok().and_then(Digits::parse);
                (Family::Number, number(&digits.ok_or("is not a finite number")?))
            }
        };
        Ok(SourcePosition {
            kind: SourceKind::Column,
            scope: self.scope ^ family as u32,
            position: position.ok_or("is longer than 40 bytes")?,
            changed_micros: 0,
        })
    }
}

/// A hexadecimal id such as `12e45` is no number.
fn is_numeral(text: &str) -> bool {
    !text.contains(['e', 'E']) && Digits::parse(text).is_some()
}

fn time(micros: i64) -> Option<Position> {
    Position::new(&(micros ^ i64::MIN).to_be_bytes())
}

/// Its sign, the place of its first digit, and its digits, two to a byte.
fn number(digits: &Digits<'_>) -> Option<Position> {
    if digits.precision() == 0 {
        return Position::new(&[2]);
    }
    let mut bytes = [0; Position::MAX_BYTES];
    let magnitude = i16::try_from(digits.exponent + digits.precision()).ok()?;
    bytes[1..3].copy_from_slice(&(magnitude ^ i16::MIN).to_be_bytes());
    for (index, digit) in digits.digits().enumerate() {
        *bytes.get_mut(3 + index / 2)? |= (digit - b'0') << if index % 2 == 0 { 4 } else { 0 };
    }
    if digits.is_negative {
        bytes = bytes.map(|it| !it);
    }
    bytes[0] = if digits.is_negative { 1 } else { 3 };
    Position::new(&bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reader::Scalar::{Date, Decimal, Double, Int, Long, Text, Timestamp};

    fn position(value: Scalar<'_>) -> SourcePosition {
        ColumnOrder::new("v").position(value).unwrap()
    }

    #[test]
    fn the_values_of_a_family_ascend() {
        let numbers = [
            Double(-1e300),
            Long(-10),
            Text("-9.5"),
            Int(-9),
            Long(0),
            Double(1e-9),
            Decimal { unscaled: 150, scale: 2 },
            Text("9"),
            Text("010"),
            Long(i64::MAX - 1),
            Long(i64::MAX),
        ];
        let times = [
            Timestamp(-1),
            Date(0),
            Text("2026-03-01T12:00:00+05:00"),
            Text("2026-03-01T08:00:00Z"),
            Text("2026-03-01 08:00:00.5"),
            Text("2026-03-02"),
        ];
        for family in [&numbers[..], &times, &[Text("A"), Text("a"), Text("ab"), Text("b")]] {
            for pair in family.windows(2) {
                let (less, more) = (position(pair[0]), position(pair[1]));
                assert!(less.scope == more.scope && less.position < more.position, "{pair:?}");
            }
        }
        assert_ne!(position(Long(1)).scope, position(Date(1)).scope);
    }

    #[test]
    fn a_number_keeps_its_golden_bytes_in_any_column() {
        let golden = Position::new(&[3, 0x80, 3, 0x12]).unwrap();
        for form in [Int(120), Double(120.0), Decimal { unscaled: 12000, scale: 2 }, Text("120")] {
            assert_eq!(position(form).position, golden);
        }
    }

    #[test]
    fn a_value_with_no_order_is_refused() {
        let long = "x".repeat(41);
        for value in [Scalar::Null, Scalar::Bool(true), Double(f64::NAN), Text(&long)] {
            assert!(ColumnOrder::new("v").position(value).is_err(), "{value:?}");
        }
    }
}
