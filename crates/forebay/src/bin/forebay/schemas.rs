//! The repository of named schemas, and the schemas that consumers have of their own.

use forebay_core::settings::SettingError;
use forebay_rows::{RowSpec, SchemaSettings, Schemas, StoredSchema};
use serde::Serialize;

use crate::config::{Config, ConsumerConfig, Draft, Mode, TRIGGER, under};
use crate::failure::Failure;
use crate::node::DataFolder;
use crate::{sample, wiring};

#[derive(Serialize)]
pub struct Entry {
    pub name: String,
    /// `repository`, `built-in` or `inferred`.
    pub kind: &'static str,
    /// The lane that inferred it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    pub used_by: Vec<String>,
    #[serde(flatten)]
    pub schema: SchemaSettings,
}

pub fn repository(config: &Config) -> Result<Schemas, Failure> {
    let parse = || Schemas::parse(&config.schemas()?).map_err(|error| under(&["schemas"], error));
    parse().map_err(|error| config.explain(error))
}

/// The repository schema that a consumer names.
pub fn named_by<'a>(config: &'a Config, consumer: &str) -> Option<&'a str> {
    config.document.get(&["consumers", consumer, "schema"])?.as_str()
}

pub fn users(config: &Config, schema: &str) -> Vec<String> {
    let uses = |consumer: &&String| named_by(config, consumer) == Some(schema);
    config.consumer_names.iter().filter(uses).cloned().collect()
}

pub fn repository_entries(config: &Config) -> Result<Vec<Entry>, Failure> {
    let entry = |(name, schema): (&str, &SchemaSettings)| Entry {
        name: name.to_owned(),
        kind: "repository",
        target: None,
        used_by: users(config, name),
        schema: schema.clone(),
    };
    Ok(repository(config)?.iter().map(entry).collect())
}

/// A consumer's built-in schema, or each one that its lanes have inferred.
pub fn own_entries(config: &Config, name: &str) -> Result<Vec<Entry>, Failure> {
    let consumer = config.consumer(name)?;
    let spec =
        wiring::row_spec(config, &consumer, Mode::Payload).map_err(|it| config.explain(it))?;
    let entry = |kind, target, schema| Entry {
        name: name.to_owned(),
        kind,
        target,
        used_by: vec![name.to_owned()],
        schema,
    };
    if let Some(schema) = spec.declared_schema() {
        return Ok(vec![entry("built-in", None, schema.clone())]);
    }
    let (snapshot, mut entries) = (DataFolder::of(config).snapshot(name)?, Vec::new());
    for lane in consumer.lanes.iter().filter(|lane| lane.mode == Mode::Payload) {
        let stored = StoredSchema::read(&sample::lane_state(snapshot.as_ref(), &lane.name))?;
        let schema = spec.columns_of(&stored);
        entries.extend(schema.map(|schema| entry("inferred", Some(lane.name.clone()), schema)));
    }
    Ok(entries)
}

/// `on_left_out` gets each consumer whose references cannot be looked up here.
pub fn all(config: &Config, on_left_out: impl Fn(&str)) -> Result<Vec<Entry>, Failure> {
    let mut entries = repository_entries(config)?;
    let has_own = |name: &&String| *name != TRIGGER && named_by(config, name).is_none();
    for name in config.consumer_names.iter().filter(has_own) {
        if config.can_resolve(&["consumers", name]) {
            entries.extend(own_entries(config, name)?);
        } else {
            on_left_out(name);
        }
    }
    Ok(entries)
}

/// How a consumer would read payloads if it declared no schema.
pub fn inferring_spec(config: &Config, consumer: &ConsumerConfig) -> Result<RowSpec, Failure> {
    let mut keys = consumer.row_settings(Mode::Payload);
    keys.table
        .retain(|key, _| !["schema", "unknown", "watermark", "window"].contains(&key.as_str()));
    let spec = RowSpec::parse(&keys, &Schemas::default(), "");
    spec.map_err(|error| config.explain(consumer.locate(error)))
}

/// Gives a consumer its own copy of the schema that it names, and returns that name.
pub fn detach<'a>(
    config: &'a Config,
    draft: &mut Draft,
    consumer: &str,
) -> Result<&'a str, Failure> {
    config.require_consumer(consumer)?;
    let schema = named_by(config, consumer).ok_or_else(|| {
        Failure::usage(format!(
            "`{consumer}` names no schema of the repository, so it has none to detach"
        ))
    })?;
    repository(config)?.get(schema).map_err(Failure::usage)?;
    draft.detach(consumer, schema)?;
    Ok(schema)
}

/// Before a schema changes: its users keep the columns as their own, all but the `followers`.
pub fn leave_behind(
    config: &Config,
    draft: &mut Draft,
    schema: &str,
    followers: &[String],
) -> Result<(), Failure> {
    let users = users(config, schema);
    if let Some(stranger) = followers.iter().find(|consumer| !users.contains(consumer)) {
        let known: Vec<&str> = users.iter().map(String::as_str).collect();
        return Err(Failure::usage(SettingError::unknown("user of this schema", stranger, &known)));
    }
    let mut others = users.iter().filter(|user| !followers.contains(user));
    others.try_for_each(|consumer| draft.detach(consumer, schema))
}

/// Refuses columns that a consumer cannot read, or that its change log or table cannot take.
pub fn check_lanes(config: &Config, name: &str) -> Result<(), Failure> {
    let (consumer, snapshot) = (config.consumer(name)?, DataFolder::of(config).snapshot(name)?);
    for lane in &consumer.lanes {
        let spec =
            wiring::row_spec(config, &consumer, lane.mode).map_err(|it| config.explain(it))?;
        let stored = StoredSchema::read(&sample::lane_state(snapshot.as_ref(), &lane.name))?;
        spec.check_against(&stored).map_err(|reason| {
            Failure::usage(format!(
                "the target {} of `{name}` cannot take the change: {reason}. Nothing was changed; \
                 leave this consumer out of those that the change propagates to",
                lane.name
            ))
        })?;
    }
    Ok(())
}
