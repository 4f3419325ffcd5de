//! Finds the text in a JSON body: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

use std::borrow::Cow;

use forebay_core::Rejection;

pub(crate) struct JsonText<'a> {
    pub(super) text: Cow<'a, str>,
    mark_bytes: usize,
    unit_bytes: usize,
}

impl<'a> JsonText<'a> {
    #[inline]
    pub(crate) fn decode(body: &'a [u8]) -> Result<Self, Rejection> {
        // JSON starts with an ASCII character, so the zeros around it tell the encoding.
        let (mark_bytes, unit_bytes, big_endian) = match body {
            [0xEF, 0xBB, 0xBF, ..] => (3, 1, false),
            [0xFF, 0xFE, 0, 0, ..] => (4, 4, false),
            [0, 0, 0xFE, 0xFF, ..] => (4, 4, true),
            [0xFF, 0xFE, ..] => (2, 2, false),
            [0xFE, 0xFF, ..] => (2, 2, true),
            [9..=b'{', 0, 0, 0, ..] => (0, 4, false),
            [0, 0, 0, 9..=b'{', ..] => (0, 4, true),
            [9..=b'{', 0, ..] => (0, 2, false),
            [0, 9..=b'{', ..] => (0, 2, true),
            _ => (0, 1, false),
        };
        let encoded = &body[mark_bytes..];
        let text = match unit_bytes {
            1 => simdutf8::basic::from_utf8(encoded)
                .map(Cow::Borrowed)
                .map_err(|_| not_utf8(encoded, mark_bytes))?,
            _ => Cow::Owned(widen(encoded, unit_bytes, big_endian).map_err(|at| {
                let (bits, at) = (unit_bytes * 8, mark_bytes + at);
                Rejection::new(format!(
                    "the body starts as UTF-{bits} text, but byte {at} is not; send it as UTF-8"
                ))
                .at_byte(at)
            })?),
        };
        Ok(Self { text, mark_bytes, unit_bytes })
    }

    /// Where a byte of the decoded text was in the body.
    pub(super) fn body_offset(&self, at: usize) -> usize {
        let before = &self.text[..self.text.floor_char_boundary(at)];
        self.mark_bytes
            + match self.unit_bytes {
                1 => before.len(),
                2 => 2 * before.encode_utf16().count(),
                _ => 4 * before.chars().count(),
            }
    }
}

#[cold]
fn not_utf8(encoded: &[u8], mark_bytes: usize) -> Rejection {
    let valid = std::str::from_utf8(encoded).map_or_else(|error| error.valid_up_to(), str::len);
    let remedy = match encoded {
        [0x1F, 0x8B, ..] => "it looks like gzip, so set `decompress = \"gzip\"`",
        [b'O', b'b', b'j', 1, ..] | [0xC3, 1, ..] | [0, ..] => {
            "it looks like Avro, so set `format = \"avro\"`"
        }
        _ if crate::datacontract::is_wrapped(encoded) => {
            "it looks like a .NET DataContract string, so set `unwrap = \"datacontract\"`"
        }
        _ => "send JSON as UTF-8, not in an encoding such as Latin-1 or Windows-1252",
    };
    let (at, byte) = (mark_bytes + valid, encoded.get(valid).copied().unwrap_or(0));
    Rejection::new(format!("the body is not UTF-8 text: byte {at} is 0x{byte:02X}; {remedy}"))
        .at_byte(at)
}

/// Decodes UTF-16 or UTF-32, or gives the offset of the first unit that is neither.
#[cold]
fn widen(encoded: &[u8], unit_bytes: usize, big_endian: bool) -> Result<String, usize> {
    let shift_in = |unit: u32, byte: &u8| unit << 8 | u32::from(*byte);
    let mut units = encoded.chunks_exact(unit_bytes).map(|unit| match big_endian {
        true => unit.iter().fold(0, shift_in),
        false => unit.iter().rev().fold(0, shift_in),
    });
    let (mut text, mut at) = (String::with_capacity(encoded.len() / unit_bytes), 0);
    while let Some(unit) = units.next() {
        let paired = unit_bytes == 2 && (0xD800..0xDC00).contains(&unit);
        let decoded = match paired {
            true => units.next().and_then(|low| join_surrogates(unit, low)),
            false => char::from_u32(unit),
        };
        text.push(decoded.ok_or(at)?);
        at += unit_bytes << usize::from(paired);
    }
    if at == encoded.len() { Ok(text) } else { Err(at) }
}

pub(super) fn join_surrogates(high: u32, low: u32) -> Option<char> {
    let low = low.checked_sub(0xDC00).filter(|low| *low < 0x400)?;
    char::from_u32(0x10000 + ((high - 0xD800) << 10) + low)
}
