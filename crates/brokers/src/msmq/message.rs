//! Between Forebay's message and MSMQ's.
//!
//! MSMQ has no headers, so they travel as JSON in its extension property. That is a stored
//! format: one that is newer, or someone else's, stays as it came in the property `extension`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use forebay_core::{Header, Limits, Message, Value};
use serde::Deserialize;
use serde_json::{Map, json};

use super::envelope::{CLASS_NORMAL, Envelope, MessageId};
use super::mime::Part;
use super::settings::queue_in;

/// For a whole request's body.
pub(super) const MAX_WIRE_BYTES: usize = 4 << 20;
/// Windows counts the envelope, and the properties that it makes of it, towards its limit.
const ENVELOPE_ROOM_BYTES: usize = 32 << 10;
const MAX_LABEL_UNITS: usize = 249;
const CORRELATION_BYTES: usize = 20;
const EXTENSION_VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Extension {
    forebay: u32,
    headers: Map<String, serde_json::Value>,
    /// The message's own extension, in base64.
    extension: Option<String>,
}

pub(super) fn limits() -> Limits {
    Limits {
        header_overhead_bytes: r#""":"","#.len(),
        tombstones: false,
        takes_key: |_| false,
        repeated_headers: false,
        takes_header_value: |value| matches!(value, Value::Text(_)),
        takes_property: |it| {
            set_property(&mut Envelope::new("", MessageId::NONE), it).is_some()
                || own_extension(it).is_some()
        },
        ..Limits::new("MSMQ", MAX_WIRE_BYTES - ENVELOPE_ROOM_BYTES)
    }
}

/// `None` if the envelope has no field that would give this value back.
fn set_property(envelope: &mut Envelope, property: &Header) -> Option<()> {
    let is_plain = |text: &str, max_units: usize| {
        (1..=max_units).contains(&text.encode_utf16().count())
            && text.trim() == text
            && !text.contains(|it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}'))
    };
    // The specification allows 64 bits, and Windows keeps 32.
    let number = |value: &Value| value.to_text().parse::<u32>().ok().map(u64::from);
    match (property.name.as_str(), &property.value) {
        ("subject", Value::Text(label)) if is_plain(label, MAX_LABEL_UNITS) => {
            envelope.label.clone_from(label);
        }
        ("reply_to", Value::Text(queue)) if is_plain(queue, 1024) => {
            let is_format_name = ["DIRECT=", "PRIVATE=", "PUBLIC="].map(|it| queue.starts_with(it));
            envelope.reply_to = Some(match queue_in(queue) {
                Some(_) => queue.clone(),
                None => is_format_name.contains(&true).then(|| format!("MSMQ:{queue}"))?,
            });
        }
        ("correlation_id", Value::Bytes(id))
            if id.len() == CORRELATION_BYTES && id.iter().any(|byte| *byte != 0) =>
        {
            envelope.correlation = Some(id.to_vec());
        }
        ("priority", value) => {
            envelope.priority = value.to_text().parse().ok().filter(|it| *it <= 7)?;
        }
        ("app_specific", value) => envelope.app_specific = number(value)?,
        ("body_type", value) => envelope.body_type = number(value)?,
        _ => return None,
    }
    Some(())
}

fn own_extension(property: &Header) -> Option<&Bytes> {
    match &property.value {
        Value::Bytes(bytes) if property.name == "extension" => Some(bytes),
        _ => None,
    }
}

/// Puts the message's properties into the envelope, and returns its attachments.
pub(super) fn write(message: &Message, envelope: &mut Envelope) -> Vec<Part> {
    for property in message.properties.iter().rev() {
        set_property(envelope, property);
    }
    let own = message.properties.iter().find_map(own_extension);
    let extension = if message.headers.is_empty() && own.and_then(unpack).is_none() {
        own.cloned()
    } else {
        let headers = message.headers.iter().map(|it| (it.name.clone(), json!(it.value.to_text())));
        let mut packed = json!({"forebay": EXTENSION_VERSION, "headers": Map::from_iter(headers)});
        if let Some(own) = own {
            packed["extension"] = BASE64_STANDARD.encode(own).into();
        }
        Some(packed.to_string().into())
    };
    let parts = [("body", message.body.clone()), ("extension", extension)];
    let part = |(name, content): (&str, Option<Bytes>)| {
        let content = content.filter(|content| !content.is_empty())?;
        Some(Part { id: format!("{name}@{}", envelope.source), content })
    };
    parts.into_iter().filter_map(part).collect()
}

fn unpack(extension: &Bytes) -> Option<(Vec<Header>, Option<Bytes>)> {
    let packed = serde_json::from_slice::<Extension>(extension).ok();
    let packed = packed.filter(|it| it.forebay == EXTENSION_VERSION)?;
    let own = packed.extension.map(|text| BASE64_STANDARD.decode(text)).transpose().ok()?;
    let headers = packed.headers.iter().map(|(name, text)| Some(Header::new(name, text.as_str()?)));
    Some((headers.collect::<Option<_>>()?, own.map(Bytes::from)))
}

pub(super) fn read(envelope: &Envelope, attachments: Vec<Part>) -> Message {
    let mut message = Message::default();
    let Envelope { id, label, reply_to, correlation, .. } = envelope;
    message.id = (*id != MessageId::NONE).then(|| format!("{}\\{}", id.guid, id.number));
    message.published_at = envelope.sent_at;
    let reply_to = reply_to.as_deref().map(|via| via.strip_prefix("MSMQ:").unwrap_or(via));
    let properties = [
        ("subject", (!label.is_empty()).then(|| label.as_str().into())),
        ("reply_to", reply_to.map(Value::from)),
        ("correlation_id", correlation.clone().map(Value::from)),
        ("priority", Some(Value::U8(envelope.priority))),
        ("app_specific", Some(envelope.app_specific.into())),
        ("body_type", Some(envelope.body_type.into())),
        ("class", (envelope.class != CLASS_NORMAL).then_some(Value::U16(envelope.class))),
    ];
    let present = |(name, value): (&str, Option<Value>)| Some(Header::new(name, value?));
    message.properties = properties.into_iter().filter_map(present).collect();
    for Part { id, content } in attachments {
        match id.to_ascii_lowercase().split('@').next().unwrap_or_default() {
            "body" | "" if message.body.is_none() => message.body = Some(content),
            "extension" => {
                let (headers, own) = unpack(&content).unwrap_or((Vec::new(), Some(content)));
                message.headers.extend(headers);
                message.properties.extend(own.map(|own| Header::new("extension", own)));
            }
            _ => message.properties.push(Header::new("attachment", content)),
        }
    }
    message.body.get_or_insert_default();
    forebay_core::restore(&mut message);
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    fn there_and_back(message: &Message) -> Message {
        let (mut adapted, mut envelope) = (message.clone(), Envelope::new("x", MessageId::NONE));
        limits().adapt(&mut adapted).unwrap();
        let parts = write(&adapted, &mut envelope);
        read(&Envelope::parse(envelope.to_xml().as_bytes()).unwrap(), parts)
    }

    #[test]
    fn a_property_comes_back_whether_or_not_msmq_has_room_for_it() {
        let look_alike = br#"{"forebay":1,"headers":{"a":"b"}}"#.to_vec();
        for (name, value) in [
            ("subject", Value::from("<a> & b")),
            ("subject", " padded\r\n".into()),
            ("subject", "x".repeat(250).into()),
            ("reply_to", "http://host/msmq/private$/q".into()),
            ("reply_to", r"DIRECT=OS:host\private$\q".into()),
            ("reply_to", "amq.rabbitmq.reply-to".into()),
            ("correlation_id", vec![1; 20].into()),
            ("correlation_id", vec![0; 20].into()),
            ("correlation_id", "order-7".into()),
            ("extension", vec![0xFF].into()),
            ("extension", look_alike.into()),
        ] {
            let bare = Message::new("x").with_property(name, value.clone());
            for message in [bare.clone(), bare.with_header("tries", 3)] {
                let back = there_and_back(&message);
                assert_eq!((back.property(name), &back.headers), (Some(&value), &message.headers));
            }
        }
    }

    #[test]
    fn the_first_extension_format_still_reads_and_a_newer_one_is_left_alone() {
        let first = Bytes::from(r#"{"forebay":1,"headers":{"a":"b"},"extension":"/w=="}"#);
        let expected = (vec![Header::new("a", "b")], Some(Bytes::from_static(b"\xff")));
        assert_eq!(unpack(&first), Some(expected));
        assert_eq!(unpack(&r#"{"forebay":2,"headers":{}}"#.into()), None);
    }
}
