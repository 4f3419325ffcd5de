//! The Unicode encodings that editors and shells save in: UTF-8, UTF-16 and UTF-32.

/// How a text's code units are written.
#[derive(Debug, Clone, Copy)]
pub struct Unicode {
    /// 1, 2 or 4.
    pub unit_bytes: usize,
    pub(crate) is_big_endian: bool,
}

impl Unicode {
    /// The bytes that [`detect`](Self::detect) looks at.
    pub const SIGNATURE_BYTES: usize = 4;

    /// Goes by the byte-order mark, or else by the zeros around a first ASCII character. Also
    /// gives the length of the mark.
    #[inline]
    pub fn detect(head: &[u8]) -> (Self, usize) {
        let (unit_bytes, is_big_endian, mark_bytes) = match head {
            [0xEF, 0xBB, 0xBF, ..] => (1, false, 3),
            [0xFF, 0xFE, 0, 0, ..] => (4, false, 4),
            [0, 0, 0xFE, 0xFF, ..] => (4, true, 4),
            [0xFF, 0xFE, ..] => (2, false, 2),
            [0xFE, 0xFF, ..] => (2, true, 2),
            [b'\t'..=b'~', 0, 0, 0, ..] => (4, false, 0),
            [0, 0, 0, b'\t'..=b'~', ..] => (4, true, 0),
            [b'\t'..=b'~', 0, ..] => (2, false, 0),
            [0, b'\t'..=b'~', ..] => (2, true, 0),
            _ => (1, false, 0),
        };
        (Self { unit_bytes, is_big_endian }, mark_bytes)
    }

    /// Each whole code unit.
    #[inline]
    pub fn units(self, bytes: &[u8]) -> impl Iterator<Item = u32> {
        let append = |unit: u32, byte: &u8| unit << 8 | u32::from(*byte);
        bytes.chunks_exact(self.unit_bytes).map(move |unit| match self.is_big_endian {
            true => unit.iter().fold(0, append),
            false => unit.iter().rev().fold(0, append),
        })
    }

    /// Decodes UTF-16 or UTF-32, or gives the offset of the first bytes that are no character.
    pub fn transcode(self, bytes: &[u8]) -> Result<String, usize> {
        debug_assert!(self.unit_bytes > 1, "UTF-8 is used as it is");
        let units = self.units(bytes);
        let text: String = match self.unit_bytes {
            2 => char::decode_utf16(units.map(|unit| unit as u16)).map_while(Result::ok).collect(),
            _ => units.map_while(char::from_u32).collect(),
        };
        let read_bytes = self.size_bytes(&text);
        if read_bytes == bytes.len() { Ok(text) } else { Err(read_bytes) }
    }

    /// What `text` takes in this encoding.
    pub(crate) fn size_bytes(self, text: &str) -> usize {
        match self.unit_bytes {
            1 => text.len(),
            2 => 2 * text.encode_utf16().count(),
            _ => 4 * text.chars().count(),
        }
    }
}
