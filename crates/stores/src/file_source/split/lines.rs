//! Cuts a file into lines, one message each.
//!
//! A position is the offset past a line, followed by a checksum of the file's first kibibyte and of
//! the one before that offset. The checksum tells a file that grew from one that was rewritten.

use std::io;

use bytes::Bytes;

use super::text::{FileEncoding, HEAD_BYTES};
use super::{MAX_PIECES_PER_READ, Piece, Snapshot};

const CHECK_BITS: u32 = 20;
const WINDOW_BYTES: usize = 1024;

pub enum LinesRead {
    /// Some lines, and the position to go on from.
    Read(Vec<Piece>, u64),
    /// What is left may be the first part of a line.
    Unfinished,
    /// The same, though the file has settled. It is taken once its writer is surely gone.
    Pending,
    Exhausted,
    /// The bytes before the position are not the ones that were read.
    Rewritten,
}

pub fn offset_of(position: u64) -> u64 {
    position >> CHECK_BITS
}

pub fn read_lines(snapshot: &Snapshot, position: u64) -> io::Result<LinesRead> {
    let mut reader = match Reader::open(snapshot, position)? {
        Ok(reader) => reader,
        Err(end) => return Ok(end),
    };
    let offset = offset_of(position);
    let (mut pieces, mut start) = (Vec::new(), offset);
    while start < snapshot.size_bytes && pieces.len() < MAX_PIECES_PER_READ {
        // Only the first line may need more than the buffer; a later one starts the next read.
        let Some(line) = reader.line_at(start, start == offset)? else { break };
        pieces.extend(reader.piece(start, &line)?);
        start = line.next;
    }
    if start == offset {
        return Ok(LinesRead::Unfinished);
    }
    Ok(LinesRead::Read(pieces, reader.position_at(start)?))
}

pub(super) struct Line {
    pub end: u64,
    /// Where the following line starts.
    pub next: u64,
    /// Whether it is really several lines that hold one indented JSON document.
    is_indented_document: bool,
}

pub(super) struct Reader<'a> {
    snapshot: &'a Snapshot<'a>,
    pub encoding: FileEncoding,
    head: Bytes,
    head_checksum: crc32fast::Hasher,
    buffer: Bytes,
    buffer_offset: u64,
}

impl<'a> Reader<'a> {
    /// The error says why nothing can be read from this position.
    pub fn open(snapshot: &'a Snapshot<'a>, position: u64) -> io::Result<Result<Self, LinesRead>> {
        let offset = offset_of(position);
        if offset > snapshot.size_bytes {
            return Ok(Err(LinesRead::Rewritten));
        }
        if snapshot.size_bytes >> (u64::BITS - CHECK_BITS) != 0 {
            return Err(io::Error::other("it is larger than 16 TiB; split it"));
        }
        let reader = Self::new(snapshot, offset)?;
        Ok(if offset > 0 && reader.position_at(offset)? != position {
            Err(LinesRead::Rewritten)
        } else if offset == snapshot.size_bytes {
            Err(LinesRead::Exhausted)
        } else if reader.head.len() < HEAD_BYTES && !snapshot.is_settled {
            Err(LinesRead::Unfinished)
        } else {
            Ok(reader)
        })
    }

    /// Up to `length` bytes from `start`, in which positions then cost no further read.
    pub fn load(&mut self, start: u64, length: usize) -> io::Result<Bytes> {
        let end = self.snapshot.size_bytes.min(start + length as u64);
        if self.buffered(start, end).is_none() {
            self.buffer_offset = start.saturating_sub(WINDOW_BYTES as u64);
            self.buffer = self
                .snapshot
                .read_up_to(self.buffer_offset, (end - self.buffer_offset) as usize)?;
        }
        self.bytes(start, end)
    }

    fn new(snapshot: &'a Snapshot<'a>, offset: u64) -> io::Result<Self> {
        let head = snapshot.read_up_to(0, WINDOW_BYTES)?;
        let mut head_checksum = crc32fast::Hasher::new();
        head_checksum.update(&head);
        let buffer_offset = offset.saturating_sub(WINDOW_BYTES as u64);
        let buffer = snapshot
            .read_up_to(buffer_offset, (offset - buffer_offset) as usize + snapshot.read_bytes)?;
        let encoding = FileEncoding::of(snapshot)?;
        Ok(Self { snapshot, encoding, head, head_checksum, buffer, buffer_offset })
    }

    fn buffered(&self, start: u64, end: u64) -> Option<&[u8]> {
        let start = start.checked_sub(self.buffer_offset)? as usize;
        self.buffer.get(start..(end - self.buffer_offset) as usize)
    }

    fn buffer_end(&self) -> u64 {
        self.buffer_offset + self.buffer.len() as u64
    }

    pub fn bytes(&self, start: u64, end: u64) -> io::Result<Bytes> {
        match self.buffered(start, end) {
            Some(bytes) => Ok(self.buffer.slice_ref(bytes)),
            None => self.snapshot.content.read_exactly(start, (end - start) as usize),
        }
    }

    pub fn position_at(&self, offset: u64) -> io::Result<u64> {
        let mut checksum;
        if offset <= WINDOW_BYTES as u64 {
            checksum = crc32fast::Hasher::new();
            checksum.update(&self.head[..offset as usize]);
        } else {
            checksum = self.head_checksum.clone();
            let start = offset - WINDOW_BYTES as u64;
            match self.buffered(start, offset) {
                Some(window) => checksum.update(window),
                None => checksum.update(&self.bytes(start, offset)?),
            }
        }
        Ok(offset << CHECK_BITS | u64::from(checksum.finalize() >> (u32::BITS - CHECK_BITS)))
    }

    /// The line that starts here, if its end is known. `may_read` lets it move the buffer.
    pub fn plain_line_at(&mut self, start: u64, may_read: bool) -> io::Result<Option<Line>> {
        let (size_bytes, width) = (self.snapshot.size_bytes, self.encoding.unit_bytes as u64);
        let line = |end, next| Ok(Some(Line { end, next, is_indented_document: false }));
        if self.encoding.cannot_be_cut {
            // Cutting at a byte would break characters. The rest stays whole, so that its dead
            // letter can be replayed once `encoding` is set.
            return if self.snapshot.is_settled { line(size_bytes, size_bytes) } else { Ok(None) };
        }
        let mut from = start;
        loop {
            if let Some(unsearched) = self.buffered(from, self.buffer_end()) {
                if let Some(at) = self.encoding.find_line_end(unsearched) {
                    return line(from + at as u64, from + at as u64 + width);
                }
                if self.buffer_end() == size_bytes {
                    let is_last = self.snapshot.is_settled;
                    return if is_last { line(size_bytes, size_bytes) } else { Ok(None) };
                }
                from += unsearched.len() as u64 / width * width;
            }
            if !may_read {
                return Ok(None);
            }
            (self.buffer, self.buffer_offset) =
                (self.snapshot.read_up_to(from, self.snapshot.read_bytes)?, from);
        }
    }

    /// Like `plain_line_at`, but keeps an indented document together. Line by line, most of it
    /// would be dead letters with puzzling reasons, and an array's last element would pass as a row.
    fn line_at(&mut self, start: u64, may_read: bool) -> io::Result<Option<Line>> {
        let Some(mut line) = self.plain_line_at(start, may_read)? else { return Ok(None) };
        if !self.only_opens_brackets(start, line.end)? {
            return Ok(Some(line));
        }
        let mut from = line.next;
        while from < self.snapshot.size_bytes {
            let Some(following) = self.plain_line_at(from, may_read)? else { return Ok(None) };
            let first =
                self.bytes(from, following.end.min(from + self.encoding.unit_bytes as u64))?;
            match self.encoding.units(&first).next() {
                None => {}
                Some(b' ' | b'\t' | b'"') => {
                    line = Line { is_indented_document: true, ..following }
                }
                Some(b'}' | b']') => {
                    return Ok(Some(Line { is_indented_document: true, ..following }));
                }
                Some(_) => return Ok(Some(line)),
            }
            from = following.next;
        }
        Ok(self.snapshot.is_settled.then_some(line))
    }

    fn only_opens_brackets(&self, start: u64, end: u64) -> io::Result<bool> {
        if end == start || end - start > 16 {
            return Ok(false);
        }
        let text = self.encoding.convert(self.bytes(start, end)?).unwrap_or_default();
        Ok(matches!(text.trim_ascii_end(), b"{" | b"[" | b"[{" | b"[ {"))
    }

    /// `None` for a blank line.
    fn piece(&self, start: u64, line: &Line) -> io::Result<Option<Piece>> {
        if line.end == start {
            return Ok(None);
        }
        let (snapshot, position) = (self.snapshot, self.position_at(line.next)?);
        let place = || format!("the line at byte {start}");
        if line.is_indented_document {
            let reason = format!(
                "the JSON at byte {start} is pretty-printed over several lines, and this kind of \
                 file holds a message a line; write it on one line, or save it as a new .json file"
            );
            return snapshot.excerpt(start, line.end, position, &reason).map(Some);
        }
        if line.end - start > snapshot.max_whole_bytes as u64 {
            return snapshot.too_large(&place(), start, line.end, position).map(Some);
        }
        match self.encoding.convert(self.bytes(start, line.end)?) {
            Ok(body) if body.trim_ascii_start().is_empty() => Ok(None),
            Ok(body) => Ok(Some(Piece::new(self.encoding.mark(body), position))),
            Err(why) => {
                snapshot.excerpt(start, line.end, position, &format!("{} {why}", place())).map(Some)
            }
        }
    }
}
