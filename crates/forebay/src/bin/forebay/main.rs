//! The `forebay` program.
//!
//! Results go to standard output, logs and progress to standard error. Exit 0 is success, 1 a
//! failure at run time, and 2 a wrong call or config.

mod checks;
mod commands;
mod config;
mod failure;
mod job_setup;
mod logging;
mod node;
mod output;
mod report;
mod sample;
mod schemas;
mod server;
mod spark_setup;
mod wiring;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;
use crate::failure::Failure;

/// Listens to any broker, encrypts every message to disk before acknowledging it, and delivers it
/// as a message or as typed rows.
#[derive(Parser)]
#[command(name = "forebay", version, after_help = "New here? Try `forebay demo`.")]
struct Cli {
    /// The config file
    #[arg(short, long, global = true, value_name = "FILE")]
    #[arg(env = "FOREBAY_CONFIG", default_value = "forebay.toml", display_order = 100)]
    config: PathBuf,

    /// How the log on standard error is written
    #[arg(long, global = true, value_name = "FORMAT")]
    #[arg(env = "FOREBAY_LOG_FORMAT", default_value = "text", display_order = 101)]
    log_format: logging::Format,

    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let Cli { config, log_format, command } = Cli::parse();
    logging::start(command.log_level(), log_format);
    let runtime = match tokio::runtime::Runtime::new() {
        Ok(runtime) => runtime,
        Err(error) => return Failure::runtime(format!("cannot start threads: {error}")).report(),
    };
    let result = runtime.block_on(command.run(&config));
    // A name look-up or a read of standard input that hangs must not hold up the exit.
    runtime.shutdown_background();
    result.map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}
