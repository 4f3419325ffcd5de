//! Reads a batch as Arrow record batches, a chunk at a time, so memory does not grow with it.
//!
//! An inferred schema has to be the same for a whole batch, yet nearly every batch brings nothing
//! new. So rows are written under the known schema, in one pass. Something new in the first chunk
//! is learnt from that chunk alone. Something new later is learnt from all the rest of the batch,
//! and the pipeline is told to start over, once. Either way the schema, and each message's fate, are
//! those that batches of one message would have given.

mod ahead;
mod shared;

use std::collections::BTreeMap;

use arrow_array::{Array, RecordBatch};
use arrow_schema::SchemaRef;
use forebay_core::{Batch, Chunks, Fault, Outcome, Record, Rejection};

use self::ahead::Ahead;
use self::shared::SharedChunks;
use crate::Rows;
use crate::advice::Findings;
use crate::columns::Columns;
use crate::envelope::reserved_names;
use crate::infer::{Hold, Learner, Role, Seen, Shape, Terms};
use crate::keyed::{BrokerPosition, Draft, Lineage, broker_position};
use crate::limits::CHUNK_BYTES;
use crate::payload::{Finished, Payload};
use crate::reader::Stop;
use crate::schema::TableSchema;
use crate::shaping::{ShapedRows, Shaper, Verdict};
use crate::spec::RowSpec;
use crate::types::{Field, schema_of};

/// The methods of [`Pipeline`](crate::Pipeline) set and explain these.
#[derive(Debug, Clone, Default)]
pub(crate) struct Options {
    pub(crate) settles_first: bool,
    pub(crate) is_pinned: bool,
    /// Whether the rows leave as messages.
    pub(crate) for_messages: bool,
    /// Whether a stage makes other columns of these.
    pub(crate) is_reshaped: bool,
    pub(crate) is_first_in_table: bool,
    /// The columns that stages hold.
    pub(crate) holds: Vec<(String, Hold)>,
}

pub(crate) enum Decoded {
    /// The first rows of a reading come with their columns, and replace all rows before them.
    Rows(Box<Rows>, Option<Vec<Field>>),
    Done(Outcome),
}

pub(crate) struct Decoder {
    spec: RowSpec,
    batch: Batch,
    options: Options,
    /// The schema as the batch found it.
    found: TableSchema,
    shaper: Option<Shaper>,
    columns: Columns,
    /// Whether the schema covers the whole batch.
    is_settled: bool,
    /// The messages that were rejected while the schema was learnt.
    refused: BTreeMap<u64, Rejection>,
    reading: Reading,
    shared: Option<SharedChunks>,
}

/// One reading of the batch.
#[derive(Default)]
struct Reading {
    /// `None` until the first is read.
    chunks: Option<Chunks>,
    /// Read, and not yet made rows.
    records: Vec<Record>,
    /// For a keyed target, where the broker had each of the last chunk's records.
    positions: Vec<Option<BrokerPosition>>,
    /// The chunks that follow the records.
    ahead: Ahead,
    /// Whether the schema covers the records.
    is_learnt: bool,
    /// Set once rows have been given.
    schema: Option<SchemaRef>,
    /// For each declared column, how many values it has had, and whether it has had a null.
    filled: Vec<(u64, bool)>,
    outcome: Outcome,
}

/// A chunk as it was read.
struct Input {
    records: Vec<Record>,
    positions: Vec<Option<BrokerPosition>>,
}

/// What the leading records of a reading gave.
#[derive(Clone, Default)]
struct Chunk {
    records: usize,
    seqs: Vec<u64>,
    indexes: Vec<u32>,
    drafts: Vec<Draft>,
    rescued: usize,
    no_rows: u64,
    filtered: u64,
    rejections: Vec<(u64, Rejection)>,
    /// `None` while the rows are still in the columns.
    finished: Option<Finished>,
}

impl Decoder {
    pub(crate) fn new(spec: &RowSpec, batch: &Batch, found: TableSchema, options: Options) -> Self {
        let decoding = &spec.decoding;
        let learner = decoding.payload.as_ref().filter(|_| spec.is_inferred()).map(|payload| {
            let terms = Terms {
                holds: options.holds.clone(),
                reserved: reserved_names(&decoding.parts, decoding.reads_types),
                typed: spec.typed_columns().collect(),
                keeps_nulls: options.for_messages && !options.is_reshaped,
                is_closed: options.is_pinned && !found.columns().is_empty(),
                is_typed: spec.has_types(),
            };
            let mut schema = found.clone();
            // A value around the row that is selected by name goes on in the column that it had.
            let is_named = |name: &str| decoding.shaping.as_ref().is_some_and(|it| it.names(name));
            schema.unbind(|it| it.role == Role::Outer && is_named(&it.name));
            Learner::new(schema, payload.rules.syntax, terms)
        });
        let key_follows = !(options.is_pinned || options.is_reshaped);
        let columns = Columns::new(decoding, &found, learner, key_follows);
        let (spec, batch, is_settled) = (spec.clone(), batch.clone(), !columns.may_change());
        let (refused, reading) = Default::default();
        let shaper =
            Shaper::of(&spec, &batch).map(|it| it.for_table(&found, options.is_first_in_table));
        let shared = shared::join(&spec, &batch, &columns, &options, &found);
        Self { spec, batch, options, found, shaper, columns, is_settled, refused, reading, shared }
    }

    pub(crate) async fn next(&mut self) -> Result<Decoded, Fault> {
        loop {
            if self.reading.records.is_empty() {
                self.write_ahead().await?;
                if !self.read_more().await? {
                    return Ok(Decoded::Done(self.outcome()));
                }
            }
            if self.options.settles_first && !self.is_settled && self.spec.is_inferred() {
                self.settle().await?;
                continue;
            }
            let growing = !(self.is_settled || self.reading.is_learnt);
            let mut chunk = self.batch.decoding().run(|| self.take_or_write(growing));
            // Under `settles_first` only the key's type is left to change, which is not worth a
            // reading of its own.
            if chunk.is_none() && (self.reading.schema.is_none() || self.options.settles_first) {
                chunk = self.batch.decoding().run(|| {
                    self.learn();
                    while !self.end_learning() {
                        self.learn();
                    }
                    self.write(false)
                });
            }
            let Some(chunk) = chunk else {
                self.settle().await?;
                continue;
            };
            if let Some(rows) = self.hand_over(chunk) {
                return Ok(rows);
            }
        }
    }

    async fn read_more(&mut self) -> Result<bool, Fault> {
        let read = match self.reading.ahead.next(&mut self.columns) {
            None => self.read_chunk(None).await?,
            read => read,
        };
        let Some(Input { records, positions }) = read else { return Ok(false) };
        let reading = &mut self.reading;
        (reading.records, reading.positions, reading.is_learnt) = (records, positions, false);
        Ok(true)
    }

    /// Reads the batch's next chunk for its own columns, or for a `twin` of them.
    async fn read_chunk(&mut self, twin: Option<&mut Columns>) -> Result<Option<Input>, Fault> {
        let (decoding, batch) = (&self.spec.decoding, &self.batch);
        let sees_headers =
            decoding.reads_whole() || self.shaper.as_ref().is_some_and(Shaper::reads_whole);
        let chunks = self.reading.chunks.get_or_insert_with(|| {
            decoding.opened(match self.options.for_messages || self.columns.reads_whole() {
                _ if sees_headers => batch.read_with_all_headers(),
                true => batch.read(),
                false => batch.read_bodies(),
            })
        });
        let read = match &mut self.shaper {
            Some(shaper) => shaper.next_chunk(chunks).await?,
            None => chunks.next().transpose()?,
        };
        let Some(mut records) = read else { return Ok(None) };
        let mut positions = Vec::new();
        if decoding.keying.is_some() {
            positions.extend(records.iter().map(|it| broker_position(it, &decoding.source)));
        }
        if let Some(shaper) = &mut self.shaper {
            shaper.shape(&mut records);
            positions.truncate(records.len());
            chunks.restore(&mut records);
        } else if let Some(payload) = &mut twin.unwrap_or(&mut self.columns).payload {
            payload.parser.prepare(&mut records, decoding.reads_keys(), batch.notices()).await?;
        }
        if sees_headers || self.shaper.is_some() {
            records.iter_mut().for_each(|record| batch.choose_headers(&mut record.message));
        }
        Ok(Some(Input { records, positions }))
    }

    /// Learns from the rest of the batch, and goes back to its start. The messages before
    /// had nothing new.
    async fn settle(&mut self) -> Result<(), Fault> {
        loop {
            self.batch.decoding().run(|| self.learn());
            if !self.read_more().await? {
                break;
            }
        }
        self.refused.extend(std::mem::take(&mut self.reading).outcome.rejections);
        self.is_settled = self.end_learning();
        self.reading.is_learnt = false;
        Ok(())
    }

    /// Writes the records only to see what they need, and keeps no row.
    fn learn(&mut self) {
        self.reading.ahead.forget_rows();
        let (columns, mut size_bytes) = (&mut self.columns, 0);
        let discard = |columns: &mut Columns| {
            columns.count();
            columns.clear();
            0
        };
        for (record, verdict) in verdicts(&self.reading.records, self.shaper.as_ref()) {
            let Ok(shaped) = verdict else { continue };
            let mut written = columns.write(record, shaped, true);
            // The rows before may have established the column that this one would change.
            if size_bytes > 0 && matches!(written, Err(Stop::Full | Stop::Novelty)) {
                size_bytes = discard(columns);
                written = columns.write(record, shaped, true);
            }
            match written {
                Ok(written) if size_bytes < CHUNK_BYTES => size_bytes += written.size_bytes.max(1),
                Ok(_) => size_bytes = discard(columns),
                Err(Stop::Reject(rejection)) => _ = self.refused.insert(record.seq, *rejection),
                Err(_) => columns.learn(record, shaped),
            }
        }
        discard(columns);
    }

    /// Says whether the schema covers all that was learnt from.
    fn end_learning(&mut self) -> bool {
        let is_covered = self.columns.payload.as_mut().is_none_or(Payload::end_learning);
        self.reading.is_learnt = true;
        if let Some(schema) = &mut self.reading.schema {
            *schema = schema_of(&self.columns.fields());
        }
        is_covered
    }

    /// Writes the leading records into the columns, or none of them if the schema should grow.
    fn write(&mut self, growing: bool) -> Option<Chunk> {
        let (mut chunk, mut size_bytes) = (Chunk::default(), 0);
        let has_refused = !self.refused.is_empty();
        let mut ahead = self.reading.ahead.give_rows(&mut self.columns).into_iter();
        for (record, verdict) in verdicts(&self.reading.records, self.shaper.as_ref()) {
            let written =
                match (has_refused.then(|| self.refused.remove(&record.seq)).flatten(), verdict) {
                    (Some(rejection), _) => Err(rejection.into()),
                    (None, Ok(shaped)) => match ahead.next() {
                        Some(written) => Ok(written),
                        None => self.columns.write(record, shaped, growing),
                    },
                    (None, Err(Some(rejection))) => Err(rejection.clone().into()),
                    (None, Err(None)) => {
                        (chunk.records, chunk.filtered) = (chunk.records + 1, chunk.filtered + 1);
                        continue;
                    }
                };
            match written {
                Ok(written) => {
                    chunk.seqs.extend(std::iter::repeat_n(record.seq, written.rows));
                    chunk.indexes.extend(0..written.rows as u32);
                    if self.spec.decoding.keying.is_some() {
                        let draft = self.draft(record, self.reading.records.len() - chunk.records);
                        match verdict.ok().flatten().and_then(ShapedRows::changes) {
                            Some((ops, facts)) => {
                                chunk.drafts.extend(ops.map(|it| draft.with(it, facts)))
                            }
                            None => chunk.drafts.extend(std::iter::repeat_n(draft, written.rows)),
                        }
                    }
                    chunk.rescued += written.rescued;
                    chunk.no_rows += u64::from(written.rows == 0);
                    size_bytes += written.size_bytes;
                }
                Err(Stop::Reject(rejection)) => chunk.rejections.push((record.seq, *rejection)),
                Err(Stop::Full) => break,
                Err(_) => {
                    self.columns.clear();
                    return None;
                }
            }
            chunk.records += 1;
            if size_bytes >= CHUNK_BYTES {
                break;
            }
        }
        if growing && self.columns.count() {
            self.reading.ahead.forget_rows();
        }
        Some(chunk)
    }

    /// Of the message that is this many from the end of the records; 1 is the last.
    fn draft(&self, record: &Record, from_end: usize) -> Draft {
        let mut draft = Draft::upsert(self.batch.mark().spool, record.seq, record.received_at);
        draft.version.broker = self.reading.positions[self.reading.positions.len() - from_end];
        draft
    }

    fn hand_over(&mut self, chunk: Chunk) -> Option<Decoded> {
        let Chunk { records, seqs, indexes, drafts, rescued, no_rows, filtered, .. } = chunk;
        let rest = self.reading.records.split_off(records);
        let records = std::mem::replace(&mut self.reading.records, rest);
        let (outcome, filled) = (&mut self.reading.outcome, &mut self.reading.filled);
        outcome.rejections.extend(chunk.rejections);
        outcome.rows += seqs.len() as u64;
        outcome.rescued += rescued as u64;
        outcome.no_rows += no_rows;
        outcome.filtered += filtered;
        if seqs.is_empty() {
            return None;
        }
        let (schema, fields) = match &self.reading.schema {
            Some(schema) => (schema.clone(), None),
            None => {
                let fields = self.columns.fields();
                (self.reading.schema.insert(schema_of(&fields)).clone(), Some(fields))
            }
        };
        let finished = chunk.finished.unwrap_or_else(|| self.columns.finish(seqs.len(), &schema));
        filled.resize(self.spec.declared_schema().map_or(0, |it| it.columns.len()), (0, false));
        for (place, (array, (values, has_null))) in finished.arrays.iter().zip(filled).enumerate() {
            *values += (array.len() - array.null_count()) as u64;
            *has_null |= finished.presence.explicit_nulls.contains_key(&place);
        }
        let batch =
            RecordBatch::try_new(schema, finished.arrays).expect("columns match their schema");
        let presence = (!self.options.is_reshaped).then_some(finished.presence);
        let drafts = self.spec.decoding.keying.is_some().then_some(drafts);
        let rows = Rows { batch, seqs, indexes, drafts, changes: None, records, presence };
        Some(Decoded::Rows(Box::new(rows), fields))
    }

    pub(crate) fn lineage(&self) -> Option<&Lineage> {
        self.shaper.as_ref()?.lineage()
    }

    /// The schema that the rows so far need.
    pub(crate) fn schema(&self) -> TableSchema {
        if self.reading.outcome.rows == 0 {
            return self.found.clone();
        }
        let inferred = self.columns.payload.as_ref().and_then(Payload::inferred);
        let mut schema = inferred.unwrap_or(&self.found).clone();
        let declared = self.spec.declared_shapes().zip(&self.reading.filled);
        let declared = declared.map(|(shape, it)| Shape { seen: Seen::values(it.0), ..shape });
        let given: Vec<Shape> = declared.chain(self.columns.part_shapes()).collect();
        let types = given.iter().map(|it| Shape { seen: Seen::default(), ..it.clone() });
        // A table's conflicts were looked for before the batch began.
        schema.join(&types.collect(), false);
        schema.recall_counts(given);
        schema
    }

    fn outcome(&self) -> Outcome {
        let outcome = self.reading.outcome.clone();
        self.shaper.iter().for_each(|shaper| shaper.advise(&self.found, &outcome));
        let is_advised = self.shaper.is_some() && !self.spec.is_inferred();
        if let Some(payload) = self.columns.payload.as_ref().filter(|_| !is_advised) {
            let (found, filled) = (&self.found, &self.reading.filled[..]);
            let findings = Findings { spec: &self.spec, payload, found, filled, outcome: &outcome };
            self.spec.decoding.advice.give(self.batch.notices(), &findings);
        }
        outcome
    }
}

/// Each record with the rows that shaping has left it, or else its rejection unless it is filtered.
fn verdicts<'a>(
    records: &'a [Record],
    shaper: Option<&'a Shaper>,
) -> impl Iterator<Item = (&'a Record, Result<Option<ShapedRows<'a>>, Option<&'a Rejection>>)> {
    records.iter().enumerate().map(move |(place, record)| {
        let verdict = match shaper.map(|it| it.verdict(records.len() - place)) {
            None => Ok(None),
            Some(Verdict::Rows(rows)) => Ok(Some(rows)),
            Some(Verdict::Filtered) => Err(None),
            Some(Verdict::Rejected(rejection)) => Err(Some(rejection)),
        };
        (record, verdict)
    })
}
