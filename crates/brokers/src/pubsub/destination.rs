//! Publishing to a topic.
//!
//! The service takes one ordering key a request. That starts only when the key's previous request
//! has succeeded, so a failure leaves no gap in the key's order. Other requests run side by side,
//! on further connections when there are many keys.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::{
    Assurance, Confirmation, Destination, Fault, Limits, Link, Outgoing, Rejection, SendError,
};
use futures::FutureExt;
use futures::future::{OptionFuture, Shared};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tonic::{Code, Status};

use super::client::Client;
use super::message::{self, MAX_REQUEST_BYTES};
use super::proto::{self, PubsubMessage};
use super::settings::Project;
use crate::requests;

const MAX_MESSAGES_A_REQUEST: usize = 1000;
/// Google's front ends take 100 calls at once on a connection.
const REQUESTS_A_CONNECTION: usize = 64;
const MAX_CONNECTIONS: usize = 8;

pub(super) struct PubSubDestination {
    pub project: Arc<Project>,
    pub topic: String,
}

impl PubSubDestination {
    async fn connect(&self) -> Result<Client, Fault> {
        let client = Client::connect(&self.project, "topic", &self.topic).await?;
        let request = proto::GetTopicRequest { topic: self.topic.clone() };
        client.if_allowed::<()>(proto::GET_TOPIC, request).await?;
        Ok(client)
    }
}

#[async_trait]
impl Destination for PubSubDestination {
    fn limits(&self) -> Limits {
        message::limits()
    }

    /// Pub/Sub answers every request, so a direct link is a persistent one.
    async fn open(&self, _: Assurance) -> Result<Box<dyn Link>, Fault> {
        let clients = [self.connect().await?].into();
        Ok(Box::new(TopicLink { clients, requests: JoinSet::new(), last_of_key: HashMap::new() }))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.connect().await?.require("pubsub.topics.publish").await
    }
}

/// One result for each message of a request.
type Results = Arc<[Result<(), SendError>]>;
type Answer = Shared<oneshot::Receiver<Results>>;

struct TopicLink {
    /// They take turns.
    clients: VecDeque<Client>,
    requests: JoinSet<()>,
    /// Each key's newest request, until it has succeeded.
    last_of_key: HashMap<String, Answer>,
}

impl TopicLink {
    /// Waits until there is room for one more request.
    async fn next_client(&mut self) -> Client {
        while self.requests.try_join_next().is_some() {}
        if self.requests.len() >= self.clients.len() * REQUESTS_A_CONNECTION {
            let Client { project, resource, .. } = &self.clients[0];
            let wanted = self.clients.len() < MAX_CONNECTIONS;
            let further = wanted.then(|| Client::connect(project, "topic", resource));
            match OptionFuture::from(further).await {
                Some(Ok(client)) => self.clients.push_back(client),
                // If the service is down, the requests say so.
                _ => _ = self.requests.join_next().await,
            }
        }
        self.clients.rotate_right(1);
        self.clients[0].clone()
    }

    async fn start(&mut self, key: &str, messages: Vec<PubsubMessage>) -> Answer {
        let client = self.next_client().await;
        let (sender, answer) = oneshot::channel();
        let answer = answer.shared();
        let ordered = !key.is_empty();
        let previous =
            ordered.then(|| self.last_of_key.insert(key.to_owned(), answer.clone())).flatten();
        self.requests.spawn(async move {
            let earlier_fault = match previous {
                Some(previous) => first_fault(&previous.await),
                None => None,
            };
            let results = match earlier_fault {
                Some(fault) => vec![Err(SendError::Fault(fault)); messages.len()],
                None => publish(&client, &messages).await,
            };
            // Nobody may be waiting any more.
            let _ = sender.send(results.into());
        });
        answer
    }
}

#[async_trait]
impl Link for TopicLink {
    async fn send(&mut self, messages: &[Outgoing]) -> Result<Confirmation, Fault> {
        self.last_of_key
            .retain(|_, answer| answer.peek().is_none_or(|it| first_fault(it).is_some()));
        let mut by_key: indexmap::IndexMap<String, Vec<_>> = indexmap::IndexMap::new();
        for (index, outgoing) in messages.iter().enumerate() {
            let message = message::to_publish(&outgoing.message);
            by_key.entry(message.ordering_key.clone()).or_default().push((index, message));
        }
        let size_bytes =
            |(_, message): &(usize, _)| prost::encoding::message::encoded_len(2, message);
        let mut answers = Vec::new();
        for (key, of_key) in by_key {
            let parts =
                requests::split(of_key, MAX_MESSAGES_A_REQUEST, MAX_REQUEST_BYTES, size_bytes);
            for part in parts {
                let (indexes, request): (Vec<usize>, _) = part.into_iter().unzip();
                answers.push((indexes, self.start(&key, request).await));
            }
        }
        let mut results = vec![Err(SendError::Fault(link_closed())); messages.len()];
        Ok(Box::pin(async move {
            for (indexes, answer) in answers {
                let answer = answer.await.unwrap_or_default();
                for (index, result) in indexes.into_iter().zip(answer.iter()) {
                    results[index] = result.clone();
                }
            }
            results
        }))
    }

    async fn close(mut self: Box<Self>) {
        while self.requests.join_next().await.is_some() {}
    }
}

fn link_closed() -> Fault {
    Fault::retry("the link to Pub/Sub closed")
}

fn first_fault(answer: &Result<Results, oneshot::error::RecvError>) -> Option<Fault> {
    let Ok(results) = answer else { return Some(link_closed()) };
    SendError::first_fault(results.iter())
}

/// The same code reports a topic's name that Pub/Sub does not take, which no message can help.
fn blames_messages(status: &Status) -> bool {
    status.code() == Code::InvalidArgument && !status.message().contains("Invalid resource name")
}

/// One invalid message, such as one that breaks the topic's schema, fails its whole request. So a
/// refused request is halved until the message is found.
async fn publish(client: &Client, messages: &[PubsubMessage]) -> Vec<Result<(), SendError>> {
    let mut results = Vec::with_capacity(messages.len());
    let mut parts = vec![messages];
    while let Some(part) = parts.pop() {
        let request =
            proto::PublishRequest { topic: client.resource.to_string(), messages: part.to_vec() };
        match client.call(proto::PUBLISH, request).await {
            Ok(()) => results.resize(results.len() + part.len(), Ok(())),
            Err(status) if !blames_messages(&status) => {
                results.resize(messages.len(), Err(SendError::Fault(client.fault(&status))));
                break;
            }
            Err(status) if part.len() == 1 => {
                let reason = format!("{} refuses it: {}", client.resource, status.message());
                results.push(Err(SendError::Rejected(Rejection::new(reason))));
            }
            Err(_) => {
                let (first, second) = part.split_at(part.len() / 2);
                parts.extend([second, first]);
            }
        }
    }
    results
}
