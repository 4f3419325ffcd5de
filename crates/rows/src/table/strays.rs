//! What the writer does with values that have no column.

use forebay_core::Rejection;

use super::Writer;
use super::members::Members;
use super::misfit::{self, located};
use super::rescue::Trail;
use crate::limits::{MAX_KEY_BYTES, YOUNG_VALUES};
use crate::reader::{KeyKind, Kind, Read, ReadPosition, Reader};
use crate::spec::Unknown;

/// How many paths of rescued values, and of ignored ones, one batch reports.
const MAX_REPORTED_PATHS: usize = 20;

impl Writer {
    /// A field that has no column. The reader is past its key.
    #[inline(never)]
    pub(super) fn unknown_field(
        &mut self,
        reader: &mut impl Reader,
        members: &Members,
        key_place: ReadPosition,
        trail: &Trail<'_>,
    ) -> Read {
        if self.rules.declared.is_some() {
            if members.keys.was_new {
                self.note_ignored(reader, key_place, trail)?;
            }
            return self.overridden(reader, key_place, trail);
        }
        let null_counts =
            self.keeps_nulls || members.rule.keeps_spelling || !self.unbound.is_empty();
        if !null_counts && reader.peek()? == Kind::Null {
            return reader.skip();
        }
        let (key, kind) = reader.key_at(key_place)?;
        let is_usable = kind != KeyKind::Foreign && key.len() <= MAX_KEY_BYTES;
        self.new_field(reader, members, is_usable.then_some(&key), &Trail::Key(trail, &key))
    }

    /// A value that the inferred schema has no column for. `name` is that of the column, if it
    /// can have one.
    pub(super) fn new_field(
        &mut self,
        reader: &mut impl Reader,
        members: &Members,
        name: Option<&str>,
        trail: &Trail<'_>,
    ) -> Read {
        let is_null = reader.peek()? == Kind::Null;
        let may_add = name.is_some() && self.has_room;
        let adds = may_add && !members.is_full && (!is_null || self.keeps_nulls);
        let binds = |name: &str| {
            members.rule.column.is_none() && self.unbound.contains(&name.to_lowercase())
        };
        match is_null {
            _ if self.growing && (adds || name.is_some_and(binds)) => self.novel(reader),
            true if members.rule.keeps_spelling => self.keep_original(reader, trail),
            true => reader.skip(),
            false if may_add => Err(misfit::too_many_fields(members, trail)),
            false => self.rescue(reader, trail, false),
        }
    }

    /// Notes a field that a declared schema ignores. The reader is past its key.
    #[cold]
    pub(super) fn note_ignored(
        &mut self,
        reader: &mut impl Reader,
        key_place: ReadPosition,
        trail: &Trail<'_>,
    ) -> Read {
        let is_ignored = self.rules.declared == Some(Unknown::Ignore);
        if is_ignored && self.ignored_paths.len() < MAX_REPORTED_PATHS {
            let (key, _) = reader.key_at(key_place)?;
            self.ignored_paths.insert(Trail::Key(trail, &key).column_path());
        }
        Ok(())
    }

    /// A field that will get no column. The reader is past its key.
    pub(super) fn overridden(
        &mut self,
        reader: &mut impl Reader,
        key_place: ReadPosition,
        trail: &Trail<'_>,
    ) -> Read {
        if self.rules.declared == Some(Unknown::Ignore) {
            return reader.skip();
        }
        let (key, _) = reader.key_at(key_place)?;
        self.stray(reader, &Trail::Key(trail, &key))
    }

    /// A value that will get no column.
    pub(super) fn stray(&mut self, reader: &mut impl Reader, trail: &Trail<'_>) -> Read {
        match self.rules.declared {
            None | Some(Unknown::Rescue) => self.rescue(reader, trail, false),
            Some(Unknown::Ignore) => reader.skip(),
            Some(Unknown::Reject) => {
                reader.peek()?;
                let reason = format!(
                    "no column of the schema takes the value at {}; add one, or set `unknown` to \
                     \"rescue\" or \"ignore\"",
                    trail.path()
                );
                Err(located(Rejection::new(reason), reader, reader.place()))
            }
        }
    }

    pub(super) fn rescue(
        &mut self,
        reader: &mut impl Reader,
        trail: &Trail<'_>,
        is_repeat: bool,
    ) -> Read {
        let size_bytes = self.rescued.add(reader, trail, is_repeat)?;
        if self.rescued_paths.len() < MAX_REPORTED_PATHS {
            self.rescued_paths.insert(trail.column_path());
        }
        self.spend(size_bytes)
    }

    /// Originals are of use only while a column is young, so a row keeps no more than that many.
    pub(super) fn keep_original(&mut self, reader: &mut impl Reader, trail: &Trail<'_>) -> Read {
        if self.originals.len() >= YOUNG_VALUES as usize {
            return reader.skip();
        }
        let size_bytes = self.originals.add(reader, trail, false)?;
        self.spend(size_bytes)
    }
}
