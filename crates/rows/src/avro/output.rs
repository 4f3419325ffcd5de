//! The feed, with a limit on how much a message may put into it.
//!
//! In Avro a null takes no bytes and names live in the schema, so a few bytes can stand for any
//! amount of data. What is written is therefore counted, and not only what is read.

use std::fmt;

use forebay_core::Rejection;

use super::plan::Plan;
use crate::format::{Feed, Scalar};

/// About what a value takes in memory, beside its text.
const VALUE_BYTES: usize = 48;
const FREE_BYTES: usize = 1 << 20;
const MAX_EXPANSION: usize = 512;
const MAX_RECORD_BYTES: usize = 256 << 20;
const MAX_MESSAGE_BYTES: usize = 2 << 30;

pub struct Output<'a, 'f> {
    feed: &'a mut Feed<'f>,
    scratch: &'a mut String,
    written_bytes: usize,
    allowed_bytes: usize,
    /// What `written_bytes` may reach within the present record.
    limit_bytes: usize,
}

impl<'a, 'f> Output<'a, 'f> {
    pub fn new(feed: &'a mut Feed<'f>, scratch: &'a mut String) -> Self {
        Self { feed, scratch, written_bytes: 0, allowed_bytes: FREE_BYTES, limit_bytes: 0 }
    }

    /// Raises the limit for this much more input.
    pub fn allow_for(&mut self, input_bytes: usize) {
        let allowed = self.allowed_bytes.saturating_add(input_bytes.saturating_mul(MAX_EXPANSION));
        self.allowed_bytes = allowed.min(MAX_MESSAGE_BYTES);
    }

    pub fn begin_record(&mut self) {
        self.limit_bytes = self.allowed_bytes.min(self.written_bytes + MAX_RECORD_BYTES);
    }

    pub fn end_record(&mut self, plan: &Plan) -> Result<(), Rejection> {
        self.feed.writer_type(&plan.kind);
        self.feed.end_document()
    }

    #[inline]
    fn count(&mut self, size_bytes: usize) -> Result<(), Rejection> {
        self.written_bytes += size_bytes;
        if self.written_bytes > self.limit_bytes { Err(too_much()) } else { Ok(()) }
    }

    #[inline]
    pub fn scalar(&mut self, scalar: Scalar) -> Result<(), Rejection> {
        self.count(match scalar {
            Scalar::Text(text) => VALUE_BYTES + text.len(),
            Scalar::Bytes(bytes) => VALUE_BYTES + bytes.len(),
            _ => VALUE_BYTES,
        })?;
        self.feed.scalar(scalar);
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
        self.feed.key(name);
        Ok(())
    }

    pub fn begin_object(&mut self) -> Result<(), Rejection> {
        self.count(VALUE_BYTES)?;
        self.feed.begin_object()
    }

    pub fn begin_array(&mut self) -> Result<(), Rejection> {
        self.count(VALUE_BYTES)?;
        self.feed.begin_array()
    }

    pub fn end(&mut self) {
        self.feed.end();
    }
}

#[cold]
fn too_much() -> Rejection {
    Rejection::new(format!(
        "its Avro values expand to more than {MAX_EXPANSION} times its size, or to more than \
         256 MiB in one record; if it is not damaged, send it in smaller messages"
    ))
}
