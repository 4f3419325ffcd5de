//! The columns that come from a message itself: its id, key, times, headers and whole body.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_core::{Header, Message, Record, Timestamp, Value};
use indexmap::IndexMap;

use crate::debezium::Fact;
use crate::reader::{Read, Scalar};
use crate::spec::{Metadata, Spec};
use crate::table::Column;
use crate::text::payload_text;
use crate::types::{Field, Type};
use crate::unwrap::Attribute;

pub(crate) const RESCUED: &str = "_rescued";
pub(crate) const ORIGIN_NAMES: [&str; 3] = ["_spool", "_seq", "_row"];

/// A payload never gets these names, even where they are not in use, so that choosing more
/// metadata later renames nothing.
pub(crate) const RESERVED_NAMES: [&str; 10] = [
    RESCUED,
    ORIGIN_NAMES[0],
    ORIGIN_NAMES[1],
    ORIGIN_NAMES[2],
    "_headers",
    "_message_id",
    "_key",
    "_published_at",
    "_received_at",
    "_source",
];

/// Whether Forebay keeps this name for a column of its own.
pub fn is_reserved(name: &str) -> bool {
    RESERVED_NAMES.contains(&name)
}

/// The names that no inferred column gets. A replayed row keeps the metadata columns that it had,
/// unless this consumer adds its own.
pub(crate) fn reserved_names(parts: &[(Field, Part)], is_replay: bool) -> Vec<&'static str> {
    let is_ours = |name: &&str| {
        *name == RESCUED || ORIGIN_NAMES.contains(name) || parts.iter().any(|it| it.0.name == *name)
    };
    let added = Part::METADATA.into_iter().chain(Part::events()).chain(Part::changes());
    let added = added.map(|it| it.0).filter(is_ours);
    RESERVED_NAMES.into_iter().filter(|name| !is_replay || is_ours(name)).chain(added).collect()
}

/// Whether this column of a file is the key of message mode.
pub(crate) fn is_message_key(file: &arrow_schema::Schema, name: &str) -> bool {
    name == "key" && ["message_id", "properties"].iter().all(|it| file.index_of(it).is_ok())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    MessageId,
    KeyText,
    KeyBytes,
    PublishedAt,
    ReceivedAt,
    Source,
    Topic,
    Partition,
    Offset,
    HeaderMap,
    PropertyMap,
    /// Those that `properties` names.
    ChosenProperties,
    HeaderList,
    PropertyList,
    BodyText,
    BodyBytes,
    Event(Attribute),
    Change(Fact),
}

impl Part {
    /// What may stand beside a payload, and what an expression can always name.
    pub(crate) const METADATA: [(&str, Self); 10] = [
        ("_message_id", Self::MessageId),
        ("_key", Self::KeyText),
        ("_published_at", Self::PublishedAt),
        ("_received_at", Self::ReceivedAt),
        ("_source", Self::Source),
        ("_topic", Self::Topic),
        ("_partition", Self::Partition),
        ("_offset", Self::Offset),
        ("_headers", Self::HeaderMap),
        ("_properties", Self::ChosenProperties),
    ];

    /// What `unwrap = "cloudevents"` adds.
    pub(crate) fn events() -> [(&'static str, Self); 5] {
        Attribute::ALL.map(|it| (it.column(), Self::Event(it)))
    }

    /// What `unwrap = "debezium"` offers.
    pub(crate) fn changes() -> [(&'static str, Self); 5] {
        Fact::ALL.map(|it| (it.column(), Self::Change(it)))
    }

    pub(crate) fn passthrough() -> Vec<(Field, Self)> {
        named([
            ("message_id", Self::MessageId),
            ("published_at", Self::PublishedAt),
            ("received_at", Self::ReceivedAt),
            ("key", Self::KeyBytes),
            ("body", Self::BodyBytes),
            ("headers", Self::HeaderList),
            ("properties", Self::PropertyList),
        ])
    }

    pub(crate) fn message(binary: bool, metadata: &[Metadata]) -> Vec<(Field, Self)> {
        let always = [
            ("message_id", Self::MessageId),
            ("key", Self::KeyText),
            ("published_at", Self::PublishedAt),
            ("received_at", Self::ReceivedAt),
            ("headers", Self::HeaderMap),
            ("properties", Self::PropertyMap),
            ("payload", if binary { Self::BodyBytes } else { Self::BodyText }),
        ];
        let is_new = |(_, part): &(&str, Self)| always.iter().all(|it| it.1 != *part);
        named(always.into_iter().chain(Self::chosen(metadata).into_iter().filter(is_new)))
    }

    pub(crate) fn beside_payload(
        metadata: &[Metadata],
        headers: bool,
        properties: bool,
        of_envelopes: impl Iterator<Item = (&'static str, Self)>,
    ) -> Vec<(Field, Self)> {
        let maps = [("_headers", Self::HeaderMap), ("_properties", Self::ChosenProperties)];
        let maps = maps.into_iter().zip([headers, properties]).filter(|it| it.1).map(|it| it.0);
        named(of_envelopes.chain(Self::chosen(metadata)).chain(maps))
    }

    fn chosen(metadata: &[Metadata]) -> IndexMap<&'static str, Self> {
        let column =
            |fact: &Metadata| Self::METADATA.into_iter().find(|it| it.0[1..] == *fact.into_str());
        metadata.iter().filter_map(column).collect()
    }

    pub(crate) fn kind(self) -> Type {
        match self {
            Self::MessageId | Self::KeyText | Self::Source | Self::Topic | Self::BodyText => {
                Type::String
            }
            Self::Event(Attribute::Time) | Self::Change(Fact::ChangedAt) => Type::Timestamp,
            Self::Event(_) | Self::Change(_) => Type::String,
            Self::Partition | Self::Offset => Type::BigInt,
            Self::KeyBytes | Self::BodyBytes => Type::Binary,
            Self::PublishedAt | Self::ReceivedAt => Type::Timestamp,
            Self::HeaderMap | Self::PropertyMap | Self::ChosenProperties => {
                Type::Map(Box::new(Type::String))
            }
            Self::HeaderList | Self::PropertyList => {
                let entry = ["name", "type", "value"].map(|name| Field::new(name, Type::String));
                Type::Array(Box::new(Type::Struct(entry.into())))
            }
        }
    }

    /// Adds this part of a record. For [`BodyText`](Self::BodyText), `body` is known to be UTF-8.
    pub(crate) fn push(
        self,
        column: &mut Column,
        record: &Record,
        body: Option<&[u8]>,
        spec: &Spec,
    ) {
        let message = &record.message;
        match self {
            Self::MessageId => column.push_bytes(message.id.as_deref().map(str::as_bytes)),
            Self::KeyText => {
                let key = message.key.as_deref().map(text_or_base64);
                column.push_bytes(key.as_deref().map(str::as_bytes));
            }
            Self::KeyBytes => column.push_bytes(message.key.as_deref()),
            Self::PublishedAt => column.push_long(message.published_at.map(Timestamp::as_micros)),
            Self::ReceivedAt => column.push_long(Some(record.received_at.as_micros())),
            Self::Source => column.push_bytes(Some(spec.source.as_bytes())),
            Self::Topic => column.push_bytes(topic_of(message).map(str::as_bytes)),
            Self::Partition => column.push_long(number(message, "partition")),
            Self::Offset => column.push_long(number(message, "offset")),
            Self::ChosenProperties => {
                let is_chosen = |it: &&Header| {
                    spec.properties
                        .iter()
                        .any(|name| name == "*" || name.eq_ignore_ascii_case(&it.name))
                };
                push_map(column, message.properties.iter().filter(is_chosen));
            }
            Self::HeaderMap => push_map(column, &message.headers),
            Self::PropertyMap => push_map(column, &message.properties),
            Self::HeaderList => push_list(column, &message.headers),
            Self::PropertyList => push_list(column, &message.properties),
            Self::BodyText | Self::BodyBytes => column.push_bytes(body),
            Self::Event(attribute) => self.push_text_or_time(column, attribute.of(message)),
            Self::Change(fact) => self.push_text_or_time(column, fact.of(message)),
        }
    }

    fn push_text_or_time(self, column: &mut Column, value: Scalar<'_>) {
        match value {
            Scalar::Timestamp(micros) => column.push_long(Some(micros)),
            Scalar::Text(text) => column.push_bytes(Some(text.as_bytes())),
            _ if self.kind() == Type::Timestamp => column.push_long(None),
            _ => column.push_bytes(None),
        }
    }

    /// Shows this part of a record, which must be a single value.
    pub(crate) fn with_scalar(
        self,
        record: &Record,
        spec: &Spec,
        show: impl FnOnce(Scalar<'_>),
    ) -> Read {
        let (message, time) = (&record.message, |it: Timestamp| Scalar::Timestamp(it.as_micros()));
        let (body, text) = (message.body.as_deref(), &mut None);
        let value = match self {
            Self::MessageId => message.id.as_deref().map(Scalar::Text),
            Self::KeyText => {
                *text = message.key.as_deref().map(text_or_base64);
                text.as_deref().map(Scalar::Text)
            }
            Self::PublishedAt => message.published_at.map(time),
            Self::ReceivedAt => Some(time(record.received_at)),
            Self::Source => Some(Scalar::Text(&spec.source)),
            Self::Topic => topic_of(message).map(Scalar::Text),
            Self::Partition => number(message, "partition").map(Scalar::Long),
            Self::Offset => number(message, "offset").map(Scalar::Long),
            Self::BodyText => {
                *text = body.map(|it| payload_text(it, spec.encoding)).transpose()?;
                text.as_deref().map(Scalar::Text)
            }
            Self::Event(attribute) => Some(attribute.of(message)),
            Self::Change(fact) => Some(fact.of(message)),
            _ => body.map(Scalar::Bytes),
        };
        show(value.unwrap_or(Scalar::Null));
        Ok(())
    }
}

pub(crate) fn number(message: &Message, property: &str) -> Option<i64> {
    match *message.property(property)? {
        Value::I32(number) => Some(number.into()),
        Value::I64(number) => Some(number),
        _ => None,
    }
}

/// Kafka's topic is the start of a record's id, `TOPIC:PARTITION:OFFSET`.
pub(crate) fn topic_of(message: &Message) -> Option<&str> {
    number(message, "offset").and(number(message, "partition"))?;
    message.id.as_deref()?.rsplitn(3, ':').nth(2)
}

/// Whether passthrough or message mode has this column.
pub(crate) fn is_envelope_column(field: &Field) -> bool {
    let modes = [Part::passthrough(), Part::message(false, &[]), Part::message(true, &[])];
    RESERVED_NAMES.contains(&field.name.as_str())
        || modes.iter().flatten().any(|(own, _)| own == field)
}

fn named(parts: impl IntoIterator<Item = (&'static str, Part)>) -> Vec<(Field, Part)> {
    parts.into_iter().map(|(name, part)| (Field::new(name, part.kind()), part)).collect()
}

/// Numbers and ids in bytes are often valid UTF-8, but only by their zeros.
pub(crate) fn is_binary(key: &[u8]) -> bool {
    key.contains(&0) || str::from_utf8(key).is_err()
}

fn text_or_base64(key: &[u8]) -> Cow<'_, str> {
    if is_binary(key) { BASE64_STANDARD.encode(key).into() } else { String::from_utf8_lossy(key) }
}

fn push_list(column: &mut Column, headers: &[Header]) {
    column.push_entries(headers.iter().map(|Header { name, value, .. }| {
        [name.into(), value.type_name().into(), value.to_text()].map(Some::<Cow<str>>)
    }));
}

fn push_map<'a>(column: &mut Column, headers: impl IntoIterator<Item = &'a Header>) {
    column.push_entries(joined(headers).into_iter().map(|(name, text)| [Some(name.into()), text]));
}

/// A repeated name gets its values joined with commas.
pub(crate) fn joined<'a>(
    headers: impl IntoIterator<Item = &'a Header>,
) -> IndexMap<&'a str, Option<Cow<'a, str>>> {
    let mut joined: IndexMap<&str, Option<Cow<str>>> = IndexMap::new();
    for Header { name, value, .. } in headers {
        let text = (*value != Value::Null).then(|| value.to_text());
        joined
            .entry(name)
            .and_modify(|earlier| {
                earlier
                    .get_or_insert_default()
                    .to_mut()
                    .extend([",", text.as_deref().unwrap_or("")]);
            })
            .or_insert(text);
    }
    joined
}
