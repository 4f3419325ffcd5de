//! Strings that hold JSON, for columns whose declared type asks for more than a string.

use super::Writer;
use super::column::Column;
use super::rescue::Trail;
use crate::embedded::{is_json, may_be_nested, within};
use crate::infer::Syntax;
use crate::reader::{Read, Reader, Scalar};

impl Writer {
    /// A scalar for a `json` column. Where the column is inferred, it stays as it was sent.
    pub(super) fn json_text(&mut self, reader: &mut impl Reader, column: &mut Column) -> Read {
        let start = reader.place();
        let is_chosen = self.rules.declared.is_some() || self.rules.syntax == Syntax::Csv;
        if is_chosen
            && let Scalar::Text(text) = reader.scalar()?
            && may_be_nested(text)
            && is_json(text)
        {
            return within(text, |inner| inner.peek().and_then(|_| self.json(inner, column)));
        }
        reader.seek(start);
        self.json(reader, column)
    }

    /// A scalar for a struct, an array or a map.
    pub(super) fn nested_text(
        &mut self,
        reader: &mut impl Reader,
        column: &mut Column,
        trail: &Trail<'_>,
    ) -> Read {
        let start = reader.place();
        if !column.rule.is_inferred()
            && !self.rules.xml()
            && let Scalar::Text(text) = reader.scalar()?
            && may_be_nested(text)
        {
            // CSV's rules are for its cells, and not for the JSON in one.
            let syntax = std::mem::replace(&mut self.rules.syntax, Syntax::Json);
            let written = within(text, |inner| self.value(inner, column, trail));
            self.rules.syntax = syntax;
            return written;
        }
        reader.seek(start);
        self.misfit(reader, column, trail)
    }
}
