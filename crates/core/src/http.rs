//! The one place that builds an HTTP client, and what of a request may be secret.

use std::fmt::Display;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use reqwest::{Client, Response, Url, redirect};

use crate::tls::TlsSettings;
use crate::{Cause, Fault, blocking};

/// How a client reaches one service.
#[derive(Debug, Default)]
pub struct HttpClient<'a> {
    /// The service, for errors.
    pub label: &'a str,
    /// `None` for plain HTTP, which spares reading the system's certificates.
    pub tls: Option<&'a TlsSettings>,
    /// The limit for a whole request.
    pub timeout: Option<Duration>,
    /// A followed redirect turns a POST into a GET, and takes its headers elsewhere.
    pub follows_redirects: bool,
    pub offers_http2: bool,
}

impl HttpClient<'_> {
    /// Reads the TLS files, so a new client uses renewed certificates.
    pub fn build(&self) -> Result<Client, Fault> {
        let halt = |error: &dyn Display| {
            Fault::halt(format!("cannot use TLS with {}: {error}", self.label)).because(Cause::Tls)
        };
        let mut builder =
            Client::builder().user_agent(concat!("forebay/", env!("CARGO_PKG_VERSION")));
        if !self.follows_redirects {
            builder = builder.redirect(redirect::Policy::none());
        }
        if let Some(timeout) = self.timeout {
            builder = builder.timeout(timeout);
        }
        let builder = match self.tls {
            None => builder.tls_certs_only([]),
            Some(tls) => {
                let mut config = blocking(|| tls.client_config()).map_err(|error| halt(&error))?;
                if self.offers_http2 {
                    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
                }
                builder.tls_backend_preconfigured(config)
            }
        };
        builder.build().map_err(|error| halt(&error))
    }
}

/// The start of a reply's body. Reading a short one to its end lets the connection be used again.
pub async fn read_up_to(reply: &mut Response, max_bytes: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() < max_bytes
        && let Some(chunk) = reply.chunk().await?
    {
        body.extend_from_slice(&chunk[..chunk.len().min(max_bytes - body.len())]);
    }
    Ok(body)
}

/// False for a plain word such as `orders`, since an answer would make no sense with it hidden.
pub fn may_be_key(part: &str) -> bool {
    const LONGEST_WORD_BYTES: usize = 11;
    let is_in_no_word = |it: char| it.is_ascii_digit() || it.is_uppercase();
    // A word may start with a capital, and a lone digit would be hidden all over an answer.
    let starts_with_digit = part.len() > 1 && part.as_bytes()[0].is_ascii_digit();
    part.len() > LONGEST_WORD_BYTES || starts_with_digit || part.chars().skip(1).any(is_in_no_word)
}

/// What a server might echo of a request to `url`, and an error must not show.
pub fn secrets_of<'a>(url: &'a Url, header_values: impl Iterator<Item = &'a str>) -> Vec<String> {
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (user, password) = (url.username(), url.password().unwrap_or(""));
    let query = url.query().unwrap_or("");
    let values = query.split('&').map(|pair| pair.split_once('=').map_or(pair, |it| it.1));
    let in_url = [user, password, url.path(), query].into_iter().chain(values);
    // A server may echo a key without what stands around it, as in `bot123:KEY` or `KEY.json`.
    let whole = decoded(&format!("{}?{query}", url.path()));
    let parts = whole.split(|it: char| !it.is_alphanumeric() && !matches!(it, '-' | '_'));
    let keys = parts.chain(whole.split('/')).filter(|part| may_be_key(part));
    let in_headers =
        header_values.flat_map(|value| [value, value.rsplit(' ').next().unwrap_or(value)]);
    in_url
        .flat_map(|text| [text.to_owned(), decoded(text)])
        .chain(keys.chain(in_headers).map(str::to_owned))
        .chain([BASE64_STANDARD.encode(format!("{}:{}", decoded(user), decoded(password)))])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digit_anywhere_marks_a_key_and_a_plain_word_is_none() {
        for key in ["7qzx", "q7zx", "qzX", "averylongpassword"] {
            assert!(may_be_key(key), "{key}");
        }
        for word in ["orders", "Orders", "7", ""] {
            assert!(!may_be_key(word), "{word}");
        }
    }
}
