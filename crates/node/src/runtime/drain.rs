//! Delivering what a node holds while it takes no more, and saying what is left on its disk.

use std::time::Duration;

use forebay_core::engine::{ConsumerState, ErrorStatus, LanePhase, SourcePhase};
use forebay_core::units::counted;
use forebay_core::{Timestamp, blocking};
use forebay_rows::{ConsumerStatus, LaneStatus};

use super::{FirstNames, Node, Status};
use crate::Failure;
use crate::config::{Config, TRIGGER};

const LOOK_INTERVAL: Duration = Duration::from_millis(20);
/// A fault that needs a person gets this long, since a lane may have just been started.
const HALT_PATIENCE: Duration = Duration::from_secs(3);

impl Node {
    /// Closes every source, and waits for the lanes for up to `limit`.
    pub(super) async fn deliver_the_rest(&self, limit: Duration) {
        let stop_intake = |slot: &super::Slot| slot.running.iter().for_each(|it| it.stop_intake());
        self.slots.lock().values().for_each(stop_intake);
        let wait = async {
            while !self.status().consumers.values().all(has_ended) {
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(limit, wait).await;
    }

    /// The consumer takes no more, and delivers what it has until it is stopped or started.
    pub(super) async fn begin_drain(&self, name: &str) -> Result<(), Failure> {
        blocking(|| self.folder.set_stopped(name, true))?;
        let is_running = self.with_slot(name, |slot| {
            slot.is_draining = true;
            slot.running.as_ref().inspect(|it| it.stop_intake()).is_some()
        });
        if is_running {
            return Ok(());
        }
        // Why it cannot start shows in its status.
        let _ = self.start(self.replan(name)?, FirstNames::default()).await;
        Ok(())
    }
}

/// Whether a consumer that takes no more has delivered all that it will without help.
fn has_ended(consumer: &ConsumerStatus) -> bool {
    let needs_help =
        |it: &ErrorStatus| it.needs_action && Timestamp::now().since(it.since) >= HALT_PATIENCE;
    let is_done = |lane: &LaneStatus| {
        (lane.pending == 0 && !lane.stages.is_setting_aside)
            || lane.state == LanePhase::Removed
            || lane.error.iter().any(needs_help)
    };
    // A source that acknowledges on delivery stays open for a lane that is halted.
    let is_closed = consumer.source.state == SourcePhase::Stopped
        || consumer
            .targets
            .iter()
            .any(|lane| lane.pending > 0 && lane.error.iter().any(needs_help));
    consumer.state != ConsumerState::Running || (is_closed && consumer.targets.iter().all(is_done))
}

impl Status {
    /// Whether waiting longer would deliver nothing more of these consumers.
    pub fn has_drained(&self, names: &[String]) -> bool {
        let runs_jobs =
            self.consumers.get(TRIGGER).is_some_and(|it| it.state == ConsumerState::Running);
        let has_runs = self.jobs.iter().any(|it| it.running + it.queued + it.unreported > 0);
        names.iter().filter_map(|name| self.consumers.get(name)).all(has_ended)
            && !(runs_jobs && has_runs && names.iter().any(|name| name == TRIGGER))
    }

    /// A line for each thing of these consumers that may be on this disk alone, with its remedy.
    pub fn leftovers(&self, config: &Config, names: &[String]) -> Vec<String> {
        let mut lines = Vec::new();
        for (name, consumer) in self.consumers.iter().filter(|(name, _)| names.contains(name)) {
            lines.extend(consumer.error.iter().map(|it| format!("{name}: {}", it.message)));
            let remedy = match (config.consumer_names.contains(name), config.is_enabled(name)) {
                (false, _) => "put the consumer back in the config, and use `forebay drain`",
                (true, false) => "take out `enabled = false`, and use `forebay drain`",
                (true, true) => "`forebay drain` delivers them",
            };
            if consumer.state == ConsumerState::Running {
                lines.push(format!("{name}: it still takes messages; use `forebay reload` first"));
            }
            lines.extend(consumer.targets.iter().flat_map(|lane| left_in(name, lane, remedy)));
        }
        if let Some(jobs) = self.jobs.as_ref().filter(|_| names.iter().any(|it| it == TRIGGER)) {
            let runs = jobs.running + jobs.queued + jobs.waiting.values().sum::<u64>();
            let held = [(runs, "unfinished run"), (jobs.unreported, "unsent result")];
            let held = held.into_iter().filter(|(count, _)| *count > 0);
            lines.extend(held.map(|(count, noun)| format!("jobs: {}", counted(count, noun))));
            lines.extend(jobs.error.iter().map(|it| format!("jobs: {}", it.message)));
        }
        lines
    }
}

fn left_in(name: &str, lane: &LaneStatus, remedy: &str) -> Vec<String> {
    let why_pending = match &lane.error {
        Some(error) => error.message.clone(),
        None if lane.state == LanePhase::Removed => {
            "the target has left the config; put it back, or use `forebay lane skip`".to_owned()
        }
        None if lane.held > 0 => "Spark has not finished reading them".to_owned(),
        None => remedy.to_owned(),
    };
    let windows = format!(
        "the watermark has not passed them; `forebay windows set-aside {name}` makes them late rows"
    );
    let held = [
        (lane.pending, "undelivered message", why_pending),
        (lane.dead_letters, "dead letter", format!("see `forebay dead-letters list {name}`")),
        (lane.stages.open_windows, "open window", windows),
        (lane.stages.late_rows_kept, "late row", format!("see `forebay late-rows list {name}`")),
    ];
    let line = |(count, noun, remedy)| {
        format!("{name}, {}: {}; {remedy}", lane.name, counted(count, noun))
    };
    let lost = lane.notices.iter().filter(|it| it.kind == "target_restored");
    let lost = lost.map(|it| format!("{name}, {}: {}", lane.name, it.message));
    held.into_iter().filter(|(count, ..)| *count > 0).map(line).chain(lost).collect()
}
