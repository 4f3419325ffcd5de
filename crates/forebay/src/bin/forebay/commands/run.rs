//! `forebay run`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::{blocking, units::Span};
use forebay_jobs::Setup;
use forebay_node::config::Config;
use forebay_node::data::{Access, DataFolder, Listener};
use forebay_node::plan::jobs;
use forebay_node::runtime::{self, Node, Request, Status};
use forebay_node::{Failure, plan};
use forebay_server::{Manager, Server};
use tokio::signal::unix::{Signal, SignalKind};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::drain;
use super::progress::Progress;
use super::signals::{self, StopSignal};
use crate::{logging::SCREEN, output};

pub const MANAGER: Manager = &include_dir::include_dir!("$CARGO_MANIFEST_DIR/manager");
/// For the server's last replies, once the consumers have stopped.
const SERVER_GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Run only these
    #[arg(value_name = "CONSUMER")]
    consumers: Vec<String>,
    /// End once the sources have been quiet this long and all is delivered
    #[arg(long, value_name = "DURATION")]
    until_idle: Option<Span>,
    /// Leave the projects' schedules to another node
    #[arg(long, env = "FOREBAY_NO_SCHEDULES", value_parser = clap::builder::BoolishValueParser::new())]
    no_schedules: bool,
    /// Print the final status as JSON
    #[arg(long)]
    json: bool,
}

/// What ends a run, besides a signal.
#[derive(Clone, Copy)]
pub enum Until {
    Stopped,
    Idle(Duration),
    /// No source is opened. It may have a time limit.
    Drained(Option<Duration>),
}

pub async fn run(args: Args, config_path: &Path) -> Result<(), Failure> {
    let stop = StopSignal::listen()?;
    let config = Config::load(config_path)?;
    config.limit_memory();
    let until = args.until_idle.map_or(Until::Stopped, |span| Until::Idle(span.0));
    let (status, ended) =
        listen(&config, &args.consumers, (until, !args.no_schedules), &stop).await?;
    let printed = if args.json { output::json(&status) } else { Ok(()) };
    ended.and(printed)
}

/// Runs the consumers that are named, or all. Once they have started, it returns their final
/// status whether or not the run then failed.
pub async fn listen(
    config: &Config,
    named: &[String],
    (until, keeps_schedules): (Until, bool),
    stop: &StopSignal,
) -> Result<(Status, Result<(), Failure>), Failure> {
    let hangups = signals::listen(SignalKind::hangup())?;
    let folder = &config.folder;
    let is_drain = matches!(until, Until::Drained(_));
    let chosen = if is_drain { named.to_vec() } else { choose(config, named)? };
    let plans = plan::all(config, &chosen)?;
    blocking(|| folder.refuse_repeats(config, &plans))?;
    let has_jobs = jobs::starts_runs_itself(config) && !is_drain;
    let jobs = has_jobs.then(|| jobs::setup(config, false)).transpose()?;
    jobs.iter().flat_map(jobs::warnings).for_each(|warning| tracing::warn!("{warning}"));
    let server = config.server()?;
    let _lock = tokio::select! {
        lock = take(folder) => lock?,
        () = stop.wait() => return Ok((Status::default(), Ok(()))),
    };
    let node = blocking(|| Node::new(config, plans, named));
    let server = match server {
        Some(server) => Some(Server::bind(server, folder, &node.notices).await?),
        None => None,
    };
    if let Some(server) = server.as_ref().filter(|_| io::stderr().is_terminal()) {
        let link = server.sign_in_link();
        SCREEN.suspend(|| output::note(format_args!("\nOpen the manager (once): {link}\n")));
    }
    let mut control = JoinSet::new();
    control.spawn(node.clone().serve(Listener::bind(&folder.dir)?));
    let (stop_serving, serving_stops) = oneshot::channel::<()>();
    let stopped = async move { serving_stops.await.unwrap_or(()) };
    let serving = server.map(|server| tokio::spawn(server.serve(node.clone(), MANAGER, stopped)));
    let mut progress = Progress::new();
    let ended = tokio::select! {
        ended = work(&node, &chosen, until, (jobs, keeps_schedules), hangups, &mut progress) => ended,
        () = stop.wait() => Ok(()),
    };
    let is_signalled = stop.has_come() && !is_drain;
    // A reload may have changed it.
    let limit = || Config::load(&config.document.path).as_ref().unwrap_or(config).stop_timeout();
    node.close(if is_signalled { limit() } else { Duration::ZERO }).await;
    drop(stop_serving);
    if let Some(serving) = serving {
        let _ = tokio::time::timeout(SERVER_GRACE, serving).await;
    }
    control.shutdown().await;
    let status = node.status();
    progress.finish(&status);
    if is_signalled {
        tell_what_is_left(config, node.status()).await;
    }
    Ok((status, ended))
}

async fn tell_what_is_left(config: &Config, mut status: Status) {
    // With the spools of consumers that have left the config.
    let stored = runtime::status(config).await.unwrap_or_default();
    stored
        .consumers
        .into_iter()
        .for_each(|(name, it)| _ = status.consumers.entry(name).or_insert(it));
    let left = status.leftovers(config, &Vec::from_iter(status.consumers.keys().cloned()));
    left.iter().for_each(|line| tracing::warn!("left on this disk: {line}"));
    if left.is_empty() {
        tracing::info!("stopped; no message is on this disk alone");
    }
}

fn choose(config: &Config, named: &[String]) -> Result<Vec<String>, Failure> {
    let why_not = |name: &str| match (config.is_enabled(name), config.folder.is_stopped(name)) {
        (false, _) => Some(format!("`{name}` has `enabled = false` in the config")),
        (_, true) => Some(format!("`{name}` is stopped until `forebay start {name}`")),
        _ => None,
    };
    for name in named {
        config.require_consumer(name)?;
        why_not(name).map_or(Ok(()), |why| Err(Failure::usage(why)))?;
    }
    if config.consumer_names.is_empty() && !config.has_server() && !jobs::starts_runs_itself(config)
    {
        let path = config.document.path.display();
        return Err(Failure::usage(format!("{path} has no consumer; add [consumers.NAME]")));
    }
    let mut chosen = config.consumer_names.clone();
    chosen.retain(|name| named.is_empty() || named.contains(name));
    chosen.retain(|name| why_not(name).inspect(|why| tracing::info!("{why}")).is_none());
    Ok(chosen)
}

async fn take(folder: &DataFolder) -> Result<File, Failure> {
    let Access::Held(lock) = folder.access().await? else { return Err(folder.in_use()) };
    // A signal is seen only after this, which leaves no half-made key behind.
    blocking(|| folder.keys_or_create())?;
    Ok(lock)
}

async fn work(
    node: &Arc<Node>,
    chosen: &[String],
    until: Until,
    (jobs, keeps_schedules): (Option<Setup>, bool),
    hangups: Signal,
    progress: &mut Progress,
) -> Result<(), Failure> {
    if let Until::Drained(limit) = until {
        for name in chosen {
            node.change(Request::Drain(name.clone())).await?;
        }
        return drain::wait(chosen, limit, async || Ok(node.status())).await;
    }
    node.open(chosen).await?;
    blocking(|| node.keep_jobs(jobs, keeps_schedules));
    tracing::info!("ready, with {}", output::counted(chosen.len() as u64, "consumer"));
    // On a task of its own, so that a stop waits for a reload and does not cut it.
    tokio::spawn(node.clone().reload_on(hangups));
    let end = async {
        match until {
            Until::Idle(idle) => node.until_idle(idle).await,
            _ => std::future::pending().await,
        }
    };
    tokio::select! {
        ended = end => ended,
        never = progress.follow(node) => match never {},
    }
}
