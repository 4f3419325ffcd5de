//! The trigger's settings, and the one key of a project that the API may change.

use forebay_node::config::{Key, TRIGGER};
use forebay_node::plan::checks::Test;
use forebay_node::plan::{self, checks, jobs};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::edit::{self, Edit, Proposal, Read, Saved, Settings, Update};
use super::guard;
use crate::{Api, ApiError, App, Json, Path, Reply};

const PATH: [&str; 1] = ["trigger"];

pub fn routes(api: &mut Api) {
    api.tag("The trigger and schedules");
    api.get("/trigger", "The trigger's settings", view);
    api.put("/trigger", "Change the trigger, at once", update);
    api.post("/trigger/test", "Test the trigger's source and result topics", test);
    api.put("/projects/{group}/{name}/schedules", "Switch a project's schedules, at once", switch);
}

#[derive(Serialize, JsonSchema)]
struct TriggerSettings {
    /// Null if the config has no trigger.
    settings: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TriggerTrial {
    /// The saved ones, if these are left out.
    settings: Option<Settings>,
}

#[derive(Serialize, JsonSchema)]
struct Tests {
    tests: Vec<Test>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Switch {
    revision: Option<String>,
    enabled: bool,
}

async fn view(app: App) -> Reply<Read<TriggerSettings>> {
    let config = app.config()?;
    let settings =
        config.document.get(&PATH).map(|it| guard::show(&config, &Key::table("Trigger"), it));
    edit::read(&config, TriggerSettings { settings })
}

async fn update(app: App, Json(body): Json<Update>) -> Reply<Saved> {
    let mut edit = Edit::begin(&app, Some(&body.revision), &PATH).await?;
    edit.proposal.propose("Trigger", body.settings)?;
    let is_on = edit.proposal.trial(|config| Ok(config.is_enabled(TRIGGER)))?;
    // One that is switched off needs no job, so a bad job file does not keep it on.
    edit.commit(is_on.then_some(TRIGGER)).await
}

async fn test(app: App, Json(body): Json<TriggerTrial>) -> Reply<Tests> {
    let mut proposal = Proposal::new(&app, &PATH)?;
    match body.settings {
        Some(settings) => proposal.propose("Trigger", settings)?,
        None => proposal.require_old()?,
    }
    let running = app.node.held_jobs();
    let mut plan = proposal.trial(|config| {
        plan::consumer_with(config, TRIGGER, &|| {
            jobs::setup_beside(config, true, running.as_deref())
        })
    })?;
    // Its one target is the run queue, which is no setting.
    plan.targets.clear();
    Ok(Json(Tests { tests: checks::test_endpoints(&proposal.saved, &plan).await }))
}

async fn switch(
    app: App,
    Path((group, name)): Path<(String, String)>,
    Json(body): Json<Switch>,
) -> Reply<Saved> {
    let mut edit = Edit::begin(&app, body.revision.as_deref(), &["projects"]).await?;
    let projects = jobs::projects(&edit.proposal.saved)?;
    let index = projects.iter().position(|it| it.name.group == group && it.name.project == name);
    let missing = || ApiError::not_found(format!("there is no project {group}/{name}"));
    let path = ["projects", &index.ok_or_else(missing)?.to_string(), "schedules_enabled"];
    edit.proposal.draft.set(&path, Some(&body.enabled.into()))?;
    edit.commit(None).await
}
