//! Delta tables. `delta_kernel` reads the log and writes its checkpoints.
//!
//! The commits are ours: the kernel cannot change a column's type, and a commit through it would
//! list the whole log.

mod actions;
mod expiry;
mod history;
mod kernel;
mod log;
mod paths;
mod schema;
mod vectors;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use async_trait::async_trait;
use forebay_core::connector::{Endpoint, NameKind, Prefix, Role};
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Fault, Made, Notices, Target};
use forebay_rows::RowSpec;

use self::log::DeltaLog;
pub(super) use self::vectors::{is_own_vector, read_vector};
use super::columns::Flavor;
use super::commands::lake_table;
use super::format::{Format, Layout, Log};
use super::options::TableOptions;
use super::target::LakeTarget;
use crate::{Folder, LakeTable, LocalFolder, Request, Service, ServiceConnector, Table};

pub const DELTA: ServiceConnector = ServiceConnector {
    kind: "delta",
    title: "Delta table",
    prefix: Prefix::BuiltIn(&["delta"]),
    role: Role::Lake,
    source: None,
    target: Some(Endpoint::new::<TableOptions>("Folder").named_by(NameKind::Folder)),
    connect: |settings| Ok(Arc::new(LocalDisk { base_dir: settings.base_dir.clone() })),
};

struct LocalDisk {
    base_dir: PathBuf,
}

impl LocalDisk {
    fn folder(&self, name: &str) -> Arc<dyn Folder> {
        Arc::new(LocalFolder::new(self.base_dir.join(name)))
    }
}

impl Service for LocalDisk {
    fn target(&self, to: &Request, rows: RowSpec) -> Made<dyn Target> {
        Ok(delta_target(self.folder(to.name), to.options, rows)?)
    }

    fn table(&self, to: &Request, rows: RowSpec) -> Option<Made<dyn Table>> {
        Some(delta_target(self.folder(to.name), to.options, rows).map(|it| it as _))
    }

    fn lake_table(&self, name: &str) -> Made<dyn LakeTable> {
        Ok(delta_table(self.folder(name)))
    }
}

pub(crate) fn delta_target(
    folder: Arc<dyn Folder>,
    options: &Settings,
    rows: RowSpec,
) -> Result<Arc<LakeTarget>, SettingError> {
    LakeTarget::new(Delta::at(folder), options, rows)
}

pub(crate) fn delta_table(folder: Arc<dyn Folder>) -> Arc<dyn LakeTable> {
    lake_table(Delta::at(folder))
}

struct Delta {
    folder: Arc<dyn Folder>,
    /// The first version that its log still has.
    oldest_version: Arc<AtomicU64>,
}

impl Delta {
    fn at(folder: Arc<dyn Folder>) -> Arc<Self> {
        Arc::new(Self { folder, oldest_version: Arc::default() })
    }

    /// A new table would hide the rows of such files, and upkeep elsewhere might delete them.
    async fn require_no_data(&self) -> Result<(), Fault> {
        let files = self.folder.list("").await?;
        let has_log = files.iter().any(|it| paths::version_of(&it.name).is_some());
        match files.iter().find(|it| it.name.ends_with(".parquet") && !has_log) {
            Some(file) => Err(Fault::halt(format!(
                "{} has Parquet files such as {}, and no `_delta_log`; give the table a folder of its own",
                self.label(),
                file.name
            ))),
            None => Ok(()),
        }
    }
}

#[async_trait]
impl Format for Delta {
    fn flavor(&self) -> Flavor {
        Flavor::Delta
    }

    fn label(&self) -> String {
        self.folder.location()
    }

    fn reporting_to(&self, notices: &Notices) -> Arc<dyn Format> {
        Self::at(self.folder.clone().reporting_to(notices))
    }

    async fn open(&self, stream: &str) -> Result<Option<Box<dyn Log>>, Fault> {
        let log = DeltaLog::open(self.folder.clone(), stream, self.oldest_version.clone()).await?;
        Ok(log.map(|it| Box::new(it) as _))
    }

    async fn create(&self, layout: &Layout) -> Result<(), Fault> {
        self.require_no_data().await?;
        self.folder.put_new(&paths::commit_name(0), actions::creation(layout)).await.map(drop)
    }

    async fn test(&self) -> Result<(), Fault> {
        self.folder.test_writing().await?;
        if self.open("").await?.is_none() { self.require_no_data().await } else { Ok(()) }
    }
}
