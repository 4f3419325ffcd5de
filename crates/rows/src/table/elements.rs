//! XML elements that have another form than their column.

use super::column::{Column, Data};
use super::rescue::Trail;
use super::{TEXT, Writer};
use crate::reader::{Read, Reader, Scalar, each_field};

impl Writer {
    /// An XML element that is only its text, for a struct.
    pub(super) fn bare_element(
        &mut self,
        reader: &mut impl Reader,
        column: &mut Column,
        trail: &Trail<'_>,
    ) -> Read {
        let (start, row) = (reader.place(), column.len());
        let is_blank = matches!(reader.scalar()?, Scalar::Text(it) if it.trim_ascii().is_empty());
        reader.seek(start);
        column.begin_nested();
        let Data::Struct(members) = &mut column.data else { return Ok(()) };
        match members.keys.find(TEXT) {
            Some(text) => self.member(reader, &mut members.columns[text], row, trail),
            None if is_blank => reader.skip(),
            None if self.rules.declared.is_some() => self.misfit(reader, column, trail),
            None => self.new_field(reader, members, Some(TEXT), &Trail::Key(trail, TEXT)),
        }
    }

    /// An XML element with attributes or mixed content, for a column that takes only its text.
    #[inline(never)]
    pub(super) fn element_text(
        &mut self,
        reader: &mut impl Reader,
        column: &mut Column,
        trail: &Trail<'_>,
    ) -> Read {
        let (start, row) = (reader.place(), column.len());
        let (mut has_text, mut has_children) = (false, false);
        each_field(reader, |reader| {
            let (key, _) = reader.key()?;
            has_text |= key == TEXT;
            has_children |= key != TEXT && !key.starts_with('@');
            reader.skip()
        })?;
        reader.seek(start);
        if has_children && !has_text {
            return self.misfit(reader, column, trail);
        }
        each_field(reader, |reader| {
            let key_place = reader.place();
            match reader.key()?.0 {
                TEXT => self.member(reader, column, row, trail),
                // The text of children is part of the element's.
                key if self.skips_attributes || !key.starts_with('@') => reader.skip(),
                _ => {
                    if row == 0 {
                        self.note_ignored(reader, key_place, trail)?;
                    }
                    self.overridden(reader, key_place, trail)
                }
            }
        })?;
        column.pad(row + 1);
        Ok(())
    }
}
