//! The documents in a consumer's folder. Each is versioned JSON, encrypted by the vault and
//! replaced whole, so whatever one document says changes atomically.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use forebay_spool::{SpoolError, Vault};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_with::As;
use serde_with::base64::Base64;

use super::backlog::SpoolEnd;
use super::owner::Owner;
use super::stages::{StoredStages, is_base_of};
use crate::document::Version;
use crate::offsets::LaneOffsets;
use crate::ranges::RangeSet;
use crate::{LaneId, Mark, SpoolId, Timestamp};

const VERSION: Version<2> = Version(2);
const MAX_ACTIONS: usize = 100;

pub(super) const MESSAGES_LOG: &str = "messages";
pub(super) const IDS_LOG: &str = "ids";
pub(super) const MANIFEST: &str = "spool.state";
pub(super) const INTAKE: &str = "intake.state";

pub(super) fn lane_document(lane: LaneId) -> String {
    format!("lane-{lane}.state")
}

pub(super) fn dead_log(lane: LaneId) -> String {
    format!("dead-{lane}")
}

pub(super) fn set_aside_log(lane: LaneId) -> String {
    format!("late-{lane}")
}

pub(crate) fn held_log(lane: LaneId) -> String {
    format!("held-{lane}")
}

/// The lane whose document or log has this name.
pub(super) fn lane_of(name: &str) -> Option<LaneId> {
    let id = LaneId(u32::from_str_radix(name.split(['-', '.']).nth(1)?, 16).ok()?);
    let is_held = name.trim_end_matches(".state") == held_log(id);
    let is_letters = name == dead_log(id) || name == set_aside_log(id);
    (name == lane_document(id) || is_letters || is_held || is_base_of(name, id)).then_some(id)
}

pub(super) fn save(vault: &Vault, name: &str, state: &impl Serialize) -> Result<(), SpoolError> {
    vault.write_document(name, &VERSION.encode(state))
}

pub(super) fn load<T: DeserializeOwned>(
    vault: &Vault,
    name: &str,
) -> Result<Option<T>, SpoolError> {
    VERSION.load(vault, name)
}

/// The spool's id and its lanes. A lane exists once it is listed here.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) spool: SpoolId,
    pub(super) lanes: Vec<LaneEntry>,
    pub(super) actions: Vec<Action>,
    #[serde(default)]
    pub(super) owner: Owner,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct LaneEntry {
    pub(super) id: LaneId,
    pub(super) name: String,
}

/// Something that an operator did to the data.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Action {
    #[serde(with = "crate::Rfc3339")]
    #[schemars(with = "String")]
    pub at: Timestamp,
    pub what: String,
}

pub(super) fn record(actions: &mut Vec<Action>, at: Timestamp, what: String) {
    actions.push(Action { at, what });
    actions.drain(..actions.len().saturating_sub(MAX_ACTIONS));
}

/// What the frames below `through_seq` said of their source. Those frames may then be released.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct IntakeState {
    pub(super) through_seq: u64,
    pub(super) duplicates: u64,
    pub(super) positions: BTreeMap<String, u64>,
    /// Whether any frame has had [offsets](crate::Offset).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_offsets: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct LaneState {
    pub(super) id: LaneId,
    pub(super) name: String,
    pub(super) address: String,
    /// The lane has accepted the spool's messages from here on, and `accepted_again` more.
    pub(super) first_seq: u64,
    pub(super) accepted_again: u64,
    /// Everything below is settled.
    pub(super) next_seq: u64,
    /// Where the spool ended when the lane's target left the config.
    pub(super) removed_at_seq: Option<u64>,
    /// The last batch that was committed or given up.
    pub(super) last_mark: Option<Mark>,
    pub(super) confirmed: Option<Confirmed>,
    pub(super) gap: Option<Gap>,
    /// It was rewound to wherever the target needs, and has committed nothing since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_rewound_as_needed: bool,
    pub(super) plan: Option<Plan>,
    pub(super) counts: Counts,
    /// The ids of letters. An entry of their logs that is in none of these sets does not count.
    pub(super) dead: RangeSet,
    pub(super) replay: RangeSet,
    #[serde(rename = "late", default, skip_serializing_if = "RangeSet::is_empty")]
    pub(super) set_aside: RangeSet,
    /// The id of the set-aside log's entry 0. Version 1 kept these rows in the dead-letter log,
    /// and those with lower ids are still there.
    #[serde(rename = "first_late_id", default = "no_set_aside_log")]
    pub(super) first_set_aside_id: u64,
    /// Each stage's name is a key of the document.
    #[serde(flatten)]
    pub(super) stages: StoredStages,
    pub(super) target_state: Blob,
    pub(super) wake_at: Option<Timestamp>,
    pub(super) actions: Vec<Action>,
    #[serde(default)]
    pub(super) held: Held,
    #[serde(default, skip_serializing_if = "LaneOffsets::is_empty")]
    pub(super) offsets: LaneOffsets,
    /// Where the lane stood when it was rewound. The target gets what is below, even if it has it.
    #[serde(default)]
    pub(super) again_below_seq: u64,
}

pub(super) const fn no_set_aside_log() -> u64 {
    u64::MAX
}

/// What the lane has seen its present target hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Confirmed {
    pub(super) mark: Mark,
    /// The first message that this target was given.
    pub(super) from_seq: u64,
}

/// Messages that the target had and has lost. The lane waits for an operator's choice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Gap {
    pub(super) seqs: Range<u64>,
    /// The newest mark that the target still has.
    pub(super) held: Option<Mark>,
    pub(super) why: String,
    pub(super) since: Timestamp,
}

/// Delivered messages that the target holds for a reader, counted since the lane was made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Held {
    pub(super) given: u64,
    pub(super) taken: u64,
    /// The lane now has another kind of target, so no reader can come for them.
    pub(super) is_stranded: bool,
}

/// A batch whose bounds are fixed: the spool up to `mark.next_seq`, or else `replay`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) mark: Mark,
    pub(super) planned_at: Timestamp,
    pub(super) replay: RangeSet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) spool_end: Option<SpoolEnd>,
    pub(super) prepared: Option<Prepared>,
    /// Its messages were skipped in the middle of its commit. It is kept only until the target
    /// has said whether it has them.
    #[serde(default)]
    pub(super) is_skipped: bool,
}

/// What becomes true if the plan is committed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Prepared {
    pub(super) counts: Counts,
    pub(super) dead: Range<u64>,
    #[serde(rename = "late", default, skip_serializing_if = "RangeSet::is_empty")]
    pub(super) set_aside: RangeSet,
    #[serde(flatten)]
    pub(super) stages: StoredStages,
    pub(super) target_state: Option<Blob>,
    /// `None` once the lane has another address, whose target could not read it.
    pub(super) intent: Option<Blob>,
    #[serde(default)]
    pub(super) held: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) leaves_no_mark: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) offsets: Option<LaneOffsets>,
    pub(super) wake_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Counts {
    pub(super) delivered: u64,
    pub(super) discarded: u64,
    pub(super) lost: u64,
    pub(super) rows: u64,
    pub(super) rescued: u64,
    #[serde(default)]
    pub(super) no_rows: u64,
    #[serde(default)]
    pub(super) filtered: u64,
    #[serde(default)]
    pub(super) stale: u64,
    #[serde(default)]
    pub(super) duplicates: u64,
    #[serde(default)]
    pub(super) forwarded: u64,
    #[serde(rename = "late_rows")]
    pub(super) set_aside: u64,
}

impl LaneState {
    pub(super) fn new(id: LaneId, name: &str, address: &str, first_seq: u64) -> Self {
        let (name, address) = (name.to_owned(), address.to_owned());
        Self { id, name, address, first_seq, next_seq: first_seq, ..Self::default() }
    }

    pub(super) fn save(&self, vault: &Vault) -> Result<(), SpoolError> {
        save(vault, &lane_document(self.id), self)
    }

    pub(super) fn prepared(&self) -> Option<(&Plan, &Prepared)> {
        self.plan.as_ref().and_then(|plan| Some((plan, plan.prepared.as_ref()?)))
    }

    /// Applies the prepared plan, which the target now holds.
    pub(super) fn commit_plan(&mut self) {
        let Some(Plan { mark, replay, prepared: Some(prepared), is_skipped, .. }) =
            self.plan.take()
        else {
            unreachable!("only a prepared plan is committed");
        };
        let from_seq = self.confirmed.map_or(self.next_seq, |it| it.from_seq.min(self.next_seq));
        self.last_mark = Some(mark);
        if !prepared.leaves_no_mark {
            self.confirmed = Some(Confirmed { mark, from_seq });
        }
        (self.gap, self.is_rewound_as_needed) = (None, false);
        if is_skipped {
            let Prepared { counts, dead, .. } = &prepared;
            self.counts.discarded -=
                counts.delivered + counts.lost + counts.forwarded + (dead.end - dead.start);
        } else {
            self.next_seq = mark.next_seq;
            replay.runs().for_each(|run| drop(self.replay.remove(run)));
        }
        self.dead.insert(prepared.dead);
        self.set_aside.extend(&prepared.set_aside);
        self.stages.extend(prepared.stages);
        self.counts.delivered += prepared.counts.delivered;
        self.counts.lost += prepared.counts.lost;
        self.counts.rows += prepared.counts.rows;
        self.counts.rescued += prepared.counts.rescued;
        self.counts.no_rows += prepared.counts.no_rows;
        self.counts.filtered += prepared.counts.filtered;
        self.counts.stale += prepared.counts.stale;
        self.counts.duplicates += prepared.counts.duplicates;
        self.counts.forwarded += prepared.counts.forwarded;
        self.counts.set_aside += prepared.counts.set_aside;
        self.held.given = self.held.given.max(prepared.held);
        self.wake_at = prepared.wake_at;
        if let Some(offsets) = prepared.offsets {
            self.offsets = offsets;
        }
        if let Some(state) = prepared.target_state {
            self.target_state = state;
        }
    }

    /// How many delivered messages still wait for the target's reader.
    pub(super) fn untaken(&self) -> u64 {
        self.held.given.saturating_sub(self.held.taken).min(self.counts.delivered)
    }

    /// Accepts the target as it is, and returns how many of the lost messages are not pending.
    pub(super) fn close_gap(&mut self, now: Timestamp) -> u64 {
        let Some(gap) = self.gap.take() else { return 0 };
        self.offsets.forget_carried();
        self.confirmed = self.confirmed.zip(gap.held).map(|(it, mark)| Confirmed { mark, ..it });
        let (first, end) = (gap.seqs.start, gap.seqs.end.min(self.next_seq));
        if first < end {
            let what =
                format!("went on without messages {first} to {}, lost by the target", end - 1);
            record(&mut self.actions, now, what);
        }
        end.saturating_sub(first)
    }

    /// Gives the plan up. The target may hold its mark, which must not look foreign later.
    pub(super) fn abandon_plan(&mut self) {
        if let Some(plan) = self.plan.take() {
            self.last_mark = Some(plan.mark);
        }
    }

    /// Gives up the plan's messages. If the target may have them, what came of them is kept: else
    /// a stage would give the results that they completed again.
    pub(super) fn skip_plan(&mut self) {
        match &mut self.plan {
            Some(plan) if plan.prepared.is_some() => plan.is_skipped = true,
            _ => self.abandon_plan(),
        }
    }

    /// After a fork, the old marks say nothing about the new spool. A batch that the target may
    /// have keeps them until the lane has asked.
    pub(super) fn forget_marks_unless_of(&mut self, spool: SpoolId) {
        if self.confirmed.take_if(|confirmed| confirmed.mark.spool != spool).is_some() {
            self.gap = None;
        }
        if self.prepared().is_some() {
            return;
        }
        self.plan.take_if(|plan| plan.mark.spool != spool);
        self.last_mark.take_if(|mark| mark.spool != spool);
    }

    /// Where its share of a spool that ends at `end_seq` ends.
    pub(super) fn end_seq(&self, end_seq: u64) -> u64 {
        self.removed_at_seq.unwrap_or(end_seq)
    }

    /// The oldest message that the spool must keep for it.
    pub(super) fn holds_from_seq(&self) -> Option<u64> {
        (self.removed_at_seq != Some(self.next_seq)).then_some(self.next_seq)
    }

    /// The furthest place in the spool that it knows of.
    pub(super) fn read_to_seq(&self) -> u64 {
        let planned = self.plan.as_ref().map_or(0, |plan| plan.mark.next_seq);
        self.next_seq.max(planned).max(self.removed_at_seq.unwrap_or(0))
    }

    /// The entries of the dead-letter log that it needs, or may yet.
    pub(super) fn needed_letters(&self) -> RangeSet {
        let mut needed = self.dead.clone();
        needed.extend(&self.replay);
        needed.extend(&self.needed_set_aside().remove(0..self.first_set_aside_id));
        if let Some((_, prepared)) = self.prepared() {
            needed.insert(prepared.dead.clone());
        }
        needed
    }

    /// The entries of the set-aside log that it needs, or may yet.
    pub(super) fn needed_set_aside_entries(&self) -> RangeSet {
        self.needed_set_aside().counted_from(self.first_set_aside_id)
    }

    fn needed_set_aside(&self) -> RangeSet {
        let mut needed = self.set_aside.clone();
        if let Some((_, prepared)) = self.prepared() {
            needed.extend(&prepared.set_aside);
        }
        needed
    }
}

/// Bytes that only a target understands, as base64.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Blob(#[serde(with = "As::<Base64>")] pub(super) Bytes);
