//! The schemas of Kafka Connect's envelopes. One is most of its message, so one that has come before
//! is only compared.

use std::sync::Arc;

use forebay_core::Rejection;
use forebay_core::text::UTF8_MARK;
use parking_lot::Mutex;
use serde_json::Value;

use super::JsonTypes;
use super::connect::Envelope;

/// Reading a schema takes many times its size.
const MAX_KEPT_BYTES: usize = 4 << 20;
const MAX_KEPT: usize = 1000;

pub(crate) struct ConnectSchema {
    text: String,
    pub(crate) name: Option<String>,
    /// Of the payload, or of an event's row.
    pub(crate) types: Option<Arc<JsonTypes>>,
    /// The fields that have a default, with its JSON.
    pub(crate) defaults: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    Whole { is_debezium: bool },
    Event,
}

pub(crate) struct ConnectSchemas {
    content: Content,
    /// The latest first.
    known: Mutex<Vec<Arc<ConnectSchema>>>,
}

type Opened<'a> = (&'a [u8], Option<Arc<ConnectSchema>>);

impl ConnectSchemas {
    pub(crate) fn new(content: Content) -> Self {
        Self { content, known: Mutex::default() }
    }

    /// The payload and its schema. Bytes that have no envelope are their own payload.
    pub(crate) fn open<'a>(&self, bytes: &'a [u8]) -> Result<Opened<'a>, Rejection> {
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
        Ok((payload, Some(self.get(text)?)))
    }

    pub(super) fn get(&self, text: &str) -> Result<Arc<ConnectSchema>, Rejection> {
        match self.find(|known| (known == text).then_some(())) {
            Some(((), schema)) => Ok(schema),
            None => self.add(text).map_err(|why| {
                Rejection::new(format!("its Kafka Connect schema cannot be used: {why}"))
            }),
        }
    }

    fn find<T>(&self, test: impl Fn(&str) -> Option<T>) -> Option<(T, Arc<ConnectSchema>)> {
        let mut known = self.known.lock();
        let (place, found) =
            known.iter().enumerate().find_map(|(place, it)| Some((place, test(&it.text)?)))?;
        known[..=place].rotate_right(1);
        Some((found, known[0].clone()))
    }

    fn add(&self, text: &str) -> Result<Arc<ConnectSchema>, String> {
        if text.len() > MAX_KEPT_BYTES {
            return Err("it is larger than 4 MiB".into());
        }
        let whole: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let (own, is_debezium) = match self.content {
            Content::Whole { is_debezium } => (Some(&whole), is_debezium),
            Content::Event => (fields_of(&whole).find(|it| it["field"] == "after"), true),
        };
        let default = |field: &Value| {
            Some((field["field"].as_str()?.to_owned(), field.get("default")?.to_string()))
        };
        let schema = Arc::new(ConnectSchema {
            text: text.to_owned(),
            name: whole["name"].as_str().map(str::to_owned),
            types: own
                .map(|it| JsonTypes::of_connect_schema(it, is_debezium))
                .transpose()?
                .map(Arc::new),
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
