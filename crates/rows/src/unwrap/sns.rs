//! The JSON that Amazon SNS puts around a message, unless a subscription has raw delivery.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_core::{Header, Message, Rejection, Timestamp, Value, text};
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Inner;

/// Enough to tell an envelope from a raw message.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
#[expect(dead_code, reason = "only their presence counts")]
struct Marks {
    r#type: IgnoredAny,
    topic_arn: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Envelope<'a> {
    r#type: String,
    topic_arn: String,
    #[serde(borrow)]
    message: Cow<'a, str>,
    message_id: Option<String>,
    subject: Option<String>,
    timestamp: Option<String>,
    message_attributes: Option<IndexMap<String, Attribute>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Attribute {
    r#type: String,
    value: String,
}

/// A body with no envelope is left as it is, since raw delivery may be switched on at any time.
pub(super) fn unwrap(message: &mut Message, inner: Inner<'_>) -> Result<(), Rejection> {
    let body = message.body.clone().unwrap_or_default();
    let text = text::decode(&body, inner.unwrapper.encoding).unwrap_or_default();
    if !text.trim_start().starts_with('{') {
        return Ok(());
    }
    let envelope: Envelope = match serde_json::from_str(&text) {
        Ok(envelope) => envelope,
        Err(_) if serde_json::from_str::<Marks>(&text).is_err() => return Ok(()),
        Err(error) => return Err(Rejection::new(format!("the SNS envelope is damaged: {error}"))),
    };
    if envelope.r#type != "Notification" {
        return Err(Rejection::new(format!(
            "it is SNS's {}, and no notification; to confirm a subscription, open the `SubscribeURL` in it",
            envelope.r#type
        )));
    }
    // An envelope holds only text, so senders put anything else into base64.
    let is_binary = inner.is_last && inner.unwrapper.parses && inner.unwrapper.format.has_schema();
    let decoded = is_binary.then(|| BASE64_STANDARD.decode(&*envelope.message).ok()).flatten();
    message.body = Some(decoded.map_or_else(|| inner.body_of(&envelope.message), Into::into));
    message.id = envelope.message_id.or(message.id.take());
    message.published_at =
        envelope.timestamp.as_deref().and_then(Timestamp::parse).or(message.published_at);
    message.properties.push(Header::new("topic_arn", envelope.topic_arn));
    message.properties.extend(envelope.subject.map(|it| Header::new("subject", it)));
    for (name, Attribute { r#type, value }) in envelope.message_attributes.unwrap_or_default() {
        let bytes =
            r#type.starts_with("Binary").then(|| BASE64_STANDARD.decode(&value).ok()).flatten();
        message.headers.push(Header::new(name, bytes.map_or(Value::Text(value), Value::from)));
    }
    Ok(())
}
