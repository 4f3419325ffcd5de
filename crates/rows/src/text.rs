//! A message's body as text, and the dead letter for a body that is not text.

use std::borrow::Cow;

use forebay_core::Rejection;
use forebay_core::text::{self, DecodeError, Encoding, UTF_8, UTF8_MARK};

pub(crate) const FRAMED: &str = "it starts like a schema registry's framing, so set `format` and its `registry` to what the sender uses";

/// A body, decoded.
pub(crate) struct BodyText<'a> {
    pub(crate) text: Cow<'a, str>,
    body: &'a [u8],
    encoding: &'static Encoding,
}

impl<'a> BodyText<'a> {
    #[inline]
    pub(crate) fn decode(body: &'a [u8], encoding: &'static Encoding) -> Result<Self, Rejection> {
        let text = text::decode(body, encoding).map_err(|error| not_text(body, &error))?;
        Ok(Self { text, body, encoding })
    }

    /// Text that stands inside a body.
    pub(crate) fn inner(text: &'a str) -> Self {
        Self { text: text.into(), body: &[], encoding: UTF_8 }
    }

    pub(crate) fn is_inner(&self) -> bool {
        self.body.is_empty() && !self.text.is_empty()
    }

    /// Where a byte of the decoded text was in the body.
    pub(crate) fn body_offset(&self, at: usize) -> usize {
        let before = &self.text[..self.text.floor_char_boundary(at)];
        text::byte_offset(self.body, self.encoding, before)
    }

    /// The remedy for UTF-16 with no mark, which often passes as UTF-8.
    pub(crate) fn encoding_hint(&self) -> Option<String> {
        wide_remedy(self.body).filter(|_| !text::is_utf16(self.encoding))
    }
}

/// A body that is one value, as in `format = "string"` and message mode.
pub(crate) fn whole_text<'a>(
    body: &'a [u8],
    encoding: &'static Encoding,
) -> Result<Cow<'a, str>, Rejection> {
    let decoded = BodyText::decode(body, encoding).and_then(|body| match body.encoding_hint() {
        // No syntax would catch the zero after each letter.
        Some(hint) => Err(Rejection::new(format!("the body has zero bytes; {hint}"))),
        None => Ok(body.text),
    });
    decoded.map_err(|mut rejection| {
        rejection.reason += "; `format = \"bytes\"` keeps a body as it is";
        rejection
    })
}

/// The `payload` column of message mode. A UTF-8 body is kept whole, with any mark.
pub(crate) fn payload_text<'a>(
    body: &'a [u8],
    encoding: &'static Encoding,
) -> Result<Cow<'a, str>, Rejection> {
    let text = whole_text(body, encoding)?;
    let has_mark = encoding == UTF_8 && body.starts_with(UTF8_MARK);
    Ok(if has_mark { format!("\u{FEFF}{text}").into() } else { text })
}

#[cold]
fn not_text(body: &[u8], error: &DecodeError) -> Rejection {
    let remedy = match body {
        [b'O', b'b', b'j', 1, ..] => "it is an Avro container, so set `format = \"avro\"`",
        [0, 0, _, _, _, ..] => FRAMED,
        _ if crate::unwrap::datacontract::is_wrapped(body) => {
            "it looks like a .NET DataContract string, so set `unwrap = \"datacontract\"`"
        }
        _ if text::read_mark(body, UTF_8).1 > 0 => {
            "its byte-order mark names that encoding, so correct it and send it again"
        }
        _ => {
            "set `encoding` to what the sender writes, such as \"windows-1252\", or `format` if it is not text, and replay it"
        }
    };
    let wide_remedy = wide_remedy(body).filter(|_| !text::is_utf16(error.encoding));
    let DecodeError { encoding, byte_offset, line } = *error;
    Rejection::new(format!(
        "the body is not {} text: on line {line}, byte {byte_offset} is 0x{:02X}; {}",
        encoding.name(),
        body.get(byte_offset).unwrap_or(&0),
        wide_remedy.as_deref().unwrap_or(remedy)
    ))
    .at_byte(byte_offset)
}

fn wide_remedy(body: &[u8]) -> Option<String> {
    Some(match text::wide_label(body)? {
        "utf-32" => "it is UTF-32, which Forebay does not read, so send it as UTF-8".into(),
        label => format!(
            "it looks like UTF-16 with no byte-order mark, so set `encoding = \"{label}\"` and \
             replay it"
        ),
    })
}
