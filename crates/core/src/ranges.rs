//! A set of numbers that mostly come in runs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Half-open runs, sorted, that neither overlap nor touch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct RangeSet(Vec<(u64, u64)>);

impl RangeSet {
    pub(crate) fn insert(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        if let Some(last) = self.0.last_mut().filter(|last| last.1 == range.start) {
            last.1 = range.end;
            return;
        }
        let first = self.0.partition_point(|run| run.1 < range.start);
        let after = self.0.partition_point(|run| run.0 <= range.end);
        let merged = self.0[first..after]
            .iter()
            .fold((range.start, range.end), |all, run| (all.0.min(run.0), all.1.max(run.1)));
        self.0.splice(first..after, [merged]);
    }

    /// Takes out what lies within `range`, and returns it.
    pub(crate) fn remove(&mut self, range: Range<u64>) -> Self {
        let first = self.0.partition_point(|run| run.1 <= range.start);
        let after = self.0.partition_point(|run| run.0 < range.end).max(first);
        let mut removed = Self::default();
        for (start, end) in self.0.drain(first..after).collect::<Vec<_>>() {
            self.insert(start..range.start.min(end));
            self.insert(range.end.max(start)..end);
            removed.insert(start.max(range.start)..end.min(range.end));
        }
        removed
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        other.runs().for_each(|run| self.insert(run));
    }

    /// The lowest `count` numbers.
    pub(crate) fn head(&self, mut count: u64) -> Self {
        let mut head = Self::default();
        for run in self.runs() {
            let taken = count.min(run.end - run.start);
            head.insert(run.start..run.start + taken);
            count -= taken;
        }
        head
    }

    /// Its numbers from `first` on, less `first`.
    pub(crate) fn counted_from(&self, first: u64) -> Self {
        let later = self.0.iter().filter(|run| run.1 > first);
        Self(later.map(|run| (run.0.saturating_sub(first), run.1 - first)).collect())
    }

    /// The parts of its runs that lie within `range`.
    pub(crate) fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
        let Range { start, end } = range;
        let later = &self.0[self.0.partition_point(|run| run.1 <= start)..];
        let within = later.iter().take_while(move |run| run.0 < end);
        within.map(move |run| run.0.max(start)..run.1.min(end))
    }

    pub(crate) fn count_within(&self, range: Range<u64>) -> u64 {
        self.within(range).map(|run| run.end - run.start).sum()
    }

    pub(crate) fn meets(&self, other: &Self) -> bool {
        self.runs().any(|run| other.count_within(run) > 0)
    }

    pub(crate) fn keep_last_runs(&mut self, count: usize) {
        self.0.drain(..self.0.len().saturating_sub(count));
    }

    pub(crate) fn end(&self) -> u64 {
        self.0.last().map_or(0, |run| run.1)
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.0.iter().map(|(start, end)| *start..*end)
    }

    pub(crate) fn first(&self) -> Option<u64> {
        self.0.first().map(|run| run.0)
    }

    pub(crate) fn len(&self) -> u64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<Range<u64>> for RangeSet {
    fn from(range: Range<u64>) -> Self {
        let mut set = Self::default();
        set.insert(range);
        set
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut set, mut model) = (RangeSet::default(), BTreeSet::new());
        let members = |set: &RangeSet| set.runs().flatten().collect::<Vec<_>>();
        for _ in 0..5000 {
            let start = rng.u64(..60);
            let range = start..start + rng.u64(..8);
            if rng.bool() {
                set.insert(range.clone());
                model.extend(range);
            } else {
                let expected: Vec<_> = range.clone().filter(|it| model.remove(it)).collect();
                assert_eq!(members(&set.remove(range)), expected);
            }
            assert_eq!(members(&set), Vec::from_iter(model.iter().copied()));
            assert_eq!(members(&set.head(5)), Vec::from_iter(model.iter().copied().take(5)));
            assert_eq!(set.count_within(20..40), model.range(20..40).count() as u64);
            let later = model.range(30..).map(|number| number - 30);
            assert_eq!(members(&set.counted_from(30)), Vec::from_iter(later));
            assert!(set.0.windows(2).all(|pair| pair[0].1 < pair[1].0));
        }
    }
}
