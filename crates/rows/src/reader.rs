//! The cursor through which rows are read from a document of any format.

use std::collections::HashMap;

use forebay_core::Rejection;

/// A value that has no parts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
    /// The text of a JSON number.
    Number(&'a str),
    /// `unscaled` divided by ten to the power `scale`.
    Decimal {
        unscaled: i128,
        scale: u8,
    },
    Text(&'a str),
    Bytes(&'a [u8]),
    /// Days since 1970.
    Date(i32),
    /// Microseconds since 1970 in UTC.
    Timestamp(i64),
    /// Microseconds since 1970 on a clock with no zone.
    LocalTimestamp(i64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Null,
    Scalar,
    Object,
    Array,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyKind {
    Plain,
    /// An XML element that is a list even where it does not repeat.
    List,
    /// It never has a column: an XML element that has a sibling's name and another namespace, or a
    /// Protobuf field that the schema lacks.
    Foreign,
}

/// A point in a document that its reader can return to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ReadPosition {
    pub(crate) at: usize,
    pub(crate) depth: u32,
}

/// Why reading a message ended early.
#[derive(Debug)]
pub(crate) enum Stop {
    Reject(Box<Rejection>),
    /// The message has something that the inferred schema should gain.
    Novelty,
    /// The message would pad the rows before it with too many nulls, so it starts the next chunk.
    Full,
    /// An object has a key twice. The message is read again, looking ahead in each object.
    RepeatedKey,
    /// A path to the rows has met a string. The message is read again with the JSON in it, and
    /// has this rejection if there is none.
    Embedded(Box<Rejection>),
}

impl Stop {
    /// Says in which part of a message a rejection arose.
    #[cold]
    pub(crate) fn within(mut self, part: &str) -> Self {
        if let Self::Reject(rejection) = &mut self {
            rejection.reason = Rejection::new(format!("{part}: {}", rejection.reason)).reason;
        }
        self
    }
}

impl From<Rejection> for Stop {
    #[cold]
    fn from(rejection: Rejection) -> Self {
        Self::Reject(Box::new(rejection))
    }
}

pub(crate) type Read<T = ()> = Result<T, Stop>;

/// A key prepared so that a reader can recognise it without decoding or hashing.
#[derive(Debug, Clone)]
pub(crate) struct KnownKey {
    pub(crate) text: String,
    /// `"key":` as compact JSON has it.
    pub(crate) json: Vec<u8>,
    /// The first sixteen bytes of `json`, and which of their bits count.
    pub(crate) head: u128,
    pub(crate) head_mask: u128,
}

impl KnownKey {
    pub(crate) fn new(text: &str) -> Self {
        let mut json = Vec::new();
        crate::json::write_text(text, &mut json);
        json.push(b':');
        let (mut head, mut mask) = ([0; 16], [0; 16]);
        let len = json.len().min(16);
        head[..len].copy_from_slice(&json[..len]);
        mask[..len].fill(0xFF);
        let (head, head_mask) = (u128::from_le_bytes(head), u128::from_le_bytes(mask));
        Self { text: text.to_owned(), json, head, head_mask }
    }
}

/// Call [`peek`](Self::peek) before reading a value with `scalar` or `open`.
pub(crate) trait Reader {
    fn place(&self) -> ReadPosition;

    fn seek(&mut self, place: ReadPosition);

    /// Where a place is in the message's body, if the format can tell.
    fn byte_offset(&self, place: ReadPosition) -> Option<usize>;

    fn peek(&mut self) -> Read<Kind>;

    /// Reads a null or a scalar.
    fn scalar(&mut self) -> Read<Scalar<'_>>;

    /// Enters an object or array, and says whether anything is in it. If not, it is left again.
    fn open(&mut self) -> Read<bool>;

    /// After a field's value: whether another field follows. If not, the object is left.
    fn more_fields(&mut self) -> Read<bool>;

    /// After an item: whether another follows. If not, the array is left.
    fn more_items(&mut self) -> Read<bool>;

    /// Passes the next key if it is plainly `expected`. It may miss one that is spelt oddly.
    fn take_key(&mut self, expected: &KnownKey) -> bool;

    fn key(&mut self) -> Read<(&str, KeyKind)>;

    /// Passes a value, and checks it as reading it would.
    fn skip(&mut self) -> Read;

    /// Passes a value, and writes it as JSON on one line.
    fn copy_json(&mut self, out: &mut Vec<u8>) -> Read;

    /// The key that starts at `place`. The reader stays where it is.
    fn key_at(&mut self, place: ReadPosition) -> Read<(String, KeyKind)> {
        let here = self.place();
        self.seek(place);
        let key = self.key().map(|(text, kind)| (text.to_owned(), kind))?;
        self.seek(here);
        Ok(key)
    }

    /// Where those keys of the next object start that come again later in it, in order. The reader
    /// stays before the object.
    fn overridden_keys(&mut self) -> Read<Vec<usize>> {
        let start = self.place();
        let (mut latest, mut overridden) = (HashMap::new(), Vec::new());
        let mut more = self.open()?;
        while more {
            let at = self.place().at;
            overridden.extend(latest.insert(self.key()?.0.to_owned(), at));
            self.skip()?;
            more = self.more_fields()?;
        }
        self.seek(start);
        overridden.sort_unstable();
        Ok(overridden)
    }
}

/// Passes an array. `on_item` has to pass each item, and is given its index.
#[inline]
pub(crate) fn each_item<R: Reader>(
    reader: &mut R,
    mut on_item: impl FnMut(&mut R, usize) -> Read,
) -> Read {
    let (mut more, mut index) = (reader.open()?, 0);
    while more {
        on_item(reader, index)?;
        (more, index) = (reader.more_items()?, index + 1);
    }
    Ok(())
}

/// Passes an object. `on_field` has to pass each key and its value.
#[inline]
pub(crate) fn each_field<R: Reader>(
    reader: &mut R,
    mut on_field: impl FnMut(&mut R) -> Read,
) -> Read {
    let mut more = reader.open()?;
    while more {
        on_field(reader)?;
        more = reader.more_fields()?;
    }
    Ok(())
}
