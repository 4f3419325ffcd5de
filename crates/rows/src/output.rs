//! The tape, with a limit on how much a message may put into it.
//!
//! In Avro and Protobuf a null or a default takes no bytes and names live in the schema, so a few
//! bytes can stand for any amount of data. What is written is therefore counted, and not only what is read.

use std::fmt;
use std::sync::Arc;

use forebay_core::Rejection;

use crate::avro::TAG;
use crate::format::Visitor;
use crate::limits::{budget_limits_tapes, document_too_large, fits, max_tape_bytes};
use crate::reader::{KeyKind, Kind, Read, Scalar};
use crate::table::VALUE;
use crate::tape::Tape;
use crate::types::Type;

/// About what a value takes in memory, beside its text.
const VALUE_BYTES: usize = 48;
const FREE_BYTES: usize = 1 << 20;
const MAX_EXPANSION: usize = 512;
const MAX_MESSAGE_BYTES: usize = 2 << 30;

pub struct Output<'a> {
    tape: &'a mut Tape,
    scratch: &'a mut String,
    written_bytes: usize,
    allowed_bytes: usize,
    /// What `written_bytes` may reach within the present record.
    limit_bytes: usize,
    /// What it was when that record began.
    earlier_bytes: usize,
}

impl<'a> Output<'a> {
    pub fn new(tape: &'a mut Tape, scratch: &'a mut String) -> Self {
        Self {
            tape,
            scratch,
            written_bytes: 0,
            allowed_bytes: FREE_BYTES,
            limit_bytes: 0,
            earlier_bytes: 0,
        }
    }

    /// Raises the limit for this much more input.
    pub fn allow_for(&mut self, input_bytes: usize) {
        let allowed = self.allowed_bytes.saturating_add(input_bytes.saturating_mul(MAX_EXPANSION));
        self.allowed_bytes = allowed.min(MAX_MESSAGE_BYTES);
    }

    pub fn begin_record(&mut self) {
        self.tape.clear();
        self.earlier_bytes = self.written_bytes;
        self.limit_bytes = self.allowed_bytes.min(self.written_bytes + max_tape_bytes());
    }

    pub fn end_record(&self, kind: &Arc<Type>, visitor: &mut impl Visitor) -> Read {
        visitor.writer_type(kind)?;
        visitor.document(&mut self.tape.reader())
    }

    /// Whether the message has passed its limit.
    pub fn is_full(&self) -> bool {
        let record_bytes = self.written_bytes - self.earlier_bytes;
        self.written_bytes > self.limit_bytes || !fits(record_bytes, usize::MAX)
    }

    /// For a writer that minds the tape's size itself.
    pub fn tape(&mut self) -> &mut Tape {
        self.tape
    }

    #[inline]
    pub fn count(&mut self, size_bytes: usize) -> Result<(), Rejection> {
        self.written_bytes += size_bytes;
        if self.is_full() { Err(self.too_much()) } else { Ok(()) }
    }

    #[cold]
    fn too_much(&self) -> Rejection {
        if self.limit_bytes < self.allowed_bytes && budget_limits_tapes() {
            return document_too_large();
        }
        Rejection::new(
            "its values expand to hundreds of times its size, or to more than 256 MiB in one record; \
             if it is not damaged, send it in smaller messages",
        )
    }

    #[inline]
    pub fn scalar(&mut self, scalar: Scalar) -> Result<(), Rejection> {
        self.count(match scalar {
            Scalar::Text(text) => VALUE_BYTES + text.len(),
            Scalar::Bytes(bytes) => VALUE_BYTES + bytes.len(),
            _ => VALUE_BYTES,
        })?;
        self.tape.scalar(scalar);
        Ok(())
    }

    pub fn text(
        &mut self,
        print: impl FnOnce(&mut String) -> fmt::Result,
    ) -> Result<(), Rejection> {
        let mut text = std::mem::take(self.scratch);
        text.clear();
        print(&mut text).expect("a string takes any text");
        let written = self.scalar(Scalar::Text(&text));
        *self.scratch = text;
        written
    }

    #[inline]
    pub fn key(&mut self, name: &str) -> Result<(), Rejection> {
        self.count(name.len())?;
        self.tape.key(name, KeyKind::Plain);
        Ok(())
    }

    /// The key of a field that can have no column.
    pub fn foreign_key(&mut self, name: &str) -> Result<(), Rejection> {
        self.count(VALUE_BYTES)?;
        self.tape.key(name, KeyKind::Foreign);
        Ok(())
    }

    #[inline]
    pub fn begin(&mut self, kind: Kind) -> Result<(), Rejection> {
        self.count(VALUE_BYTES)?;
        self.tape.begin(kind)
    }

    #[inline]
    pub fn end(&mut self) {
        self.tape.end();
    }

    /// Writes an object with a union's tag, and then the fields that `fill` writes or, if
    /// `is_wrapped`, its one value.
    pub fn tagged(
        &mut self,
        tag: &str,
        is_wrapped: bool,
        fill: impl FnOnce(&mut Self) -> Result<(), Rejection>,
    ) -> Result<(), Rejection> {
        self.nested(Kind::Object, |out| {
            out.key(TAG)?;
            out.scalar(Scalar::Text(tag))?;
            if is_wrapped {
                out.key(VALUE)?;
            }
            fill(out)
        })
    }

    /// Writes an object or an array, whose content `fill` writes.
    #[inline]
    pub fn nested(
        &mut self,
        kind: Kind,
        fill: impl FnOnce(&mut Self) -> Result<(), Rejection>,
    ) -> Result<(), Rejection> {
        self.begin(kind)?;
        fill(self)?;
        self.end();
        Ok(())
    }
}
