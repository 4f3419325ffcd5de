//! Reads a message's body as documents. A format only parses: it shows each document to a
//! [`Visitor`], which applies the rules for rows.

use std::sync::Arc;

use forebay_core::text::Encoding;
use forebay_core::{Fault, Message, Notices, Record};
use serde_json::value::RawValue;

use crate::avro::AvroParser;
use crate::csv::CsvParser;
use crate::embedded::{Entering, Reach};
use crate::json::{JsonParser, connect_key};
use crate::protobuf::ProtobufParser;
use crate::reader::{Kind, Read, Reader, Scalar, Stop};
use crate::registry::{Writer, Writers, Written};
use crate::shaping::ShapedRows;
use crate::table::Inherited;
use crate::tape::Tape;
use crate::text::whole_text;
use crate::types::Type;
use crate::write_bare;
use crate::xml::XmlParser;

/// A format with its options. A spec's own is never used: each batch parses with a clone.
#[derive(Clone)]
pub(crate) struct Format {
    pub(crate) grammar: Grammar,
    pub(crate) writers: Writers,
    pub(crate) reach: Arc<Reach>,
    pub(crate) is_debezium: bool,
}

#[derive(Clone)]
pub(crate) enum Grammar {
    Json(JsonParser),
    Xml(XmlParser),
    Csv(CsvParser),
    Avro(AvroParser),
    Protobuf(ProtobufParser),
    String(&'static Encoding),
    Bytes,
}

impl Format {
    /// Whether its messages give their values' types.
    pub(crate) fn has_types(&self) -> bool {
        match &self.grammar {
            Grammar::Json(json) => {
                json.is_connect() || self.is_debezium || self.writers.has_client()
            }
            grammar => matches!(grammar, Grammar::Avro(_) | Grammar::Protobuf(_)),
        }
    }

    /// Whether it needs more of a message than its body.
    pub(crate) fn reads_whole(&self) -> bool {
        self.is_debezium || self.writers.is_active() || matches!(self.grammar, Grammar::Csv(_))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Body<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) record: &'a Record,
    /// The type of the row that a change log has replayed as this JSON.
    pub(crate) types: Option<&'a str>,
}

impl<'a> Body<'a> {
    /// `None` for a tombstone.
    #[inline]
    pub(crate) fn of(record: &'a Record, types: Option<&'a str>) -> Option<Self> {
        Some(Self { bytes: record.message.body.as_deref()?, record, types })
    }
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

    /// Takes the lack of a document, in a message or in its envelope.
    fn tombstone(&mut self) -> Read {
        Ok(())
    }

    /// Takes a row that has been found already, with the values around it.
    fn row(&mut self, reader: &mut impl Reader, _outer: &[Inherited]) -> Read {
        self.document(reader)
    }
}

/// Parses the messages of one batch.
pub(crate) struct Parser {
    format: Format,
    tape: Tape,
    /// Whether to enter the strings on the way to the rows, as after [`Stop::Embedded`].
    pub(crate) enters_strings: bool,
}

impl Parser {
    pub(crate) fn new(format: &Format) -> Self {
        Self { format: format.clone(), tape: Tape::default(), enters_strings: false }
    }

    /// Another that knows the schemas which this one has met.
    pub(crate) fn twin(&self) -> Self {
        Self::new(&self.format)
    }

    /// Takes over what a twin has [prepared](Self::prepare).
    pub(crate) fn take_prepared(&mut self, twin: &mut Self) {
        std::mem::swap(&mut self.format.writers, &mut twin.format.writers);
    }

    /// Fetches what these messages need before they can be parsed. With `reads_keys`, a key that is
    /// framed or wrapped as bodies are becomes its text.
    pub(crate) async fn prepare(
        &mut self,
        records: &mut [Record],
        reads_keys: bool,
        notices: &Notices,
    ) -> Result<(), Fault> {
        let Format { grammar, writers, is_debezium, .. } = &mut self.format;
        if writers.is_active() {
            writers.prepare(records, notices).await?;
        }
        let is_connect =
            matches!(grammar, Grammar::Json(json) if json.is_connect() || *is_debezium);
        if !(reads_keys && (is_connect || writers.has_client())) {
            return Ok(());
        }
        for message in records.iter_mut().map(|it| &mut it.message) {
            let Some(key) = message.key.clone() else { continue };
            if let Some(written) = writers.of_key(message).await? {
                message.key =
                    Some(key_text(&key, &written, &mut self.tape).map_or(key, Into::into));
            } else if is_connect {
                message.key = connect_key(&key).unwrap_or(Some(key));
            }
        }
        Ok(())
    }

    /// The registry's schema for a message's key, if it has one.
    pub(crate) async fn key_writer(&mut self, message: &Message) -> Result<Option<Written>, Fault> {
        self.format.writers.of_key(message).await
    }

    #[inline]
    pub(crate) fn show(&mut self, content: Content<'_>, visitor: &mut impl Visitor) -> Read {
        match content {
            Content::Body(body) => self.read(body, visitor),
            Content::Shaped(rows) => rows.show(visitor),
        }
    }

    /// Shows every document of a body. It may be called several times for one message.
    #[inline]
    pub(crate) fn read(&mut self, body: Body<'_>, visitor: &mut impl Visitor) -> Read {
        let read =
            if self.enters_strings { self.enter(body, visitor) } else { self.parse(body, visitor) };
        self.tape.release_if_large();
        read
    }

    fn enter(&mut self, body: Body<'_>, visitor: &mut impl Visitor) -> Read {
        let reach = self.format.reach.clone();
        self.parse(body, &mut Entering { reach: &reach, visitor }).map_err(|stop| match stop {
            Stop::Embedded(rejection) => Stop::Reject(rejection),
            stop => stop,
        })
    }

    fn parse(&mut self, body: Body<'_>, visitor: &mut impl Visitor) -> Read {
        let (Format { grammar, writers, .. }, tape, bytes) =
            (&mut self.format, &mut self.tape, body.bytes);
        let written = writers.of(body.record)?;
        let datum = &bytes[written.map_or(0, |it| it.datum_at)..];
        match (grammar, written.map(|it| (&it.writer, it.frame))) {
            (Grammar::Json(json), writer) => {
                let given =
                    if let Some((Writer::Json(types), _)) = writer { Some(&**types) } else { None };
                return match body.types {
                    Some(types) => json.parse_replayed((bytes, types), tape, visitor),
                    None => json.parse(datum, given, tape, visitor),
                };
            }
            (Grammar::Avro(avro), Some((Writer::Avro(plan), frame))) => {
                return avro.read((plan, frame), bytes, datum, tape, visitor);
            }
            (Grammar::Avro(avro), _) => {
                return avro.parse(bytes, writers.has_client(), tape, visitor);
            }
            (Grammar::Protobuf(protobuf), Some((Writer::Protobuf(plan), _))) => {
                return protobuf.read_either(plan, datum, tape, visitor);
            }
            (Grammar::Protobuf(protobuf), _) => return protobuf.parse(bytes, tape, visitor),
            (Grammar::Csv(csv), _) => return csv.parse(body, tape, visitor),
            (Grammar::Xml(xml), _) => xml.parse(bytes, tape)?,
            (Grammar::String(encoding), _) => {
                tape.only(Scalar::Text(&whole_text(bytes, encoding)?))
            }
            (Grammar::Bytes, _) => tape.only(Scalar::Bytes(bytes)),
        }
        visitor.document(&mut tape.reader())
    }
}

/// A single value as its text, and any other as JSON. `None` if that schema did not write the key.
fn key_text(key: &[u8], written: &Written, tape: &mut Tape) -> Option<Vec<u8>> {
    struct KeyText(Vec<u8>);

    impl Visitor for KeyText {
        fn document(&mut self, reader: &mut impl Reader) -> Read {
            if reader.peek()? != Kind::Scalar {
                return reader.copy_json(&mut self.0);
            }
            match reader.scalar()? {
                Scalar::Bytes(bytes) => self.0.extend_from_slice(bytes),
                value => write_bare(value, &mut self.0),
            }
            Ok(())
        }
    }

    let mut text = KeyText(Vec::new());
    read_key(key, (written, false), tape, &mut text).ok().map(|()| text.0)
}

/// Without `uses_types`, JSON is read as it is spelt, whatever its schema says.
pub(crate) fn read_key(
    key: &[u8],
    (written, uses_types): (&Written, bool),
    tape: &mut Tape,
    visitor: &mut impl Visitor,
) -> Read {
    let datum = &key[written.datum_at..];
    match &written.writer {
        Writer::Avro(plan) => {
            AvroParser::default().read((plan, written.frame), key, datum, tape, visitor)
        }
        Writer::Protobuf(plan) => ProtobufParser::default().read(plan, datum, tape, visitor),
        Writer::Json(types) => {
            let types = Some(&**types).filter(|_| uses_types);
            JsonParser::new(forebay_core::text::UTF_8, false).parse(datum, types, tape, visitor)
        }
    }
}
