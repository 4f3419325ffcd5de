//! What a target that owns its schema offers to commands.

use std::time::Duration;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use forebay_core::units::ByteSize;
use forebay_core::{BatchPolicy, Fault, Notices, TableStatus};
use forebay_rows::{StoredSchema, TableSchema};
use serde::Serialize;

use crate::pgp::PrivateKey;

/// How much is read of a table, beside its types.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Survey {
    Nothing,
    /// What a lane would read before it widens a column: the values, unless something keeps it
    /// from rewriting them. The columns are then frozen.
    Unaided,
    /// The values, however many there are.
    Everything,
}

#[async_trait]
pub trait Table: Send + Sync {
    /// Its columns, as a lane with this state would take them. It changes nothing.
    async fn schema(&self, lane: &StoredSchema, survey: Survey) -> Result<TableSchema, Fault>;

    /// Rewrites it from the schema that it was `found` with to a `wider` one, beside any writers,
    /// and finishes a rewrite that broke off. `key` opens an encrypted one.
    async fn widen(
        &self,
        lane: &StoredSchema,
        (found, wider): (&TableSchema, &TableSchema),
        key: Option<PrivateKey>,
    ) -> Result<(), Fault>;

    /// Whether its schema is only in each lane's state.
    fn is_kept_by_lane(&self) -> bool {
        false
    }
}

/// A Delta or Iceberg table, for the commands that look after it.
#[async_trait]
pub trait LakeTable: Send + Sync {
    async fn describe(&self) -> Result<Description, Fault>;

    /// Merges its small files and removes what has expired, beside any writers.
    async fn compact(&self) -> Result<(), Fault>;

    /// Shows the rows of a table that has no partitions.
    async fn read(&self, on_rows: &mut (dyn FnMut(RecordBatch) + Send)) -> Result<(), Fault>;
}

#[derive(Serialize)]
pub struct Description {
    pub format: &'static str,
    pub location: String,
    /// Each with its type.
    pub columns: Vec<(String, String)>,
    pub partition_by: Vec<String>,
    /// Deleted rows count only where another writer has not said which file they are in.
    pub rows: u64,
    #[serde(flatten)]
    pub status: TableStatus,
}

/// Completes the dead letter of a value that a frozen column cannot take.
pub(crate) fn too_large_to_rewrite(max_rewrite: ByteSize) -> String {
    format!(
        "the target is larger than its `max_rewrite` of {max_rewrite}; `forebay schema widen \
         CONSUMER --yes` rewrites it and replays this message"
    )
}

/// The same, if files of these sizes are too much.
pub(crate) fn too_large_to_rewrite_files(
    sizes: impl Iterator<Item = u64>,
    max_rewrite: ByteSize,
) -> Option<String> {
    /// Opening a file costs about as much as rewriting this many bytes.
    const LEAST_FILE_BYTES: u64 = 16 << 10;
    let size_bytes: u64 = sizes.map(|it| it.max(LEAST_FILE_BYTES)).sum();
    (size_bytes > max_rewrite.0).then(|| too_large_to_rewrite(max_rewrite))
}

/// The default for a target that keeps its rows in files.
pub(crate) const MAX_REWRITE: ByteSize = ByteSize(1 << 30);
pub(crate) const BATCH_FOR_FILES: BatchPolicy =
    BatchPolicy { messages: 5_000_000, bytes: 128 << 20, ttl: Duration::from_secs(10) };

pub(crate) fn note_file_count(count: usize, notices: &Notices) {
    const MANY_FILES: usize = 1000;
    if count > MANY_FILES {
        let message =
            format!("one batch made more than {MANY_FILES} files; choose a coarser `partition_by`");
        notices.record("many_files", message);
    }
}

/// How often a batch is read again for a schema that others keep changing.
pub(crate) const MAX_ATTEMPTS: usize = 20;

pub(crate) fn unsettled(place: &str) -> Fault {
    Fault::retry(format!("other writers keep changing the schema of {place}"))
}
