//! JSON inside a string, on the way to a document's rows.
//!
//! A document is read in place. Only when a path meets a string does that end with
//! [`Stop::Embedded`](crate::reader::Stop), and the document is then read again from a copy in which
//! such strings have become their JSON.

use std::sync::{Arc, LazyLock};

use serde_json::value::RawValue;

use crate::format::Visitor;
use crate::json::JsonReader;
use crate::reader::{Kind, Read, Reader, Scalar, each_field, each_item};
use crate::schema::PathStep;
use crate::tape::Tape;
use crate::text::BodyText;
use crate::types::Type;
use crate::write_bare;

pub(crate) const ENTER_STRING: &str =
    "declare that column as `json` or a `struct`, or make the string the row with `rows`";

/// The paths along which strings are entered.
#[derive(Default)]
pub(crate) struct Reach {
    pub(crate) rows: Vec<PathStep>,
    /// Whether `rows` ends in `[*]`, which takes an object as one row.
    pub(crate) ends_in_items: bool,
    /// Whether a row that is a string of JSON stands for that JSON.
    pub(crate) enters_rows: bool,
    /// Those of the declared columns that start outside the row.
    pub(crate) columns: Vec<Vec<PathStep>>,
}

#[derive(Clone, Copy)]
struct Way<'a> {
    steps: &'a [PathStep],
    is_to_rows: bool,
}

/// Whether a text can only be meant as an object, or a list of them.
pub(crate) fn is_meant_as_rows(text: &str) -> bool {
    let mut signs = text.bytes().filter(|it| !it.is_ascii_whitespace());
    matches!(
        [signs.next(), signs.next(), signs.next()],
        [Some(b'{'), Some(b'"'), _]
            | [Some(b'['), Some(b'{'), _]
            | [Some(b'{'), Some(b'}'), None]
            | [Some(b'['), Some(b']'), None]
    )
}

/// Whether a text starts as an object or an array does.
pub(crate) fn may_be_nested(text: &str) -> bool {
    text.trim_ascii_start().starts_with(['{', '['])
}

/// Reads the JSON in a text with `read`, which must pass one value.
pub(crate) fn within<T>(text: &str, read: impl FnOnce(&mut JsonReader<'_>) -> Read<T>) -> Read<T> {
    let (source, mut unescaped) = (BodyText::inner(text), String::new());
    let mut reader = JsonReader::new(&source, &mut unescaped);
    let value = read(&mut reader)?;
    reader.finish().map(|()| value)
}

pub(crate) fn is_json(text: &str) -> bool {
    within(text, |reader| reader.skip()).is_ok()
}

/// Adds the JSON in a text to a tape, and says whether there is any.
pub(crate) fn copy_text(text: &str, tape: &mut Tape) -> Read<bool> {
    if !is_json(text) {
        return Ok(false);
    }
    within(text, |reader| copy_value(reader, tape)).map(|()| true)
}

/// Passes a value of JSON, and adds it to a tape whose other values may have types.
pub(crate) fn copy_value(reader: &mut impl Reader, tape: &mut Tape) -> Read {
    Copier { reach: &Reach::default(), tape }.copy(reader, &[], true)
}

struct Copier<'a> {
    reach: &'a Reach,
    tape: &'a mut Tape,
}

impl Copier<'_> {
    fn copy(&mut self, reader: &mut impl Reader, ways: &[Way<'_>], is_json: bool) -> Read {
        self.tape.check_copy()?;
        let kind = reader.peek()?;
        if matches!(kind, Kind::Null | Kind::Scalar) {
            return self.scalar(reader.scalar()?, ways, is_json);
        }
        self.tape.begin(kind)?;
        if kind == Kind::Array {
            each_item(reader, |reader, index| {
                let onward = |way: &Way<'_>| match way.steps.first() {
                    Some(PathStep::Index(wanted)) => (*wanted == index).then_some(1),
                    Some(PathStep::Any) => Some(1),
                    Some(PathStep::Key(_)) | None => way.is_to_rows.then_some(0),
                };
                self.copy(reader, &advanced(ways, onward), is_json)
            })?;
        } else {
            each_field(reader, |reader| {
                let (key, kind) = reader.key()?;
                self.tape.key(key, kind);
                let onward = |way: &Way<'_>| match way.steps {
                    [PathStep::Any] if way.is_to_rows && self.reach.ends_in_items => None,
                    [PathStep::Any, ..] => Some(1),
                    [PathStep::Key(wanted), ..] => wanted.eq_ignore_ascii_case(key).then_some(1),
                    _ => None,
                };
                let ways = advanced(ways, onward);
                self.copy(reader, &ways, is_json)
            })?;
        }
        self.tape.end();
        Ok(())
    }

    fn scalar(&mut self, value: Scalar<'_>, ways: &[Way<'_>], is_of_json: bool) -> Read {
        let enters = |text, way: &Way<'_>| match way.steps {
            [] => way.is_to_rows && self.reach.enters_rows && is_meant_as_rows(text),
            _ => may_be_nested(text),
        };
        match value {
            Scalar::Text(text) if ways.iter().any(|way| enters(text, way)) && is_json(text) => {
                return within(text, |reader| self.copy(reader, ways, true));
            }
            // Beside typed values, JSON's fractions would pass for decimals.
            Scalar::Decimal { .. } if is_of_json => {
                let mut text = Vec::new();
                write_bare(value, &mut text);
                self.tape.scalar(Scalar::Number(&String::from_utf8_lossy(&text)));
            }
            _ => self.tape.scalar(value),
        }
        Ok(())
    }
}

/// The ways that go on, each without the steps that `onward` has counted.
fn advanced<'a>(ways: &[Way<'a>], onward: impl Fn(&Way<'a>) -> Option<usize>) -> Vec<Way<'a>> {
    ways.iter().filter_map(|way| Some(Way { steps: &way.steps[onward(way)?..], ..*way })).collect()
}

/// Shows another visitor each document with its strings entered.
pub(crate) struct Entering<'a, V> {
    pub(crate) reach: &'a Reach,
    pub(crate) visitor: &'a mut V,
}

impl<V: Visitor> Visitor for Entering<'_, V> {
    /// The writer knew only of a string, so the values tell which columns they need.
    fn writer_type(&mut self, _: &Arc<Type>) -> Read {
        static ANY: LazyLock<Arc<Type>> = LazyLock::new(|| Arc::new(Type::Json));
        self.visitor.writer_type(&ANY)
    }

    fn rescued_before(&mut self, path: String, value: &RawValue) {
        self.visitor.rescued_before(path, value);
    }

    fn tombstone(&mut self) -> Read {
        self.visitor.tombstone()
    }

    fn document(&mut self, reader: &mut impl Reader) -> Read {
        let (reach, mut tape) = (self.reach, Tape::default());
        let columns = reach.columns.iter().map(|steps| Way { steps, is_to_rows: false });
        let ways: Vec<_> = columns.chain([Way { steps: &reach.rows, is_to_rows: true }]).collect();
        Copier { reach, tape: &mut tape }.copy(reader, &ways, false)?;
        self.visitor.document(&mut tape.reader())
    }
}
