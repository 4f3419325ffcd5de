//! One URL: how to reach it, and what its answers mean.
//!
//! Errors name only its host and port, since any other part of a URL may be a secret.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use forebay_auth::{AuthSettings, Signer};
use forebay_core::http::{HttpClient, read_up_to, secrets_of};
use forebay_core::network::{self, Peer};
use forebay_core::redact::without_secrets;
use forebay_core::settings::{Secret, SettingError};
use forebay_core::tls::TlsSettings;
use forebay_core::units::Span;
use forebay_core::{Cause, Fault, Rejection};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode};
use url::Url;

use super::headers::{self, IDEMPOTENCY_KEY};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// A wrong clock or unit at the server must not stop the lane for days.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
const READ_ANSWER_BYTES: usize = 64 << 10;
const QUOTED_ANSWER_BYTES: usize = 300;

pub(super) struct Endpoint {
    pub(super) label: String,
    pub(super) headers: HeaderMap,
    url: Url,
    signer: Signer,
    timeout: Duration,
    tls: TlsSettings,
    /// Removed from errors, since a server may echo them.
    secrets: Vec<String>,
}

/// Whether the server accepted what was sent, or else why it refused it.
pub(super) type Answer = Result<(), Rejection>;

impl Endpoint {
    pub(super) fn new(
        url: &str,
        request_headers: &BTreeMap<String, Secret>,
        signer: Signer,
        timeout: Option<Span>,
        tls: TlsSettings,
    ) -> Result<Self, SettingError> {
        let url = Url::parse(url).map_err(|error| {
            SettingError::new(format!("this is not a URL: {error}"))
                .help("write it like https://example.com/hook")
        })?;
        let timeout = timeout.map_or(DEFAULT_TIMEOUT, |span| span.0);
        if timeout.is_zero() {
            return Err(SettingError::new("no request is answered in no time").at("timeout"));
        }
        if url.scheme() == "http" && tls != TlsSettings::default() {
            let error = SettingError::new("an http:// address has no TLS");
            return Err(error.help("write https://, or remove `tls`").at("tls"));
        }
        let headers =
            headers::configured(request_headers).map_err(|it| it.at("request_headers"))?;
        if signer.is_set() && (headers.contains_key(AUTHORIZATION) || !url.username().is_empty()) {
            return Err(AuthSettings::conflict("an `Authorization` header or a user"));
        }
        Ok(Self {
            label: url.origin().ascii_serialization(),
            headers,
            signer,
            secrets: secrets_of(&url, request_headers.values().map(Secret::expose)),
            url,
            timeout,
            tls,
        })
    }

    pub(super) fn client(&self) -> Result<Client, Fault> {
        let client = HttpClient {
            label: &self.label,
            tls: Some(&self.tls),
            timeout: Some(self.timeout),
            follows_redirects: false,
            offers_http2: true,
        };
        client.build()
    }

    /// Connects but sends nothing, since any request could have an effect.
    pub(super) async fn test(&self) -> Result<(), Fault> {
        if let Some(tokens) = self.signer.tokens() {
            tokens.get().await?;
        }
        let (host, port) = (self.url.host_str(), self.url.port_or_known_default());
        let mut peer = Peer::new("HTTP", host.unwrap_or(""), port.unwrap_or(0));
        peer.tls = (self.url.scheme() == "https").then(|| self.tls.clone());
        peer.connect().await.map(drop)
    }

    pub(super) async fn post(
        &self,
        client: &Client,
        key: &str,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Answer, Fault> {
        let has_message_headers = headers.len() > 1;
        headers.extend(self.headers.clone());
        let request = client.post(self.url.clone()).headers(headers).header(IDEMPOTENCY_KEY, key);
        let (response, secrets) = self.signer.send(request.body(body)).await?;
        let response = response.map_err(|error| {
            if error.is_timeout() {
                let (label, timeout) = (&self.label, Span(self.timeout));
                Fault::retry(format!(
                    "{label} gave no answer in {timeout} (the target's `timeout`)"
                ))
                .because(Cause::Network)
            } else {
                network::fault(&self.label, &error.without_url())
            }
        })?;
        let status = response.status();
        let wait = response.headers().get(RETRY_AFTER).and_then(|it| retry_after(it, Utc::now()));
        let answer = self.start_of_answer(response, &secrets).await;
        if status.is_success() {
            return Ok(Answer::Ok(()));
        }
        let what = format!("{} answered {status}{answer}", self.label);
        match fault_of(status, &what, has_message_headers) {
            Some(fault) => Err(wait.into_iter().fold(fault, Fault::after)),
            None => Ok(Answer::Err(Rejection::new(what))),
        }
    }

    async fn start_of_answer(&self, mut response: Response, tokens: &[String]) -> String {
        let answer = read_up_to(&mut response, READ_ANSWER_BYTES).await.unwrap_or_default();
        if answer.is_empty() || response.status().is_success() {
            return String::new();
        }
        let text =
            without_secrets(&String::from_utf8_lossy(&answer), &[tokens, &self.secrets].concat());
        format!(": {}", &text[..text.floor_char_boundary(QUOTED_ANSWER_BYTES)])
    }
}

/// `None` only for the few answers that blame what was sent, and promise that none of it was
/// taken. Those alone may lead to a request under another key, or to a dead letter.
fn fault_of(status: StatusCode, what: &str, has_message_headers: bool) -> Option<Fault> {
    let halt = |remedy| Fault::halt(format!("{what}; {remedy}"));
    Some(match status.as_u16() {
        400 | 413 | 422 => return None,
        431 if has_message_headers => return None,
        300..400 => halt("redirects are not followed, so write the new address"),
        401 | 407 | 511 => halt("check the credentials").because(Cause::Credentials),
        402 => halt("check the account's plan and payment").because(Cause::Permissions),
        403 | 451 => halt("check what the credentials allow").because(Cause::Permissions),
        404 | 410 | 414 => halt("check the address").because(Cause::Name),
        405 | 501 => halt("write an address that takes POST"),
        415 => halt("choose another `body`, or set `Content-Type` in `request_headers`"),
        406 | 412 | 417 | 428 | 431 => halt("check `request_headers`"),
        426 | 505 => halt("check whether the address should start with https://"),
        // 409 is also the answer to a repeat while the first request with its key still runs.
        408 | 409 | 421 | 423 | 424 | 425 | 429 | 499 => Fault::retry(what),
        400..=499 => halt("see what the server means by that, and correct the target"),
        _ => Fault::retry(what),
    })
}

fn retry_after(header: &HeaderValue, now: DateTime<Utc>) -> Option<Duration> {
    let text = header.to_str().ok()?.trim();
    let until_date = || (DateTime::parse_from_rfc2822(text).ok()?.to_utc() - now).to_std().ok();
    let wait = text.parse().ok().map(Duration::from_secs).or_else(until_date)?;
    Some(wait.min(LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_about_the_content_refuses_a_message() {
        let refusing = |has_message_headers| {
            let statuses = (300..1000).map(|code| StatusCode::from_u16(code).unwrap());
            let refusing = statuses.filter(|it| fault_of(*it, "", has_message_headers).is_none());
            refusing.map(|status| status.as_u16()).collect::<Vec<_>>()
        };
        assert_eq!(refusing(false), [400, 413, 422]);
        assert_eq!(refusing(true), [400, 413, 422, 431]);
    }

    #[test]
    fn a_key_is_hidden_however_the_server_echoes_it_and_words_stay() {
        for (path, echo, shown) in [
            ("/tg/bot123456:AAHdqTcv", "bad token 123456:AAHdqTcv", "bad token 123456:***"),
            ("/orders/k3y5x9q.json", "orders: bad key k3y5x9q", "orders: bad key ***"),
            ("/html/c2VjcmV0==", "POST /html/c2VjcmV0&#61;&#61;", "POST /html/***&#61;&#61;"),
            ("/v1/9f8e7d6c-5b4a", "v1: no 9F8E7D6C-5B4A", "v1: no ***"),
        ] {
            let url = Url::parse(&format!("https://example.com{path}")).unwrap();
            assert_eq!(without_secrets(echo, &secrets_of(&url, std::iter::empty())), shown);
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_an_hour() {
        let now = "2015-10-21T07:28:00Z".parse().unwrap();
        let seconds =
            |text| retry_after(&HeaderValue::from_static(text), now).map(|it| it.as_secs());
        assert_eq!(seconds("7"), Some(7));
        assert_eq!(seconds("Wed, 21 Oct 2015 07:28:30 GMT"), Some(30));
        assert_eq!(seconds("99999999"), Some(3600));
        assert_eq!(seconds("soon"), None);
    }
}
