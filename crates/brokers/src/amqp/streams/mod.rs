//! Reading a RabbitMQ stream by offset, from where the spool ends.

mod queues;

use std::collections::VecDeque;

use async_trait::async_trait;
use fe2o3_amqp_types::messaging::{FilterSet, Source, Target};
use fe2o3_amqp_types::primitives::Value as Field;
use forebay_core::{
    Delivery, Fault, Incoming, Lag, Message, Probe, Receiver, Room, SourceContext, Value,
};
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;
use tokio::time::timeout;

pub(super) use queues::{Stream, find};

use super::message;
use super::receiver::AmqpReceiver;
use super::session::{self, Session};
use super::settings::Node;
use super::state::Purpose;
use crate::stream_cursor::{Cursor, FIRST_MESSAGE_TIMEOUT, Inspect, OFFSET, ONE, Start};
use crate::stream_lag::StreamLag;

const FILTER: &str = "rabbitmq:stream-offset-spec";

pub(super) fn starting_at(node: &Node, start: Start) -> Source {
    let value = match start {
        Start::First => Field::String("first".into()),
        Start::Last => Field::String("last".into()),
        Start::At(offset) => Field::Ulong(offset),
    };
    let spec = Described { descriptor: Descriptor::Name(FILTER.into()), value };
    let mut filter = FilterSet::new();
    filter.insert(FILTER.into(), Field::Described(Box::new(spec)));
    Source { filter: Some(filter), ..node.as_source() }
}

async fn attach(session: &Session, node: &Node, start: Start) -> Result<(), Fault> {
    let attach = session::receiver(starting_at(node, start), Target::default());
    session.attach(Purpose::Consume, attach).await.map(drop)
}

fn receiver(node: &Node, session: Session, context: SourceContext) -> AmqpReceiver {
    session.with(|state| state.inbox.ends_at_oversized = true);
    AmqpReceiver::new(session, &node.broker, context)
}

#[async_trait]
impl Inspect for Node {
    async fn message_from(&self, start: Start) -> Result<Option<(u64, Message)>, Fault> {
        let session = self.connect().await?;
        attach(&session, self, start).await?;
        session.with(|state| state.grant(1));
        let first = session.until(|state| state.inbox.take(ONE)?.pop());
        let first = timeout(FIRST_MESSAGE_TIMEOUT, first).await.ok().transpose()?;
        session.close().await;
        let first = first.map(|first| message::incoming(first).message);
        Ok(first.and_then(|first| Some((offset_of(&first)?, first))))
    }

    async fn length(&self) -> Result<u64, Fault> {
        let session = self.connect().await?;
        let stream = find(&session).await?;
        session.close().await;
        Ok(stream.map_or(0, |it| it.length))
    }
}

fn offset_of(message: &Message) -> Option<u64> {
    match message.property(OFFSET)? {
        Value::I64(offset) => u64::try_from(*offset).ok(),
        Value::U64(offset) => Some(*offset),
        _ => None,
    }
}

pub(super) struct StreamReader {
    node: Node,
    receiver: AmqpReceiver,
    /// Taken from the link, and not handed over yet.
    taken: VecDeque<Incoming>,
    cursor: Cursor,
}

impl StreamReader {
    pub async fn open(
        node: &Node,
        session: Session,
        stream: Stream,
        context: SourceContext,
    ) -> Result<Self, Fault> {
        let on_gap = node.on_gap.unwrap_or_default();
        let cursor = Cursor::new(&context, stream.name, on_gap, node.on_hidden_offsets, offset_of);
        cursor.check_end(node).await?;
        let stored = cursor.stored_offset();
        attach(&session, node, cursor.start()).await?;
        let receiver = receiver(node, session, context);
        let mut reader = Self { node: node.clone(), receiver, taken: VecDeque::new(), cursor };
        if let Some(stored) = stored
            && !reader.is_the_same_stream(stored, stream.length).await?
        {
            reader.start_over().await?;
        }
        Ok(reader)
    }

    /// Passes over the stored message, if the stream still has it.
    async fn is_the_same_stream(&mut self, stored: u64, length: u64) -> Result<bool, Fault> {
        let Ok(first) = timeout(FIRST_MESSAGE_TIMEOUT, self.receiver.take(ONE)).await else {
            // RabbitMQ sends nothing until a stream has grown to the offset that was asked for.
            if length == 0 || self.cursor.first_offset(&self.node).await? + length <= stored {
                return Ok(false);
            }
            let did = format!("has not sent offset {stored}; its replica may be behind");
            return Err(Fault::retry(self.receiver.session.error_context.describe(&did)));
        };
        self.taken = first?.into();
        let first = &self.taken[0].message;
        if offset_of(first).is_some_and(|offset| offset > stored) {
            return Ok(self.cursor.first_offset(&self.node).await? > stored);
        }
        let is_same = self.cursor.is_at(first);
        self.taken.clear();
        self.receiver.session.with(|state| state.accept(1));
        Ok(is_same)
    }

    async fn check_next(&mut self) -> Result<(), Fault> {
        let Some(next) = self.taken.front() else { return Ok(()) };
        self.cursor.check_next(next, &self.node).await
    }

    async fn start_over(&mut self) -> Result<(), Fault> {
        let (node, context) = (&self.node, SourceContext::clone(&self.receiver.context));
        let session = node.connect().await?;
        attach(&session, node, Start::First).await?;
        self.receiver = receiver(node, session, context);
        self.taken.clear();
        self.cursor.start_over();
        Ok(())
    }
}

#[async_trait]
impl Receiver for StreamReader {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        if self.taken.is_empty() {
            self.taken = self.receiver.take(room).await?.into();
        }
        self.check_next().await?;
        let (messages, ended_streams) = self.cursor.advance(&mut self.taken);
        Ok(Delivery { ended_streams, ..self.receiver.hand_over(messages) })
    }

    async fn probe(&mut self) -> Result<Probe, Fault> {
        // A short `watchdog` may have cut this check short.
        self.check_next().await?;
        self.cursor.check_end(&self.node).await?;
        self.receiver.probe().await
    }

    fn lag(&self) -> Option<Box<dyn Lag>> {
        Some(StreamLag::boxed(self.node.clone(), self.cursor.handed_over_to.clone()))
    }

    async fn close(self: Box<Self>) {
        self.receiver.session.close().await;
    }
}
