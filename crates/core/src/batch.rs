//! A batch is a range of stored messages, not their bytes: it is read in small chunks, as often as
//! a target likes, so memory does not grow with the batch's size.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::memory::{Decoding, Turn};
use crate::offsets::{BatchOffsets, Filter};
use crate::{
    Backlog, Claim, Commons, Fault, Mark, Message, Notices, Offsets, Opener, PartitionId,
    Preprocessor, Rejection, SetAsideRow, SetAsideWriter, StageState, Timestamp, blocking,
};

const CHUNK_BYTES: usize = 1 << 20;

/// A message as the spool holds it.
#[derive(Debug, Clone, PartialEq)]
pub struct Record {
    /// Its sequence number in the spool. A replayed dead letter keeps the one it had.
    pub seq: u64,
    pub received_at: Timestamp,
    pub message: Message,
    /// Why its source could not use it. A target never sees such a record.
    pub defect: Option<String>,
    /// The default where the source names none, and for a replayed dead letter.
    pub partition: PartitionId,
    /// Whether the source had no backlog left after it.
    pub ends_backlog: bool,
    /// Not 0 if its target has met its partition both before and after that was made anew. Offsets
    /// then give an order only among records of one incarnation.
    pub incarnation: u32,
}

impl Record {
    pub fn new(seq: u64, received_at: Timestamp, message: Message, defect: Option<String>) -> Self {
        let partition = PartitionId::default();
        Self { seq, received_at, message, defect, partition, ends_backlog: false, incarnation: 0 }
    }
}

/// Stored records in order, a frame's worth at a time.
pub(crate) type Frames = Box<dyn Iterator<Item = Result<Vec<Record>, Fault>> + Send>;

/// Starts reading the same records again each time that it is called.
pub(crate) type Feed = Arc<dyn Fn(Detail) -> Frames + Send + Sync>;

/// Finds what follows a batch, in the spool and at the source.
pub(crate) type BacklogReader = Arc<dyn Fn() -> Result<Option<Backlog>, Fault> + Send + Sync>;

/// How much of each message a reader needs. It may be given more.
#[derive(Debug, Clone)]
pub(crate) enum Detail {
    Whole,
    Body,
    /// The whole of the messages with these numbers, which rise, and nothing of the others.
    Chosen(Arc<[u64]>),
}

#[derive(Clone)]
pub struct Batch {
    pub(crate) mark: Mark,
    pub(crate) planned_at: Timestamp,
    pub(crate) state: Bytes,
    pub(crate) stages: BTreeMap<String, StageState>,
    pub(crate) set_aside_writer: SetAsideWriter,
    pub(crate) feed: Feed,
    pub(crate) preprocessor: Preprocessor,
    pub(crate) read_progress: Arc<Mutex<ReadProgress>>,
    pub(crate) notices: Notices,
    pub(crate) backlog: BacklogReader,
    pub(crate) source_quiet_for: Duration,
    pub(crate) may_shrink: bool,
    pub(crate) offsets: Option<Arc<BatchOffsets>>,
    pub(crate) filter: Option<Arc<Filter>>,
    /// Empty unless it is a [part](Self::part).
    pub(crate) part_name: String,
    pub(crate) turn: Arc<Turn>,
    pub(crate) commons: Option<Arc<Commons>>,
}

#[derive(Default)]
pub(crate) struct ReadProgress {
    pub(crate) rejections: BTreeMap<u64, Rejection>,
    /// How many records the batch holds, once someone has read it to its end.
    pub(crate) stored_count: Option<u64>,
}

impl Batch {
    /// A batch that no spool backs, for previews and tests. Messages are numbered from
    /// `mark.next_seq` minus their count, or from 0.
    pub fn in_memory(mark: Mark, messages: Vec<Message>) -> Self {
        let received_at = Timestamp::now();
        let first_seq = mark.next_seq.saturating_sub(messages.len() as u64);
        let number = |(seq, message)| Record::new(seq, received_at, message, None);
        Self::of_records(mark, (first_seq..).zip(messages).map(number).collect())
    }

    /// Like [`in_memory`](Self::in_memory), for messages that are numbered already.
    pub fn of_records(mark: Mark, records: Vec<Record>) -> Self {
        Self {
            mark,
            planned_at: Timestamp::now(),
            state: Bytes::new(),
            stages: BTreeMap::new(),
            set_aside_writer: Arc::new(|_, _| Ok(())),
            feed: Arc::new(move |_| Box::new(std::iter::once(Ok(records.clone())))),
            preprocessor: Preprocessor::default(),
            read_progress: Arc::default(),
            notices: Notices::default(),
            backlog: Arc::new(|| Ok(Some(Backlog::NONE))),
            source_quiet_for: Duration::MAX,
            may_shrink: false,
            offsets: None,
            filter: None,
            part_name: String::new(),
            turn: Arc::default(),
            commons: None,
        }
    }

    #[must_use]
    pub fn with_state(self, state: impl Into<Bytes>) -> Self {
        Self { state: state.into(), ..self }
    }

    #[must_use]
    pub fn with_preprocessor(self, preprocessor: Preprocessor) -> Self {
        Self { preprocessor, ..self }
    }

    /// Stands in for what a lane offers its stages.
    #[must_use]
    pub fn with_stages(
        self,
        planned_at: Timestamp,
        stages: BTreeMap<String, StageState>,
        set_aside_writer: SetAsideWriter,
    ) -> Self {
        Self { planned_at, stages, set_aside_writer, ..self }
    }

    /// Stands in for what a lane knows of its source.
    #[must_use]
    pub fn with_source(self, backlog: Option<Backlog>, source_quiet_for: Duration) -> Self {
        Self { backlog: Arc::new(move || Ok(backlog.clone())), source_quiet_for, ..self }
    }

    /// Stands in for a consumer with several lanes.
    #[must_use]
    pub fn with_commons(self, commons: Arc<Commons>) -> Self {
        Self { commons: Some(commons), ..self }
    }

    /// For work that may find one of its messages large.
    pub fn decoding(&self) -> Decoding {
        Decoding::in_turn(self.turn.clone())
    }

    /// `None` if no other lane reads these messages.
    pub fn commons(&self) -> Option<&Commons> {
        self.commons.as_deref()
    }

    /// The partitions with messages after this batch, in the spool or still at the source. `None`
    /// if the batch brings no news of that, as one of replayed dead letters does not. It is the
    /// same when the batch is prepared again.
    pub fn backlog(&self) -> Result<Option<Backlog>, Fault> {
        (self.backlog)()
    }

    /// For how long the source had been connected with nothing to give when the batch was planned.
    /// It is zero if any message was known to follow.
    pub fn source_quiet_for(&self) -> Duration {
        self.source_quiet_for
    }

    /// Whether the lane would answer [`Fault::too_large`] with a smaller batch, and not a pause.
    pub fn may_shrink(&self) -> bool {
        self.may_shrink
    }

    /// Whether its messages may have offsets that other nodes deliver too.
    pub fn has_offsets(&self) -> bool {
        self.offsets.is_some()
    }

    /// The same batch, without the messages that a target with these offsets has.
    pub async fn without(&self, held: &Offsets) -> Result<Self, Fault> {
        let Some(offsets) = &self.offsets else { return Ok(self.clone()) };
        let read = || (self.feed)(Detail::Body).try_for_each(|frame| frame.map(drop));
        let filter = offsets.filter(&self.part_name, held, read).await?;
        self.read_progress.lock().rejections.clear();
        Ok(Self { filter: Some(filter), ..self.clone() })
    }

    /// For a lane whose route has lost rows: no commit may say that it has what was settled earlier.
    pub fn forget_earlier_offsets(&self) {
        self.offsets.iter().for_each(|it| it.forget_carried());
    }

    /// What the commit of a batch from [`without`](Self::without) must store, once it has been read.
    pub fn claim(&self) -> Option<Claim> {
        self.filter.as_ref()?.claim(self.offsets.as_ref()?)
    }

    pub fn mark(&self) -> Mark {
        self.mark
    }

    /// The batch's processing time. It is the same when the batch is prepared again.
    pub fn planned_at(&self) -> Timestamp {
        self.planned_at
    }

    /// The last committed [`Outcome::state`](crate::Outcome::state); empty at first.
    pub fn state(&self) -> &Bytes {
        &self.state
    }

    /// The lane's notices.
    pub fn notices(&self) -> &Notices {
        &self.notices
    }

    /// What the stage of this name last committed; empty at first.
    pub fn stage_state(&self, name: &str) -> StageState {
        self.stages.get(name).cloned().unwrap_or_default()
    }

    /// Stores set-aside rows, which count once the batch is committed. `before` is how many this
    /// reading of the batch has given already, so that another reading stores none twice.
    pub fn set_aside(&self, before: u64, rows: Vec<SetAsideRow>) -> Result<(), Fault> {
        (self.set_aside_writer)(before, rows)
    }

    /// Reads the batch from its start. Messages that fail the [`Preprocessor`] are left out, and
    /// the lane makes their dead letters.
    pub fn read(&self) -> Chunks {
        self.chunks(Detail::Whole)
    }

    /// Like [`read`](Self::read), but a message may lack all but its body, which spares it every
    /// allocation.
    pub fn read_bodies(&self) -> Chunks {
        self.chunks(Detail::Body)
    }

    /// Like [`read`](Self::read), for a reader that looks at every header, and then calls
    /// [`choose_headers`](Self::choose_headers) itself.
    pub fn read_with_all_headers(&self) -> Chunks {
        Chunks { has_all_headers: true, ..self.read() }
    }

    /// Removes the headers that the lane does not forward.
    pub fn choose_headers(&self, message: &mut Message) {
        self.preprocessor.choose_headers(message);
    }

    /// Some of its records, as [`read_with_all_headers`](Self::read_with_all_headers) gave them, for
    /// a target of their own with this `name`.
    #[must_use]
    pub fn part(&self, name: &str, mark: Mark, records: Arc<[Record]>) -> Self {
        const FRAME_RECORDS: usize = 1024;
        let feed = move |_| -> Frames {
            let (records, starts) = (records.clone(), (0..records.len()).step_by(FRAME_RECORDS));
            Box::new(
                starts
                    .map(move |at| Ok(records[at..].iter().take(FRAME_RECORDS).cloned().collect())),
            )
        };
        let headers = self.preprocessor.headers.clone();
        let preprocessor = Preprocessor { max_message_bytes: usize::MAX, gunzip: false, headers };
        Self {
            mark,
            feed: Arc::new(feed),
            preprocessor,
            read_progress: Arc::default(),
            notices: self.notices.about(name),
            part_name: name.to_owned(),
            commons: None,
            ..self.clone()
        }
    }

    fn chunks(&self, detail: Detail) -> Chunks {
        Chunks {
            has_all_headers: false,
            opener: None,
            originals: None,
            frames: (self.feed)(detail),
            unread: VecDeque::new(),
            stored_count: 0,
            capacity: 0,
            batch: self.clone(),
        }
    }

    /// The messages that reading has left out so far.
    pub fn early_rejections(&self) -> Vec<(u64, Rejection)> {
        self.read_progress.lock().rejections.clone().into_iter().collect()
    }
}

/// Gives a batch's records about a mebibyte at a time. It may be used in async code: it reads the
/// disk through [`blocking`].
pub struct Chunks {
    frames: Frames,
    unread: VecDeque<Record>,
    stored_count: u64,
    /// Room for the next chunk, so that its records are not moved as it grows.
    capacity: usize,
    has_all_headers: bool,
    opener: Option<Arc<dyn Opener>>,
    /// The last chunk's messages as they were before they were opened, if those are kept.
    originals: Option<Vec<Message>>,
    batch: Batch,
}

impl Chunks {
    /// Gives each message as `opener` leaves it. One that it rejects is left out, as one that fails
    /// the [`Preprocessor`] is.
    #[must_use]
    pub fn opened_by(self, opener: Arc<dyn Opener>) -> Self {
        Self { opener: Some(opener), ..self }
    }

    /// For a reader that will [`restore`](Self::restore) each chunk.
    #[must_use]
    pub fn keeping_originals(self) -> Self {
        Self { originals: Some(Vec::new()), ..self }
    }

    /// Gives the last chunk's records their messages back, unopened and with all their headers. The
    /// chunk may come in parts, in their order.
    pub fn restore(&mut self, records: &mut [Record]) {
        let Some(originals) = &mut self.originals else { return };
        let originals = originals.drain(..records.len());
        records.iter_mut().zip(originals).for_each(|(record, message)| record.message = message);
    }

    fn open(&mut self, message: &mut Message) -> Result<(), Rejection> {
        self.batch.preprocessor.apply(message)?;
        let original = self.originals.is_some().then(|| message.clone());
        self.opener.iter().try_for_each(|it| it.open(message, &self.batch.preprocessor))?;
        self.originals.iter_mut().zip(original).for_each(|(all, original)| all.push(original));
        Ok(())
    }

    fn fill(&mut self) -> Result<Vec<Record>, Fault> {
        let (mut chunk, mut size_bytes) = (Vec::with_capacity(self.capacity), 0);
        self.originals.iter_mut().for_each(Vec::clear);
        let mut stride = None;
        while size_bytes < CHUNK_BYTES {
            // Lanes whose batches began apart come to have the same chunks, and can share their work.
            if self.batch.commons.is_some() && size_bytes >= CHUNK_BYTES / 2 {
                let stride = *stride.get_or_insert(chunk.len().next_power_of_two() as u64);
                if chunk.last().is_some_and(|it: &Record| (it.seq + 1).is_multiple_of(stride)) {
                    break;
                }
            }
            let Some(mut record) = self.unread.pop_front() else {
                let Some(frame) = self.frames.next() else {
                    self.batch.read_progress.lock().stored_count = Some(self.stored_count);
                    break;
                };
                let mut records = frame?;
                self.stored_count += records.len() as u64;
                if let Batch { filter: Some(filter), offsets: Some(offsets), .. } = &self.batch {
                    filter.leave_out(offsets, &mut records);
                }
                self.unread = records.into();
                continue;
            };
            let verdict = match record.defect.take() {
                Some(defect) => Err(Rejection::new(defect)),
                None => self.open(&mut record.message),
            };
            match verdict {
                Ok(()) => {
                    if !self.has_all_headers {
                        self.batch.choose_headers(&mut record.message);
                    }
                    let own_bytes = record.message.size_bytes();
                    self.batch.turn.cover_now(own_bytes as u64);
                    size_bytes += size_of::<Record>() + own_bytes;
                    chunk.push(record);
                }
                Err(rejection) => {
                    self.batch.read_progress.lock().rejections.insert(record.seq, rejection);
                }
            }
        }
        self.capacity = self.capacity.max(chunk.len() + chunk.len() / 8);
        Ok(chunk)
    }
}

impl Iterator for Chunks {
    type Item = Result<Vec<Record>, Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        // Frames call `blocking` themselves when they are large, so a small batch stays on its thread.
        let chunk =
            if self.batch.preprocessor.gunzip { blocking(|| self.fill()) } else { self.fill() };
        if chunk.as_ref().is_ok_and(Vec::is_empty) { None } else { Some(chunk) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_that_begin_apart_soon_end_their_chunks_together() {
        for body_bytes in [20, 470, 700, 9000] {
            let last_ends = |first_seq: u64| {
                let mark = Mark { next_seq: 60_000, ..Mark::default() };
                let message = Message::new(vec![0; body_bytes]);
                let batch = Batch::in_memory(mark, vec![message; (60_000 - first_seq) as usize]);
                let chunks = batch.with_commons(Arc::default()).read();
                let ends = chunks.map(|chunk| chunk.unwrap().last().unwrap().seq);
                ends.filter(|seq| *seq > 30_000).collect::<Vec<_>>()
            };
            assert_eq!(last_ends(0), last_ends(777), "{body_bytes}");
        }
    }
}
