//! What Delta and Iceberg each provide.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::{Claim, Fault, Mark, Notices, Offsets, TableStatus};
use forebay_rows::types::Type;

use super::columns::{Column, Flavor};
use super::deletes::{Deletes, Deletion};
use super::names::FileNames;
use super::partition::{Partition, Partitioning};
use super::statistics::ColumnStatistics;
use crate::Folder;

/// The table property that says which field of a message fills each column.
pub(super) const RECORD_PROPERTY: &str = "forebay.schema";
/// The one that has a keyed table's key, as a JSON list of names.
pub(super) const KEY_PROPERTY: &str = "forebay.key";
/// The column of a keyed table that has each row's [version](forebay_rows::keyed::Version).
pub(super) const VERSION_COLUMN: &str = "_forebay_version";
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

    /// It is another after any commit that has a mark or changes a file.
    fn revision(&self) -> u64;

    /// Moves on to the newest state. `false` if the table has to be opened again for that.
    async fn refresh(&mut self) -> Result<bool, Fault>;

    async fn files(&mut self) -> Result<Vec<DataFile>, Fault>;

    /// `false` if the table has moved on, and the change may or may not be in it. `offsets` replace
    /// those of the view.
    async fn commit(
        &mut self,
        change: &Change<'_>,
        offsets: Option<Arc<str>>,
    ) -> Result<bool, Fault>;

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
    /// The folder as the table's own paths spell it. Delta's are relative.
    pub(super) location: Arc<str>,
    pub(super) mark: Option<Mark>,
    /// The text of the source offsets whose rows it has.
    pub(super) offsets: Option<Arc<str>>,
}

impl View {
    pub(super) fn offsets(&self) -> Result<Offsets, Fault> {
        let parse = |text| Offsets::parse(text, &self.folder.location());
        self.offsets.as_deref().map_or_else(|| Ok(Offsets::default()), parse)
    }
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
    /// The value of [`KEY_PROPERTY`]. It is empty until a change has shown the key.
    pub(super) key: Option<Vec<String>>,
    /// The table's setting that lets no row be marked as deleted, if it has one.
    pub(super) forbids_deletes: Option<&'static str>,
    pub(super) keep_snapshots: Duration,
}

impl Layout {
    /// The columns that its files have.
    pub(super) fn stored_columns(&self) -> Vec<Column> {
        let is_stored = |it: &&Column| self.partitioning.field_of(&it.name).is_none();
        self.columns.iter().filter(is_stored).cloned().collect()
    }

    /// The columns that a lane's rows fill.
    pub(super) fn row_columns(&self) -> impl Iterator<Item = &Column> {
        let version = self.version_column().map(|it| &it.name);
        let is_filled =
            move |it: &&Column| Some(&it.name) != version && !self.partitioning.derives(&it.name);
        self.columns.iter().filter(is_filled)
    }

    pub(super) fn version_column(&self) -> Option<&Column> {
        let is_it = |it: &&Column| it.name == VERSION_COLUMN && it.row_type() == Type::Binary;
        self.columns.iter().find(is_it)
    }

    /// Whether files that were written for `earlier` mean the same in it.
    pub(super) fn takes_files_of(&self, earlier: &Self) -> bool {
        (&self.table_id, &self.partitioning) == (&earlier.table_id, &earlier.partitioning)
            && Column::all_extend(&self.columns, &earlier.columns)
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct DataFile {
    /// Below the table's folder, or else a URL.
    pub(super) name: String,
    pub(super) size_bytes: u64,
    pub(super) rows: u64,
    pub(super) partition: Partition,
    pub(super) deletes: Option<Deletes>,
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
    /// Of files that the table has or that are added.
    pub(super) deleted: &'a [Deletion],
    /// Set if it is a batch's.
    pub(super) mark: Option<Mark>,
    pub(super) claim: Option<&'a Claim>,
    pub(super) names: &'a FileNames,
}

impl<'a> Change<'a> {
    /// One that does nothing.
    pub(super) fn of(base: &'a Layout, names: &'a FileNames) -> Self {
        Self {
            base,
            new_layout: None,
            added: &[],
            removed: &[],
            deleted: &[],
            mark: None,
            claim: None,
            names,
        }
    }

    pub(super) fn is_append(&self) -> bool {
        self.mark.is_some() && self.removed.is_empty() && self.deleted.is_empty()
    }
}

/// For a table with a feature that we cannot honour.
pub(super) fn refusal(label: &str, feature: &str) -> Fault {
    Fault::halt(format!(
        "{label} has {feature}, which Forebay cannot honour, so nothing was written; remove that \
         from the table, or deliver to another one"
    ))
}
