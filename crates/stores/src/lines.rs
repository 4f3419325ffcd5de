//! Which bodies can stand as one line of JSON Lines.

use forebay_core::{Message, Rejection};

const REMEDY: &str = "set `mode = \"message\"` on this target";

pub(crate) fn line_of(message: &Message) -> Result<&[u8], Rejection> {
    let Some(body) = &message.body else {
        return Err(Rejection::new(format!(
            "a tombstone has no body to write as a line; {REMEDY}"
        )));
    };
    match memchr::memchr2(b'\n', b'\r', body) {
        None => Ok(body),
        Some(offset) => {
            let reason = format!("the body has a line break, so it cannot be one line; {REMEDY}");
            Err(Rejection::new(reason).at_byte(offset))
        }
    }
}
