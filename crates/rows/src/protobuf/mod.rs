//! Protobuf payloads. Their type comes from the config, from a registry or from Pub/Sub.

mod files;
mod known;
mod plan;
mod read;
mod settings;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::HashMap;
use std::sync::Arc;

use forebay_core::Rejection;
use parking_lot::Mutex;
use prost::Message;
use prost::encoding::decode_varint;
use prost_reflect::{DynamicMessage, FileDescriptor, MessageDescriptor};
use serde::de::IgnoredAny;

pub(crate) use self::plan::Plan;
pub(crate) use self::settings::{ProtobufSettings, parser};
use crate::format::Visitor;
use crate::output::Output;
use crate::reader::Read;
use crate::registry::Frame;
use crate::tape::Tape;

/// Pub/Sub's own limit. JSON is read by a library that takes many times its size.
const MAX_JSON_BYTES: usize = 10 << 20;
const MAX_NESTING: u64 = 64;
/// Each absent field gets its default, so Protobuf may expand this much more than Avro.
const SPARSENESS: usize = 8;

/// A registry's schema, any of whose messages may have written a body.
pub(crate) struct ProtoFile {
    file: FileDescriptor,
    plans: Mutex<HashMap<Vec<u64>, Arc<Plan>, ahash::RandomState>>,
}

impl ProtoFile {
    pub(crate) fn new(schema: &str, references: &[(String, String)]) -> Result<Self, String> {
        Ok(Self { file: files::compile(schema, references)?, plans: Mutex::default() })
    }

    /// Passes the indexes that follow a schema's id, and gives the type that they name.
    pub(crate) fn plan(&self, input: &mut &[u8]) -> Result<Arc<Plan>, Rejection> {
        let (indexes, mut plans) = (indexes(input)?, self.plans.lock());
        if let Some(plan) = plans.get(&indexes) {
            return Ok(plan.clone());
        }
        let message = message_at(&self.file, &indexes)
            .ok_or_else(|| Rejection::new("its framing names a message that its schema lacks"))?;
        Ok(plans.entry(indexes).or_insert(Arc::new(Plan::new(message))).clone())
    }
}

/// A count and so many places, in zigzag varints. None stands for the file's first message.
fn indexes(input: &mut &[u8]) -> Result<Vec<u64>, Rejection> {
    let mut next = || decode_varint(input).ok().filter(|it| it % 2 == 0).map(|it| it / 2);
    let count = next().filter(|count| *count <= MAX_NESTING);
    let indexes = count.and_then(|count| (0..count).map(|_| next()).collect());
    indexes.ok_or_else(|| {
        Rejection::new("its framing has no valid message indexes after the schema's id")
    })
}

fn message_at(file: &FileDescriptor, indexes: &[u64]) -> Option<MessageDescriptor> {
    let (first, rest) = indexes.split_first().unwrap_or((&0, &[]));
    let outer = file.messages().nth(usize::try_from(*first).ok()?)?;
    rest.iter().try_fold(outer, |outer, index| {
        let index = usize::try_from(*index).ok()?;
        // A map's entry is a nested message too, which a serializer may or may not count.
        let counted = outer.child_messages().nth(index).filter(|it| !it.is_map_entry());
        counted.or_else(|| outer.child_messages().filter(|it| !it.is_map_entry()).nth(index))
    })
}

#[derive(Default, Clone)]
pub(crate) struct ProtobufParser {
    given: Option<Arc<Plan>>,
    text: String,
}

impl ProtobufParser {
    /// Reads a body whose schema no registry has given.
    pub(crate) fn parse(
        &mut self,
        body: &[u8],
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let plan = self.given.clone().ok_or_else(|| {
            Rejection::new(match Frame::of(body) {
                Some(_) => "it starts like a schema registry's framing; set `protobuf.registry`",
                None => {
                    "it names no schema in a registry or on Pub/Sub; set `protobuf.schema_file`"
                }
            })
        })?;
        // No message starts with the field 0, so this is certain.
        let Some((_, mut datum)) = Frame::of(body) else {
            return self.read_either(&plan, body, tape, visitor);
        };
        let named = message_at(&plan.descriptor.parent_file(), &indexes(&mut datum)?);
        if named.is_none_or(|it| it != plan.descriptor) {
            return Err(Rejection::new(format!(
                "its framing names another message of the file than `{}`; set `protobuf.registry`",
                plan.descriptor.full_name()
            ))
            .into());
        }
        self.read(&plan, datum, tape, visitor)
    }

    /// Reads a message that may be in Protobuf's JSON encoding, as on Pub/Sub.
    pub(crate) fn read_either(
        &mut self,
        plan: &Plan,
        body: &[u8],
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        // `{` would open a group of the field 15.
        if !body.starts_with(b"{") || serde_json::from_slice::<IgnoredAny>(body).is_err() {
            return self.read(plan, body, tape, visitor);
        }
        let message = match body.len() {
            ..=MAX_JSON_BYTES => DynamicMessage::deserialize(
                plan.descriptor.clone(),
                &mut serde_json::Deserializer::from_slice(body),
            )
            .map_err(|error| error.to_string()),
            _ => Err("it is over 10 MiB".into()),
        };
        let message = message.map_err(|why| {
            let name = plan.descriptor.full_name();
            Rejection::new(format!(
                "it is JSON, but not that of `{name}` ({why}); update the schema, or set `format = \"json\"`"
            ))
        })?;
        self.read(plan, &message.encode_to_vec(), tape, visitor)
    }

    pub(crate) fn read(
        &mut self,
        plan: &Plan,
        datum: &[u8],
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let out = &mut Output::new(tape, &mut self.text);
        out.allow_for(datum.len() * SPARSENESS);
        out.begin_record();
        read::read(plan, datum, out).map_err(|why| match out.is_full() {
            true => why,
            false => Rejection::new(format!(
                "it is damaged, or is not the Protobuf message `{}`: {why}",
                plan.descriptor.full_name()
            )),
        })?;
        out.end_record(&plan.kind, visitor)
    }
}
