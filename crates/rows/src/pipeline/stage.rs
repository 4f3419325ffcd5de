//! What a step between the decoder and the target implements.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use forebay_core::settings::SettingError;
use forebay_core::{
    Batch, DerivedRows, Fault, Outcome, Rejection, SetAsideRow, StageUpdate, Timestamp,
};

use super::Rows;
use crate::types::Field;
use crate::{Hold, JsonWriter};

/// Set-aside rows are stored whenever this many bytes of them have gathered.
const SET_ASIDE_FRAME_BYTES: usize = 1 << 20;

/// One step of a lane's pipeline, as its config describes it.
///
/// A batch may be read several times, and each reading is a new [`Pass`]. The same state, messages
/// and [`Batch::planned_at`] must give the same rows and effects in the same order.
pub trait Stage: Send + Sync {
    fn kind(&self) -> StageKind;

    /// The columns that it makes of rows with these columns, or why it cannot take them.
    fn output(&self, input: &[Field]) -> Result<Vec<Field>, SettingError>;

    /// The names of its columns, if they are the same for any input.
    fn column_names(&self) -> Option<Vec<&str>> {
        None
    }

    /// The inferred columns that must not follow the data freely in this batch.
    fn holds(&self, _batch: &Batch) -> Vec<(String, Hold)> {
        Vec::new()
    }

    /// Starts a reading. [`output`](Self::output) has accepted the input's columns.
    fn begin(
        self: Arc<Self>,
        input: &Input<'_>,
        effects: &mut Effects,
    ) -> Result<Box<dyn Pass>, Fault>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StageKind {
    /// It gives rows as they come, with the columns that they had.
    Filter,
    /// It gives rows as they come, with other columns.
    Projection,
    /// It gives only derived rows, at the end of a batch. A pipeline has at most one.
    Aggregation,
}

/// What a stage is about to be given.
pub struct Input<'a> {
    pub batch: &'a Batch,
    /// `None` if the columns are inferred and the batch has no rows.
    pub fields: Option<&'a [Field]>,
}

/// One stage's work on one reading of a batch. Dropping it must leave no trace.
pub trait Pass: Send {
    /// Takes a chunk, and gives the rows that go on now.
    fn process(&mut self, rows: Rows, effects: &mut Effects) -> Result<Option<Rows>, Fault>;

    /// Called after the last chunk, also if there was none. Gives the rows that it derived.
    fn finish(self: Box<Self>, _effects: &mut Effects) -> Result<Vec<Rows>, Fault> {
        Ok(Vec::new())
    }
}

/// What stages do besides giving rows. None of it counts until the batch is committed.
pub struct Effects {
    batch: Batch,
    outcome: Outcome,
    pub(super) rejections: BTreeMap<u64, Rejection>,
    /// How many set-aside rows the lane has been given, and those that it has not yet.
    stored: u64,
    unstored: Vec<SetAsideRow>,
    unstored_bytes: usize,
}

impl Effects {
    pub(super) fn new(batch: &Batch) -> Self {
        let (outcome, rejections, unstored) = Default::default();
        Self { batch: batch.clone(), outcome, rejections, stored: 0, unstored, unstored_bytes: 0 }
    }

    /// Makes a dead letter of a message in the chunk at hand. None of its rows goes further, but
    /// the stages before this one have seen them.
    pub fn reject(&mut self, seq: u64, rejection: Rejection) {
        self.rejections.entry(seq).or_insert(rejection);
    }

    /// Replaces what [`Batch::stage_state`] gives for this name.
    pub fn save(&mut self, name: &'static str, update: StageUpdate) {
        self.outcome.stages.insert(name, update);
    }

    /// Asks for a batch at this time, even if it would be empty.
    pub fn wake_at(&mut self, time: Timestamp) {
        self.outcome.wake_at = Some(self.outcome.wake_at.map_or(time, |other| other.min(time)));
    }

    /// Says where the lane finds a derived row that is rejected further on.
    pub fn derive(&mut self, rows: Arc<dyn DerivedRows>) {
        self.outcome.derived_rows = Some(rows);
    }

    /// Keeps rows for an operator, each with its reason. `origin` gives a row's sequence number and
    /// when it was received.
    pub fn set_aside(
        &mut self,
        rows: &RecordBatch,
        reasons: impl IntoIterator<Item = (usize, impl Into<String>)>,
        origin: impl Fn(usize) -> (u64, Timestamp),
    ) -> Result<(), Fault> {
        let writer = JsonWriter::new(rows)?;
        for (row, reason) in reasons {
            let ((seq, received_at), mut json) = (origin(row), Vec::new());
            writer.write_row(row, &mut json);
            self.unstored_bytes += size_of::<SetAsideRow>() + json.len();
            self.unstored.push(SetAsideRow {
                seq,
                received_at,
                reason: reason.into(),
                json: json.into(),
            });
            if self.unstored_bytes >= SET_ASIDE_FRAME_BYTES {
                self.store_set_aside()?;
            }
        }
        Ok(())
    }

    fn store_set_aside(&mut self) -> Result<(), Fault> {
        let (before, rows) = (self.stored, std::mem::take(&mut self.unstored));
        (self.stored, self.unstored_bytes) = (before + rows.len() as u64, 0);
        if rows.is_empty() { Ok(()) } else { self.batch.set_aside(before, rows) }
    }

    /// Adds them to what the decoder found.
    pub(super) fn into_outcome(mut self, decoded: Outcome) -> Result<Outcome, Fault> {
        self.store_set_aside()?;
        self.rejections.extend(decoded.rejections);
        let rejections = self.rejections.into_iter().collect();
        let Outcome { rescued, no_rows, filtered, .. } = decoded;
        Ok(Outcome { rejections, rescued, no_rows, filtered, ..self.outcome })
    }
}
