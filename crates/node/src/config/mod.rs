//! `forebay.toml`.
//!
//! Loading reads the top level alone. A consumer or a connection is read, and its references are
//! looked up, when something asks for it: `status` needs no broker's password.

mod address;
mod consumer;
mod dead_letters;
mod document;
mod draft;
mod fingerprint;
mod key;
mod keys;
mod lane;
mod layout;
mod mask;
mod memory;
mod reference;
mod schema;
mod secrets;
mod server;
mod text;
mod trigger;

use std::path::Path;
use std::time::Duration;

use forebay_core::access::Access;
use forebay_core::settings::{self, SettingError, Settings, refuse_unknown_keys};
pub use forebay_rows::Mode;
use forebay_rows::Schemas;
use indexmap::IndexMap;
use serde_json::{Map, Value};

pub use self::address::Address;
pub use self::consumer::ConsumerConfig;
pub use self::document::{Document, under};
pub use self::draft::{Draft, is_read_only};
pub use self::key::{Field, Key, Kind};
use self::keys::TopKeys;
pub use self::keys::{AckWhen, JobKeys};
pub use self::lane::LaneConfig;
pub use self::reference::{as_reference, leaves};
pub use self::schema::json_schema;
pub use self::secrets::NewSecrets;
pub use self::server::ServerConfig;
pub use self::trigger::{TRIGGER, table_path};
use crate::{Failure, catalog, catalog::Connector, data::DataFolder};

/// With the time for a last batch, it fits the 30 s that Kubernetes gives by default.
const DEFAULT_STOP_TIMEOUT: Duration = Duration::from_secs(25);
const LONGEST_NAME: usize = 100;

pub struct Config {
    pub document: Document,
    pub folder: DataFolder,
    pub connection_names: Vec<String>,
    pub consumer_names: Vec<String>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Failure> {
        Self::of(Document::read(path)?)
    }

    pub fn stop_timeout(&self) -> Duration {
        let set = top_keys(&self.document).ok().and_then(|keys| keys.stop_timeout);
        set.map_or(DEFAULT_STOP_TIMEOUT, |span| span.0)
    }

    /// Makes its `memory_limit` that of this process, unless an earlier config has done so.
    pub fn limit_memory(&self) {
        if let Some(limit_bytes) = self.memory_limit() {
            forebay_core::memory::set_limit(limit_bytes);
        }
    }

    /// Whether this process keeps to another `memory_limit`.
    pub(crate) fn changes_memory_limit(&self) -> bool {
        forebay_core::memory::limit_bytes().is_some_and(|it| Some(it) != self.memory_limit())
    }

    fn memory_limit(&self) -> Option<u64> {
        let set = top_keys(&self.document).ok().and_then(|keys| keys.memory_limit);
        set.map(|size| size.0).or_else(memory::available_bytes)
    }

    fn of(mut document: Document) -> Result<Self, Failure> {
        let read = || -> Result<_, SettingError> {
            refuse_unknown_keys(&document.root, &Key::table("Config").names())?;
            let connections = names_of_tables(&document, "connections")?;
            let mut consumers = names_of_tables(&document, "consumers")?;
            names_of_tables(&document, "schemas")?;
            check_connection_names(&connections).map_err(|error| error.at("connections"))?;
            check_consumer_names(&consumers).map_err(|error| error.at("consumers"))?;
            if let Some(trigger) = document.root.get("trigger") {
                settings::parse::<Map<String, Value>>(trigger).map_err(|it| it.at("trigger"))?;
                consumers.push(TRIGGER.to_owned());
            }
            Ok((read_folder(&document)?, connections, consumers))
        };
        let (folder, connection_names, consumer_names) =
            read().map_err(|error| document.explain(error))?;
        document.secrets.folder = Some(folder.clone());
        Ok(Self { document, folder, connection_names, consumer_names })
    }

    /// Shows an error, whose path starts at the root, with its file and line.
    pub fn explain(&self, error: SettingError) -> Failure {
        self.document.explain(error)
    }

    /// Fails with the nearest name unless the config has this consumer.
    pub fn require_consumer(&self, name: &str) -> Result<(), Failure> {
        if self.consumer_names.iter().any(|it| it == name) {
            return Ok(());
        }
        Err(self.explain(SettingError::unknown("consumer", name, &self.consumer_names)))
    }

    pub fn consumer(&self, name: &str) -> Result<ConsumerConfig, Failure> {
        self.require_consumer(name)?;
        ConsumerConfig::read(&self.document, name).map_err(|error| self.explain(error))
    }

    pub fn is_enabled(&self, consumer: &str) -> bool {
        self.document.get(&[table_path(consumer), vec!["enabled"]].concat())
            != Some(&Value::Bool(false))
    }

    /// The connector of a built-in prefix or of a connection. It looks up no secret.
    pub fn connector(&self, prefix: &str) -> Result<&'static Connector, SettingError> {
        if let Some(built_in) = catalog::by_prefix(prefix) {
            return Ok(built_in);
        }
        let kind = self.document.resolved(&["connections", prefix, "type"])?;
        catalog::by_type(&kind).map_err(|error| under(&["connections", prefix], error))
    }

    pub fn is_change_log(&self, address: &Address) -> bool {
        self.connector(&address.prefix).is_ok_and(catalog::is_change_log)
            && !self.is_lake_table(address)
    }

    /// A store's folder is one if it has the option `table`.
    pub fn is_lake_table(&self, address: &Address) -> bool {
        self.connector(&address.prefix).is_ok_and(catalog::is_lake)
            || address.options.table.contains_key("table")
    }

    /// An address as the command line gives it.
    pub fn address(&self, text: &str) -> Result<Address, SettingError> {
        Address::parse(text, self.document.settings(Map::new()))
    }

    /// The keys that a connection's table may have.
    pub fn connection_key(&self, name: &str) -> Key {
        Key::connection(self.connector(name).ok())
    }

    /// A connection's table without its `type`. That of a built-in prefix is empty.
    pub fn connection_settings(&self, prefix: &str) -> Result<Settings, SettingError> {
        let mut table =
            Settings::from_json(self.document.resolved(&["connections", prefix])?).table;
        table.shift_remove("type");
        Ok(self.document.settings(table))
    }

    /// Each certificate, key and schema file that the config names without a reference.
    pub fn files(&self) -> Vec<(Access, &str)> {
        let (root, config) = (&self.document.root, Key::table("Config"));
        let connections = root.get("connections").and_then(Value::as_object).into_iter().flatten();
        let others = root.iter().flat_map(|(name, value)| config.child(name).files(value));
        others
            .chain(connections.flat_map(|(name, it)| self.connection_key(name).files(it)))
            .collect()
    }

    /// The `[schemas]` table.
    pub fn schemas(&self) -> Result<Schemas, SettingError> {
        let table = Settings::from_json(self.document.resolved(&["schemas"])?);
        Schemas::parse(&table).map_err(|error| error.at("schemas"))
    }

    /// The folder under which the API may set paths, as it is written.
    pub fn files_root(&self) -> Result<String, Failure> {
        let path = ["server", "files_root"];
        let root = self.document.resolved(&path).and_then(|root| {
            let root: Option<String> = settings::parse(&root).map_err(|it| under(&path, it))?;
            let root = root.unwrap_or_else(|| "files".into());
            text::local_path(&root).map_err(|it| under(&path, it))?;
            Ok(root)
        });
        root.map_err(|error| self.explain(error))
    }

    pub fn has_server(&self) -> bool {
        self.document.root.contains_key("server")
    }

    pub fn server(&self) -> Result<Option<ServerConfig>, Failure> {
        let read = || ServerConfig::read(&self.document);
        self.has_server().then(read).transpose().map_err(|error| self.explain(error))
    }

    /// Whether every reference under `path` can be looked up here.
    pub fn can_resolve(&self, path: &[&str]) -> bool {
        self.document.resolved(path).is_ok()
    }
}

fn names_of_tables(document: &Document, key: &str) -> Result<Vec<String>, SettingError> {
    let Some(tables) = document.root.get(key) else { return Ok(Vec::new()) };
    match settings::parse::<IndexMap<String, Map<String, Value>>>(tables) {
        Ok(tables) => Ok(tables.into_keys().collect()),
        Err(error) => Err(error.help(format!("start each with the heading [{key}.NAME]")).at(key)),
    }
}

fn top_keys(document: &Document) -> Result<TopKeys, SettingError> {
    let resolved = |key| Ok::<_, SettingError>((key, document.resolved(&[key])?));
    let table =
        Key::table("TopKeys").names().into_iter().map(resolved).collect::<Result<_, _>>()?;
    settings::parse(&table)
}

fn read_folder(document: &Document) -> Result<DataFolder, SettingError> {
    let TopKeys { data_dir, key_file, .. } = top_keys(document)?;
    let path = |key: &str, written: &str| match text::local_path(written) {
        Ok(path) => Ok(document.base_dir().join(path)),
        Err(error) => Err(error.at(key)),
    };
    Ok(DataFolder {
        dir: path("data_dir", data_dir.as_deref().unwrap_or("forebay-data"))?,
        key_file: path("key_file", key_file.as_deref().unwrap_or("forebay.key"))?,
    })
}

fn check_connection_names(names: &[String]) -> Result<(), SettingError> {
    let built_in = catalog::built_in_prefixes();
    let is_unusable =
        |name: &&String| name.is_empty() || name.contains(':') || built_in.contains(&name.as_str());
    match names.iter().find(is_unusable) {
        Some(name) => Err(SettingError::bad_name("connection")
            .help(format!("choose one with no colon, other than `{}`", built_in.join("`, `")))
            .at(name)),
        None => Ok(()),
    }
}

/// A consumer's name is its folder's, also on a disk that ignores case.
fn check_consumer_names(names: &[String]) -> Result<(), SettingError> {
    for (index, name) in names.iter().enumerate() {
        let remedy = if !is_safe_name(name) {
            format!(
                "use up to {LONGEST_NAME} letters, digits, `-`, `_` and `.`, and start with a letter or digit"
            )
        } else if names[..index].iter().any(|other| other.to_lowercase() == name.to_lowercase()) {
            "another consumer's differs only by case; rename one".into()
        } else {
            continue;
        };
        return Err(SettingError::bad_name("consumer").help(remedy).at(name));
    }
    Ok(())
}

/// Whether the name can stand in a path or a URL and mean only itself.
pub fn is_safe_name(name: &str) -> bool {
    name.len() <= LONGEST_NAME
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(|it| it.is_alphanumeric() || matches!(it, '-' | '_' | '.'))
}
