//! The messages of a chunk that go no further: those that have failed, and those that must wait.

use std::collections::BTreeMap;

use forebay_core::{Rejection, memory};

use super::documents::Row;
use crate::limits::{CHUNK_BYTES, too_large};
use crate::reader::Stop;

/// Twice what the documents of a chunk of JSON take as a rule.
const MAX_EARLIER_BYTES: usize = 2 * CHUNK_BYTES;

/// A message is known by its place in the chunk.
#[derive(Clone, Default)]
pub(super) struct Failures {
    /// The first of each message.
    reasons: BTreeMap<usize, Rejection>,
    /// This message and all after it are left to the next chunk.
    first_deferred: Option<usize>,
}

impl Failures {
    pub(super) fn add(&mut self, row: &Row, stop: Stop) {
        self.add_message(row.message, stop);
    }

    pub(super) fn add_message(&mut self, message: usize, stop: Stop) {
        if !self.is_deferred(message) {
            let reason = || if let Stop::Reject(reason) = stop { *reason } else { too_large() };
            self.reasons.entry(message).or_insert_with(reason);
        }
    }

    pub(super) fn reason(&self, message: usize) -> Option<&Rejection> {
        self.reasons.get(&message)
    }

    /// Whether the row's message has failed, or is deferred.
    #[inline]
    pub(super) fn has(&self, row: &Row) -> bool {
        self.is_deferred(row.message) || self.reasons.contains_key(&row.message)
    }

    /// Whether a step may go on to a message, after it has made this much of those before it. If
    /// not, the chunk ends there, since small messages can grow large in any step.
    #[inline]
    pub(super) fn has_room(&mut self, message: usize, earlier_bytes: usize) -> bool {
        if earlier_bytes >= MAX_EARLIER_BYTES && !self.is_deferred(message) {
            self.first_deferred = Some(message);
            // The later steps copy all this again, so it takes as much as a large message.
            memory::may_be_large();
        }
        !self.is_deferred(message)
    }

    pub(super) fn first_deferred(&self) -> Option<usize> {
        self.first_deferred
    }

    #[inline]
    fn is_deferred(&self, message: usize) -> bool {
        self.first_deferred.is_some_and(|first| message >= first)
    }
}
