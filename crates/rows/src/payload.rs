//! The columns that come from inside message bodies, for one batch.
//!
//! A message is either written whole or leaves no trace. The schema changes only while the columns
//! are empty.

use std::collections::HashMap;
use std::mem::swap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, new_null_array};
use arrow_buffer::BooleanBufferBuilder;
use arrow_schema::{DataType, FieldRef};
use forebay_core::Rejection;
use indexmap::IndexSet;
use serde_json::value::RawValue;

use crate::format::{Content, Parser, Visitor};
use crate::infer::{Learner, Syntax};
use crate::limits::{MAX_ROWS_A_MESSAGE, too_many_rows};
use crate::pipeline::Presence;
use crate::reader::{Read, Reader, Stop};
use crate::schema::TableSchema;
use crate::spec::{PayloadSpec, Tombstones};
use crate::table::{Column, Inherited, Parents, Route, Selector, Table, Writer};
use crate::types::{Field, Type};

/// What one message gave.
#[derive(Clone, Copy, Default)]
pub(crate) struct Written {
    pub(crate) rows: usize,
    pub(crate) rescued: usize,
    pub(crate) size_bytes: usize,
    /// The index of the row that stands for a tombstone.
    pub(crate) tombstone: Option<usize>,
}

/// A chunk's columns.
#[derive(Clone, Default)]
pub(crate) struct Finished {
    pub(crate) arrays: Vec<ArrayRef>,
    pub(crate) rescued: Option<ArrayRef>,
    pub(crate) presence: Presence,
}

pub(crate) struct Payload {
    pub(crate) parser: Parser,
    selector: Selector,
    columns: Columns,
    /// How many messages have been learnt from.
    learnt: usize,
}

struct Columns {
    spec: Arc<PayloadSpec>,
    table: Table,
    /// The declared paths that start at the row.
    route: Route,
    writer: Writer,
    /// There is one unless the schema is declared.
    learner: Option<Learner>,
    rescued: Column,
    originals: Column,
    /// The rows of whole messages.
    len: usize,
    /// What the message being written has given so far.
    message: Written,
}

impl Payload {
    pub(crate) fn new(spec: Arc<PayloadSpec>, mut learner: Option<Learner>) -> Self {
        let (mut writer, mut table) = (Writer::new(spec.rules), Table::default());
        let (parents, route) = match spec.routes.split_last() {
            Some((route, outer)) => (Parents::Declared(outer.to_vec()), route.clone()),
            None => (Parents::All, Route::default()),
        };
        if let Some(declared) = &spec.declared {
            table.own = declared.members();
            writer.row_bytes = table.own.width_bytes();
        }
        if let Some(learner) = &mut learner {
            table = learner.build(&mut writer, false);
        }
        let [rescued, originals] = [(); 2].map(|()| Column::new(&Type::Json, None));
        let (selector, parser) = (Selector::new(&spec, parents), Parser::new(&spec.format));
        let (len, message) = Default::default();
        let columns =
            Columns { spec, table, route, writer, learner, rescued, originals, len, message };
        Self { parser, selector, columns, learnt: 0 }
    }

    /// Adds a message's rows. With `growing`, a sound message for which the schema should change
    /// gives [`Stop::Novelty`]. `extra_bytes` is what each row takes in other columns.
    pub(crate) fn write(
        &mut self,
        body: Option<Content<'_>>,
        growing: bool,
        extra_bytes: usize,
    ) -> Read<Written> {
        let columns = &mut self.columns;
        // A tombstone's key has no types of its own, and must not widen the table's.
        let has_column = |name: &str| columns.table.own.keys.find(name).is_some();
        let is_known_key =
            matches!(body, Some(Content::Shaped(rows)) if rows.is_tombstone_in(has_column));
        columns.writer.growing = growing && columns.learner.is_some() && !is_known_key;
        (columns.writer.looks_ahead, self.parser.enters_strings) = (false, false);
        loop {
            columns.message = Written::default();
            columns.writer.begin_message(columns.len);
            columns.writer.rules.syntax = columns.spec.rules.syntax;
            let mut visitor = Write { columns, selector: &mut self.selector, extra_bytes };
            let written = match body {
                Some(body) => self.parser.show(body, &mut visitor),
                None => visitor.tombstone(),
            };
            let stop = match written {
                Ok(()) if columns.writer.has_novelty => Stop::Novelty,
                Ok(()) => {
                    columns.len += columns.message.rows;
                    return Ok(Written {
                        size_bytes: columns.writer.size_bytes,
                        ..columns.message
                    });
                }
                Err(stop) => stop,
            };
            columns.truncate(columns.len);
            if matches!(stop, Stop::Embedded(_)) {
                self.parser.enters_strings = true;
                continue;
            }
            // A value that does not fit may be one that a repeat of its key overrides.
            let may_repeat = match &stop {
                Stop::Reject(it) => {
                    it.column.is_some() && columns.writer.rules.syntax == Syntax::Json
                }
                stop => matches!(stop, Stop::RepeatedKey),
            };
            if !may_repeat || columns.writer.looks_ahead {
                return Err(stop);
            }
            columns.writer.looks_ahead = true;
        }
    }

    /// Grows the schema to take a message that gave [`Stop::Novelty`]. The columns must be empty.
    pub(crate) fn learn(&mut self, body: Content<'_>) {
        let Columns { learner: Some(learner), writer, table, .. } = &mut self.columns else {
            return;
        };
        // The same bytes were just read to their end, so this cannot fail.
        _ = self.parser.show(body, &mut learner.visitor(&mut self.selector));
        learner.measure();
        // Building costs as much as the schema is wide. Until then new fields only seem new again.
        self.learnt += 1;
        if learner.must_build(writer) || self.learnt.is_power_of_two() {
            *table = learner.build(writer, true);
        }
    }

    /// Builds the columns for what was learnt. They must be empty. Says whether the schema covers
    /// the messages so far, which it may not if one of their keys has moved to a new column.
    pub(crate) fn end_learning(&mut self) -> bool {
        let Columns { learner: Some(learner), writer, table, .. } = &mut self.columns else {
            return true;
        };
        *table = learner.build(writer, false);
        !learner.take_split()
    }

    /// Tells the schema of the values in the columns. Call it once for each chunk. Says whether
    /// later values may be taken otherwise.
    pub(crate) fn count(&mut self) -> bool {
        match &mut self.columns {
            Columns { learner: Some(learner), table, len: 1.., .. } => learner.count(table),
            _ => false,
        }
    }

    /// Empty columns that take a message as these would now.
    pub(crate) fn twin(&self) -> Self {
        let twin = Self::new(self.columns.spec.clone(), self.columns.learner.clone());
        Self { parser: self.parser.twin(), ..twin }
    }

    /// Takes the rows of a [`twin`](Self::twin) as its own. Its columns must be empty.
    pub(crate) fn take_rows_of(&mut self, twin: &mut Self) {
        let (own, other) = (&mut self.columns, &mut twin.columns);
        swap(&mut own.table, &mut other.table);
        swap(&mut own.rescued, &mut other.rescued);
        swap(&mut own.originals, &mut other.originals);
        swap(&mut own.len, &mut other.len);
        own.writer.row_bytes = other.writer.row_bytes;
        own.writer.rescued_paths.extend(other.writer.rescued_paths.iter().cloned());
        own.writer.ignored_paths.extend(other.writer.ignored_paths.iter().cloned());
    }

    /// Takes the counts of a lane that had the same schema, and has written the next rows for both.
    /// The columns must be empty.
    pub(crate) fn follow(&mut self, counted: &TableSchema) {
        if let Columns { learner: Some(learner), writer, table, .. } = &mut self.columns
            && learner.schema != *counted
        {
            learner.schema = counted.clone();
            *table = learner.build(writer, false);
        }
    }

    /// Forgets the rows that were not handed over.
    pub(crate) fn clear(&mut self) {
        if self.columns.len > 0 {
            self.columns.truncate(0);
        }
    }

    pub(crate) fn inferred(&self) -> Option<&TableSchema> {
        self.columns.learner.as_ref().map(|learner| &learner.schema)
    }

    pub(crate) fn fields(&self) -> Vec<Field> {
        let Columns { spec, learner, .. } = &self.columns;
        let declared = spec.declared.as_ref().map(|it| it.fields.clone());
        declared.or_else(|| learner.as_ref().map(Learner::fields)).unwrap_or_default()
    }

    /// The paths of some of the values that were rescued.
    pub(crate) fn rescued_paths(&self) -> &IndexSet<String> {
        &self.columns.writer.rescued_paths
    }

    /// The paths of some of the fields that a declared schema has ignored.
    pub(crate) fn ignored_paths(&self) -> &IndexSet<String> {
        &self.columns.writer.ignored_paths
    }

    /// The keys that no declared path takes, in the rows or around them.
    pub(crate) fn unknown_keys(&self) -> Vec<&str> {
        let mut keys = Vec::new();
        self.columns.route.unknown_keys(&mut keys);
        self.selector.unknown_keys(&mut keys);
        keys
    }

    /// Hands over the rows, as columns of these [`fields`](Self::fields).
    pub(crate) fn finish(&mut self, fields: &[FieldRef]) -> Finished {
        let Columns { spec, table, learner, rescued, originals, len, .. } = &mut self.columns;
        let (len, mut finished) = (std::mem::take(len), Finished::default());
        finished.presence.idle = learner.as_ref().map(|it| it.idle(table)).unwrap_or_default();
        // Columns without a value share one array of each type.
        let mut nulls: HashMap<&DataType, ArrayRef> = HashMap::new();
        for (place, (column, field)) in table.columns().zip(fields).enumerate() {
            if !column.explicit_nulls.is_empty() {
                let mut rows = BooleanBufferBuilder::new(len);
                rows.append_n(len, false);
                column.explicit_nulls.iter().for_each(|row| rows.set_bit(*row as usize, true));
                finished.presence.explicit_nulls.insert(place, rows.finish());
            }
            let kind = field.data_type();
            finished.arrays.push(match column.len() {
                0 => nulls.entry(kind).or_insert_with(|| new_null_array(kind, len)).clone(),
                _ => column.finish(len, kind),
            });
        }
        if learner.is_some() {
            finished.presence.inferred_columns = finished.arrays.len();
        }
        if originals.len() > 0 {
            finished.presence.originals =
                Some(originals.finish(len, &DataType::Utf8).as_string().clone());
        }
        finished.rescued = spec.rescued_field().map(|_| rescued.finish(len, &DataType::Utf8));
        finished
    }
}

struct Write<'a> {
    columns: &'a mut Columns,
    selector: &'a mut Selector,
    extra_bytes: usize,
}

/// How many rows a message with no body gives.
pub(crate) fn tombstone_rows(spec: &PayloadSpec) -> Read<usize> {
    match spec.tombstones {
        Tombstones::Skip => Ok(0),
        Tombstones::Row | Tombstones::Delete => Ok(1),
        Tombstones::Reject if spec.is_keyed => Err(Rejection::new(
            "the message is a tombstone: it has no body; if its key is the table's, set `tombstones = \
             \"delete\"` and replay it, or else set `tombstones = \"skip\"`",
        )
        .into()),
        Tombstones::Reject => Err(Rejection::new(
            "the message is a tombstone: it has no body; set `tombstones` to \"skip\" or \"row\"",
        )
        .into()),
    }
}

impl Visitor for Write<'_> {
    fn writer_type(&mut self, kind: &Arc<Type>) -> Read {
        let Columns { learner, writer, .. } = &mut *self.columns;
        writer.rules.syntax = Syntax::Typed;
        if let Some(learner) = learner.as_mut().filter(|_| writer.growing && !writer.has_novelty) {
            writer.has_novelty = !learner.covers(kind, self.selector);
        }
        Ok(())
    }

    fn rescued_before(&mut self, path: String, value: &RawValue) {
        self.columns.writer.rescued.add_json(path, value.get());
    }

    fn document(&mut self, reader: &mut impl Reader) -> Read {
        let Self { columns, selector, extra_bytes } = self;
        selector.each_row(reader, &mut |reader, outer| columns.add_row(reader, outer, *extra_bytes))
    }

    fn tombstone(&mut self) -> Read {
        let Columns { spec, table, len, message, writer, .. } = &mut *self.columns;
        if tombstone_rows(spec)? == 0 {
            return Ok(());
        }
        (message.tombstone, message.rows) = (Some(message.rows), message.rows + 1);
        writer.spend(writer.row_bytes + self.extra_bytes)?;
        check_required(spec, table, *len + message.rows - 1)
    }

    fn row(&mut self, reader: &mut impl Reader, outer: &[Inherited]) -> Read {
        self.columns.add_row(reader, outer, self.extra_bytes)
    }
}

impl Columns {
    fn truncate(&mut self, len: usize) {
        self.table.columns().for_each(|column| column.truncate(len));
        self.rescued.truncate(len);
        self.originals.truncate(len);
        self.len = len;
    }

    #[inline]
    fn add_row(
        &mut self,
        reader: &mut impl Reader,
        inherited: &[Inherited],
        extra_bytes: usize,
    ) -> Read {
        let Self { spec, table, route, writer, rescued, originals, len, message, .. } = self;
        let row = *len + message.rows;
        message.rows += 1;
        if message.rows > MAX_ROWS_A_MESSAGE {
            return Err(too_many_rows().into());
        }
        if spec.declared.is_some() {
            writer.declared_row(reader, route, &mut table.own, row, inherited)?;
            check_required(spec, table, row)?;
        } else {
            writer.inferred_row(reader, table, row, inherited)?;
            if row == 0 {
                writer.row_bytes =
                    table.columns().filter(|it| it.len() > 0).map(|it| it.width_bytes).sum();
            }
        }
        let xml = writer.rules.xml();
        message.rescued += writer.rescued.end_row(rescued, row, xml);
        writer.originals.end_row(originals, row, xml);
        writer.spend(writer.row_bytes + extra_bytes)
    }
}

fn check_required(spec: &PayloadSpec, table: &Table, row: usize) -> Read {
    let fields = spec.declared.iter().flat_map(|declared| &declared.fields);
    let mut columns = fields.zip(&table.own.columns);
    let Some((field, _)) =
        columns.find(|(field, column)| !field.nullable && !column.has_value(row))
    else {
        return Ok(());
    };
    Err(missing_value(&field.name).into())
}

pub(crate) fn missing_value(name: &str) -> Rejection {
    let reason = format!(
        "column `{name}`: the value is null or missing; check its `path`, or remove `nullable = false`"
    );
    Rejection::new(reason).in_column(name)
}
