//! Which of a batch's messages a target lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::ranges::{Epoch, Link, Ranges};
use super::stored::StoredLane;
use super::{Claim, Offsets, SourcePartition, Span, checksum};
use crate::ranges::RangeSet;
use crate::{Cause, Fault, FaultKind, Notices, Record, Source, SpoolId, Timestamp};

/// What a lane stores of its source's offsets.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LaneOffsets {
    /// Settled by batches that did not write to the target, or not to each of its routes. They go
    /// with the next commit, so that they leave no hole.
    #[serde(default, skip_serializing_if = "Ranges::is_empty")]
    carried: Ranges,
    /// The other nodes' epochs that were found to be this node's.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    links: BTreeSet<Link>,
}

impl LaneOffsets {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// For a target that may no longer be the one that was given them.
    pub(crate) fn forget_carried(&mut self) {
        self.carried = Ranges::default();
    }
}

/// The links that were looked for in vain, each with the record that the source lacked.
pub(crate) type Verdicts = Arc<Mutex<BTreeMap<Link, Option<(u64, u32)>>>>;

/// The lane to which a batch belongs.
pub(crate) struct Scope {
    pub(crate) lane: String,
    pub(crate) spool: SpoolId,
    pub(crate) settings: u32,
    pub(crate) started_at: Timestamp,
    pub(crate) now: Timestamp,
    /// Messages below this were rewound to on purpose, and are never left out.
    pub(crate) again_below_seq: u64,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) refuted: Verdicts,
    pub(crate) notices: Notices,
}

/// What all readings of a batch and of its parts share.
pub(crate) struct BatchOffsets {
    scope: Scope,
    carried: Mutex<Ranges>,
    links: Mutex<BTreeSet<Link>>,
    /// Those of the frames that have been read, by their first sequence number.
    spans: Mutex<BTreeMap<u64, Span>>,
    /// The last that was made for each part. The whole batch has the name "".
    filters: Mutex<BTreeMap<String, Arc<Filter>>>,
}

/// Leaves out what one target had when its batch was begun.
#[derive(Default)]
pub(crate) struct Filter {
    held: Ranges,
    /// The other nodes' epochs that could not be shown to be this node's.
    unlinked: BTreeSet<Link>,
    /// Those of the batch's epochs that the source no longer has.
    gone: BTreeSet<(String, u64)>,
    /// The ids under which the target knows each partition.
    ids: BTreeMap<String, BTreeSet<String>>,
    /// Whether another node has written since this one started. Repeats are then no sign of a reset.
    is_busy: bool,
    left_out: Mutex<RangeSet>,
}

impl BatchOffsets {
    pub(crate) fn new(scope: Scope, stored: &LaneOffsets) -> Arc<Self> {
        let (carried, links) = (stored.carried.clone().into(), stored.links.clone().into());
        Arc::new(Self { scope, carried, links, spans: Mutex::default(), filters: Mutex::default() })
    }

    pub(crate) fn forget_carried(&self) {
        *self.carried.lock() = Ranges::default();
    }

    pub(crate) fn note(&self, spans: Vec<Span>) {
        self.spans.lock().extend(spans.into_iter().map(|span| (span.first_seq, span)));
    }

    /// `read` makes the batch's spans known.
    pub(crate) async fn filter(
        &self,
        part: &str,
        offsets: &Offsets,
        read: impl FnOnce() -> Result<(), Fault>,
    ) -> Result<Arc<Filter>, Fault> {
        let stored = offsets.lanes.get(&self.scope.lane);
        stored.inspect(|it| self.compare_settings(it));
        let held = stored.map(|it| it.partitions.clone()).unwrap_or_default();
        let is_busy = stored.is_some_and(|it| self.is_by_a_live_node(it));
        let mut filter = Filter { held, is_busy, ..Filter::default() };
        for (place, id) in filter.held.epochs().filter_map(|it| self.scope.source.split_id(it.0)) {
            filter.ids.entry(place).or_default().insert(id.to_owned());
        }
        let is_foreign =
            |it: &Epoch| it.is_shared || it.spool.is_some_and(|it| it != self.scope.spool);
        if filter.held.epochs().any(|(_, it)| is_foreign(it)) {
            read()?;
            self.link(&mut filter).await?;
        }
        let filter = Arc::new(filter);
        self.filters.lock().insert(part.to_owned(), filter.clone());
        Ok(filter)
    }

    fn is_by_a_live_node(&self, stored: &StoredLane) -> bool {
        stored.spool != self.scope.spool && stored.at > self.scope.started_at
    }

    fn compare_settings(&self, stored: &StoredLane) {
        if stored.settings != self.scope.settings && self.is_by_a_live_node(stored) {
            let message = "another node writes to this target with other settings for its rows, such \
                           as `schema`, `where`, `select` or `mask`. Each message goes in once, by the \
                           settings of the node that delivers it; give all nodes one config";
            self.scope.notices.record("other_settings", message);
        }
    }

    /// Finds which of the other nodes' epochs are the batch's. Two are the same if the source has the
    /// newest record of each.
    async fn link(&self, filter: &mut Filter) -> Result<(), Fault> {
        let Filter { held, unlinked, gone, .. } = filter;
        let own = self.ranges(&Ranges::default());
        let pairs = own.epochs().flat_map(|(name, own)| {
            let others = held.epochs_of(name).iter();
            others.filter_map(move |other| Some((own.link_to(name, other)?, own, other)))
        });
        for (link, own, other) in pairs.collect::<Vec<_>>() {
            if self.links.lock().contains(&link) {
                continue;
            }
            let is_refuted = self.scope.refuted.lock().get(&link) == Some(&other.last);
            if is_refuted || !self.source_has(&link.0, other).await? {
                self.scope.refuted.lock().insert(link.clone(), other.last);
            } else if self.source_has(&link.0, own).await? {
                self.links.lock().insert(link);
                continue;
            } else {
                gone.insert((link.0.clone(), link.1));
            }
            if own.ranges.meets(&other.ranges) {
                let message = format!(
                    "the target has offsets of `{}` from another node, and the broker cannot show that \
                     those were the same records: it was made anew, or has deleted them. So this \
                     node's are delivered too",
                    link.0
                );
                self.scope.notices.record("other_records", message);
            }
            unlinked.insert(link);
        }
        Ok(())
    }

    /// Whether the source has the epoch's newest record. One that was deleted has none.
    async fn source_has(&self, name: &str, epoch: &Epoch) -> Result<bool, Fault> {
        let Some((offset, sum)) = epoch.last else { return Ok(false) };
        match self.scope.source.read_at(name, offset).await {
            Err(Fault { cause: Some(Cause::Name), kind: FaultKind::Halt, .. }) => Ok(false),
            found => Ok(found?.is_some_and(|message| checksum(&message) == sum)),
        }
    }

    /// The offsets of `held` that are in the same epoch as `span`.
    fn held_of(&self, span: &Span, held: &Ranges) -> RangeSet {
        let (name, links) = (&span.partition.name, self.links.lock());
        let (own, mut found) = (Epoch::of(&span.partition, self.scope.spool), RangeSet::default());
        for epoch in held.epochs_of(name).iter().filter(|it| own.is_part_of(name, it, &links)) {
            epoch.ranges.within(span.covered()).for_each(|run| found.insert(run));
        }
        found
    }

    /// The offsets that the batch covers and `held` lacks.
    fn ranges(&self, held: &Ranges) -> Ranges {
        let mut all = Ranges::default();
        for span in self.spans.lock().values() {
            let mut lacking = RangeSet::from(span.covered());
            self.held_of(span, held).runs().for_each(|run| drop(lacking.remove(run)));
            if !lacking.is_empty() {
                let like = Epoch::of(&span.partition, self.scope.spool);
                let epoch = all.entry(&span.partition.name, like);
                epoch.ranges.extend(&lacking);
                epoch.last = epoch.last.max(span.checksum.map(|sum| (span.offsets.end() - 1, sum)));
            }
        }
        all
    }

    /// How many messages a target had already.
    pub(crate) fn left_out(&self) -> u64 {
        let mut all = RangeSet::default();
        self.filters.lock().values().for_each(|filter| all.extend(&filter.left_out.lock()));
        all.len()
    }

    /// What the lane stores once the batch is committed.
    pub(crate) fn after_commit(&self, leaves_no_mark: bool) -> LaneOffsets {
        let (links, mut carried) = (self.links.lock().clone(), self.carried.lock().clone());
        let whole = self.filters.lock().get("").map(|filter| self.ranges(&filter.held));
        match whole {
            Some(lacking) if !leaves_no_mark && !lacking.is_empty() => carried = Ranges::default(),
            Some(lacking) => carried.add(&lacking, &links),
            None => carried.add(&self.ranges(&Ranges::default()), &links),
        }
        LaneOffsets { carried, links }
    }
}

impl Filter {
    /// Drops the records that the target has. They must be in the order of the spool.
    pub(crate) fn leave_out(&self, batch: &BatchOffsets, records: &mut Vec<Record>) {
        let Some((first, last)) = records.first().zip(records.last()) else { return };
        let (first, last) = (first.seq, last.seq);
        let (spans, mut seqs) = (batch.spans.lock(), RangeSet::default());
        let start = spans.range(..=first).next_back().map_or(first, |(seq, _)| *seq);
        for span in spans.range(start..=last).map(|(_, span)| span) {
            if let Some(incarnation) = self.incarnation(batch, span) {
                let from = records.partition_point(|it| it.seq < span.first_seq);
                let own = records[from..].iter_mut().take_while(|it| it.seq <= span.last_seq());
                own.for_each(|it| it.incarnation = incarnation);
            }
            let held = batch.held_of(span, &self.held);
            if held.is_empty() || span.last_seq() < batch.scope.again_below_seq {
                continue;
            }
            span.find_among(&held, &mut seqs);
            if span.partition.is_reset && !self.is_busy {
                let message = "the source's offsets were moved back, and the messages that this target \
                               has already are left out; `forebay reread` loads them again on purpose";
                batch.scope.notices.record("offsets_reset", message);
            }
        }
        seqs.remove(0..batch.scope.again_below_seq);
        if !seqs.is_empty() {
            let mut left_out = self.left_out.lock();
            for record in records.extract_if(.., |it| seqs.count_within(it.seq..it.seq + 1) > 0) {
                left_out.insert(record.seq..record.seq + 1);
            }
        }
    }

    /// See [`Record::incarnation`].
    fn incarnation(&self, batch: &BatchOffsets, span: &Span) -> Option<u32> {
        let SourcePartition { name, epoch, .. } = &*span.partition;
        if self.gone.iter().any(|it| (&it.0, &it.1) == (name, epoch)) {
            return Some(crc32fast::hash(&(batch.scope.spool.0 ^ epoch).to_be_bytes()));
        }
        let (place, id) = batch.scope.source.split_id(name)?;
        self.ids.get(&place)?.iter().any(|it| it != id).then(|| crc32fast::hash(id.as_bytes()))
    }

    /// `None` if the target lacked none of the offsets of the batch, which must have been read.
    pub(crate) fn claim(&self, batch: &BatchOffsets) -> Option<Claim> {
        let (lacking, scope) = (batch.ranges(&self.held), &batch.scope);
        let (spool, at, settings) = (scope.spool, scope.now, scope.settings);
        (!lacking.is_empty()).then(|| Claim {
            lane: scope.lane.clone(),
            writer: StoredLane { spool, at, settings, partitions: Ranges::default() },
            lacking,
            carried: batch.carried.lock().clone(),
            links: batch.links.lock().clone(),
            unlinked: self.unlinked.clone(),
        })
    }
}
