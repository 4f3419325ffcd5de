//! The task that empties a publisher's queue, reconnects, and gives out receipts.
//!
//! However it stops, even with its runtime, dropping it ends every message that is left.

use std::sync::Arc;
use std::time::Duration;

use futures::stream;
use tokio::time::{sleep, timeout};

use super::pipeline::{Ledger, Parcel, Pipeline, Results, in_time};
use super::queue::{Parcels, Queue, Reply, Ticket, contain_panic};
use super::{PublishError, Receipt};
use crate::{Assurance, Backoff, Destination, Fault, Link, Message, SendError};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

type ReceiptListener = Option<Box<dyn FnMut(Receipt) + Send>>;

pub(super) struct Worker {
    queue: Arc<Queue>,
    pipeline: Pipeline<Receipts>,
}

struct Receipts {
    queue: Arc<Queue>,
    listener: ReceiptListener,
    /// What met a fault on this link, in order.
    unconfirmed: Parcels,
    backoff: Backoff,
}

impl Worker {
    pub(super) fn new(queue: Arc<Queue>, listener: ReceiptListener) -> Self {
        let (unconfirmed, backoff) = Default::default();
        let receipts = Receipts { queue: queue.clone(), listener, unconfirmed, backoff };
        Self { queue, pipeline: Pipeline::new(receipts) }
    }

    pub(super) async fn run(
        mut self,
        destination: Arc<dyn Destination>,
        assurance: Assurance,
        first_link: Box<dyn Link>,
    ) {
        let give_up = self.queue.give_up.clone();
        let work = async {
            let mut link = Ok(first_link);
            while let Err(fault) = self.send_over(link).await {
                sleep(self.note_fault(&fault)).await;
                link = in_time(destination.open(assurance)).await;
            }
        };
        tokio::select! {
            biased;
            () = give_up.cancelled() => {}
            () = work => {}
        }
    }

    /// Succeeds once the queue is closed and drained.
    async fn send_over(&mut self, link: Result<Box<dyn Link>, Fault>) -> Result<(), Fault> {
        let mut link = link?;
        let supply =
            stream::poll_fn(|context| self.queue.poll_parcel(context).map(|it| it.map(Ok)));
        self.pipeline.run(link.as_mut(), supply).await?;
        let _ = timeout(CLOSE_TIMEOUT, link.close()).await;
        Ok(())
    }

    /// Returns how long to wait before the next link.
    fn note_fault(&mut self, fault: &Fault) -> Duration {
        let receipts = self.pipeline.ledger();
        self.queue.put_back(std::mem::take(&mut receipts.unconfirmed));
        if self.queue.report(fault) {
            tracing::warn!("cannot publish, and will try again: {fault}");
        }
        receipts.backoff.next_wait().max(fault.retry_after.unwrap_or_default())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.queue.close();
        self.pipeline.abandon(&Fault::retry("terminated"));
        let receipts = self.pipeline.ledger();
        self.queue.put_back(std::mem::take(&mut receipts.unconfirmed));
        for parcel in self.queue.take_all() {
            for (outgoing, ticket) in parcel.messages.into_iter().zip(parcel.tags) {
                let message = as_published(outgoing.message, ticket.original);
                receipts.tell(ticket.reply, Err(PublishError::Unsent(message)));
            }
        }
        let unsent = self.queue.counts().unsent;
        if unsent > 0 {
            tracing::warn!("the publisher terminated with {unsent} messages unsent");
        }
        self.queue.ended.cancel();
    }
}

impl Ledger for Receipts {
    type Tag = Ticket;

    fn settle(&mut self, parcel: Parcel<Ticket>, results: Results) {
        let sent = results.iter().filter(|result| result.is_ok()).count();
        let rejected =
            results.iter().filter(|it| matches!(it, Err(SendError::Rejected(_)))).count();
        // Room first, so that whoever hears of a receipt finds its place free.
        self.queue.release(sent as u64, rejected as u64);
        if sent > 0 {
            self.backoff.reset();
        }
        let entries = parcel.messages.into_iter().zip(parcel.tags);
        for ((outgoing, ticket), result) in entries.zip(results) {
            match result {
                Ok(()) => self.tell(ticket.reply, Ok(())),
                Err(SendError::Fault(_)) => Parcel::pack(&mut self.unconfirmed, outgoing, ticket),
                Err(SendError::Rejected(rejection)) => {
                    let message = as_published(outgoing.message, ticket.original);
                    let error = PublishError::Rejected { reason: rejection.reason, message };
                    self.tell(ticket.reply, Err(error));
                }
            }
        }
    }
}

impl Receipts {
    fn tell(&mut self, reply: Reply, result: Result<(), PublishError>) {
        let receipt = match reply {
            Reply::Listener(context) => Receipt { result, context },
            Reply::Caller(caller) => match caller.send(result) {
                Ok(()) => return,
                Err(result) => Receipt { result, context: None },
            },
        };
        if let Some(listener) = &mut self.listener {
            contain_panic(|| listener(receipt));
        } else if let Err(PublishError::Rejected { reason, .. }) = receipt.result {
            tracing::warn!("the broker rejected a message: {reason}");
        }
    }
}

fn as_published(sent: Message, original: Option<Box<Message>>) -> Box<Message> {
    original.unwrap_or_else(|| sent.into())
}
