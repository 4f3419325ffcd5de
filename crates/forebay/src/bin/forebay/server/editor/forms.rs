//! The types of connection and address, as a form needs them.

use schemars::JsonSchema;
use serde::Serialize;

use super::guard::{Rule, Table};
use crate::config::keys::{BUILT_IN_ENDS, Ends, Key};
use crate::config::{Field, Kind, connection_ends, fields_of, fields_of_keys};
use crate::server::Json;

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
    required: bool,
    /// Whether its value may be a secret, which is then never shown again.
    secret: bool,
    /// False if it is edited in the file.
    editable: bool,
    description: String,
    choices: Option<Vec<String>>,
}

/// A Spark connection names programs to run.
pub fn is_editable(kind: &str) -> bool {
    kind != "spark"
}

pub async fn types() -> Json<ConnectionTypes> {
    let of_connection = |ends: Ends| {
        let editable = is_editable(ends.kind);
        let mut fields = form(Table::Connection, fields_of(&format!("connection.{}", ends.kind)));
        fields.iter_mut().for_each(|field| field.editable &= editable);
        ConnectionType { editable, fields, ..of_ends(&ends) }
    };
    let types = connection_ends().map(of_connection).collect();
    Json(ConnectionTypes { types, built_in: BUILT_IN_ENDS.iter().map(of_ends).collect() })
}

fn of_ends(ends: &Ends) -> ConnectionType {
    let options = |keys: Option<&[Key]>| form(Table::Address, fields_of_keys(keys.unwrap_or(&[])));
    ConnectionType {
        kind: ends.kind,
        title: ends.title,
        editable: true,
        source: ends.source.is_some(),
        target: ends.target.is_some(),
        fields: Vec::new(),
        source_options: options(ends.source),
        target_options: options(ends.target),
    }
}

fn form(table: Table, fields: Vec<Field>) -> Vec<FormField> {
    let describe = |field: Field| {
        let rule = table.rule(&field.path);
        FormField {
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
            required: field.is_required && field.path.len() == 1,
            secret: matches!(rule, Rule::Secret | Rule::SecretAim) || field.path == ["url"],
            editable: rule != Rule::FileOnly,
            description: field.description,
            choices: (field.kind == Kind::Choice).then_some(field.choices),
        }
    };
    fields.into_iter().map(describe).collect()
}
