//! A Delta table at one version. It is read whole once, and then follows the commits.

use std::collections::{HashMap, HashSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use delta_kernel::SnapshotRef;
use forebay_core::{Fault, Mark, TableStatus};
use futures::TryStreamExt;
use serde_json::json;

use super::actions::{self, Action, LiveFile, name_of, now_ms};
use super::expiry::Expiry;
use super::history::{RACE_MS, checksum_of, commits, last_restore, read_commit, require_unbroken};
use super::kernel::Kernel;
use super::paths::{LOG, commit_name, version_of};
use super::schema::{Metadata, Protocol};
use super::vectors::{file_of, write_vectors};
use crate::Folder;
use crate::lake::deletes::{Deletes, Deletion};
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
    offsets: Option<Arc<str>>,
    /// By name.
    files: HashMap<String, LiveFile>,
    /// Our commits that another program may still overwrite: version, checksum and time.
    unsettled: VecDeque<(u64, u32, i64)>,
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
        require_unbroken(&*folder, version).await?;
        let (files, stream) = (kernel.files(&opened, layout.clone()).await?, stream.to_owned());
        let checksum = read_commit(&*folder, version).await?.map(|it| checksum_of(&it));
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
            offsets: None,
            files,
            unsettled: VecDeque::new(),
        };
        (log.mark, log.offsets) = (log.find_mark().await?, log.find_offsets().await?);
        Ok(Some(log))
    }

    /// `RESTORE` takes rows back and leaves their transactions, so the mark is then the one of the
    /// version that was restored.
    async fn find_mark(&self) -> Result<Option<Mark>, Fault> {
        let Some((mark, committed)) = self.kernel.mark(&self.opened, &self.stream).await? else {
            return Ok(None);
        };
        // While the table has a file of that commit, the commits after it need not be read.
        let own = pin!(commits(&*self.folder, committed..=committed)).try_next().await?;
        let is_live = |it: &Action| {
            it.add.as_ref().zip(it.file_change()).is_some_and(|(add, ((name, _), _))| {
                add.deletion_vector.is_none() && self.files.contains_key(&name)
            })
        };
        if own.is_some_and(|it| it.actions.iter().any(is_live)) {
            return Ok(Some(mark));
        }
        match last_restore(&*self.folder, committed + 1..=self.version).await? {
            Some(restored) if restored < committed => {
                let earlier = self.kernel.snapshot(Some(restored)).await?;
                Ok(self.kernel.mark(&earlier, &self.stream).await?.map(|it| it.0))
            }
            _ => Ok(Some(mark)),
        }
    }

    /// The same holds for the offsets.
    async fn find_offsets(&self) -> Result<Option<Arc<str>>, Fault> {
        let mut snapshot = self.opened.clone();
        while let Some(version) = self.kernel.offsets_version(&snapshot).await? {
            match last_restore(&*self.folder, version + 1..=snapshot.version()).await? {
                Some(restored) if restored < snapshot.version() => {
                    snapshot = self.kernel.snapshot(Some(restored)).await?;
                }
                _ => {
                    let own = pin!(commits(&*self.folder, version..=version)).try_next().await?;
                    return Ok(own
                        .and_then(|it| Some(it.actions.iter().find_map(Action::offsets)?.into())));
                }
            }
        }
        Ok(None)
    }

    async fn checksum_at(&self, version: u64) -> Result<Option<u32>, Fault> {
        Ok(read_commit(&*self.folder, version).await?.map(|it| checksum_of(&it)))
    }

    /// Whether the last commit is as it was, and each of ours that has since become safe.
    async fn is_intact(&mut self) -> Result<bool, Fault> {
        while let Some((version, checksum, _)) =
            self.unsettled.pop_front_if(|it| now_ms() - it.2 > RACE_MS)
        {
            if self.checksum_at(version).await?.is_some_and(|it| it != checksum) {
                self.checksum = None;
                return Ok(false);
            }
        }
        Ok(self.checksum_at(self.version).await? == self.checksum)
    }

    fn advance(&mut self, commit: &[u8]) {
        (self.version, self.checksum) = (self.version + 1, Some(checksum_of(commit)));
    }

    /// The files that a change removes, and those that it adds. One that gets a vector is both.
    async fn file_changes(&self, change: &Change<'_>) -> Result<[Vec<LiveFile>; 2], Fault> {
        let mut removed: Vec<_> =
            change.removed.iter().map(|it| self.files[&it.name].clone()).collect();
        let mut added: Vec<_> = change.added.iter().map(LiveFile::of).collect();
        let places: HashMap<_, _> =
            change.added.iter().enumerate().map(|(place, it)| (&it.file.name, place)).collect();
        let vectors = write_vectors(&*self.folder, change.names, change.deleted).await?;
        for (Deletion { file, .. }, vector) in change.deleted.iter().zip(vectors) {
            match places.get(&file.name) {
                Some(&place) => added[place] = added[place].clone().with_vector(vector, file.rows),
                None => {
                    removed.push(self.files[&file.name].clone());
                    added.push(self.files[&file.name].clone().with_vector(vector, file.rows));
                }
            }
        }
        Ok([removed, added])
    }

    /// The names, without their folders, of its data files and vectors.
    fn live_names(&self) -> HashSet<String> {
        let vector = |it: &LiveFile| match &it.file.deletes {
            Some(Deletes::Vector(vector)) => file_of(vector),
            _ => None,
        };
        let names = self.files.keys().cloned().chain(self.files.values().filter_map(vector));
        names.map(|it| base_name(&it).to_owned()).collect()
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
        if let Some(offsets) = actions.iter().find_map(Action::offsets) {
            self.offsets = Some(offsets.into());
        }
        // A file that gains a deletion vector is removed and added in one commit.
        for removed in actions.iter().filter_map(|it| it.remove.as_ref()) {
            self.files.remove(&name_of(&removed.path));
        }
        for added in actions.into_iter().filter_map(|it| it.add) {
            let live = added.into_live(&self.layout);
            self.files.insert(live.file.name.clone(), live);
        }
        self.advance(commit);
        true
    }
}

#[async_trait]
impl Log for DeltaLog {
    fn view(&self) -> View {
        let (layout, folder) = (self.layout.clone(), self.folder.clone());
        View {
            layout,
            folder,
            location: Arc::default(),
            mark: self.mark,
            offsets: self.offsets.clone(),
        }
    }

    fn revision(&self) -> u64 {
        self.version << 32 | u64::from(self.checksum.unwrap_or(0))
    }

    fn status(&self) -> TableStatus {
        TableStatus {
            files: self.files.len() as u64,
            size_bytes: self.files.values().map(|it| it.file.size_bytes).sum(),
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
        Ok(self.files.values().map(|it| it.file.clone()).collect())
    }

    async fn commit(
        &mut self,
        change: &Change<'_>,
        offsets: Option<Arc<str>>,
    ) -> Result<bool, Fault> {
        let (is_append, version) = (change.is_append(), self.version + 1);
        let operation = match (change.new_layout, change.mark) {
            (Some(_), _) => "UPDATE SCHEMA",
            (None, Some(_)) if is_append => "WRITE",
            (None, Some(_)) => "MERGE",
            (None, None) => "OPTIMIZE",
        };
        let mut all = vec![actions::commit_info(operation, is_append, self.checksum)];
        // Every commit has them, so that they outlast the clean-up of the log.
        let offsets = offsets.or_else(|| self.offsets.clone());
        offsets.iter().for_each(|offsets| actions::add_offsets(&mut all, offsets, version));
        if let Some(layout) = change.new_layout {
            let (protocol, mut metadata) =
                (self.protocol.for_layout(layout), self.metadata.clone());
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
        let ([removed, added], changes_data) =
            (self.file_changes(change).await?, change.mark.is_some());
        all.extend(removed.iter().map(|it| it.remove(&self.layout, changes_data)));
        all.extend(added.iter().map(|it| it.add(&self.layout, changes_data)));
        let commit = actions::lines(all);
        if !(self.is_intact().await?
            && self.folder.put_new(&commit_name(version), commit.clone()).await?)
        {
            return Ok(false);
        }
        removed.iter().for_each(|it| _ = self.files.remove(&it.file.name));
        for mut live in added {
            live.stats.take_if(|_| self.layout.key.is_none());
            self.files.insert(live.file.name.clone(), live);
        }
        self.unsettled.push_back((version, checksum_of(&commit), now_ms()));
        (self.mark, self.offsets) = (change.mark.or(self.mark), offsets);
        self.advance(&commit);
        Ok(true)
    }

    async fn expire(&mut self) -> Result<(), Fault> {
        let expiry = Expiry { folder: &*self.folder, kernel: &self.kernel, snapshot: &self.opened };
        let oldest = expiry.carry_out(&self.live_names(), self.layout.keep_snapshots).await?;
        self.oldest_version.fetch_max(oldest, Ordering::Relaxed);
        Ok(())
    }

    async fn needed_files(&mut self) -> Result<Option<HashSet<String>>, Fault> {
        let removed = self.kernel.tombstones(&self.opened).await?;
        let mut needed = self.live_names();
        needed.extend(removed.keys().map(|it| base_name(it).to_owned()));
        Ok(Some(needed))
    }
}
