//! Tells a row that the server refuses from a table that would refuse any row.
//!
//! Postgres gives some of each the same code. They are told apart by the server's function that
//! raised them and by the catalog, since the message depends on the server's language.

use std::collections::HashSet;
use std::sync::Arc;

use forebay_core::{Fault, Rejection};
use parking_lot::Mutex;
use tokio_postgres::Error;
use tokio_postgres::error::DbError;

use super::Session;
use super::table::{ColumnMapping, Table};

/// Columns of the table `$1` that a sequence fills, with that sequence as `d.objid`.
const NUMBERED: &str = "SELECT a.attname FROM pg_catalog.pg_attribute a JOIN pg_catalog.pg_depend d \
    ON d.refobjid = a.attrelid AND d.refobjsubid = a.attnum \
    AND d.classid = 'pg_catalog.pg_class'::regclass AND d.refclassid = d.classid \
    JOIN pg_catalog.pg_class s ON s.oid = d.objid AND s.relkind = 'S' \
    WHERE a.attrelid = pg_catalog.to_regclass($1)";
/// Keeps the columns whose sequence has outgrown their type.
const OUTGROWN: &str = "AND EXISTS (SELECT FROM pg_catalog.pg_sequences \
    WHERE schemaname = (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = s.relnamespace) \
    AND sequencename = s.relname AND last_value >= 2::numeric ^ (a.attlen * 8 - 1) AND a.attlen > 0)";
/// Keeps a column if it is the only one in the constraint `$2`.
const UNIQUE: &str = "AND EXISTS (SELECT FROM pg_catalog.pg_constraint \
    WHERE conrelid = a.attrelid AND conname = $2 AND conkey = ARRAY[a.attnum])";

pub(super) struct ErrorClassifier {
    table: Arc<Table>,
    /// The columns that get the rows' values.
    loaded: Vec<String>,
    /// Whether each row must bring all that the table needs. A partial one may update a row.
    needs_whole_rows: bool,
    /// Constraints that the catalog was asked about already.
    cleared: Mutex<HashSet<String>>,
}

impl ErrorClassifier {
    pub(super) fn new(table: Arc<Table>, mapping: &ColumnMapping) -> Self {
        let loaded = mapping.columns.iter().map(|column| column.own.name.clone()).collect();
        let needs_whole_rows = !mapping.is_partial && !mapping.is_only_key;
        Self { table, loaded, needs_whole_rows, cleared: Mutex::default() }
    }

    /// Undoes the statement that failed, and says why a row was refused. Anything else is a fault.
    pub(super) async fn undo(&self, session: &Session, error: &Error) -> Result<Rejection, Fault> {
        let refusal = error.as_db_error().filter(|error| may_be_about_a_row(error));
        let refusal = refusal.ok_or_else(|| session.fault(error))?;
        session.run_script("ROLLBACK TO tuples").await?;
        match self.remedy_for_table(session, refusal).await? {
            Some(remedy) => Err(Fault::halt(format!(
                "Postgres refuses rows for {}: {}; {remedy}",
                self.table.sql,
                refusal.message()
            ))),
            None => Ok(rejection(refusal)),
        }
    }

    async fn remedy_for_table(
        &self,
        session: &Session,
        error: &DbError,
    ) -> Result<Option<String>, Fault> {
        let table = self.table.sql.as_str();
        Ok(match (error.code().code(), error.routine().unwrap_or("")) {
            ("23514", "ExecFindPartition") => {
                Some("create the partition, or a DEFAULT partition".to_owned())
            }
            ("23514", "ExecPartitionCheckEmitError") => Some(
                "deliver to the partitioned table, and not to one of its partitions".to_owned(),
            ),
            ("23502", _) => error.column().filter(|name| self.is_never_given(name)).map(|name| {
                format!("add `{name}` to the schema, give it a default, or let it be null")
            }),
            ("22003", _) => {
                let column = self.numbered_column(session, error, OUTGROWN, &[table]).await?;
                column
                    .map(|name| format!("the sequence of `{name}` is spent, so widen that column"))
            }
            ("23505", _) => {
                let parameters = [table, error.constraint().unwrap_or("")];
                let column = self.numbered_column(session, error, UNIQUE, &parameters).await?;
                column.map(|name| {
                    format!(
                        "the sequence of `{name}` is behind the table, so move it on with setval"
                    )
                })
            }
            _ => None,
        })
    }

    /// Whether a declared schema lacks this column, so that no message could have a value for it.
    fn is_never_given(&self, column: &str) -> bool {
        self.table.has_declared_schema
            && self.needs_whole_rows
            && !self.loaded.iter().any(|name| name == column)
    }

    async fn numbered_column(
        &self,
        session: &Session,
        error: &DbError,
        condition: &str,
        parameters: &[&str],
    ) -> Result<Option<String>, Fault> {
        // A sequence can run out at any row, but a constraint's columns do not change.
        if error.constraint().is_some_and(|name| !self.cleared.lock().insert(name.to_owned())) {
            return Ok(None);
        }
        let rows = session.rows(&format!("{NUMBERED} {condition}"), parameters).await?;
        let mut names = rows.iter().filter_map(|row| row.try_get::<_, String>(0).ok());
        Ok(names.find(|name| !self.loaded.contains(name)))
    }
}

/// Bad data, a constraint, a check option or policy, a row or key that is too large, or a
/// trigger's `RAISE`.
fn may_be_about_a_row(error: &DbError) -> bool {
    const SPENT_SEQUENCE: &str = "2200H";
    match error.code().code() {
        SPENT_SEQUENCE => false,
        "42501" => error.routine() == Some("ExecWithCheckOptions"),
        code => {
            ["21", "22", "23", "44", "54000", "54001", "P0"].iter().any(|it| code.starts_with(it))
        }
    }
}

/// The error's detail is left out, since it quotes the whole row.
fn rejection(error: &DbError) -> Rejection {
    let copying = error.where_().and_then(|context| context.rsplit_once(", column "));
    let reason = format!("Postgres refused it: {}", error.message());
    match error.column().or(copying.map(|(_, column)| column)) {
        Some(column) => Rejection::new(format!("{reason} (column `{column}`)")).in_column(column),
        None => Rejection::new(reason),
    }
}
