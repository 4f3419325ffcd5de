//! The columns that come from a message itself: its id, key, times, headers and whole body.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_core::{Header, Record, Timestamp, Value};
use indexmap::IndexMap;

use crate::spec::Metadata;
use crate::table::Column;
use crate::types::{Field, Type};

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
    RESERVED_NAMES.into_iter().filter(|name| !is_replay || is_ours(name)).collect()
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
    HeaderMap,
    PropertyMap,
    HeaderList,
    PropertyList,
    BodyText,
    BodyBytes,
}

impl Part {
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
        let source = metadata.contains(&Metadata::Source).then_some(("_source", Self::Source));
        named(always.into_iter().chain(source))
    }

    pub(crate) fn beside_payload(metadata: &[Metadata], headers: bool) -> Vec<(Field, Self)> {
        let chosen = metadata.iter().map(|fact| match fact {
            Metadata::MessageId => ("_message_id", Self::MessageId),
            Metadata::Key => ("_key", Self::KeyText),
            Metadata::PublishedAt => ("_published_at", Self::PublishedAt),
            Metadata::ReceivedAt => ("_received_at", Self::ReceivedAt),
            Metadata::Source => ("_source", Self::Source),
        });
        let once_each: IndexMap<_, _> = chosen.collect();
        named(once_each.into_iter().chain(headers.then_some(("_headers", Self::HeaderMap))))
    }

    fn kind(self) -> Type {
        match self {
            Self::MessageId | Self::KeyText | Self::Source | Self::BodyText => Type::String,
            Self::KeyBytes | Self::BodyBytes => Type::Binary,
            Self::PublishedAt | Self::ReceivedAt => Type::Timestamp,
            Self::HeaderMap | Self::PropertyMap => Type::Map(Box::new(Type::String)),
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
        source: &str,
    ) {
        let message = &record.message;
        match self {
            Self::MessageId => column.push_bytes(message.id.as_deref().map(str::as_bytes)),
            Self::KeyText => {
                let key = message.key.as_deref().map(text_or_base64);
                column.push_bytes(key.as_deref().map(str::as_bytes));
            }
            Self::KeyBytes => column.push_bytes(message.key.as_deref()),
            Self::PublishedAt => column.push_micros(message.published_at.map(Timestamp::as_micros)),
            Self::ReceivedAt => column.push_micros(Some(record.received_at.as_micros())),
            Self::Source => column.push_bytes(Some(source.as_bytes())),
            Self::HeaderMap => push_map(column, &message.headers),
            Self::PropertyMap => push_map(column, &message.properties),
            Self::HeaderList => push_list(column, &message.headers),
            Self::PropertyList => push_list(column, &message.properties),
            Self::BodyText | Self::BodyBytes => column.push_bytes(body),
        }
    }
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

/// A repeated name gets its values joined with commas.
fn push_map(column: &mut Column, headers: &[Header]) {
    let mut joined: IndexMap<&str, Option<Cow<str>>> = IndexMap::with_capacity(headers.len());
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
    column.push_entries(joined.into_iter().map(|(name, text)| [Some(name.into()), text]));
}
