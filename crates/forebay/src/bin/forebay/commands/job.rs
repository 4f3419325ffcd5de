//! `forebay job`.

use clap::Subcommand;
use forebay_jobs::{JobCallKeys, Run, RunIndex, RunQuery, RunState, TaskKind};
use forebay_node::Failure;
use forebay_node::config::Config;
use forebay_node::plan::jobs;
use forebay_node::report::run::{WholeRun, time};
use forebay_node::runtime::{JobCall, Request, progress_of};

use super::admin;
use crate::output::{self, Table, grouped};

const MESSAGE_COLUMNS: usize = 60;

#[derive(Subcommand)]
pub enum Job {
    /// Run a job now, whatever the switches say, and wait for it; exit 1 if it fails
    Run(RunArgs),
    /// List runs and refused requests, or show one with its tasks
    History(HistoryArgs),
    /// End a queued or running run as failed
    Cancel { run_id: String },
    /// Set damage to the run ledger aside
    Repair,
}

#[derive(clap::Args)]
pub struct RunArgs {
    job: String,
    /// Each of these four may be left out where there is only one
    #[arg(long)]
    group: Option<String>,
    #[arg(long)]
    project: Option<String>,
    #[arg(long)]
    version: Option<String>,
    #[arg(long, visible_alias = "env")]
    environment: Option<String>,
    /// Set a variable
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = parse_variable)]
    variables: Vec<(String, String)>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct HistoryArgs {
    run_id: Option<String>,
    /// Only runs of this job
    #[arg(long)]
    job: Option<String>,
    /// Only runs that failed or were refused
    #[arg(long)]
    failed: bool,
    /// How many of the newest to show
    #[arg(long, default_value_t = 50)]
    limit: usize,
    /// Print JSON, with every task
    #[arg(long)]
    json: bool,
}

impl Job {
    pub async fn run(self, config: &Config) -> Result<(), Failure> {
        match self {
            Self::Run(args) => run(args, config).await,
            Self::History(args) => history(&args, config).await,
            Self::Cancel { run_id } => {
                JobCall::Cancel(run_id.clone()).carry_out(config).await?;
                output::line(format_args!("Run {run_id} has ended."))
            }
            Self::Repair => admin::ask(Request::RepairLedger, config).await,
        }
    }
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

async fn run(args: RunArgs, config: &Config) -> Result<(), Failure> {
    let RunArgs { job, group, project, version, environment, .. } = args;
    let variables = args.variables.into_iter().map(|(name, text)| (name, text.into())).collect();
    let call = JobCallKeys { job, group, project, version, environment, variables };
    let request = call.request(jobs::projects(config)?.iter()).map_err(|mut error| {
        error.path.clear();
        error.help = error.help.map(|help| help.replace("name the `", "add `--"));
        Failure::usage(error)
    })?;
    let Some(run) = JobCall::Run(request).carry_out(config).await? else { return Ok(()) };
    let whole = WholeRun::of(&run);
    let printed = if args.json { output::json(&whole) } else { print_run(&run, &whole) };
    match run.ending.and_then(|ending| ending.error) {
        None => printed,
        // Refused before it began: the call was wrong.
        Some(why) if run.started_ms.is_none() => Err(Failure::usage(output::escape(&why))),
        Some(_) => Err(Failure::runtime(format!("run {} failed", run.id))),
    }
}

async fn history(args: &HistoryArgs, config: &Config) -> Result<(), Failure> {
    let query = RunQuery {
        id: args.run_id.as_deref(),
        job: args.job.as_deref(),
        state: args.failed.then_some(RunState::Failed),
        ..RunQuery::default()
    };
    let count = if query.id.is_some() { 1 } else { args.limit };
    let runs = config.folder.runs(&mut RunIndex::default(), &query, count)?;
    match (query.id, runs.first()) {
        (Some(id), None) => Err(Failure::usage(format!("the history has no run `{id}`"))),
        (Some(id), Some(run)) => {
            let whole = WholeRun::with_progress(run, progress_of(&config.folder, id).await?);
            if args.json { output::json(&whole) } else { print_run(run, &whole) }
        }
        (None, _) if args.json => output::json(&runs.iter().map(WholeRun::of).collect::<Vec<_>>()),
        (None, _) => print_list(&runs),
    }
}

fn took(started_ms: i64, ended_ms: i64) -> String {
    format!("{:.1}s", (ended_ms - started_ms) as f64 / 1000.0)
}

fn print_list(runs: &[Run]) -> Result<(), Failure> {
    let mut table = Table::new([
        "RUN", "ENQUEUED", "PROJECT", "ENV", "JOB", "STATE", "TOOK", "ROWS", "MESSAGE",
    ]);
    for run in runs {
        let (request, ending) = (&run.request, run.ending.as_ref());
        let error = ending.and_then(|it| it.error.as_deref()).unwrap_or_default();
        let counted =
            ending.filter(|it| it.row_count > 0 || it.tasks.iter().any(|task| task.counts_rows));
        table.row([
            run.id.clone(),
            time(run.enqueued_ms / 1000 * 1000),
            request.project.to_string(),
            request.environment.clone(),
            request.job.clone(),
            run.state().into_str().to_owned(),
            run.started_ms.zip(ending).map(|(at, it)| took(at, it.ended_ms)).unwrap_or_default(),
            counted.map(|it| grouped(it.row_count)).unwrap_or_default(),
            output::shorten(error, MESSAGE_COLUMNS).into_owned(),
        ]);
    }
    output::line(table)
}

fn print_run(run: &Run, whole: &WholeRun) -> Result<(), Failure> {
    let print_indented = |text: &str| {
        text.lines().try_for_each(|line| output::line(format_args!("    {}", output::escape(line))))
    };
    let tasks = whole.tasks.iter();
    for task in tasks.filter(|it| it.kind == TaskKind::Execute || it.state != RunState::Success) {
        let (state, mut work) = (task.state.into_str(), took(0, task.took_ms));
        work.extend(task.value.iter().map(|value| format!(", for {value}")));
        work.extend(task.attempt.filter(|it| *it > 1).map(|it| format!(", attempt {it}")));
        if task.counts_rows {
            work += &format!(", {}", output::counted(task.row_count, "row"));
        }
        let line = format!("{state:<7}  {} / {} ({work})", task.job, task.component);
        output::line(output::escape(&line))?;
        print_indented(&task.message)?;
    }
    let (job, state) = (output::escape(&run.request.job), run.state().into_str());
    output::line(format_args!("{state:<7}  {job}, run {}", run.id))?;
    let error = run.ending.as_ref().and_then(|it| it.error.as_deref());
    print_indented(error.or(whole.waits_because.as_deref()).unwrap_or_default())
}
