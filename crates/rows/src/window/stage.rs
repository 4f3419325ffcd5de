//! Stands between a decoder and its sink, so that every target gets windows as it gets any rows.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow_array::{RecordBatch, UInt32Array};
use arrow_schema::Schema;
use arrow_select::take::take_record_batch;
use forebay_core::{Batch, FIRST_WINDOW_SEQ, Fault, Outcome, blocking};

use super::LaneWindows;
use super::output::WindowRows;
use super::run::Run;
use crate::decoder::{origin_arrays, origin_fields};
use crate::{Decoder, Rows, Step};

/// What the sink asked of its decoder.
#[derive(Clone, Copy)]
pub(crate) struct Sink {
    pub(crate) with_origin: bool,
    pub(crate) is_table: bool,
}

pub(crate) struct Stage {
    lane: Arc<LaneWindows>,
    batch: Batch,
    sink: Sink,
    run: Option<Run>,
    /// Why the columns so far will not do. A later message may still bring the missing one.
    unusable: Option<Fault>,
    /// Rows that passed the watermark unchanged.
    passed: u64,
    last_steps: VecDeque<Step>,
}

impl Stage {
    pub(crate) fn new(lane: Arc<LaneWindows>, batch: &Batch, sink: Sink) -> Self {
        let (batch, last_steps) = (batch.clone(), VecDeque::new());
        Self { lane, batch, sink, run: None, unusable: None, passed: 0, last_steps }
    }

    /// Whether the sink gets windows in place of the decoder's rows.
    pub(crate) fn replaces_rows(&self) -> bool {
        self.lane.window().is_some()
    }

    pub(crate) fn start_over(&mut self) {
        *self = Self::new(self.lane.clone(), &self.batch, self.sink);
    }

    pub(crate) async fn next(&mut self, decoder: &mut Decoder) -> Result<Step, Fault> {
        loop {
            if let Some(step) = self.last_steps.pop_front() {
                return Ok(step);
            }
            let step = decoder.next_decoded().await?;
            if let Some(step) = blocking(|| self.take(step, decoder))? {
                return Ok(step);
            }
        }
    }

    fn take(&mut self, step: Step, decoder: &Decoder) -> Result<Option<Step>, Fault> {
        let declared = decoder.spec().known_fields();
        let is_inferred = declared.is_none();
        let is_start = matches!(step, Step::Start(_));
        let mut run = match self.run.take().filter(|run| !(is_start && run.has_rows)) {
            Some(run) => run,
            None => Run::begin(&self.lane, &self.batch, declared)?,
        };
        let passing = match step {
            Step::Start(schema) => {
                (self.unusable, self.passed) =
                    (run.expect(&decoder.fields(), is_inferred).err(), 0);
                Some(Step::Start(schema))
            }
            Step::Rows(_) if self.unusable.is_some() => None,
            Step::Rows(rows) => match run.add(&rows)? {
                _ if self.replaces_rows() => None,
                None => Some(rows),
                Some(taken) => only(rows, taken),
            }
            .inspect(|rows| self.passed += rows.seqs.len() as u64)
            .map(Step::Rows),
            Step::Done(outcome) => return self.finish(run, outcome).map(|()| None),
        };
        self.run = Some(run);
        Ok(passing.filter(|_| !self.replaces_rows() && self.unusable.is_none()))
    }

    fn finish(&mut self, run: Run, mut outcome: Outcome) -> Result<(), Fault> {
        self.unusable.take().map_or(Ok(()), Err)?;
        let closed = run.finish(&mut outcome, self.sink.is_table)?;
        let is_left_out = |seq| outcome.rejections.binary_search_by_key(&seq, |it| it.0).is_ok();
        for chunk in closed.iter() {
            let is_given = |row: &u32| {
                !chunk.overflows.contains_key(&(*row as usize))
                    && !is_left_out(chunk.first_seq + u64::from(*row))
            };
            let given = (0..chunk.rows.num_rows() as u32).filter(is_given).collect();
            let Some(rows) = only(self.rows_of(chunk), given) else { continue };
            if self.last_steps.is_empty() {
                self.last_steps.push_back(Step::Start(rows.batch.schema()));
            }
            self.passed += rows.seqs.len() as u64;
            self.last_steps.push_back(Step::Rows(rows));
        }
        outcome.rows = self.passed;
        self.last_steps.push_back(Step::Done(outcome));
        Ok(())
    }

    fn rows_of(&self, chunk: &WindowRows) -> Rows {
        let (mut batch, count) = (chunk.rows.clone(), chunk.rows.num_rows());
        let (seqs, places): (Vec<u64>, _) =
            ((chunk.first_seq..).take(count).collect(), vec![0; count]);
        if self.sink.with_origin {
            let numbers: Vec<u64> = seqs.iter().map(|seq| seq - FIRST_WINDOW_SEQ).collect();
            let (schema, mut columns, _) = batch.into_parts();
            columns.extend(origin_arrays(self.batch.mark().spool, &numbers, &places));
            let origin = origin_fields().map(|field| Arc::new(field.to_arrow()));
            let schema =
                Schema::new(schema.fields().iter().cloned().chain(origin).collect::<Vec<_>>());
            batch =
                RecordBatch::try_new(schema.into(), columns).expect("columns match their schema");
        }
        Rows { batch, seqs, places, records: Vec::new() }
    }
}

/// The rows at these places, if there are any.
fn only(rows: Rows, kept: Vec<u32>) -> Option<Rows> {
    if kept.is_empty() || kept.len() == rows.seqs.len() {
        return (!kept.is_empty()).then_some(rows);
    }
    let (seqs, places) =
        kept.iter().map(|row| *row as usize).map(|it| (rows.seqs[it], rows.places[it])).unzip();
    let batch =
        take_record_batch(&rows.batch, &UInt32Array::from(kept)).expect("these are its rows");
    Some(Rows { batch, seqs, places, records: rows.records })
}
