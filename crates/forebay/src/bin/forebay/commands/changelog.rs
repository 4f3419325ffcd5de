//! `forebay changelog list|cat`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Subcommand;
use forebay_core::settings::Secret;
use forebay_node::catalog::{self, is_change_log};
use forebay_node::config::Config;
use forebay_node::{Failure, plan, report};
use forebay_stores::changelog::{ChangeLog, FileName, LogBatch, PrivateKey, Since};
use forebay_stores::{Folder, LocalFolder};

use crate::output::{self, Table};

/// Not a flag, since other users of the machine can read those.
const PASSPHRASE_VARIABLE: &str = "FOREBAY_PGP_PASSPHRASE";

#[derive(Subcommand)]
pub enum Changelog {
    /// List the files in the order of capture
    List {
        #[command(flatten)]
        location: Location,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the rows as JSON Lines in the order of capture
    Cat {
        #[command(flatten)]
        location: Location,
        #[command(flatten)]
        key: KeyArgs,
    },
}

#[derive(clap::Args)]
pub struct KeyArgs {
    /// The OpenPGP key for encrypted files; FOREBAY_PGP_PASSPHRASE unlocks it
    #[arg(long, value_name = "FILE")]
    private_key: Option<PathBuf>,
}

impl KeyArgs {
    pub fn read(&self) -> Result<Option<PrivateKey>, Failure> {
        let passphrase = std::env::var(PASSPHRASE_VARIABLE).ok().map(Secret::new);
        let key = self.private_key.as_ref().map(|path| PrivateKey::read(path, passphrase));
        key.transpose().map_err(Failure::usage)
    }
}

#[derive(clap::Args)]
pub struct Location {
    /// A change log's folder, one of its files, or CONNECTION:FOLDER in a store
    path: String,
    /// Start at this time, or at the batch of this file
    #[arg(long, value_name = "TIME|FILE")]
    since: Option<Since>,
}

impl Changelog {
    pub async fn run(self, config_path: &Path) -> Result<(), Failure> {
        match self {
            Self::List { location, json } => {
                list(&location.open(config_path, None, false).await?.1, json)
            }
            Self::Cat { location, key } => {
                let (log, batches) = location.open(config_path, key.read()?, true).await?;
                cat(&log, &batches, location.since.unwrap_or_default()).await
            }
        }
    }
}

impl Location {
    async fn open(
        &self,
        config_path: &Path,
        key: Option<PrivateKey>,
        needs_every_row: bool,
    ) -> Result<(ChangeLog, Vec<LogBatch>), Failure> {
        let path = match self.path.split_once(':') {
            Some((prefix, path)) if catalog::by_prefix(prefix).is_some_and(is_change_log) => path,
            _ => &self.path,
        };
        let (folder_path, only_file) = match path.rsplit_once('/').unwrap_or((".", path)) {
            (folder, name) if FileName::parse(name).is_some() => (folder, Some(name)),
            _ => (path, None),
        };
        let log = ChangeLog::new(folder(folder_path, config_path)?, key);
        let since = self.since.unwrap_or_default();
        let mut batches = match log.replayable_batches(since, &BTreeMap::new()).await {
            Err(fault) if only_file.is_some() || !needs_every_row => {
                let batches = log.batches(since).await?;
                if only_file.is_none() {
                    output::note(format_args!("{fault}"));
                }
                batches
            }
            batches => batches?,
        };
        if let Some(name) = only_file {
            batches.retain_mut(|batch| {
                batch.files.retain(|file| file.name == name);
                !batch.files.is_empty()
            });
            if batches.is_empty() && self.since.is_none() {
                return Err(Failure::usage(format!("there is no file {path}")));
            }
        }
        if batches.is_empty() {
            output::note(format_args!("{path} holds no change log files to show"));
        }
        Ok((log, batches))
    }
}

fn folder(path: &str, config_path: &Path) -> Result<Arc<dyn Folder>, Failure> {
    if Path::new(path).is_dir() {
        Ok(Arc::new(LocalFolder::new(path)))
    } else if path.split_once(':').is_some_and(|(connection, _)| !connection.contains('/')) {
        let config = Config::load(config_path)?;
        let folder = config.address(path).and_then(|it| plan::change_log(&config, &it));
        folder.map_err(|error| config.explain(error))
    } else {
        Err(Failure::usage(format!(
            "{path} is not a change log; give its folder, or CONNECTION:FOLDER for one in a store"
        )))
    }
}

fn list(batches: &[LogBatch], as_json: bool) -> Result<(), Failure> {
    let files = report::changelog::files(batches);
    if as_json {
        return output::json(&files.collect::<Vec<_>>());
    }
    let mut table = Table::new(["TIME", "BYTES", "FILE"]);
    files.for_each(|it| table.row([it.time, output::grouped(it.bytes), it.file]));
    output::line(table)
}

async fn cat(log: &ChangeLog, batches: &[LogBatch], since: Since) -> Result<(), Failure> {
    let mut lines = Vec::new();
    for batch in batches {
        let mut reader = log.read(batch).await?;
        while let Some(rows) = reader.next_chunk()? {
            lines.clear();
            forebay_rows::write_json_lines(&since.trim(rows), &mut lines)?;
            if let Some(lines) = lines.strip_suffix(b"\n") {
                output::line(String::from_utf8_lossy(lines))?;
            }
        }
    }
    Ok(())
}
