//! The version of each key that a table has had, as one transaction sees them.
//!
//! A change is looked up only in the runs that may have a newer version. For nearly all that is none.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use forebay_core::Fault;
use forebay_rows::keyed::{Newest, Version};
use serde::{Deserialize, Serialize};

use super::runs::{Run, Runs, StoredVersion};
use super::side_table::SideTable;
use crate::key_hash::KeyHash;
use crate::postgres::Session;
use crate::postgres::history::Relation;
use crate::postgres::marks::look;
use crate::postgres::table::Table;

const FORMAT_VERSION: u32 = 1;
/// More new versions than this are written out before the batch ends.
const MAX_RECENT: usize = 100_000;

/// It is stored as JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Head {
    version: u32,
    /// The table that the versions are of. `None` while it has yet to be made.
    relation: Option<Relation>,
    /// The transaction that stored this. If another one wrote the row, it is a restored copy.
    xid: String,
    /// The columns of the latest key.
    key: Vec<String>,
    truncated: Option<StoredVersion>,
    runs: Runs,
}

#[derive(Clone)]
pub(crate) struct Versions {
    side: SideTable,
    head: Head,
    /// Those that are in no run yet, and their bound.
    recent: HashMap<KeyHash, Version>,
    newest: Newest,
}

/// The versions of some keys, as far as they could matter.
pub(super) struct Known<'a> {
    pub(super) versions: &'a Versions,
    /// What a look-up has found in the runs.
    pub(super) found: &'a HashMap<KeyHash, Version>,
}

impl Known<'_> {
    fn get(&self, key: KeyHash) -> Option<Version> {
        match (self.versions.recent.get(&key), self.found.get(&key)) {
            (Some(recent), Some(found)) => Some(recent.replacing(found)),
            (recent, found) => recent.or(found).copied(),
        }
    }
}

/// What some messages do to the versions, unless one of them is refused.
#[derive(Default)]
pub(super) struct Draft {
    versions: HashMap<KeyHash, Version>,
    pub(super) truncated: Option<Version>,
    /// How many changes were applied, and how many were passed over.
    pub(super) rows: u64,
    pub(super) stale: u64,
    /// The tuple of the last whole row that was written.
    pub(super) last_row: Option<Range<usize>>,
}

impl Draft {
    pub(super) fn held(&self, known: &Known, key: KeyHash) -> Option<Version> {
        self.versions.get(&key).copied().or_else(|| known.get(key))
    }

    pub(super) fn set(&mut self, key: KeyHash, version: Version) {
        self.versions.insert(key, version);
    }

    pub(super) fn is_stale(&self, version: &Version, held: Option<Version>) -> bool {
        [held, self.truncated].iter().flatten().any(|it| version.is_older_than(it))
    }

    /// `false` only if no key has a newer version.
    pub(super) fn may_have_newer(&self, stored: &Versions, version: &Version) -> bool {
        stored.head.runs.iter().any(|run| run.newest.0.may_be_newer_than(version))
            || stored.newest.may_be_newer_than(version)
            || self.versions.values().any(|held| version.is_older_than(held))
    }
}

impl Versions {
    /// The side table must be locked.
    pub(crate) async fn open(session: &Session, table: &Table) -> Result<Self, Fault> {
        let (side, mut head) = (SideTable::beside(table), Head::default());
        if let Some((json, xmin)) = side.head(session).await? {
            let stored = serde_json::from_slice::<Head>(&json).ok();
            let stored = stored.filter(|it| it.version == FORMAT_VERSION && it.runs.is_sound());
            let stored = stored.ok_or_else(|| side.damaged())?;
            match stored.is_of(session, table, &xmin).await? {
                true => head = stored,
                false => side.clear(session).await?,
            }
        }
        Ok(Self { side, head, recent: HashMap::new(), newest: Newest::default() })
    }

    pub(super) fn key(&self) -> &[String] {
        &self.head.key
    }

    pub(super) fn set_key(&mut self, key: Vec<String>) {
        self.head.key = key;
    }

    pub(super) fn draft(&self) -> Draft {
        Draft { truncated: self.head.truncated.map(|it| it.0), ..Draft::default() }
    }

    pub(super) fn accept(&mut self, draft: Draft) {
        self.head.truncated = draft.truncated.map(StoredVersion);
        for (key, version) in draft.versions {
            self.newest.add(&version);
            self.recent.insert(key, version);
        }
    }

    /// Fetches the version of each key, unless it cannot be newer than the one beside it.
    pub(super) async fn look_up(
        &self,
        session: &Session,
        keys: &[(KeyHash, Option<&Version>)],
    ) -> Result<HashMap<KeyHash, Version>, Fault> {
        // For each key, the earliest run that may matter.
        let mut wanted = BTreeMap::new();
        for &(key, version) in keys {
            let may_matter =
                |run: &Run| version.is_none_or(|it| run.newest.0.may_be_newer_than(it));
            let first = self.head.runs.iter().position(may_matter).or_else(|| {
                let held = self.recent.get(&key).filter(|held| held.source.is_none())?;
                version?.is_older_than(held).then_some(self.head.runs.len())
            });
            if let Some(first) = first {
                wanted.entry(key).and_modify(|it| *it = first.min(*it)).or_insert(first);
            }
        }
        let (mut wanted, mut found) = (Vec::from_iter(wanted), HashMap::new());
        for (place, run) in self.head.runs.iter().enumerate().rev() {
            let has_sources = run.newest.0.bounds().iter().any(|it| it.source.is_some());
            let (known, mut keys) = (Known { versions: self, found: &found }, Vec::new());
            wanted.retain(|&(key, first)| match known.get(key) {
                // A version with no position in the source inherits that of an earlier one.
                Some(held) => {
                    keys.extend(Some(key).filter(|_| held.source.is_none() && has_sources));
                    held.source.is_none()
                }
                None => {
                    keys.extend(Some(key).filter(|_| place >= first));
                    place >= first
                }
            });
            for (key, earlier) in run.find((session, &self.side), &keys).await? {
                found.entry(key).and_modify(|it| *it = it.replacing(&earlier)).or_insert(earlier);
            }
        }
        Ok(found)
    }

    pub(super) fn is_full(&self) -> bool {
        self.recent.len() >= MAX_RECENT
    }

    /// Writes the recent versions as a run.
    pub(super) async fn flush(&mut self, session: &Session) -> Result<(), Fault> {
        if self.recent.is_empty() {
            return Ok(());
        }
        let mut versions: Vec<_> = self.recent.drain().collect();
        versions.sort_unstable_by_key(|(key, _)| u128::from_be_bytes(key.0));
        self.head.runs.add((session, &self.side), &versions, std::mem::take(&mut self.newest)).await
    }

    /// No savepoint may be open, since the head's `xmin` would then be the savepoint's.
    pub(crate) async fn save(&mut self, session: &Session, table: &Table) -> Result<(), Fault> {
        self.flush(session).await?;
        (self.head.relation, self.head.xid) = look(session, &table.sql).await?;
        self.head.version = FORMAT_VERSION;
        let json = serde_json::to_vec(&self.head).expect("a head is plain data");
        self.side.set_head(session, &json).await
    }
}

impl Head {
    /// Whether the table is still the one that it describes: not dropped, nor emptied by its owner.
    async fn is_of(&self, session: &Session, table: &Table, xmin: &str) -> Result<bool, Fault> {
        let Some(was) = self.relation else { return Ok(true) };
        let (Some(now), _) = look(session, &table.sql).await? else { return Ok(false) };
        if now == was || self.xid != xmin {
            return Ok(true);
        }
        let any_row = format!("SELECT FROM {} LIMIT 1", table.sql);
        Ok(now.oid == was.oid && !session.rows(&any_row, &[]).await?.is_empty())
    }
}
