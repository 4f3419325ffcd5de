//! Hands over messages that a source has read ahead.

use std::collections::VecDeque;

use forebay_core::{Incoming, Room};

/// The leading messages that fit in `room`, and at least one if there is any.
pub(crate) fn take_within(ready: &mut VecDeque<Incoming>, room: Room) -> Vec<Incoming> {
    let mut size_bytes = 0;
    let fits = |incoming: &&Incoming| {
        let had_room = size_bytes == 0 || size_bytes < room.bytes;
        size_bytes += incoming.message.size_bytes();
        had_room
    };
    let count = ready.iter().take(room.messages.max(1)).take_while(fits).count();
    if count == ready.len() {
        return std::mem::take(ready).into();
    }
    ready.drain(..count).collect()
}
