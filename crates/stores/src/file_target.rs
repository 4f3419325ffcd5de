//! The `file:` target: JSON Lines, appended.
//!
//! The file is only ever appended to. Each batch's intent says where its lines start and what they
//! are, so after a crash the lane can tell whether they arrived, and a half-written batch is
//! completed rather than cut.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{
    Batch, BatchPolicy, Fault, Guarantee, LaneContext, Mark, MessageForm, Outcome, Pending, Target,
    TargetTraits, Writer, blocking,
};
use serde::{Deserialize, Serialize};

use crate::folder::{LocalFolder, disk_fault};
use crate::lines::line_of;

const INTENT_VERSION: u32 = 1;
const IN_MEMORY_BYTES: usize = 16 << 20;
const BLOCK_BYTES: usize = 256 << 10;

/// The target `file:PATH`.
pub fn file_target(
    path: &str,
    options: &Settings,
    form: Arc<dyn MessageForm>,
) -> Result<Arc<dyn Target>, SettingError> {
    options.require_empty()?;
    if path.is_empty() || path.ends_with('/') {
        return Err(SettingError::new("a `file:` target needs the name of a file")
            .help("write it like file:out/orders.jsonl"));
    }
    Ok(Arc::new(FileTarget { path: options.resolve(path), form }))
}

#[derive(Clone)]
struct FileTarget {
    path: PathBuf,
    form: Arc<dyn MessageForm>,
}

#[async_trait]
impl Target for FileTarget {
    fn traits(&self) -> TargetTraits {
        let bytes = IN_MEMORY_BYTES as u64 / 2;
        let default_batch = BatchPolicy { bytes, ..BatchPolicy::AS_SOON_AS_POSSIBLE };
        TargetTraits { guarantee: Guarantee::ExactlyOnce, default_batch }
    }

    async fn open(&self, lane: LaneContext) -> Result<Box<dyn Writer>, Fault> {
        let target = self.clone();
        let last_mark = lane.last_mark;
        Ok(Box::new(FileWriter {
            target,
            last_mark,
            torn_at: None,
            ready: None,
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

/// Where a batch's lines go, and how to know them.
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
        let mut found = Measure::default();
        io::copy(&mut file.take(self.size_bytes), &mut found)?;
        Ok(found.size_bytes == self.size_bytes && found.crc.finalize() == self.crc32)
    }
}

/// The size and checksum of what is written to it.
#[derive(Default)]
struct Measure {
    size_bytes: u64,
    crc: crc32fast::Hasher,
}

impl Write for Measure {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.crc.update(bytes);
        self.size_bytes += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

trait Staged: BufRead + Seek + Send {}

impl<T: BufRead + Seek + Send> Staged for T {}

/// A batch's lines: in memory, or in a nameless file once they are too many.
struct Lines {
    buffer: Vec<u8>,
    /// How much of the buffer is measured.
    measured_bytes: usize,
    measure: Measure,
    overflow: Option<File>,
}

impl Lines {
    fn new(expected_bytes: usize) -> Self {
        let buffer = Vec::with_capacity(expected_bytes);
        Self { buffer, measured_bytes: 0, measure: Measure::default(), overflow: None }
    }

    fn push(&mut self, line: &[u8]) {
        self.buffer.extend_from_slice(line);
        self.buffer.push(b'\n');
    }

    /// Measures the new lines while the CPU's cache has them.
    fn end_chunk(&mut self, overflow_folder: &Path) -> io::Result<()> {
        self.measure.write_all(&self.buffer[self.measured_bytes..])?;
        if self.overflow.is_none() && self.buffer.len() > IN_MEMORY_BYTES {
            self.overflow = Some(tempfile::tempfile_in(overflow_folder)?);
        }
        if let Some(file) = &mut self.overflow {
            file.write_all(&self.buffer)?;
            self.buffer.clear();
        }
        self.measured_bytes = self.buffer.len();
        Ok(())
    }

    fn finish(self) -> (Box<dyn Staged>, Measure) {
        match self.overflow {
            Some(file) => (Box::new(BufReader::with_capacity(BLOCK_BYTES, file)), self.measure),
            None => (Box::new(Cursor::new(self.buffer)), self.measure),
        }
    }
}

struct FileWriter {
    target: FileTarget,
    last_mark: Option<Mark>,
    /// Where the pending batch started, when not all of it is in the file.
    torn_at: Option<u64>,
    ready: Option<Ready>,
    last_size_bytes: usize,
}

/// A prepared batch. It holds the file's lock, which keeps other lanes from moving the end.
struct Ready {
    file: File,
    /// Positioned at the first byte that the file lacks.
    lines: Box<dyn Staged>,
    /// The file's size as it was found; `None` for a pipe or a terminal.
    end: Option<u64>,
    needs_line_break: bool,
}

/// Opened for each batch, so that a file that was rotated away is made again.
async fn open_locked(path: &Path) -> io::Result<File> {
    let file = blocking(|| {
        let found = path.metadata().ok();
        LocalFolder::make_parents(path)?;
        let is_regular = found.as_ref().is_none_or(|found| found.is_file());
        let file = OpenOptions::new().read(is_regular).append(true).create(true).open(path)?;
        if found.is_none_or(|found| found.is_file() && found.len() == 0) {
            LocalFolder::sync_parent(path)?;
        }
        io::Result::Ok(file)
    })?;
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(file)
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

impl Ready {
    /// Returns it with the offset at which the batch starts.
    fn new(
        mut file: File,
        mut lines: Box<dyn Staged>,
        torn_at: Option<u64>,
    ) -> io::Result<(Self, u64)> {
        let end = Some(file.metadata()?).filter(|it| it.is_file()).map(|it| it.len());
        let size_bytes = end.unwrap_or(0);
        lines.rewind()?;
        if let Some(offset) = torn_at.filter(|offset| *offset < size_bytes) {
            file.seek(SeekFrom::Start(offset))?;
            if continues(&file, &mut lines)? {
                return Ok((Self { file, lines, end, needs_line_break: false }, offset));
            }
            tracing::warn!("the file changed after a batch broke off, so some lines may repeat");
            lines.rewind()?;
        }
        let mut last = *b"\n";
        if size_bytes > 0 {
            file.seek(SeekFrom::End(-1))?;
            file.read_exact(&mut last)?;
        }
        let needs_line_break = last != *b"\n";
        Ok((Self { file, lines, end, needs_line_break }, size_bytes + u64::from(needs_line_break)))
    }

    fn append(mut self) -> io::Result<()> {
        if self.end.is_some_and(|end| self.file.metadata().is_ok_and(|now| now.len() != end)) {
            return Err(io::Error::other("another program is writing to it"));
        }
        if self.needs_line_break {
            self.file.write_all(b"\n")?;
        }
        while let block @ [_, ..] = self.lines.fill_buf()? {
            self.file.write_all(block)?;
            let size_bytes = block.len();
            self.lines.consume(size_bytes);
        }
        self.end.map_or(Ok(()), |_| self.file.sync_data())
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
        let fault = |error| disk_fault("write", path, &error);
        let beside = path.ancestors().skip(1).find(|it| it.is_dir()).unwrap_or(Path::new("."));
        // A buffer that has to grow is copied, and a batch tends to be as large as the last.
        let mut lines = Lines::new(self.last_size_bytes + self.last_size_bytes / 16);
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
            lines.end_chunk(beside).map_err(fault)?;
        }
        let mut outcome = stream.finish();
        outcome.rejections.extend(rejections);
        self.ready = None;
        let (lines, Measure { size_bytes, crc }) = lines.finish();
        self.last_size_bytes = size_bytes.min(IN_MEMORY_BYTES as u64) as usize;
        if size_bytes > 0 {
            let file = open_locked(path).await.map_err(fault)?;
            let (ready, offset) =
                blocking(|| Ready::new(file, lines, self.torn_at)).map_err(fault)?;
            let intent =
                Intent { version: INTENT_VERSION, offset, size_bytes, crc32: crc.finalize() };
            outcome.intent = serde_json::to_vec(&intent).expect("numbers are JSON");
            self.ready = Some(ready);
        }
        Ok(outcome)
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        self.torn_at = None;
        let Some(ready) = self.ready.take() else { return Ok(()) };
        blocking(|| ready.append()).map_err(|error| disk_fault("write", &self.target.path, &error))
    }
}

#[cfg(test)]
mod tests {
    use forebay_core::{Message, Passthrough};

    use super::*;

    const LINES: &str = "one\ntwo\nthree\n";

    fn batch() -> Batch {
        let messages = LINES.lines().map(Message::new).collect();
        Batch::in_memory(Mark { batch: 1, next_seq: 3, ..Mark::default() }, messages)
    }

    async fn writer(path: &Path) -> Box<dyn Writer> {
        let target = FileTarget { path: path.to_owned(), form: Arc::new(Passthrough) };
        target.open(LaneContext::default()).await.unwrap()
    }

    /// Prepares a batch after `before`, dies with `written` appended, and recovers as a lane does.
    async fn after_a_crash(before: &str, written: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.jsonl");
        std::fs::write(&path, before).unwrap();
        let intent = writer(&path).await.prepare(&batch()).await.unwrap().intent;
        std::fs::write(&path, format!("{before}{written}")).unwrap();

        let mut writer = writer(&path).await;
        let pending = Pending { mark: batch().mark(), intent };
        if writer.recover(Some(&pending)).await.unwrap() != Some(pending.mark) {
            writer.prepare(&batch()).await.unwrap();
            writer.commit().await.unwrap();
        }
        std::fs::read_to_string(&path).unwrap()
    }

    #[tokio::test]
    async fn a_batch_cut_at_any_byte_ends_up_in_the_file_once() {
        for cut in 0..=LINES.len() {
            assert_eq!(after_a_crash("old\n", &LINES[..cut]).await, format!("old\n{LINES}"));
        }
    }

    #[tokio::test]
    async fn bytes_that_are_not_ours_are_neither_cut_nor_joined_to_a_line() {
        assert_eq!(after_a_crash("", "theirs").await, format!("theirs\n{LINES}"));
        assert_eq!(after_a_crash("theirs", "\non").await, format!("theirs\n{LINES}"));
    }

    #[tokio::test]
    async fn a_batch_too_large_for_memory_arrives_whole_and_is_recognised() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.jsonl");
        let bodies = ["a", "b", "c"].map(|letter| letter.repeat(IN_MEMORY_BYTES * 2 / 3));
        let batch = Batch::in_memory(batch().mark(), bodies.clone().map(Message::new).into());
        let mut first = writer(&path).await;
        let intent = first.prepare(&batch).await.unwrap().intent;
        first.commit().await.unwrap();
        assert!(std::fs::read_to_string(&path).unwrap() == bodies.join("\n") + "\n");
        let pending = Pending { mark: batch.mark(), intent };
        assert_eq!(writer(&path).await.recover(Some(&pending)).await.unwrap(), Some(pending.mark));
    }

    #[test]
    fn an_intent_keeps_its_golden_bytes_and_refuses_a_newer_version() {
        let golden = r#"{"version":1,"offset":4,"size_bytes":14,"crc32":7}"#;
        let intent = Intent::decode(golden.as_bytes()).unwrap().unwrap();
        assert_eq!(serde_json::to_string(&intent).unwrap(), golden);
        assert!(Intent::decode(golden.replacen('1', "2", 1).as_bytes()).is_err());
    }
}
