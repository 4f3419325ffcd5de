//! Connections: saving, testing, and listing what they hold.

use std::sync::Arc;

use forebay_core::blocking;
use forebay_node::config::{Config, as_reference, leaves, table_path};
use forebay_node::plan::checks::Test;
use forebay_node::plan::{checks, jobs};
use forebay_node::{Failure, catalog, plan};
use forebay_stores::Service;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::edit::{self, Edit, Proposal, Read, Revision, Saved, Settings, Update};
use super::forms;
use super::guard::{self, as_table, edit_in_the_file, refusal};
use crate::{Api, ApiError, App, Json, Path, Query, Reply};

const SECTION: &str = "connections";
/// Stands among a connection's users for the projects and their job files.
const JOBS: &str = "_jobs";

pub fn routes(api: &mut Api) {
    api.tag("Connections");
    let summary = "The types of connection and address, with their fields";
    api.get("/connection-types", summary, forms::types);
    api.get("/connections", "List the connections", list);
    api.post("/connections", "Add a connection", create);
    api.get("/connections/{name}", "A connection, without its secrets", view);
    api.put("/connections/{name}", "Change a connection, and restart its consumers", update);
    api.delete("/connections/{name}", "Delete a connection that nothing uses", delete);
    api.get("/connections/{name}/addresses", "List its queues, topics or tables", addresses);
    api.post("/connection-test", "Test a connection, saved or not", test);
}

#[derive(Serialize, JsonSchema)]
struct Connection {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    editable: bool,
    settings: Value,
    /// Consumers, `_trigger` and `_jobs`.
    used_by: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct Connections {
    connections: Vec<Connection>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewConnection {
    revision: String,
    name: String,
    settings: Settings,
}

/// A saved connection by `name`, a new one by `settings`, or an unsaved change by both.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ConnectionTrial {
    name: Option<String>,
    settings: Option<Settings>,
}

#[derive(Serialize, JsonSchema)]
struct Addresses {
    /// False where the protocol cannot list them.
    listed: bool,
    sources: Vec<String>,
    targets: Vec<String>,
}

/// One thing that uses a connection.
struct Use {
    connection: String,
    user: String,
    /// Whether it has a reference whose value may be sent to the connection's host.
    sends_reference: bool,
}

fn uses(config: &Config) -> Result<Vec<Use>, Failure> {
    let mut uses = Vec::new();
    for user in &config.consumer_names {
        let table = config.document.get(&table_path(user)).unwrap_or(&Value::Null);
        let targets = table["to"].as_array().into_iter().flatten();
        let others = [
            &table["from"],
            &table["success"]["to"],
            &table["failure"]["to"],
            &table["engine"],
            &table["dead_letters_to"],
        ];
        for entry in others.into_iter().chain(targets) {
            let address = config.document.resolve(&as_table(entry)["address"]).unwrap_or_default();
            uses.extend(address.as_str().map(|address| Use {
                connection: prefix(address),
                user: user.clone(),
                sends_reference: has_reference(entry),
            }));
        }
    }
    let jobs: Vec<Value> = jobs::documents(config)?.into_iter().map(|it| it.root.into()).collect();
    let projects = config.document.root.get("projects").unwrap_or(&Value::Null);
    let sends_reference = jobs.iter().chain([projects]).any(has_reference);
    let of_jobs = |name: &str| Use { connection: prefix(name), user: JOBS.into(), sends_reference };
    let mut named: Vec<_> = jobs.iter().flat_map(|job| leaves("", job)).collect();
    named.retain(|(key, _)| matches!(*key, "connection" | "to"));
    for project in projects.as_array().into_iter().flatten() {
        named.extend(leaves("", &project["connections"]));
    }
    uses.extend(named.iter().filter_map(|(_, name)| name.as_str()).map(of_jobs));
    Ok(uses)
}

fn prefix(address: &str) -> String {
    address.split(':').next().unwrap_or(address).to_owned()
}

fn has_reference(value: &Value) -> bool {
    leaves("", value).iter().any(|(_, leaf)| guard::is_env_or_file(leaf))
}

fn users(uses: &[Use], name: &str) -> Vec<String> {
    let mut users: Vec<String> =
        uses.iter().filter(|it| it.connection == name).map(|it| it.user.clone()).collect();
    users.dedup();
    users
}

fn describe(config: &Config, uses: &[Use], name: &str) -> Result<Connection, ApiError> {
    let table = edit::existing(config, &[SECTION, name])?;
    Ok(Connection {
        name: name.to_owned(),
        kind: table["type"].as_str().unwrap_or("").to_owned(),
        editable: require_editable(Some(&table["type"])).is_ok(),
        settings: guard::show(config, &config.connection_key(name), table),
        used_by: users(uses, name),
    })
}

async fn list(app: App) -> Reply<Read<Connections>> {
    let config = app.config()?;
    let uses = blocking(|| uses(&config))?;
    let connections = config.connection_names.iter().map(|name| describe(&config, &uses, name));
    edit::read(&config, Connections { connections: connections.collect::<Result<_, _>>()? })
}

async fn view(app: App, Path(name): Path<String>) -> Reply<Read<Connection>> {
    let config = app.config()?;
    edit::read(&config, describe(&config, &blocking(|| uses(&config))?, &name)?)
}

fn require_editable(kind: Option<&Value>) -> Result<(), ApiError> {
    let problem = match kind.map(|kind| (kind, catalog::by_type(kind))) {
        Some((kind, _)) if as_reference(kind).is_some() => {
            "a type in a reference could be any".into()
        }
        Some((_, Ok(connector))) if !catalog::is_editable(connector) => {
            format!("a {} connection runs programs", connector.title)
        }
        _ => return Ok(()),
    };
    Err(refusal(edit_in_the_file(format!("{problem}, and cannot be changed here")).at("type")))
}

fn propose(proposal: &mut Proposal, settings: Settings) -> Result<Arc<dyn Service>, ApiError> {
    require_editable(settings.get("type"))?;
    require_editable(proposal.old().and_then(|old| old.get("type")))?;
    let admitted =
        proposal.guarded(settings, |guard, old, new| guard.admit_connection(old, new))?;
    if admitted.has_new_host {
        let uses = blocking(|| uses(&proposal.saved))?;
        if let Some(Use { user, .. }) =
            uses.iter().find(|it| it.connection == proposal.name() && it.sends_reference)
        {
            return Err(refusal(edit_in_the_file(format!(
                "`{user}` uses this connection with a reference, whose value would go to another host"
            ))));
        }
    }
    proposal.set(Some(&admitted.value))?;
    service(proposal)
}

fn service(proposal: &Proposal) -> Result<Arc<dyn Service>, ApiError> {
    proposal.trial(|config| plan::service(config, proposal.name()).map_err(|it| config.explain(it)))
}

async fn create(app: App, Json(body): Json<NewConnection>) -> Reply<Saved> {
    let mut edit = Edit::begin(&app, Some(&body.revision), &[SECTION, &body.name]).await?;
    edit.proposal.require_new()?;
    edit::require_plain_name(&body.name)?;
    propose(&mut edit.proposal, body.settings)?;
    edit.commit(None).await
}

async fn update(app: App, Path(name): Path<String>, Json(body): Json<Update>) -> Reply<Saved> {
    let mut edit = Edit::existing(&app, &body.revision, &[SECTION, &name]).await?;
    propose(&mut edit.proposal, body.settings)?;
    edit.commit(None).await
}

async fn delete(app: App, Path(name): Path<String>, Query(query): Query<Revision>) -> Reply<Saved> {
    let mut edit = Edit::existing(&app, &query.revision, &[SECTION, &name]).await?;
    require_editable(edit.proposal.old().and_then(|old| old.get("type")))?;
    edit::require_unused(&name, &users(&blocking(|| uses(&edit.proposal.saved))?, &name))?;
    edit.proposal.set(None)?;
    edit.commit(None).await
}

async fn test(app: App, Json(body): Json<ConnectionTrial>) -> Reply<Test> {
    let mut proposal = Proposal::of_trial(&app, SECTION, body.name.as_deref())?;
    let service = match body.settings {
        Some(settings) => propose(&mut proposal, settings)?,
        None if body.name.is_some() => service(&proposal)?,
        None => return Err(ApiError::invalid("give `name`, `settings`, or both")),
    };
    Ok(Json(Test::run(format!("connection {}", proposal.name()), service.test()).await))
}

async fn addresses(app: App, Path(name): Path<String>) -> Reply<Addresses> {
    let service = service(&Proposal::of_trial(&app, SECTION, Some(&name))?)?;
    let listing = checks::in_time(service.list()).await.map_err(ApiError::unreachable)?;
    let (listed, mut listing) = (listing.is_some(), listing.unwrap_or_default());
    listing.sources.sort();
    listing.targets.sort();
    Ok(Json(Addresses { listed, sources: listing.sources, targets: listing.targets }))
}
