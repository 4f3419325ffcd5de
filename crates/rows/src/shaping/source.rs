//! Reads the rows of a chunk's messages as documents.

use std::sync::Arc;

use forebay_core::{Notices, Outcome, Record};
use serde_json::value::RawValue;

use super::changes::{Events, MessageKeys};
use super::declared::Declared;
use super::documents::{Documents, Row, copy_fields, name_of};
use super::failures::Failures;
use super::settings::Shaping;
use crate::advice::Findings;
use crate::format::{Body, Parser, Visitor};
use crate::infer::Shape;
use crate::keyed::{Facts, Op};
use crate::limits::{MAX_ROWS_A_MESSAGE, too_many_rows};
use crate::payload::tombstone_rows;
use crate::reader::{KeyKind, Kind, KnownKey, Read, Reader, Scalar, Stop, each_field};
use crate::replay::types_of;
use crate::spec::{Mode, PayloadSpec, Spec, Tombstones};
use crate::table::{Inherited, Parents, Selector, VALUE};
use crate::tape::Tape;
use crate::types::Type;
use crate::{RowSpec, TableSchema};

pub(super) enum Source {
    /// Nothing is needed from the body, so each message is one empty row.
    Unread,
    Inferred(Box<Inferred>),
    Declared(Box<Declared>),
    /// With a declared schema, that reads the events' rows.
    Events(Box<Events>, Option<Box<(Declared, Documents)>>),
}

/// The latest writers' types of rows, each with what shaping makes of it.
#[derive(Default)]
pub(super) struct RowTypes(Vec<(Arc<Type>, Arc<Type>)>);

impl RowTypes {
    const KEPT: usize = 100;

    pub(super) fn of(&mut self, kind: &Arc<Type>, shaping: &Shaping) -> Arc<Type> {
        if let Some((_, shaped)) = self.0.iter().find(|it| Arc::ptr_eq(&it.0, kind)) {
            return shaped.clone();
        }
        let fields = if let Type::Struct(fields) = &**kind { &fields[..] } else { &[] };
        let shaped =
            Arc::new(shaping.writer_type(&Vec::from_iter(fields.iter().map(Shape::of_field))));
        self.0.truncate(Self::KEPT - 1);
        self.0.insert(0, (kind.clone(), shaped.clone()));
        shaped
    }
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
pub(super) struct KeyOrder(Vec<(KnownKey, bool)>);

impl KeyOrder {
    const LONGEST: usize = 200;

    /// Passes an object, and adds the fields that are needed to the open object of a tape.
    pub(super) fn copy<R: Reader>(
        &mut self,
        reader: &mut R,
        shaping: &Shaping,
        tape: &mut Tape,
        copy_value: impl Fn(&mut Tape, &mut R) -> Read,
    ) -> Read {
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
            if is_needed { copy_value(tape, reader) } else { reader.skip() }
        })
    }
}

/// A chunk that is being read.
pub(super) struct Reading<'a> {
    pub(super) spec: &'a Spec,
    pub(super) shaping: &'a Shaping,
    pub(super) records: &'a [Record],
    pub(super) documents: &'a mut Documents,
    pub(super) failures: &'a mut Failures,
    /// For each message, if rows are changes.
    pub(super) facts: &'a mut [Facts],
    pub(super) keys: &'a mut MessageKeys,
}

impl Reading<'_> {
    /// Reads the messages for which there is room, and leaves only those in `records`.
    #[inline]
    pub(super) fn each_message(&mut self, mut read: impl FnMut(&mut Self, usize)) {
        for message in 0..self.records.len() {
            if !self.failures.has_room(message, self.documents.tape.size_bytes()) {
                self.records = &self.records[..message];
                break;
            }
            self.documents.tape.begin_message();
            read(self, message);
        }
    }
}

impl Source {
    pub(super) fn new(unshaped: Option<&RowSpec>) -> Self {
        match unshaped.and_then(|it| it.decoding.payload.clone()) {
            None => Self::Unread,
            Some(spec) if spec.is_debezium() => {
                let declared = || Box::new((Declared::new(spec.clone()), Documents::default()));
                Self::Events(Box::new(Events::new(&spec)), spec.declared.is_some().then(declared))
            }
            Some(spec) if spec.declared.is_some() => Self::Declared(Box::new(Declared::new(spec))),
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

    pub(super) fn parser(&mut self) -> Option<&mut Parser> {
        match self {
            Self::Unread => None,
            Self::Inferred(it) => Some(&mut it.parser),
            Self::Declared(it) => Some(&mut it.payload.parser),
            Self::Events(it, _) => Some(&mut it.parser),
        }
    }

    /// Reads the leading records, and leaves only those in `reading`.
    pub(super) fn read(&mut self, reading: &mut Reading<'_>) {
        match self {
            Self::Unread => (0..reading.records.len())
                .for_each(|it| _ = reading.documents.add_empty_row(it, Op::Upsert)),
            Self::Inferred(it) => reading.each_message(|reading, place| it.read(reading, place)),
            Self::Declared(declared) => declared.read(reading, None),
            Self::Events(events, declared) => {
                events.read(reading);
                if let Some((declared, rows)) =
                    declared.as_deref_mut().filter(|_| !events.skips_rows)
                {
                    rows.clear();
                    std::mem::swap(rows, reading.documents);
                    declared.read(reading, Some(rows));
                }
            }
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
        let declared = match self {
            Self::Unread | Self::Inferred(_) => None,
            Self::Declared(declared) => Some(&**declared),
            Self::Events(events, declared) => {
                events.advise(notices, declared.is_some());
                declared.as_ref().map(|it| &it.0)
            }
        };
        if let Some(declared) = declared {
            let (payload, filled) = (&declared.payload, &declared.filled[..]);
            spec.decoding.advice.give(notices, &Findings { spec, payload, found, filled, outcome });
        }
    }
}

/// The key of a delete is filled in later.
pub(super) fn tombstone_op(payload: &PayloadSpec) -> Op {
    if payload.tombstones == Tombstones::Delete { Op::Delete } else { Op::Upsert }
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
            documents.add_empty_row(message, Op::Upsert);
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
            documents.add_empty_row(row.message, tombstone_op(payload));
        }
        Ok(())
    }

    fn document(&mut self, reader: &mut impl Reader) -> Read {
        // Some producers spell a tombstone so, and it would blank its key's row.
        let payload = self.collector.shaping.payload();
        if payload.is_some_and(|it| it.tombstones == Tombstones::Delete)
            && reader.peek()? == Kind::Null
        {
            return reader.skip().and_then(|()| self.tombstone());
        }
        self.collector.outer_places.clear();
        self.collector.row.outer = 0..0;
        self.selector.each_row(reader, &mut |reader, outer| self.collector.add(reader, outer))
    }
}

impl Collector<'_> {
    fn add(&mut self, reader: &mut impl Reader, outer: &[Inherited]) -> Read {
        let Documents { tape, rows, rescued, outer: copies, is_xml } = &mut *self.documents;
        let count = rows.len() - self.first_row;
        if count >= MAX_ROWS_A_MESSAGE {
            return Err(too_many_rows().into());
        }
        tape.check_message(count * size_of::<Row>())?;
        (self.row.at, self.row.is_bare) = (tape.len(), reader.peek()? != Kind::Object);
        tape.begin(Kind::Object)?;
        if self.row.is_bare {
            tape.key(VALUE, KeyKind::Plain);
            tape.copy_from(reader)?;
        } else if *is_xml {
            copy_fields(reader, tape, |key| self.shaping.needs(key))?;
        } else {
            self.keys.copy(reader, self.shaping, tape, Tape::copy_from)?;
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
