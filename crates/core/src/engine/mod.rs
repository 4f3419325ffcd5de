//! The engine: one consumer's intake, spool and lanes.
//!
//! ```text
//! source ─▶ intake ─▶ spooler (dedup, encrypt, sync) ─▶ ack
//!                        └─ a lane per target: plan ─▶ prepare ─▶ store outcome ─▶ commit
//! ```
//!
//! - [`Snapshot`] reads a consumer's folder and changes nothing, also beside a live process.
//! - [`LockedSpool`] is the folder locked and recovered.
//! - [`Consumer`] runs a locked spool.
//! - A [`LaneCommand`] changes one lane, of either a locked spool or a running consumer.
//!
//! Disk, clock and randomness come from the [`Platform`], and nothing else here may differ between
//! two runs: no unbiased `select!`, and no walk over a hash table. The simulator relies on it.

mod admin;
mod assign;
mod backlog;
mod codec;
mod consumer;
mod dead;
mod dedup;
mod feed;
mod forward;
mod intake;
mod lane;
mod letters;
mod locked;
mod notices;
mod owner;
mod planner;
mod read_ahead;
mod repair;
mod retention;
mod session;
mod shared;
mod snapshot;
mod space;
mod spans;
mod spec;
mod spooler;
mod stages;
mod state;
mod status;

pub use admin::{AdminError, LaneCommand, Rewind};
pub use assign::unpaired_lanes;
pub use consumer::Consumer;
pub use dead::DeadLetter;
pub use forebay_spool::{Env, Keyring, MasterKey, SpoolError};
pub use locked::LockedSpool;
pub use owner::Profile;
pub use repair::{Finding, Report, repair, verify};
pub use snapshot::Snapshot;
pub use spec::{AckMode, ConsumerSpec, Dedup, DedupRule, LaneSpec, Platform, SharedLane, Wording};
pub use state::Action;
pub(crate) use state::held_log;
pub use status::{
    ConsumerState, ConsumerStatus, ErrorStatus, LanePhase, LaneStatus, SourcePhase, SourceStatus,
    SpoolStatus, StageStatus,
};
