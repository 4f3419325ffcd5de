//! A sender's HMAC-SHA256 of the body, as GitHub, Shopify and others put it in a header.

use aws_lc_rs::hmac;
use axum::http::{HeaderMap, HeaderName};
use base64::{Engine, prelude::BASE64_STANDARD};
use forebay_auth::{Renewed, Rotating};
use forebay_core::access::Access;
use forebay_core::settings::{Secret, SettingError};
use schemars::JsonSchema;
use serde::Deserialize;

const TAG_BYTES: usize = 32;

/// How a sender signs its requests.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = Access::Table)]
pub struct SignatureSettings {
    /// The header with the body's HMAC-SHA256, such as `X-Hub-Signature-256`.
    #[schemars(transform = Access::Plain)]
    header: String,
    /// The secret that the sender signs with. A file is read again when it changes.
    #[schemars(transform = Access::Secret, with = "Secret")]
    secret: Rotating,
}

pub struct Signature {
    pub header: HeaderName,
    secret: Renewed<Secret>,
}

impl Signature {
    pub fn new(
        SignatureSettings { header, secret }: SignatureSettings,
    ) -> Result<Self, SettingError> {
        let header = HeaderName::try_from(header.trim()).map_err(|_| {
            SettingError::new("this is not a header's name")
                .help("write it like X-Hub-Signature-256")
                .at("header")
        })?;
        if secret.read().is_ok_and(|it| it.expose().is_empty()) {
            return Err(SettingError::new("anyone could sign with an empty secret")
                .help("`openssl rand -hex 24` makes a good one")
                .at("secret"));
        }
        Ok(Self { header, secret: secret.followed() })
    }

    /// What a request claims, in hex or base64 and with or without `sha256=`.
    pub fn claimed(&self, headers: &HeaderMap) -> Option<Vec<u8>> {
        let text = headers.get(&self.header)?.to_str().ok()?.trim();
        let text = text.strip_prefix("sha256=").unwrap_or(text);
        let tag = hex::decode(text).ok().or_else(|| BASE64_STANDARD.decode(text).ok());
        tag.filter(|tag| tag.len() == TAG_BYTES)
    }

    /// It compares in constant time.
    pub async fn is_right(&self, claimed: &[u8], body: &[u8]) -> bool {
        let key = |secret: Secret| hmac::Key::new(hmac::HMAC_SHA256, secret.expose().as_bytes());
        self.secret.get().await.is_ok_and(|it| hmac::verify(&key(it), body, claimed).is_ok())
    }
}
