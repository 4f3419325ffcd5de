//! Keeps a table compact, beside its delivery: merges small files, lets the format expire old
//! snapshots, and removes what a crash has left.

use std::sync::Arc;
use std::time::Duration;

use forebay_core::{Fault, Notices, Timestamp};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::compaction::compact;
use super::delta::is_own_vector;
use super::format::Log;
use super::keyed::{SharedIndex, is_deleted_keys};
use super::names::{FileNames, base_name};
use super::table::OpenTable;
use crate::folder::DRAFT_PREFIX;

pub(super) const COMMITS_TO_MERGE: u64 = 16;
const COMMITS_TO_EXPIRE: u64 = 64;
/// A table that gets few commits or none has its upkeep this often.
const LONGEST_PAUSE: Duration = Duration::from_hours(1);
/// After a round that failed. It doubles with each further one.
const FIRST_RETRY: Duration = Duration::from_secs(2);
/// No commit and no reader is taken to last this long.
const ABANDONED: Duration = Duration::from_hours(24);
/// Snapshots are never thinned out among so few of the latest batches.
const RECENT_BATCHES: u64 = 32;
/// How long a stop waits for a round that is under way.
const STOP_GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
struct Progress {
    commits: u64,
    is_stopping: bool,
}

pub(super) struct Upkeep {
    pub(super) table: Arc<OpenTable>,
    pub(super) index: Option<SharedIndex>,
    progress: watch::Sender<Progress>,
    task: Mutex<Option<JoinHandle<()>>>,
}

impl Upkeep {
    pub(super) fn start(
        table: Arc<OpenTable>,
        index: Option<SharedIndex>,
        compacts: bool,
        notices: Notices,
    ) -> Self {
        let (progress, watched) = watch::channel(Progress::default());
        let task = tokio::spawn(run(table.clone(), index.clone(), compacts, watched, notices));
        Self { table, index, progress, task: Some(task).into() }
    }

    pub(super) fn count_commit(&self) {
        self.progress.send_modify(|it| it.commits += 1);
    }

    /// Lets a short run, such as one from cron, have its upkeep too.
    pub(super) async fn finish(&self) {
        self.progress.send_modify(|it| it.is_stopping = true);
        let Some(mut task) = self.task.lock().take() else { return };
        _ = timeout(STOP_GRACE, &mut task).await;
        task.abort();
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        self.task.get_mut().iter().for_each(JoinHandle::abort);
    }
}

async fn run(
    table: Arc<OpenTable>,
    index: Option<SharedIndex>,
    compacts: bool,
    mut progress: watch::Receiver<Progress>,
    notices: Notices,
) {
    let (mut merge_at, mut expire_at, mut swept) = (1, 1, None::<Instant>);
    let mut retry = None::<Duration>;
    loop {
        let is_due = |it: &Progress| it.commits >= merge_at || it.is_stopping;
        let pause = retry.unwrap_or(LONGEST_PAUSE);
        let has_paused = timeout(pause, progress.wait_for(is_due)).await.is_err();
        let Progress { commits, is_stopping } = *progress.borrow();
        if is_stopping && commits < merge_at {
            return;
        }
        merge_at = commits + COMMITS_TO_MERGE;
        let round = async {
            let Some(view) = table.view().await? else { return Ok(()) };
            // A file that cannot be merged must not keep snapshots from expiring.
            let merged =
                if compacts { compact(&table, false, index.as_ref()).await } else { Ok(()) };
            if let Some(index) = &index {
                index.lock().await.compact_deleted_keys(&view, &table.names_after(&view)).await?;
            }
            if has_paused || commits >= expire_at {
                expire_at = commits + COMMITS_TO_EXPIRE;
                let sweeps = swept.is_none_or(|it| it.elapsed() > ABANDONED / 4);
                tidy(&table, sweeps, commits > 0).await?;
                swept = if sweeps && commits > 0 { Some(Instant::now()) } else { swept };
            }
            merged.map(|()| table.note_upkeep())
        };
        let fault: Option<Fault> = round.await.err();
        retry = fault.as_ref().map(|_| retry.map_or(FIRST_RETRY, |it| LONGEST_PAUSE.min(it * 2)));
        notices.set(
            "upkeep",
            fault.map(|it| format!("the table's upkeep has failed, and is tried again: {it}")),
        );
    }
}

/// It reads the table for itself, so that delivery need not wait.
pub(super) async fn tidy(
    table: &OpenTable,
    sweeps: bool,
    has_committed: bool,
) -> Result<(), Fault> {
    let Some(mut log) = table.format.open(&table.stream).await? else { return Ok(()) };
    if sweeps {
        sweep(table, &mut *log, has_committed).await?;
    }
    log.expire().await?;
    table.view().await.map(drop)
}

/// Removes the files of ours that no snapshot needs and no commit can name any more.
async fn sweep(table: &OpenTable, log: &mut dyn Log, has_committed: bool) -> Result<(), Fault> {
    let (view, now) = (log.view(), Timestamp::now());
    let Some(needed) = log.needed_files().await? else { return Ok(()) };
    let own = table.names_after(&view);
    for entry in view.folder.list("").await? {
        let is_old = now.since(entry.modified) > ABANDONED;
        let is_dead = match FileNames::parse(&entry.name) {
            Some(_) if is_deleted_keys(&entry.name, &own) => false,
            Some(names) if names.table == own.table && !needed.contains(base_name(&entry.name)) => {
                // This writer's commit has fenced off the lane's earlier writers.
                let is_fenced =
                    has_committed && names.stream == own.stream && names.writer != own.writer;
                is_old
                    || (is_fenced
                        && names.batch < own.batch
                        && names.batch + RECENT_BATCHES > own.batch)
            }
            Some(_) => false,
            None if is_own_vector(&entry.name, &own) => is_old && !needed.contains(&entry.name),
            None => is_old && base_name(&entry.name).starts_with(DRAFT_PREFIX),
        };
        if is_dead {
            view.folder.remove(&entry.name).await?;
        }
    }
    Ok(())
}
