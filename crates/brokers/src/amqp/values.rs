//! AMQP's types, straight to and from a [`Value`].
//!
//! Reading is bounded in depth and allocates no more than the input warrants. What a [`Value`]
//! cannot hold is kept as its encoded bytes, and is written back as it came.

use bytes::{BufMut, Bytes};
use forebay_core::{Header, Timestamp, Value};

/// The only name in the map that stands for a value which is kept encoded.
const ENCODED: &str = "amqp_encoded";
const MAX_NESTING: usize = 32;

pub(super) const DESCRIBED: u8 = 0x00;
pub(super) const NULL: u8 = 0x40;
pub(super) const BINARY: u8 = 0xa0;
pub(super) const STRING: u8 = 0xa1;
pub(super) const SYMBOL: u8 = 0xa3;
pub(super) const LIST: u8 = 0xc0;
pub(super) const MAP: u8 = 0xc1;
const ARRAY: u8 = 0xe0;
/// Turns the code of a type with a one-byte size into that of its four-byte twin.
pub(super) const WIDE: u8 = 0x10;

/// Takes the next whole value, without looking inside it.
pub(super) fn split<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (start, mut wanted) = (*input, 1_usize);
    while wanted > 0 {
        match *input.split_off_first()? {
            DESCRIBED => wanted += 1,
            code => wanted -= contents(code, input).map(|_| 1)?,
        }
    }
    Some(&start[..start.len() - input.len()])
}

/// Like [`split`], for a parser that trusts each count inside the value, and has no limit of depth.
pub(super) fn split_checked<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let start = *input;
    check(input, 0).map(|()| &start[..start.len() - input.len()])
}

fn check(input: &mut &[u8], depth: usize) -> Option<()> {
    let (code, depth) = constructor(input, depth)?;
    check_contents(code, input, depth)
}

/// Passes any descriptors, and gives the code after them with its depth.
fn constructor(input: &mut &[u8], depth: usize) -> Option<(u8, usize)> {
    match *input.split_off_first().filter(|_| depth < MAX_NESTING)? {
        DESCRIBED => check(input, depth + 1).and_then(|()| constructor(input, depth + 1)),
        code => Some((code, depth)),
    }
}

fn check_contents(code: u8, input: &mut &[u8], depth: usize) -> Option<()> {
    let mut rest = contents(code, input)?;
    match code & !WIDE {
        LIST | MAP => (0..size(code, &mut rest)?).try_for_each(|_| check(&mut rest, depth + 1))?,
        ARRAY => {
            let count = size(code, &mut rest).filter(|count| *count <= rest.len())?;
            if !rest.is_empty() {
                let (code, depth) = constructor(&mut rest, depth + 1)?;
                (0..count).try_for_each(|_| check_contents(code, &mut rest, depth))?;
            }
        }
        _ => return Some(()),
    }
    rest.is_empty().then_some(())
}

/// What follows a value's code and size. A code's upper half says how long that is.
fn contents<'a>(code: u8, input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = match code >> 4 {
        0x4 => 0,
        width @ 0x5..=0x9 => 1 << (width - 5),
        0xa..=0xf => size(code, input)?,
        _ => return None,
    };
    input.split_off(..length)
}

fn size(code: u8, input: &mut &[u8]) -> Option<usize> {
    let bytes = input.split_off(..if code & WIDE == 0 { 1 } else { 4 })?;
    Some(bytes.iter().fold(0, |size, byte| size << 8 | usize::from(*byte)))
}

/// The bytes of a binary, string or symbol, with its narrow code.
pub(super) fn variable(mut whole: &[u8]) -> Option<(u8, &[u8])> {
    let code = *whole.split_off_first()?;
    matches!(code >> 4, 0xa | 0xb).then_some((code & !WIDE, contents(code, &mut whole)?))
}

/// The encoded items of a list, or the keys and values of a map in turn. Null has none.
pub(super) fn items(mut whole: &[u8], kind: u8) -> Option<impl Iterator<Item = Option<&[u8]>>> {
    let (count, mut rest) = match *whole.split_off_first()? {
        NULL | 0x45 => (0, whole),
        code if code & !WIDE == kind => {
            let mut rest = contents(code, &mut whole)?;
            (size(code, &mut rest)?, rest)
        }
        _ => return None,
    };
    Some((0..count).map(move |_| split(&mut rest)))
}

/// Reads one whole value, as [`split`] gives it.
pub(super) fn read(whole: &[u8]) -> Value {
    read_nested(whole, 0)
}

/// A map's entries. A key that is a number is given as text.
pub(super) fn read_map(whole: &[u8]) -> Option<Vec<Header>> {
    entries(whole, 0)
}

fn read_nested(whole: &[u8], depth: usize) -> Value {
    let understood = || {
        let (&code, mut rest) = whole.split_first().filter(|_| depth < MAX_NESTING)?;
        match code & !WIDE {
            LIST => {
                let item = |item: Option<&[u8]>| Some(read_nested(item?, depth + 1));
                items(whole, LIST)?.map(item).collect::<Option<_>>().map(Value::List)
            }
            MAP => entries(whole, depth + 1).map(Value::Map),
            ARRAY => array(code, contents(code, &mut rest)?),
            _ => scalar(code, contents(code, &mut rest)?),
        }
    };
    understood().unwrap_or_else(|| encoded(whole))
}

fn entries(whole: &[u8], depth: usize) -> Option<Vec<Header>> {
    let (mut items, mut entries) = (items(whole, MAP)?, Vec::new());
    while let Some(key) = items.next() {
        let name = match read_nested(key?, depth) {
            Value::Text(name) => name,
            Value::U64(number) => number.to_string(),
            _ => return None,
        };
        entries.push(Header::new(name, read_nested(items.next()??, depth)));
    }
    Some(entries)
}

fn array(code: u8, mut rest: &[u8]) -> Option<Value> {
    // Items may have no bytes at all, so the count is no measure of the input.
    let count = size(code, &mut rest).filter(|count| *count <= rest.len())?;
    let code = *rest.split_off_first()?;
    let items = (0..count).map(|_| scalar(code, contents(code, &mut rest)?));
    items.collect::<Option<_>>().map(Value::List)
}

fn scalar(code: u8, bytes: &[u8]) -> Option<Value> {
    let unsigned = || bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte));
    Some(match code {
        NULL => Value::Null,
        0x41 | 0x42 => Value::Bool(code == 0x41),
        0x56 => Value::Bool(unsigned() != 0),
        0x45 => Value::List(Vec::new()),
        0x50 => Value::U8(unsigned() as u8),
        0x60 => Value::U16(unsigned() as u16),
        0x43 | 0x52 | 0x70 => Value::U32(unsigned() as u32),
        0x44 | 0x53 | 0x80 => Value::U64(unsigned()),
        0x51 => Value::I8(unsigned() as i8),
        0x61 => Value::I16(unsigned() as i16),
        0x54 => Value::I32((unsigned() as i8).into()),
        0x71 => Value::I32(unsigned() as i32),
        0x55 => Value::I64((unsigned() as i8).into()),
        0x81 => Value::I64(unsigned().cast_signed()),
        0x72 => Value::F32(f32::from_bits(unsigned() as u32)),
        0x82 => Value::F64(f64::from_bits(unsigned())),
        0x83 => Timestamp::from_micros(unsigned().cast_signed().checked_mul(1000)?).into(),
        0x98 => Value::Uuid(bytes.try_into().ok()?),
        0xa0 | 0xb0 => Value::Bytes(Bytes::copy_from_slice(bytes)),
        0xa1 | 0xb1 | 0xa3 | 0xb3 => Value::from_untyped(bytes),
        _ => return None,
    })
}

pub(super) fn encoded(whole: &[u8]) -> Value {
    Value::Map(vec![Header::new(ENCODED, whole.to_vec())])
}

/// The bytes of a value that was kept encoded, if they are one whole value.
pub(super) fn as_encoded(value: &Value) -> Option<&[u8]> {
    let Value::Map(entries) = value else { return None };
    let [Header { name, value: Value::Bytes(bytes), .. }] = &entries[..] else { return None };
    split(&mut &bytes[..]).filter(|whole| name == ENCODED && whole.len() == bytes.len())
}

/// Writes a value. A timestamp is cut to milliseconds, and a decimal goes as text.
pub(super) fn write(out: &mut Vec<u8>, value: &Value) {
    let mut fixed = |code: u8, bytes: &[u8]| {
        out.push(code);
        out.extend_from_slice(bytes);
    };
    match value {
        Value::Null => fixed(NULL, &[]),
        Value::Bool(truth) => fixed(if *truth { 0x41 } else { 0x42 }, &[]),
        Value::U8(number) => fixed(0x50, &number.to_be_bytes()),
        Value::U16(number) => fixed(0x60, &number.to_be_bytes()),
        Value::U32(number) => fixed(0x70, &number.to_be_bytes()),
        Value::U64(number) => fixed(0x80, &number.to_be_bytes()),
        Value::I8(number) => fixed(0x51, &number.to_be_bytes()),
        Value::I16(number) => fixed(0x61, &number.to_be_bytes()),
        Value::I32(number) => fixed(0x71, &number.to_be_bytes()),
        Value::I64(number) => fixed(0x81, &number.to_be_bytes()),
        Value::F32(number) => fixed(0x72, &number.to_be_bytes()),
        Value::F64(number) => fixed(0x82, &number.to_be_bytes()),
        Value::Timestamp(time) => fixed(0x83, &time.as_micros().div_euclid(1000).to_be_bytes()),
        Value::Uuid(bytes) => fixed(0x98, bytes),
        Value::Bytes(bytes) => write_variable(out, BINARY, bytes),
        Value::List(items) => write_compound(out, LIST, items.len(), |out| {
            items.iter().for_each(|item| write(out, item));
        }),
        Value::Map(entries) => match as_encoded(value) {
            Some(whole) => out.extend_from_slice(whole),
            None => write_map(out, entries),
        },
        text => write_variable(out, STRING, text.to_text().as_bytes()),
    }
}

pub(super) fn write_map(out: &mut Vec<u8>, entries: &[Header]) {
    write_compound(out, MAP, 2 * entries.len(), |out| {
        for entry in entries {
            write_variable(out, STRING, entry.name.as_bytes());
            write(out, &entry.value);
        }
    });
}

pub(super) fn write_variable(out: &mut Vec<u8>, code: u8, bytes: &[u8]) {
    if let Ok(length) = u8::try_from(bytes.len()) {
        out.extend_from_slice(&[code, length]);
    } else {
        out.push(code | WIDE);
        out.put_u32(bytes.len() as u32);
    }
    out.extend_from_slice(bytes);
}

pub(super) fn write_compound(
    out: &mut Vec<u8>,
    code: u8,
    count: usize,
    write_items: impl FnOnce(&mut Vec<u8>),
) {
    out.push(code | WIDE);
    let size_at = out.len();
    out.put_u32(0);
    out.put_u32(count as u32);
    write_items(out);
    let size = (out.len() - size_at - 4) as u32;
    out[size_at..size_at + 4].copy_from_slice(&size.to_be_bytes());
}

#[cfg(test)]
mod tests {
    use serde_amqp::Value as Theirs;
    use serde_amqp::primitives::{Array, Symbol};

    use super::*;

    fn written(value: &Value) -> Vec<u8> {
        let mut out = Vec::new();
        write(&mut out, value);
        out
    }

    #[test]
    fn a_count_or_a_depth_that_no_parser_should_see_is_refused() {
        let endless: &[u8] = b"\x00\x53\x14\xd0\0\0\0\x05\xff\xff\xff\xff\x43";
        let deep = [&b"\x00\x43".repeat(100)[..], b"\x40"].concat();
        for value in [endless, &deep, b"\xf0\0\0\0\x05\x7f\xff\xff\xff\x40"] {
            assert_eq!((split(&mut &*value), split_checked(&mut &*value)), (Some(value), None));
        }
        let sound: &[u8] = b"\x00\x53\x40\xc0\x07\x01\xe0\x04\x01\xa3\x01a";
        assert_eq!(split_checked(&mut &*sound), Some(sound));
    }

    #[test]
    fn values_agree_with_another_implementation_in_both_directions() {
        let long = "é".repeat(200);
        for (ours, theirs) in [
            (Value::Null, Theirs::Null),
            (true.into(), Theirs::Bool(true)),
            (Value::U8(200), Theirs::Ubyte(200)),
            (Value::U16(300), Theirs::Ushort(300)),
            (Value::U32(0), Theirs::Uint(0)),
            (Value::U32(200), Theirs::Uint(200)),
            (Value::U64(u64::MAX), Theirs::Ulong(u64::MAX)),
            (Value::I8(-1), Theirs::Byte(-1)),
            (Value::I16(-300), Theirs::Short(-300)),
            (Value::I32(-2), Theirs::Int(-2)),
            (Value::I32(i32::MIN), Theirs::Int(i32::MIN)),
            (Value::I64(-2), Theirs::Long(-2)),
            (Value::I64(i64::MIN), Theirs::Long(i64::MIN)),
            (Value::F32(0.1), Theirs::Float(0.1.into())),
            (Value::F64(1e300), Theirs::Double(1e300.into())),
            (Timestamp::from_micros(-5000).into(), Theirs::Timestamp((-5).into())),
            (Value::Uuid([7; 16]), Theirs::Uuid([7; 16].into())),
            (vec![0xFF].into(), Theirs::Binary(vec![0xFF].into())),
            (long.as_str().into(), Theirs::String(long.clone())),
            (Value::List(vec![1.into()]), Theirs::List(vec![Theirs::Int(1)])),
        ] {
            assert_eq!(read(&serde_amqp::to_vec(&theirs).unwrap()), ours);
            assert_eq!(serde_amqp::from_slice::<Theirs>(&written(&ours)).unwrap(), theirs);
        }
        let symbols = serde_amqp::to_vec(&Array(vec![Symbol::from("a"), "b".into()])).unwrap();
        assert_eq!(read(&symbols), Value::List(vec!["a".into(), "b".into()]));
    }

    #[test]
    fn what_has_no_counterpart_is_written_back_as_it_came() {
        for theirs in [Theirs::Char('é'), Theirs::Timestamp(i64::MAX.into())] {
            let bytes = serde_amqp::to_vec(&theirs).unwrap();
            assert_eq!(written(&read(&bytes)), bytes);
        }
    }

    #[test]
    fn deep_nesting_huge_counts_and_random_bytes_are_read_within_bounds() {
        let deep = (0..100).fold(Value::Null, |inner, _| Value::List(vec![inner]));
        assert_eq!(written(&read(&written(&deep))), written(&deep));
        let billions_of_nulls = [0xf0, 0, 0, 0, 5, 0xff, 0xff, 0xff, 0xff, NULL];
        assert_eq!(read(&billions_of_nulls), encoded(&billions_of_nulls));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut byte = || if random.bool() { random.u8(..) } else { random.u8(..12) };
            let bytes: Vec<u8> = (0..24).map(|_| byte()).collect();
            if let Some(whole) = split(&mut &bytes[..]) {
                let once = written(&read(whole));
                assert_eq!(written(&read(&once)), once, "{whole:x?}");
            }
        }
    }
}
