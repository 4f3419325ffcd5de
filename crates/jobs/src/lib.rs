//! Internal to Forebay: projects, job graphs and the run ledger.
//!
//! The trigger is an ordinary consumer whose [`Trigger`] target appends requests to a ledger, so a
//! long job holds no broker's lease. The [`Runner`] takes runs from that ledger and records what
//! became of them there, which makes it the task history too. Schedules and targets' commits queue runs
//! in the same ledger.
//!
//! A request's text never becomes code: it reaches a command through its environment, SQL as a
//! bound parameter, and a URL or JSON body escaped. Its names only select among loaded jobs.

mod action;
mod call;
mod catalog;
mod component;
mod flow;
mod graph;
mod outline;
mod project;
mod queue;
mod request;
mod result;
mod run;
mod schedule;
mod task_log;
mod template;
#[cfg(test)]
mod testing;
mod variable;

pub use action::{Need, Services};
pub use call::{JobCallKeys, LaneJob};
pub use catalog::{Catalog, JobError};
pub use graph::Job;
pub use outline::VersionOutline;
pub use project::{Project, ProjectKeys, ProjectName};
pub use queue::{
    History, JobStatus, JobsStatus, Ledger, ResultTopic, RunIndex, RunQuery, Runner, Setup, Trigger,
};
pub use request::Request;
pub use run::{Ending, Landed, Origin, Run, RunState, Starter, Task, TaskKind};
pub use schedule::ScheduleStatus;
