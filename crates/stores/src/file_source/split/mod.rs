//! Cuts a file's bytes into messages.
//!
//! Positions rise, and reading from the position of any piece gives exactly the pieces after it.
//! Memory is bounded by `max_whole_bytes`, whatever the file holds. Nothing here knows of paths or
//! clocks, so the fuzz targets compile this module as it is.

mod array;
mod container;
mod document;
mod lines;
mod table;
mod text;

use std::io;

use bytes::Bytes;
use forebay_core::text::Encoding;
use forebay_core::units::ByteSize;

pub use self::document::Document;
pub use self::lines::{LinesRead, offset_of, read_lines};
pub use self::table::{Table, Writer, read_rows};

const MAX_PIECES_PER_READ: usize = 8192;
/// How much of an unusable part of a file its dead letter keeps. The file still has the rest.
const EXCERPT_BYTES: usize = 64 << 10;

pub trait Content {
    /// Fails with `UnexpectedEof` if fewer bytes are there.
    fn read_exactly(&self, offset: u64, length: usize) -> io::Result<Bytes>;
}

/// A file as it was at one moment.
pub struct Snapshot<'a> {
    pub content: &'a dyn Content,
    pub name: &'a str,
    pub size_bytes: u64,
    /// Whether its writer seems to have finished.
    pub is_settled: bool,
    pub max_message_bytes: usize,
    /// A message over the limit is still given whole up to this size, so that its dead letter can
    /// be replayed under a higher limit. This is never less than `max_message_bytes`.
    pub max_whole_bytes: usize,
    /// Whether an array's element is given as an array of one.
    pub keeps_brackets: bool,
    /// The encoding of a file that has no byte-order mark.
    pub encoding: &'static Encoding,
    /// Whether a line or element that is known to be UTF-8 is given with a byte-order mark.
    pub marks_utf8: bool,
    /// How much to read at a time: an even number, so that it is whole code units.
    pub read_bytes: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Piece {
    pub body: Bytes,
    pub position: u64,
    pub defect: Option<String>,
    /// The line on which a table's row starts.
    pub line: Option<u64>,
}

impl Piece {
    fn new(body: Bytes, position: u64) -> Self {
        Self { body, position, defect: None, line: None }
    }
}

impl Snapshot<'_> {
    fn read_up_to(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        let left_bytes = self.size_bytes.saturating_sub(offset);
        self.content.read_exactly(offset, left_bytes.min(length as u64) as usize)
    }

    /// A dead letter for the bytes from `start` to `end`, which holds the first of them.
    fn excerpt(&self, start: u64, end: u64, position: u64, reason: &str) -> io::Result<Piece> {
        let length = (end - start).min(EXCERPT_BYTES.min(self.max_message_bytes) as u64);
        let mut defect = format!("{}: {reason}", self.name);
        if length < end - start {
            defect += &format!(" (only its first {length} bytes are kept here)");
        }
        Ok(Piece {
            defect: Some(defect),
            ..Piece::new(self.read_up_to(start, length as usize)?, position)
        })
    }

    fn too_large(&self, what: &str, start: u64, end: u64, position: u64) -> io::Result<Piece> {
        let reason = format!(
            "{what} has {} bytes, more than the size limit of {}; raise `max_message_size` and \
             put it in a new file",
            end - start,
            ByteSize(self.max_message_bytes as u64)
        );
        self.excerpt(start, end, position, &reason)
    }
}
