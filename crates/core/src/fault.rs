//! What went wrong, named by what the engine should do about it.
//!
//! A [`Fault`] is about the service and never makes a dead letter. A [`Rejection`] is about one
//! message and always does. Neither may hold a secret.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    /// An outage that should pass by itself.
    Retry,
    /// Someone has to act. The engine pauses, says why, and still tries again now and then.
    Halt,
}

/// Which step of reaching a service failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[display(rename_all = "lowercase")]
pub enum Cause {
    /// The host's name does not resolve, or the queue, topic or table does not exist.
    Name,
    Network,
    #[display("TLS")]
    Tls,
    Credentials,
    Permissions,
}

/// A service, or the disk, cannot be used at the moment.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Fault {
    pub kind: FaultKind,
    pub cause: Option<Cause>,
    /// The object, what happened to it and, for a halt, the remedy.
    pub message: String,
    /// The least wait that the service asked for.
    pub retry_after: Option<Duration>,
    /// Whether a smaller batch might get through.
    pub is_too_large: bool,
    /// Whether another node has delivered some of the batch, which is no reason to pause.
    pub is_overtaken: bool,
}

impl Fault {
    pub fn retry(message: impl Into<String>) -> Self {
        let (kind, message) = (FaultKind::Retry, message.into());
        Self {
            kind,
            cause: None,
            message,
            retry_after: None,
            is_too_large: false,
            is_overtaken: false,
        }
    }

    pub fn halt(message: impl Into<String>) -> Self {
        Self { kind: FaultKind::Halt, ..Self::retry(message) }
    }

    #[must_use]
    pub fn because(self, cause: Cause) -> Self {
        Self { cause: Some(cause), ..self }
    }

    /// For a batch that `prepare` had no room for, and of which nothing was delivered. The lane
    /// tries half of it, and pauses only if one message is too much.
    #[must_use]
    pub fn too_large(self) -> Self {
        Self { is_too_large: true, ..self }
    }

    /// The lane prepares the batch again at once.
    #[must_use]
    pub fn overtaken(self) -> Self {
        Self { is_overtaken: true, ..self }
    }

    #[must_use]
    pub fn after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }
}

/// Why one message can never be delivered as it is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct Rejection {
    pub reason: String,
    pub column: Option<String>,
    /// Where in the body the trouble starts.
    pub byte_offset: Option<u64>,
}

impl Rejection {
    /// A reason may quote the message, and a batch holds all its reasons in memory.
    const MAX_REASON_BYTES: usize = 1024;

    pub fn new(reason: impl Into<String>) -> Self {
        let mut reason = reason.into();
        if reason.len() > Self::MAX_REASON_BYTES {
            reason = format!("{}…", &reason[..reason.floor_char_boundary(Self::MAX_REASON_BYTES)]);
        }
        Self { reason, column: None, byte_offset: None }
    }

    #[must_use]
    pub fn in_column(self, column: impl Into<String>) -> Self {
        Self { column: Some(column.into()), ..self }
    }

    #[must_use]
    pub fn at_byte(self, offset: usize) -> Self {
        Self { byte_offset: Some(offset as u64), ..self }
    }
}
