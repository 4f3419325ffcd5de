//! Cuts a JSON array into elements. A position is the offset past an element's comma or closing
//! bracket.
//!
//! Only strings and brackets are followed here. The decoder checks that an element is valid JSON,
//! so a bad element does not affect the others.

use std::io;

use bytes::Bytes;

use super::text::FileEncoding;
use super::{Document, MAX_PIECES_PER_READ, Piece, Snapshot};

/// The offset past the opening bracket, if the file starts with one.
pub fn opens_array(snapshot: &Snapshot) -> io::Result<Option<u64>> {
    let encoding = FileEncoding::of(snapshot)?;
    if encoding.cannot_be_cut {
        return Ok(None);
    }
    let first = skip_space(snapshot, encoding, encoding.mark_bytes as u64)?;
    Ok(first
        .filter(|(_, unit)| *unit == b'[')
        .map(|(offset, _)| offset + encoding.unit_bytes as u64))
}

/// The first unit from `offset` on that is not white space, and where it is.
fn skip_space(
    snapshot: &Snapshot,
    encoding: FileEncoding,
    mut offset: u64,
) -> io::Result<Option<(u64, u8)>> {
    while offset < snapshot.size_bytes {
        let bytes = snapshot.read_up_to(offset, snapshot.read_bytes.min(4096))?;
        let found = encoding.units(&bytes).enumerate().find(|(_, it)| !it.is_ascii_whitespace());
        if let Some((at, unit)) = found {
            return Ok(Some((offset + (at * encoding.unit_bytes) as u64, unit)));
        }
        offset += bytes.len() as u64;
    }
    Ok(None)
}

/// Some elements from `start` on, and the position to go on from.
pub fn read_elements(snapshot: &Snapshot, mut start: u64) -> io::Result<(Vec<Piece>, u64)> {
    let encoding = FileEncoding::of(snapshot)?;
    let width = encoding.unit_bytes as u64;
    let before = snapshot.read_up_to(start - width, encoding.unit_bytes)?;
    if encoding.units(&before).next() == Some(b']') {
        return after_the_array(snapshot, encoding, start);
    }
    let (mut pieces, mut nesting, mut offset) = (Vec::new(), Nesting::default(), start);
    let mut hide_trail_byte = encoding.trail_byte_filter();
    while offset < snapshot.size_bytes {
        let bytes = snapshot.read_up_to(offset, snapshot.read_bytes)?;
        let first_start = start;
        for (at, unit) in encoding.units(&bytes).enumerate() {
            let unit = hide_trail_byte(unit);
            if !nesting.ends_element(unit) {
                continue;
            }
            let end = offset + at as u64 * width;
            let buffered =
                start.checked_sub(offset).map(|from| from as usize..at * encoding.unit_bytes);
            let buffered = buffered.map(|range| bytes.slice(range));
            pieces.extend(element(snapshot, encoding, start, end, buffered)?);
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
    Ok((vec![snapshot.excerpt(start, snapshot.size_bytes, Document::END, &reason)?], Document::END))
}

fn after_the_array(
    snapshot: &Snapshot,
    encoding: FileEncoding,
    end: u64,
) -> io::Result<(Vec<Piece>, u64)> {
    let rest = skip_space(snapshot, encoding, end)?.map(|(start, _)| {
        let reason = format!(
            "there is more after the JSON array, at byte {start}; put it in a file of its own"
        );
        snapshot.excerpt(start, snapshot.size_bytes, Document::END, &reason)
    });
    Ok((rest.transpose()?.into_iter().collect(), Document::END))
}

fn element(
    snapshot: &Snapshot,
    encoding: FileEncoding,
    start: u64,
    end: u64,
    buffered: Option<Bytes>,
) -> io::Result<Option<Piece>> {
    let position = end + encoding.unit_bytes as u64;
    let place = || format!("the array's element at byte {start}");
    if end - start > snapshot.max_whole_bytes as u64 {
        return snapshot.too_large(&place(), start, end, position).map(Some);
    }
    let bytes = buffered.map_or_else(|| snapshot.read_up_to(start, (end - start) as usize), Ok)?;
    let text = match encoding.convert(bytes) {
        Ok(text) => text,
        Err(why) => {
            return snapshot.excerpt(start, end, position, &format!("{} {why}", place())).map(Some);
        }
    };
    let body = match text.trim_ascii() {
        [] => return Ok(None),
        trimmed if snapshot.keeps_brackets => [b"[", trimmed, b"]"].concat().into(),
        trimmed => text.slice_ref(trimmed),
    };
    Ok(Some(Piece::new(encoding.mark(body), position)))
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
