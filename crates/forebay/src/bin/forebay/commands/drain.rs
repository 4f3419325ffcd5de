//! `forebay drain`: empties a node for good, whether or not a `run` is live.

use std::time::{Duration, Instant};

use forebay_core::units::Span;
use forebay_node::Failure;
use forebay_node::config::Config;
use forebay_node::runtime::{self, Request, Status};

use super::run::{self, Until};
use super::signals::StopSignal;
use super::status::lanes;
use crate::output;

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// How long after its timeout a drain may take to stop the consumers.
const STOP_ALLOWANCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Drain only these
    #[arg(value_name = "CONSUMER")]
    consumers: Vec<String>,
    /// Give up after this long [default: wait out any outage]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
}

pub async fn run(args: Args, config: &Config) -> Result<(), Failure> {
    let (dir, limit) = (&config.folder.dir, args.timeout.map(|span| span.0));
    if !dir.exists() {
        return Err(Failure::runtime(format!(
            "there is no data folder at {}; if this node has run, check `data_dir` and its volume",
            dir.display()
        )));
    }
    let overdue = async {
        match limit {
            Some(limit) => tokio::time::sleep(limit + STOP_ALLOWANCE).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        drained = drain(args.consumers, limit, config) => drained,
        () = overdue => Err(Failure::runtime("the live `run` does not answer, so nothing is known to be drained")),
    }
}

async fn drain(
    mut names: Vec<String>,
    limit: Option<Duration>,
    config: &Config,
) -> Result<(), Failure> {
    let (stop, spooled) = (StopSignal::listen()?, config.folder.spooled_consumers()?);
    for name in names.iter().filter(|name| !spooled.contains(name)) {
        config.require_consumer(name)?;
    }
    if names.is_empty() {
        names = spooled.clone();
    }
    let can_run = |name: &&String| {
        spooled.contains(name) && config.consumer_names.contains(name) && config.is_enabled(name)
    };
    let running: Vec<String> = names.iter().filter(can_run).cloned().collect();
    let mut last = None;
    if runtime::is_live(&config.folder).await? {
        for name in &running {
            Request::Drain(name.clone()).carry_out(config).await?;
        }
        let waited = wait(&running, limit, async || runtime::status(config).await);
        tokio::select! {
            waited = waited => waited?,
            () = stop.wait() => {}
        }
        // Only a lane that runs says why it is paused.
        last = Some(runtime::status(config).await?);
        for name in &running {
            Request::Stop(name.clone()).carry_out(config).await?;
        }
    } else if !running.is_empty() {
        let (status, ended) =
            run::listen(config, &running, (Until::Drained(limit), false), &stop).await?;
        last = ended.map(|()| Some(status))?;
    }
    report(config, (&names, &running), last).await
}

/// Waits until the consumers have delivered what they can, and says which faults hold them up.
pub async fn wait(
    names: &[String],
    limit: Option<Duration>,
    status: impl AsyncFn() -> Result<Status, Failure>,
) -> Result<(), Failure> {
    let (started, mut told) = (Instant::now(), Vec::new());
    loop {
        let status = status().await?;
        if status.has_drained(names) || limit.is_some_and(|limit| started.elapsed() >= limit) {
            return Ok(());
        }
        for (name, _, lane) in lanes(&status).filter(|it| names.iter().any(|name| name == it.0)) {
            let place = format!("{name}, {}", lane.name);
            if let Some(error) = lane.error.as_ref().filter(|_| !told.contains(&place)) {
                output::note(format_args!(
                    "Waiting for {place}: {}",
                    output::escape(&error.message)
                ));
                told.push(place);
            }
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}

/// It judges by what is stored, now that nothing runs.
async fn report(
    config: &Config,
    (names, stopped): (&[String], &[String]),
    last: Option<Status>,
) -> Result<(), Failure> {
    let mut status = runtime::status(config).await?;
    for (name, earlier) in last.into_iter().flat_map(|it| it.consumers) {
        let lanes = status.consumers.get_mut(&name).into_iter().flat_map(|it| &mut it.targets);
        lanes.zip(earlier.targets).for_each(|(lane, earlier)| lane.error = earlier.error);
    }
    let (left, folder) = (status.leftovers(config, names), config.folder.dir.display());
    for name in stopped {
        output::note(format_args!("`{name}` is stopped until `forebay start {name}`."));
    }
    if !left.is_empty() {
        let left: Vec<_> = left.iter().map(|line| output::escape(line)).collect();
        return Err(Failure::runtime(format!("{folder} still holds:\n  {}", left.join("\n  "))));
    }
    let others = status.consumers.keys().any(|name| !names.contains(name)) && !names.is_empty();
    let of = if others { format!(" of `{}`", names.join("`, `")) } else { String::new() };
    output::line(format_args!("Drained: no message{of} is in {folder} alone."))
}
