//! Marks name batches. They end up in users' tables and file names, so their text is a stored
//! format.

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// Names one history of sequence numbers. `spool fork` starts another.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
)]
#[display("{_0:016x}")]
pub struct SpoolId(pub u64);

/// Names a lane for good, whatever it is renamed to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, Display)]
#[display("{_0:08x}")]
pub struct LaneId(pub u32);

/// One batch of one lane. As text, the marks of a lane sort in the order of their batches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[display("{spool}-{lane}-{batch:012}-{next_seq}-{tag:08x}")]
pub struct Mark {
    pub spool: SpoolId,
    pub lane: LaneId,
    /// Rises with every batch, replays included. Numbers may be skipped.
    pub batch: u64,
    /// The first sequence number that the lane has not passed after this batch.
    pub next_seq: u64,
    /// Random, so that a restored copy of the data folder cannot make this mark again.
    pub tag: u32,
}

impl Mark {
    /// Reads what `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let mark = Self {
            spool: SpoolId(u64::from_str_radix(parts.next()?, 16).ok()?),
            lane: LaneId(u32::from_str_radix(parts.next()?, 16).ok()?),
            batch: parts.next()?.parse().ok()?,
            next_seq: parts.next()?.parse().ok()?,
            tag: u32::from_str_radix(parts.next()?, 16).ok()?,
        };
        (mark.to_string() == text).then_some(mark)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_keeps_its_golden_text() {
        let mark = Mark { spool: SpoolId(0xAB), lane: LaneId(1), batch: 7, next_seq: 90, tag: 15 };
        let text = "00000000000000ab-00000001-000000000007-90-0000000f";
        assert_eq!(mark.to_string(), text);
        assert_eq!(Mark::parse(text), Some(mark));
        assert_eq!(Mark::parse(&format!("{text}-1")), None);
    }
}
