//! Takes a message out of gzip and its envelopes, before anything else looks at it.

mod cloudevents;
pub(crate) mod datacontract;
mod sns;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use bytes::Bytes;
use forebay_core::settings::{self, SettingError};
use forebay_core::text::{Encoding, UTF8_MARK};
use forebay_core::{Message, Opener, Preprocessor, Rejection};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

pub(crate) use self::cloudevents::Attribute;
use crate::spec::FormatName;

const MAX_WRAPPERS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Wrapper {
    Sns,
    CloudEvents,
    /// It gives types, so the JSON parser takes it off.
    Connect,
    DataContract,
    /// It says what becomes of the row, so shaping takes it off.
    Debezium,
}

impl Wrapper {
    /// Reads the key `unwrap`.
    pub(crate) fn list(
        value: Option<&Value>,
        format: FormatName,
    ) -> Result<Vec<Self>, SettingError> {
        let list: Vec<Self> = match value {
            None => Vec::new(),
            Some(value @ Value::Array(_)) => settings::parse(value)?,
            Some(value) => vec![settings::parse(value)?],
        };
        if list.len() > MAX_WRAPPERS {
            return Err(SettingError::new(format!("there are over {MAX_WRAPPERS} envelopes")));
        }
        if let Some(place) = list.iter().position(|it| *it == Self::Debezium) {
            if place + 1 < list.len() || list.contains(&Self::Connect) {
                let error = SettingError::new("`debezium` is the innermost envelope");
                return Err(
                    error.help("put it last, and leave out `connect`, which it takes off too")
                );
            }
            if !(format == FormatName::Json || format.has_schema()) {
                return Err(SettingError::new("`debezium` holds only JSON, Avro or Protobuf")
                    .help("remove `format`, or name one of those"));
            }
        }
        match list.iter().position(|it| *it == Self::Connect) {
            Some(place) if place + 1 < list.len() => {
                Err(SettingError::new("nothing is unwrapped inside `connect`")
                    .help("put it last: the outermost comes first"))
            }
            Some(_) if format != FormatName::Json => {
                Err(SettingError::new("`connect` holds only JSON").help("remove `format`"))
            }
            _ => Ok(list),
        }
    }

    pub(crate) fn one_or_list(generator: &mut SchemaGenerator) -> Schema {
        let one = generator.subschema_for::<Self>();
        json_schema!({"anyOf": [one, {"type": "array", "items": one}]})
    }
}

pub(crate) struct Unwrapper {
    /// The outermost first.
    pub(crate) wrappers: Vec<Wrapper>,
    pub(crate) format: FormatName,
    /// Whether the body is parsed or made text, so that gzip would be of no use.
    pub(crate) gunzips: bool,
    /// Whether it is parsed.
    pub(crate) parses: bool,
    pub(crate) is_from_http: bool,
    pub(crate) encoding: &'static Encoding,
    /// What must precede text that is UTF-8 already, so that it is not decoded again.
    pub(crate) text_mark: &'static [u8],
}

impl Opener for Unwrapper {
    fn open(&self, message: &mut Message, preprocessor: &Preprocessor) -> Result<(), Rejection> {
        for (index, wrapper) in self.wrappers.iter().enumerate() {
            preprocessor.gunzip(message, self.format == FormatName::Avro)?;
            let inner = Inner { unwrapper: self, is_last: index + 1 == self.wrappers.len() };
            match wrapper {
                Wrapper::Sns => sns::unwrap(message, inner)?,
                Wrapper::CloudEvents => cloudevents::unwrap(message, inner)?,
                Wrapper::DataContract => {
                    let content =
                        message.body.as_ref().map(|it| datacontract::unwrap(it, self.text_mark));
                    if let Some(Cow::Owned(content)) = content.transpose()? {
                        message.body = Some(content.into());
                    }
                }
                Wrapper::Connect | Wrapper::Debezium => {}
            }
        }
        // One bare Avro record in millions starts as gzip does.
        if self.gunzips {
            preprocessor.gunzip(message, self.format == FormatName::Avro)
        } else {
            Ok(())
        }
    }
}

/// What reads an envelope's content.
#[derive(Clone, Copy)]
struct Inner<'a> {
    unwrapper: &'a Unwrapper,
    is_last: bool,
}

impl Inner<'_> {
    /// The body that is read as this text.
    fn body_of(self, text: &str) -> Bytes {
        let is_bytes = self.is_last && !self.unwrapper.format.is_text();
        let mark = if is_bytes || self.unwrapper.text_mark.is_empty() { &[] } else { UTF8_MARK };
        [mark, text.as_bytes()].concat().into()
    }
}

/// For a field whose null differs from its absence.
pub(crate) fn present<'a, D: Deserializer<'a>>(input: D) -> Result<Option<&'a RawValue>, D::Error> {
    Deserialize::deserialize(input).map(Some)
}
