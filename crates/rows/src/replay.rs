//! Turns a change log's rows back into messages.

use arrow_array::cast::AsArray;
use arrow_array::types::TimestampMicrosecondType;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::Schema;
use bytes::Bytes;
use forebay_core::{Fault, Header, Message, Timestamp, Value};

use crate::JsonWriter;
use crate::envelope::{ORIGIN_NAMES, Part};
use crate::json_rows::row_message;
use crate::types::Type;

/// Whether rows of this schema hold whole messages, and nothing else but their origin.
pub fn is_passthrough(schema: &Schema) -> bool {
    let own = schema.fields().iter().filter(|field| !ORIGIN_NAMES.contains(&field.name().as_str()));
    let expected = Part::passthrough().into_iter().map(|(field, _)| (field.name, Some(field.kind)));
    own.map(|field| (field.name().clone(), Type::from_arrow(field))).eq(expected)
}

/// One message for each row: the original if the row holds one, and else the row as JSON without
/// its origin.
pub fn to_messages(batch: &RecordBatch) -> Result<Vec<Message>, Fault> {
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
    let (writer, mut text) = (JsonWriter::new(&batch)?, Vec::new());
    let as_json = |row| {
        text.clear();
        writer.write_row(row, &mut text);
        row_message(&text)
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
