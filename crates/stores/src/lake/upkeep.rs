//! Keeps a table compact, beside its delivery: merges small files, lets the format expire old
//! snapshots, and removes what a crash has left.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::{Fault, Notices, Timestamp};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::format::{DataFile, Log};
use super::names::{FileNames, base_name, is_inside};
use super::rewrite::merge;
use super::table::OpenTable;
use crate::folder::DRAFT_PREFIX;

const COMMITS_TO_MERGE: u64 = 16;
const COMMITS_TO_EXPIRE: u64 = 64;
/// A table that gets few commits or none has its upkeep this often.
const LONGEST_PAUSE: Duration = Duration::from_hours(1);
/// No commit and no reader is taken to last this long.
const ABANDONED: Duration = Duration::from_hours(24);
/// Snapshots are never thinned out among so few of the latest batches.
const RECENT_BATCHES: u64 = 32;
/// How long a stop waits for a round that is under way.
const STOP_GRACE: Duration = Duration::from_secs(10);

const SMALL_BYTES: u64 = 32 << 20;
const TARGET_BYTES: u64 = 128 << 20;
/// A file below this is cheap enough to be merged again and again.
const TINY_BYTES: u64 = 1 << 20;
const FILES_TO_MERGE: usize = 8;
const MOST_FILES_A_MERGE: usize = 2000;

#[derive(Clone, Copy, Default)]
struct Progress {
    commits: u64,
    is_stopping: bool,
}

pub(super) struct Upkeep {
    pub(super) table: Arc<OpenTable>,
    progress: watch::Sender<Progress>,
    task: Mutex<Option<JoinHandle<()>>>,
}

impl Upkeep {
    pub(super) fn start(table: Arc<OpenTable>, compacts: bool, notices: Notices) -> Self {
        let (progress, watched) = watch::channel(Progress::default());
        let task = tokio::spawn(run(table.clone(), compacts, watched, notices));
        Self { table, progress, task: Some(task).into() }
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
    compacts: bool,
    mut progress: watch::Receiver<Progress>,
    notices: Notices,
) {
    let (mut merge_at, mut expire_at, mut swept) = (1, 1, None::<Instant>);
    loop {
        let is_due = |it: &Progress| it.commits >= merge_at || it.is_stopping;
        let has_paused = timeout(LONGEST_PAUSE, progress.wait_for(is_due)).await.is_err();
        let Progress { commits, is_stopping } = *progress.borrow();
        if is_stopping && commits < merge_at {
            return;
        }
        merge_at = commits + COMMITS_TO_MERGE;
        let round = async {
            if table.view().await?.is_none() {
                return Ok(());
            }
            // A file that cannot be merged must not keep snapshots from expiring.
            let merged = if compacts { compact(&table, false).await } else { Ok(()) };
            if has_paused || commits >= expire_at {
                expire_at = commits + COMMITS_TO_EXPIRE;
                let sweeps = swept.is_none_or(|it| it.elapsed() > ABANDONED / 4);
                tidy(&table, sweeps, commits > 0).await?;
                swept = if sweeps && commits > 0 { Some(Instant::now()) } else { swept };
            }
            merged.map(|()| table.note_upkeep())
        };
        let fault: Option<Fault> = round.await.err();
        notices.set(
            "upkeep",
            fault.map(|it| format!("the table's upkeep has failed, and is tried again: {it}")),
        );
    }
}

/// With `is_asked`, it merges all that it can.
pub(super) async fn compact(table: &OpenTable, is_asked: bool) -> Result<(), Fault> {
    let (view, files) = table.files().await?;
    let mut by_partition = HashMap::<_, Vec<_>>::new();
    for file in files {
        // Another writer may have sorted or clustered its own.
        let is_ours = FileNames::parse(&file.name).is_some() && is_inside(&file.name);
        let is_current = file.partition.spec_id == view.layout.partitioning.spec_id;
        if is_ours && is_current && !file.has_deletes && file.size_bytes < SMALL_BYTES {
            by_partition.entry(file.partition.clone()).or_default().push(file);
        }
    }
    for group in by_partition.into_values().flat_map(|it| groups_to_merge(it, is_asked)) {
        // Credentials that a catalog has vended may not outlast a long compaction.
        match table.view().await? {
            Some(now) if now.layout.takes_files_of(&view.layout) => {
                merge(table, &now, &group).await?
            }
            _ => break,
        }
    }
    Ok(())
}

/// A file joins the smaller ones only when they add up to its size, so a row is rewritten a few
/// times and not at every round.
fn groups_to_merge(mut files: Vec<DataFile>, is_asked: bool) -> Vec<Vec<DataFile>> {
    files.sort_by_key(|it| it.size_bytes);
    let (mut groups, mut group, mut group_bytes) = (Vec::new(), Vec::new(), 0);
    for file in files {
        if !is_asked && file.size_bytes > group_bytes.max(TINY_BYTES) {
            groups.push(std::mem::take(&mut group));
            group_bytes = 0;
        }
        group_bytes += file.size_bytes;
        group.push(file);
        if group_bytes >= TARGET_BYTES || group.len() == MOST_FILES_A_MERGE {
            groups.push(std::mem::take(&mut group));
            group_bytes = 0;
        }
    }
    groups.push(group);
    let is_full =
        |group: &[DataFile]| group.iter().map(|it| it.size_bytes).sum::<u64>() >= TARGET_BYTES;
    groups.retain(|it| it.len() >= if is_asked { 2 } else { FILES_TO_MERGE } || is_full(it));
    // In the order of their batches, which keeps a column of times nearly sorted.
    let batch = |file: &DataFile| FileNames::parse(&file.name).map(|it| it.batch);
    groups.iter_mut().for_each(|it| it.sort_by_cached_key(batch));
    groups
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
            None => is_old && base_name(&entry.name).starts_with(DRAFT_PREFIX),
        };
        if is_dead {
            view.folder.remove(&entry.name).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The most files that there ever are, and how often each byte is written again.
    fn after_commits(count: u64, size_bytes: u64) -> (usize, u64) {
        let file = |name: u64, size_bytes| DataFile {
            name: name.to_string(),
            size_bytes,
            rows: 0,
            partition: Default::default(),
            has_deletes: false,
        };
        let (mut small, mut most, mut rewritten) = (Vec::new(), 0, 0);
        for commit in 1..=count {
            small.push(file(commit, size_bytes));
            most = most.max(small.len());
            for group in groups_to_merge(small.clone(), false)
                .iter()
                .filter(|_| commit % COMMITS_TO_MERGE == 0)
            {
                small.retain(|it| group.iter().all(|merged| merged.name != it.name));
                let size_bytes = group.iter().map(|it| it.size_bytes).sum();
                rewritten += size_bytes;
                small.extend(
                    (size_bytes < SMALL_BYTES).then(|| file(count + rewritten, size_bytes)),
                );
            }
        }
        (most, rewritten / (count * size_bytes))
    }

    #[test]
    fn small_files_stay_few_and_are_not_rewritten_without_end() {
        for size_bytes in [20 << 10, 100 << 10, 900 << 10, 3 << 20, 20 << 20] {
            let (most, rewrites) = after_commits(8640, size_bytes);
            assert!(most < 40 && rewrites < 8, "{size_bytes}: {most} files, {rewrites} rewrites");
        }
    }
}
