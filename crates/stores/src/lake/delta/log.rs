//! A Delta table at one version. It is read whole once, and then follows the commits.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use delta_kernel::SnapshotRef;
use forebay_core::{Fault, Mark, TableStatus};
use serde_json::json;

use super::actions::{self, Action, name_of, partition_of};
use super::expiry::Expiry;
use super::kernel::Kernel;
use super::paths::{LOG, commit_name, version_of};
use super::schema::{Metadata, Protocol};
use crate::Folder;
use crate::lake::format::{Change, DataFile, Layout, Log, View, refusal};
use crate::lake::names::base_name;

/// Past so many commits of other writers, a checkpoint is the quicker way.
const MOST_TO_FOLLOW: u64 = 200;

pub(super) struct DeltaLog {
    folder: Arc<dyn Folder>,
    kernel: Kernel,
    stream: String,
    /// The table as it was opened.
    opened: SnapshotRef,
    protocol: Protocol,
    metadata: Metadata,
    layout: Arc<Layout>,
    oldest_version: Arc<AtomicU64>,
    version: u64,
    /// Of that version's commit. If it changes, the folder has been replaced.
    checksum: Option<u32>,
    mark: Option<Mark>,
    /// By name, each with its path as the log spells it.
    files: HashMap<String, (String, DataFile)>,
}

async fn read_commit(folder: &dyn Folder, version: u64) -> Result<Option<Bytes>, Fault> {
    Ok(folder.read(&commit_name(version)).await?.map(|it| it.0))
}

impl DeltaLog {
    pub(super) async fn open(
        folder: Arc<dyn Folder>,
        stream: &str,
        oldest_version: Arc<AtomicU64>,
    ) -> Result<Option<Self>, Fault> {
        let listed = folder.list(LOG).await?;
        let Some(oldest) = listed.iter().filter_map(|it| version_of(&it.name)).min() else {
            return Ok(None);
        };
        oldest_version.store(oldest, Ordering::Relaxed);
        let kernel = Kernel::new(&*folder)?;
        let opened = kernel.snapshot(None).await?;
        let (own, version) = (opened.table_configuration(), opened.version());
        let (protocol, metadata): (Protocol, Metadata) =
            serde_json::from_value(json!([own.protocol(), own.metadata()])).map_err(|error| {
                Fault::halt(format!("the log of {} is damaged: {error}", folder.location()))
            })?;
        let keep = opened.table_properties().deleted_file_retention_duration;
        let layout = protocol.check().and_then(|()| metadata.layout(keep));
        let layout = Arc::new(layout.map_err(|feature| refusal(&folder.location(), &feature))?);
        let files = kernel.files(&opened).await?.into_iter().map(|it| {
            let file = DataFile {
                name: name_of(&it.path),
                size_bytes: it.size as u64,
                rows: it.stats.as_ref().map_or(0, |it| it.num_records),
                partition: partition_of(&layout, |key| it.partition_values.get(key).cloned()),
                has_deletes: it.dv_info.has_vector(),
            };
            (file.name.clone(), (it.path, file))
        });
        let (files, stream) = (files.collect(), stream.to_owned());
        let checksum = read_commit(&*folder, version).await?.map(|it| crc32fast::hash(&it));
        let mut log = Self {
            folder,
            kernel,
            stream,
            opened,
            protocol,
            metadata,
            layout,
            oldest_version,
            version,
            checksum,
            mark: None,
            files,
        };
        log.mark = log.find_mark().await?;
        Ok(Some(log))
    }

    /// `RESTORE` takes rows back and leaves their transactions, so the mark is then the one of the
    /// version that was restored.
    async fn find_mark(&self) -> Result<Option<Mark>, Fault> {
        let Some((mark, committed)) = self.kernel.mark(&self.opened, &self.stream).await? else {
            return Ok(None);
        };
        for version in (committed + 1..=self.version).rev().take(MOST_TO_FOLLOW as usize) {
            let actions =
                read_commit(&*self.folder, version).await?.and_then(|it| Action::all_in(&it));
            match actions.iter().flatten().find_map(Action::restored_version) {
                Some(restored) if restored < committed => {
                    let earlier = self.kernel.snapshot(Some(restored)).await?;
                    return Ok(self.kernel.mark(&earlier, &self.stream).await?.map(|it| it.0));
                }
                Some(_) => break,
                None => {}
            }
        }
        Ok(Some(mark))
    }

    async fn is_intact(&self) -> Result<bool, Fault> {
        Ok(read_commit(&*self.folder, self.version).await?.map(|it| crc32fast::hash(&it))
            == self.checksum)
    }

    fn advance(&mut self, commit: &[u8]) {
        (self.version, self.checksum) = (self.version + 1, Some(crc32fast::hash(commit)));
    }

    /// `false` for a commit that changes more than files.
    fn follow(&mut self, commit: &[u8]) -> bool {
        let [own_id, ..] = actions::transaction_ids(&self.stream);
        let is_plain = |it: &Action| {
            let is_own = it.txn.as_ref().is_some_and(|it| it.app_id == own_id);
            it.meta_data.is_none() && it.protocol.is_none() && !is_own && !it.is_restore()
        };
        let Some(actions) = Action::all_in(commit).filter(|it| it.iter().all(is_plain)) else {
            return false;
        };
        // A file that gains a deletion vector is removed and added in one commit.
        for removed in actions.iter().filter_map(|it| it.remove.as_ref()) {
            self.files.remove(&name_of(&removed.path));
        }
        for added in actions.into_iter().filter_map(|it| it.add) {
            let file = added.file(&self.layout);
            self.files.insert(file.name.clone(), (added.path, file));
        }
        self.advance(commit);
        true
    }
}

#[async_trait]
impl Log for DeltaLog {
    fn view(&self) -> View {
        View { layout: self.layout.clone(), folder: self.folder.clone(), mark: self.mark }
    }

    fn status(&self) -> TableStatus {
        TableStatus {
            files: self.files.len() as u64,
            size_bytes: self.files.values().map(|it| it.1.size_bytes).sum(),
            snapshots: (self.version + 1)
                .saturating_sub(self.oldest_version.load(Ordering::Relaxed)),
            last_upkeep_at: None,
        }
    }

    async fn refresh(&mut self) -> Result<bool, Fault> {
        if self.checksum.is_none() || !self.is_intact().await? {
            return Ok(false);
        }
        for _ in 0..MOST_TO_FOLLOW {
            match read_commit(&*self.folder, self.version + 1).await? {
                Some(commit) if self.follow(&commit) => {}
                next => return Ok(next.is_none()),
            }
        }
        Ok(false)
    }

    async fn files(&mut self) -> Result<Vec<DataFile>, Fault> {
        Ok(self.files.values().map(|it| it.1.clone()).collect())
    }

    async fn commit(&mut self, change: &Change<'_>) -> Result<bool, Fault> {
        let (is_append, version) = (change.mark.is_some(), self.version + 1);
        let operation = match change.new_layout {
            Some(_) => "UPDATE SCHEMA",
            None if is_append => "WRITE",
            None => "OPTIMIZE",
        };
        let mut all = vec![actions::commit_info(operation, is_append)];
        if let Some(layout) = change.new_layout {
            let (protocol, mut metadata) =
                (self.protocol.for_columns(&layout.columns), self.metadata.clone());
            metadata.change(Some(&self.layout), layout);
            all.extend((protocol != self.protocol).then(|| json!({"protocol": protocol})));
            all.push(json!({"metaData": metadata}));
        }
        all.extend(
            change
                .mark
                .into_iter()
                .flat_map(|mark| actions::transactions(&self.stream, mark, version)),
        );
        all.extend(
            change
                .removed
                .iter()
                .map(|it| actions::remove(&self.files[&it.name].0, it, &self.layout)),
        );
        all.extend(change.added.iter().map(|it| actions::add(it, &self.layout, is_append)));
        let commit = actions::lines(all);
        if !(self.is_intact().await?
            && self.folder.put_new(&commit_name(version), commit.clone()).await?)
        {
            return Ok(false);
        }
        change.removed.iter().for_each(|it| _ = self.files.remove(&it.name));
        let added = change
            .added
            .iter()
            .map(|it| (it.file.name.clone(), (it.file.name.clone(), it.file.clone())));
        self.files.extend(added);
        self.mark = change.mark.or(self.mark);
        self.advance(&commit);
        Ok(true)
    }

    async fn expire(&mut self) -> Result<(), Fault> {
        let expiry = Expiry { folder: &*self.folder, kernel: &self.kernel, snapshot: &self.opened };
        let live = self.files.keys().map(|it| base_name(it)).collect();
        let oldest = expiry.carry_out(&live, self.layout.keep_snapshots).await?;
        self.oldest_version.fetch_max(oldest, Ordering::Relaxed);
        Ok(())
    }

    async fn needed_files(&mut self) -> Result<Option<HashSet<String>>, Fault> {
        let removed = self.kernel.tombstones(&self.opened).await?;
        Ok(Some(
            self.files.keys().chain(removed.keys()).map(|it| base_name(it).to_owned()).collect(),
        ))
    }
}
