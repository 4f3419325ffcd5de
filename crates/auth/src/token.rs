//! A bearer token, and one that the config gives.

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use forebay_core::settings::Secret;
use forebay_core::text::decode_file;
use forebay_core::{Cause, Fault};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde::Deserialize;
use serde_json::Value;

use crate::Renewed;
use crate::renewal::Issuer;

pub type Tokens = Renewed<Token>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Token {
    text: Secret,
    pub expires_at: Option<SystemTime>,
    /// What carries it in an HTTP request.
    pub headers: HeaderMap,
}

/// What an issuer of tokens gives.
pub(crate) type Issued = Result<(Token, Option<SystemTime>), Fault>;

impl Token {
    /// Without `expires_at`, a JWT's own claim says when it expires.
    pub(crate) fn issued(text: &str, expires_at: Option<SystemTime>, issuer: &str) -> Issued {
        let is_legal = !text.is_empty() && text.bytes().all(|it| it.is_ascii_graphic());
        let header = HeaderValue::try_from(format!("Bearer {text}")).ok().filter(|_| is_legal);
        let mut header = header.ok_or_else(|| {
            let rule = "a token is one line of ASCII text, without any space";
            Fault::halt(format!("{issuer} gives no usable token; {rule}"))
                .because(Cause::Credentials)
        })?;
        header.set_sensitive(true);
        let expires_at = expires_at.or_else(|| expiry_of_jwt(text));
        let headers = HeaderMap::from_iter([(AUTHORIZATION, header)]);
        Ok((Self { text: Secret::new(text), expires_at, headers }, expires_at))
    }

    pub fn expose(&self) -> &str {
        self.text.expose()
    }

    /// For protocols that must name an expiry. A token without one gets a day from now.
    pub fn expiry_since_epoch(&self) -> Duration {
        let expiry = self.expires_at.unwrap_or(SystemTime::now() + Duration::from_secs(86_400));
        expiry.duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

fn expiry_of_jwt(text: &str) -> Option<SystemTime> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(text.split('.').nth(1)?).ok()?;
    let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
}

/// A secret that may be replaced while Forebay runs.
#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "write a string, or a reference such as { file = \"PATH\" }")]
pub enum Rotating {
    Text(Secret),
    File { file: PathBuf },
}

impl Rotating {
    /// Follows its file, and keeps the last value while that is empty or gone.
    pub fn followed(self) -> Renewed<Secret> {
        Renewed::new(self)
    }

    pub fn read(&self) -> Result<Secret, Fault> {
        match self {
            Self::Text(text) => Ok(Secret::new(text.expose().trim())),
            Self::File { file } => read_text(file)
                .map(|text| Secret::new(text.trim()))
                .map_err(|why| Fault::halt(why).because(Cause::Credentials)),
        }
    }

    pub fn file(&self) -> Option<PathBuf> {
        if let Self::File { file } = self { Some(file.clone()) } else { None }
    }
}

#[async_trait]
impl Issuer<Secret> for Rotating {
    fn label(&self) -> String {
        self.file().map_or("the secret".into(), |it| format!("the file {}", it.display()))
    }

    async fn fetch(&self) -> Result<(Secret, Option<SystemTime>), Fault> {
        let secret = Some(self.read()?).filter(|it| !it.expose().is_empty());
        Ok((secret.ok_or_else(|| Fault::halt(format!("{} is empty", self.label())))?, None))
    }

    fn files(&self) -> Vec<PathBuf> {
        Vec::from_iter(self.file())
    }
}

/// The error quotes nothing of the file.
pub(crate) fn read_text(path: &std::path::Path) -> Result<String, String> {
    let shown = path.display();
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {shown}: {error}"))?;
    decode_file(&bytes).map(String::from).map_err(|why| format!("{shown} {why}"))
}

pub(crate) struct GivenToken(pub Rotating);

#[async_trait]
impl Issuer<Token> for GivenToken {
    fn label(&self) -> String {
        self.0.file().map_or("`auth.token`".into(), |it| format!("the file {}", it.display()))
    }

    async fn fetch(&self) -> Issued {
        let text = self.0.read()?;
        // It is often copied with the rest of its header.
        let text = text.expose().strip_prefix("Bearer ").unwrap_or(text.expose());
        Token::issued(text, None, &self.label())
    }

    fn files(&self) -> Vec<PathBuf> {
        Vec::from_iter(self.0.file())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_file_is_read_again_when_it_changes_and_a_half_written_one_is_passed_over() {
        let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let tokens = Tokens::new(GivenToken(Rotating::File { file: file.to_path_buf() }));
        for (written, read) in [("one\n", "one"), ("", "one"), ("\u{FEFF}Bearer two\r\n", "two")] {
            std::fs::write(&file, written).unwrap();
            tokio::time::sleep(Duration::from_secs(1)).await;
            assert_eq!(tokens.get().await.unwrap().expose(), read);
        }
    }

    #[tokio::test]
    async fn an_expired_or_malformed_token_is_named_and_not_shown() {
        let expired = format!("hunter2.{}.x", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":1}"#));
        for (text, reason) in [(&*expired, "has expired"), ("a hunter2", "without any space")] {
            let tokens = Tokens::new(GivenToken(Rotating::Text(Secret::new(text))));
            let fault = tokens.get().await.unwrap_err().message;
            assert!(fault.contains(reason) && !fault.contains("hunter2"), "{fault}");
        }
    }
}
