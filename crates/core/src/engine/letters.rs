//! A lane's two logs of letters: its dead letters, and its set-aside rows.
//!
//! They are separate so that the ids of each come in long runs, which keeps the lane's state small.
//! An entry is synced before that state names it, and counts only while the state does.

use std::ops::Range;

use forebay_spool::{Appender, FrameBuffer, Log, SpoolError, Vault};

use super::dead::Encoded;
use super::state::LaneState;
use crate::ranges::RangeSet;
use crate::{Timestamp, blocking};

pub(super) struct LetterLogs {
    pub(super) dead: LetterLog,
    pub(super) set_aside: LetterLog,
    /// The set-aside rows of the plan at hand. Every reading of it gives the same, in the same order.
    pub(super) planned_set_aside: RangeSet,
}

impl LetterLogs {
    pub(super) fn new(state: &LaneState, dead: Appender, set_aside: Appender) -> Self {
        let first_id = state.first_set_aside_id;
        Self {
            dead: LetterLog { appender: dead, first_id: 0, unneeded: 0 },
            set_aside: LetterLog { appender: set_aside, first_id, unneeded: 0 },
            planned_set_aside: RangeSet::default(),
        }
    }

    pub(super) fn dead_log(&self) -> &Log {
        self.dead.appender.log()
    }

    pub(super) fn logs(&self) -> [Log; 2] {
        [self.dead_log().clone(), self.set_aside.appender.log().clone()]
    }

    /// Whether [`release`](Self::release) has anything new to look at. It does no I/O.
    pub(super) fn has_garbage(&self, state: &LaneState) -> bool {
        self.dead.has_garbage(&state.needed_letters())
            || self.set_aside.has_garbage(&self.needed_set_aside(state))
    }

    /// Frees the space of the entries that `state`, which must be on disk, does not need.
    pub(super) fn release(&mut self, state: &LaneState, now: Timestamp) -> Result<(), SpoolError> {
        self.dead.release(&state.needed_letters(), now)?;
        self.set_aside.release(&self.needed_set_aside(state), now)
    }

    fn needed_set_aside(&self, state: &LaneState) -> RangeSet {
        let mut needed = state.needed_set_aside_entries();
        needed.extend(&self.planned_set_aside.counted_from(self.set_aside.first_id));
        needed
    }
}

pub(super) struct LetterLog {
    appender: Appender,
    /// The id of its entry 0.
    first_id: u64,
    /// How many of all its entries were not needed at the last release.
    unneeded: u64,
}

impl LetterLog {
    /// Appends letters as one frame, and returns their ids.
    pub(super) fn append(
        &mut self,
        vault: &Vault,
        letters: &Encoded,
        now: Timestamp,
    ) -> Result<Range<u64>, SpoolError> {
        if letters.count == 0 {
            let end_id = self.first_id + self.appender.log().end_seq();
            return Ok(end_id..end_id);
        }
        let frame = || FrameBuffer::holding(&letters.payload);
        let append = || self.appender.append(frame(), letters.count, now.as_micros());
        let entries = blocking(|| vault.with_reserve(append))?;
        Ok(self.first_id + entries.start..self.first_id + entries.end)
    }

    fn has_garbage(&self, needed: &RangeSet) -> bool {
        let log = self.appender.log();
        // A failed append leaves a segment that holds no entry.
        log.end_seq() - needed.len() != self.unneeded
            || log.can_release(needed.first().unwrap_or(u64::MAX))
    }

    fn release(&mut self, needed: &RangeSet, now: Timestamp) -> Result<(), SpoolError> {
        if !self.has_garbage(needed) {
            return Ok(());
        }
        let log = self.appender.log().clone();
        // Whole segments first, since deleting one takes no room.
        let first_needed = needed.first().unwrap_or(u64::MAX);
        while log.release_oldest(first_needed, None)? {}
        if needed.is_empty() {
            self.appender.seal(now.as_micros())?;
            while log.release_oldest(first_needed, None)? {}
        }
        match self.appender.compact(|ids| needed.count_within(ids), now.as_micros()) {
            Ok(()) => self.unneeded = log.end_seq() - needed.len(),
            // Delivery is what frees the disk, so it goes on, and the next release tries again.
            Err(error) if error.is_disk_full() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
