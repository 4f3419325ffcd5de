//! Sends changes to the server, and finds the messages that it refuses by halving, as a COPY does.
//!
//! The versions of some messages are kept only once the server has taken them all.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use forebay_core::{Fault, Rejection};
use forebay_rows::keyed::{Changes, Op, Version};
use tokio::sync::{Mutex, OnceCell};
use tokio_postgres::{Error, Row};

use super::change::Change;
use super::statements::Statements;
use super::step::{Context, Step, Write};
use super::truncate::truncate;
use super::versions::{Draft, Known, Versions};
use crate::key_hash::KeyHash;
use crate::postgres::Session;
use crate::postgres::catalog::{TableColumn, has_row_security};
use crate::postgres::encode::Tuples;
use crate::postgres::load::{LoadResult, NEXT_SAVEPOINT, PendingRanges, copy_in};
use crate::postgres::refusal::ErrorClassifier;
use crate::postgres::table::{ColumnMapping, Table};

pub(crate) struct Applier {
    session: Arc<Session>,
    table: Arc<Table>,
    /// `None` if the table has yet to be made. Deletes and truncates are then only remembered.
    columns: Option<Vec<TableColumn>>,
    /// `None` also if there are only truncates.
    statements: Option<Statements>,
    is_partial: bool,
    classifier: ErrorClassifier,
    versions: Arc<Mutex<Versions>>,
    may_delete: OnceCell<()>,
}

/// Why some messages were not applied.
pub(super) enum Failure {
    /// It may be about one of their rows.
    Server(Error),
    Rejected(Rejection),
    Fault(Fault),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Applier {
    pub(crate) async fn new(
        (session, table): (Arc<Session>, Arc<Table>),
        columns: Option<Vec<TableColumn>>,
        mapping: &ColumnMapping,
        versions: Arc<Mutex<Versions>>,
    ) -> Result<Self, Fault> {
        let mut statements = None;
        if !mapping.columns.is_empty() {
            statements = Some(Statements::new(&session, &table, mapping).await?);
            let key = mapping.columns.iter().filter(|it| it.is_key).map(|it| it.own.name.clone());
            versions.lock().await.set_key(key.collect());
        }
        session.run_script("SAVEPOINT tuples").await?;
        let (classifier, is_partial) =
            (ErrorClassifier::new(table.clone(), mapping), mapping.is_partial);
        let may_delete = OnceCell::new();
        Ok(Self {
            session,
            table,
            columns,
            statements,
            is_partial,
            classifier,
            versions,
            may_delete,
        })
    }

    pub(crate) async fn load(self: Arc<Self>, tuples: Tuples) -> Result<LoadResult, Fault> {
        let (bytes, mut loaded) = (Bytes::from(tuples.bytes), LoadResult::default());
        let mut versions = self.versions.lock().await;
        if tuples.changes.iter().any(|it| it.op != Op::Upsert) {
            // Without a policy, a DELETE would find no row and say nothing.
            let check = async || {
                has_row_security(&self.session, &self.table.sql, &["DELETE"]).await.map(drop)
            };
            self.may_delete.get_or_try_init(check).await?;
        }
        let found = versions.look_up(&self.session, &wanted(&tuples.changes)).await?;
        let mut untried = PendingRanges::new(&tuples.messages);
        while let Some(messages) = untried.next() {
            let (first, last) = (&messages[0], &messages[messages.len() - 1]);
            let changes = &tuples.changes[first.rows.start..last.rows.end];
            let known = Known { versions: &versions, found: &found };
            let rejection = match self.apply(&bytes, changes, &known).await {
                Ok(draft) => {
                    (loaded.rows, loaded.stale) =
                        (loaded.rows + draft.rows, loaded.stale + draft.stale);
                    if let Some(row) = &draft.last_row {
                        loaded.last_message = Some(bytes.slice(row.clone()));
                    }
                    versions.accept(draft);
                    continue;
                }
                Err(Failure::Fault(fault)) => return Err(fault),
                Err(Failure::Rejected(rejection)) => {
                    self.session.run_script("ROLLBACK TO tuples").await?;
                    rejection
                }
                Err(Failure::Server(error)) => {
                    let alone = (messages.len() == 1).then(|| bytes.slice(first.bytes.clone()));
                    self.explain(&error, alone).await?
                }
            };
            untried.refuse(messages, rejection, &mut loaded);
        }
        if versions.is_full() {
            versions.flush(&self.session).await?;
            self.session.run_script(NEXT_SAVEPOINT).await?;
        }
        Ok(loaded)
    }

    /// Undoes a statement that failed. Of a value that the server cannot read, only a COPY says which
    /// column it is for, so the tuples of a `message` that was sent alone are copied too.
    async fn explain(&self, error: &Error, message: Option<Bytes>) -> Result<Rejection, Fault> {
        let (session, rejection) =
            (&self.session, self.classifier.undo(&self.session, error).await?);
        let is_bad_value = error.code().is_some_and(|it| it.code().starts_with("22"));
        let Some((statements, tuples)) =
            self.statements.as_ref().zip(message).filter(|_| is_bad_value)
        else {
            return Ok(rejection);
        };
        let copy = session.run(session.prepare(&statements.copy)).await?;
        match session.attempt(copy_in(session, &copy, tuples)).await? {
            Ok(()) => session.run_script("ROLLBACK TO tuples").await.map(|()| rejection),
            Err(error) => self.classifier.undo(session, &error).await,
        }
    }

    /// Applies `changes`, and moves the savepoint past them.
    async fn apply(
        &self,
        tuples: &[u8],
        changes: &[Change],
        known: &Known<'_>,
    ) -> Result<Draft, Failure> {
        let refers_to_itself = self.statements.as_ref().is_some_and(|it| it.refers_to_itself);
        let context = Context { tuples, is_partial: self.is_partial, refers_to_itself };
        let (changes, mut draft) =
            (self.with_equal_keys(tuples, changes).await?, known.versions.draft());
        let mut rest = &changes[..];
        while let [first, others @ ..] = rest {
            if first.op == Op::Truncate {
                let table = self.columns.as_deref().map(|columns| (&*self.table, columns));
                truncate(&self.session, table, &first.version, (known.versions, &mut draft))
                    .await?;
                rest = others;
                continue;
            }
            let step = Step::take(&mut rest, context, (known, &mut draft));
            if let Some(statements) = &self.statements {
                self.remove(statements, &step, &mut draft).await?;
                self.write(statements, &step).await?;
            }
        }
        self.session.run_script(NEXT_SAVEPOINT).await?;
        Ok(draft)
    }

    /// Gives one hash to keys that only the server knows to be equal.
    async fn with_equal_keys<'a>(
        &self,
        tuples: &[u8],
        changes: &'a [Change],
    ) -> Result<Cow<'a, [Change]>, Failure> {
        let mut changes = Cow::Borrowed(changes);
        if let Some(statements @ Statements { find_equal_keys: Some(sql), .. }) = &self.statements {
            let all: Vec<_> = changes.iter().map(|it| &tuples[it.tuple.clone()]).collect();
            for (place, first) in self.run(statements, sql, &[all]).await?.into_iter().enumerate() {
                changes.to_mut()[place].key = changes[first].key;
            }
        }
        Ok(changes)
    }

    async fn remove(
        &self,
        sql: &Statements,
        step: &Step<'_>,
        draft: &mut Draft,
    ) -> Result<(), Failure> {
        if let Some(move_rows) = &sql.move_rows {
            let (from, to) = step.moves.iter().map(|it| (it.from, it.to)).unzip();
            for place in self.run(sql, move_rows, &[from, to]).await? {
                let moved = &step.moves[place];
                if let Some(version) = moved.version.filter(|_| !step.has_changed(moved.key)) {
                    draft.set(moved.key, version);
                }
            }
        }
        self.run(sql, &sql.delete, std::slice::from_ref(&step.deletes)).await.map(drop)
    }

    async fn write(&self, sql: &Statements, step: &Step<'_>) -> Result<(), Failure> {
        let (patches, whole): (Vec<&Write>, Vec<_>) = step.writes().partition(|it| it.is_patch);
        let tuples = [patches.iter().map(|it| &*it.tuple).collect()];
        if !self.is_partial
            && let Some(place) = self.run(sql, &sql.find_missing, &tuples).await?.pop()
        {
            let column = &sql.columns[patches[place].unchanged.unwrap_or_default()];
            return Err(Failure::Rejected(Changes::unavailable(column)));
        }
        if let Some(patch) = &sql.patch {
            self.run(sql, patch, &tuples).await?;
        }
        if self.is_partial {
            self.run(sql, &sql.insert_missing, &tuples).await?;
        }
        let tuples = [sql.sorted(whole.iter().map(|it| &*it.tuple))];
        self.run(sql, &sql.upsert, &tuples).await.map(drop)
    }

    /// Runs a statement unless it has no tuples. Returns the places that it gives, from 0.
    async fn run(
        &self,
        statements: &Statements,
        sql: &str,
        arrays: &[Vec<&[u8]>],
    ) -> Result<Vec<usize>, Failure> {
        if arrays[0].is_empty() {
            return Ok(Vec::new());
        }
        let arrays: Vec<_> = arrays.iter().map(|tuples| statements.records(tuples)).collect();
        let typed: Vec<_> =
            arrays.iter().map(|it| (it as _, statements.array_type.clone())).collect();
        let rows = self.session.attempt(self.session.query_typed(sql, &typed)).await?;
        let place = |row: &Row| Ok(row.try_get::<_, i64>(0)? as usize - 1);
        rows.and_then(|rows| rows.iter().map(place).collect()).map_err(Failure::Server)
    }
}

/// The keys whose versions `changes` need, for [`Versions::look_up`].
fn wanted(changes: &[Change]) -> Vec<(KeyHash, Option<&Version>)> {
    let keyed = changes.iter().enumerate().filter(|(_, it)| it.op != Op::Truncate);
    let wanted = keyed.map(|(place, change)| {
        // A row that is moved keeps its version, however old that is.
        let is_moved = changes[place..].iter().take(2).any(|it| it.op == Op::Move);
        (change.key, (!is_moved).then_some(&change.version))
    });
    wanted.collect()
}
