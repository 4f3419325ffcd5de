//! Starting runs in order, and writing what becomes of them.
//!
//! One task writes the ledger, and whatever is asked of it during a sync shares the next. The
//! open runs change only after that sync.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use forebay_core::engine::{Env, ErrorStatus};
use forebay_core::{Backoff, Fault, Timestamp, blocking, wait_until};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::open_runs::{Event, JobKey, OpenRuns};
use super::totals::Cursor;
use super::trigger::MAX_QUEUED_BYTES;
use super::{JobsStatus, Ledger, Setup, reporter};
use crate::flow::Flow;
use crate::run::now_ms;
use crate::task_log::TaskLog;
use crate::{Ending, Origin, Request, Run, RunState, Starter, Task};

/// For running jobs to finish after a stop, and then for each later step of stopping.
const JOB_GRACE: Duration = Duration::from_secs(10);
const STEP_GRACE: Duration = Duration::from_secs(3);
const TIDY_INTERVAL: Duration = Duration::from_secs(3600);
/// No run starts while results of this size wait for their topic.
const MAX_UNREPORTED_BYTES: usize = 64 << 20;

pub struct Runner {
    pub(super) shared: Arc<Shared>,
    pub(super) launching: tokio::sync::Mutex<()>,
    tasks: tokio::sync::Mutex<[JoinSet<()>; 3]>,
}

pub(super) struct Shared {
    pub(super) state: Mutex<State>,
    pub(super) changed: Notify,
    /// Bounded by its senders, each of which waits for its write or for a run.
    writes: mpsc::UnboundedSender<LedgerWrite>,
    no_more_starts: CancellationToken,
    abandon_runs: CancellationToken,
    close_ledger: CancellationToken,
}

pub(super) struct State {
    pub(super) open_runs: OpenRuns,
    pub(super) setup: Arc<Setup>,
    /// The token that cancels each started run, kept until its ending is in the ledger.
    taken: HashMap<String, CancellationToken>,
    busy: HashSet<JobKey>,
    /// Of the runs under way.
    task_logs: HashMap<String, TaskLog>,
    /// A project for each target whose commits wait for its switch.
    pub(super) held_commits: Vec<String>,
    /// Callers of `run_now`.
    watchers: HashMap<String, oneshot::Sender<Run>>,
    /// The errors of the ledger, the failure topic and the success topic.
    pub(super) errors: [Option<ErrorStatus>; 3],
}

struct LedgerWrite {
    events: Vec<Event>,
    done: oneshot::Sender<()>,
}

pub(super) fn new_run_id() -> String {
    hex::encode(Env::system().random::<10>())
}

impl Runner {
    pub fn start(mut ledger: Ledger, setup: Arc<Setup>) -> Arc<Self> {
        let (writes, asked) = mpsc::unbounded_channel();
        let state = State {
            open_runs: std::mem::take(&mut ledger.open_runs),
            setup,
            taken: HashMap::new(),
            busy: HashSet::new(),
            task_logs: HashMap::new(),
            held_commits: Vec::new(),
            watchers: HashMap::new(),
            errors: Default::default(),
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            changed: Notify::new(),
            writes,
            no_more_starts: CancellationToken::new(),
            abandon_runs: CancellationToken::new(),
            close_ledger: CancellationToken::new(),
        });
        let [mut scheduler, mut reporters, mut writer] = [(); 3].map(|()| JoinSet::new());
        scheduler.spawn(shared.clone().schedule());
        reporters.spawn(reporter::run(shared.clone(), RunState::Success));
        reporters.spawn(reporter::run(shared.clone(), RunState::Failed));
        writer.spawn(shared.clone().keep(ledger, asked));
        let tasks = [scheduler, reporters, writer].into();
        Arc::new(Self { shared, launching: Default::default(), tasks })
    }

    /// Runs under way keep the setup that they started with.
    pub fn reconfigure(&self, setup: Arc<Setup>) {
        self.shared.state.lock().setup = setup;
        self.shared.changed.notify_waiters();
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.shared.state.lock().setup.clone()
    }

    /// The tasks so far of a run that is under way.
    pub fn tasks_of(&self, id: &str) -> Vec<Task> {
        let log = self.shared.state.lock().task_logs.get(id).cloned();
        log.map(|it| it.tasks()).unwrap_or_default()
    }

    /// Why a queued run has not started.
    pub fn obstacle_of(&self, id: &str) -> Option<&'static str> {
        let state = self.shared.state.lock();
        let run = state.open_runs.run(id).filter(|run| run.state() == RunState::Queued)?;
        let (setup, is_held) = (&state.setup, state.setup.holds_back(run));
        Some(match () {
            () if is_held && setup.catalog.holds_requests(&run.request.project) => {
                "its project's schedules are switched off"
            }
            () if is_held => "the trigger is switched off",
            () if state.taken.contains_key(id) => return None,
            () if state.busy.contains(&JobKey::of(&run.request)) => {
                "another run of this job is under way"
            }
            () if state.busy.len() >= setup.max_running => {
                "as many jobs run as are allowed at once"
            }
            () if state.open_runs.unreported_bytes >= MAX_UNREPORTED_BYTES => {
                "too many results wait for their topic"
            }
            () => return None,
        })
    }

    pub fn status(&self) -> JobsStatus {
        let state = self.shared.state.lock();
        let mut status = state.open_runs.status(|run| state.setup.holds_back(run));
        status.error = state.errors.iter().flatten().next().cloned();
        for project in &state.held_commits {
            *status.waiting.entry(project.clone()).or_default() += 1;
        }
        status
    }

    /// Queues a run that no switch holds back, and waits for its end. `None` if Forebay stops first.
    pub async fn run_now(&self, request: Request) -> Option<Run> {
        let (run, (watcher, ended)) = (Run::manual(new_run_id(), request), oneshot::channel());
        self.shared.state.lock().watchers.insert(run.id.clone(), watcher);
        self.shared.write(vec![Event::Queued(run.into())]).await.ok()?;
        ended.await.ok()
    }

    /// Queues a run that no switch holds back, and returns its id. One that cannot run is refused
    /// with the reason, and leaves no record.
    pub async fn enqueue(&self, request: Request) -> Result<String, String> {
        let setup = {
            let state = self.shared.state.lock();
            if state.open_runs.queued_bytes > MAX_QUEUED_BYTES {
                return Err("the run queue is full; try again when some runs have ended".into());
            }
            state.setup.clone()
        };
        setup.catalog.resolve(&request)?;
        let id = new_run_id();
        let queued = Event::Queued(Run::manual(id.clone(), request).into());
        self.shared.write(vec![queued]).await.map(|()| id).map_err(|_| "Forebay is stopping".into())
    }

    /// Ends a queued or running run as failed. False if there is no such run.
    pub async fn cancel(&self, id: &str) -> bool {
        let shared = &self.shared;
        {
            let state = &mut *shared.state.lock();
            let Some(run) = state.open_runs.run(id).filter(|run| run.ending.is_none()) else {
                return false;
            };
            match state.taken.get(id) {
                Some(cancel) => cancel.cancel(),
                None => {
                    let why = if run.started_ms.is_some() {
                        UNKNOWN_OUTCOME
                    } else {
                        "cancelled before it started"
                    };
                    drop(shared.write(finish(run, Ending::failure(why), &state.setup)));
                    state.taken.insert(id.to_owned(), CancellationToken::new());
                }
            }
        }
        let has_ended =
            |state: &State| state.open_runs.run(id).is_none_or(|run| run.ending.is_some());
        shared.close_ledger.run_until_cancelled(shared.until(has_ended)).await.is_some()
    }

    /// Starts nothing more, gives running jobs ten seconds, and sends what results it can.
    pub async fn stop(&self) {
        let ([scheduler, reporters, writer], shared) =
            (&mut *self.tasks.lock().await, &self.shared);
        shared.no_more_starts.cancel();
        if timeout(JOB_GRACE, scheduler.join_next()).await.is_err() {
            shared.abandon_runs.cancel();
            let _ = timeout(STEP_GRACE, scheduler.join_next()).await;
        }
        // The last runs' endings may still be on their way to the ledger.
        let _ = timeout(STEP_GRACE, shared.write(Vec::new())).await;
        let is_reported = |state: &State| {
            state.open_runs.unreported_bytes == 0
                || !state.setup.is_triggered
                || state.errors.iter().any(Option::is_some)
        };
        let _ = timeout(STEP_GRACE, shared.until(is_reported)).await;
        reporters.shutdown().await;
        shared.close_ledger.cancel();
        let _ = timeout(STEP_GRACE, writer.join_next()).await;
        shared.state.lock().watchers.clear();
    }
}

const UNKNOWN_OUTCOME: &str = "Forebay ended while this run was under way, so its outcome is unknown. \
    Only an `idempotent` job is run again, and not if it was started by hand";
const STOPPED: &str = "Forebay was stopped before the run finished";

/// The events that end a run. A run with no result to send counts as reported at once.
pub(super) fn finish(run: &Run, ending: Ending, setup: &Setup) -> Vec<Event> {
    let state = RunState::of_outcome(ending.error.is_none());
    let has_topic = !setup.is_triggered || setup.topic(state).is_some();
    let has_result = run.starter() == Starter::Request && has_topic;
    let was_cut = matches!(ending.error.as_deref(), Some(UNKNOWN_OUTCOME | STOPPED));
    let mut events = vec![Event::Finished { id: run.id.clone(), ending }];
    if let Some(Origin::Commit { cursor, through }) = run.origin.clone().filter(|_| !was_cut) {
        events.push(Event::Moved { name: cursor, cursor: Some(Cursor::Landed(through)) });
    }
    if !has_result {
        events.push(Event::Reported { id: run.id.clone() });
    }
    events
}

impl Shared {
    /// Asks for the write now. The answer comes once it is durable and applied.
    pub(super) fn write(&self, events: Vec<Event>) -> oneshot::Receiver<()> {
        let (done, answer) = oneshot::channel();
        let _ = self.writes.send(LedgerWrite { events, done });
        answer
    }

    pub(super) async fn until(&self, holds: impl Fn(&State) -> bool) {
        wait_until(&self.changed, || holds(&self.state.lock())).await;
    }

    pub(super) fn note_trouble(&self, slot: usize, fault: Option<Fault>) {
        let trouble = &mut self.state.lock().errors[slot];
        match fault {
            Some(fault) => {
                if ErrorStatus::note(trouble, &fault, Timestamp::now()) {
                    tracing::warn!("jobs: {fault}");
                }
            }
            None => *trouble = None,
        }
    }

    async fn schedule(self: Arc<Self>) {
        let mut runs = JoinSet::new();
        while !self.no_more_starts.is_cancelled() {
            let changed = self.changed.notified();
            while let Some((run, setup, cancel)) = self.take_next() {
                runs.spawn(self.clone().carry_out(run, setup, cancel));
            }
            tokio::select! {
                () = changed => {}
                Some(_) = runs.join_next() => {}
                () = self.no_more_starts.cancelled() => {}
            }
        }
        runs.join_all().await;
    }

    fn take_next(&self) -> Option<(Run, Arc<Setup>, CancellationToken)> {
        let state = &mut *self.state.lock();
        let has_room = state.busy.len() < state.setup.max_running
            && state.open_runs.unreported_bytes < MAX_UNREPORTED_BYTES;
        // A project's switch holds back new runs, but not one that a crash interrupted.
        let was_cut = |run: &Run| {
            (state.setup.is_triggered || run.origin.is_some() && !state.setup.is_for_command)
                && run.started_ms.is_some()
                && !state.taken.contains_key(&run.id)
        };
        let is_open = |run: &Run| {
            has_room
                && (!state.setup.holds_back(run) || was_cut(run))
                && !state.busy.contains(&JobKey::of(&run.request))
        };
        let run = state.open_runs.next(is_open, |run| !state.taken.contains_key(&run.id))?.clone();
        state.busy.insert(JobKey::of(&run.request));
        let cancel = state.taken.entry(run.id.clone()).or_default().clone();
        Some((run, state.setup.clone(), cancel))
    }

    async fn carry_out(self: Arc<Self>, run: Run, setup: Arc<Setup>, cancel: CancellationToken) {
        if let Some(ending) = self.execute(&run, &setup, &cancel).await {
            // The next run's start is written after this, so it need not wait for the sync.
            drop(self.write(finish(&run, ending, &setup)));
        }
        self.state.lock().busy.remove(&JobKey::of(&run.request));
    }

    /// `None` leaves the run as started, to be run again at the next start.
    async fn execute(
        &self,
        run: &Run,
        setup: &Setup,
        cancel: &CancellationToken,
    ) -> Option<Ending> {
        let resolved = setup.catalog.resolve(&run.request);
        let is_idempotent =
            !run.is_manual && resolved.as_ref().is_ok_and(|it| it.job.is_idempotent);
        let flow = match resolved {
            _ if run.started_ms.is_some() && !is_idempotent => {
                return Some(Ending::failure(UNKNOWN_OUTCOME));
            }
            Ok(resolved) => Flow::new(resolved),
            Err(why) => return Some(Ending::failure(why)),
        };
        self.state.lock().task_logs.insert(run.id.clone(), flow.log.clone());
        self.write(vec![Event::Started { id: run.id.clone(), at_ms: now_ms() }]).await.ok()?;
        let outcome = tokio::select! {
            biased;
            () = cancel.cancelled() => Err("cancelled".to_owned()),
            () = self.abandon_runs.cancelled() => match is_idempotent {
                true => return None,
                false => Err(STOPPED.to_owned()),
            },
            outcome = flow.run() => outcome,
        };
        Some(flow.log.ending(outcome))
    }

    async fn keep(
        self: Arc<Self>,
        mut ledger: Ledger,
        mut asked: mpsc::UnboundedReceiver<LedgerWrite>,
    ) {
        let (mut writes, mut tidy_due) = (Vec::new(), Instant::now());
        loop {
            tokio::select! {
                biased;
                () = sleep_until(tidy_due) => {
                    tidy_due = Instant::now() + TIDY_INTERVAL;
                    self.tidy(&mut ledger, true);
                }
                _ = asked.recv_many(&mut writes, 256) => self.store(&mut ledger, &mut writes).await,
                () = self.close_ledger.cancelled() => return self.tidy(&mut ledger, true),
            }
        }
    }

    async fn store(&self, ledger: &mut Ledger, writes: &mut Vec<LedgerWrite>) {
        let events: Vec<Event> =
            writes.iter_mut().flat_map(|write| write.events.drain(..)).collect();
        let mut backoff = Backoff::default();
        let frame = loop {
            match blocking(|| ledger.append(&events)) {
                Ok(frame) => break frame,
                Err(error) => self.note_trouble(0, Some(Fault::retry(error.to_string()))),
            }
            sleep(backoff.next_wait()).await;
        };
        self.note_trouble(0, None);
        {
            // Under one lock, so that a refused request is never seen as queued.
            let mut state = self.state.lock();
            events.into_iter().for_each(|event| state.apply(event, frame));
        }
        writes.drain(..).for_each(|write| write.done.send(()).unwrap_or(()));
        self.changed.notify_waiters();
        if ledger.has_finished_a_segment() {
            self.tidy(ledger, false);
        }
    }

    fn tidy(&self, ledger: &mut Ledger, seals: bool) {
        let (oldest, kept, keep) = {
            let State { open_runs, setup, .. } = &*self.state.lock();
            let kept = (open_runs.last_mark, open_runs.totals.clone());
            (open_runs.oldest_frame(), kept, setup.keep_history)
        };
        let tidied = blocking(|| {
            if seals {
                ledger.seal()?;
            }
            ledger.tidy(oldest, kept, keep)
        });
        if let Err(error) = tidied {
            tracing::warn!("jobs: cannot expire the history: {error}");
        }
    }
}

impl State {
    fn apply(&mut self, event: Event, frame: u64) {
        let ended = if let Event::Finished { id, .. } = &event { Some(id.clone()) } else { None };
        self.open_runs.apply(event, frame);
        let Some(run) = ended.and_then(|id| self.open_runs.run(&id)) else { return };
        self.taken.remove(&run.id);
        self.task_logs.remove(&run.id);
        if run.state() == RunState::Failed {
            // The reason may quote a command's output, so it stays out of the log.
            tracing::warn!("a run failed; see `forebay job history {}`", run.id);
        }
        if let Some(watcher) = self.watchers.remove(&run.id) {
            drop(watcher.send(run.clone()));
        }
    }
}
