//! A lane's dead letters: a log of whole messages with their reasons.
//!
//! A letter's id is its place in that log. It is synced before the lane's state names it, and it
//! counts only while the state does, so a batch that is prepared twice leaves no letter twice.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::BufMut;
use forebay_spool::{Frame, Log, Reader, SpoolError};

use super::codec::{self, Input, PAYLOAD_VERSION};
use super::feed;
use crate::ranges::RangeSet;
use crate::{Message, Record, Rejection, SetAsideRow, Timestamp, blocking};

#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// Unique within its lane. A letter that fails again on replay gets a new one.
    pub id: u64,
    pub failed_at: Timestamp,
    pub rejection: Rejection,
    /// The message as it came, before decompression and the choice of headers.
    pub record: Record,
}

/// The payload of a frame of letters.
pub(super) struct Encoded {
    pub(super) payload: Vec<u8>,
    pub(super) count: u64,
}

impl Encoded {
    pub(super) fn of<'a>(letters: impl Iterator<Item = (&'a Record, &'a Rejection)>) -> Self {
        let (mut payload, mut count) = (vec![PAYLOAD_VERSION], 0);
        for (record, rejection) in letters {
            let reason = serde_json::to_vec(rejection).expect("it has only text keys");
            codec::put_entry(&mut payload, |out| {
                codec::put_number(out, record.seq);
                out.put_i64_le(record.received_at.as_micros());
                codec::put_bytes(out, &reason);
                codec::put_message(out, &record.message, record.defect.as_deref());
            });
            count += 1;
        }
        Self { payload, count }
    }

    /// A set-aside row is kept as a message whose body is the row.
    pub(super) fn of_rows(rows: impl Iterator<Item = SetAsideRow>) -> Self {
        let letter = |SetAsideRow { seq, received_at, reason, json }| {
            let record = Record::new(seq, received_at, Message::new(json), None);
            (record, Rejection::new(reason))
        };
        let letters: Vec<_> = rows.map(letter).collect();
        Self::of(letters.iter().map(|(record, rejection)| (record, rejection)))
    }
}

type Runs = Vec<Range<u64>>;

/// Reads the letters with the given ids, a frame at a time. Those in a gap are left out.
#[derive(Clone)]
pub(super) struct Letters {
    reader: Reader,
    wanted: VecDeque<Range<u64>>,
}

impl Letters {
    pub(super) fn new(log: &Log, ids: &RangeSet) -> Self {
        Self { reader: log.reader(0), wanted: ids.runs().collect() }
    }

    pub(super) fn one_by_one(self) -> impl Iterator<Item = Result<DeadLetter, SpoolError>> {
        self.flat_map(|frame| match frame {
            Ok(letters) => letters.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    /// It reads only the frames' headers.
    pub(super) fn largest_frame_bytes(mut self) -> Result<u64, SpoolError> {
        let mut largest = 0;
        while let Some((frame, _)) = self.next_frame()? {
            largest = largest.max(frame.payload_bytes());
        }
        Ok(largest)
    }

    /// With the wanted ids that it holds.
    fn next_frame(&mut self) -> Result<Option<(Frame, Runs)>, SpoolError> {
        let Some(first) = self.wanted.front() else { return Ok(None) };
        self.reader.advance_to(first.start);
        let Some(frame) = self.reader.next_frame()? else { return Ok(None) };
        let mut here = Vec::new();
        while let Some(run) = self.wanted.front_mut().filter(|run| run.start < frame.seqs().end) {
            here.push(run.start..run.end.min(frame.seqs().end));
            run.start = frame.seqs().end;
            self.wanted.pop_front_if(|run| run.is_empty());
        }
        Ok(Some((frame, here)))
    }

    fn read_frame(&mut self) -> Result<Option<Vec<DeadLetter>>, SpoolError> {
        let Some((frame, here)) = self.next_frame()? else { return Ok(None) };
        if frame.is_gap() {
            return Ok(Some(Vec::new()));
        }
        let failed_at = Timestamp::from_micros(frame.time_micros());
        feed::parse(&frame, &frame.payload()?, |input| {
            let (mut letters, mut wanted) = (Vec::new(), here.into_iter().flatten().peekable());
            for id in frame.seqs() {
                let entry = input.entry()?;
                if wanted.next_if_eq(&id).is_some() {
                    letters.push(read_letter(id, failed_at, entry)?);
                }
            }
            Some(Some(letters))
        })
    }
}

fn read_letter(id: u64, failed_at: Timestamp, mut entry: Input) -> Option<DeadLetter> {
    let (seq, received_at) = (entry.number()?, entry.time()?);
    let rejection = serde_json::from_slice(entry.slice()?).ok()?;
    let (message, defect) = entry.message()?;
    Some(DeadLetter {
        id,
        failed_at,
        rejection,
        record: Record::new(seq, received_at, message, defect),
    })
}

impl Iterator for Letters {
    type Item = Result<Vec<DeadLetter>, SpoolError>;

    fn next(&mut self) -> Option<Self::Item> {
        let read = blocking(|| self.read_frame());
        if read.is_err() {
            self.wanted.clear();
        }
        read.transpose()
    }
}
