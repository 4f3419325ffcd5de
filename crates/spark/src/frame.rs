//! A frame of held rows: where its messages start, and then a whole Arrow IPC stream. So a frame is
//! served as it is stored, and keeps the columns that it was written with.

use std::ops::Range;

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::ArrowError;
use bytes::{Buf, Bytes};
use forebay_spool::{Frame, SpoolError};

const VERSION: u8 = 1;

/// `starts` are the rows at which messages start. Each window counts as one.
pub(crate) fn encode(
    out: &mut Vec<u8>,
    earlier_messages: u64,
    starts: &[u32],
    rows: &RecordBatch,
) -> Result<(), ArrowError> {
    out.push(VERSION);
    out.extend(earlier_messages.to_le_bytes());
    out.extend((starts.len() as u32).to_le_bytes());
    out.extend(starts.iter().flat_map(|start| start.to_le_bytes()));
    write_stream(out, rows)
}

fn write_stream(out: &mut Vec<u8>, rows: &RecordBatch) -> Result<(), ArrowError> {
    let mut writer = StreamWriter::try_new(out, rows.schema_ref())?;
    writer.write(rows)?;
    writer.finish()
}

pub(crate) struct Content {
    frame: Frame,
    earlier_messages: u64,
    starts: Vec<u32>,
    stream: Bytes,
}

impl Content {
    pub(crate) fn of(frame: Frame) -> Result<Self, SpoolError> {
        let mut payload = frame.payload()?;
        if let Some(found) = payload.try_get_u8().ok().filter(|found| *found > VERSION) {
            return Err(frame.newer_version(found.into()));
        }
        let mut read_header = || {
            let (earlier, count) = (payload.try_get_u64_le()?, payload.try_get_u32_le()?);
            let starts = (0..count).map(|_| payload.try_get_u32_le()).collect::<Result<_, _>>();
            starts.map(|starts| (earlier, starts))
        };
        let (earlier_messages, starts) =
            read_header().map_err(|_| frame.damaged("the content cannot be read"))?;
        Ok(Self { frame, earlier_messages, starts, stream: payload })
    }

    pub(crate) fn rows(&self) -> Range<u64> {
        self.frame.seqs()
    }

    /// How many of the lane's messages start before this row of the frame.
    pub(crate) fn messages_before(&self, row: u64) -> u64 {
        let within = row - self.rows().start;
        self.earlier_messages + self.starts.partition_point(|it| u64::from(*it) < within) as u64
    }

    /// The first row of the lane's message with this number, if it starts in this frame.
    pub(crate) fn start_of(&self, message: u64) -> Option<u64> {
        let index = usize::try_from(message.checked_sub(self.earlier_messages)?).ok()?;
        Some(self.rows().start + u64::from(*self.starts.get(index)?))
    }

    /// An IPC stream of those of its rows that are `wanted`.
    pub(crate) fn stream(&self, wanted: &Range<u64>) -> Result<Bytes, SpoolError> {
        let own = self.rows();
        let (start, end) = (wanted.start.max(own.start), wanted.end.min(own.end));
        if (start..end) == own {
            return Ok(self.stream.clone());
        }
        let cut = || -> Result<Bytes, ArrowError> {
            let mut out = Vec::new();
            for rows in StreamReader::try_new(&self.stream[..], None)? {
                let rows = rows?.slice((start - own.start) as usize, (end - start) as usize);
                write_stream(&mut out, &rows)?;
            }
            Ok(out.into())
        };
        cut().map_err(|error| self.frame.damaged(&format!("the rows cannot be read: {error}")))
    }
}
