//! Header values. Each keeps the sender's exact type, and has a text form that reads back to it.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;

use crate::{Header, Timestamp};

/// The value of a header or property.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Value {
    Null,
    Text(String),
    Bytes(Bytes),
    Bool(bool),
    I8(i8),
    I16(i16),
    I32(i32),
    I64(i64),
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    F32(f32),
    F64(f64),
    /// `unscaled` divided by ten to the power `scale`.
    Decimal {
        unscaled: i64,
        scale: u8,
    },
    Timestamp(Timestamp),
    Uuid([u8; 16]),
    List(Vec<Value>),
    Map(Vec<Header>),
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
value_from!(&str => Text, String => Text, Bytes => Bytes, Vec<u8> => Bytes, bool => Bool);
value_from!(i32 => I32, i64 => I64, u32 => U32, u64 => U64, f64 => F64, Timestamp => Timestamp);

/// One entry of a list or map in the text form: name (empty in a list), type, text.
type Entry<'a> = (Cow<'a, str>, Cow<'a, str>, Cow<'a, str>);

impl Value {
    /// Text when the bytes are UTF-8, else bytes: for brokers whose headers have no types.
    pub fn from_untyped(bytes: &[u8]) -> Self {
        match std::str::from_utf8(bytes) {
            Ok(text) => Self::Text(text.to_owned()),
            Err(_) => Self::Bytes(Bytes::copy_from_slice(bytes)),
        }
    }

    /// The name of its type, as change logs store it.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Text(_) => "string",
            Self::Bytes(_) => "binary",
            Self::Bool(_) => "boolean",
            Self::I8(_) => "int8",
            Self::I16(_) => "int16",
            Self::I32(_) => "int32",
            Self::I64(_) => "int64",
            Self::U8(_) => "uint8",
            Self::U16(_) => "uint16",
            Self::U32(_) => "uint32",
            Self::U64(_) => "uint64",
            Self::F32(_) => "float",
            Self::F64(_) => "double",
            Self::Decimal { .. } => "decimal",
            Self::Timestamp(_) => "timestamp",
            Self::Uuid(_) => "uuid",
            Self::List(_) => "list",
            Self::Map(_) => "map",
        }
    }

    /// The value as text: binary is base64, a timestamp RFC 3339, null empty, and a list or map
    /// a JSON array of `[name, type, text]`.
    pub fn to_text(&self) -> Cow<'_, str> {
        Cow::Owned(match self {
            Self::Null => return Cow::Borrowed(""),
            Self::Text(text) => return Cow::Borrowed(text),
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
            Self::Bool(value) => value.to_string(),
            Self::I8(value) => value.to_string(),
            Self::I16(value) => value.to_string(),
            Self::I32(value) => value.to_string(),
            Self::I64(value) => value.to_string(),
            Self::U8(value) => value.to_string(),
            Self::U16(value) => value.to_string(),
            Self::U32(value) => value.to_string(),
            Self::U64(value) => value.to_string(),
            Self::F32(value) => format!("{value:?}"),
            Self::F64(value) => format!("{value:?}"),
            Self::Decimal { unscaled, scale } => decimal_text(*unscaled, usize::from(*scale)),
            Self::Timestamp(time) => time.to_string(),
            Self::Uuid(bytes) => {
                let parts = [0..4, 4..6, 6..8, 8..10, 10..16];
                parts.map(|part| hex::encode(&bytes[part])).join("-")
            }
            Self::List(items) => entries_text(items.iter().map(|item| ("", item))),
            Self::Map(entries) => {
                entries_text(entries.iter().map(|entry| (entry.name.as_str(), &entry.value)))
            }
        })
    }

    /// Reverses [`type_name`](Self::type_name) and [`to_text`](Self::to_text).
    pub fn from_text(type_name: &str, text: &str) -> Option<Self> {
        Some(match type_name {
            "null" => Self::Null,
            "string" => Self::Text(text.to_owned()),
            "binary" => Self::Bytes(BASE64_STANDARD.decode(text).ok()?.into()),
            "boolean" => Self::Bool(text.parse().ok()?),
            "int8" => Self::I8(text.parse().ok()?),
            "int16" => Self::I16(text.parse().ok()?),
            "int32" => Self::I32(text.parse().ok()?),
            "int64" => Self::I64(text.parse().ok()?),
            "uint8" => Self::U8(text.parse().ok()?),
            "uint16" => Self::U16(text.parse().ok()?),
            "uint32" => Self::U32(text.parse().ok()?),
            "uint64" => Self::U64(text.parse().ok()?),
            "float" => Self::F32(text.parse().ok()?),
            "double" => Self::F64(text.parse().ok()?),
            "decimal" => {
                let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
                let unscaled = format!("{whole}{fraction}").parse().ok()?;
                Self::Decimal { unscaled, scale: fraction.len().try_into().ok()? }
            }
            "timestamp" => Self::Timestamp(Timestamp::parse(text)?),
            "uuid" => Self::Uuid(hex::decode(text.replace('-', "")).ok()?.try_into().ok()?),
            "list" => Self::List(parse_entries(text)?.into_iter().map(|it| it.value).collect()),
            "map" => Self::Map(parse_entries(text)?),
            _ => return None,
        })
    }

    /// About how many bytes it holds.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::List(items) => items.iter().map(|item| 1 + item.size_bytes()).sum(),
            Self::Map(entries) => {
                entries.iter().map(|entry| entry.name.len() + entry.value.size_bytes()).sum()
            }
            _ => 8,
        }
    }
}

fn decimal_text(unscaled: i64, scale: usize) -> String {
    let sign = if unscaled < 0 { "-" } else { "" };
    let digits = format!("{:0width$}", unscaled.unsigned_abs(), width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    let point = if scale == 0 { "" } else { "." };
    format!("{sign}{whole}{point}{fraction}")
}

fn entries_text<'a>(entries: impl Iterator<Item = (&'a str, &'a Value)>) -> String {
    let entries =
        entries.map(|(name, value)| serde_json::json!([name, value.type_name(), value.to_text()]));
    serde_json::Value::Array(entries.collect()).to_string()
}

fn parse_entries(text: &str) -> Option<Vec<Header>> {
    let entries: Vec<Entry> = serde_json::from_str(text).ok()?;
    entries
        .into_iter()
        .map(|(name, kind, text)| Some(Header::new(name, Value::from_text(&kind, &text)?)))
        .collect()
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn one_of_each_type() -> Vec<Value> {
        vec![
            Value::Null,
            "Köln".into(),
            vec![0xFF, 0].into(),
            true.into(),
            Value::I8(-1),
            Value::I16(-300),
            Value::I32(i32::MIN),
            Value::I64(i64::MIN),
            Value::U8(255),
            Value::U16(300),
            Value::U32(u32::MAX),
            Value::U64(u64::MAX),
            Value::F32(0.1),
            Value::F64(1e300),
            Value::Decimal { unscaled: -5, scale: 3 },
            Timestamp::from_micros(1_700_000_000_000_001).into(),
            Timestamp::from_micros(i64::MAX).into(),
            Value::Uuid([7; 16]),
            Value::List(vec![1.into(), Value::Null]),
            Value::Map(vec![Header::new("a\"", Value::List(vec!["x".into()]))]),
        ]
    }

    #[test]
    fn every_type_reads_back_from_its_text() {
        for value in one_of_each_type() {
            assert_eq!(Value::from_text(value.type_name(), &value.to_text()), Some(value));
        }
    }

    #[test]
    fn decimals_keep_their_leading_zeros() {
        assert_eq!(Value::Decimal { unscaled: -5, scale: 3 }.to_text(), "-0.005");
        assert_eq!(Value::Decimal { unscaled: 12, scale: 0 }.to_text(), "12");
    }
}
