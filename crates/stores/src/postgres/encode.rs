//! Rows as tuples of binary COPY.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ListArray, RecordBatch};
use arrow_schema::{DataType, Field};
use bytes::{Buf, BufMut};
use forebay_core::{Fault, Rejection};
use forebay_rows::{Cells, JsonWriter, Rows, Scalar, is_json};

use super::fit::{ColumnType, HAS_NUL, MismatchReason, NOT_A_TIME, OTHER_KIND};
use super::keyed::Change;
use super::table::{Column, ColumnMapping};

/// Encoded rows, and where each message's rows end.
#[derive(Default)]
pub(super) struct Tuples {
    pub(super) bytes: Vec<u8>,
    pub(super) messages: Vec<EncodedMessage>,
    /// For a keyed table, one for each row.
    pub(super) changes: Vec<Change>,
}

pub(super) struct EncodedMessage {
    pub(super) seq: u64,
    pub(super) bytes: Range<usize>,
    /// The places of its rows among those of all messages.
    pub(super) rows: Range<usize>,
}

/// One column's values on their way to one column of the table.
pub(super) struct Encoder<'a> {
    fit: &'a ColumnType,
    cells: Cells<'a>,
    json: JsonWriter<'a>,
    /// Its text or bytes are JSON already.
    holds_json: bool,
    elements: Option<(&'a ListArray, Box<Encoder<'a>>)>,
}

impl<'a> Encoder<'a> {
    fn new(
        fit: &'a ColumnType,
        field: &'a Field,
        array: &'a dyn Array,
        is_body: bool,
    ) -> Result<Self, Fault> {
        let cells = Cells::new(array);
        let elements = match (fit, field.data_type(), array.as_list_opt()) {
            (ColumnType::Array { element, .. }, DataType::List(field), Some(list)) => {
                Some((list, Box::new(Self::new(element, field, list.values(), false)?)))
            }
            _ => None,
        };
        let json = JsonWriter::of_column(field, array)?;
        Ok(Self { fit, cells, json, holds_json: is_body || is_json(field), elements })
    }

    /// Appends the value with its length in front. Returns whether there was one.
    #[inline]
    fn write(&self, row: usize, out: &mut Vec<u8>) -> Result<bool, MismatchReason> {
        let cell = self.cells.get(row);
        out.put_i32(-1);
        let start = out.len();
        match (self.fit, cell) {
            (_, Some(Scalar::Null)) => return Ok(false),
            (ColumnType::Json | ColumnType::Jsonb, _) => self.write_json(row, cell, out)?,
            (ColumnType::Array { element_oid, .. }, _) => {
                self.write_array(row, *element_oid, out)?
            }
            (_, Some(cell)) => self.fit.write(cell, out)?,
            (ColumnType::Text { .. }, None) => {
                let mut json = Vec::new();
                self.json.write_row(row, &mut json);
                self.fit.write(Scalar::Bytes(&json), out)?;
            }
            (ColumnType::Date | ColumnType::Timestamp { .. }, None) => return Err(NOT_A_TIME),
            (_, None) => return Err(OTHER_KIND),
        }
        let size_bytes = i32::try_from(out.len() - start).map_err(|_| "is too long")?;
        out[start - 4..start].copy_from_slice(&size_bytes.to_be_bytes());
        Ok(true)
    }

    fn write_json(
        &self,
        row: usize,
        cell: Option<Scalar>,
        out: &mut Vec<u8>,
    ) -> Result<(), MismatchReason> {
        const JSONB_VERSION: u8 = 1;
        let is_binary = matches!(self.fit, ColumnType::Jsonb);
        if is_binary {
            out.push(JSONB_VERSION);
        }
        let start = out.len();
        match cell {
            Some(Scalar::Text(json)) if self.holds_json => out.extend_from_slice(json.as_bytes()),
            Some(Scalar::Bytes(json)) if self.holds_json => out.extend_from_slice(json),
            _ => self.json.write_row(row, out),
        }
        if is_binary && escapes_nul(&out[start..]) { Err(HAS_NUL) } else { Ok(()) }
    }

    fn write_array(
        &self,
        row: usize,
        element_oid: u32,
        out: &mut Vec<u8>,
    ) -> Result<(), MismatchReason> {
        let (list, elements) = self.elements.as_ref().ok_or("is not a list")?;
        let (start, end) = (list.value_offsets()[row], list.value_offsets()[row + 1]);
        // Dimensions, flags that the server works out itself, the type, the length, the first index.
        for word in [1, 0, element_oid, (end - start) as u32, 1] {
            out.put_u32(word);
        }
        (start..end).try_for_each(|at| elements.write(at as usize, out).map(drop))
    }
}

fn escapes_nul(json: &[u8]) -> bool {
    memchr::memchr_iter(b'\\', json).any(|at| {
        json[at..].starts_with(b"\\u0000")
            && json[..at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 0
    })
}

impl Tuples {
    /// Appends each message whose rows all fit, and returns the others with their reasons.
    pub(super) fn append(
        &mut self,
        mapping: &ColumnMapping,
        rows: &Rows,
    ) -> Result<Vec<(u64, Rejection)>, Fault> {
        let defaults =
            mapping.columns.iter().filter(|it| mapping.marks_absent && it.default().is_some());
        let absent: Vec<_> = defaults.map(|column| rows.absent(column.field)).collect();
        let encoders = encoders(mapping, &rows.batch)?;
        Ok(self.append_messages(&rows.seqs, |row, out| {
            mapping.check_row(&rows.batch, row)?;
            out.put_i16(encoders.len() as i16 + i16::from(mapping.marks_absent));
            for (column, encoder) in mapping.columns.iter().zip(&encoders) {
                write_value(column, encoder, row, out)?;
            }
            if mapping.marks_absent {
                out.put_i32(absent.len() as i32);
                let flags = absent.iter().map(|it| it.as_ref().is_some_and(|it| it.value(row)));
                out.extend(flags.map(u8::from));
            }
            Ok(())
        }))
    }

    /// The same, with a function that writes a row's tuple.
    pub(super) fn append_messages(
        &mut self,
        seqs: &[u64],
        mut write_tuple: impl FnMut(usize, &mut Vec<u8>) -> Result<(), Rejection>,
    ) -> Vec<(u64, Rejection)> {
        let (mut rejections, mut next_row) = (Vec::new(), 0);
        for message in seqs.chunk_by(u64::eq) {
            let (seq, start) = (message[0], self.bytes.len());
            let written = (next_row..next_row + message.len())
                .try_for_each(|row| write_tuple(row, &mut self.bytes));
            next_row += message.len();
            match written {
                Ok(()) => {
                    let first = self.messages.last().map_or(0, |last| last.rows.end);
                    let (bytes, rows) = (start..self.bytes.len(), first..first + message.len());
                    self.messages.push(EncodedMessage { seq, bytes, rows });
                }
                Err(rejection) => {
                    self.bytes.truncate(start);
                    rejections.push((seq, rejection));
                }
            }
        }
        rejections
    }
}

/// One for each column of `mapping`.
pub(super) fn encoders<'a>(
    mapping: &'a ColumnMapping,
    rows: &'a RecordBatch,
) -> Result<Vec<Encoder<'a>>, Fault> {
    let encoders = mapping.columns.iter().map(|column| {
        let field = rows.schema_ref().field(column.field);
        Encoder::new(&column.fit, field, rows.column(column.field), column.is_body)
    });
    encoders.collect()
}

#[inline]
pub(super) fn write_value(
    column: &Column,
    encoder: &Encoder,
    row: usize,
    out: &mut Vec<u8>,
) -> Result<(), Rejection> {
    let problem = match encoder.write(row, out) {
        Ok(false) if column.is_key => "is null, but it is part of `key`",
        Ok(_) => return Ok(()),
        Err(problem) => problem,
    };
    let (name, type_name) = (&column.own.name, column.own.kind.name());
    let reason = format!("the value for the column `{name}` ({type_name}) {problem}");
    Err(Rejection::new(reason).in_column(name))
}

pub(super) fn put_field(out: &mut Vec<u8>, value: Option<&[u8]>) {
    out.put_i32(value.map_or(-1, |it| it.len() as i32));
    out.extend_from_slice(value.unwrap_or_default());
}

/// Takes one field, which may be null, off `tuple`.
pub(super) fn next_field<'a>(tuple: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(tuple.try_get_i32().ok()?) {
        Ok(size_bytes) => tuple.split_off(..size_bytes).map(Some),
        Err(_) => Some(None),
    }
}

/// The fields of exactly one tuple.
pub(super) fn fields(tuple: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut rest = &tuple[size_of::<i16>()..];
    std::iter::from_fn(move || next_field(&mut rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_escaped_backslash_before_u0000_is_not_a_nul() {
        assert!(escapes_nul(br#""x\u0000""#) && escapes_nul(br#""\\\u0000""#));
        assert!(!escapes_nul(br#""x\\u0000""#));
    }
}
