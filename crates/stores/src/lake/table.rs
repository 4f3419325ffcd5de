//! One writer's hold on a table. Its delivery and its upkeep take turns to commit, so that they
//! conflict only with other writers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::{Fault, TableStatus, Timestamp};
use parking_lot::Mutex;

use super::format::{Change, DataFile, Format, Layout, Log, View};
use super::names::FileNames;

const MAX_CONFLICTS: u32 = 30;

/// A stretch of a table's history in which only one writer has committed.
pub(super) type Epoch = uuid::Uuid;

pub(super) struct OpenTable {
    pub(super) format: Arc<dyn Format>,
    pub(super) stream: String,
    writer: u32,
    /// Taken out while it is used, so that a call that is dropped leaves no half-read state.
    log: tokio::sync::Mutex<Option<Box<dyn Log>>>,
    status: Mutex<Option<TableStatus>>,
    /// The log's revision when it was last seen, and the [epoch](Self::epoch).
    seen: Mutex<(Option<u64>, Epoch)>,
}

impl OpenTable {
    pub(super) fn new(format: Arc<dyn Format>, stream: String) -> Self {
        let writer = uuid::Uuid::new_v4().as_fields().0;
        Self {
            format,
            stream,
            writer,
            log: None.into(),
            status: None.into(),
            seen: Mutex::default(),
        }
    }

    /// For a command, which has no lane.
    pub(super) fn by_hand(format: Arc<dyn Format>) -> Self {
        Self::new(format, "command".to_owned())
    }

    pub(super) fn names(&self, layout: &Layout, batch: u64) -> FileNames {
        let table = crc32fast::hash(layout.table_id.as_bytes());
        FileNames { table, stream: self.stream.clone(), batch, writer: self.writer }
    }

    /// For files that belong to no batch.
    pub(super) fn names_after(&self, view: &View) -> FileNames {
        self.names(&view.layout, view.mark.map_or(0, |it| it.batch) + 1)
    }

    pub(super) fn status(&self) -> Option<TableStatus> {
        *self.status.lock()
    }

    /// It changes whenever a commit is seen that may be another writer's.
    pub(super) fn epoch(&self) -> Epoch {
        self.seen.lock().1
    }

    pub(super) fn note_upkeep(&self) {
        self.status.lock().get_or_insert_default().last_upkeep_at = Some(Timestamp::now());
    }

    fn note_status(&self, log: &dyn Log) {
        let mut status = self.status.lock();
        *status = Some(TableStatus {
            last_upkeep_at: status.and_then(|it| it.last_upkeep_at),
            ..log.status()
        });
    }

    async fn newest(&self, known: Option<Box<dyn Log>>) -> Result<Option<Box<dyn Log>>, Fault> {
        let mut log = known;
        if log.is_none() || !log.as_mut().expect("there is one").refresh().await? {
            log = self.format.open(&self.stream).await?;
        }
        if let Some(log) = &log {
            self.note_status(&**log);
            let mut seen = self.seen.lock();
            if seen.0 != Some(log.revision()) {
                *seen = (Some(log.revision()), Epoch::new_v4());
            }
        }
        Ok(log)
    }

    /// The table as it is now. `None` if there is none.
    pub(super) async fn view(&self) -> Result<Option<View>, Fault> {
        let mut held = self.log.lock().await;
        *held = self.newest(held.take()).await?;
        Ok(held.as_ref().map(|log| log.view()))
    }

    pub(super) async fn files(&self) -> Result<(View, Vec<DataFile>), Fault> {
        let mut held = self.log.lock().await;
        let mut log = self.newest(held.take()).await?.ok_or_else(|| self.missing())?;
        let found = (log.view(), log.files().await?);
        *held = Some(log);
        Ok(found)
    }

    fn missing(&self) -> Fault {
        Fault::retry(format!(
            "{} is no table; the first rows that are delivered make it",
            self.format.label()
        ))
    }

    /// Commits a change, after those of other writers if it is still right then. `judge` says so,
    /// and is given the table's files unless the change only appends.
    pub(super) async fn commit(
        &self,
        change: &Change<'_>,
        judge: impl Fn(&View, &[DataFile]) -> Verdict,
    ) -> Result<bool, Fault> {
        let mut held = self.log.lock().await;
        let mut known = held.take();
        for conflicts in 0..MAX_CONFLICTS {
            if conflicts > 0 || known.is_none() {
                known = self.newest(known).await?;
            }
            let Some(log) = &mut known else { return Ok(false) };
            let files = if change.is_append() { Vec::new() } else { log.files().await? };
            let view = log.view();
            let verdict = match judge(&view, &files) {
                Verdict::Commit if !is_possible(change, &view, &files).await? => Verdict::GiveUp,
                verdict => verdict,
            };
            let offsets = match change.claim.filter(|_| verdict == Verdict::Commit) {
                Some(claim) => Some(claim.add_to(&view.offsets()?)?.to_text().into()),
                None => None,
            };
            if verdict != Verdict::Commit || log.commit(change, offsets).await? {
                self.note_status(&**log);
                self.seen.lock().0 = Some(log.revision());
                *held = known.filter(|_| change.new_layout.is_none());
                return Ok(verdict != Verdict::GiveUp);
            }
            give_way(conflicts).await;
        }
        Err(Fault::retry(format!("other writers keep committing to {} first", self.format.label())))
    }
}

/// Waits for a random time, so that two writers do not meet again.
pub(super) async fn give_way(conflicts: u32) {
    let most_ms = 10 << conflicts.min(7);
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..most_ms))).await;
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Commit,
    /// An earlier attempt has landed.
    Done,
    GiveUp,
}

async fn is_possible(change: &Change<'_>, view: &View, files: &[DataFile]) -> Result<bool, Fault> {
    let fits = match change.new_layout {
        Some(_) => *view.layout == *change.base,
        None => view.layout.takes_files_of(change.base),
    };
    let now: HashMap<_, _> = files.iter().map(|it| (&it.name, &it.deletes)).collect();
    if !fits || !change.removed.iter().all(|it| now.get(&it.name) == Some(&&it.deletes)) {
        return Ok(false);
    }
    // A rewrite may have stalled for so long that a clean-up took its files for a crash's.
    for new in change.added.iter().filter(|_| change.mark.is_none()) {
        if !view.folder.exists(&new.file.name).await? {
            return Ok(false);
        }
    }
    Ok(true)
}
