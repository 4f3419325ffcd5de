//! Frames: a size, a type, a channel, then a performative and perhaps a payload.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::values;

pub(super) const AMQP: u8 = 0;
pub(super) const SASL: u8 = 1;
pub(super) const HEARTBEAT: [u8; HEAD_BYTES] = [0, 0, 0, 8, 2, AMQP, 0, 0];
/// The largest frame that we say we take.
pub(super) const MAX_FRAME_BYTES: u32 = 256 << 10;
const HEAD_BYTES: usize = 8;

/// Appends a frame on channel 0.
pub(super) fn write(out: &mut Vec<u8>, kind: u8, performative: &impl Serialize, payload: &[u8]) {
    let body = serde_amqp::to_vec(performative).expect("a performative can be encoded");
    out.put_u32((HEAD_BYTES + body.len() + payload.len()) as u32);
    out.extend_from_slice(&[2, kind, 0, 0]);
    out.extend_from_slice(&body);
    out.extend_from_slice(payload);
}

/// Takes the next whole frame's performative and payload, passing over heartbeats.
pub(super) fn take<T: DeserializeOwned>(input: &mut BytesMut) -> io::Result<Option<(T, Bytes)>> {
    // A parser's error may quote a message.
    let unreadable = || io::Error::other("it sent a frame that cannot be read");
    while let Some(&[a, b, c, d, offset_words, ..]) = input.first_chunk::<HEAD_BYTES>() {
        let (size, start) = (u32::from_be_bytes([a, b, c, d]), usize::from(offset_words) * 4);
        if size > MAX_FRAME_BYTES || !(HEAD_BYTES..=size as usize).contains(&start) {
            return Err(unreadable());
        }
        if input.len() < size as usize {
            break;
        }
        let mut frame = input.split_to(size as usize);
        let mut rest = &frame[start..];
        if !rest.is_empty() {
            let performative = values::split_checked(&mut rest).ok_or_else(unreadable)?;
            let performative = serde_amqp::from_slice(performative).map_err(|_| unreadable())?;
            let payload_at = size as usize - rest.len();
            frame.advance(payload_at);
            return Ok(Some((performative, frame.freeze())));
        }
    }
    Ok(None)
}
