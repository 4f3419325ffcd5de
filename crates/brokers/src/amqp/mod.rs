//! AMQP 1.0, and the two services that are reached through it: Solace and Azure Service Bus.
//!
//! - Each receiver and publishing link has a connection of its own, with one session. Nothing
//!   here reconnects or resumes, so a delivery id can only reach the session that issued it.
//! - The frames are `fe2o3-amqp-types`', but its client is not used. That one drops the bytes of a
//!   message that it cannot decode, does not say that a settlement was refused, and cannot bound
//!   what it buffers in bytes.

mod destination;
mod expiry;
mod faults;
mod frames;
pub(crate) mod fuzz;
mod limits;
mod login;
mod message;
mod receiver;
mod sender;
mod servicebus;
mod session;
mod settings;
mod source;
mod state;
mod streams;
mod values;

use std::sync::Arc;

use async_trait::async_trait;
use destination::AmqpDestination;
use forebay_core::connector::{BrokerConnector, Credentials, Endpoint, Prefix, Role};
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Connection, Destination, Fault, Made, Source};
use schemars::JsonSchema;
pub(crate) use servicebus::SERVICE_BUS;
use session::Session;
use settings::{AmqpSettings, Broker, Flavour, Node, NodeOptions, options_without_gaps};
use source::AmqpSource;

const NODE: Endpoint = Endpoint::new::<NodeOptions>("Address");

pub(crate) const AMQP: BrokerConnector = BrokerConnector {
    kind: "amqp",
    title: "AMQP 1.0",
    prefix: Prefix::Connection(AmqpSettings::json_schema, Credentials::Own),
    role: Role::Broker,
    source: Some(NODE),
    target: Some(Endpoint { options: options_without_gaps, ..NODE }),
    connect: |settings| Ok(Arc::new(Amqp(Broker::from_url(Flavour::Plain, settings)?.into()))),
};

pub(crate) const SOLACE: BrokerConnector = BrokerConnector {
    kind: "solace",
    title: "Solace",
    source: AMQP.target,
    connect: |settings| Ok(Arc::new(Amqp(Broker::from_url(Flavour::Solace, settings)?.into()))),
    ..AMQP
};

struct Amqp(Arc<Broker>);

#[async_trait]
impl Connection for Amqp {
    fn source(&self, name: &str, options: &Settings) -> Made<dyn Source> {
        Ok(Arc::new(AmqpSource::new(Node::new(&self.0, name, options)?)))
    }

    fn destination(&self, name: &str, options: &Settings) -> Made<dyn Destination> {
        let node = Node::new(&self.0, name, options)?;
        let keys = [("on_gap", node.on_gap), ("on_hidden_offsets", node.on_hidden_offsets)];
        if let Some((key, _)) = keys.into_iter().find(|(_, value)| value.is_some()) {
            return Err(SettingError::new("only a source has gaps").help("remove it").at(key));
        }
        Ok(Arc::new(AmqpDestination::new(node)))
    }

    async fn test(&self) -> Result<(), Fault> {
        Session::open(&self.0, "").await?.close().await;
        Ok(())
    }
}
