//! Rows that no delivered window holds, on their way to the lane that keeps them.

use arrow_array::RecordBatch;
use bytes::Bytes;
use forebay_core::{Batch, Fault, LateRow, Timestamp};

use crate::JsonWriter;

/// They are stored whenever this many have gathered.
const FRAME_BYTES: usize = 1 << 20;

pub(super) const LATE: &str = "the watermark had passed its window";
pub(super) const NO_TIME: &str = "it has no event time";
pub(super) const FUTURE: &str = "its event time is too far in the future";
pub(super) const RESCUED: &str = "a value that the window needs does not fit its inferred column";
pub(super) const UNFINISHED: &str = "this window was set aside while it was open";

pub(super) struct LateRows {
    batch: Batch,
    stored: u64,
    waiting: Vec<LateRow>,
    waiting_bytes: usize,
}

pub(super) fn row_json(writer: &JsonWriter<'_>, row: usize) -> Bytes {
    let mut json = Vec::new();
    writer.write_row(row, &mut json);
    json.into()
}

impl LateRows {
    pub(super) fn new(batch: &Batch) -> Self {
        Self { batch: batch.clone(), stored: 0, waiting: Vec::new(), waiting_bytes: 0 }
    }

    /// `origin` gives a row's sequence number and when it was received.
    pub(super) fn add(
        &mut self,
        rows: &RecordBatch,
        reasons: impl IntoIterator<Item = (usize, impl Into<String>)>,
        origin: impl Fn(usize) -> (u64, Timestamp),
    ) -> Result<(), Fault> {
        let writer = JsonWriter::new(rows)?;
        for (row, reason) in reasons {
            let ((seq, received_at), json) = (origin(row), row_json(&writer, row));
            self.waiting_bytes += size_of::<LateRow>() + json.len();
            self.waiting.push(LateRow { seq, received_at, reason: reason.into(), json });
            if self.waiting_bytes >= FRAME_BYTES {
                self.store()?;
            }
        }
        Ok(())
    }

    pub(super) fn store(&mut self) -> Result<(), Fault> {
        let (before, rows) = (self.stored, std::mem::take(&mut self.waiting));
        (self.stored, self.waiting_bytes) = (before + rows.len() as u64, 0);
        if rows.is_empty() { Ok(()) } else { self.batch.keep_late(before, rows) }
    }
}
