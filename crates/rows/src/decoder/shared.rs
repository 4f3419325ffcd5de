//! One decoding for the lanes that have the same settings and schema, and are at the same chunk.

use std::sync::Arc;

use arrow_schema::SchemaRef;
use forebay_core::{Batch, Recent};

use super::{Chunk, Decoder, Options};
use crate::columns::Columns;
use crate::payload::Payload;
use crate::sharing::Bodies;
use crate::{RowSpec, TableSchema};

/// Rows that take more than this many times their bodies are not kept for other lanes.
const MOST_GROWTH: usize = 4;

/// A chunk comes with the inferred schema once that has counted it.
pub(super) type SharedChunks = Recent<Start, Arc<(Chunk, Option<TableSchema>)>>;

/// All but the settings that a chunk's rows depend on.
#[derive(PartialEq)]
pub(super) struct Start {
    bodies: Bodies,
    growing: bool,
    schema: SchemaRef,
    inferred: Option<TableSchema>,
}

/// `None` for a lane whose rows depend on more than the bodies.
pub(super) fn join(
    spec: &RowSpec,
    batch: &Batch,
    columns: &Columns,
    options: &Options,
    found: &TableSchema,
) -> Option<SharedChunks> {
    let (commons, decoding) = (batch.commons()?, &spec.decoding);
    if decoding.shaping.is_some() || decoding.reads_whole() || columns.reads_whole() {
        return None;
    }
    let is_closed = options.is_pinned && !found.columns().is_empty();
    Some(commons.join(&format!("{}{options:?}{is_closed}", decoding.reading_settings)))
}

impl Decoder {
    /// [`write`](Self::write), unless another lane has done just that. Each writes its first chunk.
    pub(super) fn take_or_write(&mut self, growing: bool) -> Option<Chunk> {
        let shared = self.shared.as_ref().filter(|_| self.refused.is_empty());
        let Some((shared, schema)) = shared.zip(self.reading.schema.clone()) else {
            return self.write(growing);
        };
        let records = &self.reading.records;
        let start = || Start {
            bodies: Bodies::of(records),
            growing,
            schema: schema.clone(),
            inferred: self.inferred(),
        };
        let vacancy = match shared.look_up(2 * Bodies::size_bytes(records), start) {
            Ok(made) => {
                let (chunk, counted) = &*made;
                self.columns.payload.iter_mut().zip(counted).for_each(|(it, to)| it.follow(to));
                return Some(chunk.clone());
            }
            Err(vacancy) => vacancy,
        };
        let (input_bytes, noted) = (Bodies::size_bytes(records), self.noted_paths());
        let mut chunk = self.write(growing)?;
        // Each lane has to meet a new path itself, for its notices.
        if !chunk.seqs.is_empty() && self.noted_paths() == noted {
            let finished = chunk.finished.insert(self.columns.finish(chunk.seqs.len(), &schema));
            let size_bytes = finished.arrays.iter().map(|it| it.get_buffer_memory_size());
            if size_bytes.sum::<usize>() <= MOST_GROWTH * input_bytes {
                vacancy.fill(|| Arc::new((chunk.clone(), self.inferred())));
            }
        }
        Some(chunk)
    }

    fn inferred(&self) -> Option<TableSchema> {
        self.columns.payload.as_ref().and_then(Payload::inferred).cloned()
    }

    fn noted_paths(&self) -> usize {
        let count = |it: &Payload| it.rescued_paths().len() + it.ignored_paths().len();
        self.columns.payload.as_ref().map_or(0, count)
    }
}
