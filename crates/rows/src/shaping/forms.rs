//! Shaping for targets that get whole messages: a broker in passthrough mode, and a router.

use async_trait::async_trait;
use forebay_core::{
    Batch, Chunks, Fault, MessageForm, MessageStream, Origin, Outcome, Outgoing, Record,
};

use super::route::Route;
use super::shaper::{Shaper, Verdict};
use crate::{RowSpec, TableSchema};

/// Reads a batch, and counts the messages that go no further.
struct Sieve {
    chunks: Chunks,
    shaper: Shaper,
    outcome: Outcome,
}

impl Sieve {
    fn new(spec: &RowSpec, batch: &Batch) -> Self {
        let shaper = Shaper::of(spec, batch).expect("it has `where` or a route");
        let chunks = spec.decoding.opened(batch.read_with_all_headers()).keeping_originals();
        Self { chunks, shaper, outcome: Outcome::default() }
    }

    /// The next chunk's messages as they came, and the places of those that pass.
    async fn sift(&mut self) -> Result<Option<(Vec<Record>, Vec<usize>)>, Fault> {
        let Some(mut records) = self.shaper.next_chunk(&mut self.chunks).await? else {
            return Ok(None);
        };
        self.shaper.shape(&mut records);
        self.chunks.restore(&mut records);
        let mut passed = Vec::new();
        for (place, record) in records.iter().enumerate() {
            match self.shaper.verdict(records.len() - place) {
                Verdict::Rows(_) => passed.push(place),
                Verdict::Filtered => self.outcome.filtered += 1,
                Verdict::Rejected(why) => self.outcome.rejections.push((record.seq, why.clone())),
            }
        }
        Ok(Some((records, passed)))
    }

    fn finish(self) -> Outcome {
        self.shaper.advise(&TableSchema::default(), &self.outcome);
        self.outcome
    }
}

/// Each message as it came, if `where` passes it.
pub(crate) struct Filtered(pub(crate) RowSpec);

impl MessageForm for Filtered {
    fn read(&self, batch: &Batch) -> Box<dyn MessageStream> {
        Box::new(FilteredMessages { sieve: Sieve::new(&self.0, batch), batch: batch.clone() })
    }
}

struct FilteredMessages {
    sieve: Sieve,
    batch: Batch,
}

#[async_trait]
impl MessageStream for FilteredMessages {
    async fn next(&mut self) -> Result<Option<Vec<Outgoing>>, Fault> {
        while let Some((mut records, passed)) = self.sieve.sift().await? {
            records.iter_mut().for_each(|record| self.batch.choose_headers(&mut record.message));
            let spool = self.batch.mark().spool;
            let outgoing = |place: &usize| Outgoing {
                origin: Some(Origin { spool, seq: records[*place].seq, row: 0 }),
                message: std::mem::take(&mut records[*place].message),
            };
            if !passed.is_empty() {
                return Ok(Some(passed.iter().map(outgoing).collect()));
            }
        }
        Ok(None)
    }

    fn finish(self: Box<Self>) -> Outcome {
        self.sieve.finish()
    }
}

/// Finds where the rows of each message of a batch go.
pub struct Router(Sieve);

impl Router {
    pub(crate) fn new(spec: &RowSpec, batch: &Batch) -> Self {
        let mut sieve = Sieve::new(spec, batch);
        sieve.shaper.find_only_routes();
        Self(sieve)
    }

    /// The next messages that have rows, unmasked, each with the [numbers](Self::route) of its routes.
    pub async fn next_chunk(&mut self) -> Result<Option<Vec<(Record, Vec<usize>)>>, Fault> {
        let Some((records, passed)) = self.0.sift().await? else { return Ok(None) };
        let mut passed = passed.into_iter().peekable();
        let mut routed = Vec::new();
        for (place, record) in
            records.into_iter().enumerate().filter(|it| passed.next_if_eq(&it.0).is_some())
        {
            let mut routes = self.0.shaper.routes_of(place).to_vec();
            routes.sort_unstable();
            routes.dedup();
            match routes.is_empty() {
                true => self.0.outcome.no_rows += 1,
                false => routed.push((record, routes)),
            }
        }
        Ok(Some(routed))
    }

    pub fn route(&self, number: usize) -> &Route {
        &self.0.shaper.routes[number]
    }

    /// What became of the messages that have no route.
    pub fn finish(self) -> Outcome {
        self.0.finish()
    }
}
