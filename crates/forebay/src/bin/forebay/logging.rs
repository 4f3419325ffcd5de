//! Logs go to standard error, above the live table when there is one.

use std::io::{self, Write};
use std::sync::{LazyLock, OnceLock};

use indicatif::{MultiProgress, ProgressDrawTarget};
use tracing_subscriber::filter::{EnvFilter, LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::output;

/// Shared with whatever draws on the terminal, so that a log line never lands inside a drawing.
pub static SCREEN: LazyLock<MultiProgress> =
    LazyLock::new(|| MultiProgress::with_draw_target(ProgressDrawTarget::stderr()));

static FORMAT: OnceLock<Format> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    /// An object a line
    Json,
}

pub fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// `FOREBAY_LOG` overrides `level`. Libraries stay silent whatever it says: their faults reach the
/// log through ours, and their traces may hold credentials and bodies.
pub fn start(level: LevelFilter, format: Format) {
    let chosen = EnvFilter::builder().with_default_directive(level.into());
    let chosen = chosen.with_env_var("FOREBAY_LOG").from_env_lossy();
    let ours = Targets::new().with_target("forebay", LevelFilter::TRACE);
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).with_target(false);
    let lines = match FORMAT.get_or_init(|| format) {
        Format::Text => lines.with_writer(|| Log).boxed(),
        Format::Json => lines.json().flatten_event(true).with_writer(|| Log).boxed(),
    };
    // Not `init`, which would pass rdkafka's traces of each record through these filters.
    let subscriber = tracing_subscriber::registry().with(ours).with(chosen).with(lines);
    tracing::subscriber::set_global_default(subscriber).expect("logging starts once");
}

struct Log;

impl Write for Log {
    /// It is called once for each event, which stays one line whatever a message put in it.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(event);
        SCREEN.suspend(|| match is_json() {
            true => drop(io::stderr().write_all(event)),
            false => output::note(output::escape(line.trim_end())),
        });
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
