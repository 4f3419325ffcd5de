//! What a target that owns its schema offers to commands.

use async_trait::async_trait;
use forebay_core::Fault;
use forebay_core::units::ByteSize;
use forebay_rows::{StoredSchema, TableSchema};

use crate::changelog::PrivateKey;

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

/// Completes the dead letter of a value that a frozen column cannot take.
pub(crate) fn too_large_to_rewrite(max_rewrite: ByteSize) -> String {
    format!(
        "the target is larger than its `max_rewrite` of {max_rewrite}; `forebay schema widen \
         CONSUMER --yes` rewrites it and replays this message"
    )
}

/// How often a batch is read again for a schema that others keep changing.
pub(crate) const MAX_ATTEMPTS: usize = 20;

pub(crate) fn unsettled(place: &str) -> Fault {
    Fault::retry(format!("other writers keep changing the schema of {place}"))
}
