//! One connection to the broker, and what its errors mean.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use forebay_auth::{Token, Tokens};
use forebay_core::network::{Peer, Socket};
use forebay_core::{Cause, Fault, network};
use lapin::options::QueueDeclareOptions;
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::types::{FieldTable, ShortString};
use lapin::{AsyncTcpStream, Channel, ConnectionProperties, ErrorKind, Queue};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::settings::Broker;
use super::socket::{FilteringSocket, SocketControl, SocketReactor};

const ACCESS_REFUSED: u16 = 403;
const NOT_FOUND: u16 = 404;
pub(super) const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// Dropping it cuts the socket, and the broker takes back all that is not acknowledged.
pub(super) struct Session {
    pub broker: Arc<Broker>,
    pub connection: Arc<lapin::Connection>,
    pub control: AbortOnDrop,
    _renewal: Option<AbortOnDropHandle<()>>,
}

pub(super) struct AbortOnDrop(pub Arc<SocketControl>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Session {
    /// `purpose` ends the connection's name in the broker's console.
    pub async fn open(
        broker: &Arc<Broker>,
        purpose: &str,
        control: Arc<SocketControl>,
    ) -> Result<Self, Fault> {
        let (mut uri, mut held) = (broker.uri.clone(), None);
        if let Some(tokens) = &broker.tokens {
            let token = tokens.get().await?;
            uri.authority.userinfo.password = token.expose().to_owned();
            held = Some((tokens.clone(), token));
        }
        let (place, socket) = dial(broker).await?;
        let socket = Mutex::new(Some(FilteringSocket::new(socket, control.clone())));
        let control = AbortOnDrop(control);
        let name = format!("{} {purpose}", broker.connection_name);
        let connecting = lapin::Connection::connector(
            uri,
            Runtime::new(RuntimeParts::new(Tokio::current(), SocketReactor(Tokio::current()))),
            async move |_, _| {
                let spent = || std::io::Error::from(std::io::ErrorKind::ConnectionAborted).into();
                socket.lock().take().map(AsyncTcpStream::Plain).ok_or_else(spent)
            },
            ConnectionProperties::default().with_connection_name(name.into()),
        );
        let connection =
            network::within(broker.peer.timeout, &broker.peer.label, connecting).await?;
        let connection = Arc::new(connection.map_err(|error| login_fault(broker, &error))?);
        broker.first_host.store(place, Relaxed);
        let _renewal = held.map(|(tokens, token)| {
            let renewing = renew(connection.clone(), control.0.clone(), tokens, token);
            AbortOnDropHandle::new(tokio::spawn(renewing))
        });
        Ok(Self { broker: broker.clone(), connection, control, _renewal })
    }

    /// Awaits the broker's reply to a request.
    pub async fn call<T>(
        &self,
        request: impl Future<Output = lapin::Result<T>>,
    ) -> Result<T, Fault> {
        self.reply(request).await?.map_err(|error| fault(&self.broker, &error))
    }

    /// The same, for a caller that expects certain refusals.
    pub async fn reply<T>(&self, request: impl Future<Output = T>) -> Result<T, Fault> {
        network::within(REPLY_TIMEOUT, &self.broker.peer.label, request).await
    }

    pub async fn channel(&self) -> Result<Channel, Fault> {
        self.call(self.connection.create_channel()).await
    }

    /// Fails if the queue is missing. `None` if the user may not declare the queue, though they may
    /// still be allowed to use it.
    pub async fn declare_passive(&self, queue: &ShortString) -> Result<Option<Queue>, Fault> {
        let channel = self.channel().await?;
        let passive = QueueDeclareOptions::default().passive();
        self.if_allowed(channel.queue_declare(queue.clone(), passive, FieldTable::default())).await
    }

    pub async fn if_allowed<T>(
        &self,
        request: impl Future<Output = lapin::Result<T>>,
    ) -> Result<Option<T>, Fault> {
        match self.reply(request).await? {
            Err(error) if matches!(refusal(&error), Some((ACCESS_REFUSED, _))) => Ok(None),
            reply => reply.map(Some).map_err(|error| fault(&self.broker, &error)),
        }
    }

    /// The broker answers a channel's close only after it has dealt with all sent before.
    pub async fn close_after(&self, channel: &Channel) {
        self.control.0.discard_deliveries();
        if timeout(CLOSE_TIMEOUT, channel.close(REPLY_SUCCESS, "OK".into())).await.is_ok() {
            self.close().await;
        }
    }

    pub async fn close(&self) {
        self.control.0.discard_deliveries();
        // The socket is cut either way.
        let _ = timeout(CLOSE_TIMEOUT, self.connection.close(REPLY_SUCCESS, "OK".into())).await;
    }
}

/// Gives the connection each new token. When there is none, it cuts the connection, since the
/// broker would go on delivering and then blame the user's permissions.
async fn renew(
    connection: Arc<lapin::Connection>,
    control: Arc<SocketControl>,
    tokens: Tokens,
    mut held: Token,
) {
    while let Ok(token) = tokens.after(&held).await {
        // The broker closes the connection with its reason if it refuses.
        if connection.update_secret(token.expose().into(), "renewal".into()).await.is_err() {
            return;
        }
        held = token;
    }
    control.abort();
}

/// The place of the first host that takes a connection. Until its login has succeeded, the next
/// attempt starts at the host after it.
async fn dial(broker: &Broker) -> Result<(usize, Box<dyn Socket>), Fault> {
    let (count, first) = (broker.hosts.len(), broker.first_host.load(Relaxed));
    let mut faults = Vec::new();
    for place in (first..first + count).map(|it| it % count) {
        broker.first_host.store((place + 1) % count, Relaxed);
        let (host, port) = &broker.hosts[place];
        let Peer { tls, timeout, .. } = broker.peer.clone();
        match (Peer { tls, timeout, ..Peer::new("RabbitMQ", host, *port) }).connect().await {
            Ok(socket) => return Ok((place, socket)),
            Err(fault) => faults.push((place, fault)),
        }
    }
    faults.sort_by_key(|(place, _)| *place);
    let mut fault = faults.remove(0).1;
    faults.iter().for_each(|(_, other)| fault.message += &format!("; {other}"));
    Err(fault)
}

/// The code and text with which the broker closed a channel or the connection.
pub(super) fn refusal(error: &lapin::Error) -> Option<(u16, &str)> {
    match error.kind() {
        ErrorKind::ProtocolError(error) => Some((error.get_id(), error.get_message().as_str())),
        _ => None,
    }
}

fn login_fault(broker: &Broker, error: &lapin::Error) -> Fault {
    let label = &broker.peer.label;
    match refusal(error) {
        Some((ACCESS_REFUSED, _)) if let Some(tokens) = &broker.tokens => {
            tokens.forget();
            let remedy = "check that it trusts the issuer in `auth`, and the token's audience";
            Fault::halt(format!("{label} refused the token; {remedy}")).because(Cause::Credentials)
        }
        Some((ACCESS_REFUSED, _)) => {
            Fault::halt(format!("{label} refused the login; check the user and password in `url`"))
                .because(Cause::Credentials)
        }
        Some((NOT_ALLOWED, text)) if text.ends_with("not found") => {
            Fault::halt(format!("{label} says: {text}; check the virtual host in `url`"))
                .because(Cause::Name)
        }
        Some((NOT_ALLOWED, text)) => {
            Fault::halt(format!("{label} says: {text}; give the user access to the virtual host"))
                .because(Cause::Permissions)
        }
        _ => {
            let mut fault = fault(broker, error);
            if error.is_io_error() && fault.cause == Some(Cause::Network) {
                fault.message += "; it hung up during the login, as it does on a TLS port \
                                  without amqps:// or for an `auth_mechanism` that it lacks";
            }
            fault
        }
    }
}

pub(super) fn fault(broker: &Broker, error: &lapin::Error) -> Fault {
    if let Some(outage) = broker.tokens.as_ref().and_then(Tokens::outage) {
        return outage;
    }
    let label = &broker.peer.label;
    match (refusal(error), error.kind()) {
        (Some((ACCESS_REFUSED, text)), _) => {
            Fault::halt(format!("{label} says: {text}; check the user's permissions"))
                .because(Cause::Permissions)
        }
        // The same code also reports a queue whose node is down.
        (Some((NOT_FOUND, text)), _) if text.starts_with("NOT_FOUND - no ") => {
            Fault::halt(format!("{label} says: {text}; create it, or correct the address"))
                .because(Cause::Name)
        }
        (Some((_, text)), _) => Fault::retry(format!("{label} says: {text}")),
        (None, ErrorKind::IOError(error)) => network::fault(label, &**error),
        (None, ErrorKind::MissingHeartbeatError) => {
            Fault::retry(format!("{label} has missed two heartbeats")).because(Cause::Network)
        }
        // A parser's error may quote a message.
        (None, ErrorKind::ParsingError(_)) => {
            Fault::retry(format!("{label} sent a frame that cannot be read"))
        }
        _ => Fault::retry(format!("lost the link to {label}: {error}")).because(Cause::Network),
    }
}
