//! The `forebay` program.
//!
//! Results go to standard output, logs and progress to standard error. Exit 0 is success, 1 a
//! failure at run time, and 2 a wrong call or config.

mod allocator;
mod commands;
mod logging;
mod output;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use forebay_node::Failure;

use crate::commands::Command;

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
    allocator::tune();
    let Cli { config, log_format, command } = Cli::parse();
    logging::start(command.log_level(), log_format);
    let runtime = match tokio::runtime::Runtime::new() {
        Ok(runtime) => runtime,
        Err(error) => return report(&Failure::runtime(format!("cannot start threads: {error}"))),
    };
    let result = runtime.block_on(command.run(&config));
    // A name look-up or a read of standard input that hangs must not hold up the exit.
    runtime.shutdown_background();
    result.map_or_else(|failure| report(&failure), |()| ExitCode::SUCCESS)
}

fn report(failure: &Failure) -> ExitCode {
    let code = match failure {
        Failure::Usage(_) | Failure::Setting(_) => 2,
        Failure::Runtime(_) => 1,
        Failure::ClosedPipe => return ExitCode::SUCCESS,
    };
    if logging::is_json() {
        tracing::error!("{failure}");
    } else {
        output::note(format_args!("error: {failure}"));
    }
    ExitCode::from(code)
}
