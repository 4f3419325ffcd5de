//! One module a command.

mod changelog;
mod check;
mod init;
mod publish;

use std::path::Path;

use clap::Subcommand;

use crate::failure::Failure;

#[derive(Subcommand)]
pub enum Command {
    /// Write a starter config
    Init,
    /// Validate the config and print each lane's guarantee
    Check(check::Args),
    /// Publish a message a line to a broker
    Publish(publish::Args),
    /// Show a change log's files or rows
    Changelog(changelog::Args),
}

impl Command {
    pub async fn run(self, config_path: &Path) -> Result<(), Failure> {
        match self {
            Self::Init => init::run(config_path),
            Self::Check(args) => check::run(args, config_path).await,
            Self::Publish(args) => publish::run(args, config_path).await,
            Self::Changelog(args) => changelog::run(args, config_path).await,
        }
    }
}
