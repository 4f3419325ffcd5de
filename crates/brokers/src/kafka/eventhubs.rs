//! Azure Event Hubs through its Kafka endpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_auth::AuthSettings;
use forebay_core::access::Access;
use forebay_core::connector::{BrokerConnector, Credentials, Endpoint, Prefix, Role};
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::{Connection, Made};
use schemars::JsonSchema;
use serde::Deserialize;

use super::cluster::Cluster;
use super::destination::TargetOptions;
use super::source::SourceOptions;
use super::{KafkaConnection, KafkaSettings, Mechanism, PROPERTIES, Sasl};
use crate::namespace::{Credential, Namespace, USE_ENTRA};

pub(crate) const EVENT_HUBS: BrokerConnector = BrokerConnector {
    kind: "eventhubs",
    title: "Azure Event Hubs",
    prefix: Prefix::Connection(EventHubsSettings::json_schema, Credentials::Own),
    role: Role::Broker,
    source: Some(Endpoint::new::<SourceOptions>("Event hub")),
    target: Some(Endpoint::new::<TargetOptions>("Event hub")),
    connect: connection,
};

pub(super) const SERVICE: &str = "Event Hubs";
const KAFKA_PORT: u16 = 9093;
const EMULATOR_PORT: u16 = 9092;

/// What Microsoft recommends for librdkafka. Azure drops a connection that is idle for 240 s, and
/// one that sends a request of more than 1,046,528 bytes. It throttles a partition's offset commits
/// at four a second.
const RECOMMENDED: [(&str, &str); 8] = [
    ("auto.commit.interval.ms", "1000"),
    ("enable.idempotence", "false"),
    ("heartbeat.interval.ms", "3000"),
    ("message.max.bytes", "1000000"),
    ("metadata.max.age.ms", "180000"),
    ("request.timeout.ms", "60000"),
    ("session.timeout.ms", "30000"),
    ("topic.metadata.refresh.interval.ms", "60000"),
];

/// An Event Hubs namespace, of the Standard tier or above.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EventHubsSettings {
    /// As the Azure portal shows it, for the namespace or for one hub.
    #[schemars(transform = Access::SecretHost)]
    connection_string: Option<Secret>,
    /// The namespace's name or host. It goes with `auth`, in the place of `connection_string`.
    #[schemars(transform = Access::Host)]
    namespace: Option<String>,
    /// Signs in through Entra ID.
    auth: Option<AuthSettings>,
    tls: Option<TlsSettings>,
    /// librdkafka's properties.
    #[serde(default)]
    #[schemars(transform = &PROPERTIES)]
    options: BTreeMap<String, Secret>,
}

fn connection(settings: &Settings) -> Made<dyn Connection> {
    let EventHubsSettings { connection_string, namespace, auth, tls, mut options } =
        settings.parse()?;
    let namespace = Namespace::new(connection_string.as_ref(), namespace.as_deref(), auth)?;
    namespace.check_tls(tls.is_some())?;
    let (brokers, tls) =
        (broker(&namespace), (!namespace.is_emulator).then(|| tls.unwrap_or_default()));
    let auth = match namespace.credential {
        Credential::Key { .. } => None,
        Credential::Entra(auth) => Some(*auth),
        Credential::Signature(_) => {
            return Err(SettingError::new("the Kafka endpoint takes no `SharedAccessSignature`")
                .help(format!("use a string with a `SharedAccessKey`, or {USE_ENTRA}"))
                .at("connection_string"));
        }
    };
    for (name, value) in RECOMMENDED {
        options.entry(name.to_owned()).or_insert_with(|| Secret::new(value));
    }
    let sasl = connection_string.map(|text| Sasl {
        mechanism: Mechanism::Plain,
        username: "$ConnectionString".into(),
        password: Secret::new(text.expose().trim()),
    });
    let kafka = KafkaSettings { brokers, tls, sasl, auth, options };
    let cluster = Arc::new(Cluster::new(SERVICE, kafka, settings)?);
    // Only the Premium and Dedicated tiers have transactions.
    let only_topic = namespace.entity_path;
    Ok(Arc::new(KafkaConnection { cluster, transactions: false, only_topic }))
}

/// The Kafka endpoint's `host:port`.
fn broker(namespace: &Namespace) -> String {
    let usual_port = if namespace.is_emulator { EMULATOR_PORT } else { KAFKA_PORT };
    format!("{}:{}", namespace.host, namespace.port.unwrap_or(usual_port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kafka_endpoint_is_the_namespace_on_its_own_port() {
        let text = "Endpoint=sb://acme.example/;SharedAccessKeyName=root;SharedAccessKey=hunter2=";
        for (rest, expected) in
            [("", "acme.example:9093"), (";UseDevelopmentEmulator=true", "acme.example:9092")]
        {
            let namespace = Namespace::new(Some(&Secret::new([text, rest].concat())), None, None);
            assert_eq!(broker(&namespace.unwrap()), expected);
        }
    }
}
