//! What a connector gives once its connection's table is read: sources, and targets that take rows.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::connector::{Connect, Connector};
use forebay_core::publisher::broker_target;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::text::Encoding;
use forebay_core::{
    Connection, Database, Destination, Fault, Listing, Made, SchemaRevisions, Source, Target,
};
use forebay_rows::RowSpec;
use forebay_rows::csv::Dialect;

use crate::{Folder, LakeTable, Table};

pub type ServiceConnector = Connector<Connect<dyn Service>>;

/// One source or target of a consumer.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub prefix: &'a str,
    /// What follows the colon.
    pub name: &'a str,
    /// Whether a [`Template`](crate::routed::Template) has made the name.
    pub is_route: bool,
    /// The keys beside `address` that are the connector's own. An unknown one is an error.
    pub options: &'a Settings,
    /// Whether any of the consumer's targets is in payload mode.
    pub reads_payloads: bool,
    /// Whether any of them takes rows, in payload or message mode.
    pub takes_rows: bool,
    /// The consumer's `encoding`.
    pub encoding: &'static Encoding,
    /// For a source, how the consumer's tables are written, if it reads CSV.
    pub csv: Option<&'a Arc<Dialect>>,
    pub spool_max_bytes: u64,
    /// False with `ack = "delivered"`, where the node's disk may be lost.
    pub disk_lasts: bool,
}

/// A connector implements what its [`Connector`] offers, and the node asks for nothing else. Only
/// `test` and `list` reach the service.
#[async_trait]
pub trait Service: Send + Sync {
    fn source(&self, _from: &Request) -> Made<dyn Source> {
        Err(not_offered("a source"))
    }

    fn target(&self, _to: &Request, _rows: RowSpec) -> Made<dyn Target> {
        Err(not_offered("a target"))
    }

    /// The same target's schema, if it owns one.
    fn table(&self, _to: &Request, _rows: RowSpec) -> Option<Made<dyn Table>> {
        None
    }

    /// Checks that the service can be reached and takes the credentials.
    async fn test(&self) -> Result<(), Fault> {
        Ok(())
    }

    /// The names that an address could have. `None` if the service cannot list them.
    async fn list(&self) -> Result<Option<Listing>, Fault> {
        Ok(None)
    }

    /// For a broker that keeps its topics' schemas itself.
    fn schema_revisions(&self) -> Option<Arc<dyn SchemaRevisions>> {
        None
    }

    /// For `Role::Broker`.
    fn destination(&self, _name: &str, _options: &Settings) -> Made<dyn Destination> {
        Err(not_offered("a broker"))
    }

    /// For `Role::Database`.
    fn database(&self) -> Made<dyn Database> {
        Err(not_offered("a database"))
    }

    /// For `Role::ChangeLog`.
    fn change_log(&self, _name: &str) -> Made<dyn Folder> {
        Err(not_offered("a change log"))
    }

    fn lake_table(&self, _name: &str) -> Made<dyn LakeTable> {
        Err(not_offered("a Delta or Iceberg table"))
    }
}

/// The error for an address that is used as what its connector does not offer.
pub fn not_offered(role: &str) -> SettingError {
    SettingError::new(format!("this address cannot be {role}"))
        .help("docs/configuration.md lists the addresses")
}

/// A broker takes each row as a message of JSON.
#[async_trait]
impl Service for Arc<dyn Connection> {
    fn source(&self, from: &Request) -> Made<dyn Source> {
        self.as_ref().source(from.name, from.options)
    }

    fn target(&self, to: &Request, rows: RowSpec) -> Made<dyn Target> {
        Ok(broker_target(self.destination(to.name, to.options)?, rows.message_form()))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.as_ref().test().await
    }

    async fn list(&self) -> Result<Option<Listing>, Fault> {
        self.as_ref().list().await
    }

    fn schema_revisions(&self) -> Option<Arc<dyn SchemaRevisions>> {
        self.as_ref().schema_revisions()
    }

    fn destination(&self, name: &str, options: &Settings) -> Made<dyn Destination> {
        self.as_ref().destination(name, options)
    }
}
