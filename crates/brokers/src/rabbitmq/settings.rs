//! A RabbitMQ connection's table. No error here quotes the URL.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use forebay_auth::{Audience, AuthSettings, Tokens};
use forebay_core::access::{Access, Entries};
use forebay_core::network::Peer;
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::units::ByteSize;
use lapin::types::{ShortString, is_sendable_short_string};
use lapin::uri::{AMQPScheme, AMQPUri};
use schemars::JsonSchema;
use serde::Deserialize;

const OPTIONS: Entries = Entries(&[
    (Access::Host, "auth_mechanism"),
    (Access::Url, "management_url"),
    (Access::Plain, "connection_name connection_timeout heartbeat"),
]);

/// A silent link is given up after two of these.
const DEFAULT_HEARTBEAT_SECONDS: u16 = 10;
const DEFAULT_MAX_MESSAGE_BYTES: u64 = 16 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RabbitMqSettings {
    /// `amqp://user:password@host:port/vhost`, or `amqps://` for TLS.
    #[schemars(transform = Access::Url, transform = &OPTIONS)]
    url: Secret,
    /// The cluster's other nodes, as `host` or `host:port`. They are tried in turn when the one in
    /// `url` cannot be reached.
    #[serde(default)]
    #[schemars(transform = Access::Host)]
    hosts: Vec<String>,
    tls: Option<TlsSettings>,
    /// Signs in with an OAuth 2 token, in the place of a user in `url`.
    auth: Option<AuthSettings>,
    /// The broker's `max_message_size`.
    #[schemars(transform = Access::Plain)]
    max_message_size: Option<ByteSize>,
    /// `auth_mechanism`, `connection_name`, `connection_timeout` (ms), `heartbeat` (s) and
    /// `management_url`.
    #[serde(default)]
    #[schemars(transform = &OPTIONS)]
    options: BTreeMap<String, String>,
}

pub(super) struct Broker {
    pub uri: AMQPUri,
    /// Its label names all the hosts.
    pub peer: Peer,
    /// The host and port of each node, that of `url` first.
    pub hosts: Vec<(String, u16)>,
    /// The place of the host that is tried first, which is the last that has answered.
    pub first_host: AtomicUsize,
    pub connection_name: String,
    /// Only for listing queues. By default the usual port of the host in `url`.
    pub management_url: Option<url::Url>,
    /// With these, `uri` has no login.
    pub tokens: Option<Tokens>,
    pub max_message_bytes: usize,
}

impl Broker {
    pub fn new(settings: &Settings) -> Result<Self, SettingError> {
        let table: RabbitMqSettings = settings.parse()?;
        let url = table.url.expose();
        let (address, query) = url.split_once('?').unwrap_or((url, ""));
        // An `@` past the host means that a password's own `/` or `?` ended the host early.
        let path = address.splitn(4, '/').nth(3).unwrap_or("");
        let uri = address.parse::<AMQPUri>().ok().filter(|_| !path.contains('@'));
        let mut uri = uri.filter(|_| !query.contains('@')).ok_or_else(bad_url)?;
        if uri.authority.host.contains(',') {
            return Err(SettingError::new("this has several hosts")
                .help("keep one here, and list the others in `hosts`")
                .at("url"));
        }
        if uri.vhost.is_empty() {
            // Other clients take a trailing slash for the default, and no virtual host is nameless.
            uri.vhost = "/".into();
        }
        uri.query.heartbeat = Some(DEFAULT_HEARTBEAT_SECONDS);

        let mut peer = Peer::new("RabbitMQ", &uri.authority.host, uri.authority.port);
        let mut hosts = vec![(uri.authority.host.clone(), peer.port)];
        for (index, text) in table.hosts.iter().enumerate() {
            let (host, port) =
                parse_host(text, peer.port).map_err(|it| it.at(index).at("hosts"))?;
            peer.label += &format!(", {host}:{port}");
            hosts.push((host, port));
        }
        if uri.scheme == AMQPScheme::AMQPS {
            peer.tls = Some(table.tls.unwrap_or_default().checked(settings)?);
        } else if table.tls.is_some() {
            let error = SettingError::new("`tls` is set, but `url` does not use TLS");
            return Err(error.help("start `url` with amqps://").at("tls"));
        }
        let tokens = table.auth.map(|it| it.tokens(Audience::RabbitMq, settings)).transpose()?;
        if tokens.is_some() {
            if address.contains('@') {
                return Err(AuthSettings::conflict("a user in `url`"));
            }
            uri.authority.userinfo.username.clear();
        }
        let max_bytes = table.max_message_size.map_or(DEFAULT_MAX_MESSAGE_BYTES, |size| size.0);
        let max_message_bytes = max_bytes.try_into().unwrap_or(usize::MAX);
        let mut broker = Self {
            uri,
            peer,
            hosts,
            first_host: 0.into(),
            connection_name: "forebay".into(),
            management_url: None,
            tokens,
            max_message_bytes,
        };
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            broker.set_option(&name, &value).map_err(|error| error.at("url"))?;
        }
        for (name, value) in &table.options {
            broker.set_option(name, value).map_err(|error| error.at(name).at("options"))?;
        }
        Ok(broker)
    }

    fn set_option(&mut self, name: &str, value: &str) -> Result<(), SettingError> {
        let wrong = |wanted: &str| SettingError::new(format!("`{name}` must be {wanted}"));
        let positive = || value.parse::<u32>().ok().filter(|number| *number > 0);
        match name {
            "auth_mechanism" => {
                let mechanism = value.parse().map_err(|_| wrong("plain or external"))?;
                self.uri.query.auth_mechanism = Some(mechanism);
            }
            "connection_name" => value.clone_into(&mut self.connection_name),
            "management_url" => self.management_url = Some(crate::listing::parse_url(value)?),
            "connection_timeout" => {
                let millis = positive().ok_or_else(|| wrong("milliseconds, from 1 up"))?;
                self.peer.timeout = Duration::from_millis(millis.into());
            }
            "heartbeat" => {
                let seconds = positive().and_then(|seconds| u16::try_from(seconds).ok());
                self.uri.query.heartbeat =
                    Some(seconds.ok_or_else(|| wrong("seconds, from 1 to 65535"))?);
            }
            _ => return Err(OPTIONS.unknown(name)),
        }
        Ok(())
    }
}

/// The text is not quoted in an error, since a URL given by mistake may hold a password.
fn parse_host(text: &str, default_port: u16) -> Result<(String, u16), SettingError> {
    let url = url::Url::parse(&format!("amqp://{}", text.trim())).ok();
    let url = url.filter(|_| !text.contains(['@', '/', '?', '#', ',']));
    let host =
        url.and_then(|it| Some((it.host_str()?.to_owned(), it.port().unwrap_or(default_port))));
    host.ok_or_else(|| {
        SettingError::new("this is not a host")
            .help(r#"write hosts = ["rabbit-2", "rabbit-3:5672"]"#)
    })
}

fn bad_url() -> SettingError {
    SettingError::new("this is not an AMQP URL")
        .help("write amqp://user:password@host:port/vhost, and percent-encode any : / ? # or @")
        .at("url")
}

/// The name of a queue or exchange, or a routing key.
pub(super) fn short_name(text: &str) -> Result<ShortString, SettingError> {
    if is_sendable_short_string(text) {
        return Ok(text.into());
    }
    Err(SettingError::new("RabbitMQ takes names of at most 255 bytes, without NUL"))
}

pub(super) fn queue_name(name: &str) -> Result<ShortString, SettingError> {
    if name.is_empty() {
        return Err(SettingError::new("the address names no queue").help("write connection:queue"));
    }
    short_name(name)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn broker(table: Value) -> Result<Broker, String> {
        Broker::new(&Settings::from_json(table)).map_err(|error| error.to_string())
    }

    #[test]
    fn a_malformed_url_is_refused_without_quoting_it() {
        for url in [
            "http://user:hunter2@host",
            "user:hunter2@host",
            "amqp://user:hunter2@host:port",
            "amqp://user:12/hunter2@host",
            "amqp://user:12?hunter2@host",
            "amqp://user:12#hunter2@host",
        ] {
            let error = broker(json!({"url": url})).err().unwrap();
            assert!(error.starts_with("url: this is not an AMQP URL"), "{url}: {error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn an_unknown_option_is_refused_in_the_table_and_in_the_url() {
        let error = broker(json!({"url": "amqp://host", "options": {"hartbeat": "5"}})).err();
        assert_eq!(
            error.unwrap(),
            "options.hartbeat: unknown option `hartbeat`; did you mean `heartbeat`?"
        );
        let error = broker(json!({"url": "amqp://host?verify=none"})).err().unwrap();
        assert!(error.starts_with("url: unknown option `verify`"), "{error}");
    }

    #[test]
    fn options_override_the_url_and_a_trailing_slash_is_the_default_virtual_host() {
        let table = json!({"url": "amqp://host/?heartbeat=3", "options": {"heartbeat": "5"}});
        let uri = broker(table).unwrap().uri;
        assert_eq!((uri.vhost.as_str(), uri.query.heartbeat), ("/", Some(5)));
    }

    #[test]
    fn tls_files_beside_a_plain_url_are_refused() {
        let error = broker(json!({"url": "amqp://host", "tls": {}})).err().unwrap();
        assert!(error.contains("amqps://"), "{error}");
    }
}
