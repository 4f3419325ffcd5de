//! Apache Kafka, and Azure Event Hubs through its Kafka endpoint, on librdkafka.
//!
//! librdkafka's calls block, and so does dropping one of its clients. Both happen on threads of
//! their own, never on the runtime's.

mod cluster;
mod destination;
mod eventhubs;
mod faults;
mod group;
mod key_changes;
mod native;
mod producer;
mod progress;
mod record;
mod reread;
mod retention;
mod sign_in;
mod source;
mod start;
mod streams;
#[cfg(test)]
mod tests;
mod topics;
mod transaction;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use cluster::{Cluster, Topic};
use destination::{KafkaDestination, TargetOptions};
pub(crate) use eventhubs::EVENT_HUBS;
use forebay_auth::AuthSettings;
use forebay_core::access::{Access, Entries};
use forebay_core::connector::{BrokerConnector, Credentials, Endpoint, Prefix, Role};
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::{Connection, Destination, Fault, Listing, Made, Source};
use producer::OutputTopic;
use schemars::JsonSchema;
use serde::Deserialize;

pub(crate) const KAFKA: BrokerConnector = BrokerConnector {
    kind: "kafka",
    title: "Kafka",
    prefix: Prefix::Connection(KafkaSettings::json_schema, Credentials::Own),
    role: Role::Broker,
    source: Some(Endpoint::new::<source::SourceOptions>("Topic")),
    target: Some(Endpoint::new::<TargetOptions>("Topic")),
    connect: connection,
};

/// Any other property may load a library or run a program, so only the file sets it.
const PROPERTIES: Entries = Entries(&[
    (
        Access::Plain,
        "acks auto.offset.reset batch.num.messages batch.size client.id client.rack \
         compression.codec compression.level compression.type connections.max.idle.ms \
         delivery.timeout.ms enable.idempotence fetch.max.bytes fetch.min.bytes fetch.wait.max.ms \
         group.instance.id group.protocol heartbeat.interval.ms isolation.level linger.ms \
         max.in.flight.requests.per.connection max.partition.fetch.bytes max.poll.interval.ms \
         message.max.bytes message.timeout.ms metadata.max.age.ms partition.assignment.strategy \
         partitioner queued.max.messages.kbytes request.timeout.ms retry.backoff.ms sasl.username \
         session.timeout.ms socket.keepalive.enable socket.timeout.ms \
         topic.metadata.refresh.interval.ms transaction.timeout.ms",
    ),
    (Access::Host, "security.protocol"),
    (Access::Secret, "sasl.password"),
    (Access::CredentialFile, "*.location"),
    (Access::Shown, "*.cmd *.max *.mechanism *.paths *.url"),
]);

/// A Kafka cluster.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct KafkaSettings {
    /// The brokers to ask first, as `host:port,host:port`.
    #[schemars(transform = Access::Host)]
    brokers: String,
    /// Turns TLS on. An empty table trusts the system's authorities.
    tls: Option<TlsSettings>,
    #[schemars(transform = Access::Host)]
    sasl: Option<Sasl>,
    /// Signs in with a token, in the place of `sasl`.
    auth: Option<AuthSettings>,
    /// librdkafka's properties.
    #[serde(default)]
    #[schemars(transform = &PROPERTIES)]
    options: BTreeMap<String, Secret>,
}

/// A user name and a password for the brokers.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Sasl {
    /// How the password is checked.
    #[schemars(transform = Access::Host)]
    mechanism: Mechanism,
    /// The user or API key.
    #[schemars(transform = Access::Plain)]
    username: String,
    /// The password or API secret.
    #[schemars(transform = Access::Secret)]
    password: Secret,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
enum Mechanism {
    #[serde(rename = "PLAIN")]
    Plain,
    #[serde(rename = "SCRAM-SHA-256")]
    ScramSha256,
    #[serde(rename = "SCRAM-SHA-512")]
    ScramSha512,
}

fn connection(settings: &Settings) -> Made<dyn Connection> {
    let cluster = Arc::new(Cluster::new("Kafka", settings.parse()?, settings)?);
    Ok(Arc::new(KafkaConnection { cluster, transactions: true, only_topic: None }))
}

struct KafkaConnection {
    cluster: Arc<Cluster>,
    /// Whether targets use transactions unless they say otherwise.
    transactions: bool,
    /// The hub that the connection string is for, if it is not for a whole namespace.
    only_topic: Option<String>,
}

impl KafkaConnection {
    fn topic(&self, name: &str) -> Result<Topic, SettingError> {
        match &self.only_topic {
            Some(hub) if !hub.eq_ignore_ascii_case(name) => {
                let other = format!("the connection string is for the hub `{hub}`, not `{name}`");
                Err(SettingError::new(other).help("use that hub's string, or the namespace's"))
            }
            _ => Topic::new(&self.cluster, name),
        }
    }
}

#[async_trait]
impl Connection for KafkaConnection {
    fn source(&self, name: &str, options: &Settings) -> Made<dyn Source> {
        source::source(self.topic(name)?, options)
    }

    fn destination(&self, name: &str, options: &Settings) -> Made<dyn Destination> {
        let output = OutputTopic::new(self.topic(name)?);
        let TargetOptions { transactions, transactional_id_prefix } = options.parse()?;
        let id_prefix = transactions
            .unwrap_or(self.transactions)
            .then(|| transactional_id_prefix.unwrap_or_else(|| "forebay-".to_owned()));
        Ok(Arc::new(KafkaDestination { output, id_prefix }))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.list().await.map(drop)
    }

    async fn list(&self) -> Result<Option<Listing>, Fault> {
        let cluster = Arc::clone(&self.cluster);
        Ok(Some(Listing::of_both(on_thread(move || cluster.topics()).await?)))
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Fault> {
    // Tokens are fetched on the runtime.
    let runtime = tokio::runtime::Handle::try_current();
    let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
        let _entered = runtime.as_ref().map(|it| it.enter());
        work();
    });
    thread.map(drop).map_err(|error| Fault::retry(format!("cannot start a thread: {error}")))
}

/// Unlike a runtime's blocking pool, a detached thread does not hold up the program's exit
/// while it waits for a silent broker.
async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, Fault> {
    let (done, result) = tokio::sync::oneshot::channel();
    spawn("kafka-call", move || drop(done.send(work())))?;
    result.await.unwrap_or_else(|_| Err(thread_ended()))
}

fn thread_ended() -> Fault {
    Fault::retry("the Kafka client's thread ended without an answer")
}
