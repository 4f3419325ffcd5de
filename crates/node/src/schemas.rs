//! The repository of named schemas, and the schemas that consumers have of their own.

use forebay_core::settings::SettingError;
use forebay_rows::{SchemaSettings, Schemas, StoredSchema};
use indexmap::IndexSet;
use serde::Serialize;

use crate::config::{Config, ConsumerConfig, Draft, LaneConfig, Mode, TRIGGER};
use crate::tables::LaneTable;
use crate::{Failure, plan, sample};

#[derive(Serialize)]
pub struct Entry {
    pub name: String,
    /// `repository`, `built-in` or `inferred`.
    pub kind: &'static str,
    /// The target that declares it for itself, or that inferred it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    pub used_by: Vec<String>,
    #[serde(flatten)]
    pub schema: SchemaSettings,
    /// The table of the config in which its columns are written.
    #[serde(skip)]
    pub path: Option<Vec<String>>,
}

pub fn repository(config: &Config) -> Result<Schemas, Failure> {
    config.schemas().map_err(|error| config.explain(error))
}

/// Each table of a consumer that names a shared schema, its own or a target's, and that name.
fn references<'a>(config: &'a Config, consumer: &str) -> Vec<(Vec<String>, &'a str)> {
    let own = vec!["consumers".to_owned(), consumer.to_owned()];
    let targets = config.document.get(&own).and_then(|table| table["to"].as_array());
    let target = |index: usize| [&own[..], &["to".to_owned(), index.to_string()]].concat();
    let tables = [own.clone()].into_iter().chain((0..targets.map_or(0, Vec::len)).map(target));
    let named = |path: Vec<String>| {
        let name = config.document.get(&path)?["schema"].as_str()?;
        Some((path, name))
    };
    tables.filter_map(named).collect()
}

pub fn users(config: &Config, schema: &str) -> Vec<String> {
    let uses = |consumer: &&String| references(config, consumer).iter().any(|it| it.1 == schema);
    config.consumer_names.iter().filter(uses).cloned().collect()
}

pub fn repository_entries(config: &Config) -> Result<Vec<Entry>, Failure> {
    let entry = |(name, schema): (&str, &SchemaSettings)| Entry {
        name: name.to_owned(),
        kind: "repository",
        target: None,
        used_by: users(config, name),
        schema: schema.clone(),
        path: Some(vec!["schemas".to_owned(), name.to_owned()]),
    };
    Ok(repository(config)?.iter().map(entry).collect())
}

/// The schema of one target, unless it has inferred none yet.
pub fn of_lane(
    config: &Config,
    consumer: &ConsumerConfig,
    lane: &LaneConfig,
) -> Result<Option<Entry>, Failure> {
    if let Some(name) = lane.schema_name() {
        return Ok(repository_entries(config)?.into_iter().find(|entry| entry.name == name));
    }
    let spec = plan::row_spec(config, consumer, &lane.unshaped(&[]));
    let spec = spec.map_err(|error| config.explain(error))?;
    let entry = |kind, is_its_own: bool, schema| Entry {
        name: consumer.name.clone(),
        kind,
        target: is_its_own.then(|| lane.name.clone()),
        used_by: vec![consumer.name.clone()],
        schema,
        path: lane.has("schema").then(|| [lane.table_of("schema"), &["schema".into()]].concat()),
    };
    if let Some(schema) = spec.declared_schema() {
        let is_its_own = lane.has_own("schema") || lane.has_own("format");
        return Ok(Some(entry("built-in", is_its_own, schema.clone())));
    }
    if lane.mode != Mode::Payload {
        return Ok(None);
    }
    let snapshot = config.folder.snapshot(&consumer.name)?;
    let stored = StoredSchema::read(&sample::lane_state(snapshot.as_ref(), &lane.name))?;
    Ok(spec.columns_of(&stored).map(|schema| entry("inferred", true, schema)))
}

/// `on_left_out` gets each consumer whose settings or spool cannot be read here, and why.
pub fn all(
    config: &Config,
    mut on_left_out: impl FnMut(&str, Failure),
) -> Result<Vec<Entry>, Failure> {
    let mut entries = repository_entries(config)?;
    for name in config.consumer_names.iter().filter(|name| *name != TRIGGER) {
        match of_consumer(config, name) {
            Ok(own) => entries.extend(own),
            Err(failure) => on_left_out(name, failure),
        }
    }
    Ok(entries)
}

fn of_consumer(config: &Config, name: &str) -> Result<Vec<Entry>, Failure> {
    let (consumer, mut entries) = (config.consumer(name)?, Vec::<Entry>::new());
    for lane in consumer.lanes.iter().filter(|lane| lane.schema_name().is_none()) {
        let Some(entry) = of_lane(config, &consumer, lane)? else { continue };
        // Targets that share the consumer's schema give one entry.
        if entries.iter().all(|other| other.target != entry.target) {
            entries.push(entry);
        }
    }
    Ok(entries)
}

/// A target as it would read payloads if it declared no schema.
pub fn inferring(lane: &LaneConfig) -> LaneConfig {
    lane.unshaped(&["schema", "unknown"])
}

/// Gives a consumer its own copy of each schema that it names, and returns those names.
pub fn detach(config: &Config, draft: &mut Draft, consumer: &str) -> Result<String, Failure> {
    config.require_consumer(consumer)?;
    let mut names = IndexSet::new();
    for (path, name) in references(config, consumer) {
        repository(config)?.get(name).map_err(Failure::usage)?;
        draft.detach(&path, name)?;
        names.insert(name);
    }
    if names.is_empty() {
        return Err(Failure::usage(format!(
            "`{consumer}` names no schema of the repository, so it has none to detach"
        )));
    }
    Ok(Vec::from_iter(names).join("`, `"))
}

/// Before a schema changes, gives each user that is not among `followers` its own copy of it.
pub fn leave_behind(
    config: &Config,
    draft: &mut Draft,
    schema: &str,
    followers: &[String],
) -> Result<(), Failure> {
    let users = users(config, schema);
    if let Some(stranger) = followers.iter().find(|consumer| !users.contains(consumer)) {
        return Err(Failure::usage(SettingError::unknown("user of this schema", stranger, &users)));
    }
    let others = users.iter().filter(|user| !followers.contains(user));
    let tables = others.flat_map(|consumer| references(config, consumer));
    tables.filter(|(_, name)| *name == schema).try_for_each(|(path, _)| draft.detach(&path, schema))
}

/// Refuses columns that a consumer cannot read, or that its change log or table could not take even
/// after a rewrite. Says which targets need that.
pub fn check_lanes(config: &Config, name: &str) -> Result<Vec<String>, Failure> {
    let (consumer, mut rewrites) = (config.consumer(name)?, Vec::new());
    let mut tables = Vec::new();
    for lane in &consumer.lanes {
        tables.extend(LaneTable::all(config, &consumer, lane)?.into_iter().map(|it| (lane, it)));
    }
    for (lane, LaneTable { spec, stored, table, .. }) in tables {
        let Some(known) = stored.table() else { continue };
        let Err(conflict) = spec.check_against(known) else { continue };
        let conflict = match (&table, spec.widen_to_declared(&mut known.clone())) {
            (Some(_), Ok(())) => {
                rewrites.push(format!("The target {} of `{name}` pauses: {conflict}.", lane.name));
                continue;
            }
            (_, Err(conflict)) => conflict.to_string(),
            (None, _) if plan::is_for_spark(&consumer, lane) => {
                "Spark has been given a column with another type".to_owned()
            }
            (None, _) => continue,
        };
        return Err(Failure::usage(format!(
            "the target {} of `{name}` cannot take the change: {conflict}. Nothing was changed; \
             leave this consumer out of those that the change propagates to",
            lane.name
        )));
    }
    Ok(rewrites)
}
