//! The paths of declared columns, merged into a tree so that one pass over a value serves them all.

use std::collections::BTreeMap;

use forebay_core::Rejection;

use super::keys::{Keys, Object};
use super::members::Members;
use super::misfit::{dead_end, located};
use super::rescue::Trail;
use super::select::{Inherited, Source};
use super::write::Writer;
use super::{TEXT, VALUE};
use crate::embedded::{is_json, may_be_nested, within};
use crate::reader::{Kind, Read, Reader, Scalar, Stop, each_field, each_item};
use crate::schema::PathStep;
use crate::tape::Tape;

#[derive(Default, Clone)]
pub(crate) struct Route {
    /// The columns whose path ends here.
    columns: Vec<usize>,
    /// The columns that take the key of each value here that leads to rows.
    pub(crate) key_columns: Vec<usize>,
    keys: Keys,
    fields: Vec<Route>,
    items: BTreeMap<usize, Route>,
}

/// The row being written.
struct Target<'a> {
    members: &'a mut Members,
    row: usize,
}

impl Route {
    pub(crate) fn to_column(column: usize) -> Self {
        Self { columns: vec![column], ..Self::default() }
    }

    /// `steps` has no wildcard.
    pub(crate) fn add(&mut self, steps: &[PathStep], column: usize) {
        let Some((step, rest)) = steps.split_first() else { return self.columns.push(column) };
        let next = match step {
            PathStep::Key(key) => {
                let index = self.keys.find(key).unwrap_or_else(|| self.keys.add(key));
                self.fields.resize_with(self.fields.len().max(index + 1), Self::default);
                &mut self.fields[index]
            }
            PathStep::Index(index) => self.items.entry(*index).or_default(),
            PathStep::Any => unreachable!("a column's own path has no wildcard"),
        };
        next.add(rest, column);
    }

    fn is_end(&self) -> bool {
        self.fields.is_empty() && self.items.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.is_end() && self.columns.is_empty()
    }

    /// Whether a column takes a row that is no object as it is.
    pub(crate) fn takes_bare_value(&self) -> bool {
        !self.columns.is_empty() || (self.fields.len() == 1 && self.keys.find(VALUE).is_some())
    }

    /// Adds the keys that came, at any depth, and that no path takes.
    pub(crate) fn unknown_keys<'a>(&'a self, found: &mut Vec<&'a str>) {
        found.extend(self.keys.unknown());
        self.fields.iter().chain(self.items.values()).for_each(|it| it.unknown_keys(found));
    }

    /// Passes a value, and notes where each column's value is in it.
    pub(super) fn locate(
        &mut self,
        reader: &mut impl Reader,
        xml: bool,
        found: &mut Vec<Inherited>,
    ) -> Read {
        let kind = reader.peek()?;
        let place = reader.place();
        match kind {
            Kind::Object if !self.fields.is_empty() => {
                let mut object = Object::new(reader, true);
                each_field(reader, |reader| match self.keys.read(reader, &mut object)? {
                    Some(index) => self.fields[index].locate(reader, xml, found),
                    None => reader.skip(),
                })?;
            }
            Kind::Array if !self.items.is_empty() => {
                each_item(reader, |reader, index| match self.items.get_mut(&index) {
                    Some(route) => route.locate(reader, xml, found),
                    None => reader.skip(),
                })?;
            }
            Kind::Scalar if !xml && !self.is_end() => {
                let is_passed = match reader.scalar()? {
                    Scalar::Text(text) => {
                        text.is_empty() || (!self.columns.is_empty() && !may_be_nested(text))
                    }
                    _ => !self.columns.is_empty(),
                };
                if !is_passed {
                    reader.seek(place);
                    return Err(Stop::Embedded(dead_end(reader, "a field around the row")?.into()));
                }
            }
            _ => match self.keys.find(TEXT).filter(|_| kind == Kind::Scalar) {
                Some(text) => self.fields[text].locate(reader, xml, found)?,
                None => reader.skip()?,
            },
        }
        let size_bytes = reader.place().at - place.at;
        let inherit = |column: &usize| Inherited {
            source: Source::Column(*column),
            place,
            size_bytes,
            is_key: false,
        };
        found.extend(self.columns.iter().map(inherit));
        Ok(())
    }
}

impl Writer {
    /// Writes a row under a declared schema. `route` has the paths that start at the row.
    pub(crate) fn declared_row(
        &mut self,
        reader: &mut impl Reader,
        route: &mut Route,
        members: &mut Members,
        row: usize,
        inherited: &[Inherited],
    ) -> Read {
        let target = &mut Target { members, row };
        let kind = reader.peek()?;
        let is_bare = kind == Kind::Scalar || (kind == Kind::Array && route.items.is_empty());
        match route.keys.find_if(is_bare, VALUE) {
            Some(value) => {
                self.follow(reader, &mut route.fields[value], target, &Trail::ROW, false)?
            }
            None if is_bare && !self.rules.xml() && route.columns.is_empty() && !route.is_end() => {
                let reason = "a row is not an object, and the schema has no column `value` for \
                              it; add one, or check `rows`";
                let start = reader.place();
                reader.skip()?;
                return Err(located(Rejection::new(reason), reader, start));
            }
            None => self.follow(reader, route, target, &Trail::ROW, false)?,
        }
        let end = reader.place();
        // Of a key that JSON repeats, the last value counts.
        let last_wins = !self.rules.xml();
        for index in 0..inherited.len() {
            let found = &inherited[if last_wins { inherited.len() - 1 - index } else { index }];
            let Source::Column(column) = found.source else { continue };
            let before_bytes = self.size_bytes;
            if !(last_wins && target.members.columns[column].len() > row) {
                reader.seek(found.place);
                let trail = &Trail::Root("its path");
                if found.is_key {
                    let tape = Tape::of(Scalar::Text(reader.key()?.0));
                    self.column(&mut tape.reader(), target, column, trail)?;
                } else {
                    self.column(reader, target, column, trail)?;
                }
            }
            self.spend_on_reading(found, before_bytes)?;
        }
        reader.seek(end);
        Ok(())
    }

    #[inline(always)]
    fn column(
        &mut self,
        reader: &mut impl Reader,
        target: &mut Target<'_>,
        index: usize,
        trail: &Trail<'_>,
    ) -> Read {
        self.member(reader, &mut target.members.columns[index], target.row, trail)
            .map_err(|stop| blame(stop, target.members.keys.text(index)))
    }

    /// `is_kept` says that a column holds all of this value, so no part of it is unknown.
    #[inline(always)]
    fn follow(
        &mut self,
        reader: &mut impl Reader,
        route: &mut Route,
        target: &mut Target<'_>,
        trail: &Trail<'_>,
        is_kept: bool,
    ) -> Read {
        match route.columns[..] {
            [column] if route.is_end() => self.column(reader, target, column, trail),
            _ => self.branch(reader, route, target, trail, is_kept),
        }
    }

    fn branch(
        &mut self,
        reader: &mut impl Reader,
        route: &mut Route,
        target: &mut Target<'_>,
        trail: &Trail<'_>,
        mut is_kept: bool,
    ) -> Read {
        let kind = reader.peek()?;
        let start = reader.place();
        for &column in &route.columns {
            // An element's text goes to its column, and its attributes may have their own.
            let takes_text = self.rules.xml() && kind == Kind::Object && !route.is_end();
            let takes_text = takes_text && target.members.columns[column].is_scalar();
            self.skips_attributes = takes_text;
            let written = self.column(reader, target, column, trail);
            self.skips_attributes = false;
            written?;
            is_kept |= !takes_text;
            reader.seek(start);
        }
        let has_parts = match kind {
            Kind::Object => !route.fields.is_empty(),
            Kind::Array => !route.items.is_empty(),
            _ => kind == Kind::Null,
        };
        if !(has_parts || route.is_end() || self.rules.xml()) {
            return self.enter(reader, route, target, trail, is_kept);
        }
        match kind {
            Kind::Object => self.branch_object(reader, route, target, trail, is_kept),
            Kind::Array if !route.items.is_empty() => each_item(reader, |reader, index| {
                let trail = &Trail::Index(trail, index);
                match route.items.get_mut(&index) {
                    Some(route) => self.branch(reader, route, target, trail, is_kept),
                    None if is_kept => reader.skip(),
                    None => self.stray(reader, trail),
                }
            }),
            Kind::Null => reader.skip(),
            _ => match route.keys.find_if(self.rules.xml(), TEXT) {
                Some(text) => self.branch(reader, &mut route.fields[text], target, trail, is_kept),
                None if is_kept => reader.skip(),
                None if self.rules.xml() && reader.scalar()? == Scalar::Text("") => Ok(()),
                None => {
                    reader.seek(start);
                    self.stray(reader, trail)
                }
            },
        }
    }

    /// A value that lacks the parts to which paths lead, unless it is a string of JSON.
    #[inline(never)]
    fn enter(
        &mut self,
        reader: &mut impl Reader,
        route: &mut Route,
        target: &mut Target<'_>,
        trail: &Trail<'_>,
        is_kept: bool,
    ) -> Read {
        let start = reader.place();
        let is_empty = match reader.peek()? {
            Kind::Scalar => match reader.scalar()? {
                Scalar::Text(text) if may_be_nested(text) && (!is_kept || is_json(text)) => {
                    // The columns that take the whole string have it already.
                    let own = std::mem::take(&mut route.columns);
                    let written =
                        within(text, |inner| self.branch(inner, route, target, trail, is_kept));
                    route.columns = own;
                    return written
                        .map_err(|it| it.within(&format!("in the string at {}", trail.path())));
                }
                value => value == Scalar::Text(""),
            },
            _ => !reader.open()?,
        };
        reader.seek(start);
        if is_empty || is_kept {
            reader.skip()
        } else {
            Err(dead_end(reader, &trail.path())?.into())
        }
    }

    fn branch_object(
        &mut self,
        reader: &mut impl Reader,
        route: &mut Route,
        target: &mut Target<'_>,
        trail: &Trail<'_>,
        is_kept: bool,
    ) -> Read {
        let overridden = if self.looks_ahead { reader.overridden_keys()? } else { Vec::new() };
        let mut object = Object::new(reader, self.is_careful());
        let mut more = reader.open()?;
        while more {
            let key_place = reader.place();
            let index = route.keys.read(reader, &mut object)?;
            match index.filter(|_| overridden.binary_search(&key_place.at).is_err()) {
                Some(index) => {
                    let trail = &Trail::Key(trail, route.keys.text(index));
                    self.follow(reader, &mut route.fields[index], target, trail, is_kept)?;
                }
                None if is_kept => reader.skip()?,
                None if !route.columns.is_empty() && reader.key_at(key_place)?.0 == TEXT => {
                    reader.skip()?;
                }
                None => {
                    if index.is_none() && route.keys.was_new {
                        self.note_ignored(reader, key_place, trail)?;
                    }
                    self.overridden(reader, key_place, trail)?;
                }
            }
            more = reader.more_fields()?;
        }
        Ok(())
    }
}

#[cold]
fn blame(stop: Stop, column: &str) -> Stop {
    let Stop::Reject(rejection) = stop else { return stop };
    let mut blamed = Rejection::new(format!("column `{column}`: {rejection}")).in_column(column);
    blamed.byte_offset = rejection.byte_offset;
    blamed.into()
}
