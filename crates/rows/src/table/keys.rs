//! How an object's keys find their columns. A key takes the column that is spelt as it is, or else
//! one that differs only by case and that no other key of the same object takes.

use std::collections::HashMap;

use crate::limits::MAX_KEY_BYTES;
use crate::reader::{KeyKind, KnownKey, Read, ReadPosition, Reader, each_field};

/// How many keys without a column of their own spelling are remembered.
const MAX_OTHER_KEYS: usize = 1000;

/// Numbers keys. Senders keep their order, so the key that followed this one last time is tried
/// first, and hashing is the exception.
#[derive(Default, Clone)]
pub(crate) struct Keys {
    known: Vec<KnownKey>,
    by_text: HashMap<String, Slot, ahash::RandomState>,
    by_lower_case: HashMap<String, usize>,
    first: usize,
    /// For each key, the one that last came after it.
    successors: Vec<usize>,
    /// Whether the last key without a column may not have come before.
    pub(super) was_new: bool,
}

#[derive(Clone, Copy)]
enum Slot {
    Own(usize),
    Alike(usize),
    Unknown,
}

/// The reading of one object's keys.
pub(super) struct Object {
    start: ReadPosition,
    /// Its last key that has a column.
    previous: Option<usize>,
    /// Whether to look for a better key before one takes a column of another spelling. If not, the
    /// caller must notice a column that is filled twice.
    is_careful: bool,
    /// For each column, the spelling that takes it.
    #[allow(clippy::box_collection)]
    winners: Option<Box<HashMap<usize, String>>>,
}

impl Object {
    /// The reader is before the object.
    #[inline(always)]
    pub(super) fn new(reader: &impl Reader, is_careful: bool) -> Self {
        Self { start: reader.place(), previous: None, is_careful, winners: None }
    }
}

impl Keys {
    pub(super) fn add(&mut self, text: &str) -> usize {
        let index = self.known.len();
        self.known.push(KnownKey::new(text));
        self.by_text.insert(text.to_owned(), Slot::Own(index));
        self.by_lower_case.entry(text.to_lowercase()).or_insert(index);
        self.successors.push(index + 1);
        index
    }

    /// Keeps a key from taking a column of another spelling.
    pub(crate) fn exclude(&mut self, text: &str) {
        self.by_text.entry(text.to_owned()).or_insert(Slot::Unknown);
    }

    pub(crate) fn find(&self, text: &str) -> Option<usize> {
        if let Slot::Own(index) = self.by_text.get(text)? { Some(*index) } else { None }
    }

    pub(super) fn find_alike(&self, text: &str) -> Option<usize> {
        self.by_lower_case.get(&text.to_lowercase()).copied()
    }

    /// Spares the look-up unless `condition` holds.
    pub(super) fn find_if(&self, condition: bool, text: &str) -> Option<usize> {
        if condition { self.find(text) } else { None }
    }

    #[inline(always)]
    pub(super) fn text(&self, index: usize) -> &str {
        &self.known[index].text
    }

    /// The keys that came and have no column.
    pub(super) fn unknown(&self) -> impl Iterator<Item = &str> {
        self.by_text.iter().filter(|it| matches!(it.1, Slot::Unknown)).map(|it| it.0.as_str())
    }

    /// Passes the next key of an object.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        reader: &mut impl Reader,
        object: &mut Object,
    ) -> Read<Option<usize>> {
        let guess = object.previous.map_or(self.first, |previous| self.successors[previous]);
        if self.known.get(guess).is_some_and(|key| reader.take_key(key)) {
            object.previous = Some(guess);
            return Ok(Some(guess));
        }
        self.look_up(reader, object)
    }

    #[inline(never)]
    fn look_up(&mut self, reader: &mut impl Reader, object: &mut Object) -> Read<Option<usize>> {
        let (text, kind) = reader.key()?;
        Ok(match self.slot(text, kind) {
            Slot::Own(index) => {
                *object.previous.map_or(&mut self.first, |it| &mut self.successors[it]) = index;
                object.previous = Some(index);
                Some(index)
            }
            Slot::Alike(index) if object.is_careful => {
                let text = text.to_owned();
                (self.winners(reader, object)?.get(&index) == Some(&text)).then_some(index)
            }
            Slot::Alike(index) => Some(index),
            Slot::Unknown => None,
        })
    }

    fn slot(&mut self, text: &str, kind: KeyKind) -> Slot {
        self.was_new = kind == KeyKind::Foreign;
        if self.was_new {
            return Slot::Unknown;
        }
        if let Some(slot) = self.by_text.get(text) {
            return *slot;
        }
        let slot = self.find_alike(text).map_or(Slot::Unknown, Slot::Alike);
        if self.by_text.len() < self.known.len() + MAX_OTHER_KEYS && text.len() <= MAX_KEY_BYTES {
            self.by_text.insert(text.to_owned(), slot);
            self.was_new = true;
        }
        slot
    }

    fn winners<'a>(
        &self,
        reader: &mut impl Reader,
        object: &'a mut Object,
    ) -> Read<&'a HashMap<usize, String>> {
        if object.winners.is_none() {
            let (here, mut winners) = (reader.place(), HashMap::new());
            reader.seek(object.start);
            each_field(reader, |reader| {
                let (text, _) = reader.key()?;
                if let Some(index) = self.find(text) {
                    winners.insert(index, text.to_owned());
                } else if let Some(index) = self.find_alike(text) {
                    winners.entry(index).or_insert_with(|| text.to_owned());
                }
                reader.skip()
            })?;
            reader.seek(here);
            object.winners = Some(Box::new(winners));
        }
        Ok(object.winners.get_or_insert_default())
    }
}
