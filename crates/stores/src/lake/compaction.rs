//! Chooses the files to rewrite: small ones, and those that have many deleted rows.

use std::collections::{HashMap, HashSet};

use forebay_core::Fault;
use futures::future::OptionFuture;

use super::format::DataFile;
use super::keyed::SharedIndex;
use super::names::{FileNames, is_inside};
use super::rewrite::merge;
use super::table::OpenTable;

const SMALL_BYTES: u64 = 32 << 20;
const TARGET_BYTES: u64 = 128 << 20;
/// A file below this is cheap enough to be merged again and again.
const TINY_BYTES: u64 = 1 << 20;
const FILES_TO_MERGE: usize = 8;
const MOST_FILES_A_MERGE: usize = 2000;
/// So a file is rewritten at a cost of about two rows for each that was deleted.
const DELETED_PERCENT_TO_FOLD: u64 = 30;

/// With `is_asked`, it merges all that it can. With an `index`, it takes turns with delivery.
pub(super) async fn compact(
    table: &OpenTable,
    is_asked: bool,
    index: Option<&SharedIndex>,
) -> Result<(), Fault> {
    let (view, files) = table.files().await?;
    let mut by_partition = HashMap::<_, Vec<_>>::new();
    for file in files.into_iter().filter(|it| is_inside(&it.name) && !it.has_equality_deletes()) {
        // Another writer may have sorted or clustered its own.
        let is_ours = FileNames::parse(&file.name).is_some();
        let is_current = file.partition.spec_id == view.layout.partitioning.spec_id;
        if (is_ours && is_current) || (view.layout.key.is_some() && is_worn(&file, is_asked)) {
            by_partition.entry(file.partition.clone()).or_default().push(file);
        }
    }
    for group in by_partition.into_values().flat_map(|it| groups_to_rewrite(it, is_asked)) {
        let _turn = OptionFuture::from(index.map(|it| it.lock())).await;
        // Credentials that a catalog has vended may not outlast a long compaction, and the files
        // may have gained deletes.
        let (now, files) = table.files().await?;
        if !now.layout.takes_files_of(&view.layout) {
            break;
        }
        let mut live: HashMap<_, _> = files.into_iter().map(|it| (it.name.clone(), it)).collect();
        let group: Vec<_> = group.iter().filter_map(|it| live.remove(&it.name)).collect();
        if !group.is_empty() {
            merge(table, &now, &group).await?;
        }
    }
    Ok(())
}

fn is_worn(file: &DataFile, is_asked: bool) -> bool {
    let deleted = file.rows - file.live_rows();
    file.deletes.is_some() && (is_asked || deleted * 100 >= file.rows * DELETED_PERCENT_TO_FOLD)
}

fn groups_to_rewrite(files: Vec<DataFile>, is_asked: bool) -> Vec<Vec<DataFile>> {
    let mut groups = groups_to_merge(files.clone(), is_asked);
    let taken: HashSet<_> = groups.iter().flatten().map(|it| it.name.clone()).collect();
    let mut group_bytes = TARGET_BYTES;
    for file in files.into_iter().filter(|it| is_worn(it, is_asked) && !taken.contains(&it.name)) {
        if group_bytes + file.size_bytes > TARGET_BYTES {
            groups.push(Vec::new());
            group_bytes = 0;
        }
        group_bytes += file.size_bytes;
        groups.last_mut().expect("one was begun").push(file);
    }
    groups
}

/// A file joins the smaller ones only when they add up to its size, so a row is rewritten a few
/// times and not at every round.
pub(super) fn groups_to_merge(mut files: Vec<DataFile>, is_asked: bool) -> Vec<Vec<DataFile>> {
    files.retain(|it| it.size_bytes < SMALL_BYTES);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lake::upkeep::COMMITS_TO_MERGE;

    /// The most files that there ever are, and how often each byte is written again.
    fn after_commits(count: u64, size_bytes: u64) -> (usize, u64) {
        let file = |name: u64, size_bytes| DataFile {
            name: name.to_string(),
            size_bytes,
            ..DataFile::default()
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
