//! A queue or subscription, received under peek-lock.

use std::time::Duration;

use async_trait::async_trait;
use fe2o3_amqp_types::definitions::ReceiverSettleMode;
use fe2o3_amqp_types::messaging::Target;
use fe2o3_amqp_types::performatives::Attach;
use forebay_core::{
    Delivery, Fault, Header, Identity, Message, Receiver, Room, Source, SourceContext, Value,
};

use super::locks::{LockRenewer, LostLocks};
use super::requests::{Requests, entry};
use super::{completions, sessions};
use crate::amqp::message;
use crate::amqp::receiver::AmqpReceiver;
use crate::amqp::session;
use crate::amqp::settings::Node;
use crate::amqp::state::Purpose;

/// Each message that is held has a lock to renew, and a delivery to lose in a crash.
const MAX_HELD: usize = 1000;
/// Messages are taken to be this large until some have come.
const FIRST_GUESS_BYTES: usize = 64 << 10;

pub(super) struct ServiceBusSource {
    pub node: Node,
    pub has_sessions: bool,
    pub lost: LostLocks,
}

impl ServiceBusSource {
    fn peek_lock(&self) -> Attach {
        let attach = session::receiver(self.node.as_source(), Target::from("forebay"));
        Attach { rcv_settle_mode: ReceiverSettleMode::Second, ..attach }
    }
}

#[async_trait]
impl Source for ServiceBusSource {
    fn identifies_messages(&self) -> bool {
        true
    }

    async fn is_fed_by(&self, topic: &str) -> bool {
        self.node
            .address
            .to_lowercase()
            .starts_with(&format!("{topic}/subscriptions/").to_lowercase())
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let mut receiver =
            AmqpReceiver::new(self.node.connect().await?, &self.node.broker, context);
        let session = &mut receiver.session;
        session.with(|state| state.inbox.settles_second = true);
        let management = Requests::to_management(&session.shared).await?;
        session.spawn(completions::retry(management.clone()));
        if self.has_sessions {
            session.spawn(sessions::rotate_sessions(management, self.peek_lock()));
        } else {
            let (link, _) = session.attach(Purpose::Consume, self.peek_lock()).await?;
            session.spawn(LockRenewer::new(management, link).run());
        }
        let notices = receiver.context.notices.clone();
        session.spawn(self.lost.clone().watch(session.shared.clone(), notices));
        Ok(Box::new(PeekLockReceiver {
            receiver,
            links: if self.has_sessions { sessions::AT_ONCE } else { 1 },
            message_bytes: FIRST_GUESS_BYTES,
            lost: self.lost.clone(),
        }))
    }

    /// Attaches a link and gives it no credit.
    async fn test(&self) -> Result<(), Fault> {
        let session = self.node.connect().await?;
        let outcome = if self.has_sessions {
            let link =
                sessions::request_session(&session, self.peek_lock(), Duration::from_secs(1));
            sessions::accept_session(&session, link).await.map(drop)
        } else {
            session.try_link(Purpose::Consume, self.peek_lock()).await
        };
        session.close().await;
        outcome
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let session = self.node.connect().await?;
        let management = Requests::to_management(&session.shared).await?;
        let (mut messages, mut from) = (Vec::new(), 0);
        // A reply may hold fewer messages than were asked for, though more are there.
        while messages.len() < count {
            let page = peek_page(&management, from, count - messages.len()).await?;
            let last = page.last().and_then(sequence_number).filter(|last| *last >= from);
            messages.extend(page);
            let Some(last) = last else { break };
            from = last.saturating_add(1);
        }
        session.close().await;
        Ok(messages)
    }
}

async fn peek_page(management: &Requests, from: i64, count: usize) -> Result<Vec<Message>, Fault> {
    let count = i32::try_from(count).unwrap_or(i32::MAX);
    let arguments =
        vec![Header::new("from-sequence-number", from), Header::new("message-count", count)];
    let reply = management.manage("com.microsoft:peek-message", None, arguments).await?;
    if let Some(refusal) = reply.refusal() {
        return Err(management.shared.error_context.fault(&refusal));
    }
    let Some(Value::List(entries)) = reply.field("messages") else { return Ok(Vec::new()) };
    let peeked = entries.into_iter().filter_map(|it| match entry(it, "message")? {
        Value::Bytes(payload) => Some(message::incoming(payload).message),
        _ => None,
    });
    Ok(peeked.collect())
}

fn sequence_number(message: &Message) -> Option<i64> {
    match message.property("sequence_number")? {
        Value::I64(number) => Some(*number),
        _ => None,
    }
}

/// An entity that is made again counts from 1 again, which the time tells apart.
fn identity(message: &Message) -> Identity {
    match (sequence_number(message), message.property("enqueued_time")) {
        (Some(number), Some(Value::Timestamp(time))) => {
            Identity::Id(format!("{number}@{}", time.as_micros()))
        }
        _ => Identity::None,
    }
}

struct PeekLockReceiver {
    receiver: AmqpReceiver,
    /// How many links share the room.
    links: usize,
    /// The mean size in the latest delivery.
    message_bytes: usize,
    lost: LostLocks,
}

impl PeekLockReceiver {
    fn identify(&mut self, mut delivery: Delivery) -> Delivery {
        let mut size_bytes = 0;
        for incoming in &mut delivery.messages {
            incoming.identity = identity(&incoming.message);
            size_bytes += incoming.message.size_bytes();
        }
        self.message_bytes = (size_bytes / delivery.messages.len().max(1)).max(1);
        delivery
    }
}

#[async_trait]
impl Receiver for PeekLockReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        let most = self.receiver.context.prefetch().min(MAX_HELD);
        let window = (room.bytes / self.message_bytes).min(most) / self.links;
        self.receiver.window = Some(window.max(1));
        let delivery = self.receiver.receive(room).await?;
        Ok(self.identify(delivery))
    }

    async fn drain(&mut self, room: Room) -> Result<Option<Delivery>, Fault> {
        let delivery = self.receiver.drain(room).await?;
        Ok(delivery.map(|delivery| self.identify(delivery)))
    }

    async fn close(self: Box<Self>) {
        let shared = self.receiver.session.shared.clone();
        self.receiver.session.close().await;
        self.lost.report(&shared, &self.receiver.context.notices);
    }
}
