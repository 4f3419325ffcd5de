//! Takes a payload out of the .NET binary XML ([MC-NBFX]) that `DataContractSerializer` puts around
//! a string or a byte array, as older Service Bus senders do.

use std::borrow::Cow;

use forebay_core::Rejection;
use forebay_core::text::UTF_16LE;

const STRING_OPENING: &[u8] = b"\x40\x06string\x08";
const OPENINGS: [&[u8]; 2] = [STRING_OPENING, b"\x40\x0Cbase64Binary\x08"];

pub(crate) fn is_wrapped(body: &[u8]) -> bool {
    OPENINGS.iter().any(|opening| body.starts_with(opening))
}

/// A body that is not wrapped is left as it is, since old and new senders share queues. A string
/// comes out as UTF-8, after `text_mark`.
pub(crate) fn unwrap<'a>(body: &'a [u8], text_mark: &[u8]) -> Result<Cow<'a, [u8]>, Rejection> {
    let Some(mut rest) = OPENINGS.iter().find_map(|opening| body.strip_prefix(*opening)) else {
        return Ok(Cow::Borrowed(body));
    };
    let mark = if body.starts_with(STRING_OPENING) { text_mark } else { &[] };
    content(&mut rest, mark).map(Cow::Owned).ok_or_else(|| {
        let at = body.len() - rest.len();
        Rejection::new(format!(
            "the DataContract wrapper is damaged at byte {at}, or holds more than one string"
        ))
        .at_byte(at)
    })
}

fn content(rest: &mut &[u8], mark: &[u8]) -> Option<Vec<u8>> {
    let _namespace = counted(rest, 1)?;
    let mut content = mark.to_vec();
    loop {
        let record = *rest.split_off_first()?;
        // An odd text record also ends the element.
        match record & !1 {
            0 if record == 0x01 => {}
            0xA8 => {}
            0x98 | 0x9E => content.extend_from_slice(counted(rest, 1)?),
            0x9A | 0xA0 => content.extend_from_slice(counted(rest, 2)?),
            0x9C | 0xA2 => content.extend_from_slice(counted(rest, 4)?),
            0xB6 => content.extend(utf16(counted(rest, 1)?)?.bytes()),
            0xB8 => content.extend(utf16(counted(rest, 2)?)?.bytes()),
            0xBA => content.extend(utf16(counted(rest, 4)?)?.bytes()),
            _ => return None,
        }
        if record & 1 == 1 {
            return rest.is_empty().then_some(content);
        }
    }
}

/// The bytes after a little-endian length.
fn counted<'a>(rest: &mut &'a [u8], length_bytes: usize) -> Option<&'a [u8]> {
    let length = rest.split_off(..length_bytes)?;
    rest.split_off(..length.iter().rev().fold(0, |len, byte| len << 8 | usize::from(*byte)))
}

fn utf16(bytes: &[u8]) -> Option<Cow<'_, str>> {
    UTF_16LE.decode_without_bom_handling_and_without_replacement(bytes)
}
