//! Moves a document's values into columns, in one pass.
//!
//! Any error leaves columns half-written; the caller truncates them to where the message began.

use std::collections::HashSet;

use forebay_core::Rejection;
use indexmap::IndexSet;

use super::column::{Column, Data};
use super::fit::{self, Fitted, Rules};
use super::keys::Object;
use super::members::Members;
use super::misfit;
use super::rescue::{Rescued, Trail};
use super::select::{Inherited, Source};
use super::{Table, VALUE};
use crate::infer::{Age, Change, Hold, is_plain_numeral};
use crate::limits::{CHUNK_BYTES, MAX_KEY_BYTES, fits, max_decoded_bytes, too_large};
use crate::reader::{KeyKind, Kind, Read, Reader, Scalar, Stop, each_field, each_item};
use crate::tape::Tape;

#[derive(Default)]
pub(crate) struct Writer {
    pub(crate) rules: Rules,
    /// Whether to look for what the inferred schema should gain.
    pub(crate) growing: bool,
    /// Whether the message has such a thing. It is passed over, so the rows are of no use.
    pub(crate) has_novelty: bool,
    /// Whether the inferred schema is below its limit of columns.
    pub(crate) has_room: bool,
    /// Whether a null alone makes a column.
    pub(crate) keeps_nulls: bool,
    /// The names, in lower case, of the table's columns that no field has filled yet.
    pub(crate) unbound: HashSet<String>,
    /// Whether to look through each object for repeated keys first.
    pub(crate) looks_ahead: bool,
    /// Whether other columns see to the attributes of the element at hand.
    pub(super) skips_attributes: bool,
    /// About what the message's rows take so far.
    pub(crate) size_bytes: usize,
    max_bytes: usize,
    /// What a row takes in the columns that this chunk has used.
    pub(crate) row_bytes: usize,
    /// What the message may spend on padding the rows before it, if there are any.
    padding_bytes_left: Option<usize>,
    pub(crate) rescued_paths: IndexSet<String>,
    pub(crate) ignored_paths: IndexSet<String>,
    pub(crate) rescued: Rescued,
    /// What young columns do not spell as it was written.
    pub(crate) originals: Rescued,
    scratch: Vec<u8>,
}

/// What became of a scalar.
enum Placed {
    Done,
    /// It is in its column, and its text belongs in `_rescued` too.
    Rescue,
    /// It is in its column, and its text belongs among the originals.
    Keep,
    Novel,
    Not,
}

impl Writer {
    pub(crate) fn new(rules: Rules) -> Self {
        Self { rules, max_bytes: max_decoded_bytes(), ..Self::default() }
    }

    pub(crate) fn begin_message(&mut self, rows_before: usize) {
        (self.size_bytes, self.has_novelty) = (0, false);
        self.padding_bytes_left = (rows_before > 0).then_some(CHUNK_BYTES);
        self.rescued.clear();
        self.originals.clear();
    }

    /// Whether a column that is filled twice would go unnoticed.
    #[inline(always)]
    pub(super) fn is_careful(&self) -> bool {
        self.looks_ahead || self.rules.xml()
    }

    #[inline(always)]
    pub(crate) fn spend(&mut self, size_bytes: usize) -> Read {
        self.size_bytes += size_bytes;
        if fits(self.size_bytes, self.max_bytes) { Ok(()) } else { Err(self.overspent()) }
    }

    /// An inherited value counts as its text at least, since each row reads that again.
    #[inline]
    pub(super) fn spend_on_reading(&mut self, value: &Inherited, before_bytes: usize) -> Read {
        self.spend((before_bytes + value.size_bytes).saturating_sub(self.size_bytes))
    }

    /// A message is too large only in a chunk of its own, where it pads no column of others.
    #[cold]
    fn overspent(&self) -> Stop {
        if self.padding_bytes_left.is_some() { Stop::Full } else { too_large().into() }
    }

    /// Writes a row under an inferred schema.
    #[inline]
    pub(crate) fn inferred_row(
        &mut self,
        reader: &mut impl Reader,
        table: &mut Table,
        row: usize,
        inherited: &[Inherited],
    ) -> Read {
        let own = &mut table.own;
        if reader.peek()? == Kind::Object {
            self.fields(reader, own, row, &Trail::ROW)?;
        } else if let Some(index) = own.keys.find(VALUE).or_else(|| own.keys.find_alike(VALUE)) {
            self.member(reader, &mut own.columns[index], row, &Trail::ROW)?;
        } else {
            self.new_field(reader, own, Some(VALUE), &Trail::ROW)?;
        }
        let end = reader.place();
        for outer in inherited {
            let before_bytes = self.size_bytes;
            reader.seek(outer.place);
            if outer.is_key {
                let tape = Tape::of(Scalar::Text(reader.key()?.0));
                self.outer(&mut tape.reader(), &mut table.parents, row, outer, inherited)?;
            } else {
                self.outer(reader, &mut table.parents, row, outer, inherited)?;
            }
            self.spend_on_reading(outer, before_bytes)?;
        }
        reader.seek(end);
        Ok(())
    }

    /// Writes one of the values that a row inherits.
    fn outer(
        &mut self,
        reader: &mut impl Reader,
        parents: &mut Members,
        row: usize,
        outer: &Inherited,
        all: &[Inherited],
    ) -> Read {
        let Source::Field { path, name, kind } = &outer.source else { return Ok(()) };
        let alike = || {
            let index = parents.keys.find_alike(path)?;
            let own = parents.keys.text(index).to_lowercase();
            let paths = || {
                all.iter().filter_map(|it| match &it.source {
                    Source::Field { path, .. } => Some(path.as_str()),
                    Source::Column(_) => None,
                })
            };
            let exact = paths().find(|it| *it == parents.keys.text(index));
            let winner = exact.or_else(|| paths().find(|it| it.to_lowercase() == own));
            (winner == Some(path)).then_some(index)
        };
        let trail = &Trail::Root(path);
        match parents.keys.find(path).or_else(alike) {
            Some(index) => self.member(reader, &mut parents.columns[index], row, trail),
            None => {
                let is_usable = *kind != KeyKind::Foreign && name.len() <= MAX_KEY_BYTES;
                self.new_field(reader, parents, is_usable.then_some(name), trail)
            }
        }
    }

    fn fields(
        &mut self,
        reader: &mut impl Reader,
        members: &mut Members,
        row: usize,
        trail: &Trail<'_>,
    ) -> Read {
        let overridden = if self.looks_ahead { reader.overridden_keys()? } else { Vec::new() };
        let mut object = Object::new(reader, self.is_careful());
        let mut more = reader.open()?;
        while more {
            let key_place = reader.place();
            let index = members.keys.read(reader, &mut object)?;
            match index {
                _ if overridden.binary_search(&key_place.at).is_ok() => {
                    self.overridden(reader, key_place, trail)?;
                }
                Some(index) => {
                    let trail = Trail::Key(trail, members.keys.text(index));
                    self.member(reader, &mut members.columns[index], row, &trail)?;
                }
                None => self.unknown_field(reader, members, key_place, trail)?,
            }
            more = reader.more_fields()?;
        }
        Ok(())
    }

    /// Writes the value that an object has for `column`.
    #[inline(always)]
    pub(crate) fn member(
        &mut self,
        reader: &mut impl Reader,
        column: &mut Column,
        row: usize,
        trail: &Trail<'_>,
    ) -> Read {
        if column.len() != row || self.rules.xml() {
            return self.irregular_member(reader, column, row, trail);
        }
        self.value(reader, column, trail)
    }

    #[inline(never)]
    fn irregular_member(
        &mut self,
        reader: &mut impl Reader,
        column: &mut Column,
        row: usize,
        trail: &Trail<'_>,
    ) -> Read {
        if column.len() == 0 && column.is_top && row > 0 && self.rules.declared.is_none() {
            self.begin_column(column, row)?;
        }
        column.pad(row);
        let is_repeat = column.len() > row;
        if self.rules.xml() && matches!(column.data, Data::List { .. }) {
            if !is_repeat {
                column.begin_nested();
            }
            if let Data::List { offsets, items } = &mut column.data {
                self.spend(items.width_bytes)?;
                let index = items.len() - offsets[row] as usize;
                self.value(reader, items, &Trail::Index(trail, index))?;
            }
            column.end_nested();
            return Ok(());
        }
        match self.rules.xml() {
            _ if !is_repeat => self.value(reader, column, trail),
            false if !self.looks_ahead => Err(Stop::RepeatedKey),
            false if self.rules.declared.is_none() => self.rescue(reader, trail, true),
            true if self.growing && column.rule.allows(Change::Nesting) => self.novel(reader),
            _ => Err(misfit::repeated(column, trail)),
        }
    }

    /// A column that the chunk has not used costs nothing, so its first value pays for the rows before.
    #[cold]
    fn begin_column(&mut self, column: &Column, row: usize) -> Read {
        let size_bytes = row * column.width_bytes;
        self.row_bytes += column.width_bytes;
        if let Some(left) = &mut self.padding_bytes_left {
            *left = left.checked_sub(size_bytes).ok_or(Stop::Full)?;
        }
        self.spend(size_bytes)
    }

    /// Passes a value for which the inferred schema should change.
    pub(super) fn novel(&mut self, reader: &mut impl Reader) -> Read {
        self.has_novelty = true;
        reader.skip()
    }

    /// Adds one row to `column`.
    #[inline(always)]
    pub(super) fn value(
        &mut self,
        reader: &mut impl Reader,
        column: &mut Column,
        trail: &Trail<'_>,
    ) -> Read {
        let kind = reader.peek()?;
        if matches!(kind, Kind::Object | Kind::Array) {
            return self.nested(reader, column, kind, trail);
        }
        let start = reader.place();
        let value = reader.scalar()?;
        if let Scalar::Text(text) = value {
            self.size_bytes += text.len();
        }
        if fit::push_plain(column, value) {
            return Ok(());
        }
        match self.place(column, value) {
            Placed::Done => Ok(()),
            placed => {
                reader.seek(start);
                self.odd_scalar(reader, column, placed, trail)
            }
        }
    }

    /// Adds a scalar that is not plainly of its column's type, if it fits.
    #[inline(never)]
    fn place(&mut self, column: &mut Column, value: Scalar<'_>) -> Placed {
        if matches!(value, Scalar::Null) {
            column.push_explicit_null();
            return if column.rule.keeps_null { Placed::Keep } else { Placed::Done };
        }
        if let Scalar::Bytes(bytes) = value {
            self.size_bytes += bytes.len();
        }
        if column.rule.is_inferred() {
            let kind = self.rules.syntax.type_of(value);
            if self.growing && column.would_change_for(kind.as_ref(), self.rules.xml()) {
                column.push_null();
                return Placed::Novel;
            }
            if kind.is_none() && column.is_scalar() {
                column.push_explicit_null();
                return Placed::Rescue;
            }
            if matches!(value, Scalar::Text(text) if !is_plain_numeral(text))
                && column.kind().is_number()
            {
                return Placed::Not;
            }
        }
        if matches!(column.data, Data::Json(_) | Data::Struct(_)) {
            return Placed::Not;
        }
        match fit::push(column, value, self.rules, &mut self.scratch) {
            None => Placed::Not,
            Some(Fitted::Rounded) => Placed::Rescue,
            _ if column.rule.keeps_spelling
                && !fit::spells_alike(column, value, &mut self.scratch) =>
            {
                Placed::Keep
            }
            Some(Fitted::Exactly) => Placed::Done,
        }
    }

    /// Passes a scalar that [`place`](Self::place) has not finished with.
    #[inline(never)]
    fn odd_scalar(
        &mut self,
        reader: &mut impl Reader,
        column: &mut Column,
        placed: Placed,
        trail: &Trail<'_>,
    ) -> Read {
        match (placed, &column.data) {
            (Placed::Rescue, _) => self.rescue(reader, trail, false),
            (Placed::Keep, _) => self.keep_original(reader, trail),
            (Placed::Novel, _) => self.novel(reader),
            (_, Data::Json(_)) => self.json_text(reader, column),
            (_, Data::Struct(_)) if self.rules.xml() => self.bare_element(reader, column, trail),
            (_, Data::Struct(_) | Data::List { .. } | Data::Map { .. }) => {
                self.nested_text(reader, column, trail)
            }
            _ => self.misfit(reader, column, trail),
        }
    }

    fn nested(
        &mut self,
        reader: &mut impl Reader,
        column: &mut Column,
        kind: Kind,
        trail: &Trail<'_>,
    ) -> Read {
        match (&column.data, kind) {
            (Data::Struct(_) | Data::Map { .. }, Kind::Object)
            | (Data::List { .. }, Kind::Array) => {}
            (Data::Json(_), _) => {
                if self.growing && column.rule.age == Age::Open {
                    self.has_novelty |= kind == Kind::Array || self.has_fields(reader)?;
                }
                return self.json(reader, column);
            }
            _ if self.growing && column.rule.allows(Change::Nesting) => {
                column.push_null();
                return self.novel(reader);
            }
            (_, Kind::Object) if self.rules.xml() => {
                return self.element_text(reader, column, trail);
            }
            _ => return self.misfit(reader, column, trail),
        }
        let row = column.len();
        column.begin_nested();
        match &mut column.data {
            Data::Struct(members) => return self.fields(reader, members, row, trail),
            Data::Map { keys, values, .. } => self.entries(reader, keys, values, trail)?,
            Data::List { items, .. } => each_item(reader, |reader, index| {
                self.spend(items.width_bytes)?;
                self.value(reader, items, &Trail::Index(trail, index))
            })?,
            _ => {}
        }
        column.end_nested();
        Ok(())
    }

    /// Whether the next object has a field that would get a column. The reader stays before it.
    fn has_fields(&self, reader: &mut impl Reader) -> Read<bool> {
        let (start, mut has_fields) = (reader.place(), false);
        each_field(reader, |reader| {
            reader.key()?;
            has_fields |= self.keeps_nulls || reader.peek()? != Kind::Null;
            reader.skip()
        })?;
        reader.seek(start);
        Ok(has_fields)
    }

    #[inline(never)]
    fn entries(
        &mut self,
        reader: &mut impl Reader,
        keys: &mut Column,
        values: &mut Column,
        trail: &Trail<'_>,
    ) -> Read {
        // Readers of Parquet refuse a map with the same key twice.
        let overridden = reader.overridden_keys()?;
        let (mut more, mut key) = (reader.open()?, String::new());
        while more {
            let key_place = reader.place();
            reader.key()?.0.clone_into(&mut key);
            if overridden.binary_search(&key_place.at).is_err() {
                self.spend(key.len() + values.width_bytes)?;
                keys.push_bytes(Some(key.as_bytes()));
                self.member(reader, values, values.len(), &Trail::Key(trail, &key))?;
            } else if self.rules.xml() {
                let path = Trail::Key(trail, &key).path();
                return Err(Rejection::new(format!("{path} comes more than once in a map")).into());
            } else {
                self.overridden(reader, key_place, trail)?;
            }
            more = reader.more_fields()?;
        }
        Ok(())
    }

    pub(super) fn json(&mut self, reader: &mut impl Reader, column: &mut Column) -> Read {
        self.scratch.clear();
        reader.copy_json(&mut self.scratch)?;
        self.spend(self.scratch.len())?;
        column.push_bytes(Some(&self.scratch));
        Ok(())
    }

    #[cold]
    pub(super) fn misfit(
        &mut self,
        reader: &mut impl Reader,
        column: &mut Column,
        trail: &Trail<'_>,
    ) -> Read {
        match (&column.rule.hold, &column.data) {
            (Hold::UserMade, Data::String(_)) => self.json(reader, column),
            _ => misfit::misfit(reader, column, trail),
        }
    }
}
