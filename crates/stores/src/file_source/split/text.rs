//! The Unicode encodings that editors and shells save in, read a code unit at a time so that
//! positions stay offsets into the file.

use bytes::Bytes;

const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";

#[derive(Debug, Clone, Copy)]
pub struct Encoding {
    /// The bytes in a code unit.
    pub width: usize,
    is_big_endian: bool,
}

impl Encoding {
    /// The bytes that [`detect`](Self::detect) looks at.
    pub const SIGNATURE_BYTES: usize = 4;

    /// Goes by the byte-order mark, or else by the zeros around a first ASCII character. Also
    /// gives the length of the mark.
    pub fn detect(head: &[u8]) -> (Self, usize) {
        let (width, is_big_endian, mark_bytes) = match head {
            [0xFF, 0xFE, 0, 0, ..] => (4, false, 4),
            [0, 0, 0xFE, 0xFF, ..] => (4, true, 4),
            [0xFF, 0xFE, ..] => (2, false, 2),
            [0xFE, 0xFF, ..] => (2, true, 2),
            [0xEF, 0xBB, 0xBF, ..] => (1, false, 3),
            [1..0x80, 0, 1..0x80, 0, ..] => (2, false, 0),
            [0, 1..0x80, 0, 1..0x80, ..] => (2, true, 0),
            _ => (1, false, 0),
        };
        (Self { width, is_big_endian }, mark_bytes)
    }

    fn unit(self, bytes: &[u8]) -> u32 {
        let append = |unit: u32, byte: &u8| unit << 8 | u32::from(*byte);
        if self.is_big_endian {
            bytes.iter().fold(0, append)
        } else {
            bytes.iter().rev().fold(0, append)
        }
    }

    /// Each whole code unit: itself if it is ASCII, and otherwise a byte that is not.
    pub fn ascii(self, bytes: &[u8]) -> impl Iterator<Item = u8> {
        bytes.chunks_exact(self.width).map(move |unit| self.unit(unit).min(0xFF) as u8)
    }

    /// The offset of the first CR or LF.
    pub fn find_line_end(self, bytes: &[u8]) -> Option<usize> {
        if self.width == 1 {
            return memchr::memchr2(b'\n', b'\r', bytes);
        }
        self.ascii(bytes).position(|it| matches!(it, b'\n' | b'\r')).map(|at| at * self.width)
    }

    /// The text in UTF-8 and without a byte-order mark, or `None` if it is not in this encoding.
    /// What is UTF-8 already is not checked: that is up to the consumer's format.
    pub fn to_utf8(self, bytes: Bytes) -> Option<Bytes> {
        let units = || bytes.chunks_exact(self.width).map(|unit| self.unit(unit));
        let text: Bytes = match self.width {
            1 => bytes,
            _ if !bytes.len().is_multiple_of(self.width) => return None,
            2 => {
                let chars = char::decode_utf16(units().map(|unit| unit as u16));
                chars.collect::<Result<String, _>>().ok()?.into()
            }
            _ => units().map(char::from_u32).collect::<Option<String>>()?.into(),
        };
        Some(if text.starts_with(UTF8_BOM) { text.slice(UTF8_BOM.len()..) } else { text })
    }

    pub fn undecodable(self, what: &str) -> String {
        let bits = self.width * 8;
        format!("{what} is not UTF-{bits}, as the file's start is; save the whole file as UTF-8")
    }
}
