//! Finds a document's encoding, which its declaration may state falsely.
//!
//! The bytes outrank the declaration wherever they leave no doubt. Nothing is ever replaced by
//! U+FFFD: bytes that the encoding does not have reject the message.

use std::borrow::Cow;

use encoding_rs::{Encoding, ISO_8859_15, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use forebay_core::Rejection;

use crate::Unicode;

/// The text after any byte-order mark. It is borrowed from the end of `body` if that is UTF-8.
pub fn decode(body: &[u8]) -> Result<Cow<'_, str>, Rejection> {
    let (unicode, mark_bytes) = Unicode::detect(body);
    let encoding = match unicode.unit_bytes {
        1 if mark_bytes > 0 => UTF_8,
        1 => declared(body)?,
        2 if unicode.is_big_endian => UTF_16BE,
        2 => UTF_16LE,
        _ => return Err(Rejection::new("the XML is in UTF-32; save it as UTF-8")),
    };
    let bytes = &body[mark_bytes..];
    // Western European text is all but never valid UTF-8 by chance, unless it is ASCII.
    if [UTF_8, WINDOWS_1252, ISO_8859_15].contains(&encoding) {
        match simdutf8::compat::from_utf8(bytes) {
            Ok(text) => return Ok(Cow::Borrowed(text)),
            Err(error) if encoding == UTF_8 => {
                let reason = "the XML is not UTF-8; save it as UTF-8, or name its real encoding in \
                              its declaration, as in <?xml version=\"1.0\" encoding=\"ISO-8859-1\"?>";
                return Err(Rejection::new(reason).at_byte(mark_bytes + error.valid_up_to()));
            }
            Err(_) => {}
        }
    }
    encoding.decode_without_bom_handling_and_without_replacement(bytes).ok_or_else(|| {
        Rejection::new(format!(
            "the XML has bytes that are not {}; save it as UTF-8, or correct its declaration",
            encoding.name()
        ))
    })
}

/// The encoding of a document whose first bytes are ASCII.
fn declared(body: &[u8]) -> Result<&'static Encoding, Rejection> {
    let Some(label) = label(body) else { return Ok(UTF_8) };
    match Encoding::for_label_no_replacement(label) {
        // What .NET writes when it serialises to a string that is then sent as UTF-8.
        Some(encoding) if encoding == UTF_16LE || encoding == UTF_16BE => Ok(UTF_8),
        // The library takes this label for Windows-1252, which would be a guess.
        Some(_) if label.eq_ignore_ascii_case(b"us-ascii") => Ok(UTF_8),
        Some(encoding) => Ok(encoding),
        None if label.eq_ignore_ascii_case(b"latin-1") => Ok(WINDOWS_1252),
        None if label.eq_ignore_ascii_case(b"utf-32") => Ok(UTF_8),
        None => Err(Rejection::new(format!(
            "the XML declares the encoding `{}`, which is not known; save it as UTF-8",
            label.escape_ascii()
        ))),
    }
}

fn label(body: &[u8]) -> Option<&[u8]> {
    const MAX_DECLARATION_BYTES: usize = 256;
    let head = body.trim_ascii_start().strip_prefix(b"<?xml")?;
    let head = &head[..head.len().min(MAX_DECLARATION_BYTES)];
    let declaration = &head[..memchr::memchr(b'>', head)?];
    let after_key = &declaration[memchr::memmem::find(declaration, b"encoding")? + 8..];
    let (quote, value) =
        after_key.trim_ascii_start().strip_prefix(b"=")?.trim_ascii_start().split_first()?;
    Some(&value[..memchr::memchr(*quote, value)?])
}
