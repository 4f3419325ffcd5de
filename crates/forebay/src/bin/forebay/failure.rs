//! Why a command ended early, and the exit code that says so.

use std::fmt::{self, Display};
use std::process::ExitCode;

use forebay_core::Fault;
use forebay_core::engine::{AdminError, SpoolError};
use forebay_core::settings::SettingError;
use serde::{Deserialize, Serialize};

use crate::output;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Failure {
    /// A wrong call or config.
    Usage(String),
    /// A wrong config, with what a form needs to show the fault beside its field.
    Setting {
        shown: String,
        path: Vec<String>,
        /// The cause and the remedy, without the place.
        words: String,
    },
    Runtime(String),
    /// Whoever read the output has seen enough, as `head` does. It is no error.
    ClosedPipe,
}

impl Failure {
    pub fn usage(message: impl Display) -> Self {
        Self::Usage(message.to_string())
    }

    pub fn setting(shown: impl Display, mut error: SettingError) -> Self {
        let path = std::mem::take(&mut error.path);
        Self::Setting { shown: shown.to_string(), path, words: error.to_string() }
    }

    pub fn runtime(message: impl Display) -> Self {
        Self::Runtime(message.to_string())
    }

    pub fn report(&self) -> ExitCode {
        let code = match self {
            Self::Usage(_) | Self::Setting { .. } => 2,
            Self::Runtime(_) => 1,
            Self::ClosedPipe => return ExitCode::SUCCESS,
        };
        if crate::logging::is_json() {
            tracing::error!("{self}");
        } else {
            output::note(format_args!("error: {self}"));
        }
        ExitCode::from(code)
    }
}

impl Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Usage(message)
            | Self::Setting { shown: message, .. }
            | Self::Runtime(message) => out.write_str(message),
            Self::ClosedPipe => out.write_str("the output was closed"),
        }
    }
}

impl From<SpoolError> for Failure {
    fn from(error: SpoolError) -> Self {
        Self::runtime(error)
    }
}

impl From<AdminError> for Failure {
    fn from(error: AdminError) -> Self {
        match error {
            AdminError::Spool(error) => error.into(),
            AdminError::Refused(why) => Self::Usage(why),
        }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::runtime(fault)
    }
}
