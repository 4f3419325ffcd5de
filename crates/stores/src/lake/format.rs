//! What Delta and Iceberg each provide.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::{Fault, Mark, Notices, TableStatus};

use super::columns::{Column, Flavor};
use super::names::FileNames;
use super::partition::{Partition, Partitioning};
use super::statistics::ColumnStatistics;
use crate::Folder;

/// The table property that says which field of a message fills each column.
pub(super) const RECORD_PROPERTY: &str = "forebay.schema";
pub(super) const DEFAULT_KEEP: Duration = Duration::from_hours(7 * 24);

/// The place of a table, which need not exist.
#[async_trait]
pub(super) trait Format: Send + Sync {
    fn flavor(&self) -> Flavor;

    /// For messages. It holds no secret.
    fn label(&self) -> String;

    /// The same place, which shows its long waits among `notices`.
    fn reporting_to(&self, notices: &Notices) -> Arc<dyn Format>;

    /// The table as it is now, with the mark of this stream. It fails for one that we cannot write.
    async fn open(&self, stream: &str) -> Result<Option<Box<dyn Log>>, Fault>;

    /// Makes an empty table, unless there is one.
    async fn create(&self, layout: &Layout) -> Result<(), Fault>;

    /// Checks that a table could be written, and leaves nothing behind.
    async fn test(&self) -> Result<(), Fault>;
}

/// One state of a table. After a fault it must be dropped.
#[async_trait]
pub(super) trait Log: Send + Sync {
    fn view(&self) -> View;

    fn status(&self) -> TableStatus;

    /// Moves on to the newest state. `false` if the table has to be opened again for that.
    async fn refresh(&mut self) -> Result<bool, Fault>;

    async fn files(&mut self) -> Result<Vec<DataFile>, Fault>;

    /// `false` if the table has moved on, and the change may or may not be in it.
    async fn commit(&mut self, change: &Change<'_>) -> Result<bool, Fault>;

    /// Keeps the metadata small, and deletes what only expired snapshots need.
    async fn expire(&mut self) -> Result<(), Fault>;

    /// The names, without their folders, of the files that any snapshot needs. `None` if the table
    /// lets no file be deleted.
    async fn needed_files(&mut self) -> Result<Option<HashSet<String>>, Fault>;
}

#[derive(Clone)]
pub(super) struct View {
    pub(super) layout: Arc<Layout>,
    pub(super) folder: Arc<dyn Folder>,
    pub(super) mark: Option<Mark>,
}

/// All that decides how a table's files are written.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Layout {
    /// Tells it from another table that has or had the same folder.
    pub(super) table_id: String,
    pub(super) flavor: Flavor,
    pub(super) columns: Vec<Column>,
    /// The highest id that a column has ever had.
    pub(super) last_id: i32,
    pub(super) partitioning: Partitioning,
    /// The names of Iceberg's partitions, which no new column may have.
    pub(super) reserved_names: Vec<String>,
    /// The value of [`RECORD_PROPERTY`].
    pub(super) record: Option<String>,
    pub(super) keep_snapshots: Duration,
}

impl Layout {
    /// The columns that its files have.
    pub(super) fn stored_columns(&self) -> Vec<Column> {
        let is_stored = |it: &&Column| self.partitioning.field_of(&it.name).is_none();
        self.columns.iter().filter(is_stored).cloned().collect()
    }

    /// Whether files that were written for `earlier` mean the same in it.
    pub(super) fn takes_files_of(&self, earlier: &Self) -> bool {
        (&self.table_id, &self.partitioning) == (&earlier.table_id, &earlier.partitioning)
            && Column::all_extend(&self.columns, &earlier.columns)
    }
}

#[derive(Debug, Clone)]
pub(super) struct DataFile {
    /// Below the table's folder, or else a URL.
    pub(super) name: String,
    pub(super) size_bytes: u64,
    pub(super) rows: u64,
    pub(super) partition: Partition,
    /// Whether another writer may have marked some of its rows as deleted.
    pub(super) has_deletes: bool,
}

#[derive(Clone)]
pub(super) struct NewFile {
    pub(super) file: DataFile,
    pub(super) statistics: Vec<ColumnStatistics>,
}

pub(super) struct Change<'a> {
    /// What it was prepared for.
    pub(super) base: &'a Layout,
    pub(super) new_layout: Option<&'a Layout>,
    pub(super) added: &'a [NewFile],
    pub(super) removed: &'a [DataFile],
    /// Set if it brings new rows.
    pub(super) mark: Option<Mark>,
    pub(super) names: &'a FileNames,
}

/// For a table with a feature that we cannot honour.
pub(super) fn refusal(label: &str, feature: &str) -> Fault {
    Fault::halt(format!(
        "{label} has {feature}, which Forebay cannot honour, so nothing was written; remove that \
         from the table, or deliver to another one"
    ))
}
