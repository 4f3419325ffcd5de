//! The table `_forebay_marks`, which holds each lane's last mark beside the rows.
//!
//! - A batch's transaction starts by swapping the mark, so the two commit together or not at all.
//! - A new writer puts its own random id in the row first. That waits for a commit that is under
//!   way, and fails every later one of an older writer.

use forebay_core::{Fault, LaneContext, Mark};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::Session;
use super::names::literal;
use super::table::{Table, exists_or_lock};

const FORMAT_VERSION: i32 = 1;
const COLUMNS: &str = "spool text, lane text, version integer NOT NULL, writer text NOT NULL, \
    mark text, consumer text, target text, updated_at timestamptz, PRIMARY KEY (spool, lane)";

/// Whatever the server's defaults are, a commit is on disk, and nothing waits for a lock for long.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '5s'; \
    SET LOCAL client_min_messages = error; \
    SELECT pg_catalog.set_config('synchronous_commit', 'on', true) \
    WHERE pg_catalog.current_setting('synchronous_commit') = 'off';";

pub(super) struct Marks {
    table: String,
    target: String,
    lane: LaneContext,
    writer: String,
}

impl Marks {
    pub(super) fn new(target: &Table, lane: LaneContext) -> Self {
        let table = Self::table_beside(target);
        let writer = format!("{:016x}", rand::random::<u64>());
        Self { table, target: target.sql.clone(), lane, writer }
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

    /// Fences older writers, and returns the last mark.
    pub(super) async fn take_over(&self, session: &Session) -> Result<Option<Mark>, Fault> {
        if let Err(error) = session.attempt(session.batch_execute(&self.begin_sql())).await? {
            if error.code() != Some(&SqlState::LOCK_NOT_AVAILABLE) {
                return Err(session.fault(&error));
            }
            self.end_abandoned_transaction(session).await?;
        }
        let Self { table, writer, lane: LaneContext { spool, lane, consumer, .. }, .. } = self;
        if !exists_or_lock(session, table).await? {
            session.run_script(&format!("CREATE TABLE {table} ({COLUMNS})")).await?;
        }
        let (consumer, target) = (literal(consumer), literal(&self.target));
        let fence = format!(
            "INSERT INTO {table} (spool, lane, version, writer, consumer, target) \
             VALUES ('{spool}', '{lane}', {FORMAT_VERSION}, '{writer}', {consumer}, {target}) \
             ON CONFLICT (spool, lane) DO UPDATE SET writer = excluded.writer, \
             consumer = excluded.consumer, target = excluded.target RETURNING version, mark"
        );
        let row = session.run(session.query_one(&fence, &[])).await?;
        let (version, mark) = (row.try_get::<_, i32>(0).ok(), row.try_get::<_, Option<&str>>(1));
        let mark = match (version, mark.map(|text| text.map(Mark::parse))) {
            (Some(..=FORMAT_VERSION), Ok(None)) => None,
            (Some(..=FORMAT_VERSION), Ok(Some(Some(mark)))) => Some(mark),
            _ => {
                return Err(Fault::halt(format!(
                    "the row of {table} for the spool {spool} was edited, or written by a newer \
                     Forebay; restore it, or upgrade"
                )));
            }
        };
        session.run_script("COMMIT").await?;
        Ok(mark)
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

    /// Opens a batch's transaction, and moves the mark from `last` to `next` in it.
    pub(super) async fn begin(
        &self,
        session: &Session,
        last: Option<Mark>,
        next: Mark,
    ) -> Result<(), Fault> {
        // A deferred constraint would fail at COMMIT, too late to find its row.
        session.run_script(&format!("{}; SET CONSTRAINTS ALL IMMEDIATE", self.begin_sql())).await?;
        let Self { table, writer, lane: LaneContext { spool, lane, .. }, .. } = self;
        let swap = format!(
            "UPDATE {table} SET mark = '{next}', updated_at = pg_catalog.now() \
             WHERE spool = '{spool}' AND lane = '{lane}' AND writer = '{writer}' \
             AND mark IS NOT DISTINCT FROM $1 RETURNING 1"
        );
        let last = last.map(|mark| mark.to_string());
        if session.run(session.query_typed(&swap, &[(&last, Type::TEXT)])).await?.is_empty() {
            return Err(Fault::retry(format!(
                "this lane's row of {table} has changed; if that keeps happening, a copy of this \
                 data folder is running too, and must be stopped"
            )));
        }
        Ok(())
    }
}
