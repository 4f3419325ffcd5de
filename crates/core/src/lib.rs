//! Internal to Forebay: messages, connector traits, the engine and the publisher.
//!
//! Nothing here is a promised API; applications use the `forebay` crate.
//!
//! A connector is only its protocol. The engine owns reconnection, retry, batching and counting.

pub mod access;
mod backlog;
mod batch;
mod commons;
mod connection;
pub mod connector;
pub mod document;
pub mod engine;
mod fault;
mod form;
#[cfg(feature = "http")]
pub mod http;
mod limits;
mod link;
#[cfg(feature = "listener")]
pub mod listener;
mod mark;
pub mod memory;
mod message;
pub mod network;
mod notice;
mod offsets;
mod prefetch;
mod preprocess;
pub mod process;
pub mod publisher;
pub mod pushed;
mod ranges;
pub mod redact;
pub mod settings;
mod source;
mod stage;
mod target;
pub mod text;
mod time;
pub mod tls;
pub mod units;
mod value;

pub use backlog::{Backlog, PartitionId};
pub use batch::{Batch, Chunks, Record};
pub use commons::{Commons, Recent, Vacancy};
pub use connection::{Connection, Database, Listing, Made, SchemaRevision, SchemaRevisions};
pub use fault::{Cause, Fault, FaultKind, Rejection};
pub use form::{MessageForm, MessageStream, Passthrough};
pub use limits::{EmptyBody, Limits, restore};
pub use link::{
    Assurance, BLOCKED_NOTICE, Confirmation, Destination, Link, Origin, Outgoing, SendError,
};
pub use mark::{LaneId, Mark, SpoolId};
pub use message::{Header, Message};
pub use notice::{Notice, Notices};
pub use offsets::{Claim, Offset, Offsets, SourcePartition};
pub use preprocess::{DEFAULT_MAX_MESSAGE_BYTES, HeaderFilter, Opener, Preprocessor};
pub use source::{
    Ack, Delivery, Durable, Identity, Incoming, Lag, OnAck, Probe, Receiver, Room, Source,
    SourceContext,
};
pub use stage::{
    DerivedRows, FIRST_DERIVED_SEQ, SetAsideRow, SetAsideWriter, StageState, StageSummary,
    StageUpdate,
};
pub use target::{
    BatchPolicy, Guarantee, LaneContext, Outcome, Pending, ReaderStatus, TableStatus, Target,
    TargetTraits, Writer,
};
pub use time::{Backoff, Rfc3339, Timestamp, blocking, wait_until};
pub use value::Value;
