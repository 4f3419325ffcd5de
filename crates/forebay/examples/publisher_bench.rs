//! The contenders of `scripts/bench publisher-kafka` and `publisher-rabbitmq`: Forebay's persistent
//! publisher, and the client library under it, used bare with the same guarantees.
//!
//! `publisher_bench forebay|bare kafka|rabbitmq BROKER NAME FILE` publishes each line of the file,
//! and prints the seconds from the first message to the last confirmation.

use std::collections::VecDeque;
use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use forebay::{Connection, Message};
use futures::future::try_join_all;
use lapin::options::BasicPublishOptions;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};

/// The most messages that a contender may leave unconfirmed.
const CAPACITY: usize = 100_000;
const PATIENCE: Duration = Duration::from_secs(600);

type Outcome<T> = Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> Outcome<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [contender, kind, broker, name, file] = &arguments[..] else {
        return Err("usage: publisher_bench forebay|bare kafka|rabbitmq BROKER NAME FILE".into());
    };
    let text: &'static str = std::fs::read_to_string(file)?.leak();
    let bodies: Vec<&'static [u8]> = text.lines().map(str::as_bytes).collect();
    let elapsed = match (contender.as_str(), kind.as_str()) {
        ("forebay", _) => forebay(kind, broker, name, &bodies).await?,
        (_, "kafka") => bare_kafka(broker, name, &bodies)?,
        _ => bare_rabbitmq(broker, name, &bodies).await?,
    };
    println!("{}", elapsed.as_secs_f64());
    Ok(())
}

async fn forebay(
    kind: &str,
    broker: &str,
    name: &str,
    bodies: &[&'static [u8]],
) -> Outcome<Duration> {
    let key = if kind == "kafka" { "brokers" } else { "url" };
    let connection = Connection::builder(kind).set(key, broker).build()?;
    let builder = connection.persistent_publisher(name).on_back_pressure_wait(CAPACITY);
    let publisher = builder.build().await?;
    let started = Instant::now();
    for body in bodies {
        publisher.publish(Message::new(Bytes::from_static(body))).await?;
    }
    assert_eq!(publisher.terminate(PATIENCE).await.sent, bodies.len() as u64);
    Ok(started.elapsed())
}

#[derive(Default)]
struct Confirmed(AtomicUsize);

impl rdkafka::ClientContext for Confirmed {}

impl ProducerContext for Confirmed {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        self.0.fetch_add(result.is_ok().into(), Ordering::Relaxed);
    }
}

/// A callback for each message, which is cheaper than the library's futures.
fn bare_kafka(brokers: &str, topic: &str, bodies: &[&[u8]]) -> Outcome<Duration> {
    let producer: ThreadedProducer<Confirmed> = rdkafka::ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("enable.idempotence", "true")
        .set("queue.buffering.max.messages", CAPACITY.to_string())
        .create_with_context(Confirmed::default())?;
    producer.client().fetch_metadata(Some(topic), PATIENCE)?;
    let started = Instant::now();
    for body in bodies {
        while let Err((error, _)) = producer.send(BaseRecord::<(), _>::to(topic).payload(*body)) {
            if error != KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull) {
                return Err(error.into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    // `flush` looks only every 100 ms, which would count against this contender.
    while producer.in_flight_count() > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(producer.context().0.load(Ordering::Relaxed), bodies.len());
    Ok(started.elapsed())
}

/// Writes a thousand at a time, which is faster than awaiting each write.
async fn bare_rabbitmq(url: &str, queue: &str, bodies: &[&'static [u8]]) -> Outcome<Duration> {
    let connection = lapin::Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    let mandatory = BasicPublishOptions { mandatory: true, immediate: false };
    let persistent = lapin::BasicProperties::default().with_delivery_mode(2);
    let mut unconfirmed = VecDeque::new();
    let started = Instant::now();
    let mut chunks = bodies.chunks(1000).peekable();
    while let Some(chunk) = chunks.next() {
        let publish = |body: &&'static [u8]| {
            channel.basic_publish("".into(), queue.into(), mandatory, body, persistent.clone())
        };
        unconfirmed.extend(try_join_all(chunk.iter().map(publish)).await?);
        let allowed = if chunks.peek().is_some() { CAPACITY - chunk.len() } else { 0 };
        for confirm in unconfirmed.drain(..unconfirmed.len().saturating_sub(allowed)) {
            assert!(matches!(confirm.await?, lapin::Confirmation::Ack(None)));
        }
    }
    let elapsed = started.elapsed();
    connection.close(200, "OK".into()).await?;
    Ok(elapsed)
}
