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
struct Marks {
    r#type: serde_json::Value,
    topic_arn: Option<IgnoredAny>,
    message_id: Option<IgnoredAny>,
}

impl Marks {
    fn are_in(text: &str) -> bool {
        serde_json::from_str(text).is_ok_and(|it: Self| {
            it.topic_arn.is_some() || (it.r#type == "Notification" && it.message_id.is_some())
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Envelope<'a> {
    r#type: String,
    topic_arn: Option<String>,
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
    let envelope = match serde_json::from_str::<Envelope>(&text) {
        Ok(envelope) if envelope.topic_arn.is_some() => envelope,
        _ if !Marks::are_in(&text) => return Ok(()),
        Ok(envelope) => envelope,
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
    message.properties.extend(envelope.topic_arn.map(|it| Header::new("topic_arn", it)));
    message.properties.extend(envelope.subject.map(|it| Header::new("subject", it)));
    for (name, Attribute { r#type, value }) in envelope.message_attributes.unwrap_or_default() {
        let bytes =
            r#type.starts_with("Binary").then(|| BASE64_STANDARD.decode(&value).ok()).flatten();
        message.headers.push(Header::new(name, bytes.map_or(Value::Text(value), Value::from)));
    }
    Ok(())
}
