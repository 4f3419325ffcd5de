//! The names of a change log's files: `TIME_MARK_PART.parquet`, and `.pgp` when encrypted.

use std::fmt;

use chrono::{DateTime, NaiveDateTime};
use forebay_core::{Mark, Timestamp};

const TIME_PATTERN: &str = "%Y%m%dT%H%M%S%3fZ";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileName {
    /// When its batch was made, rounded down to the millisecond.
    pub time: Timestamp,
    pub mark: Mark,
    /// Numbers the files of one batch.
    pub part: u32,
    pub encrypted: bool,
}

impl FileName {
    /// Reads the last part of `path`. Anything that Forebay did not name gives `None`.
    pub fn parse(path: &str) -> Option<Self> {
        let name = path.rsplit('/').next()?;
        let plain = name.strip_suffix(".pgp");
        let mut parts = plain.unwrap_or(name).strip_suffix(".parquet")?.splitn(3, '_');
        let time = NaiveDateTime::parse_from_str(parts.next()?, TIME_PATTERN).ok()?;
        Some(Self {
            time: Timestamp::from_micros(time.and_utc().timestamp_micros()),
            mark: Mark::parse(parts.next()?)?,
            part: parts.next()?.parse().ok()?,
            encrypted: plain.is_some(),
        })
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = DateTime::from_timestamp_micros(self.time.as_micros()).unwrap_or_default();
        let suffix = if self.encrypted { ".pgp" } else { "" };
        write!(out, "{}_{}_{}.parquet{suffix}", time.format(TIME_PATTERN), self.mark, self.part)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_name_keeps_its_golden_text() {
        let mark = "00000000000000ab-00000001-000000000007-90-0000000f";
        let name = FileName {
            time: Timestamp::from_micros(1_700_000_000_123_000),
            mark: Mark::parse(mark).unwrap(),
            part: 2,
            encrypted: true,
        };
        let text = format!("20231114T221320123Z_{mark}_2.parquet.pgp");
        assert_eq!(name.to_string(), text);
        assert_eq!(FileName::parse(&format!("a=b/{text}")), Some(name));
        assert_eq!(FileName::parse("part-0001.parquet"), None);
    }
}
