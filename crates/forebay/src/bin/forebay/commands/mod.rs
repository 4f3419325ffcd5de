//! One module a command.

mod admin;
mod changelog;
pub mod check;
mod completions;
pub mod config;
mod dead_letters;
mod demo;
mod drain;
mod init;
mod job;
mod late_rows;
mod preview;
mod progress;
mod publish;
pub mod run;
mod sample;
mod schema;
mod scope;
mod signals;
mod status;
mod table;
mod token;

use std::path::Path;

use clap::Subcommand;
use forebay_node::{Failure, config::Config, runtime::Request};
use tracing::level_filters::LevelFilter;

use self::admin::ask;

#[derive(Subcommand)]
pub enum Command {
    /// Run the whole pipeline on made-up orders, with nothing to set up
    Demo(demo::Args),
    /// Write a starter config
    Init,
    /// Validate the config and print each lane's guarantee
    Check(check::Args),
    /// Describe every key that a config may have
    #[command(subcommand)]
    Config(config::Config),
    /// Listen and deliver until stopped
    Run(run::Args),
    /// Show each consumer's state and counts
    Status(status::Args),
    /// Start a consumer, or restart it with the config as it is now
    Start { consumer: String },
    /// Stop a consumer until it is started again
    Stop { consumer: String },
    /// Take no more, deliver all that is held, and exit 0 if no message is left on this disk
    Drain(drain::Args),
    /// Load a Kafka topic again, into targets that have it already
    Reread(admin::Reread),
    /// Rename a consumer, and keep its spool, its lanes and its place at the broker
    Rename { old: String, new: String },
    /// Have the live `run` read the config again, and show what changed
    Reload,
    /// List, show, replay or drop the messages that could not be delivered
    #[command(subcommand)]
    DeadLetters(dead_letters::DeadLetters),
    /// List, export or drop the rows that are in no delivered window
    #[command(subcommand)]
    LateRows(late_rows::LateRows),
    /// Reset a watermark, or set open windows aside
    #[command(subcommand)]
    Windows(admin::Windows),
    /// Skip, rewind or resume one target's messages
    #[command(subcommand)]
    Lane(admin::Lane),
    /// Verify, repair or fork a consumer's spool
    #[command(subcommand)]
    Spool(admin::Spool),
    /// Rotate the master key
    #[command(subcommand)]
    Key(admin::Key),
    /// Print the token that opens the manager and the API
    Token,
    /// Run jobs, and read their history
    #[command(subcommand)]
    Job(job::Job),
    /// Show the rows that messages would give
    Preview(preview::Args),
    /// List, show, infer and change schemas
    #[command(subcommand)]
    Schema(schema::Schema),
    /// Publish a message a line to a broker
    Publish(publish::Args),
    /// Show a change log's files or rows
    #[command(subcommand)]
    Changelog(changelog::Changelog),
    /// Show or compact a Delta or Iceberg table
    #[command(subcommand)]
    Table(table::Table),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn log_level(&self) -> LevelFilter {
        match self {
            Self::Run(_) => LevelFilter::INFO,
            Self::Demo(args) if args.serve => LevelFilter::INFO,
            // These report their dead letters and notices themselves.
            Self::Demo(_) | Self::Drain(_) | Self::Preview(_) | Self::Schema(_) => {
                LevelFilter::ERROR
            }
            _ => LevelFilter::WARN,
        }
    }

    pub async fn run(self, config_path: &Path) -> Result<(), Failure> {
        let config = || Config::load(config_path).inspect(Config::limit_memory);
        match self {
            Self::Demo(args) => demo::run(args).await,
            Self::Init => init::run(config_path),
            Self::Check(args) => check::run(args, &config()?).await,
            Self::Config(command) => command.run(),
            Self::Run(args) => run::run(args, config_path).await,
            Self::Status(args) => status::run(args, &config()?).await,
            Self::Start { consumer } => ask(Request::Start(consumer), &config()?).await,
            Self::Stop { consumer } => ask(Request::Stop(consumer), &config()?).await,
            Self::Drain(args) => drain::run(args, &config()?).await,
            Self::Reread(args) => ask(args.request()?, &config()?).await,
            Self::Rename { old, new } => ask(Request::Rename { old, new }, &config()?).await,
            Self::Reload => ask(Request::Reload, &config()?).await,
            Self::DeadLetters(command) => command.run(&config()?).await,
            Self::LateRows(command) => command.run(&config()?).await,
            Self::Windows(command) => ask(command.request(), &config()?).await,
            Self::Lane(command) => ask(command.request()?, &config()?).await,
            Self::Spool(command) => command.run(&config()?).await,
            Self::Key(admin::Key::Rotate) => ask(Request::RotateKey, &config()?).await,
            Self::Token => token::run(&config()?).await,
            Self::Job(command) => command.run(&config()?).await,
            Self::Preview(args) => preview::run(args, &config()?).await,
            Self::Schema(command) => command.run(config_path).await,
            Self::Publish(args) => publish::run(args, &config()?).await,
            Self::Changelog(command) => command.run(config_path).await,
            Self::Table(command) => command.run(config_path).await,
            Self::Completions { shell } => completions::run(shell),
        }
    }
}
