//! A subscription as a source.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::units::Span;
use forebay_core::{
    Ack, Delivery, Durable, Fault, Incoming, Message, Probe, Receiver, Room, Source, SourceContext,
};
use serde::Deserialize;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::leases::Leases;
use super::proto;
use super::settings::Project;
use super::subscription::{MAX_ACK_DEADLINE, MIN_ACK_DEADLINE, Puller, Subscription, lease};

const PEEK_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    topic: Option<String>,
    ack_deadline: Option<Span>,
}

pub(super) struct PubSubSource {
    project: Arc<Project>,
    name: String,
    topic: Option<String>,
    ack_deadline: Option<Duration>,
}

impl PubSubSource {
    pub fn new(
        project: Arc<Project>,
        name: &str,
        options: &Settings,
    ) -> Result<Self, SettingError> {
        let options: Options = options.parse()?;
        let topic = options.topic.map(|topic| project.resource("topics", &topic)).transpose();
        let ack_deadline = options.ack_deadline.map(|span| span.0);
        let allowed = MIN_ACK_DEADLINE..=MAX_ACK_DEADLINE;
        if ack_deadline.is_some_and(|span| !allowed.contains(&span) || span.subsec_nanos() > 0) {
            let error = SettingError::new("Pub/Sub takes whole seconds from 10s to 600s");
            return Err(error.at("ack_deadline"));
        }
        Ok(Self {
            name: project.resource("subscriptions", name)?,
            topic: topic.map_err(|error| error.at("topic"))?,
            ack_deadline,
            project,
        })
    }

    /// The checked subscription, and the lease to ask for.
    async fn connect(&self) -> Result<(Subscription, Duration), Fault> {
        let client = Client::connect(&self.project, "subscription", &self.name).await?;
        let subscription = Subscription { client, topic: self.topic.clone() };
        let suitable = subscription.look().await?;
        Ok((subscription, self.ack_deadline.unwrap_or(suitable)))
    }
}

#[async_trait]
impl Source for PubSubSource {
    fn identifies_messages(&self) -> bool {
        true
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let (subscription, ack_deadline) = self.connect().await?;
        let leases = Leases::new(subscription.client.clone());
        let (output, input) = mpsc::unbounded_channel();
        let stop = CancellationToken::new();
        let puller = Puller {
            subscription: subscription.clone(),
            context,
            ack_deadline,
            leases: leases.clone(),
            output,
            stop: stop.clone(),
        };
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            tokio::select! {
                ended = puller.run() => ended,
                fault = puller.leases.keep_renewing(ack_deadline) => Err(fault),
            }
        });
        let acknowledging = leases.clone();
        tasks.spawn(async move { acknowledging.send_acknowledgements().await });
        let waiting = VecDeque::new();
        Ok(Box::new(StreamReceiver { subscription, leases, input, waiting, tasks, stop }))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.connect().await?.0.client.require("pubsub.subscriptions.consume").await
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let client = self.connect().await?.0.client;
        let leases = Leases::new(client.clone());
        let mut messages = Vec::new();
        while messages.len() < count {
            let request = proto::PullRequest {
                subscription: self.name.clone(),
                // The service may have messages and not return them at once; an emulator does.
                return_immediately: !messages.is_empty() || self.project.login.is_none(),
                max_messages: (count - messages.len()).try_into().unwrap_or(i32::MAX),
            };
            let Ok(response) = timeout(PEEK_PATIENCE, client.call(proto::PULL, request)).await
            else {
                break;
            };
            let response: proto::StreamingPullResponse =
                response.map_err(|it| client.fault(&it))?;
            if response.received_messages.is_empty() {
                break;
            }
            messages.extend(
                lease(&leases, response.received_messages).into_iter().map(|it| it.message),
            );
        }
        leases.give_back().await?;
        Ok(messages)
    }

    fn peek_is_a_delivery(&self) -> bool {
        true
    }
}

struct StreamReceiver {
    subscription: Subscription,
    leases: Arc<Leases>,
    input: UnboundedReceiver<Vec<Incoming>>,
    waiting: VecDeque<Incoming>,
    /// Until the receiver closes, a task ends only with a fault.
    tasks: JoinSet<Result<(), Fault>>,
    stop: CancellationToken,
}

#[async_trait]
impl Receiver for StreamReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        if self.waiting.is_empty() {
            tokio::select! {
                biased;
                ended = self.tasks.join_next() => {
                    let fault = ended.and_then(Result::ok).and_then(Result::err);
                    return Err(fault.unwrap_or_else(|| Fault::retry("the pull has stopped")));
                }
                Some(messages) = self.input.recv() => self.waiting = messages.into(),
            }
        }
        while let Ok(messages) = self.input.try_recv() {
            self.waiting.extend(messages);
        }
        let mut size_bytes = 0;
        let fitting = self.waiting.iter().take(room.messages).take_while(|incoming| {
            let had_room = size_bytes < room.bytes;
            size_bytes += incoming.message.size_bytes();
            had_room
        });
        let count = fitting.count().max(1);
        let messages = self.waiting.drain(..count).collect();
        Ok(Delivery::new(messages, OldestLeases { leases: self.leases.clone(), count }))
    }

    /// A silent stream is replaced anyway, so only the subscription is in question.
    async fn probe(&mut self) -> Result<Probe, Fault> {
        self.subscription.look().await.map(|_| Probe::Idle)
    }

    async fn close(mut self: Box<Self>) {
        // The stream goes first, or it would be sent the messages that are given back.
        self.stop.cancel();
        self.leases.close();
        while self.tasks.join_next().await.is_some() {}
        if let Err(fault) = self.leases.give_back().await {
            tracing::debug!("messages will return when their leases end: {fault}");
        }
    }
}

struct OldestLeases {
    leases: Arc<Leases>,
    count: usize,
}

#[async_trait]
impl Ack for OldestLeases {
    async fn ack(self: Box<Self>, _: Durable) -> Result<(), Fault> {
        self.leases.acknowledge_oldest(self.count);
        Ok(())
    }
}
