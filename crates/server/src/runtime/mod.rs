//! The routes that watch and steer what runs. None of them writes the config itself.

mod changelogs;
mod dead_letters;
mod history;
mod jobs;
mod lanes;
mod late_rows;
mod metrics;
mod overview;

use axum::http::Method;
use forebay_core::settings::SettingError;
use forebay_node::runtime::{Outcome, Request, Status};
use forebay_rows::ConsumerStatus;

pub use self::history::History;
use super::{Api, ApiError, App, Done, Json, Path, Reply};

const DEFAULT_PAGE: usize = 50;
const LARGEST_PAGE: usize = 500;

pub fn routes(api: &mut Api) {
    let summary = "Prometheus metrics; `metrics_token` opens it too";
    api.add(Method::GET, "/metrics", summary, metrics::scrape);
    api.tag("Consumers");
    api.get("/status", "Each consumer's state and counts", status);
    api.get("/overview", "The status, with recent rates, backlogs and errors", overview::get);
    api.post("/consumers/{name}/start", "Start it, or restart it with the config as it is", start);
    api.post("/consumers/{name}/stop", "Stop it until it is started again", stop);
    api.post("/consumers/{name}/drain", "Take no more, and deliver what it holds", drain);
    lanes::routes(api);
    dead_letters::routes(api);
    late_rows::routes(api);
    changelogs::routes(api);
    jobs::routes(api);
}

async fn status(app: App) -> Json<Status> {
    Json(app.node.status())
}

async fn start(app: App, Path(name): Path<String>) -> Reply<Done> {
    require_known(&app, &name)?;
    change(&app, Request::Start(name)).await
}

async fn stop(app: App, Path(name): Path<String>) -> Reply<Done> {
    require_known(&app, &name)?;
    change(&app, Request::Stop(name)).await
}

async fn drain(app: App, Path(name): Path<String>) -> Reply<Done> {
    require_known(&app, &name)?;
    change(&app, Request::Drain(name)).await
}

async fn change(app: &App, request: Request) -> Reply<Done> {
    Ok(Done::new(match app.node.change(request).await? {
        Outcome::Done(what) => what,
        Outcome::Inspected(_) => "Done.".to_owned(),
    }))
}

/// A name becomes a path, so nothing is done with one that neither the node nor the config has.
fn require_known(app: &App, name: &str) -> Result<ConsumerStatus, ApiError> {
    if let Some(status) = app.node.status_of(name) {
        return Ok(status);
    }
    let known = app.config()?.consumer_names;
    let status = known.iter().any(|it| it == name).then(ConsumerStatus::default);
    status.ok_or_else(|| ApiError::not_found(SettingError::unknown("consumer", name, known)))
}

fn page_size(limit: Option<usize>) -> Result<usize, ApiError> {
    let limit = limit.unwrap_or(DEFAULT_PAGE);
    if (1..=LARGEST_PAGE).contains(&limit) {
        return Ok(limit);
    }
    Err(ApiError::invalid(format!("give a limit from 1 to {LARGEST_PAGE}")).field("limit"))
}
