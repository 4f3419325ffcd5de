//! OAuth 2's token endpoint, and its grant of client credentials (RFC 6749, sections 4.4 and 5).

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use forebay_core::http::{HttpClient, read_up_to, secrets_of};
use forebay_core::redact::without_secrets;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::{Cause, Fault, network};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde_json::Value;
use url::Url;
use url::form_urlencoded::{Serializer, byte_serialize};

use crate::renewal::Issuer;
use crate::token::{Issued, Rotating};
use crate::{AuthSettings, Token};

const MAX_REPLY_BYTES: usize = 1 << 20;
const QUOTED_BYTES: usize = 300;

pub(crate) struct TokenEndpoint {
    pub label: String,
    url: Url,
    tls: TlsSettings,
}

pub(crate) struct Reply {
    status: StatusCode,
    pub body: Vec<u8>,
}

pub(crate) fn form_encoded(text: &str) -> String {
    byte_serialize(text.as_bytes()).collect()
}

impl TokenEndpoint {
    pub fn new(url: Url, tls: TlsSettings) -> Self {
        Self { label: format!("the issuer at {}", url.origin().ascii_serialization()), url, tls }
    }

    /// Each has a client of its own, since requests are rare and certificates are renewed too.
    pub fn request(&self, method: Method) -> Result<RequestBuilder, Fault> {
        let tls = (self.url.scheme() == "https").then_some(&self.tls);
        let client = HttpClient { label: &self.label, tls, ..HttpClient::default() }.build()?;
        Ok(client.request(method, self.url.clone()).header(ACCEPT, "application/json"))
    }

    pub fn form(&self, fields: &[(&str, &str)]) -> Result<RequestBuilder, Fault> {
        let request = self.request(Method::POST)?;
        let body = Serializer::new(String::new()).extend_pairs(fields).finish();
        Ok(request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(body))
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Reply, Fault> {
        let unreachable = |error: reqwest::Error| {
            let mut fault = network::fault(&self.label, &error.without_url());
            fault.message = fault.message.replace("`tls`", "`auth.tls`");
            fault
        };
        let mut reply = request.send().await.map_err(unreachable)?;
        let body = read_up_to(&mut reply, MAX_REPLY_BYTES).await.map_err(unreachable)?;
        Ok(Reply { status: reply.status(), body })
    }

    /// `secrets` are those of the request, which the issuer might echo.
    pub fn check(&self, reply: &Reply, secrets: &[String]) -> Result<(), Fault> {
        let (Self { label, url, .. }, status, json) = (self, reply.status, reply.json());
        // Some issuers refuse with the status 200.
        if status.is_success() && !json["error"].is_string() {
            return Ok(());
        }
        let words = ["error", "error_description", "message"].map(|key| json[key].as_str());
        let said = Vec::from_iter([Some(&*status.to_string())].into_iter().chain(words).flatten())
            .join(": ");
        let said = without_secrets(&said, &[secrets, &secrets_of(url, [].into_iter())].concat());
        let said = said[..said.floor_char_boundary(QUOTED_BYTES)].trim_end_matches('.');
        Err(match status.as_u16() {
            408 | 410 | 429 | 500.. => Fault::retry(format!("{label} answered {said}")),
            200 | 400 | 401 | 403 => {
                Fault::halt(format!("{label} refused to give a token ({said}); check `auth`"))
                    .because(Cause::Credentials)
            }
            _ => Fault::halt(format!("{label} answered {said}; check its URL in `auth`"))
                .because(Cause::Name),
        })
    }

    pub fn token_in(&self, reply: &Reply, secrets: &[String]) -> Issued {
        self.check(reply, secrets)?;
        let json = reply.json();
        let text = json["access_token"].as_str().ok_or_else(|| {
            let remedy = "`auth.token_url` has to be its token endpoint";
            Fault::halt(format!("{} answered with no `access_token`; {remedy}", self.label))
                .because(Cause::Name)
        })?;
        // Entra's first endpoint and some gateways write it as a string.
        let life = &json["expires_in"];
        let life = life.as_f64().or_else(|| life.as_str()?.parse().ok()).filter(|it| *it > 0.0);
        let life = life.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        Token::issued(text, life.and_then(|it| SystemTime::now().checked_add(it)), &self.label)
    }
}

impl Reply {
    fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    fn refuses_the_client(&self) -> bool {
        let codes = ["invalid_client", "invalid_request", "unauthorized_client"];
        self.status == StatusCode::UNAUTHORIZED
            || codes.iter().any(|it| self.json()["error"] == *it)
    }
}

pub(crate) struct ClientCredentials {
    endpoint: TokenEndpoint,
    id: String,
    secret: Rotating,
    scope: Option<String>,
    audience: Option<String>,
    /// An issuer takes the secret in the header or in the form, and does not say which.
    sends_secret_in_form: AtomicBool,
}

impl ClientCredentials {
    pub fn new(auth: &AuthSettings, table: &Settings) -> Result<Self, SettingError> {
        let url = Url::parse(auth.required("token_url", &auth.token_url)?.expose()).ok();
        let url = url.filter(|it| matches!(it.scheme(), "http" | "https") && it.username() == "");
        let url = url.ok_or_else(|| {
            SettingError::new("this is not a token endpoint's URL")
                .help("write it like https://login.example.com/oauth2/token, with no user in it")
                .at("token_url")
        })?;
        Ok(Self {
            endpoint: TokenEndpoint::new(url, auth.tls.clone().unwrap_or_default().checked(table)?),
            id: auth.required("client_id", &auth.client_id)?.trim().to_owned(),
            secret: auth.required("client_secret", &auth.client_secret)?.clone(),
            scope: auth.scope.clone(),
            audience: auth.audience.clone(),
            sends_secret_in_form: false.into(),
        })
    }

    async fn ask(&self, secret: &str, basic: Option<&str>) -> Result<Reply, Fault> {
        let mut fields = vec![("grant_type", "client_credentials")];
        fields.extend(self.scope.as_deref().map(|it| ("scope", it)));
        fields.extend(self.audience.as_deref().map(|it| ("audience", it)));
        let request = match basic {
            Some(basic) => {
                self.endpoint.form(&fields)?.header(AUTHORIZATION, format!("Basic {basic}"))
            }
            None => {
                fields.extend([("client_id", &*self.id), ("client_secret", secret)]);
                self.endpoint.form(&fields)?
            }
        };
        self.endpoint.send(request).await
    }
}

#[async_trait]
impl Issuer<Token> for ClientCredentials {
    fn label(&self) -> String {
        self.endpoint.label.clone()
    }

    async fn fetch(&self) -> Issued {
        let secret = self.secret.read()?;
        let (secret, encoded) = (secret.expose(), form_encoded(secret.expose()));
        let basic = BASE64_STANDARD.encode(format!("{}:{encoded}", form_encoded(&self.id)));
        let ask = |is_in_form: bool| self.ask(secret, (!is_in_form).then_some(&basic));
        let is_in_form = self.sends_secret_in_form.load(Relaxed);
        let mut reply = ask(is_in_form).await?;
        if reply.refuses_the_client() {
            let other = ask(!is_in_form).await?;
            if !other.refuses_the_client() {
                self.sends_secret_in_form.store(!is_in_form, Relaxed);
                reply = other;
            }
        }
        self.endpoint.token_in(&reply, &[secret.to_owned(), encoded, basic])
    }

    fn files(&self) -> Vec<PathBuf> {
        Vec::from_iter(self.secret.file())
    }
}
