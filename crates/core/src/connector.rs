//! What a connector says about itself. `check`, the JSON Schema, the reference, the manager's forms
//! and the API's guard know a connector only by this. `docs/adding-a-connector.md` has an example.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;

use crate::settings::{SettingError, Settings};
use crate::{Connection, Made};

/// The `json_schema` of the struct that reads a table.
pub type SchemaOf = fn(&mut SchemaGenerator) -> Schema;

/// Reads a connection's table without its `type`. It may read files, and reaches no service.
pub type Connect<T> = fn(&Settings) -> Made<T>;

pub type BrokerConnector = Connector<Connect<dyn Connection>>;

#[derive(Clone, Copy)]
pub struct Connector<Constructor> {
    /// A connection's `type`, or a built-in prefix.
    pub kind: &'static str,
    pub title: &'static str,
    pub prefix: Prefix,
    pub role: Role,
    pub source: Option<Endpoint>,
    pub target: Option<Endpoint>,
    pub connect: Constructor,
}

impl<Constructor> Connector<Constructor> {
    pub fn map<Other>(self, wrap: fn(Constructor) -> Other) -> Connector<Other> {
        let Self { kind, title, prefix, role, source, target, connect } = self;
        Connector { kind, title, prefix, role, source, target, connect: wrap(connect) }
    }
}

/// What stands before the colon of an address.
#[derive(Clone, Copy)]
pub enum Prefix {
    /// The name of a `[connections.NAME]` table with these keys.
    Connection(SchemaOf, Credentials),
    /// One of these words, with no connection. With none, only Forebay itself can use it.
    BuiltIn(&'static [&'static str]),
}

/// Which credentials a connection sends to the host that its table names.
#[derive(Clone, Copy)]
pub enum Credentials {
    /// Only those in its table.
    Own,
    /// Without any of its own, it uses the machine's. The function takes a table from the API, and
    /// fails with [`leaks_machine_credentials`] if that would send them outside their cloud.
    Machine(fn(&Value) -> Result<(), SettingError>),
    /// Any, since it runs programs. The API cannot change such a connection.
    RunsPrograms,
}

pub fn leaks_machine_credentials(remedy: &str) -> SettingError {
    SettingError::new("this would send the machine's own credentials to that host")
        .help(format!("{remedy}, or edit the config file"))
        .at("endpoint")
}

/// Whether each of these keys has a value.
pub fn has_keys(table: &Value, keys: &[&str]) -> bool {
    keys.iter().all(|key| table.get(key).is_some_and(|value| value != ""))
}

/// What a connector serves for, besides being a source or a target.
#[derive(Clone, Copy)]
pub enum Role {
    /// Commands and jobs can publish to it.
    Broker,
    /// Jobs can run SQL on it. The function gives the names that columns get there.
    Database(fn(&[&str]) -> Vec<String>),
    /// Its targets are change logs, which can be browsed and replayed.
    ChangeLog,
    /// Its targets are Delta or Iceberg tables.
    Lake,
    /// A consumer can name it as its `engine`.
    Engine,
    None,
}

/// A connector as a source, or as a target.
#[derive(Clone, Copy)]
pub struct Endpoint {
    /// What a form calls the name after the colon, such as "Queue".
    pub noun: &'static str,
    pub name: NameKind,
    /// The keys beside `address`.
    pub options: SchemaOf,
}

impl Endpoint {
    pub const fn new<Options: JsonSchema>(noun: &'static str) -> Self {
        Self { noun, name: NameKind::Plain, options: Options::json_schema }
    }

    #[must_use]
    pub const fn named_by(self, name: NameKind) -> Self {
        Self { name, ..self }
    }
}

/// For an endpoint with no keys beside `address`.
#[derive(JsonSchema)]
pub struct NoOptions {}

/// What the name after the colon is. The node checks it, and the guard limits it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NameKind {
    /// Only the service knows what it means.
    Plain,
    /// The rest of a URL.
    Url,
    /// A local file. A source may also name a folder, and reads the files directly in it.
    File,
    /// A local folder, with everything below it.
    Folder,
    /// A folder of the connection, with everything below it.
    RemoteFolder,
    /// The last part of a URL on Forebay's own server.
    Route,
}

impl NameKind {
    pub fn is_local_path(self) -> bool {
        matches!(self, Self::File | Self::Folder)
    }
}
