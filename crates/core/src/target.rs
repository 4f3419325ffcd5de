//! What a connector implements to be delivered to.
//!
//! A lane takes each batch through three steps:
//!
//! 1. [`Writer::prepare`] does the work and says what came of it.
//! 2. The lane stores that [`Outcome`] and its dead letters. For an exactly-once target they are
//!    on disk before the next step.
//! 3. [`Writer::commit`] makes the batch visible, together with its mark.
//!
//! After a crash or any fault the lane drops the writer, opens another and asks
//! [`Writer::recover`] which mark the target holds. If that is the pending batch's, the stored
//! outcome counts. If not, the same messages are prepared again under the same mark.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_spool::Vault;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::engine::ErrorStatus;
use crate::{
    Batch, DerivedRows, Fault, LaneId, Mark, Notices, Rejection, SpoolId, StageUpdate, Timestamp,
};

/// An address that can be delivered to. Making one does no I/O.
#[async_trait]
pub trait Target: Any + Send + Sync {
    fn traits(&self) -> TargetTraits;

    async fn open(&self, lane: LaneContext) -> Result<Box<dyn Writer>, Fault>;

    /// Checks that the address can be written, and delivers nothing.
    async fn test(&self) -> Result<(), Fault>;

    /// Whether a mark stays for as long as what it stands for, so that [`Writer::recover`] finding
    /// none means that the lane's batches are gone from the target.
    fn keeps_marks(&self) -> bool {
        false
    }

    /// Whether its commits hold [`Offsets`](crate::Offsets), so that several nodes can share it.
    fn keeps_offsets(&self) -> bool {
        false
    }

    /// For a target that holds what it is given until a reader takes it. It does no I/O.
    fn reader_status(&self) -> Option<ReaderStatus> {
        None
    }

    /// For a lake table, once it has been opened. It does no I/O.
    fn table_status(&self) -> Option<TableStatus> {
        None
    }

    /// Ends whatever outlives its writers. The lane has stopped, and the folder is still locked.
    async fn close(&self) {}
}

/// How far a target's reader has come. Until it has taken a message, status shows that as pending.
#[derive(Debug, Clone, Default)]
pub struct ReaderStatus {
    /// How many it has taken of the messages that [`Outcome::held`] counts.
    pub taken: u64,
    pub error: Option<ErrorStatus>,
}

/// A Delta or Iceberg table, or all the tables of a target's routes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TableStatus {
    /// The data files of its current snapshot.
    pub files: u64,
    pub size_bytes: u64,
    pub snapshots: u64,
    /// When this process last compacted it and removed what had expired, or found no need to.
    #[serde(with = "serde_with::As::<Option<crate::Rfc3339>>")]
    #[schemars(with = "Option<String>")]
    pub last_upkeep_at: Option<Timestamp>,
}

impl TableStatus {
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            files: self.files + other.files,
            size_bytes: self.size_bytes + other.size_bytes,
            snapshots: self.snapshots + other.snapshots,
            last_upkeep_at: self.last_upkeep_at.max(other.last_upkeep_at),
        }
    }
}

/// One connection to a target. Any call may be dropped half way, and the writer with it. The
/// engine sets no time limit on them: a connector must notice its own silent connection.
#[async_trait]
pub trait Writer: Send {
    /// Called once, first. Fences older writers of this lane, finishes or undoes a half-made
    /// commit of `pending`, and returns the newest mark that the target holds for this spool and
    /// lane. A target that stores no marks returns `None`.
    async fn recover(&mut self, _pending: Option<&Pending>) -> Result<Option<Mark>, Fault> {
        Ok(None)
    }

    /// Reads the batch to its end, and writes it where no reader sees it yet. An at-least-once
    /// target simply delivers it here.
    async fn prepare(&mut self, batch: &Batch) -> Result<Outcome, Fault>;

    /// Whether other writers could wait for ever, if this one kept its prepared batch while its
    /// lane prepared another.
    fn is_crowded(&self) -> bool {
        false
    }

    /// Makes the prepared batch visible and durable. It cannot reject a message any more.
    async fn commit(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guarantee {
    /// The target stores the mark with the batch.
    ExactlyOnce,
    /// At least once, and a repeat is the same messages under the same mark, which can serve as
    /// an idempotency key. It costs a sync before each batch.
    RepeatsWholeBatches,
    AtLeastOnce,
}

#[derive(Debug, Clone, Copy)]
pub struct TargetTraits {
    pub guarantee: Guarantee,
    /// Used when the config has no `batch`.
    pub default_batch: BatchPolicy,
}

/// A batch is due when it has `messages` or `bytes`, or its oldest message is `ttl` old.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchPolicy {
    pub messages: u64,
    pub bytes: u64,
    pub ttl: Duration,
}

impl BatchPolicy {
    pub const AS_SOON_AS_POSSIBLE: Self =
        Self { messages: 20_000, bytes: 16 << 20, ttl: Duration::ZERO };
}

#[derive(Debug, Clone, Default)]
pub struct LaneContext {
    pub consumer: String,
    pub lane_name: String,
    pub spool: SpoolId,
    pub lane: LaneId,
    /// The last batch that the lane knows to be committed.
    pub last_mark: Option<Mark>,
    /// The consumer's folder, in which [`held_log`](Self::held_log) and
    /// [`held_document`](Self::held_document) are the target's, and go when the lane goes.
    pub vault: Option<Vault>,
    pub notices: Notices,
    /// Whether lanes wait for this writer in the middle of their own batches, so that it must not
    /// wait for what they hold.
    pub is_awaited: bool,
}

impl LaneContext {
    pub fn held_log(&self) -> String {
        crate::engine::held_log(self.lane)
    }

    pub fn held_document(&self) -> String {
        format!("{}.state", self.held_log())
    }
}

/// A batch that was prepared, and may or may not have been committed.
#[derive(Debug, Clone)]
pub struct Pending {
    pub mark: Mark,
    /// The [`Outcome::intent`] that `prepare` returned.
    pub intent: Vec<u8>,
}

/// What came of a batch. Every message that is not rejected counts as delivered.
#[derive(Debug, Clone, Default)]
pub struct Outcome {
    /// By sequence number. The first reason for a message is kept.
    pub rejections: Vec<(u64, Rejection)>,
    pub rows: u64,
    pub rescued: u64,
    /// How many of the delivered messages gave no row.
    pub no_rows: u64,
    /// How many of them had rows, and `where` passed none.
    pub filtered: u64,
    /// How many changes a keyed target passed over, since it had a newer one for their key.
    pub stale: u64,
    /// How many messages the target has ever held for a reader, this batch included.
    pub held: u64,
    /// Each replaces its [`Batch::stage_state`] once the batch is committed. A stage's name is a
    /// key in the lane's document and begins its files' names. So it is one lower-case word, and
    /// not one of that document's own keys, such as `plan` or `counts`.
    pub stages: BTreeMap<&'static str, StageUpdate>,
    pub derived_rows: Option<Arc<dyn DerivedRows>>,
    /// Replaces [`Batch::state`] once the batch is committed; `None` keeps it. Stored encrypted.
    pub state: Option<Vec<u8>>,
    /// What `recover` needs to finish or undo this commit, such as the staged files' names.
    pub intent: Vec<u8>,
    /// The commit writes nothing, so the target goes on holding an earlier batch's mark.
    pub leaves_no_mark: bool,
    /// Asks for a batch at this time even if it would be empty.
    pub wake_at: Option<Timestamp>,
}
