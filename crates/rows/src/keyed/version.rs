//! Orders the changes of one key: by the source's own position, else by the broker's, else by the
//! spool's.
//!
//! A position counts only within its scope, and may start again when a database, a topic or a data
//! folder is replaced. Taking a new change for an old one would lose it unseen, so each position has
//! a time beside it that tells a fresh start from a replay.

use std::cmp::Ordering;

use bytes::{Buf, BufMut};

/// The first byte of a stored version.
const FORMAT: u8 = 1;
const HAS_BROKER: u8 = 1;
/// A database's clock is not taken to step back by more.
const CLOCK_STEP_MICROS: i64 = 60_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Version {
    pub source: Option<SourcePosition>,
    pub broker: Option<BrokerPosition>,
    pub spool: SpoolPosition,
}

/// A `version` column's value, or a place in a database's log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SourcePosition {
    pub kind: SourceKind,
    /// A hash of the column and its kind of value, or of the database's name.
    pub scope: u32,
    pub position: Position,
    /// When the database made the change. 0 for a column.
    pub changed_micros: i64,
}

/// The numbers are a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Column = 1,
    Snapshot = 2,
    /// Of the first transaction after a snapshot, which may have begun before it.
    FirstInLog = 3,
    Log = 4,
}

/// Bytes in the order of what they stand for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position([u8; Position::MAX_BYTES]);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BrokerPosition {
    /// A hash of the topic and partition.
    pub scope: u32,
    pub offset: u64,
    pub published_micros: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SpoolPosition {
    /// The low bits of the spool's id.
    pub scope: u32,
    pub seq: u64,
    pub received_micros: i64,
}

impl Position {
    pub const MAX_BYTES: usize = 40;

    /// `None` if there are too many. Zeros at the end make no difference.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut own = [0; Self::MAX_BYTES];
        own.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(Self(own))
    }

    fn trimmed(&self) -> &[u8] {
        &self.0[..self.0.iter().rposition(|it| *it != 0).map_or(0, |last| last + 1)]
    }
}

impl Version {
    /// Whether a change with this version must not replace what is `held`. An equal one may.
    pub fn is_older_than(&self, held: &Self) -> bool {
        use SourceKind::{Column, FirstInLog, Snapshot};
        let came_before = self.came_before(held);
        let Some((own, held)) = self.sources(held) else { return came_before };
        let later_micros = own.changed_micros.saturating_sub(held.changed_micros);
        match (own.position.cmp(&held.position), own.kind, held.kind) {
            (Ordering::Equal, ..)
            | (Ordering::Less, FirstInLog, Snapshot)
            | (Ordering::Greater, Snapshot, FirstInLog) => came_before,
            (Ordering::Greater, ..) => false,
            (Ordering::Less, Column, _) => true,
            (Ordering::Less, Snapshot, _) => came_before || later_micros <= 0,
            (Ordering::Less, ..) => came_before || later_micros <= CLOCK_STEP_MICROS,
        }
    }

    /// What to keep when it replaces `held`. A tombstone has no position in the source, and must
    /// not make the table forget that of the delete before it.
    #[must_use]
    pub fn replacing(self, held: &Self) -> Self {
        Self { source: self.source.or(held.source), ..self }
    }

    fn sources<'a>(&'a self, other: &'a Self) -> Option<(&'a SourcePosition, &'a SourcePosition)> {
        self.source.as_ref().zip(other.source.as_ref()).filter(|(a, b)| a.scope == b.scope)
    }

    fn came_before(&self, held: &Self) -> bool {
        let received = self.spool.received_micros.cmp(&held.spool.received_micros);
        if let Some((own, held)) = self.broker.zip(held.broker) {
            let published = own.published_micros.cmp(&held.published_micros);
            if own.scope == held.scope {
                return own.offset < held.offset && !(published.is_gt() && received.is_gt());
            }
            if published.is_ne() {
                return published.is_lt();
            }
        }
        match self.spool.scope == held.spool.scope {
            true => self.spool.seq < held.spool.seq && received.is_le(),
            false => received.is_lt(),
        }
    }

    /// Appends its stored form.
    pub fn write(&self, out: &mut Vec<u8>) {
        let kind = self.source.map_or(0, |it| it.kind as u8);
        out.extend([FORMAT, kind << 1 | u8::from(self.broker.is_some())]);
        let mut put = |scope: u32, number: u64, micros: i64| {
            out.put_u32(scope);
            out.put_u64(number);
            out.put_i64(micros);
        };
        put(self.spool.scope, self.spool.seq, self.spool.received_micros);
        if let Some(broker) = self.broker {
            put(broker.scope, broker.offset, broker.published_micros);
        }
        if let Some(source) = &self.source {
            out.put_u32(source.scope);
            out.put_i64(source.changed_micros);
            out.extend(source.position.trimmed());
        }
    }

    /// `None` for bytes that [`write`](Self::write) did not give.
    pub fn read(stored: &[u8]) -> Option<Self> {
        let &[FORMAT, parts, ref rest @ ..] = stored else { return None };
        let mut rest = rest;
        let mut get =
            || Some((rest.try_get_u32().ok()?, rest.try_get_u64().ok()?, rest.try_get_i64().ok()?));
        let (scope, seq, received_micros) = get()?;
        let spool = SpoolPosition { scope, seq, received_micros };
        let mut version = Self { source: None, broker: None, spool };
        if parts & HAS_BROKER != 0 {
            let (scope, offset, published_micros) = get()?;
            version.broker = Some(BrokerPosition { scope, offset, published_micros });
        }
        let kind = match parts >> 1 {
            0 => return rest.is_empty().then_some(version),
            1 => SourceKind::Column,
            2 => SourceKind::Snapshot,
            3 => SourceKind::FirstInLog,
            4 => SourceKind::Log,
            _ => return None,
        };
        let (scope, changed_micros) = (rest.try_get_u32().ok()?, rest.try_get_i64().ok()?);
        let position = Position::new(rest)?;
        version.source = Some(SourcePosition { kind, scope, position, changed_micros });
        Some(version)
    }
}

/// A bound on many versions. Most changes are newer than all, and then none has to be looked up.
#[derive(Debug, Clone, Default)]
pub struct Newest {
    /// For each combination of scopes, the greatest of each number.
    bounds: Vec<Version>,
    /// The place of the one that was last raised.
    last: usize,
}

impl Newest {
    pub fn add(&mut self, version: &Version) {
        let scopes = |it: &Version| {
            (it.source.as_ref().map(|it| it.scope), it.broker.map(|it| it.scope), it.spool.scope)
        };
        let is_own = |it: &Version| scopes(it) == scopes(version);
        if !self.bounds.get(self.last).is_some_and(is_own) {
            let Some(place) = self.bounds.iter().position(is_own) else {
                return self.bounds.push(*version);
            };
            self.last = place;
        }
        let bound = &mut self.bounds[self.last];
        if let Some((bound, own)) = bound.source.as_mut().zip(version.source.as_ref()) {
            bound.position = bound.position.max(own.position);
        }
        if let Some((bound, own)) = bound.broker.as_mut().zip(version.broker) {
            bound.offset = bound.offset.max(own.offset);
            bound.published_micros = bound.published_micros.max(own.published_micros);
        }
        bound.spool.seq = bound.spool.seq.max(version.spool.seq);
        bound.spool.received_micros =
            bound.spool.received_micros.max(version.spool.received_micros);
    }

    /// Versions that, [added](Self::add) to an empty one, give the same bound.
    pub fn bounds(&self) -> &[Version] {
        &self.bounds
    }

    /// `false` only if `version` is older than none of those that were added.
    pub fn may_be_newer_than(&self, version: &Version) -> bool {
        self.bounds.iter().any(|bound| {
            let may_have_come_before = match version.broker.zip(bound.broker) {
                Some((own, bound)) if own.scope == bound.scope => own.offset < bound.offset,
                Some((own, bound)) => own.published_micros <= bound.published_micros,
                None if version.spool.scope == bound.spool.scope => {
                    version.spool.seq < bound.spool.seq
                }
                None => version.spool.received_micros < bound.spool.received_micros,
            };
            match version.sources(bound) {
                Some((own, bound)) if own.position < bound.position => true,
                Some((own, bound)) if own.position > bound.position => {
                    own.kind == SourceKind::Snapshot && may_have_come_before
                }
                _ => may_have_come_before,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::SourceKind::{Column, FirstInLog, Log, Snapshot};
    use super::*;

    const MINUTE: i64 = 60_000_000;

    fn spooled(scope: u32, seq: u64, received_micros: i64) -> Version {
        Version { source: None, broker: None, spool: SpoolPosition { scope, seq, received_micros } }
    }

    impl Version {
        fn at(self, scope: u32, offset: u64, published_micros: i64) -> Self {
            Self { broker: Some(BrokerPosition { scope, offset, published_micros }), ..self }
        }

        fn of(self, kind: SourceKind, position: u8, changed_micros: i64) -> Self {
            let position = Position::new(&[position]).expect("it is short");
            Self {
                source: Some(SourcePosition { kind, scope: 1, position, changed_micros }),
                ..self
            }
        }
    }

    #[test]
    fn each_pair_is_older_and_then_newer() {
        let (first, second) = (spooled(1, 1, 10), spooled(1, 2, 20));
        let pairs = [
            ("a replayed dead letter", first, second),
            ("another node", spooled(2, 9, 10), second),
            ("offsets before the spool", second.at(1, 5, 7), first.at(1, 6, 7)),
            ("offsets before their times", first.at(1, 5, 9), second.at(1, 6, 7)),
            ("a key that changed partition", second.at(1, 9, 6), first.at(2, 1, 7)),
            ("a column before all else", second.of(Column, 1, 0), first.of(Column, 2, 0)),
            ("a tie in a column", first.of(Column, 2, 0), second.of(Column, 2, 0)),
            ("a change sent twice", second.of(Log, 1, 5), first.of(Log, 2, 5)),
            ("a snapshot sent twice", second.of(Snapshot, 1, 5), first.of(Log, 2, 5)),
            (
                "a transaction across a snapshot",
                first.of(Snapshot, 2, 9),
                second.of(FirstInLog, 1, 5),
            ),
        ];
        for (name, older, newer) in pairs {
            assert!(older.is_older_than(&newer) && !newer.is_older_than(&older), "{name}");
            assert!(!newer.is_older_than(&newer), "{name}");
        }
    }

    #[test]
    fn a_fresh_start_is_no_replay() {
        let (first, second) = (spooled(1, 8, 10), spooled(1, 9, 20));
        let pairs = [
            ("a restored data folder", first, spooled(1, 1, 20)),
            ("a new topic", first.at(1, 900, 5), second.at(1, 0, 15)),
            ("a new database's snapshot", first.of(Log, 200, 5), second.of(Snapshot, 1, 6)),
            ("a new database's log", first.of(Log, 200, 5), second.of(Log, 1, 2 * MINUTE)),
        ];
        for (name, held, new) in pairs {
            assert!(!new.is_older_than(&held), "{name}");
        }
    }

    #[test]
    fn a_tombstone_keeps_the_position_of_its_delete() {
        let held = spooled(1, 2, 2).replacing(&spooled(1, 1, 1).of(Log, 7, 0));
        assert!(spooled(1, 3, 3).of(Log, 6, 0).is_older_than(&held));
    }

    #[test]
    fn a_version_keeps_its_golden_bytes() {
        let (version, mut stored) = (spooled(1, 2, 3).at(4, 5, 6).of(Log, 7, 8), Vec::new());
        version.write(&mut stored);
        let hex: String = stored.iter().map(|it| format!("{it:02x}")).collect();
        let golden = "0109 00000001 0000000000000002 0000000000000003 \
                      00000004 0000000000000005 0000000000000006 00000001 0000000000000008 07";
        assert_eq!(hex, golden.replace(' ', ""));
        assert_eq!(Version::read(&stored), Some(version));
        assert_eq!(Version::read(&stored[..30]), None);
    }

    #[test]
    fn a_bound_hides_no_newer_version() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut any = || {
            let mut version = spooled(rng.u32(..2), rng.u64(..4), rng.i64(0..4));
            if rng.bool() {
                version = version.at(rng.u32(..2), rng.u64(..4), rng.i64(0..4));
            }
            match rng.choice([None, Some(Snapshot), Some(FirstInLog), Some(Log)]).flatten() {
                Some(kind) => version.of(kind, rng.u8(..4), rng.i64(0..3) * MINUTE),
                None => version,
            }
        };
        let mut passed_over = 0;
        for _ in 0..20_000 {
            let (held, new, mut newest) = ([any(), any(), any()], any(), Newest::default());
            held.iter().for_each(|it| newest.add(it));
            if !newest.may_be_newer_than(&new) {
                assert!(!held.iter().any(|it| new.is_older_than(it)), "{new:?} {held:?}");
                passed_over += 1;
            }
        }
        assert!(passed_over > 2000);
    }
}
