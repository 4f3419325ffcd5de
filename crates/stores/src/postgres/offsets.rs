//! A table's source offsets, in a row of `_forebay_marks` that all nodes share.
//!
//! - A batch swaps the row just before its `COMMIT`, so nodes load their rows side by side.
//! - The row has a [`History`] of all nodes' batches. If the table has lost any, the offsets count
//!   for nothing.

use forebay_core::{Claim, Fault, Mark, Offsets};
use tokio_postgres::Row;

use super::Session;
use super::history::{History, LastRow, Relation};
use super::marks::{FORMAT_VERSION, Marks, look};
use super::names::literal;
use super::table::Table;

/// Stands in the column `spool`. The column `lane` has the table's name.
const KIND: &str = "offsets";
/// A node that freezes with the row locked would hold up all others.
const LIMIT_THE_LOCK: &str = "SET LOCAL idle_in_transaction_session_timeout = '10s'";
const MAX_SWAPS: usize = 20;

pub(super) struct OffsetsRow {
    marks: String,
    target: String,
    name: String,
    /// As it was last read or written, and the table for which that holds.
    known: Option<(Stored, Option<Relation>)>,
}

#[derive(Clone)]
struct Stored {
    /// Random, and new with each swap. `None` if there is no row.
    revision: Option<String>,
    offsets: Offsets,
    history: History,
}

/// What a batch adds to the row.
pub(super) struct Addition {
    pub(super) claim: Claim,
    pub(super) mark: Mark,
    pub(super) rows: u64,
    pub(super) last_row: Option<LastRow>,
}

impl OffsetsRow {
    pub(super) fn new(table: &Table) -> Self {
        let (target, name) = (table.sql.clone(), literal(&table.name));
        Self { marks: Marks::table_beside(table), target, name, known: None }
    }

    /// The offsets whose rows the table has. The open transaction must have the table locked, or the
    /// right to create it.
    pub(super) async fn held(&mut self, session: &Session) -> Result<&Offsets, Fault> {
        let (relation, _) = look(session, &self.target).await?;
        let mut stored = self.read(session, relation).await?;
        match self.known.take() {
            // Judging may take a search of the table.
            Some((known, of)) if (&known.revision, of) == (&stored.revision, relation) => {
                stored = known;
            }
            _ if stored.history.is_whole_in(session, relation).await? => {}
            _ => stored = self.empty(stored.revision),
        }
        Ok(&self.known.insert((stored, relation)).0.offsets)
    }

    fn empty(&self, revision: Option<String>) -> Stored {
        Stored { revision, offsets: Offsets::default(), history: History::new(&self.target) }
    }

    async fn read(&self, session: &Session, relation: Option<Relation>) -> Result<Stored, Fault> {
        let Self { marks, name, .. } = self;
        let sql = format!(
            "SELECT writer, mark, target, xmin::text FROM {marks} WHERE spool = '{KIND}' AND lane = {name}"
        );
        let Some(row) = session.rows(&sql, &[]).await?.pop() else { return Ok(self.empty(None)) };
        let text = |row: &Row, at| row.try_get::<_, String>(at).unwrap_or_default();
        let offsets = Offsets::parse(&text(&row, 1), &format!("the row {name} of {marks}"))?;
        let Ok(mut history) = serde_json::from_str::<History>(&text(&row, 2)) else {
            return Ok(self.empty(Some(text(&row, 0))));
        };
        history.table.clone_from(&self.target);
        if history.xid != text(&row, 3) && relation.is_some() {
            // The row was restored, and so the table that is there was restored with it.
            history.relation = relation;
        }
        Ok(Stored { revision: Some(text(&row, 0)), offsets, history })
    }

    /// The last step of a batch's transaction, in which [`held`](Self::held) was called.
    pub(super) async fn swap(&mut self, session: &Session, batch: Addition) -> Result<(), Fault> {
        let (mut stored, _) = self.known.take().expect("the batch began by reading it");
        let (relation, xid) = look(session, &self.target).await?;
        session.run_script(LIMIT_THE_LOCK).await?;
        for _ in 0..MAX_SWAPS {
            let mut history = stored.history;
            history.add(batch.mark, batch.last_row.clone());
            history.rows = history.rows.map(|before| before + batch.rows);
            history.confirm(relation, &xid);
            history.xid.clone_from(&xid);
            let revision = Some(format!("{:016x}", fastrand::u64(..)));
            let next = Stored { revision, offsets: batch.claim.add_to(&stored.offsets)?, history };
            if !session.rows(&self.swap_sql(stored.revision, &next), &[]).await?.is_empty() {
                self.known = Some((next, relation));
                return Ok(());
            }
            // The node that has just written it has judged it too.
            stored = self.read(session, relation).await?;
        }
        Err(Fault::retry(format!("other nodes keep committing to {} first", self.target)))
    }

    fn swap_sql(&self, expected: Option<String>, next: &Stored) -> String {
        const COLUMNS: &str = "version, writer, mark, target, updated_at";
        let history = serde_json::to_string(&next.history).expect("text and numbers are JSON");
        let texts =
            [next.revision.as_deref().unwrap_or_default(), &next.offsets.to_text(), &history];
        let values =
            format!("{FORMAT_VERSION}, {}, pg_catalog.now()", texts.map(literal).join(", "));
        let Self { marks, name, .. } = self;
        match expected {
            Some(revision) => format!(
                "UPDATE {marks} SET ({COLUMNS}) = ({values}) WHERE spool = '{KIND}' AND lane = {name} \
                 AND writer = {} RETURNING 1",
                literal(&revision)
            ),
            None => format!(
                "INSERT INTO {marks} (spool, lane, {COLUMNS}) VALUES ('{KIND}', {name}, {values}) \
                 ON CONFLICT DO NOTHING RETURNING 1"
            ),
        }
    }
}
