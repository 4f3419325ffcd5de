//! What a `[connections.NAME]` table gives: a broker, or a database for jobs.

use std::sync::Arc;

use async_trait::async_trait;

use crate::settings::{SettingError, Settings};
use crate::{Destination, Fault, Source};

/// What a connector makes from its settings: a connection, a source or a target.
pub type Made<T> = Result<Arc<T>, SettingError>;

/// Gives a broker's addresses. Only `test` and `list` do I/O.
///
/// `name` is what follows the colon in an address, and `options` are the keys beside `address`
/// that the engine does not use itself. An unknown one is an error.
#[async_trait]
pub trait Connection: Send + Sync {
    fn source(&self, name: &str, options: &Settings) -> Made<dyn Source>;

    fn destination(&self, name: &str, options: &Settings) -> Made<dyn Destination>;

    /// Checks that the broker can be reached and takes the credentials.
    async fn test(&self) -> Result<(), Fault>;

    /// The names that an address could have. `None` if the protocol cannot list them.
    async fn list(&self) -> Result<Option<Listing>, Fault> {
        Ok(None)
    }

    /// For a broker that keeps its topics' schemas itself.
    fn schema_revisions(&self) -> Option<Arc<dyn SchemaRevisions>> {
        None
    }
}

#[async_trait]
pub trait SchemaRevisions: Send + Sync {
    /// `name` is `SCHEMA@REVISION`. `None` if there is no such revision.
    async fn fetch(&self, name: &str) -> Result<Option<SchemaRevision>, Fault>;
}

pub struct SchemaRevision {
    /// Otherwise it is Avro.
    pub is_protobuf: bool,
    pub definition: String,
}

#[async_trait]
pub trait Database: Send + Sync {
    /// Runs statements with their parameters, all or none, and counts their rows.
    async fn execute(&self, statements: &[(String, Vec<String>)]) -> Result<u64, String>;
}

/// Names to choose from. A broker that has very many may give only the first thousand.
#[derive(Debug, Default)]
pub struct Listing {
    pub sources: Vec<String>,
    pub targets: Vec<String>,
}

impl Listing {
    /// Queues or topics that can be both read and written.
    pub fn of_both(names: Vec<String>) -> Self {
        Self { sources: names.clone(), targets: names }
    }
}
