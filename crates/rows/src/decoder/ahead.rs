//! Decodes a batch's next chunks side by side, each into a twin of the decoder's columns.
//!
//! A twin decides nothing. It stops at the first message that is not plainly sound, and its rows
//! count only if the schema's rules are still those that it had. The decoder takes them over in
//! order and writes whatever is left, so the result is the one that it would have had alone.

use std::collections::VecDeque;

use forebay_core::memory::Decoding;
use forebay_core::{Fault, Record, blocking};

use super::{Decoder, Input};
use crate::columns::Columns;
use crate::limits::CHUNK_BYTES;
use crate::payload::Written;
use crate::reader::Stop;

/// No further chunk is read once those in hand have this much.
const AHEAD_BYTES: usize = 6 << 20;

#[derive(Default)]
pub(super) struct Ahead {
    waiting: VecDeque<(Input, Twin)>,
    /// That of the chunk which the decoder is at.
    present: Option<Twin>,
    spare: Vec<Columns>,
    /// Whether the rules have changed since a chunk was last begun. While they do, twins would work
    /// in vain.
    is_changing: bool,
}

struct Twin {
    columns: Columns,
    /// What its chunk's leading messages gave. `None` once the rules have changed.
    written: Option<Vec<Written>>,
}

impl Ahead {
    /// The next chunk, if it has been read. `columns` get what was fetched for it.
    pub(super) fn next(&mut self, columns: &mut Columns) -> Option<Input> {
        (self.present, self.is_changing) = (None, false);
        let (input, mut twin) = self.waiting.pop_front()?;
        if let (Some(own), Some(other)) = (&mut columns.payload, &mut twin.columns.payload) {
            own.parser.take_prepared(&mut other.parser);
        }
        self.present = Some(twin);
        Some(input)
    }

    /// Moves the rows of that chunk's leading messages to `columns`, which must be empty.
    pub(super) fn give_rows(&mut self, columns: &mut Columns) -> Vec<Written> {
        let Some(Twin { columns: mut twin, written: Some(written) }) = self.present.take() else {
            return Vec::new();
        };
        if !written.is_empty() {
            columns.take_rows_of(&mut twin);
        }
        self.spare.push(twin);
        written
    }

    /// For when the rules change.
    pub(super) fn forget_rows(&mut self) {
        self.waiting.iter_mut().for_each(|(_, twin)| twin.written = None);
        (self.present, self.spare, self.is_changing) = (None, Vec::new(), true);
    }
}

impl Twin {
    fn write(&mut self, records: &[Record], growing: bool) {
        let (written, mut size_bytes) = (self.written.insert(Vec::with_capacity(records.len())), 0);
        for record in records {
            match self.columns.write(record, None, growing) {
                Ok(message) => {
                    written.push(message);
                    size_bytes += message.size_bytes;
                }
                Err(Stop::Reject(_) | Stop::Full) => break,
                Err(_) => {
                    self.columns.clear();
                    return written.clear();
                }
            }
            if size_bytes >= CHUNK_BYTES {
                break;
            }
        }
    }
}

impl Decoder {
    /// Reads a chunk for each core, and decodes them at once.
    pub(super) async fn write_ahead(&mut self) -> Result<(), Fault> {
        let Ahead { waiting, is_changing, .. } = &self.reading.ahead;
        // A shaper has parsed the messages already, and lanes that share their work fill the cores.
        let is_alone = self.shaper.is_none() && self.shared.is_none() && self.refused.is_empty();
        let is_steady = self.reading.schema.is_some() && !is_changing;
        if !(is_alone && is_steady && waiting.is_empty() && self.columns.payload.is_some()) {
            return Ok(());
        }
        let mut sizes = Vec::new();
        while sizes.len() < rayon::current_num_threads()
            && sizes.iter().sum::<usize>() < AHEAD_BYTES
        {
            let spare = self.reading.ahead.spare.pop();
            let mut columns = spare.unwrap_or_else(|| self.columns.twin());
            let Some(input) = self.read_chunk(Some(&mut columns)).await? else { break };
            let bodies = input.records.iter().flat_map(|it| &it.message.body);
            sizes.push(bodies.map(|body| body.len()).sum());
            self.reading.ahead.waiting.push_back((input, Twin { columns, written: None }));
        }
        let growing = !self.is_settled;
        let write = |(input, twin): &mut (Input, Twin)| {
            Decoding::FRUGAL.run(|| twin.write(&input.records, growing))
        };
        // A large message is left to the decoder, which has the lane's turn for it.
        let chunks = self.reading.ahead.waiting.iter_mut().zip(sizes);
        let mut ordinary = chunks.filter(|it| it.1 < AHEAD_BYTES).map(|it| it.0);
        let Some(first) = ordinary.next() else { return Ok(()) };
        blocking(|| {
            rayon::in_place_scope(|scope| {
                ordinary.for_each(|chunk| scope.spawn(move |_| write(chunk)));
                write(first);
            });
        });
        Ok(())
    }
}
