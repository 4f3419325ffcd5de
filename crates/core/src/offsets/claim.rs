//! What a batch's commit adds to a target's offsets.

use std::collections::BTreeSet;

use super::Offsets;
use super::ranges::{Link, Ranges};
use super::stored::StoredLane;
use crate::Fault;

#[derive(Debug, Clone)]
pub struct Claim {
    pub(super) lane: String,
    /// What is stored of who committed. It has no offset.
    pub(super) writer: StoredLane,
    /// The batch's offsets that the target lacked.
    pub(super) lacking: Ranges,
    pub(super) carried: Ranges,
    pub(super) links: BTreeSet<Link>,
    pub(super) unlinked: BTreeSet<Link>,
}

impl Claim {
    /// The offsets to store in place of `held`, provided that the target still has `held` then. It
    /// fails if another node has delivered any of the batch's messages meanwhile.
    pub fn add_to(&self, held: &Offsets) -> Result<Offsets, Fault> {
        let mut offsets = held.clone();
        let stored = offsets.lanes.remove(&self.lane);
        let mut partitions = stored.map(|it| it.partitions).unwrap_or_default();
        for (name, own) in self.lacking.epochs() {
            let mut rivals =
                partitions.epochs_of(name).iter().filter(|other| match own.link_to(name, other) {
                    Some(link) => !self.unlinked.contains(&link),
                    None => own.is_part_of(name, other, &self.links),
                });
            if rivals.any(|other| own.ranges.meets(&other.ranges)) {
                return Err(
                    Fault::retry("another node has delivered some of the batch").overtaken()
                );
            }
        }
        partitions.add(&self.carried, &self.links);
        partitions.add(&self.lacking, &self.links);
        offsets.lanes.insert(self.lane.clone(), StoredLane { partitions, ..self.writer.clone() });
        Ok(offsets)
    }
}
