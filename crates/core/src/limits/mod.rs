//! What a broker can carry, and the one rule that fits a message to it.
//!
//! - A message that fits is not touched, and checking it allocates nothing.
//! - Whatever does not fit is recorded in a [`note`], which travels as a header, and
//!   [`restore`] undoes it. Only the order of headers with different names may change.
//! - If even that does not fit, the message is rejected and left as it was.

mod note;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;

pub use note::restore;
use note::{BodyForm, Note};

use crate::{Header, Message, Rejection, Value};

/// The properties that say how to read or answer a message. They follow it to every broker.
/// All others describe one broker's handling of it, and reach only a target with such a field.
const CONTENT_PROPERTIES: [&str; 6] =
    ["content_type", "content_encoding", "correlation_id", "reply_to", "type", "subject"];

/// Stands for no body where a broker insists on one.
const PLACEHOLDER_BODY: &[u8] = b"-";

/// What a broker can carry. Name what it cannot, and take the rest from [`Limits::new`]:
/// `Limits { tombstones: false, ..Limits::new("RabbitMQ", 16 << 20) }`.
///
/// Every broker must take printable ASCII as a body and as a header's value, and header names
/// made of lower-case letters, digits and hyphens.
#[derive(Debug, Clone)]
pub struct Limits {
    /// The broker's name, for errors.
    pub broker: &'static str,
    /// For the body, the key and the headers together.
    pub max_message_bytes: usize,
    /// For all headers together, where they do not count towards `max_message_bytes`.
    pub max_header_block_bytes: Option<usize>,
    /// What the broker counts for each header beside its name and value.
    pub header_overhead_bytes: usize,
    /// Whether it takes this body, which is not empty.
    pub takes_body: fn(&[u8]) -> bool,
    pub empty_body: EmptyBody,
    /// Whether it tells a missing body from an empty one.
    pub tombstones: bool,
    /// Whether it has a field that takes this key and gives it back.
    pub takes_key: fn(&[u8]) -> bool,
    pub max_headers: usize,
    pub max_header_value_bytes: usize,
    /// Whether a name may occur twice.
    pub repeated_headers: bool,
    /// Whether the name is legal: its length, its characters, and that it is not reserved.
    pub takes_header_name: fn(&str) -> bool,
    /// Whether it takes this value and gives it back with the same type.
    pub takes_header_value: fn(&Value) -> bool,
    /// Whether the link sends this property, with this value, in a field of the broker's own.
    pub takes_property: fn(&Header) -> bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EmptyBody {
    Taken,
    /// Only in a message that has a header.
    NeedsHeader,
    Refused,
}

impl Limits {
    /// A broker that carries any body, key and headers up to this size, and has no properties.
    pub fn new(broker: &'static str, max_message_bytes: usize) -> Self {
        Self {
            broker,
            max_message_bytes,
            max_header_block_bytes: None,
            header_overhead_bytes: 0,
            takes_body: |_| true,
            empty_body: EmptyBody::Taken,
            tombstones: true,
            takes_key: |_| true,
            max_headers: usize::MAX,
            max_header_value_bytes: usize::MAX,
            repeated_headers: true,
            takes_header_name: |_| true,
            takes_header_value: |_| true,
            takes_property: |_| false,
        }
    }

    /// Makes the message fit, or says which limit it breaks and leaves it as it was.
    ///
    /// Properties that are not forwarded stay on it, for the link to ignore.
    pub fn adapt(&self, message: &mut Message) -> Result<(), Rejection> {
        if let Some(encoded) = self.adapted(message)? {
            *message = encoded;
        }
        Ok(())
    }

    /// The form in which the message has to go; `None` if it fits as it is.
    pub(crate) fn adapted(&self, message: &Message) -> Result<Option<Message>, Rejection> {
        let encoded = if self.fits(message) { None } else { Some(self.encode(message)?) };
        self.check_size(encoded.as_ref().unwrap_or(message), message)?;
        Ok(encoded)
    }

    /// Whether this property reaches the broker, in a field or in the note.
    pub(crate) fn forwards(&self, property: &Header) -> bool {
        (self.takes_property)(property) || CONTENT_PROPERTIES.contains(&property.name.as_str())
    }

    /// The size that counts against `max_message_bytes`, also for splitting a batch by bytes.
    pub fn size_bytes(&self, message: &Message) -> usize {
        let parts = [&message.body, &message.key].into_iter().flatten();
        let counted = self.max_header_block_bytes.is_none();
        parts.map(Bytes::len).sum::<usize>() + if counted { self.block_bytes(message) } else { 0 }
    }

    fn block_bytes(&self, message: &Message) -> usize {
        message.headers.iter().map(|header| header_bytes(header) + self.header_overhead_bytes).sum()
    }

    fn fits(&self, message: &Message) -> bool {
        let headers = &message.headers;
        self.body_form(message).is_none()
            && message.key.as_deref().is_none_or(self.takes_key)
            && headers.len() <= self.max_headers
            && headers
                .iter()
                .all(|it| (self.takes_header_name)(&it.name) && self.takes_value(&it.value))
            && !note::could_be_restored(message)
            && (self.repeated_headers || !has_repeat(headers))
            && !message.properties.iter().any(|property| self.must_note(property))
    }

    fn takes_name(&self, name: &str) -> bool {
        // A header that is named like a note goes inside the note, or it would pass for a part.
        (self.takes_header_name)(name) && !name.starts_with(note::HEADER)
    }

    fn takes_value(&self, value: &Value) -> bool {
        value.size_bytes() <= self.max_header_value_bytes && (self.takes_header_value)(value)
    }

    fn must_note(&self, property: &Header) -> bool {
        CONTENT_PROPERTIES.contains(&property.name.as_str()) && !(self.takes_property)(property)
    }

    /// `None` when the body can go as it is.
    fn body_form(&self, message: &Message) -> Option<BodyForm> {
        match (message.body.as_deref(), self.empty_body) {
            (None, _) => (!self.tombstones).then_some(BodyForm::Null),
            (Some([]), EmptyBody::Taken) => None,
            (Some([]), EmptyBody::NeedsHeader) if !message.headers.is_empty() => None,
            (Some([]), _) => Some(BodyForm::Empty),
            (Some(body), _) => (!(self.takes_body)(body)).then_some(BodyForm::Base64),
        }
    }

    fn encode(&self, message: &Message) -> Result<Message, Rejection> {
        let mut note = Note { body: self.body_form(message), ..Note::default() };
        let mut encoded = message.clone();
        if let Some(form) = note.body {
            encoded.body = Some(match (form, &message.body) {
                (BodyForm::Base64, Some(body)) => BASE64_STANDARD.encode(body).into(),
                _ if self.empty_body == EmptyBody::Refused => Bytes::from_static(PLACEHOLDER_BODY),
                _ => Bytes::new(),
            });
        }
        note.key = encoded.key.take_if(|key| !(self.takes_key)(key));
        note.properties = encoded.properties.extract_if(.., |it| self.must_note(it)).collect();

        // The note needs room among the headers, and grows with each one that gives way to it.
        let mut room = self.max_headers.saturating_sub(1);
        loop {
            encoded.headers = self.place_headers(&message.headers, room, &mut note);
            let parts = note.to_headers(self.max_header_value_bytes);
            match self.max_headers.checked_sub(parts.len()) {
                Some(left) if encoded.headers.len() <= left => {
                    encoded.headers.extend(parts);
                    return Ok(encoded);
                }
                Some(left) => room = left,
                None => return Err(self.too_many_headers(message)),
            }
        }
    }

    /// The headers that stay, at most `room` of them. The others move into the note.
    fn place_headers(&self, headers: &[Header], room: usize, note: &mut Note) -> Vec<Header> {
        (note.retyped, note.headers) = Default::default();
        let mut staying = Vec::new();
        // Once one header of a name has moved, later ones follow it, which keeps their order.
        let mut closed_names = HashSet::new();
        for header in headers {
            let name = header.name.as_str();
            let open =
                staying.len() < room && self.takes_name(name) && !closed_names.contains(name);
            let value = open.then(|| self.carried_form(&header.value)).flatten();
            if value.is_none() || !self.repeated_headers {
                closed_names.insert(name);
            }
            match value {
                Some(value) => staying.push((header, Header::new(name, value))),
                None => note.headers.push(header.clone()),
            }
        }
        note.record_types(&staying);
        staying.into_iter().map(|(_, carried)| carried).collect()
    }

    fn carried_form(&self, value: &Value) -> Option<Value> {
        if self.takes_value(value) {
            return Some(value.clone());
        }
        Some(Value::Text(value.to_text().into_owned())).filter(|text| self.takes_value(text))
    }

    fn too_many_headers(&self, original: &Message) -> Rejection {
        let Self { broker, max_headers, max_header_value_bytes, .. } = self;
        Rejection::new(format!(
            "{broker} takes at most {max_headers} headers of {max_header_value_bytes} bytes each, \
             and this message needs more{}; leave headers out, or send it to another target",
            largest_header(original)
        ))
    }

    fn check_size(&self, sent: &Message, original: &Message) -> Result<(), Rejection> {
        let block = self.max_header_block_bytes.map(|limit| (self.block_bytes(sent), limit));
        let (what, size_bytes, limit) = match block {
            Some((size_bytes, limit)) if size_bytes > limit => ("header block", size_bytes, limit),
            _ => ("message", self.size_bytes(sent), self.max_message_bytes),
        };
        if size_bytes <= limit {
            return Ok(());
        }
        let once_encoded = if sent == original { "" } else { " once encoded" };
        Err(Rejection::new(format!(
            "the {what} is {size_bytes} bytes{once_encoded}, and {} takes at most {limit}{}; \
             make it smaller, or send it to another target",
            self.broker,
            largest_header(original)
        )))
    }
}

fn header_bytes(header: &Header) -> usize {
    header.name.len() + header.value.size_bytes()
}

fn largest_header(message: &Message) -> String {
    let largest = message.headers.iter().max_by_key(|header| header_bytes(header));
    largest.map_or_else(String::new, |header| {
        let name = header.name[..header.name.floor_char_boundary(100)].escape_debug();
        format!(" (its largest header is `{name}`, of {} bytes)", header_bytes(header))
    })
}

fn has_repeat(headers: &[Header]) -> bool {
    if headers.len() > 32 {
        let mut seen = HashSet::new();
        return !headers.iter().all(|header| seen.insert(&header.name));
    }
    (1..headers.len()).any(|at| headers[..at].iter().any(|it| it.name == headers[at].name))
}
