//! Finds the connector of an address, and asks it for a source, a target or a destination.

use std::sync::Arc;

use forebay_core::connector::{NameKind, Role};
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Destination, Made, Source, Target};
use forebay_rows::RowSpec;
use forebay_rows::csv::Dialect;
use forebay_stores::routed::{Naming, Routing, Template};
use forebay_stores::{Folder, LakeTable, Request, Service, Table, not_offered};

use super::conflicts;
use crate::catalog::{self, Connector, RUN_QUEUE};
use crate::config::{AckWhen, Address, Config, ConsumerConfig, LaneConfig, Mode, TRIGGER, under};

/// What a connection's name, or a built-in prefix, stands for.
pub fn service(config: &Config, prefix: &str) -> Made<dyn Service> {
    let (connector, settings) = (config.connector(prefix)?, config.connection_settings(prefix)?);
    connector.connect.call(&settings).map_err(|error| under(&["connections", prefix], error))
}

/// The service of an address whose connector `offers` what is wanted.
fn service_as(
    config: &Config,
    address: &Address,
    wanted: &str,
    offers: fn(&Connector) -> bool,
) -> Made<dyn Service> {
    let prefix = address.prefix.as_str();
    let mut known: Vec<&str> = config.connection_names.iter().map(String::as_str).collect();
    known.extend(catalog::built_in_prefixes());
    if !known.contains(&prefix) {
        let mut error = SettingError::unknown("connection", prefix, &known);
        error.help = error.help.map(|help| format!("{help} (or add [connections.{prefix}])"));
        return Err(address.locate(error));
    }
    let connector = config.connector(prefix)?;
    if offers(connector) {
        return service(config, prefix);
    }
    let mut error = not_offered(wanted);
    if matches!(connector.role, Role::Engine) {
        error = error.help(format!("write engine = \"{prefix}\", or deliver to `spark:NAME`"));
    }
    Err(address.locate(error))
}

fn request<'a>(consumer: &ConsumerConfig, address: &'a Address) -> Request<'a> {
    Request {
        prefix: &address.prefix,
        name: &address.name,
        is_route: false,
        options: &address.options,
        reads_payloads: consumer.has_mode(Mode::Payload),
        takes_rows: consumer.has_mode(Mode::Payload) || consumer.has_mode(Mode::Message),
        encoding: consumer.encoding,
        csv: None,
        spool_max_bytes: consumer.spool_max_bytes(),
        disk_lasts: consumer.ack != AckWhen::Delivered,
    }
}

pub fn source(config: &Config, consumer: &ConsumerConfig) -> Made<dyn Source> {
    let from = &consumer.from;
    let service = service_as(config, from, "a source", |it| it.source.is_some())?;
    let csv = csv_dialect(config, consumer)?;
    let source = service
        .source(&Request { csv: csv.as_ref(), ..request(consumer, from) })
        .map_err(|error| from.locate(error))?;
    conflicts::check_source(config, consumer).map(|()| source)
}

pub(super) fn target(
    config: &Config,
    consumer: &ConsumerConfig,
    lane: &LaneConfig,
    rows: RowSpec,
) -> Made<dyn Target> {
    let to = &lane.address;
    let service = match consumer.name.as_str() {
        TRIGGER => (RUN_QUEUE.connect)(&Settings::default())?,
        _ => service_as(config, to, "a target", |it| it.target.is_some())?,
    };
    let Some(template) = template(config, lane)? else {
        return service.target(&request(consumer, to), rows).map_err(|error| to.locate(error));
    };
    let (consumer, address) = (consumer.clone(), to.clone());
    let make = move |name: &str, rows| {
        service.target(&Request { name, is_route: true, ..request(&consumer, &address) }, rows)
    };
    let routing = Routing { template, spec: rows, max_routes: lane.max_routes };
    routing.target(Arc::new(make)).map_err(|error| to.locate(error))
}

/// Refuses a `key` on a target that can only append.
pub(super) fn check_key(
    config: &Config,
    lane: &LaneConfig,
    rows: &RowSpec,
) -> Result<(), SettingError> {
    // An unknown connection has an error of its own.
    let Ok(connector) = config.connector(&lane.address.prefix) else { return Ok(()) };
    let is_table =
        matches!(connector.role, Role::Database(_)) || config.is_lake_table(&lane.address);
    if rows.key().is_none() || is_table {
        return Ok(());
    }
    let problem = format!("`{}` can only append, so it cannot have a `key`", lane.name);
    let remedy = "give `key` only to Postgres, Delta and Iceberg targets";
    Err(lane.locate(SettingError::new(problem).help(remedy).at("key")))
}

/// The `{columns}` of a change log's, a table's or a file's address, if it has any.
pub fn template(config: &Config, lane: &LaneConfig) -> Result<Option<Template>, SettingError> {
    let (to, connector) = (&lane.address, config.connector(&lane.address.prefix).ok());
    let naming = connector.and_then(|it| match (it.target?.name, it.role) {
        (NameKind::File | NameKind::Folder, _) => Some(Naming::LocalPath),
        (NameKind::RemoteFolder, _) => Some(Naming::StorePath),
        (_, Role::Database(_)) => Some(Naming::Table),
        (_, Role::Lake) => Some(Naming::CatalogTable),
        _ => None,
    });
    let template = naming.map_or(Ok(None), |it| Template::parse(&to.name, it));
    match template.map_err(|error| to.locate(error))? {
        None if lane.max_routes.is_some() => {
            let error = SettingError::new("`max_routes` has no effect here");
            Err(to.locate(
                error
                    .help("it is for a change log, table or file with a `{column}` in its address")
                    .at("max_routes"),
            ))
        }
        template if config.is_lake_table(to) => Ok(template.map(Template::for_lake)),
        template => Ok(template),
    }
}

/// The schema of a lane's target, or of the route with this name, if that owns one. A change log that
/// Spark writes does not.
pub fn table(
    config: &Config,
    (consumer, lane): (&ConsumerConfig, &LaneConfig),
    route: Option<&str>,
    rows: RowSpec,
) -> Result<Option<Arc<dyn Table>>, SettingError> {
    let to = &lane.address;
    if consumer.name == TRIGGER || is_for_spark(consumer, lane) {
        return Ok(None);
    }
    let service = service_as(config, to, "a target", |it| it.target.is_some())?;
    let (name, is_route) = (route.unwrap_or(&to.name), route.is_some());
    let table = service.table(&Request { name, is_route, ..request(consumer, to) }, rows);
    table.transpose().map_err(|error| to.locate(error))
}

/// Whether Spark reads a lane's rows, and so pins their columns.
pub fn is_for_spark(consumer: &ConsumerConfig, lane: &LaneConfig) -> bool {
    lane.address.built_in_name_kind() == Some(NameKind::Route)
        || (consumer.engine.is_some() && super::engine::runs(lane))
}

/// Where a command or a job publishes.
pub fn destination(config: &Config, address: &Address) -> Made<dyn Destination> {
    let service = service_as(config, address, "a broker", |it| matches!(it.role, Role::Broker))?;
    service.destination(&address.name, &address.options).map_err(|error| address.locate(error))
}

pub fn change_log(config: &Config, address: &Address) -> Made<dyn Folder> {
    service_as(config, address, "a change log", catalog::is_change_log)?.change_log(&address.name)
}

pub fn lake_table(config: &Config, address: &Address) -> Made<dyn LakeTable> {
    service_as(config, address, "a table", |it| it.target.is_some())?.lake_table(&address.name)
}

/// How a lane makes its rows.
pub fn row_spec(
    config: &Config,
    consumer: &ConsumerConfig,
    lane: &LaneConfig,
) -> Result<RowSpec, SettingError> {
    let (schemas, source) = (config.schemas()?, &consumer.from.shown);
    let route_columns = template(config, lane)?.map(|it| it.columns).unwrap_or_default();
    let spec = RowSpec::parse_routed(&lane.row_settings(), &schemas, source, &route_columns);
    let spec = spec.map_err(|error| lane.locate(error))?;
    // A connection that cannot be made is the source's to report. A sample needs none.
    let source = spec.takes_revisions().then(|| service(config, &consumer.from.prefix));
    if let Some(revisions) = source.and_then(|it| it.ok()?.schema_revisions()) {
        spec.use_revisions(revisions);
    }
    Ok(if config.is_change_log(&consumer.from) { spec.replayed() } else { spec })
}

/// That of the first target that reads CSV, by which files are cut into rows.
pub fn csv_dialect(
    config: &Config,
    consumer: &ConsumerConfig,
) -> Result<Option<Arc<Dialect>>, SettingError> {
    let lane = consumer
        .lanes
        .iter()
        .find(|lane| lane.mode == Mode::Payload && matches!(lane.format(), "csv" | "tsv"));
    Ok(lane
        .map(|lane| row_spec(config, consumer, lane))
        .transpose()?
        .and_then(|it| it.csv_dialect()))
}
