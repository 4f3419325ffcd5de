//! A Pub/Sub connection's table, and the names of topics and subscriptions.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use forebay_auth::{Audience, AuthSettings, Tokens};
use forebay_core::access::{Access, Entries};
use forebay_core::network::Peer;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::units::Span;
use http::{HeaderValue, Uri};
use schemars::JsonSchema;
use serde::Deserialize;

const GOOGLE: &str = "https://pubsub.googleapis.com";
const OPTIONS: Entries =
    Entries(&[(Access::Plain, "quota_project request_timeout stream_idle_timeout")]);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PubSubSettings {
    /// The project's id.
    #[schemars(transform = Access::Host)]
    project: String,
    /// A service account's JSON key. Without it, Google's default credentials are used.
    #[schemars(transform = Access::CredentialFile)]
    credentials_file: Option<PathBuf>,
    /// The same, in the form that every connection has.
    auth: Option<AuthSettings>,
    /// `https://host` for a regional or private endpoint, `http://host:port` for an emulator.
    #[schemars(transform = Access::Url)]
    endpoint: Option<String>,
    tls: Option<TlsSettings>,
    /// `quota_project`, `request_timeout` and `stream_idle_timeout`.
    #[serde(default)]
    #[schemars(transform = &OPTIONS)]
    options: BTreeMap<String, String>,
}

pub(super) struct Project {
    pub id: String,
    pub origin: Uri,
    pub peer: Peer,
    /// `None` for an emulator.
    pub tokens: Option<Tokens>,
    pub quota_project: Option<HeaderValue>,
    pub request_timeout: Duration,
    pub stream_idle_timeout: Duration,
}

impl Project {
    pub fn new(settings: &Settings, emulator_host: Option<&str>) -> Result<Self, SettingError> {
        let table: PubSubSettings = settings.parse()?;
        if !is_project(&table.project) {
            let error = SettingError::new("this is not a project's id");
            return Err(error.help("write it like acme-prod").at("project"));
        }
        let (origin, mut peer) = match (&table.endpoint, emulator_host) {
            (Some(url), _) => endpoint(url).ok_or_else(|| {
                let error = SettingError::new("this is not an endpoint");
                error.help("write https://host, or http://host:port for an emulator").at("endpoint")
            }),
            (None, Some(host)) => {
                endpoint(&format!("http://{}", host.trim_start_matches("http://")))
                    .ok_or_else(|| SettingError::new("PUBSUB_EMULATOR_HOST is not host:port"))
            }
            (None, None) => endpoint(GOOGLE).ok_or_else(|| SettingError::new("no endpoint")),
        }?;
        let has_login = table.credentials_file.is_some() || table.auth.is_some();
        let mut tokens = None;
        if origin.scheme_str() == Some("https") {
            peer.tls = Some(table.tls.unwrap_or_default().checked(settings)?);
            if has_login || emulator_host.is_none() {
                tokens = Some(sign_in(table.auth, table.credentials_file, settings)?);
            }
        } else if table.endpoint.is_some() && (has_login || table.tls.is_some()) {
            let error =
                SettingError::new("an http:// endpoint is an emulator, without TLS or credentials");
            return Err(error
                .help("use https://, or remove `credentials_file`, `auth` and `tls`")
                .at("endpoint"));
        }
        let mut project = Self {
            id: table.project,
            origin,
            peer,
            tokens,
            quota_project: None,
            request_timeout: Duration::from_secs(30),
            stream_idle_timeout: Duration::from_secs(60),
        };
        for (name, value) in &table.options {
            project.set_option(name, value).map_err(|error| error.at(name).at("options"))?;
        }
        Ok(project)
    }

    fn set_option(&mut self, name: &str, value: &str) -> Result<(), SettingError> {
        let span = || match value.parse().map_err(SettingError::new)? {
            Span(span) if span >= Duration::from_secs(1) => Ok(span),
            _ => Err(SettingError::new("this must be 1s or more")),
        };
        match name {
            "quota_project" => {
                let id = value.parse().ok().filter(|_| is_project(value));
                self.quota_project =
                    Some(id.ok_or(SettingError::new("this is not a project's id"))?);
            }
            "request_timeout" => self.request_timeout = span()?,
            "stream_idle_timeout" => self.stream_idle_timeout = span()?,
            _ => return Err(OPTIONS.unknown(name)),
        }
        Ok(())
    }

    /// The full name of one of `collection`, given by its short name or in full.
    pub fn resource(&self, collection: &str, name: &str) -> Result<String, SettingError> {
        let (project, short) = match name.split('/').collect::<Vec<_>>()[..] {
            ["projects", project, found, short] if found == collection => (project, short),
            _ => (self.id.as_str(), name),
        };
        let legal = (3..=255).contains(&short.len())
            && short.starts_with(|first: char| first.is_ascii_alphabetic())
            && is_made_of(short, "-_.~+%");
        if legal && is_project(project) {
            return Ok(format!("projects/{project}/{collection}/{short}"));
        }
        Err(SettingError::new(format!(
            "`{}` cannot name one of Pub/Sub's {collection}",
            name.escape_debug()
        ))
        .help(format!(
            "write 3 to 255 letters, digits or -_.~+% that start with a letter, or \
                 projects/PROJECT/{collection}/NAME"
        )))
    }
}

fn sign_in(
    auth: Option<AuthSettings>,
    credentials_file: Option<PathBuf>,
    table: &Settings,
) -> Result<Tokens, SettingError> {
    match (auth, credentials_file) {
        (Some(_), Some(_)) => Err(AuthSettings::conflict("`credentials_file`")),
        (Some(auth), None) => auth.tokens(Audience::GoogleApi, table),
        (None, file) => Tokens::of_google(file, table),
    }
}

fn is_made_of(text: &str, marks: &str) -> bool {
    text.chars().all(|it| it.is_ascii_alphanumeric() || marks.contains(it))
}

fn is_project(id: &str) -> bool {
    !id.is_empty() && is_made_of(id, "-_.:")
}

fn endpoint(url: &str) -> Option<(Uri, Peer)> {
    let uri: Uri = url.parse().ok().filter(|_| !url.contains(['@', '?']))?;
    let default_port = match (uri.scheme_str()?, uri.path()) {
        ("https", "/") => 443,
        ("http", "/") => 80,
        _ => return None,
    };
    // `Uri` reads a port that is no number as none at all.
    let has_port = uri.authority()?.as_str() != uri.host()?;
    let port = if has_port { uri.port_u16()? } else { default_port };
    let peer = Peer { alpn: Some(b"h2"), ..Peer::new("Pub/Sub", uri.host()?, port) };
    Some((uri, peer))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn project(mut table: Value, emulator_host: Option<&str>) -> Result<Project, String> {
        table["project"] = "acme".into();
        Project::new(&Settings::from_json(table), emulator_host).map_err(|error| error.to_string())
    }

    #[test]
    fn no_credentials_are_looked_for_once_an_emulator_is_named() {
        for (table, emulator_host) in [
            (json!({"endpoint": "http://127.0.0.1:8085"}), None),
            (json!({}), Some("127.0.0.1:8085")),
            (json!({"credentials_file": "absent.json"}), Some("127.0.0.1:8085")),
            (json!({"endpoint": "https://127.0.0.1:8085"}), Some("127.0.0.1:1")),
        ] {
            let project = project(table, emulator_host).unwrap();
            assert!(project.tokens.is_none());
            assert_eq!(project.peer.label, "Pub/Sub at 127.0.0.1:8085");
        }
        assert!(project(json!({}), None).unwrap().tokens.is_some());
    }

    #[test]
    fn credentials_are_never_sent_in_clear_text() {
        let table = json!({"endpoint": "http://127.0.0.1:8085", "credentials_file": "key.json"});
        assert!(project(table, None).err().unwrap().contains("use https://"));
    }

    #[test]
    fn a_malformed_endpoint_or_unknown_option_is_refused() {
        for url in ["localhost:8085", "http://host:port", "https://host/v1", "https://a:b@host"] {
            let error = project(json!({"endpoint": url}), None).err().unwrap();
            assert!(error.starts_with("endpoint: this is not an endpoint"), "{url}: {error}");
        }
        let error = project(json!({"options": {"request_timout": "5s"}}), None).err().unwrap();
        assert!(error.ends_with("did you mean `request_timeout`?"), "{error}");
    }

    #[test]
    fn a_name_may_be_short_or_of_another_project() {
        let project = project(json!({}), None).unwrap();
        assert_eq!(project.resource("topics", "orders").unwrap(), "projects/acme/topics/orders");
        let foreign = "projects/other/topics/orders";
        assert_eq!(project.resource("topics", foreign).unwrap(), foreign);
        assert!(project.resource("subscriptions", foreign).is_err());
    }
}
