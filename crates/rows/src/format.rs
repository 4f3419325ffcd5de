//! Reads a message's body as documents. A format only parses: it shows each document to a
//! [`Visitor`], which applies the rules for rows.

use std::sync::Arc;

use forebay_core::text::Encoding;
use forebay_core::{Fault, Record};
use serde_json::value::RawValue;

use crate::avro::AvroParser;
use crate::json::JsonReader;
use crate::reader::{Read, Reader, Scalar};
use crate::replay::TypedRows;
use crate::shaping::ShapedRows;
use crate::table::Inherited;
use crate::tape::Tape;
use crate::text::{BodyText, whole_text};
use crate::types::Type;
use crate::xml::XmlParser;

/// A format with its options. A spec's own is never used: each batch parses with a clone.
#[derive(Clone)]
pub(crate) enum Format {
    Json(&'static Encoding),
    Xml(XmlParser),
    Avro(AvroParser),
    String(&'static Encoding),
    Bytes,
}

#[derive(Clone, Copy)]
pub(crate) struct Body<'a> {
    pub(crate) bytes: &'a [u8],
    /// The type of the row that a change log has replayed as this JSON.
    pub(crate) types: Option<&'a str>,
}

/// What a message's rows are read from.
#[derive(Clone, Copy, derive_more::From)]
pub(crate) enum Content<'a> {
    Body(Body<'a>),
    Shaped(ShapedRows<'a>),
}

/// One reading of a message's documents.
pub(crate) trait Visitor {
    /// Takes the type that the next document was written with, so that inferred columns get it
    /// even where they are null. The same type comes in the same `Arc`.
    fn writer_type(&mut self, _kind: &Arc<Type>) -> Read {
        Ok(())
    }

    /// Takes a value that the next document's row had in `_rescued` already.
    fn rescued_before(&mut self, _path: String, _value: &RawValue) {}

    fn document(&mut self, reader: &mut impl Reader) -> Read;

    /// Takes a row that has been found already, with the values around it.
    fn row(&mut self, reader: &mut impl Reader, _outer: &[Inherited]) -> Read {
        self.document(reader)
    }
}

/// Parses the messages of one batch.
pub(crate) struct Parser {
    format: Format,
    tape: Tape,
    unescaped: String,
    replayed: TypedRows,
}

impl Parser {
    pub(crate) fn new(format: &Format) -> Self {
        let (tape, unescaped, replayed) = Default::default();
        Self { format: format.clone(), tape, unescaped, replayed }
    }

    /// Fetches what these messages need before they can be parsed.
    pub(crate) async fn prepare(&mut self, records: &[Record]) -> Result<(), Fault> {
        match &mut self.format {
            Format::Avro(avro) => avro.prepare(records).await,
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn show(&mut self, content: Content<'_>, visitor: &mut impl Visitor) -> Read {
        match content {
            Content::Body(body) => self.read(body, visitor),
            Content::Shaped(rows) => rows.show(visitor),
        }
    }

    /// Shows every document of a body. It may be called several times for one message.
    pub(crate) fn read(&mut self, body: Body<'_>, visitor: &mut impl Visitor) -> Read {
        let (Body { bytes: body, types }, tape) = (body, &mut self.tape);
        match &mut self.format {
            Format::Json(encoding) => {
                let text = BodyText::decode(body, encoding)?;
                let mut reader = JsonReader::new(&text, &mut self.unescaped);
                if let Some(types) = types {
                    return self.replayed.read((&mut reader, types), tape, visitor);
                }
                loop {
                    visitor.document(&mut reader)?;
                    if !reader.more_documents()? {
                        return Ok(());
                    }
                }
            }
            Format::Avro(avro) => return avro.parse(body, tape, visitor),
            Format::Xml(xml) => xml.parse(body, tape)?,
            Format::String(encoding) => tape.only(Scalar::Text(&whole_text(body, encoding)?)),
            Format::Bytes => tape.only(Scalar::Bytes(body)),
        }
        visitor.document(&mut tape.reader())
    }
}
