//! Posts to a Forebay inbox. Errors name only its host, since a URL may hold the token.

use std::time::Duration;

use ureq::Agent;
use ureq::http::{HeaderValue, Uri};

use crate::{Inbox, Message};

const TIMEOUT: Duration = Duration::from_secs(150);
const READ_ANSWER_BYTES: u64 = 4096;

pub struct HttpInbox {
    agent: Agent,
    url: Uri,
    host: String,
    authorization: HeaderValue,
}

impl HttpInbox {
    pub fn new(url: &str, token: &str) -> Result<Self, String> {
        let url = url.parse::<Uri>().ok().filter(|url| {
            matches!(url.scheme_str(), Some("http" | "https")) && url.path().contains("/inbox/")
        });
        let url = url.ok_or("write the inbox's URL like https://host:7411/inbox/NAME")?;
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| "the inbox's token has a character that HTTP cannot carry")?;
        authorization.set_sensitive(true);
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(TIMEOUT))
            // The inbox would store these with each message.
            .user_agent("")
            .accept("");
        #[cfg(windows)]
        let config = config.tls_config(
            ureq::tls::TlsConfig::builder()
                .provider(ureq::tls::TlsProvider::NativeTls)
                .root_certs(ureq::tls::RootCerts::PlatformVerifier)
                .build(),
        );
        let host = url.host().unwrap_or_default().to_owned();
        Ok(Self { agent: config.build().into(), url, host, authorization })
    }
}

impl Inbox for HttpInbox {
    fn post(&self, message: &Message) -> Result<(), String> {
        let host = &self.host;
        let mut request = self.agent.post(&self.url).header("authorization", &self.authorization);
        for (name, value) in message.headers() {
            request = request.header(name, value);
        }
        let mut response = request
            .send(&message.body[..])
            .map_err(|error| format!("cannot reach the inbox at {host}: {error}"))?;
        // Reading the answer lets the connection be used again.
        let _ = response.body_mut().with_config().limit(READ_ANSWER_BYTES).read_to_vec();
        let remedy = match response.status().as_u16() {
            202 => return Ok(()),
            401 => "check FOREBAY_INBOX_TOKEN",
            413 => "raise the consumer's `max_message_size`",
            431 => "this message's extension is too large for a header, so move it elsewhere",
            500.. => "its consumer is stopped, or its spool is full",
            _ => "check the inbox's URL",
        };
        let (status, lookup_id) = (response.status(), message.lookup_id);
        Err(format!(
            "the inbox at {host} answered {status} to the message with lookup id {lookup_id}: \
             {remedy}"
        ))
    }
}
