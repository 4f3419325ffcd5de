//! `forebay config`: what a config may hold. It reads none.

use clap::Subcommand;

use crate::config::keys::{self, BUILT_IN_ENDS, Ends};
use crate::config::{self, Field, Kind, connection_ends, fields_of, fields_of_keys};
use crate::failure::Failure;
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

fn reference() -> String {
    let mut text = INTRODUCTION.to_owned();
    for (title, fields) in [
        ("## Top level", fields_of_keys(keys::TOP)),
        ("## `[server]`", fields_of("Server")),
        ("## `[consumers.NAME]`", fields_of("Consumer")),
        ("### Beside `address` in any `from`", fields_of_keys(keys::EVERY_SOURCE)),
        ("### Beside `address` in any `to`", fields_of_keys(keys::EVERY_TARGET)),
        (
            "### Beside `address` in a `to` that an `engine` writes",
            fields_of_keys(keys::ENGINE_TARGET),
        ),
        ("## Each of the `columns` of `[schemas.NAME]`", fields_of("ColumnSettings")),
        ("## `[trigger]`", fields_of("Trigger")),
        ("## `[[projects]]`", fields_of("Project")),
    ] {
        text += &section(title, &fields);
    }
    text += "\n\n## `[connections.NAME]`";
    for ends in connection_ends() {
        let title = format!("### {}: `type = \"{}\"`", ends.title, ends.kind);
        text += &section(&title, &fields_of(&format!("connection.{}", ends.kind)));
        text += &options(&ends);
    }
    text += "\n\n## Built-in addresses";
    for ends in BUILT_IN_ENDS {
        let options = options(ends);
        let options =
            if options.is_empty() { "\n\nIt takes no options of its own." } else { &options };
        text += &format!("\n\n### {}: `{}:`{options}", ends.title, ends.kind);
    }
    text
}

fn options(ends: &Ends) -> String {
    let sides = [("from", ends.source), ("to", ends.target)].into_iter();
    let sections = sides.filter_map(|(key, options)| {
        let options = options.filter(|it| !it.is_empty())?;
        Some(section(&format!("Beside `address` in `{key}`:"), &fields_of_keys(options)))
    });
    sections.collect()
}

fn section(title: &str, fields: &[Field]) -> String {
    let rows = fields.iter().map(|field| {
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
