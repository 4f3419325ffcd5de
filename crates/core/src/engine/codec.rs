//! The bytes of a message inside a frame. Lengths and counts are LEB128; other integers are
//! little-endian. Reading shares the frame's buffer, so a body is not copied.

use bytes::{BufMut, Bytes};

use crate::{Header, Message, Timestamp, Value};

/// The first byte of a frame's payload.
pub(super) const PAYLOAD_VERSION: u8 = 1;
/// That of a frame of messages whose notes end with the source's backlog.
pub(super) const BACKLOG_VERSION: u8 = 2;
/// That of one whose notes have its messages' offsets. It is the newest.
pub(super) const OFFSETS_VERSION: u8 = 3;

const HAS_BODY: u8 = 1;
const HAS_KEY: u8 = 2;
const HAS_ID: u8 = 4;
const HAS_PUBLISHED_AT: u8 = 8;
const HAS_DEFECT: u8 = 16;

pub(super) fn put_number(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

pub(super) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// Writes what `fill` pushes behind its length, so that a reader can step over it.
pub(super) fn put_entry(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    out.put_u32_le(0);
    let start = out.len();
    fill(out);
    // A frame refuses to be sealed at 4 GiB, so a length that is cut here is never stored.
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_le_bytes());
}

pub(super) fn put_message(out: &mut Vec<u8>, message: &Message, defect: Option<&str>) {
    let parts = [
        (HAS_BODY, message.body.as_deref()),
        (HAS_KEY, message.key.as_deref()),
        (HAS_ID, message.id.as_deref().map(str::as_bytes)),
        (HAS_DEFECT, defect.map(str::as_bytes)),
    ];
    let dated = if message.published_at.is_some() { HAS_PUBLISHED_AT } else { 0 };
    out.push(parts.iter().filter(|part| part.1.is_some()).fold(dated, |all, part| all | part.0));
    parts.iter().filter_map(|part| part.1).for_each(|bytes| put_bytes(out, bytes));
    if let Some(time) = message.published_at {
        out.put_i64_le(time.as_micros());
    }
    put_headers(out, &message.headers);
    put_headers(out, &message.properties);
}

fn put_headers(out: &mut Vec<u8>, headers: &[Header]) {
    put_number(out, headers.len() as u64);
    for header in headers {
        put_bytes(out, header.name.as_bytes());
        put_value(out, &header.value);
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    let mut fixed = |tag: u8, bytes: &[u8]| {
        out.push(tag);
        out.extend_from_slice(bytes);
    };
    match value {
        Value::Null => fixed(0, &[]),
        Value::Text(text) => {
            fixed(1, &[]);
            put_bytes(out, text.as_bytes());
        }
        Value::Bytes(bytes) => {
            fixed(2, &[]);
            put_bytes(out, bytes);
        }
        Value::Bool(value) => fixed(3, &[u8::from(*value)]),
        Value::I8(value) => fixed(4, &value.to_le_bytes()),
        Value::I16(value) => fixed(5, &value.to_le_bytes()),
        Value::I32(value) => fixed(6, &value.to_le_bytes()),
        Value::I64(value) => fixed(7, &value.to_le_bytes()),
        Value::U8(value) => fixed(8, &value.to_le_bytes()),
        Value::U16(value) => fixed(9, &value.to_le_bytes()),
        Value::U32(value) => fixed(10, &value.to_le_bytes()),
        Value::U64(value) => fixed(11, &value.to_le_bytes()),
        Value::F32(value) => fixed(12, &value.to_le_bytes()),
        Value::F64(value) => fixed(13, &value.to_le_bytes()),
        Value::Decimal { unscaled, scale } => {
            fixed(14, &unscaled.to_le_bytes());
            out.push(*scale);
        }
        Value::Timestamp(time) => fixed(15, &time.as_micros().to_le_bytes()),
        Value::Uuid(bytes) => fixed(16, bytes),
        Value::List(items) => {
            fixed(17, &[]);
            put_number(out, items.len() as u64);
            items.iter().for_each(|item| put_value(out, item));
        }
        Value::Map(entries) => {
            fixed(18, &[]);
            put_headers(out, entries);
        }
    }
}

/// Reads a payload from the front. `None` means that it is not what this version writes.
pub(super) struct Input<'a> {
    payload: &'a Bytes,
    rest: &'a [u8],
}

impl<'a> Input<'a> {
    pub(super) fn of(payload: &'a Bytes) -> Option<Self> {
        let (version, rest) = payload.split_first()?;
        (PAYLOAD_VERSION..=OFFSETS_VERSION).contains(version).then_some(Self { payload, rest })
    }

    pub(super) fn version(&self) -> u8 {
        self.payload[0]
    }

    pub(super) fn remaining_bytes(&self) -> usize {
        self.rest.len()
    }

    pub(super) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    pub(super) fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..length)
    }

    pub(super) fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            number |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    pub(super) fn slice(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?.try_into().ok()?;
        self.take(length)
    }

    pub(super) fn text(&mut self) -> Option<String> {
        std::str::from_utf8(self.slice()?).ok().map(str::to_owned)
    }

    pub(super) fn time(&mut self) -> Option<Timestamp> {
        Some(Timestamp::from_micros(i64::from_le_bytes(self.array()?)))
    }

    /// What [`put_entry`] wrote.
    pub(super) fn entry(&mut self) -> Option<Self> {
        let length = u32::from_le_bytes(self.array()?) as usize;
        Some(Self { payload: self.payload, rest: self.take(length)? })
    }

    pub(super) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        let count = usize::try_from(self.number()?).ok()?;
        let mut items = Vec::with_capacity(count.min(self.rest.len()));
        for _ in 0..count {
            items.push(item(self)?);
        }
        Some(items)
    }

    /// A message's body and defect. It stops there, so the input must end with the message.
    pub(super) fn body(mut self) -> Option<(Message, Option<String>)> {
        let [flags] = self.array()?;
        let has = |flag: u8| flags & flag != 0;
        let body = if has(HAS_BODY) { Some(self.bytes()?) } else { None };
        let mut defect = None;
        if has(HAS_DEFECT) {
            for _ in [HAS_KEY, HAS_ID].into_iter().filter(|flag| has(*flag)) {
                self.slice()?;
            }
            defect = Some(self.text()?);
        }
        Some((Message { body, ..Message::default() }, defect))
    }

    /// A message and its defect.
    pub(super) fn message(&mut self) -> Option<(Message, Option<String>)> {
        let [flags] = self.array()?;
        let has = |flag: u8| flags & flag != 0;
        let body = if has(HAS_BODY) { Some(self.bytes()?) } else { None };
        let key = if has(HAS_KEY) { Some(self.bytes()?) } else { None };
        let id = if has(HAS_ID) { Some(self.text()?) } else { None };
        let defect = if has(HAS_DEFECT) { Some(self.text()?) } else { None };
        let published_at = if has(HAS_PUBLISHED_AT) { Some(self.time()?) } else { None };
        let (headers, properties) = (self.headers()?, self.headers()?);
        Some((Message { body, key, id, published_at, headers, properties }, defect))
    }

    fn bytes(&mut self) -> Option<Bytes> {
        Some(self.payload.slice_ref(self.slice()?))
    }

    fn headers(&mut self) -> Option<Vec<Header>> {
        self.list(|input| Some(Header { name: input.text()?, value: input.value()? }))
    }

    fn value(&mut self) -> Option<Value> {
        let [tag] = self.array()?;
        Some(match tag {
            0 => Value::Null,
            1 => Value::Text(self.text()?),
            2 => Value::Bytes(self.bytes()?),
            3 => Value::Bool(self.array()? != [0]),
            4 => Value::I8(i8::from_le_bytes(self.array()?)),
            5 => Value::I16(i16::from_le_bytes(self.array()?)),
            6 => Value::I32(i32::from_le_bytes(self.array()?)),
            7 => Value::I64(i64::from_le_bytes(self.array()?)),
            8 => Value::U8(u8::from_le_bytes(self.array()?)),
            9 => Value::U16(u16::from_le_bytes(self.array()?)),
            10 => Value::U32(u32::from_le_bytes(self.array()?)),
            11 => Value::U64(u64::from_le_bytes(self.array()?)),
            12 => Value::F32(f32::from_le_bytes(self.array()?)),
            13 => Value::F64(f64::from_le_bytes(self.array()?)),
            14 => Value::Decimal {
                unscaled: i64::from_le_bytes(self.array()?),
                scale: u8::from_le_bytes(self.array()?),
            },
            15 => Value::Timestamp(self.time()?),
            16 => Value::Uuid(self.array()?),
            17 => Value::List(self.list(Self::value)?),
            18 => Value::Map(self.headers()?),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::tests::one_of_each_type;

    fn round_trip(message: &Message, defect: Option<&str>) {
        let mut out = vec![PAYLOAD_VERSION];
        put_message(&mut out, message, defect);
        let payload = Bytes::from(out);
        let read = Input::of(&payload).unwrap().message().unwrap();
        assert_eq!((&read.0, read.1.as_deref()), (message, defect));
        let bare = Message { body: message.body.clone(), ..Message::default() };
        assert_eq!(Input::of(&payload).unwrap().body(), Some((bare, read.1)));
        for length in 1..payload.len() {
            assert_eq!(Input::of(&payload.slice(..length)).unwrap().message(), None);
        }
    }

    #[test]
    fn every_part_and_type_reads_back_and_a_cut_message_does_not() {
        let mut message = Message::new(vec![7; 300]).with_key("k").with_property("partition", 3);
        message.id = Some("id".into());
        message.published_at = Some(Timestamp::from_micros(-1));
        message.headers.extend(one_of_each_type().into_iter().map(|it| Header::new("h", it)));
        round_trip(&message, Some("too long"));
    }

    #[test]
    fn a_tombstone_stays_distinct_from_an_empty_body_and_the_text_null() {
        for message in [Message::default(), Message::new(""), Message::new("null")] {
            round_trip(&message, None);
            round_trip(&message, Some("a defect"));
        }
    }
}
