//! Finds the delimiter and the header in the first lines of a table. Where these leave a doubt, the
//! error names the key that settles it.
//!
//! Only ASCII is looked at, so a file's bytes give the same answer in any encoding.

use std::ops::Range;

use serde::de::IgnoredAny;

use super::Dialect;
use super::cells::{Cell, Punctuation, count_lines, line_end, next_line};
use crate::limits::MAX_COLUMNS;

pub(super) const DELIMITERS: [u8; 4] = *b",;\t|";
const SAMPLE_ROWS: usize = 40;

#[derive(Debug, Clone)]
pub struct Layout {
    pub punctuation: Punctuation,
    /// Without its line end.
    pub header: Option<Range<usize>>,
    pub rows_at: usize,
    /// How many cells each row must have.
    pub cells: usize,
}

/// One of the first rows, as one delimiter reads it.
struct Sample<'a> {
    range: Range<usize>,
    /// Empty if its quoting is bad.
    cells: Vec<&'a [u8]>,
    follows_blank: bool,
}

/// The header that one delimiter gives.
struct Reading<'a> {
    punctuation: Punctuation,
    rows: Vec<Sample<'a>>,
    header: usize,
}

impl Layout {
    /// Files that were joined repeat their header. In one column, a value may equal it.
    #[inline]
    pub fn skips(&self, line: &[u8], header: &[u8]) -> bool {
        self.punctuation.is_blank(line) || (line == header && self.cells > 1)
    }

    /// `Ok(None)` if there is no row at all.
    pub fn find(bytes: &[u8], dialect: &Dialect) -> Result<Option<Self>, String> {
        refuse_other_format(bytes)?;
        let (named, start) = after_sep_line(bytes);
        let start = (0..dialect.skip_lines.unwrap_or(0))
            .fold(start, |at, _| next_line(bytes, line_end(bytes, at)));
        let given = dialect.delimiter.or(named);
        if dialect.header == Some(false) {
            return headless(bytes, start, dialect, given);
        }
        let delimiters = given.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let read = |delimiter: &u8| Reading::new(bytes, start, dialect.punctuation(*delimiter));
        let readings: Vec<_> = delimiters.iter().map(read).collect();
        if readings.iter().any(|it| it.rows.is_empty()) {
            return Ok(None);
        }
        let reading = match by_names(readings, dialect) {
            Ok(reading) => reading,
            Err(_) if dialect.header.is_none() && !dialect.plain_names.is_empty() => {
                return Err(format!("no line names a column of the schema; {WHICH_HEADER}"));
            }
            Err(readings) => by_shape(readings, bytes, dialect)?,
        };
        let Sample { range, cells, .. } = &reading.rows[reading.header];
        // With too many cells for its own delimiter, it is one cell for any other.
        let is_endless = |it: &u8| {
            memchr::memchr_iter(*it, &bytes[range.clone()]).nth(MAX_COLUMNS - 1).is_some()
        };
        if cells.is_empty() || (cells.len() == 1 && delimiters.iter().any(is_endless)) {
            return Err(format!(
                "the header on line {} has bad quoting, or more than {MAX_COLUMNS} cells",
                line_of(bytes, range.start)
            ));
        }
        let (punctuation, rows_at) = (reading.punctuation, next_line(bytes, range.end));
        Ok(Some(Self { punctuation, header: Some(range.clone()), rows_at, cells: cells.len() }))
    }

    /// Of a row that the `file:` source has put after its [preamble](Self::preamble).
    pub(super) fn of_file_row(bytes: &[u8], dialect: &Dialect) -> Self {
        let (named, start) = after_sep_line(bytes);
        let first_line = &bytes[start..line_end(bytes, start)];
        let only = || DELIMITERS.into_iter().find(|it| first_line.contains(it));
        let delimiter = dialect.delimiter.or(named).or_else(only).unwrap_or(b',');
        let punctuation = dialect.punctuation(delimiter);
        let row = punctuation.row(bytes, start, MAX_COLUMNS, drop).ok();
        let (end, cells) = row.map_or((start, 0), |it| (it.end, it.cells));
        match dialect.header {
            Some(false) => {
                Self { punctuation, header: None, rows_at: start, cells: dialect.cells_or(cells) }
            }
            _ => Self {
                punctuation,
                header: Some(start..end),
                rows_at: next_line(bytes, end),
                cells,
            },
        }
    }

    /// The line that must come before the header, if that alone does not show the delimiter.
    pub fn preamble(&self, bytes: &[u8]) -> Option<[u8; 6]> {
        let header = &bytes[self.header.clone().unwrap_or_default()];
        let first_line = &header[..line_end(header, 0)];
        let own = self.punctuation.delimiter;
        let found = DELIMITERS.into_iter().filter(|it| first_line.contains(it));
        (!found.eq([own])).then_some([b's', b'e', b'p', b'=', own, b'\n'])
    }
}

pub(super) const WHICH_HEADER: &str =
    "set `csv.header` to false if there is no header, and else to true";

fn line_of(bytes: &[u8], at: usize) -> u64 {
    1 + count_lines(&bytes[..at], 0)
}

fn refuse_other_format(bytes: &[u8]) -> Result<(), String> {
    let text = bytes.trim_ascii_start();
    let is_json = || {
        let first = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>().next();
        first.is_some_and(|it| it.is_ok()) && text.contains(&b':')
    };
    match text {
        [b'{' | b'[', ..] if is_json() => Err("it is JSON; set `format = \"json\"`".into()),
        _ if text.starts_with(b"<?xml") => Err("it is XML; set `format = \"xml\"`".into()),
        _ => Ok(()),
    }
}

/// Excel's first line `sep=;` names the delimiter.
fn after_sep_line(bytes: &[u8]) -> (Option<u8>, usize) {
    let end = line_end(bytes, 0);
    match bytes[..end] {
        [b's', b'e', b'p', b'=', named] | [b'"', b's', b'e', b'p', b'=', named, b'"']
            if named.is_ascii() && named != b'"' =>
        {
            (Some(named), next_line(bytes, end))
        }
        _ => (None, 0),
    }
}

/// Rows alone cannot show their delimiter: `1,5;2,5` has either.
fn headless(
    bytes: &[u8],
    start: usize,
    dialect: &Dialect,
    given: Option<u8>,
) -> Result<Option<Layout>, String> {
    let Reading { punctuation, rows, .. } =
        Reading::new(bytes, start, dialect.punctuation(given.unwrap_or(b',')));
    let Some(first) = rows.first() else { return Ok(None) };
    let cells = dialect.cells_or(first.cells.len());
    let other = DELIMITERS[1..].iter().find(|it| bytes[first.range.clone()].contains(it));
    if let Some(other) = other
        .filter(|_| given.is_none() && (dialect.names.is_empty() || first.cells.len() != cells))
    {
        return Err(format!(
            "there is no header to show whether `,` or {} parts the cells; set `csv.delimiter`",
            shown(*other)
        ));
    }
    Ok(Some(Layout { punctuation, header: None, rows_at: start, cells }))
}

pub(super) fn shown(delimiter: u8) -> String {
    if delimiter == b'\t' { "a tab".into() } else { format!("`{}`", char::from(delimiter)) }
}

/// The first of the lines that name the most columns of a declared schema.
fn by_names<'a>(
    mut readings: Vec<Reading<'a>>,
    dialect: &Dialect,
) -> Result<Reading<'a>, Vec<Reading<'a>>> {
    let mut best = (0, 0, 0);
    for (place, reading) in readings.iter().enumerate().filter(|_| !dialect.plain_names.is_empty())
    {
        for (index, row) in reading.rows.iter().enumerate() {
            let named =
                row.cells.iter().filter(|it| dialect.plain_names.contains(&plain_name(it))).count();
            if named > best.0 {
                best = (named, place, index);
            }
        }
    }
    match best {
        (0, ..) => Err(readings),
        (_, place, header) => Ok(Reading { header, ..readings.swap_remove(place) }),
    }
}

/// A name's ASCII letters and digits, in lower case.
pub(super) fn plain_name(name: &[u8]) -> Vec<u8> {
    name.iter().filter(|it| it.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase).collect()
}

fn by_shape<'a>(
    mut readings: Vec<Reading<'a>>,
    bytes: &[u8],
    dialect: &Dialect,
) -> Result<Reading<'a>, String> {
    // With `skip_lines`, the user has said which line is the header.
    if dialect.skip_lines.is_none() {
        readings.iter_mut().for_each(Reading::pass_titles);
    }
    let places = || 0..readings.len();
    let is_sound = |it: &usize| readings[*it].is_table() && readings[*it].names().cells.len() > 1;
    let mut sound: Vec<_> = places().filter(is_sound).collect();
    if sound.iter().any(|it| readings[*it].names().is_names()) {
        sound.retain(|it| readings[*it].names().is_names());
    }
    let beats_all = |it: &&usize| {
        sound.iter().all(|other| other == *it || readings[**it].beats(&readings[*other]))
    };
    let place = match (sound.iter().find(beats_all), &sound[..]) {
        (Some(place), _) => *place,
        (None, [first, second, ..]) => {
            let [first, second] =
                [first, second].map(|it| shown(readings[*it].punctuation.delimiter));
            return Err(format!(
                "either {first} or {second} may part the cells; set `csv.delimiter`"
            ));
        }
        // The rows that disagree with the first line are the bad ones.
        (None, _) => {
            readings
                .iter_mut()
                .filter(|it| it.header > 0 && !it.names().follows_blank)
                .for_each(|it| it.header = 0);
            let width = |it: &usize| (readings[*it].names().cells.len(), std::cmp::Reverse(*it));
            (0..readings.len()).max_by_key(width).unwrap_or_default()
        }
    };
    let reading = readings.swap_remove(place);
    let (header, line) = (reading.names(), line_of(bytes, reading.names().range.start));
    if dialect.skip_lines.is_none() && reading.has_doubtful_title(bytes) {
        return Err(format!(
            "the first lines may be a title or a part of the table; set `csv.skip_lines` to the \
             number of lines above the header, which may be 0, or for one column set `csv.delimiter` to a character \
             that it lacks (line {line} was tried as the header)"
        ));
    }
    if dialect.header.is_none() && !header.is_names() {
        return Err(format!("line {line} has a number, so it may not be a header; {WHICH_HEADER}"));
    }
    Ok(reading)
}

/// Whether a cell is a number, a date or the like.
fn is_figure(cell: &[u8]) -> bool {
    cell.iter().any(u8::is_ascii_digit)
        && cell.iter().all(|it| it.is_ascii_digit() || b" +-.,/:TZ".contains(it))
        && !cell[0].is_ascii_alphabetic()
}

impl Sample<'_> {
    fn is_names(&self) -> bool {
        !self.cells.iter().any(|it| is_figure(it))
    }

    fn filled(&self) -> usize {
        self.cells.iter().filter(|it| !it.is_empty()).count()
    }

    /// A spreadsheet pads a title with empty cells.
    fn is_title(&self) -> bool {
        self.cells.iter().skip(1).all(|it| it.is_empty())
    }
}

impl<'a> Reading<'a> {
    fn new(bytes: &'a [u8], mut at: usize, punctuation: Punctuation) -> Self {
        let (mut rows, mut follows_blank) = (Vec::new(), false);
        while at < bytes.len() && rows.len() < SAMPLE_ROWS {
            let mut end = line_end(bytes, at);
            if punctuation.is_blank(&bytes[at..end]) {
                follows_blank = true;
            } else {
                let mut cells = Vec::new();
                let keep = |cell: Cell| cells.push(bytes[cell.range].trim_ascii());
                match punctuation.row(bytes, at, MAX_COLUMNS, keep) {
                    Ok(row) => end = row.end,
                    Err(_) => cells.clear(),
                }
                rows.push(Sample { range: at..end, cells, follows_blank });
                follows_blank = false;
            }
            at = next_line(bytes, end);
        }
        Self { punctuation, rows, header: 0 }
    }

    fn names(&self) -> &Sample<'a> {
        &self.rows[self.header]
    }

    /// How many rows after this one have as many cells.
    fn agreeing(&self, index: usize) -> usize {
        self.rows[index + 1..]
            .iter()
            .filter(|it| it.cells.len() == self.rows[index].cells.len())
            .count()
    }

    fn leads_most(&self, index: usize) -> bool {
        2 * self.agreeing(index) >= self.rows.len() - index - 1
    }

    fn is_table(&self) -> bool {
        self.leads_most(self.header)
    }

    /// A later line that could be the header of most rows after it, where this header is not.
    fn rival(&self) -> Option<usize> {
        let is_rival = |index: &usize| {
            let row = &self.rows[*index];
            row.cells.len() != self.names().cells.len()
                && !row.is_title()
                && self.agreeing(*index) > 0
                && self.leads_most(*index)
        };
        let rival = (self.header + 1..self.rows.len()).find(is_rival)?;
        (self.agreeing(rival) >= self.agreeing(self.header) && self.rows[rival].is_names())
            .then_some(rival)
    }

    /// Whether a line has no figures, where a row below it has.
    fn stands_out(&self, index: usize) -> bool {
        self.rows[index].is_names() && !self.rows[index + 1..].iter().all(Sample::is_names)
    }

    /// Takes for the header the first line that is no title. Lines of several cells are a title only
    /// if something sets the header off from them.
    fn pass_titles(&mut self) {
        self.header = self.rows.iter().position(|it| !it.is_title()).unwrap_or(0);
        let is_set_off = |it: &usize| {
            let is_one_line = *it == self.header + 1;
            (self.rows[*it].follows_blank && (is_one_line || self.stands_out(*it)))
                || !self.rows[it + 1].is_names()
        };
        let later = self.rival().filter(is_set_off).or_else(|| self.below_padded_lines());
        self.header = later.unwrap_or(self.header);
    }

    /// A spreadsheet gives `Region,North,,` as many cells as the table below it has.
    fn below_padded_lines(&self) -> Option<usize> {
        let index = (self.header + 1..self.rows.len()).find(|it| self.rows[*it].follows_blank)?;
        let is_fuller = self.rows[..index].iter().all(|it| it.filled() < self.rows[index].filled());
        let is_padded = self.names().cells.last().is_some_and(|it| it.is_empty());
        (is_padded && is_fuller && self.stands_out(index)).then_some(index)
    }

    /// A column of names such as `Smith, Bob` looks much like a title above two columns.
    fn has_doubtful_title(&self, bytes: &[u8]) -> bool {
        let header = self.names();
        let is_prose = header.cells.len() == 2
            && memchr::memmem::find(&bytes[header.range.clone()], b", ").is_some();
        let is_joined = self.header > 0 && !header.follows_blank;
        let is_next_like_header = || {
            let next = self.rows.get(self.header + 1);
            next.is_some_and(|it| memchr::memmem::find(&bytes[it.range.clone()], b", ").is_none())
                && self.stands_out(self.header + 1)
        };
        (is_joined && (is_prose || !self.stands_out(self.header)))
            || (is_prose && is_next_like_header())
            || (!self.is_table() && self.rival().is_some())
    }

    /// Whether it is the better reading in some way, and the worse in none.
    fn beats(&self, other: &Self) -> bool {
        let merits = |it: &Self| {
            let next = it.rows.get(it.header + 1);
            let next_agrees = next.is_none_or(|row| row.cells.len() == it.names().cells.len());
            [usize::from(next_agrees), it.agreeing(it.header), usize::MAX - it.names().range.start]
        };
        let (own, others) = (merits(self), merits(other));
        own != others && own.iter().zip(others).all(|(own, other)| *own >= other)
    }
}
