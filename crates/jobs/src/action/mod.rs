//! The components that act on the world. Dropping a running one stops it.

mod command;
mod http;
mod publish;
mod sql;

use std::sync::Arc;
use std::time::Duration;

use forebay_core::settings::SettingError;
use forebay_core::units::Span;
use forebay_core::{Database, Destination};

pub(crate) use self::publish::start_publisher;
use crate::Job;
use crate::project::Environment;
use crate::task_log::Output;
use crate::variable::Variables;

/// The config's connections.
pub trait Services: Send + Sync {
    /// Whether the connection exists and is of this sort. Its secrets need not be at hand.
    fn check(&self, connection: &str, need: Need) -> Result<(), SettingError>;

    fn database(&self, connection: &str) -> Result<Arc<dyn Database>, String>;

    fn destination(&self, connection: &str, name: &str) -> Result<Arc<dyn Destination>, String>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Database,
    Broker,
}

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) job: &'a Job,
    pub(crate) environment: &'a Environment,
    pub(crate) services: &'a dyn Services,
}

/// The result of one attempt at a component. The error is the failed task's message.
pub(crate) type TaskResult = Result<TaskOutput, String>;

pub(crate) struct TaskOutput {
    /// False only for an `if` whose condition does not hold.
    pub(crate) holds: bool,
    pub(crate) row_count: Option<u64>,
    pub(crate) message: String,
}

impl TaskOutput {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { holds: true, row_count: None, message: message.into() }
    }
}

pub(crate) enum Action {
    Command(command::Command),
    Sql(sql::Sql),
    Http(http::Http),
    Publish(publish::Publish),
}

impl Action {
    pub(crate) fn validate(
        &self,
        context: Context,
        variables: &Variables,
    ) -> Result<(), SettingError> {
        match self {
            Self::Command(command) => command.validate(),
            Self::Sql(sql) => sql.statements(context, variables).map(drop),
            Self::Http(http) => http.request(variables).map(drop),
            Self::Publish(publish) => publish.message(context, variables).map(drop),
        }
    }

    pub(crate) async fn run(
        &self,
        context: Context<'_>,
        variables: &Variables,
        output: &Output,
    ) -> TaskResult {
        match self {
            Self::Command(command) => command.run(&context.job.dir, variables, output).await,
            Self::Sql(sql) => within(sql.timeout, HOUR, sql.run(context, variables)).await,
            Self::Http(http) => within(http.timeout, MINUTE, http.run(context, variables)).await,
            Self::Publish(it) => within(it.timeout, MINUTE, it.run(context, variables)).await,
        }
    }
}

const MINUTE: Span = Span(Duration::from_secs(60));
const HOUR: Span = Span(Duration::from_secs(3600));
/// How much of a command's output, or of a reply, a task keeps.
pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 10;

async fn within(
    timeout: Option<Span>,
    default: Span,
    work: impl Future<Output = TaskResult>,
) -> TaskResult {
    let limit = timeout.unwrap_or(default);
    tokio::time::timeout(limit.0, work).await.unwrap_or_else(|_| Err(timed_out(limit)))
}

fn timed_out(limit: Span) -> String {
    format!("timed out after {limit} (the component's `timeout`)")
}
