//! Hashes a key from its values as they are sent. So two spellings of one UUID or time are one key,
//! and a row that is read from the table has the hash of the change that wrote it.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::Arc;

use arrow_array::builder::StringBuilder;
use arrow_array::{ArrayRef, RecordBatch};
use bytes::Buf;
use forebay_core::Fault;
use forebay_rows::Scalar;
use tokio_postgres::types::Type;
use twox_hash::XxHash3_128;

use crate::cell::{DAY_MICROS, to_text};
use crate::key_hash::KeyHash;
use crate::postgres::catalog::TableColumn;
use crate::postgres::fit::EPOCH_DAYS;

/// The hash of each row's key. The key's names are mixed in, so that another key of the table shares
/// no version with it.
pub(super) fn hashes(rows: &RecordBatch, key: &[String]) -> Result<Vec<KeyHash>, Fault> {
    let mut names: Vec<_> = key.iter().map(|name| name.to_lowercase()).collect();
    names.sort();
    let names = XxHash3_128::oneshot(names.join("\0").as_bytes());
    let mixed = |hash: KeyHash| KeyHash((u128::from_be_bytes(hash.0) ^ names).to_be_bytes());
    Ok(KeyHash::of_rows(rows, key)?.into_iter().map(mixed).collect())
}

/// Collects the keys of some rows as text.
pub(super) struct KeyTexts<'a>(Vec<(&'a TableColumn, &'a Type, StringBuilder)>);

impl<'a> KeyTexts<'a> {
    /// Each column comes with the type in which it is sent.
    pub(super) fn new(key: impl Iterator<Item = (&'a TableColumn, &'a Type)>) -> Self {
        Self(key.map(|(column, sent_type)| (column, sent_type, StringBuilder::new())).collect())
    }

    pub(super) fn push<'b>(&mut self, values: impl Iterator<Item = Option<&'b [u8]>>) {
        for ((column, sent_type, texts), value) in self.0.iter_mut().zip(values) {
            let text = value.and_then(|value| spell(sent_type, value));
            match text {
                Some(text) if column.kind.name() == "citext" => {
                    texts.append_value(text.to_lowercase())
                }
                Some(text) if column.kind == Type::BPCHAR => {
                    texts.append_value(text.trim_end_matches(' '))
                }
                text => texts.append_option(text),
            }
        }
    }

    pub(super) fn hashes(mut self) -> Result<Vec<KeyHash>, Fault> {
        let names: Vec<_> = self.0.iter().map(|(column, ..)| column.name.clone()).collect();
        let texts = self.0.iter_mut().map(|(.., texts)| Arc::new(texts.finish()) as ArrayRef);
        let rows = RecordBatch::try_from_iter(names.iter().zip(texts));
        hashes(&rows.expect("each column has a value for each row"), &names)
    }
}

/// As [`KeyHash`] spells the value in a column of rows, so that it is the same before the table is
/// made and after the column widens.
fn spell<'a>(sent_type: &Type, mut value: &'a [u8]) -> Option<Cow<'a, str>> {
    let since_1970 = |micros: i64| micros.saturating_add(EPOCH_DAYS * DAY_MICROS);
    let scalar = match *sent_type {
        Type::BOOL => Scalar::Bool(value != [0]),
        Type::INT2 | Type::INT4 | Type::INT8 => {
            return Some(value.try_get_int(value.len()).ok()?.to_string().into());
        }
        Type::FLOAT4 => return Some((value.try_get_f32().ok()? + 0.0).to_string().into()),
        Type::FLOAT8 => return Some((value.try_get_f64().ok()? + 0.0).to_string().into()),
        Type::NUMERIC => return spell_numeric(value).map(Cow::Owned),
        Type::UUID => {
            let hex = format!("{:032x}", value.try_get_u128().ok()?);
            let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]);
            return Some(groups.join("-").into());
        }
        Type::DATE => Scalar::Date(value.try_get_i32().ok()?.saturating_add(EPOCH_DAYS as i32)),
        Type::TIMESTAMP => Scalar::LocalTimestamp(since_1970(value.try_get_i64().ok()?)),
        Type::TIMESTAMPTZ => Scalar::Timestamp(since_1970(value.try_get_i64().ok()?)),
        Type::BYTEA => Scalar::Bytes(value),
        _ => std::str::from_utf8(value).map_or(Scalar::Bytes(value), Scalar::Text),
    };
    Some(to_text(scalar).unwrap_or_else(|| format!("{scalar:?}").into()))
}

/// With no exponent, and no zero that is not needed.
fn spell_numeric(mut value: &[u8]) -> Option<String> {
    let words: Vec<_> = std::iter::from_fn(|| value.try_get_i16().ok()).collect();
    let &[_, weight, sign, _, ref groups @ ..] = words.as_slice() else { return None };
    let group = |power: i32| {
        let place = usize::try_from(i32::from(weight) - power).ok();
        place.and_then(|place| groups.get(place)).copied().unwrap_or(0)
    };
    let [mut whole, mut fraction] = [String::new(), String::new()];
    for power in ((i32::from(weight) + 1 - groups.len() as i32).min(0)..=weight.max(0).into()).rev()
    {
        write!(if power < 0 { &mut fraction } else { &mut whole }, "{:04}", group(power)).ok()?;
    }
    let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
    let sign = if sign == 0 { "" } else { "-" };
    let whole = if whole.is_empty() { "0" } else { whole };
    Some(format!("{sign}{whole}{}{fraction}", if fraction.is_empty() { "" } else { "." }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::postgres::fit::ColumnType;

    #[test]
    fn equal_values_have_one_spelling() {
        let uuid = "0a1b2c3d-0000-4000-8000-00000000ffff";
        let cases = [
            (Type::INT2, "-12", "-12"),
            (Type::FLOAT8, "120.0", "120"),
            (Type::NUMERIC, "1.2e5", "120000"),
            (Type::NUMERIC, "-12345.670", "-12345.67"),
            (Type::NUMERIC, "0.000050", "0.00005"),
            (Type::NUMERIC, "-0.00", "0"),
            (Type::UUID, &uuid.to_uppercase(), uuid),
            (Type::DATE, "1999-12-31", "1999-12-31"),
            (Type::TIMESTAMP, "2025-03-01 10:00", "2025-03-01T10:00:00"),
        ];
        for (kind, given, spelt) in cases {
            let mut sent = Vec::new();
            ColumnType::of(&kind, -1).unwrap().0.write(Scalar::Text(given), &mut sent).unwrap();
            assert_eq!(spell(&kind, &sent).as_deref(), Some(spelt), "{given}");
        }
    }
}
