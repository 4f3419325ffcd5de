//! How far each partition has been read, and which offset may be committed. No I/O.
//!
//! - An offset is committable only when every record before it is durable.
//! - Each assignment of a partition has a number. An acknowledgement counts only for the assignment
//!   that its records were read under, so a late one cannot move another member's offset.
//! - A partition has a backlog unless it is known to have none.
//!
//! Every offset here is that of the next record to read, as in Kafka's commits.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use forebay_core::{
    Backlog, Identity, Incoming, Offset, PartitionId, Room, SourcePartition, Timestamp,
};

use super::key_changes::{KeyChanges, Reach};
use super::record::Fetched;

/// A partition with a backlog is reported as stalled once it has given nothing for this many
/// checks.
pub(super) const SILENT_CHECKS: u32 = 6;

/// A partition's offsets at the time when it is assigned.
#[derive(Debug, Clone)]
pub(super) struct InitialOffsets {
    pub source: SourcePartition,
    /// `None` for a new partition that has no leader.
    pub next: Option<i64>,
    /// The leader epoch of the last record before `next`.
    pub epoch: Option<i32>,
    /// Whether the fetching starts before `next`.
    pub has_overlap: bool,
    /// Where reading stops for now. `None` if it has no leader.
    pub end: Option<i64>,
    /// Past `end` if a transaction is known to be open.
    pub high_watermark: Option<i64>,
}

/// The log was truncated and written again: an offset before `next` now holds another record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Divergence {
    pub partition: i32,
    pub next: i64,
}

/// An offset, and the leader epoch of the last record before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Commit {
    pub next: i64,
    pub epoch: Option<i32>,
}

/// What to do with a record that lies before the assignment's start but has a newer leader epoch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OnDivergence {
    Report,
    /// It has been reported, and the partition gives nothing until it is read again.
    Wait,
    Take,
}

struct Assignment {
    number: u64,
    id: PartitionId,
    stream: Arc<str>,
    /// As the last record had it.
    source: Arc<SourcePartition>,
    /// The offset after the last record that was seen, be it one from before the start.
    seen: i64,
    /// The end as it was last asked for while the partition was paused.
    asked_end: i64,
    start: Commit,
    on_divergence: OnDivergence,
    fetched: i64,
    durable: Commit,
    /// Past `fetched` when transaction markers or aborted records end the partition.
    scanned: i64,
    stored: Option<Commit>,
    /// The end offset at assignment. Reaching it shows the end without waiting for an empty fetch.
    first_end: i64,
    /// Whether nothing more can be read for now.
    at_end: bool,
    /// How many of the waiting and held records are its own.
    waiting: usize,
    /// That of the last record that was fetched.
    published_at: Option<Timestamp>,
    /// Where the brokers last said that it ends, open transactions included.
    high_watermark: i64,
    /// The high watermark at assignment. The one that librdkafka has cached can be older.
    first_high_watermark: i64,
    /// Whether `high_watermark` is recent enough to be trusted.
    is_end_known: bool,
    silent_checks: u32,
}

impl Assignment {
    /// `seen` is where the record before it ended.
    fn label(&mut self, record: &mut Fetched, seen: i64) {
        let epoch = record.epoch.map_or(0, |it| it.unsigned_abs().into());
        let is_reset = self.source.is_reset && record.offset < self.first_end;
        if (epoch, is_reset) != (self.source.epoch, self.source.is_reset) {
            self.source = Arc::new(SourcePartition { epoch, is_reset, ..(*self.source).clone() });
        }
        let at = record.offset.unsigned_abs();
        let from = u64::try_from(seen).map_or(at, |seen| seen.min(at));
        record.incoming.identity = Identity::Position { stream: self.stream.clone(), position: at };
        record.incoming.offset = Some(Offset { partition: self.source.clone(), from, at });
    }

    fn has_more_at_broker(&self) -> bool {
        !self.is_end_known || self.fetched.max(self.scanned) < self.high_watermark
    }
}

/// For each partition in a delivery, its assignment's number and the commit after its last record.
#[derive(Debug, Default)]
pub(super) struct DeliveredOffsets(BTreeMap<i32, (u64, Commit)>);

#[derive(Default)]
pub(super) struct Progress {
    assignments: BTreeMap<i32, Assignment>,
    assignments_made: u64,
    waiting: VecDeque<Fetched>,
    waiting_bytes: usize,
    key_changes: KeyChanges,
    has_read: bool,
}

impl Progress {
    pub fn assign(&mut self, partition: i32, initial: InitialOffsets) {
        let InitialOffsets { source, next, epoch, has_overlap, end, high_watermark } = initial;
        let start = Commit { next: next.unwrap_or(-1), epoch };
        self.assignments_made += 1;
        let assignment = Assignment {
            number: self.assignments_made,
            id: PartitionId::of(&source.name),
            stream: source.name.as_str().into(),
            source: Arc::new(source),
            seen: start.next,
            asked_end: -1,
            start,
            on_divergence: OnDivergence::Report,
            fetched: start.next,
            durable: start,
            scanned: start.next,
            stored: None,
            first_end: end.unwrap_or(-1),
            at_end: end.is_some_and(|end| start.next > end || (start.next == end && !has_overlap)),
            waiting: 0,
            published_at: None,
            high_watermark: high_watermark.unwrap_or(-1),
            first_high_watermark: high_watermark.unwrap_or(-1),
            is_end_known: end.is_some(),
            silent_checks: if end.is_some() { 0 } else { SILENT_CHECKS },
        };
        self.assignments.insert(partition, assignment);
    }

    /// Records that the engine has not taken yet are left to the partition's next owner.
    pub fn revoke(&mut self, partitions: &[i32]) {
        self.assignments.retain(|partition, _| !partitions.contains(partition));
        self.key_changes.revoke(partitions);
        self.waiting.retain(|record| self.assignments.contains_key(&record.partition));
        self.waiting_bytes = self.waiting.iter().map(|record| record.size_bytes).sum();
    }

    pub fn partitions(&self) -> Vec<i32> {
        self.assignments.keys().copied().collect()
    }

    /// Leaves out the records from before each assignment's start, unless their offsets were
    /// reused.
    pub fn add(&mut self, records: impl Iterator<Item = Fetched>, now: Instant) -> Vec<Divergence> {
        let mut divergences = Vec::new();
        for mut record in records {
            let assignment = self.assignments.get_mut(&record.partition);
            let Some(assignment) = assignment.filter(|it| it.on_divergence != OnDivergence::Wait)
            else {
                continue;
            };
            (assignment.at_end, assignment.silent_checks) =
                (record.offset + 1 == assignment.first_end, 0);
            let seen = std::mem::replace(&mut assignment.seen, record.offset + 1);
            if record.offset < assignment.start.next {
                if record.epoch <= assignment.start.epoch {
                    continue;
                }
                if assignment.on_divergence == OnDivergence::Report {
                    (assignment.on_divergence, assignment.at_end) = (OnDivergence::Wait, false);
                    let next = assignment.start.next;
                    divergences.push(Divergence { partition: record.partition, next });
                    continue;
                }
            }
            assignment.label(&mut record, seen);
            assignment.fetched = record.offset + 1;
            assignment.waiting += 1;
            assignment.published_at = record.incoming.message.published_at;
            if let Some(record) = self.key_changes.hold(record, now) {
                self.enqueue(record);
            }
            self.has_read = true;
        }
        if !self.key_changes.is_empty() {
            let reach = |(&partition, it): (&i32, &Assignment)| Reach {
                partition,
                published_at: it.published_at,
                is_quiet: (it.at_end && it.is_end_known) || it.silent_checks >= SILENT_CHECKS,
            };
            self.release(&Vec::from_iter(self.assignments.iter().map(reach)), now);
        }
        divergences
    }

    /// With no `partitions` to wait for, nothing stays held.
    pub fn release(&mut self, partitions: &[Reach], now: Instant) {
        self.key_changes.release(partitions, now).into_iter().for_each(|it| self.enqueue(it));
    }

    fn enqueue(&mut self, record: Fetched) {
        self.waiting_bytes += record.size_bytes;
        self.waiting.push_back(record);
    }

    /// The partitions to pause because too many of their records are held.
    pub fn overfull(&mut self, limit_bytes: usize) -> BTreeSet<i32> {
        let overfull: BTreeSet<_> = self.key_changes.overfull(limit_bytes).collect();
        for (_, assignment) in self.assignments.iter_mut().filter(|it| overfull.contains(it.0)) {
            assignment.is_end_known = false;
        }
        overfull
    }

    /// The partition is fetched from its beginning, for the records at the reused offsets. Its
    /// commit stays until they are durable, so a restart finds the divergence again.
    pub fn read_again(&mut self, partition: i32) {
        if let Some(assignment) = self.assignments.get_mut(&partition) {
            (assignment.on_divergence, assignment.scanned, assignment.is_end_known) =
                (OnDivergence::Take, 0, false);
        }
    }

    /// Every record before `position` must have been added.
    pub fn reached_end(&mut self, partition: i32, position: Option<i64>) {
        let assignment = self.assignments.get_mut(&partition);
        if let Some(assignment) = assignment.filter(|it| it.on_divergence != OnDivergence::Wait) {
            (assignment.at_end, assignment.is_end_known, assignment.silent_checks) =
                (true, true, 0);
            assignment.scanned = position.unwrap_or(-1).max(assignment.scanned);
        }
    }

    pub fn note_high_watermark(&mut self, partition: i32, offset: i64) {
        if let Some(assignment) = self.assignments.get_mut(&partition) {
            assignment.high_watermark = offset.max(assignment.first_high_watermark);
        }
    }

    pub fn note_asked_end(&mut self, partition: i32, offset: i64) {
        self.assignments.entry(partition).and_modify(|it| it.asked_end = offset);
    }

    /// How many offsets of its partitions the engine has not taken.
    pub fn lag(&self) -> u64 {
        let of = |it: &Assignment| {
            let unfetched = it.high_watermark.max(it.asked_end) - it.fetched.max(it.scanned);
            unfetched.max(0).unsigned_abs() + it.waiting as u64
        };
        self.assignments.values().map(of).sum()
    }

    /// Any partition may have grown unseen, and has a backlog until it next reaches its end.
    pub fn invalidate_ends(&mut self) {
        self.assignments.values_mut().for_each(|assignment| assignment.is_end_known = false);
    }

    /// The partitions that have records which the engine has not taken.
    pub fn backlog(&self) -> Backlog {
        let behind =
            self.assignments.values().filter(|it| it.waiting > 0 || it.has_more_at_broker());
        behind.map(|assignment| assignment.id).collect()
    }

    /// Counts one more check for each partition that should give something.
    pub fn check_silence(&mut self) {
        for assignment in self.assignments.values_mut() {
            let is_silent = assignment.waiting == 0 && assignment.has_more_at_broker();
            assignment.silent_checks =
                if is_silent { assignment.silent_checks.saturating_add(1) } else { 0 };
        }
    }

    pub fn stalled(&self) -> Vec<i32> {
        let stalled = self.assignments.iter().filter(|(_, it)| it.silent_checks >= SILENT_CHECKS);
        stalled.map(|(partition, _)| *partition).collect()
    }

    pub fn is_drained(&self) -> bool {
        self.assignments.values().all(|it| it.waiting == 0 && it.at_end && it.is_end_known)
    }

    pub fn has_read(&self) -> bool {
        self.has_read
    }

    pub fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }

    pub fn take(&mut self, room: Room) -> (Vec<Incoming>, DeliveredOffsets) {
        let mut messages = Vec::with_capacity(self.waiting.len().min(room.messages));
        let (mut delivered, mut size_bytes) = (DeliveredOffsets::default(), 0);
        while messages.is_empty() || (messages.len() < room.messages && size_bytes < room.bytes) {
            let Some(record) = self.waiting.pop_front() else { break };
            size_bytes += record.size_bytes;
            let assignment = self
                .assignments
                .get_mut(&record.partition)
                .expect("only the records of assigned partitions wait");
            assignment.waiting -= 1;
            let commit = Commit { next: record.offset + 1, epoch: record.epoch };
            delivered.0.insert(record.partition, (assignment.number, commit));
            messages.push(record.incoming);
        }
        self.waiting_bytes -= size_bytes;
        (messages, delivered)
    }

    pub fn acknowledge(&mut self, delivered: &DeliveredOffsets) {
        for (partition, &(number, commit)) in &delivered.0 {
            if let Some(assignment) =
                self.assignments.get_mut(partition).filter(|it| it.number == number)
            {
                assignment.durable = commit;
            }
        }
    }

    /// The offsets that became committable since the last call.
    pub fn committable(&mut self) -> Vec<(i32, Commit)> {
        let changed = self.assignments.iter_mut().filter_map(|(&partition, assignment)| {
            let mut commit = assignment.durable;
            if commit.next == assignment.fetched {
                commit.next = commit.next.max(assignment.scanned);
            }
            let has_advanced = commit.next >= 0 && assignment.stored < Some(commit);
            has_advanced.then(|| (partition, *assignment.stored.insert(commit)))
        });
        changed.collect()
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use forebay_core::Message;

    use super::*;

    const ALL: Room = Room { messages: usize::MAX, bytes: usize::MAX };

    fn id(partition: i32) -> PartitionId {
        PartitionId::of(&partition.to_string())
    }

    fn initial(partition: i32, offsets: Range<i64>) -> InitialOffsets {
        let (next, end) = (Some(offsets.start), Some(offsets.end));
        InitialOffsets {
            source: SourcePartition {
                name: partition.to_string(),
                has_id: true,
                epoch: 0,
                load: 0,
                is_reset: false,
            },
            next,
            epoch: None,
            has_overlap: false,
            end,
            high_watermark: end,
        }
    }

    fn fetch(
        progress: &mut Progress,
        partition: i32,
        offsets: Range<i64>,
        epoch: i32,
    ) -> Vec<Divergence> {
        let records = offsets.map(|offset| Fetched {
            incoming: Incoming::new(Message::default(), Identity::None),
            partition,
            offset,
            epoch: Some(epoch),
            size_bytes: 10,
        });
        progress.add(records, Instant::now())
    }

    fn commits(progress: &mut Progress) -> Vec<(i32, i64)> {
        progress.committable().into_iter().map(|(partition, it)| (partition, it.next)).collect()
    }

    fn reading(partition: i32, offsets: Range<i64>) -> Progress {
        let mut progress = Progress::default();
        progress.assign(partition, initial(partition, offsets.clone()));
        assert_eq!(commits(&mut progress), [(partition, offsets.start)]);
        fetch(&mut progress, partition, offsets, 0);
        progress
    }

    #[test]
    fn only_acknowledged_records_are_committed() {
        let mut progress = reading(0, 5..15);
        let (first, delivered) = progress.take(Room { messages: 100, bytes: 35 });
        assert_eq!((first.len(), progress.waiting_bytes()), (4, 60));
        assert_eq!(commits(&mut progress), []);
        progress.acknowledge(&delivered);
        assert_eq!(commits(&mut progress), [(0, 9)]);
    }

    #[test]
    fn each_record_covers_the_empty_offsets_before_it_also_across_the_start() {
        let mut progress = Progress::default();
        progress
            .assign(0, InitialOffsets { epoch: Some(1), has_overlap: true, ..initial(0, 8..30) });
        for offsets in [4..6, 9..11, 20..21] {
            fetch(&mut progress, 0, offsets, 1);
        }
        assert_eq!(progress.lag(), 3 + 9);
        let offsets = progress.take(ALL).0.into_iter().filter_map(|it| it.offset);
        let covered: Vec<_> = offsets.map(|it| (it.from, it.at, it.partition.epoch)).collect();
        assert_eq!(covered, [(6, 9, 1), (10, 10, 1), (11, 20, 1)]);
    }

    #[test]
    fn a_late_acknowledgement_commits_nothing_even_when_the_partition_came_back() {
        let mut progress = reading(0, 0..10);
        let (_, late) = progress.take(Room { messages: 4, ..ALL });
        progress.revoke(&[0]);
        progress.acknowledge(&late);
        assert_eq!((commits(&mut progress), progress.waiting_bytes()), (vec![], 0));

        progress.assign(0, initial(0, 2..10));
        progress.acknowledge(&late);
        assert_eq!(commits(&mut progress), [(0, 2)]);
        assert!(progress.take(ALL).0.is_empty());
    }

    #[test]
    fn trailing_transaction_markers_are_passed_once_the_records_before_them_are_durable() {
        let mut progress = reading(0, 0..3);
        progress.reached_end(0, Some(4));
        assert_eq!(commits(&mut progress), []);
        let (_, delivered) = progress.take(ALL);
        progress.acknowledge(&delivered);
        assert_eq!(commits(&mut progress), [(0, 4)]);

        fetch(&mut progress, 0, 4..6, 0);
        assert_eq!(commits(&mut progress), [], "the offset never moves back");
    }

    #[test]
    fn a_partition_is_behind_until_its_last_record_is_taken_and_its_end_is_known() {
        let mut progress = reading(0, 0..3);
        progress.assign(1, initial(1, 7..7));
        progress.assign(2, initial(2, 0..1));
        assert_eq!(progress.backlog(), Backlog::from_iter([id(0), id(2)]));
        progress.take(ALL);
        progress.revoke(&[2]);
        assert_eq!(progress.backlog(), Backlog::NONE);

        progress.note_high_watermark(1, 9);
        progress.reached_end(1, Some(7));
        assert_eq!(progress.backlog(), Backlog::from_iter([id(1)]), "a transaction is open");
        (0..SILENT_CHECKS).for_each(|_| progress.check_silence());
        assert_eq!(progress.stalled(), [1]);

        progress.invalidate_ends();
        progress.reached_end(1, Some(9));
        assert_eq!((progress.backlog(), progress.stalled()), (Backlog::from_iter([id(0)]), vec![]));
    }

    #[test]
    fn reused_offsets_are_reported_and_then_only_their_new_records_are_taken() {
        let mut progress = Progress::default();
        progress
            .assign(0, InitialOffsets { epoch: Some(1), has_overlap: true, ..initial(0, 8..8) });
        assert_eq!(commits(&mut progress), [(0, 8)]);
        assert_eq!(fetch(&mut progress, 0, 0..5, 1), []);
        assert_eq!(fetch(&mut progress, 0, 5..8, 2), [Divergence { partition: 0, next: 8 }]);
        progress.reached_end(0, Some(8));
        assert!(progress.take(ALL).0.is_empty() && !progress.is_drained());

        progress.read_again(0);
        fetch(&mut progress, 0, 0..5, 1);
        for (offsets, expected) in [(5..7, None), (7..8, Some(Commit { next: 8, epoch: Some(2) }))]
        {
            fetch(&mut progress, 0, offsets.clone(), 2);
            let (taken, delivered) = progress.take(ALL);
            progress.acknowledge(&delivered);
            assert_eq!(taken.len(), offsets.count());
            assert_eq!(progress.committable().pop().map(|(_, commit)| commit), expected);
        }
    }
}
