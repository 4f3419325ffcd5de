//! What SQS can carry, and the way between its messages and ours.

use aws_sdk_sqs::error::BuildError;
use aws_sdk_sqs::primitives::Blob;
use aws_sdk_sqs::types::{
    self, MessageAttributeValue, MessageSystemAttributeName as System,
    SendMessageBatchRequestEntry as Entry,
};
use forebay_core::{EmptyBody, Header, Limits, Message, Outgoing, Timestamp, Value};

/// For one message, and for all in one request.
pub(super) const MAX_BYTES: usize = 1 << 20;
/// The group of messages without a key, since a FIFO queue insists on one.
const NO_KEY: &str = "forebay-no-key";

pub(super) fn limits(fifo: bool) -> Limits {
    Limits {
        // The name of the type counts.
        header_overhead_bytes: "String".len(),
        takes_body: |body| str::from_utf8(body).is_ok_and(is_xml_text),
        empty_body: EmptyBody::Refused,
        tombstones: false,
        // On a standard queue a group would turn on fair queuing, which orders nothing.
        takes_key: if fifo { is_group } else { |_| false },
        max_headers: 10,
        repeated_headers: false,
        takes_header_name,
        takes_header_value: |value| match value {
            Value::Text(text) => !text.is_empty() && is_xml_text(text),
            Value::Bytes(bytes) => !bytes.is_empty(),
            Value::I64(_) => true,
            // SQS trims a number's trailing zeros.
            Value::Decimal { unscaled, scale } => (1..=38).contains(scale) && unscaled % 10 != 0,
            _ => false,
        },
        ..Limits::new("SQS", MAX_BYTES)
    }
}

fn is_group(key: &[u8]) -> bool {
    let legal = (1..=128).contains(&key.len()) && key.iter().all(u8::is_ascii_graphic);
    legal && key != NO_KEY.as_bytes()
}

fn is_xml_text(text: &str) -> bool {
    let control = |byte: u8| byte < b' ' && !matches!(byte, b'\t' | b'\n' | b'\r');
    !text.bytes().any(control) && (text.is_ascii() || !text.contains(['\u{FFFE}', '\u{FFFF}']))
}

fn takes_header_name(name: &str) -> bool {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    let reserved = name.split_once('.').is_some_and(|(first, _)| {
        first.eq_ignore_ascii_case("aws") || first.eq_ignore_ascii_case("amazon")
    });
    let mut parts = name.split('.');
    name.len() <= 256 && !reserved && parts.all(|part| !part.is_empty() && part.bytes().all(legal))
}

/// The entry's id is `index`. The message must fit the [`limits`].
pub(super) fn entry(index: usize, outgoing: &Outgoing, fifo: bool) -> Result<Entry, BuildError> {
    let message = &outgoing.message;
    let text = |bytes: &[u8]| str::from_utf8(bytes).map(str::to_owned).map_err(BuildError::other);
    let group = message.key.as_deref().map(text).transpose()?;
    let mut entry = Entry::builder()
        .id(index.to_string())
        .message_body(text(message.body.as_deref().unwrap_or_default())?)
        .set_message_group_id(group.or_else(|| fifo.then(|| NO_KEY.to_owned())))
        .set_message_deduplication_id(fifo.then(|| deduplication_id(outgoing)));
    for header in &message.headers {
        let attribute = MessageAttributeValue::builder();
        let attribute = match &header.value {
            Value::Bytes(bytes) => {
                attribute.data_type("Binary").binary_value(Blob::new(&bytes[..]))
            }
            Value::Text(text) => attribute.data_type("String").string_value(text),
            number => attribute.data_type("Number").string_value(number.to_text()),
        };
        entry = entry.message_attributes(&header.name, attribute.build()?);
    }
    entry.build()
}

/// The checksum keeps apart what shares an origin: two lanes' forms of one message, and the
/// messages of a restored data folder.
fn deduplication_id(outgoing: &Outgoing) -> String {
    let body = outgoing.message.body.as_deref().unwrap_or_default();
    match outgoing.origin {
        Some(origin) => format!("{origin}-{:08x}", crc32fast::hash(body)),
        None => format!("{:016x}{:016x}", fastrand::u64(..), fastrand::u64(..)),
    }
}

pub(super) fn read(received: types::Message) -> Message {
    let mut system = received.attributes.unwrap_or_default();
    let mut message = Message::new(received.body.unwrap_or_default());
    message.id = received.message_id;
    let group = system.remove(&System::MessageGroupId);
    message.key = group.filter(|group| group != NO_KEY).map(Into::into);
    let sent_ms = system.get(&System::SentTimestamp).and_then(|text| text.parse::<i64>().ok());
    message.published_at = sent_ms.and_then(|ms| ms.checked_mul(1000)).map(Timestamp::from_micros);

    let attributes = received.message_attributes.into_iter().flatten();
    message.headers =
        attributes.map(|(name, value)| Header::new(name, read_value(value))).collect();
    message.headers.sort_by(|a, b| a.name.cmp(&b.name));
    for (attribute, name) in [
        (System::ApproximateReceiveCount, "receive_count"),
        (System::SenderId, "sender_id"),
        (System::SequenceNumber, "sequence_number"),
        (System::MessageDeduplicationId, "deduplication_id"),
        (System::AwsTraceHeader, "trace_header"),
    ] {
        message.properties.extend(system.remove(&attribute).map(|text| Header::new(name, text)));
    }
    forebay_core::restore(&mut message);
    message
}

/// A number stays text unless one of our types gives back its very digits.
fn read_value(attribute: MessageAttributeValue) -> Value {
    let Some(text) = attribute.string_value else {
        return attribute.binary_value.map_or(Value::Null, |blob| blob.into_inner().into());
    };
    let kind = if text.contains('.') { "decimal" } else { "int64" };
    let number = attribute.data_type.starts_with("Number").then(|| Value::from_text(kind, &text));
    number.flatten().filter(|number| number.to_text() == text).unwrap_or(Value::Text(text))
}

#[cfg(test)]
mod tests {
    use forebay_core::{Origin, SpoolId};

    use super::*;

    #[test]
    fn reserved_and_malformed_attribute_names_are_not_taken() {
        for name in ["", "AWS.x", "amazon.y", ".a", "a.", "a..b", "a b", "é", &"a".repeat(257)] {
            assert!(!takes_header_name(name), "{name}");
        }
        assert!(["aws", "awsx.y", "a.b-c_1"].into_iter().all(takes_header_name));
    }

    #[test]
    fn only_xml_characters_go_unencoded() {
        let takes_body = limits(false).takes_body;
        assert!(takes_body("a\tb\r\n😀\u{7F}".as_bytes()));
        assert!(
            ![&b"a\0"[..], b"\xFF", b"\x1B", "\u{FFFE}".as_bytes()].into_iter().any(takes_body)
        );
    }

    #[test]
    fn a_number_never_loses_a_digit() {
        let number = |text| {
            let attribute = MessageAttributeValue::builder().data_type("Number").string_value(text);
            read_value(attribute.build().unwrap())
        };
        assert_eq!(number("-7"), Value::I64(-7));
        assert_eq!(number("1.25"), Value::Decimal { unscaled: 125, scale: 2 });
        for text in ["007", "1e3", "12345678901234567890123"] {
            assert_eq!(number(text), Value::from(text));
        }
    }

    #[test]
    fn only_a_repeat_of_the_same_message_shares_its_deduplication_id() {
        let id = |seq, body: &'static str| {
            let origin = Some(Origin { spool: SpoolId(1), seq, row: 0 });
            deduplication_id(&Outgoing { message: Message::new(body), origin })
        };
        assert_eq!(id(1, "a"), "0000000000000001-1-0-e8b7be43");
        assert_ne!(id(1, "a"), id(2, "a"));
        assert_ne!(id(1, "a"), id(1, "b"));
    }
}
