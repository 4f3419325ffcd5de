//! A batch's inferred schema, and the columns that are built from it.

use std::sync::Arc;

use super::{Age, Hold, Joiner, Role, Shape, ShapeReader, Syntax};
use crate::format::Visitor;
use crate::limits::{MAX_COLUMNS, MAX_EMPTY_COLUMNS};
use crate::reader::{Read, ReadPosition, Reader};
use crate::schema::TableSchema;
use crate::table::{Column, Inherited, Members, Selector, Table, Writer};
use crate::types::{Field, Type};

/// A column with fewer values than this may be left out of rows that have none for it.
const RARE_VALUES: u64 = 100;
const REMEMBERED_WRITER_TYPES: usize = 16;

#[derive(Clone)]
pub(crate) struct Learner {
    pub(crate) schema: TableSchema,
    joiner: Joiner,
    syntax: Syntax,
    /// For each column that was built, its place in the schema.
    places: Vec<usize>,
    /// The latest writers' types that the schema is known to cover.
    absorbed: Vec<Arc<Type>>,
    keeps_originals: bool,
}

/// What the lane and its target ask of inference.
#[derive(Default)]
pub(crate) struct Terms {
    /// Columns that are held, whether or not they are there yet.
    pub(crate) holds: Vec<(String, Hold)>,
    pub(crate) reserved: Vec<&'static str>,
    /// Columns whose types are given.
    pub(crate) typed: Vec<Field>,
    pub(crate) keeps_nulls: bool,
    pub(crate) is_closed: bool,
    /// Whether writers give their values' types.
    pub(crate) is_typed: bool,
}

impl Learner {
    pub(crate) fn new(mut schema: TableSchema, syntax: Syntax, terms: Terms) -> Self {
        let Terms { mut holds, reserved, typed, keeps_nulls, is_closed, is_typed } = terms;
        holds.extend(schema.limits.scalars.iter().map(|name| (name.clone(), Hold::Scalar)));
        for (name, hold) in &holds {
            match (schema.column_mut(name), hold) {
                (Some(column), Hold::Frozen(_)) => column.hold(hold),
                (Some(column), _) if column.hold == Hold::Free => column.hold = hold.clone(),
                _ => {}
            }
        }
        for (name, _) in holds.iter().filter(|it| it.1 == Hold::Scalar) {
            let Some((column, fields)) = name.split_once('.') else { continue };
            hold_path(schema.column_mut(column), fields.split('.'));
        }
        holds.retain(|(_, hold)| !matches!(hold, Hold::Frozen(_)));
        for column in schema.columns_mut().iter_mut().filter(|it| it.hold != Hold::UserMade) {
            let is_declared = column.is_declared;
            column.visit(&mut |shape| {
                // A type that these messages cannot have given was someone's choice.
                let is_chosen =
                    shape.parts().is_empty() && !is_typed && !syntax.can_infer(&shape.kind());
                if is_declared || is_chosen {
                    shape.hold = Hold::Declared;
                }
            });
        }
        let mut joiner =
            Joiner { holds, reserved, typed, keeps_nulls, ..Joiner::new(syntax == Syntax::Xml) };
        joiner.room = if is_closed { 0 } else { room_in(&schema) };
        joiner.max_columns = schema.limits.max_columns.unwrap_or(usize::MAX);
        // XML's lists are known only by inference, so they need it even inside JSON.
        if schema.limits.is_flat && !joiner.xml {
            joiner.max_depth = 0;
        }
        let (places, absorbed) = Default::default();
        Self { schema, joiner, syntax, places, absorbed, keeps_originals: false }
    }

    /// Makes empty columns, and tells the writer what it may do. Rows that are only read to learn
    /// from need no originals.
    pub(crate) fn build(&mut self, writer: &mut Writer, is_learning: bool) -> Table {
        self.keeps_originals = self.schema.limits.keeps_originals && !is_learning;
        (self.joiner.has_added, self.joiner.has_retyped) = (false, false);
        let (columns, mut table) = (self.schema.columns(), Table::default());
        self.places.clear();
        for (role, members) in [(Role::Own, &mut table.own), (Role::Outer, &mut table.parents)] {
            *members = Members::default();
            members.is_full = columns.len() >= self.joiner.max_columns;
            for (place, shape) in columns.iter().enumerate().filter(|it| it.1.role == role) {
                members.add(
                    shape.key(),
                    &shape.name,
                    Column::of_shape(shape, self.keeps_originals),
                );
                self.places.push(place);
            }
        }
        writer.unbound.clear();
        for unbound in columns.iter().filter(|it| it.role == Role::Unbound) {
            table.own.keys.exclude(&unbound.name);
            writer.unbound.insert(unbound.name.to_lowercase());
        }
        (writer.has_room, writer.keeps_nulls) = (self.joiner.room > 0, self.joiner.keeps_nulls);
        table
    }

    fn built(&self) -> impl Iterator<Item = &Shape> {
        self.places.iter().map(|place| &self.schema.columns()[*place])
    }

    pub(crate) fn fields(&self) -> Vec<Field> {
        self.built().map(Shape::field).collect()
    }

    /// Counts the values in the columns. Says whether a column's rule has changed by that.
    pub(crate) fn count(&mut self, table: &mut Table) -> bool {
        let mut has_changed = false;
        for (column, place) in table.columns().zip(&self.places) {
            let shape = &mut self.schema.columns_mut()[*place];
            has_changed |= column.report(shape, self.syntax, self.keeps_originals);
        }
        has_changed
    }

    /// The places of the rare columns that have no value, if they are too many to carry along.
    pub(crate) fn idle(&self, table: &mut Table) -> Vec<usize> {
        let columns = table.columns().zip(self.built()).enumerate();
        let idle = columns
            .filter(|(_, (column, shape))| column.len() == 0 && shape.seen.values < RARE_VALUES);
        let (places, leaves): (Vec<_>, Vec<_>) =
            idle.map(|(place, it)| (place, it.1.leaves())).unzip();
        if leaves.iter().sum::<usize>() > MAX_EMPTY_COLUMNS { places } else { Vec::new() }
    }

    /// Whether values would go wrong in the columns that were built, and not only lack a place.
    pub(crate) fn must_build(&self, writer: &Writer) -> bool {
        self.joiner.has_retyped || writer.has_room != (self.joiner.room > 0)
    }

    /// Whether the schema has a column for all that is in a writer's type.
    pub(crate) fn covers(&mut self, kind: &Arc<Type>, selector: &Selector) -> bool {
        if self.absorbed.iter().any(|known| Arc::ptr_eq(known, kind)) {
            return true;
        }
        let mut joiner = Joiner { has_added: false, has_retyped: false, ..self.joiner.clone() };
        joiner.row(&mut self.schema.columns.clone(), selector.row_of(kind).unwrap_or_default());
        let is_covered = !(joiner.has_added || joiner.has_retyped);
        if is_covered {
            self.absorbed.truncate(REMEMBERED_WRITER_TYPES);
            self.absorbed.insert(0, kind.clone());
        }
        is_covered
    }

    /// Joins a sound message into the schema.
    pub(crate) fn visitor<'a>(&'a mut self, selector: &'a mut Selector) -> impl Visitor + 'a {
        Learning { reader: ShapeReader::new(self.syntax), learner: self, selector }
    }

    /// Whether, since the last call, a key has been given another column than it had.
    pub(crate) fn take_split(&mut self) -> bool {
        std::mem::take(&mut self.joiner.has_split)
    }

    /// After a message: a struct that has become `json` leaves room.
    pub(crate) fn measure(&mut self) {
        if self.joiner.has_retyped && self.joiner.room > 0 {
            self.joiner.room = room_in(&self.schema);
        }
    }
}

/// Keeps the structs on the way to a field from becoming `json`.
fn hold_path<'a>(shape: Option<&mut Shape>, mut names: impl Iterator<Item = &'a str>) {
    let Some(shape) = shape.filter(|it| it.hold == Hold::Free && it.age() >= Age::Young) else {
        return;
    };
    shape.hold = Hold::Scalar;
    let Some(name) = names.next() else { return };
    hold_path(shape.parts_mut().iter_mut().find(|it| it.name.eq_ignore_ascii_case(name)), names);
}

fn room_in(schema: &TableSchema) -> usize {
    let columns = schema.columns().iter().filter(|it| it.role != Role::Other);
    MAX_COLUMNS.saturating_sub(columns.map(Shape::leaves).sum())
}

struct Learning<'a> {
    learner: &'a mut Learner,
    selector: &'a mut Selector,
    reader: ShapeReader,
}

impl Visitor for Learning<'_> {
    fn writer_type(&mut self, kind: &Arc<Type>) -> Read {
        self.reader = ShapeReader::new(Syntax::Typed);
        if !self.learner.covers(kind, self.selector) {
            let Learner { joiner, schema, .. } = self.learner;
            joiner.row(&mut schema.columns, self.selector.row_of(kind).unwrap_or_default());
        }
        Ok(())
    }

    fn document(&mut self, reader: &mut impl Reader) -> Read {
        let (Learner { joiner, schema, .. }, shapes) = (&mut *self.learner, &mut self.reader);
        let mut known: Vec<ReadPosition> = Vec::new();
        self.selector.each_row(reader, &mut |reader, mut outer| {
            // Rows share what is around them, which teaches nothing a second time.
            let places = outer.iter().map(|it| it.place);
            if places.clone().eq(known.iter().copied()) {
                outer = &[];
            } else {
                known = places.collect();
            }
            joiner.row(&mut schema.columns, shapes.row(reader, outer)?);
            Ok(())
        })
    }

    fn row(&mut self, reader: &mut impl Reader, outer: &[Inherited]) -> Read {
        let Learner { joiner, schema, .. } = self.learner;
        joiner.row(&mut schema.columns, self.reader.row(reader, outer)?);
        Ok(())
    }
}
