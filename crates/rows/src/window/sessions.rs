//! Session windows.
//!
//! Slots and keys are only ever added. Once most are unused, `Stats::is_wasteful` has the
//! windows loaded again from their stored form.

use super::codec::{Input, put_bytes, put_number, put_signed};
use super::keys::{Key, KeyTable};
use super::open::{Chunk, Closed, Full, OpenWindows, Stats};
use super::session_list::{Session, SessionList};
use super::totals::Totals;

/// Less waste than this is not worth a new reading.
const TOLERATED_WASTE_BYTES: usize = 1 << 20;
/// A session, its share of its key's list, and its entry in `merged_into`.
const SESSION_BYTES: usize = 80;

pub(super) struct Sessions {
    gap_us: i64,
    keys: KeyTable,
    /// By the key's number.
    lists: Vec<List>,
    totals: Totals,
    /// For each slot, itself, or one that has taken it over.
    merged_into: Vec<u32>,
    open: usize,
    /// Of the keys that have a session.
    key_bytes: usize,
}

#[derive(Default)]
struct List {
    sessions: SessionList,
    is_changed: bool,
}

impl Sessions {
    pub(super) fn new(gap_us: i64, totals: Totals) -> Self {
        let (keys, lists, merged_into) = Default::default();
        Self { gap_us, keys, lists, totals, merged_into, open: 0, key_bytes: 0 }
    }

    fn number(&mut self, key: Key<'_>) -> usize {
        let number = self.keys.number(key) as usize;
        self.lists.resize_with(self.keys.len(), List::default);
        number
    }

    fn key_cost(&self, number: usize) -> usize {
        self.keys.get(number).len() + KeyTable::ENTRY_BYTES
    }

    fn new_slot(&mut self) -> u32 {
        let slot = self.merged_into.len() as u32;
        self.merged_into.push(slot);
        self.totals.grow_to(self.merged_into.len());
        slot
    }

    /// Forgets a key's first `count` sessions.
    fn forget(&mut self, number: usize, count: usize) {
        let sessions = &mut self.lists[number].sessions;
        for session in std::iter::from_fn(|| sessions.pop_first()).take(count) {
            self.totals.release(session.slot as usize);
        }
        self.open -= count;
        if count > 0 && sessions.len() == 0 {
            self.key_bytes -= self.key_cost(number);
        }
    }

    fn open_session(&mut self, number: usize, start: i64, end: i64) -> u32 {
        if self.lists[number].sessions.len() == 0 {
            self.key_bytes += self.key_cost(number);
        }
        let slot = self.new_slot();
        self.lists[number].sessions.insert(Session { start, end, slot });
        self.open += 1;
        slot
    }

    /// The slot of the session that a row of this key and time makes, extends or joins.
    fn slot_for(&mut self, key: Key<'_>, time: i64) -> u32 {
        let (number, end) = (self.number(key), time + self.gap_us);
        let List { sessions, is_changed } = &mut self.lists[number];
        *is_changed = true;
        let Some(mut session) = sessions.take_touching(time, end) else {
            return self.open_session(number, time, end);
        };
        (session.start, session.end) = (session.start.min(time), session.end.max(end));
        // Every session is at least a gap long, so a row reaches no further than the next.
        if let Some(next) = sessions.take_touching(time, end) {
            session.end = next.end;
            self.totals.merge(session.slot as usize, next.slot as usize);
            self.merged_into[next.slot as usize] = session.slot;
            self.open -= 1;
        }
        sessions.insert(session);
        session.slot
    }

    fn current_slot(&mut self, slot: u32) -> u32 {
        let mut slot = slot as usize;
        while self.merged_into[slot] as usize != slot {
            self.merged_into[slot] = self.merged_into[self.merged_into[slot] as usize];
            slot = self.merged_into[slot] as usize;
        }
        slot as u32
    }

    fn size_bytes(&self) -> usize {
        self.key_bytes + self.open * SESSION_BYTES + self.totals.size_bytes(self.open)
    }
}

fn count_ended(list: &List, watermark: i64) -> usize {
    list.sessions.iter().take_while(|session| session.end <= watermark).count()
}

impl OpenWindows for Sessions {
    fn add(&mut self, chunk: &Chunk<'_>, _watermark: i64, max_bytes: usize) -> Result<(), Full> {
        let pair =
            |row: &u32| (*row, self.slot_for(chunk.keys.get(*row), chunk.times[*row as usize]));
        let mut pairs: Vec<_> = chunk.rows.iter().map(pair).collect();
        pairs.iter_mut().for_each(|(_, slot)| *slot = self.current_slot(*slot));
        self.totals.add(&chunk.sources, &pairs);
        if self.size_bytes() > max_bytes { Err(Full) } else { Ok(()) }
    }

    fn close(&mut self, watermark: i64, show: &mut dyn FnMut(&[Closed<'_>])) {
        let counts = self.lists.iter().map(|list| count_ended(list, watermark)).enumerate();
        let ended: Vec<(usize, usize)> = counts.filter(|(_, count)| *count > 0).collect();
        let mut closed = Vec::new();
        for &(number, count) in &ended {
            let (key, totals) = (self.keys.get(number), &self.totals);
            closed.extend(self.lists[number].sessions.iter().take(count).map(|session| {
                let Session { start, end, slot } = *session;
                Closed { start, end, key, totals, slot: slot as usize }
            }));
        }
        // Keys get other numbers in a new reading, and a replay must give the same order.
        closed.sort_unstable_by_key(|closed| (closed.start, closed.key));
        show(&closed);
        ended.into_iter().for_each(|(number, count)| self.forget(number, count));
    }

    fn stats(&self) -> Stats {
        let mut stats =
            Stats { open: self.open, size_bytes: self.size_bytes(), ..Stats::default() };
        for List { sessions, is_changed } in &self.lists {
            let Some((first, last)) = sessions.iter().next().zip(sessions.iter().next_back())
            else {
                continue;
            };
            let (earliest, latest) = stats.ends.unwrap_or((first.end, last.end));
            stats.ends = Some((earliest.min(first.end), latest.max(last.end)));
            stats.changed += if *is_changed { sessions.len() } else { 0 };
        }
        let held_bytes = self.keys.size_bytes()
            + self.lists.len() * size_of::<List>()
            + self.totals.size_bytes(self.merged_into.len());
        stats.is_wasteful = held_bytes > 2 * stats.size_bytes + TOLERATED_WASTE_BYTES;
        stats
    }

    fn mark_all(&mut self, is_changed: bool) {
        self.lists.iter_mut().for_each(|list| list.is_changed = is_changed);
    }

    fn visit_totals(&mut self, visit: &mut dyn FnMut(&mut Totals)) {
        visit(&mut self.totals);
    }

    fn write_changed(&self, out: &mut Vec<u8>) {
        let lists = self.lists.iter().enumerate();
        for (number, list) in lists.filter(|(_, it)| it.is_changed && it.sessions.len() > 0) {
            put_bytes(out, self.keys.get(number));
            put_number(out, list.sessions.len() as u64);
            for session in list.sessions.iter() {
                put_signed(out, session.start);
                put_signed(out, session.end - session.start);
                self.totals.write(session.slot as usize, out);
            }
        }
    }

    fn read(&mut self, mut input: Input<'_>, watermark: i64, is_changed: bool) -> Option<()> {
        while !input.0.is_empty() {
            let number = self.number(Key::new(input.bytes()?));
            self.forget(number, self.lists[number].sessions.len());
            self.lists[number].is_changed = is_changed;
            for _ in 0..input.number::<usize>()? {
                let start: i64 = input.signed()?;
                let slot = self.open_session(number, start, start.checked_add(input.signed()?)?);
                self.totals.read(slot as usize, &mut input)?;
            }
            self.forget(number, count_ended(&self.lists[number], watermark));
        }
        Some(())
    }
}
