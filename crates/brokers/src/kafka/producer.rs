//! The producer under both the publisher's links and transactions.
//!
//! A broker refuses a whole record batch for one bad record, or for the batch's own size. A
//! message is rejected only when the broker named it, or when it was a batch by itself. A batch
//! that was too large makes later producers of the destination use smaller ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use forebay_core::{Confirmation, Fault, FaultKind, Outgoing, Rejection, SendError, Timestamp};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, DeliveryResult, Producer as _, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message as _};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::cluster::{REQUEST_TIMEOUT, Topic};
use super::faults::{self, ErrorRecorder};
use super::retention::MaxAge;
use super::{native, on_thread, record, spawn, thread_ended};

/// The default of a broker's `message.max.bytes`.
const BROKER_MAX_BYTES: usize = 1_048_588;
const FIRST_BATCH_BYTES: usize = 1_000_000;
/// More than the framing of a batch with one record.
pub(super) const FRAMING_BYTES: usize = 128;

/// Our code for a message that was too large to be sent at all. No broker gives a producer this
/// code.
const KNOWN_TOO_LARGE: Code = Code::InvalidMessageSize;
const DIAGNOSE_AFTER: Duration = Duration::from_secs(3);
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(5);
const PURGE_EVERY: Duration = Duration::from_millis(100);
/// Each refusal costs a new producer, so for this long larger messages are refused unsent.
const TOO_LARGE_MEMORY: Duration = Duration::from_secs(10);

/// A topic, and what has been learnt about writing to it.
#[derive(Clone)]
pub(super) struct OutputTopic {
    pub topic: Topic,
    batch_bytes: Arc<AtomicUsize>,
    /// The size of the last message that the broker found too large, and when.
    too_large: Arc<Mutex<Option<(usize, Instant)>>>,
}

impl OutputTopic {
    pub fn new(topic: Topic) -> Self {
        let batch_bytes = topic.cluster.number("batch.size").unwrap_or(FIRST_BATCH_BYTES);
        Self { topic, batch_bytes: Arc::new(batch_bytes.into()), too_large: Arc::default() }
    }

    pub fn max_request_bytes(&self) -> usize {
        self.topic.cluster.number("message.max.bytes").unwrap_or(BROKER_MAX_BYTES)
    }

    /// With compression, one message's refusal says nothing of a larger one.
    fn min_refused_bytes(&self) -> Option<usize> {
        let (size_bytes, refused_at) = (*self.too_large.lock())?;
        let plain = matches!(self.topic.cluster.property("compression.type"), None | Some("none"));
        (plain && refused_at.elapsed() < TOO_LARGE_MEMORY).then_some(size_bytes)
    }

    fn message_timeout(&self) -> Duration {
        let given_ms = self.topic.cluster.number("message.timeout.ms").filter(|ms| *ms > 0);
        Duration::from_millis(given_ms.unwrap_or(90_000) as u64)
    }

    fn config(&self, transactional_id: Option<&str>, batch_bytes: usize) -> ClientConfig {
        let mut config = self.topic.cluster.config(&[
            ("message.max.bytes", &self.max_request_bytes()),
            ("partitioner", &"murmur2_random"),
        ]);
        config
            .set("batch.size", batch_bytes.to_string())
            // The caller limits how much is unconfirmed.
            .set("queue.buffering.max.messages", "0")
            .set("queue.buffering.max.kbytes", i32::MAX.to_string());
        if let Some(id) = transactional_id {
            config.set("transactional.id", id).set("enable.idempotence", "true");
            return config;
        }
        config.set("message.timeout.ms", self.message_timeout().as_millis().to_string());
        // Nothing may overtake a batch that failed and will be sent again.
        if self.topic.cluster.property("enable.idempotence") == Some("false") {
            config.remove("max.in.flight").set("max.in.flight.requests.per.connection", "1");
        } else {
            config.set("enable.idempotence", "true").set("enable.gapless.guarantee", "true");
        }
        config
    }
}

pub(super) type Client = native::WithTokenSlot<BaseProducer<DeliveryReports>>;

/// Dropping it discards what it has not sent.
pub(super) struct Producer {
    client: Arc<Client>,
    max_age: MaxAge,
    next_ticket: usize,
}

impl Producer {
    /// Connects, and checks that the topic exists.
    pub async fn open(output: &OutputTopic, transactional_id: Option<&str>) -> Result<Self, Fault> {
        let batch_bytes = output.batch_bytes.load(Ordering::Relaxed);
        let config = output.config(transactional_id, batch_bytes);
        let output = output.clone();
        on_thread(move || {
            let topic = output.topic.clone();
            let reports = DeliveryReports {
                output,
                batch_bytes,
                error_recorder: ErrorRecorder::default(),
                sends: Mutex::default(),
                failed: AtomicBool::new(false),
                dropped: AtomicBool::new(false),
            };
            let client: Client = topic.cluster.client(&config, reports)?;
            let poll_events = || client.poll(Duration::from_millis(5));
            topic.connect(client.client(), &client.context().error_recorder, poll_events)?;
            // The right to write does not come with the right to read the settings.
            let settings = native::settings(client.client(), &topic.name, SETTINGS_TIMEOUT);
            let max_age = MaxAge::of(&settings.unwrap_or_default());
            let producer = Self { client: Arc::new(client), max_age, next_ticket: 0 };
            let client = Arc::clone(&producer.client);
            spawn("kafka-reports", move || poll_delivery_reports(client))?;
            Ok(producer)
        })
        .await
    }

    pub fn send(&mut self, messages: &[Outgoing]) -> Confirmation {
        let (reports, count) = (self.client.context(), messages.len());
        if count == 0 {
            return Box::pin(std::future::ready(Vec::new()));
        }
        if let Err(fault) = reports.output.topic.cluster.check_token() {
            // No later message may overtake these.
            reports.failed.store(true, Ordering::Relaxed);
            return Box::pin(std::future::ready(vec![Err(SendError::Fault(fault)); count]));
        }
        let (done, mut results) = oneshot::channel();
        let first = self.next_ticket;
        self.next_ticket += count;
        let send = PendingSend {
            sent_at: Instant::now(),
            count,
            unanswered: count,
            failures: Vec::new(),
            done,
        };
        reports.sends.lock().insert(first, send);

        // No message may overtake one that will be sent again.
        let mut stopped_by = reports.failed.load(Ordering::Relaxed).then_some(Code::PurgeQueue);
        let min_refused_bytes = reports.output.min_refused_bytes();
        let (max_age, now) = (self.max_age, Timestamp::now());
        let is_too_old = |time| max_age.is_past(time, now);
        for (ticket, Outgoing { message, .. }) in (first..).zip(messages) {
            let code = stopped_by.or_else(|| {
                if min_refused_bytes.is_some_and(|least| record::size_bytes(message) >= least) {
                    return Some(KNOWN_TOO_LARGE);
                }
                let topic = &reports.output.topic.name;
                let record = record::of_message(topic, message, ticket, is_too_old);
                let (error, _) = self.client.send(record).err()?;
                Some(error.rdkafka_error_code().unwrap_or(Code::Fail))
            });
            if let Some(code) = code {
                let too_large = matches!(code, KNOWN_TOO_LARGE | Code::MessageSizeTooLarge);
                stopped_by = (!too_large).then_some(code);
                let code = if too_large { KNOWN_TOO_LARGE } else { code };
                reports.record_result(ticket, Some((code, record::size_bytes(message))));
            }
        }
        let client = Arc::clone(&self.client);
        Box::pin(async move {
            loop {
                match timeout(PURGE_EVERY, &mut results).await {
                    Ok(Ok(results)) => return results,
                    Ok(Err(_)) => return vec![Err(SendError::Fault(thread_ended())); count],
                    // Batches that were in flight behind a failed one are queued again, and would
                    // stay there until they time out.
                    Err(_) if client.context().failed.load(Ordering::Relaxed) => {
                        native::purge_without_waiting(client.client());
                    }
                    Err(_) => {}
                }
            }
        })
    }

    /// Makes a call that blocks. librdkafka does not always keep to the call's own time limit.
    pub async fn call(
        &self,
        call: impl FnOnce(&Client) -> KafkaResult<()> + Send + 'static,
    ) -> Result<(), Fault> {
        let client = Arc::clone(&self.client);
        let called = on_thread(move || {
            let reports = client.context();
            call(&client)
                .map_err(|error| reports.error_recorder.explain(&reports.output.topic, &error))
        });
        timeout(REQUEST_TIMEOUT * 2, called)
            .await
            .unwrap_or_else(|_| Err(self.client.context().timeout_fault()))
    }

    /// Whether a new producer would make smaller batches than this one.
    pub fn is_outdated(&self) -> bool {
        let reports = self.client.context();
        reports.output.batch_bytes.load(Ordering::Relaxed) < reports.batch_bytes
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        native::purge_without_waiting(self.client.client());
        self.client.context().dropped.store(true, Ordering::Relaxed);
    }
}

/// Keeps the client until it is the last to hold it, so that it is destroyed on this thread.
fn poll_delivery_reports(client: Arc<Client>) {
    while !client.context().dropped.load(Ordering::Relaxed) || Arc::strong_count(&client) > 1 {
        client.poll(Duration::from_secs(1));
        let reports = client.context();
        let oldest = reports.sends.lock().values().next().map(|send| send.sent_at);
        let waited = oldest.map_or(Duration::ZERO, |sent_at| sent_at.elapsed());
        if waited > reports.output.message_timeout() + REQUEST_TIMEOUT {
            reports.fail_all(&reports.timeout_fault());
        } else if waited > DIAGNOSE_AFTER
            && let Some(fault) = diagnose(&client)
        {
            reports.fail_all(&fault);
        }
    }
}

/// librdkafka waits out a deleted topic or a cluster that is down, until its messages time out.
/// A broker that is merely slow is left to that.
fn diagnose(client: &Client) -> Option<Fault> {
    let DeliveryReports { output: OutputTopic { topic, .. }, error_recorder, .. } =
        &**client.context();
    if let Err(fault) = topic.cluster.check_token() {
        return Some(fault);
    }
    match client.client().fetch_metadata(Some(&topic.name), Duration::from_secs(1)) {
        Ok(metadata) => {
            error_recorder.forget();
            let fault = faults::of_code(topic, metadata.topics().first()?.error()?.into(), "");
            Some(fault).filter(|fault| fault.kind == FaultKind::Halt)
        }
        Err(error) => {
            error_recorder.saw_every_broker_fail().then(|| error_recorder.explain(topic, &error))
        }
    }
}

struct PendingSend {
    sent_at: Instant,
    count: usize,
    unanswered: usize,
    failures: Vec<Failure>,
    done: oneshot::Sender<Vec<Result<(), SendError>>>,
}

struct Failure {
    index: usize,
    code: Code,
    size_bytes: usize,
}

/// Collects the brokers' answers.
pub(super) struct DeliveryReports {
    output: OutputTopic,
    /// The most that this producer puts into a batch of several records.
    batch_bytes: usize,
    error_recorder: ErrorRecorder,
    /// By the ticket of their first message.
    sends: Mutex<BTreeMap<usize, PendingSend>>,
    /// Whether a message failed after it was queued.
    failed: AtomicBool,
    dropped: AtomicBool,
}

impl DeliveryReports {
    fn record_result(&self, ticket: usize, failure: Option<(Code, usize)>) {
        let mut sends = self.sends.lock();
        let Some((&first, send)) = sends.range_mut(..=ticket).next_back() else { return };
        if let Some((code, size_bytes)) = failure {
            send.failures.push(Failure { index: ticket - first, code, size_bytes });
        }
        send.unanswered -= 1;
        if send.unanswered == 0
            && let Some(send) = sends.remove(&first)
        {
            drop(sends);
            let mut results = vec![Ok(()); send.count];
            for failure in &send.failures {
                results[failure.index] = Err(self.classify(failure));
            }
            let _ = send.done.send(results);
        }
    }

    fn timeout_fault(&self) -> Fault {
        self.error_recorder.explain_code(&self.output.topic, Code::OperationTimedOut)
    }

    fn fail_all(&self, fault: &Fault) {
        self.failed.store(true, Ordering::Relaxed);
        for send in std::mem::take(&mut *self.sends.lock()).into_values() {
            let _ = send.done.send(vec![Err(SendError::Fault(fault.clone())); send.count]);
        }
    }

    fn classify(&self, &Failure { code, size_bytes, .. }: &Failure) -> SendError {
        const TOO_LARGE: &str = "it is larger than the topic's `max.message.bytes`";
        let topic = &self.output.topic;
        let rejected = |why: &str| {
            SendError::Rejected(Rejection::new(format!("{topic} refused the message: {why}")))
        };
        match code {
            Code::InvalidRecord => rejected("it is invalid there; a compacted topic needs a key"),
            Code::InvalidTimestamp => rejected(
                "its time is outside the topic's `message.timestamp.before.max.ms` or \
                 `message.timestamp.after.max.ms`",
            ),
            KNOWN_TOO_LARGE => rejected(TOO_LARGE),
            Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => {
                if size_bytes + FRAMING_BYTES / 2 >= self.batch_bytes {
                    *self.output.too_large.lock() = Some((size_bytes, Instant::now()));
                    return rejected(TOO_LARGE);
                }
                self.output.batch_bytes.fetch_min(self.batch_bytes / 4, Ordering::Relaxed);
                SendError::Fault(Fault::retry(format!(
                    "{topic} refused a batch of up to {} bytes; trying smaller ones",
                    self.batch_bytes
                )))
            }
            Code::InvalidDifferentRecord | Code::PurgeQueue => SendError::Fault(Fault::retry(
                format!("{topic} did not take an earlier message; sending the later ones again"),
            )),
            _ => SendError::Fault(self.error_recorder.explain_code(topic, code)),
        }
    }
}

impl ProducerContext for DeliveryReports {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: usize) {
        let failure = result.as_ref().err().map(|(error, record)| {
            let mut size_bytes = record.payload_len() + record.key().map_or(0, <[u8]>::len);
            let _ = native::each_header(record, |name, value| {
                size_bytes += name.len() + value.map_or(0, <[u8]>::len);
            });
            let code = error.rdkafka_error_code().unwrap_or(Code::Fail);
            let failed_for_another = native::failed_for_another(record);
            self.failed.store(true, Ordering::Relaxed);
            (if failed_for_another { Code::InvalidDifferentRecord } else { code }, size_bytes)
        });
        self.record_result(ticket, failure);
    }
}

impl ClientContext for DeliveryReports {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, line: &str) {
        self.error_recorder.log(level, facility, line);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.error_recorder.error(error, reason);
    }
}
