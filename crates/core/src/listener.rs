//! Accepts HTTP/1 connections, plain or over TLS, and bounds what a client can hold.
//!
//! When every place has been taken for a second, the connections are asked to close after their
//! current request, so clients that only keep a connection open cannot shut others out.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use hyper::body::{Body as HttpBody, Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

/// Half of the usual limit on open files, so that the spools keep theirs.
const MAX_CONNECTIONS: usize = 512;
const MAX_HEAD_BYTES: usize = 64 << 10;
const LONGEST_CROWDING: Duration = Duration::from_secs(1);
/// For the TLS handshake, and again for the first request's head.
const LONGEST_GREETING: Duration = Duration::from_secs(10);
/// Between requests. Load balancers give up an idle connection after 60 s, and must be the first to.
const LONGEST_IDLING: Duration = Duration::from_secs(75);
const LONGEST_BODY_STALL: Duration = Duration::from_secs(30);
const LONGEST_CLOSING: Duration = Duration::from_secs(300);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

type AnyError = Box<dyn Error + Send + Sync>;

pub struct Listener {
    tcp: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub async fn bind(address: SocketAddr, tls: Option<ServerConfig>) -> io::Result<Self> {
        let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
        Ok(Self { tcp: TcpListener::bind(address).await?, tls })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }

    /// Calls `answer` with each request and its client's address, until `stop` resolves and the
    /// requests under way have their replies. Dropping it closes every connection at once.
    pub async fn serve<A, F, B>(self, answer: A, stop: impl Future<Output = ()>)
    where
        A: Fn(Request<Body>, SocketAddr) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<B>> + Send + 'static,
        B: HttpBody<Data = Bytes> + Send + 'static,
        B::Error: Into<AnyError>,
    {
        let (mut open, mut close, mut stop) =
            (JoinSet::new(), CancellationToken::new(), pin!(stop));
        loop {
            let has_room = open.len() < MAX_CONNECTIONS;
            tokio::select! {
                () = &mut stop => break,
                Some(_) = open.join_next() => {}
                () = sleep(LONGEST_CROWDING), if !has_room => std::mem::take(&mut close).cancel(),
                accepted = self.tcp.accept(), if has_room => match accepted {
                    Ok((stream, peer)) => {
                        let answer = answer.clone();
                        let answer = move |request| answer(request, peer);
                        open.spawn(greet(stream, self.tls.clone(), answer, close.clone()));
                    }
                    // Out of descriptors, or the client has gone already.
                    Err(_) => sleep(ACCEPT_RETRY).await,
                },
            }
        }
        drop(self);
        close.cancel();
        while open.join_next().await.is_some() {}
    }
}

async fn greet<F, B>(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    answer: impl Fn(Request<Body>) -> F + Send,
    close: CancellationToken,
) where
    F: Future<Output = Response<B>> + Send,
    B: HttpBody<Data = Bytes> + Send + 'static,
    B::Error: Into<AnyError>,
{
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else { return converse(stream, answer, close).await };
    let handshake = close.run_until_cancelled(timeout(LONGEST_GREETING, tls.accept(stream)));
    if let Some(Ok(Ok(stream))) = handshake.await {
        converse(stream, answer, close).await;
    }
}

async fn converse<F, B>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send,
    answer: impl Fn(Request<Body>) -> F + Send,
    close: CancellationToken,
) where
    F: Future<Output = Response<B>> + Send,
    B: HttpBody<Data = Bytes> + Send + 'static,
    B::Error: Into<AnyError>,
{
    let has_asked = Arc::new(AtomicBool::new(false));
    let asked = has_asked.clone();
    let service = service_fn(move |request: Request<Incoming>| {
        asked.store(true, Ordering::Relaxed);
        answer(request.map(|incoming| Body { incoming, stall: None })).map(Ok::<_, Infallible>)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(LONGEST_IDLING);
    builder.max_header_size(MAX_HEAD_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let stays_silent = async {
        sleep(LONGEST_GREETING).await;
        if has_asked.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = stays_silent => return,
        () = close.cancelled() => {}
    }
    if has_asked.load(Ordering::Relaxed) {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(LONGEST_CLOSING, connection).await;
    }
}

/// A request's body, which fails once its reader has waited 30 s for the next bytes.
pub struct Body {
    incoming: Incoming,
    stall: Option<Pin<Box<Sleep>>>,
}

impl HttpBody for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.incoming).poll_frame(context) {
            self.stall = None;
            return Poll::Ready(frame.map(|frame| frame.map_err(io::Error::other)));
        }
        let stall = self.stall.get_or_insert_with(|| Box::pin(sleep(LONGEST_BODY_STALL)));
        ready!(stall.as_mut().poll(context));
        Poll::Ready(Some(Err(io::ErrorKind::TimedOut.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::time::Instant;

    use super::*;

    /// What a client that sends this and then nothing is told, and when it is hung up on.
    async fn fate_of(sent: &[u8]) -> (String, Duration) {
        let ((mut client, server), began) = (duplex(1 << 20), Instant::now());
        let answer = |request: Request<Body>| async move {
            let mut body = request.into_body();
            loop {
                match std::future::poll_fn(|it| Pin::new(&mut body).poll_frame(it)).await {
                    Some(Ok(_)) => {}
                    Some(Err(error)) => return Response::new(error.to_string()),
                    None => return Response::new("whole".to_owned()),
                }
            }
        };
        client.write_all(sent).await.unwrap();
        converse(server, answer, CancellationToken::new()).await;
        let mut told = String::new();
        client.read_to_string(&mut told).await.unwrap();
        (told, began.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_anywhere_is_hung_up_on() {
        assert_eq!(fate_of(b"").await, (String::new(), LONGEST_GREETING));
        assert_eq!(fate_of(b"GET / HTTP/1.1\r\nHo").await, (String::new(), LONGEST_GREETING));
        let (told, after) = fate_of(b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf").await;
        assert!(told.ends_with("timed out"), "{told}");
        assert_eq!(after, LONGEST_BODY_STALL);
        let (told, after) = fate_of(b"GET / HTTP/1.1\r\n\r\n").await;
        assert!(told.ends_with("whole"), "{told}");
        assert!(after >= LONGEST_IDLING, "{after:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_head_over_the_limit_is_refused() {
        let head = format!("GET / HTTP/1.1\r\nLong: {}\r\n\r\n", "x".repeat(4 * MAX_HEAD_BYTES));
        assert!(fate_of(head.as_bytes()).await.0.starts_with("HTTP/1.1 431"));
    }
}
