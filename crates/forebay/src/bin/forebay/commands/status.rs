//! `forebay status`.

use std::time::Duration;

use forebay_core::Timestamp;
use forebay_core::engine::{ConsumerState, ErrorStatus, LanePhase, SourcePhase};
use forebay_jobs::{JobsStatus, ScheduleStatus};
use forebay_node::{Failure, config::Config, runtime, runtime::Status};
use forebay_rows::{ConsumerStatus, LaneStatus};
use indicatif::HumanDuration;

use crate::output::{self, Table, counted, grouped};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON, with every count
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args, config: &Config) -> Result<(), Failure> {
    let status = runtime::status(config).await?;
    let printed = if args.json { output::json(&status) } else { print(&status) };
    let is_any_halted = status.consumers.values().any(|it| it.state == ConsumerState::Halted);
    if is_any_halted || status.jobs.is_some_and(|jobs| jobs.error.is_some()) {
        runtime::require_fitting_key(config).await?;
    }
    printed
}

fn print(status: &Status) -> Result<(), Failure> {
    let headings =
        ["CONSUMER", "TARGET", "STATE", "ACCEPTED", "DELIVERED", "PENDING", "DEAD", "OLDEST"];
    let mut table = Table::new(headings);
    for (name, consumer) in &status.consumers {
        // Its lanes are in the data that cannot be read.
        if consumer.state == ConsumerState::Halted && consumer.targets.is_empty() {
            table.row([name.as_str(), "", "halted"]);
        }
        for lane in &consumer.targets {
            let counts = [lane.accepted, lane.delivered, lane.pending, lane.dead_letters];
            let oldest = lane.oldest_pending_at.filter(|_| lane.pending > 0).map(age);
            let words = [name.as_str(), &lane.name, lane_state(consumer, lane)].map(str::to_owned);
            table.row(words.into_iter().chain(counts.map(grouped)).chain(oldest));
        }
    }
    output::line(table)?;
    let remarks = status.consumers.iter().flat_map(|(name, it)| remarks(name, it));
    let remarks = remarks.chain(status.jobs.iter().flat_map(job_remarks));
    let remarks = remarks.chain(status.notices.iter().map(|it| it.message.clone()));
    let remarks: Vec<String> = remarks.map(|it| output::escape(&it).into_owned()).collect();
    if remarks.is_empty() { Ok(()) } else { output::line(format_args!("\n{}", remarks.join("\n"))) }
}

pub fn lanes(status: &Status) -> impl Iterator<Item = (&str, &ConsumerStatus, &LaneStatus)> {
    status.consumers.iter().flat_map(|(name, consumer)| {
        consumer.targets.iter().map(move |lane| (name.as_str(), consumer, lane))
    })
}

/// The one word that matters most about a lane and the source that feeds it.
pub fn lane_state(consumer: &ConsumerStatus, lane: &LaneStatus) -> &'static str {
    match (consumer.state, lane.state, consumer.source.state) {
        (ConsumerState::Halted, ..) => "halted",
        (_, LanePhase::Removed, _) => "removed",
        (ConsumerState::Stopped, ..) => "stopped",
        (_, LanePhase::Paused, _) => "paused",
        (.., SourcePhase::Stopped) => "draining",
        (.., SourcePhase::Connecting) => "connecting",
        (.., SourcePhase::Disconnected) => "disconnected",
        (.., SourcePhase::Paused) => "spool full",
        (.., SourcePhase::Idle) if lane.pending == 0 => "idle",
        _ => "running",
    }
}

fn age(time: Timestamp) -> String {
    format!("{:#}", HumanDuration(Timestamp::now().since(time).max(Duration::from_secs(1))))
}

fn fault_remark(place: &str, fault: &ErrorStatus) -> String {
    format!("{place}, for {}: {}", age(fault.since), fault.message)
}

fn job_remarks(jobs: &JobsStatus) -> Vec<String> {
    let JobsStatus { running, queued, unreported, .. } = jobs;
    let results = counted(*unreported, "result");
    let mut remarks = vec![format!("jobs: {running} running, {queued} queued, {results} unsent")];
    for (project, count) in &jobs.waiting {
        let requests = counted(*count, "request");
        remarks.push(format!(
            "jobs: {requests} for {project} waiting, as its schedules or the trigger are off"
        ));
    }
    remarks.extend(jobs.schedules.iter().map(schedule_remark));
    remarks.extend(jobs.error.iter().map(|it| fault_remark("jobs", it)));
    remarks
}

pub fn schedule_remark(schedule: &ScheduleStatus) -> String {
    let ScheduleStatus { job, environment, cron, time_zone, next_run_at, .. } = schedule;
    let next = next_run_at.map_or("is off here".into(), |at| format!("runs next at {at}"));
    format!("jobs: {job} in {environment} ({cron}, {time_zone}) {next}")
}

fn window_remark(lane: &LaneStatus) -> Option<String> {
    let watermark = lane.stages.watermark.map(|time| format!("watermark {time}"));
    let open = lane.stages.next_window_end.map(|end| {
        format!("{}, the first ending {end}", counted(lane.stages.open_windows, "open window"))
    });
    watermark.into_iter().chain(open).reduce(|watermark, open| format!("{watermark}; {open}"))
}

/// What the table has no room for: faults, notices, and messages that went neither way.
fn remarks(name: &str, consumer: &ConsumerStatus) -> Vec<String> {
    let mut remarks =
        Vec::from_iter(consumer.error.iter().map(|it| format!("{name}: {}", it.message)));
    if let Some(fault) = &consumer.source.error {
        remarks.push(fault_remark(&format!("{name}, source"), fault));
    }
    if let Some(lag) = consumer.source.lag.filter(|lag| *lag > 0) {
        remarks.push(format!("{name}, source: {} waiting at the broker", counted(lag, "message")));
    }
    remarks.extend(consumer.notices.iter().map(|it| format!("{name}: {}", it.message)));
    for lane in &consumer.targets {
        let place = format!("{name}, {}", lane.name);
        remarks.extend(lane.error.iter().map(|it| fault_remark(&place, it)));
        remarks.extend(lane.notices.iter().map(|it| format!("{place}: {}", it.message)));
        remarks.extend(window_remark(lane).map(|remark| format!("{place}: {remark}")));
        remarks.extend(lane.table.map(|it| {
            let upkeep = it.last_upkeep_at.map(|at| format!("; last upkeep at {at}"));
            format!("{place}: {}{}", super::table::summary(&it), upkeep.unwrap_or_default())
        }));
        for (count, noun, fate) in [
            (lane.lost, "message", "lost to damage"),
            (lane.discarded, "message", "dropped or skipped"),
            (lane.forwarded, "dead letter", "sent to `dead_letters_to`"),
            (lane.duplicates, "message", "left out as already in the target"),
            (lane.no_rows, "message", "delivered with no row"),
            (lane.filtered, "message", "filtered"),
            (lane.stale, "change", "passed over as stale"),
            (lane.rescued, "value", "kept in `_rescued`"),
        ] {
            if count > 0 {
                remarks.push(format!("{place}: {} {fate}", counted(count, noun)));
            }
        }
    }
    remarks
}
