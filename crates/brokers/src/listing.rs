//! Asks a broker's management API for names, where its own protocol cannot list them.

use std::time::Duration;

use forebay_core::Fault;
use forebay_core::http::{HttpClient, read_up_to};
use forebay_core::network::{self, Peer};
use forebay_core::settings::SettingError;
use reqwest::RequestBuilder;
use url::Url;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 16 << 20;

pub(crate) fn parse_url(text: &str) -> Result<Url, SettingError> {
    let url = Url::parse(text).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
    url.filter(|it| it.username().is_empty()).ok_or_else(|| {
        SettingError::new("this is not the URL of a management API")
            .help("write it like https://host:port, with no user")
    })
}

/// The reply's body. The request gets the broker's certificates, and `sign` gives it the login.
pub(crate) async fn get(
    broker: &Peer,
    url: Url,
    sign: impl FnOnce(RequestBuilder) -> RequestBuilder,
) -> Result<Vec<u8>, Fault> {
    let label = &format!("the management API at {}", url.origin().ascii_serialization());
    let tls = (url.scheme() == "https").then(|| broker.tls.clone().unwrap_or_default());
    let client =
        HttpClient { label, tls: tls.as_ref(), timeout: Some(TIMEOUT), ..HttpClient::default() };
    let unreachable = |error: reqwest::Error| network::fault(label, &error.without_url());
    let mut reply = sign(client.build()?.get(url)).send().await.map_err(unreachable)?;
    if !reply.status().is_success() {
        return Err(Fault::halt(format!(
            "{label} answered {}; type the name instead",
            reply.status()
        )));
    }
    read_up_to(&mut reply, MAX_REPLY_BYTES).await.map_err(unreachable)
}
