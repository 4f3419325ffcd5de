//! Reading a stream by offset, from where the spool ends.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::{
    Delivery, Fault, Incoming, Lag, Message, Probe, Receiver, Room, SourceContext, Value,
};
use lapin::types::{AMQPValue, FieldTable};
use tokio::time::timeout;

use super::channel::QueueChannel;
use super::queue::QueueReceiver;
use super::session::Session;
use super::socket::SocketControl;
use super::source::RabbitMqSource;
use crate::stream_cursor::{Cursor, FIRST_MESSAGE_TIMEOUT, Inspect, OFFSET, ONE, Start};
use crate::stream_lag::StreamLag;

/// The arguments of a consumer that starts there.
pub(super) fn starting_at(start: Start) -> FieldTable {
    let start = match start {
        Start::First => AMQPValue::LongString("first".into()),
        Start::Last => AMQPValue::LongString("last".into()),
        Start::At(offset) => AMQPValue::LongLongInt(offset.cast_signed()),
    };
    let mut arguments = FieldTable::default();
    arguments.insert(OFFSET.into(), start);
    arguments
}

pub(super) fn offset_of(message: &Message) -> Option<u64> {
    match message.header(OFFSET)? {
        Value::I64(offset) => u64::try_from(*offset).ok(),
        other => other.to_text().parse().ok(),
    }
}

async fn read_from(
    source: &RabbitMqSource,
    start: Start,
    purpose: &str,
    control: SocketControl,
    prefetch: usize,
) -> Result<QueueReceiver, Fault> {
    let session = Session::open(&source.broker, purpose, Arc::new(control)).await?;
    let channel = QueueChannel::open(Arc::new(session), &source.queue).await?;
    let consumer = channel.subscribe(prefetch, starting_at(start)).await?;
    let consumer = consumer.map_err(|error| channel.fault(&error))?;
    Ok(QueueReceiver::of_stream(channel, consumer, prefetch))
}

/// `None` if no message comes in time.
async fn take_one(reader: &mut QueueReceiver) -> Result<Option<Incoming>, Fault> {
    let taken = timeout(FIRST_MESSAGE_TIMEOUT, reader.take(ONE)).await;
    Ok(taken.unwrap_or(Ok(Vec::new()))?.pop())
}

pub(super) struct StreamReceiver {
    source: RabbitMqSource,
    reader: QueueReceiver,
    /// Taken from the reader, and not handed over yet.
    taken: VecDeque<Incoming>,
    cursor: Cursor,
    /// The next offset and the stream's count at the last probe.
    probed: Option<(Option<u64>, Option<u32>)>,
}

impl StreamReceiver {
    /// The reader starts at the cursor's stored offset, if there is one.
    pub async fn open(
        source: RabbitMqSource,
        context: &SourceContext,
        reader: QueueReceiver,
        cursor: Cursor,
    ) -> Result<Self, Fault> {
        cursor.check_end(&source).await?;
        let mut receiver = Self { source, reader, taken: VecDeque::new(), cursor, probed: None };
        if let Some(stored) = receiver.cursor.stored_offset() {
            receiver.resume(stored, context).await?;
        }
        Ok(receiver)
    }

    async fn resume(&mut self, stored: u64, context: &SourceContext) -> Result<(), Fault> {
        let first = take_one(&mut self.reader).await?;
        let message = first.as_ref().map(|incoming| &incoming.message);
        match message.map(|it| (offset_of(it).unwrap_or(stored), self.cursor.is_at(it))) {
            Some((offset, true)) if offset == stored => return self.reader.channel.skip_first(),
            Some((offset, _)) if offset > stored => {
                // Unless retention deleted the message, this stream has a hole in its place.
                if self.cursor.first_offset(&self.source).await? > stored {
                    self.taken.extend(first);
                    return self.check_next().await;
                }
            }
            Some((offset, _)) if offset == stored => {}
            // The broker starts a reader that asks for too much at the stream's end.
            _ => self.confirm_it_ends_before(stored).await?,
        }
        self.reader.channel.close().await;
        let SourceContext { consumer, max_in_flight, max_in_flight_bytes, .. } = context;
        let control = SocketControl::for_consuming(max_in_flight_bytes / 2);
        self.reader =
            read_from(&self.source, Start::First, consumer, control, *max_in_flight).await?;
        self.cursor.start_over();
        Ok(())
    }

    /// Asks the stream's leader. Otherwise a replica that is slow or behind would make the stream
    /// look new, and it would be read twice.
    async fn confirm_it_ends_before(&mut self, offset: u64) -> Result<(), Fault> {
        let QueueChannel { session, queue, .. } = &self.reader.channel;
        let count = session.declare_passive(queue).await?.map_or(0, |it| it.message_count());
        if count == 0 || self.cursor.first_offset(&self.source).await? + u64::from(count) <= offset
        {
            return Ok(());
        }
        Err(Fault::retry(format!(
            "{} has not sent offset {offset} of the stream `{queue}`, which it holds; its replica \
             may be catching up",
            self.source.broker.peer.label
        )))
    }

    async fn check_next(&mut self) -> Result<(), Fault> {
        let Some(next) = self.taken.front() else { return Ok(()) };
        self.cursor.check_next(next, &self.source).await
    }
}

#[async_trait]
impl Inspect for RabbitMqSource {
    async fn message_from(&self, start: Start) -> Result<Option<(u64, Message)>, Fault> {
        let control = SocketControl::for_consuming(1);
        let mut reader = read_from(self, start, "offsets", control, 1).await?;
        let first = take_one(&mut reader).await?;
        reader.channel.close().await;
        Ok(first.and_then(|first| Some((offset_of(&first.message)?, first.message))))
    }

    async fn length(&self) -> Result<u64, Fault> {
        let session = Session::open(&self.broker, "offsets", Arc::default()).await?;
        let queue = session.declare_passive(&self.queue).await?;
        session.close().await;
        Ok(queue.map_or(0, |it| it.message_count().into()))
    }
}

#[async_trait]
impl Receiver for StreamReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        if self.taken.is_empty() {
            self.taken = self.reader.take(room).await?.into();
        }
        self.check_next().await?;
        let (messages, ended_streams) = self.cursor.advance(&mut self.taken);
        Ok(Delivery { ended_streams, ..self.reader.channel.hand_over(messages) })
    }

    /// It is stuck if the stream has grown since the last probe and nothing came.
    async fn probe(&mut self) -> Result<Probe, Fault> {
        // A short `watchdog` may have cut this check short.
        self.check_next().await?;
        self.cursor.check_end(&self.source).await?;
        let QueueChannel { session, queue, .. } = &self.reader.channel;
        let count = session.declare_passive(queue).await?.map(|it| it.message_count());
        let earlier = self.probed.replace((self.cursor.next_offset(), count));
        let is_stuck = earlier.is_some_and(|it| it.0 == self.cursor.next_offset() && it.1 < count);
        Ok(if is_stuck { Probe::Reopen } else { Probe::Idle })
    }

    fn lag(&self) -> Option<Box<dyn Lag>> {
        Some(StreamLag::boxed(self.source.clone(), self.cursor.handed_over_to.clone()))
    }

    async fn close(self: Box<Self>) {
        self.reader.channel.close().await;
    }
}
