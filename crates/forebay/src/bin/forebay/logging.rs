//! Logs go to standard error, above the live table when there is one.

use std::io::{self, Write};
use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressDrawTarget};
use tracing_subscriber::filter::{EnvFilter, LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::output;

/// Shared with whatever draws on the terminal, so that a log line never lands inside a drawing.
pub static SCREEN: LazyLock<MultiProgress> =
    LazyLock::new(|| MultiProgress::with_draw_target(ProgressDrawTarget::stderr()));

/// `FOREBAY_LOG` overrides `level`. Libraries stay silent whatever it says: their faults reach the
/// log through ours, and their traces may hold credentials and bodies.
pub fn start(level: LevelFilter) {
    let chosen = EnvFilter::builder().with_default_directive(level.into());
    let chosen = chosen.with_env_var("FOREBAY_LOG").from_env_lossy();
    let ours = Targets::new().with_target("forebay", LevelFilter::TRACE);
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).with_target(false);
    tracing_subscriber::registry().with(ours).with(chosen).with(lines.with_writer(|| Log)).init();
}

struct Log;

impl Write for Log {
    /// It is called once for each event, which stays one line whatever a message put in it.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(event);
        SCREEN.suspend(|| output::note(output::escape(line.trim_end())));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
