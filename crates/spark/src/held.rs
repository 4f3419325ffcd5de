//! The rows that a lane holds: a log with an entry a row, and one document that says where it ends.
//!
//! - A batch is committed when the document names it. Frames past that end are never read, and the
//!   next batch takes them back.
//! - A row's number and content never change, and it is kept until Spark commits it.
//! - What is in memory changes only after the document is durable.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow_array::RecordBatch;
use forebay_core::document::Version;
use forebay_core::{Fault, LaneContext, Mark, Notices, SpoolId, Timestamp, blocking};
use forebay_rows::types::Field;
use forebay_spool::{Appender, FrameBuffer, Log, LogOptions, SpoolError, Vault};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::frame;

/// Version 1 has no `withheld_from` and no `uneven`.
const VERSION: Version<2> = Version(2);

/// A place between two rows. It stands in Spark's checkpoints, so it is a stored format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// How many rows come before it.
    pub(crate) row: u64,
    /// When the row before it was stored, in microseconds. A data folder that was restored from an
    /// older copy gives the same numbers to other rows, and this tells them apart.
    pub(crate) stamp: i64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) spool: SpoolId,
    pub(crate) mark: Option<Mark>,
    pub(crate) columns: Vec<Field>,
    pub(crate) end: Position,
    /// How many messages have given rows.
    pub(crate) messages: u64,
    /// The one checkpoint that is served.
    pub(crate) checkpoint: Option<String>,
    /// Spark's output has the rows before this, which are those of `finished_messages`.
    pub(crate) finished: Position,
    pub(crate) finished_messages: u64,
    /// Spark will never ask for a row before this.
    pub(crate) committed: Position,
    /// Spark's watermark follows the newest row, so the rows from here on are kept from it until
    /// the partitions that are behind have caught up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) withheld_from: Option<Position>,
    /// Rows among which some partitions are ahead of others. No micro-batch may end inside them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) uneven: Option<Range<u64>>,
}

/// How well a batch's rows are ordered by event time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// A micro-batch may end after any message.
    Even,
    /// A micro-batch may end only after the batch's last message.
    Uneven,
    /// Older rows are still to come.
    Incomplete,
}

impl State {
    /// The end of the rows that Spark may have by now.
    pub(crate) fn offered_end(&self) -> Position {
        self.withheld_from.unwrap_or(self.end)
    }

    /// The first row from `row` on before which a micro-batch may end.
    pub(crate) fn next_cut(&self, row: u64) -> u64 {
        self.uneven.as_ref().filter(|it| it.start < row).map_or(row, |it| it.end.max(row))
    }

    /// Takes note of a batch that follows `self.end`, and ends at `end_row`.
    fn note_order(&mut self, order: Order, end_row: u64) {
        self.uneven.take_if(|uneven| uneven.end <= self.finished.row);
        let start = self.offered_end();
        if order == Order::Incomplete {
            self.withheld_from = Some(start);
        } else if self.withheld_from.take().is_some() || order == Order::Uneven {
            self.uneven = Some(self.uneven.as_ref().map_or(start.row, |it| it.start)..end_row);
        }
    }
}

pub(crate) struct HeldRows {
    /// `SPOOL-LANE`, by which a checkpoint knows this node whatever its URL.
    pub(crate) node: String,
    pub(crate) log: Log,
    pub(crate) max_bytes: u64,
    /// Where Spark's next micro-batch starts.
    pub(crate) asked_from: AtomicU64,
    /// Notified when Spark's position changes or a batch is committed.
    pub(crate) moved: Notify,
    pub(crate) notices: Notices,
    vault: Vault,
    document: String,
    /// `None` once the lane has stopped, and another process may own the folder.
    state: Mutex<Option<State>>,
    finished_messages: AtomicU64,
    appender: Mutex<Appender>,
}

pub(crate) fn disk_fault(error: SpoolError) -> Fault {
    match error {
        SpoolError::Io { .. } => Fault::retry(error.to_string()),
        _ => Fault::halt(error.to_string()),
    }
}

impl HeldRows {
    pub(crate) fn open(lane: &LaneContext, max_bytes: u64) -> Result<Self, Fault> {
        let vault = lane.vault.clone().ok_or_else(|| Fault::halt("the lane has no folder"))?;
        Self::recover(vault, lane, max_bytes).map_err(disk_fault)
    }

    fn recover(vault: Vault, lane: &LaneContext, max_bytes: u64) -> Result<Self, SpoolError> {
        let document = lane.held_document();
        let (log, tail) = Log::open(&vault, &lane.held_log())?;
        let mut state = match VERSION.load(&vault, &document)? {
            Some(state) => state,
            None if log.end_seq() == 0 => State::default(),
            None => return Err(SpoolError::damaged(&vault.path(&document), 0, "it is missing")),
        };
        tail.check(&log, state.end.row)?;
        if state.spool != lane.spool {
            // After a fork the rows stay, for a new checkpoint.
            state = State { spool: lane.spool, mark: None, checkpoint: None, ..state };
        }
        let segment_bytes = (max_bytes / 8).clamp(1 << 10, 16 << 20);
        let options = LogOptions::new(segment_bytes, false);
        Ok(Self {
            node: format!("{}-{}", lane.spool, lane.lane),
            appender: Mutex::new(Appender::recover(&log, &tail, options)?),
            asked_from: state.finished.row.into(),
            finished_messages: state.finished_messages.into(),
            state: Mutex::new(Some(state)),
            moved: Notify::new(),
            notices: lane.notices.clone(),
            log,
            max_bytes,
            vault,
            document,
        })
    }

    pub(crate) fn close(&self) {
        self.state.lock().take();
    }

    fn lock(&self) -> Result<parking_lot::MappedMutexGuard<'_, State>, Fault> {
        MutexGuard::try_map(self.state.lock(), Option::as_mut)
            .map_err(|_| Fault::retry("the consumer is not running"))
    }

    pub(crate) fn state(&self) -> Result<State, Fault> {
        Ok(self.lock()?.clone())
    }

    /// Reads a copy of the count, so that status never waits for the state to be written.
    pub(crate) fn finished_messages(&self) -> u64 {
        self.finished_messages.load(Ordering::Relaxed)
    }

    /// Waits until `holds` is true or fails. It is asked again after each change, and may block.
    pub(crate) async fn until(&self, holds: impl Fn() -> Result<bool, Fault>) -> Result<(), Fault> {
        loop {
            let moved = self.moved.notified();
            if blocking(&holds)? {
                return Ok(());
            }
            moved.await;
        }
    }

    /// Changes the state durably, and frees the rows that Spark has committed.
    pub(crate) fn update<E: From<Fault>>(
        &self,
        change: impl FnOnce(&mut State) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut state = self.lock()?;
        let mut changed = state.clone();
        change(&mut changed)?;
        if changed != *state {
            self.save(&changed)?;
            *state = changed;
            self.finished_messages.store(state.finished_messages, Ordering::Relaxed);
        }
        while self.log.release_oldest(state.committed.row, None).map_err(disk_fault)? {}
        self.moved.notify_waiters();
        Ok(())
    }

    /// Saves the state again, since a failed commit may have reached the disk. Returns its mark.
    pub(crate) fn settle(&self) -> Result<Option<Mark>, Fault> {
        let state = self.lock()?;
        self.save(&state).map(|()| state.mark)
    }

    fn save(&self, state: &State) -> Result<(), Fault> {
        self.vault.write_document(&self.document, &VERSION.encode(state)).map_err(disk_fault)
    }

    /// Spark commits a micro-batch only when it plans the next. So once it has read everything, it
    /// has to be given more whatever the size.
    pub(crate) fn has_room(&self) -> Result<bool, Fault> {
        let offered_end = self.lock()?.offered_end();
        let has_read_all = self.asked_from.load(Ordering::Relaxed) >= offered_end.row;
        Ok(self.log.size_bytes() < self.max_bytes
            || (has_read_all && !self.withholds_too_much()?))
    }

    /// Whether the rows that Spark may not have yet fill the lane by themselves.
    pub(crate) fn withholds_too_much(&self) -> Result<bool, Fault> {
        let state = self.lock()?;
        let withheld_rows = state.end.row - state.offered_end().row;
        let kept_rows = state.end.row.saturating_sub(self.log.start_seq()).max(1);
        let share = withheld_rows as f64 / kept_rows as f64;
        Ok(self.log.size_bytes() as f64 * share >= self.max_bytes as f64)
    }

    /// Takes back whatever was never committed, and starts a batch.
    pub(crate) fn stage(&self) -> Result<Staged, Fault> {
        let State { columns, end, messages, .. } = self.state()?;
        let now_micros = Timestamp::now().as_micros();
        self.appender.lock().truncate(end.row, now_micros).map_err(disk_fault)?;
        Ok(Staged { columns, end, messages })
    }

    pub(crate) fn append(
        &self,
        staged: &mut Staged,
        rows: &RecordBatch,
        starts: &[u32],
    ) -> Result<(), Fault> {
        let mut buffer = FrameBuffer::with_capacity(rows.get_array_memory_size());
        frame::encode(&mut buffer, staged.messages, starts, rows)
            .map_err(|error| Fault::halt(format!("cannot encode these rows as Arrow: {error}")))?;
        let (count, stamp) = (rows.num_rows() as u64, Timestamp::now().as_micros());
        let stored = self.appender.lock().append(buffer, count, stamp).map_err(disk_fault)?;
        staged.end = Position { row: stored.end, stamp };
        staged.messages += starts.len() as u64;
        Ok(())
    }

    pub(crate) fn commit(&self, mark: Mark, staged: Staged, order: Order) -> Result<(), Fault> {
        self.update(|state| {
            state.note_order(order, staged.end.row);
            Staged { columns: state.columns, end: state.end, messages: state.messages } = staged;
            state.mark = Some(mark);
            Ok(())
        })
    }
}

/// What the state becomes if the batch under way is committed.
pub(crate) struct Staged {
    pub(crate) columns: Vec<Field>,
    pub(crate) end: Position,
    pub(crate) messages: u64,
}
