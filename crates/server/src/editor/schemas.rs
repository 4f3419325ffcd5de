//! The repository of schemas.

use forebay_core::blocking;
use forebay_node::config::{Config, Key};
use forebay_node::report::dead_letter;
use forebay_node::schemas::{self, Entry};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::edit::{self, Edit, Read, Revision, Saved, Settings};
use super::guard;
use crate::{Api, ApiError, App, Json, Path, Query, Reply};

const SECTION: &str = "schemas";

pub fn routes(api: &mut Api) {
    api.tag("Schemas");
    api.get("/schemas", "List the shared, built-in and inferred schemas, and who uses them", list);
    api.post("/schemas", "Add a shared schema", create);
    api.get("/schemas/{name}", "A shared schema", view);
    api.put("/schemas/{name}", "Change a shared schema for the consumers that are chosen", update);
    api.delete("/schemas/{name}", "Delete a shared schema that nothing uses", delete);
}

#[derive(Serialize, JsonSchema)]
struct Schema {
    name: String,
    /// `repository`, `built-in` or `inferred`.
    kind: &'static str,
    /// The target that declares it for itself, or that inferred it.
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
    used_by: Vec<String>,
    columns: Value,
}

#[derive(Serialize, JsonSchema)]
struct Schemas {
    schemas: Vec<Schema>,
    /// For each consumer whose schemas cannot be read, why not.
    left_out: indexmap::IndexMap<String, String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSchema {
    revision: String,
    name: String,
    columns: Vec<Settings>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SchemaUpdate {
    revision: String,
    columns: Vec<Settings>,
    /// The consumers that take the change. The others keep the old columns as their own.
    propagate: Vec<String>,
}

/// With the columns as they are written, so that no reference is looked up.
fn describe(config: &Config, Entry { name, kind, target, used_by, schema, path }: Entry) -> Schema {
    let columns = match path.and_then(|path| config.document.get(&path)) {
        Some(written) => {
            guard::show(config, &Key::table("SchemaSettings"), written)["columns"].take()
        }
        None => serde_json::json!(schema.columns),
    };
    Schema { name, kind, target, used_by, columns }
}

async fn list(app: App) -> Reply<Read<Schemas>> {
    let config = app.config()?;
    let mut left_out = indexmap::IndexMap::new();
    let leave_out = |name: &str, why: forebay_node::Failure| {
        _ = left_out.insert(name.into(), why.in_one_line())
    };
    let entries = blocking(|| schemas::all(&config, leave_out))?;
    let schemas = entries.into_iter().map(|entry| describe(&config, entry)).collect();
    edit::read(&config, Schemas { schemas, left_out })
}

async fn view(app: App, Path(name): Path<String>) -> Reply<Read<Schema>> {
    let config = app.config()?;
    let entry = schemas::repository_entries(&config)?.into_iter().find(|it| it.name == name);
    let missing = || ApiError::not_found(format!("there is no shared schema `{name}`"));
    edit::read(&config, describe(&config, entry.ok_or_else(missing)?))
}

fn table(columns: Vec<Settings>) -> Settings {
    Settings::from_iter([("columns".to_owned(), columns.into())])
}

async fn create(app: App, Json(body): Json<NewSchema>) -> Reply<Saved> {
    let mut edit = Edit::add(&app, Some(&body.revision), &[SECTION, &body.name]).await?;
    edit.proposal.propose("SchemaSettings", table(body.columns))?;
    edit.commit(None).await
}

async fn update(
    app: App,
    Path(name): Path<String>,
    Json(body): Json<SchemaUpdate>,
) -> Reply<Saved> {
    let mut edit = Edit::existing(&app, &body.revision, &[SECTION, &name]).await?;
    let (proposal, followers) = (&mut edit.proposal, &body.propagate);
    let new = proposal.admit("SchemaSettings", table(body.columns))?.value;
    if proposal.old() != Some(&new) {
        let beside_choice = |failure| ApiError::from(failure).field("propagate");
        schemas::leave_behind(&proposal.saved, &mut proposal.draft, &name, followers)
            .map_err(beside_choice)?;
        proposal.set(Some(&new))?;
        proposal.trial(schemas::repository)?;
        // A running lane stores its columns a moment after it has delivered them.
        let consumers = app.node.status().consumers;
        for (name, status) in consumers.iter().filter(|it| followers.contains(it.0)) {
            dead_letter::read(&app.node.folder, name, status, |lane| lane.delivered).await?;
        }
        let checked = proposal.trial(|it| {
            followers.iter().try_for_each(|name| schemas::check_lanes(it, name).map(drop))
        });
        checked.map_err(
            |error| if error.field.is_some() { error } else { error.field("propagate") },
        )?;
    }
    edit.commit(None).await
}

async fn delete(app: App, Path(name): Path<String>, Query(query): Query<Revision>) -> Reply<Saved> {
    let mut edit = Edit::existing(&app, &query.revision, &[SECTION, &name]).await?;
    edit::require_unused(&name, &schemas::users(&edit.proposal.saved, &name))?;
    edit.proposal.set(None)?;
    edit.commit(None).await
}
