//! The source offsets of a frame's messages, as its notes hold them.

use std::sync::Arc;

use super::codec::{self, Input};
use crate::SourcePartition;
use crate::offsets::Span;
use crate::ranges::RangeSet;

const HAS_ID: u8 = 1;
const IS_RESET: u8 = 2;

/// The spans count their messages from the frame's first.
pub(super) fn put(out: &mut Vec<u8>, spans: &[Span]) {
    codec::put_number(out, spans.len() as u64);
    for span in spans {
        let SourcePartition { name, has_id, epoch, is_reset, .. } = &*span.partition;
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        out.push(flag(*has_id, HAS_ID) | flag(*is_reset, IS_RESET));
        codec::put_bytes(out, name.as_bytes());
        for number in [*epoch, span.first_seq, span.from, span.offsets.runs().count() as u64] {
            codec::put_number(out, number);
        }
        let mut end = span.from;
        for run in span.offsets.runs() {
            codec::put_number(out, run.start - end);
            codec::put_number(out, run.end - run.start);
            end = run.end;
        }
    }
}

pub(super) fn read(input: &mut Input) -> Option<Vec<Span>> {
    input.list(|input| {
        let ([flags], name) = (input.array()?, input.text()?);
        let (has_id, is_reset) = (flags & HAS_ID != 0, flags & IS_RESET != 0);
        let (epoch, first_seq, from) = (input.number()?, input.number()?, input.number()?);
        let mut offsets = RangeSet::default();
        for _ in 0..input.number()? {
            let start = offsets.end().max(from).checked_add(input.number()?)?;
            offsets.insert(start..start.checked_add(input.number()?)?);
        }
        let partition = SourcePartition { name, has_id, epoch, is_reset, load: 0 };
        Some(Span { partition: Arc::new(partition), first_seq, from, offsets, checksum: None })
    })
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::Offset;

    #[test]
    fn a_frames_offsets_keep_their_golden_bytes() {
        let partition =
            SourcePartition { name: "p".into(), has_id: true, epoch: 7, is_reset: false, load: 0 };
        let partition = Arc::new(partition);
        let offset = |from, at| Some(Offset { partition: partition.clone(), from, at });
        let offsets = [None, offset(3, 5), offset(6, 6), offset(7, 9)];
        let (spans, mut out) = (Span::all_of(offsets.iter().map(Option::as_ref)), vec![3]);
        put(&mut out, &spans);
        assert_eq!(out, b"\x03\x01\x01\x01p\x07\x01\x03\x02\x02\x02\x02\x01");
        assert_eq!(read(&mut Input::of(&Bytes::from(out)).unwrap()), Some(spans));
    }
}
