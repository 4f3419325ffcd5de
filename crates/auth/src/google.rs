//! Google's credentials through its library: a key, a federation config, or the default places.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use forebay_core::redact::without_secrets;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::{Cause, Fault};
use google_cloud_auth::credentials::{
    Builder, CacheableResource, Credentials, external_account, impersonated, service_account,
    user_account,
};
use parking_lot::Mutex;
use reqwest::header::AUTHORIZATION;
use serde_json::{Value, json};

use crate::oauth::TokenEndpoint;
use crate::renewal::Issuer;
use crate::token::{Issued, read_text};
use crate::{Audience, AuthSettings, Token, Tokens};

const LABEL: &str = "Google's issuer";
const CLOUD_PLATFORM: &str = "https://www.googleapis.com/auth/cloud-platform";
const SQL_LOGIN: &str = "https://www.googleapis.com/auth/sqlservice.login";
/// The library does not tell when a token expires, and renews it this long before.
const LEAST_LIFE: Duration = Duration::from_secs(240);
/// Google's own Kafka clients read it too.
const KAFKA_PRINCIPAL: &str = "GOOGLE_MANAGED_KAFKA_AUTH_PRINCIPAL";

pub(crate) struct Google {
    /// `None` for the credentials of `gcloud` or of the machine.
    file: Option<PathBuf>,
    scopes: &'static [&'static str],
    /// Only Google's APIs take a token that a service account has signed for itself.
    takes_self_signed: bool,
    is_for_kafka: bool,
    credentials: Mutex<Option<Credentials>>,
}

fn halt(message: impl Into<String>) -> Fault {
    Fault::halt(message).because(Cause::Credentials)
}

impl Tokens {
    /// For Google's APIs, from a `credentials_file` that stands beside `auth`, or by default.
    pub fn of_google(file: Option<PathBuf>, table: &Settings) -> Result<Self, SettingError> {
        let auth = AuthSettings { credentials_file: file, ..AuthSettings::default() };
        Google::new(&auth, Audience::GoogleApi, table).map(Self::new)
    }
}

impl Google {
    pub fn new(
        auth: &AuthSettings,
        audience: Audience,
        table: &Settings,
    ) -> Result<Self, SettingError> {
        let file = auth.credentials_file.as_ref().map(|it| table.resolve(it));
        if let Some(Err(why)) = file.as_deref().map(read_key) {
            return Err(SettingError::new(why).at("credentials_file"));
        }
        let is_postgres = matches!(audience, Audience::Postgres { .. });
        Ok(Self {
            file: file
                .or_else(|| std::env::var_os("GOOGLE_APPLICATION_CREDENTIALS").map(Into::into)),
            scopes: if is_postgres { &[CLOUD_PLATFORM, SQL_LOGIN] } else { &[CLOUD_PLATFORM] },
            takes_self_signed: matches!(audience, Audience::GoogleApi),
            is_for_kafka: matches!(audience, Audience::Kafka { .. }),
            credentials: Mutex::default(),
        })
    }

    fn not_a_key(&self) -> Fault {
        halt(self.file.as_deref().map_or_else(
            || "cannot read Google's default credentials; set `credentials_file`".into(),
            not_a_key,
        ))
    }

    fn load(&self, key: &Value) -> Option<Credentials> {
        let (scopes, key) = (self.scopes.iter().copied(), key.clone());
        match key["type"].as_str() {
            None => Builder::default().with_scopes(scopes).build().ok(),
            Some("service_account") => service_account::Builder::new(key).build().ok(),
            Some("authorized_user") => user_account::Builder::new(key).build().ok(),
            Some("external_account") => {
                external_account::Builder::new(key).with_scopes(scopes).build().ok()
            }
            Some("impersonated_service_account") => {
                impersonated::Builder::new(key).with_scopes(scopes).build().ok()
            }
            Some(_) => None,
        }
    }

    async fn token_of_library(&self, key: &Value) -> Issued {
        let kept = self.credentials.lock().clone();
        let credentials = kept.or_else(|| self.load(key)).ok_or_else(|| self.not_a_key())?;
        let headers = credentials.headers(Default::default()).await;
        // After a refusal the library never asks again.
        *self.credentials.lock() = headers.is_ok().then_some(credentials);
        let headers = match headers {
            Ok(CacheableResource::New { data, .. }) => data,
            Ok(CacheableResource::NotModified) => Default::default(),
            Err(error) => {
                let secrets = ["client_secret", "refresh_token"].map(|it| key[it].to_string());
                let secrets = secrets.map(|it| it.trim_matches('"').to_owned());
                let why = without_secrets(&error.to_string(), &secrets);
                let text = format!("cannot get a token from {LABEL}: {why}");
                return Err(match error.is_transient() {
                    true => Fault::retry(text),
                    false => halt(format!("{text}; check `credentials_file`")),
                });
            }
        };
        let bearer = headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.split(' ').nth(1));
        let (mut token, expiry) =
            Token::issued(bearer.unwrap_or(""), Some(SystemTime::now() + LEAST_LIFE), LABEL)?;
        // They may name the project that pays.
        token.headers = headers;
        Ok((token, expiry))
    }

    /// Trades a service account's signature for an access token (RFC 7523), which the library
    /// does not.
    async fn token_of_service_account(&self, key: &Value) -> Issued {
        let url = key["token_uri"].as_str().unwrap_or("https://oauth2.googleapis.com/token");
        let endpoint =
            TokenEndpoint::new(url.parse().map_err(|_| self.not_a_key())?, TlsSettings::default());
        let now_s = seconds(SystemTime::now());
        let header = json!({"alg": "RS256", "typ": "JWT", "kid": key["private_key_id"]});
        let claims = json!({
            "iss": key["client_email"], "scope": self.scopes.join(" "), "aud": url,
            "iat": now_s, "exp": now_s + 3600,
        });
        let signer = service_account::Builder::new(key.clone()).build_signer();
        let content = jwt_content(&header, &claims);
        let signature = signer.map_err(|_| self.not_a_key())?.sign(&content).await;
        let signature = BASE64_URL_SAFE_NO_PAD.encode(signature.map_err(|_| self.not_a_key())?);
        let grant = ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer");
        let request = endpoint.form(&[grant, ("assertion", &format!("{content}.{signature}"))])?;
        endpoint.token_in(&endpoint.send(request).await?, &[signature])
    }
}

#[async_trait]
impl Issuer<Token> for Google {
    fn label(&self) -> String {
        LABEL.into()
    }

    async fn fetch(&self) -> Issued {
        let key = self.file.as_deref().map(read_key).transpose().map_err(|why| {
            halt(format!("{why}; check `credentials_file` or GOOGLE_APPLICATION_CREDENTIALS"))
        });
        let key = key?.unwrap_or_default();
        let (token, expiry) = match key["type"] == "service_account" && !self.takes_self_signed {
            true => self.token_of_service_account(&key).await?,
            false => self.token_of_library(&key).await?,
        };
        if !self.is_for_kafka {
            return Ok((token, expiry));
        }
        // Managed Kafka takes the access token in the place of a JWT's signature.
        let claims = json!({
            "exp": token.expiry_since_epoch().as_secs(), "iss": "Google",
            "iat": seconds(SystemTime::now()), "scope": "kafka", "sub": principal(&key).await?,
        });
        let content = jwt_content(&json!({"typ": "JWT", "alg": "GOOG_OAUTH2_TOKEN"}), &claims);
        let wrapped = format!("{content}.{}", BASE64_URL_SAFE_NO_PAD.encode(token.expose()));
        Token::issued(&wrapped, expiry, LABEL)
    }

    fn files(&self) -> Vec<PathBuf> {
        Vec::from_iter(self.file.clone())
    }

    fn forget(&self) {
        self.credentials.lock().take();
    }
}

/// The address of the account that signs in.
async fn principal(key: &Value) -> Result<String, Fault> {
    let url = key["service_account_impersonation_url"].as_str();
    let impersonated = url.and_then(|it| it.rsplit('/').next()?.split(':').next());
    let in_file = key["client_email"].as_str().or(impersonated).map(String::from);
    let mut found = std::env::var(KAFKA_PRINCIPAL).ok().or(in_file);
    if let (None, Value::Null) = (&found, key)
        && let Ok(signer) = Builder::default().build_signer()
    {
        found = signer.client_email().await.ok();
    }
    found.ok_or_else(|| {
        halt(format!("Google's credentials name no account; set {KAFKA_PRINCIPAL} to its address"))
    })
}

fn jwt_content(header: &Value, claims: &Value) -> String {
    [header, claims].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string())).join(".")
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// The error quotes nothing of the key.
fn read_key(path: &Path) -> Result<Value, String> {
    let key = serde_json::from_str::<Value>(&read_text(path)?)
        .map_err(|error| format!("{} (no JSON at line {})", not_a_key(path), error.line()))?;
    if key["type"].is_string() { Ok(key) } else { Err(not_a_key(path)) }
}

fn not_a_key(path: &Path) -> String {
    format!(
        "{} is not a Google credentials file; give a service account's JSON key",
        path.display()
    )
}
