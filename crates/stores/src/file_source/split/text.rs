//! Finds line ends and JSON's punctuation in a file's own bytes, so that a position is an offset
//! into the file whatever its encoding.

use std::io;

use bytes::Bytes;
use forebay_core::text::{self, Encoding, UTF_8, UTF_16BE, UTF8_MARK};

use super::Snapshot;

/// Stands for a code unit that is not an ASCII character.
const NOT_ASCII: u8 = 0xFF;
/// Enough of a file's start to hold any byte-order mark.
pub const HEAD_BYTES: usize = 4;

/// How one file is encoded: as its byte-order mark says, or else as the consumer does.
#[derive(Clone, Copy)]
pub struct FileEncoding {
    encoding: &'static Encoding,
    pub mark_bytes: usize,
    /// The size of a code unit: two bytes in UTF-16, and otherwise one.
    pub unit_bytes: usize,
    /// Whether the file looks like UTF-16 or UTF-32, and yet would be read a byte at a time.
    pub cannot_be_cut: bool,
    marks_utf8: bool,
}

impl FileEncoding {
    pub fn of(snapshot: &Snapshot) -> io::Result<Self> {
        let head = snapshot.read_up_to(0, HEAD_BYTES)?;
        let (encoding, mark_bytes) = text::read_mark(&head, snapshot.encoding);
        let unit_bytes = if text::is_utf16(encoding) { 2 } else { 1 };
        let cannot_be_cut = unit_bytes == 1 && text::wide_label(&head).is_some();
        Ok(Self {
            encoding,
            mark_bytes,
            unit_bytes,
            cannot_be_cut,
            marks_utf8: snapshot.marks_utf8,
        })
    }

    /// A byte for each whole code unit, which is ASCII only if the unit is.
    pub fn units(self, bytes: &[u8]) -> impl Iterator<Item = u8> {
        let is_big_endian = self.encoding == UTF_16BE;
        bytes.chunks_exact(self.unit_bytes).map(move |unit| match *unit {
            [byte] => byte,
            [0, byte] if is_big_endian => byte,
            [byte, 0] if !is_big_endian => byte,
            _ => NOT_ASCII,
        })
    }

    pub fn has_trail_bytes(self) -> bool {
        self.unit_bytes == 1 && self.encoding != UTF_8 && !self.encoding.is_single_byte()
    }

    /// Gives a filter for [`units`](Self::units) that hides the later bytes of a character. In
    /// Shift-JIS and its like, such a byte can equal a backslash or a bracket.
    pub fn trail_byte_filter(self) -> impl FnMut(u8) -> u8 {
        let is_needed = self.has_trail_bytes();
        let mut decoder = self.encoding.new_decoder_without_bom_handling();
        move |unit| {
            if !is_needed {
                return unit;
            }
            let mut decoded = [0; 16];
            let (_, _, written, _) = decoder.decode_to_utf8(&[unit], &mut decoded, false);
            decoded[..written].last().copied().unwrap_or(NOT_ASCII)
        }
    }

    /// The offset of the first CR or LF. No encoding uses those as the later bytes of a character.
    pub fn find_line_end(self, bytes: &[u8]) -> Option<usize> {
        if self.unit_bytes == 1 {
            return memchr::memchr2(b'\n', b'\r', bytes);
        }
        self.units(bytes).position(|it| matches!(it, b'\n' | b'\r')).map(|at| at * self.unit_bytes)
    }

    /// Converts UTF-16 to UTF-8, and drops a byte-order mark. Any other encoding is left for the
    /// target to decode, so that a replay can mend a wrong `encoding`. The error completes a
    /// sentence that starts with the line or element.
    pub fn convert(self, mut bytes: Bytes) -> Result<Bytes, String> {
        if self.unit_bytes == 2 {
            let text = self.encoding.decode_without_bom_handling_and_without_replacement(&bytes);
            let text = text.ok_or_else(|| {
                format!("is not {}; correct it and put it in a new file", self.encoding.name())
            })?;
            bytes = text.into_owned().into();
        }
        if self.converts_to_utf8() && bytes.starts_with(UTF8_MARK) {
            return Ok(bytes.slice(UTF8_MARK.len()..));
        }
        Ok(bytes)
    }

    /// Puts a mark before a [converted](Self::convert) body that a target would otherwise misread.
    pub fn mark(self, body: Bytes) -> Bytes {
        if self.marks_utf8 && self.converts_to_utf8() {
            return [UTF8_MARK, &body].concat().into();
        }
        body
    }

    fn converts_to_utf8(self) -> bool {
        self.encoding == UTF_8 || self.unit_bytes == 2
    }
}
