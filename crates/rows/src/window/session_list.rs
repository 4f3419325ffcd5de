//! One key's sessions, in order. They neither overlap nor touch.

use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub(super) struct Session {
    pub(super) start: i64,
    pub(super) end: i64,
    pub(super) slot: u32,
}

/// Most keys never have a second, and most rows extend the last, so that one is kept apart.
#[derive(Default)]
pub(super) struct SessionList {
    /// By their ends.
    earlier: BTreeMap<i64, Session>,
    last: Option<Session>,
}

impl SessionList {
    pub(super) fn len(&self) -> usize {
        self.earlier.len() + usize::from(self.last.is_some())
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = &Session> {
        self.earlier.values().chain(&self.last)
    }

    pub(super) fn insert(&mut self, session: Session) {
        let is_last = self.iter().next_back().is_none_or(|last| last.end < session.end);
        let earlier = if is_last { self.last.replace(session) } else { Some(session) };
        self.earlier.extend(earlier.map(|it| (it.end, it)));
    }

    /// Takes out the first that overlaps or touches this span.
    pub(super) fn take_touching(&mut self, start: i64, end: i64) -> Option<Session> {
        match self.earlier.range(start..).next() {
            Some((&key, first)) if first.start <= end => self.earlier.remove(&key),
            Some(_) => None,
            None => self.last.take_if(|last| last.end >= start && last.start <= end),
        }
    }

    pub(super) fn pop_first(&mut self) -> Option<Session> {
        let first = self.earlier.pop_first().map(|(_, it)| it).or_else(|| self.last.take());
        if self.earlier.is_empty() {
            // An emptied map keeps its root.
            self.earlier = BTreeMap::new();
        }
        first
    }
}
