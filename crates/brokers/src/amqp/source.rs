//! Consuming: credit is given only while the spool has room, and comes back with settlement.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fe2o3_amqp_types::definitions::SenderSettleMode;
use fe2o3_amqp_types::messaging::{DistributionMode, Target};
use forebay_core::{
    Ack, Delivery, Durable, Fault, Message, Probe, Receiver, Room, Source, SourceContext,
};
use tokio::time::{Instant, sleep_until, timeout};

use super::message;
use super::session::{self, Session, Wire};
use super::settings::Node;
use super::state::{Purpose, State};
use crate::pace::Pace;

/// A link does not say that its queue is empty, so a peek waits for its first message and then
/// for each other.
const PEEK_PATIENCE: [Duration; 2] = [Duration::from_secs(3), Duration::from_millis(500)];

pub(super) struct AmqpSource(pub Node);

#[async_trait]
impl Source for AmqpSource {
    fn identifies_messages(&self) -> bool {
        false
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let session = Session::open(&self.0.broker, &self.0.address).await?;
        let attach = session::receiver(self.0.as_source(), Target::default());
        let (_, remote) = session.attach(Purpose::Consume, attach).await?;
        if matches!(remote.snd_settle_mode, SenderSettleMode::Settled) {
            let did = "settles messages as it sends them, so a stop or a crash can lose some";
            tracing::warn!("{}; read a queue instead", session.place.says(did));
        }
        Ok(Box::new(Intake::new(session, context)))
    }

    /// Attaches a link and gives it no credit.
    async fn test(&self) -> Result<(), Fault> {
        let session = Session::open(&self.0.broker, &self.0.address).await?;
        let attach = session::receiver(self.0.as_source(), Target::default());
        let outcome = session.try_link(Purpose::Consume, attach).await;
        session.close().await;
        outcome
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let session = Session::open(&self.0.broker, &self.0.address).await?;
        let mut source = self.0.as_source();
        source.distribution_mode = Some(DistributionMode::Copy);
        session.attach(Purpose::Consume, session::receiver(source, Target::default())).await?;
        session.with(|state| state.grant(count));
        let mut messages = Vec::new();
        while messages.len() < count {
            let room = Room { messages: count - messages.len(), bytes: usize::MAX };
            let patience = PEEK_PATIENCE[messages.len().min(1)];
            let taking = session.until(|state| state.inbox.take(room));
            let Ok(payloads) = timeout(patience, taking).await else { break };
            messages.extend(payloads?.into_iter().map(|it| message::incoming(it).message));
        }
        session.close().await;
        Ok(messages)
    }

    /// A peek asks for copies, but a broker need not heed that, and RabbitMQ does not.
    fn peek_is_a_delivery(&self) -> bool {
        true
    }
}

/// The messages of a session's consuming links.
pub(super) struct Intake {
    pub session: Session,
    pub context: Arc<SourceContext>,
    /// How many messages each link may hold.
    pub window: usize,
    pace: Pace,
}

impl Intake {
    pub fn new(session: Session, context: SourceContext) -> Self {
        session.with(|state| state.inbox.max_untaken_bytes = Some(context.max_in_flight_bytes / 2));
        let window = context.max_in_flight;
        Self { session, context: Arc::new(context), window, pace: Pace::new(window) }
    }
}

#[async_trait]
impl Receiver for Intake {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        let (gather_until, window) = (self.pace.gather_until(), self.window);
        self.session.with(|state| state.inbox.is_busy = gather_until.is_some());
        if let Some(time) = gather_until {
            sleep_until(time).await;
        }
        let take = |state: &mut State| {
            // What cannot be settled any more would only come twice.
            let payloads = state.failure.is_none().then(|| state.inbox.take(room))?;
            state.grant(window);
            Some((payloads?, state.inbox.has_untaken()))
        };
        let (payloads, has_more) = self.session.until(take).await?;
        let count = payloads.len();
        self.pace.note_delivery(Instant::now(), count, has_more);
        let (wire, context) = (self.session.wire.clone(), self.context.clone());
        let messages = payloads.into_iter().map(message::incoming).collect();
        Ok(Delivery::new(messages, Acceptance { wire, context, count, window }))
    }

    /// Heartbeats show that the broker is there, and reopening would lose a topic's messages. The
    /// credit is given anew, in case the broker has lost count.
    async fn probe(&mut self) -> Result<Probe, Fault> {
        self.session.with(|state| state.revoke(None));
        Ok(Probe::Idle)
    }

    async fn close(self: Box<Self>) {
        self.session.close().await;
    }
}

struct Acceptance {
    wire: Arc<Wire>,
    context: Arc<SourceContext>,
    count: usize,
    window: usize,
}

#[async_trait]
impl Ack for Acceptance {
    /// A failure to write it also ends the receiver.
    async fn ack(self: Box<Self>, _: Durable) -> Result<(), Fault> {
        self.wire.with(|state| {
            state.accept(self.count);
            if !self.context.spool_is_full() {
                state.grant(self.window);
            }
        });
        Ok(())
    }
}
