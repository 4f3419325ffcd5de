//! Writing a log: one frame, one sync.
//!
//! - An appender never adds to a segment that it did not make, so no key is used again after a
//!   cut tail or in a copied folder.
//! - After any failure it leaves its segment. Linux marks pages clean when a sync fails, so a
//!   second sync would prove nothing.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use derive_more::{Deref, DerefMut};

use crate::error::During;
use crate::segment::{
    FRAME_HEADER_BYTES, FrameFields, NewSegment, SEGMENT_HEADER_BYTES, SegmentName,
};
use crate::{DiskFile, Log, SpoolError, Tail};

/// A segment is busy for this long after it was begun.
const BUSY_MICROS: i64 = 1_000_000;

#[derive(Debug, Clone, Copy)]
pub struct LogOptions {
    /// A segment is left once it is this large. Space comes back a segment at a time.
    pub segment_bytes: u64,
    /// One that has filled within moments goes on to this size, since each costs several syncs.
    pub busy_segment_bytes: u64,
    /// Makes syncs faster, at the price of a segment's worth of disk.
    pub preallocate: bool,
}

impl LogOptions {
    /// For a log that is never busy.
    pub const fn new(segment_bytes: u64, preallocate: bool) -> Self {
        Self { segment_bytes, busy_segment_bytes: segment_bytes, preallocate }
    }
}

/// A frame being filled: push the payload onto it. It is encrypted where it stands.
#[derive(Deref, DerefMut)]
pub struct FrameBuffer(pub(crate) Vec<u8>);

impl FrameBuffer {
    pub fn with_capacity(payload_bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(2 * FRAME_HEADER_BYTES + payload_bytes);
        bytes.resize(FRAME_HEADER_BYTES, 0);
        Self(bytes)
    }

    pub fn holding(payload: &[u8]) -> Self {
        let mut frame = Self::with_capacity(payload.len());
        frame.extend_from_slice(payload);
        frame
    }

    pub fn payload_bytes(&self) -> usize {
        self.0.len() - FRAME_HEADER_BYTES
    }
}

/// The one writer of a log. Its owner holds the vault's lock.
pub struct Appender {
    log: Log,
    options: LogOptions,
    active: Option<Active>,
}

struct Active {
    name: SegmentName,
    path: PathBuf,
    file: Arc<dyn DiskFile>,
    segment: NewSegment,
    offset: u64,
    begun_micros: i64,
}

impl Appender {
    /// Recovers the log's end. Call [`Tail::check`] first, on every log, so that one which cannot
    /// be used is found before any is touched.
    pub fn recover(log: &Log, tail: &Tail, options: LogOptions) -> Result<Self, SpoolError> {
        tail.check(log, 0)?;
        log.vault().with_reserve(|| log.vault().env().settle_dir(log.dir()))?;
        tail.settle(log)?;
        Ok(Self { log: log.clone(), options, active: None })
    }

    /// Applies from the next segment on.
    pub fn set_options(&mut self, options: LogOptions) {
        self.options = options;
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// Stores a frame of `count` entries durably, and returns their sequence numbers.
    ///
    /// After an error the frame does not count, unless the process dies before its next append.
    ///
    /// # Panics
    /// If the frame is empty or `count` is 0.
    pub fn append(
        &mut self,
        mut frame: FrameBuffer,
        count: u64,
        now_micros: i64,
    ) -> Result<Range<u64>, SpoolError> {
        assert!(count > 0 && frame.payload_bytes() > 0, "an empty frame reads as a gap");
        let mut active = match self.active.take() {
            Some(active) if active.has_room(&self.options, now_micros) => active,
            left => {
                left.iter().for_each(Active::give_back_room);
                self.start_segment(now_micros, self.options.preallocate)?
            }
        };
        let first_seq = self.log.end_seq();
        let fields = FrameFields { first_seq, count, time_micros: now_micros };
        let written = active
            .segment
            .seal_frame(fields, &mut frame)
            .and_then(|()| active.file.write_at(&frame, active.offset))
            .and_then(|()| active.file.sync());
        if written.is_err() {
            active.give_back_room();
        }
        written.during("write", &active.path)?;
        active.offset += frame.len() as u64;
        let mut index = self.log.index();
        index.resize(active.name, active.offset);
        index.end_seq += count;
        self.active = Some(active);
        Ok(first_seq..first_seq + count)
    }

    /// Follows all entries with an empty segment. Their own can then be released, and damage to
    /// the last of them can no longer pass for a torn write.
    pub fn seal(&mut self, now_micros: i64) -> Result<(), SpoolError> {
        self.active.take().iter().for_each(Active::give_back_room);
        if self.log.sealed_seq() < self.log.end_seq() {
            let vault = self.log.vault().clone();
            vault.with_reserve(|| self.start_segment(now_micros, false))?;
        }
        Ok(())
    }

    /// Takes back the entries from `end_seq` on, where a frame must start. Nobody may have read
    /// them. After an error or a crash, some may be left.
    pub fn truncate(&mut self, end_seq: u64, now_micros: i64) -> Result<(), SpoolError> {
        if self.log.end_seq() <= end_seq {
            return Ok(());
        }
        self.active = None;
        let newest = |log: &Log| log.index().newest();
        while let Some(name) = newest(&self.log).filter(|name| name.first_seq > end_seq) {
            self.log.drop_segment(name)?;
        }
        let earlier_end_seq = std::mem::replace(&mut self.log.index().end_seq, end_seq);
        let vault = self.log.vault().clone();
        match vault.with_reserve(|| self.start_segment(now_micros, false)) {
            Ok(active) => self.active = Some(active),
            Err(error) => {
                self.log.index().end_seq = earlier_end_seq;
                return Err(error);
            }
        }
        Ok(())
    }

    fn start_segment(&mut self, now_micros: i64, preallocate: bool) -> Result<Active, SpoolError> {
        let (log, env) = (&self.log, self.log.vault().env());
        let first_seq = log.end_seq();
        let previous = log.index().newest();
        // A failed attempt is made again under the same name, so it leaves no file unaccounted for.
        let name = SegmentName { number: previous.map_or(1, |it| it.number + 1), first_seq };
        let path = name.path_in(log.dir());
        let segment = NewSegment::new(log.vault(), first_seq, now_micros);
        let file = env.install(&path, |file| {
            file.write_at(&segment.header, 0)?;
            // On a nearly full disk, go on without.
            if preallocate && file.allocate(self.options.segment_bytes).is_err() {
                file.truncate(SEGMENT_HEADER_BYTES)?;
            }
            Ok(())
        })?;
        log.index().push(name, SEGMENT_HEADER_BYTES);
        if let Some(empty) = previous.filter(|previous| previous.first_seq == first_seq) {
            log.drop_segment(empty)?;
        }
        Ok(Active {
            name,
            path,
            file,
            segment,
            offset: SEGMENT_HEADER_BYTES,
            begun_micros: now_micros,
        })
    }
}

impl Active {
    fn has_room(&self, options: &LogOptions, now_micros: i64) -> bool {
        let is_busy = now_micros.saturating_sub(self.begun_micros) < BUSY_MICROS;
        self.offset < if is_busy { options.busy_segment_bytes } else { options.segment_bytes }
    }

    /// Frees what was preallocated. Nothing depends on it: readers stop at the last frame.
    fn give_back_room(&self) {
        let _ = self.file.truncate(self.offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Env, Keyring, MasterKey, Vault};

    #[test]
    fn a_segment_outgrows_its_size_only_while_the_log_is_busy() {
        let (dir, env) = (tempfile::tempdir().unwrap(), Env::system());
        let keys = Keyring::new(MasterKey::generate(&env));
        let vault = Vault::open_or_create(&env, dir.path(), &keys).unwrap();
        let (log, tail) = Log::open(&vault, "log").unwrap();
        let options = LogOptions { busy_segment_bytes: 4000, ..LogOptions::new(2000, true) };
        let mut appender = Appender::recover(&log, &tail, options).unwrap();
        let mut append = |second: i64| {
            appender.append(FrameBuffer::holding(&[7; 1000]), 1, second * 1_000_000).unwrap();
            log.sealed_seq()
        };
        assert_eq!([0, 0, 0, 0, 0].map(&mut append), [0, 0, 0, 0, 4]);
        assert_eq!([2, 4, 6, 8].map(&mut append), [4, 6, 6, 8]);

        append(8);
        append(8);
        let (reopened, tail) = Log::open(&vault, "log").unwrap();
        assert_eq!((reopened.end_seq(), reopened.sealed_seq(), tail.torn_bytes()), (11, 8, 0));
    }
}
