//! The envelope of one event. Its rows stay where they are, to be read once the operation is known.

use forebay_core::Rejection;
use strum::IntoStaticStr;

use super::source::{Source, read_text};
use super::values::is_placeholder;
use crate::reader::{Kind, Read, ReadPosition, Reader, each_field};
use crate::table::cut;

#[derive(Debug, Clone, Copy, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase", const_into_str)]
pub(crate) enum Operation {
    Snapshot,
    Insert,
    Update,
    Delete,
    Truncate,
}

/// A row as it was before or after a change.
pub(crate) struct Image {
    pub(crate) place: ReadPosition,
    /// The fields that have a placeholder for a value.
    pub(crate) unavailable: Vec<String>,
}

/// Its buffers serve one event after another.
#[derive(Default)]
pub(crate) struct Event {
    pub(crate) before: Option<Image>,
    pub(crate) after: Option<Image>,
    pub(crate) source: Source,
    op: String,
}

/// Which fields an envelope has, which tells what it is if it has no `op`.
#[derive(Default)]
struct Seen {
    source: bool,
    time: bool,
    status: bool,
    event_count: bool,
    ddl: bool,
    other: bool,
}

impl Event {
    /// Passes an event. `None` for one that changes no row, such as a heartbeat.
    pub(crate) fn read(&mut self, reader: &mut impl Reader) -> Read<Option<Operation>> {
        if reader.peek()? != Kind::Object {
            reader.skip()?;
            return Err(no_event("it is no object").into());
        }
        (self.before, self.after) = (None, None);
        self.op.clear();
        self.source.clear();
        let mut seen = Seen::default();
        each_field(reader, |reader| {
            let flag = match reader.key()?.0 {
                "before" => return Image::read(reader).map(|it| self.before = it),
                "after" => return Image::read(reader).map(|it| self.after = it),
                "op" => return read_text(reader, &mut self.op),
                "source" => return self.source.read(reader).map(|it| seen.source = it),
                "ts_ms" | "ts_us" | "ts_ns" => &mut seen.time,
                "status" => &mut seen.status,
                "event_count" => &mut seen.event_count,
                "ddl" | "tableChanges" => &mut seen.ddl,
                _ => &mut seen.other,
            };
            *flag = true;
            reader.skip()
        })?;
        Ok(self.operation(&seen)?)
    }

    fn operation(&self, seen: &Seen) -> Result<Option<Operation>, Rejection> {
        let has_rows = self.before.is_some() || self.after.is_some();
        let is_heartbeat = seen.time && !(seen.other || seen.status || seen.source);
        let is_aside = is_heartbeat || seen.status && seen.event_count || seen.ddl && seen.source;
        let operation = match self.op.as_str() {
            "" if is_aside && !has_rows => return Ok(None),
            "" => return Err(no_event("it has no `op`")),
            _ if !(seen.source || has_rows) => return Err(no_event("it has no `source`")),
            "m" => return Ok(None),
            "r" => Operation::Snapshot,
            "c" => Operation::Insert,
            "u" => Operation::Update,
            "d" => return Ok(Some(Operation::Delete)),
            "t" => return Ok(Some(Operation::Truncate)),
            other => {
                return Err(Rejection::new(format!(
                    "the Debezium event has the unknown operation {:?}, where `op` is r, c, u, d, t \
                     or m; check the connector's transforms, or drop this message",
                    cut(other)
                )));
            }
        };
        match self.after {
            Some(_) => Ok(Some(operation)),
            None => Err(no_event("it has no row in `after`")),
        }
    }
}

fn no_event(why: &str) -> Rejection {
    Rejection::new(format!(
        "the body is not a Debezium change event: {why}; remove a transform such as \
         `ExtractNewRecordState` from the connector, or remove `unwrap`"
    ))
}

impl Image {
    fn read(reader: &mut impl Reader) -> Read<Option<Self>> {
        match reader.peek()? {
            Kind::Null => return reader.skip().map(|()| None),
            Kind::Object => {}
            _ => {
                let reason = "`before` or `after` is not an object, as in MongoDB's events; \
                              `unwrap = \"debezium\"` reads those of SQL databases, so use `rows`";
                return Err(Rejection::new(reason).into());
            }
        }
        let mut image = Self { place: reader.place(), unavailable: Vec::new() };
        each_field(reader, |reader| {
            let key_place = reader.place();
            reader.key()?;
            if is_placeholder(reader)? {
                image.unavailable.push(reader.key_at(key_place)?.0);
            }
            Ok(())
        })?;
        Ok(Some(image))
    }

    /// Where a field's value is, unless it is null, missing or a placeholder.
    pub(crate) fn find(&self, reader: &mut impl Reader, name: &str) -> Read<Option<ReadPosition>> {
        let mut found = None;
        reader.seek(self.place);
        each_field(reader, |reader| {
            let key = reader.key()?.0;
            let is_it = key == name || found.is_none() && key.eq_ignore_ascii_case(name);
            let is_it = is_it && !self.unavailable.iter().any(|it| it == key);
            if is_it && reader.peek()? != Kind::Null {
                found = Some(reader.place());
            }
            reader.skip()
        })?;
        Ok(found)
    }
}
