//! `forebay dead-letters`. Listing and showing only read, so they leave a live consumer running.

use std::path::Path;

use clap::Subcommand;
use forebay_core::Value;
use forebay_core::engine::{DeadLetter, LaneStatus, Snapshot};
use serde_json::json;

use super::admin;
use crate::config::Config;
use crate::failure::Failure;
use crate::node::{self, DataFolder, Letters, Operation, Request};
use crate::output::{self, Table, escape, grouped, shorten};
use crate::report::dead_letter::{self, Stored, Summary, Whole};

const TABLE_ROWS: usize = 50;

#[derive(Subcommand)]
pub enum DeadLetters {
    /// List them, oldest first
    List {
        #[command(flatten)]
        scope: Scope,
        /// The most to list [default: 50, or all with --json]
        #[arg(long)]
        limit: Option<usize>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show one, with its reason and the original message
    Show {
        #[command(flatten)]
        scope: Scope,
        id: u64,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print only the body, byte for byte
        #[arg(long, conflicts_with = "json")]
        body: bool,
    },
    /// Deliver them again under the config as it is now, each to its own lane
    Replay {
        #[command(flatten)]
        scope: Scope,
        /// Only these; by default all
        #[arg(value_name = "ID")]
        ids: Vec<u64>,
    },
    /// Discard them for good
    Drop {
        #[command(flatten)]
        scope: Scope,
        #[arg(value_name = "ID", required_unless_present = "all")]
        ids: Vec<u64>,
        /// Drop every one
        #[arg(long, conflicts_with = "ids")]
        all: bool,
    },
}

#[derive(clap::Args)]
pub struct Scope {
    pub(super) consumer: String,
    /// Only this target's; needed beside an ID when several targets have some
    #[arg(long)]
    pub(super) lane: Option<String>,
}

impl DeadLetters {
    pub async fn run(self, config_path: &Path) -> Result<(), Failure> {
        let config = Config::load(config_path)?;
        let (scope, operation) = match self {
            Self::List { scope, limit, json } => return list(&config, &scope, limit, json).await,
            Self::Show { scope, id, json, body } => {
                let (lane, letter) = find(&config, &scope, id).await?;
                return match (json, body) {
                    (true, _) => output::json(&Whole::of(&lane, &letter, usize::MAX)),
                    (_, true) => output::body(letter.record.message.body.as_deref().unwrap_or(b"")),
                    _ => show(&lane, &letter),
                };
            }
            Self::Replay { scope, ids } => {
                let letters = scope.letters(&config, ids).await?;
                (scope, Operation::Replay(letters))
            }
            Self::Drop { scope, ids, .. } => {
                let letters = scope.letters(&config, ids).await?;
                (scope, Operation::Drop(letters))
            }
        };
        admin::ask(Request::Operate(scope.consumer, operation), config_path).await
    }
}

impl Scope {
    /// What is stored, and how many of what `count` counts each lane in scope has.
    pub(super) async fn read(
        &self,
        config: &Config,
        count: fn(&LaneStatus) -> u64,
    ) -> Result<Option<Stored>, Failure> {
        let Some(reported) = node::status(config).await?.consumers.shift_remove(&self.consumer)
        else {
            return config.require_consumer(&self.consumer).map(|()| None);
        };
        let folder = DataFolder::of(config);
        let mut stored = dead_letter::read(&folder, &self.consumer, &reported, count).await?;
        if let Some(((snapshot, counts), lane)) = stored.as_mut().zip(self.lane.as_ref()) {
            drop(snapshot.dead_letters(lane, 0..0)?);
            counts.retain(|(name, _)| name == lane);
        }
        Ok(stored)
    }

    /// The one lane that an id can belong to.
    async fn only_lane(&self, config: &Config) -> Result<(Snapshot, String), Failure> {
        let none = || Failure::usage(format!("`{}` has no such dead letter", self.consumer));
        let (snapshot, counts) =
            self.read(config, |lane| lane.dead_letters).await?.ok_or_else(none)?;
        let lanes = counts.into_iter().filter(|(_, count)| *count > 0);
        let mut lanes: Vec<String> = lanes.map(|(lane, _)| lane).collect();
        if lanes.len() > 1 {
            let lanes = lanes.join("`, `");
            return Err(Failure::usage(format!(
                "each lane has its own ids; add --lane with one of `{lanes}`"
            )));
        }
        Ok((snapshot, lanes.pop().ok_or_else(none)?))
    }

    async fn letters(&self, config: &Config, ids: Vec<u64>) -> Result<Letters, Failure> {
        if ids.is_empty() {
            return Ok(self.lane.clone().map_or(Letters::All, Letters::OfLane));
        }
        Ok(Letters::WithIds { lane: self.only_lane(config).await?.1, ids })
    }
}

async fn list(
    config: &Config,
    scope: &Scope,
    limit: Option<usize>,
    json: bool,
) -> Result<(), Failure> {
    let limit = limit.unwrap_or(if json { usize::MAX } else { TABLE_ROWS });
    let (mut lanes, mut total) = (Vec::new(), 0);
    if let Some((snapshot, counts)) = scope.read(config, |lane| lane.dead_letters).await? {
        for (lane, count) in counts {
            lanes
                .push(snapshot.dead_letters(&lane, 0..u64::MAX)?.map(move |it| (lane.clone(), it)));
            total += count;
        }
    }
    let letters = lanes.into_iter().flatten().take(limit);
    if json {
        // A letter at a time, since there may be millions.
        output::bytes(format!("{{\"total\":{total},\"dead_letters\":[").as_bytes())?;
        for (index, (lane, letter)) in letters.enumerate() {
            output::line(format_args!(
                "{}{}",
                if index == 0 { "" } else { "," },
                json!(Summary::of(&lane, &letter?))
            ))?;
        }
        return output::line("]}");
    }
    let mut table = Table::new(["ID", "LANE", "FAILED AT", "REASON"]);
    for (lane, letter) in letters {
        let DeadLetter { id, failed_at, rejection, .. } = letter?;
        table.row([
            id.to_string(),
            lane,
            format!("{failed_at:.19}Z"),
            shorten(&rejection.reason, 120).into(),
        ]);
    }
    output::line(table)?;
    if total > limit as u64 {
        output::note(format_args!(
            "These are the first of {}; --limit shows more.",
            grouped(total)
        ));
    }
    Ok(())
}

async fn find(config: &Config, scope: &Scope, id: u64) -> Result<(String, DeadLetter), Failure> {
    let (snapshot, lane) = scope.only_lane(config).await?;
    match snapshot.dead_letters(&lane, id..id.saturating_add(1))?.next() {
        Some(letter) => Ok((lane, letter?)),
        None => Err(Failure::usage(format!(
            "`{lane}` has no dead letter {id}; `forebay dead-letters list` shows the ids"
        ))),
    }
}

fn show(lane: &str, letter: &DeadLetter) -> Result<(), Failure> {
    let DeadLetter { rejection, record, .. } = letter;
    let message = &record.message;
    let mut facts = vec![
        ("lane", Some(lane.to_owned())),
        ("reason", Some(rejection.reason.clone())),
        ("column", rejection.column.clone()),
        ("at byte", rejection.byte_offset.map(|offset| offset.to_string())),
        ("failed", Some(letter.failed_at.to_string())),
        ("received", Some(record.received_at.to_string())),
        ("id", message.id.clone()),
        ("key", message.key.as_deref().map(|key| Value::from_untyped(key).to_text().into())),
    ];
    for (label, headers) in [("header", &message.headers), ("property", &message.properties)] {
        facts.extend(
            headers.iter().map(|it| (label, Some(format!("{}: {}", it.name, it.value.to_text())))),
        );
    }
    for (label, fact) in facts {
        fact.iter()
            .try_for_each(|fact| output::line(format_args!("{label:<9} {}", escape(fact))))?;
    }
    match message.body.as_deref().map(|body| (body.len(), std::str::from_utf8(body))) {
        None => output::line("\nIt has no body."),
        Some((_, Ok(text))) => output::line(format_args!("\n{text}")),
        Some((size, Err(_))) => output::line(format_args!(
            "\nThe body is {size} bytes, and not UTF-8; --body prints them."
        )),
    }
}
