//! Publishing. A direct message is sent settled; a persistent one has succeeded once accepted.
//!
//! A broker may refuse a message by detaching the link, which names no delivery. The next link
//! then sends the unanswered ones alone, and only a message that was alone is blamed.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use fe2o3_amqp_types::messaging::{DeliveryState, Rejected};
use forebay_core::{
    Assurance, Confirmation, Destination, Fault, Limits, Link, Outgoing, Rejection, SendError,
};
use tokio::time::timeout;

use super::faults::{Place, Refusal};
use super::message;
use super::session::{self, REPLY_TIMEOUT, Session, Wire};
use super::settings::{Flavour, Node};
use super::state::{LinkId, Purpose, State};

/// Microsoft's format for a message whose data sections are messages.
const BATCH_FORMAT: u32 = 0x8001_3700;
/// What every tier of Service Bus takes in one batch.
const MAX_BATCH_BYTES: usize = 256 << 10;

pub(super) struct AmqpDestination {
    node: Node,
    /// How many deliveries were unanswered when a link was detached over one of them.
    suspects: Arc<AtomicUsize>,
}

impl AmqpDestination {
    pub fn new(node: Node) -> Self {
        Self { node, suspects: Arc::default() }
    }
}

#[async_trait]
impl Destination for AmqpDestination {
    fn limits(&self) -> Limits {
        message::limits(&self.node.broker)
    }

    async fn open(&self, assurance: Assurance) -> Result<Box<dyn Link>, Fault> {
        let session = Session::open(&self.node.broker, &self.node.address).await?;
        let attach = session::sender(self.node.as_target(), assurance == Assurance::Direct);
        let (link, remote) = session.attach(Purpose::Send, attach).await?;
        let their_limit = remote.max_message_size.filter(|bytes| *bytes > 0);
        Ok(Box::new(Sender {
            session,
            link,
            flavour: self.node.broker.flavour,
            assurance,
            max_payload_bytes: their_limit.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX),
            payload: Vec::new(),
            stopped_by: None,
            left_to_send_alone: self.suspects.swap(0, Relaxed),
            suspects: self.suspects.clone(),
        }))
    }

    async fn test(&self) -> Result<(), Fault> {
        let session = Session::open(&self.node.broker, &self.node.address).await?;
        let attach = session::sender(self.node.as_target(), false);
        let outcome = session.try_link(Purpose::Send, attach).await;
        session.close().await;
        outcome
    }
}

struct Sender {
    session: Session,
    link: LinkId,
    flavour: Flavour,
    assurance: Assurance,
    max_payload_bytes: usize,
    payload: Vec<u8>,
    /// Once a message could not be sent, no later one may be.
    stopped_by: Option<Fault>,
    left_to_send_alone: usize,
    suspects: Arc<AtomicUsize>,
}

enum Progress {
    /// It awaits the outcome of this delivery.
    Sent(u32),
    Ended(Result<(), SendError>),
}

/// The messages of one key that have not ended, by their places in a call to `send`.
struct Group {
    waiting: VecDeque<usize>,
    /// A batch is refused as a whole, so the message at fault is found by sending each alone.
    one_by_one: bool,
}

impl Sender {
    async fn start(&mut self, outgoing: &Outgoing) -> Result<Progress, Fault> {
        self.payload.clear();
        message::encode(&mut self.payload, outgoing, self.flavour, self.assurance);
        self.transfer(0).await
    }

    /// Waits for the message's outcome, so that a detach can be about no other.
    async fn send_alone(&mut self, outgoing: &Outgoing) -> Result<Progress, Fault> {
        let started = self.start(outgoing).await?;
        let result = match confirmed(self.session.wire.clone(), vec![started]).await.remove(0) {
            Err(SendError::Fault(fault)) => {
                let refusal = self.session.with(|state| state.detached_over_a_message(self.link));
                Err(rejected(&self.session.place, &refusal.ok_or(fault)?))
            }
            result => result,
        };
        // A detach that follows a rejection must not be laid on the next message.
        self.left_to_send_alone = if result.is_ok() { self.left_to_send_alone - 1 } else { 0 };
        Ok(Progress::Ended(result))
    }

    async fn transfer(&self, format: u32) -> Result<Progress, Fault> {
        let (size_bytes, limit) = (self.payload.len(), self.max_payload_bytes);
        let place = &self.session.place;
        if size_bytes > limit {
            return Ok(Progress::Ended(Err(SendError::Rejected(Rejection::new(format!(
                "the message is {size_bytes} bytes with its properties, and {} takes at most \
                 {limit}; make it smaller, or send it to another target",
                place.label
            ))))));
        }
        let is_direct = self.assurance == Assurance::Direct;
        let try_send =
            |state: &mut State| state.try_send(self.link, &self.payload, format, is_direct);
        let id = match self.session.with(try_send) {
            Some(id) => id,
            None => {
                timeout(REPLY_TIMEOUT, self.session.until(try_send)).await.map_err(|_| {
                    Fault::retry(
                        place.says("has taken no message for a minute, as when it is full"),
                    )
                })??
            }
        };
        Ok(if is_direct { Progress::Ended(Ok(())) } else { Progress::Sent(id) })
    }

    /// Service Bus may turn one transfer away as busy and take the next. So the messages of a
    /// session go in batches, each of which waits for the one before.
    async fn start_all(
        &mut self,
        messages: &[Outgoing],
        all: &mut [Option<Progress>],
    ) -> Result<(), Fault> {
        let batches =
            (self.flavour, self.assurance) == (Flavour::ServiceBus, Assurance::Persistent);
        let (mut groups, mut group_of) = (Vec::new(), HashMap::new());
        for (at, outgoing) in messages.iter().enumerate() {
            if self.left_to_send_alone > 0 {
                all[at] = Some(self.send_alone(outgoing).await?);
                continue;
            }
            let Some(key) = outgoing.message.key.as_ref().filter(|_| batches) else {
                all[at] = Some(self.start(outgoing).await?);
                continue;
            };
            let group = *group_of.entry(key).or_insert_with(|| {
                groups.push(Group { waiting: VecDeque::new(), one_by_one: false });
                groups.len() - 1
            });
            groups[group].waiting.push_back(at);
        }
        while !groups.is_empty() {
            self.send_round(messages, &mut groups, all).await?;
            groups.retain(|group| !group.waiting.is_empty());
        }
        Ok(())
    }

    /// Sends a batch of each group, and waits for them all.
    async fn send_round(
        &mut self,
        messages: &[Outgoing],
        groups: &mut [Group],
        all: &mut [Option<Progress>],
    ) -> Result<(), Fault> {
        let (mut counts, mut started) = (Vec::new(), Vec::new());
        for group in groups.iter() {
            let waiting = group.waiting.iter().map(|at| &messages[*at]);
            let room_bytes =
                if group.one_by_one { 0 } else { self.max_payload_bytes.min(MAX_BATCH_BYTES) };
            let count = message::encode_batch(&mut self.payload, waiting, room_bytes);
            counts.push(count.max(1));
            started.push(match count {
                0 | 1 => self.start(&messages[group.waiting[0]]).await?,
                _ => self.transfer(BATCH_FORMAT).await?,
            });
        }
        let (results, mut outcome) = (confirmed(self.session.wire.clone(), started).await, Ok(()));
        for ((group, count), result) in groups.iter_mut().zip(counts).zip(results) {
            match result {
                Err(SendError::Fault(fault)) => outcome = Err(fault),
                Err(SendError::Rejected(_)) if count > 1 => group.one_by_one = true,
                result => {
                    for at in group.waiting.drain(..count) {
                        all[at] = Some(Progress::Ended(result.clone()));
                    }
                }
            }
        }
        outcome
    }
}

#[async_trait]
impl Link for Sender {
    async fn send(&mut self, messages: &[Outgoing]) -> Result<Confirmation, Fault> {
        if let Some(fault) = &self.stopped_by {
            return Err(fault.clone());
        }
        let mut all: Vec<_> = messages.iter().map(|_| None).collect();
        if let Err(fault) = self.start_all(messages, &mut all).await {
            for unsent in all.iter_mut().filter(|progress| progress.is_none()) {
                *unsent = Some(Progress::Ended(Err(SendError::Fault(fault.clone()))));
            }
            self.stopped_by = Some(fault);
        }
        if self.assurance == Assurance::Direct {
            self.session.until(|state| state.is_flushed().then_some(())).await?;
        }
        let (wire, link, suspects) = (self.session.wire.clone(), self.link, self.suspects.clone());
        let started: Vec<Progress> = all.into_iter().flatten().collect();
        Ok(Box::pin(async move {
            let results = confirmed(wire.clone(), started).await;
            wire.with(|state| {
                if state.detached_over_a_message(link).is_some() {
                    suspects.store(state.unanswered_count(), Relaxed);
                }
            });
            results
        }))
    }

    async fn close(self: Box<Self>) {
        self.session.close().await;
    }
}

async fn confirmed(wire: Arc<Wire>, all: Vec<Progress>) -> Vec<Result<(), SendError>> {
    let mut results = Vec::with_capacity(all.len());
    let result = |state: &mut State, progress: &Progress| match progress {
        Progress::Sent(id) => state.take_outcome(*id).map(|it| result_of(&wire.place, it)),
        Progress::Ended(result) => Some(result.clone()),
    };
    // The time limit starts again whenever the broker gets on.
    while results.len() < all.len() {
        let done = results.len();
        let get_on = |state: &mut State| {
            results.extend(all[done..].iter().map_while(|progress| result(state, progress)));
            (results.len() > done).then_some(())
        };
        if let Err(fault) = wire.within(REPLY_TIMEOUT, get_on).await {
            let unconfirmed = || Err(SendError::Fault(fault.clone()));
            wire.with(|state| {
                results.extend(
                    all[done..].iter().map(|it| result(state, it).unwrap_or_else(unconfirmed)),
                );
            });
        }
    }
    results
}

fn result_of(place: &Place, outcome: Option<DeliveryState>) -> Result<(), SendError> {
    let did = match outcome {
        Some(DeliveryState::Accepted(_)) => return Ok(()),
        Some(DeliveryState::Rejected(Rejected { error: Some(error) })) => {
            let refusal = Refusal::from(error);
            if !refusal.is_about_the_message() {
                return Err(SendError::Fault(place.fault(&refusal)));
            }
            return Err(rejected(place, &refusal));
        }
        Some(DeliveryState::Rejected(_)) => "refused a message, as it does when a queue is full",
        _ => "did not keep a message, as when no queue is bound to the address",
    };
    Err(SendError::Fault(Fault::retry(place.says(did))))
}

fn rejected(place: &Place, refusal: &Refusal) -> SendError {
    let said = format!("refused the message: {} ({})", refusal.text, refusal.condition);
    SendError::Rejected(Rejection::new(place.says(&said)))
}
