//! `forebay schema`: the repository of named schemas, and the schemas that lanes have inferred.

mod infer;
mod update;
mod widen;

use std::path::Path;

use clap::Subcommand;
use forebay_core::settings::SettingError;
use forebay_node::config::Config;
use forebay_node::schemas::{Entry, repository_entries};
use forebay_node::{Failure, schemas};
use forebay_rows::SchemaSettings;

use crate::output::{self, Table};

#[derive(Subcommand)]
pub enum Schema {
    /// List the schemas and who uses them
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a named schema, or a consumer's, as TOML
    Show {
        #[arg(value_name = "SCHEMA|CONSUMER")]
        name: String,
        /// For a consumer, the target whose schema to print [default: the first]
        #[arg(long, value_name = "NAME")]
        target: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Infer a schema from a sample or the spool, and print it as TOML to paste
    Infer(infer::Args),
    /// Give a consumer its own copy of the named schema that it uses
    Detach { consumer: String },
    /// Replace a named schema's columns, and choose which consumers follow
    Update(update::Args),
    /// Give a target's columns wider types, and replay the dead letters that needed them
    Widen(widen::Args),
}

impl Schema {
    pub async fn run(self, config_path: &Path) -> Result<(), Failure> {
        let config = || Config::load(config_path);
        match self {
            Self::List { json } => list(&config()?, json),
            Self::Show { name, target, json } => show(&config()?, &name, target.as_deref(), json),
            Self::Infer(args) => infer::run(args, config_path).await,
            Self::Detach { consumer } => update::detach(&config()?, &consumer),
            Self::Update(args) => update::run(args, &config()?),
            Self::Widen(args) => widen::run(args, &config()?).await,
        }
    }
}

fn list(config: &Config, as_json: bool) -> Result<(), Failure> {
    let entries = schemas::all(config, |name, _| {
        output::note(format_args!("`{name}` is left out: `forebay check` says what it lacks."));
    })?;
    if as_json {
        return output::json(&entries);
    }
    let mut table = Table::new(["SCHEMA", "KIND", "COLUMNS", "USED BY"]);
    for Entry { name, kind, target, used_by, schema, .. } in entries {
        let target = target.map(|target| format!(" to {target}")).unwrap_or_default();
        let (columns, users) = (schema.columns.len().to_string(), used_by.join(", ") + &target);
        table.row([name.as_str(), kind, &columns, &users]);
    }
    output::line(table)
}

fn show(config: &Config, name: &str, target: Option<&str>, as_json: bool) -> Result<(), Failure> {
    let mut entries = repository_entries(config)?;
    let entry = if let Some(index) = entries.iter().position(|entry| entry.name == name) {
        entries.swap_remove(index)
    } else if config.consumer_names.iter().any(|consumer| consumer == name) {
        let consumer = config.consumer(name)?;
        let chosen = consumer.lanes.iter().filter(|lane| target.is_none_or(|it| it == lane.name));
        let mut found = chosen.filter_map(|it| schemas::of_lane(config, &consumer, it).transpose());
        found.next().transpose()?.ok_or_else(|| {
            Failure::runtime(format!(
                "`{name}` declares no schema, and has inferred none for such a target yet; \
                 `forebay schema infer {name} --sample FILE` shows what it would"
            ))
        })?
    } else {
        let known = entries.iter().map(|entry| &entry.name).chain(&config.consumer_names);
        return Err(Failure::usage(SettingError::unknown("schema or consumer", name, known)));
    };
    if as_json { output::json(&entry) } else { print_toml(&entry.name, &entry.schema) }
}

fn print_toml(name: &str, schema: &SchemaSettings) -> Result<(), Failure> {
    let key = toml_edit::Key::new(name);
    output::line(format_args!("[schemas.{key}]\ncolumns = {}", schema.columns_toml()))
}
