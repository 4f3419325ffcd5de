//! Whether a scalar fits a column: it does when nothing is lost. A value of another kind that
//! spells the same thing fits too, such as the text `"12"` for an `int`.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE, URL_SAFE_NO_PAD};
use chrono::{DateTime, NaiveDate};

use super::column::{Column, Data};
use super::number::{Digits, short_double, with_decimal_point};
use super::time::{Moment, Pattern, Zone};
use crate::infer::{Hold, Seen, Syntax, WIDE_DECIMAL};
use crate::json::write_bare;
use crate::logical::Infinity;
use crate::reader::Scalar;
use crate::spec::Unknown;
use crate::types::Type;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Rules {
    /// What a declared schema does with other fields. `None` when the schema is inferred.
    pub(crate) declared: Option<Unknown>,
    pub(crate) syntax: Syntax,
    pub(crate) zone: Zone,
}

impl Rules {
    #[inline(always)]
    pub(crate) fn xml(self) -> bool {
        self.syntax == Syntax::Xml
    }

    /// Whether the format writes every value as text.
    fn is_all_text(self) -> bool {
        matches!(self.syntax, Syntax::Xml | Syntax::Csv)
    }
}

/// How a value went into its column.
#[derive(PartialEq)]
pub(super) enum Fitted {
    Exactly,
    /// As the nearest number that the column has.
    Rounded,
}

/// Adds a value that is already what its column holds. This is the hot path.
#[inline(always)]
pub(super) fn push_plain(column: &mut Column, value: Scalar<'_>) -> bool {
    match (value, &mut column.data) {
        (Scalar::Text(text), Data::String(strings)) => strings.push(text.as_bytes()),
        (Scalar::Long(value), Data::BigInt(values)) => values.push(value),
        (Scalar::Decimal { unscaled, scale }, Data::Double(values))
            if !column.rule.keeps_spelling =>
        {
            let Some(value) = short_double(unscaled, scale) else { return false };
            values.push(value);
        }
        (Scalar::Bool(value), Data::Boolean(values)) => values.push(value),
        (Scalar::Long(value), Data::Double(values))
            if value.unsigned_abs() <= Seen::LARGEST_EXACT_DOUBLE =>
        {
            values.push(value as f64);
        }
        (Scalar::Double(value), Data::Double(values)) if !column.rule.keeps_spelling => {
            values.push(value);
        }
        (Scalar::Int(value), Data::Int(values)) => values.push(value),
        _ => return false,
    }
    column.count_value();
    true
}

/// Adds any value that fits, but not a null. `scratch` is only a buffer.
pub(super) fn push(
    column: &mut Column,
    value: Scalar<'_>,
    rules: Rules,
    scratch: &mut Vec<u8>,
) -> Option<Fitted> {
    let value = match value {
        // White space counts only in strings, as in XML Schema.
        Scalar::Text(text) if rules.is_all_text() => Scalar::Text(text.trim_ascii()),
        _ => value,
    };
    if rules.is_all_text() && value == Scalar::Text("") {
        column.push_explicit_null();
        return Some(Fitted::Exactly);
    }
    let with_point;
    let value = match (value, column.pattern.as_deref()) {
        (Scalar::Text(text), Some(Pattern::DecimalComma)) => {
            with_point = with_decimal_point(text)?;
            Scalar::Text(&with_point)
        }
        _ => value,
    };
    let mut fitted = Fitted::Exactly;
    let fit = Fit { value, hold: &column.rule.hold, scratch, fitted: &mut fitted };
    let pattern = column.pattern.as_deref();
    match &mut column.data {
        Data::Boolean(values) => values.push(fit.boolean(rules.syntax)?),
        Data::Int(values) => values.push(fit.scaled(0)?.try_into().ok()?),
        Data::BigInt(values) => values.push(fit.scaled(0)?.try_into().ok()?),
        Data::Float(values) => values.push(fit.float()?),
        Data::Double(values) => values.push(fit.double()?),
        &mut Data::Decimal { ref mut values, precision, scale } => {
            let rounds =
                column.rule.is_inferred() && WIDE_DECIMAL == Type::Decimal { precision, scale };
            let unscaled = if rounds { fit.rounded(scale) } else { fit.scaled(scale) };
            let limit = 10_u128.checked_pow(precision.into())?;
            values.push(unscaled.filter(|it| it.unsigned_abs() < limit)?);
        }
        Data::String(strings) => strings.push(fit.text()?.as_bytes()),
        Data::Binary(strings) => strings.push(fit.bytes()?),
        Data::Date(values) => values.push(match value {
            Scalar::Date(days) => days,
            _ if let Some(infinity) = Infinity::of(value) => infinity.days(),
            _ => fit.moment(pattern)?.days()?,
        }),
        Data::Timestamp(values) => values.push(match value {
            Scalar::Timestamp(micros) => micros,
            _ if let Some(infinity) = Infinity::of(value) => infinity.micros(),
            _ => fit.moment(pattern)?.utc_micros(rules.zone)?,
        }),
        Data::TimestampNtz(values) => values.push(match value {
            Scalar::LocalTimestamp(micros) => micros,
            _ if let Some(infinity) = Infinity::of(value) => infinity.micros(),
            _ => fit.moment(pattern)?.local_micros()?,
        }),
        Data::Json(_) | Data::List { .. } | Data::Map { .. } | Data::Struct(_) => return None,
    }
    column.count_value();
    Some(fitted)
}

/// Whether the column's last value, made text, is what JSON had for `value`.
pub(super) fn spells_alike(column: &Column, value: Scalar<'_>, scratch: &mut Vec<u8>) -> bool {
    match (&column.data, value) {
        (Data::String(_), Scalar::Text(_) | Scalar::Date(_))
        | (Data::String(_), Scalar::Timestamp(_) | Scalar::LocalTimestamp(_))
        | (Data::Binary(_), Scalar::Bytes(_)) => true,
        (Data::String(_) | Data::Binary(_), _) | (Data::BigInt(_), Scalar::Number("-0")) => false,
        (Data::Double(_), Scalar::Float(_)) => true,
        (Data::Double(values), _) => {
            scratch.clear();
            write_bare(value, scratch);
            values.last().is_some_and(|it| !it.is_finite() || it.to_string().as_bytes() == scratch)
        }
        (Data::Decimal { scale, .. }, Scalar::Decimal { scale: own, .. }) => *scale == own,
        (Data::Decimal { scale, .. }, _) => *scale == 0,
        _ => true,
    }
}

struct Fit<'a> {
    value: Scalar<'a>,
    hold: &'a Hold,
    scratch: &'a mut Vec<u8>,
    fitted: &'a mut Fitted,
}

impl<'a> Fit<'a> {
    fn spelling(value: Scalar<'a>, scratch: &'a mut Vec<u8>) -> Option<&'a str> {
        if let Scalar::Text(text) | Scalar::Number(text) = value {
            return Some(text);
        }
        scratch.clear();
        write_bare(value, scratch);
        std::str::from_utf8(scratch).ok()
    }

    fn numeral(value: Scalar<'a>, scratch: &'a mut Vec<u8>) -> Option<&'a str> {
        use Scalar::{Decimal, Double, Float, Int, Long, Number, Text};
        match value {
            Int(_) | Long(_) | Float(_) | Double(_) | Decimal { .. } | Number(_) | Text(_) => {
                Self::spelling(value, scratch)
            }
            _ => None,
        }
    }

    fn boolean(self, syntax: Syntax) -> Option<bool> {
        let Scalar::Text(text) = self.value else { return None };
        let words = [["false", "true"], ["0", "1"], ["f", "t"], ["n", "y"], ["no", "yes"]];
        let known = match syntax {
            Syntax::Json | Syntax::Typed => &words[..1],
            Syntax::Xml => &words[..2],
            Syntax::Csv => &words,
        };
        let place = |pair: &[&str; 2]| pair.iter().position(|it| text.eq_ignore_ascii_case(it));
        known.iter().find_map(place).map(|it| it == 1)
    }

    /// The value times ten to the power `scale`, if that is a whole number.
    fn scaled(self, scale: u8) -> Option<i128> {
        let (unscaled, own_scale) = match self.value {
            Scalar::Int(value) => (value.into(), 0),
            Scalar::Long(value) => (value.into(), 0),
            Scalar::Decimal { unscaled, scale: own } if own <= scale => (unscaled, own),
            _ => return Digits::parse(Self::numeral(self.value, self.scratch)?)?.exact(scale),
        };
        10_i128.checked_pow((scale - own_scale).into())?.checked_mul(unscaled)
    }

    /// Like [`scaled`](Self::scaled), to the nearest.
    fn rounded(self, scale: u8) -> Option<i128> {
        let digits = Digits::parse(Self::numeral(self.value, self.scratch)?)?;
        digits.exact(scale).or_else(|| {
            *self.fitted = Fitted::Rounded;
            digits.rounded(scale)
        })
    }

    fn float(self) -> Option<f32> {
        match self.value {
            Scalar::Float(value) => Some(value),
            Scalar::Double(value) if !value.is_finite() => Some(value as f32),
            _ => self.nearest(f32::is_finite),
        }
    }

    fn double(self) -> Option<f64> {
        match self.value {
            Scalar::Float(value) => Some(value.into()),
            Scalar::Double(value) => Some(value),
            Scalar::Int(value) => Some(value.into()),
            _ => self.nearest(f64::is_finite),
        }
    }

    fn nearest<T>(self, is_finite: fn(T) -> bool) -> Option<T>
    where
        T: std::str::FromStr + lexical_core::ToLexical + Copy,
    {
        let text = Self::numeral(self.value, self.scratch)?;
        let value = text.parse().ok()?;
        // Text that parses and has no digits is NaN or an infinity, and means it.
        let Some(digits) = Digits::parse(text) else { return Some(value) };
        if !is_finite(value) {
            return None;
        }
        if *self.hold == Hold::Declared || digits.is_shortest_form_of(value) {
            return Some(value);
        }
        // A whole number may be an id, which is of no use once it is rounded.
        *self.fitted = Fitted::Rounded;
        (*self.hold != Hold::UserMade && text.contains(['.', 'e', 'E'])).then_some(value)
    }

    fn text(self) -> Option<&'a str> {
        match self.value {
            Scalar::Bytes(bytes) => std::str::from_utf8(bytes).ok(),
            _ => Self::spelling(self.value, self.scratch),
        }
    }

    /// Only a declared column takes text for base64.
    fn bytes(self) -> Option<&'a [u8]> {
        match (self.value, self.hold) {
            (Scalar::Bytes(bytes), _) => Some(bytes),
            (Scalar::Text(text), Hold::Declared) => {
                let packed: Vec<u8> = text.bytes().filter(|it| !it.is_ascii_whitespace()).collect();
                let alphabets = [STANDARD, STANDARD_NO_PAD, URL_SAFE, URL_SAFE_NO_PAD];
                *self.scratch = alphabets.iter().find_map(|it| it.decode(&packed).ok())?;
                Some(self.scratch)
            }
            (Scalar::Text(text), _) => Some(text.as_bytes()),
            (_, Hold::Declared | Hold::UserMade) => None,
            _ => Self::spelling(self.value, self.scratch).map(str::as_bytes),
        }
    }

    fn moment(self, pattern: Option<&Pattern>) -> Option<Moment> {
        match (self.value, pattern) {
            (Scalar::Text(text), _) => Moment::parse(text, pattern),
            (Scalar::LocalTimestamp(micros), _) => {
                Some(Moment::Local(DateTime::from_timestamp_micros(micros)?.naive_utc()))
            }
            (Scalar::Date(days), _) => {
                Some(Moment::Local(NaiveDate::from_epoch_days(days)?.into()))
            }
            (_, Some(Pattern::Epoch(_) | Pattern::EpochDays | Pattern::EpochNanos)) => {
                Moment::parse(Self::numeral(self.value, self.scratch)?, pattern)
            }
            _ => None,
        }
    }
}
