//! The frames of the messages log: notes on the source, then the messages.
//!
//! A message's identity is in the same frame as the message, so no crash can part them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use forebay_spool::{Frame, Reader, SpoolError};
use parking_lot::Mutex;

use super::backlog::FrameBacklog;
use super::codec::{self, BACKLOG_VERSION, Input, OFFSETS_VERSION, PAYLOAD_VERSION};
use super::dedup::Id;
use super::spans;
use crate::batch::Detail;
use crate::offsets::{BatchOffsets, Span, checksum};
use crate::{Backlog, Commons, Recent, Record, Timestamp, blocking, memory};

/// A frame this small is read sooner than a task changes threads.
const INLINE_READ_BYTES: u64 = 64 << 10;

/// What a frame says of its source.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Notes {
    /// Since the spool was made.
    pub(super) duplicates: u64,
    pub(super) ids: Vec<Id>,
    /// `None` for a stream that has ended.
    pub(super) positions: BTreeMap<String, Option<u64>>,
    pub(super) backlog: Option<FrameBacklog>,
    /// They count their messages from the frame's first.
    pub(super) spans: Vec<Span>,
}

impl Notes {
    pub(super) fn put(&self, out: &mut Vec<u8>) {
        out.push(match self.backlog {
            _ if !self.spans.is_empty() => OFFSETS_VERSION,
            Some(_) => BACKLOG_VERSION,
            None => PAYLOAD_VERSION,
        });
        codec::put_entry(out, |out| {
            codec::put_number(out, self.duplicates);
            codec::put_number(out, self.ids.len() as u64);
            out.extend_from_slice(self.ids.as_flattened());
            codec::put_number(out, self.positions.len() as u64);
            for (stream, position) in &self.positions {
                codec::put_bytes(out, stream.as_bytes());
                out.push(u8::from(position.is_some()));
                codec::put_number(out, position.unwrap_or(0));
            }
            if !self.spans.is_empty() {
                spans::put(out, &self.spans);
            }
            if let Some(backlog) = &self.backlog {
                backlog.put(out);
            }
        });
    }

    pub(super) fn of(frame: &Frame) -> Result<Self, SpoolError> {
        parse(frame, &frame.payload()?, |input| Self::read(input.entry()?))
    }

    fn read(mut input: Input) -> Option<Self> {
        let (duplicates, ids) = (input.number()?, input.list(Input::array)?);
        let positions = input.list(|input| {
            let (stream, present, position) = (input.text()?, input.array()?, input.number()?);
            Some((stream, (present == [1]).then_some(position)))
        })?;
        let has_spans = input.version() == OFFSETS_VERSION;
        let spans = if has_spans { spans::read(&mut input)? } else { Vec::new() };
        let backlog = match input.version() {
            PAYLOAD_VERSION => None,
            OFFSETS_VERSION if input.remaining_bytes() == 0 => None,
            _ => Some(FrameBacklog::read(&mut input)?),
        };
        Some(Self { duplicates, ids, positions: positions.into_iter().collect(), backlog, spans })
    }
}

/// Reads a payload that was authenticated, so one that does not parse is of another version.
pub(super) fn parse<T>(
    frame: &Frame,
    payload: &Bytes,
    read: impl FnOnce(&mut Input) -> Option<T>,
) -> Result<T, SpoolError> {
    match payload.first() {
        Some(found) if *found > OFFSETS_VERSION => Err(frame.newer_version((*found).into())),
        _ => Input::of(payload)
            .and_then(|mut input| read(&mut input))
            .ok_or_else(|| frame.damaged("the content cannot be read")),
    }
}

/// Decrypts frames, and keeps those that a batch starts and ends in, which are read again.
#[derive(Clone, Default)]
pub(super) struct Decrypter {
    kept: Arc<Kept>,
    large: Arc<LargeFrames>,
    /// What the consumer's other lanes have just decrypted.
    recent: Option<Arc<Recent<Range<u64>, Bytes>>>,
}

/// Frames' sequence numbers and payloads.
type Kept = Mutex<VecDeque<(Range<u64>, Bytes)>>;

/// A lane plans and waits without a turn at the memory for large messages. So a consumer's lanes
/// decrypt large frames one at a time, and keep them in one place.
#[derive(Default)]
pub(super) struct LargeFrames {
    reading: Mutex<()>,
    kept: Kept,
}

impl Decrypter {
    const KEPT_FRAMES: usize = 2;

    pub(super) fn new(large: Arc<LargeFrames>) -> Self {
        Self { large, ..Self::default() }
    }

    /// Lets go of the frames that end in `passed`.
    pub(super) fn forget(&self, passed: Range<u64>) {
        for kept in [&*self.kept, &self.large.kept] {
            kept.lock().retain(|(seqs, _)| !passed.contains(&(seqs.end - 1)));
        }
    }

    pub(super) fn share_through(&mut self, commons: &Commons) {
        self.recent = Some(Arc::new(commons.join("")));
    }

    fn payload(&self, frame: &Frame) -> Result<Bytes, SpoolError> {
        let size_bytes = frame.payload_bytes();
        // A small frame is read where nothing may block.
        let Some(recent) = self.recent.as_ref().filter(|_| size_bytes > INLINE_READ_BYTES) else {
            return frame.payload();
        };
        recent
            .look_up(size_bytes as usize, || frame.seqs())
            .or_else(|vacancy| frame.payload().inspect(|payload| vacancy.fill(|| payload.clone())))
    }

    /// Calls `each` on the stored messages `seqs` of a frame until it returns `false`, and gives
    /// the frame's notes if they have a backlog or offsets.
    pub(super) fn visit(
        &self,
        frame: &Frame,
        seqs: Range<u64>,
        mut each: impl FnMut(u64, Input, &Notes) -> Option<bool>,
    ) -> Result<Notes, SpoolError> {
        let mut read = || {
            let (place, _reading) = match frame.payload_bytes() {
                ..memory::LARGE_BYTES => (&*self.kept, None),
                _ => (&self.large.kept, Some(self.large.reading.lock())),
            };
            let kept = place.lock().iter().find(|(of, _)| *of == frame.seqs()).cloned();
            let was_kept = kept.is_some();
            let payload = kept.map_or_else(|| self.payload(frame), |(_, payload)| Ok(payload))?;
            let mut notes = Notes::default();
            let stopped_short = parse(frame, &payload, |input| {
                let entry = input.entry()?;
                if entry.version() >= BACKLOG_VERSION {
                    notes = Notes::read(entry)?;
                }
                for seq in frame.seqs().start..seqs.end {
                    let entry = input.entry()?;
                    if seq >= seqs.start && !each(seq, entry, &notes)? {
                        return Some(true);
                    }
                }
                Some(seqs.end < frame.seqs().end)
            })?;
            if stopped_short && !was_kept {
                let mut kept = place.lock();
                if kept.len() == Self::KEPT_FRAMES {
                    kept.pop_front();
                }
                kept.push_back((frame.seqs(), payload));
            }
            Ok(notes)
        };
        if frame.payload_bytes() <= INLINE_READ_BYTES { read() } else { blocking(read) }
    }
}

/// The records from a reader's place up to `end_seq`, a frame at a time. Gaps give none.
#[derive(Clone)]
pub(super) struct SpooledRecords {
    pub(super) reader: Reader,
    pub(super) end_seq: u64,
    pub(super) decrypter: Decrypter,
    pub(super) detail: Detail,
    /// Told of the offsets of each frame that is read.
    pub(super) offsets: Option<Arc<BatchOffsets>>,
}

impl SpooledRecords {
    pub(super) fn is_empty(&self) -> bool {
        self.reader.seq() >= self.end_seq
    }

    /// The backlog after the last record, if its frame tells of one. There must be a record.
    pub(super) fn backlog_at_end(&self) -> Result<Option<Backlog>, SpoolError> {
        let mut reader = self.reader.clone();
        reader.advance_to(self.end_seq - 1);
        let Some(frame) = reader.frame()?.filter(|frame| !frame.is_gap()) else { return Ok(None) };
        let notes = self.decrypter.visit(&frame, self.end_seq..self.end_seq, |_, _, _| None)?;
        Ok(notes.backlog.map(|it| it.after(self.end_seq - frame.seqs().start)))
    }

    /// The spans of a frame's messages `seqs`, and the last message of each that needs a checksum.
    fn spans_of(&self, frame: &Frame, notes: &Notes, seqs: &Range<u64>) -> (Vec<Span>, Vec<u64>) {
        let numbered =
            |it: &Span| Span { first_seq: frame.seqs().start + it.first_seq, ..it.clone() };
        let wanted = notes.spans.iter().filter(|_| self.offsets.is_some());
        let spans: Vec<_> = wanted.filter_map(|it| numbered(it).within(seqs)).collect();
        let unsummed = spans.iter().filter(|it| !it.partition.has_id).map(Span::last_seq).collect();
        (spans, unsummed)
    }

    fn read_frame(&mut self) -> Result<Option<Vec<Record>>, SpoolError> {
        if let Detail::Chosen(seqs) = &self.detail {
            let next = seqs.get(seqs.partition_point(|seq| *seq < self.reader.seq()));
            self.reader.advance_to(next.map_or(self.end_seq, |seq| *seq));
        }
        let from_seq = self.reader.seq();
        if from_seq >= self.end_seq {
            return Ok(None);
        }
        let Some(frame) = self.reader.next_frame()? else { return Ok(None) };
        let mut records = Vec::new();
        if !frame.is_gap() {
            let seqs = from_seq..self.end_seq.min(frame.seqs().end);
            records.reserve((seqs.end - seqs.start) as usize);
            let received_at = Timestamp::from_micros(frame.time_micros());
            let mut spans = None;
            let notes = self.decrypter.visit(&frame, seqs.clone(), |seq, mut entry, notes| {
                let (_, unsummed) =
                    spans.get_or_insert_with(|| self.spans_of(&frame, notes, &seqs));
                // A checksum covers more than the body.
                let (message, defect) = match self.detail {
                    Detail::Body if unsummed.binary_search(&seq).is_err() => entry.body()?,
                    _ => entry.message()?,
                };
                records.push(Record::new(seq, received_at, message, defect));
                Some(true)
            })?;
            if let Some((offsets, (mut spans, _))) = self.offsets.as_ref().zip(spans) {
                for span in spans.iter_mut().filter(|it| !it.partition.has_id) {
                    let last = &records[(span.last_seq() - from_seq) as usize];
                    span.checksum = Some(checksum(&last.message));
                }
                offsets.note(spans);
            }
            if let Some(backlog) = notes.backlog {
                backlog.label(&mut records, from_seq - frame.seqs().start);
            }
        }
        Ok(Some(records))
    }
}

impl Iterator for SpooledRecords {
    type Item = Result<Vec<Record>, SpoolError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_frame().transpose()
    }
}
