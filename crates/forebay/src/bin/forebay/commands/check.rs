//! `forebay check`: validates the config, states each lane's guarantee and, when asked, tests
//! every connection and address. It writes nothing and takes no message.

use std::path::Path;
use std::time::Duration;

use forebay_core::{Cause, Fault, Guarantee, Target};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use indexmap::IndexMap;
use serde::Serialize;

use crate::config::{AckWhen, Config};
use crate::failure::Failure;
use crate::job_setup;
use crate::output::{self, Table};
use crate::wiring::{self, Wired};

const LONGEST_TEST: Duration = Duration::from_secs(30);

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
struct Report {
    consumers: IndexMap<String, ConsumerReport>,
    tests: Vec<Test>,
}

#[derive(Serialize)]
struct ConsumerReport {
    from: String,
    targets: Vec<LaneReport>,
}

#[derive(Serialize)]
struct LaneReport {
    name: String,
    address: String,
    mode: &'static str,
    guarantee: &'static str,
    /// Why it is not exactly once.
    reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Test {
    subject: String,
    ok: bool,
    cause: Option<Cause>,
    error: Option<String>,
}

pub async fn run(args: Args, config_path: &Path) -> Result<(), Failure> {
    let config = Config::load(config_path)?;
    let mut enabled = config.consumer_names.clone();
    enabled.retain(|name| config.is_enabled(name));
    let mut wired = wiring::everything(&config, &enabled)?;
    wired.retain(|consumer| consumer.config.enabled);
    config.server()?;
    for warning in wired.iter().flat_map(|it| it.config.warnings()) {
        output::note(format_args!("warning: {warning}"));
    }
    match wired.iter().find(|it| it.trigger.is_some()) {
        Some(trigger) if !has_ids(trigger) => output::note(format_args!(
            "warning: {} gives no message ids, so a redelivered request runs its job again. Name an \
             id in [trigger], as in dedup = {{ property = \"message_id\" }}",
            trigger.config.from.shown
        )),
        Some(_) => {}
        None => drop(job_setup::setup(&config, false)?),
    }
    let consumers = wired.iter().map(|it| (it.config.name.clone(), describe(it))).collect();
    let tests = if args.connect { test_everything(&config, &wired).await } else { Vec::new() };
    let report = Report { consumers, tests };
    if args.json {
        output::json(&report)?
    } else {
        print(&report)?
    };
    match report.tests.iter().filter(|test| !test.ok).count() {
        0 => output::note(format_args!("{} is valid.", config_path.display())),
        failed => {
            return Err(Failure::runtime(format!(
                "{failed} of {} tests failed",
                report.tests.len()
            )));
        }
    }
    Ok(())
}

fn describe(wired: &Wired) -> ConsumerReport {
    let targets = wired.config.lanes.iter().zip(&wired.targets).map(|(lane, target)| {
        let reason = why_it_may_repeat(wired, target.as_ref());
        LaneReport {
            name: lane.name.clone(),
            address: lane.address.shown.clone(),
            mode: lane.mode.name(),
            guarantee: if reason.is_none() { "exactly once" } else { "at least once" },
            reason,
        }
    });
    ConsumerReport { from: wired.config.from.shown.clone(), targets: targets.collect() }
}

fn has_ids(wired: &Wired) -> bool {
    let dedup = &wired.config.dedup;
    wired.source.identifies_messages() || dedup.header.is_some() || dedup.property.is_some()
}

fn why_it_may_repeat(wired: &Wired, target: &dyn Target) -> Option<&'static str> {
    match target.traits().guarantee {
        Guarantee::AtLeastOnce => Some("the target may get a message again after a crash"),
        Guarantee::RepeatsWholeBatches => Some("a repeated batch has the same idempotency key"),
        Guarantee::ExactlyOnce if wired.config.ack == AckWhen::Delivered => {
            Some("with ack = \"delivered\" the spool is not relied on to last")
        }
        Guarantee::ExactlyOnce if !has_ids(wired) => {
            Some("the source has no ids; `dedup` can name one")
        }
        Guarantee::ExactlyOnce => None,
    }
}

async fn test_everything(config: &Config, wired: &[Wired]) -> Vec<Test> {
    let mut tests: Vec<(String, BoxFuture<'_, Result<(), Fault>>)> = Vec::new();
    for name in &config.connection_names {
        match wiring::service(config, name) {
            Ok(service) => {
                tests.push((
                    format!("connection {name}"),
                    async move { service.test().await }.boxed(),
                ));
            }
            Err(error) => output::note(format_args!("Unused and not tested: {error}")),
        }
    }
    for Wired { config: consumer, source, targets, .. } in wired {
        tests.push((format!("{} from {}", consumer.name, consumer.from.shown), source.test()));
        for (lane, target) in consumer.lanes.iter().zip(targets) {
            tests.push((format!("{} to {}", consumer.name, lane.name), target.test()));
        }
    }
    for setup in wired.iter().filter_map(|it| Some(&it.trigger.as_ref()?.setup)) {
        for (key, topic) in [("success", &setup.success), ("failure", &setup.failure)] {
            tests.extend(
                topic
                    .iter()
                    .map(|it| (format!("{key} results to {}", it.address), it.destination.test())),
            );
        }
    }
    join_all(tests.into_iter().map(async |(subject, test)| {
        let silence =
            || Fault::retry(format!("no answer in {LONGEST_TEST:?}")).because(Cause::Network);
        let fault =
            tokio::time::timeout(LONGEST_TEST, test).await.unwrap_or_else(|_| Err(silence())).err();
        let cause = fault.as_ref().and_then(|fault| fault.cause);
        Test { subject, ok: fault.is_none(), cause, error: fault.map(|fault| fault.message) }
    }))
    .await
}

fn print(report: &Report) -> Result<(), Failure> {
    let mut lanes = Table::new(["CONSUMER", "FROM", "TO", "MODE", "GUARANTEE"]);
    for (name, consumer) in &report.consumers {
        for lane in &consumer.targets {
            let reason = lane.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
            let guarantee = format!("{}{reason}", lane.guarantee);
            lanes.row([name, &consumer.from, &lane.address, lane.mode, &guarantee]);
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
