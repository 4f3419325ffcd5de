//! Reading a topic outside its group: one record, or all of it again on purpose.

use forebay_core::{Fault, Identity, Message, SourceContext, Timestamp};
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message as _, Offset, TopicPartitionList};

use super::cluster::{REQUEST_TIMEOUT, Topic};
use super::faults::is_timeout_or_transport;
use super::group::list;
use super::record::RecordReader;
use super::start::list_offsets;
use super::streams::Streams;

pub(super) fn read_at(
    topic: &Topic,
    group: &str,
    partition: i32,
    offset: i64,
) -> Result<Option<Message>, Fault> {
    let (client, partitions) = topic.query(Some(group))?;
    if !partitions.contains(&partition) {
        return Ok(None);
    }
    let explain = |error: KafkaError| client.context().explain(topic, &error);
    client
        .assign(&list(topic, [partition], Offset::Offset(offset)).map_err(explain)?)
        .map_err(explain)?;
    loop {
        match client.poll(REQUEST_TIMEOUT) {
            Some(Ok(record)) if record.offset() == offset => {
                return Ok(Some(
                    RecordReader::new(&topic.name).read(&record, Identity::None).message,
                ));
            }
            Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => return Ok(None),
            Some(Err(KafkaError::MessageConsumption(code)))
                if is_timeout_or_transport(code) && code != Code::AllBrokersDown => {}
            Some(Err(error)) => return Err(explain(error)),
            None => return Err(explain(KafkaError::Global(Code::OperationTimedOut))),
        }
    }
}

/// Commits the offsets to start at, each with a new load. Returns how many offsets follow them.
pub(super) fn reread(
    topic: &Topic,
    group: &str,
    context: &SourceContext,
    since: Option<Timestamp>,
) -> Result<u64, Fault> {
    let now = Timestamp::now();
    let (client, partitions) = topic.query(Some(group))?;
    let explain = |error: KafkaError| client.context().explain(topic, &error);
    let id = topic.id(client.client())?;
    let mut streams = Streams::new(group, &topic.name, &id, &context.positions);
    let asked = list(topic, partitions.iter().copied(), Offset::Invalid).map_err(explain)?;
    let commits = client.committed_offsets(asked, REQUEST_TIMEOUT).map_err(explain)?;
    let from = since.map_or(Offset::Beginning, |it| Offset::Offset(it.as_micros().max(0) / 1000));
    let starts = list_offsets(&client, topic, &partitions, from).map_err(explain)?;
    let ends = list_offsets(&client, topic, &partitions, Offset::End).map_err(explain)?;
    let (mut offsets, mut count) = (TopicPartitionList::new(), 0);
    for (&partition, (start, end)) in partitions.iter().zip(starts.into_iter().zip(ends)) {
        let leaderless = || Fault::retry(format!("partition {partition} of {topic} has no leader"));
        let (start, end) = start.zip(end).ok_or_else(leaderless)?;
        if let Some(commit) = commits.find_partition(&topic.name, partition) {
            streams.follow_commit(partition, commit.metadata());
        }
        streams.start_load(partition, now);
        let mut entry = offsets.add_partition(&topic.name, partition);
        entry.set_metadata(streams.commit_metadata(partition, None));
        entry.set_offset(Offset::Offset(start.min(end))).map_err(explain)?;
        count += start.min(end).abs_diff(end);
    }
    match client.commit(&offsets, CommitMode::Sync) {
        Err(KafkaError::ConsumerCommit(
            Code::UnknownMemberId | Code::IllegalGeneration | Code::RebalanceInProgress,
        )) => Err(Fault::halt(format!(
            "the group `{group}` still has members; stop this consumer on every other node, and try \
             again. A node that was killed counts until its session times out"
        ))),
        committed => committed.map(|()| count).map_err(explain),
    }
}
