//! The commands that ask for one change: `start`, `stop`, `rename`, `reload`, `reread`, `spool`, `lane`,
//! `windows` and `key`.

use clap::Subcommand;
use forebay_core::Timestamp;
use forebay_core::engine::{Report, Rewind};
use forebay_node::Failure;
use forebay_node::config::Config;
use forebay_node::runtime::{Operation, Outcome, Request};

use super::scope::Scope;
use crate::output::{self, counted};

#[derive(Subcommand)]
pub enum Spool {
    /// Read and authenticate everything; exit 1 if anything is damaged
    Verify { consumer: String },
    /// Set damage aside, and name the messages that it took
    Repair { consumer: String },
    /// Give a restored or copied spool a new id, choosing duplicates over loss
    Fork { consumer: String },
}

#[derive(Subcommand)]
pub enum Lane {
    /// Give up every message that is pending for one target
    Skip(LaneArgs),
    /// Deliver what the spool still holds to one target, again or for the first time
    Rewind {
        #[command(flatten)]
        lane: LaneArgs,
        /// `start`, a sequence number, or a time such as 2026-03-01T12:00:00Z [default: the first
        /// message that the target has lost, or else `start`]
        #[arg(long, value_name = "PLACE", value_parser = parse_rewind)]
        to: Option<Rewind>,
    },
    /// Go on without the messages that a restored or dropped target has lost
    Resume(LaneArgs),
}

#[derive(clap::Args)]
pub struct LaneArgs {
    consumer: String,
    /// The target's name, as `forebay status` shows it
    #[arg(value_name = "TARGET")]
    lane: String,
    /// Confirm it
    #[arg(long)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct Reread {
    consumer: String,
    /// Start at this time, such as 2026-03-01T12:00:00Z [default: the topic's start]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Confirm it
    #[arg(long)]
    yes: bool,
}

impl Reread {
    pub fn request(self) -> Result<Request, Failure> {
        if !self.yes {
            return Err(Failure::usage(format!(
                "every target of `{}` would get the messages again, also those that it has; add \
                 --yes to do it",
                self.consumer
            )));
        }
        Ok(Request::Reread(self.consumer, self.since))
    }
}

#[derive(Subcommand)]
pub enum Windows {
    /// Move the watermark back, as after a row from the future; open windows stay
    ResetWatermark {
        #[command(flatten)]
        scope: Scope,
        /// Windows that end after this time take rows again, even those that were delivered
        #[arg(long, value_name = "TIME", default_value = "1970-01-01T00:00:00Z", value_parser = parse_time)]
        to: Timestamp,
    },
    /// Keep the open windows as late rows, unfinished, and begin anew
    SetAside {
        #[command(flatten)]
        scope: Scope,
    },
}

#[derive(Subcommand)]
pub enum Key {
    /// Replace the master key
    Rotate,
}

impl Spool {
    pub async fn run(self, config: &Config) -> Result<(), Failure> {
        let (consumer, operation) = match &self {
            Self::Verify { consumer } => (consumer, Operation::Verify),
            Self::Repair { consumer } => (consumer, Operation::Repair),
            Self::Fork { consumer } => (consumer, Operation::Fork),
        };
        let outcome = Request::Operate(consumer.clone(), operation).carry_out(config).await?;
        let printed = print(&outcome);
        let has = |key: &str| config.document.get(&["consumers", consumer.as_str(), key]).is_some();
        if matches!(self, Self::Fork { .. }) && has("engine") && has("window") {
            output::note(format_args!(
                "warning: Spark starts a new checkpoint for `{consumer}`. The windows that are \
                 open in the old one, under the change log's _forebay/, will never be delivered."
            ));
        }
        let is_verify = matches!(self, Self::Verify { .. });
        match outcome {
            Outcome::Inspected(report) if is_verify && !report.findings.is_empty() => {
                Err(Failure::runtime(format!(
                    "the spool is damaged; `forebay spool repair {consumer}` sets the damage aside"
                )))
            }
            _ => printed,
        }
    }
}

impl Lane {
    pub fn request(self) -> Result<Request, Failure> {
        let (Self::Skip(args) | Self::Rewind { lane: args, .. } | Self::Resume(args)) = &self;
        let lane = args.lane.clone();
        let (operation, cost) = match self {
            Self::Skip(_) => (Operation::Skip { lane }, "never get its pending messages"),
            Self::Rewind { to, .. } => (
                Operation::Rewind { lane, to: to.unwrap_or(Rewind::Needed) },
                "get earlier messages, also those that it has already",
            ),
            Self::Resume(_) => {
                (Operation::Resume { lane }, "go on without the messages that it has lost")
            }
        };
        if !args.yes {
            let lane = &args.lane;
            return Err(Failure::usage(format!("`{lane}` would {cost}; add --yes to do it")));
        }
        Ok(Request::Operate(args.consumer.clone(), operation))
    }
}

impl Windows {
    pub fn request(self) -> Request {
        match self {
            Self::ResetWatermark { scope: Scope { consumer, lane }, to } => {
                Request::Operate(consumer, Operation::ResetWatermark { lane, to })
            }
            Self::SetAside { scope: Scope { consumer, lane } } => {
                Request::Operate(consumer, Operation::SetWindowsAside { lane })
            }
        }
    }
}

pub async fn ask(request: Request, config: &Config) -> Result<(), Failure> {
    print(&request.carry_out(config).await?)
}

fn print(outcome: &Outcome) -> Result<(), Failure> {
    match outcome {
        Outcome::Done(what) => output::line(what),
        Outcome::Inspected(report) => print_report(report),
    }
}

fn print_report(report: &Report) -> Result<(), Failure> {
    for finding in &report.findings {
        let path = finding.path.display();
        output::line(format_args!("{path}, byte {}: {}", finding.offset, finding.what))?;
    }
    if report.torn_bytes > 0 {
        output::line(format_args!(
            "The last {} were cut short by a crash. They were never acknowledged, and are no damage.",
            counted(report.torn_bytes, "byte")
        ))?;
    }
    if report.findings.is_empty() {
        let held = counted(report.seqs.end - report.seqs.start, "message");
        output::line(format_args!("The spool is intact, and holds {held}."))?;
    }
    Ok(())
}

fn parse_rewind(text: &str) -> Result<Rewind, String> {
    match text.parse() {
        Ok(seq) => Ok(Rewind::Seq(seq)),
        Err(_) if text == "start" => Ok(Rewind::Start),
        Err(_) => Timestamp::parse(text).filter(|_| text.contains(':')).map(Rewind::Time).ok_or(
            "write `start`, a sequence number, or a time with its offset: 2026-03-01T12:00:00Z"
                .into(),
        ),
    }
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    let time = Timestamp::parse(text).filter(|time| text.contains(':') && time.as_micros() >= 0);
    time.ok_or("write a time from 1970 on, with its offset: 2026-03-01T12:00:00Z")
}
