//! The node's run queue. It opens with the trigger, a schedule, a `run_job` or the first `job`
//! command, and outlives a restart of the trigger, so that reloading the jobs cuts no run.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_core::{blocking, engine::SpoolError, units::counted};
use forebay_jobs::{
    History, JobsStatus, Landed, LaneJob, Ledger, Project, Request, Run, RunIndex, RunQuery,
    Runner, Setup, Starter,
};
use serde::{Deserialize, Serialize};

use super::Node;
use crate::Failure;
use crate::config::{Config, TRIGGER};
use crate::data::DataFolder;
use crate::plan::{ConsumerPlan, jobs};
use crate::report::run::RunProgress;

const LAUNCH_EVERY: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
pub enum JobCall {
    Run(Request),
    Cancel(String),
}

impl JobCall {
    pub(super) async fn ask(self, runner: &Runner) -> Result<Option<Run>, Failure> {
        match self {
            Self::Run(request) => runner.run_now(request).await.map(Some).ok_or_else(ended),
            Self::Cancel(id) if runner.cancel(&id).await => Ok(None),
            Self::Cancel(id) => Err(Failure::usage(format!(
                "no queued or running run has the id `{id}`; `forebay job history` lists them"
            ))),
        }
    }
}

pub fn ended() -> Failure {
    Failure::runtime("Forebay ended before the run did; see `forebay job history`")
}

impl Node {
    /// Opens the queue with this setup, or gives it to the one that is open.
    pub(super) fn set_up_jobs(&self, setup: Arc<Setup>) -> Result<Arc<Runner>, Failure> {
        let mut open = self.runner.lock();
        let runner = match &*open {
            Some(runner) => runner.clone(),
            None => Runner::start(self.folder.open_ledger()?, setup.clone()),
        };
        runner.reconfigure(setup);
        self.notices.clear("jobs_halted");
        Ok(open.insert(runner).clone())
    }

    pub(super) fn runner(&self) -> Option<Arc<Runner>> {
        self.runner.lock().clone()
    }

    pub async fn answer(&self, call: JobCall) -> Result<Option<Run>, Failure> {
        let runner = match (&call, self.runner()) {
            (JobCall::Run(_), _) => self.open_runner().await?,
            (JobCall::Cancel(_), Some(runner)) => runner,
            (JobCall::Cancel(_), None) => {
                let _turn = self.take_turn().await?;
                self.runner()
                    .map_or_else(|| self.set_up_jobs(jobs::setup_without_jobs().into()), Ok)?
            }
        };
        call.ask(&runner).await
    }

    /// The jobs that this process holds, for as long as it starts runs without being asked.
    /// Otherwise each run reads the files as they are.
    pub fn held_jobs(&self) -> Option<Arc<Setup>> {
        let has_trigger = self.slots.lock().get(TRIGGER).is_some_and(|it| it.is_wanted);
        self.runner().map(|it| it.setup()).filter(|it| has_trigger || it.starts_runs_itself())
    }

    pub async fn open_runner(&self) -> Result<Arc<Runner>, Failure> {
        let _turn = self.take_turn().await?;
        if let Some(runner) = self.held_jobs().and(self.runner()) {
            return Ok(runner);
        }
        let config = Config::load(&self.config_path)?;
        self.set_up_jobs(jobs::setup_beside(&config, false, None)?.into())
    }

    /// A consumer that is started by itself may have gained or lost a `run_job`.
    pub(super) fn follow_run_jobs(&self, plan: &ConsumerPlan) -> Result<(), Failure> {
        let held = self.held_jobs();
        let had_any =
            held.iter().flat_map(|it| &it.lane_jobs).any(|it| it.consumer == plan.config.name);
        if had_any || plan.config.lanes.iter().any(|lane| lane.run_job.is_some()) {
            let (config, held) = (Config::load(&self.config_path)?, held.as_deref());
            let is_triggered = held.is_some_and(|it| it.is_triggered);
            self.set_up_jobs(jobs::setup_beside(&config, is_triggered, held)?.into())?;
        }
        Ok(())
    }

    /// Starts the runs of schedules and of targets' commits, until the node closes. `setup` is
    /// given if the config has any of those.
    pub fn keep_jobs(self: &Arc<Self>, setup: Option<Setup>, keeps_schedules: bool) {
        self.keeps_schedules.store(keeps_schedules && self.only.is_empty(), Ordering::Relaxed);
        // The trigger has opened the queue with the same jobs.
        if let Some(setup) = setup.filter(|_| self.runner().is_none()) {
            let failure = self.set_up_jobs(setup.into()).err();
            self.notices.set("jobs_halted", failure.map(|it| format!("no job can start: {it}")));
        }
        let node = self.clone();
        tokio::spawn(async move {
            while !node.is_closed.load(Ordering::Relaxed) {
                node.launch_jobs().await;
                tokio::time::sleep(LAUNCH_EVERY).await;
            }
        });
    }

    /// Says whether commits still wait for the end of a run.
    pub(super) async fn launch_jobs(&self) -> bool {
        let Some(runner) = self.runner().filter(|it| !it.setup().is_for_command) else {
            return false;
        };
        let landed = |job: &LaneJob| {
            let status = self.status_of(&job.consumer).filter(|it| it.error.is_none())?;
            // One that has no spool yet knows nothing of its lanes.
            let lane = status
                .targets
                .iter()
                .find(|it| it.name == job.target && !status.spool.id.is_empty())?;
            let unwritten = lane.no_rows + lane.filtered + lane.duplicates;
            Some(Landed { messages: lane.delivered.saturating_sub(unwritten), rows: lane.rows })
        };
        runner.launch(self.keeps_schedules.load(Ordering::Relaxed), landed).await
    }

    pub fn jobs_status(&self) -> Option<JobsStatus> {
        let runner = self.runner()?;
        let (mut status, setup) = (runner.status(), runner.setup());
        let is_kept = self.keeps_schedules.load(Ordering::Relaxed);
        status
            .schedules
            .extend(setup.catalog.projects().flat_map(|it| it.schedule_statuses(is_kept)));
        Some(status)
    }

    /// The newest `count` runs that fit, oldest first.
    pub fn runs(&self, query: &RunQuery, count: usize) -> Result<Vec<Run>, Failure> {
        self.folder.runs(&mut self.run_index.lock(), query, count)
    }

    pub fn progress_of(&self, id: &str) -> RunProgress {
        let of = |runner: Arc<Runner>| RunProgress {
            tasks: runner.tasks_of(id).into_iter().map(|task| (task.is_running, task)).collect(),
            obstacle: runner.obstacle_of(id).map(String::from),
        };
        self.runner().map(of).unwrap_or_default()
    }
}

impl DataFolder {
    pub(super) fn open_ledger(&self) -> Result<Ledger, Failure> {
        blocking(|| Ledger::open(&self.ledger_dir(), &self.keys_for(TRIGGER)?).map_err(explain))
    }

    /// `None`, with no need of a key, if no job was ever asked for.
    fn history(&self) -> Result<Option<History>, Failure> {
        if !self.ledger_dir().is_dir() {
            return Ok(None);
        }
        History::open(&self.ledger_dir(), &self.keys()?).map_err(explain)
    }

    /// The newest `count` runs that fit, oldest first.
    pub fn runs(
        &self,
        index: &mut RunIndex,
        query: &RunQuery,
        count: usize,
    ) -> Result<Vec<Run>, Failure> {
        let Some(history) = self.history()? else { return Ok(Vec::new()) };
        index.runs(&history, query, count).map_err(explain)
    }

    pub fn stored_jobs_status(&self, config: &Config) -> Result<Option<JobsStatus>, Failure> {
        let history = self.history()?;
        if history.is_none() && !jobs::starts_runs_itself(config) {
            return Ok(None);
        }
        let projects = jobs::projects(config)?;
        let is_held = |run: &Run| {
            let is_off = |it: &Project| it.name == run.request.project && !it.schedules_enabled;
            match run.starter() {
                Starter::Hand => false,
                Starter::Request if !config.is_enabled(TRIGGER) => true,
                _ => projects.iter().any(is_off),
            }
        };
        let status = history.map(|it| it.status(is_held)).transpose().map_err(explain)?;
        let mut status = status.unwrap_or_default();
        status.schedules.extend(projects.iter().flat_map(|it| it.schedule_statuses(true)));
        Ok(Some(status))
    }

    pub(super) fn repair_ledger(&self) -> Result<String, Failure> {
        Ok(match Ledger::repair(&self.ledger_dir(), &self.keys()?)? {
            0 => "The run ledger is whole.".to_owned(),
            lost => format!(
                "Gave up {} of the run ledger. Runs that were open then will be reported as failed.",
                counted(lost, "write")
            ),
        })
    }
}

/// The ledger has a repair command of its own.
fn explain(error: SpoolError) -> Failure {
    match error {
        SpoolError::Damaged { path, offset, what } => Failure::runtime(format!(
            "{} is damaged at byte {offset}: {what}. `forebay job repair` sets it aside",
            path.display()
        )),
        other => other.into(),
    }
}
