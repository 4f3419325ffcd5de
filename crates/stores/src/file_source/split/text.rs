//! A file's text, read a code unit at a time so that positions stay offsets into the file.

use bytes::Bytes;
use forebay_rows::Unicode;

const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";

/// Each whole code unit: itself if it is ASCII, and otherwise a byte that is not.
pub fn ascii(encoding: Unicode, bytes: &[u8]) -> impl Iterator<Item = u8> {
    encoding.units(bytes).map(|unit| unit.min(0xFF) as u8)
}

/// The offset of the first CR or LF.
pub fn find_line_end(encoding: Unicode, bytes: &[u8]) -> Option<usize> {
    if encoding.unit_bytes == 1 {
        return memchr::memchr2(b'\n', b'\r', bytes);
    }
    ascii(encoding, bytes)
        .position(|it| matches!(it, b'\n' | b'\r'))
        .map(|at| at * encoding.unit_bytes)
}

/// The text in UTF-8 and without a byte-order mark, or `None` if it is not in this encoding.
/// What is UTF-8 already is not checked: that is up to the consumer's format.
pub fn to_utf8(encoding: Unicode, bytes: Bytes) -> Option<Bytes> {
    let text = match encoding.unit_bytes {
        1 => bytes,
        _ => Bytes::from(encoding.transcode(&bytes).ok()?),
    };
    Some(if text.starts_with(UTF8_BOM) { text.slice(UTF8_BOM.len()..) } else { text })
}

pub fn undecodable(encoding: Unicode, what: &str) -> String {
    let bits = encoding.unit_bytes * 8;
    format!("{what} is not UTF-{bits}, as the file's start is; save the whole file as UTF-8")
}
