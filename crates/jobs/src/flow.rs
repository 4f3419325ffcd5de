//! Running a job's graph.
//!
//! - Every component is validated before any runs. Each runs at most once: an `and` when all its
//!   inputs have come, any other at the first. Branches run side by side.
//! - A failure with no `on_failure` link fails the job, unless an `end_success` is reached. An
//!   `end_failure` wins over both.
//! - Dropping the future stops everything that it started, and the tasks so far remain.

use std::collections::BTreeSet;

use forebay_core::redact::masked;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use crate::action::{Context, TaskOutput, TaskResult};
use crate::catalog::ResolvedRequest;
use crate::component::{Component, Step, When};
use crate::run::{now_ms, tail};
use crate::task_log::{Output, TaskLog};
use crate::variable::Variables;
use crate::{Job, Task, TaskKind};

const SHOWN_VALUE_BYTES: usize = 200;
const MAX_ERROR_BYTES: usize = 8 << 10;

pub(crate) struct Flow<'a> {
    resolved: ResolvedRequest<'a>,
    pub(crate) log: TaskLog,
}

/// Where a component runs.
#[derive(Clone, Copy)]
struct Scope<'a> {
    job: &'a Job,
    /// In a job that `run_job` called, the component of the requested job that led there.
    outer: Option<&'a str>,
}

impl<'a> Flow<'a> {
    pub(crate) fn new(resolved: ResolvedRequest<'a>) -> Self {
        Self { resolved, log: TaskLog::default() }
    }

    pub(crate) async fn run(&self) -> Result<(), String> {
        let scope = Scope { job: self.resolved.job, outer: None };
        self.run_job(scope, &self.resolved.variables).await
    }

    fn context(&self, job: &'a Job) -> Context<'a> {
        Context { job, environment: self.resolved.environment, services: self.resolved.services }
    }

    fn run_job<'b>(
        &'b self,
        scope: Scope<'a>,
        variables: &'b Variables,
    ) -> BoxFuture<'b, Result<(), String>> {
        async move {
            self.validate(scope, variables)?;
            self.execute(scope, variables).await
        }
        .boxed()
    }

    fn validate(&self, scope: Scope<'a>, variables: &Variables) -> Result<(), String> {
        let validate = |component: &Component| {
            let task =
                self.begin(scope.task(TaskKind::Validate, component), scope, &Output::default());
            let checked = component.validate(self.context(scope.job), variables);
            let done = checked.map(|()| TaskOutput::new("")).map_err(|error| error.to_string());
            self.end(task, scope, done)
                .map_err(|why| format!("`{}` is not valid: {why}", component.name))
        };
        let checked: Vec<_> = scope.job.components.iter().map(validate).collect();
        checked.into_iter().try_for_each(|it| it.map(drop))
    }

    async fn execute(&self, scope: Scope<'a>, variables: &Variables) -> Result<(), String> {
        let job = scope.job;
        let mut inputs = vec![BTreeSet::new(); job.components.len()];
        let (mut outcome, mut running) = (JobOutcome::default(), FuturesUnordered::new());
        let mut finished = Some((job.start, Ok(true)));
        while let Some((from, result)) = finished {
            outcome.note(&job.components[from], &result);
            for (_, to) in job.links[from].iter().filter(|(when, _)| is_followed(*when, &result)) {
                let component = &job.components[*to];
                let needed =
                    if matches!(component.step, Step::And) { job.input_count(*to) } else { 1 };
                if inputs[*to].insert(from) && inputs[*to].len() == needed {
                    running
                        .push(self.repeat(scope, component, variables).map(|result| (*to, result)));
                }
            }
            finished = running.next().await;
        }
        outcome.into_result()
    }

    /// Runs each round until one fails. An `if` is true when it is in every round.
    async fn repeat(
        &self,
        scope: Scope<'a>,
        component: &'a Component,
        variables: &Variables,
    ) -> Result<bool, String> {
        let mut holds = true;
        for variables in component.rounds(variables).map_err(|error| error.to_string())? {
            let value = component.for_each.as_ref().map(|each| &variables[&each.variable].text);
            let value = value.map(|it| tail(&masked(it, &scope.job.secrets), SHOWN_VALUE_BYTES));
            let mut attempt = 1;
            holds &= loop {
                let (mut task, output) =
                    (scope.task(TaskKind::Execute, component), Output::default());
                (task.value, task.attempt) = (value.clone(), component.retry.map(|_| attempt));
                let task = self.begin(task, scope, &output);
                let done = self.attempt(scope, component, &variables, &output).await;
                match self.end(task, scope, done) {
                    Err(_) if component.retry.is_some_and(|it| attempt <= it.times) => attempt += 1,
                    result => break result?,
                }
                let delay = component.retry.and_then(|retry| retry.delay);
                tokio::time::sleep(delay.map(|span| span.0).unwrap_or_default()).await;
            };
        }
        Ok(holds)
    }

    async fn attempt(
        &self,
        scope: Scope<'a>,
        component: &'a Component,
        variables: &Variables,
        output: &Output,
    ) -> TaskResult {
        match &component.step {
            Step::Start | Step::EndSuccess | Step::And | Step::Or => Ok(TaskOutput::new("")),
            Step::EndFailure(end) => Err(end.text(variables).map_err(|error| error.to_string())?),
            Step::If(condition) => {
                let holds = condition.holds(variables).map_err(|error| error.to_string())?;
                Ok(TaskOutput { holds, ..TaskOutput::new(holds.to_string()) })
            }
            Step::Act(action) => action.run(self.context(scope.job), variables, output).await,
            Step::RunJob(call) => {
                let job = &self.resolved.version[&call.job];
                let scope = Scope { job, outer: scope.outer.or(Some(&component.name)) };
                let variables = call.variables(variables).map_err(|error| error.to_string())?;
                self.run_job(scope, &variables).await.map(|()| TaskOutput::new(""))
            }
        }
    }

    fn begin(&self, task: Task, scope: Scope, output: &Output) -> Option<usize> {
        self.log.begin(task, output, &scope.job.secrets)
    }

    fn end(&self, task: Option<usize>, scope: Scope, done: TaskResult) -> Result<bool, String> {
        let succeeded = done.is_ok();
        let mut done = done.unwrap_or_else(TaskOutput::new);
        done.message = masked(&done.message, &scope.job.secrets);
        self.log.end(task, succeeded, &done);
        if succeeded { Ok(done.holds) } else { Err(tail(&done.message, MAX_ERROR_BYTES)) }
    }
}

impl Scope<'_> {
    fn task(self, kind: TaskKind, component: &Component) -> Task {
        let now = now_ms();
        Task {
            kind,
            job: self.job.name.clone(),
            component: component.name.clone(),
            outer_component: self.outer.unwrap_or(&component.name).to_owned(),
            succeeded: false,
            row_count: 0,
            started_ms: now,
            ended_ms: now,
            message: String::new(),
            value: None,
            attempt: None,
            counts_rows: false,
            is_running: true,
        }
    }
}

fn is_followed(when: When, result: &Result<bool, String>) -> bool {
    match when {
        When::Next => true,
        When::OnSuccess => result.is_ok(),
        When::OnFailure => result.is_err(),
        When::OnTrue => *result == Ok(true),
        When::OnFalse => *result == Ok(false),
    }
}

#[derive(Default)]
struct JobOutcome {
    forced_success: bool,
    forced_failure: Option<String>,
    unhandled: Option<String>,
    last_failure: Option<String>,
}

impl JobOutcome {
    fn note(&mut self, component: &Component, result: &Result<bool, String>) {
        let name = &component.name;
        match (&component.step, result) {
            (Step::EndSuccess, _) => self.forced_success = true,
            (Step::EndFailure(_), Err(message)) => {
                let own = Some(message.clone()).filter(|message| !message.is_empty());
                let why = own.or(self.last_failure.clone());
                self.forced_failure
                    .get_or_insert(why.unwrap_or_else(|| format!("the job reached `{name}`")));
            }
            (_, Err(why)) => {
                let failure = self.last_failure.insert(format!("`{name}` failed: {why}"));
                if !component.links.iter().any(|(when, _)| *when == When::OnFailure) {
                    self.unhandled.get_or_insert(failure.clone());
                }
            }
            (_, Ok(_)) => {}
        }
    }

    fn into_result(self) -> Result<(), String> {
        self.forced_failure.or(self.unhandled.filter(|_| !self.forced_success)).map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{executed, run};

    const FAILS: &str = r#"type = "command", run = ["sh", "-c", "echo no disk; exit 3"]"#;
    const PASSES: &str = r#"type = "command", run = ["true"]"#;

    #[tokio::test]
    async fn the_outcome_follows_handlers_and_ends() {
        let failed = Some("`A` failed: no disk\nsh ended with exit status: 3");
        for (links, b, expected) in [
            ("on_success", PASSES, failed),
            ("next", PASSES, failed),
            ("on_failure", PASSES, None),
            ("on_failure", FAILS, Some("`B` failed: no disk\nsh ended with exit status: 3")),
            ("next", r#"type = "end_success""#, None),
            ("on_failure", r#"type = "end_failure""#, failed),
            ("on_failure", r#"type = "end_failure", message = "in ${region}""#, Some("in eu")),
        ] {
            let job =
                format!(r#"{{ name = "A", {FAILS}, {links} = ["B"] }}, {{ name = "B", {b} }}"#);
            assert_eq!(run(&[&job]).await.error.as_deref(), expected, "{job}");
        }
    }

    #[tokio::test]
    async fn end_failure_wins_over_end_success() {
        for order in [r#"["Good", "Bad"]"#, r#"["Bad", "Good"]"#] {
            let job = format!(
                r#"{{ name = "A", type = "or", next = {order} }},
                   {{ name = "Good", type = "end_success" }}, {{ name = "Bad", type = "end_failure" }}"#
            );
            assert_eq!(run(&[&job]).await.error.as_deref(), Some("the job reached `Bad`"));
        }
    }

    #[tokio::test]
    async fn branches_run_side_by_side_and_or_takes_the_first_while_and_waits_for_all() {
        // Slow ends only after the `or` has let Signal run.
        let job = r#"{ name = "A", type = "or", next = ["Slow", "Fast"] },
            { name = "Slow", type = "command", timeout = "60s", next = ["Any", "All"],
              run = ["sh", "-c", "until [ -e signal ]; do sleep 0.02; done"] },
            { name = "Fast", type = "command", run = ["true"], next = ["Any", "All"] },
            { name = "Any", type = "or", next = ["Signal"] },
            { name = "Signal", type = "command", run = ["touch", "signal"] },
            { name = "All", type = "and" }"#;
        let ending = run(&[job]).await;
        assert_eq!(executed(&ending), ["A", "Slow", "Fast", "Any", "Signal", "All"]);
        assert_eq!(ending.error, None);
    }

    #[tokio::test]
    async fn an_if_takes_one_branch() {
        for (operator, branch) in [(">", "Yes"), ("<=", "No")] {
            let job = format!(
                r#"{{ name = "A", type = "if", variable = "limit", operator = "{operator}", value = 9,
                      on_true = ["Yes"], on_false = ["No"] }},
                   {{ name = "Yes", type = "or" }}, {{ name = "No", type = "or" }}"#
            );
            assert_eq!(executed(&run(&[&job]).await), ["A", branch]);
        }
    }

    #[tokio::test]
    async fn each_round_is_retried_by_itself_and_a_called_job_fails_its_caller() {
        let caller = r#"{ name = "A", type = "run_job", job = "J1", variables = { region = "${it}!" },
            for_each = { variable = "it", values = ["a", "never", "c"] } }"#;
        let callee = r#"{ name = "A", type = "command", retry = { times = 1 }, run = ["sh", "-c",
            'echo $FOREBAY_VAR_region; [ -e $FOREBAY_VAR_it ] || { touch a c; false; }'] }"#;
        let ending = run(&[caller, callee]).await;
        let outputs =
            ending.tasks.iter().filter(|task| task.job == "J1" && !task.message.is_empty());
        let outputs: Vec<_> =
            outputs.map(|task| (task.message.lines().next().unwrap(), task.succeeded)).collect();
        assert_eq!(outputs, [("a!", false), ("a!", true), ("never!", false), ("never!", false)]);
        assert!(ending.error.unwrap().starts_with("`A` failed: `A` failed: never!"));
    }
}
