//! One module a command.

mod init;

use std::path::Path;

use clap::Subcommand;

use crate::failure::Failure;

#[derive(Subcommand)]
pub enum Command {
    /// Write a starter config
    Init,
}

impl Command {
    pub async fn run(self, config_path: &Path) -> Result<(), Failure> {
        match self {
            Self::Init => init::run(config_path),
        }
    }
}
