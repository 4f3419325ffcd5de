//! Vacuum, checkpoints and the clean-up of the log, each by the table's own properties.

use std::collections::HashSet;
use std::time::Duration;

use delta_kernel::SnapshotRef;
use forebay_core::{Fault, Timestamp};

use super::kernel::Kernel;
use super::paths::{LOG, commit_name, version_of};
use crate::Folder;
use crate::lake::names::{base_name, is_inside};

const COMMITS_TO_CHECKPOINT: u64 = 50;
/// Delta's own default, for a table that we did not make.
const DEFAULT_LOG_RETENTION: Duration = Duration::from_hours(30 * 24);

pub(super) struct Expiry<'a> {
    pub(super) folder: &'a dyn Folder,
    pub(super) kernel: &'a Kernel,
    pub(super) snapshot: &'a SnapshotRef,
}

impl Expiry<'_> {
    /// `live` has no folders in its names. It gives a version below which the log has none.
    pub(super) async fn carry_out(
        &self,
        live: &HashSet<String>,
        keep: Duration,
    ) -> Result<u64, Fault> {
        // A checkpoint forgets expired tombstones, so their files go first.
        let cutoff_ms = Timestamp::now().saturating_sub(keep).as_micros() / 1000;
        let mut has_expired = false;
        for (name, removed_ms) in self.kernel.tombstones(self.snapshot).await? {
            if removed_ms < cutoff_ms && is_inside(&name) && !live.contains(base_name(&name)) {
                self.folder.remove(&name).await?;
                has_expired = true;
            }
        }
        let since =
            self.snapshot.version() - self.snapshot.log_segment().checkpoint_version.unwrap_or(0);
        if has_expired || since >= COMMITS_TO_CHECKPOINT {
            self.kernel.checkpoint(self.snapshot).await?;
            // Spark on a local disk would find its checksum of the earlier one wrong.
            self.folder.remove(&format!("{LOG}/._last_checkpoint.crc")).await?;
        }
        self.clean_log().await
    }

    /// Removes all that comes before the last checkpoint that is old enough.
    async fn clean_log(&self) -> Result<u64, Fault> {
        let properties = self.snapshot.table_properties();
        if properties.enable_expired_log_cleanup == Some(false) {
            return Ok(0);
        }
        let cutoff = Timestamp::now()
            .saturating_sub(properties.log_retention_duration.unwrap_or(DEFAULT_LOG_RETENTION));
        let listed = self.folder.list(LOG).await?;
        let old: HashSet<_> =
            listed.iter().filter(|it| it.modified < cutoff).map(|it| &it.name).collect();
        let mut versions: Vec<_> =
            listed.iter().filter_map(|it| Some((version_of(&it.name)?, &it.name))).collect();
        versions.sort_unstable();
        let is_start = |(version, name): &&(u64, &String)| {
            name.ends_with(".checkpoint.parquet") && old.contains(&commit_name(*version))
        };
        let first = versions.iter().rfind(is_start).map_or(0, |it| it.0);
        for (_, name) in versions.iter().take_while(|it| it.0 < first) {
            self.folder.remove(name).await?;
        }
        Ok(first)
    }
}
