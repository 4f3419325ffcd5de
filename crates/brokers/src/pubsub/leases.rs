//! The messages that have been received and not acknowledged, and the calls that settle them.
//!
//! Acknowledgements come in the order of receipt, so the leases are a queue. A lost
//! acknowledgement or lease only brings a redelivery, which the engine recognises.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use forebay_core::{Backoff, Fault, FaultKind, Incoming};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::client::Client;
use super::{message, proto};

const MAX_IDS_A_REQUEST: usize = 1000;
/// The service's 512 KiB, less room for the subscription's name.
const MAX_ID_BYTES_A_REQUEST: usize = (512 << 10) - 1024;
const PARALLEL_REQUESTS: usize = 8;
const ATTEMPTS: usize = 5;
/// A lease starts before its message is read, so the first renewal comes this soon.
const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Settlement {
    Acknowledge,
    /// Zero gives the messages back.
    Deadline(Duration),
}

struct Lease {
    ack_id: String,
    size_bytes: usize,
    renew_at: Instant,
}

#[derive(Default)]
struct State {
    held: VecDeque<Lease>,
    held_bytes: usize,
    /// The ids of stored messages, which the server has not been told of yet.
    to_acknowledge: Vec<String>,
    closing: bool,
}

pub(super) struct Leases {
    client: Client,
    state: Mutex<State>,
    /// An ordered subscription wants its acknowledgements in order too.
    pub ordered: AtomicBool,
    acknowledgeable: Notify,
    freed: Notify,
}

impl Leases {
    pub fn new(client: Client) -> Arc<Self> {
        let (state, ordered, acknowledgeable, freed) = Default::default();
        Arc::new(Self { client, state, ordered, acknowledgeable, freed })
    }

    /// Holds the lease of each message, and gives the messages.
    pub fn hold(&self, received: Vec<proto::ReceivedMessage>) -> Vec<Incoming> {
        let renew_at = Instant::now() + TICK;
        let read = |it: proto::ReceivedMessage| {
            let incoming = message::received(it.message.unwrap_or_default(), it.delivery_attempt);
            let size_bytes = incoming.message.size_bytes();
            (incoming, Lease { ack_id: it.ack_id, size_bytes, renew_at })
        };
        let (messages, leases): (Vec<_>, Vec<_>) = received.into_iter().map(read).unzip();
        let mut state = self.state.lock();
        state.held_bytes += leases.iter().map(|lease| lease.size_bytes).sum::<usize>();
        state.held.extend(leases);
        messages
    }

    pub async fn wait_for_room(&self, max_messages: usize, max_bytes: usize) {
        let is_full = |state: &State| {
            state.held.len() + state.to_acknowledge.len() >= max_messages
                || state.held_bytes >= max_bytes
        };
        loop {
            let freed = self.freed.notified();
            if !is_full(&self.state.lock()) {
                return;
            }
            freed.await;
        }
    }

    pub fn acknowledge_oldest(&self, count: usize) {
        let state = &mut *self.state.lock();
        for lease in state.held.drain(..count.min(state.held.len())) {
            state.held_bytes -= lease.size_bytes;
            state.to_acknowledge.push(lease.ack_id);
        }
        self.acknowledgeable.notify_one();
    }

    /// Has [`send_acknowledgements`](Self::send_acknowledgements) end once all are sent.
    pub fn close(&self) {
        self.state.lock().closing = true;
        self.acknowledgeable.notify_one();
    }

    /// Acknowledgements that arrive while one call is under way share the next.
    pub async fn send_acknowledgements(self: Arc<Self>) -> Result<(), Fault> {
        loop {
            let (ack_ids, closing) = {
                let mut state = self.state.lock();
                (std::mem::take(&mut state.to_acknowledge), state.closing)
            };
            self.freed.notify_waiters();
            self.settle(Settlement::Acknowledge, ack_ids).await?;
            if closing {
                return Ok(());
            }
            self.acknowledgeable.notified().await;
        }
    }

    /// Renews each lease when a third of it has run, which leaves time for a call to fail.
    pub async fn keep_renewing(self: Arc<Self>, deadline: Duration) -> Fault {
        loop {
            sleep(TICK).await;
            let now = Instant::now();
            let renew = |lease: &mut Lease| {
                lease.renew_at = now + deadline / 3;
                lease.ack_id.clone()
            };
            let is_due = |lease: &&mut Lease| lease.renew_at <= now;
            let due = self.state.lock().held.iter_mut().filter(is_due).map(renew).collect();
            if let Err(fault) = self.settle(Settlement::Deadline(deadline), due).await {
                return fault;
            }
        }
    }

    pub async fn give_back(&self) -> Result<(), Fault> {
        let held = std::mem::take(&mut self.state.lock().held);
        let ack_ids = held.into_iter().map(|lease| lease.ack_id).collect();
        self.settle(Settlement::Deadline(Duration::ZERO), ack_ids).await
    }

    async fn settle(&self, how: Settlement, ack_ids: Vec<String>) -> Result<(), Fault> {
        let in_order =
            matches!(how, Settlement::Acknowledge) && self.ordered.load(Ordering::Relaxed);
        let parallel = if in_order { 1 } else { PARALLEL_REQUESTS };
        let requests = futures::stream::iter(split(ack_ids)).map(Ok);
        requests.try_for_each_concurrent(parallel, |ack_ids| self.settle_some(how, ack_ids)).await
    }

    async fn settle_some(&self, how: Settlement, mut ack_ids: Vec<String>) -> Result<(), Fault> {
        let mut backoff = Backoff::default();
        let mut attempts_left = ATTEMPTS;
        while let Err(status) = self.request(how, ack_ids.clone()).await {
            let mut fault = self.client.fault(&status);
            let failed = failed_ids(&status);
            if !failed.is_empty() || status.code() == Code::InvalidArgument {
                // Exactly-once delivery names the ids that failed, and refuses expired ones.
                ack_ids.retain(|id| failed.get(id).is_some_and(|why| why.starts_with("TRANSIENT")));
                tracing::debug!("some leases were not settled: {fault}");
                if ack_ids.is_empty() {
                    break;
                }
                fault.kind = FaultKind::Retry;
            }
            attempts_left -= 1;
            if attempts_left == 0 || fault.kind == FaultKind::Halt {
                return Err(fault);
            }
            sleep(backoff.next_wait()).await;
        }
        Ok(())
    }

    async fn request(&self, how: Settlement, ack_ids: Vec<String>) -> Result<(), Status> {
        let subscription = self.client.resource.to_string();
        match how {
            Settlement::Acknowledge => {
                let request = proto::AcknowledgeRequest { subscription, ack_ids };
                self.client.call(proto::ACKNOWLEDGE, request).await
            }
            Settlement::Deadline(deadline) => {
                let ack_deadline_seconds = deadline.as_secs() as i32;
                let request =
                    proto::ModifyAckDeadlineRequest { subscription, ack_deadline_seconds, ack_ids };
                self.client.call(proto::MODIFY_ACK_DEADLINE, request).await
            }
        }
    }
}

/// Lists of ids that each fit a request.
fn split(ack_ids: Vec<String>) -> Vec<Vec<String>> {
    let encoded_bytes = |id: &String| prost::encoding::string::encoded_len(1, id);
    crate::requests::split(ack_ids, MAX_IDS_A_REQUEST, MAX_ID_BYTES_A_REQUEST, encoded_bytes)
}

/// Why each id failed.
fn failed_ids(status: &Status) -> HashMap<String, String> {
    let mut failed = status.get_details_error_info().map(|info| info.metadata).unwrap_or_default();
    // Other errors use the same map to name a service or a quota.
    failed.retain(|_, why| why.starts_with("TRANSIENT") || why.starts_with("PERMANENT"));
    failed
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn ids_are_split_by_count_and_by_encoded_size_and_keep_their_order() {
        for (id_bytes, requests) in [(200, 5), (2000, 20)] {
            let ack_ids: Vec<_> = (0..5000).map(|number| format!("{number:0id_bytes$}")).collect();
            let lists = split(ack_ids.clone());
            assert_eq!((lists.len(), lists.concat()), (requests, ack_ids));
            for ack_ids in lists {
                let request = proto::AcknowledgeRequest { subscription: "s".repeat(400), ack_ids };
                assert!(request.encoded_len() <= 512 << 10);
            }
        }
    }
}
