//! Writes rows as JSON. Decimals and 64-bit integers keep every digit, binary is base64, times are
//! RFC 3339, and a float that JSON has no number for is a string.

use std::io::Write;

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch, StringArray};
use arrow_buffer::NullBuffer;
use arrow_schema::{DataType, Field, Fields};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::{DateTime, NaiveDate};
use forebay_core::{Fault, Timestamp};

use crate::logical::Infinity;
use crate::reader::{KnownKey, Scalar};
use crate::scalars::Scalars;
use crate::types::is_json;

/// Appends each row as one line.
pub fn write_json_lines(batch: &RecordBatch, out: &mut Vec<u8>) -> Result<(), Fault> {
    let writer = JsonWriter::new(batch)?;
    for row in 0..batch.num_rows() {
        writer.write_row(row, out);
        out.push(b'\n');
    }
    Ok(())
}

pub struct JsonWriter<'a> {
    nulls: Option<&'a NullBuffer>,
    values: Values<'a>,
}

enum Values<'a> {
    Scalars(Scalars<'a>),
    Json(&'a StringArray),
    List(&'a [i32], Box<JsonWriter<'a>>),
    Map(&'a [i32], &'a StringArray, Box<JsonWriter<'a>>),
    Struct(Vec<(Vec<u8>, JsonWriter<'a>)>),
}

impl<'a> JsonWriter<'a> {
    /// Writes each row as an object. Fails on an Arrow type that Forebay never writes.
    pub fn new(batch: &'a RecordBatch) -> Result<Self, Fault> {
        let values = struct_values(batch.schema_ref().fields(), batch.columns())?;
        Ok(Self { nulls: None, values })
    }

    /// Writes the values of one column.
    pub fn of_column(field: &Field, array: &'a dyn Array) -> Result<Self, Fault> {
        let unsupported = || {
            let (name, kind) = (field.name(), array.data_type());
            Fault::halt(format!("column {name:?} has the type {kind}, which Forebay does not read"))
        };
        let values = match array.data_type() {
            DataType::Utf8 if is_json(field) => Values::Json(array.as_string()),
            DataType::List(item) => {
                let list = array.as_list::<i32>();
                Values::List(list.value_offsets(), Box::new(Self::of_column(item, list.values())?))
            }
            DataType::Map(..) => {
                let map = array.as_map();
                let keys = map.keys().as_string_opt().ok_or_else(unsupported)?;
                let values = Self::of_column(&map.entries().fields()[1], map.values())?;
                Values::Map(map.value_offsets(), keys, Box::new(values))
            }
            DataType::Struct(fields) => struct_values(fields, array.as_struct().columns())?,
            _ => Values::Scalars(Scalars::new(array).ok_or_else(unsupported)?),
        };
        Ok(Self { nulls: array.nulls(), values })
    }

    /// Appends one row, with no line break in or after it.
    pub fn write_row(&self, row: usize, out: &mut Vec<u8>) {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return out.extend_from_slice(b"null");
        }
        let within = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
        match &self.values {
            Values::Scalars(values) => write_scalar(values.value(row), out),
            Values::Json(values) => out.extend_from_slice(values.value(row).as_bytes()),
            Values::List(offsets, items) => {
                enclose(*b"[]", within(offsets), out, |item, out| items.write_row(item, out));
            }
            Values::Map(offsets, keys, values) => {
                enclose(*b"{}", within(offsets), out, |entry, out| {
                    write_text(keys.value(entry), out);
                    out.push(b':');
                    values.write_row(entry, out);
                });
            }
            Values::Struct(fields) => {
                enclose(*b"{}", fields.iter(), out, |(key, values), out| {
                    out.extend_from_slice(key);
                    values.write_row(row, out);
                });
            }
        }
    }
}

fn struct_values<'a>(
    fields: &Fields,
    columns: &'a [arrow_array::ArrayRef],
) -> Result<Values<'a>, Fault> {
    let writers = fields.iter().zip(columns).map(|(field, column)| {
        Ok((KnownKey::new(field.name()).json, JsonWriter::of_column(field, column)?))
    });
    writers.collect::<Result<_, Fault>>().map(Values::Struct)
}

fn enclose<T>(
    [opener, closer]: [u8; 2],
    parts: impl Iterator<Item = T>,
    out: &mut Vec<u8>,
    write: impl Fn(T, &mut Vec<u8>),
) {
    out.push(opener);
    for (index, part) in parts.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(part, out);
    }
    out.push(closer);
}

pub(crate) fn write_text(text: &str, out: &mut Vec<u8>) {
    // Without an early exit, this check runs many bytes at a time.
    let special = |byte: u8| byte < 0x20 || byte == b'"' || byte == b'\\';
    if text.bytes().fold(false, |found, byte| found | special(byte)) {
        return write_serde(text, out);
    }
    out.push(b'"');
    out.extend_from_slice(text.as_bytes());
    out.push(b'"');
}

pub(crate) fn write_scalar(value: Scalar<'_>, out: &mut Vec<u8>) {
    let quoted = match value {
        Scalar::Text(text) => return write_text(text, out),
        Scalar::Float(value) => !value.is_finite(),
        Scalar::Double(value) => !value.is_finite(),
        Scalar::Bytes(_) | Scalar::Date(_) | Scalar::Timestamp(_) | Scalar::LocalTimestamp(_) => {
            true
        }
        _ => false,
    };
    out.extend(quoted.then_some(b'"'));
    write_bare(value, out);
    out.extend(quoted.then_some(b'"'));
}

/// A scalar as text, without quotes. A time too far away to have a date is its bare count.
pub fn write_bare(value: Scalar<'_>, out: &mut Vec<u8>) {
    match value {
        Scalar::Null => out.extend_from_slice(b"null"),
        Scalar::Bool(value) => write_serde(&value, out),
        Scalar::Int(value) => write_serde(&value, out),
        Scalar::Long(value) => write_serde(&value, out),
        Scalar::Float(value) if value.is_finite() => write_serde(&value, out),
        Scalar::Float(value) => write_bare(Scalar::Double(value.into()), out),
        Scalar::Double(value) if value.is_finite() => write_serde(&value, out),
        Scalar::Double(f64::INFINITY) => out.extend_from_slice(b"Infinity"),
        Scalar::Double(f64::NEG_INFINITY) => out.extend_from_slice(b"-Infinity"),
        Scalar::Double(_) => out.extend_from_slice(b"NaN"),
        Scalar::Number(text) | Scalar::Text(text) => out.extend_from_slice(text.as_bytes()),
        Scalar::Decimal { unscaled, scale } => write_decimal(unscaled, scale.into(), out),
        Scalar::Bytes(bytes) => out.extend_from_slice(BASE64_STANDARD.encode(bytes).as_bytes()),
        _ if let Some(infinity) = Infinity::of(value) => out.extend(infinity.text().bytes()),
        Scalar::Date(days) => match NaiveDate::from_epoch_days(days) {
            Some(date) => _ = write!(out, "{date}"),
            None => write_serde(&days, out),
        },
        Scalar::Timestamp(micros) => _ = write!(out, "{}", Timestamp::from_micros(micros)),
        Scalar::LocalTimestamp(micros) => match DateTime::from_timestamp_micros(micros) {
            Some(time) => _ = write!(out, "{:?}", time.naive_utc()),
            None => write_serde(&micros, out),
        },
    }
}

fn write_serde(value: &(impl serde::Serialize + ?Sized), out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("a scalar can be written to memory");
}

fn write_decimal(unscaled: i128, scale: usize, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(unscaled.unsigned_abs()).as_bytes();
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
    out.extend((unscaled < 0).then_some(b'-'));
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    if scale > 0 {
        out.push(b'.');
        out.resize(out.len() + scale - fraction.len(), b'0');
        out.extend_from_slice(fraction);
    }
}
