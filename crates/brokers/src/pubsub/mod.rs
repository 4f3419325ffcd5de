//! Google Pub/Sub over gRPC.
//!
//! The calls are made directly, because Google's client has an unbounded publishing queue, no way
//! to trust a private authority, and no bound on a silent stream. Its credentials are Google's.

mod client;
mod destination;
mod leases;
mod message;
mod proto;
mod schemas;
mod settings;
mod source;
mod subscription;

use std::sync::Arc;

use async_trait::async_trait;
use client::Client;
use destination::PubSubDestination;
use forebay_core::connector::{
    BrokerConnector, Credentials, Endpoint, NoOptions, Prefix, Role, leaks_machine_credentials,
};
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Connection, Destination, Fault, Listing, Made, SchemaRevisions, Source};
use schemars::JsonSchema;
use settings::{Project, PubSubSettings};
use source::PubSubSource;

pub(crate) const PUB_SUB: BrokerConnector = BrokerConnector {
    kind: "pubsub",
    title: "Google Pub/Sub",
    prefix: Prefix::Connection(PubSubSettings::json_schema, Credentials::Machine(check_endpoint)),
    role: Role::Broker,
    source: Some(Endpoint::new::<source::Options>("Subscription")),
    target: Some(Endpoint::new::<NoOptions>("Topic")),
    connect: connection,
};

/// An emulator is reached by `http://`, and gets no credentials.
fn check_endpoint(table: &serde_json::Value) -> Result<(), SettingError> {
    let Some(endpoint) = table.get("endpoint") else { return Ok(()) };
    let endpoint = endpoint.as_str().unwrap_or("");
    let host = endpoint.strip_prefix("https://").unwrap_or("");
    let host = host.trim_end_matches('/').trim_end_matches(":443");
    let is_name = host.chars().all(|it| it.is_ascii_alphanumeric() || ".-".contains(it));
    if endpoint.starts_with("http://") || is_name && host.ends_with(".googleapis.com") {
        return Ok(());
    }
    Err(leaks_machine_credentials("name a host under googleapis.com, or an emulator by http://"))
}

fn connection(settings: &Settings) -> Made<dyn Connection> {
    let emulator_host = std::env::var("PUBSUB_EMULATOR_HOST").ok().filter(|host| !host.is_empty());
    Ok(Arc::new(PubSub(Arc::new(Project::new(settings, emulator_host.as_deref())?))))
}

struct PubSub(Arc<Project>);

#[async_trait]
impl Connection for PubSub {
    fn source(&self, name: &str, options: &Settings) -> Made<dyn Source> {
        Ok(Arc::new(PubSubSource::new(self.0.clone(), name, options)?))
    }

    fn destination(&self, name: &str, options: &Settings) -> Made<dyn Destination> {
        options.require_empty()?;
        let topic = self.0.resource("topics", name)?;
        Ok(Arc::new(PubSubDestination { project: self.0.clone(), topic }))
    }

    fn schema_revisions(&self) -> Option<Arc<dyn SchemaRevisions>> {
        Some(Arc::new(schemas::Schemas(self.0.clone())))
    }

    async fn test(&self) -> Result<(), Fault> {
        let project = format!("projects/{}", self.0.id);
        let client = Client::connect(&self.0, "project", &project).await?;
        let request = proto::ListTopicsRequest { project, page_size: 1, ..Default::default() };
        client.if_allowed::<()>(proto::LIST_TOPICS, request).await.map(drop)
    }

    async fn list(&self) -> Result<Option<Listing>, Fault> {
        let project = format!("projects/{}", self.0.id);
        let client = Client::connect(&self.0, "project", &project).await?;
        // Only the first page, and none if the account may not list them.
        let (page_size, page_token) = (1000, String::new());
        let request = proto::ListTopicsRequest { project, page_size, page_token };
        let topics = client.if_allowed(proto::LIST_TOPICS, request.clone()).await?;
        let proto::ListTopicsResponse { topics, .. } = topics.unwrap_or_default();
        let proto::ListTopicsRequest { project, page_size, page_token } = request;
        let request = proto::ListSubscriptionsRequest { project, page_size, page_token };
        let found = client.if_allowed(proto::LIST_SUBSCRIPTIONS, request).await?;
        let proto::ListSubscriptionsResponse { subscriptions, .. } = found.unwrap_or_default();
        let short = |name: &str| name.rsplit('/').next().unwrap_or(name).to_owned();
        let sources = subscriptions.iter().map(|it| short(&it.name)).collect();
        Ok(Some(Listing { sources, targets: topics.iter().map(|it| short(&it.name)).collect() }))
    }
}
