//! Rows for targets that carry messages: one JSON message for each.

use arrow_buffer::BooleanBuffer;
use async_trait::async_trait;
use bytes::Bytes;
use forebay_core::{
    Batch, Fault, Message, MessageForm, MessageStream, Origin, Outcome, Outgoing, SpoolId, blocking,
};

use crate::limits::MAX_EMPTY_COLUMNS;
use crate::reader::KnownKey;
use crate::{JsonWriter, Pipeline, RowSpec, Rows, Step};

/// A chunk of messages ends past this size. One message can give very many rows, and each row
/// repeats every column's name.
const CHUNK_BYTES: usize = 1 << 20;
/// These describe the body that a row was made from, so the row does not keep them.
const BODY_HEADERS: [&str; 3] = ["content-type", "content-length", "content-encoding"];

/// Each row keeps its message's key and chosen headers.
impl MessageForm for RowSpec {
    fn read(&self, batch: &Batch) -> Box<dyn MessageStream> {
        Box::new(RowMessages {
            pipeline: self.pipeline(batch).for_messages(),
            spool: batch.mark().spool,
            unsent: None,
            outcome: Outcome::default(),
        })
    }
}

struct RowMessages {
    pipeline: Pipeline,
    spool: SpoolId,
    /// Rows, and the first of them that was not given yet.
    unsent: Option<(Rows, usize)>,
    outcome: Outcome,
}

#[async_trait]
impl MessageStream for RowMessages {
    async fn next(&mut self) -> Result<Option<Vec<Outgoing>>, Fault> {
        loop {
            if let Some((rows, first)) = self.unsent.take() {
                let messages = blocking(|| messages(&rows, first, self.spool))?;
                let next = first + messages.len();
                self.unsent = (next < rows.seqs.len()).then_some((rows, next));
                return Ok(Some(messages));
            }
            match self.pipeline.next().await? {
                Step::Start(_) => {}
                Step::Rows(rows) => self.unsent = Some((rows, 0)),
                Step::Done(outcome) => {
                    self.outcome = outcome;
                    return Ok(None);
                }
            }
        }
    }

    fn finish(self: Box<Self>) -> Outcome {
        self.outcome
    }
}

/// Writes each row as an object with every column, or without the inferred fields that it lacks if
/// those are many.
pub struct RowWriter<'a> {
    /// `None` if every row lacks many.
    whole: Option<JsonWriter<'a>>,
    /// How many columns no row has.
    unused: usize,
    /// Each other column's key and values, and the rows that lack it.
    used: Vec<(Vec<u8>, JsonWriter<'a>, Option<BooleanBuffer>)>,
}

impl<'a> RowWriter<'a> {
    pub fn new(rows: &'a Rows) -> Result<Self, Fault> {
        let (batch, mut unused, mut used) = (&rows.batch, 0, Vec::new());
        let presence = rows.presence.as_ref().filter(|it| it.inferred_columns > MAX_EMPTY_COLUMNS);
        let columns = batch.schema_ref().fields().iter().zip(batch.columns()).enumerate();
        for ((place, (field, array)), presence) in columns.zip(presence.into_iter().cycle()) {
            let is_inferred = place < presence.inferred_columns;
            if is_inferred
                && array.null_count() == array.len()
                && !presence.explicit_nulls.contains_key(&place)
            {
                unused += 1;
                continue;
            }
            let absent = is_inferred.then(|| rows.absent(place)).flatten();
            used.push((
                KnownKey::new(field.name()).json,
                JsonWriter::of_column(field, array)?,
                absent,
            ));
        }
        let whole = (unused <= MAX_EMPTY_COLUMNS).then(|| JsonWriter::new(batch)).transpose()?;
        Ok(Self { whole, unused, used })
    }

    /// Appends one row, with no line break in or after it.
    pub fn write_row(&self, row: usize, out: &mut Vec<u8>) {
        let present = || {
            self.used.iter().filter(|(.., absent)| !absent.as_ref().is_some_and(|it| it.value(row)))
        };
        if let Some(whole) = &self.whole
            && self.unused + self.used.len() - present().count() <= MAX_EMPTY_COLUMNS
        {
            return whole.write_row(row, out);
        }
        out.push(b'{');
        for (index, (key, values, _)) in present().enumerate() {
            if index > 0 {
                out.push(b',');
            }
            out.extend_from_slice(key);
            values.write_row(row, out);
        }
        out.push(b'}');
    }
}

fn messages(rows: &Rows, first: usize, spool: SpoolId) -> Result<Vec<Outgoing>, Fault> {
    let writer = RowWriter::new(rows)?;
    let (mut text, mut outgoing, mut size_bytes) = (Vec::new(), Vec::new(), 0);
    let describes_body = |name: &str| BODY_HEADERS.iter().any(|it| name.eq_ignore_ascii_case(it));
    let of_derived_row = Message::default();
    let mut records = rows.records.iter().peekable();
    for (row, &seq) in rows.seqs.iter().enumerate().skip(first) {
        while records.next_if(|record| record.seq != seq).is_some() {}
        let source = records.peek().map_or(&of_derived_row, |record| &record.message);
        text.clear();
        writer.write_row(row, &mut text);
        let mut message = row_message(&text);
        message.key.clone_from(&source.key);
        let kept = source.headers.iter().filter(|it| !describes_body(&it.name));
        message.headers.extend(kept.cloned());
        size_bytes += size_of::<Outgoing>() + message.size_bytes();
        let origin = Some(Origin { spool, seq, row: rows.indexes[row] });
        outgoing.push(Outgoing { message, origin });
        if size_bytes >= CHUNK_BYTES {
            break;
        }
    }
    Ok(outgoing)
}

pub(crate) fn row_message(json: &[u8]) -> Message {
    Message::new(Bytes::copy_from_slice(json)).with_property("content_type", "application/json")
}
