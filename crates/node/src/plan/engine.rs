//! `engine = "CONNECTION"`: Spark writes the consumer's change logs in Forebay's place.

use std::sync::Arc;

use forebay_core::connector::{NameKind, Role};
use forebay_core::settings::SettingError;
use forebay_core::{Made, Target};
use forebay_rows::RowSpec;
use forebay_spark::{Cluster, Engine, EngineLane};

use super::connect::{row_spec, template};
use crate::config::{AckWhen, Config, ConsumerConfig, LaneConfig, Mode, ServerConfig, under};

pub struct SparkEngine {
    cluster: Cluster,
    /// Where its executors reach this node.
    url: String,
}

/// Whether an engine would write this target.
pub fn runs(lane: &LaneConfig) -> bool {
    lane.mode != Mode::Passthrough
}

impl SparkEngine {
    pub fn of(config: &Config, consumer: &ConsumerConfig) -> Result<Option<Self>, SettingError> {
        let Some(name) = &consumer.engine else { return Ok(None) };
        let here = |error: SettingError| consumer.locate(error.at("engine"));
        if !config.connection_names.contains(name) {
            return Err(here(SettingError::unknown("connection", name, &config.connection_names)));
        }
        if !matches!(config.connector(name)?.role, Role::Engine) {
            let error = SettingError::new(format!("`{name}` is not a Spark cluster"));
            return Err(here(error.help("name a connection with type = \"spark\"")));
        }
        let cluster = Cluster::new(&config.connection_settings(name)?);
        let cluster = cluster.map_err(|error| under(&["connections", name], error))?;
        let shortfalls = shortfalls(config, consumer)?;
        if !shortfalls.is_empty() {
            let error = SettingError::new(format!("Spark cannot do {}", shortfalls.join(", or ")));
            return Err(here(error.help("remove that, or remove `engine` to run it in Forebay")));
        }
        if !consumer.lanes.iter().any(runs) {
            let error = SettingError::new("`engine` has no output: no target takes rows");
            return Err(here(error.help("add mode = \"payload\"")));
        }
        if !config.has_server() {
            let error = SettingError::new("Spark reads the rows through the server");
            return Err(here(error.help("add a [server] table")));
        }
        let server = ServerConfig::read(&config.document)?;
        let url = cluster.url_of(server.listen, server.tls.is_some()).map_err(here)?;
        Ok(Some(Self { cluster, url }))
    }

    pub fn target(
        &self,
        consumer: &ConsumerConfig,
        lane: &LaneConfig,
        spec: RowSpec,
    ) -> Made<dyn Target> {
        let to = &lane.address;
        let engine_lane = EngineLane {
            consumer: &consumer.name,
            name: &lane.name,
            url: self.url.clone(),
            folder: to.options.resolve(&to.name),
            options: &to.options,
            spec,
            max_messages: consumer.source_limits.max_messages.map(usize::from),
            spool_max_bytes: consumer.spool_max_bytes(),
        };
        let target = Engine::lane(self.cluster.clone(), engine_lane);
        Ok(Arc::new(target.map_err(|error| to.locate(error))?))
    }
}

/// All that the consumer asks for and Spark cannot do, so that one `check` names it all.
fn shortfalls(config: &Config, consumer: &ConsumerConfig) -> Result<Vec<String>, SettingError> {
    let mut found = Vec::new();
    if consumer.ack == AckWhen::Delivered {
        found.push("`ack = \"delivered\"`".to_owned());
    }
    for lane in consumer.lanes.iter().filter(|lane| runs(lane)) {
        let is_local = lane.address.built_in_name_kind() == Some(NameKind::Folder);
        if !(is_local && config.is_change_log(&lane.address)) {
            found.push(format!("the target `{}`, which is not a `changelog:`", lane.name));
        }
        if template(config, lane)?.is_some() {
            found.push(format!("the routes of `{}`", lane.name));
        }
        let mut own = Engine::shortfalls(&row_spec(config, consumer, lane)?, &lane.address.options);
        own.retain(|shortfall| !found.contains(shortfall));
        found.extend(own);
    }
    Ok(found)
}
