//! How a batch becomes messages, for targets that carry messages: brokers, files and HTTP.

use async_trait::async_trait;

use crate::{Batch, Chunks, Fault, Origin, Outcome, Outgoing, SpoolId};

/// [`Passthrough`], or a JSON message for each row.
pub trait MessageForm: Send + Sync {
    fn read(&self, batch: &Batch) -> Box<dyn MessageStream>;

    /// For a target that takes nothing but the bodies. The rest may be left out.
    fn read_bodies(&self, batch: &Batch) -> Box<dyn MessageStream> {
        self.read(batch)
    }
}

#[async_trait]
pub trait MessageStream: Send {
    /// The next chunk, in order. Each message has an [`Origin`]. Nothing given is taken back.
    async fn next(&mut self) -> Result<Option<Vec<Outgoing>>, Fault>;

    /// Called after the last chunk. The target adds its own rejections.
    fn finish(self: Box<Self>) -> Outcome;
}

/// Each message as it came.
#[derive(Debug, Clone, Copy)]
pub struct Passthrough;

impl MessageForm for Passthrough {
    fn read(&self, batch: &Batch) -> Box<dyn MessageStream> {
        Box::new(Unchanged { chunks: batch.read(), spool: batch.mark().spool })
    }

    fn read_bodies(&self, batch: &Batch) -> Box<dyn MessageStream> {
        Box::new(Unchanged { chunks: batch.read_bodies(), spool: batch.mark().spool })
    }
}

struct Unchanged {
    chunks: Chunks,
    spool: SpoolId,
}

#[async_trait]
impl MessageStream for Unchanged {
    async fn next(&mut self) -> Result<Option<Vec<Outgoing>>, Fault> {
        let Some(records) = self.chunks.next().transpose()? else { return Ok(None) };
        let outgoing = records.into_iter().map(|record| Outgoing {
            origin: Some(Origin { spool: self.spool, seq: record.seq, row: 0 }),
            message: record.message,
        });
        Ok(Some(outgoing.collect()))
    }

    fn finish(self: Box<Self>) -> Outcome {
        Outcome::default()
    }
}
