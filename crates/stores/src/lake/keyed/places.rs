//! A map from keys to rows that takes 24 to 48 bytes for each.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry::{Occupied, Vacant};

use crate::key_hash::KeyHash;

/// A table doubles as it grows, and needs both sizes meanwhile. Many small ones never need much.
const SHARDS: usize = 256;

/// A row of a file that the index has numbered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) file: u32,
    pub(super) row: u32,
}

/// With its shard, 104 bits of a key's hash. Two of a billion keys share them once in 10^13 tables.
type ShortKey = [u8; 12];

pub(super) struct Places {
    shards: Vec<HashTable<(ShortKey, Place)>>,
}

impl Default for Places {
    fn default() -> Self {
        Self { shards: vec![HashTable::new(); SHARDS] }
    }
}

/// Places by their shards, so that each shard is filled while it is in the CPU's cache.
pub(super) struct Found(Vec<Vec<(KeyHash, Place)>>);

impl Found {
    const MOST_A_SHARD: usize = 4000;

    pub(super) fn new() -> Self {
        Self(vec![Vec::new(); SHARDS])
    }

    pub(super) fn push(&mut self, key: KeyHash, place: Place) {
        self.0[split(key).0].push((key, place));
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.iter().any(|it| it.len() >= Self::MOST_A_SHARD)
    }
}

fn split(key: KeyHash) -> (usize, ShortKey) {
    let [shard, _, _, _, short @ ..] = key.0;
    (shard.into(), short)
}

fn hash(key: &ShortKey) -> u64 {
    let [_, _, _, _, rest @ ..] = *key;
    u64::from_le_bytes(rest)
}

fn put(shard: &mut HashTable<(ShortKey, Place)>, key: ShortKey, place: Place) -> Option<Place> {
    match shard.entry(hash(&key), |it| it.0 == key, |it| hash(&it.0)) {
        Occupied(mut entry) => Some(std::mem::replace(&mut entry.get_mut().1, place)),
        Vacant(entry) => {
            entry.insert((key, place));
            None
        }
    }
}

impl Places {
    pub(super) fn len(&self) -> usize {
        self.shards.iter().map(HashTable::len).sum()
    }

    pub(super) fn get(&self, key: KeyHash) -> Option<Place> {
        let (shard, key) = split(key);
        self.shards[shard].find(hash(&key), |it| it.0 == key).map(|it| it.1)
    }

    /// Gives the place that it replaces.
    pub(super) fn insert(&mut self, key: KeyHash, place: Place) -> Option<Place> {
        let (shard, key) = split(key);
        put(&mut self.shards[shard], key, place)
    }

    /// Empties `found`, and gives the places that it replaces.
    pub(super) fn insert_all(&mut self, found: &mut Found) -> Vec<(KeyHash, Place)> {
        let rows = found.0.iter_mut().flat_map(|it| it.drain(..));
        rows.filter_map(|(key, place)| Some((key, self.insert(key, place)?))).collect()
    }

    pub(super) fn absorb(&mut self, newer: Self) {
        for (own, newer) in self.shards.iter_mut().zip(newer.shards) {
            // They come in the order of their hashes, and would crowd one end of a small table.
            if own.len() < newer.len() {
                own.reserve(newer.len() - own.len(), |it| hash(&it.0));
            }
            newer.into_iter().for_each(|(key, place)| _ = put(own, key, place));
        }
    }

    pub(super) fn retain(&mut self, keeps: impl Fn(Place) -> bool) {
        for shard in &mut self.shards {
            shard.retain(|it| keeps(it.1));
            shard.shrink_to_fit(|it| hash(&it.0));
        }
    }
}
