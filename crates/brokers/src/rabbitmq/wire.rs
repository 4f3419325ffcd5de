//! The socket under lapin, which watches incoming frames to make up for what lapin lacks.
//!
//! - lapin queues deliveries without bound, so reading stops while too many bytes are untaken.
//! - lapin pins a returned message on whichever confirm comes next, so returns are noted here.
//! - lapin fails the connection over a string that is not UTF-8, so that one message would block
//!   its queue for ever. Such a frame can be swapped for a readable one and kept aside.
//! - lapin cannot hang up on a peer that does not answer, so the socket can be cut under it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, frame_len, gen_frame, parse_frame};
use amq_protocol::protocol::constants::{FRAME_BODY, FRAME_HEADER, FRAME_METHOD};
use amq_protocol::protocol::{AMQPClass, basic};
use async_rs::traits::Reactor;
use async_rs::util::DummyIO;
use bytes::{Buf, BytesMut};
use futures::task::AtomicWaker;
use futures::{AsyncRead, AsyncWrite, Stream};
use parking_lot::Mutex;
use tokio::io::AsyncWrite as _;

use crate::network::Socket;

pub(super) const CONSUMER_TAG: &str = "forebay";

const READ_BYTES: usize = 256 << 10;
/// How long packets may pile up in the kernel while the queue is busy.
const NAP: Duration = Duration::from_millis(2);
/// Far above any frame size that is negotiated.
const MAX_FRAME_BYTES: u64 = 16 << 20;
/// The class and method with which these frames' payloads start.
const DELIVER: [u8; 4] = [0, 60, 0, 60];
const RETURN: [u8; 4] = [0, 60, 0, 50];
const HEARTBEAT: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 206];

/// What a [`Wire`] shares with its session.
#[derive(Default)]
pub(super) struct Tap {
    /// `None` where nothing is consumed.
    max_untaken_bytes: Option<usize>,
    /// Whether to look for unreadable frames, which takes a second parse.
    screening: bool,
    /// The tag of the last delivery that was taken from lapin. Tags count from 1.
    taken: AtomicU64,
    busy: AtomicBool,
    discarding: AtomicBool,
    severed: AtomicBool,
    reader: AtomicWaker,
    writer: AtomicWaker,
    returned_keys: Mutex<HashSet<String>>,
    unreadable: Mutex<HashMap<u64, Vec<u8>>>,
}

impl Tap {
    pub fn for_consuming(max_untaken_bytes: usize, screening: bool) -> Self {
        Self { max_untaken_bytes: Some(max_untaken_bytes), screening, ..Self::default() }
    }

    pub fn take_up_to(&self, delivery_tag: u64) {
        self.taken.store(delivery_tag, SeqCst);
        self.reader.wake();
    }

    pub fn set_busy(&self, busy: bool) {
        self.busy.store(busy, SeqCst);
    }

    /// Skips all further deliveries, so that the replies behind them get through.
    pub fn discard_deliveries(&self) {
        self.discarding.store(true, SeqCst);
        self.reader.wake();
    }

    pub fn sever(&self) {
        self.severed.store(true, SeqCst);
        self.reader.wake();
        self.writer.wake();
    }

    /// The routing keys of the messages that came back. A return precedes its own confirm.
    pub fn returned_keys(&self) -> HashSet<String> {
        self.returned_keys.lock().clone()
    }

    /// The frames of this delivery that were swapped, as the broker sent them.
    pub fn take_unreadable(&self, delivery_tag: u64) -> Option<Vec<u8>> {
        self.screening.then(|| self.unreadable.lock().remove(&delivery_tag))?
    }

    fn check_alive(&self) -> io::Result<()> {
        if self.severed.load(SeqCst) {
            Err(io::ErrorKind::ConnectionAborted.into())
        } else {
            Ok(())
        }
    }
}

pub(super) struct Wire {
    socket: Box<dyn Socket>,
    tap: Arc<Tap>,
    /// Read from the socket and not yet looked at.
    incoming: BytesMut,
    /// Looked at and not yet given to lapin.
    passed: BytesMut,
    /// The tag of the last delivery that was passed.
    delivery_tag: u64,
    /// The size of each passed delivery that is not known to be taken, oldest first.
    untaken: VecDeque<usize>,
    untaken_bytes: usize,
    skipping: bool,
    /// Whether reading has stopped for want of room.
    held_back: bool,
    /// Whether the last read found nothing.
    drained: bool,
}

enum Step {
    Done,
    NeedsBytes,
    NeedsRoom,
}

impl Wire {
    pub fn new(socket: Box<dyn Socket>, tap: Arc<Tap>) -> Self {
        Self {
            socket,
            tap,
            incoming: BytesMut::new(),
            passed: BytesMut::new(),
            delivery_tag: 0,
            untaken: VecDeque::new(),
            untaken_bytes: 0,
            skipping: false,
            held_back: false,
            drained: false,
        }
    }

    /// Passes, swaps or skips the next frame.
    fn step(&mut self) -> io::Result<Step> {
        let length = match frame_len(&self.incoming[..]) {
            Ok(length) if length > MAX_FRAME_BYTES => {
                return Err(io::Error::other("it does not speak AMQP 0-9-1 on this port"));
            }
            Ok(length) if length <= self.incoming.len() as u64 => length as usize,
            _ => return Ok(Step::NeedsBytes),
        };
        let method = (self.incoming[0] == FRAME_METHOD).then(|| &self.incoming[7..length]);
        let is_delivery = method.is_some_and(|method| method.starts_with(&DELIVER));
        if method.is_some_and(|method| method.starts_with(&RETURN)) {
            self.note_return(length);
        } else if is_delivery && !self.begin_delivery() {
            return Ok(Step::NeedsRoom);
        }
        let frame = self.incoming.split_to(length);
        let of_delivery =
            is_delivery || (self.delivery_tag > 0 || self.skipping) && is_content(&frame);
        if of_delivery && self.skipping {
            return Ok(Step::Done);
        }
        if let Some(size) = self.untaken.back_mut().filter(|_| of_delivery) {
            *size += length;
            self.untaken_bytes += length;
        }
        let suspect = self.tap.screening && of_delivery && frame[0] != FRAME_BODY;
        if suspect && parse_frame(&frame[..]).is_err() {
            self.tap.unreadable.lock().entry(self.delivery_tag).or_default().extend(&frame);
            self.passed.extend_from_slice(&stand_in(&frame, self.delivery_tag)?);
        } else {
            // Frames lie side by side, so this copies nothing.
            self.passed.unsplit(frame);
        }
        Ok(Step::Done)
    }

    /// Whether there is room for one more delivery.
    fn begin_delivery(&mut self) -> bool {
        self.skipping = self.tap.discarding.load(SeqCst);
        if self.skipping {
            return true;
        }
        let untaken_count = self.delivery_tag.saturating_sub(self.tap.taken.load(SeqCst));
        let taken_count = self.untaken.len().saturating_sub(untaken_count as usize);
        self.untaken_bytes -= self.untaken.drain(..taken_count).sum::<usize>();
        if self.tap.max_untaken_bytes.is_some_and(|max| self.untaken_bytes > max) {
            return false;
        }
        self.delivery_tag += 1;
        self.untaken.push_back(0);
        true
    }

    fn note_return(&self, length: usize) {
        if let Ok((_, AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Return(back))))) =
            parse_frame(&self.incoming[..length])
        {
            self.tap.returned_keys.lock().insert(back.routing_key.into());
        }
    }

    /// Fills `passed`, and leaves it empty only at the end of the stream.
    fn poll_frames(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let step = self.step()?;
            self.held_back = matches!(step, Step::NeedsRoom);
            match step {
                Step::Done => {}
                _ if !self.passed.is_empty() => return Poll::Ready(Ok(())),
                Step::NeedsRoom => return Poll::Pending,
                Step::NeedsBytes => {
                    if self.drained && self.tap.busy.load(SeqCst) {
                        // This is lapin's own thread, which would else be woken for each packet.
                        std::thread::sleep(NAP);
                    }
                    self.passed = BytesMut::new();
                    self.incoming.reserve(READ_BYTES);
                    let socket = Pin::new(&mut self.socket);
                    let read = tokio_util::io::poll_read_buf(socket, context, &mut self.incoming);
                    self.drained = read.is_pending();
                    if ready!(read)? == 0 {
                        return Poll::Ready(Ok(()));
                    }
                }
            }
        }
    }

    fn for_writing(&mut self, context: &Context<'_>) -> io::Result<Pin<&mut Box<dyn Socket>>> {
        self.tap.writer.register(context.waker());
        self.tap.check_alive()?;
        Ok(Pin::new(&mut self.socket))
    }
}

fn is_content(frame: &[u8]) -> bool {
    matches!(frame[0], FRAME_HEADER | FRAME_BODY)
}

/// A delivery's first or second frame with nothing in it but what ties the delivery together.
fn stand_in(frame: &[u8], delivery_tag: u64) -> io::Result<Vec<u8>> {
    let channel = u16::from_be_bytes([frame[1], frame[2]]);
    let stand_in = if frame[0] == FRAME_HEADER {
        let body_size = frame.get(11..).and_then(|rest| rest.first_chunk().copied());
        let body_size = u64::from_be_bytes(body_size.ok_or(io::ErrorKind::InvalidData)?);
        let properties = basic::AMQPProperties::default();
        AMQPFrame::Header(
            channel,
            AMQPContentHeader { class_id: basic::CLASS_ID, body_size, properties },
        )
    } else {
        let consumer_tag = CONSUMER_TAG.into();
        let deliver = basic::Deliver { consumer_tag, delivery_tag, ..Default::default() };
        AMQPFrame::Method(channel, AMQPClass::Basic(basic::AMQPMethod::Deliver(deliver)))
    };
    let written = gen_frame(&stand_in)(Vec::new().into());
    written.map(|written| written.write).map_err(|error| io::Error::other(error.to_string()))
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.tap.reader.register(context.waker());
        self.tap.check_alive()?;
        if self.passed.is_empty() {
            ready!(self.poll_frames(context))?;
        }
        let count = buffer.len().min(self.passed.len());
        self.passed.copy_to_slice(&mut buffer[..count]);
        Poll::Ready(Ok(count))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.held_back && self.passed.is_empty() {
            // The broker's heartbeats are stuck behind its deliveries, so answer lapin's own.
            self.passed.extend_from_slice(&HEARTBEAT);
            self.tap.reader.wake();
        }
        self.for_writing(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.for_writing(context)?.poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.for_writing(context)?.poll_shutdown(context)
    }
}

/// Tells lapin that its socket is a [`Wire`]. The session connects it, so this only keeps time.
#[derive(Debug, Clone)]
pub(super) struct WireReactor(pub async_rs::Tokio);

impl Reactor for WireReactor {
    type TcpStream = Wire;
    type Sleep = tokio::time::Sleep;

    fn register<H>(
        &self,
        _: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<DummyIO, _>(io::ErrorKind::Unsupported.into())
    }

    fn sleep(&self, span: Duration) -> Self::Sleep {
        self.0.sleep(span)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Wire>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}

#[cfg(test)]
mod tests {
    use futures::{AsyncReadExt, FutureExt};
    use tokio::io::AsyncWriteExt;

    use super::*;

    fn delivery(tag: u64, body: &[u8]) -> Vec<u8> {
        let mut header = vec![FRAME_HEADER, 0, 1, 0, 0, 0, 0, 0, 60, 0, 0];
        header.extend((body.len() as u64).to_be_bytes());
        let body = gen_frame(&AMQPFrame::Body(1, body.into()))(Vec::new().into()).unwrap().write;
        [stand_in(&[FRAME_METHOD, 0, 1], tag).unwrap(), stand_in(&header, tag).unwrap(), body]
            .concat()
    }

    async fn wire_given(bytes: &[u8], tap: &Arc<Tap>) -> (Wire, tokio::io::DuplexStream) {
        let (near, mut far) = tokio::io::duplex(1 << 20);
        far.write_all(bytes).await.unwrap();
        (Wire::new(Box::new(near), tap.clone()), far)
    }

    fn readable(wire: &mut Wire) -> Vec<u8> {
        let mut all = Vec::new();
        let mut buffer = [0; 4096];
        while let Some(count) = wire.read(&mut buffer).now_or_never() {
            all.extend(&buffer[..count.unwrap()]);
        }
        all
    }

    #[tokio::test]
    async fn reading_stops_past_the_byte_cap_and_resumes_as_deliveries_are_taken() {
        let deliveries: Vec<_> = (1..=5).map(|tag| delivery(tag, &[7; 1000])).collect();
        let tap = Arc::new(Tap::for_consuming(1500, false));
        let (mut wire, _far) = wire_given(&deliveries.concat(), &tap).await;
        assert_eq!(readable(&mut wire), deliveries[..2].concat());
        tap.take_up_to(1);
        assert_eq!(readable(&mut wire), deliveries[2]);
    }

    #[tokio::test]
    async fn discarding_lets_through_the_frames_behind_a_backlog() {
        let frames = [delivery(1, b"a"), delivery(2, b"b"), HEARTBEAT.to_vec()];
        let tap = Arc::new(Tap::for_consuming(1, false));
        let (mut wire, _far) = wire_given(&frames.concat(), &tap).await;
        assert_eq!(readable(&mut wire), frames[0]);
        tap.discard_deliveries();
        assert_eq!(readable(&mut wire), HEARTBEAT);
    }
}
