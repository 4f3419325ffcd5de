//! Addresses that are each valid, and cannot stand together: a consumer that reads its own output,
//! two targets in one file, two consumers on one inbox.

use std::path::{Component, Path, PathBuf};

use forebay_core::{connector::NameKind, settings::SettingError};
use forebay_stores::routed::Naming;
use regex::Regex;
use serde_json::Value;

use super::template;
use crate::config::{Address, Config, ConsumerConfig, LaneConfig, is_safe_name, table_path};

fn name_kind(config: &Config, address: &Address) -> NameKind {
    let connector = config.connector(&address.prefix).ok();
    connector.and_then(|it| it.source.or(it.target)).map_or(NameKind::Plain, |it| it.name)
}

fn local_path(address: &Address) -> PathBuf {
    address.options.resolve(&address.name)
}

pub fn check_source(config: &Config, consumer: &ConsumerConfig) -> Result<(), SettingError> {
    let from = &consumer.from;
    let own_files = [&config.folder.key_file, &config.document.path];
    let checked = match name_kind(config, from) {
        NameKind::File if own_files.iter().any(|file| reads(&local_path(from), file)) => {
            Err(SettingError::new("this would read Forebay's own key or config as a message")
                .help("name a folder that holds only messages"))
        }
        NameKind::Route => {
            check_route(config, from).and_then(|()| check_only_reader(config, consumer))
        }
        _ => Ok(()),
    };
    checked.map_err(|error| from.locate(error))
}

pub fn check_target(
    config: &Config,
    consumer: &ConsumerConfig,
    lane: &LaneConfig,
) -> Result<(), SettingError> {
    let (to, kind) = (&lane.address, name_kind(config, &lane.address));
    if kind == NameKind::Route {
        check_route(config, to).map_err(|error| to.locate(error))?;
    }
    let own = exclusive_path(config, to);
    let shares_it = |other: &&LaneConfig| match kind {
        NameKind::Route => other.address.shown == to.shown,
        _ => own.is_some() && own == exclusive_path(config, &other.address),
    };
    let mut earlier = consumer.lanes.iter().take_while(|other| other.name != lane.name);
    let error = if let Some(other) = earlier.find(shares_it) {
        SettingError::new(format!("the target `{}` writes to this path too", other.name))
            .help("remove one of them, or give each a path of its own")
    } else if may_name_own_files(config, lane)? {
        SettingError::new("a value could name Forebay's own config, key or data folder here")
            .help("give the routes a folder of their own, as in \"changelog:lake/{type}\"")
    } else if feeds_itself(config, &consumer.from, to) {
        SettingError::new("the consumer would read its own output for ever")
            .help("deliver to an address that `from` does not cover")
    } else {
        return Ok(());
    };
    Err(to.locate(error))
}

pub fn check_dead_letter_target(
    config: &Config,
    consumer: &ConsumerConfig,
    to: &LaneConfig,
) -> Result<(), SettingError> {
    let own = exclusive_path(config, &to.address);
    let is_taken = |lane: &LaneConfig| {
        let is_same = lane.address.expose() == to.address.expose()
            && lane.address.options.table == to.address.options.table;
        is_same || (own.is_some() && own == exclusive_path(config, &lane.address))
    };
    let error = if name_kind(config, &to.address) == NameKind::Route {
        SettingError::new("this would keep dead letters on this node")
            .help("name a topic or a table")
    } else if template(config, to)?.is_some() {
        SettingError::new("a dead letter has no column to route by").help("name one table or file")
    } else if consumer.lanes.iter().any(is_taken) {
        SettingError::new("this is one of the consumer's targets")
            .help("give dead letters a topic or table of their own")
    } else if feeds_itself(config, &consumer.from, &to.address)
        || matches_topics(consumer, &to.address)
    {
        SettingError::new("the consumer would read its own dead letters for ever")
            .help("name an address that `from` does not cover")
    } else {
        return Ok(());
    };
    Err(to.address.locate(error))
}

/// Whether a source of several topics reads this one.
fn matches_topics(consumer: &ConsumerConfig, to: &Address) -> bool {
    let (options, name) = (&consumer.from.options.table, to.name.as_str());
    let mut listed = options.get("topics").and_then(Value::as_array).into_iter().flatten();
    let pattern = options.get("topic_pattern").and_then(Value::as_str);
    let pattern = pattern.and_then(|it| Regex::new(&format!("^(?:{it})$")).ok());
    consumer.from.prefix == to.prefix
        && (listed.any(|it| it == name) || pattern.is_some_and(|it| it.is_match(name)))
}

fn may_name_own_files(config: &Config, lane: &LaneConfig) -> Result<bool, SettingError> {
    let Some(template) = template(config, lane)?.filter(|it| it.naming() == Naming::LocalPath)
    else {
        return Ok(false);
    };
    let folder = real_path(&lane.address.options.resolve(template.folder()));
    let own = [&config.folder.key_file, &config.folder.dir, &config.document.path];
    Ok(own.iter().any(|file| real_path(file).starts_with(&folder)))
}

fn check_route(config: &Config, address: &Address) -> Result<(), SettingError> {
    if !is_safe_name(&address.name) {
        return Err(SettingError::new("this is a part of a URL, and cannot have such a name")
            .help("use letters, digits, `-`, `_` and `.`"));
    }
    if !config.has_server() {
        let problem = format!("`{}:` is reached through the server", address.prefix);
        return Err(SettingError::new(problem).help("add a [server] table"));
    }
    Ok(())
}

fn check_only_reader(config: &Config, consumer: &ConsumerConfig) -> Result<(), SettingError> {
    let shares_it = |other: &&String| {
        let theirs = config.document.resolved(&[table_path(other), vec!["from"]].concat());
        **other != consumer.name
            && config.is_enabled(other)
            && theirs.is_ok_and(|it| *it.get("address").unwrap_or(&it) == consumer.from.shown)
    };
    match config.consumer_names.iter().find(shares_it) {
        Some(other) if consumer.enabled => {
            Err(SettingError::new(format!("the consumer `{other}` listens to this address too"))
                .help("give one consumer several targets, or each an address of its own"))
        }
        _ => Ok(()),
    }
}

/// The local file or folder that a target must have to itself. A terminal or a pipe can be shared.
fn exclusive_path(config: &Config, address: &Address) -> Option<PathBuf> {
    let path = real_path(&local_path(address));
    let is_stored = || path.is_file() || path.is_dir() || !path.exists();
    (name_kind(config, address).is_local_path() && is_stored()).then_some(path)
}

fn feeds_itself(config: &Config, from: &Address, to: &Address) -> bool {
    use NameKind::{File, Folder, RemoteFolder};
    let (read, written) = (local_path(from), local_path(to));
    match (name_kind(config, from), name_kind(config, to)) {
        (File, File) => reads(&read, &written),
        (File, Folder) => real_path(&written) == real_path(&read),
        (Folder, Folder) => real_path(&written).starts_with(real_path(&read)),
        (RemoteFolder, _) if from.prefix == to.prefix => written.starts_with(read),
        _ => from.expose() == to.expose() && to.options.table.is_empty(),
    }
}

/// Whether a `file:` source at `watched` would pick up `file`.
fn reads(watched: &Path, file: &Path) -> bool {
    let (watched, real) = (real_path(watched), real_path(file));
    // The file may be a link in the watched folder that leads out of it.
    let is_listed = file.parent().is_some_and(|folder| real_path(folder) == watched);
    is_listed || real == watched || real.parent() == Some(&watched)
}

/// Where a path leads, without `.`, `..` or links. It need not exist yet.
pub fn real_path(path: &Path) -> PathBuf {
    let mut real = std::env::current_dir().unwrap_or_default();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => _ = real.pop(),
            _ => real.push(part),
        }
        real = real.canonicalize().unwrap_or(real);
    }
    real
}
