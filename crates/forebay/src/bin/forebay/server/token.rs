//! Compares tokens in a time that tells nothing of their text or length.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{Digest, SHA256, digest};
use axum::http::{HeaderMap, Uri, header};
use forebay_core::settings::Secret;
use percent_encoding::percent_decode_str;

pub struct Token(Digest);

impl Token {
    pub fn new(secret: &Secret) -> Self {
        Self(digest(&SHA256, secret.expose().as_bytes()))
    }

    pub fn is(&self, offered: &[u8]) -> bool {
        verify_slices_are_equal(self.0.as_ref(), digest(&SHA256, offered).as_ref()).is_ok()
    }

    pub fn is_bearer_of(&self, headers: &HeaderMap) -> bool {
        let credentials = headers.get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
        credentials.and_then(|it| it.split_once(' ')).is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer") && self.is(token.trim().as_bytes())
        })
    }

    /// A `+` stands for itself: tokens hold no spaces, and base64 is often pasted unescaped.
    pub fn is_in_query_of(&self, uri: &Uri) -> bool {
        let mut parameters = uri.query().unwrap_or("").split('&');
        let offered = parameters.find_map(|parameter| parameter.strip_prefix("token="));
        offered.is_some_and(|token| self.is(&percent_decode_str(token).collect::<Vec<u8>>()))
    }
}
