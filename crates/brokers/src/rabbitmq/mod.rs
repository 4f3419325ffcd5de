//! RabbitMQ over AMQP 0-9-1.
//!
//! - No queue or exchange is ever declared, except passively.
//! - Each receiver and link has a connection of its own, which dies with it. Nothing here
//!   reconnects, so a delivery tag can only reach the channel that issued it.

mod channel;
mod delivery;
mod destination;
pub(crate) mod fuzz;
mod lag;
mod message;
mod queue;
mod session;
mod settings;
mod socket;
mod source;
mod stream;

use std::sync::Arc;

use async_trait::async_trait;
use destination::RabbitMqDestination;
use forebay_core::connector::{BrokerConnector, Credentials, Endpoint, Prefix, Role};
use forebay_core::settings::Settings;
use forebay_core::{Connection, Destination, Fault, Made, Source};
use schemars::JsonSchema;
use session::Session;
use settings::{Broker, RabbitMqSettings};
use source::RabbitMqSource;

pub(crate) const RABBITMQ: BrokerConnector = BrokerConnector {
    kind: "rabbitmq",
    title: "RabbitMQ",
    prefix: Prefix::Connection(RabbitMqSettings::json_schema, Credentials::Own),
    role: Role::Broker,
    source: Some(Endpoint::new::<source::Options>("Queue")),
    target: Some(Endpoint::new::<destination::Options>("Queue")),
    connect: |settings| Ok(Arc::new(RabbitMq(Arc::new(Broker::new(settings)?)))),
};

struct RabbitMq(Arc<Broker>);

#[async_trait]
impl Connection for RabbitMq {
    fn source(&self, name: &str, options: &Settings) -> Made<dyn Source> {
        Ok(Arc::new(RabbitMqSource::new(self.0.clone(), name, options)?))
    }

    fn destination(&self, name: &str, options: &Settings) -> Made<dyn Destination> {
        Ok(Arc::new(RabbitMqDestination::new(self.0.clone(), name, options)?))
    }

    async fn test(&self) -> Result<(), Fault> {
        Session::open(&self.0, "test", Arc::default()).await?.close().await;
        Ok(())
    }
}
