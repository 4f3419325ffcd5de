//! From the SDK's errors and SQS's error codes to faults.

use std::error::Error;
use std::fmt::Display;

use aws_sdk_sqs::error::{ProvideErrorMetadata, SdkError};
use forebay_core::{Cause, Fault, network};

/// `action` is the permission that the call needs, without `sqs:`.
pub(super) fn of_call<E>(object: &dyn Display, action: &str, error: &SdkError<E>) -> Fault
where
    E: ProvideErrorMetadata + Error + 'static,
{
    if let Some(code) = error.code() {
        return of_code(object, action, code, error.message());
    }
    if let Some(reply) = error.raw_response() {
        return Fault::retry(format!("{object} answered {action} with HTTP {}", reply.status()));
    }
    let of_issuer = network::causes(error).find_map(|cause| cause.downcast_ref::<Fault>());
    of_issuer.cloned().unwrap_or_else(|| network::fault(&object.to_string(), error))
}

/// For a call's code, or that of one entry of a batch.
pub(super) fn of_code(object: &dyn Display, action: &str, code: &str, text: Option<&str>) -> Fault {
    let said = format!("{code}: {}", text.unwrap_or("no reason was given"));
    match short(code) {
        "NonExistentQueue" | "QueueDoesNotExist" => Fault::halt(format!(
            "{object} does not exist, or this user may not see it; create it, or correct the \
             address or the region"
        ))
        .because(Cause::Name),
        // The text of these may quote the signed request, and with it a session token.
        "InvalidClientTokenId"
        | "UnrecognizedClientException"
        | "SignatureDoesNotMatch"
        | "InvalidSignatureException"
        | "IncompleteSignature"
        | "InvalidSecurity"
        | "MissingAuthenticationToken"
        | "ExpiredToken"
        | "ExpiredTokenException"
        | "RequestExpired" => Fault::halt(format!(
            "{object} refused the credentials ({code}); check the keys and this machine's clock"
        ))
        .because(Cause::Credentials),
        "AccessDenied" | "AccessDeniedException" => {
            Fault::halt(format!("{object} refused access ({said}); grant sqs:{action}"))
                .because(Cause::Permissions)
        }
        _ if code.to_ascii_lowercase().starts_with("kms") && !code.contains("Throttl") => {
            Fault::halt(format!("{object} cannot use its KMS key ({said}); check the key's policy"))
                .because(Cause::Permissions)
        }
        _ => Fault::retry(format!("{object} failed {action} with {said}")),
    }
}

/// Whether the code blames what was sent, so that sending the same again is useless.
pub(super) fn blames_content(code: &str) -> bool {
    matches!(
        short(code),
        "BatchRequestTooLong"
            | "InvalidMessageContents"
            | "InvalidParameterValue"
            | "InvalidAttributeName"
            | "InvalidAttributeValue"
            | "MessageAttributesInvalid"
    )
}

fn short(code: &str) -> &str {
    code.strip_prefix("AWS.SimpleQueueService.").unwrap_or(code)
}

#[cfg(test)]
mod tests {
    use forebay_core::FaultKind;

    use super::*;

    #[test]
    fn throttling_is_an_outage_and_a_missing_permission_is_named() {
        let fault = |code| of_code(&"the queue", "SendMessage", code, None);
        for code in ["RequestThrottled", "KMS.ThrottlingException", "InternalError"] {
            assert_eq!(fault(code).kind, FaultKind::Retry);
        }
        assert!(fault("AccessDenied").message.ends_with("grant sqs:SendMessage"));
        assert_eq!(fault("KMS.DisabledException").cause, Some(Cause::Permissions));
    }

    #[test]
    fn a_refused_signature_is_reported_without_the_signed_request() {
        let text = Some("x-amz-security-token:hunter2");
        let fault = of_code(&"the queue", "SendMessage", "SignatureDoesNotMatch", text);
        assert_eq!(fault.cause, Some(Cause::Credentials));
        assert!(!fault.message.contains("hunter2"));
    }
}
