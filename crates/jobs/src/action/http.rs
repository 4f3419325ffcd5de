//! `http`: one request. A 2xx reply is success, and the reply is the task's message.

use forebay_core::settings::{SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::units::Span;
use forebay_core::{blocking, network};
use indexmap::IndexMap;
use reqwest::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use reqwest::{Client, Method, Request, redirect};
use serde::Deserialize;

use super::{Context, Done, MAX_MESSAGE_BYTES};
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

    pub(super) async fn run(
        &self,
        context: Context<'_>,
        variables: &Variables,
    ) -> Result<Done, String> {
        let request = self.request(variables).map_err(|error| error.to_string())?;
        let host = format!("HTTP at {}", request.url().host_str().unwrap_or_default());
        // The path and the query may hold a secret.
        let fault = |error: reqwest::Error| network::fault(&host, &error.without_url()).message;
        // A redirect would take the headers to another host.
        let client = Client::builder().redirect(redirect::Policy::none());
        let client = if request.url().scheme() == "https" {
            let folder = Settings { base_dir: context.job.dir.clone(), ..Settings::default() };
            let tls = blocking(|| self.tls.resolved(&folder).client_config());
            client.tls_backend_preconfigured(tls.map_err(|error| error.to_string())?)
        } else {
            client.tls_certs_only([])
        };
        let mut reply = client.build().map_err(fault)?.execute(request).await.map_err(fault)?;
        let mut body = Vec::new();
        while body.len() < MAX_MESSAGE_BYTES
            && let Some(piece) = reply.chunk().await.map_err(fault)?
        {
            body.extend_from_slice(&piece[..piece.len().min(MAX_MESSAGE_BYTES - body.len())]);
        }
        let message = format!("{}\n{}", reply.status(), String::from_utf8_lossy(&body));
        Ok(Done { succeeded: reply.status().is_success(), ..Done::success(message.trim_end()) })
    }
}
