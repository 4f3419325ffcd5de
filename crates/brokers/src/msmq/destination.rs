//! A queue on another machine.
//!
//! Messages go one request at a time, which keeps their order. A link sends nothing after its
//! first fault: the next link starts a new stream, and a lane's repeats keep their ids.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use aws_lc_rs::digest;
use bytes::Bytes;
use forebay_core::access::plain_keys;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::units::Span;
use forebay_core::{
    Assurance, Cause, Confirmation, Destination, Fault, Limits, Link, Outgoing, Rejection,
    SendError, Timestamp,
};
use reqwest::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};
use url::Url;
use uuid::Uuid;

use super::client::Client;
use super::envelope::{CLASS_REPORT, Envelope, MessageId, MessageIds, StreamId, StreamPosition};
use super::listener::{self, Listener};
use super::message::{self, MAX_WIRE_BYTES};
use super::mime::{self, Part};
use super::routes::{AwaitedReceipt, DELIVERY_QUEUE, ORDER_QUEUE, Receipt};
use super::settings::{Listen, Msmq, queue_url};

/// Windows waits this long before its first resend.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub(super) struct Options {
    /// Whether the queue is transactional. By default, a probe finds out.
    transactional: Option<bool>,
    /// Whether a message counts as sent only once its receipt has come, which needs `listen`.
    /// Default: `true`.
    delivery_receipts: Option<bool>,
    /// How long to wait for a receipt.
    receipt_timeout: Option<Span>,
    /// Whether to probe the queue before sending.
    probe: Option<bool>,
}

#[derive(Clone)]
pub(super) struct MsmqDestination {
    msmq: Arc<Msmq>,
    queue: String,
    url: Url,
    options: Options,
    /// Part of every stable id. A receiver may note an id and then fail to store its message
    /// (MC-MQSRM 3.1.5.1.11 and 12), so this changes with each 5xx and each start.
    salt: Arc<AtomicU64>,
}

impl MsmqDestination {
    pub fn new(msmq: Arc<Msmq>, queue: &str, options: &Settings) -> Result<Self, SettingError> {
        let options: Options = options.parse()?;
        let Some(url) = msmq.url.as_ref().map(|base| queue_url(base, queue)) else {
            return Err(SettingError::new("this MSMQ connection cannot send")
                .help("give it the `url` of the queue's machine"));
        };
        if options.receipt_timeout.is_some_and(|span| span.0.is_zero()) {
            return Err(SettingError::new("no receipt comes in no time").at("receipt_timeout"));
        }
        let salt = Arc::new(AtomicU64::new(fastrand::u64(..)));
        let destination = Self { msmq, queue: queue.to_owned(), url, options, salt };
        destination.receipt_listener()?;
        Ok(destination)
    }

    fn is_transactional(&self) -> bool {
        self.options.transactional == Some(true)
    }

    /// Where receipts could arrive.
    fn listen(&self) -> Option<&Listen> {
        self.msmq.listen.as_ref().filter(|listen| listen.has_public_url())
    }

    /// Only a receipt shows that a message was not discarded.
    fn wants_delivery_receipts(&self) -> bool {
        self.options.delivery_receipts.unwrap_or(true)
    }

    /// Where delivery receipts arrive. By default an application does not take the fixed port,
    /// because a node on the same machine may need it.
    fn delivery_listen(&self, is_lane: bool) -> Result<Listen, Fault> {
        let listen = self.listen().ok_or_else(|| {
            Fault::halt(format!(
                "MSMQ discards a message without a word if the queue {} is over its quota or does \
                 not let ANONYMOUS LOGON send, and the receipts that would show it have no way \
                 back. Give the connection `listen`, and `public_url` if it listens on every \
                 address; or set `delivery_receipts = false` to accept such losses",
                self.queue
            ))
        })?;
        Ok(if is_lane { listen.clone() } else { listen.on_any_port() })
    }

    /// Where receipts arrive, if the queue cannot do without them.
    fn receipt_listener(&self) -> Result<Option<&Listen>, SettingError> {
        let why = match self.options.delivery_receipts {
            _ if self.is_transactional() => "is transactional",
            Some(true) => "is to send delivery receipts",
            _ => return Ok(None),
        };
        self.listen().map(Some).ok_or_else(|| {
            let error = format!("the queue {} {why}, and receipts have no way back", self.queue);
            SettingError::new(error).help(
                "give the connection `listen`, and `public_url` if it listens on every address",
            )
        })
    }

    /// Probes the queue, and returns a copy that knows whether it is transactional.
    async fn resolve(&self, client: &Client) -> Result<Self, Fault> {
        let mut found = self.clone();
        let mut status = found.probe(client).await?;
        if status == 400 && self.options.transactional.is_none() {
            found.options.transactional = Some(true);
            status = found.probe(client).await?;
        }
        self.accepted(client, status)?;
        found.receipt_listener().map_err(|error| Fault::halt(error.to_string()))?;
        Ok(found)
    }

    fn probes(&self) -> bool {
        self.options.probe.unwrap_or(true)
    }

    /// SRMP has no query. But a receiver looks for the queue (MC-MQSRM 3.1.5.1.3) before it
    /// ignores a message of no known type (3.1.5.1.5), and this one has also expired.
    async fn probe(&self, client: &Client) -> Result<StatusCode, Fault> {
        if !self.probes() {
            return client.head(&self.url).await.map(|_| StatusCode::OK);
        }
        let id = MessageIds::default().next();
        let stream = StreamId { sender: id.guid, ordinal: 1 };
        let out_of_order = StreamPosition { stream, current: 2, previous: 1, receipts_to: None };
        let days_ago =
            |days: u64| Timestamp::now().saturating_sub(Duration::from_secs(days * 86_400));
        let envelope = Envelope {
            label: "Forebay probe".to_owned(),
            class: CLASS_REPORT,
            sent_at: Some(days_ago(3)),
            expires_at: Some(days_ago(2)),
            durable: self.is_transactional(),
            priority: 0,
            stream_position: self.is_transactional().then_some(out_of_order),
            ..Envelope::new(self.url.as_str(), id)
        };
        let (content_type, body) = mime::join(&envelope.to_xml(), &[]);
        client.post(&self.url, &content_type, body).await
    }

    async fn post(
        &self,
        client: &Client,
        content_type: &str,
        body: Bytes,
    ) -> Result<(), SendError> {
        let post = || client.post(&self.url, content_type, body.clone());
        let mut status = post().await.map_err(SendError::Fault)?;
        // A 400 is about the queue or about the message, and only a probe tells which.
        let is_doubtful = status == 400 && self.probes();
        if is_doubtful {
            let probed = self.probe(client).await.and_then(|it| self.accepted(client, it));
            probed.map_err(SendError::Fault)?;
            status = post().await.map_err(SendError::Fault)?;
        }
        if status.is_server_error() {
            self.salt.store(fastrand::u64(..), Ordering::Relaxed);
        }
        let remedy = match status.as_u16() {
            400 if is_doubtful => "the queue takes other messages, so check this one's properties",
            413 => "raise the web server's limit on a request's size",
            _ => return self.accepted(client, status).map_err(SendError::Fault),
        };
        let reason = format!("{} answered {status} for {}; {remedy}", client.label, self.queue);
        Err(SendError::Rejected(Rejection::new(reason)))
    }

    fn accepted(&self, client: &Client, status: StatusCode) -> Result<(), Fault> {
        let what = format!("{} answered {status} for the queue {}", client.label, self.queue);
        let halt = |remedy| Fault::halt(format!("{what}; {remedy}"));
        Err(match status.as_u16() {
            200 => return Ok(()),
            400 => halt(
                "check that it exists, that any `transactional` option matches it, and that `url` has a \
                 name that the machine knows as its own",
            )
            .because(Cause::Name),
            401 | 407 => halt("let MSMQ's site take anonymous requests").because(Cause::Credentials),
            403 => halt("check the client certificate in `tls`").because(Cause::Permissions),
            408 | 429 | 500 | 502.. => Fault::retry(what),
            _ => halt("check `url`, and that MSMQ HTTP Support is installed").because(Cause::Name),
        })
    }
}

#[async_trait]
impl Destination for MsmqDestination {
    fn limits(&self) -> Limits {
        message::limits()
    }

    async fn open(&self, assurance: Assurance) -> Result<Box<dyn Link>, Fault> {
        let client = Client::new(&self.url, &self.msmq.tls)?;
        let destination = self.resolve(&client).await?;
        let wants_receipts = assurance == Assurance::Persistent && self.wants_delivery_receipts();
        if wants_receipts {
            self.delivery_listen(true)?;
        }
        let listener = match destination.receipt_listener() {
            Ok(Some(listen)) => Some(listener::shared(listen).await?),
            _ => None,
        };
        // As Windows makes them: the time in the upper half, and a count in the lower.
        let ordinal = (Timestamp::now().as_micros() as u64 / 1_000_000) << 32;
        let ids = MessageIds::default();
        Ok(Box::new(MsmqLink {
            destination,
            client,
            listener,
            is_persistent: assurance == Assurance::Persistent,
            wants_receipts,
            last_stream: StreamId { sender: ids.guid, ordinal },
            ids,
            has_had_a_receipt: false,
            stream: None,
            fault: None,
        }))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.resolve(&Client::new(&self.url, &self.msmq.tls)?).await.map(drop)
    }
}

struct MsmqLink {
    destination: MsmqDestination,
    client: Client,
    /// Where receipts arrive, if any are wanted.
    listener: Option<Arc<Listener>>,
    is_persistent: bool,
    wants_receipts: bool,
    ids: MessageIds,
    has_had_a_receipt: bool,
    last_stream: StreamId,
    /// The receipts of `last_stream` and how many messages it has, while it is in use.
    stream: Option<(Arc<AwaitedReceipt>, u64)>,
    fault: Option<Fault>,
}

/// Receipts that must each reach a number before a message counts as sent.
type Awaited = Vec<(Arc<AwaitedReceipt>, u64)>;

impl MsmqLink {
    async fn send_one(&mut self, outgoing: &Outgoing) -> Result<Awaited, SendError> {
        if let Some(fault) = &self.fault {
            return Err(SendError::Fault(fault.clone()));
        }
        let wants_receipt = self.wants_receipts;
        if wants_receipt && self.listener.is_none() {
            let listen = self.destination.delivery_listen(outgoing.origin.is_some());
            let listener = listener::shared(&listen.map_err(SendError::Fault)?).await;
            self.listener = Some(listener.map_err(SendError::Fault)?);
        }
        let id = self.ids.next();
        let mut envelope = Envelope::new(self.destination.url.as_str(), id);
        let mut parts = message::write(&outgoing.message, &mut envelope);
        // A message that was discarded must not have its repeat taken for a duplicate.
        if let Some(origin) = outgoing.origin.filter(|_| !wants_receipt) {
            let salt = self.destination.salt.load(Ordering::Relaxed);
            assign_stable_id(&format!("{salt} {origin}"), &mut envelope, &mut parts);
        }
        envelope.durable = self.is_persistent || self.destination.is_transactional();
        let mut awaited = Awaited::new();
        if let Some(listener) = &self.listener {
            if wants_receipt {
                envelope.delivery_receipt_to = listener.url_of(DELIVERY_QUEUE);
                awaited.push((listener.routes.expect(Receipt::Delivery(id)), 1));
            }
            if self.destination.is_transactional() {
                let (receipts, previous) = self.stream.get_or_insert_with(|| {
                    self.last_stream.ordinal += 1;
                    (listener.routes.expect(Receipt::Stream(self.last_stream)), 0)
                });
                let (stream, previous, current) = (self.last_stream, *previous, *previous + 1);
                let receipts_to = listener.url_of(ORDER_QUEUE).filter(|_| current == 1);
                envelope.stream_position =
                    Some(StreamPosition { stream, current, previous, receipts_to });
                envelope.priority = 0;
                awaited.push((receipts.clone(), current));
            }
        }
        let (content_type, body) = mime::join(&envelope.to_xml(), &parts);
        if body.len() > MAX_WIRE_BYTES {
            return Err(SendError::Rejected(Rejection::new(format!(
                "the message is {} bytes with its extension, and MSMQ takes at most \
                 {MAX_WIRE_BYTES}; make it smaller, or send it to another target",
                body.len()
            ))));
        }
        self.destination.post(&self.client, &content_type, body).await?;
        self.stream.iter_mut().for_each(|(_, sent)| *sent += 1);
        // Where receipts cannot get back, each attempt then repeats one message and not a batch.
        if wants_receipt && !self.has_had_a_receipt {
            let deadline = Instant::now() + self.receipt_wait();
            receipts(&awaited, deadline, &self.missing_receipt()).await?;
            self.has_had_a_receipt = true;
        }
        Ok(awaited)
    }

    fn receipt_wait(&self) -> Duration {
        self.destination.options.receipt_timeout.map_or(RECEIPT_TIMEOUT, |it| it.0)
    }

    fn missing_receipt(&self) -> Fault {
        let back = self.listener.as_ref().and_then(|it| it.url_of("")).unwrap_or_default();
        Fault::retry(format!(
            "{} sent no receipt for the queue {} in {}; check that the queue has room and lets \
             ANONYMOUS LOGON send, and that the machine can reach {back} and is in any \
             `allow_from`",
            self.client.label,
            self.destination.queue,
            Span(self.receipt_wait())
        ))
    }
}

#[async_trait]
impl Link for MsmqLink {
    async fn send(&mut self, messages: &[Outgoing]) -> Result<Confirmation, Fault> {
        // MC-MQSRM 3.1.1.2: a stream ends once all of it is confirmed, and counts in 32 bits.
        self.stream.take_if(|(receipts, sent)| *sent > 0 && receipts.has_reached(*sent));
        if self.stream.as_ref().is_some_and(|(_, sent)| *sent > i32::MAX as u64) {
            return Err(Fault::retry("the MSMQ stream has used up its numbers"));
        }
        let mut sent = Vec::with_capacity(messages.len());
        for outgoing in messages {
            let result = self.send_one(outgoing).await;
            if let Err(SendError::Fault(fault)) = &result {
                self.fault = Some(fault.clone());
            }
            sent.push(result);
        }
        let (deadline, missing) = (Instant::now() + self.receipt_wait(), self.missing_receipt());
        Ok(Box::pin(async move {
            let mut results = Vec::with_capacity(sent.len());
            for awaited in sent {
                results.push(async { receipts(&awaited?, deadline, &missing).await }.await);
            }
            results
        }))
    }
}

async fn receipts(awaited: &Awaited, deadline: Instant, missing: &Fault) -> Result<(), SendError> {
    for (receipts, number) in awaited {
        let reached = timeout_at(deadline, receipts.reach(*number)).await;
        reached.map_err(|_| SendError::Fault(missing.clone()))?;
    }
    Ok(())
}

/// Gives a lane's message the same id each time, so that the receiver drops a repeat. The content
/// is part of it, so that no two different messages can ever pass for one.
fn assign_stable_id(origin: &str, envelope: &mut Envelope, parts: &mut [Part]) {
    let mut context = digest::Context::new(&digest::SHA256);
    let texts = [origin, &envelope.label].map(str::as_bytes);
    for field in texts.into_iter().chain(parts.iter().map(|part| &part.content[..])) {
        context.update(&(field.len() as u64).to_le_bytes());
        context.update(field);
    }
    let digest = context.finish().as_ref().first_chunk().copied().unwrap_or_default();
    let (old, guid) = (envelope.source.to_string(), Uuid::from_bytes(digest));
    (envelope.id, envelope.source) = (MessageId { number: 1, guid }, guid);
    parts.iter_mut().for_each(|part| part.id = part.id.replace(&old, &guid.to_string()));
}
