//! Works out what a slice's changes leave of each key, as if they came one at a time.

use std::collections::{BTreeMap, HashMap};

use forebay_core::Rejection;
use forebay_rows::keyed::{Changes, Op, Version};

use super::places::Place;
use super::slice::{Change, Slice};
use crate::key_hash::KeyHash;
use crate::lake::columns::Column;

/// Where a row's values are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Stored(Place),
    /// By its number in the slice.
    Change(u32),
}

#[derive(Clone, Copy, Default)]
struct Held {
    /// `None` if it is older than every change of its key.
    version: Option<Version>,
    row: Option<Source>,
    is_changed: bool,
}

pub(super) struct KeyState {
    pub(super) key: KeyHash,
    /// Its row before the slice.
    pub(super) found: Option<Place>,
    held: Held,
}

impl KeyState {
    /// What the table has, which is a row's version or that of the key's last delete.
    pub(super) fn learn(&mut self, version: Option<Version>) {
        self.held.version = version;
    }

    pub(super) fn is_changed(&self) -> bool {
        self.held.is_changed
    }

    pub(super) fn version(&self) -> Option<&Version> {
        self.held.version.as_ref()
    }

    /// The change that gives its new row.
    pub(super) fn last_change(&self) -> Option<u32> {
        if let Some(Source::Change(change)) = self.held.row { Some(change) } else { None }
    }
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) applied: u64,
    pub(super) stale: u64,
    pub(super) rejections: BTreeMap<u64, Rejection>,
}

pub(super) struct Fold<'a> {
    pub(super) slice: &'a Slice,
    columns: &'a [Column],
    /// In the order in which they first come.
    pub(super) keys: Vec<KeyState>,
    /// For each change, its key's place among those.
    pub(super) key_of: Vec<usize>,
    /// For each change, the row that has the values which it leaves as they are.
    below: Vec<Option<Source>>,
}

impl<'a> Fold<'a> {
    pub(super) fn new(
        slice: &'a Slice,
        columns: &'a [Column],
        find: impl Fn(KeyHash) -> Option<Place>,
    ) -> Self {
        let (mut keys, mut places) = (Vec::new(), HashMap::with_capacity(slice.changes.len()));
        let place_of = |&Change { key, .. }: &Change| {
            *places.entry(key).or_insert_with(|| {
                let found = find(key);
                let held = Held { row: found.map(Source::Stored), ..Held::default() };
                keys.push(KeyState { key, found, held });
                keys.len() - 1
            })
        };
        let key_of = slice.changes.iter().map(place_of).collect();
        Self { slice, columns, keys, key_of, below: vec![None; slice.changes.len()] }
    }

    /// `is_truncated` says whether the table has been emptied since a version.
    pub(super) fn run(&mut self, is_truncated: impl Fn(&Version) -> bool, tally: &mut Tally) {
        let (mut first, mut before) = (0, Vec::new());
        for message in self.slice.changes.chunk_by(|a, b| a.seq == b.seq) {
            let (mut numbers, seq) = (first..first + message.len(), message[0].seq);
            first = numbers.end;
            if tally.rejections.contains_key(&seq) {
                continue;
            }
            before.clear();
            before.extend(self.key_of[numbers.clone()].iter().map(|it| (*it, self.keys[*it].held)));
            let (mut lent, counts) = (None, (tally.applied, tally.stale));
            let done = numbers.try_for_each(|it| self.apply(it, &mut lent, &is_truncated, tally));
            if let Err(rejection) = done {
                before.iter().for_each(|(key, held)| self.keys[*key].held = *held);
                (tally.applied, tally.stale) = counts;
                tally.rejections.insert(seq, rejection);
            }
        }
    }

    /// `lent` is the row that the change before has deleted.
    fn apply(
        &mut self,
        number: usize,
        lent: &mut Option<Held>,
        is_truncated: &impl Fn(&Version) -> bool,
        tally: &mut Tally,
    ) -> Result<(), Rejection> {
        let Change { op, version, .. } = &self.slice.changes[number];
        let (held, borrowed) = (self.keys[self.key_of[number]].held, lent.take());
        let is_stale = held.version.is_some_and(|it| version.is_older_than(&it))
            || (held.row.is_none() && is_truncated(version));
        let mut version = Some(held.version.map_or(*version, |it| version.replacing(&it)));
        let mut row = Some(Source::Change(number as u32));
        match op {
            Op::Truncate => unreachable!("it ends a slice"),
            Op::Move => match borrowed.filter(|_| held.row.is_none() && !is_stale) {
                Some(moved) => (self.below[number], version) = (moved.row, moved.version),
                None => return Ok(()),
            },
            _ if is_stale => {
                tally.stale += 1;
                return Ok(());
            }
            Op::Delete => (*lent, row) = (Some(held).filter(|it| it.row.is_some()), None),
            Op::Upsert if self.slice.incomplete.contains(number as u32) => {
                self.below[number] = held.row;
                if self.below[number].is_none() {
                    self.require_no_values(number as u32)?;
                }
            }
            Op::Upsert => {}
        }
        tally.applied += u64::from(*op != Op::Move);
        self.keys[self.key_of[number]].held = Held { version, row, is_changed: true };
        Ok(())
    }

    /// For an upsert that has no row to take values from.
    fn require_no_values(&self, change: u32) -> Result<(), Rejection> {
        let unchanged = self.slice.unchanged.iter().filter(|it| it.1.contains(change));
        let mut columns = unchanged.map(|it| &self.columns[*it.0]);
        match columns.find(|it| it.is_required || !self.slice.is_partial) {
            Some(Column { name, .. }) if self.slice.is_partial => {
                let reason = format!(
                    "`{name}` has no value in the first row of its key, and the table requires \
                     one; send a whole row first, and this change again"
                );
                Err(Rejection::new(reason).in_column(name))
            }
            Some(column) => Err(Changes::unavailable(&column.name)),
            None => Ok(()),
        }
    }

    /// Where the row of a change has this column's value. With no row below, it has its own null.
    pub(super) fn source_of(&self, mut change: u32, column: usize) -> Source {
        while self.slice.leaves(change, column) {
            match self.below[change as usize] {
                Some(Source::Change(earlier)) => change = earlier,
                Some(stored) => return stored,
                None => break,
            }
        }
        Source::Change(change)
    }

    /// The stored row that the row of a change has values of.
    pub(super) fn stored_row_of(&self, change: u32) -> Option<Place> {
        self.below[change as usize]?;
        self.slice.unchanged.keys().find_map(|column| match self.source_of(change, *column) {
            Source::Stored(place) => Some(place),
            Source::Change(_) => None,
        })
    }
}
