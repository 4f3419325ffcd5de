//! The rows of a chunk of messages as documents on one tape, and the way to a value in one.

use std::ops::Range;
use std::sync::Arc;

use forebay_core::Rejection;
use forebay_sql::{Reference, Step};
use serde_json::value::RawValue;

use super::shared::LentTape;
use crate::embedded::{ENTER_STRING, is_meant_as_rows};
use crate::format::Visitor;
use crate::keyed::{Facts, Op};
use crate::reader::{KeyKind, Kind, Read, Reader, Scalar, each_field, each_item};
use crate::table::{Inherited, Source};
use crate::tape::Tape;
use crate::types::Type;

#[derive(Clone, Default)]
pub(super) struct Documents {
    pub(super) tape: LentTape,
    pub(super) rows: Vec<Row>,
    /// The values around the rows. The rows of one object share them.
    pub(super) outer: Vec<Inherited>,
    /// What rows had in `_rescued` already, by path.
    pub(super) rescued: Vec<(String, Box<RawValue>)>,
    /// Whether a repeated key is a list.
    pub(super) is_xml: bool,
}

#[derive(Clone, Default)]
pub(super) struct Row {
    /// Its message's place in the chunk.
    pub(super) message: usize,
    /// Where its object starts on the tape.
    pub(super) at: usize,
    pub(super) outer: Range<usize>,
    pub(super) rescued: Range<usize>,
    /// It was no object, and has been made the field `value` of one.
    pub(super) is_bare: bool,
    pub(super) op: Op,
    /// A struct of the fields whose types its writer has given.
    pub(super) writer_type: Option<Arc<Type>>,
}

/// Where on the tape a reference leads.
pub(super) enum Found {
    Nothing,
    One(usize),
    /// A list of these: repeated elements, or a field of each item of a list.
    Many(Vec<usize>),
}

/// Whether two names are equal, or differ by case alone.
#[inline(always)]
pub(super) fn is_alike(name: &str, other: &str) -> bool {
    !starts_otherwise(name, other) && (name == other || differs_by_case(name, other))
}

/// Nearly all names that differ are told apart by this, which is the hot path.
#[inline(always)]
pub(super) fn starts_otherwise(name: &str, other: &str) -> bool {
    let firsts = name.as_bytes().first().zip(other.as_bytes().first());
    firsts.is_some_and(|(a, b)| (a | b).is_ascii() && (a ^ b) & !b' ' != 0)
}

#[inline(never)]
fn differs_by_case(name: &str, other: &str) -> bool {
    name.eq_ignore_ascii_case(other)
        || (!other.is_ascii() && name.to_lowercase() == other.to_lowercase())
}

/// The name of the column that a value around a row would have.
pub(super) fn name_of(outer: &Inherited) -> (&str, KeyKind) {
    match &outer.source {
        Source::Field { name, kind, .. } => (name, *kind),
        Source::Column(_) => unreachable!("a declared schema is read before its rows are shaped"),
    }
}

impl Documents {
    pub(super) fn clear(&mut self) {
        self.tape.clear();
        self.rows.clear();
        self.outer.clear();
        self.rescued.clear();
    }

    pub(super) fn add_empty_row(&mut self, message: usize, op: Op) -> &mut Row {
        self.rows.push(Row { message, op, at: self.tape.len(), ..Row::default() });
        self.tape.begin(Kind::Object).expect("nothing else is open");
        self.tape.end();
        self.rows.last_mut().expect("it has been added")
    }

    /// Adds an object, and says where it is.
    pub(super) fn append(&mut self, object: &Tape) -> Read<usize> {
        let at = self.tape.len();
        self.tape.begin_message();
        self.tape.copy_from(&mut object.reader()).map(|()| at)
    }

    pub(super) fn find(&self, row: &Row, reference: &Reference) -> Read<Found> {
        let found = self.column(row, &reference.column);
        reference.steps.iter().try_fold(found, |found, step| self.step(found, step))
    }

    /// Where a column's value starts, if the row has one.
    pub(super) fn root(&self, row: &Row, name: &str) -> Option<usize> {
        match self.column(row, name) {
            Found::Nothing => None,
            Found::One(at) => Some(at),
            Found::Many(items) => items.first().copied(),
        }
    }

    /// A row's own field comes before one around it, which then has the suffix `_2`.
    #[inline]
    fn column(&self, row: &Row, name: &str) -> Found {
        let outer = &self.outer[row.outer.clone()];
        let around = |name| self.best(outer.iter().map(|it| (name_of(it), it.place.at)), name);
        let mut found = self.field(row.at, name);
        if matches!(found, Found::Nothing) && !outer.is_empty() {
            found = match (around(name), name.strip_suffix("_2")) {
                (Found::Nothing, Some(stem)) => around(stem),
                (found, _) => found,
            };
        }
        found
    }

    fn field(&self, at: usize, name: &str) -> Found {
        self.best(self.tape.fields_at(at), name)
    }

    /// The value with this key, or else with one that differs by case.
    fn best<'a>(
        &self,
        fields: impl Iterator<Item = ((&'a str, KeyKind), usize)>,
        name: &str,
    ) -> Found {
        let (mut found, mut is_exact) = (Found::Nothing, false);
        for ((key, kind), at) in fields {
            if !is_alike(key, name) || kind == KeyKind::Foreign || (is_exact && key != name) {
                continue;
            }
            if !is_exact && key == name {
                (found, is_exact) = (Found::Nothing, true);
            }
            found = match found {
                Found::One(first) if self.is_xml => Found::Many(vec![first, at]),
                Found::Many(mut earlier) => {
                    earlier.push(at);
                    Found::Many(earlier)
                }
                _ if kind == KeyKind::List => Found::Many(vec![at]),
                _ => Found::One(at),
            };
        }
        found
    }

    fn step(&self, found: Found, step: &Step) -> Read<Found> {
        let items = match found {
            Found::Nothing => return Ok(Found::Nothing),
            Found::Many(items) => items,
            Found::One(at) => match (self.tape.reader_at(at).peek()?, step) {
                (Kind::Array, _) => {
                    let mut items = Vec::new();
                    each_item(&mut self.tape.reader_at(at), |reader, _| {
                        items.push(reader.place().at);
                        reader.skip()
                    })?;
                    items
                }
                (Kind::Object, Step::Key(key)) => return Ok(self.field(at, key)),
                (_, Step::Index(_)) if self.is_xml => vec![at],
                (Kind::Scalar, _) => return self.dead_end(at),
                _ => return Ok(Found::Nothing),
            },
        };
        if let Step::Index(index) = *step {
            let place = if index < 0 { items.len() as i64 + index } else { index - 1 };
            let item = usize::try_from(place).ok().and_then(|place| items.get(place));
            return Ok(item.map_or(Found::Nothing, |at| Found::One(*at)));
        }
        let mut values = Vec::new();
        for at in items {
            match self.step(Found::One(at), step)? {
                Found::Nothing => {}
                Found::One(at) => values.push(at),
                Found::Many(inner) => values.extend(inner),
            }
        }
        Ok(Found::Many(values))
    }

    /// A null for a field of JSON in a string would filter out rows that have that field.
    #[cold]
    fn dead_end(&self, at: usize) -> Read<Found> {
        match self.tape.reader_at(at).scalar()? {
            Scalar::Text(text) if is_meant_as_rows(text) => Err(Rejection::new(format!(
                "an expression or a route leads into a string that holds JSON; {ENTER_STRING}"
            ))
            .into()),
            _ => Ok(Found::Nothing),
        }
    }

    /// Adds what was found to the open object of another tape.
    pub(super) fn copy_field(&self, name: &str, found: &Found, out: &mut Tape) -> Read {
        match found {
            Found::Nothing => {}
            Found::One(at) => {
                out.key(name, KeyKind::Plain);
                out.copy_from(&mut self.tape.reader_at(*at))?;
            }
            Found::Many(items) if self.is_xml => {
                for at in items {
                    out.key(name, KeyKind::List);
                    out.copy_from(&mut self.tape.reader_at(*at))?;
                }
            }
            Found::Many(items) => {
                out.key(name, KeyKind::Plain);
                out.begin(Kind::Array)?;
                items.iter().try_for_each(|at| out.copy_from(&mut self.tape.reader_at(*at)))?;
                out.end();
            }
        }
        Ok(())
    }

    /// Adds the row's own fields whose keys are `wanted` to the open object of another tape.
    pub(super) fn copy_fields(
        &self,
        row: &Row,
        out: &mut Tape,
        wanted: impl Fn(&str) -> bool,
    ) -> Read {
        copy_fields(&mut self.tape.reader_at(row.at), out, wanted)
    }

    pub(super) fn shaped<'a>(
        &'a self,
        rows: Range<usize>,
        facts: Option<&'a Facts>,
    ) -> ShapedRows<'a> {
        ShapedRows { documents: self, rows: &self.rows[rows], facts }
    }
}

/// Passes an object, and adds the fields whose keys are `wanted` to the open object of a tape.
pub(super) fn copy_fields(
    reader: &mut impl Reader,
    out: &mut Tape,
    wanted: impl Fn(&str) -> bool,
) -> Read {
    each_field(reader, |reader| {
        let (key, kind) = reader.key()?;
        if !wanted(key) {
            return reader.skip();
        }
        out.key(key, kind);
        out.copy_from(reader)
    })
}

/// What is left of one message.
#[derive(Clone, Copy)]
pub(crate) struct ShapedRows<'a> {
    documents: &'a Documents,
    rows: &'a [Row],
    facts: Option<&'a Facts>,
}

impl<'a> ShapedRows<'a> {
    /// Each row's operation, if rows are changes.
    pub(crate) fn changes(self) -> Option<(impl Iterator<Item = Op>, &'a Facts)> {
        Some((self.rows.iter().map(|it| it.op), self.facts?))
    }

    /// Whether it is only a tombstone's key, with a column for each of its fields.
    #[inline]
    pub(crate) fn is_tombstone_in(self, has_column: impl Fn(&str) -> bool) -> bool {
        let [Row { op: Op::Delete, at, .. }] = self.rows else { return false };
        self.facts.is_some_and(|it| it.is_tombstone)
            && self.documents.tape.fields_at(*at).all(|it| has_column(it.0.0))
    }

    pub(crate) fn show(self, visitor: &mut impl Visitor) -> Read {
        let Documents { tape, outer, rescued, .. } = self.documents;
        for row in self.rows {
            row.writer_type.iter().try_for_each(|kind| visitor.writer_type(kind))?;
            for (path, value) in &rescued[row.rescued.clone()] {
                visitor.rescued_before(path.clone(), value);
            }
            visitor.row(&mut tape.reader_at(row.at), &outer[row.outer.clone()])?;
        }
        Ok(())
    }
}
