//! Makes the lanes that Spark reads: `spark:` targets, and the row targets of a consumer with
//! `engine`.

use forebay_core::settings::SettingError;
use forebay_rows::RowSpec;
use forebay_spark::{Cluster, Engine, EngineLane, LaneOptions, SparkLane};

use crate::config::{
    AckWhen, Config, ConsumerConfig, LaneConfig, Mode, ServerConfig, check_token, is_safe_name,
};
use crate::wiring::{self, Service};

/// One for each of the consumer's lanes; `None` where Spark has no part in it.
pub fn lanes(
    config: &Config,
    consumer: &ConsumerConfig,
) -> Result<Vec<Option<SparkLane>>, SettingError> {
    let engine = consumer.engine.as_ref().map(|name| engine(config, consumer, name)).transpose()?;
    let lanes = consumer.lanes.iter().map(|lane| {
        let spec = || wiring::row_spec(config, consumer, lane.mode);
        let made = match &engine {
            Some((cluster, url)) if lane.mode != Mode::Passthrough => {
                let engine_lane = EngineLane {
                    consumer: &consumer.name,
                    url: url.clone(),
                    folder: lane.address.options.resolve(&lane.address.name),
                    options: &lane.address.options,
                    spec: spec()?,
                    max_messages: consumer.max_messages.map(usize::from),
                    spool_max_bytes: consumer.spool_max_bytes(),
                };
                Engine::lane(cluster.clone(), engine_lane)
            }
            _ if lane.address.prefix == "spark" => own_query(config, consumer, lane, spec()?),
            _ => return Ok(None),
        };
        made.map(Some).map_err(|error| lane.address.locate(error))
    });
    lanes.collect()
}

fn own_query(
    config: &Config,
    consumer: &ConsumerConfig,
    lane: &LaneConfig,
    spec: RowSpec,
) -> Result<SparkLane, SettingError> {
    let address = &lane.address;
    let has_twin = consumer.lanes.iter().filter(|it| it.address.shown == address.shown).count() > 1;
    let (problem, remedy) = if !is_safe_name(&address.name) {
        ("a `spark:` lane cannot have such a name", "use letters, digits, `-`, `_` and `.`")
    } else if has_twin {
        ("another target has this address", "give each query a `spark:` lane of its own")
    } else if !config.has_server() {
        ("Spark reads a lane through the server", "add a [server] table")
    } else if consumer.ack == AckWhen::Delivered {
        ("rows wait for Spark on this disk, so it has to last", "remove the consumer's `ack`")
    } else if !address.options.table.contains_key("token") {
        ("a `spark:` lane needs a `token`", "write { address = \"spark:NAME\", token = … }")
    } else {
        let options: LaneOptions = address.options.parse()?;
        check_token(&options.token).map_err(|error| error.at("token"))?;
        return SparkLane::new(&address.name, options, spec, consumer.spool_max_bytes());
    };
    Err(SettingError::new(problem).help(remedy))
}

/// The cluster, and where its executors reach this node.
fn engine(
    config: &Config,
    consumer: &ConsumerConfig,
    name: &str,
) -> Result<(Cluster, String), SettingError> {
    let here = |error: SettingError| consumer.locate(error.at("engine"));
    if !config.connection_names.iter().any(|known| known == name) {
        let known: Vec<&str> = config.connection_names.iter().map(String::as_str).collect();
        return Err(here(SettingError::unknown("connection", name, &known)));
    }
    let Service::Spark(cluster) = wiring::service(config, name)? else {
        let error = SettingError::new(format!("`{name}` is not a Spark cluster"));
        return Err(here(error.help("name a connection with type = \"spark\"")));
    };
    let shortfalls = shortfalls(config, consumer)?;
    if !shortfalls.is_empty() {
        let error = SettingError::new(format!("Spark cannot do {}", shortfalls.join(", or ")));
        return Err(here(error.help("remove that, or remove `engine` to run it in Forebay")));
    }
    if consumer.lanes.iter().all(|lane| lane.mode == Mode::Passthrough) {
        let error = SettingError::new("`engine` has no output: no target takes rows");
        return Err(here(error.help("add mode = \"payload\"")));
    }
    if !config.has_server() {
        let error = SettingError::new("Spark reads the rows through the server");
        return Err(here(error.help("add a [server] table")));
    }
    let server = ServerConfig::read(&config.document)?;
    let url = cluster.url_of(server.listen, server.tls.is_some()).map_err(here)?;
    Ok((cluster, url))
}

/// All that the consumer asks for and Spark cannot do, so that one `check` names it all.
fn shortfalls(config: &Config, consumer: &ConsumerConfig) -> Result<Vec<String>, SettingError> {
    let mut found = Vec::new();
    found.extend((consumer.ack == AckWhen::Delivered).then(|| "`ack = \"delivered\"`".to_owned()));
    for lane in consumer.lanes.iter().filter(|lane| lane.mode != Mode::Passthrough) {
        if lane.address.prefix != "changelog" {
            found.push(format!("the target `{}`, which is not a `changelog:`", lane.name));
        }
        let spec = wiring::row_spec(config, consumer, lane.mode)?;
        let mut own = Engine::shortfalls(&spec, &lane.address.options);
        own.retain(|shortfall| !found.contains(shortfall));
        found.extend(own);
    }
    Ok(found)
}
