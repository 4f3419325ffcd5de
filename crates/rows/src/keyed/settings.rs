//! The config's keys that make a target keyed.

use forebay_core::access::plain_keys;
use forebay_core::settings::{self, SettingError};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::Value;

use crate::table::Names;

/// Which columns tell a table's rows apart.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Key {
    /// The fields of each message's key. [`Changes::key`](super::Changes::key) names them.
    Auto,
    Columns(Vec<String>),
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = plain_keys)]
pub(crate) struct KeyedKeys {
    /// The columns by which a Postgres, Delta or Iceberg table keeps one row for each key, or `auto` for the fields of the message's key.
    #[schemars(schema_with = "auto_or_columns")]
    key: Option<Value>,
    /// The column that orders the changes of one key. The default is the order of the source.
    version: Option<String>,
    /// An SQL condition. A row for which it is true deletes its key.
    delete_when: Option<String>,
    /// `true` leaves a column as it is where a message lacks its field.
    partial: Option<bool>,
}

fn auto_or_columns(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [
        {"type": "string", "enum": ["auto"]},
        {"type": "array", "items": {"type": "string"}},
    ]})
}

/// What those keys say of a target that has a key.
#[derive(Clone)]
pub(crate) struct Keying {
    pub(crate) key: Key,
    pub(crate) version: Option<String>,
    pub(crate) delete_when: Option<String>,
    pub(crate) is_partial: bool,
}

impl Key {
    /// `None` for an empty list.
    fn parse(value: &Value) -> Result<Option<Self>, SettingError> {
        if !value.is_array() {
            let name = value.as_str().unwrap_or("id");
            let error = SettingError::new("this is neither a list of columns nor \"auto\"");
            return match name {
                "auto" => Ok(Some(Self::Auto)),
                _ => Err(error.help(format!("write key = [{name:?}]"))),
            };
        }
        let (columns, mut names) = (settings::parse::<Vec<String>>(value)?, Names::default());
        if !columns.iter().all(|it| names.insert(it)) {
            return Err(SettingError::new("this names a column twice"));
        }
        Ok((!columns.is_empty()).then_some(Self::Columns(columns)))
    }

    /// Those that the config names.
    pub(crate) fn columns(&self) -> &[String] {
        match self {
            Self::Auto => &[],
            Self::Columns(columns) => columns,
        }
    }
}

impl Keying {
    pub(crate) fn new(keys: &KeyedKeys) -> Result<Option<Self>, SettingError> {
        let key = keys.key.as_ref().map(Key::parse).transpose().map_err(|it| it.at("key"))?;
        let (version, delete_when) = (keys.version.clone(), keys.delete_when.clone());
        let is_partial = keys.partial == Some(true);
        match key.flatten() {
            Some(key) => Ok(Some(Self { key, version, delete_when, is_partial })),
            None if version.is_some() => Err(Self::needed_by("version")),
            None if delete_when.is_some() => Err(Self::needed_by("delete_when")),
            None if is_partial => Err(Self::needed_by("partial")),
            None => Ok(None),
        }
    }

    pub(crate) fn needed_by(key: &str) -> SettingError {
        SettingError::new(format!("this `{key}` has no effect on a target with no `key`"))
            .help("add `key`, or remove it")
            .at(key)
    }

    /// Whether the key or the version is this column.
    pub(crate) fn names(&self, column: &str) -> bool {
        self.key.columns().iter().chain(&self.version).any(|it| it.eq_ignore_ascii_case(column))
    }
}
