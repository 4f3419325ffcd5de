//! Exactly once across nodes: a target's commit says which of the source's offsets it has.
//!
//! - A source whose offsets mean the same to every node puts an [`Offset`] on each message.
//! - A target reads its [`Offsets`], and [leaves out](crate::Batch::without) the messages that they
//!   cover. It commits its rows together with their [`Claim`], by compare-and-swap.
//! - A message that was filtered out or became a dead letter is covered too: one node settles it.
//!   So are the offsets between two messages, which hold no record. That keeps the ranges few.
//! - Forgetting a range can repeat a message and never loses one. So whatever is in doubt is
//!   forgotten.

mod batch;
mod claim;
mod ranges;
mod span;
mod stored;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use self::batch::{BatchOffsets, Filter, LaneOffsets, Scope, Verdicts};
pub use self::claim::Claim;
pub(crate) use self::span::{Span, checksum};
pub use self::stored::Offsets;

/// A message's place in a partition that any node may read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Offset {
    pub partition: Arc<SourcePartition>,
    /// The offsets from here up to the message's own are known to hold no record.
    pub from: u64,
    pub at: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourcePartition {
    /// The same on every node, and another for a consumer that is to get the messages too.
    pub name: String,
    /// Whether the name changes when the partition is made anew. If not, a lane compares
    /// [records](crate::Source::read_at) before it believes another node's offsets.
    pub has_id: bool,
    /// Tells apart the records that have had one offset, as Kafka's leader epoch does. In a
    /// partition with no id, each node may have its own count.
    pub epoch: u64,
    /// Whether the reading began at a place that no node has left. Someone then expects these
    /// messages to be loaded, and is told if a target has them already.
    pub is_reset: bool,
    /// Rises when the source is [read again](crate::Source::reread), so that `dedup` starts anew.
    pub load: u64,
}
