//! The one list of connectors. Nothing else in the node or the server knows a connector by name.

pub mod inbox;
mod spark;
mod trigger;

use std::sync::{Arc, OnceLock};

use forebay_core::connector::{Credentials, Prefix, Role};
use forebay_core::settings::{self, SettingError, Settings};
use forebay_core::{Connection, Made, connector};
use forebay_stores::{Service, ServiceConnector};
use serde_json::Value;

pub use self::trigger::RUN_QUEUE;

/// The brokers are listed in their own crate, since the publisher needs them without the node.
const SERVICES: &[ServiceConnector] = &[
    forebay_stores::postgres::POSTGRES,
    #[cfg(feature = "cloud")]
    forebay_stores::STORE,
    #[cfg(feature = "lake")]
    forebay_stores::lake::ICEBERG,
    spark::CLUSTER,
    forebay_stores::FILE,
    forebay_stores::changelog::CHANGE_LOG,
    #[cfg(feature = "lake")]
    forebay_stores::lake::DELTA,
    inbox::INBOX,
    forebay_stores::HTTP,
    spark::QUERY,
    RUN_QUEUE,
];

pub type Connector = connector::Connector<Constructor>;

#[derive(Clone, Copy)]
pub enum Constructor {
    Broker(connector::Connect<dyn Connection>),
    Service(connector::Connect<dyn Service>),
}

impl Constructor {
    pub fn call(self, settings: &Settings) -> Made<dyn Service> {
        match self {
            Self::Broker(connect) => Ok(Arc::new(connect(settings)?)),
            Self::Service(connect) => connect(settings),
        }
    }
}

pub fn all() -> &'static [Connector] {
    with(&[])
}

/// The catalog with further connectors, for a test of one. Only the first call can add any.
pub fn with(more: &[ServiceConnector]) -> &'static [Connector] {
    static ALL: OnceLock<Vec<Connector>> = OnceLock::new();
    ALL.get_or_init(|| {
        let brokers = forebay_brokers::BROKERS.iter().map(|it| it.map(Constructor::Broker));
        brokers.chain(SERVICES.iter().chain(more).map(|it| it.map(Constructor::Service))).collect()
    })
}

/// The types of `[connections.NAME]`.
pub fn connections() -> impl Iterator<Item = &'static Connector> {
    all().iter().filter(|it| matches!(it.prefix, Prefix::Connection(..)))
}

/// The connectors that an address names with no connection.
pub fn built_in() -> impl Iterator<Item = &'static Connector> {
    all().iter().filter(|it| !prefixes_of(it).is_empty())
}

/// The prefixes that need no connection, and so cannot name one.
pub fn built_in_prefixes() -> Vec<&'static str> {
    all().iter().flat_map(prefixes_of).copied().collect()
}

pub fn by_prefix(prefix: &str) -> Option<&'static Connector> {
    all().iter().find(|it| prefixes_of(it).contains(&prefix))
}

fn prefixes_of(connector: &Connector) -> &'static [&'static str] {
    match connector.prefix {
        Prefix::BuiltIn(prefixes) => prefixes,
        Prefix::Connection(..) => &[],
    }
}

/// The connector that a connection's `type` names. An error's path starts at that table.
pub fn by_type(kind: &Value) -> Result<&'static Connector, SettingError> {
    if kind.is_null() {
        return Err(SettingError::new("the key `type` is missing")
            .help("say what it connects to, as in type = \"rabbitmq\""));
    }
    let kind: String = settings::parse(kind).map_err(|error| error.at("type"))?;
    connections().find(|it| it.kind == kind).ok_or_else(|| {
        SettingError::unknown("connection type", &kind, connections().map(|it| it.kind)).at("type")
    })
}

/// Whether the API may add, change and remove a connection of this type.
pub fn is_editable(connector: &Connector) -> bool {
    !matches!(connector.prefix, Prefix::Connection(_, Credentials::RunsPrograms))
}

pub fn is_change_log(connector: &Connector) -> bool {
    matches!(connector.role, Role::ChangeLog)
}

pub fn is_lake(connector: &Connector) -> bool {
    matches!(connector.role, Role::Lake)
}
