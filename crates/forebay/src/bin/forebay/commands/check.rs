//! `forebay check`: validates the config, states each lane's guarantee and, when asked, tests
//! every connection and address. It writes nothing and takes no message.

use forebay_node::config::{AckWhen, Config};
use forebay_node::plan::checks::{LaneReport, Test, has_ids};
use forebay_node::plan::{ConsumerPlan, checks, jobs};
use forebay_node::{Failure, plan};
use futures::future::{join, join_all};
use indexmap::IndexMap;
use serde::Serialize;

use crate::output::{self, Table};

#[derive(clap::Args)]
pub struct Args {
    /// Also test every connection and address
    #[arg(long)]
    connect: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub struct Report {
    consumers: IndexMap<String, ConsumerReport>,
    tests: Vec<Test>,
}

#[derive(Serialize)]
struct ConsumerReport {
    from: String,
    targets: Vec<LaneReport>,
}

pub async fn run(args: Args, config: &Config) -> Result<(), Failure> {
    let report = report(config, args.connect).await?;
    if args.json { output::json(&report) } else { print(&report) }?;
    let failed = report.tests.iter().filter(|test| !test.ok).count();
    if failed > 0 {
        return Err(Failure::runtime(format!("{failed} of {} tests failed", report.tests.len())));
    }
    output::note(format_args!("{} is valid.", config.document.path.display()));
    Ok(())
}

/// Warnings go to standard error.
pub async fn report(config: &Config, connects: bool) -> Result<Report, Failure> {
    let mut enabled = config.consumer_names.clone();
    enabled.retain(|name| config.is_enabled(name));
    let mut plans = plan::all(config, &enabled)?;
    config.server()?;
    for warning in plans.iter().filter(|it| it.config.enabled).flat_map(ConsumerPlan::warnings) {
        output::note(format_args!("warning: {warning}"));
    }
    for ConsumerPlan { config: consumer, .. } in plans.iter().filter(|it| it.config.enabled) {
        if consumer.ack == AckWhen::Delivered && consumer.dead_letters_to.is_none() {
            output::note(format_args!(
                "warning: the dead letters of `{}` stay on a disk that may not last; \
                 `dead_letters_to` sends them on",
                consumer.name
            ));
        }
    }
    config.folder.refuse_repeats(config, &plans)?;
    plans.retain(|consumer| consumer.config.enabled);
    config.folder.describe_unowned(config, &plans).iter().for_each(output::note);
    // A test may find that a source has ids.
    let tests = if connects { test_everything(config, &plans).await } else { Vec::new() };
    match plans.iter().find(|it| it.jobs.is_some()) {
        Some(trigger) if !has_ids(trigger) => output::note(format_args!(
            "warning: {} gives no message ids, so a redelivered request runs its job again. Name an \
             id in [trigger], as in dedup = {{ property = \"message_id\" }}",
            trigger.config.from.shown
        )),
        _ => {}
    }
    for warning in jobs::warnings(&jobs::setup(config, false)?) {
        output::note(format_args!("warning: {warning}"));
    }
    for schedule in jobs::projects(config)?.iter().flat_map(|it| it.schedule_statuses(true)) {
        output::note(output::escape(&super::status::schedule_remark(&schedule)));
    }
    let consumers = plans.iter().map(|it| (it.config.name.clone(), describe(it))).collect();
    Ok(Report { consumers, tests })
}

fn describe(plan: &ConsumerPlan) -> ConsumerReport {
    ConsumerReport { from: plan.config.from.shown.clone(), targets: checks::guarantees(plan) }
}

async fn test_everything(config: &Config, plans: &[ConsumerPlan]) -> Vec<Test> {
    let services = config.connection_names.iter().filter_map(|name| {
        let service = plan::service(config, name)
            .inspect_err(|error| output::note(format_args!("Unused and not tested: {error}")))
            .ok()?;
        Some(async move { Test::run(format!("connection {name}"), service.test()).await })
    });
    let (mut tests, ends) = join(
        join_all(services),
        join_all(plans.iter().map(|it| checks::test_endpoints(config, it))),
    )
    .await;
    tests.extend(ends.into_iter().flatten());
    tests
}

fn print(report: &Report) -> Result<(), Failure> {
    let mut lanes = Table::new(["CONSUMER", "FROM", "TO", "MODE", "ON", "GUARANTEE"]);
    for (name, consumer) in &report.consumers {
        for lane in &consumer.targets {
            let explained = |guarantee: &str, reason: Option<_>| {
                reason.map_or_else(|| guarantee.to_string(), |it| format!("{guarantee}: {it}"))
            };
            let one = explained(lane.guarantee, lane.reason);
            let several = explained(lane.several_nodes, lane.several_nodes_reason);
            let nodes = if one == several { "any nodes" } else { "one node" };
            lanes.row([name, &consumer.from, &lane.address, lane.mode, nodes, &one]);
            if one != several {
                lanes.row(["", "", "", "", "several", &several]);
            }
        }
    }
    output::line(lanes)?;
    if report.tests.is_empty() {
        return Ok(());
    }
    let mut tests = Table::new(["TEST", "RESULT"]);
    for Test { subject, cause, error, .. } in &report.tests {
        let result = match (cause, error) {
            (_, None) => "ok".to_owned(),
            (Some(cause), Some(error)) => format!("FAILED ({cause}): {error}"),
            (None, Some(error)) => format!("FAILED: {error}"),
        };
        tests.row([subject, &result]);
    }
    output::line(format_args!("\n{tests}"))
}
