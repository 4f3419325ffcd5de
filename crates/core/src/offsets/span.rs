//! The offsets of messages that follow one another both in the spool and in their partition.

use std::ops::Range;
use std::sync::Arc;

use super::{Offset, SourcePartition};
use crate::Message;
use crate::ranges::RangeSet;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Span {
    pub(crate) partition: Arc<SourcePartition>,
    pub(crate) first_seq: u64,
    /// Where the offsets that it covers start. Those that are not in `offsets` hold no record.
    pub(crate) from: u64,
    /// One for each message.
    pub(crate) offsets: RangeSet,
    /// Of its last message, in a partition that has no id.
    pub(crate) checksum: Option<u32>,
}

/// Tells a message from one that had its offset in an earlier partition. It is a stored format.
pub(crate) fn checksum(message: &Message) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&message.published_at.map_or(0, |it| it.as_micros()).to_be_bytes());
    hasher.update(message.id.as_deref().unwrap_or_default().as_bytes());
    hasher.update(message.body.as_deref().unwrap_or_default());
    hasher.finalize()
}

impl Span {
    /// The spans of messages that are numbered from 0.
    pub(crate) fn all_of<'a>(offsets: impl Iterator<Item = Option<&'a Offset>>) -> Vec<Self> {
        let (mut spans, mut next_seq) = (Vec::<Self>::new(), 0);
        for (seq, offset) in (0..).zip(offsets) {
            let Some(Offset { partition, from, at }) = offset else { continue };
            match spans.last_mut() {
                Some(last)
                    if next_seq == seq
                        && last.offsets.end() == *from
                        && last.partition == *partition =>
                {
                    last.offsets.insert(*at..at + 1);
                }
                _ => spans.push(Self {
                    partition: partition.clone(),
                    first_seq: seq,
                    from: *from,
                    offsets: (*at..at + 1).into(),
                    checksum: None,
                }),
            }
            next_seq = seq + 1;
        }
        spans
    }

    pub(crate) fn covered(&self) -> Range<u64> {
        self.from..self.offsets.end()
    }

    pub(crate) fn last_seq(&self) -> u64 {
        self.first_seq + self.offsets.len() - 1
    }

    /// The part that has these sequence numbers.
    pub(crate) fn within(mut self, seqs: &Range<u64>) -> Option<Self> {
        let skipped = self.offsets.head(seqs.start.saturating_sub(self.first_seq));
        if !skipped.is_empty() {
            self.offsets.remove(0..skipped.end());
            (self.from, self.first_seq) = (skipped.end(), seqs.start);
        }
        self.offsets = self.offsets.head(seqs.end.saturating_sub(self.first_seq));
        (!self.offsets.is_empty()).then_some(self)
    }

    /// Adds the sequence numbers of its messages whose offsets are among `held`.
    pub(crate) fn find_among(&self, held: &RangeSet, seqs: &mut RangeSet) {
        let mut seq = self.first_seq;
        for run in self.offsets.runs() {
            for found in held.within(run.clone()) {
                seqs.insert(seq + (found.start - run.start)..seq + (found.end - run.start));
            }
            seq += run.end - run.start;
        }
    }
}
