//! What a connector implements to be listened to.
//!
//! The engine opens a [`Receiver`], takes [`Delivery`]s from it, writes them to the spool, and
//! only then acknowledges them. After any fault it closes the receiver and opens another, so a
//! connector never reconnects by itself.
//!
//! Many brokers count each message that is given back, and drop it after a few times. A connector
//! to one of those asks for no more than [`SourceContext::prefetch`], and implements
//! [`Receiver::drain`]. The engine then gives nothing back except after a fault.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::prefetch::Prefetch;
use crate::{Backlog, DEFAULT_MAX_MESSAGE_BYTES, Fault, Message, Notices, Offset, Timestamp};

/// An address that can be listened to. Making one does no I/O.
#[async_trait]
pub trait Source: Any + Send + Sync {
    /// Whether every message comes with an [`Identity`], so that redeliveries are recognised.
    /// A source that must ask its broker says no until it has been [tested](Self::test).
    fn identifies_messages(&self) -> bool;

    /// The default of `max_in_flight`.
    fn max_in_flight(&self) -> usize {
        SourceContext::DEFAULT_MAX_IN_FLIGHT
    }

    /// Connects. It returns once messages could flow; the engine gives up on it after a minute.
    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault>;

    /// Checks that the address exists and may be read, and takes no message.
    async fn test(&self) -> Result<(), Fault>;

    /// Up to `count` waiting messages, none of them acknowledged.
    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault>;

    /// Whether its messages come with an [`Offset`]. A source that must ask its broker says no
    /// until it has been [tested](Self::test).
    fn shares_offsets(&self) -> bool {
        false
    }

    /// The message that a [partition](crate::SourcePartition) with no id has at this offset now.
    async fn read_at(&self, _partition: &str, _offset: u64) -> Result<Option<Message>, Fault> {
        Ok(None)
    }

    /// Splits the name of a partition that has an id into what stays when it is made anew, and the id.
    fn split_id<'a>(&self, _partition: &'a str) -> Option<(String, &'a str)> {
        None
    }

    /// Has every node read the source again from this time on, or from its start, under names that
    /// no spool and no target knows. It is for a consumer that does not run. Returns how many
    /// offsets are to be read.
    async fn reread(&self, _: &SourceContext, _since: Option<Timestamp>) -> Result<u64, Fault> {
        Err(Fault::halt(
            "only Kafka and Event Hubs can be read again; for another source that keeps its \
             messages, add a consumer with a new name",
        ))
    }

    /// Whether it gets what is sent to this topic of its connection, as far as it can tell.
    async fn is_fed_by(&self, _topic: &str) -> bool {
        false
    }

    /// Whether the broker counts a peek as a delivery. A test may show that it does not.
    fn peek_is_a_delivery(&self) -> bool {
        false
    }
}

/// One connection's stream of messages.
#[async_trait]
pub trait Receiver: Send {
    /// Waits for a message, and returns it with all that are ready behind it, within `room`.
    ///
    /// It must be cancel-safe: the engine drops the call to probe, pause or stop. An empty
    /// delivery says "more is on its way", which holds off `--until-idle`.
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault>;

    /// Stops asking the broker for messages, and hands over those that are already on their way,
    /// within `room`. The engine calls it until it returns `None`, which says that the broker has
    /// sent all that it will. It must be cancel-safe.
    ///
    /// The engine drains when the spool is full, before a routine reopening and at a clean stop.
    /// It stores and acknowledges what it is handed, also past the spool's quota. An [`Ack`] must
    /// not ask for more from the first `drain` on. The next [`receive`](Self::receive) does that.
    ///
    /// The default suits a source at which giving a message back costs nothing.
    async fn drain(&mut self, _room: Room) -> Result<Option<Delivery>, Fault> {
        Ok(None)
    }

    /// Called after a long silence, to tell an idle source from a stuck one.
    async fn probe(&mut self) -> Result<Probe, Fault> {
        Ok(Probe::Reopen)
    }

    /// What tells how many messages wait at the broker, if it can.
    fn lag(&self) -> Option<Box<dyn Lag>> {
        None
    }

    /// Sends acknowledgements that are still queued, and gives back all other messages.
    ///
    /// The engine first acknowledges or drops every [`Ack`]. It waits five seconds at most.
    async fn close(self: Box<Self>) {}
}

/// Asked every few seconds while its receiver is open, also when that is not receiving.
#[async_trait]
pub trait Lag: Send {
    /// `None` if there is no telling at the moment. It must not disturb the receiver.
    async fn measure(&mut self) -> Option<u64>;

    /// Whether the last measure has shown that other nodes get some of the messages.
    fn is_shared(&self) -> bool {
        false
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    /// The broker answers and has nothing for us.
    Idle,
    /// It is stuck, or there is no telling. Reopening is routine and is not reported as an error.
    Reopen,
}

/// The most that one delivery may hold. The message that crosses `bytes` still belongs to it.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub messages: usize,
    pub bytes: usize,
}

impl Room {
    /// How many leading messages of these sizes fit. It is at least one, if there is any.
    pub fn count(self, sizes: impl Iterator<Item = usize>) -> usize {
        let mut total_bytes = 0;
        let fits = |size_bytes: &usize| {
            let had_room = total_bytes == 0 || total_bytes < self.bytes;
            total_bytes += size_bytes;
            had_room
        };
        sizes.take(self.messages.max(1)).take_while(fits).count()
    }

    /// Takes the leading messages that fit.
    pub fn take(self, ready: &mut VecDeque<Incoming>) -> Vec<Incoming> {
        let count = self.count(ready.iter().map(|it| it.message.size_bytes()));
        if count == ready.len() { mem::take(ready).into() } else { ready.drain(..count).collect() }
    }
}

pub struct Delivery {
    pub messages: Vec<Incoming>,
    /// `None` when there is nobody to tell, as with a file.
    pub ack: Option<Box<dyn Ack>>,
    /// Streams whose stored position is no longer needed, such as a deleted file's.
    pub ended_streams: Vec<String>,
    /// What is left after these messages. A source that reads several streams says it with every
    /// delivery, and gives an empty one if it changes without a message.
    pub backlog: Option<Backlog>,
}

impl Delivery {
    pub fn new(messages: Vec<Incoming>, ack: impl Ack + 'static) -> Self {
        Self { ack: Some(Box::new(ack)), ..Self::unacknowledged(messages) }
    }

    pub fn unacknowledged(messages: Vec<Incoming>) -> Self {
        Self { messages, ack: None, ended_streams: Vec::new(), backlog: None }
    }

    #[must_use]
    pub fn with_backlog(self, backlog: Backlog) -> Self {
        Self { backlog: Some(backlog), ..self }
    }
}

/// Acknowledges one whole delivery. Dropping it acknowledges nothing.
///
/// It belongs to the channel or assignment that made it, and must do nothing to a later one.
#[async_trait]
pub trait Ack: Send {
    /// Called in the order of the deliveries, one at a time, and never after an earlier one was
    /// dropped, so cumulative acknowledgement is safe. It should queue a slow call, not await it.
    async fn ack(self: Box<Self>, proof: Durable) -> Result<(), Fault>;

    /// Gets the delivery's messages back once they are stored, so that their memory can serve again.
    fn recycle(&self, _stored: Vec<Incoming>) {}
}

/// An [`Ack`] that runs a closure once its delivery is durable.
pub struct OnAck<F: FnOnce() -> Result<(), Fault>>(pub F);

#[async_trait]
impl<F: FnOnce() -> Result<(), Fault> + Send> Ack for OnAck<F> {
    async fn ack(self: Box<Self>, _: Durable) -> Result<(), Fault> {
        (self.0)()
    }
}

/// Proof that a delivery is safe. Only the engine makes one.
#[derive(Debug)]
pub struct Durable(pub(crate) ());

#[derive(Debug, Clone)]
pub struct Incoming {
    pub message: Message,
    pub identity: Identity,
    /// Why the source knows that it is unusable. It is stored, and every lane dead-letters it.
    pub defect: Option<String>,
    pub offset: Option<Offset>,
}

impl Incoming {
    pub fn new(message: Message, identity: Identity) -> Self {
        Self { message, identity, defect: None, offset: None }
    }
}

/// How a redelivery is recognised. Never a delivery tag, and never a hash of the body.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Identity {
    None,
    /// Unique within the address, also across its deletion and re-creation.
    Id(String),
    /// Rises within `stream`. A message at or below the stored position is a duplicate.
    Position {
        stream: Arc<str>,
        position: u64,
    },
}

/// What a receiver needs to know of its consumer.
#[derive(Debug, Clone)]
pub struct SourceContext {
    pub consumer: String,
    /// The name under which the consumer first ran. A name at the broker is made from this one, so
    /// that it outlasts a rename.
    pub first_name: String,
    pub notices: Notices,
    /// The most messages not yet acknowledged. [`prefetch`](Self::prefetch) may be lower.
    pub max_in_flight: usize,
    /// The same in bytes. A connector's own buffers must stay near it.
    pub max_in_flight_bytes: usize,
    pub max_message_bytes: usize,
    /// Whether the partitions should be read side by side, even at some cost in speed. A stage that
    /// waits for the slowest partition has to keep whatever the others are ahead of it.
    pub needs_even_partitions: bool,
    /// The highest [`Identity::Position`] in the spool for each stream.
    pub positions: BTreeMap<String, u64>,
    pub(crate) spool_full: Arc<AtomicBool>,
    pub(crate) more_coming: Arc<AtomicBool>,
    pub(crate) prefetch: Arc<Mutex<Prefetch>>,
}

impl SourceContext {
    pub const DEFAULT_MAX_IN_FLIGHT: usize = 10_000;

    pub fn new(consumer: impl Into<String>) -> Self {
        let consumer = consumer.into();
        Self {
            first_name: consumer.clone(),
            consumer,
            notices: Notices::default(),
            max_in_flight: Self::DEFAULT_MAX_IN_FLIGHT,
            max_in_flight_bytes: 16 << 20,
            max_message_bytes: DEFAULT_MAX_MESSAGE_BYTES,
            needs_even_partitions: false,
            positions: BTreeMap::new(),
            spool_full: Arc::default(),
            more_coming: Arc::default(),
            prefetch: Arc::new(Prefetch::new(usize::MAX, u64::MAX, u64::MAX).into()),
        }
    }

    /// The prefetch or credit to ask for now: how many messages may be unacknowledged, counting
    /// those that `receive` has handed over. It is from 1 to `max_in_flight`, and follows the
    /// spool's room and the messages' sizes. It changes seldom, and only between two deliveries.
    pub fn prefetch(&self) -> usize {
        self.prefetch.lock().messages.min(self.max_in_flight)
    }

    /// The same for a broker that can limit bytes. One message may be larger.
    pub fn prefetch_bytes(&self) -> usize {
        self.prefetch.lock().budget_bytes.clamp(1, self.max_in_flight_bytes as u64) as usize
    }

    /// While this is on, the source is not quiet however long it gives nothing, so that even the
    /// shortest `--until-idle` waits for a group to form or a backlog to arrive.
    pub fn set_more_coming(&self, is_coming: bool) {
        self.more_coming.store(is_coming, Ordering::Relaxed);
    }

    /// While this holds, `receive` is not called. A source that is pushed to should refuse.
    pub fn spool_is_full(&self) -> bool {
        self.spool_full.load(Ordering::Relaxed)
    }
}
