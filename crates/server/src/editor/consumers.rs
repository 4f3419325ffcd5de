//! Consumers as the config has them.

use forebay_core::{blocking, engine::ConsumerState, units::counted};
use forebay_node::config::{Config, Key, TRIGGER};
use forebay_node::plan::checks::{self, LaneReport, Test};
use forebay_node::runtime::Request;
use forebay_node::{plan, schemas};
use forebay_rows::LaneStatus;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::edit::{self, Edit, Proposal, Read, Revision, Saved, Settings, Update};
use super::review::Review;
use super::sample::{BODY_BYTES, SampleMessage, records_of};
use super::{guard, preview};
use crate::{Api, ApiError, App, Json, Path, Query, Reply};

const SECTION: &str = "consumers";

pub fn routes(api: &mut Api) {
    api.tag("Consumers in the config");
    api.get("/config/consumers", "List the consumers' settings", list);
    api.post("/config/consumers", "Add a consumer", create);
    api.get("/config/consumers/{name}", "A consumer's settings and guarantees", view);
    api.put("/config/consumers/{name}", "Change a consumer that is stopped", update);
    api.delete("/config/consumers/{name}", "Delete a stopped consumer with no backlog", delete);
    api.post("/config/consumers/{name}/detach-schema", "Change its schema to built-in", detach);
    api.post("/consumer-check", "Validate a consumer without saving it", check);
    api.post("/preview", "The rows that messages would give", preview::preview);
}

#[derive(Serialize, JsonSchema)]
struct ConsumerSettings {
    name: String,
    settings: Value,
}

#[derive(Serialize, JsonSchema)]
struct Consumers {
    consumers: Vec<ConsumerSettings>,
}

#[derive(Serialize, JsonSchema)]
struct ConsumerDetails {
    #[serde(flatten)]
    consumer: ConsumerSettings,
    running: bool,
    guarantees: Vec<LaneReport>,
    warnings: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewConsumer {
    revision: String,
    name: String,
    settings: Settings,
    /// `false` leaves it stopped.
    start: Option<bool>,
    /// Forget the deleted consumer whose place and columns it would otherwise go on with.
    #[serde(default)]
    afresh: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ConsumerTrial {
    /// The saved consumer that the settings change, if any.
    name: Option<String>,
    settings: Settings,
    /// Also test its source and targets.
    #[serde(default)]
    connect: bool,
    /// Also say what saving it would lose, strand or inherit.
    #[serde(default)]
    review: bool,
    /// For a review, the name that a new consumer is to have.
    new_name: Option<String>,
    /// For a review, as a preview returned them.
    #[serde(default)]
    messages: Vec<SampleMessage>,
}

#[derive(Serialize, JsonSchema)]
struct Checked {
    guarantees: Vec<LaneReport>,
    warnings: Vec<String>,
    tests: Vec<Test>,
    #[serde(flatten)]
    review: Review,
}

fn settings_of(config: &Config, name: &str) -> Result<ConsumerSettings, ApiError> {
    let settings =
        guard::show(config, &Key::table("Consumer"), edit::existing(config, &[SECTION, name])?);
    Ok(ConsumerSettings { name: name.to_owned(), settings })
}

async fn list(app: App) -> Reply<Read<Consumers>> {
    let config = app.config()?;
    let names = config.consumer_names.iter().filter(|name| *name != TRIGGER);
    let consumers = names.map(|name| settings_of(&config, name)).collect::<Result<_, _>>()?;
    edit::read(&config, Consumers { consumers })
}

/// An invalid consumer is shown too, so that it can be corrected.
async fn view(app: App, Path(name): Path<String>) -> Reply<Read<ConsumerDetails>> {
    let proposal = Proposal::new(&app, &[SECTION, &name])?;
    let consumer = settings_of(&proposal.saved, &name)?;
    let (guarantees, warnings) = match blocking(|| plan::consumer(&proposal.saved, &name)) {
        Ok(plan) => (checks::guarantees(&plan), plan.warnings().collect()),
        Err(failure) => (Vec::new(), vec![proposal.locate(failure).error]),
    };
    let running = app.node.is_running(&name);
    edit::read(&proposal.saved, ConsumerDetails { consumer, running, guarantees, warnings })
}

async fn create(app: App, Json(body): Json<NewConsumer>) -> Reply<Saved> {
    let mut edit = Edit::add(&app, Some(&body.revision), &[SECTION, &body.name]).await?;
    edit.proposal.propose("Consumer", body.settings)?;
    commit_new(edit, &body.name, body.start.unwrap_or(true), body.afresh).await
}

/// Adds a consumer and starts it afresh. `from` must be taken from the config, as it is not guarded.
pub async fn add_consumer(
    app: &App,
    name: &str,
    from: Value,
    rest: Settings,
) -> Result<(), ApiError> {
    let mut edit = Edit::add(app, None, &[SECTION, name]).await?;
    let mut table = Settings::from_iter([("from".to_owned(), Value::Null)]);
    if let Value::Object(rest) = edit.proposal.admit("Consumer", rest)?.value {
        table.extend(rest);
    }
    table.insert("from".into(), from);
    edit.proposal.set(Some(&table.into()))?;
    drop(commit_new(edit, name, true, true).await?);
    if !app.node.is_running(name) {
        app.node.change(Request::Start(name.to_owned())).await?;
    }
    Ok(())
}

async fn commit_new(edit: Edit<'_>, name: &str, start: bool, is_afresh: bool) -> Reply<Saved> {
    let before_saving = |config: &Config| {
        let folder = &config.folder;
        while is_afresh && let Some(earlier) = folder.predecessor(&plan::consumer(config, name)?) {
            folder.forget_consumer(&earlier)?;
        }
        folder.set_stopped(name, !start)
    };
    edit.commit_with(Some(name), before_saving).await
}

async fn begin_stopped<'a>(app: &'a App, revision: &str, name: &str) -> Result<Edit<'a>, ApiError> {
    let edit = Edit::existing(app, revision, &[SECTION, name]).await?;
    if app.node.is_running(name) {
        return Err(ApiError::conflict(format!("`{name}` is running; stop it first")));
    }
    Ok(edit)
}

async fn update(app: App, Path(name): Path<String>, Json(body): Json<Update>) -> Reply<Saved> {
    let mut edit = begin_stopped(&app, &body.revision, &name).await?;
    edit.proposal.propose("Consumer", body.settings)?;
    edit.commit(Some(&name)).await
}

async fn delete(app: App, Path(name): Path<String>, Query(query): Query<Revision>) -> Reply<Saved> {
    let mut edit = begin_stopped(&app, &query.revision, &name).await?;
    let status = blocking(|| app.node.folder.stored_status(&name));
    let total = |count: fn(&LaneStatus) -> u64| status.targets.iter().map(count).sum::<u64>();
    let (dead_letters, late_rows) =
        (total(|it| it.dead_letters), total(|it| it.stages.late_rows_kept));
    let open_windows = total(|it| it.stages.open_windows);
    let obstacle = if status.state == ConsumerState::Halted {
        let why = status.error.map(|it| it.message).unwrap_or_default();
        format!("may have a backlog, but its spool cannot be read: {why}")
    } else if status.spool.undelivered > 0 {
        let backlog = counted(status.spool.undelivered, "undelivered message");
        format!("has {backlog}; start it to deliver them, or skip them")
    } else if dead_letters > 0 {
        format!("has {}; replay or drop them first", counted(dead_letters, "dead letter"))
    } else if late_rows > 0 {
        format!("has {}; drop them first", counted(late_rows, "late row"))
    } else {
        edit.proposal.set(None)?;
        let mut saved = edit.commit(None).await?;
        // They are no obstacle, since the last ones may never close.
        if open_windows > 0 {
            let windows = counted(open_windows, "open window");
            saved.0.changes.warnings.push(format!(
                "`{name}` leaves {windows} undelivered in its spool; add it again to go on"
            ));
        }
        return Ok(saved);
    };
    Err(ApiError::conflict(format!("`{name}` {obstacle}")))
}

async fn detach(app: App, Path(name): Path<String>, Json(body): Json<Revision>) -> Reply<Saved> {
    let mut edit = Edit::existing(&app, &body.revision, &[SECTION, &name]).await?;
    schemas::detach(&edit.proposal.saved, &mut edit.proposal.draft, &name)?;
    edit.commit(None).await
}

async fn check(app: App, Json(body): Json<ConsumerTrial, BODY_BYTES>) -> Reply<Checked> {
    let mut proposal = match &body.new_name {
        Some(name) => {
            edit::require_plain_name(name)?;
            let proposal = Proposal::new(&app, &[SECTION, name])?;
            proposal.require_new().map(|()| proposal)?
        }
        None => Proposal::of_trial(&app, SECTION, body.name.as_deref())?,
    };
    proposal.propose("Consumer", body.settings)?;
    let plan = proposal.trial(|config| {
        let plan = plan::consumer(config, proposal.name())?;
        if plan.config.lanes.iter().any(|lane| lane.run_job.is_some()) {
            let running = app.node.held_jobs();
            plan::jobs::setup_beside(config, false, running.as_deref())?;
        }
        Ok(plan)
    })?;
    let (config, records) = (proposal.draft.config()?, records_of(body.messages)?);
    let tests =
        if body.connect { checks::test_endpoints(&config, &plan).await } else { Vec::new() };
    let review = match body.review {
        true => Review::of(&proposal.saved, &config, &plan, records).await,
        false => Review::default(),
    };
    let warnings = plan.warnings().collect();
    Ok(Json(Checked { guarantees: checks::guarantees(&plan), warnings, tests, review }))
}
