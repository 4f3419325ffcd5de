//! From a connection's settings to librdkafka's, and first contact with the brokers.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use forebay_auth::{Audience, AuthSettings, Tokens};
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Cause, Fault};
use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::metadata::Metadata;
use rdkafka::{ClientConfig, ClientContext};

use super::faults::{self, ErrorRecorder};
use super::native::{self, Access, OwnsClient, WithTokenSlot};
use super::sign_in::SignIn;
use super::{KafkaSettings, Mechanism, eventhubs};

/// How long a broker may take over one request.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

const OFFSETS: &str = "Forebay commits an offset only once its message is on disk";
const DURABLE: &str = "a message counts as sent only once every in-sync replica has it, in order";
const BOUNDED: &str = "the publisher's own capacity bounds what waits to be sent";

/// Properties that a guarantee rests on: the name, the values that may be given, and why.
const GUARDED: &[(&str, &[&str], &str)] = &[
    ("acks", &["all", "-1"], DURABLE),
    ("auto.commit.enable", &[], OFFSETS),
    ("auto.offset.reset", &["earliest", "latest"], "it only says where a new group starts"),
    ("bootstrap.servers", &[], "use the key `brokers`"),
    ("delivery.report.only.error", &[], DURABLE),
    ("enable.auto.commit", &[], OFFSETS),
    ("enable.auto.offset.store", &[], OFFSETS),
    ("enable.gapless.guarantee", &[], DURABLE),
    ("enable.idempotence", &["true", "false"], "without it, one request is sent at a time"),
    ("enable.partition.eof", &[], "Forebay needs it to tell when a topic is idle"),
    ("enable.ssl.certificate.verification", &["true"], "name the authority in `tls.ca_file`"),
    ("group.id", &[], "use the option `group` beside the source's address"),
    ("metadata.recovery.strategy", &["none"], "Forebay goes back to `brokers` by itself"),
    ("offset.store.method", &[], OFFSETS),
    ("queue.buffering.max.kbytes", &[], BOUNDED),
    ("queue.buffering.max.messages", &[], BOUNDED),
    ("transactional.id", &[], "each lane has its own; see the option `transactional_id_prefix`"),
];

/// Second names of the properties that are guarded or have a default here.
const ALIASES: &[(&str, &str)] = &[
    ("compression.codec", "compression.type"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("fetch.message.max.bytes", "max.partition.fetch.bytes"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("request.required.acks", "acks"),
    ("sasl.mechanisms", "sasl.mechanism"),
];

pub(super) type QueryClient = WithTokenSlot<BaseConsumer<ErrorRecorder>>;

/// It has no `Debug`, since its properties hold secrets.
#[derive(derive_more::Display)]
#[display("{service} at {brokers}")]
pub(super) struct Cluster {
    pub service: &'static str,
    brokers: String,
    properties: BTreeMap<String, String>,
    sign_in: Option<SignIn>,
}

impl Cluster {
    pub fn new(
        service: &'static str,
        settings: KafkaSettings,
        table: &Settings,
    ) -> Result<Self, SettingError> {
        let brokers = broker_list(&settings.brokers).map_err(|error| error.at("brokers"))?;
        let mut properties = security(&settings, table)?;
        for (key, value) in &settings.options {
            let located = |error: SettingError| error.at(key).at("options");
            let name = check_option(key, value.expose()).map_err(located)?;
            if properties.insert(name.to_owned(), value.expose().to_owned()).is_some() {
                let twice = SettingError::new(format!("`{name}` is set already"));
                return Err(located(twice.help("remove it here, or from `tls`, `sasl` or `auth`")));
            }
        }
        let broker = brokers.split(',').next().unwrap_or_default();
        let audience = match broker.rsplit_once(':') {
            Some((host, _)) if service == eventhubs::SERVICE || host.contains(".servicebus.") => {
                Audience::EventHubs { host }
            }
            _ => Audience::Kafka { broker },
        };
        let sign_in = settings.auth.map(|auth| {
            let tokens = auth.tokens(audience, table)?;
            Ok::<_, SettingError>(SignIn { tokens, extensions: auth.extensions })
        });
        Ok(Self { service, sign_in: sign_in.transpose()?, brokers, properties })
    }

    pub fn tokens(&self) -> Option<&Tokens> {
        self.sign_in.as_ref().map(|it| &it.tokens)
    }

    /// Fails while there is no valid token, which the brokers may not notice on a live connection.
    pub fn check_token(&self) -> Result<(), Fault> {
        self.tokens().and_then(Tokens::outage).map_or(Ok(()), Err)
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.properties.get(name).map(String::as_str)
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.property(name)?.trim().parse().ok()
    }

    /// Our defaults, under the user's options.
    pub fn config(&self, defaults: &[(&str, &dyn fmt::Display)]) -> ClientConfig {
        // Unless this comes first, OpenSSL frees its state at exit, under librdkafka's threads.
        openssl_sys::init();
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &self.brokers)
            .set("client.id", "forebay")
            .set("allow.auto.create.topics", "false")
            // The engine starts over by itself. When librdkafka does, a transactional producer
            // loses its coordinator for good.
            .set("metadata.recovery.strategy", "none")
            .set("socket.keepalive.enable", "true")
            .set("topic.metadata.propagation.max.ms", "5000")
            .set_log_level(RDKafkaLogLevel::Debug);
        for (name, value) in defaults {
            config.set(*name, value.to_string());
        }
        config.extend(self.properties.clone());
        config
    }

    /// A client for metadata, offsets and peeks. It joins no group and commits nothing.
    pub fn query_client(&self, group: Option<&str>) -> Result<QueryClient, Fault> {
        let mut config = self.config(&[("fetch.wait.max.ms", &100)]);
        config
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true")
            .set("auto.offset.reset", "earliest")
            .remove("group.instance.id");
        if let Some(group) = group {
            config.set("group.id", group).set("isolation.level", "read_committed");
        }
        self.client(&config, ErrorRecorder::default())
    }

    /// A client that sees a partition's true end, past any open transaction.
    pub fn read_uncommitted_client(&self) -> Result<QueryClient, Fault> {
        let mut config = self.config(&[]);
        config.set("isolation.level", "read_uncommitted").remove("group.instance.id");
        self.client(&config, ErrorRecorder::default())
    }

    /// Makes a client, and waits for its token if it needs one.
    pub fn client<C: ClientContext, T: FromClientConfigAndContext<C> + OwnsClient>(
        &self,
        config: &ClientConfig,
        context: C,
    ) -> Result<WithTokenSlot<T>, Fault> {
        let client = config.create_with_context(context).map_err(|it| self.creation_fault(&it))?;
        let (client, slot) = WithTokenSlot::new(client);
        self.sign_in.as_ref().map_or(Ok(()), |it| it.start(slot))?;
        Ok(client)
    }

    fn creation_fault(&self, error: &KafkaError) -> Fault {
        let reason = match error {
            KafkaError::ClientConfig(_, reason, ..) | KafkaError::ClientCreation(reason) => reason,
            _ => "a setting holds a NUL character",
        };
        Fault::halt(format!("cannot set up the client for {self}: {reason}; check its `options`"))
    }

    /// The names of the topics, without the internal ones.
    pub fn topics(&self) -> Result<Vec<String>, Fault> {
        let client = self.query_client(None)?;
        let metadata =
            self.connect(client.client(), client.context(), None, || poll_events(&client))?;
        let names = metadata.topics().iter().map(|topic| topic.name().to_owned());
        Ok(names.filter(|name| !name.starts_with("__")).collect())
    }

    /// librdkafka keeps trying until its time is up, whatever went wrong. So this asks with
    /// a growing timeout, and between tries checks the errors that `poll_events` has recorded.
    fn connect<C: ClientContext>(
        &self,
        client: &Client<C>,
        error_recorder: &ErrorRecorder,
        topic: Option<&str>,
        poll_events: impl Fn(),
    ) -> Result<Metadata, Fault> {
        let mut wait = Duration::from_millis(250);
        loop {
            let error = match client.fetch_metadata(topic, wait) {
                Ok(metadata) => {
                    error_recorder.forget();
                    return Ok(metadata);
                }
                Err(error) => error,
            };
            poll_events();
            wait *= 2;
            if error_recorder.saw_every_broker_fail() || wait > REQUEST_TIMEOUT / 2 {
                return Err(error_recorder.explain_connect(self, &error));
            }
        }
    }
}

/// Lets a consumer that reads nothing yet pass its errors to its context.
pub(super) fn poll_events<C: rdkafka::consumer::ConsumerContext>(consumer: &BaseConsumer<C>) {
    while consumer.poll(Duration::from_millis(5)).is_some() {}
}

#[derive(Clone, derive_more::Display)]
#[display("topic `{name}` on {cluster}")]
pub(super) struct Topic {
    pub cluster: Arc<Cluster>,
    pub name: String,
}

impl Topic {
    pub fn new(cluster: &Arc<Cluster>, name: &str) -> Result<Self, SettingError> {
        // This also keeps out a leading `^`, which librdkafka would read as a pattern.
        let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if matches!(name, "" | "." | "..") || name.len() > 249 || !name.bytes().all(legal) {
            return Err(SettingError::new(format!("{name:?} cannot be a topic's name"))
                .help("use up to 249 letters, digits, dots, hyphens and underscores"));
        }
        Ok(Self { cluster: Arc::clone(cluster), name: name.to_owned() })
    }

    /// Connects, and gives the numbers of the topic's partitions.
    pub fn connect<C: ClientContext>(
        &self,
        client: &Client<C>,
        error_recorder: &ErrorRecorder,
        poll_events: impl Fn(),
    ) -> Result<Vec<i32>, Fault> {
        let metadata =
            self.cluster.connect(client, error_recorder, Some(&self.name), poll_events)?;
        let Some(topic) = metadata.topics().first() else {
            return Err(Fault::retry(format!("the brokers said nothing of {self}")));
        };
        match topic.error() {
            Some(error) => Err(faults::of_code(self, error.into(), "")),
            None => Ok(topic.partitions().iter().map(|partition| partition.id()).collect()),
        }
    }

    /// A query client that has connected, and the numbers of the topic's partitions.
    pub fn query(&self, group: Option<&str>) -> Result<(QueryClient, Vec<i32>), Fault> {
        let client = self.cluster.query_client(group)?;
        let partitions =
            self.connect(client.client(), client.context(), || poll_events(&client))?;
        Ok((client, partitions))
    }

    /// Changes when the topic is deleted and made again. It is all zeros where the brokers have none.
    pub fn id<C: ClientContext>(&self, client: &Client<C>) -> Result<String, Fault> {
        let described = native::describe(client, &self.name, &[], REQUEST_TIMEOUT);
        Ok(described.map_err(|code| faults::of_code(self, code, ""))?.id)
    }

    /// Checks that the topic exists and that the brokers' rules allow each `access` to it.
    pub fn test(&self, access: &[Access]) -> Result<(), Fault> {
        let (client, _) = self.query(None)?;
        let described = native::describe(client.client(), &self.name, access, REQUEST_TIMEOUT);
        let denied = described.map_err(|code| faults::of_code(self, code, ""))?.denied;
        denied.first().map_or(Ok(()), |access| {
            Err(Fault::halt(format!("{self} does not allow {access:?} to this user; grant it"))
                .because(Cause::Permissions))
        })
    }
}

/// The list is not quoted in an error, since a URL given by mistake may hold a password.
fn broker_list(text: &str) -> Result<String, SettingError> {
    let brokers: Vec<&str> = text.split(',').map(str::trim).collect();
    let well_formed = |broker: &&str| {
        let legal = |c: char| c.is_alphanumeric() || ".-_:[]%".contains(c);
        broker.rsplit_once(':').is_some_and(|(host, port)| {
            !host.is_empty() && host.chars().all(legal) && port.parse::<u16>().is_ok()
        })
    };
    match brokers.iter().position(|broker| !well_formed(broker)) {
        None => Ok(brokers.join(",")),
        Some(at) => Err(SettingError::new(format!("broker {} is not `host:port`", at + 1))
            .help("write them like \"kafka-1:9092,kafka-2:9092\"")),
    }
}

fn security(
    settings: &KafkaSettings,
    table: &Settings,
) -> Result<BTreeMap<String, String>, SettingError> {
    let mut properties = BTreeMap::new();
    let mut set = |name: &str, value: &str| properties.insert(name.to_owned(), value.to_owned());
    let has_tls = settings.tls.is_some() || settings.auth.iter().any(AuthSettings::is_cloud);
    match (has_tls, settings.sasl.is_some() || settings.auth.is_some()) {
        (false, false) => None,
        (true, false) => set("security.protocol", "ssl"),
        (false, true) => set("security.protocol", "sasl_plaintext"),
        (true, true) => set("security.protocol", "sasl_ssl"),
    };
    if settings.auth.is_some() {
        if settings.sasl.is_some() {
            return Err(AuthSettings::conflict("`sasl`"));
        }
        set("sasl.mechanism", "OAUTHBEARER");
    }
    if let Some(tls) = &settings.tls {
        let tls = tls.resolved(table);
        // OpenSSL reads the files itself; this gives the errors that other connections give.
        tls.client_config()?;
        let files = [("ca", tls.ca_file), ("certificate", tls.cert_file), ("key", tls.key_file)];
        for (kind, path) in files.into_iter().filter_map(|(kind, path)| Some((kind, path?))) {
            set(&format!("ssl.{kind}.location"), &path.to_string_lossy());
        }
    }
    if let Some(sasl) = &settings.sasl {
        let mechanism = match sasl.mechanism {
            Mechanism::Plain => "PLAIN",
            Mechanism::ScramSha256 => "SCRAM-SHA-256",
            Mechanism::ScramSha512 => "SCRAM-SHA-512",
        };
        set("sasl.mechanism", mechanism);
        set("sasl.username", &sasl.username);
        set("sasl.password", sasl.password.expose());
    }
    Ok(properties)
}

/// Gives the property's usual name.
fn check_option<'a>(key: &'a str, value: &str) -> Result<&'a str, SettingError> {
    let known = |name: &str| match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => Ok(()),
        Err(KafkaError::ClientConfig(_, reason, ..)) => Err(SettingError::new(reason)
            .help("`options` takes librdkafka's properties, which differ from the Java client's")),
        Err(_) => Err(SettingError::new("this holds a NUL character")),
    };
    // librdkafka takes a topic's properties with and without this prefix.
    let name = key.strip_prefix("topic.").filter(|name| known(name).is_ok()).unwrap_or(key);
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, usual)| usual);
    match GUARDED.iter().find(|(guarded, ..)| *guarded == name) {
        Some((_, [], why)) => Err(SettingError::new(format!("`{key}` cannot be set")).help(*why)),
        Some((_, allowed, why)) if !allowed.contains(&value) => {
            let allowed = allowed.join("` or `");
            Err(SettingError::new(format!("`{key}` can only be `{allowed}`")).help(*why))
        }
        _ => known(key).map(|()| name),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn cluster(table: Value) -> Result<Cluster, String> {
        let table = Settings::from_json(table);
        Cluster::new("Kafka", table.parse().unwrap(), &table).map_err(|error| error.to_string())
    }

    fn with_option(name: &str, value: &str) -> Result<Cluster, String> {
        cluster(json!({"brokers": "a:1", "options": {name: value}}))
    }

    #[test]
    fn options_that_break_a_guarantee_are_refused_under_every_name() {
        for name in ["acks", "request.required.acks", "topic.acks", "topic.request.required.acks"] {
            let error = with_option(name, "1").err().unwrap();
            assert!(error.starts_with(&format!("options.{name}: `{name}` can only be `all`")));
            assert!(with_option(name, "all").is_ok());
        }
        assert!(with_option("enable.auto.offset.store", "true").err().unwrap().contains("on disk"));
    }

    #[test]
    fn an_option_that_the_client_does_not_know_is_named_without_its_value() {
        let error = with_option("sasl.pasword", "hunter2").err().unwrap();
        assert!(error.starts_with("options.sasl.pasword: No such configuration"), "{error}");
        assert!(!error.contains("hunter2"));
    }

    #[test]
    fn an_option_replaces_a_default_under_either_name() {
        let cluster = with_option("delivery.timeout.ms", "7").unwrap();
        let config = cluster.config(&[("message.timeout.ms", &1)]);
        assert_eq!(config.get("message.timeout.ms"), Some("7"));
        assert!(with_option("topic.metadata.refresh.interval.ms", "1000").is_ok());
    }

    #[test]
    fn an_option_cannot_turn_off_what_sasl_turned_on() {
        let sasl = json!({"mechanism": "PLAIN", "username": "u", "password": "p"});
        let options = json!({"security.protocol": "plaintext"});
        let error = cluster(json!({"brokers": "a:1", "sasl": sasl, "options": options})).err();
        assert!(error.unwrap().contains("`security.protocol` is set already"));
    }

    #[test]
    fn a_malformed_broker_list_is_refused_and_not_quoted() {
        assert_eq!(broker_list("a:1, [::1]:2").unwrap(), "a:1,[::1]:2");
        for list in ["", "a", "a:1,", "a:port", "kafka://user:hunter2@a:1"] {
            assert!(!broker_list(list).unwrap_err().to_string().contains("hunter2"));
        }
    }

    #[test]
    fn a_pattern_is_not_a_topic() {
        let cluster = Arc::new(cluster(json!({"brokers": "a:1"})).unwrap());
        assert!(Topic::new(&cluster, "^orders.*").is_err());
        assert!(Topic::new(&cluster, "orders.v1").is_ok());
    }
}
