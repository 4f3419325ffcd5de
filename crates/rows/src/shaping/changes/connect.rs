//! Takes Kafka Connect's envelope off a key or a change event. Its schema is most of a message, so
//! one that has come before is only compared.

use std::sync::Arc;

use forebay_core::Rejection;
use forebay_core::text::UTF8_MARK;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::json::JsonTypes;
use crate::unwrap::present;

/// Reading a schema takes many times its size.
const MAX_KEPT_BYTES: usize = 4 << 20;
const MAX_KEPT: usize = 1000;

pub(super) struct Schema {
    text: String,
    pub(super) name: Option<String>,
    /// Of the key, or of an event's row.
    pub(super) types: Option<JsonTypes>,
    /// The fields that have a default, with its JSON.
    pub(super) defaults: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    Key { is_debezium: bool },
    Event,
}

pub(super) struct Schemas {
    content: Content,
    /// The latest first.
    known: Mutex<Vec<Arc<Schema>>>,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow, default, deserialize_with = "present")]
    schema: Option<&'a RawValue>,
    #[serde(borrow, default, deserialize_with = "present")]
    payload: Option<&'a RawValue>,
}

type Opened<'a> = (&'a [u8], Option<Arc<Schema>>);

impl Schemas {
    pub(super) fn new(content: Content) -> Self {
        Self { content, known: Mutex::default() }
    }

    /// The payload and its schema. Bytes that have no envelope are their own payload.
    pub(super) fn open<'a>(&self, bytes: &'a [u8]) -> Result<Opened<'a>, Rejection> {
        let json = bytes.strip_prefix(UTF8_MARK).unwrap_or(bytes).trim_ascii();
        let first = json.strip_prefix(b"{").unwrap_or_default().trim_ascii_start();
        if !(first.starts_with(b"\"schema\"") || first.starts_with(b"\"payload\"")) {
            return Ok((bytes, None));
        }
        let compact = self.find(|schema| {
            let rest = first.strip_prefix(b"\"schema\":")?.strip_prefix(schema.as_bytes())?;
            rest.strip_prefix(b",\"payload\":")?.strip_suffix(b"}")
        });
        if let Some((payload, schema)) = compact {
            return Ok((payload, Some(schema)));
        }
        let Ok(Envelope { schema: Some(schema), payload: Some(payload) }) =
            serde_json::from_slice(json)
        else {
            return Ok((bytes, None));
        };
        let (text, payload) = (schema.get(), payload.get().as_bytes());
        if !text.starts_with('{') {
            return Ok((if text == "null" { payload } else { bytes }, None));
        }
        let schema = match self.find(|known| (known == text).then_some(())) {
            Some(((), schema)) => schema,
            None => self.add(text).map_err(|why| {
                Rejection::new(format!("its Kafka Connect schema cannot be used: {why}"))
            })?,
        };
        Ok((payload, Some(schema)))
    }

    fn find<T>(&self, test: impl Fn(&str) -> Option<T>) -> Option<(T, Arc<Schema>)> {
        let mut known = self.known.lock();
        let (place, found) =
            known.iter().enumerate().find_map(|(place, it)| Some((place, test(&it.text)?)))?;
        known[..=place].rotate_right(1);
        Some((found, known[0].clone()))
    }

    fn add(&self, text: &str) -> Result<Arc<Schema>, String> {
        if text.len() > MAX_KEPT_BYTES {
            return Err("it is larger than 4 MiB".into());
        }
        let whole: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let (own, is_debezium) = match self.content {
            Content::Key { is_debezium } => (Some(&whole), is_debezium),
            Content::Event => (fields_of(&whole).find(|it| it["field"] == "after"), true),
        };
        let default = |field: &Value| {
            Some((field["field"].as_str()?.to_owned(), field.get("default")?.to_string()))
        };
        let schema = Arc::new(Schema {
            text: text.to_owned(),
            name: whole["name"].as_str().map(str::to_owned),
            types: own.map(|it| JsonTypes::of_connect_schema(it, is_debezium)).transpose()?,
            defaults: own.into_iter().flat_map(fields_of).filter_map(default).collect(),
        });
        let (mut known, mut size_bytes) = (self.known.lock(), 0);
        known.truncate(MAX_KEPT - 1);
        known.insert(0, schema.clone());
        known.retain(|it| {
            size_bytes += it.text.len();
            size_bytes <= MAX_KEPT_BYTES
        });
        Ok(schema)
    }
}

fn fields_of(schema: &Value) -> impl Iterator<Item = &Value> {
    schema["fields"].as_array().into_iter().flatten()
}
