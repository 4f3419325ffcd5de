//! The envelope of Kafka Connect's `JsonConverter`: a `schema`, and the `payload` that it describes.

use std::sync::Arc;

use bytes::Bytes;
use forebay_core::Rejection;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::ConnectSchemas;
use super::types::{JsonTypes, Meaning};
use crate::logical::{BytesMeaning, ConnectType, NumberMeaning};
use crate::types::Type;
use crate::unwrap::present;

#[derive(Deserialize)]
pub(super) struct Envelope<'a> {
    #[serde(borrow, default, deserialize_with = "present")]
    pub(super) schema: Option<&'a RawValue>,
    #[serde(borrow, default, deserialize_with = "present")]
    pub(super) payload: Option<&'a RawValue>,
}

impl<'a> Envelope<'a> {
    /// The payload, with its types unless the schema is null.
    pub(super) fn open(
        &self,
        schemas: &ConnectSchemas,
    ) -> Result<(&'a str, Option<Arc<JsonTypes>>), Rejection> {
        let (schema, payload) = self.schema.zip(self.payload).ok_or_else(|| {
            Rejection::new(
                "the body lacks Kafka Connect's `schema` and `payload`; set `schemas.enable=true` on \
                 the converter, or remove `unwrap`",
            )
        })?;
        match schema.get() {
            "null" => Ok((payload.get(), None)),
            schema => Ok((payload.get(), schemas.get(schema)?.types.clone())),
        }
    }
}

impl JsonTypes {
    pub(super) fn of_connect_schema(schema: &Value, is_debezium: bool) -> Result<Self, String> {
        Ok(Self::new(meaning_of(schema, is_debezium)?, true))
    }
}

/// The payload of a key that has this envelope: the text of a string, and else its JSON.
pub(crate) fn connect_key(key: &Bytes) -> Option<Option<Bytes>> {
    let envelope: Envelope = serde_json::from_slice(key).ok()?;
    let payload = envelope.schema.and(envelope.payload)?.get();
    Some(match serde_json::from_str::<Option<String>>(payload) {
        Ok(text) => text.map(Bytes::from),
        Err(_) => Some(key.slice_ref(payload.as_bytes())),
    })
}

fn meaning_of(schema: &Value, is_debezium: bool) -> Result<Meaning, String> {
    let name = schema["name"].as_str().unwrap_or_default();
    if let Some(logical) = ConnectType::named(name, &schema["parameters"], is_debezium) {
        return Ok(logical.into());
    }
    let inner = |key: &str| meaning_of(&schema[key], is_debezium).map(Box::new);
    Ok(match schema["type"].as_str().ok_or("a part of it has no `type`")? {
        "array" => Meaning::Array(inner("items")?),
        "map" => Meaning::Map(inner("values")?),
        "struct" => {
            let field = |it: &Value| {
                let name = it["field"].as_str().ok_or("a field has no name")?;
                Ok((name.to_owned(), meaning_of(it, is_debezium)?))
            };
            let fields = schema["fields"].as_array().ok_or("a struct has no `fields`")?;
            Meaning::Struct(fields.iter().map(field).collect::<Result<_, String>>()?)
        }
        other => primitive(other).ok_or_else(|| format!("the type `{other}` is unknown"))?,
    })
}

pub(super) fn primitive(name: &str) -> Option<Meaning> {
    Some(match name {
        "boolean" => Meaning::Plain(Type::Boolean),
        "string" => Meaning::Plain(Type::String),
        "int8" | "int16" | "int32" => Meaning::Number(NumberMeaning::Int),
        "int64" => Meaning::Number(NumberMeaning::Long),
        "float" | "float32" => Meaning::Float,
        "double" | "float64" => Meaning::Double,
        "bytes" => Meaning::Bytes(BytesMeaning::Plain),
        _ => return None,
    })
}
