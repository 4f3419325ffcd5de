//! Ranges of offsets by partition. They are a stored format, and their size has a bound.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::SourcePartition;
use crate::SpoolId;
use crate::ranges::RangeSet;

/// A partition's lowest ranges are forgotten beyond this many.
const MAX_RANGES: usize = 256;
/// Beyond this many, a partition's oldest epochs become one, or are forgotten if it has no id.
const MAX_EPOCHS: usize = 4;

/// By the partition's name, oldest first.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Ranges(BTreeMap<String, Vec<Epoch>>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Epoch {
    /// The first and the last that it stands for.
    pub(super) epochs: (u64, u64),
    pub(super) ranges: RangeSet,
    /// For a partition that has no id: the spool whose count `epochs` is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) spool: Option<SpoolId>,
    /// For the same: the newest offset, and the checksum of its message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) last: Option<(u64, u32)>,
    /// For the same: whether other spools have added to it, perhaps from later epochs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_shared: bool,
}

/// A partition's name, this spool's epoch of it, and another spool with its epoch.
pub(crate) type Link = (String, u64, SpoolId, u64);

impl Epoch {
    /// With no offset yet.
    pub(super) fn of(partition: &SourcePartition, spool: SpoolId) -> Self {
        Self {
            epochs: (partition.epoch, partition.epoch),
            ranges: RangeSet::default(),
            spool: (!partition.has_id).then_some(spool),
            last: None,
            is_shared: false,
        }
    }

    /// What would say that `other` is this epoch under another spool's count.
    pub(super) fn link_to(&self, name: &str, other: &Self) -> Option<Link> {
        let (own, theirs) = self.spool.zip(other.spool)?;
        let is_other = own != theirs || (other.is_shared && self.epochs != other.epochs);
        is_other.then(|| (name.to_owned(), self.epochs.0, theirs, other.epochs.0))
    }

    /// Whether an offset of this epoch is known to be the same record in `other`.
    pub(super) fn is_part_of(&self, name: &str, other: &Self, links: &BTreeSet<Link>) -> bool {
        match self.link_to(name, other) {
            Some(link) => links.contains(&link),
            None => {
                self.spool == other.spool
                    && other.epochs.0 <= self.epochs.0
                    && self.epochs.1 <= other.epochs.1
            }
        }
    }

    fn absorb(&mut self, other: &Self) {
        self.ranges.extend(&other.ranges);
        self.ranges.keep_last_runs(MAX_RANGES);
        self.last = self.last.max(other.last);
        self.is_shared |= other.is_shared || self.spool != other.spool;
    }
}

impl Ranges {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn epochs(&self) -> impl Iterator<Item = (&str, &Epoch)> {
        self.0.iter().flat_map(|(name, all)| all.iter().map(move |it| (name.as_str(), it)))
    }

    pub(super) fn epochs_of(&self, name: &str) -> &[Epoch] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    /// Where more offsets of exactly this epoch go. It keeps no bound, and so forgets nothing.
    pub(super) fn entry(&mut self, name: &str, like: Epoch) -> &mut Epoch {
        let all = self.0.entry(name.to_owned()).or_default();
        let place = all.iter().position(|it| (it.epochs, it.spool) == (like.epochs, like.spool));
        match place {
            Some(place) => &mut all[place],
            None => all.push_mut(like),
        }
    }

    pub(super) fn add(&mut self, more: &Self, links: &BTreeSet<Link>) {
        for (name, new) in more.epochs() {
            let all = self.0.entry(name.to_owned()).or_default();
            let mut same: Vec<_> =
                all.extract_if(.., |it| new.is_part_of(name, it, links)).collect();
            // The first keeps its name, which other nodes have linked to.
            let mut joined = if same.is_empty() { new.clone() } else { same.remove(0) };
            same.iter().chain([new]).for_each(|it| joined.absorb(it));
            all.push(joined);
            if new.spool.is_none() {
                all.sort_by_key(|it| it.epochs);
            }
            if all.len() > MAX_EPOCHS {
                let oldest = all.remove(0);
                if (oldest.spool, all[0].spool) == (None, None) {
                    all[0].absorb(&oldest);
                    all[0].epochs = (oldest.epochs.0, oldest.epochs.1.max(all[0].epochs.1));
                }
            }
        }
    }
}
