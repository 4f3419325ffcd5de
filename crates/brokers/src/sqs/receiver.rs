//! One task polls, renews and deletes, whatever the engine is doing.
//!
//! An idle queue has one long poll. A busy queue gets more polls for as long as they come back
//! full. SQS may still give messages to a poll that was abandoned, which hides them for a whole
//! lease. So polls are short unless the queue has long been idle, and closing waits for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_sqs::types::QueueAttributeName;
use forebay_core::{
    Delivery, Fault, Identity, Incoming, Lag, Message, OnAck, Probe, Receiver, Room, SourceContext,
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::leases::{Handle, Leases, PARALLEL_CALLS};
use super::source::EntryResult;
use super::{BATCH_ENTRIES, Queue};

/// A shorter visibility timeout would run out before it could be renewed.
const SHORTEST_LEASE: Duration = Duration::from_secs(2);
const SHORTEST_POLL: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// For polls and deletions when closing, which leaves time to give the other messages back.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(3500);
/// Each request is paid for, and the queue's own count is up to a minute old.
const LAG_EVERY: Duration = Duration::from_secs(30);

struct Shared {
    queue: Queue,
    lease: Duration,
    context: SourceContext,
    state: Mutex<State>,
    for_receiver: Notify,
    for_task: Notify,
}

#[derive(Default)]
struct State {
    leases: Leases,
    unread: VecDeque<(String, Message)>,
    seen_empty: bool,
    /// It ends the polling. What is held is still renewed and deleted.
    fault: Option<Fault>,
    /// No poll is started while this holds.
    draining: bool,
    open_polls: usize,
    closing: bool,
}

pub(super) async fn start(queue: Queue, context: SourceContext) -> Result<impl Receiver, Fault> {
    let asked_at = Instant::now();
    let lease = queue.visibility_timeout().await?.max(SHORTEST_LEASE);
    let state =
        Mutex::new(State { leases: Leases::new(lease, asked_at.elapsed()), ..State::default() });
    context.set_more_coming(true);
    let (for_receiver, for_task) = Default::default();
    let shared = Arc::new(Shared { queue, lease, context, state, for_receiver, for_task });
    let task = Task {
        shared: Arc::clone(&shared),
        polls: JoinSet::new(),
        deletes: JoinSet::new(),
        renewals: JoinSet::new(),
        due: VecDeque::new(),
        wanted_polls: 1,
        reply_bytes: 0,
        active_at: Instant::now(),
    };
    Ok(SqsReceiver { shared, task: tokio::spawn(task.run()) })
}

impl Shared {
    /// A message whose handle was stale comes again, and the spool recognises it.
    async fn delete(self: Arc<Self>, handles: Vec<Handle>) {
        let results = self.call(handles.len(), self.queue.delete(&handles)).await;
        let leases = &mut self.state.lock().leases;
        for (handle, result) in handles.into_iter().zip(results) {
            match result {
                EntryResult::Done | EntryResult::Stale => leases.deleted(handle),
                EntryResult::TryAgain => leases.delete_again(handle),
            }
        }
    }

    async fn renew(self: Arc<Self>, handles: Vec<Handle>) {
        let began_at = Instant::now();
        let renewal = self.queue.change_visibility(&handles, self.lease);
        let results = self.call(handles.len(), renewal).await;
        let leases = &mut self.state.lock().leases;
        for (handle, result) in handles.iter().zip(results) {
            match result {
                EntryResult::Done => leases.renewed(handle, Some(began_at)),
                EntryResult::TryAgain => leases.renewed(handle, None),
                EntryResult::Stale => {}
            }
        }
    }

    /// Times a call with `count` entries, and waits a while if any must be tried again.
    async fn call(
        &self,
        count: usize,
        call: impl Future<Output = Result<Vec<EntryResult>, Fault>>,
    ) -> Vec<EntryResult> {
        let began_at = Instant::now();
        let results = call.await;
        let took = began_at.elapsed();
        if !results.as_ref().is_ok_and(|each| !each.contains(&EntryResult::TryAgain)) {
            sleep(RETRY_AFTER).await;
        }
        let mut state = self.state.lock();
        state.leases.timed_call(took);
        results.unwrap_or_else(|fault| {
            state.fault.get_or_insert(fault);
            self.for_receiver.notify_one();
            vec![EntryResult::TryAgain; count]
        })
    }
}

type Polled = Result<Vec<(Handle, Message)>, Fault>;

struct Task {
    shared: Arc<Shared>,
    polls: JoinSet<Polled>,
    deletes: JoinSet<()>,
    renewals: JoinSet<()>,
    due: VecDeque<Handle>,
    wanted_polls: usize,
    /// The size of the latest reply with messages, which the next ones are expected to have.
    reply_bytes: usize,
    active_at: Instant,
}

impl Task {
    async fn run(mut self) {
        let mut ticks = interval((self.shared.lease / 12).min(Duration::from_secs(5)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.shared.state.lock().closing {
            self.start_polls();
            self.start_deletes();
            self.start_renewals();
            let shared = Arc::clone(&self.shared);
            tokio::select! {
                () = self.finish_a_call() => {}
                () = shared.for_task.notified() => {}
                now = ticks.tick() => self.due.extend(shared.state.lock().leases.due(now)),
            }
        }
        let _ = timeout(CLOSE_TIMEOUT, self.finish_calls()).await;
        self.give_back().await;
    }

    fn start_polls(&mut self) {
        let mut state = self.shared.state.lock();
        let wait = (self.active_at.elapsed() / 10).clamp(SHORTEST_POLL, LONGEST_POLL);
        // While the engine takes nothing, the messages are better left to other nodes.
        let is_taking = !state.draining && state.unread.len() < PARALLEL_CALLS * BATCH_ENTRIES;
        let context = &self.shared.context;
        let (wanted, prefetch) = (is_taking && state.fault.is_none(), context.prefetch());
        while wanted && self.polls.len() < self.wanted_polls {
            let polls = self.polls.len();
            let room = state.leases.room(prefetch).saturating_sub(polls * BATCH_ENTRIES);
            let expected_bytes = state.leases.held_bytes() + polls * self.reply_bytes;
            if room == 0 || expected_bytes >= context.prefetch_bytes() {
                break;
            }
            let (shared, count) = (Arc::clone(&self.shared), room.min(BATCH_ENTRIES));
            self.polls.spawn(async move { shared.queue.receive(count, wait, shared.lease).await });
        }
        state.open_polls = self.polls.len();
    }

    /// A call that is not full waits for those under way, as each one is paid for.
    fn start_deletes(&mut self) {
        let leases = &mut self.shared.state.lock().leases;
        let least = |running: usize| if running == 0 { 1 } else { BATCH_ENTRIES };
        while self.deletes.len() < PARALLEL_CALLS
            && leases.waiting_deletes() >= least(self.deletes.len())
        {
            self.deletes.spawn(Arc::clone(&self.shared).delete(leases.next_deletes()));
        }
    }

    fn start_renewals(&mut self) {
        let leases = &self.shared.state.lock().leases;
        while self.renewals.len() < PARALLEL_CALLS {
            let due = std::iter::from_fn(|| self.due.pop_front());
            let handles: Vec<_> =
                due.filter(|it| leases.is_current(it)).take(BATCH_ENTRIES).collect();
            if handles.is_empty() {
                break;
            }
            self.renewals.spawn(Arc::clone(&self.shared).renew(handles));
        }
    }

    /// It is cancel-safe, and waits for ever when no call is under way.
    async fn finish_a_call(&mut self) {
        let finished = tokio::select! {
            Some(polled) = self.polls.join_next() => polled.map(|polled| self.store_polled(polled)),
            Some(deleted) = self.deletes.join_next() => deleted,
            Some(renewed) = self.renewals.join_next() => renewed,
            else => std::future::pending().await,
        };
        if let Err(error) = finished {
            let fault = Fault::retry(format!("a call to {}: {error}", self.shared.queue.label));
            self.store_polled(Err(fault));
        }
    }

    fn store_polled(&mut self, polled: Polled) {
        let mut state = self.shared.state.lock();
        state.open_polls = self.polls.len();
        match polled {
            Err(fault) => drop(state.fault.get_or_insert(fault)),
            Ok(messages) if messages.is_empty() => {
                state.seen_empty = true;
                self.wanted_polls = (self.wanted_polls / 2).max(1);
            }
            Ok(messages) => {
                if messages.len() == BATCH_ENTRIES {
                    self.wanted_polls = (self.wanted_polls + 1).min(PARALLEL_CALLS);
                }
                (state.seen_empty, self.reply_bytes, self.active_at) = (false, 0, Instant::now());
                for (handle, message) in messages {
                    let (id, size_bytes) = (handle.id.clone(), message.size_bytes());
                    self.reply_bytes += size_bytes;
                    if state.leases.receive(handle, size_bytes, self.active_at) {
                        state.unread.push_back((id, message));
                    }
                }
            }
        }
        self.shared.for_receiver.notify_one();
    }

    /// A renewal that ended after its message was given back would hide it again.
    async fn finish_calls(&mut self) {
        loop {
            self.start_deletes();
            if self.polls.is_empty() && self.deletes.is_empty() && self.renewals.is_empty() {
                return;
            }
            self.finish_a_call().await;
        }
    }

    async fn give_back(&self) {
        let handles = self.shared.state.lock().leases.unacknowledged();
        let calls = handles
            .chunks(BATCH_ENTRIES)
            .map(|some| self.shared.queue.change_visibility(some, Duration::ZERO));
        let mut calls = stream::iter(calls.collect::<Vec<_>>()).buffer_unordered(PARALLEL_CALLS);
        // After a failure, the rest come back when their leases end.
        while let Some(Ok(_)) = calls.next().await {}
    }
}

struct QueueLag {
    shared: Arc<Shared>,
    last: Option<(Instant, Option<u64>)>,
}

#[async_trait]
impl Lag for QueueLag {
    async fn measure(&mut self) -> Option<u64> {
        if self.last.is_none_or(|(at, _)| at.elapsed() >= LAG_EVERY) {
            let count = self.shared.queue.number(QueueAttributeName::ApproximateNumberOfMessages);
            self.last = Some((Instant::now(), count.await.ok()));
        }
        self.last?.1
    }
}

struct SqsReceiver {
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

impl SqsReceiver {
    fn take(&self, room: Room) -> Result<Option<Delivery>, Fault> {
        let mut state = self.shared.state.lock();
        self.shared.context.set_more_coming(!state.seen_empty || !state.unread.is_empty());
        let count = room.count(state.unread.iter().map(|(_, message)| message.size_bytes()));
        let identified = |(id, it): (String, _)| (Incoming::new(it, Identity::Id(id.clone())), id);
        let (messages, ids): (Vec<_>, _) = state.unread.drain(..count).map(identified).unzip();
        if messages.is_empty() {
            return state.fault.clone().map_or(Ok(None), Err);
        }
        self.shared.for_task.notify_one();
        let shared = Arc::clone(&self.shared);
        let ack = OnAck(move || {
            shared.state.lock().leases.acknowledge(ids);
            shared.for_task.notify_one();
            Ok(())
        });
        Ok(Some(Delivery::new(messages, ack)))
    }

    fn stop(&self) {
        self.shared.state.lock().closing = true;
        self.shared.for_task.notify_one();
    }
}

#[async_trait]
impl Receiver for SqsReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        if std::mem::take(&mut self.shared.state.lock().draining) {
            self.shared.for_task.notify_one();
        }
        loop {
            if let Some(delivery) = self.take(room)? {
                return Ok(delivery);
            }
            self.shared.for_receiver.notified().await;
        }
    }

    async fn drain(&mut self, room: Room) -> Result<Option<Delivery>, Fault> {
        self.shared.state.lock().draining = true;
        loop {
            let is_last = self.shared.state.lock().open_polls == 0;
            let delivery = self.take(room)?;
            if delivery.is_some() || is_last {
                return Ok(delivery);
            }
            self.shared.for_receiver.notified().await;
        }
    }

    /// Every poll has a time limit, so silence means that polls come back empty.
    async fn probe(&mut self) -> Result<Probe, Fault> {
        Ok(if self.task.is_finished() { Probe::Reopen } else { Probe::Idle })
    }

    fn lag(&self) -> Option<Box<dyn Lag>> {
        Some(Box::new(QueueLag { shared: self.shared.clone(), last: None }))
    }

    async fn close(mut self: Box<Self>) {
        self.stop();
        let _ = (&mut self.task).await;
    }
}

impl Drop for SqsReceiver {
    fn drop(&mut self) {
        self.stop();
    }
}
