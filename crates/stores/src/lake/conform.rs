//! Brings Arrow columns to a table's names, ids and types, and finds the values that it forbids.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, ListArray, MapArray, RecordBatch, StructArray, new_null_array};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{ArrowError, DataType, Field, Fields, Schema, SchemaRef};
use forebay_core::{Fault, Rejection};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use super::columns::{Column, Kind, Limit};
use crate::columns::place_of;

/// What Arrow fields are called after.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    /// The columns' names, as a decoder gives them.
    Rows,
    Files,
}

impl Naming {
    /// Where each column is among `fields`.
    pub(super) fn places(self, columns: &[Column], fields: &Fields) -> Vec<Option<usize>> {
        let id_of = |it: &Field| it.metadata().get(PARQUET_FIELD_ID_META_KEY)?.parse::<i32>().ok();
        let numbered = || fields.iter().enumerate();
        let by_id: HashMap<_, _> =
            numbered().filter_map(|(at, it)| Some((id_of(it)?, at))).collect();
        let by_name: HashMap<_, _> =
            numbered().map(|(at, it)| (it.name().to_lowercase(), at)).collect();
        let place = |column: &Column| match (self, column.id) {
            (Self::Files, Some(id)) if !by_id.is_empty() => by_id.get(&id).copied(),
            (Self::Files, _) => by_name.get(&column.stored_name.to_lowercase()).copied(),
            (Self::Rows, _) => by_name.get(&column.name.to_lowercase()).copied(),
        };
        columns.iter().map(place).collect()
    }

    pub(super) fn schema(self, columns: &[Column]) -> SchemaRef {
        Arc::new(Schema::new(self.fields(columns)))
    }

    fn fields(self, columns: &[Column]) -> Fields {
        columns.iter().map(|it| self.field(it)).collect()
    }

    fn field(self, column: &Column) -> Field {
        let kind = match (&column.kind, column.limit.filter(|_| self == Self::Files)) {
            (_, Some(Limit::Bits(8))) => DataType::Int8,
            (_, Some(Limit::Bits(_))) => DataType::Int16,
            (Kind::Scalar(kind), _) => {
                forebay_rows::types::Field::new("", kind.clone()).to_arrow().data_type().clone()
            }
            (Kind::Array(item), _) => DataType::List(self.field(item).into()),
            (Kind::Map(pair), _) => {
                let [key, value] = [&pair[0], &pair[1]].map(|it| self.field(it));
                let entry =
                    Field::new_struct("key_value", vec![key.with_nullable(false), value], false);
                DataType::Map(entry.into(), false)
            }
            (Kind::Struct(fields), _) => DataType::Struct(self.fields(fields)),
        };
        if self == Self::Rows {
            return Field::new(&column.name, kind, true);
        }
        let id = column.id.map(|id| (PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string()));
        Field::new(&column.stored_name, kind, !column.is_required)
            .with_metadata(HashMap::from_iter(id))
    }

    /// Rows that are named this way, under a [`schema`](Self::schema) of these columns. What they
    /// lack is null.
    pub(super) fn conform(
        self,
        rows: &RecordBatch,
        (columns, schema): (&[Column], &SchemaRef),
    ) -> Result<RecordBatch, Fault> {
        let arrays = self.arrays(&rows.clone().into(), columns, schema.fields());
        let rows = arrays.and_then(|arrays| RecordBatch::try_new(schema.clone(), arrays));
        rows.map_err(|error| {
            Fault::halt(format!("the rows do not fit the table's columns: {error}"))
        })
    }

    fn arrays(
        self,
        own: &StructArray,
        columns: &[Column],
        fields: &Fields,
    ) -> Result<Vec<ArrayRef>, ArrowError> {
        let places = self.places(columns, own.fields());
        let array = |((place, column), field): ((Option<usize>, _), &Arc<Field>)| match place {
            Some(place) => self.array(own.column(place), column, field.data_type()),
            None => Ok(new_null_array(field.data_type(), own.len())),
        };
        places.into_iter().zip(columns).zip(fields).map(array).collect()
    }

    fn array(
        self,
        own: &ArrayRef,
        column: &Column,
        kind: &DataType,
    ) -> Result<ArrayRef, ArrowError> {
        let (nulls, parts) = (own.nulls().cloned(), column.parts());
        Ok(match (own.data_type(), kind) {
            (DataType::Struct(_), DataType::Struct(fields)) => {
                let arrays = self.arrays(own.as_struct(), parts, fields)?;
                Arc::new(StructArray::try_new(fields.clone(), arrays, nulls)?)
            }
            (DataType::List(_), DataType::List(item)) => {
                let own = own.as_list::<i32>();
                let items = self.array(own.values(), &parts[0], item.data_type())?;
                Arc::new(ListArray::try_new(item.clone(), own.offsets().clone(), items, nulls)?)
            }
            (DataType::Map(..), DataType::Map(entry, _)) => {
                let (own, DataType::Struct(pair)) = (own.as_map(), entry.data_type()) else {
                    unreachable!("a map's entry is a struct");
                };
                let values = self.array(own.values(), &parts[1], pair[1].data_type())?;
                let entries =
                    StructArray::try_new(pair.clone(), vec![own.keys().clone(), values], None)?;
                Arc::new(MapArray::try_new(
                    entry.clone(),
                    own.offsets().clone(),
                    entries,
                    nulls,
                    false,
                )?)
            }
            _ => cast_with_options(own, kind, &CastOptions { safe: false, ..Default::default() })?,
        })
    }
}

/// A file's fields under the names of their columns. One that the table has dropped gets none.
pub(super) fn with_row_names(fields: &Fields, columns: &[Column]) -> Fields {
    fn renamed(field: &Field, column: &Column) -> Field {
        let kind = match (field.data_type(), &column.kind) {
            (DataType::Struct(fields), Kind::Struct(own)) => {
                DataType::Struct(with_row_names(fields, own))
            }
            (DataType::List(item), Kind::Array(own)) => DataType::List(renamed(item, own).into()),
            (other, _) => other.clone(),
        };
        Field::new(&column.name, kind, true)
    }
    let mut named: Vec<_> = fields.iter().map(|it| it.as_ref().clone().with_name("")).collect();
    for (place, column) in Naming::Files.places(columns, fields).into_iter().zip(columns) {
        if let Some(place) = place {
            named[place] = renamed(&fields[place], column);
        }
    }
    named.into()
}

/// Calls `reject` for each row that has a null or a value that its column forbids. `counts` is
/// given the places of a column and a row, and says whether that cell will be written.
pub(super) fn find_forbidden(
    rows: &RecordBatch,
    columns: &[Column],
    counts: impl Fn(usize, usize) -> bool,
    mut reject: impl FnMut(usize, Rejection),
) {
    for (place, column) in columns.iter().enumerate().filter(|it| is_constrained(it.1)) {
        let array = place_of(rows.schema_ref().fields(), &column.name).map(|it| rows.column(it));
        for row in (0..rows.num_rows()).filter(|row| counts(place, *row)) {
            if let Some((part, problem)) = forbidden(array, row, column) {
                let inside =
                    if part.name == column.name { "" } else { &format!(" in `{}`", column.name) };
                let reason = format!(
                    "`{}`{inside} {problem}; correct the sender, or change the table's column and \
                     replay this message",
                    part.name
                );
                reject(row, Rejection::new(reason).in_column(&column.name));
            }
        }
    }
}

fn is_constrained(column: &Column) -> bool {
    column.has(&|it| it.is_required || it.limit.is_some())
}

fn forbidden<'a>(
    array: Option<&ArrayRef>,
    row: usize,
    column: &'a Column,
) -> Option<(&'a Column, String)> {
    let Some(array) = array.filter(|it| it.is_valid(row)) else {
        return column
            .is_required
            .then(|| (column, "has no value, and the table requires one".into()));
    };
    let among = |items, offsets: &[i32], column| {
        (offsets[row]..offsets[row + 1]).find_map(|it| forbidden(Some(items), it as usize, column))
    };
    match (&column.kind, column.limit) {
        (_, Some(Limit::Bits(bits))) => {
            let (value, end) = (array.as_primitive_opt::<Int32Type>()?.value(row), 1 << (bits - 1));
            let problem = || (column, format!("is {value}, which its {bits} bits do not hold"));
            (!(-end..end).contains(&value)).then(problem)
        }
        (_, Some(Limit::Characters(most))) => {
            let is_long = array.as_string_opt::<i32>()?.value(row).chars().count() > most;
            is_long.then(|| (column, format!("is longer than the {most} characters that it holds")))
        }
        (Kind::Scalar(_), _) => None,
        (Kind::Array(item), _) => {
            let list = array.as_list_opt::<i32>()?;
            among(list.values(), list.offsets(), item)
        }
        (Kind::Map(pair), _) if is_constrained(&pair[1]) => {
            let map = array.as_map_opt()?;
            among(map.values(), map.offsets(), &pair[1])
        }
        (Kind::Map(_), _) => None,
        (Kind::Struct(fields), _) => {
            let own = array.as_struct_opt()?;
            fields.iter().filter(|it| is_constrained(it)).find_map(|field| {
                forbidden(place_of(own.fields(), &field.name).map(|it| own.column(it)), row, field)
            })
        }
    }
}
