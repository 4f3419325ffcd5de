//! Reads the rows of a chunk's messages as documents.

use std::sync::Arc;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use forebay_core::{Fault, Notices, Outcome, Record};
use serde_json::value::RawValue;

use super::cells::{Manner, put_field};
use super::documents::{Documents, Row, copy_fields, name_of};
use super::settings::Shaping;
use super::shaper::Failures;
use crate::advice::Findings;
use crate::format::{Body, Parser, Visitor};
use crate::limits::{CHUNK_BYTES, MAX_ROWS_A_MESSAGE, too_many_rows};
use crate::payload::{Payload, tombstone_rows};
use crate::reader::{KeyKind, Kind, KnownKey, Read, Reader, Scalar, Stop, each_field};
use crate::replay::types_of;
use crate::spec::{Mode, Spec};
use crate::table::{Inherited, Parents, Selector, VALUE};
use crate::tape::Tape;
use crate::types::{Type, schema_of};
use crate::{RowSpec, TableSchema, is_json};

pub(super) enum Source {
    /// Nothing is needed from the body, so each message is one empty row.
    Unread,
    Inferred(Box<Inferred>),
    Declared(Box<Declared>),
}

pub(super) struct Inferred {
    parser: Parser,
    selector: Selector,
    /// The latest writer's type, and that of the shaped rows.
    types: Option<(Arc<Type>, Arc<Type>)>,
    keys: KeyOrder,
}

/// The keys of the first rows in their order, each with whether it is needed. Rows tend to be alike.
#[derive(Default)]
struct KeyOrder(Vec<(KnownKey, bool)>);

impl KeyOrder {
    const LONGEST: usize = 200;

    /// Passes an object, and adds the fields that are needed to the open object of a tape.
    fn copy(&mut self, reader: &mut impl Reader, shaping: &Shaping, tape: &mut Tape) -> Read {
        let mut place = 0;
        each_field(reader, |reader| {
            let is_needed = match self.0.get(place) {
                Some((key, is_needed)) if reader.take_key(key) => {
                    if *is_needed {
                        tape.key(&key.text, KeyKind::Plain);
                    }
                    *is_needed
                }
                _ => {
                    let (key, kind) = reader.key()?;
                    let is_needed = shaping.needs(key);
                    if is_needed {
                        tape.key(key, kind);
                    }
                    if place == self.0.len() && place < Self::LONGEST && kind == KeyKind::Plain {
                        self.0.push((KnownKey::new(key), is_needed));
                    }
                    is_needed
                }
            };
            place += 1;
            if is_needed { tape.copy_from(reader) } else { reader.skip() }
        })
    }
}

pub(super) struct Declared {
    payload: Payload,
    /// For each column, how many values it has had, and whether it has had a null.
    filled: Vec<(u64, bool)>,
}

/// A chunk that is being read.
pub(super) struct Reading<'a> {
    pub(super) spec: &'a Spec,
    pub(super) shaping: &'a Shaping,
    pub(super) records: &'a [Record],
    pub(super) documents: &'a mut Documents,
    pub(super) failures: &'a mut Failures,
}

impl Source {
    pub(super) fn new(unshaped: Option<&RowSpec>) -> Self {
        match unshaped.and_then(|it| it.decoding.payload.clone()) {
            None => Self::Unread,
            Some(spec) if spec.declared.is_some() => Self::Declared(Box::new(Declared {
                payload: Payload::new(spec, None),
                filled: Vec::new(),
            })),
            Some(spec) => {
                let (parser, selector) =
                    (Parser::new(&spec.format), Selector::new(&spec, Parents::All));
                Self::Inferred(Box::new(Inferred {
                    parser,
                    selector,
                    types: None,
                    keys: KeyOrder::default(),
                }))
            }
        }
    }

    /// Fetches what these messages need before they can be parsed.
    pub(super) async fn prepare(
        &mut self,
        records: &mut [Record],
        reads_keys: bool,
        notices: &Notices,
    ) -> Result<(), Fault> {
        match self {
            Self::Unread => Ok(()),
            Self::Inferred(it) => it.parser.prepare(records, reads_keys, notices).await,
            Self::Declared(it) => it.payload.parser.prepare(records, reads_keys, notices).await,
        }
    }

    pub(super) fn read(&mut self, reading: &mut Reading<'_>) {
        match self {
            Self::Unread => {
                (0..reading.records.len()).for_each(|it| add_empty_row(reading.documents, it))
            }
            Self::Inferred(inferred) => {
                (0..reading.records.len()).for_each(|it| inferred.read(reading, it))
            }
            Self::Declared(declared) => declared.read(reading),
        }
    }

    /// Says where a declared schema may not suit the messages.
    pub(super) fn advise(
        &self,
        spec: &RowSpec,
        found: &TableSchema,
        outcome: &Outcome,
        notices: &Notices,
    ) {
        if let Self::Declared(declared) = self {
            let (payload, filled) = (&declared.payload, &declared.filled[..]);
            spec.decoding.advice.give(notices, &Findings { spec, payload, found, filled, outcome });
        }
    }
}

fn add_empty_row(documents: &mut Documents, message: usize) {
    documents.rows.push(Row { message, at: documents.tape.len(), ..Row::default() });
    documents.tape.begin(Kind::Object).expect("nothing else is open");
    documents.tape.end();
}

impl Inferred {
    fn read(&mut self, reading: &mut Reading<'_>, message: usize) {
        self.parser.enters_strings = false;
        let mut read = self.try_read(reading, message);
        if matches!(read, Err(Stop::Embedded(_))) {
            self.parser.enters_strings = true;
            read = self.try_read(reading, message);
        }
        if let Err(stop) = read {
            reading.failures.add_message(message, stop);
        }
    }

    fn try_read(&mut self, reading: &mut Reading<'_>, message: usize) -> Read {
        let Reading { spec, shaping, records, documents, .. } = reading;
        let (record, first_row, first_token) =
            (&records[message], documents.rows.len(), documents.tape.len());
        let row = Row { message, rescued: documents.rescued.len()..0, ..Row::default() };
        let (keys, outer_places) = (&mut self.keys, Vec::new());
        let collector = &mut Collector { shaping, keys, documents, row, first_row, outer_places };
        let mut visitor = Rows { collector, selector: &mut self.selector, types: &mut self.types };
        let types = spec.reads_types.then(|| types_of(&record.message)).flatten();
        let read = match Body::of(record, types) {
            Some(body) => self.parser.read(body, &mut visitor),
            None => visitor.tombstone(),
        };
        if read.is_err() {
            documents.rows.truncate(first_row);
            documents.tape.abandon_from(first_token);
        } else if spec.mode != Mode::Payload && documents.rows.len() == first_row {
            // A whole message is judged even if its body has no row.
            add_empty_row(documents, message);
        }
        read
    }
}

/// Copies the rows of one message.
struct Collector<'a> {
    shaping: &'a Shaping,
    keys: &'a mut KeyOrder,
    documents: &'a mut Documents,
    /// What the next row starts from.
    row: Row,
    first_row: usize,
    /// Where in the document the outer values of the last row are.
    outer_places: Vec<usize>,
}

struct Rows<'a, 'b> {
    collector: &'a mut Collector<'b>,
    selector: &'a mut Selector,
    types: &'a mut Option<(Arc<Type>, Arc<Type>)>,
}

impl Visitor for Rows<'_, '_> {
    fn writer_type(&mut self, kind: &Arc<Type>) -> Read {
        if !self.types.as_ref().is_some_and(|it| Arc::ptr_eq(&it.0, kind)) {
            let shaped =
                self.collector.shaping.writer_type(&self.selector.row_of(kind).unwrap_or_default());
            *self.types = Some((kind.clone(), Arc::new(shaped)));
        }
        self.collector.row.writer_type = self.types.as_ref().map(|it| it.1.clone());
        Ok(())
    }

    fn rescued_before(&mut self, path: String, value: &RawValue) {
        self.collector.documents.rescued.push((path, value.to_owned()));
    }

    fn tombstone(&mut self) -> Read {
        let Collector { shaping, documents, row, .. } = self.collector;
        let payload = shaping.payload().expect("it is being read");
        if !shaping.is_whole_messages && tombstone_rows(payload)? > 0 {
            add_empty_row(documents, row.message);
        }
        Ok(())
    }

    fn document(&mut self, reader: &mut impl Reader) -> Read {
        self.collector.outer_places.clear();
        self.collector.row.outer = 0..0;
        self.selector.each_row(reader, &mut |reader, outer| self.collector.add(reader, outer))
    }
}

impl Collector<'_> {
    fn add(&mut self, reader: &mut impl Reader, outer: &[Inherited]) -> Read {
        let Documents { tape, rows, rescued, outer: copies, is_xml } = &mut *self.documents;
        if rows.len() - self.first_row >= MAX_ROWS_A_MESSAGE {
            return Err(too_many_rows().into());
        }
        (self.row.at, self.row.is_bare) = (tape.len(), reader.peek()? != Kind::Object);
        tape.begin(Kind::Object)?;
        if self.row.is_bare {
            tape.key(VALUE, KeyKind::Plain);
            tape.copy_from(reader)?;
        } else if *is_xml {
            copy_fields(reader, tape, |key| self.shaping.needs(key))?;
        } else {
            self.keys.copy(reader, self.shaping, tape)?;
        }
        tape.end();
        if !outer.iter().map(|it| it.place.at).eq(self.outer_places.iter().copied()) {
            let (end, first) = (reader.place(), copies.len());
            for outer in outer.iter().filter(|it| self.shaping.needs(name_of(it).0)) {
                copies.push(Inherited { place: tape.place(), is_key: false, ..outer.clone() });
                reader.seek(outer.place);
                match outer.is_key {
                    true => tape.scalar(Scalar::Text(reader.key()?.0)),
                    false => tape.copy_from(reader)?,
                }
            }
            reader.seek(end);
            (self.row.outer, self.outer_places) =
                (first..copies.len(), outer.iter().map(|it| it.place.at).collect());
        }
        self.row.rescued.end = rescued.len();
        rows.push(self.row.clone());
        self.row.rescued.start = rescued.len();
        Ok(())
    }
}

impl Declared {
    fn read(&mut self, reading: &mut Reading<'_>) {
        let (mut messages, mut size_bytes) = (Vec::new(), 0);
        for (message, record) in reading.records.iter().enumerate() {
            let write = |payload: &mut Payload| {
                payload.write(Body::of(record, None).map(Into::into), false, 0)
            };
            let mut written = write(&mut self.payload);
            if matches!(written, Err(Stop::Full)) {
                self.hand_over(
                    std::mem::take(&mut messages),
                    reading.shaping,
                    reading.documents,
                    reading.failures,
                );
                written = write(&mut self.payload);
            }
            match written {
                Ok(written) => {
                    messages.extend(std::iter::repeat_n(message, written.rows));
                    size_bytes += written.size_bytes;
                }
                Err(stop) => reading.failures.add_message(message, stop),
            }
            if size_bytes >= CHUNK_BYTES {
                self.hand_over(
                    std::mem::take(&mut messages),
                    reading.shaping,
                    reading.documents,
                    reading.failures,
                );
                size_bytes = 0;
            }
        }
        self.hand_over(messages, reading.shaping, reading.documents, reading.failures);
    }

    /// Makes documents of the rows in the columns, which came from these messages.
    fn hand_over(
        &mut self,
        messages: Vec<usize>,
        shaping: &Shaping,
        documents: &mut Documents,
        failures: &mut Failures,
    ) {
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
        for (at, message) in messages.into_iter().enumerate() {
            let Documents { tape, rows, rescued, .. } = documents;
            let mut row =
                Row { message, at: tape.len(), rescued: rescued.len()..0, ..Row::default() };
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
