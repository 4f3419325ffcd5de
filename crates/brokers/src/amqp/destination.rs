//! Publishing. A direct message is sent settled; a persistent one has succeeded once accepted.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use fe2o3_amqp_types::messaging::{DeliveryState, Rejected};
use forebay_core::{
    Assurance, Confirmation, Destination, Fault, Limits, Link, Outgoing, Rejection, SendError,
};
use futures::FutureExt;
use tokio::time::timeout;

use super::faults::{Place, Refusal};
use super::message;
use super::session::{self, REPLY_TIMEOUT, Session, Wire};
use super::settings::{Flavour, Node};
use super::state::{LinkId, Purpose, State};

pub(super) struct AmqpDestination(pub Node);

#[async_trait]
impl Destination for AmqpDestination {
    fn limits(&self) -> Limits {
        message::limits(&self.0.broker)
    }

    async fn open(&self, assurance: Assurance) -> Result<Box<dyn Link>, Fault> {
        let session = Session::open(&self.0.broker, &self.0.address).await?;
        let attach = session::sender(self.0.as_target(), assurance == Assurance::Direct);
        let (link, remote) = session.attach(Purpose::Send, attach).await?;
        Ok(Box::new(Sender {
            session,
            link,
            flavour: self.0.broker.flavour,
            assurance,
            max_payload_bytes: remote.max_message_size.filter(|it| *it > 0).unwrap_or(u64::MAX),
            payload: Vec::new(),
            stopped_by: None,
        }))
    }

    async fn test(&self) -> Result<(), Fault> {
        let session = Session::open(&self.0.broker, &self.0.address).await?;
        let attach = session::sender(self.0.as_target(), false);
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
    max_payload_bytes: u64,
    payload: Vec<u8>,
    /// Once a message could not be sent, no later one may be.
    stopped_by: Option<Fault>,
}

#[derive(Clone)]
enum Progress {
    /// It awaits the outcome of this delivery.
    Sent(u32),
    Ended(Result<(), SendError>),
}

impl Sender {
    async fn start(&mut self, outgoing: &Outgoing) -> Result<Progress, Fault> {
        self.payload.clear();
        message::encode(&mut self.payload, outgoing, self.flavour, self.assurance);
        let (size_bytes, limit) = (self.payload.len() as u64, self.max_payload_bytes);
        let place = &self.session.place;
        if size_bytes > limit {
            return Ok(Progress::Ended(Err(SendError::Rejected(Rejection::new(format!(
                "the message is {size_bytes} bytes with its properties, and {} takes at most \
                 {limit}; make it smaller, or send it to another target",
                place.label
            ))))));
        }
        let is_direct = self.assurance == Assurance::Direct;
        let try_send = |state: &mut State| state.try_send(self.link, &self.payload, is_direct);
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

    /// Service Bus may turn one message away as busy and take the next. So within a session each
    /// waits for the one before.
    async fn start_all(
        &mut self,
        messages: &[Outgoing],
        all: &mut Vec<Progress>,
    ) -> Result<(), Fault> {
        let mut latest = HashMap::new();
        for outgoing in messages {
            if let (Flavour::ServiceBus, Some(key)) = (self.flavour, &outgoing.message.key)
                && let Some(before) = latest.insert(key, all.len())
            {
                finish(&self.session, &mut all[before]).await?;
            }
            all.push(self.start(outgoing).await?);
        }
        for last in latest.into_values() {
            finish(&self.session, &mut all[last]).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Link for Sender {
    async fn send(&mut self, messages: &[Outgoing]) -> Result<Confirmation, Fault> {
        if let Some(fault) = &self.stopped_by {
            return Err(fault.clone());
        }
        let mut all = Vec::with_capacity(messages.len());
        if let Err(fault) = self.start_all(messages, &mut all).await {
            all.resize(messages.len(), Progress::Ended(Err(SendError::Fault(fault.clone()))));
            self.stopped_by = Some(fault);
        }
        if self.assurance == Assurance::Direct {
            self.session.until(|state| state.is_flushed().then_some(())).await?;
        }
        Ok(confirmed(self.session.wire.clone(), all).boxed())
    }

    async fn close(self: Box<Self>) {
        self.session.close().await;
    }
}

/// Waits for one message's outcome, and fails if it has to be sent again.
async fn finish(wire: &Wire, progress: &mut Progress) -> Result<(), Fault> {
    if let Progress::Sent(id) = *progress {
        let outcome = wire.within(REPLY_TIMEOUT, |state| state.take_outcome(id)).await?;
        *progress = Progress::Ended(result_of(&wire.place, outcome));
    }
    match progress {
        Progress::Ended(Err(SendError::Fault(fault))) => Err(fault.clone()),
        _ => Ok(()),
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
            let said = format!("refused the message: {} ({})", refusal.text, refusal.condition);
            return Err(SendError::Rejected(Rejection::new(place.says(&said))));
        }
        Some(DeliveryState::Rejected(_)) => "refused a message, as it does when a queue is full",
        _ => "did not keep a message, as when no queue is bound to the address",
    };
    Err(SendError::Fault(Fault::retry(place.says(did))))
}
