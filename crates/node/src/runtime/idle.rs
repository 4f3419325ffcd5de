//! When `--until-idle` may end.
//!
//! It succeeds only if every source is connected and quiet and every lane has delivered all it
//! has. It fails once nothing is left to wait for but sources and lanes that have made no
//! progress since a fault some time ago. Progress is judged by the counts, so one that reconnects
//! and fails again for ever cannot hold it up.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use forebay_core::engine::{ErrorStatus, LanePhase};
use forebay_core::units::counted;
use forebay_core::{BLOCKED_NOTICE, Fault, Timestamp};
use forebay_rows::LaneStatus;
use futures::future::join_all;

use super::{FirstNames, Node, Slot};
use crate::{Failure, plan::ConsumerPlan};

/// How long an outage, and a fault that needs a person, may last beyond the idle time.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(15);
const HALT_PATIENCE: Duration = Duration::from_secs(3);

impl Node {
    pub async fn until_idle(&self, idle: Duration) -> Result<(), Failure> {
        let pause = (idle / 5).clamp(Duration::from_millis(5), Duration::from_millis(50));
        let mut watches: HashMap<String, Watch> = HashMap::new();
        loop {
            tokio::time::sleep(pause).await;
            let _turn = self.turn.lock().await;
            let (mut is_settled, mut reasons) = (true, Vec::new());
            for (name, slot) in self.slots.lock().iter().filter(|(_, slot)| slot.is_wanted) {
                match watches.entry(name.clone()).or_default().look(slot, idle) {
                    Some(stuck) => reasons.extend(stuck.iter().map(|it| format!("  {name}: {it}"))),
                    None => is_settled = false,
                }
            }
            self.launch_jobs().await;
            match self.look_at_jobs(idle) {
                Some(stuck) => reasons.extend(stuck),
                None => is_settled = false,
            }
            if is_settled && !reasons.is_empty() {
                let reasons = reasons.join("\n");
                return Err(Failure::runtime(format!("the run cannot finish:\n{reasons}")));
            }
            if is_settled
                && self.stop_if_drained().await?
                && !self.launch_jobs().await
                && self.look_at_jobs(idle).is_some()
            {
                return Ok(());
            }
        }
    }

    /// `None` while there is something to wait for. Requests that a switch holds are not waited for.
    fn look_at_jobs(&self, idle: Duration) -> Option<Option<String>> {
        let jobs = self.runner().map(|runner| runner.status()).unwrap_or_default();
        let has_lasted =
            |it: &ErrorStatus| Timestamp::now().since(it.since) >= idle + OUTAGE_PATIENCE;
        let stuck = jobs.error.filter(has_lasted).map(|it| format!("  jobs: {}", it.message));
        let is_busy = jobs.running > 0 || (jobs.queued + jobs.unreported > 0 && stuck.is_none());
        (!is_busy).then_some(stuck)
    }

    /// A message may come between the last look and the stop. Its consumer then runs again.
    async fn stop_if_drained(&self) -> Result<bool, Failure> {
        let running: Vec<ConsumerPlan> = {
            let slots = self.slots.lock();
            let running = slots.values().filter(|slot| slot.running.is_some());
            running.filter_map(|slot| slot.plan.clone()).collect()
        };
        join_all(running.iter().map(|plan| self.stop(&plan.config.name))).await;
        let mut is_drained = true;
        for plan in running {
            let has_backlog = |lane: &LaneStatus| lane.pending > 0 && !waits_for_spark(&plan, lane);
            if self.with_slot(&plan.config.name, |it| it.at_rest.targets.iter().any(has_backlog)) {
                self.start(plan, FirstNames::default()).await?;
                is_drained = false;
            }
        }
        Ok(is_drained)
    }
}

/// A broker that holds a lane's messages back, though the lane has no fault.
fn blockage(lane: &LaneStatus) -> Option<ErrorStatus> {
    let notice = lane.notices.iter().find(|it| it.kind == BLOCKED_NOTICE && lane.pending > 0)?;
    Some(ErrorStatus::of(&Fault::retry(&notice.message), notice.since?))
}

/// Whether a `spark:` lane has done all that it can without the user's query.
fn waits_for_spark(plan: &ConsumerPlan, lane: &LaneStatus) -> bool {
    let is_blocked = lane.error.as_ref().map(|trouble| !trouble.needs_action);
    plan.is_read_by_query(&lane.name)
        && lane.state != LanePhase::Removed
        && is_blocked.unwrap_or(lane.pending == lane.held)
}

#[derive(Default)]
struct Watch {
    source: StallTimer,
    lanes: HashMap<String, StallTimer>,
}

/// How long one source or lane has made no progress.
#[derive(Default)]
struct StallTimer {
    count: u64,
    count_changed: Option<Instant>,
    first_fault: Option<Instant>,
}

impl StallTimer {
    /// The fault, once it has stopped all progress for too long.
    fn stuck<'a>(
        &mut self,
        count: u64,
        fault: Option<&'a ErrorStatus>,
        idle: Duration,
    ) -> Option<&'a str> {
        if self.count != count || self.count_changed.is_none() {
            *self = Self { count, count_changed: Some(Instant::now()), first_fault: None };
        }
        let fault = fault?;
        let patience = if fault.needs_action { HALT_PATIENCE } else { OUTAGE_PATIENCE };
        let lasted = self.first_fault.get_or_insert_with(Instant::now).elapsed();
        (lasted >= idle + patience).then_some(&fault.message)
    }

    fn has_stood_for(&self, span: Duration) -> bool {
        self.count_changed.is_some_and(|changed| changed.elapsed() >= span)
    }
}

impl Watch {
    /// `None` while there is something to wait for, and then whatever is stuck.
    fn look(&mut self, slot: &Slot, idle: Duration) -> Option<Vec<String>> {
        let is_quiet = || slot.running.as_ref().is_some_and(|it| it.quiet_for() >= Some(idle));
        // The source must be quiet before and after the status, so that it counts every message.
        let (was_quiet, status) = (is_quiet(), slot.status());
        let is_quiet = was_quiet && is_quiet();
        let (Some(consumer), Some(plan), None) = (&slot.running, &slot.plan, &status.error) else {
            return Some(status.error.into_iter().map(|trouble| trouble.message).collect());
        };
        let source_fault = self.source.stuck(status.received, status.source.error.as_ref(), idle);
        consumer.set_flush(is_quiet || source_fault.is_some());
        let lanes = status.targets.iter().filter(|lane| !waits_for_spark(plan, lane));
        let mut stuck = self.look_at_lanes(lanes.collect(), idle)?;
        stuck.extend(source_fault.map(|why| format!("{}: {why}", plan.config.from.shown)));
        // With `ack = "delivered"` a stuck lane holds back a source that shows no fault.
        let is_held_back = !stuck.is_empty() && self.source.has_stood_for(idle + OUTAGE_PATIENCE);
        (is_quiet || source_fault.is_some() || is_held_back).then_some(stuck)
    }

    fn look_at_lanes(&mut self, lanes: Vec<&LaneStatus>, idle: Duration) -> Option<Vec<String>> {
        let (mut stuck, mut is_settled) = (Vec::new(), true);
        for lane in lanes {
            let timer = self.lanes.entry(lane.name.clone()).or_default();
            let trouble = lane.error.clone().or_else(|| blockage(lane));
            if let Some(why) = timer.stuck(lane.accepted - lane.pending, trouble.as_ref(), idle) {
                stuck.push(format!("{}: {why}", lane.name));
            } else if lane.state == LanePhase::Removed && lane.pending > 0 {
                stuck.push(format!(
                    "{}: it is not in the config, and lacks {}; put it back, or use `forebay lane skip`",
                    lane.name,
                    counted(lane.pending, "message")
                ));
            } else {
                is_settled &= lane.pending == 0 && lane.error.is_none();
            }
        }
        is_settled.then_some(stuck)
    }
}
