//! Everything that the manager's first screen shows, in one reply and with no I/O.

use forebay_core::{Notice, Timestamp};
use forebay_jobs::JobsStatus;
use forebay_node::config::TRIGGER;
use forebay_rows::ConsumerStatus;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::history::{INTERVAL, LastError, Series};
use crate::{App, Json, Query};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Only this one.
    consumer: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Overview {
    version: &'static str,
    now: String,
    /// Between two points of a history.
    interval_seconds: u64,
    jobs: Option<JobsStatus>,
    /// Those that are about no consumer in the config.
    notices: Vec<Notice>,
    consumers: Vec<ConsumerOverview>,
}

#[derive(Serialize, JsonSchema)]
struct ConsumerOverview {
    name: String,
    is_trigger: bool,
    /// Whether it takes no more, and delivers what it holds.
    is_draining: bool,
    from: Option<String>,
    /// That of its first target.
    mode: Option<&'static str>,
    spool_max_bytes: Option<u64>,
    /// Messages received a second.
    rate: f64,
    /// The messages that the slowest target lacks.
    backlog: u64,
    dead_letters: u64,
    oldest_undelivered_seconds: Option<f64>,
    last_error: Option<LastError>,
    history: Series,
    status: ConsumerStatus,
}

pub async fn get(app: App, Query(filter): Query<Filter>) -> Json<Overview> {
    let (status, now) = (app.node.status(), Timestamp::now());
    let is_wanted = |name: &String| filter.consumer.as_ref().is_none_or(|wanted| wanted == name);
    let consumers = status.consumers.into_iter().filter(|(name, _)| is_wanted(name));
    Json(Overview {
        version: env!("CARGO_PKG_VERSION"),
        now: now.to_string(),
        interval_seconds: INTERVAL.as_secs(),
        jobs: status.jobs,
        notices: status.notices,
        consumers: consumers.map(|(name, status)| describe(&app, name, status, now)).collect(),
    })
}

fn describe(app: &App, name: String, status: ConsumerStatus, now: Timestamp) -> ConsumerOverview {
    let (history, last_error) = app.history.of(&name, &status);
    let settings = app.node.with_plan(&name, |plan| {
        let mode = plan.config.lanes.first().map(|lane| lane.mode.into_str());
        (Some(plan.config.from.shown.clone()), mode, Some(plan.config.spool_max_bytes()))
    });
    let (from, mode, spool_max_bytes) = settings.unwrap_or_default();
    let oldest = status.spool.oldest_undelivered_at;
    ConsumerOverview {
        is_trigger: name == TRIGGER,
        is_draining: app.node.is_draining(&name),
        name,
        from,
        mode,
        spool_max_bytes,
        rate: history.rate.back().copied().unwrap_or(0.0),
        backlog: status.spool.undelivered,
        dead_letters: status.targets.iter().map(|lane| lane.dead_letters).sum(),
        oldest_undelivered_seconds: oldest.map(|at| now.since(at).as_secs_f64()),
        last_error,
        history,
        status,
    }
}
