//! The entry point for a fuzzer.

use std::io::Cursor;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use forebay_core::{Outgoing, Room};
use futures::{AsyncReadExt, FutureExt};

use super::message;
use super::socket::{FilteringSocket, SocketControl};

/// Reads the bytes as the frames that a broker sends to a consumer.
pub fn rabbitmq(bytes: &[u8]) {
    let control = Arc::new(SocketControl::for_consuming(usize::MAX));
    let mut socket = FilteringSocket::new(Box::new(Cursor::new(bytes.to_vec())), control.clone());
    socket.read_to_end(&mut Vec::new()).now_or_never().expect("memory never waits").ok();
    let all = Room { messages: usize::MAX, bytes: usize::MAX };
    let Poll::Ready(deliveries) = control.poll_take(&Context::from_waker(Waker::noop()), all)
    else {
        return;
    };
    for delivery in deliveries {
        message::properties(
            &Outgoing { message: delivery.into_incoming().message, origin: None },
            "user",
        );
    }
}
