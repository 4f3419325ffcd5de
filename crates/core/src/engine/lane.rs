//! One target's progress through the spool.
//!
//! - A plan keeps its bounds and its mark until it is committed. One that is too large gives way to
//!   a smaller one, if the target has seen none of it.
//! - An exactly-once target commits only a plan whose outcome is on disk. So after any crash the
//!   target holds either the last committed mark or that plan's, and any other is foreign.
//! - The checkpoint after a commit may wait, since recovery can tell what it would say. The spool
//!   is released only by what is saved.

mod commands;
mod reconcile;
mod settle;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forebay_spool::SpoolError;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub(super) use self::commands::Request;
use self::settle::{max_letter_bytes, no_room_for_letters};
use super::dead::{self, Letters};
use super::feed::{Decrypter, SpooledRecords};
use super::letters::LetterLogs;
use super::planner::Planner;
use super::read_ahead::ReadAhead;
use super::shared::{Shared, sleep_until, wait_after, within_grace};
use super::state::{LaneState, Plan};
use super::{ErrorStatus, LanePhase, LaneSpec, LaneStatus, retention};
use crate::batch::{Feed, Frames};
use crate::memory::{OwnTurn, Turn};
use crate::offsets::{BatchOffsets, Scope, Verdicts};
use crate::ranges::RangeSet;
use crate::{
    Backoff, Batch, BatchPolicy, Fault, Guarantee, Mark, Record, Rejection, StageState, Timestamp,
    Writer, blocking,
};

/// How often a busy lane saves. An at-least-once target may get this much again after a crash.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);
const MAX_REPLAY_MESSAGES: u64 = 10_000;
/// After a batch was too large, this many must get through before the next may be twice the size.
const COMMITS_TO_GROW: u32 = 3;

pub(super) struct Lane {
    shared: Arc<Shared>,
    /// Its index among the live lanes.
    index: usize,
    spec: LaneSpec,
    guarantee: Guarantee,
    policy: BatchPolicy,
    state: LaneState,
    /// When the state must be saved, if it differs from what is on disk.
    save_due: Option<Instant>,
    saved_at: Instant,
    planner: Planner,
    /// The commits since the planner's limit last changed.
    commits_at_limit: u32,
    letters: Arc<Mutex<LetterLogs>>,
    /// Whether the next batch is likely to make letters, since the last one did.
    makes_letters: bool,
    /// Whether a stage's base may be on disk that the state no longer names.
    has_stale_base: bool,
    /// A stage with open results gets a batch at the start, since its config may have changed.
    must_run_stages: bool,
    /// The rejections behind the prepared plan's letters, so that retries do not write them again.
    written_rejections: BTreeMap<u64, Rejection>,
    backoff: Backoff,
    started_at: Timestamp,
    refuted_links: Verdicts,
}

impl Lane {
    pub(super) fn new(
        shared: Arc<Shared>,
        index: usize,
        spec: LaneSpec,
        state: LaneState,
        letters: Arc<Mutex<LetterLogs>>,
    ) -> Self {
        let traits = spec.target.traits();
        let mut policy = spec.batch.unwrap_or(traits.default_batch);
        let cap = shared.spec.max_messages.map_or(u64::MAX, |cap| cap as u64);
        (policy.messages, policy.bytes) = (policy.messages.min(cap).max(1), policy.bytes.max(1));
        let decrypter = Decrypter::new(shared.large_frames.clone());
        Self {
            planner: Planner::new(&shared.messages, policy, state.next_seq, decrypter),
            backoff: shared.platform.backoff(),
            started_at: shared.platform.now(),
            refuted_links: Verdicts::default(),
            guarantee: traits.guarantee,
            save_due: None,
            saved_at: Instant::now(),
            written_rejections: BTreeMap::new(),
            commits_at_limit: 0,
            letters,
            makes_letters: !state.dead.is_empty() || !state.set_aside.is_empty(),
            has_stale_base: true,
            must_run_stages: state.open_results() > 0,
            shared,
            index,
            spec,
            policy,
            state,
        }
    }

    pub(super) async fn run(mut self, mut requests: UnboundedReceiver<Request>) {
        while let Some(Request { command, reply }) = self.deliver_until_asked(&mut requests).await {
            // A command is carried out even if its sender has stopped waiting.
            let _ = reply.send(self.execute(&command));
        }
        self.spec.target.close().await;
        self.note_taken();
        if let Err(fault) = self.save_if_changed() {
            let (consumer, lane) = (&self.shared.spec.name, &self.spec.name);
            tracing::warn!(consumer, lane, "the next start has more to recover: {fault}");
        }
    }

    /// Delivers, and tries again after each fault. A batch under way gets time to finish.
    async fn deliver_until(&mut self, stop: &CancellationToken) {
        while !stop.is_cancelled() {
            if let Some(Err(fault)) = within_grace(stop, self.deliver(stop)).await {
                self.pause(&fault);
                let wait = wait_after(&fault, &mut self.backoff);
                stop.run_until_cancelled(tokio::time::sleep(wait)).await;
            }
        }
    }

    /// Delivers through one writer until a fault, a stop, or a batch that has to be planned again.
    async fn deliver(&mut self, stop: &CancellationToken) -> Result<(), Fault> {
        let Some(writer) = stop.run_until_cancelled(self.connect()).await else { return Ok(()) };
        let mut writer = writer?;
        while !stop.is_cancelled() {
            let plan = match self.state.plan.clone() {
                Some(plan) => plan,
                None => {
                    self.resume();
                    let Some(plan) = stop.run_until_cancelled(self.plan()).await else { break };
                    self.state.plan.insert(plan?).clone()
                }
            };
            // Some targets write only as they commit, so the turn lasts until then.
            let (turn, size_bytes) = (OwnTurn::default(), self.largest_frame_bytes(&plan)?);
            let Some(()) = stop.run_until_cancelled(turn.cover(size_bytes)).await else {
                break;
            };
            match self.prepare(&plan, &mut *writer, turn.clone()).await {
                Err(fault) if fault.is_too_large && self.shrink(&plan, &fault) => break,
                prepared => prepared?,
            }
            match writer.commit().await {
                Err(fault) if fault.is_overtaken => break,
                committed => committed?,
            }
            self.note_committed();
            self.backoff.reset();
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    /// Waits until a batch is due, and saves the state meanwhile.
    async fn plan(&mut self) -> Result<Plan, Fault> {
        let shared = self.shared.clone();
        loop {
            let work = shared.work.notified();
            if self.save_due.is_some_and(|due| due <= Instant::now()) {
                self.save()?;
            }
            if !self.state.replay.is_empty() {
                let letters =
                    self.state.replay.head(self.planner.max_messages().min(MAX_REPLAY_MESSAGES));
                return Ok(self.new_plan(self.state.next_seq, letters));
            }
            self.look_ahead()?;
            let now = Instant::now();
            let wake = self.state.wake_at.map(|at| now + at.since(shared.platform.now()));
            let is_urgent = self.planner.is_full() || shared.should_flush();
            let due = match self.planner.oldest.map(|oldest| oldest.due) {
                Some(_) if is_urgent => Some(now),
                None if self.needs_empty_batch() => Some(now),
                due => due,
            };
            let due = due.into_iter().chain(wake).min();
            if due.is_some_and(|due| due <= now) {
                if !self.makes_letters || shared.dead_letter_bytes() < max_letter_bytes(&shared) {
                    return Ok(self.new_plan(self.planner.end_seq(), RangeSet::default()));
                }
                self.pause(&no_room_for_letters(&shared));
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
            tokio::select! {
                biased;
                () = work => {}
                () = sleep_until(due.into_iter().chain(self.save_due).min()) => {}
            }
        }
    }

    fn needs_empty_batch(&self) -> bool {
        let live = self.shared.live.lock();
        self.must_run_stages || live.owes_catch_up(&live.lanes[self.index])
    }

    fn look_ahead(&mut self) -> Result<(), Fault> {
        let extended = self.planner.extend(self.shared.platform.now());
        let oldest = self.planner.oldest.map(|oldest| oldest.received_at);
        self.shared.live.lock().lanes[self.index].status.oldest_pending_at = oldest;
        extended.map_err(|error| self.shared.fault_of(error))
    }

    fn new_plan(&self, next_seq: u64, replay: RangeSet) -> Plan {
        let mark = Mark {
            spool: self.shared.spool,
            lane: self.state.id,
            batch: self.state.last_mark.map_or(1, |last| last.batch + 1),
            next_seq,
            tag: u32::from_le_bytes(self.shared.platform.env.random()),
        };
        let spool_end = self.shared.spool_end_at(next_seq);
        let planned_at = self.shared.platform.now();
        Plan { mark, planned_at, replay, spool_end, prepared: None, is_skipped: false }
    }

    /// How many messages it has.
    fn size_of(&self, plan: &Plan) -> u64 {
        plan.mark.next_seq - self.state.next_seq + plan.replay.len()
    }

    fn largest_frame_bytes(&self, plan: &Plan) -> Result<u64, Fault> {
        if plan.replay.is_empty() {
            return Ok(self.planner.largest_frame_bytes);
        }
        let letters = Letters::new(self.letters.lock().dead_log(), &plan.replay);
        blocking(|| letters.largest_frame_bytes()).map_err(|error| self.shared.fault_of(error))
    }

    /// A commit that was tried may have left a part behind, unless marks tell what the target has.
    fn may_replan(&self, plan: &Plan) -> bool {
        plan.prepared.is_none() || self.spec.target.keeps_marks()
    }

    /// Gives up the plan for one of half its size, if there can be one.
    fn shrink(&mut self, plan: &Plan, fault: &Fault) -> bool {
        if self.is_disk_short() {
            // Kept messages and the reserve exist for this. A failure shows again in the next write.
            let _ = retention::sweep(&self.shared, true);
            let _ = blocking(|| self.shared.vault.free_reserve());
        }
        let half = self.size_of(plan) / 2;
        if half == 0 || !self.may_replan(plan) {
            return false;
        }
        let (consumer, lane) = (&self.shared.spec.name, &self.spec.name);
        tracing::debug!(consumer, lane, "trying a batch of {half}: {fault}");
        self.state.plan = None;
        self.forget_plan();
        self.planner.limit_to(half);
        self.commits_at_limit = 0;
        true
    }

    fn is_disk_short(&self) -> bool {
        blocking(|| self.shared.space()).is_disk_short()
    }

    fn grow(&mut self) {
        let limit = self.planner.max_messages();
        self.commits_at_limit = (self.commits_at_limit + 1) % COMMITS_TO_GROW;
        if limit < self.policy.messages && self.commits_at_limit == 0 {
            self.planner.limit_to(limit.saturating_mul(2).min(self.policy.messages));
        }
    }

    /// Drops what the lane knew of a plan that has ended.
    fn forget_plan(&mut self) {
        self.letters.lock().planned_set_aside = RangeSet::default();
        self.written_rejections.clear();
        self.save_soon();
    }

    fn save_soon(&mut self) {
        self.save_due.get_or_insert(self.saved_at + CHECKPOINT_INTERVAL);
    }

    /// Has the target prepare the batch, and stores what came of it.
    async fn prepare(
        &mut self,
        plan: &Plan,
        writer: &mut dyn Writer,
        turn: Arc<Turn>,
    ) -> Result<(), Fault> {
        // A stage's results depend on the batch's bounds, and must be the same if sent again.
        let may_have_state = !self.state.stages.is_empty() || self.state.last_mark.is_none();
        if self.guarantee == Guarantee::RepeatsWholeBatches
            || (self.guarantee == Guarantee::AtLeastOnce && may_have_state)
        {
            self.save()?;
        }
        let offsets = self.offsets(plan);
        let batch = Batch {
            mark: plan.mark,
            planned_at: plan.planned_at,
            state: self.state.target_state.0.clone(),
            stages: self.stage_states(),
            set_aside_writer: self.letter_writer(plan).set_aside_writer(),
            feed: self.feed(plan, offsets.clone()),
            backlog: plan.backlog(&self.shared, self.planner.records(plan.mark.next_seq)),
            source_quiet_for: plan.source_quiet_for(),
            may_shrink: self.size_of(plan) > 1 && plan.prepared.is_none(),
            preprocessor: self.spec.preprocessor.clone(),
            read_progress: Arc::default(),
            notices: self.shared.notices.lane(self.index).clone(),
            offsets,
            filter: None,
            part_name: String::new(),
            turn,
            commons: self.shared.commons.clone(),
        };
        let outcome = writer.prepare(&batch).await?;
        let prepared = self.settle(plan, &batch, outcome).await?;
        let earlier = self.state.plan.replace(Plan { prepared: Some(prepared), ..plan.clone() });
        if self.guarantee != Guarantee::ExactlyOnce {
            return Ok(());
        }
        if let Err(fault) = self.write_state() {
            // The target may still need the earlier intent, to finish a half-made commit.
            self.state.plan = earlier;
            self.written_rejections.clear();
            // What the batch has staged may have taken the last of the disk.
            return Err(if self.is_disk_short() { fault.too_large() } else { fault });
        }
        // This frees the earlier plan's letters, so no failure from here on may bring it back.
        self.release_unneeded()
    }

    /// A dead letter's offset was covered when it was made, so a replay has none.
    fn offsets(&self, plan: &Plan) -> Option<Arc<BatchOffsets>> {
        let (shared, has_offsets) = (&self.shared, self.shared.live.lock().has_offsets);
        let lane =
            self.spec.shared_as.as_ref().filter(|_| has_offsets && plan.replay.is_empty())?;
        let scope = Scope {
            settings: lane.settings,
            lane: lane.name.clone(),
            spool: shared.spool,
            started_at: self.started_at,
            now: shared.platform.now(),
            again_below_seq: self.state.again_below_seq,
            source: shared.spec.source.clone(),
            refuted: self.refuted_links.clone(),
            notices: shared.notices.lane(self.index).clone(),
        };
        Some(BatchOffsets::new(scope, &self.state.offsets))
    }

    fn feed(&self, plan: &Plan, offsets: Option<Arc<BatchOffsets>>) -> Feed {
        let shared = self.shared.clone();
        let faulty =
            move |read: Result<Vec<Record>, SpoolError>| read.map_err(|it| shared.fault_of(it));
        if plan.replay.is_empty() {
            let mut records =
                SpooledRecords { offsets, ..self.planner.records(plan.mark.next_seq) };
            self.shared.commons.iter().for_each(|it| records.decrypter.share_through(it));
            return Arc::new(move |detail| -> Frames {
                Box::new(
                    ReadAhead::new(SpooledRecords { detail, ..records.clone() })
                        .map(faulty.clone()),
                )
            });
        }
        let letters = Letters::new(self.letters.lock().dead_log(), &plan.replay);
        Arc::new(move |_| {
            let unwrap =
                |letters: Vec<dead::DeadLetter>| letters.into_iter().map(|it| it.record).collect();
            Box::new(letters.clone().map(move |read| read.map(unwrap)).map(faulty.clone()))
        })
    }

    fn stage_states(&self) -> BTreeMap<String, StageState> {
        let (lane, mut states) = (self.state.id, BTreeMap::new());
        for (name, stored) in self.state.stages.clone() {
            let (summary, changes) = (stored.summary.clone(), stored.changes.0.clone());
            let (shared, stage) = (self.shared.clone(), name.clone());
            let read_base = move || {
                let base = blocking(|| stored.read_base(&shared.vault, &stage, lane));
                base.map_err(|error| shared.fault_of(error))
            };
            states.insert(name, StageState { summary, changes, base: Arc::new(read_base) });
        }
        states
    }

    fn note_taken(&mut self) {
        let taken = self.spec.target.reader_status().map_or(0, |reader| reader.taken);
        if taken > self.state.held.taken {
            self.state.held.taken = taken;
            self.save_soon();
        }
    }

    fn note_committed(&mut self) {
        self.note_taken();
        let (shared, wording) = (self.shared.clone(), self.shared.platform.wording);
        let bases = |state: &LaneState| Vec::from_iter(state.stages.values().map(|it| it.base));
        let (kept_before, bases_before) = (self.state.kept(wording), bases(&self.state));
        let was_caught_up = self.state.plan.as_ref().is_some_and(Plan::source_was_caught_up);
        self.state.commit_plan();
        self.forget_plan();
        self.has_stale_base |= bases(&self.state) != bases_before;
        (self.must_run_stages, self.makes_letters) = (false, false);
        self.planner.restart_at(self.state.next_seq);
        self.grow();
        for ((before, ..), (total, noun, command)) in
            kept_before.into_iter().zip(self.state.kept(wording))
        {
            self.makes_letters |= total > before;
            // A line is logged each time the count doubles. It has no reason, which may quote data.
            if total.checked_ilog2() > before.checked_ilog2() {
                let (consumer, lane) = (&shared.spec.name, &self.spec.name);
                tracing::warn!(consumer, lane, "{noun}s: {total}; see `{command} list {consumer}`");
            }
        }
        let end_seq = shared.messages.end_seq();
        let mut live = shared.live.lock();
        let live_lane = &mut live.lanes[self.index];
        if live_lane.status.error.is_some() {
            tracing::info!(consumer = shared.spec.name, lane = self.spec.name, "delivering again");
        }
        live_lane.status = LaneStatus::of(&self.state, end_seq, LanePhase::Running, wording);
        (live_lane.status_end_seq, live_lane.committed_seq) = (end_seq, self.state.next_seq);
        live_lane.held = self.state.held;
        live_lane.waits_for_backlog = self.state.waits_for_backlog() && !was_caught_up;
        drop(live);
        shared.progress.notify_waiters();
    }

    fn save_if_changed(&mut self) -> Result<(), Fault> {
        if self.save_due.is_some() { self.save() } else { Ok(()) }
    }

    fn save(&mut self) -> Result<(), Fault> {
        self.write_state()?;
        self.release_unneeded()
    }

    fn write_state(&self) -> Result<(), Fault> {
        blocking(|| self.state.save(&self.shared.vault)).map_err(|it| self.shared.fault_of(it))
    }

    /// The state must be on disk.
    fn release_unneeded(&mut self) -> Result<(), Fault> {
        let shared = &self.shared;
        blocking(|| {
            shared.live.lock().lanes[self.index].holds_from_seq = self.state.holds_from_seq();
            if self.has_stale_base && !self.state.stages.is_empty() {
                self.state.release_bases(&shared.vault)?;
                self.has_stale_base = false;
            }
            self.letters.lock().release(&self.state, shared.platform.now())
        })
        .map_err(|error| shared.fault_of(error))?;
        (self.save_due, self.saved_at) = (None, Instant::now());
        shared.progress.notify_waiters();
        Ok(())
    }

    fn pause(&mut self, fault: &Fault) {
        // If this fails too, the state is still due, and the fault at hand is the one to show.
        let _ = self.save_if_changed();
        let mut live = self.shared.live.lock();
        let status = &mut live.lanes[self.index].status;
        status.state = LanePhase::Paused;
        if ErrorStatus::note(&mut status.error, fault, self.shared.platform.now()) {
            tracing::warn!(
                consumer = self.shared.spec.name,
                lane = self.spec.name,
                "paused: {fault}"
            );
        }
    }

    /// Clears the error of a lane that is connected and has no plan left to finish.
    fn resume(&self) {
        let status = &mut self.shared.live.lock().lanes[self.index].status;
        (status.state, status.error) = (LanePhase::Running, None);
    }
}
