//! Versions in runs, as in a log-structured merge tree. A row for each key would cost as much as
//! the upsert itself.
//!
//! - A run is written in bulk, sorted by key, in pages that the first bits of a key's hash number.
//! - A key's entry in a later run replaces that in an earlier one.
//! - Runs are merged a range of hashes at a time, so that no batch pays for the whole table. Until
//!   the merge ends, its output is one more run, which follows its inputs.

use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_core::Fault;
use forebay_rows::keyed::{Newest, Version};
use serde::{Deserialize, Serialize};
use tokio_postgres::Row;

use super::side_table::{HEAD_RUN, Page, SideTable};
use crate::key_hash::KeyHash;
use crate::postgres::Session;

/// A page has from half as many to as many, on average.
const PAGE_KEYS: u64 = 32;
/// A run is merged with all later ones once they have this many times its keys.
const MERGE_RATIO: u64 = 3;
/// How many keys each merge takes on for each new one, and the fewest and most at a time.
const MERGE_PACE: u64 = 2;
const MERGE_KEYS: Range<u64> = 4 << 10..64 << 10;
const LOOKUP_PAGES: usize = 4096;
/// How many prefixes there are. A prefix is the first four bytes of a hash.
const PREFIXES: u64 = 1 << 32;

/// A version in JSON.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct StoredVersion(pub(super) Version);

impl From<StoredVersion> for String {
    fn from(StoredVersion(version): StoredVersion) -> Self {
        let mut bytes = Vec::new();
        version.write(&mut bytes);
        BASE64_STANDARD.encode(bytes)
    }
}

impl TryFrom<String> for StoredVersion {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(text).unwrap_or_default();
        Version::read(&bytes).map(Self).ok_or("this is no version")
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "Vec<StoredVersion>", from = "Vec<StoredVersion>")]
pub(super) struct StoredNewest(pub(super) Newest);

impl From<StoredNewest> for Vec<StoredVersion> {
    fn from(newest: StoredNewest) -> Self {
        newest.0.bounds().iter().copied().map(StoredVersion).collect()
    }
}

impl From<Vec<StoredVersion>> for StoredNewest {
    fn from(bounds: Vec<StoredVersion>) -> Self {
        let mut newest = Newest::default();
        bounds.iter().for_each(|bound| newest.add(&bound.0));
        Self(newest)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Run {
    id: i64,
    /// How many bits of a hash number its page.
    bits: u32,
    keys: u64,
    pub(super) newest: StoredNewest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    merge: Option<Merge>,
}

/// How far a run has been filled from those before it.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Merge {
    inputs: usize,
    next_prefix: u64,
}

/// From the earliest to the latest.
#[derive(Clone, Default, Serialize, Deserialize, derive_more::Deref)]
pub(super) struct Runs(Vec<Run>);

/// A key, and its version's stored form.
type Entry<'a> = (KeyHash, &'a [u8]);

fn prefix(KeyHash([a, b, c, d, ..]): KeyHash) -> u64 {
    u32::from_be_bytes([a, b, c, d]).into()
}

/// `None` if a page is damaged.
fn entries(pages: &[Row]) -> Option<Vec<Entry<'_>>> {
    let mut entries = Vec::new();
    for page in pages {
        let mut page: &[u8] = page.try_get(0).ok()?;
        while !page.is_empty() {
            let key = KeyHash(page.split_off(..size_of::<KeyHash>())?.try_into().ok()?);
            let size_bytes = usize::from(*page.split_off_first()?);
            entries.push((key, page.split_off(..size_bytes)?));
        }
    }
    Some(entries)
}

impl Run {
    fn page_of(&self, prefix: u64) -> i64 {
        (prefix >> (32 - self.bits)) as i64
    }

    /// Adds an entry whose key is greater than all in `pages`.
    fn append(&mut self, pages: &mut Vec<Page>, key: KeyHash, version: &Version) {
        let number = self.page_of(prefix(key));
        if pages.last().is_none_or(|last| last.0 != number) {
            pages.push((number, Vec::with_capacity(2 << 10)));
        }
        let (_, page) = pages.last_mut().expect("there is a page");
        page.extend(key.0);
        page.push(0);
        let start = page.len();
        version.write(page);
        page[start - 1] = (page.len() - start) as u8;
        self.keys += 1;
    }

    /// The versions that it has of `keys`, which are sorted.
    pub(super) async fn find(
        &self,
        (session, side): (&Session, &SideTable),
        keys: &[KeyHash],
    ) -> Result<Vec<(KeyHash, Version)>, Fault> {
        let page = |key: &KeyHash| self.page_of(prefix(*key));
        let by_page: Vec<_> = keys.chunk_by(|a, b| page(a) == page(b)).collect();
        let mut found = Vec::new();
        for wanted in by_page.chunks(LOOKUP_PAGES) {
            let numbers: Vec<_> = wanted.iter().map(|keys| page(&keys[0])).collect();
            for row in side.pages(session, self.id, &numbers).await?.chunks(1) {
                let entries = entries(row).ok_or_else(|| side.damaged())?;
                let place = entries.first().and_then(|it| numbers.binary_search(&page(&it.0)).ok());
                let keys = wanted[place.ok_or_else(|| side.damaged())?];
                for (key, version) in entries.iter().filter(|it| keys.binary_search(&it.0).is_ok())
                {
                    found.push((*key, Version::read(version).ok_or_else(|| side.damaged())?));
                }
            }
        }
        Ok(found)
    }
}

impl Runs {
    /// Whether nothing in it could lead out of range.
    pub(super) fn is_sound(&self) -> bool {
        self.iter().enumerate().all(|(place, run)| {
            let fits = |it: Merge| it.inputs <= place && it.next_prefix < PREFIXES;
            run.bits <= 32 && run.merge.is_none_or(fits)
        })
    }

    fn new_run(&self, keys: u64, newest: Newest) -> Run {
        let id = self.iter().map(|run| run.id).max().unwrap_or(HEAD_RUN) + 1;
        let bits = keys.div_ceil(PAGE_KEYS).next_power_of_two().ilog2().min(32);
        Run { id, bits, keys: 0, newest: StoredNewest(newest), merge: None }
    }

    /// Writes a run of `versions`, which are sorted by key, and does its share of merging.
    pub(super) async fn add(
        &mut self,
        (session, side): (&Session, &SideTable),
        versions: &[(KeyHash, Version)],
        newest: Newest,
    ) -> Result<(), Fault> {
        let (mut run, mut pages) = (self.new_run(versions.len() as u64, newest), Vec::new());
        versions.iter().for_each(|(key, version)| run.append(&mut pages, *key, version));
        side.insert(session, run.id, pages).await?;
        self.0.push(run);
        self.start_merge();
        let merging: Vec<_> = self.iter().filter(|it| it.merge.is_some()).map(|it| it.id).collect();
        for id in merging {
            let mut owed = (versions.len() as u64 * MERGE_PACE).max(MERGE_KEYS.start);
            while owed > 0
                && let Some(place) = self.iter().position(|it| it.id == id && it.merge.is_some())
            {
                let keys = owed.min(MERGE_KEYS.end);
                self.merge_range((session, side), place, keys).await?;
                owed -= keys;
            }
        }
        Ok(())
    }

    fn start_merge(&mut self) {
        let first_free = self.iter().rposition(|run| run.merge.is_some()).map_or(0, |at| at + 1);
        let weight = |runs: &[Run]| runs.iter().map(|run| run.keys.max(PAGE_KEYS)).sum::<u64>();
        let is_due = |at: &usize| weight(&self[at + 1..]) >= MERGE_RATIO * weight(&self[*at..=*at]);
        let Some(first) = (first_free..self.len()).find(is_due) else { return };
        let (inputs, mut newest) = (&self[first..], Newest::default());
        inputs.iter().flat_map(|run| run.newest.0.bounds()).for_each(|bound| newest.add(bound));
        let output = self.new_run(inputs.iter().map(|run| run.keys).sum(), newest);
        let merge = Some(Merge { inputs: inputs.len(), next_prefix: 0 });
        self.0.push(Run { merge, ..output });
    }

    /// Moves about this many `keys` on to the run at `place` from its inputs.
    async fn merge_range(
        &mut self,
        (session, side): (&Session, &SideTable),
        place: usize,
        keys: u64,
    ) -> Result<(), Fault> {
        let (earlier, [output, ..]) = self.0.split_at_mut(place) else { return Ok(()) };
        let Some(Merge { inputs, next_prefix: start }) = output.merge else { return Ok(()) };
        let end = PREFIXES.min(start + (keys.div_ceil(PAGE_KEYS) << (32 - output.bits)));
        let mut taken = Vec::new();
        for input in &earlier[place - inputs..] {
            let numbers = [start, end - 1, end].map(|prefix| input.page_of(prefix));
            taken.extend(side.take_pages(session, input.id, numbers).await?);
        }
        let mut entries = entries(&taken).ok_or_else(|| side.damaged())?;
        // An input's page may reach past either end.
        entries.retain(|(key, _)| (start..end).contains(&prefix(*key)));
        entries.sort_by_key(|(key, _)| u128::from_be_bytes(key.0));
        let mut pages = Vec::new();
        for same in entries.chunk_by(|a, b| a.0 == b.0) {
            let versions = same.iter().map(|(_, stored)| Version::read(stored));
            let version = versions.reduce(|held, new| Some(new?.replacing(&held?))).flatten();
            output.append(&mut pages, same[0].0, &version.ok_or_else(|| side.damaged())?);
        }
        side.insert(session, output.id, pages).await?;
        output.merge = (end < PREFIXES).then_some(Merge { inputs, next_prefix: end });
        if end == PREFIXES {
            self.0.drain(place - inputs..place);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use forebay_rows::keyed::SpoolPosition;

    use super::*;

    #[test]
    fn a_run_and_its_page_keep_their_golden_bytes() {
        let spool = SpoolPosition { scope: 1, seq: 2, received_micros: 3 };
        let (version, mut newest) =
            (Version { source: None, broker: None, spool }, Newest::default());
        newest.add(&version);
        let (mut run, mut pages) = (Runs::default().new_run(100, newest), Vec::new());
        run.append(&mut pages, KeyHash([0xC0; 16]), &version);
        run.merge = Some(Merge { inputs: 4, next_prefix: 5 });
        let golden = r#"{"id":1,"bits":2,"keys":1,"newest":["AQAAAAABAAAAAAAAAAIAAAAAAAAAAw=="],"merge":{"inputs":4,"next_prefix":5}}"#;
        assert_eq!(serde_json::to_string(&run).unwrap(), golden);
        let mut page = [[0xC0; 16].as_slice(), &[22]].concat();
        version.write(&mut page);
        assert_eq!(pages, [(3, page)]);
    }
}
