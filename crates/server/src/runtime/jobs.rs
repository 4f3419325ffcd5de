//! Projects, their jobs, and runs.

use forebay_core::blocking;
use forebay_jobs::{JobsStatus, ProjectName, Request, Run, RunQuery, RunState, VersionOutline};
use forebay_node::Failure;
use forebay_node::plan::jobs;
use forebay_node::report::run::{RunSummary, WholeRun};
use forebay_node::runtime::JobCall;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::page_size;
use crate::{Api, ApiError, App, Done, Json, Path, Query, Reply};

pub fn routes(api: &mut Api) {
    api.tag("Jobs");
    api.get("/jobs", "List the projects, with each job's graph", projects);
    api.post("/runs", "Queue a run, whatever the switches say", start);
    api.get("/runs", "List runs and refused requests, newest first", list);
    api.get("/runs/{id}", "Show a run with its tasks", show);
    api.post("/runs/{id}/cancel", "End a queued or running run as failed", cancel);
}

#[derive(Serialize, JsonSchema)]
struct Jobs {
    status: Option<JobsStatus>,
    /// As they would run now.
    projects: Vec<ProjectOutline>,
    after_commits: Vec<AfterCommit>,
    /// Whether the files differ from the jobs that this process holds, until a reload.
    outdated: bool,
    /// Why the projects in the file cannot be read.
    error: Option<String>,
}

/// A target's `run_job`.
#[derive(Serialize, JsonSchema)]
struct AfterCommit {
    consumer: String,
    target: String,
    group: String,
    project: String,
    version: String,
    environment: String,
    job: String,
}

/// What is wrong with a job file.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "JobProblem")]
struct Problem {
    version: String,
    error: String,
}

#[derive(Serialize, JsonSchema)]
struct ProjectOutline {
    group: String,
    name: String,
    schedules_enabled: bool,
    environments: Vec<String>,
    variables: Vec<Variable>,
    versions: Vec<VersionOutline>,
    problems: Vec<Problem>,
}

#[derive(Serialize, JsonSchema)]
struct Variable {
    name: String,
    #[serde(rename = "type")]
    kind: Option<String>,
    /// By environment. One that comes from a reference is null.
    defaults: IndexMap<String, Option<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunRequest {
    group: String,
    project: String,
    version: String,
    environment: String,
    job: String,
    /// Each as text, so that a number keeps its digits.
    #[serde(default)]
    variables: IndexMap<String, String>,
}

#[derive(Serialize, JsonSchema)]
struct Queued {
    run_id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunsQuery {
    group: Option<String>,
    project: Option<String>,
    version: Option<String>,
    job: Option<String>,
    state: Option<RunState>,
    /// The `next` of the page before.
    before: Option<String>,
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
struct RunPage {
    runs: Vec<RunSummary>,
    next: Option<String>,
}

async fn projects(app: App) -> Reply<Jobs> {
    let (config, held) = (app.config()?, app.node.held_jobs());
    let loaded = blocking(|| jobs::load(&config));
    let (catalog, error) = match (&held, &loaded) {
        (Some(held), _) => (&held.catalog, loaded.as_ref().err().map(Failure::in_one_line)),
        (None, Ok(loaded)) => (&loaded.catalog, None),
        (None, Err(failure)) => return Err(failure.clone().into()),
    };
    let written = config.document.root.get("projects").and_then(Value::as_array);
    let projects = catalog.outlines().map(|(project, versions)| {
        let ProjectName { group, project: name } = project.name.clone();
        let table =
            written.into_iter().flatten().find(|it| it["group"] == group && it["name"] == name);
        let problems =
            loaded.iter().flat_map(|it| &it.problems).filter(|it| it.project == project.name);
        let problem = |it: &jobs::Problem| Problem {
            version: it.version.clone(),
            error: it.failure.in_one_line(),
        };
        ProjectOutline {
            schedules_enabled: project.schedules_enabled,
            environments: project.environment_names().into_iter().map(Into::into).collect(),
            variables: entries(table.and_then(|it| it.get("variables")))
                .map(Variable::of)
                .collect(),
            problems: problems.map(problem).collect(),
            group,
            name,
            versions,
        }
    });
    let status = match app.node.jobs_status() {
        None => blocking(|| app.node.folder.stored_jobs_status(&config))?,
        live => live,
    };
    let lane_jobs = held.iter().flat_map(|it| &it.lane_jobs).map(|it| {
        let Request { project: ProjectName { group, project }, version, environment, job, .. } =
            it.request.clone();
        let (consumer, target) = (it.consumer.clone(), it.target.clone());
        AfterCommit { consumer, target, group, project, version, environment, job }
    });
    let digest = loaded.as_ref().ok().map(jobs::Loaded::digest);
    Ok(Json(Jobs {
        status,
        projects: projects.collect(),
        after_commits: lane_jobs.collect(),
        outdated: held.as_ref().is_some_and(|it| Some(it.digest) != digest),
        error,
    }))
}

fn entries(table: Option<&Value>) -> impl Iterator<Item = (&String, &Value)> {
    table.and_then(Value::as_object).into_iter().flatten()
}

impl Variable {
    /// From the config as it is written, where a reference is still a table.
    fn of((name, written): (&String, &Value)) -> Self {
        let shown = |value: &Value| match value {
            Value::String(text) => Some(text.clone()),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        };
        let defaults = entries(written.get("defaults")).map(|(key, it)| (key.clone(), shown(it)));
        Self { name: name.clone(), kind: shown(&written["type"]), defaults: defaults.collect() }
    }
}

async fn start(app: App, Json(asked): Json<RunRequest>) -> Reply<Queued> {
    let RunRequest { group, project, version, environment, job, variables } = asked;
    let variables = variables.into_iter().map(|(name, text)| (name, Value::from(text).to_string()));
    let project = ProjectName { group, project };
    let request = Request { project, version, environment, job, variables: variables.collect() };
    let queued = app.node.open_runner().await?.enqueue(request).await;
    Ok(Json(Queued { run_id: queued.map_err(ApiError::invalid)? }))
}

async fn list(app: App, Query(asked): Query<RunsQuery>) -> Reply<RunPage> {
    let query = RunQuery {
        id: None,
        group: asked.group.as_deref(),
        project: asked.project.as_deref(),
        version: asked.version.as_deref(),
        job: asked.job.as_deref(),
        state: asked.state,
        before: asked.before.as_deref(),
    };
    let limit = page_size(asked.limit)?;
    let runs = blocking(|| app.node.runs(&query, limit + 1))?;
    let next = (runs.len() > limit).then(|| runs[1].id.clone());
    Ok(Json(RunPage { runs: runs.iter().rev().take(limit).map(RunSummary::of).collect(), next }))
}

fn find(app: &App, id: &str) -> Result<Run, ApiError> {
    let found =
        blocking(|| app.node.runs(&RunQuery { id: Some(id), ..RunQuery::default() }, 1))?.pop();
    found.ok_or_else(|| ApiError::not_found(format!("the history has no run `{id}`")))
}

async fn show(app: App, Path(id): Path<String>) -> Reply<WholeRun> {
    // In this order, a run that ends meanwhile has its tasks either way.
    let progress = app.node.progress_of(&id);
    Ok(Json(WholeRun::with_progress(&find(&app, &id)?, progress)))
}

async fn cancel(app: App, Path(id): Path<String>) -> Reply<Done> {
    if find(&app, &id)?.ending.is_some() {
        return Err(ApiError::conflict(format!("run {id} has already ended")));
    }
    app.node.answer(JobCall::Cancel(id.clone())).await?;
    Ok(Done::new(format!("Run {id} has ended.")))
}
