//! Brings the two halves of a change of key together. No I/O.
//!
//! Debezium sends one as a delete and a create, which may go to two partitions. The create may lack
//! values that only the deleted row has, so it must come after all that row's changes, and the delete
//! after all of the new key's. A partition therefore waits at a half until the other is found.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use forebay_core::{Message, Timestamp};
use serde_json::Value;

use super::record::Fetched;

/// How long the other half may take to reach a partition that has nothing more.
const PATIENCE: Duration = Duration::from_secs(2);
/// A delete, its tombstone and the create.
const RECORDS_A_CHANGE: usize = 3;

struct Half {
    is_create: bool,
    /// The old key and the new, if the record's key is JSON.
    keys: Option<String>,
    published_at: Option<Timestamp>,
    came_at: Instant,
}

/// How far a partition has been fetched.
pub(super) struct Reach {
    pub partition: i32,
    pub published_at: Option<Timestamp>,
    /// Whether it gives nothing more for now.
    pub is_quiet: bool,
}

#[derive(Default)]
pub(super) struct KeyChanges {
    /// Each starts with a half.
    held: BTreeMap<i32, VecDeque<(Option<Half>, Fetched)>>,
    held_bytes: usize,
}

impl Half {
    fn of(message: &Message, came_at: Instant) -> Option<Self> {
        let (is_create, other) = message.headers.iter().find_map(|it| match it.name.as_str() {
            "__debezium.oldkey" => Some((true, &it.value)),
            "__debezium.newkey" if message.body.is_some() => Some((false, &it.value)),
            _ => None,
        })?;
        let (own, other) =
            (message.key.as_deref().and_then(fields), fields(other.to_text().as_bytes()));
        let keys = if is_create { other.zip(own) } else { own.zip(other) };
        let keys = keys.map(|(old, new)| format!("{old}{new}"));
        Some(Self { is_create, keys, published_at: message.published_at, came_at })
    }

    fn is_completed_by(&self, create: &Self) -> bool {
        (self.is_create, create.is_create) == (false, true)
            && self.keys.is_some()
            && self.keys == create.keys
            && self.published_at <= create.published_at
    }
}

/// A key without Kafka Connect's envelope.
fn fields(key: &[u8]) -> Option<Value> {
    let mut key: Value = serde_json::from_slice(key).ok()?;
    let has_envelope = key.get("schema").is_some() && key.get("payload").is_some();
    Some(if has_envelope { key["payload"].take() } else { key })
}

impl KeyChanges {
    /// Gives the record back unless it has to wait.
    pub fn hold(&mut self, record: Fetched, now: Instant) -> Option<Fetched> {
        let half = Half::of(&record.incoming.message, now);
        if half.is_none() && !self.held.contains_key(&record.partition) {
            return Some(record);
        }
        self.held_bytes += record.size_bytes;
        self.held.entry(record.partition).or_default().push_back((half, record));
        None
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn revoke(&mut self, partitions: &[i32]) {
        let dropped = partitions.iter().filter_map(|it| self.held.remove(it)).flatten();
        self.held_bytes -= dropped.map(|it| it.1.size_bytes).sum::<usize>();
    }

    /// The partitions to fetch no more of, once this much is held.
    pub fn overfull(&self, limit_bytes: usize) -> impl Iterator<Item = i32> {
        let held = self.held.keys().copied();
        held.filter(move |it| self.held_bytes >= limit_bytes && self.has_whole_change(*it))
    }

    /// The records that may go on, in order. `partitions` are all that could have another half.
    pub fn release(&mut self, partitions: &[Reach], now: Instant) -> Vec<Fetched> {
        let mut released = Vec::new();
        loop {
            if let Some(pair) = self.pair() {
                pair.into_iter().for_each(|it| self.pass(it, &mut released));
            } else if let Some(partition) = self.unpaired(partitions, now) {
                self.pass(partition, &mut released);
            } else {
                return released;
            }
        }
    }

    fn heads(&self) -> impl Iterator<Item = (i32, &Half)> {
        self.held.iter().filter_map(|(partition, it)| Some((*partition, it[0].0.as_ref()?)))
    }

    fn has_whole_change(&self, partition: i32) -> bool {
        self.held.get(&partition).is_some_and(|it| it.len() >= RECORDS_A_CHANGE)
    }

    /// The partitions of a delete and its create that are both next.
    fn pair(&self) -> Option<[i32; 2]> {
        let creates = self.heads().filter(|it| it.1.is_create);
        let creates: HashMap<_, _> = creates.map(|it| (&it.1.keys, it)).collect();
        self.heads().find_map(|(partition, delete)| {
            let own = self.held[&partition].iter().take(RECORDS_A_CHANGE).skip(1);
            let own = own.filter_map(|it| it.0.as_ref()).next().map(|it| (partition, it));
            let mut creates = own.into_iter().chain(creates.get(&delete.keys).copied());
            creates.find(|it| delete.is_completed_by(it.1)).map(|it| [partition, it.0])
        })
    }

    /// That of the earliest half, once no partition can bring an earlier one. Its other half was read
    /// before, is another node's, or has a key that cannot be compared.
    fn unpaired(&self, partitions: &[Reach], now: Instant) -> Option<i32> {
        let (partition, half) =
            self.heads().min_by_key(|it| (it.1.published_at, it.1.is_create))?;
        let is_overdue = now >= half.came_at + PATIENCE;
        let is_past = |it: &Reach| {
            self.has_whole_change(it.partition)
                || it.published_at > half.published_at
                || (it.is_quiet && is_overdue)
        };
        (partitions.len() < 2 || partitions.iter().all(is_past)).then_some(partition)
    }

    /// Lets a partition go on to its next half.
    fn pass(&mut self, partition: i32, released: &mut Vec<Fetched>) {
        let records = self.held.get_mut(&partition).expect("it has a half");
        let count = 1 + records.iter().skip(1).take_while(|it| it.0.is_none()).count();
        for (_, record) in records.drain(..count) {
            self.held_bytes -= record.size_bytes;
            released.push(record);
        }
        if records.is_empty() {
            self.held.remove(&partition);
        }
    }
}

#[cfg(test)]
mod tests {
    use forebay_core::{Identity, Incoming};

    use super::*;

    const PARTITIONS: i32 = 3;

    /// Its offset is its place in the source's order, and its partition goes by its key.
    fn record(offset: usize, key: i32, header: Option<(&str, i32)>, millis: i64) -> Fetched {
        let mut message = Message::default();
        message.body = Some("{}".into());
        message.key = Some(format!(r#"{{"schema":{{}},"payload":{{"id":{key}}}}}"#).into());
        message.published_at = Some(Timestamp::from_micros(millis * 1000));
        if let Some((name, other)) = header {
            let name = format!("__debezium.{name}");
            message = message.with_header(name.as_str(), format!(r#"{{"id":{other}}}"#).as_str());
        }
        let (incoming, partition) = (Incoming::new(message, Identity::None), key % PARTITIONS);
        Fetched { incoming, partition, offset: offset as i64, epoch: None, size_bytes: 10 }
    }

    fn reach(published_ms: i64, is_quiet: bool) -> Vec<Reach> {
        let published_at = Some(Timestamp::from_micros(published_ms * 1000));
        (0..PARTITIONS).map(|partition| Reach { partition, published_at, is_quiet }).collect()
    }

    #[test]
    fn both_halves_follow_all_earlier_records_of_both_keys() {
        let (mut rng, now) = (fastrand::Rng::with_seed(21), Instant::now());
        for _ in 0..200 {
            let (mut sent, mut changes) = (Vec::new(), Vec::new());
            while sent.len() < 60 {
                let (old, new) = (rng.i32(0..6), rng.i32(0..6));
                if rng.bool() {
                    sent.push(record(sent.len(), old, None, 0));
                    continue;
                }
                changes.push(sent.len());
                sent.push(record(sent.len(), old, Some(("newkey", new)), 0));
                sent.push(record(sent.len(), new, Some(("oldkey", old)), 0));
            }
            let partitions: Vec<_> = sent.iter().map(|it| it.partition).collect();
            let (mut held, mut order) = (KeyChanges::default(), Vec::new());
            while !sent.is_empty() {
                let partition = rng.i32(0..PARTITIONS);
                for next in sent.extract_if(.., |it| it.partition == partition).take(rng.usize(..9))
                {
                    order.extend(held.hold(next, now));
                }
                order.extend(held.release(&reach(0, false), now));
            }
            assert_eq!((order.len(), held.held_bytes), (partitions.len(), 0));
            let place = |offset: usize| order.iter().position(|it| it.offset == offset as i64);
            for delete in changes {
                let own = [partitions[delete], partitions[delete + 1]];
                let mut earlier = (0..delete).filter(|it| own.contains(&partitions[*it]));
                assert!(earlier.all(|it| place(it) < place(delete)));
                assert!(place(delete) < place(delete + 1));
            }
        }
    }

    #[test]
    fn a_lone_half_waits_until_the_other_partitions_are_past_it_or_have_stayed_quiet() {
        let now = Instant::now();
        for (partitions, later) in [(reach(6, false), now), (reach(5, true), now + PATIENCE)] {
            let mut held = KeyChanges::default();
            assert!(held.hold(record(0, 1, Some(("oldkey", 0)), 5), now).is_none());
            assert!(held.release(&reach(5, true), now).is_empty());
            assert!(held.release(&reach(5, false), now + PATIENCE).is_empty());
            assert_eq!(held.release(&partitions, later).len(), 1);
        }
    }

    #[test]
    fn keys_that_are_no_json_go_by_their_times() {
        let (mut held, now) = (KeyChanges::default(), Instant::now());
        let halves = [(2, "oldkey", 7), (0, "oldkey", 5), (1, "newkey", 5)];
        for (key, header, millis) in halves {
            let mut half = record(0, key, Some((header, 9)), millis);
            half.incoming.message.key = Some(vec![0, 1].into());
            held.hold(half, now);
        }
        let released = held.release(&reach(9, false), now);
        assert_eq!(Vec::from_iter(released.iter().map(|it| it.partition)), [1, 0, 2]);
    }
}
