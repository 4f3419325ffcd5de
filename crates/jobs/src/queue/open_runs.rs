//! The runs that are queued, running or not yet reported. This state is built from the ledger's
//! events, both those read at a start and those that have just been synced.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use forebay_core::Mark;
use forebay_core::engine::ErrorStatus;
use serde::{Deserialize, Serialize};

use super::JobStatus;
use super::totals::{Cursor, Totals};
use crate::{Ending, ProjectName, Request, Run, RunState, ScheduleStatus, Starter};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Event {
    /// The trigger's lane committed this batch, in the same frame as its runs.
    Batch(Mark),
    Queued(Box<Run>),
    Started {
        id: String,
        at_ms: i64,
    },
    Finished {
        id: String,
        ending: Ending,
    },
    Reported {
        id: String,
    },
    /// `None` removes the cursor.
    Moved {
        name: String,
        cursor: Option<Cursor>,
    },
}

/// Runs with the same key go one after another.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct JobKey(ProjectName, String, String);

impl JobKey {
    pub(super) fn of(request: &Request) -> Self {
        Self(request.project.clone(), request.version.clone(), request.job.clone())
    }
}

fn queue_of(run: &Run) -> (JobKey, Starter) {
    (JobKey::of(&run.request), run.starter())
}

#[derive(Default)]
pub(super) struct OpenRuns {
    /// By the order of their arrival.
    runs: BTreeMap<u64, OpenRun>,
    order_of: HashMap<String, u64>,
    /// Runs without an ending, by job and by what started them. No queue is empty.
    queues: HashMap<(JobKey, Starter), BTreeSet<u64>>,
    /// Runs with an ending, by whether it is a success.
    unreported: [BTreeSet<u64>; 2],
    arrived: u64,
    pub(super) last_mark: Option<Mark>,
    pub(super) totals: Totals,
    /// `totals` has the endings before this frame already.
    counts_from_frame: u64,
    pub(super) queued_bytes: usize,
    pub(super) unreported_bytes: usize,
}

struct OpenRun {
    run: Run,
    /// The ledger's frame that queued it.
    frame: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct JobsStatus {
    pub queued: u64,
    pub running: u64,
    /// Requests and commits that wait for a switch, by `group/project`.
    pub waiting: BTreeMap<String, u64>,
    /// Results that their topic has not confirmed yet.
    pub unreported: u64,
    pub error: Option<ErrorStatus>,
    /// Runs that have failed, and requests that were refused.
    #[serde(default)]
    pub failed: u64,
    #[serde(default)]
    pub jobs: Vec<JobStatus>,
    #[serde(default)]
    pub schedules: Vec<ScheduleStatus>,
}

impl OpenRuns {
    pub(super) fn resuming(last_mark: Option<Mark>, totals: Totals, end_frame: u64) -> Self {
        Self { last_mark, totals, counts_from_frame: end_frame, ..Self::default() }
    }

    pub(super) fn apply(&mut self, event: Event, frame: u64) {
        match event {
            Event::Batch(mark) => self.last_mark = Some(mark),
            Event::Queued(run) => {
                self.arrived += 1;
                self.order_of.insert(run.id.clone(), self.arrived);
                self.insert(self.arrived, OpenRun { run: *run, frame });
            }
            Event::Started { id, at_ms } => self.update(&id, |run| run.started_ms = Some(at_ms)),
            Event::Finished { id, ending } => {
                let order = self.order_of.get(&id).filter(|_| frame >= self.counts_from_frame);
                order.iter().for_each(|it| self.totals.count(&self.runs[it].run, &ending));
                self.update(&id, |run| run.ending = Some(ending));
            }
            Event::Moved { name, cursor: Some(it) } => _ = self.totals.cursors.insert(name, it),
            Event::Moved { name, cursor: None } => _ = self.totals.cursors.remove(&name),
            Event::Reported { id } => drop(self.order_of.remove(&id).and_then(|it| self.take(it))),
        }
    }

    /// After a repair, any run may have been started in what was lost.
    pub(super) fn assume_all_started(&mut self) {
        for OpenRun { run, .. } in self.runs.values_mut() {
            run.started_ms.get_or_insert(run.enqueued_ms);
        }
    }

    fn update(&mut self, id: &str, change: impl FnOnce(&mut Run)) {
        let Some(&order) = self.order_of.get(id) else { return };
        if let Some(mut open) = self.take(order) {
            change(&mut open.run);
            self.insert(order, open);
        }
    }

    fn insert(&mut self, order: u64, open: OpenRun) {
        let (set, size_bytes) = self.index_of(&open.run);
        set.insert(order);
        *size_bytes += open.run.size_bytes();
        self.runs.insert(order, open);
    }

    fn take(&mut self, order: u64) -> Option<OpenRun> {
        let open = self.runs.remove(&order)?;
        let (set, size_bytes) = self.index_of(&open.run);
        set.remove(&order);
        *size_bytes -= open.run.size_bytes();
        if set.is_empty() && open.run.ending.is_none() {
            self.queues.remove(&queue_of(&open.run));
        }
        Some(open)
    }

    fn index_of(&mut self, run: &Run) -> (&mut BTreeSet<u64>, &mut usize) {
        match &run.ending {
            Some(it) => {
                (&mut self.unreported[usize::from(it.error.is_none())], &mut self.unreported_bytes)
            }
            None => (self.queues.entry(queue_of(run)).or_default(), &mut self.queued_bytes),
        }
    }

    pub(super) fn run(&self, id: &str) -> Option<&Run> {
        Some(&self.runs.get(self.order_of.get(id)?)?.run)
    }

    /// The runs of a schedule or a target that have not ended.
    pub(super) fn of_cursor(&self, name: &str) -> impl Iterator<Item = &Run> {
        let is_own = |starter| matches!(starter, Starter::Schedule | Starter::Commit);
        let orders = self.queues.iter().filter(move |it| is_own(it.0.1)).flat_map(|it| it.1);
        orders.map(|order| &self.runs[order].run).filter(move |run| run.cursor() == Some(name))
    }

    /// The oldest run that `is_free`, among the queues whose first run `is_open`.
    pub(super) fn next(
        &self,
        is_open: impl Fn(&Run) -> bool,
        is_free: impl Fn(&Run) -> bool,
    ) -> Option<&Run> {
        let run = |order: &u64| &self.runs[order].run;
        let open =
            self.queues.values().filter(|queue| queue.first().map(run).is_some_and(&is_open));
        open.filter_map(|queue| queue.iter().find(|order| is_free(run(order)))).min().map(run)
    }

    pub(super) fn unreported(&self, state: RunState) -> impl Iterator<Item = &Run> {
        self.unreported[usize::from(state == RunState::Success)].iter().map(|it| &self.runs[it].run)
    }

    /// The first frame that a start has to read.
    pub(super) fn oldest_frame(&self) -> Option<u64> {
        self.runs.values().next().map(|open| open.frame)
    }

    pub(super) fn status(&self, is_held: impl Fn(&Run) -> bool) -> JobsStatus {
        let unreported = self.unreported.iter().map(|runs| runs.len() as u64).sum();
        let (failed, jobs) = (self.totals.failed, self.totals.jobs.clone());
        let mut status = JobsStatus { unreported, failed, jobs, ..JobsStatus::default() };
        for queue in self.queues.values() {
            let mut runs = queue.iter().map(|order| &self.runs[order].run).peekable();
            let Some(first) = runs.peek().copied() else { continue };
            let running = runs.take_while(|run| run.started_ms.is_some()).count() as u64;
            let count = if is_held(first) {
                status.waiting.entry(first.request.project.to_string()).or_default()
            } else {
                &mut status.queued
            };
            *count += queue.len() as u64 - running;
            status.running += running;
        }
        status.waiting.retain(|_, count| *count > 0);
        status
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;

    #[test]
    fn a_queue_goes_with_its_last_run_and_not_with_an_earlier_result() {
        let queued = |id: &str| Event::Queued(Run::manual(id.into(), testing::request()).into());
        let finished = |id: &str| Event::Finished { id: id.into(), ending: Ending::failure("no") };
        let mut open_runs = OpenRuns::default();
        for event in [queued("a"), queued("b"), finished("a"), Event::Reported { id: "a".into() }] {
            open_runs.apply(event, 0);
        }
        assert_eq!(open_runs.next(|_| true, |_| true).unwrap().id, "b");
        open_runs.apply(finished("b"), 1);
        assert_eq!((open_runs.queues.len(), open_runs.queued_bytes), (0, 0));
    }
}
