//! A table's columns as a schema for rows.
//!
//! A column that Forebay made says so in its comment, with the field that fills it. The comment is a
//! stored format. Any other column is a user's, and so is one whose type is no longer the comment's.

use std::collections::HashMap;

use forebay_core::Fault;
use forebay_rows::types::Type;
use forebay_rows::{Hold, Role, Shape, StoredSchema, TableLimits, TableSchema, is_reserved};

use super::Session;
use super::catalog::TableColumn;
use super::fit::ColumnType;
use super::names::{column_names, literal, quoted};
use super::table::{MAX_COLUMNS, RESCUED, Table};

/// It ends in the version. A column with a comment of another version counts as a user's.
const COMMENT_PREFIX: &str = "forebay 1 ";

/// As `format_type` spells it.
pub(super) fn sql_type(kind: &Type) -> String {
    let name = match kind {
        Type::Boolean => "boolean",
        Type::Int => "integer",
        Type::BigInt => "bigint",
        Type::Float => "real",
        Type::Double => "double precision",
        Type::Decimal { precision, scale } => return format!("numeric({precision},{scale})"),
        Type::String => "text",
        Type::Binary => "bytea",
        Type::Date => "date",
        Type::Timestamp => "timestamp with time zone",
        Type::TimestampNtz => "timestamp without time zone",
        Type::Json | Type::Array(_) | Type::Map(_) | Type::Struct(_) => "jsonb",
    };
    name.to_owned()
}

pub(super) fn comment_of(shape: &Shape) -> String {
    COMMENT_PREFIX.to_owned()
        + &serde_json::to_string(&shape.flattened()).expect("a shape is plain data")
}

impl TableColumn {
    /// What its comment says of it, if Forebay wrote that.
    pub(super) fn noted(&self) -> Option<Shape> {
        serde_json::from_str(self.comment.as_deref()?.strip_prefix(COMMENT_PREFIX)?).ok()
    }

    pub(super) fn is_jsonb(&self) -> bool {
        matches!(self.sql_type.as_str(), "jsonb" | "json")
    }
}

/// The type in which values reach a user's column unchanged. The rest are checked as text.
fn type_for(fit: &ColumnType, has_bytes: bool) -> Type {
    match fit {
        ColumnType::Bool => Type::Boolean,
        ColumnType::Int { size_bytes: 8 } => Type::BigInt,
        ColumnType::Int { .. } => Type::Int,
        ColumnType::Real => Type::Float,
        ColumnType::Double => Type::Double,
        ColumnType::Numeric(limits) => {
            match (u8::try_from(limits.whole), u8::try_from(limits.places)) {
                (Ok(whole @ ..=38), Ok(scale)) if scale <= 38 - whole => {
                    Type::Decimal { precision: whole + scale, scale }
                }
                _ => Type::String,
            }
        }
        ColumnType::Uuid if has_bytes => Type::Binary,
        ColumnType::Bytes => Type::Binary,
        ColumnType::Json | ColumnType::Jsonb => Type::Json,
        ColumnType::Timestamp { has_zone: true, .. } => Type::Timestamp,
        ColumnType::Array { element, .. } => Type::Array(Box::new(type_for(element, has_bytes))),
        _ => Type::String,
    }
}

/// A table as one look has found it.
#[derive(Clone, Default)]
pub(super) struct Described {
    /// `None` if the table is not there.
    pub(super) columns: Option<Vec<TableColumn>>,
    /// One column for each of those.
    pub(super) schema: TableSchema,
    /// For each, whether Forebay made it.
    pub(super) is_ours: Vec<bool>,
}

impl Described {
    pub(super) fn each(&self) -> impl Iterator<Item = (&TableColumn, &Shape, bool)> {
        let columns = self.columns.iter().flatten().zip(self.schema.columns());
        columns.zip(&self.is_ours).map(|((column, shape), is_ours)| (column, shape, *is_ours))
    }

    /// Keeps the columns from widening. `jsonb` holds anything as it is.
    pub(super) fn freeze(&mut self, why: &str, is_chosen: impl Fn(&TableColumn) -> bool) {
        let columns = self.columns.iter().flatten().zip(self.schema.columns_mut());
        for (_, shape) in columns.filter(|(it, _)| !it.is_jsonb() && is_chosen(it)) {
            shape.hold(&Hold::Frozen(why.into()));
        }
    }
}

impl Table {
    pub(super) fn adopt(
        &self,
        columns: Option<Vec<TableColumn>>,
        lane: &StoredSchema,
    ) -> Described {
        let (remembered, own) =
            (lane.table().cloned().unwrap_or_default(), columns.as_deref().unwrap_or_default());
        let names = column_names(remembered.columns().iter().map(|it| it.name.as_str()));
        let known = names.iter().map(String::as_str).zip(remembered.columns());
        let known: HashMap<_, _> = known.collect();
        // The first release left no comments, but made every inferred table with `_rescued`.
        let is_unmarked =
            lane.is_first_version() && own.iter().any(|it| it.name == RESCUED && it.is_original);
        let adopt = |column: &TableColumn| {
            let is_as_it_was = |shape: &Shape| sql_type(&shape.kind()) == column.sql_type;
            if let Some(shape) = column.noted().filter(is_as_it_was) {
                return (shape, true);
            }
            let known = known.get(column.name.as_str()).filter(|it| is_as_it_was(it));
            match known.map(|it| it.flattened()) {
                Some(mut shape)
                    if self.has_declared_schema
                        && (shape.is_declared || lane.is_first_version()) =>
                {
                    (shape.is_declared, shape.role) = (true, Role::Unbound);
                    (shape, false)
                }
                Some(shape)
                    if is_unmarked
                        && column.default.is_none()
                        && column.comment.as_ref().is_none_or(|it| *it == shape.name) =>
                {
                    (shape, true)
                }
                _ => (self.users_column(column), false),
            }
        };
        let (shapes, is_ours): (Vec<_>, Vec<_>) = own.iter().map(adopt).unzip();
        let mut schema: TableSchema = shapes.into_iter().collect();
        schema.recall(&remembered);
        if self.infers_xml {
            for (column, shape) in own.iter().zip(schema.columns_mut()) {
                if column.is_jsonb() && shape.role != Role::Other {
                    shape.reopen(remembered.column(&shape.name));
                }
            }
        }
        let (max_columns, scalars) = (Some(MAX_COLUMNS), self.keyed_columns.clone());
        schema.limits = TableLimits { is_flat: true, max_columns, scalars, keeps_originals: false };
        Described { columns, schema, is_ours }
    }

    fn users_column(&self, column: &TableColumn) -> Shape {
        let fit = ColumnType::of(&column.kind, column.modifier).map(|it| it.0);
        let kind = match fit {
            // Its value is not sent.
            _ if column.is_computed && !self.is_key(&column.name) => Type::Json,
            Some(fit) => type_for(&fit, self.has_bytes),
            None => Type::String,
        };
        // One that Forebay made and a user has altered is still filled by the same field.
        let mut shape = column.noted().map(|noted| noted.with_kind(&kind)).unwrap_or_else(|| {
            let mut shape = Shape::new(&column.name, &kind);
            shape.role = if is_reserved(&column.name) { Role::Other } else { Role::Unbound };
            shape
        });
        shape.hold(&Hold::UserMade);
        shape
    }

    pub(super) fn comment_sql(&self, column: &str, shape: &Shape) -> String {
        format!(
            "COMMENT ON COLUMN {}.{} IS {};",
            self.sql,
            quoted(column),
            literal(&comment_of(shape))
        )
    }

    /// Brings the comments of Forebay's columns up to date with what a batch has learnt.
    pub(super) async fn annotate(
        &self,
        session: &Session,
        columns: &[TableColumn],
        found: &Described,
        needed: &TableSchema,
    ) -> Result<(), Fault> {
        let mut script = String::new();
        for (place, column) in columns.iter().enumerate().filter(|(_, it)| it.is_owned) {
            let shape = match found.is_ours.get(place) {
                Some(is_ours) => needed.columns().get(place).filter(|_| *is_ours),
                None => column.noted().and_then(|it| needed.column(&it.name)),
            };
            let Some(shape) = shape else { continue };
            let shape = if column.is_jsonb() { &shape.with_kind(&Type::Json) } else { shape };
            if column.comment.as_deref() != Some(&comment_of(shape)) {
                script += &self.comment_sql(&column.name, shape);
            }
        }
        if script.is_empty() { Ok(()) } else { session.run_script(&script).await }
    }
}
