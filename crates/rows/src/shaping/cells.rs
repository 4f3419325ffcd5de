//! Puts the values of Arrow columns on a tape.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_schema::DataType;
use forebay_core::text::UTF_8;

use crate::json::JsonReader;
use crate::reader::{KeyKind, Kind, Read, Scalar};
use crate::tape::Tape;
use crate::text::BodyText;
use crate::{Cells, is_json, write_bare};

/// How the column that takes a value wants it.
#[derive(Clone, Copy, Default)]
pub(super) struct Manner {
    /// Its type is inferred, so numbers are given as JSON would have them.
    pub(super) is_inferred: bool,
    /// A list is its key repeated.
    pub(super) is_xml: bool,
    /// The text is JSON.
    pub(super) is_json: bool,
}

pub(super) fn put_json(tape: &mut Tape, json: &[u8]) -> Read {
    let text = BodyText::decode(json, UTF_8)?;
    tape.copy_from(&mut JsonReader::new(&text, &mut String::new()))
}

/// Adds a key and its value to an open object.
pub(super) fn put_field(
    tape: &mut Tape,
    key: &str,
    array: &dyn Array,
    row: usize,
    manner: Manner,
) -> Read {
    if manner.is_xml
        && array.is_valid(row)
        && let Some(list) = array.as_list_opt::<i32>()
    {
        let items = list.value(row);
        return (0..items.len()).try_for_each(|at| {
            tape.key(key, KeyKind::List);
            put_value(tape, &items, at, manner)
        });
    }
    tape.key(key, KeyKind::Plain);
    put_value(tape, array, row, manner)
}

fn put_value(tape: &mut Tape, array: &dyn Array, row: usize, manner: Manner) -> Read {
    let of = |field| Manner { is_json: is_json(field), ..manner };
    match (Cells::new(array).get(row), array.data_type()) {
        (Some(Scalar::Text(json)), _) if manner.is_json => return put_json(tape, json.as_bytes()),
        (Some(value), _) if manner.is_inferred => put_loosely(tape, value),
        (Some(value), _) => tape.scalar(value),
        (None, DataType::List(item)) => {
            let items = array.as_list::<i32>().value(row);
            tape.begin(Kind::Array)?;
            (0..items.len()).try_for_each(|at| put_value(tape, &items, at, of(item)))?;
            tape.end();
        }
        (None, DataType::Map(..)) => {
            let entries = array.as_map().value(row);
            let (keys, values) = (Cells::new(entries.column(0)), entries.column(1));
            tape.begin(Kind::Object)?;
            for at in 0..entries.len() {
                let mut key = Vec::new();
                write_bare(keys.get(at).unwrap_or(Scalar::Null), &mut key);
                put_field(
                    tape,
                    &String::from_utf8_lossy(&key),
                    values,
                    at,
                    of(&entries.fields()[1]),
                )?;
            }
            tape.end();
        }
        (None, DataType::Struct(fields)) => {
            tape.begin(Kind::Object)?;
            for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                put_field(tape, field.name(), column, row, of(field))?;
            }
            tape.end();
        }
        (None, _) => tape.scalar(Scalar::Null),
    }
    Ok(())
}

fn put_loosely(tape: &mut Tape, value: Scalar<'_>) {
    match value {
        Scalar::Int(value) => tape.scalar(Scalar::Long(value.into())),
        Scalar::Float(value) => tape.scalar(Scalar::Double(value.into())),
        Scalar::Decimal { .. } => {
            let mut digits = Vec::new();
            write_bare(value, &mut digits);
            tape.scalar(Scalar::Number(&String::from_utf8_lossy(&digits)));
        }
        _ => tape.scalar(value),
    }
}
