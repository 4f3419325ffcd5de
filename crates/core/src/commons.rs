//! Lets a consumer's lanes share the work that they would each do on the same messages.
//!
//! The first lane at a place does the work, and leaves its result for a short while. A lane waits
//! only for work that is under way, so a slow one holds up no other: it falls behind, finds
//! nothing, and works alone. Nothing is kept once no lane is in a batch.

use std::any::{Any, TypeId};
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::memory;

/// More lanes drift further apart.
const BYTES_A_LANE: usize = 8 << 20;
const MOST_BYTES: usize = 64 << 20;

type Places = HashMap<(TypeId, String), Weak<dyn Any + Send + Sync>>;

#[derive(Default)]
pub struct Commons(Mutex<Places>);

impl Commons {
    /// The results of one kind of work. Lanes with the same `settings` must get the same value from
    /// the same key.
    pub fn join<K, V>(&self, settings: &str) -> Recent<K, V>
    where
        K: Send + 'static,
        V: Send + Sync + 'static,
    {
        let (mut places, name) = (self.0.lock(), (TypeId::of::<(K, V)>(), settings.to_owned()));
        places.retain(|_, it| it.strong_count() > 0);
        let found = places.get(&name).and_then(Weak::upgrade).and_then(|it| it.downcast().ok());
        let entries: Arc<Mutex<VecDeque<Entry<K, V>>>> = found.unwrap_or_default();
        places.insert(name, Arc::downgrade(&entries) as _);
        Recent(entries)
    }
}

/// One lane's hold on the latest results.
pub struct Recent<K, V>(Arc<Mutex<VecDeque<Entry<K, V>>>>);

struct Entry<K, V> {
    key: K,
    size_bytes: usize,
    /// `None` inside, if the lane that did the work had nothing to share.
    value: Arc<OnceLock<Option<V>>>,
}

impl<K: PartialEq, V: Clone> Recent<K, V> {
    /// Another lane's result, or else the place for one's own, which would take about `size_bytes`.
    /// It blocks while another lane is at that work.
    pub fn look_up(&self, size_bytes: usize, key: impl FnOnce() -> K) -> Result<V, Vacancy<V>> {
        let lanes = Arc::strong_count(&self.0);
        let room_bytes = (lanes * BYTES_A_LANE).min(MOST_BYTES).min(memory::max_shared_bytes());
        if size_bytes > room_bytes / 2 || (lanes == 1 && self.0.lock().is_empty()) {
            return Err(Vacancy(None));
        }
        let key = key();
        let mut entries = self.0.lock();
        if let Some(value) = entries.iter().find(|it| it.key == key).map(|it| it.value.clone()) {
            drop(entries);
            // The lane that is at the work may be waiting for this one's turn to end.
            let done = if memory::has_turn() { value.get() } else { Some(value.wait()) };
            return done.cloned().flatten().ok_or(Vacancy(None));
        }
        if lanes == 1 {
            return Err(Vacancy(None));
        }
        let value = Arc::new(OnceLock::new());
        entries.push_back(Entry { key, size_bytes, value: value.clone() });
        let mut kept_bytes: usize = entries.iter().map(|it| it.size_bytes).sum();
        while kept_bytes > room_bytes {
            kept_bytes -= entries.pop_front().map_or(kept_bytes, |it| it.size_bytes);
        }
        Err(Vacancy(Some(value)))
    }
}

/// Other lanes may be waiting for it. Once it is dropped unfilled, they do the work themselves.
pub struct Vacancy<V>(Option<Arc<OnceLock<Option<V>>>>);

impl<V> Vacancy<V> {
    /// `value` is called only if another lane could use it.
    pub fn fill(self, value: impl FnOnce() -> V) {
        if let Some(place) = &self.0 {
            _ = place.set(Some(value()));
        }
    }
}

impl<V> Drop for Vacancy<V> {
    fn drop(&mut self) {
        self.0.iter().for_each(|place| _ = place.set(None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Numbers = Recent<u32, u32>;

    /// The value that it found. If there was none, it leaves `value`.
    fn visit(recent: &Numbers, key: u32, value: u32) -> Option<u32> {
        recent.look_up(1 << 20, || key).map_err(|vacancy| vacancy.fill(|| value)).ok()
    }

    #[test]
    fn only_lanes_with_the_same_settings_share_and_only_while_one_is_there() {
        let commons = Commons::default();
        let [first, second, other]: [Numbers; 3] = ["a", "a", "b"].map(|it| commons.join(it));
        assert_eq!([visit(&first, 1, 10), visit(&other, 1, 30)], [None, None]);
        drop(first);
        assert_eq!(visit(&second, 1, 20), Some(10));
        assert_eq!([visit(&second, 2, 20), visit(&second, 2, 20)], [None, None]);
        drop(second);
        assert_eq!(visit(&commons.join("a"), 1, 40), None);
    }

    #[test]
    fn a_lane_that_is_far_behind_finds_nothing() {
        let commons = Commons::default();
        let [ahead, behind]: [Numbers; 2] = [(); 2].map(|()| commons.join(""));
        (0..17).for_each(|key| _ = visit(&ahead, key, key));
        assert_eq!([visit(&behind, 1, 0), visit(&behind, 0, 0)], [Some(1), None]);
    }

    #[test]
    fn a_lane_waits_for_work_that_is_under_way_until_it_is_done_or_given_up() {
        for value in [Some(7), None] {
            let commons = Commons::default();
            let [first, second]: [Numbers; 2] = [(); 2].map(|()| commons.join(""));
            let vacancy = first.look_up(1, || 1).unwrap_err();
            let waiting = std::thread::spawn(move || visit(&second, 1, 0));
            match value {
                Some(value) => vacancy.fill(|| value),
                None => drop(vacancy),
            }
            assert_eq!(waiting.join().unwrap(), value);
        }
    }
}
