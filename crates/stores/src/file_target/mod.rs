//! The `file:` target: JSON Lines, appended.
//!
//! The file is only ever appended to. Each batch's intent says where its lines start and what they
//! are, so after a crash the lane can tell whether they arrived, and a half-written batch is
//! completed rather than cut.

mod pipe;
#[cfg(test)]
mod tests;

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use forebay_core::settings::SettingError;
use forebay_core::{
    Batch, BatchPolicy, Fault, Guarantee, LaneContext, Made, Mark, MessageForm, Outcome, Pending,
    Target, TargetTraits, Writer, blocking,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::pipe::Transfer;
use crate::Request;
use crate::folder::{LocalFolder, disk_fault, require_room, staging_fault};
use crate::lines::line_of;

const INTENT_VERSION: u32 = 1;
const IN_MEMORY_BYTES: usize = 16 << 20;
const BLOCK_BYTES: usize = 256 << 10;
/// How long a lane waits for a lock, or for a pipe's reader, before it says so.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);

/// The target `file:PATH`.
pub(crate) fn file_target(to: &Request, form: Arc<dyn MessageForm>) -> Made<dyn Target> {
    to.options.require_empty()?;
    if to.name.is_empty() || to.name.ends_with('/') {
        return Err(SettingError::new("a `file:` target needs the name of a file")
            .help("write it like file:out/orders.jsonl"));
    }
    Ok(Arc::new(FileTarget { path: to.options.resolve(to.name), form, stalled: Arc::default() }))
}

#[derive(Clone)]
struct FileTarget {
    path: PathBuf,
    form: Arc<dyn MessageForm>,
    /// A batch that a pipe's reader has taken only a part of. It outlives a writer, so that the
    /// reader sees neither the end of its input nor half a line.
    stalled: Arc<Mutex<Option<Transfer>>>,
}

#[async_trait]
impl Target for FileTarget {
    fn traits(&self) -> TargetTraits {
        let bytes = IN_MEMORY_BYTES as u64 / 2;
        let default_batch = BatchPolicy { bytes, ..BatchPolicy::AS_SOON_AS_POSSIBLE };
        TargetTraits { guarantee: Guarantee::ExactlyOnce, default_batch }
    }

    async fn open(&self, lane: LaneContext) -> Result<Box<dyn Writer>, Fault> {
        Ok(Box::new(FileWriter {
            target: self.clone(),
            last_mark: lane.last_mark,
            torn_at: None,
            prepared: None,
            transfer: None,
            last_size_bytes: 0,
        }))
    }

    async fn test(&self) -> Result<(), Fault> {
        blocking(|| match self.path.metadata() {
            Ok(found) if found.is_file() || found.is_dir() => {
                let opened = OpenOptions::new().append(true).open(&self.path);
                opened.map(drop).map_err(|error| disk_fault("write", &self.path, &error))
            }
            Ok(_) => Ok(()),
            Err(_) => LocalFolder::test_folder(&self.path),
        })
    }
}

/// Where a batch's lines go, with the size and checksum that identify them after a crash.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Intent {
    version: u32,
    offset: u64,
    size_bytes: u64,
    crc32: u32,
}

impl Intent {
    fn decode(bytes: &[u8]) -> Result<Option<Self>, Fault> {
        match serde_json::from_slice::<Self>(bytes) {
            Ok(intent) if intent.version > INTENT_VERSION => {
                Err(Fault::halt("a newer Forebay began this lane's last batch; run that one"))
            }
            // Otherwise the lane had another kind of target when it prepared the batch.
            decoded => Ok(decoded.ok()),
        }
    }

    fn is_in(&self, mut file: &File) -> io::Result<bool> {
        file.seek(SeekFrom::Start(self.offset))?;
        let mut found = Checksum::default();
        io::copy(&mut file.take(self.size_bytes), &mut found)?;
        Ok(found.size_bytes == self.size_bytes && found.crc.finalize() == self.crc32)
    }
}

/// The size and checksum of what is written to it.
#[derive(Default)]
struct Checksum {
    size_bytes: u64,
    crc: crc32fast::Hasher,
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.crc.update(bytes);
        self.size_bytes += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

trait LineReader: BufRead + Seek + Send {}

impl<T: BufRead + Seek + Send> LineReader for T {}

/// A batch's lines: in memory, or in a nameless file once they are too many.
struct LineBuffer {
    buffer: Vec<u8>,
    /// How much of the buffer the checksum covers.
    checksummed_bytes: usize,
    checksum: Checksum,
    overflow: Option<File>,
}

impl LineBuffer {
    fn new(expected_bytes: usize) -> Self {
        let buffer = Vec::with_capacity(expected_bytes);
        Self { buffer, checksummed_bytes: 0, checksum: Checksum::default(), overflow: None }
    }

    fn push(&mut self, line: &[u8]) {
        self.buffer.extend_from_slice(line);
        self.buffer.push(b'\n');
    }

    /// Checksums the new lines while the CPU's cache has them.
    fn end_chunk(&mut self, overflow_folder: &Path) -> io::Result<()> {
        self.checksum.write_all(&self.buffer[self.checksummed_bytes..])?;
        if self.overflow.is_none() && self.buffer.len() > IN_MEMORY_BYTES {
            self.overflow = Some(tempfile::tempfile_in(overflow_folder)?);
        }
        if let Some(file) = &mut self.overflow {
            file.write_all(&self.buffer)?;
            self.buffer.clear();
        }
        self.checksummed_bytes = self.buffer.len();
        Ok(())
    }

    fn finish(self) -> (Box<dyn LineReader>, Checksum) {
        match self.overflow {
            Some(file) => (Box::new(BufReader::with_capacity(BLOCK_BYTES, file)), self.checksum),
            None => (Box::new(Cursor::new(self.buffer)), self.checksum),
        }
    }
}

struct FileWriter {
    target: FileTarget,
    last_mark: Option<Mark>,
    /// Where the pending batch started, when not all of it is in the file.
    torn_at: Option<u64>,
    prepared: Option<PreparedBatch>,
    transfer: Option<Transfer>,
    last_size_bytes: usize,
}

/// A prepared batch. It holds the file's lock, which keeps other lanes from moving the end.
struct PreparedBatch {
    file: File,
    /// Positioned at the first byte that the file lacks.
    lines: Box<dyn LineReader>,
    /// The file's size as it was found.
    end: u64,
    /// Where the batch starts.
    offset: u64,
}

/// Opened for each batch, so that a file that was rotated away is made again.
fn open_regular(path: &Path) -> io::Result<File> {
    LocalFolder::make_parents(path)?;
    let file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
    if file.metadata()?.len() == 0 {
        LocalFolder::sync_parent(path)?;
    }
    Ok(file)
}

async fn lock(file: &File, path: &Path) -> Result<(), Fault> {
    let deadline = Instant::now() + PATIENCE;
    let path = path.display();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                tokio::time::sleep(POLL).await;
            }
            Err(TryLockError::WouldBlock) => {
                let held = format!("another program or lane keeps {path} locked; have it let go");
                return Err(Fault::retry(held));
            }
            Err(TryLockError::Error(error)) => {
                return Err(Fault::halt(format!(
                    "cannot lock {path}: {error}. Without a lock, two writers could mix their \
                     lines; turn on locking for its file system, or choose another path"
                )));
            }
        }
    }
}

/// Whether the rest of `file` is the start of `lines`, which is left positioned after it.
fn continues(file: &File, lines: &mut impl Read) -> io::Result<bool> {
    let mut file = BufReader::with_capacity(BLOCK_BYTES, file);
    loop {
        let written = file.fill_buf()?;
        let mut expected = Vec::new();
        lines.take(written.len() as u64).read_to_end(&mut expected)?;
        if written.is_empty() || written != expected {
            return Ok(written.is_empty());
        }
        file.consume(expected.len());
    }
}

impl PreparedBatch {
    fn new(
        mut file: File,
        mut lines: Box<dyn LineReader>,
        torn_at: Option<u64>,
    ) -> io::Result<Self> {
        let end = file.metadata()?.len();
        if let Some(offset) = torn_at.filter(|offset| *offset < end) {
            file.seek(SeekFrom::Start(offset))?;
            if continues(&file, &mut lines)? {
                return Ok(Self { file, lines, end, offset });
            }
            lines.rewind()?;
        }
        let mut last = *b"\n";
        if end > 0 {
            file.seek(SeekFrom::End(-1))?;
            file.read_exact(&mut last)?;
        }
        Ok(Self { file, lines, end, offset: end + u64::from(last != *b"\n") })
    }

    fn append(mut self) -> io::Result<()> {
        if self.file.metadata().is_ok_and(|now| now.len() != self.end) {
            return Err(io::Error::other("another program is writing to it"));
        }
        if self.offset > self.end {
            self.file.write_all(b"\n")?;
        }
        while let block @ [_, ..] = self.lines.fill_buf()? {
            self.file.write_all(block)?;
            let size_bytes = block.len();
            self.lines.consume(size_bytes);
        }
        self.file.sync_data()
    }
}

impl FileWriter {
    /// A batch may shrink only while none of it is in the file.
    fn fault(&self, error: &io::Error) -> Fault {
        let path = &self.target.path;
        let is_begun = self.torn_at.is_some_and(|at| path.metadata().is_ok_and(|it| it.len() > at));
        if is_begun {
            disk_fault("write", path, error)
        } else {
            staging_fault("write", path, error)
        }
    }

    /// Returns the offset at which the batch starts.
    async fn prepare_file(
        &mut self,
        batch: &Batch,
        lines: Box<dyn LineReader>,
        size_bytes: u64,
    ) -> Result<u64, Fault> {
        let path = &self.target.path;
        let file = blocking(|| open_regular(path)).map_err(|error| self.fault(&error))?;
        lock(&file, path).await?;
        let prepared = blocking(|| {
            let prepared = PreparedBatch::new(file, lines, self.torn_at)?;
            let growth_bytes = (prepared.offset + size_bytes).saturating_sub(prepared.end);
            require_room(&prepared.file, growth_bytes)?;
            Ok(prepared)
        });
        let prepared = prepared.map_err(|error| self.fault(&error))?;
        if self.torn_at.is_some_and(|at| at < prepared.end && at != prepared.offset) {
            let message = format!(
                "{} changed after a batch broke off, so lines before byte {} may repeat after it",
                path.display(),
                prepared.offset
            );
            batch.notices().record("repeated_lines", message);
        }
        Ok(self.prepared.insert(prepared).offset)
    }
}

#[async_trait]
impl Writer for FileWriter {
    async fn recover(&mut self, pending: Option<&Pending>) -> Result<Option<Mark>, Fault> {
        let path = &self.target.path;
        let Some(pending) = pending.filter(|_| path.is_file()) else { return Ok(self.last_mark) };
        let Some(intent) = Intent::decode(&pending.intent)? else { return Ok(self.last_mark) };
        let arrived = blocking(|| {
            let file = File::open(path)?;
            file.sync_data()?;
            intent.is_in(&file)
        });
        if arrived.map_err(|error| disk_fault("read", path, &error))? {
            return Ok(Some(pending.mark));
        }
        self.torn_at = Some(intent.offset);
        Ok(self.last_mark)
    }

    async fn prepare(&mut self, batch: &Batch) -> Result<Outcome, Fault> {
        let path = &self.target.path;
        let beside = path.ancestors().skip(1).find(|it| it.is_dir()).unwrap_or(Path::new("."));
        // A buffer that has to grow is copied, and a batch tends to be as large as the last.
        let mut lines = LineBuffer::new(self.last_size_bytes + self.last_size_bytes / 16);
        let (mut stream, mut rejections) = (self.target.form.read_bodies(batch), Vec::new());
        while let Some(chunk) = stream.next().await? {
            for outgoing in &chunk {
                match line_of(&outgoing.message) {
                    Ok(line) => lines.push(line),
                    Err(rejection) => {
                        rejections.extend(outgoing.origin.map(|origin| (origin.seq, rejection)));
                    }
                }
            }
            lines.end_chunk(beside).map_err(|error| self.fault(&error))?;
        }
        let mut outcome = stream.finish();
        outcome.rejections.extend(rejections);
        (self.prepared, self.transfer) = (None, None);
        let (mut lines, Checksum { size_bytes, crc }) = lines.finish();
        lines.rewind().map_err(|error| self.fault(&error))?;
        self.last_size_bytes = size_bytes.min(IN_MEMORY_BYTES as u64) as usize;
        if size_bytes == 0 {
            return Ok(outcome);
        }
        if blocking(|| path.metadata()).is_ok_and(|found| !found.is_file()) {
            let stalled = self.target.stalled.lock().take().filter(|it| it.mark == batch.mark());
            self.transfer = Some(match stalled {
                Some(transfer) => transfer,
                None => Transfer::open(path, batch.mark(), lines).await?,
            });
            return Ok(outcome);
        }
        let offset = self.prepare_file(batch, lines, size_bytes).await?;
        let intent = Intent { version: INTENT_VERSION, offset, size_bytes, crc32: crc.finalize() };
        outcome.intent = serde_json::to_vec(&intent).expect("numbers are JSON");
        Ok(outcome)
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        self.torn_at = None;
        let path = &self.target.path;
        let fault = |error| disk_fault("write", path, &error);
        if let Some(mut transfer) = self.transfer.take()
            && !transfer.send().await.map_err(fault)?
        {
            *self.target.stalled.lock() = Some(transfer);
            let path = path.display();
            return Err(Fault::retry(format!("the program that reads {path} takes nothing")));
        }
        let Some(prepared) = self.prepared.take() else { return Ok(()) };
        blocking(|| prepared.append()).map_err(fault)
    }
}
