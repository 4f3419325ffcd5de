//! Reads and decrypts a batch's next frame on another thread, while this one is decoded.

use std::sync::mpsc::{Receiver, sync_channel};

use forebay_spool::SpoolError;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::feed::SpooledRecords;
use crate::{Record, blocking};

/// Frames of fewer are small, and not worth a change of threads, or hold large messages.
const WORTHWHILE_RECORDS: usize = 256;

type Item = Option<Result<Vec<Record>, SpoolError>>;

pub(super) struct ReadAhead {
    /// After the last frame that was given. It reads the next itself if the other thread never does.
    records: SpooledRecords,
    reading: Option<Receiver<(SpooledRecords, Item)>>,
}

impl ReadAhead {
    pub(super) fn new(records: SpooledRecords) -> Self {
        Self { records, reading: None }
    }
}

impl Iterator for ReadAhead {
    type Item = Result<Vec<Record>, SpoolError>;

    fn next(&mut self) -> Item {
        let read = self
            .reading
            .take()
            .and_then(|it| it.try_recv().or_else(|_| blocking(|| it.recv())).ok());
        let item = match read {
            Some((records, item)) => {
                self.records = records;
                item
            }
            None => self.records.next(),
        };
        // A runtime with one thread stays on it, which keeps the simulator deterministic.
        let runtime = Handle::try_current()
            .ok()
            .filter(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread);
        let is_worthwhile = matches!(&item, Some(Ok(it)) if it.len() >= WORTHWHILE_RECORDS);
        if let Some(runtime) = runtime.filter(|_| is_worthwhile && !self.records.is_empty()) {
            let ((done, reading), mut ahead) = (sync_channel(1), self.records.clone());
            self.reading = Some(reading);
            runtime.spawn_blocking(move || {
                let item = ahead.next();
                let _ = done.send((ahead, item));
            });
        }
        item
    }
}
