//! The run queue. A run is queued, started, finished and reported, and each step is in the ledger
//! before anything relies on it:
//!
//! - a request is acknowledged by its lane only together with its `queued`;
//! - nothing runs before `started`, so a run that a crash cut is known, and is not run again
//!   unless its job is idempotent;
//! - no result is sent before `finished`, so every copy of it says the same.

mod index;
mod launcher;
mod ledger;
mod open_runs;
mod reporter;
mod runner;
mod totals;
mod trigger;

use std::sync::Arc;
use std::time::Duration;

use forebay_core::Destination;

pub use self::index::{RunIndex, RunQuery};
pub use self::ledger::{History, Ledger};
pub use self::open_runs::JobsStatus;
pub use self::runner::Runner;
pub use self::totals::JobStatus;
pub use self::trigger::Trigger;
use crate::{Catalog, LaneJob, Run, RunState, Starter};

/// What the config says of jobs.
pub struct Setup {
    pub catalog: Catalog,
    pub lane_jobs: Vec<LaneJob>,
    /// Changes with the projects, their job files and `lane_jobs`.
    pub digest: u64,
    /// The trigger's switch. While it is off, no request starts anything.
    pub is_triggered: bool,
    /// Whether only a command has opened the queue, which then starts nothing but its own run.
    pub is_for_command: bool,
    pub success: Option<ResultTopic>,
    pub failure: Option<ResultTopic>,
    pub max_running: usize,
    pub keep_history: Duration,
}

#[derive(Clone)]
pub struct ResultTopic {
    pub address: String,
    pub destination: Arc<dyn Destination>,
    pub compress: bool,
}

impl Setup {
    fn topic(&self, state: RunState) -> Option<&ResultTopic> {
        if state == RunState::Success { self.success.as_ref() } else { self.failure.as_ref() }
    }

    fn holds_back(&self, run: &Run) -> bool {
        let is_off = || self.catalog.holds_requests(&run.request.project);
        match run.starter() {
            Starter::Hand => false,
            Starter::Request => !self.is_triggered || is_off(),
            Starter::Schedule | Starter::Commit => self.is_for_command || is_off(),
        }
    }

    /// Whether it has a schedule or a target's `run_job`.
    pub fn starts_runs_itself(&self) -> bool {
        !self.lane_jobs.is_empty() || self.catalog.projects().any(|it| !it.schedules.is_empty())
    }
}
