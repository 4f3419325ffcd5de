//! Where a partition starts when it is assigned, and what is done about a gap.

use forebay_core::{Fault, SourcePartition, Timestamp};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use super::cluster::{REQUEST_TIMEOUT, Topic};
use super::group::{Client, Member, list, offset_in};
use super::progress::{Divergence, InitialOffsets};
use crate::gap::OnGap;

/// How many offsets before a commit are read again, to see that they still hold the same records.
/// The last few may be transaction markers, which a reader never sees.
const OVERLAP: i64 = 10;

/// What is known of a partition when it is assigned. Offsets are those of the next record.
#[derive(Debug, Clone, Copy, Default)]
struct PartitionOffsets {
    /// `None` while it has no leader.
    log: Option<LogOffsets>,
    committed: Option<i64>,
    /// The leader epoch of the last record before `committed`.
    epoch: Option<i32>,
    spooled: Option<i64>,
    /// Whether the group has no offset that a node committed.
    is_reset: bool,
}

#[derive(Debug, Clone, Copy)]
struct LogOffsets {
    earliest: i64,
    /// Where reading stops for now, which is at the first open transaction.
    last_stable: i64,
    /// The high watermark if it was asked for, and otherwise the same as `last_stable`.
    end: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Start {
    At(i64),
    /// Neither the group nor the spool has read this partition.
    New,
    /// The records from `next` up to the earliest were deleted before they were read.
    Gap {
        next: i64,
        earliest: i64,
    },
    /// The partition ends before `next`, so its offsets will be used again.
    Truncated {
        next: i64,
        end: i64,
    },
}

impl PartitionOffsets {
    fn next(self) -> Option<i64> {
        self.committed.max(self.spooled)
    }

    fn start(self) -> Start {
        let Some(next) = self.next() else { return Start::New };
        // Once there is a leader, it refuses an offset that it lacks, and the source starts over.
        let Some(LogOffsets { earliest, end, .. }) = self.log else { return Start::At(next) };
        match self.committed {
            _ if next > end => Start::Truncated { next, end },
            _ if next < earliest => Start::Gap { next, earliest },
            // Records that are spooled but not committed are read again, dropped as duplicates, and
            // then committed.
            Some(committed) => Start::At(committed.max(earliest)),
            None => Start::At(next),
        }
    }
}

impl Member {
    /// Records the assignment, and returns the offset at which each partition starts.
    pub fn assign_partitions(
        &self,
        client: &Client,
        partitions: &[i32],
    ) -> Result<TopicPartitionList, Fault> {
        let mut starts = TopicPartitionList::new();
        if partitions.is_empty() || self.shared.state.lock().closing {
            return Ok(starts);
        }
        let mut known = self.look_up(client, partitions).map_err(|error| self.explain(&error))?;
        self.look_past_open_transactions(partitions, &mut known)?;
        self.check_topic(client)?;
        let assignments =
            partitions.iter().zip(known).map(|(&number, known)| self.start(number, known));
        let assignments = assignments.collect::<Result<Vec<_>, _>>()?;
        for (&partition, (offset, initial)) in partitions.iter().zip(assignments) {
            starts
                .add_partition_offset(&self.topic.name, partition, offset)
                .map_err(|error| self.explain(&error))?;
            self.shared.state.lock().progress.assign(partition, initial);
        }
        Ok(starts)
    }

    fn look_up(&self, client: &Client, partitions: &[i32]) -> KafkaResult<Vec<PartitionOffsets>> {
        let asked = list(&self.topic, partitions.iter().copied(), Offset::Invalid)?;
        let commits = client.committed_offsets(asked, REQUEST_TIMEOUT)?;
        commits.elements().iter().try_for_each(|entry| entry.error())?;
        let earliest = list_offsets(client, &self.topic, partitions, Offset::Beginning)?;
        let ends = list_offsets(client, &self.topic, partitions, Offset::End)?;
        let known = partitions.iter().zip(earliest.into_iter().zip(ends));
        let known = known.map(|(&partition, (earliest, end))| PartitionOffsets {
            log: earliest.zip(end).map(|(earliest, end)| LogOffsets {
                earliest,
                last_stable: end,
                end,
            }),
            ..self.positions(&commits, partition)
        });
        Ok(known.collect())
    }

    fn positions(&self, commits: &TopicPartitionList, partition: i32) -> PartitionOffsets {
        let mut streams = self.streams();
        let commit = commits.find_partition(&self.topic.name, partition);
        let (metadata, ended) =
            commit.map(|it| streams.follow_commit(partition, it.metadata())).unwrap_or_default();
        self.shared.state.lock().ended_streams.extend(ended);
        let is_outdated = metadata.is_of_older_topic
            || (metadata.is_ours && metadata.load < streams.load(partition));
        let by_group = offset_in(commits, &self.topic, partition).filter(|_| !is_outdated);
        let committed = by_group.max(streams.next_offset_without_id(partition));
        let epoch = metadata.epoch.filter(|_| committed == by_group);
        let (spooled, is_reset) = (streams.next_offset(partition), !metadata.is_ours);
        if is_reset && by_group < spooled {
            let message = format!(
                "the group's offsets of {} were moved back or deleted, and the records that this node \
                 has read already are not loaded again; `forebay reread` does that on purpose",
                self.topic
            );
            self.notices.record(&format!("offsets_reset:{}", self.topic.name), message);
        }
        PartitionOffsets { log: None, committed, epoch, spooled, is_reset }
    }

    /// The brokers tell a reader of committed records that a partition ends at its first open
    /// transaction. A group that read uncommitted records can be past that offset, and a watermark
    /// must wait for the records behind it.
    fn look_past_open_transactions(
        &self,
        numbers: &[i32],
        known: &mut [PartitionOffsets],
    ) -> Result<(), Fault> {
        let seems_truncated = known.iter().any(|it| matches!(it.start(), Start::Truncated { .. }));
        if !seems_truncated && !self.needs_even_partitions {
            return Ok(());
        }
        let query_client = self.topic.cluster.read_uncommitted_client()?;
        let ends = list_offsets(&query_client, &self.topic, numbers, Offset::End);
        let ends = ends.map_err(|error| self.explain(&error))?;
        for (known, end) in known.iter_mut().zip(ends) {
            known.log = known.log.zip(end).map(|(log, end)| LogOffsets { end, ..log });
        }
        Ok(())
    }

    /// The offset to fetch first, and what to expect there.
    fn start(
        &self,
        partition: i32,
        known: PartitionOffsets,
    ) -> Result<(Offset, InitialOffsets), Fault> {
        let earliest = known.log.map(|log| log.earliest);
        let end = known.log.map(|log| log.last_stable);
        let from_earliest = format!("go on from offset {}", earliest.unwrap_or(0));
        let mut unknown_start = Offset::Beginning;
        let next = match known.start() {
            Start::At(offset) => Some(offset),
            Start::New if self.new_partitions_start_at_end() => {
                unknown_start = Offset::End;
                end
            }
            Start::New => earliest,
            Start::Gap { next, earliest } => {
                let last = earliest - 1;
                let trouble =
                    format!("offsets {next} to {last} were deleted before they were read");
                self.handle_gap(partition, &trouble, &from_earliest)?;
                Some(earliest)
            }
            Start::Truncated { next, end } => {
                let trouble = format!("it was read up to offset {next}, but now ends at {end}");
                self.handle_gap(partition, &trouble, &from_earliest)?;
                // The new records may have the offsets and even the epochs of those that are gone.
                let ended = self.streams().start_load(partition, Timestamp::now());
                self.shared.state.lock().ended_streams.extend(ended);
                earliest
            }
        };
        let epoch = known.epoch.filter(|_| next.is_some() && next == known.committed);
        let overlap = if epoch.is_some() { OVERLAP } else { 0 };
        let first = next.map(|next| (next - overlap).max(earliest.unwrap_or(0)));
        let streams = self.streams();
        let (name, has_id, load) =
            (streams.name(partition), streams.has_id(), streams.load(partition));
        let source = SourcePartition { name, has_id, epoch: 0, is_reset: known.is_reset, load };
        let high_watermark = known.log.map(|log| log.end);
        let initial =
            InitialOffsets { source, next, epoch, has_overlap: first != next, end, high_watermark };
        Ok((first.map_or(unknown_start, Offset::Offset), initial))
    }

    /// The brokers lost the end of a partition, and have since given its offsets to other records.
    pub fn handle_divergence(&self, client: &Client, divergence: Divergence) -> Result<(), Fault> {
        let Divergence { partition, next } = divergence;
        let trouble = format!(
            "it was read up to offset {next}, but the brokers have since cut it short and given \
             those offsets to other records"
        );
        self.handle_gap(partition, &trouble, "go on with the records that took their place")?;
        self.forget_positions(partition);
        let sought = client.seek(&self.topic.name, partition, Offset::Beginning, REQUEST_TIMEOUT);
        sought.map_err(|error| self.explain(&error))?;
        self.shared.state.lock().progress.read_again(partition);
        Ok(())
    }

    /// Fails unless `on_gap` allows it to `go_on`.
    fn handle_gap(&self, partition: i32, trouble: &str, go_on: &str) -> Result<(), Fault> {
        let trouble = format!("partition {partition} of {} has a gap: {trouble}", self.topic);
        if self.on_gap == OnGap::Halt {
            let remedy = format!("to {go_on}, set `on_gap = \"skip\"` on the source");
            return Err(Fault::halt(format!("{trouble}; {remedy}")));
        }
        let message = format!("{trouble}; `on_gap` said to {go_on}");
        self.notices.record(&format!("gap:{partition}"), message);
        Ok(())
    }

    /// The spool would take the records at reused offsets for duplicates.
    fn forget_positions(&self, partition: i32) {
        let ended = self.streams().forget(partition);
        self.shared.state.lock().ended_streams.extend(ended);
    }

    /// Only for a consumer's first start. A partition that is added later must be read whole, and
    /// so must a topic that is created again.
    fn new_partitions_start_at_end(&self) -> bool {
        let has_read = self.shared.state.lock().progress.has_read();
        let streams = self.streams();
        self.topic.cluster.property("auto.offset.reset") == Some("latest")
            && !has_read
            && !streams.has_positions()
            && !self.first_topic_id.get().is_some_and(|id| streams.is_other_topic(id))
    }
}

/// Where each partition begins, ends or reaches a time, or `None` for one that has no leader. One
/// that has nothing so new gives the largest offset.
pub(super) fn list_offsets<C: ConsumerContext>(
    client: &BaseConsumer<C>,
    topic: &Topic,
    partitions: &[i32],
    which: Offset,
) -> KafkaResult<Vec<Option<i64>>> {
    let asked = list(topic, partitions.iter().copied(), which)?;
    let answer = match client.offsets_for_times(asked, REQUEST_TIMEOUT) {
        // This is librdkafka's answer when not one of them has a leader.
        Err(error) if error.rdkafka_error_code() == Some(Code::UnknownPartition) => {
            return Ok(vec![None; partitions.len()]);
        }
        answer => answer?,
    };
    let offsets = answer.elements().into_iter().map(|entry| match entry.error() {
        Err(error) if error.rdkafka_error_code() == Some(Code::LeaderNotAvailable) => Ok(None),
        Err(error) => Err(error),
        Ok(()) => match entry.offset() {
            Offset::Offset(offset) => Ok(Some(offset)),
            Offset::End if matches!(which, Offset::Offset(_)) => Ok(Some(i64::MAX)),
            _ => Err(KafkaError::OffsetFetch(Code::OffsetNotAvailable)),
        },
    });
    offsets.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_outside_the_partition_is_never_moved_silently() {
        let log = Some(LogOffsets { earliest: 500, last_stable: 800, end: 900 });
        let start = |committed, spooled| {
            PartitionOffsets { log, committed, spooled, ..Default::default() }.start()
        };
        assert_eq!(start(None, None), Start::New);
        assert_eq!(start(Some(100), None), Start::Gap { next: 100, earliest: 500 });
        assert_eq!(start(None, Some(499)), Start::Gap { next: 499, earliest: 500 });
        assert_eq!(start(Some(100), Some(500)), Start::At(500));
        assert_eq!(start(Some(600), Some(700)), Start::At(600));
        assert_eq!(start(Some(700), Some(100)), Start::At(700));
        assert_eq!(start(None, Some(900)), Start::At(900));
        assert_eq!(start(Some(600), Some(901)), Start::Truncated { next: 901, end: 900 });
    }

    #[test]
    fn without_a_leader_the_furthest_position_is_the_one_to_try() {
        let known = PartitionOffsets {
            committed: Some(600),
            spooled: Some(700),
            ..PartitionOffsets::default()
        };
        assert_eq!(known.start(), Start::At(700));
    }
}
