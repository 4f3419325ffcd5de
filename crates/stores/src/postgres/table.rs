//! Makes a table hold a schema's columns, and finds out what types it has for them.
//!
//! It runs in the batch's transaction, so a batch that is given up leaves no column behind, and
//! the table's types cannot change between the look and the COPY.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow_array::{Array, RecordBatch};
use arrow_schema::{Field, Schema};
use forebay_core::settings::SettingError;
use forebay_core::units::ByteSize;
use forebay_core::{Fault, Rejection};
use forebay_rows::keyed::Key;
use forebay_rows::types::Type as RowType;
use forebay_rows::{Mode, RowSpec, Rows, TableSchema};
use tokio_postgres::types::Type;

use super::Session;
use super::catalog::{self, TableColumn};
use super::fit::ColumnType;
use super::names::{column_names, identifier, quoted};
use super::schema::sql_type;
use crate::Request;
use crate::columns::place_of;

pub(super) const RESCUED: &str = "_rescued";
/// Postgres allows 1,600, and counts dropped columns too.
pub(super) const MAX_COLUMNS: usize = 1500;

pub(super) struct Table {
    /// Quoted, with its dot; empty when the search path decides.
    pub(super) schema_prefix: String,
    /// Quoted and qualified.
    pub(super) sql: String,
    /// As the catalog has it, without its schema.
    pub(super) name: String,
    pub(super) key: Option<Key>,
    /// Those that `key` and `version` name.
    pub(super) keyed_columns: Vec<String>,
    /// The column that holds the whole payload, outside payload mode.
    pub(super) body_column: Option<&'static str>,
    pub(super) has_declared_schema: bool,
    /// Whether a value of a message has named it.
    pub(super) is_route: bool,
    pub(super) infers_xml: bool,
    /// Whether values may be bytes, and not only text.
    pub(super) has_bytes: bool,
    pub(super) max_rewrite: ByteSize,
}

/// What the rows so far ask of a mapping.
#[derive(Default)]
pub(super) struct Needs {
    /// The places of the rows' columns that are not sent, in order.
    pub(super) left_out: Vec<usize>,
    /// `_rescued` is only added to an existing table once it has a value.
    pub(super) has_rescued: bool,
    /// The columns of the key, as the rows name them.
    pub(super) key: Arc<[String]>,
    pub(super) is_partial: bool,
}

/// Which column of the rows goes where.
#[derive(Default)]
pub(super) struct ColumnMapping {
    pub(super) columns: Vec<Column>,
    /// The columns of the key, as the rows name them.
    pub(super) key: Arc<[String]>,
    /// Whether it is for rows that need no other column, such as deletes.
    pub(super) is_only_key: bool,
    pub(super) is_partial: bool,
    pub(super) has_row_security: bool,
    /// The names of the columns that are left out, and that an upsert sets to their defaults.
    pub(super) reset: Vec<String>,
    /// Whether each tuple ends by saying which of the columns with a default its message lacked.
    pub(super) marks_absent: bool,
    /// Columns of the rows that the table lacks. They must be null.
    unplaced: Vec<usize>,
    /// A column of `key` that the rows lack.
    missing_key: Option<String>,
}

pub(super) struct Column {
    pub(super) field: usize,
    /// The table's column that takes that field of the rows.
    pub(super) own: TableColumn,
    pub(super) sent_type: Type,
    pub(super) fit: ColumnType,
    pub(super) is_key: bool,
    pub(super) is_body: bool,
}

impl Column {
    /// The SQL of what it gets for an absent field, unless that is null.
    pub(super) fn default(&self) -> Option<&str> {
        self.own.default.as_deref().filter(|_| !self.is_key)
    }
}

/// For each field, the column that Forebay made for it, or else the one with its name, or else a
/// free one that differs only by case.
fn matches(schema: &Schema, names: &[String], table: &[TableColumn]) -> Vec<Option<usize>> {
    let places = table.iter().enumerate();
    let noted: HashMap<_, _> =
        places.clone().filter_map(|(at, it)| Some((it.noted()?.name, at))).collect();
    let named: HashMap<_, _> = places.map(|(at, it)| (&it.name, at)).collect();
    let mut found: Vec<_> =
        schema.fields().iter().map(|it| noted.get(it.name()).copied()).collect();
    let mut taken: HashSet<_> = found.iter().flatten().copied().collect();
    for (name, found) in names.iter().zip(&mut found).filter(|(_, found)| found.is_none()) {
        *found = named.get(name).copied().filter(|at| taken.insert(*at));
    }
    for (name, found) in names.iter().zip(&mut found).filter(|(_, found)| found.is_none()) {
        *found = (0..table.len())
            .find(|at| table[*at].name.eq_ignore_ascii_case(name) && taken.insert(*at));
    }
    found
}

fn names_of(schema: &Schema) -> Vec<String> {
    column_names(schema.fields().iter().map(|field| field.name().as_str()))
}

impl Table {
    pub(super) fn new(
        &Request { name, is_route, .. }: &Request,
        max_rewrite: ByteSize,
        spec: &RowSpec,
    ) -> Result<Self, SettingError> {
        let (schema, table) = name.split_once('.').map_or((None, name), |it| (Some(it.0), it.1));
        let schema = schema.filter(|it| !(is_route && it.is_empty()));
        if table.is_empty() || schema == Some("") {
            let error = SettingError::new(format!("`{name}` does not name a table"));
            return Err(error.help("write TABLE or SCHEMA.TABLE, without quotes"));
        }
        let schema_prefix = schema.map_or(String::new(), |it| quoted(&identifier(it)) + ".");
        let sql = format!("{schema_prefix}{}", quoted(&identifier(table)));
        let body_column = match spec.mode() {
            Mode::Passthrough => Some("body"),
            Mode::Message => Some("payload"),
            Mode::Payload => None,
        };
        Ok(Self {
            schema_prefix,
            sql,
            name: identifier(table),
            key: spec.key().cloned(),
            keyed_columns: spec.keyed_columns().cloned().collect(),
            body_column,
            is_route,
            has_declared_schema: spec.declared_schema().is_some(),
            infers_xml: spec.is_xml() && spec.is_inferred() && !spec.is_reshaped(),
            has_bytes: spec.has_types(),
            max_rewrite,
        })
    }

    /// The columns of the key, if the config names them.
    pub(super) fn named_key(&self) -> &[String] {
        match &self.key {
            Some(Key::Columns(names)) => names,
            _ => &[],
        }
    }

    /// What row-level security must allow for any row to be written.
    pub(super) fn commands(&self) -> &'static [&'static str] {
        if self.key.is_some() { &["INSERT", "SELECT", "UPDATE"] } else { &["INSERT"] }
    }

    pub(super) fn is_key(&self, name: &str) -> bool {
        self.named_key().iter().any(|key| key.eq_ignore_ascii_case(name))
    }

    /// Maps only the key's columns, and neither makes the table nor adds to it.
    pub(super) fn map_key(
        &self,
        columns: Option<&[TableColumn]>,
        schema: &Schema,
        key: &Arc<[String]>,
    ) -> Result<ColumnMapping, Fault> {
        let (mut mapping, places) = ColumnMapping::with_key(schema, key);
        mapping.is_only_key = true;
        let Some(columns) = columns else { return Ok(mapping) };
        let found = matches(schema, &names_of(schema), columns);
        for field in places {
            let own = found[field].ok_or_else(|| {
                let name = schema.field(field).name();
                Fault::halt(format!(
                    "{} has no column `{name}`, which is part of `key`; add it, or change `key`",
                    self.sql
                ))
            })?;
            mapping
                .columns
                .push(Column { is_key: true, ..self.column(schema, field, &columns[own])? });
        }
        Ok(mapping)
    }

    /// Makes the table, or adds to its `columns`. `shapes` says what fills each.
    pub(super) async fn lay_out(
        &self,
        session: &Session,
        columns: &mut Option<Vec<TableColumn>>,
        (schema, shapes): (&Schema, &TableSchema),
        needs: &Needs,
    ) -> Result<ColumnMapping, Fault> {
        let (mut mapping, key) = ColumnMapping::with_key(schema, &needs.key);
        if mapping.missing_key.is_some() {
            return Ok(mapping);
        }
        let (fields, names) = (schema.fields(), names_of(schema));
        let table = columns.as_deref().unwrap_or_default();
        let mut found = matches(schema, &names, table);
        let wants_rescued = needs.has_rescued || columns.is_none();
        let new = (0..fields.len())
            .filter(|at| found[*at].is_none() && (wants_rescued || fields[*at].name() != RESCUED));
        let new: Vec<usize> = new.take(MAX_COLUMNS.saturating_sub(table.len())).collect();
        if !new.is_empty() {
            let definitions = new.iter().map(|at| definition(&fields[*at], &names[*at]));
            let mut script = match columns {
                Some(_) => self.add(definitions),
                None => self.create(definitions, key.iter().map(|at| quoted(&names[*at]))),
            };
            for at in new {
                script.extend(
                    shapes.column(fields[at].name()).map(|it| self.comment_sql(&names[at], it)),
                );
            }
            session.run_script(&script).await?;
            found = matches(schema, &names, columns.insert(self.describe(session).await?));
        }
        mapping.has_row_security =
            catalog::has_row_security(session, &self.sql, self.commands()).await?;
        mapping.is_partial = needs.is_partial;
        let table = columns.as_deref().unwrap_or_default();
        for (field, found) in found.into_iter().enumerate() {
            let (is_key, is_left_out) =
                (key.contains(&field), needs.left_out.binary_search(&field).is_ok());
            match found.map(|at| &table[at]) {
                Some(own) if own.is_computed && !is_key => {}
                Some(own) if is_left_out && !is_key => {
                    if !own.is_fixed_identity && !needs.is_partial {
                        mapping.reset.push(own.name.clone());
                    }
                }
                Some(own) => {
                    mapping.columns.push(Column { is_key, ..self.column(schema, field, own)? })
                }
                None => mapping.unplaced.push(field),
            }
        }
        Ok(mapping)
    }

    pub(super) async fn describe(&self, session: &Session) -> Result<Vec<TableColumn>, Fault> {
        // Preparing it locks the table. It is never run, so it needs no right to read.
        session.run(session.prepare(&format!("SELECT FROM {}", self.sql))).await?;
        catalog::columns(session, &self.sql).await
    }

    fn create(
        &self,
        definitions: impl Iterator<Item = String>,
        key: impl Iterator<Item = String>,
    ) -> String {
        let (mut parts, key): (Vec<_>, Vec<_>) = (definitions.collect(), key.collect());
        if !key.is_empty() {
            parts.push(format!("PRIMARY KEY ({})", key.join(", ")));
        }
        format!("CREATE TABLE {} ({});", self.sql, parts.join(", "))
    }

    fn add(&self, definitions: impl Iterator<Item = String>) -> String {
        let actions: Vec<_> = definitions.map(|it| format!("ADD COLUMN {it}")).collect();
        format!("ALTER TABLE {} {};", self.sql, actions.join(", "))
    }

    /// Fails if a column of the table could take no value of its field.
    pub(super) fn check_fields(&self, schema: &Schema, table: &[TableColumn]) -> Result<(), Fault> {
        let found = matches(schema, &names_of(schema), table).into_iter().enumerate();
        let mut columns = found.filter_map(|(field, at)| Some((field, &table[at?])));
        columns.try_for_each(|(field, own)| {
            if own.is_computed { Ok(()) } else { self.column(schema, field, own).map(drop) }
        })
    }

    fn column(&self, schema: &Schema, field: usize, own: &TableColumn) -> Result<Column, Fault> {
        let TableColumn { name, kind, modifier, .. } = own;
        let (fit, sent_type) = ColumnType::of(kind, *modifier).ok_or_else(|| {
            Fault::halt(format!(
                "the column `{name}` of {} has a form of `{kind}` that could round a value \
                 unseen; give it a plainer type, or leave it out of the schema",
                self.sql
            ))
        })?;
        let given = RowType::from_arrow(schema.field(field)).filter(|_| self.has_declared_schema);
        if let Some(given) = given.filter(|given| !fit.may_take(given)) {
            return Err(Fault::halt(format!(
                "the column `{name}` of {} is {}, which takes no {}; change one of the two types",
                self.sql,
                own.sql_type,
                given.brief()
            )));
        }
        let is_body = self.body_column == Some(schema.field(field).name());
        Ok(Column { field, own: own.clone(), sent_type, fit, is_key: false, is_body })
    }
}

fn definition(field: &Field, name: &str) -> String {
    // `json` keeps what was rescued as it was written, even a NUL.
    let kind = RowType::from_arrow(field).filter(|_| field.name() != RESCUED);
    format!("{} {}", quoted(name), kind.map_or("json".to_owned(), |kind| sql_type(&kind)))
}

impl ColumnMapping {
    /// One with no columns yet, and the places of the key's fields.
    fn with_key(schema: &Schema, key: &Arc<[String]>) -> (Self, Vec<usize>) {
        let places = key.iter().map(|name| place_of(schema.fields(), name).ok_or(name));
        let (places, missing_key) = match places.collect() {
            Ok(places) => (places, None),
            Err(name) => (Vec::new(), Some(name.clone())),
        };
        (Self { key: key.clone(), missing_key, ..Self::default() }, places)
    }

    /// Whether `rows` has rescued values that the table has no column for.
    pub(super) fn lacks_rescued(&self, rows: &RecordBatch) -> bool {
        self.unplaced.iter().any(|at| {
            rows.schema_ref().field(*at).name() == RESCUED
                && rows.column(*at).null_count() < rows.num_rows()
        })
    }

    /// Whether some of `rows` lack a field whose column has a default.
    pub(super) fn needs_defaults(&self, rows: &Rows) -> bool {
        let is_unchanged =
            |field| rows.changes.as_ref().is_some_and(|it| it.unchanged.contains_key(&field));
        let is_lacking = |field| rows.absent(field).is_some() || is_unchanged(field);
        self.columns.iter().any(|it| it.default().is_some() && is_lacking(it.field))
    }

    #[inline]
    pub(super) fn check_key(&self) -> Result<(), Rejection> {
        let Some(name) = &self.missing_key else { return Ok(()) };
        let reason = format!("the column `{name}` is part of `key`, but the rows lack it");
        Err(Rejection::new(reason).in_column(name))
    }

    #[inline]
    pub(super) fn check_row(&self, rows: &RecordBatch, row: usize) -> Result<(), Rejection> {
        self.check_key()?;
        if let Some(at) = self.unplaced.iter().find(|at| rows.column(**at).is_valid(row)) {
            let name = rows.schema_ref().field(*at).name();
            let reason = format!(
                "the column `{name}` cannot be added, as the table has too many; declare a schema"
            );
            return Err(Rejection::new(reason).in_column(name));
        }
        if self.columns.is_empty() {
            return Err(Rejection::new("the row has no value for any column"));
        }
        Ok(())
    }
}
