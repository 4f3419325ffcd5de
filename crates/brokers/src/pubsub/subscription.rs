//! A subscription, and the streaming pull that reads it.
//!
//! The server ends streams as a matter of routine, and leases outlive them. So a stream that ends
//! or falls silent is replaced here without a fault, as long as the subscription still answers.
//!
//! Google gives one stream 10 MB a second at most, so further ones are opened while all are busy.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forebay_core::{Fault, FaultKind, Incoming, SourceContext};
use futures::stream::FuturesUnordered;
use futures::{Stream, StreamExt, TryFutureExt, stream};
use prost::Message;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::client::{Client, MAX_STREAMS};
use super::leases::Leases;
use super::proto;

pub(super) const MIN_ACK_DEADLINE: Duration = Duration::from_secs(10);
pub(super) const MAX_ACK_DEADLINE: Duration = Duration::from_secs(600);
/// For when a lost lease costs more than a late redelivery, or the subscription's is not known.
const CAUTIOUS_ACK_DEADLINE: Duration = Duration::from_secs(60);

/// A stream that ends sooner than this, with no message, has failed.
const SHORT_LIFE: Duration = Duration::from_secs(5);
const MAX_FAILED_STREAMS: u32 = 4;
/// How long the server may be silent on a stream that we have ended, and how long it may go on.
pub(super) const FAREWELL: Duration = Duration::from_secs(2);
const LONGEST_FAREWELL: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// A stream that gives this much in a second may be held back by the service.
const BUSY_BYTES: u64 = 5_000_000;

/// Checks that the subscription exists and belongs to `topic`, and returns the lease that suits it.
pub(super) async fn check(client: &Client, topic: Option<&str>) -> Result<Duration, Fault> {
    let request = proto::GetSubscriptionRequest { subscription: client.resource.to_string() };
    let found: Option<proto::Subscription> =
        client.if_allowed(proto::GET_SUBSCRIPTION, request).await?;
    match (found, topic) {
        (None, None) => Ok(CAUTIOUS_ACK_DEADLINE),
        (None, Some(_)) => Err(client
            .fault(&Status::permission_denied("checking `topic` needs pubsub.subscriptions.get"))),
        (Some(found), Some(topic)) if found.topic != topic => Err(Fault::halt(format!(
            "{} belongs to {}, not to {topic}; correct `topic` or the address",
            client.resource, found.topic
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

#[derive(Clone)]
pub(super) struct Puller {
    pub client: Client,
    /// The topic that the subscription must belong to.
    pub topic: Option<String>,
    pub context: SourceContext,
    pub ack_deadline: Duration,
    pub leases: Arc<Leases>,
    /// The same id on a stream's replacement lets the server keep ordering keys with this client.
    pub client_id: String,
}

/// A run of streams, from when the receiver starts to ask for messages until it stops.
pub(super) struct Pull {
    /// Bounded by the leases, since every message in it holds one. It closes as the task ends.
    pub messages: UnboundedReceiver<Vec<Incoming>>,
    pub task: AbortOnDropHandle<Result<(), Fault>>,
    pub stop: CancellationToken,
}

struct Output {
    messages: UnboundedSender<Vec<Incoming>>,
    /// Since the streams were last counted.
    received_bytes: AtomicU64,
}

impl Puller {
    pub fn start(&self) -> Pull {
        let ((output, messages), stop) = (unbounded_channel(), CancellationToken::new());
        let output = Output { messages: output, received_bytes: 0.into() };
        let task = tokio::spawn(self.clone().run(output, stop.clone()));
        Pull { messages, task: AbortOnDropHandle::new(task), stop }
    }

    /// Ends without a fault only when it is stopped. The streams share this task, so messages are
    /// given in the order of their leases.
    async fn run(self, output: Output, stop: CancellationToken) -> Result<(), Fault> {
        let mut streams = FuturesUnordered::from_iter([self.keep_stream(0, &output, &stop)]);
        let mut seconds = interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let count = streams.len() as u32;
            tokio::select! {
                ended = streams.next() => match ended {
                    Some(ended) => ended?,
                    None => return Ok(()),
                },
                _ = seconds.tick(), if count < MAX_STREAMS && !stop.is_cancelled() => {
                    let received_bytes = output.received_bytes.swap(0, Ordering::Relaxed);
                    let has_room = self.context.prefetch_bytes() == self.context.max_in_flight_bytes;
                    if has_room && received_bytes >= BUSY_BYTES * u64::from(count) {
                        streams.push(self.keep_stream(count, &output, &stop));
                    }
                }
            }
        }
    }

    async fn keep_stream(
        &self,
        number: u32,
        output: &Output,
        stop: &CancellationToken,
    ) -> Result<(), Fault> {
        let client = &self.client;
        let mut failed_streams = 0;
        loop {
            let started = Instant::now();
            let mut delivered = false;
            let end = self.read_stream(number, output, stop, &mut delivered).await;
            if stop.is_cancelled() {
                return Ok(());
            }
            let failed = !delivered && started.elapsed() < SHORT_LIFE;
            failed_streams = if failed && end.is_err() { failed_streams + 1 } else { 0 };
            if let Err(status) = end {
                let fault = client.fault(&status);
                if fault.kind == FaultKind::Halt || failed_streams == MAX_FAILED_STREAMS {
                    return Err(fault);
                }
                tracing::debug!("replacing the stream of {}: {fault}", client.resource);
            }
            sleep(PAUSE_AFTER_FAILURE * failed_streams).await;
            match stop.run_until_cancelled(check(client, self.topic.as_deref())).await {
                Some(looked) => looked.map(drop)?,
                None => return Ok(()),
            }
        }
    }

    /// Returns `Ok` when it is stopped, or the stream has been silent for too long.
    async fn read_stream(
        &self,
        number: u32,
        output: &Output,
        stop: &CancellationToken,
        delivered: &mut bool,
    ) -> Result<(), Status> {
        let client = &self.client;
        let ended = CancellationToken::new();
        let requests = self.requests(number).take_until(ended.clone().cancelled_owned());
        let ending = ended.drop_guard();
        let mut responses = pin!(client.streaming_pull(requests).try_flatten_stream());
        let SourceContext { max_in_flight, max_in_flight_bytes, .. } = self.context;
        let reading = async {
            loop {
                // The emulator ignores flow control, and an unread stream holds any server back.
                self.leases.wait_for_room(max_in_flight, max_in_flight_bytes).await;
                match timeout(client.project.stream_idle_timeout, responses.next()).await {
                    Ok(Some(response)) => *delivered |= self.accept(response?, output),
                    Ok(None) => return Err(Status::unavailable("it ended the stream")),
                    Err(_) => return Ok(()),
                }
            }
        };
        stop.run_until_cancelled(reading).await.transpose()?;
        // Cancelling would strand what is on its way until its leases end, and the emulator goes
        // on handing messages to a cancelled stream.
        drop(ending);
        let draining = async {
            while let Ok(Some(Ok(response))) = timeout(FAREWELL, responses.next()).await {
                self.accept(response, output);
                self.leases.wait_for_room(usize::MAX, 4 * max_in_flight_bytes).await;
            }
        };
        let _ = timeout(LONGEST_FAREWELL, draining).await;
        Ok(())
    }

    /// The request that opens a stream, and then pings.
    fn requests(&self, number: u32) -> impl Stream<Item = proto::StreamingPullRequest> + use<> {
        let client = &self.client;
        // Flow control is for each stream. The further ones together get as much as the first.
        let parts = if number == 0 { 1 } else { MAX_STREAMS as usize - 1 };
        let share = |all: usize| all.div_ceil(parts).try_into().unwrap_or(i64::MAX);
        let first = proto::StreamingPullRequest {
            subscription: client.resource.to_string(),
            stream_ack_deadline_seconds: self.ack_deadline.as_secs() as i32,
            client_id: format!("{}-{number}", self.client_id),
            max_outstanding_messages: share(self.context.max_in_flight),
            max_outstanding_bytes: share(self.context.prefetch_bytes()),
            // From 1, the server answers each empty request with an empty response.
            protocol_version: 1,
            ..Default::default()
        };
        let pauses = stream::repeat(client.project.stream_idle_timeout / 3).then(sleep);
        stream::iter([first]).chain(pauses.map(|()| Default::default()))
    }

    /// Whether the response held messages.
    fn accept(&self, response: proto::StreamingPullResponse, output: &Output) -> bool {
        output.received_bytes.fetch_add(response.encoded_len() as u64, Ordering::Relaxed);
        if let Some(properties) = response.subscription_properties {
            self.leases.ordered.store(properties.message_ordering_enabled, Ordering::Relaxed);
        }
        let messages = self.leases.hold(response.received_messages);
        // Once the receiver closes only their leases matter, so that they can be given back.
        !messages.is_empty() && output.messages.send(messages).is_ok()
    }
}
