//! What a publisher tells its caller. The `forebay` crate re-exports these, so they are promises.

use std::any::Any;

use crate::Message;

/// Why a message was not published. Where the publisher still has the message, it hands it back.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The publisher is at its capacity, and did not accept the message.
    #[error("the publisher is at its capacity; publish again when it is ready")]
    Overflow(Box<Message>),
    /// The broker will never take the message as it is.
    #[error("{reason}")]
    #[non_exhaustive]
    Rejected {
        /// The limit that it breaks, or the broker's own words.
        reason: String,
        /// The message.
        message: Box<Message>,
    },
    /// The publisher is terminating, and did not accept the message.
    #[error("the publisher has been terminated; build another")]
    Terminated(Box<Message>),
    /// The message was accepted, and the publisher terminated before it was known to be sent.
    /// It may have reached the broker.
    #[error("the publisher terminated before the message was known to be sent")]
    Unsent(Box<Message>),
    /// The message was accepted and is not confirmed yet. The publisher goes on trying, and its
    /// receipt will go to the listener.
    #[error("the broker has not confirmed the message in time; it may still arrive")]
    Timeout,
}

impl PublishError {
    /// The message as it was given to the publisher. Only a [`Timeout`](Self::Timeout) has none.
    pub fn into_message(self) -> Option<Message> {
        match self {
            Self::Overflow(message)
            | Self::Rejected { message, .. }
            | Self::Terminated(message)
            | Self::Unsent(message) => Some(*message),
            Self::Timeout => None,
        }
    }
}

/// How one accepted message ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Receipt {
    /// `Ok` once the broker has confirmed that it holds the message.
    pub result: Result<(), PublishError>,
    /// What the caller published it with.
    pub context: Option<Box<dyn Any + Send>>,
}

/// What has become of the messages that a publisher accepted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Confirmed by the broker (persistent), or handed to the connection (direct).
    pub sent: u64,
    /// Refused for good by the broker.
    pub rejected: u64,
    /// Neither of these yet. This is what the capacity limits.
    pub unsent: u64,
}
