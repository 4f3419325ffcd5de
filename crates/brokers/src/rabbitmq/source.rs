//! A queue or a stream as a source.
//!
//! No call tells a queue's type. But the broker refuses an argument that the type does not take,
//! and its refusal names the type.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::access::plain_keys;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Fault, Message, Receiver, Room, Source, SourceContext};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::timeout;

use super::channel::QueueChannel;
use super::queue::{Prefetch, QueueReceiver};
use super::session::{PRECONDITION_FAILED, Session, refusal};
use super::settings::{Broker, queue_name};
use super::socket::SocketControl;
use super::stream::{self, StreamReceiver};
use crate::gap::OnGap;
use crate::stream_cursor::{Cursor, Inspect, OFFSET, Start};

/// How long a peek waits for a message that the queue says it has.
const PEEK_TIMEOUT: Duration = Duration::from_secs(5);
/// A stream's count is seconds old, so a peek waits for its first message and then for each other.
const STREAM_PEEK_TIMEOUTS: [Duration; 2] = [Duration::from_secs(3), Duration::from_millis(500)];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub(super) struct Options {
    /// What to do when a stream's retention has deleted unread messages. Default: `halt`.
    #[serde(default)]
    on_gap: OnGap,
    /// What to do at offsets that a stream does not send, which are compressed messages or other
    /// consumers' stored offsets. Default: as `on_gap`.
    on_hidden_offsets: Option<OnGap>,
}

#[derive(Clone)]
pub(super) struct RabbitMqSource {
    pub broker: Arc<Broker>,
    pub queue: ShortString,
    on_gap: OnGap,
    on_hidden_offsets: Option<OnGap>,
    /// What the last test found.
    is_stream: Arc<AtomicBool>,
}

enum QueueType {
    Stream(Box<QueueReceiver>),
    Classic,
    /// A quorum queue, or one of an unknown type, which may also count deliveries.
    Quorum,
}

impl RabbitMqSource {
    pub fn new(broker: Arc<Broker>, name: &str, options: &Settings) -> Result<Self, SettingError> {
        let Options { on_gap, on_hidden_offsets } = options.parse()?;
        let queue = queue_name(name)?;
        Ok(Self { broker, queue, on_gap, on_hidden_offsets, is_stream: Arc::default() })
    }

    /// Starts to read it as a stream, on a channel of its own, which a queue's refusal closes.
    async fn find(
        &self,
        session: &Arc<Session>,
        start: Start,
        prefetch: usize,
    ) -> Result<QueueType, Fault> {
        let channel = QueueChannel::open(session.clone(), &self.queue).await?;
        let error = match channel.subscribe(prefetch, stream::starting_at(start)).await? {
            Ok(consumer) => {
                let reader = QueueReceiver::of_stream(channel, consumer, prefetch);
                return Ok(QueueType::Stream(Box::new(reader)));
            }
            Err(error) => error,
        };
        match refusal(&error) {
            Some((PRECONDITION_FAILED, text)) if text.contains(OFFSET) => {
                let is_classic = text.ends_with("rabbit_classic_queue");
                Ok(if is_classic { QueueType::Classic } else { QueueType::Quorum })
            }
            _ => Err(channel.fault(&error)),
        }
    }
}

/// The time limits are for the first message and for each later one.
async fn peek(
    mut receiver: QueueReceiver,
    count: usize,
    time_limits: [Duration; 2],
) -> Result<Vec<Message>, Fault> {
    let mut messages = Vec::new();
    while messages.len() < count {
        let room = Room { messages: count - messages.len(), bytes: usize::MAX };
        let time_limit = time_limits[messages.len().min(1)];
        let Ok(taken) = timeout(time_limit, receiver.take(room)).await else { break };
        messages.extend(taken?.into_iter().map(|incoming| incoming.message));
    }
    receiver.channel.close().await;
    Ok(messages)
}

#[async_trait]
impl Source for RabbitMqSource {
    fn identifies_messages(&self) -> bool {
        self.is_stream.load(Relaxed)
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let control = Arc::new(SocketControl::for_consuming(context.max_in_flight_bytes / 2));
        let session = Arc::new(Session::open(&self.broker, &context.consumer, control).await?);
        let channel = QueueChannel::open(session.clone(), &self.queue).await?;
        let (name, on_hidden) = (self.queue.to_string(), self.on_hidden_offsets);
        let cursor = Cursor::new(&context, name, self.on_gap, on_hidden, stream::offset_of);
        let found = self.find(&session, cursor.start(), context.max_in_flight).await?;
        let prefetch = match found {
            QueueType::Stream(reader) => {
                let receiver =
                    StreamReceiver::open(self.clone(), &context, *reader, cursor).await?;
                return Ok(Box::new(receiver));
            }
            QueueType::Classic => Prefetch::Fixed(context.max_in_flight),
            QueueType::Quorum => Prefetch::Following(context),
        };
        Ok(Box::new(QueueReceiver::open(channel, prefetch).await?))
    }

    /// Asks to consume with an argument of the wrong type. The broker checks the permission and
    /// the queue first, so its refusal tells whether they are in order and no message is taken.
    async fn test(&self) -> Result<(), Fault> {
        let session = Session::open(&self.broker, "test", Arc::default()).await?;
        let channel = QueueChannel::open(Arc::new(session), &self.queue).await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-priority".into(), AMQPValue::LongString("a test by Forebay".into()));
        let refused = channel.subscribe(1, arguments).await?.err();
        channel.session.close().await;
        let Some(error) = refused else { return Ok(()) };
        let Some((PRECONDITION_FAILED, text)) = refusal(&error) else {
            return Err(channel.fault(&error));
        };
        self.is_stream.store(text.ends_with("rabbit_stream_queue"), Relaxed);
        Ok(())
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let control = Arc::new(SocketControl::for_consuming(1 << 20));
        let session = Arc::new(Session::open(&self.broker, "peek", control).await?);
        if let QueueType::Stream(reader) = self.find(&session, Start::First, count).await? {
            return peek(*reader, count, STREAM_PEEK_TIMEOUTS).await;
        }
        let waiting = session.declare_passive(&self.queue).await?;
        let count = waiting.map_or(count, |queue| count.min(queue.message_count() as usize));
        if count == 0 {
            session.close().await;
            return Ok(Vec::new());
        }
        let channel = QueueChannel::open(session, &self.queue).await?;
        let receiver = QueueReceiver::open(channel, Prefetch::Fixed(count)).await?;
        peek(receiver, count, [PEEK_TIMEOUT; 2]).await
    }

    fn shares_offsets(&self) -> bool {
        self.is_stream.load(Relaxed)
    }

    async fn read_at(&self, _partition: &str, offset: u64) -> Result<Option<Message>, Fault> {
        self.message_at(offset).await
    }

    fn peek_is_a_delivery(&self) -> bool {
        !self.is_stream.load(Relaxed)
    }
}
