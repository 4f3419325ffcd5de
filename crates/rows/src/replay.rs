//! Turns a change log's rows back into messages, and reads those with the types that they had.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::TimestampMicrosecondType;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::Schema;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use forebay_core::{Fault, Header, Message, Rejection, Timestamp, Value};
use serde_json::value::RawValue;

use crate::JsonWriter;
use crate::envelope::{ORIGIN_NAMES, Part, RESCUED};
use crate::format::Visitor;
use crate::json_rows::row_message;
use crate::logical::Infinity;
use crate::reader::{KeyKind, Kind, Read, Reader, Scalar, each_field, each_item};
use crate::schema::parse_row_type;
use crate::table::{Digits, parse_time};
use crate::tape::Tape;
use crate::types::{Field, Type};

/// The property that spells a replayed row's type, as a schema would.
const TYPES: &str = "column_types";

/// Whether rows of this schema hold whole messages, and nothing else but their origin.
pub fn is_passthrough(schema: &Schema) -> bool {
    let own = schema.fields().iter().filter(|field| !ORIGIN_NAMES.contains(&field.name().as_str()));
    let expected = Part::passthrough().into_iter().map(|(field, _)| (field.name, Some(field.kind)));
    own.map(|field| (field.name().clone(), Type::from_arrow(field))).eq(expected)
}

/// One message for each row: the original if the row holds one, and else the row as JSON without
/// its origin. `with_types` adds the columns' types, for a consumer that makes rows again.
pub fn to_messages(batch: &RecordBatch, with_types: bool) -> Result<Vec<Message>, Fault> {
    let mut batch = batch.clone();
    for name in ORIGIN_NAMES {
        if let Ok(index) = batch.schema_ref().index_of(name) {
            batch.remove_column(index);
        }
    }
    let rows = 0..batch.num_rows();
    if is_passthrough(batch.schema_ref()) {
        let damaged = || Fault::halt("a change log has a header whose text is not of its type");
        return rows.map(|row| original(batch.columns(), row).ok_or_else(damaged)).collect();
    }
    let fields = batch.schema_ref().fields().iter().filter(|it| it.name() != RESCUED);
    let fields = fields.filter_map(|it| Some(Field::new(it.name(), Type::from_arrow(it)?)));
    let fields = Some(fields.collect::<Vec<_>>()).filter(|it| with_types && !it.is_empty());
    let types = fields.map(|fields| Header::new(TYPES, Type::Struct(fields).to_string()));
    let (writer, mut text) = (JsonWriter::new(&batch)?, Vec::new());
    let as_json = |row| {
        text.clear();
        writer.write_row(row, &mut text);
        let mut message = row_message(&text);
        message.properties.extend(types.clone());
        message
    };
    Ok(rows.map(as_json).collect())
}

fn original(columns: &[ArrayRef], row: usize) -> Option<Message> {
    let [id, published_at, _, key, body, headers, properties] = columns else { return None };
    let bytes = |column: &ArrayRef| {
        column.is_valid(row).then(|| Bytes::copy_from_slice(column.as_binary::<i32>().value(row)))
    };
    let micros = || published_at.as_primitive::<TimestampMicrosecondType>().value(row);
    let mut message = Message::default();
    message.id = id.is_valid(row).then(|| id.as_string::<i32>().value(row).to_owned());
    message.published_at = published_at.is_valid(row).then(micros).map(Timestamp::from_micros);
    (message.key, message.body) = (bytes(key), bytes(body));
    (message.headers, message.properties) = (entries(headers, row)?, entries(properties, row)?);
    Some(message)
}

fn entries(column: &ArrayRef, row: usize) -> Option<Vec<Header>> {
    let list = column.as_list::<i32>();
    let entries = list.values().as_struct();
    let entry = |index: i32| {
        let [name, kind, text] =
            [0, 1, 2].map(|field| entries.column(field).as_string::<i32>().value(index as usize));
        Some(Header::new(name, Value::from_text(kind, text)?))
    };
    (list.value_offsets()[row]..list.value_offsets()[row + 1]).map(entry).collect()
}

pub(crate) fn types_of(message: &Message) -> Option<&str> {
    if let Value::Text(types) = message.property(TYPES)? { Some(types) } else { None }
}

/// Reads replayed rows.
#[derive(Default, Clone)]
pub(crate) struct TypedRows {
    /// The latest row's type, as it was spelt and as it is.
    latest: Option<(String, Arc<Type>)>,
}

impl TypedRows {
    /// Passes a row, and shows it with its columns' types.
    pub(crate) fn read(
        &mut self,
        (reader, types): (&mut impl Reader, &str),
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let kind = match &self.latest {
            Some((spelt, kind)) if spelt == types => kind,
            _ => {
                let damaged =
                    |error| Rejection::new(format!("the property `{TYPES}` is damaged: {error}"));
                let kind = Arc::new(parse_row_type(types).map_err(damaged)?);
                &self.latest.insert((types.to_owned(), kind)).1
            }
        };
        let mut rescued = Vec::new();
        tape.clear();
        copy_typed(reader, kind, tape, Some(&mut rescued))?;
        visitor.writer_type(kind)?;
        let rescued: BTreeMap<String, &RawValue> =
            serde_json::from_slice(&rescued).unwrap_or_default();
        rescued.into_iter().for_each(|(path, value)| visitor.rescued_before(path, value));
        visitor.document(&mut tape.reader())
    }
}

/// Passes a value that was written from this type. A row's own `_rescued` goes to `rescued`.
fn copy_typed(
    reader: &mut impl Reader,
    kind: &Type,
    tape: &mut Tape,
    mut rescued: Option<&mut Vec<u8>>,
) -> Read {
    match (kind, reader.peek()?) {
        (Type::Array(item), Kind::Array) => {
            tape.begin(Kind::Array)?;
            each_item(reader, |reader, _| copy_typed(reader, item, tape, None))?;
        }
        (Type::Map(value), Kind::Object) => {
            tape.begin(Kind::Object)?;
            each_field(reader, |reader| {
                tape.key(reader.key()?.0, KeyKind::Plain);
                copy_typed(reader, value, tape, None)
            })?;
        }
        (Type::Struct(fields), Kind::Object) => {
            tape.begin(Kind::Object)?;
            let mut fields = fields.iter().peekable();
            each_field(reader, |reader| {
                let (key, _) = reader.key()?;
                if let Some(rescued) = rescued.as_deref_mut().filter(|_| key == RESCUED) {
                    return reader.copy_json(rescued);
                }
                tape.key(key, KeyKind::Plain);
                let field = fields.next_if(|field| field.key() == key);
                copy_typed(reader, field.map_or(&Type::Json, |it| &it.kind), tape, None)
            })?;
        }
        (_, Kind::Scalar) => {
            let (value, mut bytes) = (reader.scalar()?, Vec::new());
            tape.scalar(typed(value, kind, &mut bytes).unwrap_or(value));
            return Ok(());
        }
        _ => return tape.copy_from(reader),
    }
    tape.end();
    Ok(())
}

/// The value that this JSON was written from. `bytes` is only a buffer.
fn typed<'a>(value: Scalar<'_>, kind: &Type, bytes: &'a mut Vec<u8>) -> Option<Scalar<'a>> {
    if matches!(kind, Type::Boolean | Type::String | Type::Json) {
        return None;
    }
    crate::write_bare(value, bytes);
    let text = str::from_utf8(bytes).ok()?;
    let infinity = || Infinity::of(Scalar::Text(text));
    // A time too far away to have a date is its count.
    Some(match *kind {
        Type::Int => Scalar::Int(text.parse().ok()?),
        Type::BigInt => Scalar::Long(text.parse().ok()?),
        Type::Float => Scalar::Float(text.parse().ok()?),
        Type::Double => Scalar::Double(text.parse().ok()?),
        Type::Decimal { scale, .. } => {
            Scalar::Decimal { unscaled: Digits::parse(text)?.exact(scale)?, scale }
        }
        Type::Binary => {
            *bytes = BASE64_STANDARD.decode(text).ok()?;
            Scalar::Bytes(bytes)
        }
        Type::Date => parse_time(text)
            .or_else(|| infinity().map(Infinity::days).or(text.parse().ok()).map(Scalar::Date))?,
        _ => parse_time(text).or_else(|| {
            let scalar =
                if *kind == Type::Timestamp { Scalar::Timestamp } else { Scalar::LocalTimestamp };
            infinity().map(Infinity::micros).or(text.parse().ok()).map(scalar)
        })?,
    })
}
