//! Parquet files in a change log that Forebay did not write, such as a compaction's.
//!
//! Their rows have lost their batches and their order, so they cannot be replayed. A replay that
//! might need one of those rows is refused. No row is newer than its file's modification time.

use std::collections::BTreeMap;
use std::time::Duration;

use forebay_core::{Fault, Timestamp};

use super::LogBatch;
use super::name::FileName;
use super::staged::MAX_FILE_BYTES;
use crate::folder::Entry;

const NAMED_FILES: usize = 5;
/// A file's time is in whole seconds, and comes from the store's clock.
const CLOCK_SLACK: Duration = Duration::from_secs(2);
pub(super) const EARLIEST: Timestamp = Timestamp::from_micros(i64::MIN);

pub(super) fn is_foreign(entry: &Entry) -> bool {
    let (folders, name) = entry.name.rsplit_once('/').unwrap_or(("", &entry.name));
    let is_hidden = |part: &str| part.starts_with(['_', '.']) && !part.contains('=');
    let mut endings = name.split('.').skip(1);
    // Hive and Athena give their files a number and no ending.
    let is_parquet = endings.any(|it| ["parquet", "parq", "pq"].contains(&&*it.to_lowercase()))
        || (!name.contains('.') && name.starts_with(|it: char| it.is_ascii_digit()));
    is_parquet
        && entry.size_bytes > 0
        && !name.starts_with('.')
        && !folders.split('/').any(is_hidden)
        && FileName::parse(name).is_none()
}

/// A name does not say how many files its batch has. But without partitions a lane writes a second
/// file only once the first is full, or else has no file 0. The Spark engine, whose marks count no messages, writes many.
fn is_surely_whole(batch: &LogBatch) -> bool {
    let [file] = &batch.files[..] else { return false };
    FileName::parse(&file.name).is_some_and(|name| name.part == 0)
        && !file.name.contains('/')
        && file.size_bytes < MAX_FILE_BYTES
        && batch.mark.next_seq > 0
}

/// The time from which one lane's rows may be missing from `batches`, for a reader that wants the
/// batches numbered from `first` up to `end`. `None` if all are there.
pub(super) fn doubt_since(
    batches: &BTreeMap<u64, LogBatch>,
    first: u64,
    end: u64,
) -> Option<Timestamp> {
    let mut latest = batches.range(..first).next_back().map_or(EARLIEST, |(_, batch)| batch.time);
    let mut expected = first;
    for (number, batch) in batches.range(first..) {
        if *number != expected {
            return Some(latest);
        }
        if !is_surely_whole(batch) {
            return Some(batch.time);
        }
        (latest, expected) = (batch.time, expected + 1);
    }
    (expected < end).then_some(latest)
}

/// Fails if one of `foreign` is new enough to hold rows from `since` on.
pub(super) fn refuse(location: &str, foreign: &[Entry], since: Timestamp) -> Result<(), Fault> {
    let suspects = foreign.iter().filter(|it| it.modified.saturating_add(CLOCK_SLACK) >= since);
    let mut names: Vec<&str> = suspects.map(|entry| entry.name.as_str()).collect();
    if names.is_empty() {
        return Ok(());
    }
    names.sort_unstable();
    let more = match names.len().saturating_sub(NAMED_FILES) {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    names.truncate(NAMED_FILES);
    Err(Fault::halt(format!(
        "{location} has Parquet files that Forebay did not write and cannot replay: {}{more}. If \
         they are a compaction, their rows would be left out. Move them out of the folder, and put \
         the original files back if you want those rows; or start after them with `since`",
        names.join(", ")
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_reader_would_take_for_rows_is_foreign() {
        let is = |name: &str| {
            is_foreign(&Entry { name: name.into(), size_bytes: 1, modified: EARLIEST })
        };
        for name in ["all.parquet", "k=v/data_0.zstd.PARQUET", "_seq=1/a.pq", "k=v/000000_0"] {
            assert!(is(name), "{name}");
        }
        for name in ["README", "_SUCCESS", ".a.parquet.crc", "_delta_log/1.checkpoint.parquet"] {
            assert!(!is(name), "{name}");
        }
    }
}
