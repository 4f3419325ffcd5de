//! Consuming a queue, with one cumulative acknowledgement for each delivery.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{
    Ack, Delivery, Durable, Fault, Message, Probe, Receiver, Room, Source, SourceContext,
};
use futures::{FutureExt, StreamExt};
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Channel, Consumer};
use tokio::time::{Instant, sleep_until, timeout};

use super::arrival::Arrival;
use super::session::{PRECONDITION_FAILED, Session, fault, refusal};
use super::settings::{Broker, queue_name};
use super::wire::Tap;
use crate::pace::Pace;

const CONSUMER_TAG: &str = "forebay";
/// How long a peek waits for a message that the queue says it has.
const PEEK_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct RabbitMqSource {
    broker: Arc<Broker>,
    queue: ShortString,
}

impl RabbitMqSource {
    pub fn new(broker: Arc<Broker>, name: &str, options: &Settings) -> Result<Self, SettingError> {
        options.require_empty()?;
        Ok(Self { broker, queue: queue_name(name)? })
    }

    async fn consume(&self, session: Session, prefetch: usize) -> Result<QueueReceiver, Fault> {
        let channel = channel_with_prefetch(&session, prefetch).await?;
        let consumer = session.call(self.subscribe(&channel, FieldTable::default())).await;
        Ok(QueueReceiver {
            consumer: consumer?,
            channel,
            session,
            queue: self.queue.clone(),
            pace: Pace::new(prefetch),
            received_tag: 0,
            acked_tag: Arc::default(),
        })
    }

    async fn subscribe(&self, channel: &Channel, arguments: FieldTable) -> lapin::Result<Consumer> {
        let options = BasicConsumeOptions::default();
        channel.basic_consume(self.queue.clone(), CONSUMER_TAG.into(), options, arguments).await
    }
}

async fn channel_with_prefetch(session: &Session, prefetch: usize) -> Result<Channel, Fault> {
    let channel = session.channel().await?;
    // Zero would mean no limit.
    let prefetch = u16::try_from(prefetch).unwrap_or(u16::MAX).max(1);
    session.call(channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
    Ok(channel)
}

#[async_trait]
impl Source for RabbitMqSource {
    fn identifies_messages(&self) -> bool {
        false
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let tap = Tap::for_consuming(context.max_in_flight_bytes / 2);
        let session = Session::open(&self.broker, &context.consumer, Arc::new(tap)).await?;
        Ok(Box::new(self.consume(session, context.max_in_flight).await?))
    }

    /// Asks to consume with an argument of the wrong type. The broker checks the permission and
    /// the queue first, so its refusal tells whether they are in order and no message is taken.
    async fn test(&self) -> Result<(), Fault> {
        let session = Session::open(&self.broker, "test", Arc::default()).await?;
        let channel = channel_with_prefetch(&session, 1).await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-priority".into(), AMQPValue::LongString("a test by Forebay".into()));
        let refused = session.reply(self.subscribe(&channel, arguments)).await?.err();
        session.close().await;
        let unexpected =
            refused.filter(|it| !matches!(refusal(it), Some((PRECONDITION_FAILED, _))));
        unexpected.map_or(Ok(()), |error| Err(fault(&self.broker, &error)))
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let tap = Arc::new(Tap::for_consuming(1 << 20));
        let session = Session::open(&self.broker, "peek", tap).await?;
        let waiting = session.look_at_queue(&self.queue).await?;
        let count = waiting.map_or(count, |queue| count.min(queue.message_count() as usize));
        let mut messages = Vec::new();
        if count == 0 {
            session.close().await;
            return Ok(messages);
        }
        let mut receiver = self.consume(session, count).await?;
        while messages.len() < count {
            let room = Room { messages: count - messages.len(), bytes: usize::MAX };
            let Ok(delivery) = timeout(PEEK_PATIENCE, receiver.receive(room)).await else {
                break;
            };
            messages.extend(delivery?.messages.into_iter().map(|incoming| incoming.message));
        }
        Box::new(receiver).close().await;
        Ok(messages)
    }

    fn peek_is_a_delivery(&self) -> bool {
        true
    }
}

struct QueueReceiver {
    /// It gives no deliveries, only the news that they have ended.
    consumer: Consumer,
    channel: Channel,
    session: Session,
    queue: ShortString,
    pace: Pace,
    /// The channel has one consumer, so its tags count that one's deliveries from 1.
    received_tag: u64,
    acked_tag: Arc<AtomicU64>,
}

impl QueueReceiver {
    async fn take(&mut self, room: Room) -> Result<Vec<Arrival>, Fault> {
        let broker = &self.session.broker;
        std::future::poll_fn(|context| {
            if let Poll::Ready(arrivals) = self.session.tap.0.poll_take(context, room) {
                return Poll::Ready(Ok(arrivals));
            }
            self.consumer.poll_next_unpin(context).map(|ended| match ended {
                Some(Err(error)) => Err(fault(broker, &error)),
                _ => Err(Fault::retry(format!(
                    "{} cancelled the consumer of `{}`, as it does when a queue is deleted or moved",
                    broker.peer.label, self.queue
                ))),
            })
        })
        .await
    }
}

#[async_trait]
impl Receiver for QueueReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        let gather_until = self.pace.gather_until();
        self.session.tap.0.set_busy(gather_until.is_some());
        if let Some(time) = gather_until {
            sleep_until(time).await;
        }
        let messages: Vec<_> =
            self.take(room).await?.into_iter().map(Arrival::into_incoming).collect();
        self.received_tag += messages.len() as u64;
        let filled_its_room = messages.len() >= room.messages || self.session.tap.0.has_untaken();
        self.pace.note_delivery(Instant::now(), messages.len(), filled_its_room);
        let ack = CumulativeAck {
            broker: self.session.broker.clone(),
            channel: self.channel.clone(),
            tag: self.received_tag,
            acked_tag: self.acked_tag.clone(),
        };
        Ok(Delivery::new(messages, ack))
    }

    async fn probe(&mut self) -> Result<Probe, Fault> {
        let all_acked = self.acked_tag.load(Relaxed) == self.received_tag;
        let stuck = self.session.look_at_queue(&self.queue).await?.is_some_and(|queue| {
            // With other consumers, the waiting messages may be meant for one of them.
            let passed_over = queue.consumer_count() == 1 && queue.message_count() > 0 && all_acked;
            queue.consumer_count() == 0 || passed_over
        });
        Ok(if stuck { Probe::Reopen } else { Probe::Idle })
    }

    async fn close(self: Box<Self>) {
        self.session.close_after(&self.channel).await;
    }
}

struct CumulativeAck {
    broker: Arc<Broker>,
    channel: Channel,
    tag: u64,
    acked_tag: Arc<AtomicU64>,
}

#[async_trait]
impl Ack for CumulativeAck {
    async fn ack(self: Box<Self>, _: Durable) -> Result<(), Fault> {
        // The first poll queues the frame. A failure to write it also ends the consumer.
        let queued = self.channel.basic_ack(self.tag, BasicAckOptions { multiple: true });
        self.acked_tag.store(self.tag, Relaxed);
        queued.now_or_never().unwrap_or(Ok(())).map_err(|error| fault(&self.broker, &error))
    }
}
