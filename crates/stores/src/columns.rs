//! The column names in a target's options.

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_buffer::NullBuffer;
use arrow_schema::Fields;
use forebay_core::settings::SettingError;
use forebay_rows::{Cells, RowSpec, Scalar};

/// The field with this name, or else one that differs only by case, since a column has the
/// spelling that came first.
pub(crate) fn place_of(fields: &Fields, name: &str) -> Option<usize> {
    place_among(fields.iter().map(|it| it.name()), name)
}

/// The same among any names.
pub(crate) fn place_among<'a>(
    mut names: impl Iterator<Item = &'a String> + Clone,
    name: &str,
) -> Option<usize> {
    names.clone().position(|it| it == name).or_else(|| {
        let name = name.to_lowercase();
        names.position(|it| it.to_lowercase() == name)
    })
}

/// A column, or a field of a struct, which is null wherever a struct around it is.
pub(crate) struct NestedCells<'a> {
    cells: Cells<'a>,
    outer_nulls: Option<NullBuffer>,
}

impl<'a> NestedCells<'a> {
    pub(crate) fn find<'b>(
        rows: &'a RecordBatch,
        mut path: impl Iterator<Item = &'b str>,
    ) -> Option<Self> {
        let mut column = rows.column(place_of(rows.schema_ref().fields(), path.next()?)?);
        let mut outer_nulls = None;
        for name in path {
            outer_nulls = NullBuffer::union(outer_nulls.as_ref(), column.nulls());
            let inner = column.as_struct_opt()?;
            column = inner.column(place_of(inner.fields(), name)?);
        }
        Some(Self { cells: Cells::new(column), outer_nulls })
    }

    /// `None` for a list, struct or map that is not null.
    #[inline]
    pub(crate) fn get(&self, row: usize) -> Option<Scalar<'a>> {
        match &self.outer_nulls {
            Some(nulls) if nulls.is_null(row) => Some(Scalar::Null),
            _ => self.cells.get(row),
        }
    }
}

/// Refuses a name that the config's columns lack. It may also lead into a struct, or be one of Forebay's own, which start with `_`.
pub(crate) fn check_column(spec: &RowSpec, name: &str) -> Result<(), SettingError> {
    if let Some(columns) = spec.stage_columns() {
        let known: Vec<&str> = columns.iter().map(String::as_str).collect();
        let is_known = known.contains(&name) || ["_spool", "_seq", "_row"].contains(&name);
        return if is_known { Ok(()) } else { Err(SettingError::unknown("column", name, &known)) };
    }
    let Some(schema) = spec.declared_schema() else { return Ok(()) };
    let known: Vec<&str> = schema.columns.iter().map(|column| column.name.as_str()).collect();
    let root = name.split('.').next().unwrap_or(name);
    if name.starts_with('_') || known.contains(&name) || known.contains(&root) {
        return Ok(());
    }
    Err(SettingError::unknown("column", name, &known))
}
