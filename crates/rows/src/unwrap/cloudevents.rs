//! CloudEvents: in structured mode an object of JSON around `data`, and in binary mode headers.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_core::{Header, Message, Rejection, Timestamp, Value, text};
use indexmap::IndexMap;
use percent_encoding::percent_decode_str;
use serde_json::value::RawValue;

use super::Inner;
use crate::reader::Scalar;
use crate::spec::FormatName;
use crate::table::parse_time;

/// Those of Kafka, of HTTP and Pub/Sub, and of AMQP.
const PREFIXES: [&str; 4] = ["ce_", "ce-", "cloudEvents_", "cloudEvents:"];
const MAX_ATTRIBUTES: usize = 1000;

/// The attributes that are kept as properties, and so become columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Attribute {
    Id,
    Type,
    Source,
    Time,
    Subject,
}

impl Attribute {
    pub(crate) const ALL: [Self; 5] =
        [Self::Id, Self::Type, Self::Source, Self::Time, Self::Subject];

    pub(crate) fn column(self) -> &'static str {
        match self {
            Self::Id => "_event_id",
            Self::Type => "_event_type",
            Self::Source => "_event_source",
            Self::Time => "_event_time",
            Self::Subject => "_event_subject",
        }
    }

    pub(crate) fn property(self) -> &'static str {
        &self.column()[1..]
    }

    fn name(self) -> &'static str {
        &self.column()["_event_".len()..]
    }

    pub(crate) fn is_header(self, name: &str) -> bool {
        is_header_of(name, self.name())
    }

    pub(crate) fn of(self, message: &Message) -> Scalar<'_> {
        match message.property(self.property()) {
            Some(Value::Timestamp(time)) => Scalar::Timestamp(time.as_micros()),
            Some(Value::Text(text)) if self != Self::Time => Scalar::Text(text),
            _ => Scalar::Null,
        }
    }
}

pub(super) fn unwrap(message: &mut Message, inner: Inner<'_>) -> Result<(), Rejection> {
    let is_structured = |it: &Header| {
        ["content-type", "content_type"].iter().any(|name| it.name.eq_ignore_ascii_case(name))
            && it.value.to_text().starts_with("application/cloudevents")
    };
    let is_binary = header(message, "specversion").is_some()
        && !message.headers.iter().chain(&message.properties).any(is_structured);
    if is_binary && inner.unwrapper.is_from_http {
        message.headers.iter_mut().for_each(percent_decode);
    }
    match (&message.body, is_binary) {
        (None, false) => return Ok(()),
        (Some(_), false) => open(message, inner)?,
        (Some(body), true) if body.is_empty() => message.body = without_data(inner),
        (_, true) => {}
    }
    for attribute in Attribute::ALL {
        let value = match (attribute, header(message, attribute.name())) {
            (Attribute::Time | Attribute::Subject, None) => continue,
            (_, None) => {
                return Err(Rejection::new(format!(
                    "the CloudEvent has no `{}`; correct the sender",
                    attribute.name()
                )));
            }
            (Attribute::Time, Some(time @ Value::Timestamp(_))) => time.clone(),
            (Attribute::Time, Some(time)) => match parse_time(&time.to_text()) {
                // Azure's own libraries have written times with no offset, which are in UTC.
                Some(Scalar::Timestamp(micros) | Scalar::LocalTimestamp(micros)) => {
                    Value::Timestamp(Timestamp::from_micros(micros))
                }
                _ => {
                    return Err(Rejection::new(
                        "the CloudEvent's `time` is not RFC 3339; correct the sender",
                    ));
                }
            },
            (_, Some(value)) => Value::Text(value.to_text().into_owned()),
        };
        message.properties.retain(|it| it.name != attribute.property());
        message.properties.push(Header::new(attribute.property(), value));
    }
    Ok(())
}

/// Only the binding to HTTP encodes its attributes.
fn percent_decode(header: &mut Header) {
    if let (true, Value::Text(text)) = (header.name.starts_with("ce-"), &mut header.value)
        && let Ok(Cow::Owned(decoded)) = percent_decode_str(text).decode_utf8()
    {
        *text = decoded;
    }
}

fn is_header_of(header: &str, attribute: &str) -> bool {
    let split =
        header.len().checked_sub(attribute.len()).and_then(|at| header.split_at_checked(at));
    split.is_some_and(|(prefix, name)| {
        name.eq_ignore_ascii_case(attribute)
            && PREFIXES.iter().any(|it| it.eq_ignore_ascii_case(prefix))
    })
}

fn header<'a>(message: &'a Message, attribute: &str) -> Option<&'a Value> {
    let found = message.headers.iter().rfind(|it| is_header_of(&it.name, attribute));
    found.map(|it| &it.value).filter(|it| **it != Value::Null)
}

/// An event with no data is still a row, of its attributes alone.
fn without_data(inner: Inner<'_>) -> Option<bytes::Bytes> {
    (inner.is_last && inner.unwrapper.parses && inner.unwrapper.format == FormatName::Json)
        .then(|| inner.body_of("{}"))
}

/// Turns a structured event into a binary one.
fn open(message: &mut Message, inner: Inner<'_>) -> Result<(), Rejection> {
    let no_event = |why: &str| {
        Rejection::new(format!(
            "it is no CloudEvent: it has no header `ce_specversion`, and its body {why}; check `unwrap`"
        ))
    };
    let body = message.body.take().unwrap_or_default();
    let text =
        text::decode(&body, inner.unwrapper.encoding).map_err(|_| no_event("is not text"))?;
    let mut text = text.trim_ascii();
    // Event Grid sends even one event as a batch.
    if text.starts_with('[') {
        text = serde_json::from_str::<[&RawValue; 1]>(text).map(|[event]| event.get()).map_err(|_| {
            Rejection::new("the body is a list, and not of one CloudEvent; without `unwrap`, each event of a batch is a row")
        })?;
    }
    let mut fields: IndexMap<String, &RawValue> =
        serde_json::from_str(text).map_err(|_| no_event("is no object of JSON"))?;
    fields.retain(|_, value| value.get() != "null");
    if !fields.contains_key("specversion") {
        return Err(no_event("has no `specversion`"));
    }
    if fields.len() > MAX_ATTRIBUTES {
        return Err(Rejection::new(format!("the CloudEvent has over {MAX_ATTRIBUTES} attributes")));
    }
    let string = |value: &RawValue| serde_json::from_str::<String>(value.get()).ok();
    let is_json = fields.get("datacontenttype").is_none_or(|it| it.get().contains("json"));
    let reads_json = inner.is_last
        && inner.unwrapper.format == FormatName::Json
        && (inner.unwrapper.parses || is_json);
    message.body = match (fields.shift_remove("data"), fields.shift_remove("data_base64")) {
        (Some(_), Some(_)) => {
            return Err(Rejection::new(
                "the CloudEvent has both `data` and `data_base64`; correct the sender",
            ));
        }
        (Some(data), None) => {
            let content = if reads_json { None } else { string(data) };
            Some(inner.body_of(content.as_deref().unwrap_or(data.get())))
        }
        (None, Some(data)) => {
            let bytes = string(data).and_then(|it| BASE64_STANDARD.decode(it).ok());
            Some(
                bytes
                    .ok_or_else(|| {
                        Rejection::new(
                            "the CloudEvent's `data_base64` is not base64; correct the sender",
                        )
                    })?
                    .into(),
            )
        }
        (None, None) => without_data(inner),
    };
    for (name, value) in fields {
        let text = string(value).unwrap_or_else(|| value.get().to_owned());
        message.headers.push(Header::new(format!("ce_{name}"), text));
    }
    Ok(())
}
