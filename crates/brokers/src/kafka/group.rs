//! One member of a consumer group, on a thread of its own.
//!
//! - The thread keeps polling while the engine takes nothing, so a stalled disk holds up no
//!   rebalance.
//! - librdkafka commits only the offsets that this thread hands it, and drops them with the
//!   partition. It never picks an offset by itself.
//! - A commit carries the topic's id, so that one which outlives its topic is not believed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use forebay_core::{Fault, Identity, SourceContext};
use parking_lot::{Condvar, Mutex};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientConfig, ClientContext, Message as _, Offset, TopicPartitionList};
use tokio::sync::Notify;

use super::cluster::{PATIENCE, Topic, serve_events};
use super::faults::{Witness, is_vague};
use super::progress::{Fetched, Known, Progress, Start};
use super::record::RecordReader;
use super::source::OnGap;

const POLL: Duration = Duration::from_millis(200);
const CHUNK_BYTES: usize = 256 << 10;
/// Pausing throws away what librdkafka has fetched, so a short wait for room does without it.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// How often the topic's id is checked, which also shows that the brokers answer.
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// Counted for each waiting record, so that empty ones fill the buffer too.
const RECORD_OVERHEAD_BYTES: usize = 64;
const COMMIT_NOTE: &str = "forebay topic ";

/// What the thread and the receiver share.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) state: Mutex<State>,
    /// Tells the receiver of records, an assignment or the thread's end.
    pub(super) changed: Notify,
    /// Tells the thread of room in the buffer, or that it should end.
    pub(super) room: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) progress: Progress,
    pub(super) joined: bool,
    pub(super) ended_streams: Vec<String>,
    /// The first fault ends the reading.
    pub(super) fault: Option<Fault>,
    pub(super) closing: bool,
}

impl Shared {
    pub(super) fn fail(&self, fault: Fault) {
        self.state.lock().fault.get_or_insert(fault);
        self.changed.notify_one();
    }
}

pub(super) struct Member {
    topic: Topic,
    group: String,
    on_gap: OnGap,
    shared: Arc<Shared>,
    witness: Witness,
    topic_id: OnceLock<String>,
    /// The last offset that the spool held of each stream when the source was opened.
    spooled: Mutex<BTreeMap<String, u64>>,
}

type Client = BaseConsumer<Member>;

/// Reads until it is told to close. It then commits what is durable and leaves the group.
pub(super) fn run(
    topic: Topic,
    group: String,
    on_gap: OnGap,
    context: SourceContext,
    shared: &Arc<Shared>,
) {
    let config = config(&topic, &group, &context);
    let member = Member {
        topic: topic.clone(),
        group,
        on_gap,
        shared: Arc::clone(shared),
        witness: Witness::default(),
        topic_id: OnceLock::new(),
        spooled: Mutex::new(context.positions),
    };
    let client: Client = match config.create_with_context(member) {
        Ok(client) => client,
        Err(error) => return shared.fail(topic.cluster.unusable(&error)),
    };
    let member = client.context();
    let buffer_bytes = (context.max_in_flight_bytes / 4).max(1);
    if let Err(fault) = member.join(&client).and_then(|()| member.read(&client, buffer_bytes)) {
        shared.fail(fault);
    }
    // What was read before a fault is still spooled and acknowledged.
    shared.room.wait_while(&mut shared.state.lock(), |state| !state.closing);
    member.hand_over_offsets(&client);
}

fn config(topic: &Topic, group: &str, context: &SourceContext) -> ClientConfig {
    let cluster = &topic.cluster;
    // A quarter of the allowance is ours, a half librdkafka's queue, and a quarter one fetch.
    let fetch_bytes = (context.max_in_flight_bytes / 4).clamp(1 << 20, 64 << 20);
    let mut config = cluster.config(&[
        ("auto.commit.interval.ms", &250),
        ("check.crcs", &true),
        ("fetch.max.bytes", &fetch_bytes),
        ("fetch.queue.backoff.ms", &5),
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
    config
        .set("group.id", group)
        .set("enable.auto.offset.store", "false")
        .set("enable.partition.eof", "true")
        .set("auto.offset.reset", "error")
        .remove("message.max.bytes");
    config
}

impl Member {
    fn join(&self, client: &Client) -> Result<(), Fault> {
        self.topic.reach(client.client(), || serve_events(client))?;
        self.check_topic(client)?;
        let (family, current) = (self.stream_family(), self.stream_prefix());
        let mut earlier: Vec<String> = self.spooled.lock().keys().cloned().collect();
        earlier.retain(|stream| stream.starts_with(&family) && !stream.starts_with(&current));
        if !earlier.is_empty() {
            tracing::warn!(
                "{} was deleted and created again; it is read from its start, and whatever the \
                 old topic held unread is gone",
                self.topic
            );
            self.shared.state.lock().ended_streams = earlier;
        }
        client.subscribe(&[&self.topic.name]).map_err(|error| self.explain(&error))
    }

    fn read(&self, client: &Client, buffer_bytes: usize) -> Result<(), Fault> {
        let mut reading = Reading {
            records: RecordReader::new(&self.topic.name),
            streams: BTreeMap::new(),
            chunk: Vec::new(),
        };
        let (mut paused, mut checked_at) = (BTreeSet::new(), Instant::now());
        loop {
            let must_wait = |state: &mut State| {
                !state.closing && state.progress.waiting_bytes() >= buffer_bytes
            };
            let mut state = self.shared.state.lock();
            if paused.is_empty() {
                self.shared.room.wait_while_for(&mut state, must_wait, PAUSE_AFTER);
            }
            if state.closing || state.fault.is_some() {
                return Ok(());
            }
            let full = must_wait(&mut state);
            drop(state);

            self.throttle(client, full, &mut paused).map_err(|error| self.explain(&error))?;
            self.hand_over_offsets(client);
            self.fetch(client, &mut reading)?;
            if checked_at.elapsed() >= CHECK_EVERY {
                self.check_topic(client)?;
                checked_at = Instant::now();
            }
        }
    }

    /// A pause outlasts the partition's assignment, so all that were ever paused are resumed.
    fn throttle(&self, client: &Client, full: bool, paused: &mut BTreeSet<i32>) -> KafkaResult<()> {
        if full {
            let assigned = client.assignment()?;
            paused.extend(numbers(&assigned));
            client.pause(&assigned)
        } else if paused.is_empty() {
            Ok(())
        } else {
            client.resume(&list(&self.topic, std::mem::take(paused), Offset::Invalid)?)
        }
    }

    /// Buffers a chunk of records. A poll that serves a rebalance ends the chunk.
    fn fetch(&self, client: &Client, reading: &mut Reading) -> Result<(), Fault> {
        let (mut wait, mut chunk_bytes, mut error) = (POLL, 0, None);
        while chunk_bytes < CHUNK_BYTES && error.is_none() {
            match client.poll(std::mem::take(&mut wait)) {
                None => break,
                Some(Err(event)) => error = Some(event),
                Some(Ok(record)) => {
                    let (partition, offset) = (record.partition(), record.offset());
                    let stream = reading.streams.entry(partition);
                    let stream =
                        Arc::clone(stream.or_insert_with(|| self.stream(partition).into()));
                    let identity = Identity::Position { stream, position: offset.unsigned_abs() };
                    let incoming = reading.records.read(&record, identity);
                    let size_bytes = incoming.message.size_bytes() + RECORD_OVERHEAD_BYTES;
                    chunk_bytes += size_bytes;
                    reading.chunk.push(Fetched { incoming, partition, offset, size_bytes });
                }
            }
        }
        if !reading.chunk.is_empty() {
            self.shared.state.lock().progress.add(reading.chunk.drain(..));
            self.shared.changed.notify_one();
        }
        error.map_or(Ok(()), |error| self.consider(client, &error))
    }

    fn consider(&self, client: &Client, error: &KafkaError) -> Result<(), Fault> {
        if let KafkaError::PartitionEOF(partition) = *error {
            let positions = client.position().map_err(|error| self.explain(&error))?;
            let position = offset_in(&positions, &self.topic, partition);
            self.shared.state.lock().progress.reached_end(partition, position);
            self.shared.changed.notify_one();
            return Ok(());
        }
        match error.rdkafka_error_code() {
            Some(Code::AllBrokersDown) => Err(self.explain(error)),
            // One broker of several is away, or the group must be joined again: librdkafka copes.
            Some(code) if is_vague(code) || matches!(code, Code::Resolve | Code::PollExceeded) => {
                Ok(())
            }
            _ => Err(self.explain(error)),
        }
    }

    fn check_topic(&self, client: &Client) -> Result<(), Fault> {
        let id = self.topic.id(client.client())?;
        if *self.topic_id.get_or_init(|| id.clone()) == id {
            return Ok(());
        }
        Err(Fault::retry(format!("{} was deleted and created again", self.topic)))
    }

    fn hand_over_offsets(&self, client: &Client) {
        let committable = self.shared.state.lock().progress.committable();
        if committable.is_empty() {
            return;
        }
        let mut offsets = TopicPartitionList::new();
        let listed = committable.into_iter().try_for_each(|(partition, next)| {
            let mut entry = offsets.add_partition(&self.topic.name, partition);
            entry.set_metadata(self.commit_note());
            entry.set_offset(Offset::Offset(next))
        });
        if let Err(error) = listed.and_then(|()| client.store_offsets(&offsets)) {
            tracing::debug!("offsets of {} were not stored: {error}", self.topic);
        }
    }

    /// Claims the partitions, and says where each one starts.
    fn claim(&self, client: &Client, partitions: &[i32]) -> Result<TopicPartitionList, Fault> {
        let mut starts = TopicPartitionList::new();
        if partitions.is_empty() || self.shared.state.lock().closing {
            return Ok(starts);
        }
        let known = self.look_up(client, partitions).map_err(|error| self.explain(&error))?;
        self.check_topic(client)?;
        let offsets =
            partitions.iter().zip(&known).map(|(&number, known)| self.start(number, *known));
        let offsets = offsets.collect::<Result<Vec<_>, _>>()?;
        for ((&partition, start), known) in partitions.iter().zip(offsets).zip(known) {
            starts
                .add_partition_offset(&self.topic.name, partition, Offset::Offset(start))
                .map_err(|error| self.explain(&error))?;
            self.shared.state.lock().progress.assign(partition, start, known.end);
        }
        Ok(starts)
    }

    fn look_up(&self, client: &Client, partitions: &[i32]) -> KafkaResult<Vec<Known>> {
        let all = |offset| list(&self.topic, partitions.iter().copied(), offset);
        let commits = client.committed_offsets(all(Offset::Invalid)?, PATIENCE)?;
        let earliest = client.offsets_for_times(all(Offset::Beginning)?, PATIENCE)?;
        let ends = client.offsets_for_times(all(Offset::End)?, PATIENCE)?;
        for answer in [&commits, &earliest, &ends] {
            answer.elements().iter().try_for_each(|entry| entry.error())?;
        }
        let known = partitions.iter().map(|&partition| {
            let offset = |answer| offset_in(answer, &self.topic, partition);
            let unanswered = || KafkaError::OffsetFetch(Code::OffsetNotAvailable);
            let commit = commits.find_partition(&self.topic.name, partition);
            let of_older_topic = commit.is_some_and(|commit| {
                commit.metadata().starts_with(COMMIT_NOTE)
                    && commit.metadata() != self.commit_note()
            });
            let spooled = self.spooled.lock().get(&self.stream(partition)).copied();
            Ok(Known {
                earliest: offset(&earliest).ok_or_else(unanswered)?,
                end: offset(&ends).ok_or_else(unanswered)?,
                committed: offset(&commits).filter(|_| !of_older_topic),
                spooled: spooled.and_then(|last| i64::try_from(last).ok()?.checked_add(1)),
            })
        });
        known.collect()
    }

    fn start(&self, partition: i32, known: Known) -> Result<i64, Fault> {
        let Known { earliest, end, .. } = known;
        let start = known.start();
        let trouble = match start {
            Start::At(offset) => return Ok(offset),
            Start::New => {
                return Ok(if self.new_partitions_start_at_end() { end } else { earliest });
            }
            Start::Gap { next } => {
                format!("offsets {next} to {} were deleted before they were read", earliest - 1)
            }
            Start::Rewound { next } => {
                format!("it was read up to offset {next}, but now ends at {end}")
            }
        };
        let trouble = format!("partition {partition} of {} has a gap: {trouble}", self.topic);
        if self.on_gap == OnGap::Halt {
            return Err(Fault::halt(format!(
                "{trouble}; to go on from offset {earliest}, set `on_gap = \"skip\"` on the source"
            )));
        }
        tracing::warn!("{trouble}; going on from offset {earliest}, as `on_gap` says");
        if let Start::Rewound { .. } = start {
            // The spool would take the records at reused offsets for duplicates.
            self.spooled.lock().remove(&self.stream(partition));
            self.shared.state.lock().ended_streams.push(self.stream(partition));
        }
        Ok(earliest)
    }

    /// Only for a consumer's first start: a partition that is added later must be read whole.
    fn new_partitions_start_at_end(&self) -> bool {
        let family = self.stream_family();
        self.topic.cluster.property("auto.offset.reset") == Some("latest")
            && !self.shared.state.lock().progress.has_read()
            && !self.spooled.lock().keys().any(|stream| stream.starts_with(&family))
    }

    /// Stream names are stored in the spool: `GROUP/TOPIC/TOPIC_ID/PARTITION`.
    fn stream(&self, partition: i32) -> String {
        format!("{}{partition}", self.stream_prefix())
    }

    fn stream_prefix(&self) -> String {
        format!("{}{}/", self.stream_family(), self.topic_id())
    }

    fn stream_family(&self) -> String {
        format!("{}/{}/", self.group, self.topic.name)
    }

    fn commit_note(&self) -> String {
        format!("{COMMIT_NOTE}{}", self.topic_id())
    }

    fn topic_id(&self) -> &str {
        self.topic_id.get().map_or("", String::as_str)
    }

    fn explain(&self, error: &KafkaError) -> Fault {
        self.witness.explain(&self.topic, error)
    }
}

struct Reading {
    records: RecordReader,
    streams: BTreeMap<i32, Arc<str>>,
    chunk: Vec<Fetched>,
}

impl ConsumerContext for Member {
    fn rebalance(&self, client: &Client, event: RDKafkaRespErr, moved: &mut TopicPartitionList) {
        let cooperative = matches!(client.rebalance_protocol(), RebalanceProtocol::Cooperative);
        let answered = if event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            let starts = self.claim(client, &numbers(moved)).unwrap_or_else(|fault| {
                self.shared.fail(fault);
                TopicPartitionList::new()
            });
            self.shared.state.lock().joined = true;
            if cooperative { client.incremental_assign(&starts) } else { client.assign(&starts) }
        } else {
            let lost = client.assignment_lost();
            if !lost {
                self.hand_over_offsets(client);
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

    /// librdkafka tries a failed commit again, which only a missing permission makes hopeless.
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
        self.witness.log(level, facility, line);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.witness.error(error, reason);
    }
}

impl AsRef<Witness> for Member {
    fn as_ref(&self) -> &Witness {
        &self.witness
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

fn offset_in(list: &TopicPartitionList, topic: &Topic, partition: i32) -> Option<i64> {
    list.find_partition(&topic.name, partition)?.offset().to_raw().filter(|offset| *offset >= 0)
}
