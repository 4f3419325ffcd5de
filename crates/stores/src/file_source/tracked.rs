//! One file, and how far it has been read.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use forebay_core::{Identity, Incoming, Message, Timestamp};
use forebay_rows::csv::row_id;

use super::FileSource;
use super::split::{
    Content, Document, LinesRead, Piece, Snapshot, Table, Writer, offset_of, read_lines, read_rows,
};
use super::stream::{FileId, FileStamp, ReadMode, Stream};

/// Tests read little at a time, so that small files cross many reads.
const READ_BYTES: usize = if cfg!(test) { 64 } else { 1 << 20 };
/// A file this old when first seen has settled. It is well over the settling time, since a file
/// server's clock may be behind ours.
const OLD: Duration = Duration::from_secs(5);
/// A table that has been unchanged for this long has no writer left to complete its last row.
const ABANDONED: Duration = Duration::from_secs(60);

pub enum Progress {
    Read(Vec<Incoming>),
    /// The rest cannot be taken until the file has been unchanged for a while.
    Settling,
    /// It was rewritten in place, and is now read from its start under a new stream.
    Restarted {
        ended: String,
    },
    /// Nothing more can be read in this pass.
    Done,
}

pub struct TrackedFile {
    pub path: PathBuf,
    pub is_listed: bool,
    /// When its present stamp was first seen.
    pub changed_at: Instant,
    /// When it was last listed, or seen to change.
    pub active_at: Instant,
    stamp: FileStamp,
    stream: Stream,
    position: u64,
    /// Whether all that it held at `stamp` has been taken.
    is_exhausted: bool,
    file: Option<File>,
    document: Option<Document>,
    is_table: bool,
    table: Option<Table>,
    writer: Writer,
    /// Whether a table's last row is held back, since it may be only a part of one.
    pub has_pending_row: bool,
}

impl TrackedFile {
    /// Resumes from the `stored` position that still applies, and ends the other streams.
    pub fn new(
        (path, metadata): (&Path, &Metadata),
        source: &FileSource,
        stored: &[(Stream, u64)],
        ended: &mut Vec<String>,
        now: Instant,
    ) -> Self {
        let stamp = FileStamp::of(metadata);
        let rank = |stream: &Stream| match stream.read_mode {
            ReadMode::Lines { generation } => Some((true, generation)),
            ReadMode::Whole(read) => (read == stamp).then_some((false, 0)),
        };
        let latest = stored.iter().filter(|it| rank(&it.0).is_some()).max_by_key(|it| rank(&it.0));
        let is_table = source.csv.is_some();
        let fresh = Stream {
            file: FileId::of(metadata),
            read_mode: first_read_mode(path, stamp, is_table),
        };
        let (stream, position) = latest.copied().unwrap_or((fresh, 0));
        ended.extend(stored.iter().filter(|it| it.0 != stream).map(|it| it.0.to_string()));
        Self {
            path: path.to_owned(),
            is_listed: true,
            changed_at: now.checked_sub(OLD).filter(|_| age(metadata) >= OLD).unwrap_or(now),
            active_at: now,
            stamp,
            stream,
            position,
            is_exhausted: matches!(stream.read_mode, ReadMode::Whole(_))
                && position == Document::END,
            file: None,
            document: None,
            is_table,
            table: None,
            writer: if position > 0 { Writer::Appending } else { Writer::Unknown },
            has_pending_row: false,
        }
    }

    /// Updates the file from a listing. If it now counts as new, returns the stream that has ended.
    pub fn listed(&mut self, path: PathBuf, metadata: &Metadata, now: Instant) -> Option<String> {
        (self.path, self.is_listed, self.active_at) = (path, true, now);
        self.restamp(FileStamp::of(metadata), now);
        self.is_exhausted &= !(self.has_pending_row && age(metadata) >= ABANDONED);
        // A tailed file stays tailed under any name: rotation turns `a.jsonl` into `a.jsonl.1`.
        let read_mode = first_read_mode(&self.path, self.stamp, self.is_table);
        // One that was taken whole before `format` said CSV is not taken again.
        let is_taken = self.is_table && self.stream.read_mode == ReadMode::Whole(self.stamp);
        if self.is_tailed() || is_taken || read_mode == self.stream.read_mode {
            return None;
        }
        Some(self.restart(read_mode))
    }

    /// Updates a file that a listing lacks. While it is open, it can still be read.
    pub fn unlisted(&mut self, now: Instant) {
        self.is_exhausted &= !self.has_pending_row;
        if let Some(Ok(metadata)) = self.file.as_ref().map(File::metadata) {
            self.restamp(FileStamp::of(&metadata), now);
        }
    }

    /// Opens a file that no listing will show, so that it is read to its end.
    pub fn open_unlisted(&mut self) -> io::Result<()> {
        let file = File::open(&self.path)?;
        let is_same = FileId::of(&file.metadata()?) == self.stream.file;
        (self.file, self.is_listed) = (is_same.then_some(file), false);
        Ok(())
    }

    fn restamp(&mut self, stamp: FileStamp, now: Instant) {
        if stamp != self.stamp {
            (self.stamp, self.changed_at, self.active_at) = (stamp, now, now);
            self.is_exhausted = false;
            if self.position > 0 || self.has_pending_row {
                self.writer = Writer::Appending;
            }
        }
    }

    fn restart(&mut self, read_mode: ReadMode) -> String {
        let ended = self.stream_name();
        self.stream.read_mode = read_mode;
        (self.position, self.is_exhausted, self.document) = (0, false, None);
        (self.table, self.writer) = (None, Writer::Unknown);
        ended
    }

    pub fn stream_name(&self) -> String {
        self.stream.to_string()
    }

    pub fn is_tailed(&self) -> bool {
        matches!(self.stream.read_mode, ReadMode::Lines { .. })
    }

    pub fn has_more(&self) -> bool {
        !self.is_exhausted && (self.is_listed || self.file.is_some())
    }

    /// Unlike [`has_more`](Self::has_more), this knows of the end without one more read.
    pub fn has_unread(&self) -> bool {
        self.has_more() && !(self.is_tailed() && offset_of(self.position) == self.stamp.size_bytes)
    }

    pub fn close(&mut self) {
        (self.file, self.document) = (None, None);
    }

    pub fn read(&mut self, is_settled: bool, source: &FileSource) -> io::Result<Progress> {
        use io::ErrorKind::{NotFound, UnexpectedEof};
        match self.try_read(is_settled, source) {
            // It was removed or cut short since the listing; the next one shows what became of it.
            Err(error) if matches!(error.kind(), NotFound | UnexpectedEof) => Ok(Progress::Done),
            progress => progress,
        }
    }

    fn try_read(&mut self, is_settled: bool, source: &FileSource) -> io::Result<Progress> {
        let file = match &self.file {
            Some(file) => file,
            None => {
                let file = File::open(&self.path)?;
                if FileId::of(&file.metadata()?) != self.stream.file {
                    return Ok(Progress::Done);
                }
                self.file.insert(file)
            }
        };
        let is_unchanged = || file.metadata().map(|it| FileStamp::of(&it) == self.stamp);
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let snapshot = Snapshot {
            content: file,
            name: &name,
            size_bytes: self.stamp.size_bytes,
            is_settled: is_settled && is_unchanged()?,
            max_message_bytes: source.max_message_bytes,
            max_whole_bytes: source.max_whole_bytes.max(source.max_message_bytes),
            keeps_brackets: source.keeps_brackets,
            encoding: source.encoding,
            marks_utf8: source.marks_utf8,
            read_bytes: READ_BYTES,
        };
        let mut read_next = || match &source.csv {
            Some(dialect) => {
                let is_gone =
                    source.is_sample || !self.is_listed || age(&file.metadata()?) >= ABANDONED;
                let writer = if is_gone { Writer::Gone } else { self.writer };
                read_rows(&snapshot, dialect, (&mut self.table, writer), self.position)
            }
            None => read_lines(&snapshot, self.position),
        };
        self.has_pending_row = false;
        let (pieces, position) = match self.stream.read_mode {
            ReadMode::Lines { generation } => match read_next()? {
                LinesRead::Read(pieces, position) => (pieces, position),
                LinesRead::Unfinished if is_unchanged()? => return Ok(Progress::Settling),
                LinesRead::Unfinished => return Ok(Progress::Done),
                end @ (LinesRead::Exhausted | LinesRead::Pending) => {
                    (self.is_exhausted, self.has_pending_row) =
                        (true, matches!(end, LinesRead::Pending));
                    return Ok(Progress::Done);
                }
                LinesRead::Rewritten => {
                    let ended = self.restart(ReadMode::Lines { generation: generation + 1 });
                    return Ok(Progress::Restarted { ended });
                }
            },
            ReadMode::Whole(_) if !is_unchanged()? || self.is_exhausted => {
                return Ok(Progress::Done);
            }
            ReadMode::Whole(_) if !is_settled => return Ok(Progress::Settling),
            ReadMode::Whole(_) => {
                let document = self.document.get_or_insert_with(|| Document::after(self.position));
                let pieces = document.read(&snapshot)?;
                if !is_unchanged()? {
                    return Ok(Progress::Done);
                }
                self.is_exhausted = document.is_exhausted();
                let position = pieces.last().map_or(self.position, |piece| piece.position);
                (pieces, position)
            }
        };
        self.position = position;
        Ok(Progress::Read(self.messages(pieces, &name)))
    }

    fn messages(&self, pieces: Vec<Piece>, file_name: &str) -> Vec<Incoming> {
        let stream: Arc<str> = self.stream_name().into();
        let incoming = |Piece { body, position, defect, line }| {
            let mut message = Message::new(body);
            message.id = line.map(|line| row_id(file_name, line));
            // Lines get no `file` property, since adding it costs more than reading a line.
            if !self.is_tailed() || (self.is_table && line.is_none()) {
                message = message.with_property("file", file_name);
            }
            let identity = Identity::Position { stream: Arc::clone(&stream), position };
            Incoming { defect, ..Incoming::new(message, identity) }
        };
        pieces.into_iter().map(incoming).collect()
    }
}

/// Goes by the inode's time of change, which a copying tool cannot set back.
fn age(metadata: &Metadata) -> Duration {
    let changed_at =
        Timestamp::from_micros(metadata.ctime().saturating_add(1).saturating_mul(1_000_000));
    Timestamp::now().since(changed_at)
}

fn first_read_mode(path: &Path, stamp: FileStamp, is_table: bool) -> ReadMode {
    let has_lines = path
        .extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("jsonl") || it.eq_ignore_ascii_case("ndjson"));
    if is_table || has_lines { ReadMode::Lines { generation: 0 } } else { ReadMode::Whole(stamp) }
}

impl Content for File {
    fn read_exactly(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        // Unlike `read_exact_at`, this does not zero the buffer first.
        let (mut file, mut bytes) = (self, Vec::with_capacity(length));
        file.seek(SeekFrom::Start(offset))?;
        if file.take(length as u64).read_to_end(&mut bytes)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes.into())
    }
}
