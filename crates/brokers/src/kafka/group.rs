//! One member of a consumer group, on a thread of its own.
//!
//! - The thread keeps polling while the engine takes nothing, so a stalled disk holds up no
//!   rebalance.
//! - librdkafka commits only the offsets that this thread hands it, and drops them with the
//!   partition. It never picks an offset by itself.
//! - A commit carries the topic's id, so that one which outlives its topic is not believed. It
//!   carries a leader epoch too, which shows when the offsets before it were used again.
//! - When a topic is deleted and created again, librdkafka goes on at the old offsets in the new
//!   topic, and only logs the new id. That line comes through the same queue as the records, and
//!   before any of the new topic's, so reading stops there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use forebay_core::{Fault, Identity, Notices, SourceContext};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientConfig, ClientContext, Message as _, Offset, TopicPartitionList};
use tokio::sync::Notify;

use super::cluster::{Topic, poll_events};
use super::faults::{ErrorRecorder, is_timeout_or_transport};
use super::native;
use super::progress::{Divergence, Progress};
use super::record::{Fetched, RecordReader, SpareLabels};
use super::source::KafkaSource;
use super::start::list_offsets;
use super::streams::Streams;
use crate::gap::OnGap;

const POLL: Duration = Duration::from_millis(200);
const CHUNK_BYTES: usize = 256 << 10;
/// Pausing throws away what librdkafka has fetched, so a short wait for room does without it.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// How often the topic's id is checked, which also shows that the brokers answer.
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// Counted for each waiting record, so that empty ones fill the buffer too.
const RECORD_OVERHEAD_BYTES: usize = 64;
/// After this long without a poll, a partition that was at its end may have a backlog.
const STALE_AFTER: Duration = Duration::from_secs(3);

/// What the thread and the receiver share.
#[derive(Default)]
pub(super) struct Shared {
    pub state: Mutex<State>,
    /// Tells the receiver of records, an assignment or the thread's end.
    pub changed: Arc<Notify>,
    /// Tells the thread of room in the buffer, or that it should end.
    pub room: Condvar,
    pub labels: SpareLabels,
}

#[derive(Default)]
pub(super) struct State {
    pub progress: Progress,
    pub joined: bool,
    /// How many the topic had when the member connected.
    pub partition_count: usize,
    pub ended_streams: Vec<String>,
    /// The first fault ends the reading.
    pub fault: Option<Fault>,
    pub closing: bool,
}

impl Shared {
    pub fn fail(&self, fault: Fault) {
        let mut state = self.state.lock();
        state.fault.get_or_insert(fault);
        // What has been fetched may be gone from the broker.
        state.progress.release(&[], Instant::now());
        drop(state);
        self.changed.notify_one();
    }
}

pub(super) struct Member {
    pub topic: Topic,
    pub on_gap: OnGap,
    pub shared: Arc<Shared>,
    pub notices: Notices,
    pub needs_even_partitions: bool,
    error_recorder: ErrorRecorder,
    streams: OnceLock<Mutex<Streams>>,
    /// The offset at which the last poll found a partition to end.
    last_end: Mutex<Option<i64>>,
    /// The topic id that librdkafka has switched to, until it is checked.
    new_topic_id: Mutex<Option<String>>,
    /// The topic's id when this source first joined its group, which may be in an earlier session.
    pub first_topic_id: Arc<OnceLock<String>>,
}

pub(super) type Client = BaseConsumer<Member>;

/// Reads until it is told to close. It then commits what is durable and leaves the group.
pub(super) fn run(source: KafkaSource, group: &str, context: SourceContext, shared: &Arc<Shared>) {
    let KafkaSource { topic, on_gap, first_topic_id, .. } = source;
    let config = match config(&topic, group, &context) {
        Ok(config) => config,
        Err(fault) => return shared.fail(fault),
    };
    let member = Member {
        topic: topic.clone(),
        on_gap,
        shared: Arc::clone(shared),
        error_recorder: ErrorRecorder::default(),
        notices: context.notices,
        needs_even_partitions: context.needs_even_partitions,
        streams: OnceLock::new(),
        last_end: Mutex::default(),
        new_topic_id: Mutex::default(),
        first_topic_id,
    };
    let client = match topic.cluster.client::<_, Client>(&config, member) {
        Ok(client) => client,
        Err(fault) => return shared.fail(fault),
    };
    let member = client.context();
    let buffer_bytes = (context.max_in_flight_bytes / 4).max(1);
    let joined = member.join(&client, group, &context.positions);
    if let Err(fault) = joined.and_then(|()| member.read(&client, buffer_bytes)) {
        shared.fail(fault);
    }
    // What was read before a fault is still spooled and acknowledged.
    shared.room.wait_while(&mut shared.state.lock(), |state| !state.closing);
    member.store_offsets(&client);
}

fn config(topic: &Topic, group: &str, context: &SourceContext) -> Result<ClientConfig, Fault> {
    let cluster = &topic.cluster;
    // A quarter of the allowance is ours, a half librdkafka's queue, and a quarter one fetch.
    let fetch_bytes = (context.max_in_flight_bytes / 4).clamp(1 << 20, 64 << 20);
    // A fetch that a few partitions fill moves on to the others only slowly.
    let mut sharing = 1;
    if context.needs_even_partitions {
        let (_, partitions) = topic.query(None)?;
        sharing = partitions.len().max(1);
    }
    let mut config = cluster.config(&[
        ("auto.commit.interval.ms", &250),
        ("check.crcs", &true),
        ("fetch.max.bytes", &fetch_bytes),
        ("fetch.queue.backoff.ms", &5),
        ("max.partition.fetch.bytes", &(fetch_bytes / sharing).clamp(16 << 10, 1 << 20)),
        // Until a new partition is found no watermark waits for it, so its rows may be late.
        ("topic.metadata.refresh.interval.ms", &CHECK_EVERY.as_millis()),
        ("queued.max.messages.kbytes", &(fetch_bytes / 512)),
        ("queued.min.messages", &context.max_in_flight.saturating_mul(2).clamp(1000, 1_000_000)),
    ]);
    if cluster.property("group.protocol") != Some("consumer") {
        // After a crash, the group waits this long for the dead member.
        let session_ms = cluster.number("session.timeout.ms").unwrap_or(10_000);
        let heartbeat_ms = cluster.number("heartbeat.interval.ms").unwrap_or(session_ms / 10 + 1);
        config.set("session.timeout.ms", session_ms.to_string());
        config.set("heartbeat.interval.ms", heartbeat_ms.to_string());
    }
    // A change of the topic's id is logged only in the context `metadata`.
    let debug = cluster.property("debug").unwrap_or("metadata");
    config
        .set("debug", format!("metadata,{debug}"))
        .set("group.id", group)
        .set("enable.auto.offset.store", "false")
        .set("enable.partition.eof", "true")
        .set("auto.offset.reset", "error")
        .remove("message.max.bytes");
    Ok(config)
}

impl Member {
    fn join(
        &self,
        client: &Client,
        group: &str,
        spool: &BTreeMap<String, u64>,
    ) -> Result<(), Fault> {
        let partitions =
            self.topic.connect(client.client(), &self.error_recorder, || poll_events(client))?;
        self.shared.state.lock().partition_count = partitions.len();
        let id = self.topic.id(client.client())?;
        let streams = Streams::new(group, &self.topic.name, &id, spool);
        self.first_topic_id.get_or_init(|| id);
        if streams.was_recreated() {
            let message = format!(
                "{} was deleted and created again; it is read from its start, and whatever the \
                 old topic held unread is gone",
                self.topic
            );
            self.notices.record("topic_recreated", message);
        }
        self.shared.state.lock().ended_streams = streams.outdated();
        self.streams.get_or_init(|| Mutex::new(streams));
        client.subscribe(&[&self.topic.name]).map_err(|error| self.explain(&error))
    }

    fn read(&self, client: &Client, buffer_bytes: usize) -> Result<(), Fault> {
        let mut poll_state = PollState {
            records: RecordReader::new(&self.topic.name),
            chunk: Vec::new(),
            polled_at: Instant::now(),
            must_find_ends: false,
        };
        let (mut paused, mut is_all_paused, mut checked_at) =
            (BTreeSet::new(), false, Instant::now());
        loop {
            let must_wait = |state: &mut State| {
                !state.closing && state.progress.waiting_bytes() >= buffer_bytes
            };
            let mut state = self.shared.state.lock();
            if !is_all_paused {
                self.shared.room.wait_while_for(&mut state, must_wait, PAUSE_AFTER);
            }
            if state.closing || state.fault.is_some() {
                return Ok(());
            }
            let (full, overfull) = (must_wait(&mut state), state.progress.overfull(buffer_bytes));
            drop(state);

            // After a pause librdkafka tells of each partition's end anew.
            is_all_paused = std::mem::take(&mut poll_state.must_find_ends) || full;
            match is_all_paused {
                true => self.pause_all(client, &mut paused),
                false => self.pause_only(client, overfull, &mut paused),
            }
            .map_err(|error| self.explain(&error))?;
            self.store_offsets(client);
            self.topic.cluster.check_token()?;
            self.fetch(client, &mut poll_state)?;
            if checked_at.elapsed() >= CHECK_EVERY {
                self.check_topic(client)?;
                checked_at = Instant::now();
                match is_all_paused {
                    true => self.ask_ends(client),
                    false => self.shared.state.lock().progress.check_silence(),
                }
            }
            self.report_stalled();
        }
    }

    /// For the lag, since only a fetch would tell. If it fails, the lag stays as it was.
    fn ask_ends(&self, client: &Client) {
        let partitions = self.shared.state.lock().progress.partitions();
        let ends = list_offsets(client, &self.topic, &partitions, Offset::End).unwrap_or_default();
        let mut state = self.shared.state.lock();
        for (partition, end) in partitions.into_iter().zip(ends) {
            state.progress.note_asked_end(partition, end.unwrap_or(-1));
        }
    }

    fn pause_all(&self, client: &Client, paused: &mut BTreeSet<i32>) -> KafkaResult<()> {
        self.shared.state.lock().progress.invalidate_ends();
        let assigned = client.assignment()?;
        paused.extend(numbers(&assigned));
        client.pause(&assigned)
    }

    /// A pause outlasts the partition's assignment, so all others that were ever paused are resumed.
    fn pause_only(
        &self,
        client: &Client,
        wanted: BTreeSet<i32>,
        paused: &mut BTreeSet<i32>,
    ) -> KafkaResult<()> {
        if wanted == *paused {
            return Ok(());
        }
        let listed = |partitions| list(&self.topic, partitions, Offset::Invalid);
        client.resume(&listed(&*paused - &wanted)?)?;
        client.pause(&listed(&wanted - &*paused)?)?;
        *paused = wanted;
        Ok(())
    }

    /// Buffers a chunk of records. A poll that serves a rebalance ends the chunk.
    fn fetch(&self, client: &Client, poll_state: &mut PollState) -> Result<(), Fault> {
        let (mut wait, mut chunk_bytes, mut error) = (POLL, 0, None);
        poll_state.records.restock(&self.shared.labels);
        while chunk_bytes < CHUNK_BYTES && error.is_none() {
            let polled = client.poll(std::mem::take(&mut wait));
            let new_topic_id = self.new_topic_id.lock().take();
            if let Some(Err(fault)) = new_topic_id.map(|id| self.check_topic_id(&id)) {
                // The chunk has the old topic's last records.
                self.buffer(client, poll_state);
                return Err(fault);
            }
            match polled {
                None => break,
                Some(Err(event)) => error = Some(event),
                Some(Ok(record)) => {
                    let (partition, offset) = (record.partition(), record.offset());
                    let incoming = poll_state.records.read(&record, Identity::None);
                    let size_bytes = incoming.message.size_bytes() + RECORD_OVERHEAD_BYTES;
                    chunk_bytes += size_bytes;
                    let epoch = native::leader_epoch(&record);
                    let fetched = Fetched { incoming, partition, offset, epoch, size_bytes };
                    poll_state.chunk.push(fetched);
                }
            }
        }
        if chunk_bytes == 0 {
            self.shared.labels.clear();
        }
        let divergences = self.buffer(client, poll_state);
        error.map_or(Ok(()), |error| self.handle_error(client, &error, poll_state))?;
        divergences
            .into_iter()
            .try_for_each(|divergence| self.handle_divergence(client, divergence))
    }

    /// Hands the chunk to the receiver, together with where each partition ends by now.
    fn buffer(&self, client: &Client, poll_state: &mut PollState) -> Vec<Divergence> {
        let partitions = self.shared.state.lock().progress.partitions();
        let ends = native::high_watermarks(client.client(), &self.topic.name, partitions);
        let mut state = self.shared.state.lock();
        ends.into_iter().for_each(|(it, end)| state.progress.note_high_watermark(it, end));
        if std::mem::replace(&mut poll_state.polled_at, Instant::now()).elapsed() > STALE_AFTER {
            state.progress.invalidate_ends();
            poll_state.must_find_ends = true;
        }
        self.shared.changed.notify_one();
        state.progress.add(poll_state.chunk.drain(..), poll_state.polled_at)
    }

    fn handle_error(
        &self,
        client: &Client,
        error: &KafkaError,
        poll_state: &mut PollState,
    ) -> Result<(), Fault> {
        if let KafkaError::PartitionEOF(partition) = *error {
            let positions = client.position().map_err(|error| self.explain(&error))?;
            let position = offset_in(&positions, &self.topic, partition);
            // The position stops at the last record, and compaction can leave offsets after that.
            let position = position.max(self.last_end.lock().take());
            self.shared.state.lock().progress.reached_end(partition, position);
            self.shared.changed.notify_one();
            return Ok(());
        }
        match error.rdkafka_error_code() {
            Some(Code::AllBrokersDown) => Err(self.explain(error)),
            // One broker of several is away, or the group must be joined again: librdkafka copes.
            Some(code)
                if is_timeout_or_transport(code)
                    || matches!(code, Code::Resolve | Code::PollExceeded) =>
            {
                poll_state.must_find_ends = true;
                Ok(())
            }
            _ => Err(self.explain(error)),
        }
    }

    pub fn check_topic(&self, client: &Client) -> Result<(), Fault> {
        self.check_topic_id(&self.topic.id(client.client())?)
    }

    fn check_topic_id(&self, id: &str) -> Result<(), Fault> {
        if self.streams().check_id(id) {
            return Ok(());
        }
        Err(Fault::retry(format!("{} was deleted and created again", self.topic)))
    }

    fn report_stalled(&self) {
        let stalled = self.shared.state.lock().progress.stalled();
        let message = (!stalled.is_empty()).then(|| {
            format!(
                "partitions {stalled:?} of {} cannot be read for now, and a watermark waits for \
                 them; look for a missing or unreachable leader, or a transaction that stays open",
                self.topic
            )
        });
        self.notices.set(&format!("stalled_partitions:{}", self.topic.name), message);
    }

    fn store_offsets(&self, client: &Client) {
        let committable = self.shared.state.lock().progress.committable();
        if committable.is_empty() {
            return;
        }
        let mut offsets = TopicPartitionList::new();
        let listed = committable.into_iter().try_for_each(|(partition, commit)| {
            let mut entry = offsets.add_partition(&self.topic.name, partition);
            entry.set_metadata(self.streams().commit_metadata(partition, commit.epoch));
            entry.set_offset(Offset::Offset(commit.next))
        });
        if let Err(error) = listed.and_then(|()| client.store_offsets(&offsets)) {
            tracing::debug!("offsets of {} were not stored: {error}", self.topic);
        }
    }

    /// To hold both this lock and the shared state's, take this one first.
    pub fn streams(&self) -> MutexGuard<'_, Streams> {
        self.streams.get().expect("they are named before the group is joined").lock()
    }

    pub fn explain(&self, error: &KafkaError) -> Fault {
        self.error_recorder.explain(&self.topic, error)
    }
}

struct PollState {
    records: RecordReader,
    chunk: Vec<Fetched>,
    polled_at: Instant,
    /// Whether the end offsets may be stale, so that each partition's end must be found again.
    must_find_ends: bool,
}

impl ConsumerContext for Member {
    fn rebalance(&self, client: &Client, event: RDKafkaRespErr, moved: &mut TopicPartitionList) {
        let cooperative = matches!(client.rebalance_protocol(), RebalanceProtocol::Cooperative);
        let answered = if event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            let starts = self.assign_partitions(client, &numbers(moved)).unwrap_or_else(|fault| {
                self.shared.fail(fault);
                TopicPartitionList::new()
            });
            self.shared.state.lock().joined = true;
            if cooperative { client.incremental_assign(&starts) } else { client.assign(&starts) }
        } else {
            let lost = client.assignment_lost();
            if !lost {
                self.store_offsets(client);
            }
            let mut state = self.shared.state.lock();
            state.progress.revoke(&numbers(moved));
            state.joined &= cooperative && !lost;
            drop(state);
            if cooperative { client.incremental_unassign(moved) } else { client.unassign() }
        };
        if let Err(error) = answered {
            self.shared.fail(self.explain(&error));
        }
        self.shared.changed.notify_one();
    }

    /// librdkafka tries a failed commit again, and only a missing permission makes it fail for
    /// good.
    fn commit_callback(&self, result: KafkaResult<()>, _: &TopicPartitionList) {
        let Err(error) = result else { return };
        let denied = [Code::GroupAuthorizationFailed, Code::TopicAuthorizationFailed];
        if error.rdkafka_error_code().is_some_and(|code| denied.contains(&code)) {
            self.shared.fail(self.explain(&error));
        }
    }
}

impl ClientContext for Member {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, line: &str) {
        if let Some(id) = native::new_topic_id_in(line) {
            *self.new_topic_id.lock() = Some(id);
        }
        self.error_recorder.log(level, facility, line);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() == Some(Code::PartitionEOF) {
            *self.last_end.lock() = native::end_offset_in(reason);
        }
        self.error_recorder.error(error, reason);
    }
}

pub(super) fn list(
    topic: &Topic,
    partitions: impl IntoIterator<Item = i32>,
    offset: Offset,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for partition in partitions {
        list.add_partition_offset(&topic.name, partition, offset)?;
    }
    Ok(list)
}

fn numbers(list: &TopicPartitionList) -> Vec<i32> {
    list.elements().iter().map(|entry| entry.partition()).collect()
}

pub(super) fn offset_in(list: &TopicPartitionList, topic: &Topic, partition: i32) -> Option<i64> {
    list.find_partition(&topic.name, partition)?.offset().to_raw().filter(|offset| *offset >= 0)
}
