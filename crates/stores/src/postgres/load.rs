//! Sends tuples to the server, and finds the messages that it refuses.
//!
//! Each COPY runs under a savepoint. When the server refuses a row, the tuples are halved at a
//! message's edge until one message is left, so the rest of the batch still commits.
//!
//! Rows that COPY cannot load pass through a temporary table. Those are sent once and halved
//! there: each emptying of that table adds a version to the catalog, which all later statements
//! of the transaction have to step over.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use forebay_core::{Fault, Rejection};
use futures::SinkExt;
use tokio_postgres::types::Type;
use tokio_postgres::{Error, Statement};

use super::Session;
use super::encode::{EncodedMessage, Tuples};
use super::names::quoted;
use super::refusal::ErrorClassifier;
use super::table::{Column, ColumnMapping, Table};

pub(super) const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const COPY_TRAILER: &[u8] = b"\xff\xff";
/// The server reads a whole piece before it works on it.
const PIECE_BYTES: usize = 64 << 10;
pub(super) const NEXT_SAVEPOINT: &str = "RELEASE tuples; SAVEPOINT tuples";
/// Numbers staged rows as they arrive.
const ORDINAL: &str = "\"forebay row number\"";

/// A byte for each staged column with a default: 1 if the message lacked its field.
const ABSENT: &str = "\"forebay absent fields\"";

pub(super) struct Loader {
    session: Arc<Session>,
    classifier: ErrorClassifier,
    copy: Statement,
    stage: Option<StagingTable>,
}

/// The temporary table, and the statement that moves rows on from it, up to its `WHERE`.
struct StagingTable {
    name: String,
    insert: String,
}

#[derive(Default)]
pub(super) struct LoadResult {
    pub(super) rows: u64,
    pub(super) stale: u64,
    pub(super) rejections: Vec<(u64, Rejection)>,
    /// The tuples of the last message that went in.
    pub(super) last_message: Option<Bytes>,
}

/// Runs of messages that are still to be tried, in their order.
pub(super) struct PendingRanges<'a>(Vec<&'a [EncodedMessage]>);

impl<'a> PendingRanges<'a> {
    pub(super) fn new(messages: &'a [EncodedMessage]) -> Self {
        Self(vec![messages])
    }

    pub(super) fn next(&mut self) -> Option<&'a [EncodedMessage]> {
        self.0.pop().filter(|messages| !messages.is_empty())
    }

    pub(super) fn refuse(
        &mut self,
        messages: &'a [EncodedMessage],
        rejection: Rejection,
        loaded: &mut LoadResult,
    ) {
        if let [only] = messages {
            loaded.rejections.push((only.seq, rejection));
        } else {
            let (earlier, later) = messages.split_at(messages.len() / 2);
            self.0.extend([later, earlier]);
        }
    }
}

impl LoadResult {
    fn count(&mut self, bytes: &Bytes, messages: &[EncodedMessage]) {
        self.rows += row_count(messages);
        self.last_message = messages.last().map(|last| bytes.slice(last.bytes.clone()));
    }
}

fn row_count(messages: &[EncodedMessage]) -> u64 {
    messages.iter().map(|message| message.rows.len() as u64).sum()
}

pub(super) fn type_sql(kind: &Type) -> String {
    format!("{}.{}", quoted(kind.schema()), quoted(kind.name()))
}

pub(super) fn list<'a>(
    columns: impl IntoIterator<Item = &'a Column>,
    each: impl Fn(&Column) -> String,
) -> String {
    columns.into_iter().map(each).collect::<Vec<_>>().join(", ")
}

/// The statement that moves rows from `stage`.
fn insert_from(stage: &str, table: &Table, mapping: &ColumnMapping) -> String {
    let (columns, name) = (&mapping.columns, |column: &Column| quoted(&column.own.name));
    let defaults: Vec<_> =
        columns.iter().filter(|it| mapping.marks_absent && it.default().is_some()).collect();
    let cast = |column: &Column| {
        let (mut value, kind) = (format!("staged.{}", name(column)), type_sql(&column.own.kind));
        if column.sent_type != column.own.kind {
            value = format!("{value}::{kind}");
        }
        match defaults.iter().position(|it| it.field == column.field).zip(column.default()) {
            Some((at, default)) => format!(
                "CASE pg_catalog.get_byte(staged.{ABSENT}, {at}) WHEN 1 THEN ({default})::{kind} ELSE {value} END"
            ),
            None => value,
        }
    };
    let (table, names, values) = (&table.sql, list(columns, name), list(columns, cast));
    format!(
        "INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM {stage} staged"
    )
}

/// The name of a temporary table with `columns` as they are sent and some `more`, and the statement
/// that makes it.
pub(super) fn create_staging_table(columns: &[Column], more: &str) -> (String, String) {
    let definitions =
        list(columns, |it| format!("{} {}", quoted(&it.own.name), type_sql(&it.sent_type))) + more;
    // Named by its columns, so that later batches find it and the catalog does not churn.
    let name = format!("forebay_{:08x}", crc32fast::hash(definitions.as_bytes()));
    let create = format!("CREATE TEMP TABLE IF NOT EXISTS pg_temp.{name} ({definitions});");
    (name, create)
}

pub(super) async fn copy_in(
    session: &Session,
    copy: &Statement,
    mut tuples: Bytes,
) -> Result<(), Error> {
    let mut sink = pin!(session.copy_in(copy).await?);
    sink.feed(Bytes::from_static(COPY_HEADER)).await?;
    while !tuples.is_empty() {
        sink.feed(tuples.split_to(tuples.len().min(PIECE_BYTES))).await?;
    }
    sink.feed(Bytes::from_static(COPY_TRAILER)).await?;
    sink.finish().await.map(drop)
}

impl Loader {
    pub(super) async fn new(
        session: Arc<Session>,
        table: &Arc<Table>,
        mapping: &ColumnMapping,
    ) -> Result<Self, Fault> {
        let columns = &mapping.columns[..];
        let (mut stage, mut before) = (None, String::new());
        let (absent, absent_type) = match mapping.marks_absent {
            true => (format!(", {ABSENT}"), " bytea"),
            false => Default::default(),
        };
        if mapping.has_row_security
            || mapping.marks_absent
            || columns.iter().any(|it| it.sent_type != it.own.kind)
        {
            let more = format!("{absent}{absent_type}, {ORDINAL} bigserial");
            let (name, create) = create_staging_table(columns, &more);
            before = create;
            let insert = insert_from(&format!("pg_temp.{name}"), table, mapping);
            stage = Some(StagingTable { name, insert });
        }
        session.run_script(&format!("{before} SAVEPOINT tuples")).await?;
        let into = stage.as_ref().map_or(table.sql.clone(), |it| format!("pg_temp.{}", it.name));
        let names = list(columns, |column| quoted(&column.own.name));
        let copy = format!("COPY {into} ({names}{absent}) FROM STDIN (FORMAT binary)");
        let copy = session.run(session.prepare(&copy)).await?;
        Ok(Self { session, classifier: ErrorClassifier::new(table.clone(), mapping), copy, stage })
    }

    pub(super) async fn load(self: Arc<Self>, tuples: Tuples) -> Result<LoadResult, Fault> {
        let (bytes, mut loaded) = (Bytes::from(tuples.bytes), LoadResult::default());
        let (mut untried, mut is_indexed) = (PendingRanges::new(&tuples.messages), false);
        while let Some(messages) = untried.next() {
            let span = messages[0].bytes.start..messages[messages.len() - 1].bytes.end;
            if let Some(rejection) = self.refusal_of(self.copy(bytes.slice(span))).await? {
                untried.refuse(messages, rejection, &mut loaded);
                continue;
            }
            let Some(stage) = &self.stage else {
                loaded.count(&bytes, messages);
                continue;
            };
            let StagingTable { name, insert } = stage;
            if messages.len() == tuples.messages.len() {
                let all = format!(
                    "{insert} ORDER BY staged.{ORDINAL}; TRUNCATE pg_temp.{name}; {NEXT_SAVEPOINT}"
                );
                if self.refusal_of(self.session.batch_execute(&all)).await?.is_none() {
                    loaded.count(&bytes, messages);
                    break;
                }
            }
            if !std::mem::replace(&mut is_indexed, true) {
                let index = format!("CREATE INDEX {name}_index ON pg_temp.{name} ({ORDINAL})");
                self.session.run_script(&format!("{index}; {NEXT_SAVEPOINT}")).await?;
            }
            self.insert_in_halves(stage, &bytes, messages, &mut loaded).await?;
        }
        if let (Some(StagingTable { name, .. }), true) = (&self.stage, is_indexed) {
            let empty = format!("DROP INDEX pg_temp.{name}_index; TRUNCATE pg_temp.{name}");
            self.session.run_script(&format!("{empty}; {NEXT_SAVEPOINT}")).await?;
        }
        Ok(loaded)
    }

    /// Inserts `staged` into the target. Its rows are the staging table's last, numbered in order.
    async fn insert_in_halves(
        &self,
        StagingTable { name, insert }: &StagingTable,
        bytes: &Bytes,
        staged: &[EncodedMessage],
        loaded: &mut LoadResult,
    ) -> Result<(), Fault> {
        let sql = format!("SELECT pg_catalog.max({ORDINAL}) FROM pg_temp.{name}");
        let row = self.session.run(self.session.query_typed_one(&sql, &[])).await?;
        let newest: i64 = row.try_get(0).map_err(|error| self.session.fault(&error))?;
        let mut first = newest + 1 - row_count(staged) as i64;
        let mut untried = PendingRanges::new(staged);
        while let Some(messages) = untried.next() {
            let end = first + row_count(messages) as i64;
            let part = format!("WHERE staged.{ORDINAL} >= {first} AND staged.{ORDINAL} < {end}");
            let sql = format!("{insert} {part} ORDER BY staged.{ORDINAL}; {NEXT_SAVEPOINT}");
            let refusal = self.refusal_of(self.session.batch_execute(&sql)).await?;
            if refusal.is_none() || messages.len() == 1 {
                first = end;
            }
            match refusal {
                Some(rejection) => untried.refuse(messages, rejection, loaded),
                None => loaded.count(bytes, messages),
            }
        }
        Ok(())
    }

    /// Awaits statements that end in a new savepoint, and undoes them if a row is refused.
    async fn refusal_of(
        &self,
        statements: impl Future<Output = Result<(), Error>>,
    ) -> Result<Option<Rejection>, Fault> {
        match self.session.attempt(statements).await? {
            Ok(()) => Ok(None),
            Err(error) => self.classifier.undo(&self.session, &error).await.map(Some),
        }
    }

    async fn copy(&self, tuples: Bytes) -> Result<(), Error> {
        copy_in(&self.session, &self.copy, tuples).await?;
        self.session.batch_execute(NEXT_SAVEPOINT).await
    }
}
