//! A topic as a source. The reading itself is in [`group`].

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::access::plain_keys;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{
    Ack, Backlog, Delivery, Durable, Fault, Identity, Incoming, Lag, Made, Message, Probe,
    Receiver, Room, Source, SourceContext, Timestamp,
};
use parking_lot::Mutex;
use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use super::cluster::{REQUEST_TIMEOUT, Topic};
use super::faults::is_timeout_or_transport;
use super::group::{self, Shared, State};
use super::native::Access;
use super::progress::DeliveredOffsets;
use super::record::RecordReader;
use super::streams::Streams;
use super::topics::{Choice, KafkaTopics};
use super::{on_thread, reread, spawn, thread_ended};
use crate::gap::OnGap;

const GROUP_PREFIX: &str = "forebay-";
/// The broker holds nothing for a record in flight. This lets a whole frame fill while one syncs.
pub(super) const MAX_IN_FLIGHT: usize = 20_000;
/// A group that takes longer to form is waited for in `receive`.
pub(super) const JOIN_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub(super) struct SourceOptions {
    /// The consumer group. Default: `forebay-CONSUMER`.
    group: Option<String>,
    /// What to do when the broker has deleted unread records. Default: `halt`.
    #[serde(default)]
    on_gap: OnGap,
    /// Several topics to read. The name in the address is then only a label.
    topics: Option<Vec<String>>,
    /// A regular expression for the whole name of each topic to read, also of those made later.
    topic_pattern: Option<String>,
}

pub(super) fn source(topic: Topic, options: &Settings) -> Made<dyn Source> {
    let SourceOptions { group, on_gap, topics, topic_pattern } = options.parse()?;
    if group.as_deref() == Some("") {
        let empty = SettingError::new("a group needs a name");
        return Err(empty.help("leave `group` out to get one for this consumer").at("group"));
    }
    let choice = Choice::new(&topic.cluster, topics.as_deref(), topic_pattern.as_deref())?;
    let (first_topic_id, others) = Default::default();
    let like = KafkaSource { topic, group, on_gap, first_topic_id, others };
    Ok(match choice {
        Some(choice) => Arc::new(KafkaTopics { like, choice }),
        None => Arc::new(like),
    })
}

#[derive(Clone)]
pub(super) struct KafkaSource {
    pub topic: Topic,
    group: Option<String>,
    pub on_gap: OnGap,
    pub first_topic_id: Arc<OnceLock<String>>,
    /// The same for each topic of a source that has many.
    others: Arc<Mutex<HashMap<String, Arc<OnceLock<String>>>>>,
}

impl KafkaSource {
    /// The same options for another topic of the cluster.
    pub fn of_topic(&self, name: &str) -> Self {
        let topic = Topic { cluster: Arc::clone(&self.topic.cluster), name: name.to_owned() };
        let first_topic_id = self.others.lock().entry(name.to_owned()).or_default().clone();
        Self { topic, first_topic_id, ..self.clone() }
    }

    fn group(&self, context: &SourceContext) -> String {
        self.group.clone().unwrap_or_else(|| default_group(context))
    }

    /// Starts a member of the group, which signals `changed` whenever it has news.
    pub fn start(
        &self,
        context: SourceContext,
        changed: Arc<Notify>,
    ) -> Result<KafkaReceiver, Fault> {
        let source = self.clone();
        let group = self.group(&context);
        let (shared, (running, ended)) =
            (Arc::new(Shared { changed, ..Shared::default() }), oneshot::channel());
        context.set_more_coming(true);
        let receiver = KafkaReceiver {
            shared: Arc::clone(&shared),
            ended,
            context: context.clone(),
            told: Backlog::Unknown,
            is_more_coming: true,
        };
        spawn("kafka-reader", move || {
            let _running = ThreadGuard { shared: Arc::clone(&shared), _until_dropped: running };
            group::run(source, &group, context, &shared);
        })?;
        Ok(receiver)
    }

    /// Assigns the partitions by hand, so the group notices nothing.
    fn peek_blocking(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let topic = &self.topic;
        let (client, partitions) = topic.query(self.group.as_deref().or(Some("forebay-peek")))?;
        let explain = |error: KafkaError| client.context().explain(topic, &error);
        let mut unread = BTreeSet::from_iter(partitions);
        let start = if self.group.is_some() { Offset::Stored } else { Offset::Beginning };
        let partitions = group::list(topic, unread.iter().copied(), start).map_err(explain)?;
        client.assign(&partitions).map_err(explain)?;

        let (mut records, mut messages) = (RecordReader::new(&topic.name), Vec::new());
        while messages.len() < count && !unread.is_empty() {
            match client.poll(REQUEST_TIMEOUT) {
                Some(Ok(record)) => messages.push(records.read(&record, Identity::None).message),
                Some(Err(KafkaError::PartitionEOF(partition))) => drop(unread.remove(&partition)),
                Some(Err(KafkaError::MessageConsumption(code)))
                    if is_timeout_or_transport(code) && code != Code::AllBrokersDown => {}
                Some(Err(error)) => return Err(explain(error)),
                None => return Err(explain(KafkaError::Global(Code::OperationTimedOut))),
            }
        }
        Ok(messages)
    }
}

#[async_trait]
impl Source for KafkaSource {
    fn identifies_messages(&self) -> bool {
        true
    }

    fn max_in_flight(&self) -> usize {
        MAX_IN_FLIGHT
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Receiver>, Fault> {
        let receiver = self.start(context, Arc::default())?;
        timeout(JOIN_TIMEOUT, receiver.joined()).await.unwrap_or(Ok(()))?;
        Ok(Box::new(receiver))
    }

    async fn test(&self) -> Result<(), Fault> {
        let topic = self.topic.clone();
        on_thread(move || topic.test(&[Access::Read])).await
    }

    async fn peek(&self, count: usize) -> Result<Vec<Message>, Fault> {
        let source = self.clone();
        on_thread(move || source.peek_blocking(count)).await
    }

    fn shares_offsets(&self) -> bool {
        true
    }

    async fn read_at(&self, partition: &str, offset: u64) -> Result<Option<Message>, Fault> {
        let Some((group, name, partition)) = Streams::parse_name(partition) else {
            return Ok(None);
        };
        let (topic, group) = (self.of_topic(name).topic, group.to_owned());
        on_thread(move || reread::read_at(&topic, &group, partition, offset.cast_signed())).await
    }

    fn split_id<'a>(&self, partition: &'a str) -> Option<(String, &'a str)> {
        Streams::split_id(partition)
    }

    async fn reread(
        &self,
        context: &SourceContext,
        since: Option<Timestamp>,
    ) -> Result<u64, Fault> {
        let (topic, group, context) = (self.topic.clone(), self.group(context), context.clone());
        on_thread(move || reread::reread(&topic, &group, &context, since)).await
    }
}

/// The group stays with the spool through a rename. A spool that was moved before it had recorded
/// its first name shows its group in its positions.
fn default_group(context: &SourceContext) -> String {
    let named = format!("{GROUP_PREFIX}{}", context.first_name);
    let groups = context.positions.keys().filter_map(|stream| Some(stream.split_once('/')?.0));
    let groups: BTreeSet<&str> = groups.collect();
    let group = match groups.first() {
        Some(only) if groups.len() == 1 && only.starts_with(GROUP_PREFIX) => (*only).to_owned(),
        _ => named,
    };
    let is_inherited = group.strip_prefix(GROUP_PREFIX) != Some(&context.consumer);
    let message = format!(
        "it reads as the group `{group}`, which only this data folder knows. Set `group = \
         \"{group}\"` on the source, or a node with another disk would read the topic again"
    );
    context.notices.set("inherited_group", is_inherited.then_some(message));
    group
}

/// Tells the receiver when the thread ends, however it does.
struct ThreadGuard {
    shared: Arc<Shared>,
    _until_dropped: oneshot::Sender<()>,
}

impl Drop for ThreadGuard {
    fn drop(&mut self) {
        self.shared.fail(thread_ended());
    }
}

/// That of the partitions which these members of the group have.
#[derive(Clone, Default)]
pub(super) struct GroupLag(pub Arc<Mutex<Vec<Arc<Shared>>>>);

#[async_trait]
impl Lag for GroupLag {
    async fn measure(&mut self) -> Option<u64> {
        let of = |shared: &Arc<Shared>| {
            let state = shared.state.lock();
            state.joined.then(|| state.progress.lag())
        };
        self.0.lock().iter().map(of).sum()
    }

    fn is_shared(&self) -> bool {
        self.0.lock().iter().any(|shared| {
            let state = shared.state.lock();
            state.progress.partitions().len() < state.partition_count
        })
    }
}

pub(super) struct KafkaReceiver {
    pub shared: Arc<Shared>,
    ended: oneshot::Receiver<()>,
    context: SourceContext,
    /// The backlog in the last delivery.
    pub told: Backlog,
    pub is_more_coming: bool,
}

impl KafkaReceiver {
    pub fn has_joined(&self) -> Result<bool, Fault> {
        let state = self.shared.state.lock();
        state.fault.clone().map_or(Ok(state.joined), Err)
    }

    async fn joined(&self) -> Result<(), Fault> {
        while !self.has_joined()? {
            self.shared.changed.notified().await;
        }
        Ok(())
    }

    /// Records that were fetched before a fault come before it: they may be gone from the broker.
    pub fn take(&mut self, room: Room) -> Result<Option<Delivery>, Fault> {
        let mut state = self.shared.state.lock();
        let is_done = state.joined && state.progress.is_drained() && state.fault.is_none();
        let backlog = |state: &State| match state.joined {
            true => state.progress.backlog(),
            false => Backlog::Unknown,
        };
        let is_told = state.progress.waiting_bytes() == 0 && backlog(&state) == self.told;
        self.is_more_coming = !is_done || !is_told;
        if !state.ended_streams.is_empty() {
            let ended_streams = std::mem::take(&mut state.ended_streams);
            return Ok(Some(Delivery { ended_streams, ..Delivery::unacknowledged(Vec::new()) }));
        }
        let (messages, delivered) = state.progress.take(room);
        if messages.is_empty() && (is_told || state.fault.is_some()) {
            return state.fault.clone().map_or(Ok(None), Err);
        }
        self.told = backlog(&state);
        self.shared.room.notify_one();
        if messages.is_empty() {
            return Ok(Some(Delivery::unacknowledged(messages).with_backlog(self.told.clone())));
        }
        let ack = OffsetsAck { shared: Arc::clone(&self.shared), delivered };
        Ok(Some(Delivery::new(messages, ack).with_backlog(self.told.clone())))
    }

    fn stop(&self) {
        self.shared.state.lock().closing = true;
        self.shared.room.notify_one();
    }
}

struct OffsetsAck {
    shared: Arc<Shared>,
    delivered: DeliveredOffsets,
}

#[async_trait]
impl Ack for OffsetsAck {
    async fn ack(self: Box<Self>, _: Durable) -> Result<(), Fault> {
        self.shared.state.lock().progress.acknowledge(&self.delivered);
        Ok(())
    }

    fn recycle(&self, stored: Vec<Incoming>) {
        self.shared.labels.keep(stored);
    }
}

#[async_trait]
impl Receiver for KafkaReceiver {
    async fn receive(&mut self, room: Room) -> Result<Delivery, Fault> {
        loop {
            let taken = self.take(room);
            self.context.set_more_coming(self.is_more_coming);
            if let Some(delivery) = taken? {
                return Ok(delivery);
            }
            self.shared.changed.notified().await;
        }
    }

    /// The thread asks the brokers about the topic all along, and fails when they are silent.
    async fn probe(&mut self) -> Result<Probe, Fault> {
        self.has_joined().map(|_| Probe::Idle)
    }

    fn lag(&self) -> Option<Box<dyn Lag>> {
        Some(Box::new(GroupLag(Arc::new(vec![self.shared.clone()].into()))))
    }

    async fn close(mut self: Box<Self>) {
        self.stop();
        let _ = (&mut self.ended).await;
    }
}

impl Drop for KafkaReceiver {
    fn drop(&mut self) {
        self.stop();
    }
}
