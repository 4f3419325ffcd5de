//! Azure Service Bus: tokens through CBS, peek-lock with renewal, sessions and true peek.

mod completions;
mod entities;
mod locks;
mod requests;
mod sessions;
mod source;
mod tokens;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_auth::AuthSettings;
use forebay_core::access::{Access, Entries, plain_keys};
use forebay_core::connector::{BrokerConnector, Credentials, Endpoint, NoOptions, Prefix, Role};
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::{Cause, Connection, Destination, Fault, FaultKind, Listing, Made, Source};
use schemars::JsonSchema;
use serde::Deserialize;
use source::ServiceBusSource;
pub(super) use tokens::Tokens;

use super::destination::AmqpDestination;
use super::session::Session;
use super::settings::{Broker, Flavour, Node, PORT, TLS_PORT, span};
use crate::listing;
use crate::namespace::Namespace;

pub(crate) const SERVICE_BUS: BrokerConnector = BrokerConnector {
    kind: "servicebus",
    title: "Azure Service Bus",
    prefix: Prefix::Connection(ServiceBusSettings::json_schema, Credentials::Own),
    role: Role::Broker,
    source: Some(Endpoint::new::<SourceOptions>("Queue or subscription")),
    target: Some(Endpoint::new::<NoOptions>("Queue or topic")),
    connect: connection,
};

const OPTIONS: Entries = Entries(&[
    (Access::Plain, "connection_timeout container_id token_lifetime"),
    (Access::Url, "management_url"),
]);

/// A Service Bus namespace.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ServiceBusSettings {
    /// As the Azure portal shows it, for the namespace or for one queue or topic.
    #[schemars(transform = Access::SecretHost)]
    connection_string: Option<Secret>,
    /// The namespace's name or host. It goes with `auth`, in the place of `connection_string`.
    #[schemars(transform = Access::Host)]
    namespace: Option<String>,
    /// Signs in through Entra ID.
    auth: Option<AuthSettings>,
    /// A private authority, where a proxy inspects TLS.
    tls: Option<TlsSettings>,
    /// `connection_timeout`, `container_id`, `management_url` and `token_lifetime`.
    #[serde(default)]
    #[schemars(transform = &OPTIONS)]
    options: BTreeMap<String, String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
struct SourceOptions {
    /// Whether the queue or subscription requires sessions.
    #[serde(default)]
    sessions: bool,
}

fn connection(settings: &Settings) -> Made<dyn Connection> {
    let table: ServiceBusSettings = settings.parse()?;
    let namespace =
        Namespace::new(table.connection_string.as_ref(), table.namespace.as_deref(), table.auth)?;
    namespace.check_tls(table.tls.is_some())?;
    let Namespace { host, port, credential, entity_path, is_emulator } = namespace;
    let default_port = if is_emulator { PORT } else { TLS_PORT };
    let mut broker = Broker::new(Flavour::ServiceBus, &host, port.unwrap_or(default_port));
    if !is_emulator {
        broker.peer.tls = Some(table.tls.unwrap_or_default().checked(settings)?);
    }
    let authority = port.map_or_else(|| host.clone(), |port| format!("{host}:{port}"));
    let mut tokens = Tokens::new(&authority, credential, settings)?;
    let mut management_url = format!("https://{host}").parse().ok().filter(|_| !is_emulator);
    for (name, value) in &table.options {
        let set = match name.as_str() {
            "token_lifetime" => span(value).map(|lifetime| tokens.lifetime = lifetime),
            "management_url" => listing::parse_url(value).map(|url| management_url = Some(url)),
            "connection_timeout" | "container_id" => broker.set_option(name, value),
            _ => Err(OPTIONS.unknown(name)),
        };
        set.map_err(|error| error.at(name).at("options"))?;
    }
    broker.tokens = Some(tokens);
    Ok(Arc::new(ServiceBus { broker: Arc::new(broker), entity_path, management_url }))
}

struct ServiceBus {
    broker: Arc<Broker>,
    entity_path: Option<String>,
    management_url: Option<url::Url>,
}

impl ServiceBus {
    fn node(&self, name: &str) -> Result<Node, SettingError> {
        // Service Bus ignores case in names.
        let path = format!("{name}/").to_lowercase();
        if let Some(entity) = &self.entity_path
            && !path.starts_with(&format!("{entity}/").to_lowercase())
        {
            let error =
                SettingError::new("the connection string's `EntityPath` names another entity");
            return Err(error.help("correct the address, or use the namespace's connection string"));
        }
        Node::new(&self.broker, name, &Settings::default())
    }
}

#[async_trait]
impl Connection for ServiceBus {
    fn source(&self, name: &str, options: &Settings) -> Made<dyn Source> {
        let SourceOptions { sessions: has_sessions } = options.parse()?;
        let node = self.node(name)?;
        Ok(Arc::new(ServiceBusSource { node, has_sessions, lost: Default::default() }))
    }

    fn destination(&self, name: &str, options: &Settings) -> Made<dyn Destination> {
        options.require_empty()?;
        if name.to_lowercase().contains("/subscriptions/") {
            let error = SettingError::new("a subscription cannot be sent to");
            return Err(error.help("name its topic"));
        }
        Ok(Arc::new(AmqpDestination::new(self.node(name)?)))
    }

    async fn list(&self) -> Result<Option<Listing>, Fault> {
        match (&self.entity_path, &self.broker.tokens, &self.management_url) {
            (None, Some(tokens), Some(url)) => {
                entities::list(&self.broker, tokens, url).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    async fn test(&self) -> Result<(), Fault> {
        match Session::open(&self.broker, self.entity_path.as_deref().unwrap_or("")).await {
            Ok(session) => session.close().await,
            // The namespace answered that its root is no entity.
            Err(Fault { cause: Some(Cause::Name), kind: FaultKind::Halt, .. })
                if self.entity_path.is_none() => {}
            Err(fault) => return Err(fault),
        }
        Ok(())
    }
}
