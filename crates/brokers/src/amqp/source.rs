//! A queue, a topic or a RabbitMQ stream to read.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use fe2o3_amqp_types::definitions::SenderSettleMode;
use fe2o3_amqp_types::messaging::{DistributionMode, Target};
use forebay_core::{Fault, Message, Receiver, Room, Source, SourceContext};
use tokio::time::timeout;

use super::message;
use super::receiver::AmqpReceiver;
use super::session::{self, Session};
use super::settings::Node;
use super::state::Purpose;
use super::streams::{self, Stream, StreamReader};
use crate::stream_cursor::{Inspect, Start};

/// A link does not say that its queue is empty, so a peek waits for its first message and then
/// for each other.
const PEEK_TIMEOUTS: [Duration; 2] = [Duration::from_secs(3), Duration::from_millis(500)];

pub(super) struct AmqpSource {
    node: Node,
    /// What the last connection found.
    is_stream: AtomicBool,
}

impl AmqpSource {
    pub fn new(node: Node) -> Self {
        Self { node, is_stream: AtomicBool::new(false) }
    }

    async fn connect(&self) -> Result<(Session, Option<Stream>), Fault> {
        let session = self.node.connect().await?;
        let stream = streams::find(&session).await?;
        self.is_stream.store(stream.is_some(), Relaxed);
        Ok((session, stream))
    }
}

#[async_trait]
impl Source for AmqpSource {
    fn identifies_messages(&self) -> bool {
        self.is_stream.load(Relaxed)
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let (session, stream) = self.connect().await?;
        if let Some(stream) = stream {
            return Ok(Box::new(StreamReader::open(&self.node, session, stream, context).await?));
        }
        let attach = session::receiver(self.node.as_source(), Target::default());
        let (_, remote) = session.attach(Purpose::Consume, attach).await?;
        let did = "settles messages as it sends them, so a stop or a crash can lose some; read a \
                   queue that waits for acknowledgements";
        let is_settled = remote.snd_settle_mode == SenderSettleMode::Settled;
        let risk = is_settled.then(|| session.error_context.describe(did));
        // A topic loses what is published during a stop in any case. No credit has been given yet.
        let is_topic = self.node.capabilities.iter().any(|it| it == "topic");
        if let Some(risk) = risk.as_ref().filter(|_| !is_topic) {
            session.close().await;
            let other = "or if this is a topic, set `capabilities = [\"topic\"]` on the source";
            return Err(Fault::halt(format!("{risk}, {other}")));
        }
        context.notices.set("settled_on_sending", risk);
        Ok(Box::new(AmqpReceiver::new(session, &self.node.broker, context)))
    }

    fn shares_offsets(&self) -> bool {
        self.is_stream.load(Relaxed)
    }

    async fn read_at(&self, _partition: &str, offset: u64) -> Result<Option<Message>, Fault> {
        self.node.message_at(offset).await
    }

    /// Attaches a link and gives it no credit.
    async fn test(&self) -> Result<(), Fault> {
        let (session, _) = self.connect().await?;
        let attach = session::receiver(self.node.as_source(), Target::default());
        let outcome = session.try_link(Purpose::Consume, attach).await;
        session.close().await;
        if outcome.is_ok() && self.node.is_solace_queue() {
            tracing::warn!(
                "`{}`: Solace makes a missing queue for a client whose profile may create \
                 endpoints, so this check does not show that the name is right",
                self.node.address
            );
        }
        outcome
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let (session, stream) = self.connect().await?;
        let mut source = match stream {
            Some(_) => streams::starting_at(&self.node, Start::First),
            None => self.node.as_source(),
        };
        source.distribution_mode = Some(DistributionMode::Copy);
        session.attach(Purpose::Consume, session::receiver(source, Target::default())).await?;
        session.with(|state| state.grant(count));
        let mut messages = Vec::new();
        while messages.len() < count {
            let room = Room { messages: count - messages.len(), bytes: usize::MAX };
            let time_limit = PEEK_TIMEOUTS[messages.len().min(1)];
            let taking = session.until(|state| state.inbox.take(room));
            let Ok(payloads) = timeout(time_limit, taking).await else { break };
            messages.extend(payloads?.into_iter().map(|it| message::incoming(it).message));
        }
        session.close().await;
        Ok(messages)
    }

    /// A peek asks for copies, but a broker need not heed that, and RabbitMQ does not.
    fn peek_is_a_delivery(&self) -> bool {
        !self.is_stream.load(Relaxed)
    }
}
