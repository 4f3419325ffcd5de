//! From librdkafka's errors to faults.

use std::fmt::Display;

use forebay_auth::Tokens;
use forebay_core::{Cause, Fault, FaultKind};
use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use super::cluster::{Cluster, Topic};
use super::eventhubs;
use crate::namespace::USE_ENTRA;

const AZURE_REMEDY: &str = "check the connection string, that its policy has Listen or Send, and \
    that the namespace is not of the Basic tier, which has no Kafka endpoint";
const AZURE_ROLES: &str = "give the identity of `auth` the role Azure Event Hubs Data Receiver or \
    Data Sender, and check that the namespace is not of the Basic tier";
const TOKEN_REMEDY: &str = "check that the brokers trust the issuer in `auth`, and its scope, \
    audience or role";

/// The cluster or topic that an error is about.
pub(super) trait Resource: Display {
    fn service(&self) -> &str;

    fn tokens(&self) -> Option<&Tokens>;
}

impl Resource for Cluster {
    fn service(&self) -> &str {
        self.service
    }

    fn tokens(&self) -> Option<&Tokens> {
        self.tokens()
    }
}

impl Resource for Topic {
    fn service(&self) -> &str {
        self.cluster.service
    }

    fn tokens(&self) -> Option<&Tokens> {
        self.cluster.tokens()
    }
}

/// Keeps the last error event of a client. A failed call says only "timed out" or "transport
/// failure", while the reason, such as a wrong password, comes as an event.
#[derive(Default)]
pub(super) struct ErrorRecorder(Mutex<Recorded>);

#[derive(Default)]
struct Recorded {
    last: Option<(Code, String)>,
    every_broker_failed: bool,
}

impl ErrorRecorder {
    pub fn saw_every_broker_fail(&self) -> bool {
        self.0.lock().every_broker_failed
    }

    pub fn forget(&self) {
        *self.0.lock() = Recorded::default();
    }

    /// The fault for a failed call about `object`.
    pub fn explain(&self, object: &dyn Resource, error: &KafkaError) -> Fault {
        match error {
            KafkaError::Transaction(error) if !is_timeout_or_transport(error.code()) => {
                of_code(object, error.code(), &error.string())
            }
            _ => match error.rdkafka_error_code() {
                Some(code) => self.explain_code(object, code),
                None => Fault::retry(format!("{object}: {error}")),
            },
        }
    }

    /// The fault for a failed first request. A listener that wants TLS, no TLS or a login just
    /// closes the connection, so only the step at which it did so tells what is wrong. A broker
    /// that is shutting down does the same, so the fault is still one to retry.
    pub fn explain_connect(&self, cluster: &Cluster, error: &KafkaError) -> Fault {
        let fault = self.explain(cluster, error);
        let protocol = cluster.property("security.protocol").unwrap_or("").to_ascii_lowercase();
        let Some((_, reason)) = self.0.lock().last.clone() else { return fault };
        if fault.kind == FaultKind::Halt || !reason.contains("closed by peer") {
            return fault;
        }
        // librdkafka gives the step only in its text.
        let (cause, question) = if reason.contains("state SSL_HANDSHAKE") {
            (Cause::Tls, "is this its TLS port?")
        } else if reason.contains("state APIVERSION_QUERY") && !protocol.ends_with("ssl") {
            (Cause::Tls, "does this port need `tls`?")
        } else if reason.contains("state UP") && !protocol.starts_with("sasl") {
            (Cause::Credentials, "does this port need `sasl` or `auth`?")
        } else {
            return fault;
        };
        Fault::retry(format!("{fault}; {question}")).because(cause)
    }

    pub fn explain_code(&self, object: &dyn Resource, code: Code) -> Fault {
        match &self.0.lock().last {
            Some((seen, reason)) if *seen == code || is_timeout_or_transport(code) => {
                of_code(object, *seen, reason)
            }
            _ => of_code(object, code, ""),
        }
    }
}

impl ClientContext for ErrorRecorder {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        tracing::debug!("librdkafka: {facility} {line}");
        // Some lost connections are only logged.
        if facility == "FAIL" {
            let line = line.split_once("]: ").map_or(line, |(_thread, rest)| rest);
            // The line may come well before the event that has the code.
            let code = code_by_text(line).unwrap_or(Code::BrokerTransportFailure);
            self.0.lock().last.get_or_insert_with(|| (code, line.to_owned()));
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let mut seen = self.0.lock();
        match error.rdkafka_error_code() {
            None | Some(Code::PartitionEOF) => {}
            Some(Code::AllBrokersDown) => seen.every_broker_failed = true,
            Some(code) => seen.last = Some((code_by_text(reason).unwrap_or(code), reason.into())),
        }
    }
}

impl ConsumerContext for ErrorRecorder {}

/// librdkafka sometimes reports an untrusted certificate as a lost connection.
fn code_by_text(reason: &str) -> Option<Code> {
    reason.contains("certificate verify failed").then_some(Code::SSL)
}

/// Whether the code says only that no answer came, and not why.
pub(super) fn is_timeout_or_transport(code: Code) -> bool {
    matches!(
        code,
        Code::BrokerTransportFailure
            | Code::AllBrokersDown
            | Code::OperationTimedOut
            | Code::TimedOutQueue
            | Code::MessageTimedOut
    )
}

/// `reason` is librdkafka's own account, or empty.
pub(super) fn of_code(object: &dyn Resource, code: Code, reason: &str) -> Fault {
    let reason = if reason.is_empty() { code.to_string() } else { reason.to_owned() };
    let halt = |cause, what: &str, remedy: &str| {
        Fault::halt(format!("{object} {what}: {reason}; {remedy}")).because(cause)
    };
    let unreachable =
        |cause| Fault::retry(format!("cannot reach {object}: {reason}")).because(cause);
    let denied = |remedy| halt(Cause::Permissions, "refused access", remedy);
    let (on_azure, tokens) = (object.service() == eventhubs::SERVICE, object.tokens());
    if let Some(outage) = tokens.and_then(Tokens::outage) {
        return outage;
    }
    let azure_remedy = if tokens.is_some() { AZURE_ROLES } else { AZURE_REMEDY };
    match code {
        Code::Authentication | Code::SaslAuthenticationFailed | Code::UnsupportedSASLMechanism
            if let Some(tokens) = tokens =>
        {
            tokens.forget();
            let remedy = if on_azure { AZURE_ROLES } else { TOKEN_REMEDY };
            halt(Cause::Credentials, "refused the token", remedy)
        }
        Code::Authentication | Code::SaslAuthenticationFailed if on_azure => {
            let remedy = format!("{AZURE_REMEDY}; if it has keys turned off, {USE_ENTRA}");
            halt(Cause::Credentials, "refused the credentials", &remedy)
        }
        Code::TopicAuthorizationFailed if on_azure => denied(azure_remedy),
        Code::PolicyViolation if on_azure => Fault::retry(format!(
            "{object} is throttling: {reason}; if it lasts, add throughput units"
        )),
        Code::UnsupportedForMessageFormat | Code::UnsupportedCompressionType => {
            Fault::halt(format!(
                "{object} cannot take this format: {reason}; set `compression.type` to `none` or \
                 `gzip` in `options`"
            ))
        }
        Code::Authentication | Code::SaslAuthenticationFailed | Code::UnsupportedSASLMechanism => {
            halt(Cause::Credentials, "refused the credentials", "check the user and the password")
        }
        Code::SSL => halt(Cause::Tls, "failed at TLS", "check the port and the files in `tls`"),
        Code::Resolve => unreachable(Cause::Name),
        Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::UnknownTopicId => {
            Fault::halt(format!("{object} does not exist; create it, or correct the address"))
                .because(Cause::Name)
        }
        Code::TopicAuthorizationFailed => denied("grant this user access to the topic"),
        Code::GroupAuthorizationFailed => denied("grant this user Read on the group"),
        Code::ClusterAuthorizationFailed => denied("grant this user IdempotentWrite"),
        Code::TransactionalIdAuthorizationFailed => {
            denied("grant this user Write on the transactional id, or set `transactions = false`")
        }
        Code::UnsupportedFeature | Code::UnsupportedVersion => Fault::halt(format!(
            "{object} lacks a feature: {reason}; if it has no transactions, set \
             `transactions = false` on the target"
        )),
        _ if is_timeout_or_transport(code) => unreachable(Cause::Network),
        _ => Fault::retry(format!("{object}: {reason}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Resource for &str {
        fn service(&self) -> &str {
            self
        }

        fn tokens(&self) -> Option<&Tokens> {
            None
        }
    }

    #[test]
    fn a_time_out_is_explained_by_the_refusal_before_it() {
        let error_recorder = ErrorRecorder::default();
        error_recorder.error(KafkaError::Global(Code::Authentication), "bad password");
        error_recorder.error(KafkaError::Global(Code::AllBrokersDown), "1/1 brokers are down");
        let fault = error_recorder.explain_code(&"Kafka", Code::OperationTimedOut);
        assert_eq!((fault.kind, fault.cause), (FaultKind::Halt, Some(Cause::Credentials)));
        assert!(fault.message.contains("bad password"));

        let fault = error_recorder.explain_code(&"Kafka", Code::TopicAuthorizationFailed);
        assert_eq!(fault.cause, Some(Cause::Permissions));
    }

    #[test]
    fn the_refusals_that_microsoft_documents_for_event_hubs_name_their_remedy() {
        for (code, kind, remedy) in [
            (Code::Authentication, FaultKind::Halt, "Basic tier"),
            (Code::TopicAuthorizationFailed, FaultKind::Halt, "Basic tier"),
            (Code::PolicyViolation, FaultKind::Retry, "throughput units"),
            (Code::UnsupportedForMessageFormat, FaultKind::Halt, "`gzip`"),
        ] {
            let fault = of_code(&eventhubs::SERVICE, code, "");
            assert!(fault.kind == kind && fault.message.contains(remedy), "{fault}");
        }
        assert!(!of_code(&"Kafka", Code::Authentication, "").message.contains("Basic"));
    }

    #[test]
    fn an_unresolved_host_is_an_outage_about_a_name() {
        let fault = of_code(&"Kafka", Code::Resolve, "Failed to resolve");
        assert_eq!((fault.kind, fault.cause), (FaultKind::Retry, Some(Cause::Name)));
    }

    #[test]
    fn an_untrusted_certificate_is_a_failure_of_tls_under_any_code() {
        let recorder = ErrorRecorder::default();
        let reason = "SSL routines::certificate verify failed (after 36ms in state SSL_HANDSHAKE)";
        recorder.error(KafkaError::Global(Code::BrokerTransportFailure), reason);
        assert_eq!(recorder.0.lock().last, Some((Code::SSL, reason.to_owned())));
    }
}
