//! A JSON array, a message an element. A position is the offset past an element's comma or
//! closing bracket.
//!
//! Only strings and brackets are followed here. Whether an element is valid JSON is the decoder's
//! business, so a bad one costs only itself.

use std::io;

use bytes::Bytes;
use forebay_rows::Unicode;

use super::text::{ascii, to_utf8, undecodable};
use super::{Document, MAX_PIECES_PER_READ, Piece, View};

/// The offset past the opening bracket, if the file starts with one.
pub fn opens_array(view: &View) -> io::Result<Option<u64>> {
    let (encoding, mark_bytes) = Unicode::detect(&view.read_up_to(0, Unicode::SIGNATURE_BYTES)?);
    let first = skip_space(view, encoding, mark_bytes as u64)?;
    Ok(first
        .filter(|(_, unit)| *unit == b'[')
        .map(|(offset, _)| offset + encoding.unit_bytes as u64))
}

/// The first unit from `offset` on that is not white space, and where it is.
fn skip_space(view: &View, encoding: Unicode, mut offset: u64) -> io::Result<Option<(u64, u8)>> {
    while offset < view.size_bytes {
        let bytes = view.read_up_to(offset, view.read_bytes.min(4096))?;
        let found = ascii(encoding, &bytes).enumerate().find(|(_, it)| !it.is_ascii_whitespace());
        if let Some((at, unit)) = found {
            return Ok(Some((offset + (at * encoding.unit_bytes) as u64, unit)));
        }
        offset += bytes.len() as u64;
    }
    Ok(None)
}

/// Some elements from `start` on, and the position to go on from.
pub fn read_elements(view: &View, mut start: u64) -> io::Result<(Vec<Piece>, u64)> {
    let (encoding, _) = Unicode::detect(&view.read_up_to(0, Unicode::SIGNATURE_BYTES)?);
    let width = encoding.unit_bytes as u64;
    let before = view.read_up_to(start - width, encoding.unit_bytes)?;
    if ascii(encoding, &before).next() == Some(b']') {
        return after_the_array(view, encoding, start);
    }
    let (mut pieces, mut nesting, mut offset) = (Vec::new(), Nesting::default(), start);
    while offset < view.size_bytes {
        let bytes = view.read_up_to(offset, view.read_bytes)?;
        let first_start = start;
        for (at, unit) in ascii(encoding, &bytes).enumerate() {
            if !nesting.ends_element(unit) {
                continue;
            }
            let end = offset + at as u64 * width;
            let buffered =
                start.checked_sub(offset).map(|from| from as usize..at * encoding.unit_bytes);
            pieces.extend(element(view, encoding, start, end, buffered.map(|it| bytes.slice(it)))?);
            start = end + width;
            if unit == b']' || pieces.len() == MAX_PIECES_PER_READ {
                break;
            }
        }
        if start > first_start {
            return Ok((pieces, start));
        }
        offset += bytes.len() as u64;
    }
    let reason = format!(
        "the file ends inside its JSON array, in the element at byte {start}; the elements before \
         it were read, so put the rest in a new file"
    );
    Ok((vec![view.excerpt(start, view.size_bytes, Document::END, &reason)?], Document::END))
}

fn after_the_array(view: &View, encoding: Unicode, end: u64) -> io::Result<(Vec<Piece>, u64)> {
    let rest = skip_space(view, encoding, end)?.map(|(start, _)| {
        let reason = format!(
            "there is more after the JSON array, at byte {start}; put it in a file of its own"
        );
        view.excerpt(start, view.size_bytes, Document::END, &reason)
    });
    Ok((rest.transpose()?.into_iter().collect(), Document::END))
}

fn element(
    view: &View,
    encoding: Unicode,
    start: u64,
    end: u64,
    buffered: Option<Bytes>,
) -> io::Result<Option<Piece>> {
    let position = end + encoding.unit_bytes as u64;
    let place = || format!("the array's element at byte {start}");
    if end - start > view.max_whole_bytes as u64 {
        return view.too_large(&place(), start, end, position).map(Some);
    }
    let bytes = buffered.map_or_else(|| view.read_up_to(start, (end - start) as usize), Ok)?;
    let Some(text) = to_utf8(encoding, bytes) else {
        return view.excerpt(start, end, position, &undecodable(encoding, &place())).map(Some);
    };
    let body = match text.trim_ascii() {
        [] => return Ok(None),
        trimmed if view.keeps_brackets => [b"[", trimmed, b"]"].concat().into(),
        trimmed => text.slice_ref(trimmed),
    };
    Ok(Some(Piece { body, position, defect: None }))
}

#[derive(Default)]
struct Nesting {
    depth: u64,
    in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    /// Takes the next unit, and says whether it is the outer array's comma or closing bracket.
    fn ends_element(&mut self, unit: u8) -> bool {
        match unit {
            _ if self.is_escaped => self.is_escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.is_escaped = unit == b'\\',
            b',' | b']' if self.depth == 0 => return true,
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        false
    }
}
