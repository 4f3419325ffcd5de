//! Reads rows under a declared schema, and makes documents of them again.

use std::sync::Arc;

use arrow_array::Array;
use arrow_array::cast::AsArray;

use super::cells::{Manner, put_field};
use super::documents::{Documents, Row};
use super::source::{Reading, tombstone_op};
use crate::format::{Body, Content};
use crate::is_json;
use crate::keyed::Op;
use crate::limits::CHUNK_BYTES;
use crate::payload::Payload;
use crate::reader::{Kind, Stop};
use crate::spec::PayloadSpec;
use crate::types::schema_of;

pub(super) struct Declared {
    pub(super) payload: Payload,
    /// For each column, how many values it has had, and whether it has had a null.
    pub(super) filled: Vec<(u64, bool)>,
}

impl Declared {
    pub(super) fn new(spec: Arc<PayloadSpec>) -> Self {
        Self { payload: Payload::new(spec, None), filled: Vec::new() }
    }

    /// Reads the messages' bodies, or the rows that have been `found` in them.
    pub(super) fn read(&mut self, reading: &mut Reading<'_>, found: Option<&Documents>) {
        let (shaping, records) = (reading.shaping, reading.records);
        let tombstone_op = tombstone_op(shaping.payload().expect("it is being read"));
        let (mut messages, mut size_bytes, mut own) = (Vec::new(), 0, 0..0);
        reading.each_message(|reading, message| {
            let rest = found.map_or(&[][..], |it| &it.rows[own.end..]);
            own = own.end..own.end + rest.iter().take_while(|it| it.message == message).count();
            let content = match found {
                Some(found) => Some(Content::from(found.shaped(own.clone(), None))),
                None => Body::of(&records[message], None).map(Content::from),
            };
            let mut written = self.payload.write(content, false, 0);
            if matches!(written, Err(Stop::Full)) {
                self.hand_over(std::mem::take(&mut messages), reading);
                written = self.payload.write(content, false, 0);
            }
            match written {
                Ok(written) => {
                    let op = |row: usize| match rest.get(row) {
                        Some(row) => row.op,
                        None if written.tombstone == Some(row) => tombstone_op,
                        None => Op::Upsert,
                    };
                    messages.extend((0..written.rows).map(|row| (message, op(row))));
                    size_bytes += written.size_bytes;
                }
                Err(stop) => reading.failures.add_message(message, stop),
            }
            if size_bytes >= CHUNK_BYTES {
                self.hand_over(std::mem::take(&mut messages), reading);
                size_bytes = 0;
            }
        });
        self.hand_over(messages, reading);
    }

    /// Makes documents of the rows in the columns, which came from these messages.
    fn hand_over(&mut self, messages: Vec<(usize, Op)>, reading: &mut Reading<'_>) {
        let Reading { shaping, documents, failures, .. } = reading;
        let schema = schema_of(&self.payload.fields());
        let finished = self.payload.finish(schema.fields());
        let nulls = &finished.presence.explicit_nulls;
        self.filled.resize(finished.arrays.len(), (0, false));
        for (place, (array, (values, has_null))) in
            finished.arrays.iter().zip(&mut self.filled).enumerate()
        {
            *values += (array.len() - array.null_count()) as u64;
            *has_null |= nulls.contains_key(&place);
        }
        let columns = schema.fields().iter().zip(&finished.arrays).enumerate();
        let columns: Vec<_> =
            columns.filter(|(_, (field, _))| shaping.needs(field.name())).collect();
        for (at, (message, op)) in messages.into_iter().enumerate() {
            let Documents { tape, rows, rescued, .. } = documents;
            if rows.last().is_none_or(|it| it.message != message) {
                tape.begin_message();
            }
            let mut row =
                Row { message, op, at: tape.len(), rescued: rescued.len()..0, ..Row::default() };
            let written = tape.begin(Kind::Object).map_err(Stop::from).and_then(|()| {
                let mut present = columns.iter().filter(|(place, (_, array))| {
                    array.is_valid(at) || nulls.get(place).is_some_and(|it| it.value(at))
                });
                present.try_for_each(|(_, (field, array))| {
                    put_field(
                        tape,
                        field.name(),
                        array,
                        at,
                        Manner { is_json: is_json(field), ..Manner::default() },
                    )
                })
            });
            if let Err(stop) = written {
                tape.abandon_from(row.at);
                failures.add(&row, stop);
                continue;
            }
            tape.end();
            if let Some(texts) = finished.rescued.as_ref().filter(|it| it.is_valid(at)) {
                let entries = serde_json::from_str::<indexmap::IndexMap<_, _>>(
                    texts.as_string::<i32>().value(at),
                );
                rescued.extend(entries.unwrap_or_default());
            }
            row.rescued.end = rescued.len();
            rows.push(row);
        }
    }
}
