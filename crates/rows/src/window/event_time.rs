//! How far event time has come: to the newest row, but not past a partition that has a backlog,
//! not past the row's arrival, and not to a row that is far ahead of those around it.

use std::collections::{BTreeMap, VecDeque};

use arrow_array::{Array, TimestampMicrosecondArray};
use forebay_core::{Backlog, PartitionId};
use serde::{Deserialize, Serialize};

use super::Watermark;
use super::layout::micros;
use crate::Rows;

/// How many of the rows after a leap in time decide whether it is real.
const FOLLOWERS: usize = 32;
/// Past this many, partitions are forgotten. That is safe, since a forgotten one holds the
/// watermark back until its next row.
const MAX_UNNAMED_PARTITIONS: usize = 256;

/// It is stored while the watermark waits. Times are microseconds.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct EventTime {
    /// The newest time of any row, believed or not.
    pub(super) furthest: Option<i64>,
    /// The newest time that is believed, in any partition.
    newest: Option<i64>,
    /// What `newest` was when the source last had no backlog, if that was within this batch.
    #[serde(skip)]
    caught_up_to: Option<i64>,
    partitions: BTreeMap<PartitionId, Partition>,
}

#[derive(Default, Serialize, Deserialize)]
struct Partition {
    newest: Option<i64>,
    /// The time of a row that leapt ahead, and those of the rows since.
    #[serde(default, skip_serializing_if = "VecDeque::is_empty")]
    unjudged: VecDeque<i64>,
    /// The longest leap between two of its rows that this batch has believed.
    #[serde(skip)]
    longest_leap: i64,
    /// When its last message in this batch arrived.
    #[serde(skip)]
    arrival: Option<i64>,
}

/// Tells a leap in time from a step.
#[derive(Clone, Copy)]
pub(super) struct Leaps {
    /// The time that the watermark has followed already.
    reached: i64,
    longest_step: i64,
    stops_at_arrival: bool,
}

impl Leaps {
    pub(super) fn new(config: &Watermark, watermark: i64) -> Self {
        let delay = micros(config.delay);
        let longest_step = config.max_future.map_or(i64::MAX, |it| micros(it) + delay);
        Self {
            reached: watermark + delay,
            longest_step,
            stops_at_arrival: config.max_future.is_some(),
        }
    }
}

impl Partition {
    #[inline]
    fn is_leap(&self, time: i64, leaps: Leaps) -> bool {
        time > self.newest.unwrap_or(0).max(leaps.reached).saturating_add(leaps.longest_step)
    }

    #[inline]
    fn add(&mut self, time: i64, leaps: Leaps) {
        if self.unjudged.is_empty() && !self.is_leap(time, leaps) {
            self.newest = self.newest.max(Some(time));
        } else {
            self.unjudged.push_back(time);
            self.judge(FOLLOWERS, leaps);
        }
    }

    /// Believes a leap if most of the rows after it keep up. One that has fewer than
    /// `least_followers` waits for more.
    fn judge(&mut self, least_followers: usize, leaps: Leaps) {
        while let Some(&time) = self.unjudged.front() {
            let (is_leap, followers) = (self.is_leap(time, leaps), self.unjudged.len() - 1);
            if is_leap && followers < least_followers {
                return;
            }
            self.unjudged.pop_front();
            let near =
                self.unjudged.iter().filter(|it| **it >= time.saturating_sub(leaps.longest_step));
            if !is_leap || near.count() * 2 > followers {
                if let Some(newest) = self.newest.filter(|_| is_leap) {
                    self.longest_leap = self.longest_leap.max(time.saturating_sub(newest));
                }
                self.newest = self.newest.max(Some(time));
            }
        }
    }

    /// Whether a leap in its last row is plausible by itself: the row is as new as its arrival, or
    /// the rows before it were about as far apart.
    fn expects(&self, time: i64, leaps: Leaps) -> bool {
        let usual = |newest: i64| newest.saturating_add(self.longest_leap.saturating_mul(2));
        self.arrival.is_some_and(|it| time >= it.saturating_sub(leaps.longest_step))
            || self.newest.is_some_and(|it| time <= usual(it))
    }
}

impl EventTime {
    /// `taken` are the rows that count, in order, and `times` has every row's.
    pub(super) fn add(
        &mut self,
        rows: &Rows,
        mut taken: &[u32],
        times: &TimestampMicrosecondArray,
        leaps: Leaps,
    ) {
        for records in rows.records.chunk_by(|a, b| a.partition == b.partition && !a.ends_backlog) {
            let last = &records[records.len() - 1];
            let count = rows_up_to(rows, taken, last.seq);
            let own;
            (own, taken) = taken.split_at(count);
            if !own.is_empty() {
                let partition = self.partitions.entry(last.partition).or_default();
                let dated = own.iter().map(|row| *row as usize).filter(|row| times.is_valid(*row));
                let arrival = last.received_at.as_micros();
                partition.arrival = Some(arrival);
                let latest = if leaps.stops_at_arrival { arrival } else { i64::MAX };
                for time in dated.map(|row| times.value(row).min(latest)) {
                    self.furthest = self.furthest.max(Some(time));
                    partition.add(time, leaps);
                }
                self.newest = self.newest.max(partition.newest);
            }
            if last.ends_backlog {
                self.caught_up_to = self.newest;
            }
        }
    }

    /// The time that the watermark may follow. It keeps only the partitions that are behind.
    pub(super) fn end_batch(&mut self, backlog: &Backlog, leaps: Leaps) -> Option<i64> {
        let forgets_all =
            *backlog == Backlog::Unknown && self.partitions.len() > MAX_UNNAMED_PARTITIONS;
        let mut last_rows = Vec::new();
        self.partitions.retain(|id, partition| {
            let is_behind = backlog.includes(*id) && !forgets_all;
            partition.judge(1, leaps);
            self.newest = self.newest.max(partition.newest);
            match partition.unjudged.front().filter(|_| !is_behind) {
                Some(&time) if partition.expects(time, leaps) => {
                    self.newest = self.newest.max(Some(time));
                }
                Some(&time) => last_rows.push(time),
                None => {}
            }
            // These are not stored, and the next batch must go the same way after a restart.
            (partition.longest_leap, partition.arrival) = (0, None);
            is_behind
        });
        self.judge_last_rows(last_rows, leaps);
        let slowest = match backlog {
            Backlog::Unknown => None,
            Backlog::Partitions(behind) => {
                let newest_of = |id| self.partitions.get(id).and_then(|it| it.newest);
                behind.iter().map(newest_of).min().unwrap_or(self.newest)
            }
        };
        slowest.max(self.caught_up_to.take())
    }

    /// Judges the leaps that end their partitions, and so have no followers, by the other rows. If
    /// one that is left out was real, the next row leaps too and takes its place. A row with no
    /// other beside it is believed, or one row a batch would never get past a leap.
    fn judge_last_rows(&mut self, mut times: Vec<i64>, leaps: Leaps) {
        times.sort_unstable();
        for (index, &time) in times.iter().enumerate() {
            let is_near = |other: i64| time.abs_diff(other) <= leaps.longest_step.unsigned_abs();
            let has_peer = times.get(index + 1).is_some_and(|next| is_near(*next));
            if has_peer || self.newest.is_none_or(is_near) {
                self.newest = self.newest.max(Some(time));
            }
        }
    }
}

/// How many of the `taken` rows come from messages up to `seq`. Replayed dead letters are not in
/// the order of their numbers, but they are all of one partition.
fn rows_up_to(rows: &Rows, taken: &[u32], seq: u64) -> usize {
    if rows.records.last().is_some_and(|last| last.seq == seq) {
        return taken.len();
    }
    taken.partition_point(|row| rows.seqs[*row as usize] <= seq)
}
