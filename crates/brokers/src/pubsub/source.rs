//! A subscription as a source.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::access::plain_keys;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::units::Span;
use forebay_core::{
    Delivery, Fault, Incoming, Message, OnAck, Probe, Receiver, Room, Source, SourceContext,
    Timestamp,
};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::client::Client;
use super::leases::Leases;
use super::proto;
use super::settings::Project;
use super::subscription::{self, FAREWELL, MAX_ACK_DEADLINE, MIN_ACK_DEADLINE, Pull, Puller};

const PEEK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub(super) struct Options {
    /// The topic that the subscription must belong to.
    topic: Option<String>,
    /// How long each lease lasts, from `10s` to `10m`.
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

    /// A client of the checked subscription, and the lease to ask for.
    async fn connect(&self) -> Result<(Client, Duration), Fault> {
        let client = Client::connect(&self.project, "subscription", &self.name).await?;
        let suitable = subscription::check(&client, self.topic.as_deref()).await?;
        Ok((client, self.ack_deadline.unwrap_or(suitable)))
    }
}

#[async_trait]
impl Source for PubSubSource {
    fn identifies_messages(&self) -> bool {
        true
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let (client, ack_deadline) = self.connect().await?;
        let leases = Leases::new(client.clone());
        let client_id = format!("forebay-{}-{}", std::process::id(), Timestamp::now().as_micros());
        let renewals = tokio::spawn(leases.clone().keep_renewing(ack_deadline));
        let acks = tokio::spawn(leases.clone().send_acknowledgements());
        let topic = self.topic.clone();
        let puller = Puller { client, topic, context, ack_deadline, leases, client_id };
        Ok(Box::new(StreamReceiver {
            pull: Some(puller.start()),
            puller,
            waiting: VecDeque::new(),
            renewals: AbortOnDropHandle::new(renewals),
            acks: Some(AbortOnDropHandle::new(acks)),
        }))
    }

    async fn is_fed_by(&self, topic: &str) -> bool {
        let Ok(topic) = self.project.resource("topics", topic) else { return false };
        let client = Client::connect(&self.project, "subscription", &self.name).await;
        let Ok(client) = client else { return false };
        subscription::check(&client, Some(&topic)).await.is_ok()
    }

    async fn test(&self) -> Result<(), Fault> {
        self.connect().await?.0.require("pubsub.subscriptions.consume").await
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let (client, _) = self.connect().await?;
        let leases = Leases::new(client.clone());
        let mut messages = Vec::new();
        while messages.len() < count {
            #[expect(deprecated, reason = "a peek must not wait for more than there is")]
            let request = proto::PullRequest {
                subscription: self.name.clone(),
                // The service may have messages and not return them at once; an emulator does.
                return_immediately: !messages.is_empty() || self.project.tokens.is_none(),
                max_messages: (count - messages.len()).try_into().unwrap_or(i32::MAX),
            };
            let Ok(response) = timeout(PEEK_TIMEOUT, client.call(proto::PULL, request)).await
            else {
                break;
            };
            let response: proto::PullResponse = response.map_err(|it| client.fault(&it))?;
            if response.received_messages.is_empty() {
                break;
            }
            let leased = leases.hold(response.received_messages);
            messages.extend(leased.into_iter().map(|it| it.message));
        }
        leases.give_back().await?;
        Ok(messages)
    }

    fn peek_is_a_delivery(&self) -> bool {
        true
    }
}

struct StreamReceiver {
    puller: Puller,
    /// `None` once it is drained.
    pull: Option<Pull>,
    waiting: VecDeque<Incoming>,
    renewals: AbortOnDropHandle<Fault>,
    /// Until the receiver closes, it ends only with a fault, and is then `None`.
    acks: Option<AbortOnDropHandle<Result<(), Fault>>>,
}

impl StreamReceiver {
    /// The next delivery, or `None` once the pull has ended and all of it is handed over.
    async fn next(&mut self, room: Room) -> Result<Option<Delivery>, Fault> {
        let stopped = || Fault::retry("the pull has stopped");
        while self.waiting.is_empty() {
            let (Some(pull), Some(acks)) = (&mut self.pull, &mut self.acks) else {
                return self.acks.as_ref().map(|_| None).ok_or_else(stopped);
            };
            tokio::select! {
                biased;
                fault = &mut self.renewals => return Err(fault.unwrap_or_else(|_| stopped())),
                ended = acks => {
                    self.acks = None;
                    return Err(ended.ok().and_then(Result::err).unwrap_or_else(stopped));
                }
                messages = pull.messages.recv() => match messages {
                    Some(messages) => self.waiting = messages.into(),
                    None => {
                        let ended = (&mut pull.task).await;
                        self.pull = None;
                        ended.map_err(|_| stopped())??;
                    }
                },
            }
        }
        while let Some(messages) = self.pull.as_mut().and_then(|it| it.messages.try_recv().ok()) {
            self.waiting.extend(messages);
        }
        let messages = room.take(&mut self.waiting);
        let (count, leases) = (messages.len(), self.puller.leases.clone());
        let ack = OnAck(move || {
            leases.acknowledge_oldest(count);
            Ok(())
        });
        Ok(Some(Delivery::new(messages, ack)))
    }
}

#[async_trait]
impl Receiver for StreamReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        loop {
            self.pull.get_or_insert_with(|| self.puller.start());
            if let Some(delivery) = self.next(room).await? {
                return Ok(delivery);
            }
        }
    }

    async fn drain(&mut self, room: Room) -> Result<Option<Delivery>, Fault> {
        if let Some(pull) = &self.pull {
            pull.stop.cancel();
        }
        self.next(room).await
    }

    /// A silent stream is replaced anyway, so only the subscription is in question.
    async fn probe(&mut self) -> Result<Probe, Fault> {
        let Puller { client, topic, .. } = &self.puller;
        subscription::check(client, topic.as_deref()).await.map(|_| Probe::Idle)
    }

    async fn close(self: Box<Self>) {
        let Self { puller: Puller { leases, .. }, pull, renewals, acks, .. } = *self;
        leases.close();
        // The stream goes first, or it would be sent the messages that are given back.
        if let Some(Pull { messages, task, stop }) = pull {
            drop(messages);
            stop.cancel();
            let _ = timeout(FAREWELL, task).await;
        }
        drop(renewals);
        if let Some(acks) = acks {
            let _ = acks.await;
        }
        if let Err(fault) = leases.give_back().await {
            tracing::debug!("messages will return when their leases end: {fault}");
        }
    }
}
