//! Cuts a CSV file into rows, one message each. A message starts with the file's header, so it can
//! be read alone, and one bad row is one dead letter.
//!
//! Positions are those of [lines](super::lines).

use std::borrow::Cow;
use std::io;

use bytes::Bytes;
use forebay_rows::csv::{Dialect, Flaw, Layout, count_lines, line_end, next_line};

use super::lines::{LinesRead, Reader, offset_of};
use super::text::FileEncoding;
use super::{MAX_PIECES_PER_READ, Piece, Snapshot};

/// How much of a file's start is searched for its header.
const HEAD_BYTES: usize = 1 << 20;
/// With so many lines, the header is clear even while the file grows.
const ENOUGH_LINES: u64 = 20;

/// What is known of a file's writer, for a last row that may be only a part of one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writer {
    /// Nothing: the file may have been saved with no last line end.
    Unknown,
    /// It has added to the file since rows were taken.
    Appending,
    Gone,
}

/// A file whose header has been found.
pub struct Table {
    layout: Layout,
    /// What each message starts with.
    prefix: Vec<u8>,
    /// The header, a byte for each code unit.
    header: Vec<u8>,
    rows_at: u64,
    /// An offset, and the number of its line.
    counted: (u64, u64),
}

/// Where a row ends.
enum Cut {
    /// Before a line end, or at the end of a finished file. Bad quoting ends with its first line.
    At(usize),
    /// More of the file would tell.
    Beyond,
    /// Its writer may yet complete it.
    Pending,
}

/// `known` keeps the header between reads of one file.
pub fn read_rows(
    snapshot: &Snapshot,
    dialect: &Dialect,
    (known, writer): (&mut Option<Table>, Writer),
    position: u64,
) -> io::Result<LinesRead> {
    let mut reader = match Reader::open(snapshot, position)? {
        Ok(reader) => reader,
        Err(end) => return Ok(end),
    };
    let table = match known.take() {
        Some(table) => table,
        None => match Table::find(snapshot, dialect, &reader, offset_of(position))? {
            Ok(table) => table,
            Err(end) => return Ok(end),
        },
    };
    let (table, start) = (known.insert(table), offset_of(position));
    let (start, mut length) = (start.max(table.rows_at), snapshot.read_bytes);
    table.count_up_to(snapshot, reader.encoding, start)?;
    loop {
        let is_capped = length >= snapshot.max_whole_bytes;
        let window = Window::new(snapshot, &mut reader, start, length)?;
        if let Some(read) = table.cut(&window, dialect, writer, is_capped)? {
            return Ok(read);
        }
        if is_capped {
            let Some(line) = reader.plain_line_at(start, true)? else {
                return Ok(LinesRead::Unfinished);
            };
            let (what, position) =
                (format!("line {}", table.counted.1), reader.position_at(line.next)?);
            return Ok(LinesRead::Read(
                vec![snapshot.too_large(&what, start, line.end, position)?],
                position,
            ));
        }
        length *= 2;
    }
}

/// A stretch of the file that starts with a row.
struct Window<'a> {
    snapshot: &'a Snapshot<'a>,
    reader: &'a Reader<'a>,
    start: u64,
    bytes: Bytes,
    /// The code unit before it.
    before: u8,
}

impl<'a> Window<'a> {
    fn new<'b: 'a>(
        snapshot: &'a Snapshot<'a>,
        reader: &'a mut Reader<'b>,
        start: u64,
        length: usize,
    ) -> io::Result<Self> {
        let bytes = reader.load(start, length)?;
        let before =
            reader.bytes(start.saturating_sub(reader.encoding.unit_bytes as u64), start)?;
        let is_first = start <= reader.encoding.mark_bytes as u64;
        let before = reader.encoding.units(&before).next().filter(|_| !is_first).unwrap_or(b'\n');
        Ok(Self { snapshot, reader, start, bytes, before })
    }

    fn is_last(&self) -> bool {
        self.start + self.bytes.len() as u64 == self.snapshot.size_bytes
    }

    /// Half a code unit at the file's end belongs to the last row.
    fn byte_at(&self, unit: usize) -> usize {
        let width = self.reader.encoding.unit_bytes;
        if self.is_last() && unit == self.bytes.len() / width {
            self.bytes.len()
        } else {
            unit * width
        }
    }
}

impl Table {
    /// The error is how the read ends instead.
    fn find(
        snapshot: &Snapshot,
        dialect: &Dialect,
        reader: &Reader,
        offset: u64,
    ) -> io::Result<Result<Self, LinesRead>> {
        let (encoding, mark) = (reader.encoding, reader.encoding.mark_bytes as u64);
        let head = snapshot.read_up_to(mark, HEAD_BYTES)?;
        let (units, is_whole) =
            (encoding.ascii_view(&head), mark + head.len() as u64 == snapshot.size_bytes);
        let is_text = !(encoding.cannot_be_cut
            || units.starts_with(b"\x1F\x8B")
            || units[..units.len().min(64)].contains(&0));
        if is_whole && !snapshot.is_settled && (!is_text || count_lines(&units, 0) < ENOUGH_LINES) {
            return Ok(Err(LinesRead::Unfinished));
        }
        let last_end =
            memchr::memrchr2(b'\n', b'\r', &units).filter(|_| !(is_whole && snapshot.is_settled));
        let units = &units[..last_end.map_or(units.len(), |at| at + 1)];
        let found = if is_text { Layout::find(units, dialect) } else { Err(String::new()) };
        let offset_at = |unit: usize| (unit * encoding.unit_bytes) as u64 + mark;
        let layout = match found {
            Ok(Some(layout)) if offset_at(layout.rows_at) < snapshot.size_bytes => layout,
            Ok(None) if !is_whole => {
                return Err(io::Error::other("its first MiB has no row; remove the blank lines"));
            }
            Ok(_) => return Ok(Err(LinesRead::Exhausted)),
            Err(why)
                if is_text
                    && (offset > 0 || snapshot.size_bytes > snapshot.max_message_bytes as u64) =>
            {
                return Err(io::Error::other(why));
            }
            Err(_) => return as_one_message(snapshot, reader, offset).map(Err),
        };
        let range = layout.header.clone().unwrap_or_default();
        let Ok(header) = encoding.convert(
            head.slice(range.start * encoding.unit_bytes..range.end * encoding.unit_bytes),
        ) else {
            return as_one_message(snapshot, reader, offset).map(Err);
        };
        let mut prefix = layout.preamble(units).map(Vec::from).unwrap_or_default();
        prefix.extend(layout.header.iter().flat_map(|_| header.iter().chain(b"\n")));
        let (prefix, header) = (encoding.mark(prefix.into()).into(), units[range].to_vec());
        Ok(Ok(Self {
            rows_at: offset_at(layout.rows_at),
            layout,
            prefix,
            header,
            counted: (mark, 1),
        }))
    }

    /// After a restart, this reads the file up to where it had come.
    fn count_up_to(
        &mut self,
        snapshot: &Snapshot,
        encoding: FileEncoding,
        offset: u64,
    ) -> io::Result<()> {
        let (at, line) = &mut self.counted;
        while *at < offset {
            let overlap = if *at > encoding.mark_bytes as u64 { encoding.unit_bytes } else { 0 };
            let length = (offset - *at).min(snapshot.read_bytes as u64) as usize;
            let bytes = snapshot.read_up_to(*at - overlap as u64, overlap + length)?;
            let units = encoding.line_view(&bytes);
            let (before, units) = units.split_at(overlap.min(1));
            *line += count_lines(units, before.first().copied().unwrap_or(0));
            *at += length as u64;
        }
        Ok(())
    }

    /// The window's rows. `None` if it ends inside the first.
    fn cut(
        &mut self,
        window: &Window<'_>,
        dialect: &Dialect,
        writer: Writer,
        is_capped: bool,
    ) -> io::Result<Option<LinesRead>> {
        let (units, encoding) =
            (window.reader.encoding.ascii_view(&window.bytes), window.reader.encoding);
        let (mut bodies, mut pieces, mut ends) = (Vec::new(), Vec::new(), Vec::new());
        let (mut at, mut line, mut before) = (0, self.counted.1, window.before);
        bodies.reserve(window.bytes.len() + window.bytes.len() / 2);
        let mut taken_bytes = 0;
        while taken_bytes < window.bytes.len() || at == 0 {
            let first_end = line_end(&units, at);
            let end = match self.end_of_row(&units, (at, first_end), window, writer) {
                Cut::At(end) => end,
                Cut::Beyond if at == 0 && is_capped && first_end < units.len() => first_end,
                _ if at > 0 => break,
                Cut::Beyond if window.is_last() => return Ok(Some(LinesRead::Unfinished)),
                Cut::Beyond => return Ok(None),
                Cut::Pending => return Ok(Some(LinesRead::Pending)),
            };
            let (row, next) = (&units[at..end], next_line(&units, end));
            let bytes = window.bytes.slice(at * encoding.unit_bytes..window.byte_at(end));
            taken_bytes = if next > end { next * encoding.unit_bytes } else { window.byte_at(end) };
            let is_skipped = self.layout.skips(row, &self.header);
            if !is_skipped || bytes.len() > row.len() * encoding.unit_bytes {
                let (text, defect) = self.judge((row, bytes), encoding, dialect, before);
                let defect =
                    defect.map(|why| format!("{} line {line}: {why}", window.snapshot.name));
                let position = window.reader.position_at(window.start + taken_bytes as u64)?;
                bodies.extend_from_slice(&self.prefix);
                bodies.extend_from_slice(&text);
                ends.push(bodies.len());
                pieces.push(Piece { body: Bytes::new(), position, defect, line: Some(line) });
            }
            line += if end == first_end && before != b'\r' {
                u64::from(next > end)
            } else {
                count_lines(&units[at..next], before)
            };
            (at, before) = (next, units[..next].last().copied().unwrap_or(0));
            if pieces.len() == MAX_PIECES_PER_READ
                || bodies.len() > 4 * window.snapshot.read_bytes
                || at == 0
            {
                break;
            }
        }
        let (mut bodies, mut taken) = (Bytes::from(bodies), 0);
        for (piece, end) in pieces.iter_mut().zip(ends) {
            (piece.body, taken) = (bodies.split_to(end - taken), end);
        }
        self.counted = (window.start + taken_bytes as u64, line);
        Ok(Some(LinesRead::Read(pieces, window.reader.position_at(self.counted.0)?)))
    }

    #[inline]
    fn end_of_row(
        &self,
        units: &[u8],
        (at, first_end): (usize, usize),
        window: &Window<'_>,
        writer: Writer,
    ) -> Cut {
        let Layout { punctuation, cells, .. } = self.layout;
        // A CR may be the first half of a line end.
        let is_ended = |end: usize| {
            end + usize::from(units.get(end) == Some(&b'\r') && !window.is_last()) < units.len()
        };
        if is_ended(first_end) && punctuation.ends_row(&units[at..first_end]) {
            return Cut::At(first_end);
        }
        let row = punctuation.row(units, at, 2 * cells + 8, drop);
        match row {
            Ok(ref row) if is_ended(row.end) => return Cut::At(row.end),
            Err(Flaw::TextAfterQuote | Flaw::Endless) if is_ended(first_end) => {
                return Cut::At(first_end);
            }
            _ if !(window.is_last() && window.snapshot.is_settled) => return Cut::Beyond,
            _ => {}
        }
        let is_finished = match (writer, &row) {
            (Writer::Gone, _) => true,
            // A quote that was never closed must not hold back all that is appended after it.
            (Writer::Appending, Err(_)) => count_lines(&units[at..], 0) > ENOUGH_LINES,
            (Writer::Appending, Ok(_)) => punctuation.is_blank(&units[at..]),
            (Writer::Unknown, Ok(row)) => row.cells >= cells || punctuation.is_blank(&units[at..]),
            (Writer::Unknown, Err(flaw)) => *flaw != Flaw::Unclosed || first_end < units.len(),
        };
        if is_finished { Cut::At(row.map_or(first_end, |it| it.end)) } else { Cut::Pending }
    }

    /// A row's text, and what is wrong with it that its message alone would not show.
    #[inline]
    fn judge(
        &self,
        (row, bytes): (&[u8], Bytes),
        encoding: FileEncoding,
        dialect: &Dialect,
        before: u8,
    ) -> (Bytes, Option<String>) {
        let text = match encoding.convert(bytes.clone()) {
            Ok(text) => text,
            Err(why) => return (bytes, Some(format!("the row {why}"))),
        };
        if !matches!(before, b'\n' | b'\r') {
            let why = "this is the rest of a row that was delivered without it, since the file had \
                       stopped growing in the middle of the row; correct that row in the target";
            return (text, Some(why.into()));
        }
        let cells = dialect
            .is_unnamed()
            .then(|| self.layout.punctuation.row(row, 0, usize::MAX, drop).map(|it| it.cells));
        (text, cells.filter(|it| *it != Ok(self.layout.cells)).map(|it| self.layout.problem(it)))
    }
}

/// The rest of a file that is compressed, or whose header is in doubt. As one message it can be
/// decompressed, or replayed once the config says how to read it.
fn as_one_message(snapshot: &Snapshot, reader: &Reader, offset: u64) -> io::Result<LinesRead> {
    if !snapshot.is_settled {
        return Ok(LinesRead::Unfinished);
    }
    let (end, position) = (snapshot.size_bytes, reader.position_at(snapshot.size_bytes)?);
    let piece = match end - offset > snapshot.max_whole_bytes as u64 {
        true => snapshot.too_large("the file", offset, end, position)?,
        false => Piece::new(snapshot.read_up_to(offset, snapshot.max_whole_bytes)?, position),
    };
    Ok(LinesRead::Read(vec![piece], position))
}

impl FileEncoding {
    /// A byte for each code unit, in which CR and LF can be found.
    fn line_view(self, bytes: &[u8]) -> Cow<'_, [u8]> {
        if self.unit_bytes == 1 { bytes.into() } else { self.units(bytes).collect() }
    }

    /// A byte for each code unit, which is ASCII only if that unit is an ASCII character.
    fn ascii_view(self, bytes: &[u8]) -> Cow<'_, [u8]> {
        if self.has_trail_bytes() {
            self.units(bytes).map(self.trail_byte_filter()).collect()
        } else {
            self.line_view(bytes)
        }
    }
}
