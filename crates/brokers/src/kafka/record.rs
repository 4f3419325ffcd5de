//! Between Kafka's records and messages. A null, an empty and any other value stay distinct, in
//! the body, the key and each header.

use bytes::{Bytes, BytesMut};
use forebay_core::{Header, Identity, Incoming, Message, Timestamp, Value};
use parking_lot::Mutex;
use rdkafka::Message as _;
use rdkafka::message::{BorrowedMessage, OwnedHeaders};
use rdkafka::producer::BaseRecord;

use super::native;
use super::retention::TIME_HEADER;

const PARTITION: &str = "partition";
const OFFSET: &str = "offset";

pub(super) struct Fetched {
    pub incoming: Incoming,
    pub partition: i32,
    pub offset: i64,
    pub epoch: Option<i32>,
    pub size_bytes: usize,
}

/// A record's id and properties, which take four allocations.
type Label = (String, Vec<Header>);

/// The labels of messages that are stored. Writing over one costs much less than to allocate it on
/// one thread and free it on another.
#[derive(Default)]
pub(super) struct SpareLabels(Mutex<Vec<Label>>);

impl SpareLabels {
    pub fn keep(&self, stored: Vec<Incoming>) {
        // A note from another Forebay replaces them with those of its own source.
        let label = |Incoming { message, .. }| match &message.properties[..] {
            [first, second] if first.name == PARTITION && second.name == OFFSET => {
                Some((message.id?, message.properties))
            }
            _ => None,
        };
        let mut labels = Vec::with_capacity(stored.len());
        labels.extend(stored.into_iter().filter_map(label));
        self.0.lock().append(&mut labels);
    }

    pub fn clear(&self) {
        *self.0.lock() = Vec::new();
    }
}

/// Copies records out of librdkafka's buffers, many to an allocation.
pub(super) struct RecordReader {
    topic: String,
    block: BytesMut,
    labels: Vec<Label>,
}

impl RecordReader {
    const BLOCK_BYTES: usize = 64 << 10;

    pub fn new(topic: &str) -> Self {
        Self { topic: topic.to_owned(), block: BytesMut::new(), labels: Vec::new() }
    }

    /// Takes enough labels for the next few records, if there are any.
    pub fn restock(&mut self, spare: &SpareLabels) {
        const STOCK: usize = 1024;
        let mut spare = spare.0.lock();
        let from = spare.len().saturating_sub(STOCK.saturating_sub(self.labels.len()));
        self.labels.extend(spare.drain(from..));
    }

    pub fn read(&mut self, record: &BorrowedMessage<'_>, identity: Identity) -> Incoming {
        let (partition, offset) = (record.partition(), record.offset());
        let mut message = Message::default();
        message.body = record.payload().map(|body| self.copy(body));
        message.key = record.key().map(|key| self.copy(key));
        let (id, properties) = self.label(partition, offset);
        (message.id, message.properties) = (Some(id), properties);
        let micros = record.timestamp().to_millis().and_then(|millis| millis.checked_mul(1000));
        message.published_at = micros.map(Timestamp::from_micros);

        let mut defect = None;
        let parsed = native::each_header(record, |name, value| {
            let name = str::from_utf8(name).map(str::to_owned).unwrap_or_else(|_| {
                let escaped = name.escape_ascii().to_string();
                defect = Some(format!("the name of the header `{escaped}` is not UTF-8"));
                escaped
            });
            message.headers.push(Header::new(name, value.map_or(Value::Null, Value::from_untyped)));
        });
        if let Err(code) = parsed {
            defect = Some(format!("the record's headers cannot be read: {code}"));
        }
        forebay_core::restore(&mut message);
        Incoming { defect, ..Incoming::new(message, identity) }
    }

    fn copy(&mut self, bytes: &[u8]) -> Bytes {
        if self.block.capacity() < bytes.len() {
            self.block = BytesMut::with_capacity(bytes.len().max(Self::BLOCK_BYTES));
        }
        self.block.extend_from_slice(bytes);
        self.block.split().freeze()
    }

    fn label(&mut self, partition: i32, offset: i64) -> Label {
        let (mut id, mut properties) = self.labels.pop().unwrap_or_else(|| {
            let properties = [PARTITION, OFFSET].map(|name| Header::new(name, Value::Null));
            (String::with_capacity(self.topic.len() + 16), properties.into())
        });
        let (mut first, mut second) = (itoa::Buffer::new(), itoa::Buffer::new());
        id.clear();
        id.extend([&self.topic, ":", first.format(partition), ":", second.format(offset)]);
        (properties[0].value, properties[1].value) = (partition.into(), offset.into());
        (id, properties)
    }
}

/// `ticket` comes back with the broker's answer. `is_too_old` says which times retention has passed.
pub(super) fn of_message<'a>(
    topic: &'a str,
    message: &'a Message,
    ticket: usize,
    is_too_old: impl Fn(Timestamp) -> bool,
) -> BaseRecord<'a, [u8], [u8], usize> {
    let mut time = message.published_at;
    let mut headers = (!message.headers.is_empty()).then(|| headers(&message.headers));
    if let Some(old) = time.take_if(|time| is_too_old(*time)) {
        let text = Value::Timestamp(old).to_text().into_owned();
        let header = rdkafka::message::Header { key: TIME_HEADER, value: Some(&text) };
        headers = Some(headers.unwrap_or_default().insert(header));
    }
    BaseRecord {
        topic,
        partition: None,
        payload: message.body.as_deref(),
        key: message.key.as_deref(),
        // Kafka has no times before 1970. Without one, a record gets the present.
        timestamp: time.map(|time| time.as_micros() / 1000).filter(|ms| *ms > 0),
        headers,
        delivery_opaque: ticket,
    }
}

/// The bytes of a message that go into its record.
pub(super) fn size_bytes(message: &Message) -> usize {
    let header_bytes = |header: &Header| match &header.value {
        Value::Null => header.name.len(),
        value => header.name.len() + value.size_bytes(),
    };
    let parts = [&message.body, &message.key].into_iter().flatten().map(Bytes::len);
    parts.chain(message.headers.iter().map(header_bytes)).sum()
}

fn headers(headers: &[Header]) -> OwnedHeaders {
    headers.iter().fold(OwnedHeaders::new_with_capacity(headers.len()), |all, header| {
        let text;
        let value = match &header.value {
            Value::Null => None,
            Value::Bytes(bytes) => Some(&bytes[..]),
            other => {
                text = other.to_text();
                Some(text.as_bytes())
            }
        };
        all.insert(rdkafka::message::Header { key: &header.name, value })
    })
}
