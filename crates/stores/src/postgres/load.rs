//! Sends tuples to the server, and finds the messages that it refuses.
//!
//! Each COPY runs under a savepoint. When the server refuses a row, the tuples are halved at a
//! message's edge until one message is left, so the rest of the batch still commits.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use forebay_core::{Fault, Rejection};
use futures::SinkExt;
use tokio_postgres::error::DbError;
use tokio_postgres::types::Type;
use tokio_postgres::{Error, Statement};

use super::Session;
use super::encode::Tuples;
use super::names::quoted;
use super::table::{Column, Layout, Table};

const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const COPY_TRAILER: &[u8] = b"\xff\xff";
/// The server reads a whole piece before it works on it.
const PIECE_BYTES: usize = 64 << 10;
const NEXT_SAVEPOINT: &str = "RELEASE tuples; SAVEPOINT tuples";
/// Numbers staged rows as they arrive.
const ORDINAL: &str = "\"forebay row number\"";

#[derive(Clone)]
pub(super) struct Loader {
    session: Arc<Session>,
    copy: Statement,
    /// Moves the rows on from the staging table, if there is one, and keeps them.
    after_copy: Arc<str>,
}

#[derive(Default)]
pub(super) struct Loaded {
    pub(super) rows: u64,
    pub(super) rejections: Vec<(u64, Rejection)>,
}

fn type_sql(kind: &Type) -> String {
    format!("{}.{}", quoted(kind.schema()), quoted(kind.name()))
}

fn list<'a>(
    columns: impl IntoIterator<Item = &'a Column>,
    each: impl Fn(&Column) -> String,
) -> String {
    columns.into_iter().map(each).collect::<Vec<_>>().join(", ")
}

/// The statement that moves rows from `stage`, in which the later of two with one key wins.
fn insert_from(stage: &str, table: &Table, columns: &[Column]) -> String {
    let name = |column: &Column| quoted(&column.name);
    let cast = |column: &Column| {
        if column.sent_type == column.own_type {
            format!("staged.{}", name(column))
        } else {
            format!("staged.{}::{}", name(column), type_sql(&column.own_type))
        }
    };
    let (table, names, values) = (&table.sql, list(columns, name), list(columns, cast));
    let insert = format!("INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT");
    let (key, others): (Vec<_>, Vec<_>) = columns.iter().partition(|column| column.is_key);
    if key.is_empty() {
        return format!("{insert} {values} FROM {stage} staged ORDER BY staged.{ORDINAL}");
    }
    let updates = list(others, |column| format!("{0} = excluded.{0}", name(column)));
    let action =
        if updates.is_empty() { "NOTHING".into() } else { format!("UPDATE SET {updates}") };
    let (key_values, key) = (list(key.iter().copied(), cast), list(key, name));
    format!(
        "{insert} DISTINCT ON ({key_values}) {values} FROM {stage} staged \
         ORDER BY {key_values}, staged.{ORDINAL} DESC ON CONFLICT ({key}) DO {action}"
    )
}

impl Loader {
    pub(super) async fn new(
        session: Arc<Session>,
        table: &Table,
        layout: &Layout,
    ) -> Result<Self, Fault> {
        let columns = &layout.columns[..];
        let (mut into, mut before, mut after) = (table.sql.clone(), String::new(), String::new());
        if columns.iter().any(|column| column.is_key || column.sent_type != column.own_type) {
            let definitions =
                list(columns, |it| format!("{} {}", quoted(&it.name), type_sql(&it.sent_type)));
            // Named by its columns, so that later batches find it and the catalog does not churn.
            into = format!("pg_temp.forebay_{:08x}", crc32fast::hash(definitions.as_bytes()));
            before = format!(
                "CREATE TEMP TABLE IF NOT EXISTS {into} ({definitions}, {ORDINAL} bigserial);"
            );
            after = format!("{}; TRUNCATE {into};", insert_from(&into, table, columns));
        }
        session.run_script(&format!("{before} SAVEPOINT tuples")).await?;
        let names = list(columns, |column| quoted(&column.name));
        let copy = format!("COPY {into} ({names}) FROM STDIN (FORMAT binary)");
        let copy = session.run(session.prepare(&copy)).await?;
        Ok(Self { session, copy, after_copy: format!("{after}{NEXT_SAVEPOINT}").into() })
    }

    pub(super) async fn load(self, tuples: Tuples) -> Result<Loaded, Fault> {
        let (bytes, mut loaded) = (Bytes::from(tuples.bytes), Loaded::default());
        let mut untried = vec![&tuples.messages[..]];
        while let Some(messages) = untried.pop() {
            let (Some(first), Some(last)) = (messages.first(), messages.last()) else { continue };
            let attempt = self.copy(bytes.slice(first.bytes.start..last.bytes.end));
            let Err(error) = self.session.attempt(attempt).await? else {
                loaded.rows += messages.iter().map(|message| message.rows).sum::<u64>();
                continue;
            };
            let refusal = error.as_db_error().filter(|error| is_about_a_row(error));
            let refusal = refusal.ok_or_else(|| self.session.fault(&error))?;
            self.session.run_script("ROLLBACK TO tuples").await?;
            if let [only] = messages {
                loaded.rejections.push((only.seq, rejection(refusal)));
            } else {
                let (earlier, later) = messages.split_at(messages.len() / 2);
                untried.extend([later, earlier]);
            }
        }
        Ok(loaded)
    }

    async fn copy(&self, mut tuples: Bytes) -> Result<(), Error> {
        let mut sink = pin!(self.session.copy_in(&self.copy).await?);
        sink.feed(Bytes::from_static(COPY_HEADER)).await?;
        while !tuples.is_empty() {
            sink.feed(tuples.split_to(tuples.len().min(PIECE_BYTES))).await?;
        }
        sink.feed(Bytes::from_static(COPY_TRAILER)).await?;
        sink.finish().await?;
        self.session.batch_execute(&self.after_copy).await
    }
}

/// Bad data, a constraint, a check option, a row or key that is too large, or a trigger's `RAISE`.
fn is_about_a_row(error: &DbError) -> bool {
    let code = error.code().code();
    ["21", "22", "23", "44", "54000", "54001", "P0"].iter().any(|start| code.starts_with(start))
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
