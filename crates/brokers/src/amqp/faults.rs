//! What a broker's error conditions mean.

use std::time::Duration;

use fe2o3_amqp_types::definitions::{Error, ErrorCondition};
use fe2o3_amqp_types::primitives::{Symbol, Value};
use forebay_core::{Cause, Fault};

pub(super) const BUSY: &str = "com.microsoft:server-busy";
/// What Microsoft asks of a client that is told "busy" and given no figure.
const BUSY_WAIT: Duration = Duration::from_secs(10);

/// Names the broker and the address in errors.
#[derive(Debug, Clone, Default)]
pub(super) struct ErrorContext {
    pub label: String,
    /// Empty for the connection itself.
    pub address: String,
}

/// An error as the broker gave it.
#[derive(Debug, Clone, Default)]
pub(super) struct Refusal {
    pub condition: String,
    pub text: String,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let condition: Symbol = match &error.condition {
            ErrorCondition::AmqpError(known) => known.into(),
            ErrorCondition::ConnectionError(known) => known.into(),
            ErrorCondition::SessionError(known) => known.into(),
            ErrorCondition::LinkError(known) => known.into(),
            ErrorCondition::Custom(name) => name.clone(),
        };
        // A description may be the same for every refusal, as Solace's is, with the reason in `info`.
        let details = error.info.iter().flat_map(|info| info.iter());
        let details = details.filter_map(|(name, value)| match value {
            Value::String(text) | Value::Symbol(Symbol(text)) => {
                Some(format!("{}: {text}", name.0))
            }
            _ => None,
        });
        let parts: Vec<_> = error.description.into_iter().chain(details).collect();
        Self { condition: condition.0, text: parts.join("; ") }
    }
}

impl Refusal {
    /// Whether sending the same message again can never succeed.
    pub fn is_about_the_message(&self) -> bool {
        match self.condition.as_str() {
            "amqp:invalid-field"
            | "com.microsoft:argument-error"
            | "com.microsoft:argument-out-of-range" => true,
            // Service Bus says this of a message without a session or with two different keys, and
            // Solace of one that is too large.
            "amqp:not-allowed" => {
                self.text.contains("SessionId")
                    || self.mentions("document is too large")
                    || self.mentions("message too long")
            }
            _ => self.can_only_be_about_a_message(),
        }
    }

    /// When a link, a session or a connection ends, any other condition may be about the address,
    /// and so about every message.
    pub fn can_only_be_about_a_message(&self) -> bool {
        matches!(self.condition.as_str(), "amqp:decode-error" | "amqp:link:message-size-exceeded")
    }

    fn mentions(&self, lowercase: &str) -> bool {
        self.text.to_lowercase().contains(lowercase)
    }

    /// How long to wait, if the broker only says that it is too busy now.
    pub fn busy_wait(&self) -> Option<Duration> {
        (self.condition == BUSY).then(|| self.wait().unwrap_or(BUSY_WAIT))
    }

    /// The figure in "Please wait 2 seconds and try again".
    fn wait(&self) -> Option<Duration> {
        let text = self.text.to_lowercase();
        let (seconds, _) = text.split_once("wait ")?.1.split_once(" second")?;
        Some(Duration::from_secs(seconds.parse::<u8>().ok()?.into()))
    }
}

impl ErrorContext {
    /// A sentence that says what the broker `did`, with the address in front if there is one.
    pub fn describe(&self, did: &str) -> String {
        match self.address.as_str() {
            "" => format!("{} {did}", self.label),
            address => format!("`{address}`: {} {did}", self.label),
        }
    }

    pub fn timeout_fault(&self, limit: Duration) -> Fault {
        Fault::retry(self.describe(&format!("did not answer within {limit:?}")))
            .because(Cause::Network)
    }

    pub fn fault(&self, refusal: &Refusal) -> Fault {
        let Refusal { condition, text } = refusal;
        if condition.is_empty() && text.is_empty() {
            return Fault::retry(self.describe("closed the link and gave no reason"));
        }
        let said = self.describe(&format!("says: {} ({condition})", text.trim_end_matches('.')));
        let halt = |remedy: &str| Fault::halt(format!("{said}; {remedy}"));
        match condition.as_str() {
            "amqp:not-found" | "amqp:resource-deleted" => {
                halt("create it, or correct the address").because(Cause::Name)
            }
            "amqp:invalid-field" => halt("check the form of the address").because(Cause::Name),
            "amqp:unauthorized-access" | "com.microsoft:auth-failed" => {
                halt("check the permissions of this user, key or identity")
                    .because(Cause::Permissions)
            }
            "com.microsoft:entity-disabled" => halt("enable it").because(Cause::Permissions),
            BUSY => Fault::retry(said).after(refusal.wait().unwrap_or(BUSY_WAIT)),
            // Solace says this when a queue is full.
            "amqp:not-allowed" if refusal.mentions("spool over quota") => Fault::retry(said),
            "amqp:not-allowed" if refusal.mentions("session") => {
                halt("set `sessions = true` on a source that has sessions, and on no other")
            }
            "amqp:not-allowed" | "amqp:not-implemented" | "amqp:precondition-failed" => {
                halt("check the address and the broker's settings for it")
            }
            _ => Fault::retry(said),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_broker_is_left_alone_for_as_long_as_it_asks() {
        let error_context = ErrorContext { label: "Service Bus".into(), address: "q".into() };
        for (text, seconds) in [("Please wait 2 seconds and try again.", 2), ("Throttled.", 10)] {
            let busy = Refusal { condition: "com.microsoft:server-busy".into(), text: text.into() };
            assert_eq!(error_context.fault(&busy).retry_after, Some(Duration::from_secs(seconds)));
            assert!(!busy.is_about_the_message());
        }
    }
}
