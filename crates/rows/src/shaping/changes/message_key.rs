//! Reads a message's key as a document.

use std::mem::{discriminant, swap};
use std::sync::Arc;

use bytes::Bytes;
use forebay_core::{Fault, Record, Rejection};

use crate::embedded::within;
use crate::envelope::is_binary;
use crate::format::{Parser, Visitor, read_key};
use crate::json::{ConnectSchema, ConnectSchemas};
use crate::reader::{KeyKind, Kind, Read, Reader, Scalar};
use crate::registry::Written;
use crate::tape::Tape;
use crate::types::Type;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Missing,
    /// A single value.
    Bare,
    Fields,
}

#[derive(Default)]
pub(in crate::shaping) struct MessageKeys {
    /// Those of the chunk's messages as they came, each with the registry's schema for it.
    raw: Vec<(Option<Bytes>, Option<Written>)>,
    /// The key that was read last.
    pub(super) tape: Tape,
    /// Its fields' names. The same names come in the same `Arc`.
    pub(super) names: Arc<[String]>,
    pub(super) kind: Option<Arc<Type>>,
    pub(super) schema: Option<Arc<ConnectSchema>>,
    scratch: Tape,
}

struct Copier<'a> {
    out: &'a mut Tape,
    kind: &'a mut Option<Arc<Type>>,
}

impl Visitor for Copier<'_> {
    fn writer_type(&mut self, kind: &Arc<Type>) -> Read {
        *self.kind = Some(kind.clone());
        Ok(())
    }

    fn document(&mut self, reader: &mut impl Reader) -> Read {
        self.out.clear();
        self.out.copy_from(reader)
    }
}

impl MessageKeys {
    /// Fetches the keys' schemas. Call it before anything rewrites or masks a key.
    pub(in crate::shaping) async fn prepare(
        &mut self,
        records: &[Record],
        parser: &mut Parser,
    ) -> Result<(), Fault> {
        self.raw.clear();
        for Record { message, .. } in records {
            self.raw.push((message.key.clone(), parser.key_writer(message).await?));
        }
        Ok(())
    }

    /// Forgets those of the leading messages, when the rest of a chunk becomes a chunk.
    pub(in crate::shaping) fn pass(&mut self, count: usize) {
        self.raw.drain(..count.min(self.raw.len()));
    }

    /// With `uses_types`, a Kafka Connect schema gives the values their types.
    pub(super) fn read(
        &mut self,
        message: usize,
        schemas: &ConnectSchemas,
        uses_types: bool,
    ) -> Read<Form> {
        (self.kind, self.schema) = (None, None);
        let copier = &mut Copier { out: &mut self.tape, kind: &mut self.kind };
        match &self.raw[message] {
            (None, _) => return Ok(Form::Missing),
            (Some(key), Some(written)) => read_key(key, (written, true), &mut self.scratch, copier),
            (Some(key), None) if is_binary(key) => Err(Rejection::new(
                "it is neither text nor written with a schema of the registry; send it as JSON, or \
                 set the format's `registry`",
            )
            .into()),
            (Some(key), None) => {
                let payload;
                (payload, self.schema) = schemas.open(key)?;
                let schema = self.schema.as_deref().filter(|_| uses_types);
                read_text(payload, schema, &mut self.scratch, copier)
            }
        }
        .map_err(|stop| stop.within("the message's key cannot be read"))?;
        let names = || self.tape.fields_at(0).map(|it| it.0.0);
        Ok(match self.tape.reader().peek()? {
            Kind::Null => Form::Missing,
            Kind::Scalar | Kind::Array => Form::Bare,
            Kind::Object if names().next().is_none() => Form::Missing,
            Kind::Object => {
                if !names().eq(self.names.iter()) {
                    self.names = names().map(str::to_owned).collect();
                }
                Form::Fields
            }
        })
    }

    /// Replaces the key that was read by another with the same fields, which a header spells as
    /// JSON. `None` if its values cannot be given the same types.
    pub(super) fn read_other(&mut self, header: &str, schemas: &ConnectSchemas) -> Option<()> {
        let (payload, schema) = schemas.open(header.as_bytes()).ok()?;
        let (mut other, schema) = (Tape::default(), schema.or(self.schema.clone()));
        let copier = &mut Copier { out: &mut other, kind: &mut None };
        read_text(payload, schema.as_deref(), &mut self.scratch, copier).ok()?;
        other.reader().peek().ok().filter(|it| *it == Kind::Object)?;
        let out = &mut self.scratch;
        out.clear();
        out.begin(Kind::Object).ok()?;
        for ((name, _), own) in self.tape.fields_at(0) {
            let (_, at) = other.fields_at(0).find(|it| it.0.0 == name)?;
            let (mut own, mut other) = (self.tape.reader_at(own), other.reader_at(at));
            if [own.peek().ok()?, other.peek().ok()?] != [Kind::Scalar; 2] {
                return None;
            }
            out.key(name, KeyKind::Plain);
            out.scalar(typed_like(other.scalar().ok()?, own.scalar().ok()?)?);
        }
        out.end();
        swap(&mut self.tape, out);
        Some(())
    }
}

/// A key that is no JSON is its text.
fn read_text(
    key: &[u8],
    schema: Option<&ConnectSchema>,
    scratch: &mut Tape,
    copier: &mut Copier,
) -> Read {
    let text = String::from_utf8_lossy(key);
    let read = within(&text, |reader| match schema.and_then(|it| it.types.as_ref()) {
        Some(types) => types.read(reader, scratch, copier),
        None => copier.document(reader),
    });
    if read.is_err() && schema.is_none() && !text.starts_with("{\"") {
        copier.out.only(Scalar::Text(&text));
        return Ok(());
    }
    read
}

fn typed_like<'a>(value: Scalar<'a>, model: Scalar<'_>) -> Option<Scalar<'a>> {
    match (value, model) {
        (Scalar::Long(number), Scalar::Int(_)) => number.try_into().ok().map(Scalar::Int),
        (Scalar::Long(days), Scalar::Date(_)) => days.try_into().ok().map(Scalar::Date),
        // JSON gives a long number as its digits.
        (Scalar::Number(digits), Scalar::Long(_)) => digits.parse().ok().map(Scalar::Long),
        (Scalar::Long(_), Scalar::Number(_)) => Some(value),
        _ => (discriminant(&value) == discriminant(&model)).then_some(value),
    }
}
