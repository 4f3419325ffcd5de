//! Whether a scalar fits a column: it does when nothing is lost.
//!
//! A declared column also takes a value of another kind that spells the same thing, such as the
//! text `"12"` for an `int`. An inferred one does not, since nobody has said that they are the same.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE, URL_SAFE_NO_PAD};
use chrono::DateTime;

use super::column::{Column, Data};
use super::number::{Digits, short_double};
use super::time::{Moment, Pattern, Zone};
use crate::json::write_bare;
use crate::reader::Scalar;
use crate::spec::Unknown;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Rules {
    /// What a declared schema does with other fields. `None` when the schema is inferred.
    pub(crate) declared: Option<Unknown>,
    /// A repeated key is a repeated element, and an element may be its text.
    pub(crate) xml: bool,
    pub(crate) zone: Zone,
}

/// Adds a value that is already what its column holds. This is the hot path.
#[inline(always)]
pub(super) fn push_plain(column: &mut Column, value: Scalar<'_>) -> bool {
    match (value, &mut column.data) {
        (Scalar::Text(text), Data::String(strings)) => strings.push(text.as_bytes()),
        (Scalar::Long(value), Data::BigInt(values)) => values.push(value),
        (Scalar::Decimal { unscaled, scale }, Data::Double(values)) => {
            let Some(value) = short_double(unscaled, scale) else { return false };
            values.push(value);
        }
        (Scalar::Bool(value), Data::Boolean(values)) => values.push(value),
        (Scalar::Double(value), Data::Double(values)) => values.push(value),
        (Scalar::Int(value), Data::Int(values)) => values.push(value),
        _ => return false,
    }
    column.count_value();
    true
}

/// Adds any value that fits. `scratch` is only a buffer.
#[inline(never)]
pub(super) fn push(
    column: &mut Column,
    value: Scalar<'_>,
    rules: Rules,
    scratch: &mut Vec<u8>,
) -> Option<()> {
    let value = match value {
        // XML Schema ignores white space around everything but strings.
        Scalar::Text(text) if rules.xml => Scalar::Text(text.trim_ascii()),
        _ => value,
    };
    if value == Scalar::Null || (rules.xml && value == Scalar::Text("")) {
        column.push_null();
        return Some(());
    }
    let fit = Fit { value, declared: rules.declared.is_some(), scratch };
    let pattern = column.pattern.as_deref();
    match &mut column.data {
        Data::Boolean(values) => values.push(fit.boolean(rules.xml)?),
        Data::Int(values) => values.push(fit.scaled(0)?.try_into().ok()?),
        Data::BigInt(values) => values.push(fit.scaled(0)?.try_into().ok()?),
        Data::Float(values) => values.push(fit.float()?),
        Data::Double(values) => values.push(fit.double()?),
        Data::Decimal { values, precision, scale } => {
            let limit = 10_u128.checked_pow((*precision).into())?;
            values.push(fit.scaled(*scale).filter(|it| it.unsigned_abs() < limit)?);
        }
        Data::String(strings) => strings.push(fit.text()?.as_bytes()),
        Data::Binary(strings) => strings.push(fit.bytes()?),
        Data::Date(values) => values.push(match value {
            Scalar::Date(days) => days,
            _ => fit.moment(pattern)?.days()?,
        }),
        Data::Timestamp(values) => values.push(match value {
            Scalar::Timestamp(micros) => micros,
            Scalar::LocalTimestamp(_) if !fit.declared => return None,
            _ => fit.moment(pattern)?.utc_micros(rules.zone)?,
        }),
        Data::TimestampNtz(values) => values.push(match value {
            Scalar::LocalTimestamp(micros) => micros,
            _ => fit.moment(pattern)?.local_micros()?,
        }),
        Data::Json(_) | Data::List { .. } | Data::Map { .. } | Data::Struct(_) => return None,
    }
    column.count_value();
    Some(())
}

struct Fit<'a> {
    value: Scalar<'a>,
    declared: bool,
    scratch: &'a mut Vec<u8>,
}

impl<'a> Fit<'a> {
    fn spelling(self) -> Option<&'a str> {
        if let Scalar::Text(text) | Scalar::Number(text) = self.value {
            return Some(text);
        }
        self.scratch.clear();
        write_bare(self.value, self.scratch);
        std::str::from_utf8(self.scratch).ok()
    }

    fn numeral(self) -> Option<&'a str> {
        use Scalar::{Decimal, Double, Float, Int, Long, Number, Text};
        match self.value {
            Int(_) | Long(_) | Float(_) | Double(_) | Decimal { .. } | Number(_) => self.spelling(),
            Text(text) if self.declared => Some(text),
            _ => None,
        }
    }

    fn boolean(self, xml: bool) -> Option<bool> {
        match self.value {
            Scalar::Text(text @ ("0" | "1")) if xml => Some(text == "1"),
            Scalar::Text(text) if self.declared => [false, true]
                .into_iter()
                .find(|it| text.eq_ignore_ascii_case(if *it { "true" } else { "false" })),
            _ => None,
        }
    }

    /// The value times ten to the power `scale`, if that is a whole number.
    fn scaled(self, scale: u8) -> Option<i128> {
        let (unscaled, own_scale) = match self.value {
            Scalar::Int(value) => (value.into(), 0),
            Scalar::Long(value) => (value.into(), 0),
            Scalar::Decimal { unscaled, scale: own } if own <= scale => (unscaled, own),
            _ => return Digits::parse(self.numeral()?)?.exact(scale),
        };
        10_i128.checked_pow((scale - own_scale).into())?.checked_mul(unscaled)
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
            Scalar::Long(value) if value.unsigned_abs() <= 1 << 53 => Some(value as f64),
            _ => self.nearest(f64::is_finite),
        }
    }

    fn nearest<T>(self, is_finite: fn(T) -> bool) -> Option<T>
    where
        T: std::str::FromStr + lexical_core::ToLexical,
    {
        let declared = self.declared;
        let text = self.numeral()?;
        let value = text.parse().ok()?;
        // Text that parses and has no digits is NaN or an infinity, and means it.
        let Some(digits) = Digits::parse(text) else { return Some(value) };
        (is_finite(value) && (declared || digits.is_shortest_form_of(value))).then_some(value)
    }

    fn text(self) -> Option<&'a str> {
        match self.value {
            _ if !self.declared => None,
            Scalar::Bytes(bytes) => std::str::from_utf8(bytes).ok(),
            _ => self.spelling(),
        }
    }

    fn bytes(self) -> Option<&'a [u8]> {
        match self.value {
            Scalar::Bytes(bytes) => Some(bytes),
            Scalar::Text(text) if self.declared => {
                let packed: Vec<u8> = text.bytes().filter(|it| !it.is_ascii_whitespace()).collect();
                let alphabets = [STANDARD, STANDARD_NO_PAD, URL_SAFE, URL_SAFE_NO_PAD];
                *self.scratch = alphabets.iter().find_map(|it| it.decode(&packed).ok())?;
                Some(self.scratch)
            }
            _ => None,
        }
    }

    fn moment(self, pattern: Option<&Pattern>) -> Option<Moment> {
        match (self.value, pattern) {
            (Scalar::Text(text), _) => Moment::parse(text, pattern),
            (Scalar::LocalTimestamp(micros), _) => {
                Some(Moment::Local(DateTime::from_timestamp_micros(micros)?.naive_utc()))
            }
            (_, Some(Pattern::Epoch(_))) => Moment::parse(self.numeral()?, pattern),
            _ => None,
        }
    }
}
