//! Consuming a queue. A stream is consumed in the same way, with a fixed prefetch.
//!
//! A quorum queue counts each message that is given back, so its prefetch follows the spool's
//! room. A consumer's prefetch is fixed, so changing it means cancelling and subscribing again.
//! What the queue has sent when it hears of the cancellation stays ours, but what it is about to
//! send counts as given back. So acknowledgements are first withheld until it has stopped sending.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::{Delivery, Fault, Incoming, Lag, Probe, Receiver, Room, SourceContext};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use lapin::Consumer;
use lapin::options::BasicCancelOptions;
use lapin::types::FieldTable;
use tokio::time::{Instant, sleep, sleep_until};

use super::channel::QueueChannel;
use super::delivery::RawDelivery;
use super::lag::QueueLag;
use crate::pace::Pace;

/// A consumer that has credit and gets nothing for this long is passed over for another.
const PASSED_OVER_AFTER: Duration = Duration::from_secs(1);
/// While publishers are at work, an empty queue is about to send more. So the cancellation waits
/// for a lull, or for them to use up the credit, but not for long.
const LULL: Duration = Duration::from_millis(100);
const LONGEST_WAIT_FOR_LULL: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

pub(super) enum Prefetch {
    /// For a queue that does not count deliveries. Cancelling would delete an auto-delete one.
    Fixed(usize),
    Following(SourceContext),
}

pub(super) struct QueueReceiver {
    phase: Phase,
    pub channel: QueueChannel,
    prefetch: Prefetch,
    pace: Pace,
}

enum Phase {
    Subscribed(Subscription),
    Cancelled,
    /// Kept here, so that it outlives a cancelled call.
    Changing(BoxFuture<'static, Result<Phase, Fault>>),
}

struct Subscription {
    consumer: Consumer,
    prefetch: usize,
    /// The last tag of the consumers before it.
    after_tag: u64,
}

impl Prefetch {
    fn wanted(&self) -> usize {
        let wanted = match self {
            Self::Fixed(count) => *count,
            Self::Following(context) => context.prefetch(),
        };
        wanted.min(u16::MAX.into())
    }
}

impl QueueReceiver {
    pub async fn open(channel: QueueChannel, prefetch: Prefetch) -> Result<Self, Fault> {
        let wanted = prefetch.wanted();
        let phase = subscribe(channel.clone(), wanted).await?;
        Ok(Self { phase, channel, prefetch, pace: Pace::new(wanted) })
    }

    /// For the channel's first consumer, which has already subscribed.
    pub fn of_stream(channel: QueueChannel, consumer: Consumer, prefetch: usize) -> Self {
        let prefetch = Prefetch::Fixed(prefetch);
        let wanted = prefetch.wanted();
        let phase = Phase::Subscribed(Subscription { consumer, prefetch: wanted, after_tag: 0 });
        Self { phase, channel, prefetch, pace: Pace::new(wanted) }
    }

    /// Lets a busy queue's messages gather, and takes at least one. It is cancel-safe.
    pub async fn take(&mut self, room: Room) -> Result<Vec<Incoming>, Fault> {
        let gather_until = self.pace.gather_until();
        self.channel.session.control.0.set_busy(gather_until.is_some());
        if let Some(time) = gather_until {
            sleep_until(time).await;
        }
        let wanted = Some(self.prefetch.wanted());
        Ok(poll_fn(|it| self.poll_next(it, room, wanted)).await?.unwrap_or_default())
    }

    /// Takes what has arrived, while it brings the prefetch to `wanted`. If `wanted` is `None`, it
    /// gives `None` once the broker has sent its last delivery.
    fn poll_next(
        &mut self,
        context: &mut Context<'_>,
        room: Room,
        wanted: Option<usize>,
    ) -> Poll<Result<Option<Vec<Incoming>>, Fault>> {
        loop {
            self.phase = match std::mem::replace(&mut self.phase, Phase::Cancelled) {
                Phase::Subscribed(old) if Some(old.prefetch) != wanted => {
                    Phase::Changing(cancel(self.channel.clone(), old).boxed())
                }
                phase => phase,
            };
            if let Phase::Changing(change) = &mut self.phase
                && let Poll::Ready(changed) = change.poll_unpin(context)
            {
                self.phase = Phase::Cancelled;
                self.phase = changed?;
                continue;
            }
            let control = &self.channel.session.control.0;
            if let Poll::Ready(taken) = control.poll_take(context, room) {
                let messages: Vec<_> = taken.into_iter().map(RawDelivery::into_incoming).collect();
                let filled_its_room = messages.len() >= room.messages || control.has_untaken();
                self.pace.note_delivery(Instant::now(), messages.len(), filled_its_room);
                return Poll::Ready(Ok(Some(messages)));
            }
            match (&mut self.phase, wanted) {
                (Phase::Subscribed(it), _) => {
                    let ended = ready!(it.consumer.poll_next_unpin(context));
                    return Poll::Ready(Err(end_fault(&self.channel, ended.and_then(Result::err))));
                }
                (Phase::Changing(_), _) => return Poll::Pending,
                (Phase::Cancelled, None) => return Poll::Ready(Ok(None)),
                (Phase::Cancelled, Some(wanted)) => {
                    self.pace = Pace::new(wanted);
                    self.phase = Phase::Changing(subscribe(self.channel.clone(), wanted).boxed());
                }
            }
        }
    }
}

/// The fault for a consumer that the broker or the link has ended.
fn end_fault(channel: &QueueChannel, error: Option<lapin::Error>) -> Fault {
    match error {
        Some(error) => channel.fault(&error),
        None => Fault::retry(format!(
            "{} cancelled the consumer of `{}`, as it does when a queue is deleted or moved",
            channel.session.broker.peer.label, channel.queue
        )),
    }
}

async fn subscribe(channel: QueueChannel, prefetch: usize) -> Result<Phase, Fault> {
    let after_tag = channel.tags().handed_over;
    let consumer = channel.subscribe(prefetch, FieldTable::default()).await?;
    let consumer = consumer.map_err(|error| channel.fault(&error))?;
    Ok(Phase::Subscribed(Subscription { consumer, prefetch, after_tag }))
}

/// The broker's answer comes behind the consumer's last delivery, however long those take to
/// store. So the time limit is the engine's, on silence.
async fn cancel(channel: QueueChannel, old: Subscription) -> Result<Phase, Fault> {
    channel.withhold_acks(true)?;
    wait_for_last(&channel, &old).await;
    let options = BasicCancelOptions::default();
    let cancelled = channel.channel.basic_cancel(old.consumer.tag(), options).await;
    cancelled.map_err(|error| channel.fault(&error))?;
    channel.withhold_acks(false)?;
    Ok(Phase::Cancelled)
}

/// Waits until the consumer's credit is used up, or the queue has nothing more for it.
async fn wait_for_last(channel: &QueueChannel, old: &Subscription) {
    let last_tag = channel.tags().acked.max(old.after_tag) + old.prefetch as u64;
    let began_at = Instant::now();
    let (mut seen_tag, mut seen_at, mut may_look) = (0, began_at, true);
    loop {
        let tag = channel.tags().handed_over;
        if tag > seen_tag || channel.session.control.0.has_untaken() {
            (seen_tag, seen_at) = (tag, Instant::now());
        }
        if tag >= last_tag || seen_at.elapsed() > PASSED_OVER_AFTER {
            return;
        }
        if may_look && (seen_at.elapsed() > LULL || began_at.elapsed() > LONGEST_WAIT_FOR_LULL) {
            match channel.session.declare_passive(&channel.queue).await {
                Ok(Some(queue)) if queue.message_count() == 0 => return,
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => may_look = false,
            }
        }
        // Without a count, a steady trickle would keep it waiting for the whole prefetch.
        let is_trickle = !may_look && !channel.session.control.0.has_untaken();
        if is_trickle && began_at.elapsed() > LONGEST_WAIT_FOR_LULL {
            return;
        }
        sleep(LOOK_INTERVAL).await;
    }
}

#[async_trait]
impl Receiver for QueueReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        let messages = self.take(room).await?;
        Ok(self.channel.hand_over(messages))
    }

    fn lag(&self) -> Option<Box<dyn Lag>> {
        Some(Box::new(QueueLag::new(self.channel.session.clone(), self.channel.queue.clone())))
    }

    async fn drain(&mut self, room: Room) -> Result<Option<Delivery>, Fault> {
        if matches!(self.prefetch, Prefetch::Fixed(_)) {
            return Ok(None);
        }
        self.channel.session.control.0.set_busy(false);
        let messages = poll_fn(|it| self.poll_next(it, room, None)).await?;
        Ok(messages.map(|messages| self.channel.hand_over(messages)))
    }

    async fn probe(&mut self) -> Result<Probe, Fault> {
        let (tags, channel) = (self.channel.tags(), &self.channel);
        let all_acked = tags.acked == tags.handed_over;
        let stuck = channel.session.declare_passive(&channel.queue).await?.is_some_and(|queue| {
            // With other consumers, the waiting messages may be meant for one of them.
            let passed_over = queue.consumer_count() == 1 && queue.message_count() > 0 && all_acked;
            queue.consumer_count() == 0 || passed_over
        });
        let is_subscribed = matches!(self.phase, Phase::Subscribed(_));
        Ok(if stuck || !is_subscribed { Probe::Reopen } else { Probe::Idle })
    }

    async fn close(self: Box<Self>) {
        self.channel.close().await;
    }
}
