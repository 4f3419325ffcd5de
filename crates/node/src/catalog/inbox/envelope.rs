//! What an HTTP request becomes: a message as it was posted, or the one inside Pub/Sub's push
//! envelope.

use axum::http::HeaderMap;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use forebay_core::redact::names_a_credential;
use forebay_core::{Header, Identity, Incoming, Message, Timestamp, Value};
use indexmap::IndexMap;
use serde::Deserialize;

use crate::token::Token;

/// These describe the connection, not the message.
const TRANSPORT_HEADERS: [&str; 10] = [
    "accept-encoding",
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Push {
    message: Pushed,
    subscription: String,
    delivery_attempt: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pushed {
    message_id: String,
    #[serde(default)]
    data: String,
    attributes: Option<IndexMap<String, String>>,
    publish_time: Option<String>,
    ordering_key: Option<String>,
}

pub fn incoming(headers: &HeaderMap, body: Bytes, token: Option<&Token>) -> Incoming {
    let push = serde_json::from_slice::<Push>(&body).ok().filter(|push| {
        body.trim_ascii_start().starts_with(b"{") && push.subscription.starts_with("projects/")
    });
    match push {
        Some(push) => unwrap_push(push, body),
        None => Incoming::new(as_posted(headers, body, token), Identity::None),
    }
}

fn as_posted(headers: &HeaderMap, body: Bytes, token: Option<&Token>) -> Message {
    let mut message = Message::new(body);
    for (name, value) in headers {
        let (name, bytes) = (name.as_str(), value.as_bytes());
        // A proxy may repeat the URL, token and all, in a header of its own.
        let is_credential = names_a_credential(name)
            || bytes.windows("token=".len()).any(|window| window == b"token=")
            || token.is_some_and(|token| token.is(bytes));
        if name == "content-type" {
            message.properties.push(Header::new("content_type", Value::from_untyped(bytes)));
        } else if !is_credential && !TRANSPORT_HEADERS.contains(&name) {
            message.headers.push(Header::new(name, Value::from_untyped(bytes)));
        }
    }
    message
}

fn unwrap_push(push: Push, envelope: Bytes) -> Incoming {
    let Pushed { message_id, data, attributes, publish_time, ordering_key } = push.message;
    // With the time, since a new emulator gives out the same ids again.
    let identity = format!("{message_id}@{}", publish_time.as_deref().unwrap_or(""));
    let (body, defect) = match BASE64_STANDARD.decode(data) {
        Ok(data) => (data.into(), None),
        Err(_) => (envelope, Some("the push envelope's `data` is not base64".to_owned())),
    };
    let mut message = Message::new(body);
    message.id = Some(message_id);
    message.key = ordering_key.filter(|key| !key.is_empty()).map(Bytes::from);
    message.published_at = publish_time.as_deref().and_then(Timestamp::parse);
    let attributes = attributes.into_iter().flatten();
    message.headers = attributes.map(|(name, value)| Header::new(name, value)).collect();
    let attempt = push.delivery_attempt.map(|count| Header::new("delivery_attempt", count));
    message.properties.extend(attempt);
    Incoming { defect, ..Incoming::new(message, Identity::Id(identity)) }
}
