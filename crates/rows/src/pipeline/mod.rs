//! A batch's way to its target: the decoder, then each [`Stage`] in turn, a chunk at a time.
//!
//! - When the decoder starts over with a wider schema, so does every stage, and then the target.
//! - A rejected message gives the target no row.

mod rows;
mod schemas;
mod stage;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use arrow_array::{Int32Array, Int64Array, RecordBatch, StringArray};
use arrow_schema::{Schema, SchemaRef};
use forebay_core::{Batch, FIRST_DERIVED_SEQ, Fault, Outcome, SpoolId, blocking};

pub(crate) use self::rows::Presence;
pub use self::rows::Rows;
use self::schemas::BatchSchemas;
pub use self::stage::{Effects, Input, Pass, Stage, StageKind};
use crate::decoder::{Decoded, Decoder, Options};
use crate::envelope::ORIGIN_NAMES;
use crate::keyed::Keyer;
use crate::types::{Field, Type};
use crate::{RowSpec, TableSchema};

#[expect(clippy::large_enum_variant, reason = "there is one for each chunk")]
pub enum Step {
    /// The schema of the rows that follow. If it comes again, forget all rows so far.
    Start(SchemaRef),
    Rows(Rows),
    Done(Outcome),
}

/// After a fault, drop it, and read the batch again with a new one.
pub struct Pipeline {
    /// Made by the first step, once its options are known.
    decoding: Option<(Decoder, BatchSchemas)>,
    options: Options,
    stages: Vec<Arc<dyn Stage>>,
    spec: RowSpec,
    batch: Batch,
    /// The schema of the target, if it keeps one.
    table: Option<TableSchema>,
    with_origin: bool,
    /// An error waits for the end of the batch, since a later message may bring a missing column.
    reading: Option<Result<Reading, Fault>>,
    /// The schema of the last [`Step::Start`], and the count of the rows of this reading.
    announced: Option<SchemaRef>,
    row_count: u64,
    ready: VecDeque<Step>,
}

/// One reading of the batch.
struct Reading {
    /// Those that have not finished.
    passes: VecDeque<Box<dyn Pass>>,
    keyer: Option<Keyer>,
    effects: Effects,
}

impl Pipeline {
    pub(crate) fn new(spec: &RowSpec, stages: Vec<Arc<dyn Stage>>, batch: &Batch) -> Self {
        let is_reshaped = stages.iter().any(|stage| stage.kind() != StageKind::Filter);
        let holds = stages.iter().flat_map(|stage| stage.holds(batch)).collect();
        Self {
            decoding: None,
            options: Options { is_reshaped, holds, ..Options::default() },
            stages,
            spec: spec.clone(),
            batch: batch.clone(),
            table: None,
            with_origin: false,
            reading: None,
            announced: None,
            row_count: 0,
            ready: VecDeque::new(),
        }
    }

    /// For a target that owns its schema. The rows then have its names and types, except where
    /// [`table`](Self::table) says that it must change.
    #[must_use]
    pub fn for_table(self, table: TableSchema) -> Self {
        Self { table: Some(table), ..self }
    }

    /// Says whether the table has had no batch of this lane. The key and sources that the lane
    /// remembers are then those of one that was dropped.
    #[must_use]
    pub fn first_in_table(mut self, is_first: bool) -> Self {
        self.options.is_first_in_table = is_first;
        self
    }

    /// The schema that the target needs for the rows so far. Its types are final at
    /// [`Step::Start`], and the rest at [`Step::Done`].
    ///
    /// # Panics
    /// Before the first step, and without [`for_table`](Self::for_table).
    pub fn table(&self) -> &TableSchema {
        self.decoding.as_ref().and_then(|it| it.1.table()).expect("a table was given")
    }

    /// Ends every row with `_spool`, `_seq` and `_row`.
    #[must_use]
    pub fn with_origin(self) -> Self {
        Self { with_origin: true, ..self }
    }

    /// Never starts over once it has given rows. An inferred schema then costs a reading of its
    /// own, unless an aggregation holds the rows back anyway.
    #[must_use]
    pub fn settled(mut self) -> Self {
        self.options.settles_first =
            self.stages.iter().all(|it| it.kind() != StageKind::Aggregation);
        self
    }

    /// Once an inferred schema has columns, they keep their types, and new fields are rescued.
    #[must_use]
    pub fn pinned(mut self) -> Self {
        self.options.is_pinned = true;
        self
    }

    /// For rows that leave as messages, which cannot be taken back and keep no types.
    #[must_use]
    pub fn for_messages(mut self) -> Self {
        self.options.for_messages = true;
        self.settled()
    }

    /// The next step. A batch with no rows gives only [`Step::Done`].
    #[allow(clippy::should_implement_trait)]
    pub async fn next(&mut self) -> Result<Step, Fault> {
        loop {
            if let Some(step) = self.ready.pop_front() {
                return Ok(step);
            }
            let (decoder, _) = match &mut self.decoding {
                Some(decoding) => decoding,
                None => {
                    let (spec, batch, options) = (&self.spec, &self.batch, self.options.clone());
                    let schemas = BatchSchemas::open(spec, batch, self.table.take(), &options)?;
                    let decoder = Decoder::new(spec, batch, schemas.decoder_schema(), options);
                    self.decoding.insert((decoder, schemas))
                }
            };
            let decoded = decoder.next().await?;
            if self.stages.is_empty() {
                self.take(decoded)?;
            } else {
                blocking(|| self.take(decoded))?;
            }
        }
    }

    fn take(&mut self, decoded: Decoded) -> Result<(), Fault> {
        let (rows, fields) = match decoded {
            Decoded::Rows(rows, fields) => (*rows, fields),
            Decoded::Done(outcome) => return self.finish(outcome),
        };
        if fields.is_some() {
            (self.reading, self.row_count) = (None, 0);
            self.reading = Some(self.begin(fields));
        }
        if let Some(Ok(reading)) = &mut self.reading
            && let Some(rows) = reading.process(rows)?
        {
            self.give(rows)?;
        }
        Ok(())
    }

    fn begin(&self, mut fields: Option<Vec<Field>>) -> Result<Reading, Fault> {
        let batch = &self.batch;
        let unusable = |error| {
            Fault::halt(format!(
                "{error}. These columns are inferred from the messages so far; a `schema` can \
                 declare them"
            ))
        };
        let mut reading =
            Reading { passes: VecDeque::new(), keyer: None, effects: Effects::new(batch) };
        for stage in &self.stages {
            let output =
                fields.as_ref().map(|it| stage.output(it)).transpose().map_err(unusable)?;
            let input = Input { batch, fields: fields.as_deref() };
            let pass = stage.clone().begin(&input, &mut reading.effects)?;
            reading.passes.push_back(pass);
            fields = output;
        }
        reading.keyer = Keyer::new(&self.spec.decoding, &fields.unwrap_or_default(), batch);
        Ok(reading)
    }

    fn finish(&mut self, decoded: Outcome) -> Result<(), Fault> {
        let reading = self.reading.take();
        let mut reading = reading.unwrap_or_else(|| self.begin(self.spec.known_fields()))?;
        while let Some(pass) = reading.passes.pop_front() {
            for derived in pass.finish(&mut reading.effects)? {
                if let Some(rows) = reading.process(derived)? {
                    self.give(rows)?;
                }
            }
        }
        if self.row_count == 0
            && let Some(schema) = self.announced.take()
        {
            // The target still has the rows of an earlier reading.
            self.ready.push_back(Step::Start(schema));
        }
        let outcome = reading.effects.into_outcome(decoded)?;
        let (decoder, schemas) = self.decoding.as_mut().expect("the first step made them");
        let state = schemas.close(decoder, &self.batch, self.row_count > 0);
        self.ready.push_back(Step::Done(Outcome { rows: self.row_count, state, ..outcome }));
        Ok(())
    }

    fn give(&mut self, mut rows: Rows) -> Result<(), Fault> {
        let (decoder, schemas) = self.decoding.as_mut().expect("the first step made them");
        if self.row_count == 0 {
            schemas.start(decoder, rows.batch.schema_ref())?;
        }
        rows.batch = schemas.conform(rows.batch)?;
        if self.with_origin {
            rows.batch = with_origin(&rows, self.batch.mark().spool);
        }
        if self.row_count == 0 {
            self.announced = Some(rows.batch.schema());
            self.ready.push_back(Step::Start(rows.batch.schema()));
        }
        self.row_count += rows.seqs.len() as u64;
        self.ready.push_back(Step::Rows(rows));
        Ok(())
    }
}

impl Reading {
    /// Takes a chunk through the passes that are left, and gives what reaches the target.
    fn process(&mut self, mut rows: Rows) -> Result<Option<Rows>, Fault> {
        let effects = &mut self.effects;
        for pass in &mut self.passes {
            let rejected_before = effects.rejections.len();
            let output = pass.process(rows, effects)?;
            let Some(output) = output.and_then(|it| admit(it, effects, rejected_before)) else {
                return Ok(None);
            };
            rows = output;
        }
        let rejected_before = effects.rejections.len();
        if let Some(keyer) = &self.keyer {
            keyer.apply(&mut rows, effects);
        }
        Ok(admit(rows, effects, rejected_before))
    }
}

/// The rows that the next stage or the target may have. `rejected_before` is the count of
/// rejections when these rows were last looked at.
fn admit(rows: Rows, effects: &Effects, rejected_before: usize) -> Option<Rows> {
    if effects.rejections.len() == rejected_before {
        return Some(rows);
    }
    rows.filter(|rows, row| !effects.rejections.contains_key(&rows.seqs[row]))
}

/// A derived row's `_seq` is its own number.
fn with_origin(rows: &Rows, spool: SpoolId) -> RecordBatch {
    let (schema, mut columns, count) = rows.batch.clone().into_parts();
    let seqs = rows.seqs.iter().map(|seq| (seq % FIRST_DERIVED_SEQ) as i64);
    columns.push(Arc::new(StringArray::new_repeated(spool.to_string(), count)));
    columns.push(Arc::new(Int64Array::from_iter_values(seqs)));
    columns.push(Arc::new(Int32Array::from_iter_values(rows.indexes.iter().map(|it| *it as i32))));
    let mut fields = schema.fields().to_vec();
    for (name, kind) in ORIGIN_NAMES.into_iter().zip([Type::String, Type::BigInt, Type::Int]) {
        fields.push(Field::new(name, kind).required().to_arrow().into());
    }
    RecordBatch::try_new(Schema::new(fields).into(), columns).expect("columns match their schema")
}
