//! Finds the documents of a body of JSON, and the types that come with them.

use std::sync::Arc;

use forebay_core::Rejection;
use forebay_core::text::{self, Encoding};

use super::connect::Envelope;
use super::{ConnectSchemas, Content};
use super::{JsonReader, JsonTypes};
use crate::format::Visitor;
use crate::reader::Read;
use crate::registry::Frame;
use crate::replay::TypedRows;
use crate::tape::Tape;
use crate::text::{BodyText, FRAMED};

#[derive(Clone)]
pub(crate) struct JsonParser {
    encoding: &'static Encoding,
    /// Set if each document is Kafka Connect's envelope.
    connect: Option<Arc<ConnectSchemas>>,
    unescaped: String,
    replayed: TypedRows,
}

impl JsonParser {
    pub(crate) fn new(encoding: &'static Encoding, is_connect: bool) -> Self {
        let (unescaped, replayed) = Default::default();
        let content = Content::Whole { is_debezium: false };
        let connect = is_connect.then(|| Arc::new(ConnectSchemas::new(content)));
        Self { encoding, connect, unescaped, replayed }
    }

    pub(crate) fn is_connect(&self) -> bool {
        self.connect.is_some()
    }

    /// Reads a row that a change log has replayed with its `types`.
    pub(crate) fn parse_replayed(
        &mut self,
        (body, types): (&[u8], &str),
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let text = BodyText::decode(body, self.encoding)?;
        self.replayed.read((&mut JsonReader::new(&text, &mut self.unescaped), types), tape, visitor)
    }

    #[inline]
    pub(crate) fn parse(
        &mut self,
        body: &[u8],
        types: Option<&JsonTypes>,
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let body =
            if body.first().is_some_and(|it| *it <= 1) { self.unframed(body)? } else { body };
        let text = BodyText::decode(body, self.encoding)?;
        if self.connect.is_some() {
            return self.parse_connect(&text, tape, visitor);
        }
        let mut reader = JsonReader::new(&text, &mut self.unescaped);
        loop {
            match types {
                Some(types) => types.read(&mut reader, tape, visitor)?,
                None => visitor.document(&mut reader)?,
            }
            if !reader.more_documents()? {
                return Ok(());
            }
        }
    }

    /// JSON needs no schema to be read, so its framing is passed over even with no registry.
    #[cold]
    fn unframed<'a>(&self, body: &'a [u8]) -> Result<&'a [u8], Rejection> {
        let is_wide = text::is_utf16(self.encoding) || text::wide_label(body).is_some();
        match Frame::of(body).filter(|_| !is_wide) {
            Some((_, datum))
                if matches!(datum.trim_ascii(), [b'{', .., b'}'] | [b'[', .., b']']) =>
            {
                Ok(datum)
            }
            Some((Frame::Id(_), _)) => {
                Err(Rejection::new(format!("the body is not JSON; {FRAMED}")).at_byte(0))
            }
            _ => Ok(body),
        }
    }

    fn parse_connect(
        &mut self,
        body: &BodyText<'_>,
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let no_envelope = |why: &str| {
            Rejection::new(format!("the body is not Kafka Connect's JSON ({why}); check `unwrap`"))
        };
        if !body.text.trim_start().starts_with('{') {
            return Err(no_envelope("it is no object").into());
        }
        for envelope in serde_json::Deserializer::from_str(&body.text).into_iter::<Envelope>() {
            let envelope = envelope.map_err(|error| no_envelope(&error.to_string()))?;
            let (payload, types) =
                envelope.open(self.connect.as_ref().expect("it is Connect's"))?;
            let text = BodyText::inner(payload);
            let mut reader = JsonReader::new(&text, &mut self.unescaped);
            match types {
                _ if payload == "null" => visitor.tombstone()?,
                Some(types) => types.read(&mut reader, tape, visitor)?,
                None => visitor.document(&mut reader)?,
            }
        }
        Ok(())
    }
}
