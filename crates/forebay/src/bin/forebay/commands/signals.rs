//! The first SIGINT or SIGTERM asks for a clean stop, and the second ends the process at once.

use forebay_node::Failure;
use futures::{Stream, StreamExt, stream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

pub fn listen(kind: SignalKind) -> Result<Signal, Failure> {
    signal(kind).map_err(|error| Failure::runtime(format!("cannot take signals: {error}")))
}

/// An item for each SIGINT and SIGTERM.
pub fn stop_requests() -> Result<impl Stream<Item = ()> + Unpin, Failure> {
    let of = |kind| listen(kind).map(|mut signal| stream::poll_fn(move |it| signal.poll_recv(it)));
    Ok(stream::select(of(SignalKind::interrupt())?, of(SignalKind::terminate())?))
}

pub struct StopSignal(watch::Receiver<bool>);

impl StopSignal {
    /// The signals are watched on a task of their own, so a stuck disk cannot hide one.
    pub fn listen() -> Result<Self, Failure> {
        let (mut requests, (sender, receiver)) = (stop_requests()?, watch::channel(false));
        tokio::spawn(async move {
            while requests.next().await.is_some() {
                if sender.send_replace(true) {
                    std::process::exit(1);
                }
                tracing::info!(
                    "stopping; a second signal exits at once, and what is not delivered stays on this disk"
                );
            }
        });
        Ok(Self(receiver))
    }

    pub fn has_come(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn wait(&self) {
        drop(self.0.clone().wait_for(|has_come| *has_come).await);
    }
}
