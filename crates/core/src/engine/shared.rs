//! What a running consumer's tasks share: their gauges, and signals that these have changed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use forebay_spool::{Log, SpoolError, Vault};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::feed::LargeFrames;
use super::forward::Forwarder;
use super::notices::ConsumerNotices;
use super::state::{Action, Held, LaneState};
use super::{ConsumerSpec, ErrorStatus, LanePhase, LaneStatus, Platform, SourcePhase, Wording};
use crate::{Backoff, Commons, Fault, FaultKind, SpoolId};

/// How long work that is under way may go on after a stop.
pub(super) const STOP_GRACE: Duration = Duration::from_secs(5);

pub(super) struct Shared {
    pub(super) spec: ConsumerSpec,
    pub(super) platform: Platform,
    pub(super) vault: Vault,
    pub(super) messages: Log,
    pub(super) spool: SpoolId,
    pub(super) actions: Vec<Action>,
    /// The name under which the consumer first ran.
    pub(super) first_name: String,
    pub(super) notices: ConsumerNotices,
    pub(super) live: Mutex<Live>,
    /// Held while messages are released, and while a lane moves back to earlier ones.
    pub(super) release_lock: Mutex<()>,
    pub(super) spool_full: Arc<AtomicBool>,
    /// Lanes have something new to look at.
    pub(super) work: Notify,
    /// A lane has moved, or space may be free.
    pub(super) progress: Notify,
    pub(super) forwarder: Forwarder,
    /// `None` with one lane.
    pub(super) commons: Option<Arc<Commons>>,
    pub(super) large_frames: Arc<LargeFrames>,
    /// After `stop_intake`: the lanes get no more time to deliver what is not acknowledged.
    pub(super) stop_acks: CancellationToken,
    pub(super) stop_intake: CancellationToken,
    pub(super) stop_lanes: CancellationToken,
}

#[derive(Default)]
pub(super) struct Live {
    pub(super) duplicates: u64,
    pub(super) intake_saved_seq: u64,
    pub(super) source_phase: SourcePhase,
    pub(super) source_error: Option<ErrorStatus>,
    /// Since when the source has been connected with nothing to give.
    pub(super) quiet_since: Option<Instant>,
    /// Set by the current receiver while it knows that more messages are on their way.
    pub(super) more_coming: Arc<AtomicBool>,
    /// Deliveries that the spooler has not finished with.
    pub(super) unspooled: usize,
    /// Where the spool ended when the source said that it had no backlog, unless it has one again.
    pub(super) caught_up_seq: Option<u64>,
    pub(super) source_is_behind: bool,
    pub(super) lag: Option<u64>,
    /// Whether any frame has had [offsets](crate::Offset).
    pub(super) has_offsets: bool,
    /// Whether the source is closed for good, and all that it gave is stored.
    pub(super) has_intake_ended: bool,
    pub(super) flush_asked: bool,
    /// Intake cannot go on until lanes deliver what they have.
    pub(super) intake_waits_for_lanes: bool,
    pub(super) halted_by: Option<ErrorStatus>,
    pub(super) lanes: Vec<LiveLane>,
}

impl Live {
    /// For how long the source has been connected with nothing to give.
    pub(super) fn quiet_for(&self) -> Option<Duration> {
        let is_waiting = self.unspooled == 0 && !self.intake_waits_for_lanes;
        let is_waiting = is_waiting && !self.more_coming.load(Ordering::Relaxed);
        self.quiet_since.filter(|_| is_waiting).map(|since| since.elapsed())
    }

    /// Counts the source's quiet from now, if it is connected.
    pub(super) fn restart_quiet(&mut self) {
        self.quiet_since = self.quiet_since.map(|_| Instant::now());
    }

    /// Whether the lane needs one more batch, even an empty one, to learn that the backlog is over.
    pub(super) fn owes_catch_up(&self, lane: &LiveLane) -> bool {
        lane.waits_for_backlog && self.caught_up_seq == Some(lane.committed_seq)
    }
}

pub(super) struct LiveLane {
    /// The counts as they were when the spool ended at `status_end_seq`.
    pub(super) status: LaneStatus,
    pub(super) status_end_seq: u64,
    /// What `status` knows of the target's reader.
    pub(super) held: Held,
    /// Messages below this are at the target.
    pub(super) committed_seq: u64,
    /// The oldest message that its saved state needs.
    pub(super) holds_from_seq: Option<u64>,
    /// The oldest message that its target has lost, which a rewind would need.
    pub(super) wants_from_seq: Option<u64>,
    pub(super) letter_logs: [Log; 2],
    /// One of its stages waits for the source's backlog, and no batch has shown it the end yet.
    pub(super) waits_for_backlog: bool,
}

impl LiveLane {
    pub(super) fn new(
        state: &LaneState,
        letter_logs: [Log; 2],
        end_seq: u64,
        wording: &Wording,
    ) -> Self {
        Self {
            status: LaneStatus::of(state, end_seq, LanePhase::Running, wording),
            status_end_seq: end_seq,
            held: state.held,
            committed_seq: state.next_seq,
            holds_from_seq: state.holds_from_seq(),
            wants_from_seq: state.gap.as_ref().map(|gap| gap.seqs.start),
            letter_logs,
            waits_for_backlog: state.waits_for_backlog(),
        }
    }

    pub(super) fn is_removed(&self) -> bool {
        self.status.state == LanePhase::Removed
    }
}

impl Shared {
    /// What counts against the quota.
    pub(super) fn used_bytes(&self) -> u64 {
        self.messages.size_bytes() + self.dead_letter_bytes()
    }

    pub(super) fn dead_letter_bytes(&self) -> u64 {
        self.live.lock().lanes.iter().flat_map(|lane| &lane.letter_logs).map(Log::size_bytes).sum()
    }

    pub(super) fn is_spool_full(&self) -> bool {
        self.spool_full.load(Ordering::Relaxed)
    }

    pub(super) fn set_spool_full(&self, is_full: bool) {
        if self.spool_full.swap(is_full, Ordering::Relaxed) != is_full {
            self.work.notify_waiters();
            self.progress.notify_waiters();
        }
    }

    /// Whether lanes should deliver part batches now.
    pub(super) fn should_flush(&self) -> bool {
        let live = self.live.lock();
        live.flush_asked || live.intake_waits_for_lanes || self.is_spool_full()
    }

    /// The lane that holds the oldest message in the spool, if any holds one. Of several, one that
    /// is stuck: a healthy lane may hold the same message while its batch fills.
    pub(super) fn slowest_lane(&self) -> Option<String> {
        let (end_seq, live) = (self.messages.end_seq(), self.live.lock());
        let held = live.lanes.iter().filter_map(|it| Some((it.holds_from_seq?, &it.status)));
        let oldest = held.min_by_key(|(seq, lane)| (*seq, !lane.is_stuck(), &lane.name));
        oldest.filter(|(seq, _)| *seq < end_seq).map(|(_, lane)| lane.name.clone())
    }

    /// Damage halts the whole consumer, since going on could hide a loss. Other errors may pass.
    pub(super) fn fault_of(&self, error: SpoolError) -> Fault {
        if matches!(error, SpoolError::Io { .. }) && !error.is_not_found() {
            return Fault::retry(error.to_string());
        }
        let fault = Fault::halt(error.to_string());
        self.halt(&fault);
        fault
    }

    pub(super) fn halt(&self, fault: &Fault) {
        let error = ErrorStatus::of(fault, self.platform.now());
        tracing::error!(consumer = self.spec.name, "halted: {}", error.message);
        self.live.lock().halted_by.get_or_insert(error);
        self.stop_intake.cancel();
        self.stop_acks.cancel();
        self.stop_lanes.cancel();
    }
}

/// The wait before the next attempt. A fault that needs a person waits at least a second.
pub(super) fn wait_after(fault: &Fault, backoff: &mut Backoff) -> Duration {
    let least = if fault.kind == FaultKind::Halt { Duration::from_secs(1) } else { Duration::ZERO };
    let asked = fault.retry_after.unwrap_or_default().min(Duration::from_secs(3600));
    backoff.next_wait().max(least).max(asked)
}

/// Sleeps for ever when there is no deadline.
pub(super) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// Runs `work` unless `token` is cancelled, or for up to [`STOP_GRACE`] after it is.
pub(super) async fn within_grace<T>(
    token: &CancellationToken,
    work: impl Future<Output = T>,
) -> Option<T> {
    let expired = async {
        token.cancelled().await;
        tokio::time::sleep(STOP_GRACE).await;
    };
    tokio::select! {
        biased;
        done = work => Some(done),
        () = expired => None,
    }
}
