//! One connection to the source, and the messages that are in flight on it.
//!
//! Receiving, spooling and acknowledging run side by side, so one frame fills while another syncs.
//! They are joined by queues that the in-flight caps bound. A delivery is acknowledged only after
//! all before it were, and none outlives its session.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::AckMode;
use super::shared::Shared;
use super::space::Space;
use super::spooler::Spooler;
use crate::{Ack, Delivery, Durable, Fault, Receiver, Room, SourceContext, blocking, wait_until};

/// How long a call to the source may take.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_DELIVERY_BYTES: u64 = 1 << 20;
const MAX_FRAME_BYTES: u64 = 4 << 20;
/// About what a message's lengths, time and id digest add to it in the spool.
const STORED_OVERHEAD_BYTES: usize = 40;

/// One connection to the source.
pub(super) struct Session {
    shared: Arc<Shared>,
    context: SourceContext,
    pub(super) in_flight: Mutex<Load>,
    space: Mutex<Space>,
    pub(super) acked: Notify,
    /// Cancelled once storing or acknowledging fails: the rest is left to the broker.
    broken: CancellationToken,
    /// Cancelled once nothing more will be received.
    pub(super) closing: CancellationToken,
}

/// The receiver, and where its deliveries go. Dropping it ends the spooling.
pub(super) struct Inflow<'a> {
    pub(super) receiver: &'a mut dyn Receiver,
    pub(super) to_spool: UnboundedSender<(Delivery, Load)>,
}

/// What bounds a delivery, besides the in-flight caps.
#[derive(Clone, Copy)]
pub(super) enum Limit {
    /// The quota, and the disk's headroom.
    Space,
    None,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Load {
    pub(super) messages: usize,
    bytes: usize,
    pub(super) unspooled_bytes: usize,
}

pub(super) struct Stored {
    ack: Option<Box<dyn Ack>>,
    load: Load,
    /// The spool's end once it held the delivery, or the originals of its duplicates.
    end_seq: u64,
}

impl Session {
    pub(super) fn new(shared: Arc<Shared>, context: SourceContext) -> Self {
        Self {
            space: Mutex::new(blocking(|| shared.space())),
            shared,
            context,
            in_flight: Mutex::default(),
            acked: Notify::default(),
            broken: CancellationToken::new(),
            closing: CancellationToken::new(),
        }
    }

    pub(super) fn note(&self, ended: Result<(), Fault>) -> Result<(), Fault> {
        if ended.is_err() {
            self.broken.cancel();
            self.closing.cancel();
        }
        ended
    }

    /// It asks the disk. Between two calls, only the spool's own size is kept up.
    pub(super) fn measure(&self) -> Space {
        let space = blocking(|| self.shared.space());
        *self.space.lock() = space;
        space
    }

    fn space(&self) -> Space {
        let used_bytes = self.shared.used_bytes();
        self.space.lock().with_used(used_bytes)
    }

    /// Waits until the in-flight caps allow a message. The room has no bytes if `limit` is reached.
    pub(super) async fn wait_for_room(&self, limit: Limit) -> Room {
        let spec = &self.shared.spec;
        loop {
            let acked = self.acked.notified();
            let load = *self.in_flight.lock();
            let messages = self.context.max_in_flight.saturating_sub(load.messages);
            let bytes = self.context.max_in_flight_bytes.saturating_sub(load.bytes) as u64;
            let free = match limit {
                Limit::Space => self.space().room_bytes(),
                Limit::None => u64::MAX,
            };
            let free = free.saturating_sub(load.unspooled_bytes as u64);
            let is_capped = messages == 0 || bytes == 0;
            self.tell_lanes(load);
            if !is_capped && (free > 0 || load.unspooled_bytes == 0) {
                let bytes = bytes.min(free).min(MAX_DELIVERY_BYTES).min(spec.segment_bytes());
                let messages = messages.min(spec.max_messages.unwrap_or(usize::MAX));
                return Room { messages, bytes: bytes as usize };
            }
            acked.await;
        }
    }

    /// With `ack = "delivered"`, a batch cannot fill once the broker waits for acknowledgements.
    fn tell_lanes(&self, load: Load) {
        if self.shared.spec.ack == AckMode::Delivered {
            let is_waiting = load.messages >= self.context.prefetch()
                || load.bytes >= self.context.prefetch_bytes();
            self.shared.live.lock().intake_waits_for_lanes = is_waiting;
            self.shared.work.notify_waiters();
        }
    }

    /// Takes what the broker has already sent, so that it need not be given back. Says whether
    /// that was all, as it is not when the disk is too full even for this.
    pub(super) async fn drain(
        &self,
        inflow: &mut Inflow<'_>,
        silence: Duration,
    ) -> Result<bool, Fault> {
        loop {
            let room = self.wait_for_room(Limit::None).await;
            if !self.measure().takes_overflow() {
                return Ok(false);
            }
            let drained = timeout(silence, inflow.receiver.drain(room)).await.map_err(|_| {
                Fault::retry(format!("the source did not answer a pause within {silence:?}"))
            });
            match drained?? {
                Some(delivery) => self.admit(delivery, inflow).await,
                None => return Ok(true),
            }
        }
    }

    pub(super) async fn admit(&self, delivery: Delivery, inflow: &mut Inflow<'_>) {
        let sizes = delivery.messages.iter().map(|it| it.message.size_bytes());
        let bytes = sizes.map(|size_bytes| size_bytes + STORED_OVERHEAD_BYTES).sum();
        let load = Load { messages: delivery.messages.len(), bytes, unspooled_bytes: bytes };
        if load.messages > 0 {
            let budget_bytes = self.space().prefetch_bytes();
            self.context.prefetch.lock().note(load.messages, bytes as u64, budget_bytes);
        }
        {
            let mut in_flight = self.in_flight.lock();
            in_flight.messages += load.messages;
            in_flight.bytes += load.bytes;
            in_flight.unspooled_bytes += load.bytes;
            let mut live = self.shared.live.lock();
            live.unspooled += 1;
            live.restart_quiet();
        }
        let _ = inflow.to_spool.send((delivery, load));
        // A source that always has more must not keep acknowledgements from going out.
        tokio::task::coop::consume_budget().await;
    }

    pub(super) async fn spool(
        self: Arc<Self>,
        spooler: Arc<Mutex<Spooler>>,
        mut received: UnboundedReceiver<(Delivery, Load)>,
        to_ack: UnboundedSender<Stored>,
    ) -> Result<(), Fault> {
        let shared = &self.shared;
        while let Some((first, load)) =
            received.recv().await.filter(|_| !self.broken.is_cancelled())
        {
            let (mut group, mut loads, mut size_bytes) = (vec![first], vec![load], load.bytes);
            while (size_bytes as u64) < MAX_FRAME_BYTES.min(shared.spec.segment_bytes())
                && let Ok((delivery, load)) = received.try_recv()
            {
                group.push(delivery);
                loads.push(load);
                size_bytes += load.bytes;
            }
            let written = blocking(|| {
                let mut spooler = spooler.lock();
                if group.iter().any(|it| !it.messages.is_empty() || !it.ended_streams.is_empty()) {
                    spooler.store(&group, size_bytes)?;
                    *self.space.lock() = shared.space();
                }
                spooler.publish_backlog(&group);
                self.pass_on(group, loads, &to_ack);
                if spooler.holds_a_segment() { spooler.checkpoint() } else { Ok(()) }
            });
            if let Err(error) = written {
                if error.is_disk_full() {
                    shared.set_spool_full(true);
                }
                return self.note(Err(shared.fault_of(error)));
            }
        }
        Ok(())
    }

    fn pass_on(&self, group: Vec<Delivery>, loads: Vec<Load>, to_ack: &UnboundedSender<Stored>) {
        let end_seq = self.shared.messages.end_seq();
        for (delivery, load) in group.into_iter().zip(loads) {
            self.in_flight.lock().unspooled_bytes -= load.bytes;
            self.shared.live.lock().unspooled -= 1;
            if let Some(ack) = &delivery.ack {
                ack.recycle(delivery.messages);
            }
            let _ = to_ack.send(Stored { ack: delivery.ack, load, end_seq });
        }
        self.acked.notify_waiters();
    }

    pub(super) async fn acknowledge(
        &self,
        mut stored: UnboundedReceiver<Stored>,
    ) -> Result<(), Fault> {
        let shared = &self.shared;
        while let Some(Stored { ack, load, end_seq }) = stored.recv().await {
            if let Some(ack) = ack {
                if shared.spec.ack == AckMode::Delivered {
                    let delivered = wait_until(&shared.progress, || {
                        let live = shared.live.lock();
                        live.lanes.iter().all(|it| it.is_removed() || it.committed_seq >= end_seq)
                    });
                    if self.broken.run_until_cancelled(delivered).await.is_none() {
                        return Ok(());
                    }
                }
                timely("acknowledged", ack.ack(Durable(()))).await?;
            }
            let mut in_flight = self.in_flight.lock();
            in_flight.messages -= load.messages;
            in_flight.bytes -= load.bytes;
            self.tell_lanes(*in_flight);
            // The broker may have held messages back until now.
            shared.live.lock().restart_quiet();
            self.acked.notify_waiters();
        }
        Ok(())
    }
}

pub(super) async fn timely<T>(
    action: &str,
    call: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|_| {
        Err(Fault::retry(format!("the source did not answer within a minute of being {action}")))
    })
}
