//! A subscription, and the streaming pull that reads it.
//!
//! The server ends streams as a matter of routine, and leases outlive them. So a stream that ends
//! or falls silent is replaced here without a fault, as long as the subscription still answers.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_core::{Fault, FaultKind, Incoming, SourceContext, Timestamp};
use futures::{StreamExt, stream};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::client::Client;
use super::leases::Leases;
use super::{message, proto};

pub(super) const MIN_ACK_DEADLINE: Duration = Duration::from_secs(10);
pub(super) const MAX_ACK_DEADLINE: Duration = Duration::from_secs(600);
/// For when a lost lease costs more than a late redelivery, or the subscription's is not known.
const CAUTIOUS_ACK_DEADLINE: Duration = Duration::from_secs(60);

/// A stream that ends sooner than this, with no message, has failed.
const SHORT_LIFE: Duration = Duration::from_secs(5);
const MAX_FAILED_STREAMS: u32 = 4;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Subscription {
    pub client: Client,
    /// The topic that it must belong to.
    pub topic: Option<String>,
}

impl Subscription {
    /// Checks that it is there and has the right topic, and returns the lease that suits it.
    pub async fn look(&self) -> Result<Duration, Fault> {
        let request = proto::GetRequest { name: self.client.resource.to_string() };
        let found: Option<proto::Subscription> =
            self.client.if_allowed(proto::GET_SUBSCRIPTION, request).await?;
        match (found, &self.topic) {
            (None, None) => Ok(CAUTIOUS_ACK_DEADLINE),
            (None, Some(_)) => Err(self.client.fault(&Status::permission_denied(
                "checking `topic` needs pubsub.subscriptions.get",
            ))),
            (Some(found), Some(topic)) if found.topic != *topic => Err(Fault::halt(format!(
                "{} belongs to {}, not to {topic}; correct `topic` or the address",
                self.client.resource, found.topic
            ))
            .because(forebay_core::Cause::Name)),
            (Some(found), _) => {
                let exact = found.enable_exactly_once_delivery;
                let least = if exact { CAUTIOUS_ACK_DEADLINE } else { MIN_ACK_DEADLINE };
                let own = Duration::from_secs(found.ack_deadline_seconds.unsigned_abs().into());
                Ok(own.clamp(least, MAX_ACK_DEADLINE))
            }
        }
    }
}

pub(super) struct Puller {
    pub subscription: Subscription,
    pub context: SourceContext,
    pub ack_deadline: Duration,
    pub leases: Arc<Leases>,
    /// Bounded by the leases, since every message in it holds one.
    pub output: UnboundedSender<Vec<Incoming>>,
}

impl Puller {
    pub async fn run(&self) -> Fault {
        let client = &self.subscription.client;
        // The same id on each stream lets the server keep ordering keys with this client.
        let client_id = format!("forebay-{}-{}", std::process::id(), Timestamp::now().as_micros());
        let mut failed_streams = 0;
        loop {
            let started = Instant::now();
            let mut delivered = false;
            let end = self.read_stream(&client_id, &mut delivered).await;
            let failed = !delivered && started.elapsed() < SHORT_LIFE;
            failed_streams = if failed && end.is_err() { failed_streams + 1 } else { 0 };
            if let Err(status) = end {
                let fault = client.fault(&status);
                if fault.kind == FaultKind::Halt || failed_streams == MAX_FAILED_STREAMS {
                    return fault;
                }
                tracing::debug!("replacing the stream of {}: {fault}", client.resource);
            }
            sleep(PAUSE_AFTER_FAILURE * failed_streams).await;
            if let Err(fault) = self.subscription.look().await {
                return fault;
            }
        }
    }

    /// Returns `Ok` when the stream has been silent for too long.
    async fn read_stream(&self, client_id: &str, delivered: &mut bool) -> Result<(), Status> {
        let client = &self.subscription.client;
        let idle_timeout = client.project.stream_idle_timeout;
        let SourceContext { max_in_flight, max_in_flight_bytes, .. } = self.context;
        let first = proto::StreamingPullRequest {
            subscription: client.resource.to_string(),
            stream_ack_deadline_seconds: self.ack_deadline.as_secs() as i32,
            client_id: client_id.to_owned(),
            max_outstanding_messages: max_in_flight.try_into().unwrap_or(i64::MAX),
            max_outstanding_bytes: max_in_flight_bytes.try_into().unwrap_or(i64::MAX),
            protocol_version: 1,
        };
        let pings = stream::repeat(idle_timeout / 3).then(sleep).map(|()| Default::default());
        // The requests outlive this call unless they are ended, and would keep the stream open.
        let (_alive, ended) = tokio::sync::oneshot::channel::<()>();
        let opening = client.streaming_pull(stream::iter([first]).chain(pings).take_until(ended));
        let Ok(responses) = timeout(idle_timeout, opening).await else { return Ok(()) };
        let mut responses = responses?;
        loop {
            // The emulator ignores flow control, and an unread stream holds any server back.
            self.leases.wait_for_room(max_in_flight, max_in_flight_bytes).await;
            let Ok(response) = timeout(idle_timeout, responses.message()).await else {
                return Ok(());
            };
            let response = response?.ok_or_else(|| Status::unavailable("it ended the stream"))?;
            if let Some(properties) = response.subscription_properties {
                self.leases.ordered.store(properties.message_ordering_enabled, Ordering::Relaxed);
            }
            if !response.received_messages.is_empty() {
                *delivered = true;
                // Without a receiver this task is about to be ended.
                let _ = self.output.send(lease(&self.leases, response.received_messages));
            }
        }
    }
}

pub(super) fn lease(leases: &Leases, received: Vec<proto::ReceivedMessage>) -> Vec<Incoming> {
    let (messages, held): (Vec<_>, Vec<_>) = received
        .into_iter()
        .map(|it| {
            let incoming = message::received(it.message.unwrap_or_default(), it.delivery_attempt);
            let size_bytes = incoming.message.size_bytes();
            (incoming, (it.ack_id, size_bytes))
        })
        .unzip();
    leases.hold(held);
    messages
}
