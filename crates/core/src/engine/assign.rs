//! Matching the config's targets with the stored lanes.
//!
//! A target takes the lane of its name, or else of its address. If then exactly one target and one
//! lane with a backlog are left, that is an edit of both, and they belong together. A lane that is
//! left over is kept while it has a backlog, dead letters, open results or set-aside rows.

use forebay_spool::SpoolError;

use super::locked::OpenLane;
use super::snapshot::StoredLane;
use super::state::{self, LaneEntry, LaneState, MANIFEST};
use super::status::explain_removed;
use super::{LanePhase, LaneStatus};
use super::{LaneSpec, LockedSpool};
use crate::LaneId;
use crate::redact::{is_same_webhook, outline_of_webhook};

impl LockedSpool {
    /// Gives each target a lane, and puts those lanes first, in the targets' order. A consumer
    /// does this as it starts; a command does it to work on a target that has not run yet.
    pub fn assign_lanes(&mut self, targets: &[LaneSpec]) -> Result<(), SpoolError> {
        self.remove_unlisted()?;
        let (start_seq, end_seq) = (self.messages.log().start_seq(), self.messages.log().end_seq());
        // Messages that no lane has ever seen belong to the first ones.
        let first_seq = if self.lanes.is_empty() { start_seq } else { end_seq };
        let mut left = std::mem::take(&mut self.lanes);
        let paired = pair_up(targets, &mut left, |OpenLane { state, .. }| Candidate {
            name: &state.name,
            address: &state.address,
            is_busy: state.removed_at_seq.is_none()
                && (state.has_backlog(end_seq) || state.open_results() > 0),
        });
        for (target, lane) in targets.iter().zip(paired) {
            let is_replaced =
                |it: &&OpenLane| it.state.name != target.name && it.state.address != target.address;
            if let Some(old) = lane.as_ref().filter(is_replaced) {
                tracing::info!(
                    "the backlog of `{}` goes to the target that replaces it",
                    old.state.name
                );
            }
            let lane = match lane {
                Some(lane) => self.updated(lane, |state| state.follow(target, end_seq))?,
                None => self.new_lane(target, first_seq)?,
            };
            self.lanes.push(lane);
        }
        let remove = |state: &mut LaneState| state.removed_at_seq = Some(state.end_seq(end_seq));
        for lane in left {
            if lane.state.has_leftovers(end_seq) {
                tracing::warn!(
                    lane = lane.state.name,
                    "{}",
                    explain_removed(self.platform.wording)
                );
                self.lanes.push(self.updated(lane, remove)?);
            }
        }
        self.save_manifest()
    }

    fn updated(
        &self,
        mut lane: OpenLane,
        change: impl FnOnce(&mut LaneState),
    ) -> Result<OpenLane, SpoolError> {
        let before = lane.state.clone();
        change(&mut lane.state);
        if lane.state != before {
            lane.state.save(&self.vault)?;
        }
        Ok(lane)
    }

    fn new_lane(&self, target: &LaneSpec, first_seq: u64) -> Result<OpenLane, SpoolError> {
        let id = LaneId(u32::from_le_bytes(self.platform.env.random()));
        let state = LaneState::new(id, &target.name, &target.address, first_seq);
        state.save(&self.vault)?;
        OpenLane::recover(StoredLane::open(&self.vault, state)?)
    }

    /// Lists the lanes, and then removes the files of any others.
    fn save_manifest(&mut self) -> Result<(), SpoolError> {
        let entry =
            |lane: &OpenLane| LaneEntry { id: lane.state.id, name: lane.state.name.clone() };
        let entries: Vec<_> = self.lanes.iter().map(entry).collect();
        if entries != self.manifest.lanes {
            self.manifest.lanes = entries;
            state::save(&self.vault, MANIFEST, &self.manifest)?;
        }
        self.remove_unlisted()
    }

    /// The removal must be durable before a lane is made again. Repair rebuilds a damaged manifest
    /// from the files it finds, and would list a lane that nobody reads, which holds the spool.
    fn remove_unlisted(&self) -> Result<(), SpoolError> {
        let is_listed = |id| self.manifest.lanes.iter().any(|lane| lane.id == id);
        let mut names = self.vault.names()?;
        names.retain(|name| state::lane_of(name).is_some_and(|id| !is_listed(id)));
        names.iter().try_for_each(|name| self.vault.remove(name))?;
        if names.is_empty() { Ok(()) } else { self.vault.settle() }
    }
}

/// A stored lane, as far as pairing it with a target goes.
struct Candidate<'a> {
    name: &'a str,
    address: &'a str,
    /// Whether it would leave a backlog or open results behind.
    is_busy: bool,
}

/// Takes each target's lane out of `left`.
fn pair_up<L>(
    targets: &[LaneSpec],
    left: &mut Vec<L>,
    view: impl Fn(&L) -> Candidate<'_>,
) -> Vec<Option<L>> {
    let mut paired: Vec<Option<L>> = targets.iter().map(|_| None).collect();
    let rules: [fn(&LaneSpec, &Candidate) -> bool; 3] = [
        |target, lane| target.name == lane.name,
        |target, lane| target.address == lane.address,
        |target, lane| is_same_webhook(&target.address, lane.address),
    ];
    for matches in rules {
        for (target, slot) in targets.iter().zip(&mut paired).filter(|(_, slot)| slot.is_none()) {
            *slot = left.iter().position(|it| matches(target, &view(it))).map(|at| left.remove(at));
        }
    }
    let mut unpaired: Vec<_> = paired.iter_mut().filter(|slot| slot.is_none()).collect();
    let busy: Vec<usize> = (0..left.len()).filter(|at| view(&left[*at]).is_busy).collect();
    if let ([slot], [at]) = (&mut unpaired[..], &busy[..]) {
        **slot = Some(left.remove(*at));
    }
    paired
}

/// The lanes that would have no target among these. `has_results` says which have open results.
pub fn unpaired_lanes<S>(
    targets: &[LaneSpec],
    mut lanes: Vec<LaneStatus<S>>,
    has_results: impl Fn(&S) -> bool,
) -> Vec<LaneStatus<S>> {
    pair_up(targets, &mut lanes, |lane| Candidate {
        name: &lane.name,
        address: &lane.address,
        is_busy: lane.state != LanePhase::Removed
            && (lane.pending > 0 || has_results(&lane.stages)),
    });
    lanes
}

impl LaneState {
    /// A lane may be stored under a whole URL, whose path can be a key.
    pub(super) fn hide_webhook_path(&mut self) {
        let Some(outline) = outline_of_webhook(&self.address, true) else { return };
        if self.name == self.address {
            self.name.clone_from(&outline);
        }
        self.address = outline;
    }

    fn has_backlog(&self, spool_end_seq: u64) -> bool {
        self.next_seq < self.end_seq(spool_end_seq) || !self.replay.is_empty() || self.untaken() > 0
    }

    /// Whether removing it would lose anything.
    pub(super) fn has_leftovers(&self, spool_end_seq: u64) -> bool {
        let has_letters = !self.dead.is_empty() || !self.set_aside.is_empty();
        self.has_backlog(spool_end_seq) || has_letters || self.open_results() > 0
    }

    fn follow(&mut self, target: &LaneSpec, end_seq: u64) {
        if self.holds_from_seq().is_none() {
            // While it was out of the config it kept nothing, so it goes on with what comes now.
            self.first_seq += end_seq - self.next_seq;
            self.next_seq = end_seq;
            self.abandon_plan();
        }
        if self.address != target.address {
            (self.confirmed, self.gap) = (None, None);
            self.offsets.forget_carried();
            if let Some(prepared) = self.plan.as_mut().and_then(|plan| plan.prepared.as_mut()) {
                (prepared.intent, prepared.offsets) = (None, None);
            }
        }
        self.held.is_stranded = self.untaken() > 0 && target.target.reader_status().is_none();
        self.removed_at_seq = None;
        self.name.clone_from(&target.name);
        self.address.clone_from(&target.address);
    }
}
