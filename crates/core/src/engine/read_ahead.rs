//! Reads and decrypts a batch's next frame on another thread, while this one is decoded.
//!
//! The reader waits only for a read that has begun, and else does it itself. So lanes cannot fill
//! the pool of threads with waits for work that is queued behind them.

use std::sync::Arc;

use forebay_spool::SpoolError;
use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::feed::SpooledRecords;
use crate::{Record, blocking};

/// Frames of fewer are small, and not worth a change of threads, or hold large messages.
const WORTHWHILE_RECORDS: usize = 256;

type Frame = Result<Vec<Record>, SpoolError>;

pub(super) struct ReadAhead(Arc<Mutex<Progress>>);

struct Progress {
    records: SpooledRecords,
    /// Read, and not yet given.
    ready: Option<Frame>,
}

impl ReadAhead {
    pub(super) fn new(records: SpooledRecords) -> Self {
        Self(Arc::new(Mutex::new(Progress { records, ready: None })))
    }

    fn read_next_elsewhere(&self) {
        // A runtime with one thread stays on it, which keeps the simulator deterministic.
        let has_threads = |it: &Handle| it.runtime_flavor() == RuntimeFlavor::MultiThread;
        let Some(runtime) = Handle::try_current().ok().filter(has_threads) else { return };
        let progress = Arc::downgrade(&self.0);
        runtime.spawn_blocking(move || {
            let Some(progress) = progress.upgrade() else { return };
            let Progress { records, ready } = &mut *progress.lock();
            *ready = ready.take().or_else(|| records.next());
        });
    }
}

impl Iterator for ReadAhead {
    type Item = Frame;

    fn next(&mut self) -> Option<Frame> {
        let mut progress = self.0.try_lock().unwrap_or_else(|| blocking(|| self.0.lock()));
        let frame = progress.ready.take().or_else(|| progress.records.next())?;
        let has_more = !progress.records.is_empty();
        drop(progress);
        if has_more && frame.as_ref().is_ok_and(|it| it.len() >= WORTHWHILE_RECORDS) {
            self.read_next_elsewhere();
        }
        Some(frame)
    }
}
