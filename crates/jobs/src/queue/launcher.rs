//! Queues the runs of schedules and of targets' commits.
//!
//! - A schedule's cursor moves in the frame that queues its run, so no time runs twice, and all
//!   that were missed become one.
//! - A target's cursor moves when its run has ended. What lands meanwhile, and what a run that was
//!   cut had been told, goes to the next.

use std::collections::HashSet;

use super::open_runs::{Event, OpenRuns};
use super::runner::new_run_id;
use super::totals::Cursor;
use super::{Runner, Setup};
use crate::run::now_ms;
use crate::schedule::Schedule;
use crate::{Landed, LaneJob, Origin, Run};

/// A cursor this far ahead comes from a clock that was wrong.
const MOST_AHEAD_MS: i64 = 86_400_000;

impl Runner {
    /// Queues what is due, and says whether a target's commits still wait for the end of a run.
    /// `landed` is all that a target has ever taken, if that is known now.
    pub async fn launch(
        &self,
        keeps_schedules: bool,
        landed: impl Fn(&LaneJob) -> Option<Landed>,
    ) -> bool {
        let _alone = self.launching.lock().await;
        let setup = self.setup();
        let landed = Vec::from_iter(setup.lane_jobs.iter().map(landed));
        let (events, is_owed) = {
            let state = &mut *self.shared.state.lock();
            let mut launch = Launch::new(&state.open_runs, &setup);
            let projects = setup.catalog.projects().filter(|it| it.schedules_enabled);
            for schedule in projects.flat_map(|it| &it.schedules) {
                launch.follow_schedule(schedule, keeps_schedules.then(now_ms));
            }
            setup.lane_jobs.iter().zip(landed).for_each(|(job, it)| launch.follow_lane(job, it));
            launch.drop_unused_cursors();
            let Launch { events, held, is_owed, .. } = launch;
            state.held_commits = held;
            (events, is_owed)
        };
        if !events.is_empty() {
            let _ = self.shared.write(events).await;
        }
        is_owed
    }
}

struct Launch<'a> {
    runs: &'a OpenRuns,
    setup: &'a Setup,
    events: Vec<Event>,
    used: HashSet<String>,
    /// A project for each target whose commits wait for its switch.
    held: Vec<String>,
    is_owed: bool,
}

impl<'a> Launch<'a> {
    fn new(runs: &'a OpenRuns, setup: &'a Setup) -> Self {
        let (events, used, held) = Default::default();
        Self { runs, setup, events, used, held, is_owed: false }
    }

    fn set(&mut self, name: &str, cursor: Option<Cursor>) {
        self.events.push(Event::Moved { name: name.to_owned(), cursor });
    }

    /// Without a time, another node sees to the schedule.
    fn follow_schedule(&mut self, schedule: &Schedule, now_ms: Option<i64>) {
        let name = schedule.name();
        let (true, Some(now_ms)) = (self.used.insert(name.clone()), now_ms) else { return };
        let is_due = match self.runs.totals.cursors.get(&name) {
            Some(&Cursor::Time(seen_ms)) if seen_ms < now_ms + MOST_AHEAD_MS => {
                if schedule.times.next_after(seen_ms).is_none_or(|due_ms| due_ms > now_ms) {
                    return;
                }
                true
            }
            _ => false,
        };
        self.set(&name, Some(Cursor::Time(now_ms)));
        // A job that is slower than its schedule builds no backlog.
        if is_due && self.runs.of_cursor(&name).all(|run| run.started_ms.is_some()) {
            let (request, origin) = (schedule.request.clone(), Origin::Schedule { cursor: name });
            self.events.push(Event::Queued(Run::automatic(new_run_id(), request, origin).into()));
        }
    }

    fn follow_lane(&mut self, job: &LaneJob, through: Option<Landed>) {
        let name = format!("target {}/{}", job.consumer, job.target);
        let Some(through) = through else { return };
        let told = match self.runs.totals.cursors.get(&name) {
            Some(Cursor::Landed(told)) => *told,
            _ => Landed::default(),
        };
        let new =
            through.messages.checked_sub(told.messages).zip(through.rows.checked_sub(told.rows));
        let is_off = self.setup.catalog.holds_requests(&job.request.project);
        let (messages, rows) = match new {
            _ if self.runs.of_cursor(&name).next().is_some() => return self.is_owed |= !is_off,
            // The lane is a new one, or a crash has set its counts back.
            None => return self.set(&name, Some(Cursor::Landed(through))),
            Some((messages, 0)) if messages == 0 || job.has_window => return,
            Some(_) if is_off => return self.held.push(job.request.project.to_string()),
            Some(new) => new,
        };
        let request = job.request_for(Landed { messages, rows });
        let run = Run::automatic(new_run_id(), request, Origin::Commit { cursor: name, through });
        self.events.push(Event::Queued(run.into()));
        self.is_owed = true;
    }

    /// So a schedule that was switched off, or taken out for a while, has missed nothing. A target's
    /// stays, since its consumer may only be unreadable here for now.
    fn drop_unused_cursors(&mut self) {
        for (name, cursor) in &self.runs.totals.cursors {
            if matches!(cursor, Cursor::Time(_)) && !self.used.contains(name) {
                self.set(name, None);
            }
        }
    }
}
