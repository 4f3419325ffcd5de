//! Which snapshots a table can do without.
//!
//! A catalog writes every snapshot again at each commit, and a week of batches would be 60,000. So
//! beyond the newest, only the first of each hour is kept of ours until it is too old.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use forebay_core::{Fault, Timestamp};
use iceberg::spec::{MAIN_BRANCH, SnapshotRef, SnapshotRetention};

use super::manifests::Manifests;
use super::state::State;
use crate::lake::names::FileNames;

const NEWEST_KEPT: usize = 100;
const HOUR_MS: i64 = 3_600_000;

#[derive(Default)]
pub(super) struct Expired {
    pub(super) aged: Vec<SnapshotRef>,
    /// Their files are left for the sweep, which waits a day.
    pub(super) thinned: Vec<SnapshotRef>,
}

impl Expired {
    pub(super) fn find(state: &State, now: Timestamp) -> Self {
        let property = state.metadata.properties().get("history.expire.min-snapshots-to-keep");
        let (mut keep, mut least) =
            (state.layout.keep_snapshots, property.and_then(|it| it.parse().ok()).unwrap_or(1));
        let mut protected = HashSet::new();
        for (name, reference) in &state.refs {
            match reference.retention {
                SnapshotRetention::Branch {
                    min_snapshots_to_keep, max_snapshot_age_ms, ..
                } if name == MAIN_BRANCH => {
                    least = min_snapshots_to_keep.map_or(least, |it| it as usize);
                    keep = max_snapshot_age_ms.map_or(keep, |it| Duration::from_millis(it as u64));
                }
                SnapshotRetention::Branch { .. } => protected
                    .extend(state.history(Some(reference.snapshot_id)).map(|it| it.snapshot_id())),
                SnapshotRetention::Tag { .. } => _ = protected.insert(reference.snapshot_id),
            }
        }
        protected.extend(
            state
                .history(state.metadata.current_snapshot_id())
                .take(least.max(1))
                .map(|it| it.snapshot_id()),
        );
        let mut all: Vec<_> = state.metadata.snapshots().collect();
        all.sort_by_key(|it| (it.sequence_number(), it.timestamp_ms()));
        let (cutoff_ms, mut hours, mut expired) =
            (now.saturating_sub(keep).as_micros() / 1000, HashSet::new(), Self::default());
        for (place, &snapshot) in
            all.iter().enumerate().filter(|it| !protected.contains(&it.1.snapshot_id()))
        {
            if snapshot.timestamp_ms() < cutoff_ms {
                expired.aged.push(snapshot.clone());
            } else if !hours.insert(snapshot.timestamp_ms() / HOUR_MS)
                && place + NEWEST_KEPT < all.len()
                && FileNames::parse(snapshot.manifest_list()).is_some()
            {
                expired.thinned.push(snapshot.clone());
            }
        }
        expired
    }
}

/// The names of their lists, manifests and live files.
pub(super) async fn needed_by(
    manifests: &Manifests,
    snapshots: Vec<&SnapshotRef>,
) -> Result<HashSet<String>, Fault> {
    let (mut needed, mut listed) = (HashSet::new(), HashMap::new());
    for snapshot in snapshots {
        needed.insert(manifests.name_of(snapshot.manifest_list()));
        listed.extend(
            manifests.list_of(snapshot).await?.into_iter().map(|it| (it.manifest_path.clone(), it)),
        );
    }
    for (path, live) in manifests.live_files(listed.values().collect()).await? {
        needed.insert(manifests.name_of(&path));
        needed.extend(live.into_iter().map(|it| it.file.name));
    }
    Ok(needed)
}
