//! Makes the rows of Debezium's events.

use std::sync::Arc;

use forebay_core::{Message, Notices, Rejection};

use super::message_key::{Form, MessageKeys};
use super::rules::ChangeRules;
use crate::debezium::{
    Event, Hints, Image, NEW_KEY, OLD_KEY, Operation, SourceTable, copy_as_declared,
    copy_undeclared, is_blank,
};
use crate::format::{Body, Parser, Visitor};
use crate::json::ConnectSchema;
use crate::keyed::{Facts, Op};
use crate::payload::tombstone_rows;
use crate::reader::{KeyKind, Kind, Read, Reader, Scalar, Stop, each_field};
use crate::shaping::documents::{Documents, Row, is_alike};
use crate::shaping::settings::Shaping;
use crate::shaping::source::{KeyOrder, Reading, RowTypes};
use crate::spec::{PayloadSpec, Tombstones};
use crate::tape::Tape;
use crate::types::Type;

pub(in crate::shaping) struct Events {
    pub(in crate::shaping) parser: Parser,
    /// Whether only the envelope is needed, so that each event is one empty row.
    pub(in crate::shaping) skips_rows: bool,
    event: Event,
    buffers: Buffers,
}

#[derive(Default)]
struct Buffers {
    /// A row without the values that Debezium made up.
    cleaned: Tape,
    typed: Tape,
    order: KeyOrder,
    types: RowTypes,
    /// The latest writer's type, and that of its rows.
    row_type: Option<(Arc<Type>, Option<Arc<Type>>)>,
    hints: Hints,
}

/// Reads one message.
struct Opener<'a> {
    event: &'a mut Event,
    rows: Rows<'a>,
    is_read: bool,
}

struct Rows<'a> {
    shaping: &'a Shaping,
    rules: &'a ChangeRules,
    message: (usize, &'a Message),
    skips_rows: bool,
    schema: Option<&'a ConnectSchema>,
    /// That of the rows, if the format gives types.
    kind: Option<Arc<Type>>,
    buffers: &'a mut Buffers,
    keys: &'a mut MessageKeys,
    facts: &'a mut Facts,
    documents: &'a mut Documents,
}

impl Events {
    pub(in crate::shaping) fn new(spec: &PayloadSpec) -> Self {
        let (event, buffers) = Default::default();
        Self { parser: Parser::new(&spec.format), skips_rows: false, event, buffers }
    }

    pub(in crate::shaping) fn read(&mut self, reading: &mut Reading<'_>) {
        reading.each_message(|reading, message| {
            let (rows, tokens) = (reading.documents.rows.len(), reading.documents.tape.len());
            if let Err(stop) = self.read_message(reading, message) {
                reading.documents.rows.truncate(rows);
                reading.documents.tape.abandon_from(tokens);
                reading.failures.add_message(message, stop);
            } else if reading.shaping.is_whole_messages && reading.documents.rows.len() == rows {
                reading.documents.add_empty_row(message, Op::Upsert);
            }
        });
    }

    fn read_message(&mut self, reading: &mut Reading<'_>, message: usize) -> Read {
        let Reading { shaping, records, documents, facts, keys, .. } = reading;
        let (record, rules) = (&records[message], shaping.changes.as_ref().expect("it has events"));
        let body = Body::of(record, None);
        let opened = body.map(|it| rules.event_schemas.open(it.bytes)).transpose()?;
        let rows = Rows {
            shaping,
            rules,
            message: (message, &record.message),
            skips_rows: self.skips_rows,
            schema: opened.as_ref().and_then(|it| it.1.as_deref()),
            kind: None,
            buffers: &mut self.buffers,
            keys,
            facts: &mut facts[message],
            documents,
        };
        let mut opener = Opener { event: &mut self.event, rows, is_read: false };
        let Some((body, (bytes, _))) = body.zip(opened.as_ref()) else { return opener.tombstone() };
        self.parser.read(Body { bytes, ..body }, &mut opener).map_err(|mut stop| {
            if let Stop::Reject(rejection) = &mut stop {
                let start = bytes.as_ptr().addr() - body.bytes.as_ptr().addr();
                rejection.byte_offset = rejection.byte_offset.map(|it| it + start as u64);
            }
            stop
        })
    }

    pub(in crate::shaping) fn advise(&self, notices: &Notices, is_declared: bool) {
        self.buffers.hints.give(notices, is_declared);
    }
}

impl Visitor for Opener<'_> {
    fn writer_type(&mut self, kind: &Arc<Type>) -> Read {
        let known = &mut self.rows.buffers.row_type;
        if !known.as_ref().is_some_and(|it| Arc::ptr_eq(&it.0, kind)) {
            let fields = if let Type::Struct(fields) = &**kind { &fields[..] } else { &[] };
            let after = fields.iter().find(|it| it.name == "after");
            *known = Some((kind.clone(), after.map(|it| Arc::new(it.kind.clone()))));
        }
        self.rows.kind = known.as_ref().and_then(|it| it.1.clone());
        Ok(())
    }

    fn document(&mut self, reader: &mut impl Reader) -> Read {
        if std::mem::replace(&mut self.is_read, true) {
            let reason = "the body has more than one Debezium event; send each as a message";
            return Err(Rejection::new(reason).into());
        }
        if reader.peek()? == Kind::Null {
            return reader.skip().and_then(|()| self.tombstone());
        }
        let Some(operation) = self.event.read(reader)? else { return Ok(()) };
        let (end, facts, source) = (reader.place(), &mut *self.rows.facts, &mut self.event.source);
        (facts.operation, facts.changed_micros) = (Some(operation), source.changed_micros());
        facts.table = Some(source.table(self.rows.message.1));
        match operation {
            _ if self.rows.skips_rows => self.rows.add_empty(Op::Upsert),
            Operation::Truncate => self.rows.add_empty(Op::Truncate),
            Operation::Delete => self.rows.delete(reader, self.event)?,
            _ => self.rows.upsert(reader, self.event, operation)?,
        }
        if self.rows.rules.keying.is_some() && !self.rows.skips_rows {
            self.rows.facts.source = self.event.source.position(operation);
        }
        reader.seek(end);
        Ok(())
    }

    fn tombstone(&mut self) -> Read {
        let Rows { shaping, rules, message: (place, message), keys, facts, .. } = &mut self.rows;
        let payload = shaping.payload().expect("it is being read");
        let mut table = SourceTable::of_tombstone(message, None);
        if table.topic.is_empty() && keys.read(*place, &rules.key_schemas, true).is_ok() {
            let name = keys.schema.as_ref().and_then(|it| it.name.as_deref());
            table = SourceTable::of_tombstone(message, name);
        }
        (facts.is_tombstone, facts.table) = (true, Some(Arc::new(table)));
        facts.operation = Some(Operation::Delete);
        if !shaping.is_whole_messages && tombstone_rows(payload)? > 0 {
            let is_delete = payload.tombstones == Tombstones::Delete;
            self.rows.add_empty(if is_delete { Op::Delete } else { Op::Upsert });
        }
        Ok(())
    }
}

impl Rows<'_> {
    fn delete(&mut self, reader: &mut impl Reader, event: &Event) -> Read {
        match &event.before {
            None => self.add_empty(Op::Delete),
            Some(before) => {
                let key = self.only_key(reader, event, before)?;
                self.add(reader, Op::Delete, (before, None), key.as_deref())?;
            }
        }
        if self.is_rekeyed(NEW_KEY) {
            self.add_empty(Op::Move);
        }
        Ok(())
    }

    fn upsert(&mut self, reader: &mut impl Reader, event: &Event, operation: Operation) -> Read {
        let after = event.after.as_ref().expect("an event without one is rejected");
        let is_rekeyed = operation == Operation::Insert && self.is_rekeyed(OLD_KEY);
        self.facts.replaces = operation == Operation::Update || is_rekeyed;
        if let Some(before) = &event.before
            && self.has_other_key(reader, before, after)?
            && self.only_key(reader, event, before)?.is_none()
        {
            self.add(reader, Op::Delete, (before, None), None)?;
        }
        self.add(reader, Op::Upsert, (after, event.before.as_ref()), None)
    }

    /// Whether the target follows the change of the message's key that this header tells of.
    fn is_rekeyed(&self, header: &str) -> bool {
        let has_own_key = self.rules.is_auto() || !self.rules.key_inputs.is_empty();
        has_own_key && self.message.1.header(header).is_some()
    }

    /// Whether an update changed a named column of the key.
    fn has_other_key(&self, reader: &mut impl Reader, before: &Image, after: &Image) -> Read<bool> {
        let mut differs = false;
        for name in self.rules.key_inputs.iter().map(|it| &it.names[0]) {
            let (mut old, mut new) = (Vec::new(), Vec::new());
            for (image, json) in [(before, &mut old), (after, &mut new)] {
                let Some(place) = image.find(reader, name)? else { return Ok(false) };
                reader.seek(place);
                reader.copy_json(json)?;
            }
            differs |= old != new;
        }
        Ok(differs)
    }

    /// The key's fields, if Postgres seems to have logged no others. Debezium fills those in.
    fn only_key(
        &mut self,
        reader: &mut impl Reader,
        event: &Event,
        before: &Image,
    ) -> Read<Option<Arc<[String]>>> {
        if !event.source.is_postgres() {
            return Ok(None);
        }
        let key = match self.keys.read(self.message.0, &self.rules.key_schemas, false) {
            Ok(Form::Fields) => self.keys.names.clone(),
            _ => self.rules.key_inputs.iter().map(|it| it.names[0].clone()).collect(),
        };
        let defaults = self.schema.map_or(&[][..], |it| &it.defaults);
        let (mut is_made_up, mut json) = (!key.is_empty(), Vec::new());
        reader.seek(before.place);
        each_field(reader, |reader| {
            let name = reader.key()?.0;
            if !is_made_up || key.iter().any(|it| is_alike(it, name)) {
                return reader.skip();
            }
            if let Some((_, default)) = defaults.iter().find(|it| it.0 == name) {
                let start = reader.place();
                json.clear();
                reader.copy_json(&mut json)?;
                if json.trim_ascii() == default.as_bytes() {
                    return Ok(());
                }
                reader.seek(start);
            }
            is_blank(reader).map(|it| is_made_up = it)
        })?;
        Ok(is_made_up.then_some(key))
    }

    /// A row with no fields has the types of its message's others.
    fn add_empty(&mut self, op: Op) {
        let last = self.documents.rows.last().filter(|it| it.message == self.message.0);
        let writer_type = last.and_then(|it| it.writer_type.clone());
        self.documents.add_empty_row(self.message.0, op).writer_type = writer_type;
    }

    /// Adds an image, or `only` these fields. A placeholder takes the value of the earlier image.
    fn add(
        &mut self,
        reader: &mut impl Reader,
        op: Op,
        (image, earlier): (&Image, Option<&Image>),
        only: Option<&[String]>,
    ) -> Read {
        reader.seek(image.place);
        if image.unavailable.is_empty() && only.is_none() {
            return self.add_typed(reader, op);
        }
        let mut out = std::mem::take(&mut self.buffers.cleaned);
        out.clear();
        out.begin(Kind::Object)?;
        each_field(reader, |reader| {
            let name = reader.key()?.0;
            if only.is_some_and(|only| !only.iter().any(|it| is_alike(it, name))) {
                return reader.skip();
            }
            out.key(name, KeyKind::Plain);
            let Some(name) = image.unavailable.iter().find(|it| *it == name) else {
                return out.copy_from(reader);
            };
            reader.skip()?;
            let end = reader.place();
            if !copy_earlier(reader, earlier, name, &mut out)? {
                out.scalar(Scalar::Null);
                if op == Op::Upsert {
                    self.leave_unchanged(name);
                }
            }
            reader.seek(end);
            Ok(())
        })?;
        out.end();
        let added = self.add_typed(&mut out.reader(), op);
        self.buffers.cleaned = out;
        added
    }

    fn leave_unchanged(&mut self, field: &str) {
        match self.shaping.payload().and_then(|it| it.declared.as_ref()) {
            Some(_) => self.facts.unchanged.extend(self.rules.columns_of(field).cloned()),
            None => self.facts.unchanged.push(field.to_owned()),
        }
    }

    fn add_typed(&mut self, reader: &mut impl Reader, op: Op) -> Read {
        let Buffers { typed, order, types, hints, .. } = &mut *self.buffers;
        let (shaping, at) = (self.shaping, self.documents.tape.len());
        let out = &mut self.documents.tape;
        let mut copier = Copier { shaping, order, out, kind: self.kind.clone() };
        match self.schema.and_then(|it| it.types.as_ref()) {
            Some(types) => types.read(reader, typed, &mut copier)?,
            None => copier.document(reader)?,
        }
        let is_declared = shaping.payload().is_some_and(|it| it.declared.is_some());
        let writer_type =
            copier.kind.map(|it| if is_declared { it } else { types.of(&it, shaping) });
        if writer_type.is_none() {
            hints.look(&self.documents.tape, at)?;
        }
        let row = Row { message: self.message.0, at, op, writer_type, ..Row::default() };
        self.documents.rows.push(row);
        Ok(())
    }
}

/// Says whether the earlier image has the field. A value that was too large to log is never blank.
fn copy_earlier(
    reader: &mut impl Reader,
    earlier: Option<&Image>,
    name: &str,
    out: &mut Tape,
) -> Read<bool> {
    let Some(place) = earlier.map(|it| it.find(reader, name)).transpose()?.flatten() else {
        return Ok(false);
    };
    reader.seek(place);
    if is_blank(reader)? {
        return Ok(false);
    }
    reader.seek(place);
    out.copy_from(reader).map(|()| true)
}

/// Copies a row, and takes its type.
struct Copier<'a> {
    shaping: &'a Shaping,
    order: &'a mut KeyOrder,
    out: &'a mut Tape,
    kind: Option<Arc<Type>>,
}

impl Visitor for Copier<'_> {
    fn writer_type(&mut self, kind: &Arc<Type>) -> Read {
        self.kind = Some(kind.clone());
        Ok(())
    }

    fn document(&mut self, reader: &mut impl Reader) -> Read {
        let Self { shaping, order, out, kind } = self;
        reader.peek()?;
        out.begin(Kind::Object)?;
        match shaping.payload().and_then(|it| it.declared.as_ref()) {
            None if kind.is_none() => order.copy(reader, shaping, out, copy_undeclared)?,
            None => order.copy(reader, shaping, out, Tape::copy_from)?,
            Some(declared) => each_field(reader, |reader| {
                let name = reader.key()?.0;
                out.key(name, KeyKind::Plain);
                let rules = shaping.changes.as_ref().filter(|_| kind.is_none());
                let column = rules.and_then(|it| it.columns_of(name).next());
                match column.and_then(|it| declared.type_without_pattern(it)) {
                    Some(kind) => copy_as_declared(reader, kind, out),
                    None => out.copy_from(reader),
                }
            })?,
        }
        out.end();
        Ok(())
    }
}
