//! Shared access signatures and Entra's tokens, put to `$cbs` and put again before they expire.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_auth::{Audience, Token};
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::{Cause, Fault, Message, Timestamp};
use tokio::time::sleep;
use url::form_urlencoded::byte_serialize;

use super::requests::Requests;
use crate::amqp::message::BODY_KIND;
use crate::amqp::session::SharedSession;
use crate::namespace::{Credential, USE_ENTRA};

/// What Microsoft's clients give their tokens.
const LIFETIME: Duration = Duration::from_secs(3600);
const SIGNATURE: &str = "servicebus.windows.net:sastoken";

#[derive(Clone)]
pub(in crate::amqp) struct Tokens {
    /// `sb://host`.
    namespace: String,
    origin: Origin,
    pub lifetime: Duration,
}

#[derive(Clone)]
enum Origin {
    Key { name: String, key: Secret },
    Signature(Secret),
    Entra(forebay_auth::Tokens),
}

impl Tokens {
    pub(super) fn new(
        authority: &str,
        credential: Credential,
        table: &Settings,
    ) -> Result<Self, SettingError> {
        let origin = match credential {
            Credential::Key { name, key } => Origin::Key { name, key },
            Credential::Signature(token) => Origin::Signature(token),
            Credential::Entra(auth) => Origin::Entra(auth.tokens(Audience::ServiceBus, table)?),
        };
        Ok(Self { namespace: format!("sb://{authority}"), origin, lifetime: LIFETIME })
    }

    /// Puts a token for the session's address, and returns the task that renews it.
    pub async fn authorise(
        &self,
        shared: &Arc<SharedSession>,
    ) -> Result<impl Future<Output = Result<(), Fault>> + use<>, Fault> {
        let (tokens, cbs) = (self.clone(), Requests::open(shared, "$cbs").await?);
        let mut held = tokens.put(&cbs).await?;
        Ok(async move {
            // A token is renewed early in its life, so one failure loses no lock.
            let mut has_failed = false;
            loop {
                match (&tokens.origin, &held) {
                    (Origin::Entra(issued), Some(held)) => drop(issued.after(held).await?),
                    _ => sleep(tokens.lifetime / 3).await,
                }
                match tokens.put(&cbs).await {
                    Ok(put) => (held, has_failed) = (put, false),
                    Err(fault) if has_failed => return Err(fault),
                    Err(_) => has_failed = true,
                }
            }
        })
    }

    /// For the namespace's HTTP API.
    pub(super) async fn authorization(&self) -> Result<String, Fault> {
        let expiry_s = Timestamp::now().saturating_add(self.lifetime).as_micros() / 1_000_000;
        Ok(match &self.origin {
            Origin::Key { name, key } => {
                signature(name, key, &format!("{}/", self.namespace), expiry_s)
            }
            Origin::Signature(token) => token.expose().to_owned(),
            Origin::Entra(tokens) => format!("Bearer {}", tokens.get().await?.expose()),
        })
    }

    /// Gives the token that was put, if it is Entra's.
    async fn put(&self, cbs: &Requests) -> Result<Option<Token>, Fault> {
        let error_context = &cbs.shared.error_context;
        let audience = format!("{}/{}", self.namespace, error_context.address);
        let now_s = Timestamp::now().as_micros() / 1_000_000;
        let (mut expiry_s, mut issued) = (now_s + 1 + self.lifetime.as_secs().cast_signed(), None);
        let (kind, text) = match &self.origin {
            Origin::Key { name, key } => (SIGNATURE, signature(name, key, &audience, expiry_s)),
            Origin::Signature(token) => (SIGNATURE, token.expose().to_owned()),
            Origin::Entra(tokens) => {
                let token = issued.insert(tokens.get().await?);
                expiry_s = token.expiry_since_epoch().as_secs().cast_signed();
                ("jwt", token.expose().to_owned())
            }
        };
        let request = Message::new(text)
            .with_property(BODY_KIND, "string")
            .with_header("operation", "put-token")
            .with_header("type", kind)
            .with_header("name", audience)
            .with_header("expiration", Timestamp::from_micros(expiry_s.saturating_mul(1_000_000)));
        let reply = cbs.call(request).await?;
        match reply.refusal() {
            None => Ok(issued),
            Some(refusal) if reply.status == 401 => {
                let refused = self.refused(refusal.text.trim_end_matches('.'));
                Err(Fault::halt(error_context.describe(&refused)).because(Cause::Credentials))
            }
            Some(refusal) => Err(error_context.fault(&refusal)),
        }
    }

    fn refused(&self, said: &str) -> String {
        if let Origin::Entra(tokens) = &self.origin {
            tokens.forget();
            return format!("refused the token: {said}; check the tenant and the roles of `auth`");
        }
        match said.contains("LocalAuthDisabled") {
            true => format!("has keys turned off: {said}; {USE_ENTRA}"),
            false => {
                format!(
                    "refused the key: {said}; check `connection_string` and this machine's clock"
                )
            }
        }
    }
}

fn signature(name: &str, key: &Secret, audience: &str, expiry_s: i64) -> String {
    let escaped = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
    // The key is used as its text, not as the bytes that its base64 stands for.
    let key = hmac::Key::new(hmac::HMAC_SHA256, key.expose().as_bytes());
    let resource = escaped(audience);
    let signature = hmac::sign(&key, format!("{resource}\n{expiry_s}").as_bytes());
    let (signature, name) = (escaped(&BASE64_STANDARD.encode(signature)), escaped(name));
    format!("SharedAccessSignature sr={resource}&sig={signature}&se={expiry_s}&skn={name}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_the_one_that_microsofts_python_client_makes() {
        assert_eq!(
            signature("root", &Secret::new("a2V5+/="), "sb://acme.example/t/$x", 1_700_000_000),
            "SharedAccessSignature sr=sb%3A%2F%2Facme.example%2Ft%2F%24x\
             &sig=ILaTh0iJ%2BKxKEVrt1mvm9UlI3sRLcQCd3HMw%2FwhG%2BGw%3D&se=1700000000&skn=root"
        );
    }
}
