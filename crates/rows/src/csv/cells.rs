//! Finds the cells of one row, as RFC 4180 has them.
//!
//! The `csv` crate is not used, since it accepts any quoting: one stray quote would silently join
//! rows or shift columns.

use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Punctuation {
    pub delimiter: u8,
    pub quote: Option<u8>,
    /// Inside quotes, it makes a quote or itself plain text. A doubled quote always is.
    pub escape: Option<u8>,
}

pub struct Cell {
    /// Without its quotes.
    pub range: Range<usize>,
    pub is_quoted: bool,
    pub has_escapes: bool,
}

pub struct Row {
    /// Where its line end starts.
    pub end: usize,
    pub cells: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    Unclosed,
    TextAfterQuote,
    /// It has more cells than the caller will look at.
    Endless,
}

/// Where the line that holds `from` ends.
#[inline]
pub fn line_end(bytes: &[u8], from: usize) -> usize {
    memchr::memchr2(b'\n', b'\r', &bytes[from..]).map_or(bytes.len(), |at| from + at)
}

/// Where the next line starts, after one that ends here.
#[inline]
pub fn next_line(bytes: &[u8], end: usize) -> usize {
    (end + 1 + usize::from(bytes[end..].starts_with(b"\r\n"))).min(bytes.len())
}

/// How many lines end in `bytes`, which follow the byte `before`.
pub fn count_lines(bytes: &[u8], before: u8) -> u64 {
    let is_second_half =
        |at: usize| bytes[at] == b'\n' && at.checked_sub(1).map_or(before, |it| bytes[it]) == b'\r';
    memchr::memchr2_iter(b'\n', b'\r', bytes).filter(|at| !is_second_half(*at)).count() as u64
}

impl Punctuation {
    /// Passes the row that starts at `at`.
    #[inline]
    pub fn row(
        self,
        bytes: &[u8],
        mut at: usize,
        max_cells: usize,
        mut on_cell: impl FnMut(Cell),
    ) -> Result<Row, Flaw> {
        for cells in 1..=max_cells {
            let first = self.after_spaces(bytes, at);
            if let Some(quote) = self.quote.filter(|it| bytes.get(first) == Some(it)) {
                let cell = self.quoted(bytes, first + 1, quote)?;
                at = self.after_spaces(bytes, cell.range.end + 1);
                on_cell(cell);
            } else {
                let length = memchr::memchr3(self.delimiter, b'\n', b'\r', &bytes[at..]);
                let range = at..length.map_or(bytes.len(), |length| at + length);
                at = range.end;
                on_cell(Cell { range, is_quoted: false, has_escapes: false });
            }
            match bytes.get(at) {
                Some(byte) if *byte == self.delimiter => at += 1,
                None | Some(b'\n' | b'\r') => return Ok(Row { end: at, cells }),
                Some(_) => return Err(Flaw::TextAfterQuote),
            }
        }
        Err(Flaw::Endless)
    }

    #[inline]
    fn after_spaces(self, bytes: &[u8], mut at: usize) -> usize {
        while bytes.get(at) == Some(&b' ') && self.delimiter != b' ' {
            at += 1;
        }
        at
    }

    #[inline]
    fn quoted(self, bytes: &[u8], start: usize, quote: u8) -> Result<Cell, Flaw> {
        let (mut at, mut has_escapes, escape) = (start, false, self.escape.unwrap_or(quote));
        // A cell of JSON has a quote every few bytes, which a plain loop passes faster than memchr.
        at += memchr::memchr2(quote, escape, &bytes[at..]).ok_or(Flaw::Unclosed)?;
        if escape == quote {
            // Counting pairs takes no branch that the text could make hard to predict.
            let mut is_odd = false;
            let after = bytes[at..].iter().position(|byte| {
                is_odd ^= *byte == quote;
                is_odd & (*byte != quote)
            });
            let end = after.map(|it| at + it).or(is_odd.then_some(bytes.len()));
            let end = end.ok_or(Flaw::Unclosed)? - 1;
            return Ok(Cell { range: start..end, is_quoted: true, has_escapes: end > at });
        }
        while let Some(&byte) = bytes.get(at) {
            if byte != quote && byte != escape {
                at += 1;
            } else if bytes.get(at + 1).is_some_and(|it| *it == quote || *it == byte) {
                (at, has_escapes) = (at + 2, true);
            } else if byte == quote {
                return Ok(Cell { range: start..at, is_quoted: true, has_escapes });
            } else {
                at += 1;
            }
        }
        Err(Flaw::Unclosed)
    }

    /// Writes the text of a quoted cell that has escapes.
    pub fn unescape(self, cell: &[u8], out: &mut Vec<u8>) {
        let quote = self.quote.unwrap_or_default();
        let (escape, mut at, mut len) = (self.escape.unwrap_or(quote), 0, 0);
        out.clear();
        out.resize(cell.len(), 0);
        if escape == quote {
            let mut is_odd = false;
            for &byte in cell {
                out[len] = byte;
                is_odd ^= byte == quote;
                len += usize::from(!is_odd);
            }
            return out.truncate(len);
        }
        while let Some(&byte) = cell.get(at) {
            let is_pair = (byte == quote || byte == escape)
                && cell.get(at + 1).is_some_and(|it| *it == quote || *it == byte);
            at += usize::from(is_pair);
            out[len] = cell[at];
            (at, len) = (at + 1, len + 1);
        }
        out.truncate(len);
    }

    /// Whether a row that starts with this line surely ends with it. It is so if the line's last
    /// quote stands alone in the middle of a cell, where it either closes one or is plain text.
    #[inline]
    pub fn ends_row(self, line: &[u8]) -> bool {
        let Some(last) = self.quote.and_then(|quote| memchr::memrchr(quote, line)) else {
            return true;
        };
        line[..last].last().is_some_and(|&before| {
            ![self.delimiter, b' ', line[last]].contains(&before) && Some(before) != self.escape
        })
    }

    /// Whether a line has nothing but delimiters, as a spreadsheet writes an empty row.
    #[inline]
    pub fn is_blank(self, line: &[u8]) -> bool {
        line.iter().all(|byte| *byte == self.delimiter || matches!(byte, b' ' | b'\t'))
    }
}
