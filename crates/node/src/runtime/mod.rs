//! The consumers of one `forebay run`, and the requests that change them.
//!
//! Requests are carried out one at a time. One that restarts a consumer reads the config first,
//! so an invalid edit fails the request and leaves the old settings in force.

mod drain;
mod idle;
mod jobs;
mod operation;
mod reload;
mod rename;
mod repeats;
mod request;
mod reread;
mod takeover;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use forebay_core::engine::{AdminError, Consumer, ConsumerState, LanePhase, SourcePhase};
use forebay_core::{Notice, Notices, blocking};
use forebay_jobs::{JobsStatus, RunIndex, Runner};
use forebay_rows::{ConsumerStatus, LaneStatus};
use forebay_spark::SparkLane;
use futures::future::join_all;
use indexmap::IndexMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::jobs::JobCall;
pub use self::operation::{Operation, Outcome, Selection};
pub use self::reload::{Changes, Turn};
pub use self::request::{Request, is_live, progress_of, require_fitting_key, status};
use self::takeover::FirstNames;
use crate::catalog::inbox::Inbox;
use crate::config::{Config, ConsumerConfig};
use crate::data::DataFolder;
use crate::plan::ConsumerPlan;
use crate::{Failure, data, plan};

const LONGEST_INBOX_OPENING: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Status {
    pub consumers: IndexMap<String, ConsumerStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jobs: Option<JobsStatus>,
    /// Those that are about no consumer in the config.
    #[serde(default)]
    pub notices: Vec<Notice>,
}

pub struct Node {
    pub config_path: PathBuf,
    pub folder: DataFolder,
    /// The consumers that `run` was given, if any. A reload starts no other.
    only: Vec<String>,
    /// Of the `[server]` that is in force.
    server_fingerprint: u64,
    pub notices: Notices,
    slots: Mutex<IndexMap<String, Slot>>,
    runner: Mutex<Option<Arc<Runner>>>,
    run_index: Mutex<RunIndex>,
    keeps_schedules: AtomicBool,
    turn: tokio::sync::Mutex<()>,
    is_ready: AtomicBool,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct Slot {
    /// Whether it is meant to run. This stays true if it could not start.
    is_wanted: bool,
    /// It is marked as stopped, and runs without its source.
    is_draining: bool,
    running: Option<Consumer>,
    /// What status shows while it does not run.
    at_rest: ConsumerStatus,
    plan: Option<ConsumerPlan>,
}

impl Node {
    /// The caller holds the data folder's lock for as long as the node lives.
    pub fn new(config: &Config, plans: Vec<ConsumerPlan>, only: &[String]) -> Arc<Self> {
        let folder = config.folder.clone();
        let mut slots: IndexMap<String, Slot> = IndexMap::new();
        for name in &config.consumer_names {
            let plan = plans.iter().find(|it| it.config.name == *name).cloned();
            let at_rest = status_at_rest(&folder, name, plan.as_ref().map(|it| &it.config));
            slots.insert(name.clone(), Slot { at_rest, plan, ..Slot::default() });
        }
        Arc::new(Self {
            config_path: config.document.path.clone(),
            folder,
            only: only.to_vec(),
            server_fingerprint: config.server_fingerprint(),
            notices: Notices::default(),
            slots: Mutex::new(slots),
            runner: Mutex::default(),
            run_index: Mutex::default(),
            keeps_schedules: AtomicBool::new(false),
            turn: Default::default(),
            is_ready: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        })
    }

    /// Starts these consumers side by side. It fails only if there are some and none can start.
    pub async fn open(&self, names: &[String]) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
        let plans: Vec<ConsumerPlan> = {
            let slots = self.slots.lock();
            names.iter().filter_map(|name| slots.get(name)?.plan.clone()).collect()
        };
        let count = plans.len();
        let failures = self.start_all(plans).await;
        if !failures.is_empty() && failures.len() == count {
            return Err(Failure::runtime(failures.join("\n")));
        }
        failures.iter().for_each(|failure| tracing::error!("{failure}"));
        self.is_ready.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Stops every consumer cleanly, and refuses to start one afterwards. They first deliver what
    /// they hold, for up to `limit`.
    pub async fn close(&self, limit: Duration) {
        self.is_ready.store(false, Ordering::Relaxed);
        self.is_closed.store(true, Ordering::Relaxed);
        let _turn = self.turn.lock().await;
        if !limit.is_zero() {
            self.deliver_the_rest(limit).await;
        }
        let names: Vec<String> = self.slots.lock().keys().cloned().collect();
        join_all(names.iter().map(|name| self.stop(name))).await;
        if let Some(runner) = self.runner() {
            runner.stop().await;
        }
    }

    /// Reads the settings that a consumer last started with, if it could be planned.
    pub fn with_plan<T>(&self, name: &str, read: impl FnOnce(&ConsumerPlan) -> T) -> Option<T> {
        self.slots.lock().get(name)?.plan.as_ref().map(read)
    }

    pub fn status_of(&self, name: &str) -> Option<ConsumerStatus> {
        self.slots.lock().get(name).map(Slot::status)
    }

    /// Whether it delivers what it holds, and takes no more.
    pub fn is_draining(&self, name: &str) -> bool {
        self.slots.lock().get(name).is_some_and(|slot| slot.is_draining && slot.running.is_some())
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    pub fn status(&self) -> Status {
        let slots = self.slots.lock();
        let consumers = slots.iter().map(|(name, it)| (name.clone(), it.status())).collect();
        Status { consumers, jobs: self.jobs_status(), notices: self.notices.list() }
    }

    pub fn inbox(&self, name: &str) -> Option<Arc<Inbox>> {
        let slots = self.slots.lock();
        let inboxes = slots.values().filter_map(|slot| {
            let inbox = slot.plan.as_ref()?.inbox().filter(|inbox| inbox.name == name)?;
            Some((slot.running.is_some(), inbox))
        });
        inboxes.max_by_key(|(is_running, _)| *is_running).map(|(_, inbox)| inbox)
    }

    pub fn spark_lane(&self, consumer: &str, name: &str) -> Option<SparkLane> {
        self.with_plan(consumer, |plan| plan.spark_lanes().find(|it| it.name == name).cloned())?
    }

    fn with_slot<T>(&self, name: &str, work: impl FnOnce(&mut Slot) -> T) -> T {
        work(self.slots.lock().entry(name.to_owned()).or_default())
    }

    /// Starts them side by side, and returns why any could not start.
    async fn start_all(&self, plans: Vec<ConsumerPlan>) -> Vec<String> {
        let taken = FirstNames::default();
        let started = join_all(plans.into_iter().map(|plan| self.start(plan, taken.clone()))).await;
        self.note_stranded();
        started.into_iter().filter_map(Result::err).map(|failure| failure.to_string()).collect()
    }

    async fn start(&self, plan: ConsumerPlan, taken: FirstNames) -> Result<(), Failure> {
        let (name, folder, mut spec) = (plan.config.name.clone(), self.folder.clone(), plan.spec());
        let (has_inbox, followed) = (plan.inbox().is_some(), self.follow_rename(&plan).await);
        spec.takes_messages = !self.with_slot(&name, |slot| slot.is_draining);
        if followed.is_ok() && folder.is_stopped(&name) && spec.takes_messages {
            self.with_slot(&name, |slot| slot.plan = Some(plan));
            self.rest(&name, false);
            return Ok(());
        }
        let attached = match plan.jobs.clone().zip(plan.run_queue()) {
            Some((setup, queue)) => self.set_up_jobs(setup).map(|runner| queue.attach(&runner)),
            None => Ok(()),
        };
        self.with_slot(&name, |slot| (slot.is_wanted, slot.plan) = (true, Some(plan)));
        // On a thread of its own, so that a signal need not wait for a long recovery.
        let start = move || {
            attached.and(followed)?;
            let spec = folder.with_free_first_name(spec, &taken);
            Ok(Consumer::start(folder.open_spool(&spec.name)?, spec)?)
        };
        let started = tokio::task::spawn_blocking(start).await.map_err(Failure::runtime);
        match started.flatten() {
            Ok(consumer) => self.with_slot(&name, |slot| slot.running = Some(consumer)),
            Err(failure) => {
                self.with_slot(&name, |slot| data::mark_halted(&mut slot.at_rest, &failure));
                return Err(Failure::runtime(format!("`{name}` is halted: {failure}")));
            }
        }
        // A post that follows `start`, or a good answer from /readyz, must find the inbox open.
        let began = Instant::now();
        while has_inbox
            && began.elapsed() < LONGEST_INBOX_OPENING
            && self.with_slot(&name, |slot| slot.status().source.state == SourcePhase::Connecting)
        {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    async fn stop(&self, name: &str) {
        let running = self.with_slot(name, |slot| {
            slot.at_rest = slot.status();
            slot.running.take()
        });
        if let Some(consumer) = running {
            let at_rest = consumer.stop().await.with_stages_as();
            self.with_slot(name, |slot| slot.at_rest = at_rest);
        }
    }

    /// The consumer as the config file has it now.
    fn replan(&self, name: &str) -> Result<ConsumerPlan, Failure> {
        let config = Config::load(&self.config_path)?;
        request::require_enabled(&config, name)?;
        plan::consumer(&config, name)
    }

    async fn restart(&self, name: &str) -> Result<(), Failure> {
        let plan = self.replan(name)?;
        self.follow_run_jobs(&plan)?;
        self.follow_rename(&plan).await?;
        blocking(|| self.folder.set_stopped(name, false))?;
        self.with_slot(name, |slot| slot.is_draining = false);
        self.stop(name).await;
        self.start(plan, FirstNames::default()).await
    }

    async fn stop_for_good(&self, name: &str) -> Result<(), Failure> {
        if !self.slots.lock().contains_key(name) {
            Config::load(&self.config_path)?.require_consumer(name)?;
        }
        blocking(|| self.folder.set_stopped(name, true))?;
        self.stop(name).await;
        self.with_slot(name, |slot| slot.is_draining = false);
        self.rest(name, false);
        Ok(())
    }

    async fn operate(&self, name: &str, operation: &Operation) -> Result<Outcome, Failure> {
        let is_wanted = self.slots.lock().get(name).is_some_and(|slot| slot.is_wanted);
        let plan = (is_wanted || operation.needs_lanes()).then(|| self.replan(name)).transpose()?;
        let answers = plan.as_ref().and_then(|it| self.slots.lock().get(name)?.send(operation, it));
        if let Some(answers) = answers {
            let count = join_all(answers).await.into_iter().sum::<Result<u64, _>>()?;
            return Ok(operation.report(name, count));
        }
        let has_slot = self.slots.lock().contains_key(name);
        self.stop(name).await;
        let outcome = blocking(|| operation.apply(&self.folder, name, plan.as_ref()));
        self.rest(name, is_wanted);
        if !has_slot {
            self.slots.lock().shift_remove(name);
            self.note_stranded();
        }
        if let Some(plan) = plan.filter(|_| is_wanted)
            && let Err(failure) = self.start(plan, FirstNames::default()).await
        {
            tracing::error!("{failure}");
        }
        outcome
    }

    fn rest(&self, name: &str, is_wanted: bool) {
        let config = self.with_slot(name, |slot| slot.plan.as_ref().map(|it| it.config.clone()));
        let at_rest = blocking(|| status_at_rest(&self.folder, name, config.as_ref()));
        self.with_slot(name, |slot| (slot.at_rest, slot.is_wanted) = (at_rest, is_wanted));
    }
}

/// The stored status of a consumer, with the config's targets that are new to it.
fn status_at_rest(
    folder: &DataFolder,
    name: &str,
    config: Option<&ConsumerConfig>,
) -> ConsumerStatus {
    let mut status = folder.stored_status(name);
    for lane in config.iter().flat_map(|config| &config.lanes) {
        let address = &lane.address.shown;
        let is_stored =
            status.targets.iter().any(|it| it.name == lane.name || it.address == *address);
        if !is_stored && status.error.is_none() {
            status.targets.push(LaneStatus::unstarted(&lane.name, address));
        }
    }
    status
}

impl Slot {
    fn status(&self) -> ConsumerStatus {
        match &self.running {
            Some(consumer) => consumer.status().with_stages_as(),
            None => self.at_rest.clone(),
        }
    }

    /// Sends the operation to the running lanes, and returns their answers. `None` if the consumer
    /// has to be stopped for it, or started again with `plan`, its config as it is now.
    fn send(
        &self,
        operation: &Operation,
        plan: &ConsumerPlan,
    ) -> Option<Vec<impl Future<Output = Result<u64, AdminError>> + use<>>> {
        // Only a stopped source keeps the backlog as it was counted.
        let consumer = self
            .running
            .as_ref()
            .filter(|_| !matches!(operation, Operation::SkipExactly { .. }))?;
        let status = consumer.status();
        // The trigger's projects are in no fingerprint, and a restart reads them again.
        let is_unchanged =
            self.plan.as_ref()?.fingerprint == plan.fingerprint && plan.jobs.is_none();
        let (command, lanes) =
            operation.for_lanes(status.targets.iter().map(|it| it.name.clone()).collect())?;
        let runs = |name: &String| {
            status.targets.iter().any(|it| it.name == *name && it.state != LanePhase::Removed)
        };
        if !is_unchanged || status.state != ConsumerState::Running || !lanes.iter().all(runs) {
            return None;
        }
        Some(lanes.iter().map(|lane| consumer.execute(lane, command.clone())).collect())
    }
}
