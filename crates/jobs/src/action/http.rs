//! `http`: one request. A 2xx reply is success, and the reply is the task's message.

use forebay_core::http::{HttpClient, may_be_key, read_up_to, secrets_of};
use forebay_core::network;
use forebay_core::redact::{CUT, masked, names_a_credential, without_secrets};
use forebay_core::settings::{SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::units::Span;
use indexmap::IndexMap;
use reqwest::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use reqwest::{Method, Request};
use serde::Deserialize;

use super::{Context, MAX_MESSAGE_BYTES, TaskOutput, TaskResult};
use crate::template::{Body, Template};
use crate::variable::Variables;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Http {
    url: Template,
    method: Option<String>,
    #[serde(default)]
    headers: IndexMap<String, Template>,
    body: Option<Body>,
    #[serde(default)]
    tls: TlsSettings,
    pub(super) timeout: Option<Span>,
}

impl Http {
    pub(super) fn request(&self, variables: &Variables) -> Result<Request, SettingError> {
        let method =
            self.method.as_deref().unwrap_or(if self.body.is_some() { "POST" } else { "GET" });
        let method = Method::from_bytes(method.to_ascii_uppercase().as_bytes())
            .map_err(|_| SettingError::new("this is not an HTTP method").at("method"))?;
        let mut request = Request::new(method, self.url.url(variables).map_err(|it| it.at("url"))?);
        if let Some(body) = &self.body {
            let kind = if body.is_json { "application/json" } else { "text/plain; charset=utf-8" };
            request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
            *request.body_mut() = Some(body.render(variables).map_err(|it| it.at("body"))?.into());
        }
        for (name, value) in &self.headers {
            let header = || {
                let value = HeaderValue::try_from(value.text(variables)?).ok();
                HeaderName::try_from(name).ok().zip(value).ok_or_else(|| {
                    SettingError::new("HTTP cannot carry this header")
                        .help("its name is one word, and its value has no line break")
                })
            };
            let (name, value) = header().map_err(|error| error.at(name).at("headers"))?;
            request.headers_mut().insert(name, value);
        }
        Ok(request)
    }

    pub(super) async fn run(&self, context: Context<'_>, variables: &Variables) -> TaskResult {
        let request = self.request(variables).map_err(|error| error.to_string())?;
        let host = format!("HTTP at {}", request.url().host_str().unwrap_or_default());
        // The path and the query may hold a secret.
        let fault = |error: reqwest::Error| network::fault(&host, &error.without_url()).message;
        let folder = Settings { base_dir: context.job.dir.clone(), ..Settings::default() };
        let tls = (request.url().scheme() == "https").then(|| self.tls.resolved(&folder));
        let client = HttpClient { label: &host, tls: tls.as_ref(), ..HttpClient::default() };
        let client = client.build().map_err(|fault| fault.message)?;
        let headers = request.headers().iter().filter(|(name, _)| *name != CONTENT_TYPE);
        let mut secrets = secrets_of(request.url(), headers.filter_map(|it| it.1.to_str().ok()));
        let credentials = [credentials_of(&request), keys_of(&request, variables)].concat();
        let mut reply = client.execute(request).await.map_err(fault)?;
        let body = read_up_to(&mut reply, MAX_MESSAGE_BYTES).await.map_err(fault)?;
        let mut text = String::from_utf8_lossy(&body).into_owned();
        if body.len() == MAX_MESSAGE_BYTES {
            text = text.trim_end_matches(char::REPLACEMENT_CHARACTER).to_owned() + CUT;
        }
        // An error page tends to quote the request. The job's secrets must go in the same pass,
        // which changes the text so that they might not be found later.
        let message = |text: String| format!("{}\n{text}", reply.status()).trim_end().to_owned();
        if reply.status().is_success() {
            let hidden = [&credentials[..], &context.job.secrets].concat();
            return Ok(TaskOutput::new(message(masked(&text, &hidden))));
        }
        secrets.extend_from_slice(&context.job.secrets);
        Err(message(without_secrets(&text, &secrets)))
    }
}

/// A key may stand anywhere in a URL or under any header's name. Short words, numbers, dates and
/// the run's variables are none, and the job's caller may need them.
fn keys_of(request: &Request, variables: &Variables) -> Vec<String> {
    const SHORTEST_KEY_BYTES: usize = 8;
    const LONGEST_NUMBER_BYTES: usize = 15;
    let is_key = |word: &str| {
        let is_number = !word.contains(char::is_alphabetic) && word.len() <= LONGEST_NUMBER_BYTES;
        let is_variable = variables.values().any(|it| it.text.contains(word));
        word.len() >= SHORTEST_KEY_BYTES && may_be_key(word) && !is_number && !is_variable
    };
    let mut found = secrets_of(request.url(), std::iter::empty());
    // The whole path or query would hide its plain parts too.
    found.retain(|it| !it.starts_with('/') && !it.contains('&'));
    let values = request.headers().values().filter_map(|it| it.to_str().ok());
    found.extend(values.flat_map(str::split_whitespace).map(str::to_owned));
    let is_separator = |it: char| !it.is_alphanumeric() && !"-_+".contains(it);
    found.retain(|it| it.split(is_separator).any(is_key));
    found
}

/// The values that their names show to be credentials.
fn credentials_of(request: &Request) -> Vec<String> {
    let is_credential = |name: &str| {
        let name = name.to_lowercase().replace('_', "-");
        names_a_credential(&name)
            || matches!(name.rsplit('-').next(), Some("key" | "sig" | "signature"))
    };
    let (mut url, query) = (request.url().clone(), request.url().query().unwrap_or(""));
    let pairs = query.split('&').filter(|pair| pair.split('=').next().is_some_and(is_credential));
    url.set_query(Some(&Vec::from_iter(pairs).join("&")));
    url.set_path("");
    let headers = request.headers().iter().filter(|(name, _)| is_credential(name.as_str()));
    let found = secrets_of(&url, headers.filter_map(|it| it.1.to_str().ok()));
    // A shorter one would blank out parts of ordinary words.
    found.into_iter().filter(|it| it.len() > 4).collect()
}
