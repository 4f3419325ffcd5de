//! What an operator can do to a consumer's data. Each change is one document, saved together with
//! its record, so it happens whole or not at all.

use std::collections::BTreeSet;
use std::sync::Arc;

use forebay_spool::{Log, SpoolError};
use serde::{Deserialize, Serialize};

use super::state::{self, LaneState, MANIFEST, Manifest};
use super::{LaneStatus, LockedSpool, Platform};
use crate::ranges::RangeSet;
use crate::{SpoolId, StageSummary, Timestamp};

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error(transparent)]
    Spool(#[from] SpoolError),
    /// The request cannot be met, and nothing was changed.
    #[error("{0}")]
    Refused(String),
}

impl AdminError {
    /// It makes no guess: names that look alike are other targets, and a command may drop data.
    pub fn no_such_lane(name: &str, known: Vec<String>) -> Self {
        Self::Refused(format!("unknown target `{name}`; known here: `{}`", known.join("`, `")))
    }
}

/// Where a lane starts again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rewind {
    /// The first message that the target has lost, if it has lost any, and else the start.
    Needed,
    /// The oldest message that the spool holds.
    Start,
    Seq(u64),
    /// The first message received at or after this time.
    Time(Timestamp),
}

/// Gives the new bytes for the old, or why it cannot.
pub type StateEdit = Arc<dyn Fn(&[u8]) -> Result<Vec<u8>, String> + Send + Sync>;

/// A change to one lane. Each gives the count of what it touched.
#[derive(Clone)]
pub enum LaneCommand {
    /// Makes dead letters pending again: those with these ids, or all.
    ReplayDeadLetters(Option<Vec<u64>>),
    /// Discards dead letters: those with these ids, or all.
    DropDeadLetters(Option<Vec<u64>>),
    /// Discards the set-aside rows up to this id.
    DropSetAside { last_id: u64 },
    /// Discards every message that is pending.
    Skip,
    /// Makes messages that the lane has passed, or that came before it was made, pending again.
    Rewind(Rewind),
    /// Lets the lane go on without the messages that its target has lost.
    Resume,
    /// Changes what the lane keeps for its target, such as an inferred schema.
    EditTargetState(StateEdit),
    /// Changes the summary of one stage, both as it is committed and as a prepared batch has it.
    EditStage {
        stage: &'static str,
        /// Returns the count.
        edit: Arc<dyn Fn(&mut StageSummary) -> u64 + Send + Sync>,
        /// What the record of actions calls it.
        action: &'static str,
    },
}

impl LaneCommand {
    /// Whether it is about letters of which the lane has none, so that the lane need not be
    /// interrupted. Such commands usually go to every lane of a consumer.
    pub(super) fn finds_nothing_in(&self, status: &LaneStatus) -> bool {
        match self {
            Self::ReplayDeadLetters(None) | Self::DropDeadLetters(None) => status.dead_letters == 0,
            Self::DropSetAside { .. } => status.stages.set_aside_kept == 0,
            _ => false,
        }
    }

    /// Changes `state` in memory. After an error the caller must discard it.
    pub(super) fn apply(
        &self,
        state: &mut LaneState,
        messages: &Log,
        platform: &Platform,
    ) -> Result<u64, AdminError> {
        let (count, action) = match self {
            Self::ReplayDeadLetters(ids) => {
                let letters = take_letters(state, ids.as_deref())?;
                state.replay.extend(&letters);
                (letters.len(), "replayed dead letters".to_owned())
            }
            Self::DropDeadLetters(ids) => {
                let count = take_letters(state, ids.as_deref())?.len();
                state.counts.discarded += count;
                (count, "dropped dead letters".to_owned())
            }
            Self::DropSetAside { last_id } => {
                let count = state.set_aside.remove(0..last_id.saturating_add(1)).len();
                (count, format!("dropped {}s", platform.wording.set_aside_row))
            }
            Self::Skip => (skip(state, messages, platform), "skipped pending messages".to_owned()),
            Self::Rewind(to) => {
                (rewind(state, *to, messages, platform)?, "rewound over messages".to_owned())
            }
            Self::Resume if state.gap.is_none() => {
                return Err(AdminError::Refused(format!(
                    "`{}` has not found messages missing from its target; `forebay status` says \
                     what holds it, if anything does",
                    state.name
                )));
            }
            // Closing the gap makes a record of its own.
            Self::Resume => return Ok(state.close_gap(platform.now())),
            // The batch's own state would replace the edit.
            Self::EditTargetState(_) if state.prepared().is_some() => {
                let why =
                    format!("`{}` is in the middle of a commit; let it run first", state.name);
                return Err(AdminError::Refused(why));
            }
            Self::EditTargetState(edit) => {
                let edited = edit(&state.target_state.0).map_err(AdminError::Refused)?;
                state.target_state.0 = edited.into();
                (1, "changed its schema".to_owned())
            }
            Self::EditStage { stage, edit, action } => {
                let states = state.all_stages().filter(|(name, _)| name == stage);
                let counts = states.map(|(_, stored)| edit(&mut stored.summary));
                (counts.filter(|count| *count > 0).last().unwrap_or(0), (*action).to_owned())
            }
        };
        if count > 0 {
            state::record(&mut state.actions, platform.now(), format!("{action}: {count}"));
        }
        Ok(count)
    }
}

fn skip(state: &mut LaneState, messages: &Log, platform: &Platform) -> u64 {
    let (end_seq, is_removed) = (state.end_seq(messages.end_seq()), state.removed_at_seq.is_some());
    let mut count = end_seq - state.next_seq + std::mem::take(&mut state.replay).len();
    // What a reader may still come for cannot be taken back.
    if is_removed || state.held.is_stranded {
        let untaken = state.untaken();
        state.held.taken = state.held.given;
        state.counts.delivered -= untaken;
        count += untaken;
    }
    if is_removed {
        state.abandon_plan();
    }
    state.skip_plan();
    state.next_seq = end_seq;
    state.counts.discarded += count;
    let open = state.open_results();
    if is_removed && open > 0 {
        // No target is left to take them.
        state.stages.values_mut().for_each(|stage| stage.discard());
        let what = format!("gave up open {}s: {open}", platform.wording.result);
        state::record(&mut state.actions, platform.now(), what);
    }
    count
}

fn rewind(
    state: &mut LaneState,
    to: Rewind,
    messages: &Log,
    platform: &Platform,
) -> Result<u64, AdminError> {
    let (lane, start_seq, seq) = (&state.name, messages.start_seq(), seq_at(messages, to)?);
    let seq = match &state.gap {
        Some(gap) if to == Rewind::Needed => seq.max(gap.seqs.start).min(state.next_seq),
        _ => seq,
    };
    let refuse = |why: String| Err(AdminError::Refused(why));
    if state.removed_at_seq.is_some() {
        return refuse(format!("`{lane}` is not in the config; put it back first"));
    }
    if state.prepared().is_some() && state.gap.is_none() {
        return refuse(format!("`{lane}` is in the middle of a commit; let it run first"));
    }
    if state.stages.values().any(|it| it.summary.open > 0 && !it.summary.must_set_aside) {
        return refuse(format!(
            "`{lane}` has open {}s, which would count those rows twice; run `{}` first",
            platform.wording.result, platform.wording.set_aside_command
        ));
    }
    if seq < start_seq {
        return refuse(format!(
            "the spool holds messages from {start_seq} on; `spool.keep` keeps them longer"
        ));
    }
    let Some(count) = state.next_seq.checked_sub(seq) else {
        return refuse(format!("`{lane}` is only at message {}", state.next_seq));
    };
    state.abandon_plan();
    state.is_rewound_as_needed = to == Rewind::Needed && state.gap.is_none();
    state.again_below_seq = state.again_below_seq.max(state.next_seq);
    state.next_seq = seq;
    state.close_gap(platform.now());
    state.accepted_again += count;
    Ok(count)
}

fn seq_at(messages: &Log, to: Rewind) -> Result<u64, SpoolError> {
    match to {
        Rewind::Needed | Rewind::Start => Ok(messages.start_seq()),
        Rewind::Seq(seq) => Ok(seq),
        Rewind::Time(time) => {
            let mut reader = messages.reader(messages.start_seq());
            while let Some(frame) = reader.frame()?
                && (frame.is_gap() || frame.time_micros() < time.as_micros())
            {
                reader.pass(&frame);
            }
            Ok(reader.seq())
        }
    }
}

impl LockedSpool {
    pub fn lane_names(&self) -> Vec<String> {
        self.lanes.iter().map(|lane| lane.state.name.clone()).collect()
    }

    /// Carries out a command on the lane of this name.
    pub fn execute(&mut self, name: &str, command: LaneCommand) -> Result<u64, AdminError> {
        let known = self.lane_names();
        let lane = self.lanes.iter_mut().find(|lane| lane.state.name == name);
        let lane = lane.ok_or_else(|| AdminError::no_such_lane(name, known))?;
        let mut changed = lane.state.clone();
        let count = command.apply(&mut changed, self.messages.log(), &self.platform)?;
        if changed != lane.state {
            changed.save(&self.vault)?;
            lane.state = changed;
            lane.letters.release(&lane.state, self.platform.now())?;
        }
        Ok(count)
    }

    /// Gives the spool a new id, so that targets' marks from a copy of it no longer halt its lanes.
    /// Every lane goes on from its own position, so messages may be delivered again.
    pub fn fork(&mut self) -> Result<SpoolId, SpoolError> {
        let mut manifest =
            Manifest { spool: Manifest::new(&self.platform).spool, ..self.manifest.clone() };
        let what = format!("forked from spool {}", self.manifest.spool);
        state::record(&mut manifest.actions, self.platform.now(), what);
        state::save(&self.vault, MANIFEST, &manifest)?;
        self.lanes.iter_mut().for_each(|lane| lane.state.forget_marks_unless_of(manifest.spool));
        self.manifest = manifest;
        Ok(self.manifest.spool)
    }
}

fn take_letters(state: &mut LaneState, ids: Option<&[u64]>) -> Result<RangeSet, AdminError> {
    let Some(ids) = ids else { return Ok(std::mem::take(&mut state.dead)) };
    let mut taken = RangeSet::default();
    for id in BTreeSet::from_iter(ids) {
        let letter = state.dead.remove(*id..id.saturating_add(1));
        if letter.is_empty() {
            return Err(AdminError::Refused(format!(
                "`{}` has no dead letter {id}; `forebay dead-letters list` shows the ids",
                state.name
            )));
        }
        taken.extend(&letter);
    }
    Ok(taken)
}
