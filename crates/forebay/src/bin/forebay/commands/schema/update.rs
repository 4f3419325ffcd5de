//! `forebay schema update` and `detach`. The config changes whole or not at all.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use forebay_core::settings::{self, SettingError, Settings};
use forebay_node::config::{Config, Document, Draft, under};
use forebay_node::schemas::{repository, users};
use forebay_node::{Failure, schemas};
use forebay_rows::{SchemaSettings, Schemas};
use serde_json::{Value, json};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    schema: String,
    /// TOML with the new `columns`, as `schema show` and `schema infer` print it
    file: PathBuf,
    /// The consumers that take the change; all of them if none is named
    #[arg(long, value_name = "CONSUMER,…", num_args = 0..=1, value_delimiter = ',')]
    propagate: Option<Vec<String>>,
    /// Let every consumer keep the old columns as its own
    #[arg(long, conflicts_with = "propagate")]
    no_propagate: bool,
}

pub fn detach(config: &Config, consumer: &str) -> Result<(), Failure> {
    let mut draft = Draft::of(&config.document)?;
    let schema = schemas::detach(config, &mut draft, consumer)?;
    draft.config()?;
    draft.save()?;
    output::line(format_args!("`{consumer}` now has its own copy of the schema `{schema}`."))
}

pub fn run(args: Args, config: &Config) -> Result<(), Failure> {
    let name = &args.schema;
    let old = repository(config)?.get(name).map_err(Failure::usage)?.clone();
    let (file, path, new) = read_columns(&args.file, name)?;
    if new == old {
        return output::line(format_args!("The schema `{name}` has these columns already."));
    }
    let users = users(config, name);
    let followers = followers(&args, &users)?;
    let mut draft = Draft::of(&config.document)?;
    schemas::leave_behind(config, &mut draft, name, &followers)?;
    draft.replace_columns(name, &new, &Draft::of(&file)?, &path)?;
    let edited = draft.config()?;
    let rewrites = followers.iter().map(|consumer| schemas::check_lanes(&edited, consumer));
    let rewrites = rewrites.collect::<Result<Vec<_>, _>>()?.concat();
    draft.save()?;
    rewrites.iter().for_each(output::note);

    output::line(format_args!("Updated the schema `{name}`."))?;
    users.iter().try_for_each(|user| match followers.contains(user) {
        true => output::line(format_args!("`{user}` takes the new columns when it next starts.")),
        false => output::line(format_args!("`{user}` keeps the old columns as its own.")),
    })
}

/// The file, the keys that lead to its table of columns, and that table.
fn read_columns(
    file: &Path,
    name: &str,
) -> Result<(Document, Vec<String>, SchemaSettings), Failure> {
    if let Err(error) = std::fs::metadata(file) {
        return Err(Failure::usage(format!("cannot read {}: {error}", file.display())));
    }
    let document = Document::read(file)?;
    let path = match document.root.get("schemas").and_then(Value::as_object) {
        Some(schemas) => {
            let only = schemas.keys().next().filter(|_| schemas.len() == 1);
            vec!["schemas".to_owned(), only.map_or(name, String::as_str).to_owned()]
        }
        None => Vec::new(),
    };
    let table = match path.is_empty() {
        true => Value::Object(document.root.clone()),
        false => document.get(&path).cloned().unwrap_or(json!({})),
    };
    let checked = Schemas::parse(&Settings::from_json(json!({name: table})))
        .map_err(|error| SettingError { path: error.path[1..].to_vec(), ..error });
    let schema = checked.and_then(|_| settings::parse(&table));
    let schema = schema.map_err(|error| document.explain(under(&path, error)))?;
    Ok((document, path, schema))
}

fn followers(args: &Args, users: &[String]) -> Result<Vec<String>, Failure> {
    match &args.propagate {
        Some(chosen) if chosen.is_empty() => Ok(users.to_vec()),
        Some(chosen) => Ok(chosen.clone()),
        None if args.no_propagate || users.is_empty() => Ok(Vec::new()),
        None if io::stdin().is_terminal() => {
            let chosen = users.iter().map(|user| Ok(ask(user)?.then(|| user.clone())));
            chosen.filter_map(Result::transpose).collect()
        }
        None => Err(Failure::usage(format!(
            "`{}` is used by `{}`; say who takes the change with --propagate for all, \
             --propagate CONSUMER,… for some, or --no-propagate",
            args.schema,
            users.join("`, `")
        ))),
    }
}

fn ask(consumer: &str) -> Result<bool, Failure> {
    loop {
        output::note(format_args!(
            "Propagate the change to `{consumer}`? If not, it keeps the old columns as its own. [y/n]"
        ));
        let mut answer = String::new();
        if io::stdin().read_line(&mut answer).map_err(Failure::runtime)? == 0 {
            return Err(Failure::usage("there was no answer; nothing was changed"));
        }
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => return Ok(true),
            "n" | "no" => return Ok(false),
            _ => {}
        }
    }
}
