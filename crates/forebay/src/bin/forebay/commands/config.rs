//! `forebay config`: what a config may hold. It reads none.

use clap::Subcommand;
use forebay_node::catalog::{self, Connector};
use forebay_node::config::{Field, Key, Kind};
use forebay_node::{Failure, config};

use crate::output;

const INTRODUCTION: &str = "# Config reference

Every key of `forebay.toml`, as `forebay config reference` prints it. [Configuration](configuration.md)
explains how they work together, and `forebay config schema` prints them as a JSON Schema for editors.";

#[derive(Subcommand)]
pub enum Config {
    /// Print the JSON Schema of the config, for editors
    Schema,
    /// Print every key of the config, as Markdown
    Reference,
}

impl Config {
    pub fn run(self) -> Result<(), Failure> {
        match self {
            Self::Schema => output::json(&config::json_schema()),
            Self::Reference => output::line(reference()),
        }
    }
}

pub fn reference() -> String {
    let mut text = INTRODUCTION.to_owned();
    for (title, definitions) in [
        ("## Top level", &["TopKeys"][..]),
        ("## `[server]`", &["Server"]),
        ("## `[consumers.NAME]`", &["IntakeKeys", "ConsumerKeys"]),
        (
            "### Keys that shape rows, on the consumer or beside `address` in any `to`",
            &["RowSettings"],
        ),
        ("### Beside `address` in any `from`", &["SourceKeys"]),
        ("### Beside `address` in any `to`", &["TargetKeys"]),
        ("### Beside `address` in a `to` that an `engine` writes", &["EngineOptions"]),
        ("## Each of the `columns` of `[schemas.NAME]`", &["ColumnSettings"]),
        ("## `[trigger]`", &["Trigger"]),
        ("## `[[projects]]`", &["Project"]),
        ("## `[[projects.schedules]]`", &["Schedule"]),
        ("## `auth`, wherever it stands", &["AuthSettings"]),
    ] {
        let fields = definitions.iter().flat_map(|definition| Key::table(definition).fields());
        text += &section(title, &fields.collect::<Vec<_>>());
    }
    text += "\n\n## `[connections.NAME]`";
    for connector in catalog::connections() {
        let title = format!("### {}: `type = \"{}\"`", connector.title, connector.kind);
        text += &section(&title, &Key::connection(Some(connector)).fields());
        text += &options(connector);
    }
    text += "\n\n## Built-in addresses";
    for connector in catalog::built_in() {
        let options = options(connector);
        let options =
            if options.is_empty() { "\n\nIt takes no options of its own." } else { &options };
        text += &format!("\n\n### {}: `{}:`{options}", connector.title, connector.kind);
    }
    text
}

fn options(connector: &Connector) -> String {
    let mut text = String::new();
    for (side, options) in ["from", "to"].into_iter().zip(Key::options(connector)) {
        let fields = options.map(|options| options.fields()).unwrap_or_default();
        if !fields.is_empty() {
            text += &section(&format!("Beside `address` in `{side}`:"), &fields);
        }
    }
    text
}

fn section(title: &str, fields: &[Field]) -> String {
    // The keys of `auth` have a section of their own.
    let rows = fields.iter().filter(|field| !field.path[..field.path.len() - 1].contains(&"auth"));
    let rows = rows.map(|field| {
        let value = match field.kind {
            Kind::Text => "string",
            Kind::Duration => "duration",
            Kind::Size => "size",
            Kind::Integer => "integer",
            Kind::Boolean => "boolean",
            Kind::Choice => &format!("`{}`", field.choices.join("`, `")),
            Kind::List => "list",
            Kind::Map | Kind::Table => "table",
            Kind::Other => "string or table",
        };
        let required = if field.is_required { ", required" } else { "" };
        let meaning = field.description.replace('|', "\\|");
        format!("\n| `{}` | {value}{required} | {meaning} |", field.path.join("."))
    });
    format!("\n\n{title}\n\n| Key | Value | Meaning |\n|---|---|---|{}", rows.collect::<String>())
}
