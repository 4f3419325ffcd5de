//! Between Kafka's records and messages. A null, an empty and any other value stay distinct, in
//! the body, the key and each header.

use bytes::{Bytes, BytesMut};
use forebay_core::{Header, Identity, Incoming, Message, Timestamp, Value};
use rdkafka::Message as _;
use rdkafka::message::{BorrowedMessage, OwnedHeaders};
use rdkafka::producer::BaseRecord;

use super::native;
use super::retention::TIME_HEADER;

pub(super) struct Fetched {
    pub incoming: Incoming,
    pub partition: i32,
    pub offset: i64,
    pub epoch: Option<i32>,
    pub size_bytes: usize,
}

/// Copies records out of librdkafka's buffers, many to an allocation.
pub(super) struct RecordReader {
    topic: String,
    block: BytesMut,
}

impl RecordReader {
    const BLOCK_BYTES: usize = 64 << 10;

    pub fn new(topic: &str) -> Self {
        Self { topic: topic.to_owned(), block: BytesMut::new() }
    }

    pub fn read(&mut self, record: &BorrowedMessage<'_>, identity: Identity) -> Incoming {
        let (partition, offset) = (record.partition(), record.offset());
        let mut message = Message::default();
        message.body = record.payload().map(|body| self.copy(body));
        message.key = record.key().map(|key| self.copy(key));
        message.id = Some(self.id(partition, offset));
        let micros = record.timestamp().to_millis().and_then(|millis| millis.checked_mul(1000));
        message.published_at = micros.map(Timestamp::from_micros);
        message.properties =
            vec![Header::new("partition", partition), Header::new("offset", offset)];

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

    fn id(&self, partition: i32, offset: i64) -> String {
        let (mut first, mut second) = (itoa::Buffer::new(), itoa::Buffer::new());
        [&self.topic, ":", first.format(partition), ":", second.format(offset)].concat()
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
