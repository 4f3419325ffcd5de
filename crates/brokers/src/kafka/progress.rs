//! Where each partition starts, and which offset may be committed. No I/O.
//!
//! - An offset is committable only when every record before it is durable.
//! - Each assignment of a partition is a new claim. An acknowledgement counts only for the claim
//!   that its records were read under, so a late one cannot move another member's offset.
//!
//! Every offset here is that of the next record to read, as in Kafka's commits.

use std::collections::{BTreeMap, VecDeque};

use forebay_core::{Incoming, Room};

/// What is known of a partition when it is assigned.
#[derive(Debug, Clone, Copy)]
pub(super) struct Known {
    pub(super) earliest: i64,
    pub(super) end: i64,
    pub(super) committed: Option<i64>,
    pub(super) spooled: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Start {
    At(i64),
    /// Neither the group nor the spool has read this partition.
    New,
    /// The records from `next` up to the earliest were deleted before they were read.
    Gap {
        next: i64,
    },
    /// The partition ends before `next`, so its offsets will be used again.
    Rewound {
        next: i64,
    },
}

impl Known {
    pub(super) fn start(self) -> Start {
        match (self.committed.max(self.spooled), self.committed) {
            (None, _) => Start::New,
            (Some(next), _) if next > self.end => Start::Rewound { next },
            (Some(next), _) if next < self.earliest => Start::Gap { next },
            // What the spool has beyond this is read again, recognised, and so gets committed.
            (_, Some(committed)) => Start::At(committed.max(self.earliest)),
            (Some(next), None) => Start::At(next),
        }
    }
}

pub(super) struct Fetched {
    pub(super) incoming: Incoming,
    pub(super) partition: i32,
    pub(super) offset: i64,
    pub(super) size_bytes: usize,
}

struct Claim {
    number: u64,
    fetched: i64,
    durable: i64,
    /// Past `fetched` when transaction markers or aborted records end the partition.
    scanned: i64,
    handed_over: Option<i64>,
    /// Reaching it spares the wait for an empty fetch, which otherwise shows the end.
    first_end: i64,
    at_end: bool,
}

/// For each partition in a delivery, its claim's number and the offset after its last record.
#[derive(Debug, Default)]
pub(super) struct Receipt(BTreeMap<i32, (u64, i64)>);

#[derive(Default)]
pub(super) struct Progress {
    claims: BTreeMap<i32, Claim>,
    claims_made: u64,
    waiting: VecDeque<Fetched>,
    waiting_bytes: usize,
    has_read: bool,
}

impl Progress {
    pub(super) fn assign(&mut self, partition: i32, start: i64, end: i64) {
        self.claims_made += 1;
        let claim = Claim {
            number: self.claims_made,
            fetched: start,
            durable: start,
            scanned: start,
            handed_over: None,
            first_end: end,
            at_end: start == end,
        };
        self.claims.insert(partition, claim);
    }

    /// Records that the engine has not taken yet are left to the partition's next owner.
    pub(super) fn revoke(&mut self, partitions: &[i32]) {
        self.claims.retain(|partition, _| !partitions.contains(partition));
        self.waiting.retain(|record| self.claims.contains_key(&record.partition));
        self.waiting_bytes = self.waiting.iter().map(|record| record.size_bytes).sum();
    }

    pub(super) fn add(&mut self, records: impl Iterator<Item = Fetched>) {
        for record in records {
            if let Some(claim) = self.claims.get_mut(&record.partition) {
                claim.fetched = record.offset + 1;
                claim.at_end = claim.fetched == claim.first_end;
                self.waiting_bytes += record.size_bytes;
                self.waiting.push_back(record);
                self.has_read = true;
            }
        }
    }

    /// Every record before `position` must have been added.
    pub(super) fn reached_end(&mut self, partition: i32, position: Option<i64>) {
        if let Some(claim) = self.claims.get_mut(&partition) {
            claim.at_end = true;
            claim.scanned = position.unwrap_or(claim.scanned);
        }
    }

    pub(super) fn is_drained(&self) -> bool {
        self.waiting.is_empty() && self.claims.values().all(|claim| claim.at_end)
    }

    pub(super) fn has_read(&self) -> bool {
        self.has_read
    }

    pub(super) fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }

    pub(super) fn take(&mut self, room: Room) -> (Vec<Incoming>, Receipt) {
        let mut messages = Vec::with_capacity(self.waiting.len().min(room.messages));
        let (mut receipt, mut size_bytes) = (Receipt::default(), 0);
        while messages.is_empty() || (messages.len() < room.messages && size_bytes < room.bytes) {
            let Some(record) = self.waiting.pop_front() else { break };
            size_bytes += record.size_bytes;
            let claim = self.claims[&record.partition].number;
            receipt.0.insert(record.partition, (claim, record.offset + 1));
            messages.push(record.incoming);
        }
        self.waiting_bytes -= size_bytes;
        (messages, receipt)
    }

    pub(super) fn acknowledge(&mut self, receipt: &Receipt) {
        for (partition, &(number, next)) in &receipt.0 {
            if let Some(claim) = self.claims.get_mut(partition).filter(|it| it.number == number) {
                claim.durable = next;
            }
        }
    }

    /// The offsets that became committable since the last call.
    pub(super) fn committable(&mut self) -> Vec<(i32, i64)> {
        let changed = self.claims.iter_mut().filter_map(|(&partition, claim)| {
            let all_durable = claim.durable == claim.fetched;
            let next = if all_durable { claim.durable.max(claim.scanned) } else { claim.durable };
            (claim.handed_over < Some(next)).then(|| (partition, *claim.handed_over.insert(next)))
        });
        changed.collect()
    }
}

#[cfg(test)]
mod tests {
    use forebay_core::{Identity, Message};

    use super::*;

    const ALL: Room = Room { messages: usize::MAX, bytes: usize::MAX };

    fn fetch(progress: &mut Progress, partition: i32, offsets: std::ops::Range<i64>) {
        progress.add(offsets.map(|offset| Fetched {
            incoming: Incoming::new(Message::default(), Identity::None),
            partition,
            offset,
            size_bytes: 10,
        }));
    }

    fn reading(partition: i32, offsets: std::ops::Range<i64>) -> Progress {
        let mut progress = Progress::default();
        progress.assign(partition, offsets.start, offsets.end);
        assert_eq!(progress.committable(), [(partition, offsets.start)]);
        fetch(&mut progress, partition, offsets);
        progress
    }

    #[test]
    fn only_acknowledged_records_are_committed() {
        let mut progress = reading(0, 5..15);
        let (first, receipt) = progress.take(Room { messages: 100, bytes: 35 });
        assert_eq!((first.len(), progress.waiting_bytes()), (4, 60));
        assert_eq!(progress.committable(), []);
        progress.acknowledge(&receipt);
        assert_eq!(progress.committable(), [(0, 9)]);
    }

    #[test]
    fn a_late_acknowledgement_commits_nothing_even_when_the_partition_came_back() {
        let mut progress = reading(0, 0..10);
        let (_, late) = progress.take(Room { messages: 4, ..ALL });
        progress.revoke(&[0]);
        progress.acknowledge(&late);
        assert_eq!((progress.committable(), progress.waiting_bytes()), (vec![], 0));

        progress.assign(0, 2, 10);
        progress.acknowledge(&late);
        assert_eq!(progress.committable(), [(0, 2)]);
        assert!(progress.take(ALL).0.is_empty());
    }

    #[test]
    fn trailing_transaction_markers_are_passed_once_the_records_before_them_are_durable() {
        let mut progress = reading(0, 0..3);
        progress.reached_end(0, Some(4));
        assert_eq!(progress.committable(), []);
        let (_, receipt) = progress.take(ALL);
        progress.acknowledge(&receipt);
        assert_eq!(progress.committable(), [(0, 4)]);

        fetch(&mut progress, 0, 4..6);
        assert_eq!(progress.committable(), [], "the offset never moves back");
    }

    #[test]
    fn a_position_outside_the_partition_is_never_moved_silently() {
        let start =
            |committed, spooled| Known { earliest: 500, end: 900, committed, spooled }.start();
        assert_eq!(start(None, None), Start::New);
        assert_eq!(start(Some(100), None), Start::Gap { next: 100 });
        assert_eq!(start(None, Some(499)), Start::Gap { next: 499 });
        assert_eq!(start(Some(100), Some(500)), Start::At(500));
        assert_eq!(start(Some(600), Some(700)), Start::At(600));
        assert_eq!(start(Some(700), Some(100)), Start::At(700));
        assert_eq!(start(None, Some(900)), Start::At(900));
        assert_eq!(start(Some(600), Some(901)), Start::Rewound { next: 901 });
    }
}
