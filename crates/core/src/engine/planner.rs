//! Finds where a lane's next batch ends. It reads frames' headers as they arrive, and decrypts
//! only a frame that a batch starts or ends in.

use forebay_spool::{Frame, Log, Reader, SpoolError};
use tokio::time::Instant;

use super::feed::{Decrypter, SpooledRecords};
use crate::batch::Detail;
use crate::{BatchPolicy, Timestamp, blocking};

/// A backlog this short is walked sooner than a task changes threads.
const INLINE_WALK_MESSAGES: u64 = 256;

pub(super) struct Planner {
    log: Log,
    policy: BatchPolicy,
    /// At the batch's start, and at its end so far.
    start: Reader,
    end: Reader,
    size_bytes: u64,
    /// Of those that it has walked for this batch.
    pub(super) largest_frame_bytes: u64,
    /// `None` while the batch is empty.
    pub(super) oldest: Option<Oldest>,
    decrypter: Decrypter,
}

#[derive(Clone, Copy)]
pub(super) struct Oldest {
    pub(super) received_at: Timestamp,
    /// When the batch must go even if it is not full. It is on the steady clock, so that setting
    /// the wall clock back delays no batch.
    pub(super) due: Instant,
}

impl Planner {
    pub(super) fn new(
        log: &Log,
        policy: BatchPolicy,
        start_seq: u64,
        decrypter: Decrypter,
    ) -> Self {
        let (start, end) = (log.reader(start_seq), log.reader(start_seq));
        Self {
            log: log.clone(),
            policy,
            start,
            end,
            size_bytes: 0,
            largest_frame_bytes: 0,
            oldest: None,
            decrypter,
        }
    }

    /// Begins the next batch at `seq`.
    pub(super) fn restart_at(&mut self, seq: u64) {
        if seq != self.start.seq() {
            self.decrypter.forget(self.start.seq()..seq);
            self.end.advance_to(seq);
            self.start = self.end.clone();
            (self.size_bytes, self.largest_frame_bytes, self.oldest) = (0, 0, None);
        }
    }

    /// Plans the batch anew, with at most this many messages.
    pub(super) fn limit_to(&mut self, messages: u64) {
        self.policy.messages = messages;
        self.end = self.start.clone();
        (self.size_bytes, self.oldest) = (0, None);
    }

    pub(super) fn max_messages(&self) -> u64 {
        self.policy.messages
    }

    /// Takes in what the spool has gained, up to a full batch.
    pub(super) fn extend(&mut self, now: Timestamp) -> Result<(), SpoolError> {
        let is_short = self.log.end_seq() - self.end.seq() <= INLINE_WALK_MESSAGES;
        let mut walk = || {
            while !self.is_full()
                && let Some(frame) = self.end.frame()?
            {
                self.take_from(&frame, now)?;
            }
            if self.oldest.is_none() {
                // This lets go of the file, if its segment is finished.
                self.start = self.end.clone();
            }
            Ok(())
        };
        if is_short { walk() } else { blocking(walk) }
    }

    fn take_from(&mut self, frame: &Frame, now: Timestamp) -> Result<(), SpoolError> {
        if self.oldest.is_none() {
            let received_at = Timestamp::from_micros(frame.time_micros());
            let due = Instant::now() + self.policy.ttl.saturating_sub(now.since(received_at));
            self.oldest = Some(Oldest { received_at, due });
            self.start = self.end.clone();
        }
        let last_allowed = self.start.seq().saturating_add(self.policy.messages);
        let mut seqs = self.end.seq()..frame.seqs().end.min(last_allowed);
        self.largest_frame_bytes = self.largest_frame_bytes.max(frame.payload_bytes());
        let fits = self.size_bytes + frame.payload_bytes() < self.policy.bytes;
        // A batch cannot end within one message.
        let fits_whole = seqs == frame.seqs() && (fits || seqs.end - seqs.start == 1);
        if fits_whole || frame.is_gap() {
            self.size_bytes += frame.payload_bytes();
        } else {
            self.decrypter.visit(frame, seqs.clone(), |seq, entry, _| {
                self.size_bytes += entry.remaining_bytes() as u64;
                seqs.end = seq + 1;
                Some(self.size_bytes < self.policy.bytes)
            })?;
        }
        if seqs.end == frame.seqs().end {
            self.end.pass(frame);
        } else {
            self.end.advance_to(seqs.end);
        }
        Ok(())
    }

    pub(super) fn is_full(&self) -> bool {
        self.end.seq() - self.start.seq() >= self.policy.messages
            || self.size_bytes >= self.policy.bytes
    }

    pub(super) fn end_seq(&self) -> u64 {
        self.end.seq()
    }

    /// The records from the batch's start up to `end_seq`.
    pub(super) fn records(&self, end_seq: u64) -> SpooledRecords {
        let (reader, decrypter) = (self.start.clone(), self.decrypter.clone());
        SpooledRecords { reader, end_seq, decrypter, detail: Detail::Whole, offsets: None }
    }
}
