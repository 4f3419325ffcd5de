//! The ids of recent messages, bounded by age and by count.
//!
//! Ids arrive in the frames of their messages. Before those are released, the ids move to a log
//! of their own, which holds them in the same order as the set.

use std::collections::VecDeque;

use aws_lc_rs::digest;
use bytes::BufMut;
use forebay_spool::{Appender, FrameBuffer, SpoolError};
use hashbrown::HashTable;

use super::codec::PAYLOAD_VERSION;
use super::{Dedup, DedupRule, feed};
use crate::{Identity, Incoming, Timestamp, Value};

/// The first half of a SHA-256 digest, so no sender can make two messages collide.
pub(super) type Id = [u8; 16];

const IDS_PER_FRAME: usize = 1 << 15;

/// The message's id by the user's rule, or else by its source.
pub(super) fn id_of(incoming: &Incoming, scope: &str, rule: Option<&DedupRule>) -> Option<Id> {
    let message = &incoming.message;
    let digest = |kind: u8, value: &[u8]| {
        let mut context = digest::Context::new(&digest::SHA256);
        context.update(&[scope.as_bytes(), &[0, kind], value].concat());
        if let Some(offset) = incoming.offset.as_ref().filter(|it| it.partition.load > 0) {
            context.update(&offset.partition.load.to_be_bytes());
        }
        context.finish().as_ref().first_chunk().copied().filter(|_| !value.is_empty())
    };
    let of_value = |value: &Value| match value {
        Value::Bytes(bytes) => digest(b'r', bytes),
        other => digest(b'r', other.to_text().as_bytes()),
    };
    let by_rule = rule.and_then(|rule| match rule {
        DedupRule::Header(name) => of_value(message.header(name)?),
        DedupRule::Property(name) => match name.as_str() {
            "message_id" => digest(b'r', message.id.as_ref()?.as_bytes()),
            "key" => digest(b'r', message.key.as_ref()?),
            _ => of_value(message.property(name)?),
        },
    });
    by_rule.or_else(|| match &incoming.identity {
        Identity::Id(id) => digest(b's', id.as_bytes()),
        Identity::None | Identity::Position { .. } => None,
    })
}

pub(super) struct IdSet {
    /// Oldest first. The last `unsaved` are not in the ids log yet.
    entries: VecDeque<(Id, Timestamp)>,
    unsaved: usize,
    /// Tickets into `entries`, which count on from the front's and wrap.
    table: HashTable<u32>,
    front_ticket: u32,
    settings: Dedup,
}

/// An id is a digest already.
fn hash(id: &Id) -> u64 {
    u128::from_le_bytes(*id) as u64
}

impl IdSet {
    pub(super) fn load(log: &forebay_spool::Log, settings: Dedup) -> Result<Self, SpoolError> {
        let (entries, table) = (VecDeque::new(), HashTable::new());
        let mut set = Self { entries, unsaved: 0, table, front_ticket: 0, settings };
        let mut reader = log.reader(log.start_seq());
        while let Some(frame) = reader.next_frame()? {
            if !frame.is_gap() {
                feed::parse(&frame, &frame.payload()?, |input| {
                    frame.seqs().try_for_each(|_| {
                        set.insert(input.array()?, input.time()?);
                        Some(())
                    })
                })?;
            }
        }
        set.unsaved = 0;
        Ok(set)
    }

    pub(super) fn contains(&self, id: &Id) -> bool {
        let at = |ticket: &u32| &self.entries[ticket.wrapping_sub(self.front_ticket) as usize].0;
        self.table.find(hash(id), |ticket| at(ticket) == id).is_some()
    }

    pub(super) fn insert(&mut self, id: Id, at: Timestamp) {
        self.expire(at);
        if self.contains(&id) {
            return;
        }
        if self.entries.len() >= self.settings.max_ids.min(u32::MAX as usize) {
            self.forget_oldest();
        }
        let front = self.front_ticket;
        let ticket = front.wrapping_add(self.entries.len() as u32);
        self.entries.push_back((id, at));
        let rehash = |ticket: &u32| hash(&self.entries[ticket.wrapping_sub(front) as usize].0);
        self.table.insert_unique(hash(&id), ticket, rehash);
        self.unsaved += 1;
    }

    pub(super) fn expire(&mut self, now: Timestamp) {
        while self.entries.front().is_some_and(|(_, at)| now.since(*at) > self.settings.window) {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        let Some((id, _)) = self.entries.pop_front() else { return };
        if let Ok(entry) = self.table.find_entry(hash(&id), |ticket| *ticket == self.front_ticket) {
            entry.remove();
        }
        self.front_ticket = self.front_ticket.wrapping_add(1);
        self.unsaved = self.unsaved.min(self.entries.len());
    }

    /// Appends the ids that the log lacks, and releases those that the set has forgotten.
    pub(super) fn save(&mut self, log: &mut Appender, now: Timestamp) -> Result<(), SpoolError> {
        while self.unsaved > 0 {
            let count = self.unsaved.min(IDS_PER_FRAME);
            let mut frame = FrameBuffer::holding(&[PAYLOAD_VERSION]);
            for (id, at) in self.entries.range(self.entries.len() - self.unsaved..).take(count) {
                frame.put_slice(id);
                frame.put_i64_le(at.as_micros());
            }
            log.append(frame, count as u64, now.as_micros())?;
            self.unsaved -= count;
        }
        let forgotten = log.log().end_seq().saturating_sub(self.entries.len() as u64);
        while log.log().release_oldest(forgotten, None)? {}
        Ok(())
    }
}
