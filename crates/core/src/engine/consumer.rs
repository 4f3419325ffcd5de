//! A running consumer: its tasks, and the handle that watches and stops them.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use forebay_spool::{Lock, LogOptions, SpoolError};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::lane::{Lane, Request};
use super::notices::{self, ConsumerNotices};
use super::shared::{Live, LiveLane, Shared};
use super::spooler::Spooler;
use super::{
    AckMode, AdminError, ConsumerSpec, ConsumerState, ConsumerStatus, ErrorStatus, LaneCommand,
    LanePhase, LaneStatus, LockedSpool, SourcePhase, SourceStatus, SpoolStatus, intake, retention,
};
use crate::Fault;

const IDLE_AFTER: Duration = Duration::from_secs(5);

/// Dropping it ends its tasks where they stand, as a crash would. [`stop`](Self::stop) is clean.
pub struct Consumer {
    shared: Arc<Shared>,
    intake: JoinSet<()>,
    lanes: JoinSet<()>,
    /// One for each lane of the spec.
    requests: Vec<mpsc::UnboundedSender<Request>>,
    lock: Arc<Lock>,
}

impl Consumer {
    /// Starts its tasks on the current runtime. It blocks on the disk.
    pub fn start(mut spool: LockedSpool, spec: ConsumerSpec) -> Result<Self, SpoolError> {
        let first_name = spool.claim(&spec)?;
        spool.assign_lanes(&spec.lanes)?;
        let LockedSpool { lock, platform, vault, manifest, intake, mut messages, ids, lanes } =
            spool;
        messages.set_options(LogOptions {
            segment_bytes: spec.segment_bytes(),
            busy_segment_bytes: spec.busy_segment_bytes(),
            preallocate: true,
        });
        let end_seq = messages.log().end_seq();
        let live = lanes
            .iter()
            .map(|it| LiveLane::new(&it.state, it.letters.logs(), end_seq, platform.wording));
        let mut live = Live {
            source_phase: SourcePhase::Connecting,
            lanes: live.collect(),
            ..Live::default()
        };
        // A lane that has left the config has no task to find this, and its damage halts no other.
        for (live, lane) in live.lanes.iter_mut().zip(&lanes).skip(spec.lanes.len()) {
            let oldest = lane.state.oldest_pending_at(messages.log());
            live.status.oldest_pending_at = oldest.unwrap_or_default();
        }
        let shared = Arc::new(Shared {
            notices: ConsumerNotices::load(
                &vault,
                &platform,
                &spec,
                lanes.iter().map(|it| &it.state),
            ),
            first_name,
            spec,
            platform,
            vault,
            messages: messages.log().clone(),
            spool: manifest.spool,
            actions: manifest.actions,
            live: Mutex::new(live),
            release_lock: Mutex::default(),
            spool_full: Arc::default(),
            work: Default::default(),
            progress: Default::default(),
            forwarder: Default::default(),
            commons: (lanes.len() > 1).then(Arc::default),
            large_frames: Arc::default(),
            stop_acks: Default::default(),
            stop_intake: Default::default(),
            stop_lanes: Default::default(),
        });
        let lock = Arc::new(lock);
        let spooler = Spooler::recover(shared.clone(), messages, ids, intake, lock.clone())?;
        if !shared.spec.takes_messages {
            shared.live.lock().flush_asked = true;
            shared.stop_intake.cancel();
        }
        let (mut intake, mut tasks) = (JoinSet::new(), JoinSet::new());
        intake.spawn(guarded(&shared, &lock, intake::run(shared.clone(), spooler)));
        tasks.spawn(guarded(&shared, &lock, retention::run(shared.clone())));
        tasks.spawn(guarded(&shared, &lock, notices::run(shared.clone())));
        let mut requests = Vec::new();
        for (index, (spec, lane)) in shared.spec.lanes.iter().zip(lanes).enumerate() {
            let (sender, receiver) = mpsc::unbounded_channel();
            let letters = Arc::new(Mutex::new(lane.letters));
            let lane = Lane::new(shared.clone(), index, spec.clone(), lane.state, letters);
            tasks.spawn(guarded(&shared, &lock, lane.run(receiver)));
            requests.push(sender);
        }
        Ok(Self { shared, intake, lanes: tasks, requests, lock })
    }

    /// Has one lane carry out a command, while the source and the other lanes go on. The future
    /// gives what [`LockedSpool::execute`] would. A lane that has left the config takes none.
    pub fn execute(
        &self,
        lane: &str,
        command: LaneCommand,
    ) -> impl Future<Output = Result<u64, AdminError>> + use<> {
        let (reply, answer) = oneshot::channel();
        if let Some(index) = self.shared.spec.lanes.iter().position(|spec| spec.name == lane) {
            if command.finds_nothing_in(&self.shared.live.lock().lanes[index].status) {
                let _ = reply.send(Ok(0));
            } else {
                // If the lane has stopped, this drops `reply`.
                let _ = self.requests[index].send(Request { command, reply });
            }
        }
        let refusal = format!("`{lane}` is not running; see `forebay status`, and try again");
        async move { answer.await.unwrap_or(Err(AdminError::Refused(refusal))) }
    }

    /// Up to date, and without I/O.
    pub fn status(&self) -> ConsumerStatus {
        let shared = &self.shared;
        let (size_bytes, quiet_for) = (shared.used_bytes(), self.quiet_for());
        let live = shared.live.lock();
        let end_seq = shared.messages.end_seq();
        let (state, is_running) = match live.halted_by {
            Some(_) => (ConsumerState::Halted, false),
            None if shared.stop_lanes.is_cancelled() => (ConsumerState::Stopped, false),
            None => (ConsumerState::Running, true),
        };
        let mut targets: Vec<_> =
            live.lanes.iter().map(|it| status_of(it, end_seq, is_running)).collect();
        for (index, status) in targets.iter_mut().enumerate() {
            status.notices.extend(shared.notices.lane(index).list());
        }
        for ((status, lane), spec) in targets.iter_mut().zip(&live.lanes).zip(&shared.spec.lanes) {
            status.table = spec.target.table_status();
            if let Some(reader) = spec.target.reader_status() {
                let taken = reader.taken.saturating_sub(lane.held.taken).min(status.held);
                status.delivered += taken;
                status.pending -= taken;
                status.held -= taken;
                status.error = reader.error.or(status.error.take());
            } else if status.held > 0 {
                let fault = Fault::halt(format!(
                    "it holds messages that {} has not read; put its earlier target back, or give \
                     them up with `forebay lane skip`",
                    shared.platform.wording.reader
                ));
                status.error.get_or_insert(ErrorStatus::of(&fault, shared.platform.now()));
            }
        }
        let source_phase = match live.source_phase {
            _ if !is_running || live.has_intake_ended => SourcePhase::Stopped,
            SourcePhase::Listening if quiet_for >= Some(IDLE_AFTER) => SourcePhase::Idle,
            phase => phase,
        };
        let is_listening = !(is_running && live.has_intake_ended);
        let (id, actions) = (shared.spool.to_string(), shared.actions.clone());
        ConsumerStatus {
            state,
            error: live.halted_by.clone(),
            received: end_seq + live.duplicates,
            duplicates: live.duplicates,
            source: SourceStatus {
                state: source_phase,
                error: live.source_error.clone().filter(|_| is_listening),
                lag: live.lag,
            },
            spool: SpoolStatus { id, size_bytes, actions, ..SpoolStatus::default() }
                .behind(&targets),
            targets,
            notices: shared.notices.source.list(),
        }
    }

    /// For how long the source has been connected with nothing to give. `None` while it is not
    /// connected, is held back, or has given something that is not in the spool yet, and until
    /// the stages that waited for its backlog have seen its end.
    pub fn quiet_for(&self) -> Option<Duration> {
        let live = self.shared.live.lock();
        let is_owed =
            |lane: &LiveLane| lane.status.state == LanePhase::Running && live.owes_catch_up(lane);
        live.quiet_for().filter(|_| !live.lanes.iter().any(is_owed))
    }

    /// While this is on, lanes deliver part batches without waiting for their TTL.
    pub fn set_flush(&self, flush: bool) {
        self.shared.live.lock().flush_asked = flush || self.shared.stop_intake.is_cancelled();
        self.shared.work.notify_waiters();
    }

    /// Closes the source for good, and has the lanes deliver what they hold without delay.
    pub fn stop_intake(&self) {
        self.set_flush(true);
        self.shared.stop_intake.cancel();
    }

    /// Stops taking messages, acknowledges what is stored, lets batches under way finish, and
    /// unlocks the folder. Each step that waits for a service gets five seconds.
    pub async fn stop(mut self) -> ConsumerStatus {
        if self.shared.spec.ack == AckMode::Delivered {
            // What is not delivered now will come from the broker a second time.
            self.set_flush(true);
        }
        self.shared.stop_intake.cancel();
        self.shared.stop_acks.cancel();
        while self.intake.join_next().await.is_some() {}
        self.shared.stop_lanes.cancel();
        while self.lanes.join_next().await.is_some() {}
        if let Some((_, target)) = &self.shared.spec.dead_letters_to {
            self.shared.forwarder.close(&**target).await;
        }
        if self.status().state != ConsumerState::Halted
            && let Err(error) = retention::sweep(&self.shared, true)
        {
            tracing::warn!(consumer = self.shared.spec.name, "cannot free the spool: {error}");
        }
        if let Err(error) = notices::save(&self.shared) {
            tracing::warn!(consumer = self.shared.spec.name, "cannot keep the notices: {error}");
        }
        let status = self.status();
        drop(self.lock);
        status
    }
}

fn status_of(lane: &LiveLane, end_seq: u64, is_running: bool) -> LaneStatus {
    let mut status = lane.status.clone();
    if !lane.is_removed() {
        status.accepted += end_seq - lane.status_end_seq;
        status.pending += end_seq - lane.status_end_seq;
        status.state = if is_running { status.state } else { LanePhase::Stopped };
    }
    status
}

/// Keeps the folder locked while the task lives, and turns a bug into a halt that status shows.
fn guarded<F>(shared: &Arc<Shared>, lock: &Arc<Lock>, task: F) -> impl Future<Output = ()> + use<F>
where
    F: Future<Output = ()>,
{
    let (shared, lock) = (shared.clone(), lock.clone());
    async move {
        if AssertUnwindSafe(task).catch_unwind().await.is_err() {
            let message = "an internal error stopped it; the spool is intact. Please report it";
            shared.halt(&Fault::halt(message));
        }
        drop(lock);
    }
}
