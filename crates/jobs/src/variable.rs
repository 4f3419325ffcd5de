//! Typed variables. A value stays the text that it was given as, so a number keeps its digits.

use std::cmp::Ordering;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};
use derive_more::Display;
use forebay_core::settings::SettingError;
use indexmap::IndexMap;
use serde::{Deserialize, Deserializer};

/// Well within what an environment variable may hold.
const MAX_VALUE_BYTES: usize = 32 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    #[display("text")]
    Text,
    #[display("numeric")]
    Numeric,
    #[display("a datetime")]
    Datetime,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Variable {
    pub(crate) kind: Kind,
    pub(crate) text: String,
}

pub(crate) type Variables = IndexMap<String, Variable>;

/// A string or a number in a config or job file.
#[derive(Debug, Clone)]
pub struct Literal(pub(crate) String);

impl From<String> for Literal {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl<'de> Deserialize<'de> for Literal {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let refuse = |why| Err(serde::de::Error::custom(why));
        match serde_json::Value::deserialize(input)? {
            serde_json::Value::String(text) => Ok(Self(text)),
            serde_json::Value::Number(number) if number.is_f64() => {
                // TOML has read it as a double, which is sure of 15 digits and no more.
                let text = number.to_string();
                match Number::parse(&text).filter(|number| number.digits.len() <= 15) {
                    Some(_) => Ok(Self(text)),
                    None => refuse("this number may lose digits; write it in quotes"),
                }
            }
            serde_json::Value::Number(number) => Ok(Self(number.to_string())),
            _ => refuse("write a string or a number here"),
        }
    }
}

impl Kind {
    /// The error says what was expected, and does not quote the value.
    pub(crate) fn check(self, text: &str) -> Result<Variable, String> {
        let problem = match self {
            _ if text.len() > MAX_VALUE_BYTES => "it is longer than 32 KiB",
            _ if text.contains('\0') => "it holds a NUL character",
            Self::Numeric if Number::parse(text).is_none() => "write a number such as 42 or -1.5",
            Self::Datetime if instant(text).is_none() => {
                "write it like 2026-03-01, 2026-03-01 12:00:00 or 2026-03-01T12:00:00Z"
            }
            _ => return Ok(Variable { kind: self, text: text.to_owned() }),
        };
        Err(format!("is {self}, and its value does not fit: {problem}"))
    }

    /// Like [`check`](Self::check), for a value that a config or job file gives to `name`.
    pub(crate) fn check_setting(self, name: &str, text: &str) -> Result<Variable, SettingError> {
        self.check(text).map_err(|why| SettingError::new(format!("`{name}` {why}")))
    }
}

impl Variable {
    /// Compares by value with another of its kind.
    pub(crate) fn compare(&self, other: &Self) -> Ordering {
        match (self.kind, Number::parse(&self.text), Number::parse(&other.text)) {
            (Kind::Numeric, Some(left), Some(right)) => left.compare(&right),
            (Kind::Datetime, ..) => instant(&self.text).cmp(&instant(&other.text)),
            _ => self.text.cmp(&other.text),
        }
    }
}

/// A name that can follow `FOREBAY_VAR_` and stand inside `${…}`.
pub(crate) fn check_name(name: &str) -> Result<(), SettingError> {
    if !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_') {
        return Ok(());
    }
    Err(SettingError::new("a variable cannot have such a name").help("use letters, digits and `_`"))
}

pub(crate) fn undeclared(name: &str, declared: &Variables) -> SettingError {
    SettingError::unknown("variable", name, declared.keys())
}

/// A time with no offset is in UTC.
fn instant(text: &str) -> Option<NaiveDateTime> {
    let spaced = text.replacen('T', " ", 1);
    let zoned = DateTime::parse_from_rfc3339(text).map(|time| time.naive_utc());
    let date = || NaiveDate::parse_from_str(text, "%Y-%m-%d").map(|it| it.and_time(NaiveTime::MIN));
    let has_full_year =
        text.as_bytes().get(..4).is_some_and(|it| it.iter().all(u8::is_ascii_digit));
    zoned
        .or_else(|_| NaiveDateTime::parse_from_str(&spaced, "%Y-%m-%d %H:%M:%S%.f"))
        .or_else(|_| date())
        .ok()
        .filter(|_| has_full_year)
}

/// A JSON number as 0.`digits` times ten to the `exponent`, with no zeros at either end.
struct Number {
    sign: i8,
    exponent: i64,
    digits: String,
}

impl Number {
    fn parse(text: &str) -> Option<Self> {
        serde_json::from_str::<serde::de::IgnoredAny>(text).ok()?;
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = format!("{whole}{fraction}");
        if all.is_empty() || !all.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let significant = all.trim_start_matches('0');
        let shift = significant.len() as i64 - fraction.len() as i64;
        let exponent = i64::from(exponent.parse::<i32>().ok()?) + shift;
        let sign = if unsigned == text { 1 } else { -1 } * i8::from(!significant.is_empty());
        Some(Self { sign, exponent, digits: significant.trim_end_matches('0').to_owned() })
    }

    fn compare(&self, other: &Self) -> Ordering {
        let magnitude = (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        self.sign.cmp(&other.sign).then(match self.sign {
            0 => Ordering::Equal,
            1 => magnitude,
            _ => magnitude.reverse(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_compare_exactly_whatever_their_spelling() {
        let rising =
            ["-1e3", "-2.5", "0", "0.05", "9", "10", "9007199254740992", "9007199254740993"];
        let number = |text| Kind::Numeric.check(text).unwrap();
        for pair in rising.windows(2) {
            assert_eq!(number(pair[0]).compare(&number(pair[1])), Ordering::Less, "{pair:?}");
        }
        for (left, right) in [("1.50", "15e-1"), ("-0", "0.0"), ("100", "1E+2")] {
            assert_eq!(number(left).compare(&number(right)), Ordering::Equal, "{left}");
        }
    }

    #[test]
    fn ambiguous_numbers_and_dates_are_refused() {
        for text in ["", "1,5", "007", "1.", " 1", "1 ", "NaN", "true", "\"1\"", "0x10"] {
            assert!(Kind::Numeric.check(text).is_err(), "{text:?}");
        }
        for text in ["01/02/2026", "26-03-01", "2026-02-30", "1772366400"] {
            assert!(Kind::Datetime.check(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn datetimes_compare_as_instants() {
        let time = |text| Kind::Datetime.check(text).unwrap();
        assert!(time("2026-03-01T01:00:00+01:00").compare(&time("2026-03-01")).is_eq());
        assert!(time("2026-03-01 00:00:00.5").compare(&time("2026-03-01T00:00:00")).is_gt());
    }
}
