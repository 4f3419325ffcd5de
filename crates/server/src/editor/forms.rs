//! The types of connection and address, as a form needs them.

use forebay_core::connector::Prefix;
use forebay_node::catalog::{self, Connector};
use forebay_node::config::{Field, Key, Kind};
use schemars::JsonSchema;
use serde::Serialize;

use crate::Json;

#[derive(Serialize, JsonSchema)]
pub struct ConnectionTypes {
    types: Vec<ConnectionType>,
    /// The prefixes that need no connection.
    built_in: Vec<ConnectionType>,
}

#[derive(Serialize, JsonSchema)]
struct ConnectionType {
    #[serde(rename = "type")]
    kind: &'static str,
    title: &'static str,
    editable: bool,
    source: bool,
    target: bool,
    /// What the name after the colon is called in a source, such as `Queue`.
    source_noun: Option<&'static str>,
    target_noun: Option<&'static str>,
    /// Whether that name is a path on the node's disk.
    is_path: bool,
    fields: Vec<FormField>,
    /// The keys beside `address` in `from`.
    source_options: Vec<FormField>,
    /// The keys beside `address` in `to`.
    target_options: Vec<FormField>,
}

#[derive(Serialize, JsonSchema)]
struct FormField {
    path: String,
    /// `string`, `integer`, `boolean`, `choice`, `list`, `map`, or `table`, whose fields follow.
    kind: &'static str,
    /// `duration` or `size`, for a string that is one.
    unit: Option<&'static str>,
    required: bool,
    /// Whether its value may be a secret, which is then never shown again.
    secret: bool,
    /// False if it is edited in the file.
    editable: bool,
    description: String,
    choices: Option<Vec<String>>,
}

pub async fn types() -> Json<ConnectionTypes> {
    let types = catalog::connections().map(describe).collect();
    Json(ConnectionTypes { types, built_in: catalog::built_in().map(describe).collect() })
}

fn describe(connector: &Connector) -> ConnectionType {
    let Connector { kind, title, source, target, .. } = *connector;
    let is_connection = matches!(connector.prefix, Prefix::Connection(..));
    let [source_options, target_options] = Key::options(connector).map(form);
    ConnectionType {
        kind,
        title,
        editable: catalog::is_editable(connector),
        source: source.is_some(),
        target: target.is_some(),
        source_noun: source.map(|endpoint| endpoint.noun),
        target_noun: target.map(|endpoint| endpoint.noun),
        is_path: source.or(target).is_some_and(|endpoint| endpoint.name.is_local_path()),
        fields: form(is_connection.then(|| Key::connection(Some(connector)))),
        source_options,
        target_options,
    }
}

fn form(table: Option<Key>) -> Vec<FormField> {
    let describe = |field: Field| FormField {
        path: field.path.join("."),
        kind: match field.kind {
            Kind::Text | Kind::Duration | Kind::Size | Kind::Other => "string",
            Kind::Integer => "integer",
            Kind::Boolean => "boolean",
            Kind::Choice => "choice",
            Kind::List => "list",
            Kind::Map => "map",
            Kind::Table => "table",
        },
        unit: match field.kind {
            Kind::Duration => Some("duration"),
            Kind::Size => Some("size"),
            _ => None,
        },
        required: field.is_required && field.path.len() == 1,
        secret: field.access.is_secret() || field.path == ["url"],
        editable: !field.access.is_file_only(),
        description: field.description,
        choices: (field.kind == Kind::Choice).then_some(field.choices),
    };
    table.iter().flat_map(Key::fields).map(describe).collect()
}
