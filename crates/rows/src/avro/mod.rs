//! Avro payloads: finds each message's framing and its writer's schema.

mod binary;
mod columns;
mod container;
mod cursor;
mod json;
mod plan;
mod resolve;
mod schema;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use forebay_core::Rejection;

use self::container::Header;
pub use self::container::{OpenBlock, Splitter};
pub(crate) use self::cursor::Cursor;
pub(crate) use self::plan::{Plan, Reading, TAG};
pub(crate) use self::schema::read_json;
pub(crate) use self::settings::{AvroSettings, parser};
use crate::format::Visitor;
use crate::output::Output;
use crate::reader::{Read, Stop};
use crate::registry::Frame;
use crate::tape::Tape;

const SINGLE_OBJECT_MAGIC: &[u8] = b"\xC3\x01";
const MAX_CONTAINER_BYTES: usize = 256 << 20;

#[derive(Default)]
struct Schemas {
    /// For a datum that does not say what wrote it.
    given: Option<GivenSchema>,
    reading: Reading,
}

struct GivenSchema {
    plan: Plan,
    /// What comes before a datum in single-object encoding.
    single_object_prefix: Vec<u8>,
    /// Where it came from, for errors.
    origin: &'static str,
}

#[derive(Default, Clone)]
pub(crate) struct AvroParser {
    schemas: Arc<Schemas>,
    /// Schemas as containers spell them, the latest first.
    recent_containers: Vec<(Vec<u8>, Arc<Plan>)>,
    block: Vec<u8>,
    text: String,
}

impl AvroParser {
    /// Reads `datum`, the end of a body, with the schema that a registry or Pub/Sub has given.
    pub fn read(
        &mut self,
        (plan, frame): (&Plan, Option<Frame>),
        body: &[u8],
        datum: &[u8],
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let out = &mut Output::new(tape, &mut self.text);
        out.allow_for(body.len());
        match frame {
            Some(id) => read_datum(plan, body, datum, out, visitor, || {
                format!("the registry's schema {id}")
            }),
            None => match json::recognise(body) {
                Some(value) => read_json_record(plan, &value, out, visitor),
                None => read_datum(plan, body, datum, out, visitor, || {
                    "the revision that it names".into()
                }),
            },
        }
    }

    /// Reads a body for which they have given none.
    pub fn parse(
        &mut self,
        body: &[u8],
        has_registry: bool,
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        if body.starts_with(container::MAGIC) {
            return self.read_container(body, tape, visitor);
        }
        let out = &mut Output::new(tape, &mut self.text);
        out.allow_for(body.len());
        match &self.schemas.given {
            Some(given) => given.read(body, has_registry, out, visitor),
            None if has_registry => Err(unframed().into()),
            None => Err(Rejection::new(
                "it is not an Avro container, so its writer's schema is unknown; set \
                 `avro.registry` or `avro.schema_file`, or declare a `schema` with no `rows`, `path` or `pattern`",
            )
            .into()),
        }
    }

    fn read_container(&mut self, body: &[u8], tape: &mut Tape, visitor: &mut impl Visitor) -> Read {
        let mut cursor = Cursor::new(body);
        let header = Header::read(&mut cursor)?;
        let plan = self.container_plan(&header)?;
        let out = &mut Output::new(tape, &mut self.text);
        let (mut records_read, mut size_bytes) = (0, 0);
        while !cursor.rest.is_empty() {
            let offset = body.len() - cursor.rest.len();
            let block = header.blocks.read(&mut cursor, &mut self.block);
            let (count, block) = block.map_err(|rejection| rejection.at_byte(offset))?;
            size_bytes += block.len();
            if size_bytes > MAX_CONTAINER_BYTES {
                return Err(Rejection::new(
                    "the Avro container decompresses to more than 256 MiB; write smaller ones, or \
                     read it as a file with a `max_message_size` below its size, which splits it",
                )
                .into());
            }
            out.allow_for(block.len());
            let mut block = Cursor::new(block);
            for _ in 0..count {
                records_read += 1;
                binary::read_record(&plan, &mut block, out)
                    .map_err(Stop::from)
                    .and_then(|()| out.end_record(&plan.kind, visitor))
                    .map_err(|stop| in_record(stop, records_read, offset))?;
            }
            container::check_block_is_used_up(&block).map_err(|it| it.at_byte(offset))?;
        }
        Ok(())
    }

    fn container_plan(&mut self, header: &Header) -> Result<Arc<Plan>, Rejection> {
        const KEPT: usize = 16;
        if let Some((_, plan)) = self.recent_containers.iter().find(|it| it.0 == header.schema) {
            return Ok(Arc::clone(plan));
        }
        let plan = Arc::new(header.plan(&self.schemas.reading)?);
        self.recent_containers.truncate(KEPT - 1);
        self.recent_containers.insert(0, (header.schema.to_vec(), Arc::clone(&plan)));
        Ok(plan)
    }
}

impl GivenSchema {
    fn read(
        &self,
        body: &[u8],
        has_registry: bool,
        out: &mut Output,
        visitor: &mut impl Visitor,
    ) -> Read {
        if let Some(datum) = body.strip_prefix(&self.single_object_prefix[..]) {
            return read_datum(&self.plan, body, datum, out, visitor, || self.origin.into());
        }
        if let Some(value) = json::recognise(body) {
            return read_json_record(&self.plan, &value, out, visitor);
        }
        // A bare datum that starts with a zero could not be told from a framed one.
        if has_registry {
            return Err(unframed().into());
        }
        read_datum(&self.plan, body, body, out, visitor, || {
            let hint = match body {
                [0xC3, 1, ..] => "; it starts like single-object encoding with another schema",
                [0, 0, _, _, _, ..] => {
                    "; it starts like Confluent's framing, which needs `avro.registry`"
                }
                [b'{', b'"' | b' ' | b'\r' | b'\n', ..] => {
                    "; it starts like JSON, but is not valid"
                }
                _ => "",
            };
            format!("{}{hint}", self.origin)
        })
    }
}

/// Names a container's record, and where its block starts.
#[cold]
fn in_record(stop: Stop, number: usize, block_offset: usize) -> Stop {
    let Stop::Reject(mut rejection) = stop else { return stop };
    rejection.reason.insert_str(0, &format!("Avro record {number}: "));
    rejection.at_byte(block_offset).into()
}

/// Reads `datum`, which is the end of `body`, and must be exactly one value.
fn read_datum(
    plan: &Plan,
    body: &[u8],
    datum: &[u8],
    out: &mut Output,
    visitor: &mut impl Visitor,
    schema_name: impl Fn() -> String,
) -> Read {
    let mut cursor = Cursor::new(datum);
    let mut rejection = match binary::read_record(plan, &mut cursor, out) {
        Ok(()) if cursor.rest.is_empty() => return out.end_record(&plan.kind, visitor),
        Ok(()) => Rejection::new(format!("bytes are left over ({})", cursor.rest.len())),
        Err(rejection) => rejection,
    };
    rejection.reason += &format!(", so it is damaged or was not written with {}", schema_name());
    Err(rejection.at_byte(body.len() - cursor.rest.len()).into())
}

fn read_json_record(
    plan: &Plan,
    value: &serde_json::Value,
    out: &mut Output,
    visitor: &mut impl Visitor,
) -> Read {
    out.begin_record();
    json::read(plan, plan.root, value, out)?;
    out.end_record(&plan.kind, visitor)
}

fn unframed() -> Rejection {
    Rejection::new(
        "it does not start with a zero byte and a schema's id, as Confluent's framing does; for \
         bare Avro, set `avro.schema_file` in place of `avro.registry`",
    )
    .at_byte(0)
}
