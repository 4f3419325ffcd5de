//! Finds what other programs have undone in a table's log.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::pin::pin;

use bytes::Bytes;
use forebay_core::Fault;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::actions::Action;
use super::paths::commit_name;
use crate::Folder;

const CONCURRENT_READS: usize = 8;
/// No writer is taken to need longer between its look at the log and its commit.
pub(super) const RACE_MS: i64 = 60_000;
const MOST_TO_CHECK: usize = 200;

pub(super) async fn read_commit(folder: &dyn Folder, version: u64) -> Result<Option<Bytes>, Fault> {
    Ok(folder.read(&commit_name(version)).await?.map(|it| it.0))
}

pub(super) fn checksum_of(commit: &[u8]) -> u32 {
    crc32fast::hash(commit)
}

pub(super) struct Commit {
    version: u64,
    checksum: u32,
    pub(super) actions: Vec<Action>,
}

/// From the newest back, as far as the log has them.
pub(super) fn commits(
    folder: &dyn Folder,
    versions: RangeInclusive<u64>,
) -> impl Stream<Item = Result<Commit, Fault>> + Send {
    let read = move |version| async move {
        Ok(read_commit(folder, version).await?.map(|it| Commit {
            version,
            checksum: checksum_of(&it),
            actions: Action::all_in(&it).unwrap_or_default(),
        }))
    };
    let found = stream::iter(versions.rev()).map(read).buffered(CONCURRENT_READS);
    found
        .try_take_while(|it: &Option<_>| std::future::ready(Ok(it.is_some())))
        .try_filter_map(|it| std::future::ready(Ok(it)))
}

/// The version that the last `RESTORE` among these went back to.
pub(super) async fn last_restore(
    folder: &dyn Folder,
    versions: RangeInclusive<u64>,
) -> Result<Option<u64>, Fault> {
    let mut all = pin!(commits(folder, versions));
    while let Some(commit) = all.try_next().await? {
        if commit.actions.iter().any(Action::is_restore) {
            return restored_version(folder, &commit).await;
        }
    }
    Ok(None)
}

/// One that names a time went back to the latest version that has the same files.
async fn restored_version(folder: &dyn Folder, restore: &Commit) -> Result<Option<u64>, Fault> {
    if let Some(version) = restore.actions.iter().find_map(Action::restored_version) {
        return Ok(Some(version));
    }
    let mut difference = HashMap::<_, i64>::new();
    let mut earlier = pin!(commits(folder, 1..=restore.version));
    while let Some(commit) = earlier.try_next().await? {
        for (file, change) in commit.actions.iter().filter_map(Action::file_change) {
            let sum = difference.remove(&file).unwrap_or(0) + change;
            if sum != 0 {
                difference.insert(file, sum);
            }
        }
        if difference.is_empty() {
            return Ok(Some(commit.version - 1));
        }
    }
    Ok(None)
}

/// Spark's commit is not conditional on S3 or a disk, so it may replace one that others have built
/// on. Each of ours has the checksum of the one before, which shows that.
pub(super) async fn require_unbroken(folder: &dyn Folder, newest: u64) -> Result<(), Fault> {
    let (mut expected, mut newest_ms) = (None, None);
    let mut latest = pin!(commits(folder, 0..=newest).take(MOST_TO_CHECK));
    while let Some(Commit { version, checksum, actions }) = latest.try_next().await? {
        if expected.is_some_and(|it| it != checksum) {
            return Err(Fault::halt(format!(
                "another program has overwritten commit {version} of {}, so rows may be missing. \
                 `RESTORE` the table to version {version}, and the lane will ask for a rewind; then \
                 let that program write only while Forebay is stopped",
                folder.location()
            )));
        }
        let info = actions.iter().find_map(|it| it.commit_info.as_ref());
        let made_ms = info.and_then(|it| it["timestamp"].as_i64());
        newest_ms = newest_ms.or(made_ms);
        let is_settled = newest_ms.zip(made_ms).is_some_and(|it| it.0 - it.1 > 5 * RACE_MS);
        if is_settled || actions.iter().any(Action::is_restore) {
            break;
        }
        expected = actions.iter().find_map(Action::earlier_checksum);
    }
    Ok(())
}
