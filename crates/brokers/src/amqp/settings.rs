//! The table of an `amqp` or `solace` connection, and an address on it. No error quotes the URL.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fe2o3_amqp_types::messaging::{Source, Target};
use fe2o3_amqp_types::primitives::{Array, Symbol};
use forebay_core::Fault;
use forebay_core::access::{Access, Entries, plain_keys};
use forebay_core::network::Peer;
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::units::{ByteSize, Span};
use percent_encoding::percent_decode_str;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::servicebus::Tokens;
use super::session::Session;
use crate::gap::OnGap;

pub(super) const PORT: u16 = 5672;
pub(super) const TLS_PORT: u16 = 5671;
const OPTIONS: Entries = Entries(&[
    (Access::Plain, "connection_timeout container_id heartbeat"),
    (Access::Host, "hostname sasl_mechanism"),
]);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Flavour {
    Plain,
    Solace,
    ServiceBus,
}

impl Flavour {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "the AMQP broker",
            Self::Solace => "Solace",
            Self::ServiceBus => "Service Bus",
        }
    }
}

/// A broker that speaks AMQP 1.0.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AmqpSettings {
    /// `amqp://user:password@host:port`, or `amqps://` for TLS.
    #[schemars(transform = Access::Url)]
    url: Secret,
    /// A private authority or a client certificate, for `amqps://`.
    tls: Option<TlsSettings>,
    /// The largest message to send; default 16MiB, and 10MB on Solace.
    #[schemars(transform = Access::Plain)]
    max_message_size: Option<ByteSize>,
    /// `connection_timeout`, `container_id`, `heartbeat`, `hostname` and `sasl_mechanism`.
    #[serde(default)]
    #[schemars(transform = &OPTIONS)]
    options: BTreeMap<String, String>,
}

pub(super) struct Broker {
    pub flavour: Flavour,
    pub peer: Peer,
    /// `None` goes without SASL.
    pub mechanism: Option<&'static str>,
    /// Whether `options` names the mechanism.
    pub is_mechanism_given: bool,
    pub user: String,
    pub password: Secret,
    pub hostname: String,
    pub container_id: Option<String>,
    /// A silent connection is given up after two of these.
    pub heartbeat: Duration,
    pub max_message_bytes: usize,
    pub tokens: Option<Tokens>,
}

impl Broker {
    /// A broker with an anonymous login.
    pub fn new(flavour: Flavour, host: &str, port: u16) -> Self {
        // Service Bus gets its .NET client's heartbeat, and names its size when a link attaches.
        let (heartbeat_s, max_message_bytes) = match flavour {
            Flavour::Plain => (15, 16 << 20),
            Flavour::Solace => (15, 10_000_000),
            Flavour::ServiceBus => (60, 100 << 20),
        };
        Self {
            flavour,
            peer: Peer::new(flavour.name(), host, port),
            mechanism: Some("ANONYMOUS"),
            is_mechanism_given: false,
            user: String::new(),
            password: Secret::new(""),
            hostname: host.to_owned(),
            container_id: None,
            heartbeat: Duration::from_secs(heartbeat_s),
            max_message_bytes,
            tokens: None,
        }
    }

    pub fn from_url(flavour: Flavour, settings: &Settings) -> Result<Self, SettingError> {
        let table: AmqpSettings = settings.parse()?;
        let url = Url::parse(table.url.expose().trim()).ok().filter(|url| {
            matches!((url.scheme(), url.path()), ("amqp" | "amqps", "" | "/"))
                && url.query().or(url.fragment()).is_none()
        });
        let url = url.ok_or_else(bad_url)?;
        let has_tls = url.scheme() == "amqps";
        let port = url.port().unwrap_or(if has_tls { TLS_PORT } else { PORT });
        let mut broker = Self::new(flavour, url.host_str().ok_or_else(bad_url)?, port);
        let decoded = |text| percent_decode_str(text).decode_utf8().map_err(|_| bad_url());
        if !url.username().is_empty() {
            broker.mechanism = Some("PLAIN");
            broker.user = decoded(url.username())?.into_owned();
            broker.password = Secret::new(decoded(url.password().unwrap_or(""))?);
        }
        if has_tls {
            let tls = table.tls.unwrap_or_default().checked(settings)?;
            if tls.cert_file.is_some() && url.username().is_empty() {
                broker.mechanism = Some("EXTERNAL");
            }
            broker.peer.tls = Some(tls);
        } else if table.tls.is_some() {
            let error = SettingError::new("`tls` is set, but `url` does not use TLS");
            return Err(error.help("start `url` with amqps://").at("tls"));
        }
        if let Some(ByteSize(bytes)) = table.max_message_size {
            // A size is written in four bytes.
            broker.max_message_bytes = bytes.min(1 << 31) as usize;
        }
        for (name, value) in &table.options {
            broker.set_option(name, value).map_err(|error| error.at(name).at("options"))?;
        }
        Ok(broker)
    }

    /// The largest message to take in, for a consumer with this `max_message_size`. One between the
    /// two is stored, and becomes a dead letter that can be replayed.
    pub fn max_incoming_bytes(&self, max_message_bytes: usize) -> usize {
        max_message_bytes.saturating_mul(2).max(self.max_message_bytes + (1 << 20))
    }

    pub fn set_option(&mut self, name: &str, value: &str) -> Result<(), SettingError> {
        match name {
            "connection_timeout" => self.peer.timeout = span(value)?,
            "container_id" => self.container_id = Some(value.to_owned()),
            "heartbeat" => self.heartbeat = span(value)?,
            "hostname" => value.clone_into(&mut self.hostname),
            "sasl_mechanism" => {
                self.is_mechanism_given = true;
                let mut known = ["PLAIN", "ANONYMOUS", "EXTERNAL"].into_iter();
                self.mechanism = known.find(|name| name.eq_ignore_ascii_case(value));
                if self.mechanism.is_none() && value != "none" {
                    let error = SettingError::new("this is no mechanism that Forebay has");
                    return Err(error.help("write plain, anonymous, external or none"));
                }
            }
            _ => return Err(OPTIONS.unknown(name)),
        }
        Ok(())
    }
}

pub(super) fn span(text: &str) -> Result<Duration, SettingError> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(86_400);
    let span = text.parse().ok().map(|Span(span)| span).filter(|span| allowed.contains(span));
    span.ok_or_else(|| SettingError::new("this must be a duration from 1s to 1d, such as 30s"))
}

fn bad_url() -> SettingError {
    SettingError::new("this is not an AMQP 1.0 URL")
        .help(
            "write amqp://user:password@host:port with nothing after it, and percent-encode any \
             : / ? # or @; a virtual host goes in `options.hostname`",
        )
        .at("url")
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub(super) struct NodeOptions {
    /// What to ask of the broker's node, such as `queue` or `topic`.
    #[serde(default)]
    capabilities: Vec<String>,
    /// What to do when a RabbitMQ stream has deleted unread messages. Default: `halt`.
    on_gap: Option<OnGap>,
    /// What to do at offsets that a RabbitMQ stream does not send, which are compressed messages
    /// or other consumers' stored offsets. Default: as `on_gap`.
    on_hidden_offsets: Option<OnGap>,
}

/// [`NodeOptions`] where no stream is read.
pub(super) fn options_without_gaps(generator: &mut SchemaGenerator) -> Schema {
    let mut schema = NodeOptions::json_schema(generator);
    if let Some(Value::Object(keys)) = schema.get_mut("properties") {
        keys.shift_remove("on_gap");
        keys.shift_remove("on_hidden_offsets");
    }
    schema
}

/// A queue, topic or subscription.
#[derive(Clone)]
pub(super) struct Node {
    pub broker: Arc<Broker>,
    pub address: String,
    pub capabilities: Vec<String>,
    pub on_gap: Option<OnGap>,
    pub on_hidden_offsets: Option<OnGap>,
}

impl Node {
    pub fn new(broker: &Arc<Broker>, name: &str, options: &Settings) -> Result<Self, SettingError> {
        let NodeOptions { mut capabilities, on_gap, on_hidden_offsets } = options.parse()?;
        let mut bare_name = name;
        if broker.flavour == Flavour::Solace {
            let (kind, rest) = name.split_once("://").unwrap_or(("queue", name));
            if !matches!(kind, "queue" | "topic") {
                let error = SettingError::new(format!("Solace has no `{kind}://` addresses"));
                return Err(error.help("write queue://NAME or topic://NAME"));
            }
            capabilities.push(kind.to_owned());
            bare_name = rest;
        }
        if bare_name.is_empty() {
            let error = SettingError::new("the address names no queue or topic");
            return Err(error.help("write its name after the colon"));
        }
        let (broker, address) = (broker.clone(), name.to_owned());
        Ok(Self { broker, address, capabilities, on_gap, on_hidden_offsets })
    }

    pub async fn connect(&self) -> Result<Session, Fault> {
        Session::open(&self.broker, &self.address).await
    }

    pub fn is_solace_queue(&self) -> bool {
        self.broker.flavour == Flavour::Solace && !self.address.starts_with("topic://")
    }

    pub fn as_source(&self) -> Source {
        Source { capabilities: self.capabilities(), ..self.address.clone().into() }
    }

    pub fn as_target(&self) -> Target {
        Target { capabilities: self.capabilities(), ..self.address.clone().into() }
    }

    fn capabilities(&self) -> Option<Array<Symbol>> {
        let symbols: Vec<_> = self.capabilities.iter().cloned().map(Symbol).collect();
        (!symbols.is_empty()).then_some(Array(symbols))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn broker(table: Value) -> Result<Broker, String> {
        Broker::from_url(Flavour::Solace, &Settings::from_json(table)).map_err(|it| it.to_string())
    }

    #[test]
    fn a_url_with_anything_after_its_port_is_refused_without_quoting_it() {
        for rest in ["host/vhost", "host:port", "host?a=1", "host#1", ""] {
            let error = broker(json!({"url": format!("amqp://me:hunter2@{rest}")})).err().unwrap();
            assert!(error.starts_with("url: this is not an AMQP 1.0 URL"), "{rest}: {error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn the_url_gives_the_port_and_the_login() {
        let named = broker(json!({"url": "amqps://me:p%40ss@[::1]"})).unwrap();
        assert_eq!((named.peer.host.as_str(), named.peer.port), ("::1", TLS_PORT));
        assert_eq!((named.mechanism, named.password.expose()), (Some("PLAIN"), "p@ss"));
        assert_eq!(broker(json!({"url": "amqp://host/"})).unwrap().mechanism, Some("ANONYMOUS"));
    }

    #[test]
    fn a_solace_address_is_a_queue_or_a_topic() {
        let broker = Arc::new(broker(json!({"url": "amqp://host"})).unwrap());
        let kinds = |name| Node::new(&broker, name, &Settings::default()).map(|it| it.capabilities);
        assert_eq!(kinds("topic://a/b").unwrap(), ["topic"]);
        assert_eq!(kinds("orders").unwrap(), ["queue"]);
        assert!(kinds("queues://a").is_err() && kinds("queue://").is_err());
    }
}
