//! Finds the text in a JSON body: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

use std::borrow::Cow;

use forebay_core::Rejection;

use crate::Unicode;

pub(crate) struct JsonText<'a> {
    pub(super) text: Cow<'a, str>,
    mark_bytes: usize,
    encoding: Unicode,
}

impl<'a> JsonText<'a> {
    #[inline]
    pub(crate) fn decode(body: &'a [u8]) -> Result<Self, Rejection> {
        let (encoding, mark_bytes) = Unicode::detect(body);
        let encoded = &body[mark_bytes..];
        let text = match encoding.unit_bytes {
            1 => simdutf8::basic::from_utf8(encoded)
                .map(Cow::Borrowed)
                .map_err(|_| not_utf8(encoded, mark_bytes))?,
            _ => Cow::Owned(encoding.transcode(encoded).map_err(|at| {
                let (bits, at) = (encoding.unit_bytes * 8, mark_bytes + at);
                Rejection::new(format!(
                    "the body starts as UTF-{bits} text, but byte {at} is not; send it as UTF-8"
                ))
                .at_byte(at)
            })?),
        };
        Ok(Self { text, mark_bytes, encoding })
    }

    /// Where a byte of the decoded text was in the body.
    pub(super) fn body_offset(&self, at: usize) -> usize {
        let before = &self.text[..self.text.floor_char_boundary(at)];
        self.mark_bytes + self.encoding.size_bytes(before)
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

pub(super) fn join_surrogates(high: u32, low: u32) -> Option<char> {
    let low = low.checked_sub(0xDC00).filter(|low| *low < 0x400)?;
    char::from_u32(0x10000 + ((high - 0xD800) << 10) + low)
}
