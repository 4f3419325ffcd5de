//! A job's run.

use forebay_core::Timestamp;
use forebay_jobs::{Run, RunState, Starter, Task, TaskKind};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, JsonSchema)]
pub struct RunSummary {
    run_id: String,
    group: String,
    project: String,
    version: String,
    environment: String,
    job: String,
    /// Those that the request set, each as text.
    variables: IndexMap<String, String>,
    manual: bool,
    started_by: Starter,
    request_message_id: Option<String>,
    state: RunState,
    enqueued_at: String,
    started_at: Option<String>,
    ended_at: Option<String>,
    /// Why it failed.
    message: Option<String>,
    row_count: u64,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Run")]
pub struct WholeRun {
    #[serde(flatten)]
    summary: RunSummary,
    /// Why a queued run has not started.
    pub waits_because: Option<String>,
    /// While it runs, those so far, with the output so far.
    pub tasks: Vec<TaskReport>,
}

/// What only the running process knows of a run.
#[derive(Default, Serialize, Deserialize)]
pub struct RunProgress {
    /// Each with whether it still runs.
    pub tasks: Vec<(bool, Task)>,
    pub obstacle: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Task")]
pub struct TaskReport {
    #[serde(rename = "type")]
    pub kind: TaskKind,
    pub job: String,
    pub component: String,
    /// The value of `for_each` that it ran for.
    pub value: Option<String>,
    /// From 1, for a component that has `retry`.
    pub attempt: Option<u32>,
    pub state: RunState,
    pub row_count: u64,
    /// Whether `row_count` means something for this task.
    pub counts_rows: bool,
    started_at: String,
    /// For a task that runs, the present.
    ended_at: String,
    #[serde(skip)]
    pub took_ms: i64,
    pub message: String,
}

pub fn time(millis: i64) -> String {
    Timestamp::from_micros(millis.saturating_mul(1000)).to_string()
}

impl RunSummary {
    pub fn of(run: &Run) -> Self {
        let (request, ending) = (run.request.clone(), run.ending.as_ref());
        let as_text =
            |(name, json): (String, String)| (name, serde_json::from_str(&json).unwrap_or(json));
        Self {
            run_id: run.id.clone(),
            group: request.project.group,
            project: request.project.project,
            version: request.version,
            environment: request.environment,
            job: request.job,
            variables: request.variables.into_iter().map(as_text).collect(),
            manual: run.is_manual,
            started_by: run.starter(),
            request_message_id: run.request_message_id.clone(),
            state: run.state(),
            enqueued_at: time(run.enqueued_ms),
            started_at: run.started_ms.map(time),
            ended_at: ending.map(|it| time(it.ended_ms)),
            message: ending.and_then(|it| it.error.clone()),
            row_count: ending.map_or(0, |it| it.row_count),
        }
    }
}

impl WholeRun {
    pub fn of(run: &Run) -> Self {
        Self::with_progress(run, RunProgress::default())
    }

    pub fn with_progress(run: &Run, progress: RunProgress) -> Self {
        let report = |is_running, task: &Task| TaskReport {
            kind: task.kind,
            job: task.job.clone(),
            component: task.component.clone(),
            value: task.value.clone(),
            attempt: task.attempt,
            state: if is_running {
                RunState::Running
            } else {
                RunState::of_outcome(task.succeeded)
            },
            row_count: task.row_count,
            counts_rows: task.counts_rows || task.row_count > 0,
            took_ms: task.ended_ms - task.started_ms,
            started_at: time(task.started_ms),
            ended_at: time(task.ended_ms),
            message: task.message.clone(),
        };
        let tasks = match &run.ending {
            Some(ending) => ending.tasks.iter().map(|task| report(false, task)).collect(),
            None => progress.tasks.iter().map(|(is_running, it)| report(*is_running, it)).collect(),
        };
        Self { summary: RunSummary::of(run), waits_because: progress.obstacle, tasks }
    }
}
