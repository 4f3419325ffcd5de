//! The table `_forebay_marks`, which holds each lane's last mark beside the rows.
//!
//! - A batch's transaction ends by swapping the mark, so the two commit together or not at all.
//! - A new writer puts its own random id in the row first. That waits for a commit that is under
//!   way, and fails every later one of an older writer.
//! - If the target table has lost rows, or the lane's row is missing, only the next batch rewrites
//!   that row. So recovery gives the same answer until then, and a restore meets no conflicting row.

use std::sync::Arc;
use std::time::Instant;

use forebay_core::{Fault, LaneContext, Mark};
use parking_lot::Mutex;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::Session;
use super::catalog::{exists, exists_or_lock};
use super::history::{History, LastRow, Relation, TableContents};
use super::names::literal;
use super::table::Table;

pub(super) const FORMAT_VERSION: i32 = 2;
/// A paused lane waits this many times as long as the last search of its table took.
const REST_FACTOR: u32 = 20;
const UNSURE_NOTICE: &str = "restored_table";
const COLUMNS: &str = "spool text, lane text, version integer NOT NULL, writer text NOT NULL, \
    mark text, consumer text, target text, updated_at timestamptz, PRIMARY KEY (spool, lane)";
const VALUES: &str = "version, writer, mark, consumer, target, updated_at";

/// Whatever the server's defaults are, a commit is on disk, and nothing waits for a lock for long.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '5s'; \
    SET LOCAL client_min_messages = error; \
    SELECT pg_catalog.set_config('synchronous_commit', 'on', true) \
    WHERE pg_catalog.current_setting('synchronous_commit') = 'off';";

#[derive(Default)]
pub(super) struct Marks {
    table: String,
    target: String,
    pub(super) lane: LaneContext,
    writer: String,
    /// The lane's row, if there is one.
    stored: Option<MarkRow>,
    /// The newest mark whose rows the table has. `relation` is the table that this was found for.
    held: Option<Mark>,
    relation: Option<Relation>,
    /// What the open transaction has written.
    next: Option<MarkRow>,
    last_search: Arc<Mutex<Option<SearchResult>>>,
}

/// What a search of a table has found. It outlives a writer, since a paused lane keeps asking.
#[derive(Clone, Copy)]
pub(super) struct SearchResult {
    of: (Option<Relation>, Mark),
    held: Option<Mark>,
    valid_until: Instant,
}

#[derive(Clone)]
struct MarkRow {
    mark: Option<Mark>,
    history: History,
}

/// A table as it is now, and this transaction's id as `xmin` would show it.
pub(super) async fn look(
    session: &Session,
    table: &str,
) -> Result<(Option<Relation>, String), Fault> {
    const LOOK: &str = "SELECT oid, relfilenode, (pg_catalog.txid_current() % 4294967296)::text \
        FROM (SELECT) one LEFT JOIN pg_catalog.pg_class ON oid = pg_catalog.to_regclass($1)";
    let row = session.run(session.query_typed_one(LOOK, &[(&table, Type::TEXT)])).await?;
    let read = || {
        let numbers = row.try_get::<_, Option<u32>>(0)?.zip(row.try_get(1)?);
        Ok((numbers.map(|(oid, file)| Relation { oid, file }), row.try_get(2)?))
    };
    read().map_err(|error| session.fault(&error))
}

impl Marks {
    pub(super) fn new(
        target: &Table,
        lane: LaneContext,
        last_search: Arc<Mutex<Option<SearchResult>>>,
    ) -> Self {
        let table = Self::table_beside(target);
        let writer = format!("{:016x}", fastrand::u64(..));
        let target = target.sql.clone();
        Self { table, target, lane, writer, last_search, ..Self::default() }
    }

    pub(super) fn table_beside(target: &Table) -> String {
        format!("{}_forebay_marks", target.schema_prefix)
    }

    /// Held by each of the lane's transactions, which makes an abandoned one easy to find.
    fn lock_key(&self) -> u64 {
        (self.lane.spool.0 ^ u64::from(self.lane.lane.0)) >> 1
    }

    fn begin_sql(&self) -> String {
        format!("{BEGIN} SELECT pg_catalog.pg_advisory_xact_lock({})", self.lock_key())
    }

    fn own_row(&self) -> String {
        format!("spool = '{}' AND lane = '{}'", self.lane.spool, self.lane.lane)
    }

    /// Fences older writers, and returns the last mark whose rows the table has.
    pub(super) async fn take_over(&mut self, session: &Session) -> Result<Option<Mark>, Fault> {
        if let Err(error) = session.attempt(session.batch_execute(&self.begin_sql())).await? {
            if error.code() != Some(&SqlState::LOCK_NOT_AVAILABLE) {
                return Err(session.fault(&error));
            }
            self.end_abandoned_transaction(session).await?;
        }
        let (relation, xid) = look(session, &self.target).await?;
        (self.held, self.relation) = (None, relation);
        if self.lane.last_mark.is_none() {
            self.create_table(session).await?;
        }
        if let Some(mut stored) = self.read(session).await? {
            self.held = self.judge(session, &stored).await?;
            if self.held == stored.mark {
                stored.history.confirm(relation, &xid);
            }
            stored.history.xid = xid;
            let (table, row, values) = (&self.table, self.own_row(), self.values(&stored));
            let fence = format!("UPDATE {table} SET ({VALUES}) = ({values}) WHERE {row}");
            session.run_script(&fence).await?;
            self.stored = Some(stored);
        }
        session.run_script("COMMIT").await?;
        Ok(self.held)
    }

    async fn create_table(&self, session: &Session) -> Result<(), Fault> {
        if !exists_or_lock(session, &self.table).await? {
            session.run_script(&format!("CREATE TABLE {} ({COLUMNS})", self.table)).await?;
        }
        Ok(())
    }

    pub(super) async fn relation_of(
        session: &Session,
        table: &Table,
    ) -> Result<Option<Relation>, Fault> {
        Ok(look(session, &table.sql).await?.0)
    }

    /// Tells every lane that knew the table as `before` that this transaction has kept its rows.
    pub(super) async fn follow_rewrite(
        session: &Session,
        table: &Table,
        before: Option<Relation>,
    ) -> Result<(), Fault> {
        let (marks, (after, xid)) = (Self::table_beside(table), look(session, &table.sql).await?);
        if !exists(session, &marks).await? {
            return Ok(());
        }
        let json = |it| literal(&format!("\"relation\":{}", serde_json::json!(it)));
        let (before, after) = (json(before), json(after));
        let moved = format!("pg_catalog.replace(target, {before}, {after})");
        let own_xid = "',\"xid\":\"' || xmin::text || '\"'";
        let sql = format!(
            "UPDATE {marks} SET target = pg_catalog.replace({moved}, {own_xid}, ',\"xid\":\"{xid}\"') \
             WHERE pg_catalog.strpos(target, {before}) > 0"
        );
        session.run_script(&sql).await
    }

    async fn read(&self, session: &Session) -> Result<Option<MarkRow>, Fault> {
        let (table, row) = (&self.table, self.own_row());
        if !exists(session, table).await? {
            return Ok(None);
        }
        let sql = format!("SELECT version, mark, target, xmin::text FROM {table} WHERE {row}");
        let Some(row) = session.rows(&sql, &[]).await?.pop() else { return Ok(None) };
        let stored = self.decode(&row).ok_or_else(|| {
            Fault::halt(format!(
                "the row of {table} for the spool {} was edited, or written by a newer Forebay; \
                 restore it, or upgrade",
                self.lane.spool
            ))
        });
        stored.map(Some)
    }

    fn decode(&self, row: &Row) -> Option<MarkRow> {
        let mark = match row.try_get::<_, Option<&str>>(1).ok()? {
            Some(text) => Some(Mark::parse(text)?),
            None => None,
        };
        let target = row.try_get::<_, Option<&str>>(2).ok()?.unwrap_or_default();
        let mut history = match row.try_get(0).ok()? {
            1 => {
                let mut history = History::new(target);
                mark.into_iter().for_each(|mark| history.add_unknown(mark));
                history
            }
            FORMAT_VERSION => serde_json::from_str(target).ok()?,
            _ => return None,
        };
        let oid = |relation: Option<Relation>| relation.map(|it| it.oid);
        if history.table != self.target && oid(history.relation) != oid(self.relation) {
            // The lane wrote to another table before, so no rows are expected in this one.
            history = History::default();
        }
        history.table.clone_from(&self.target);
        if history.xid != row.try_get::<_, &str>(3).ok()? && self.relation.is_some() {
            // The row was restored, and so the table that is there was restored with it.
            history.relation = self.relation;
        }
        Some(MarkRow { mark, history })
    }

    /// The newest of the stored marks whose rows the table has.
    async fn judge(&self, session: &Session, stored: &MarkRow) -> Result<Option<Mark>, Fault> {
        let Some(mark) = stored.mark else { return Ok(None) };
        let (of, started) = ((self.relation, mark), Instant::now());
        if let Some(loss) =
            self.last_search.lock().filter(|it| it.of == of && started < it.valid_until)
        {
            return Ok(loss.held);
        }
        let TableContents { mark: held, rows } =
            stored.history.held_by(session, self.relation, mark).await?;
        let valid_until = started + started.elapsed() * REST_FACTOR;
        *self.last_search.lock() =
            (held != Some(mark)).then_some(SearchResult { of, held, valid_until });
        let is_unsure = held != Some(mark) && rows > 0;
        self.lane.notices.set(UNSURE_NOTICE, is_unsure.then(|| self.doubt(stored, held, rows)));
        Ok(held)
    }

    /// The warning for a user who would rewind into a table that still has some rows.
    fn doubt(&self, stored: &MarkRow, held: Option<Mark>, rows: u64) -> String {
        let written = stored.history.rows.map(|it| format!(", and this lane wrote {it}"));
        let unsure = held.zip(stored.history.unsure_until(held)).map(|(held, until)| {
            format!(" An older copy ends between the messages {} and {until}.", held.next_seq)
        });
        format!(
            "{} was replaced. It has {rows} rows{}.{} Rows that were edited or deleted count as \
             missing, so if the table is up to date, use `forebay lane resume`. Unless the target \
             has a `key`, a rewind repeats the rows that are there",
            self.target,
            written.unwrap_or_default(),
            unsure.unwrap_or_default()
        )
    }

    /// For the columns in [`VALUES`].
    fn values(&self, MarkRow { mark, history }: &MarkRow) -> String {
        let mark = mark.map_or("NULL".to_owned(), |mark| format!("'{mark}'"));
        let history = literal(&serde_json::to_string(history).expect("text and numbers are JSON"));
        let (writer, consumer) = (&self.writer, literal(&self.lane.consumer));
        format!("{FORMAT_VERSION}, '{writer}', {mark}, {consumer}, {history}, pg_catalog.now()")
    }

    /// A server that never learnt of a lost connection would keep its transaction for hours.
    async fn end_abandoned_transaction(&self, session: &Session) -> Result<(), Fault> {
        let (high, low) = (self.lock_key() >> 32, self.lock_key() as u32);
        let end = format!(
            "SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_locks \
             WHERE locktype = 'advisory' AND granted AND objsubid = 1 \
             AND classid::bigint = {high} AND objid::bigint = {low} AND database = \
             (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database())"
        );
        session.run_script(&format!("ROLLBACK; {end}; COMMIT; {}", self.begin_sql())).await
    }

    /// Opens a batch's transaction, unless the table has lost rows since the last one.
    pub(super) async fn begin(&mut self, session: &Session) -> Result<(), Fault> {
        // A deferred constraint would fail at COMMIT, too late to find its row.
        session.run_script(&format!("{}; SET CONSTRAINTS ALL IMMEDIATE", self.begin_sql())).await?;
        let (relation, _) = look(session, &self.target).await?;
        let was = std::mem::replace(&mut self.relation, relation);
        // A writer that widens a column rewrites the table, and says so in every lane's row.
        if was != relation
            && let Some(now) = self.read(session).await?
            && let Some(stored) = self.stored.as_mut().filter(|it| it.mark == now.mark)
        {
            stored.history.relation = now.history.relation;
        }
        match &self.stored {
            None => self.create_table(session).await,
            Some(stored) if was != relation && self.judge(session, stored).await? != self.held => {
                Err(self.replaced())
            }
            Some(_) => Ok(()),
        }
    }

    fn replaced(&self) -> Fault {
        Fault::retry(format!("{} was dropped, replaced or rewritten meanwhile", self.target))
    }

    /// Moves the mark in the batch's transaction. No savepoint may be open, since `xmin` would
    /// then be the savepoint's.
    pub(super) async fn swap(
        &mut self,
        session: &Session,
        mark: Mark,
        rows: u64,
        last_row: Option<LastRow>,
    ) -> Result<(), Fault> {
        // The table was not locked at `begin`. If it was dropped since, this batch recreated it.
        let (relation, xid) = look(session, &self.target).await?;
        if self.relation.is_some() && self.relation != relation {
            return Err(self.replaced());
        }
        let stored = self.stored.as_ref();
        let mut history = stored.map_or(History::new(&self.target), |it| it.history.clone());
        history.cut_after(self.held);
        history.add(mark, last_row);
        history.rows = history.rows.map(|before| before + rows);
        history.confirm(relation, &xid);
        history.xid = xid;
        let next = MarkRow { mark: Some(mark), history };
        let (table, row, values) = (&self.table, self.own_row(), self.values(&next));
        let (writer, LaneContext { spool, lane, .. }) = (&self.writer, &self.lane);
        let swap = match stored {
            Some(MarkRow { mark, .. }) => format!(
                "UPDATE {table} SET ({VALUES}) = ({values}) WHERE {row} AND writer = '{writer}' \
                 AND COALESCE(mark, '') = '{}' RETURNING 1",
                mark.map(|mark| mark.to_string()).unwrap_or_default()
            ),
            None => format!(
                "INSERT INTO {table} (spool, lane, {VALUES}) SELECT '{spool}', '{lane}', {values} \
                 WHERE NOT EXISTS (SELECT FROM {table} WHERE {row}) RETURNING 1"
            ),
        };
        if session.rows(&swap, &[]).await?.is_empty() {
            return Err(Fault::retry(format!(
                "this lane's row of {table} has changed; if that keeps happening, a copy of this \
                 data folder is running too, and must be stopped"
            )));
        }
        self.next = Some(next);
        Ok(())
    }

    pub(super) async fn commit(&mut self, session: &Session) -> Result<(), Fault> {
        session.run_script("COMMIT").await?;
        if let Some(next) = self.next.take() {
            (self.held, self.relation) = (next.mark, next.history.relation);
            self.stored = Some(next);
            self.lane.notices.clear(UNSURE_NOTICE);
        }
        Ok(())
    }
}
