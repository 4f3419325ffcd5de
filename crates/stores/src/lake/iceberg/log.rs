//! An Iceberg table at one snapshot, with the manifests that have been read of it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::{Fault, Notices, TableStatus};
use iceberg::spec::{ManifestContentType, ManifestFile};
use iceberg::{TableRequirement, TableUpdate};
use tokio::time::Instant;

use super::catalog::{Catalog, TableName};
use super::commit::Commit;
use super::expiry::{Expired, needed_by};
use super::manifests::{LiveFile, Manifests};
use super::positions::with_deletes;
use super::replies::TableReply;
use super::state::State;
use crate::lake::format::{Change, DataFile, Log, View};
use crate::lake::names::{base_name, is_inside};

/// Vended credentials last a quarter of an hour at the least.
const CREDENTIALS_KEPT: Duration = Duration::from_mins(5);

/// The place of a table.
#[derive(Clone)]
pub(super) struct Iceberg {
    pub(super) catalog: Arc<Catalog>,
    pub(super) name: TableName,
    pub(super) notices: Option<Notices>,
}

pub(super) struct IcebergLog {
    table: Iceberg,
    stream: String,
    state: State,
    manifests: Manifests,
    vended_at: Instant,
    /// A snapshot's manifests, with the path of their list.
    list: Option<(String, Vec<ManifestFile>)>,
    /// By the path of each manifest.
    live: HashMap<String, Vec<LiveFile>>,
}

impl Iceberg {
    fn manifests(&self, state: &State, reply: &TableReply) -> Result<Manifests, Fault> {
        let location = state.metadata.location().trim_end_matches('/').to_owned();
        let folder = self.catalog.storage.folder(&location, reply)?;
        Ok(Manifests {
            folder: self.notices.iter().fold(folder, |folder, it| folder.reporting_to(it)),
            location,
        })
    }
}

impl IcebergLog {
    pub(super) async fn open(table: &Iceberg, stream: &str) -> Result<Option<Self>, Fault> {
        let Some(reply) = table.catalog.load(&table.name).await? else { return Ok(None) };
        let state = State::of(&reply, &table.name.to_string())?;
        let (manifests, vended_at) = (table.manifests(&state, &reply)?, Instant::now());
        let (table, stream) = (table.clone(), stream.to_owned());
        Ok(Some(Self {
            table,
            stream,
            state,
            manifests,
            vended_at,
            list: None,
            live: HashMap::new(),
        }))
    }

    /// The manifests of the current snapshot.
    async fn current(&mut self) -> Result<Vec<ManifestFile>, Fault> {
        let Some(snapshot) = self.state.metadata.current_snapshot() else { return Ok(Vec::new()) };
        let known = self.list.take().filter(|it| it.0 == snapshot.manifest_list());
        let list = match known {
            Some((_, list)) => list,
            None => self.manifests.list_of(snapshot).await?,
        };
        self.list = Some((snapshot.manifest_list().to_owned(), list.clone()));
        Ok(list)
    }

    /// `false` if a requirement does not hold.
    async fn send(
        &mut self,
        requirements: &[TableRequirement],
        updates: &[TableUpdate],
    ) -> Result<bool, Fault> {
        let Iceberg { catalog, name, .. } = &self.table;
        let Some(reply) = catalog.commit(name, requirements, updates).await? else {
            return Ok(false);
        };
        self.state = State::of(&reply, &name.to_string())?;
        Ok(true)
    }

    fn may_delete_files(&self) -> bool {
        self.state
            .metadata
            .properties()
            .get("gc.enabled")
            .is_none_or(|it| !it.eq_ignore_ascii_case("false"))
    }
}

#[async_trait]
impl Log for IcebergLog {
    fn view(&self) -> View {
        View {
            layout: self.state.layout.clone(),
            folder: self.manifests.folder.clone(),
            location: self.manifests.location.as_str().into(),
            mark: self.state.mark(&self.stream),
            offsets: self.state.offsets().map(Arc::from),
        }
    }

    fn revision(&self) -> u64 {
        self.state.metadata.current_snapshot_id().unwrap_or(0) as u64
    }

    fn status(&self) -> TableStatus {
        let summary =
            self.state.metadata.current_snapshot().map(|it| &it.summary().additional_properties);
        let total = |key: &str| summary.and_then(|it| it.get(key)?.parse().ok()).unwrap_or(0);
        TableStatus {
            files: total("total-data-files"),
            size_bytes: total("total-files-size"),
            snapshots: self.state.metadata.snapshots().len() as u64,
            last_upkeep_at: None,
        }
    }

    async fn refresh(&mut self) -> Result<bool, Fault> {
        let Some(reply) = self.table.catalog.load(&self.table.name).await? else {
            return Ok(false);
        };
        self.state = State::of(&reply, &self.table.name.to_string())?;
        if self.state.metadata.location().trim_end_matches('/') != self.manifests.location {
            return Ok(false);
        }
        if self.vended_at.elapsed() > CREDENTIALS_KEPT {
            (self.manifests, self.vended_at) =
                (self.table.manifests(&self.state, &reply)?, Instant::now());
        }
        Ok(true)
    }

    async fn files(&mut self) -> Result<Vec<DataFile>, Fault> {
        let list = self.current().await?;
        let paths: HashSet<_> = list.iter().map(|it| &it.manifest_path).collect();
        self.live.retain(|path, _| paths.contains(path));
        let unread = list.iter().filter(|it| !self.live.contains_key(&it.manifest_path)).collect();
        self.live.extend(self.manifests.live_files(unread).await?);
        let all = |content| {
            list.iter()
                .filter(move |it| it.content == content)
                .flat_map(|it| &self.live[&it.manifest_path])
        };
        Ok(with_deletes(all(ManifestContentType::Data), all(ManifestContentType::Deletes)))
    }

    async fn commit(
        &mut self,
        change: &Change<'_>,
        offsets: Option<Arc<str>>,
    ) -> Result<bool, Fault> {
        let current = self.current().await?;
        let commit = Commit {
            state: &self.state,
            manifests: &self.manifests,
            live: &self.live,
            stream: &self.stream,
            now: self.table.catalog.now(),
            change,
            offsets: offsets.as_deref(),
        };
        let (updates, list) = commit.prepare(current).await?;
        let is_done = self.send(&self.state.requirements(), &updates).await?;
        self.list = list.filter(|_| is_done).or(self.list.take());
        Ok(is_done)
    }

    async fn expire(&mut self) -> Result<(), Fault> {
        // The sooner this follows its look, the smaller the chance of a new tag between the two.
        if !self.refresh().await? || !self.may_delete_files() {
            return Ok(());
        }
        let Expired { aged, thinned } = Expired::find(&self.state, self.table.catalog.now());
        let snapshot_ids: Vec<_> = aged.iter().chain(&thinned).map(|it| it.snapshot_id()).collect();
        let same_table = TableRequirement::UuidMatch { uuid: self.state.metadata.uuid() };
        if snapshot_ids.is_empty()
            || !self.send(&[same_table], &[TableUpdate::RemoveSnapshots { snapshot_ids }]).await?
        {
            return Ok(());
        }
        if aged.is_empty() {
            return Ok(());
        }
        // A reader may still be at work on a snapshot that was only thinned out.
        let kept =
            needed_by(&self.manifests, self.state.metadata.snapshots().chain(&thinned).collect())
                .await?;
        for name in needed_by(&self.manifests, aged.iter().collect()).await?.difference(&kept) {
            if is_inside(name) {
                self.manifests.folder.remove(name).await?;
            }
        }
        Ok(())
    }

    async fn needed_files(&mut self) -> Result<Option<HashSet<String>>, Fault> {
        if !self.may_delete_files() {
            return Ok(None);
        }
        let needed = needed_by(&self.manifests, self.state.metadata.snapshots().collect()).await?;
        Ok(Some(needed.iter().map(|it| base_name(it).to_owned()).collect()))
    }
}
