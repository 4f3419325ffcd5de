//! What a consumer reports. For every lane, in messages:
//! `accepted = delivered + dead_letters + forwarded + discarded + lost + pending`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Wording;
use super::state::{Action, LaneState};
use crate::{Fault, FaultKind, Notice, StageSummary, Timestamp};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ConsumerStatus<S = StageStatus> {
    pub state: ConsumerState,
    /// Why it is halted.
    pub error: Option<ErrorStatus>,
    /// Duplicates included.
    pub received: u64,
    pub duplicates: u64,
    pub source: SourceStatus,
    pub spool: SpoolStatus,
    pub targets: Vec<LaneStatus<S>>,
    /// What stops nothing and should be known. Each target has its own too.
    #[serde(default)]
    pub notices: Vec<Notice>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConsumerState {
    Running,
    #[default]
    Stopped,
    /// Its stored data cannot be used as it is.
    Halted,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SourceStatus {
    pub state: SourcePhase,
    pub error: Option<ErrorStatus>,
    /// How many messages wait at the broker, where it can tell.
    #[serde(default)]
    pub lag: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SourcePhase {
    #[default]
    Stopped,
    Connecting,
    Listening,
    /// Connected, with no message for some seconds.
    Idle,
    Disconnected,
    /// The spool or the disk is full.
    Paused,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SpoolStatus {
    pub id: String,
    /// Messages and dead letters, as they count against the quota.
    pub size_bytes: u64,
    /// Messages that some target still lacks, and that may exist on this disk alone.
    pub undelivered: u64,
    #[serde(with = "serde_with::As::<Option<crate::Rfc3339>>")]
    #[schemars(with = "Option<String>")]
    pub oldest_undelivered_at: Option<Timestamp>,
    /// The target that it waits for: one that cannot deliver, or else the furthest behind.
    pub held_by: Option<String>,
    pub actions: Vec<Action>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct LaneStatus<S = StageStatus> {
    pub name: String,
    pub address: String,
    pub state: LanePhase,
    pub error: Option<ErrorStatus>,
    pub accepted: u64,
    pub delivered: u64,
    pub dead_letters: u64,
    /// Dead letters that `dead_letters_to` has taken.
    #[serde(default)]
    pub forwarded: u64,
    pub discarded: u64,
    pub lost: u64,
    pub pending: u64,
    /// Those of `pending` that are rows already, and wait for the target's reader.
    #[serde(default)]
    pub held: u64,
    /// Those of `delivered` that gave no row.
    #[serde(default)]
    pub no_rows: u64,
    /// Those of `delivered` that `where` held back.
    #[serde(default)]
    pub filtered: u64,
    /// Those of `delivered` that the target had already, as from another node.
    #[serde(default)]
    pub duplicates: u64,
    /// Changes that a keyed target passed over, since it had a newer one for their key.
    #[serde(default)]
    pub stale: u64,
    pub rows: u64,
    pub rescued: u64,
    #[serde(flatten)]
    pub stages: S,
    /// For a Delta or Iceberg table, while the consumer runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<crate::TableStatus>,
    #[serde(with = "serde_with::As::<Option<crate::Rfc3339>>")]
    #[schemars(with = "Option<String>")]
    pub oldest_pending_at: Option<Timestamp>,
    pub actions: Vec<Action>,
    #[serde(default)]
    pub notices: Vec<Notice>,
}

/// What the engine knows of a lane's stages. Whoever knows the stages turns it into the fields
/// that users see, with [`ConsumerStatus::with_stages_as`].
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StageStatus {
    /// How many rows were set aside since the lane was made.
    pub set_aside: u64,
    /// Those of them that were not dropped.
    pub set_aside_kept: u64,
    /// By the stage's name.
    pub summaries: BTreeMap<String, StageSummary>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LanePhase {
    Running,
    Paused,
    #[default]
    Stopped,
    /// No target in the config is this lane's, but it still has a backlog or dead letters.
    Removed,
}

/// A fault that has not passed yet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(rename = "Trouble")]
pub struct ErrorStatus {
    pub message: String,
    /// Whether someone has to act, as opposed to an outage that may pass.
    pub needs_action: bool,
    /// When the first of the faults in a row came.
    #[serde(with = "crate::Rfc3339")]
    #[schemars(with = "String")]
    pub since: Timestamp,
}

impl ErrorStatus {
    pub fn of(fault: &Fault, since: Timestamp) -> Self {
        Self { message: fault.message.clone(), needs_action: fault.kind == FaultKind::Halt, since }
    }

    /// Records a fault in `slot`, and says whether it is new and so should be logged.
    pub fn note(slot: &mut Option<Self>, fault: &Fault, now: Timestamp) -> bool {
        let since = slot.as_ref().map_or(now, |earlier| earlier.since);
        let earlier = slot.replace(Self::of(fault, since));
        earlier.is_none_or(|earlier| earlier.message != fault.message)
    }
}

impl SpoolStatus {
    pub(super) fn behind(self, targets: &[LaneStatus]) -> Self {
        Self {
            undelivered: targets.iter().map(|lane| lane.pending).max().unwrap_or(0),
            held_by: most_to_blame(targets.iter()).map(|lane| lane.name.clone()),
            oldest_undelivered_at: targets.iter().filter_map(|it| it.oldest_pending_at).min(),
            ..self
        }
    }
}

/// A healthy lane that waits for its batch to fill may have the most pending, and holds up nothing.
pub(super) fn most_to_blame<'a>(
    lanes: impl Iterator<Item = &'a LaneStatus>,
) -> Option<&'a LaneStatus> {
    lanes.filter(|it| it.pending > 0).max_by_key(|it| (it.is_stuck(), it.pending))
}

impl ConsumerStatus {
    pub fn with_stages_as<S: From<StageStatus>>(self) -> ConsumerStatus<S> {
        let Self { state, error, received, duplicates, source, spool, targets, notices } = self;
        let targets = targets.into_iter().map(LaneStatus::with_stages_as).collect();
        ConsumerStatus { state, error, received, duplicates, source, spool, targets, notices }
    }
}

impl<S: Default> LaneStatus<S> {
    /// A target that has no lane yet.
    pub fn unstarted(name: &str, address: &str) -> Self {
        Self { name: name.to_owned(), address: address.to_owned(), ..Self::default() }
    }
}

impl LaneStatus {
    pub(super) fn is_stuck(&self) -> bool {
        self.error.is_some() || self.state == LanePhase::Removed
    }

    fn with_stages_as<S: From<StageStatus>>(self) -> LaneStatus<S> {
        LaneStatus {
            name: self.name,
            address: self.address,
            state: self.state,
            error: self.error,
            accepted: self.accepted,
            delivered: self.delivered,
            dead_letters: self.dead_letters,
            discarded: self.discarded,
            lost: self.lost,
            pending: self.pending,
            held: self.held,
            no_rows: self.no_rows,
            filtered: self.filtered,
            stale: self.stale,
            duplicates: self.duplicates,
            forwarded: self.forwarded,
            rows: self.rows,
            rescued: self.rescued,
            stages: self.stages.into(),
            table: self.table,
            oldest_pending_at: self.oldest_pending_at,
            actions: self.actions,
            notices: self.notices,
        }
    }

    pub(super) fn of(
        state: &LaneState,
        spool_end_seq: u64,
        phase: LanePhase,
        wording: &Wording,
    ) -> Self {
        let summaries = state.stages.iter().map(|(name, it)| (name.clone(), it.summary.clone()));
        let end_seq = state.end_seq(spool_end_seq).max(state.next_seq);
        Self {
            state: if state.removed_at_seq.is_some() { LanePhase::Removed } else { phase },
            accepted: end_seq - state.first_seq + state.accepted_again,
            delivered: state.counts.delivered - state.untaken(),
            dead_letters: state.dead.len(),
            discarded: state.counts.discarded,
            lost: state.counts.lost,
            pending: end_seq - state.next_seq + state.replay.len() + state.untaken(),
            held: state.untaken(),
            no_rows: state.counts.no_rows,
            filtered: state.counts.filtered,
            stale: state.counts.stale,
            duplicates: state.counts.duplicates,
            forwarded: state.counts.forwarded,
            rows: state.counts.rows,
            rescued: state.counts.rescued,
            stages: StageStatus {
                set_aside: state.counts.set_aside,
                set_aside_kept: state.set_aside.len(),
                summaries: summaries.collect(),
            },
            actions: state.actions.clone(),
            error: state.gap.as_ref().map(|gap| ErrorStatus::of(&Fault::halt(&gap.why), gap.since)),
            notices: notices_of(state, end_seq, wording),
            ..Self::unstarted(&state.name, &state.address)
        }
    }
}

/// The notices that follow from a lane's state, and so end with their cause.
pub(super) fn notices_of(state: &LaneState, end_seq: u64, wording: &Wording) -> Vec<Notice> {
    let mut notices = Vec::new();
    if state.removed_at_seq.is_some() && state.has_leftovers(end_seq) {
        notices.push(Notice::new("removed_target", explain_removed(wording)));
    }
    if state.gap.is_some() {
        let message = "the target has lost messages that it was given, and this node may have their \
                       only copy; use `forebay lane rewind`, or give them up with `forebay lane resume`";
        notices.push(Notice::new("target_restored", message));
    }
    for (count, noun, command) in state.kept(wording) {
        if count > 0 {
            let (kind, plural) = (noun.replace(' ', "_") + "s", if count == 1 { "" } else { "s" });
            let message = format!("{count} {noun}{plural} kept; see `{command} list CONSUMER`");
            notices.push(Notice::new(&kind, message));
        }
    }
    notices
}

impl LaneState {
    /// Its dead letters and its set-aside rows: how many, their noun, and the command for them.
    pub(super) fn kept(&self, wording: &Wording) -> [(u64, &'static str, &'static str); 2] {
        [
            (self.dead.len(), "dead letter", "forebay dead-letters"),
            (self.set_aside.len(), wording.set_aside_row, wording.set_aside_rows_command),
        ]
    }
}

pub(super) fn explain_removed(wording: &Wording) -> String {
    format!(
        "this target has left the config, but its lane has a backlog, dead letters, open {}s or \
         {}s. Put the target back, or give them up with `forebay lane skip`, `forebay \
         dead-letters drop` and `{} drop`",
        wording.result, wording.set_aside_row, wording.set_aside_rows_command
    )
}
