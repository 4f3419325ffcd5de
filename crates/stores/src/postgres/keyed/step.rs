//! Folds a run of changes into a few statements that do what the changes would one at a time.
//!
//! The statements run in this order: moves, deletes, patches, whole rows. A step ends before a change
//! for which that would be the wrong order.

use std::borrow::Cow;
use std::collections::HashMap;

use forebay_rows::keyed::{Op, Version};

use super::change::{Change, merged};
use super::versions::{Draft, Known};
use crate::key_hash::KeyHash;

/// What is the same for all steps over some tuples.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) tuples: &'a [u8],
    pub(super) is_partial: bool,
    /// Whether a delete can cascade to other rows of the table, and so must not overtake a write.
    pub(super) refers_to_itself: bool,
}

#[derive(Default)]
pub(super) struct Step<'a> {
    pub(super) moves: Vec<Move<'a>>,
    pub(super) deletes: Vec<&'a [u8]>,
    /// One is taken out when its key is deleted.
    writes: Vec<Option<Write<'a>>>,
    keys: HashMap<KeyHash, KeyState>,
}

pub(super) struct Move<'a> {
    pub(super) from: &'a [u8],
    pub(super) to: &'a [u8],
    pub(super) key: KeyHash,
    /// The row's version, unless the new key has a newer one.
    pub(super) version: Option<Version>,
}

/// The upserts of one key.
pub(super) struct Write<'a> {
    pub(super) tuple: Cow<'a, [u8]>,
    /// Whether it updates the key's row, and needs more than its own values if there is none.
    pub(super) is_patch: bool,
    /// The first column that the first upsert leaves as it is.
    pub(super) unchanged: Option<usize>,
}

#[derive(Default, Clone, Copy)]
struct KeyState {
    /// The place of its write.
    write: Option<usize>,
    is_deleted: bool,
}

impl<'a> Step<'a> {
    /// Takes at least one change off `changes`, unless the first is a truncate.
    pub(super) fn take(
        changes: &mut &[Change],
        context: Context<'a>,
        (known, draft): (&Known, &mut Draft),
    ) -> Self {
        let mut step = Self::default();
        while let [change, others @ ..] = *changes {
            // A move belongs to the delete before it.
            let partner = others.first().filter(|it| (change.op, it.op) == (Op::Delete, Op::Move));
            if !step.may_take(change, partner, context) {
                break;
            }
            *changes = &others[usize::from(partner.is_some())..];
            if change.op == Op::Move {
                continue;
            }
            let held = draft.held(known, change.key);
            if draft.is_stale(&change.version, held) {
                draft.stale += 1;
                continue;
            }
            draft.rows += 1;
            draft.set(change.key, held.map_or(change.version, |it| change.version.replacing(&it)));
            if change.op == Op::Upsert {
                if change.unchanged.is_none() {
                    draft.last_row = Some(change.tuple.clone());
                }
                step.upsert(change, context);
                continue;
            }
            if let Some(to) = partner {
                step.add_move((change, held), to, context, (known, draft));
            }
            step.delete(change, context);
        }
        step
    }

    fn may_take(&self, change: &Change, partner: Option<&Change>, context: Context) -> bool {
        let state = |change: &Change| self.keys.get(&change.key);
        match (change.op, partner) {
            (Op::Truncate, _) => false,
            (Op::Delete, _) if context.refers_to_itself && !self.writes.is_empty() => false,
            (Op::Delete, Some(to)) => state(change).or(state(to)).is_none(),
            _ => true,
        }
    }

    fn add_move(
        &mut self,
        (from, version): (&Change, Option<Version>),
        to: &Change,
        Context { tuples, .. }: Context<'a>,
        (known, draft): (&Known, &Draft),
    ) {
        let held = draft.held(known, to.key);
        if draft.is_stale(&to.version, held) {
            return;
        }
        self.keys.entry(to.key).or_default();
        self.moves.push(Move {
            from: &tuples[from.tuple.clone()],
            to: &tuples[to.tuple.clone()],
            key: to.key,
            version: version.filter(|own| held.is_none_or(|held| !own.is_older_than(&held))),
        });
    }

    fn delete(&mut self, change: &Change, context: Context<'a>) {
        let state = self.keys.entry(change.key).or_default();
        if let Some(place) = state.write.take() {
            self.writes[place] = None;
        }
        if !std::mem::replace(&mut state.is_deleted, true) {
            self.deletes.push(&context.tuples[change.tuple.clone()]);
        }
    }

    fn upsert(&mut self, change: &Change, context: Context<'a>) {
        let (tuple, unchanged) = (&context.tuples[change.tuple.clone()], change.unchanged);
        let state = self.keys.entry(change.key).or_default();
        if let Some(write) = state.write.and_then(|place| self.writes[place].as_mut()) {
            write.tuple = match unchanged {
                Some(_) => merged(&write.tuple, tuple).into(),
                None => tuple.into(),
            };
            return;
        }
        state.write = Some(self.writes.len());
        self.writes.push(Some(Write {
            tuple: tuple.into(),
            // The server checks NOT NULL before it looks for the key, so an insert would fail.
            is_patch: context.is_partial || unchanged.is_some(),
            unchanged,
        }));
    }

    pub(super) fn writes(&self) -> impl Iterator<Item = &Write<'a>> {
        self.writes.iter().flatten()
    }

    /// Whether a later change than its move has given the key a version.
    pub(super) fn has_changed(&self, key: KeyHash) -> bool {
        self.keys.get(&key).is_some_and(|it| it.write.is_some() || it.is_deleted)
    }
}
