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
use forebay_core::{Connection, Destination, Fault, Listing, Made, Source};
use schemars::JsonSchema;
use serde_json::Value;
use session::Session;
use settings::{Broker, RabbitMqSettings};
use source::RabbitMqSource;

use crate::listing;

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

    async fn list(&self) -> Result<Option<Listing>, Fault> {
        let Broker { uri, peer, management_url, tokens, .. } = &*self.0;
        // Beside a port that was moved, the usual one may be another server's.
        let usual = || {
            let (scheme, port) = match (peer.tls.is_some(), uri.authority.port) {
                (false, 5672) => ("http", 15672),
                (true, 5671) => ("https", 15671),
                _ => return None,
            };
            format!("{scheme}://{}:{port}", uri.authority.host).parse().ok()
        };
        let Some(mut url) = management_url.clone().or_else(usual) else { return Ok(None) };
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(["api", "queues", &uri.vhost]);
        }
        url.set_query(Some("columns=name&disable_stats=true"));
        let (login, mut token) = (&uri.authority.userinfo, None);
        if let Some(tokens) = tokens {
            token = Some(tokens.get().await?);
        }
        let body = listing::get(peer, url, |request| match token {
            Some(token) => request.headers(token.headers),
            None => request.basic_auth(&login.username, Some(&login.password)),
        });
        let queues: Vec<Value> = serde_json::from_slice(&body.await?).unwrap_or_default();
        let names = queues.iter().filter_map(|queue| Some(queue["name"].as_str()?.to_owned()));
        Ok(Some(Listing::of_both(names.collect())))
    }
}
