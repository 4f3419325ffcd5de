//! What a consumer is asked to do, and what it runs on.

use std::sync::Arc;
use std::time::Duration;

use forebay_spool::Env;

use crate::{
    Backoff, BatchPolicy, DEFAULT_MAX_MESSAGE_BYTES, Preprocessor, Source, Target, Timestamp,
};

/// The disk, randomness and wall clock. Time spans come from Tokio's clock.
#[derive(Clone)]
pub struct Platform {
    pub env: Env,
    pub clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    pub wording: &'static Wording,
}

/// The program's words for the things that the engine knows only in general. They go into
/// notices, errors and the record of actions. Nouns are singular, and take an `s`.
#[derive(Debug)]
pub struct Wording {
    /// What a stage gives in place of the rows that it took.
    pub result: &'static str,
    /// The command that sets a stage's open results aside.
    pub set_aside_command: &'static str,
    /// Says how to get results again that a target has lost.
    pub lost_results_help: &'static str,
    pub set_aside_row: &'static str,
    /// The command whose subcommands `list` and `drop` work on those rows.
    pub set_aside_rows_command: &'static str,
    /// Who reads the rows that a target holds.
    pub reader: &'static str,
}

impl Platform {
    pub fn system(wording: &'static Wording) -> Self {
        Self { env: Env::system(), clock: Arc::new(Timestamp::now), wording }
    }

    pub(super) fn now(&self) -> Timestamp {
        (self.clock)()
    }

    pub(super) fn backoff(&self) -> Backoff {
        Backoff::with_seed(u64::from_le_bytes(self.env.random()))
    }
}

#[derive(Clone)]
#[non_exhaustive]
pub struct ConsumerSpec {
    pub name: String,
    /// What a new spool takes as its [`SourceContext::first_name`].
    pub first_name: String,
    /// As status shows it. Ids of different addresses never match each other.
    pub source_address: String,
    pub source: Arc<dyn Source>,
    pub lanes: Vec<LaneSpec>,
    /// The address and the target that take dead letters, which the lanes then do not keep.
    pub dead_letters_to: Option<(String, Arc<dyn Target>)>,
    /// Without it the source is never opened, and the lanes deliver what the spool has.
    pub takes_messages: bool,
    pub ack: AckMode,
    pub dedup: Dedup,
    pub max_in_flight: usize,
    /// Caps each delivery, and each batch of each lane.
    pub max_messages: Option<usize>,
    pub max_message_bytes: usize,
    /// See [`crate::SourceContext::needs_even_partitions`].
    pub needs_even_partitions: bool,
    /// The quota for messages and dead letters together.
    pub spool_max_bytes: u64,
    /// How long delivered messages stay, and how many bytes of them, as long as there is room.
    pub spool_keep: Duration,
    pub spool_keep_bytes: u64,
    /// How long a source may be silent before it is probed.
    pub watchdog: Duration,
    /// Changes with the settings. Notices that were raised under others are dropped.
    pub fingerprint: u64,
    /// Warnings about the settings. Each becomes a notice.
    pub warnings: Vec<String>,
    /// A notice for as long as other nodes are seen to get some of the source's messages.
    pub warning_if_shared: Option<String>,
}

impl ConsumerSpec {
    /// A consumer with the default settings and no lane yet.
    pub fn new(name: &str, source_address: &str, source: Arc<dyn Source>) -> Self {
        Self {
            name: name.to_owned(),
            first_name: name.to_owned(),
            source_address: source_address.to_owned(),
            max_in_flight: source.max_in_flight(),
            source,
            lanes: Vec::new(),
            dead_letters_to: None,
            takes_messages: true,
            ack: AckMode::Spooled,
            dedup: Dedup::default(),
            max_messages: None,
            needs_even_partitions: false,
            max_message_bytes: DEFAULT_MAX_MESSAGE_BYTES,
            spool_max_bytes: 10 << 30,
            spool_keep: Duration::from_secs(24 * 3600),
            spool_keep_bytes: 256 << 20,
            watchdog: Duration::from_secs(60),
            fingerprint: 0,
            warnings: Vec::new(),
            warning_if_shared: None,
        }
    }

    /// Small enough that a full spool frees room in steps.
    pub(super) fn segment_bytes(&self) -> u64 {
        (self.spool_max_bytes / 8).clamp(256, 16 << 20)
    }

    pub(super) fn busy_segment_bytes(&self) -> u64 {
        (self.spool_max_bytes / 64).clamp(self.segment_bytes(), 64 << 20)
    }

    /// Enough for lanes' checkpoints and some dead letters on a full disk.
    pub(super) fn reserve_bytes(&self) -> u64 {
        self.spool_max_bytes.min(8 << 20)
    }
}

#[derive(Clone)]
pub struct LaneSpec {
    pub name: String,
    pub address: String,
    pub target: Arc<dyn Target>,
    /// `None` takes the target's default.
    pub batch: Option<BatchPolicy>,
    pub preprocessor: Preprocessor,
    /// Set if the target is to leave out what other nodes have delivered.
    pub shared_as: Option<SharedLane>,
}

#[derive(Debug, Clone)]
pub struct SharedLane {
    /// What the target keeps the offsets under.
    pub name: String,
    /// A digest of the settings that make its rows, by which nodes see that they differ.
    pub settings: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AckMode {
    Spooled,
    /// Once every lane has delivered the message or made it a dead letter.
    Delivered,
}

#[derive(Debug, Clone)]
pub struct Dedup {
    /// Where the user says that a message's id is. Without one there, the source's own is used.
    pub rule: Option<DedupRule>,
    pub window: Duration,
    pub max_ids: usize,
}

impl Default for Dedup {
    fn default() -> Self {
        Self { rule: None, window: Duration::from_secs(24 * 3600), max_ids: 1_000_000 }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DedupRule {
    Header(String),
    /// `message_id` and `key` name those fields of the message.
    Property(String),
}
