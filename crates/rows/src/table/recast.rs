//! Brings rows that were written under one schema to a wider one.
//!
//! A column whose type has changed is turned back into a document's values, and written again by
//! the rules for any value. So the result is what the wider schema would have given at first. For
//! that it takes a value from `_rescued` or from the row's originals, where either has one.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, ListArray, MapArray, RecordBatch, StringArray, StructArray, new_null_array,
};
use arrow_schema::{ArrowError, DataType, Schema, SchemaRef};
use forebay_core::Fault;

use super::rescue::Trail;
use super::restore::{Restorer, Texts, entries};
use super::{Column, Rules, VALUE, Writer};
use crate::envelope::RESCUED;
use crate::infer::{Hold, Shape};
use crate::reader::{Read, Stop};
use crate::schema::TableSchema;
use crate::tape::Tape;
use crate::types::Type;

pub struct Recast {
    schema: SchemaRef,
    /// The columns whose structs only gain fields.
    padded: Vec<usize>,
    retyped: Vec<Retyped>,
    rescued: Option<usize>,
    writer: Writer,
    tape: Tape,
}

struct Retyped {
    place: usize,
    /// What `_rescued` calls it.
    path: String,
    from: Shape,
    to: Shape,
    column: Column,
}

impl Recast {
    /// For rows of `schema`, which `table` has widened. `None` if they have its names and types
    /// already. `earlier` is the table as it was, and knows the keys of fields that have gone.
    /// Unless `is_labelled`, it also knows which text is JSON.
    pub fn new(
        schema: &Schema,
        is_labelled: bool,
        earlier: &TableSchema,
        table: &TableSchema,
    ) -> Option<Self> {
        let (mut fields, mut padded, mut retyped) =
            (schema.fields().to_vec(), Vec::new(), Vec::new());
        for (place, field) in fields.iter_mut().enumerate() {
            let Some((kind, to)) = Type::from_arrow(field).zip(table.column(field.name())) else {
                continue;
            };
            let (mut from, wanted) = (Shape::new(field.name(), &kind), to.field());
            if !is_within(&kind, &wanted.kind) {
                let known = earlier.column(field.name()).unwrap_or(to);
                from.recall_keys(known);
                if !is_labelled {
                    from.recall_json(known);
                }
                retyped.push(Retyped::new(place, from, to));
            } else if from.leaves() < to.leaves() {
                padded.push(place);
            } else {
                *field = Arc::new(field.as_ref().clone().with_name(&to.name));
                continue;
            }
            *field = Arc::new(wanted.to_arrow().with_nullable(field.is_nullable()));
        }
        let recast = Self {
            rescued: schema
                .index_of(RESCUED)
                .ok()
                .filter(|it| schema.field(*it).data_type() == &DataType::Utf8),
            schema: Arc::new(Schema::new(fields)),
            padded,
            retyped,
            writer: Writer::new(Rules::default()),
            tape: Tape::default(),
        };
        (recast.schema.fields() != schema.fields()).then_some(recast)
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Whether any value changes its type.
    pub fn retypes(&self) -> bool {
        !self.retyped.is_empty()
    }

    /// Gives the rows and their [originals](crate::Rows::originals) under the wider schema.
    pub fn apply(
        &mut self,
        rows: &RecordBatch,
        mut originals: Option<StringArray>,
    ) -> Result<(RecordBatch, Option<StringArray>), Fault> {
        let failed = |error| Fault::halt(format!("cannot widen these rows: {error}"));
        let (mut arrays, len) = (rows.columns().to_vec(), rows.num_rows());
        let kind_at = |schema: &Schema, place: usize| schema.field(place).data_type().clone();
        for &place in &self.padded {
            arrays[place] = pad(&arrays[place], &kind_at(&self.schema, place)).map_err(failed)?;
        }
        if self.retypes() {
            let mut texts = [(); 2].map(|()| Column::new(&Type::Json, None));
            for row in 0..len {
                self.write_row(rows, originals.as_ref(), row, &mut texts)?;
            }
            for Retyped { place, column, .. } in &mut self.retyped {
                arrays[*place] = column.finish(len, &kind_at(&self.schema, *place));
            }
            let [rescued, kept] = texts.map(|mut it| it.finish(len, &DataType::Utf8));
            self.rescued.into_iter().for_each(|place| arrays[place] = rescued.clone());
            originals = Some(kept.as_string().clone());
        }
        Ok((RecordBatch::try_new(self.schema.clone(), arrays).map_err(failed)?, originals))
    }

    fn write_row(
        &mut self,
        rows: &RecordBatch,
        originals: Option<&StringArray>,
        row: usize,
        [rescued_column, originals_column]: &mut [Column; 2],
    ) -> Result<(), Fault> {
        let rescued = self.rescued.map(|place| rows.column(place).as_string());
        let mut texts =
            Texts { rescued: entries(rescued, row), originals: entries(originals, row) };
        self.writer.begin_message(0);
        for index in 0..self.retyped.len() {
            let array = rows.column(self.retyped[index].place);
            if !texts.rescued.is_empty() {
                let mut left = texts.clone();
                if self.write_value(index, array, row, &mut left).is_ok() {
                    texts = left;
                    continue;
                }
            }
            // What the wider column cannot hold either stays in `_rescued`.
            let rescued = std::mem::take(&mut texts.rescued);
            let written = self.write_value(index, array, row, &mut texts);
            texts.rescued = rescued;
            written.or_else(|stop| self.give_up(index, stop))?;
        }
        let Writer { rescued, originals, .. } = &mut self.writer;
        texts.rescued.into_iter().for_each(|(path, it)| rescued.add_json(path, it.get()));
        texts.originals.into_iter().for_each(|(path, it)| originals.add_json(path, it.get()));
        rescued.end_row(rescued_column, row, false);
        originals.end_row(originals_column, row, false);
        Ok(())
    }

    /// Leaves no trace if it fails.
    fn write_value(
        &mut self,
        index: usize,
        array: &dyn Array,
        row: usize,
        texts: &mut Texts,
    ) -> Read {
        let (Retyped { path, from, to, column, .. }, writer) =
            (&mut self.retyped[index], &mut self.writer);
        // A row that is not an object has the path of the row itself.
        let is_bare = to.key() == VALUE && texts.keys().any(|it| it == "$" || it.starts_with("$["));
        let trail = &Trail::Root(if is_bare { "$" } else { path });
        self.tape.clear();
        Restorer { tape: &mut self.tape, texts }.value(array, row, from, Some(to), trail)?;
        let counts = (writer.rescued.len(), writer.originals.len());
        writer.looks_ahead = false;
        loop {
            let Err(stop) = writer.member(&mut self.tape.reader(), column, row, trail) else {
                return Ok(());
            };
            column.truncate(row);
            writer.rescued.truncate(counts.0);
            writer.originals.truncate(counts.1);
            if !matches!(stop, Stop::RepeatedKey)
                || std::mem::replace(&mut writer.looks_ahead, true)
            {
                return Err(stop);
            }
        }
    }

    /// Moves the value on the tape to `_rescued`. No value should come to that, since the type
    /// was chosen to hold them all, but another writer may have added one since.
    #[cold]
    fn give_up(&mut self, index: usize, stop: Stop) -> Result<(), Fault> {
        let Retyped { path, to, .. } = &self.retyped[index];
        let reason = if let Stop::Reject(it) = stop { it.reason } else { String::new() };
        let is_kept = self.rescued.is_some()
            && self.tape.is_whole()
            && self.writer.rescued.add(&mut self.tape.reader(), &Trail::Root(path), false).is_ok();
        if is_kept {
            return Ok(());
        }
        Err(Fault::halt(format!("a value of `{}` does not fit its wider type: {reason}", to.name)))
    }
}

impl Retyped {
    fn new(place: usize, from: Shape, to: &Shape) -> Self {
        let mut to = to.clone();
        to.visit(&mut |shape| shape.hold = Hold::Free);
        Self { place, path: to.path(), from, column: Column::of_shape(&to, true), to }
    }
}

/// Whether `wide` differs from `narrow` only by further fields.
fn is_within(narrow: &Type, wide: &Type) -> bool {
    match (narrow, wide) {
        (Type::Array(narrow), Type::Array(wide)) | (Type::Map(narrow), Type::Map(wide)) => {
            is_within(narrow, wide)
        }
        (Type::Struct(narrow), Type::Struct(wide)) => {
            let wide: BTreeMap<_, _> = wide.iter().map(|it| (&it.name, &it.kind)).collect();
            narrow.iter().all(|it| wide.get(&it.name).is_some_and(|wide| is_within(&it.kind, wide)))
        }
        _ => narrow == wide,
    }
}

/// The array with nulls for the fields that its structs lack.
fn pad(array: &ArrayRef, kind: &DataType) -> Result<ArrayRef, ArrowError> {
    let nulls = array.nulls().cloned();
    Ok(match kind {
        DataType::Struct(fields) => {
            let old = array.as_struct();
            let columns = fields.iter().map(|field| match old.column_by_name(field.name()) {
                Some(column) => pad(column, field.data_type()),
                None => Ok(new_null_array(field.data_type(), old.len())),
            });
            Arc::new(StructArray::try_new(
                fields.clone(),
                columns.collect::<Result<_, _>>()?,
                nulls,
            )?)
        }
        DataType::List(item) => {
            let old = array.as_list::<i32>();
            let items = pad(old.values(), item.data_type())?;
            Arc::new(ListArray::try_new(item.clone(), old.offsets().clone(), items, nulls)?)
        }
        DataType::Map(entry, _) => {
            let (old, DataType::Struct(pair)) = (array.as_map(), entry.data_type()) else {
                unreachable!("a map's entry is a struct");
            };
            let columns = vec![old.keys().clone(), pad(old.values(), pair[1].data_type())?];
            let entries = StructArray::try_new(pair.clone(), columns, None)?;
            Arc::new(MapArray::try_new(
                entry.clone(),
                old.offsets().clone(),
                entries,
                nulls,
                false,
            )?)
        }
        _ => array.clone(),
    })
}
