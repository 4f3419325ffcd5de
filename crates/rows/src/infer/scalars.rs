//! The types of single values, and the narrowest type that holds two of them.

use serde::{Deserialize, Serialize};

use super::shape::is_default;
use super::{Form, Shape};
use crate::limits::YOUNG_VALUES;
use crate::reader::Scalar;
use crate::table::Digits;
use crate::types::Type;

const MAX_DIGITS: u8 = 38;
const WIDE_SCALE: u8 = 18;
/// For fractions beside whole numbers that no double holds. Its 20 whole digits take any 64 bits.
pub(crate) const WIDE_DECIMAL: Type = Type::Decimal { precision: MAX_DIGITS, scale: WIDE_SCALE };
const WIDE_INTEGER: Type = Type::Decimal { precision: MAX_DIGITS, scale: 0 };

/// What senders write for "no value". Case and surrounding spaces are ignored.
const PLACEHOLDERS: [&str; 10] =
    ["", "-", "--", "?", "n/a", "na", "nan", "none", "null", "unknown"];

/// What a column's values have shown, beyond their type.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Seen {
    /// How many there were. Counting stops once the column is established.
    pub(crate) values: u64,
    /// A whole number was too large for a double to hold exactly.
    #[serde(rename = "large", skip_serializing_if = "is_default")]
    pub(crate) has_large: bool,
    /// A number was too large for [`WIDE_DECIMAL`].
    #[serde(rename = "huge", skip_serializing_if = "is_default")]
    pub(crate) has_huge: bool,
    /// It is one text that spells a fraction, which a column that must stay a number takes as that.
    #[serde(skip)]
    pub(crate) is_fraction_text: bool,
}

impl Seen {
    pub(crate) const LARGEST_EXACT_DOUBLE: u64 = 1 << 53;
    pub(crate) const LEAST_HUGE: u128 = 10_u128.pow((MAX_DIGITS - WIDE_SCALE) as u32);

    pub(crate) fn values(values: u64) -> Self {
        Self { values: values.min(YOUNG_VALUES), ..Self::default() }
    }

    /// Of so many values of this type. `largest` is the whole part of the greatest magnitude.
    pub fn new(kind: &Type, values: u64, largest: u128) -> Self {
        Self {
            has_large: *kind == Type::BigInt && largest > Self::LARGEST_EXACT_DOUBLE.into(),
            has_huge: *kind != Type::BigInt && kind.is_number() && largest >= Self::LEAST_HUGE,
            ..Self::values(values)
        }
    }

    /// Whether `other` knows of numbers as large as this does.
    pub fn has_extremes_of(self, other: Self) -> bool {
        (self.has_large, self.has_huge) == (other.has_large, other.has_huge)
    }

    /// With what other values have shown.
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { values: (self.values + other.values).min(YOUNG_VALUES), ..self.or(other) }
    }

    /// With another account of the same values.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        Self {
            values: self.values.max(other.values),
            has_large: self.has_large || other.has_large,
            has_huge: self.has_huge || other.has_huge,
            is_fraction_text: false,
        }
    }
}

/// How a format's values are to be taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Syntax {
    #[default]
    Json,
    /// All is text. A repeated key is a repeated element, and an element may be its text.
    Xml,
    /// All is text, and no key repeats.
    Csv,
    /// The writer has given each value its type.
    Typed,
}

impl Syntax {
    pub(crate) fn is_placeholder(self, text: &str) -> bool {
        let text = text.trim_ascii();
        match self {
            Self::Xml | Self::Csv => text.is_empty(),
            _ => PLACEHOLDERS.iter().any(|it| it.eq_ignore_ascii_case(text)),
        }
    }

    pub(crate) fn shape_of(self, value: Scalar<'_>) -> Shape {
        match self.type_of(value) {
            Some((kind, seen)) => Shape { form: Form::Scalar(kind), seen, ..Shape::default() },
            None if value == Scalar::Null => Shape::default(),
            None => Shape { form: Form::Placeholders, ..Shape::default() },
        }
    }

    /// `None` for null and for a placeholder.
    pub(crate) fn type_of(self, value: Scalar<'_>) -> Option<(Type, Seen)> {
        let (kind, largest) = match value {
            Scalar::Null => return None,
            Scalar::Text(text) if self.is_placeholder(text) => return None,
            Scalar::Text(text) => {
                let is_fraction_text = is_plain_numeral(text) && text.contains('.');
                return Some((Type::String, Seen { is_fraction_text, ..Seen::values(1) }));
            }
            Scalar::Bool(_) => (Type::Boolean, 0),
            Scalar::Int(_) => (Type::Int, 0),
            Scalar::Long(value) => (Type::BigInt, value.unsigned_abs().into()),
            Scalar::Float(value) => (Type::Float, magnitude(value.into())),
            Scalar::Double(value) => (Type::Double, magnitude(value)),
            Scalar::Decimal { unscaled, scale } if self == Self::Typed => {
                let digits = unscaled.unsigned_abs().checked_ilog10().unwrap_or(0) as u8 + 1;
                let whole = unscaled.unsigned_abs() / 10_u128.pow(scale.into());
                let kind = Type::Decimal { precision: digits.max(scale), scale };
                (if digits > MAX_DIGITS { Type::String } else { kind }, whole)
            }
            Scalar::Decimal { .. } => (Type::Double, 0),
            Scalar::Number(text) => numeral_type(text),
            Scalar::Bytes(_) => (Type::Binary, 0),
            Scalar::Date(_) => (Type::Date, 0),
            Scalar::Timestamp(_) => (Type::Timestamp, 0),
            Scalar::LocalTimestamp(_) => (Type::TimestampNtz, 0),
        };
        let seen = Seen::new(&kind, 1, largest);
        Some((kind, seen))
    }

    /// Whether inference from this format can have given a column this type.
    pub(crate) fn can_infer(self, kind: &Type) -> bool {
        match self {
            Self::Typed => true,
            _ if matches!(kind, Type::String | Type::Json) => true,
            Self::Xml | Self::Csv => false,
            Self::Json => [Type::Boolean, Type::BigInt, Type::Double, WIDE_INTEGER, WIDE_DECIMAL]
                .contains(kind),
        }
    }
}

/// Whether a text is a number as nearly everyone writes it. `00501`, `+49` and `1e3` may be ids.
pub(crate) fn is_plain_numeral(text: &str) -> bool {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit());
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    is_digits(whole) && is_digits(fraction) && (whole == "0" || !whole.starts_with('0'))
}

/// NaN counts as huge, since no decimal holds it.
fn magnitude(value: f64) -> u128 {
    if value.is_nan() { u128::MAX } else { value.abs() as u128 }
}

/// A number that no numeric type holds is kept as text.
fn numeral_type(text: &str) -> (Type, u128) {
    if text.contains(['.', 'e', 'E']) {
        let value = text.parse().ok().filter(|it: &f64| it.is_finite());
        return value.map_or((Type::String, 0), |it| (Type::Double, magnitude(it)));
    }
    let whole = Digits::parse(text).and_then(|digits| digits.exact(0));
    match whole.filter(|it| it.unsigned_abs() < 10_u128.pow(MAX_DIGITS.into())) {
        Some(whole) if i64::try_from(whole).is_ok() => (Type::BigInt, whole.unsigned_abs()),
        Some(whole) => (WIDE_INTEGER, whole.unsigned_abs()),
        None => (Type::String, 0),
    }
}

/// How many digits an exact type has before and after the point.
fn exact_digits(kind: &Type) -> Option<(u8, u8)> {
    match *kind {
        Type::Int => Some((10, 0)),
        Type::BigInt => Some((19, 0)),
        Type::Decimal { precision, scale } => Some((precision - scale, scale)),
        _ => None,
    }
}

fn is_float(kind: &Type) -> bool {
    matches!(kind, Type::Float | Type::Double)
}

/// The narrowest type for the values of two types that have no parts. `seen` is of them all.
pub(crate) fn wider(a: &Type, b: &Type, seen: Seen) -> Type {
    match (a, b) {
        _ if a == b => a.clone(),
        (Type::Json, _) | (_, Type::Json) => Type::Json,
        (Type::Binary, _) | (_, Type::Binary) => Type::Binary,
        _ if a.is_number() && b.is_number() => wider_number(a, b, seen).unwrap_or(Type::String),
        _ => Type::String,
    }
}

fn wider_number(a: &Type, b: &Type, seen: Seen) -> Option<Type> {
    let has_decimal = [a, b].iter().any(|it| matches!(it, Type::Decimal { .. }));
    let [(a_whole, a_scale), (b_whole, b_scale)] =
        [a, b].map(|it| exact_digits(it).unwrap_or((0, 0)));
    let (whole, scale) = (a_whole.max(b_whole), a_scale.max(b_scale));
    match (is_float(a) || is_float(b), has_decimal) {
        (false, false) => Some(Type::BigInt),
        (false, true) if whole + scale <= MAX_DIGITS => {
            Some(Type::Decimal { precision: whole + scale, scale })
        }
        (true, false) if !seen.has_large => Some(Type::Double),
        _ => (!seen.has_huge && scale <= WIDE_SCALE).then_some(WIDE_DECIMAL),
    }
}

/// How much a change of type means to those who read the column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    /// To a wider number.
    Number,
    /// From a float to a decimal.
    Exactness,
    /// To another kind of single value.
    Scalar,
    /// To or from a list, a map, a struct or `json`.
    Nesting,
}

impl Change {
    pub(crate) fn between(from: &Type, to: &Type) -> Self {
        match to {
            Type::Decimal { .. } if is_float(from) => Self::Exactness,
            _ if from.is_number() && to.is_number() => Self::Number,
            Type::Json | Type::Array(_) | Type::Map(_) | Type::Struct(_) => Self::Nesting,
            _ => Self::Scalar,
        }
    }
}
