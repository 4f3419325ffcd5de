//! One document as a flat list of tokens, for the formats that are not read in place. The buffers
//! are used again for every document.

use std::ops::Range;

use forebay_core::{Rejection, memory};
use indexmap::IndexMap;

use crate::json::{write_scalar, write_text};
use crate::limits::{
    CHUNK_BYTES, MAX_DEPTH, document_too_large, fits, max_tape_bytes, tape_too_large, too_deep,
};
use crate::reader::{
    KeyKind, Kind, KnownKey, Read, ReadPosition, Reader, Scalar, each_field, each_item,
};

#[derive(Clone)]
enum Token {
    /// `after` is the index that follows the matching `End`.
    Begin {
        kind: Kind,
        after: usize,
    },
    End,
    Key(Range<usize>, KeyKind),
    Text(Range<usize>),
    Number(Range<usize>),
    Bytes(Range<usize>),
    Fixed(Scalar<'static>),
}

#[derive(Clone, Default)]
pub(crate) struct Tape {
    tokens: Vec<Token>,
    text: String,
    bytes: Vec<u8>,
    unclosed: Vec<usize>,
    /// What the messages before the present one take.
    earlier_bytes: usize,
}

impl Tape {
    pub(crate) fn clear(&mut self) {
        self.tokens.clear();
        self.text.clear();
        self.bytes.clear();
        self.unclosed.clear();
        self.earlier_bytes = 0;
    }

    /// On a tape with many messages, each is held to the limits by itself.
    pub(crate) fn begin_message(&mut self) {
        self.earlier_bytes = self.size_bytes();
    }

    #[inline]
    pub(crate) fn message_bytes(&self) -> usize {
        self.size_bytes().saturating_sub(self.earlier_bytes)
    }

    /// Forgets a large document together with its room, since several tapes may each have had one.
    #[inline]
    pub(crate) fn release_if_large(&mut self) {
        let token_bytes = self.tokens.capacity() * size_of::<Token>();
        if token_bytes > 4 * CHUNK_BYTES || self.text.capacity() > 2 * CHUNK_BYTES {
            *self = Self::default();
        }
    }

    /// Gives up the room that an earlier, larger use has left.
    pub(crate) fn trim(&mut self) {
        self.tokens.shrink_to(2 * self.tokens.len());
        self.text.shrink_to(2 * self.text.len());
        self.bytes.shrink_to(2 * self.bytes.len());
    }

    /// An empty one with room for as much.
    pub(crate) fn sized_like(other: &Self) -> Self {
        let room = |len: usize| len + len / 8;
        Self {
            tokens: Vec::with_capacity(room(other.tokens.len())),
            text: String::with_capacity(room(other.text.len())),
            ..Self::default()
        }
    }

    pub(crate) fn of(value: Scalar<'_>) -> Self {
        let mut tape = Self::default();
        tape.scalar(value);
        tape
    }

    /// Passes a reader's next value, and adds it.
    #[inline(always)]
    pub(crate) fn copy_from(&mut self, reader: &mut impl Reader) -> Read {
        self.check_size()?;
        match reader.peek()? {
            Kind::Null | Kind::Scalar => self.scalar(reader.scalar()?),
            kind => self.copy_nested(reader, kind)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn copy_nested(&mut self, reader: &mut impl Reader, kind: Kind) -> Read {
        self.begin(kind)?;
        match kind {
            Kind::Array => each_item(reader, |reader, _| self.copy_from(reader))?,
            _ => each_field(reader, |reader| {
                let (key, kind) = reader.key()?;
                self.key(key, kind);
                self.copy_from(reader)
            })?,
        }
        self.end();
        Ok(())
    }

    /// Only tokens can take many times what is copied.
    #[inline(always)]
    fn check_size(&self) -> Read {
        if size_of_val(&self.tokens[..]) <= CHUNK_BYTES { Ok(()) } else { self.check_message(0) }
    }

    /// Fails once the present message takes more than a document may, with what it has elsewhere.
    #[inline]
    pub(crate) fn check_message(&self, other_bytes: usize) -> Read {
        let size_bytes = self.message_bytes() + other_bytes;
        if size_bytes <= CHUNK_BYTES || fits(size_bytes, memory::max_document_bytes()) {
            return Ok(());
        }
        Err(document_too_large().into())
    }

    /// The same for a copy of a message, which can outgrow any body, and so has a ceiling too.
    #[inline]
    pub(crate) fn check_copy(&self) -> Read {
        if fits(self.message_bytes(), max_tape_bytes()) {
            Ok(())
        } else {
            Err(tape_too_large().into())
        }
    }

    /// Replaces the document with one that is only this value.
    pub(crate) fn only(&mut self, value: Scalar<'_>) {
        self.clear();
        self.scalar(value);
    }

    /// Opens an object or an array. Inside an object, a key comes before each value.
    #[inline]
    pub(crate) fn begin(&mut self, kind: Kind) -> Result<(), Rejection> {
        if self.unclosed.len() >= MAX_DEPTH as usize {
            return Err(too_deep());
        }
        self.unclosed.push(self.tokens.len());
        self.tokens.push(Token::Begin { kind, after: 0 });
        Ok(())
    }

    #[inline]
    pub(crate) fn end(&mut self) {
        let begin = self.unclosed.pop().expect("a format ends only what it began");
        self.tokens.push(Token::End);
        let len = self.tokens.len();
        if let Token::Begin { after, .. } = &mut self.tokens[begin] {
            *after = len;
        }
    }

    /// In XML a key may come again: the element then repeats.
    #[inline]
    pub(crate) fn key(&mut self, name: &str, kind: KeyKind) {
        let name = self.keep(name);
        self.tokens.push(Token::Key(name, kind));
    }

    #[inline(always)]
    pub(crate) fn scalar(&mut self, value: Scalar<'_>) {
        let token = match value {
            Scalar::Text(text) => Token::Text(self.keep(text)),
            Scalar::Number(text) => Token::Number(self.keep(text)),
            Scalar::Bytes(bytes) => {
                self.bytes.extend_from_slice(bytes);
                Token::Bytes(self.bytes.len() - bytes.len()..self.bytes.len())
            }
            Scalar::Null => Token::Fixed(Scalar::Null),
            Scalar::Bool(it) => Token::Fixed(Scalar::Bool(it)),
            Scalar::Int(it) => Token::Fixed(Scalar::Int(it)),
            Scalar::Long(it) => Token::Fixed(Scalar::Long(it)),
            Scalar::Float(it) => Token::Fixed(Scalar::Float(it)),
            Scalar::Double(it) => Token::Fixed(Scalar::Double(it)),
            Scalar::Decimal { unscaled, scale } => {
                Token::Fixed(Scalar::Decimal { unscaled, scale })
            }
            Scalar::Date(it) => Token::Fixed(Scalar::Date(it)),
            Scalar::Timestamp(it) => Token::Fixed(Scalar::Timestamp(it)),
            Scalar::LocalTimestamp(it) => Token::Fixed(Scalar::LocalTimestamp(it)),
        };
        self.tokens.push(token);
    }

    #[inline]
    fn keep(&mut self, text: &str) -> Range<usize> {
        self.text.push_str(text);
        self.text.len() - text.len()..self.text.len()
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.unclosed.is_empty() && !self.tokens.is_empty()
    }

    /// A tape may also hold many documents. This is where the next starts.
    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(crate) fn place(&self) -> ReadPosition {
        ReadPosition { at: self.len(), depth: 0 }
    }

    #[inline]
    pub(crate) fn size_bytes(&self) -> usize {
        size_of_val(&self.tokens[..]) + self.text.len() + self.bytes.len()
    }

    /// Forgets the documents from `at` on, whole or not.
    pub(crate) fn abandon_from(&mut self, at: usize) {
        for token in self.tokens.drain(at.min(self.tokens.len())..) {
            match token {
                Token::Key(text, _) | Token::Text(text) | Token::Number(text) => {
                    self.text.truncate(text.start)
                }
                Token::Bytes(bytes) => self.bytes.truncate(bytes.start),
                _ => {}
            }
        }
        self.unclosed.clear();
    }

    #[inline]
    pub(crate) fn reader_at(&self, at: usize) -> TapeReader<'_> {
        TapeReader { tape: self, at }
    }

    /// The keys of the object at `at`, each with the place of its value.
    #[inline]
    pub(crate) fn fields_at(&self, at: usize) -> impl Iterator<Item = ((&str, KeyKind), usize)> {
        Fields { tape: self, at: at + 1 }
    }

    pub(crate) fn reader(&self) -> TapeReader<'_> {
        assert!(self.is_whole(), "a document is one value");
        TapeReader { tape: self, at: 0 }
    }
}

struct Fields<'a> {
    tape: &'a Tape,
    at: usize,
}

impl<'a> Iterator for Fields<'a> {
    type Item = ((&'a str, KeyKind), usize);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (Tape { tokens, text, .. }, value) = (self.tape, self.at + 1);
        let Token::Key(name, kind) = &tokens[self.at] else { return None };
        self.at = if let Token::Begin { after, .. } = tokens[value] { after } else { value + 1 };
        Some(((&text[name.clone()], *kind), value))
    }
}

pub(crate) struct TapeReader<'a> {
    tape: &'a Tape,
    at: usize,
}

impl<'a> TapeReader<'a> {
    #[inline]
    fn next(&mut self) -> &'a Token {
        self.at += 1;
        &self.tape.tokens[self.at - 1]
    }

    #[inline]
    fn more(&mut self) -> bool {
        let ends = matches!(self.tape.tokens[self.at], Token::End);
        self.at += usize::from(ends);
        !ends
    }

    #[inline]
    fn next_key(&mut self) -> (&'a str, KeyKind) {
        match self.next() {
            Token::Key(name, kind) => (&self.tape.text[name.clone()], *kind),
            _ => unreachable!("a format gives a key before each value of an object"),
        }
    }

    /// A key that repeats becomes one array, since readers of JSON keep only one of equal keys.
    fn copy_object(&mut self, out: &mut Vec<u8>) -> Read {
        let mut fields: IndexMap<&str, (KeyKind, Vec<usize>)> = IndexMap::new();
        self.at += 1;
        while self.more() {
            let (name, kind) = self.next_key();
            fields.entry(name).or_insert((kind, Vec::new())).1.push(self.at);
            self.skip()?;
        }
        let after = self.at;
        out.push(b'{');
        for (index, (name, (kind, values))) in fields.into_iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            write_text(name, out);
            out.push(b':');
            let list = kind == KeyKind::List || values.len() > 1;
            out.extend(list.then_some(b'['));
            for (index, at) in values.into_iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                self.at = at;
                self.copy_json(out)?;
            }
            out.extend(list.then_some(b']'));
        }
        out.push(b'}');
        self.at = after;
        Ok(())
    }
}

impl Reader for TapeReader<'_> {
    #[inline]
    fn place(&self) -> ReadPosition {
        ReadPosition { at: self.at, depth: 0 }
    }

    fn seek(&mut self, place: ReadPosition) {
        self.at = place.at;
    }

    fn byte_offset(&self, _: ReadPosition) -> Option<usize> {
        None
    }

    #[inline]
    fn peek(&mut self) -> Read<Kind> {
        Ok(match self.tape.tokens[self.at] {
            Token::Begin { kind, .. } => kind,
            Token::Fixed(Scalar::Null) => Kind::Null,
            _ => Kind::Scalar,
        })
    }

    #[inline(always)]
    fn scalar(&mut self) -> Read<Scalar<'_>> {
        Ok(match self.next() {
            Token::Text(text) => Scalar::Text(&self.tape.text[text.clone()]),
            Token::Number(text) => Scalar::Number(&self.tape.text[text.clone()]),
            Token::Bytes(bytes) => Scalar::Bytes(&self.tape.bytes[bytes.clone()]),
            Token::Fixed(value) => *value,
            _ => unreachable!("a format gives a value after each key"),
        })
    }

    #[inline]
    fn open(&mut self) -> Read<bool> {
        self.at += 1;
        Ok(self.more())
    }

    #[inline]
    fn more_fields(&mut self) -> Read<bool> {
        Ok(self.more())
    }

    #[inline]
    fn more_items(&mut self) -> Read<bool> {
        Ok(self.more())
    }

    #[inline]
    fn take_key(&mut self, expected: &KnownKey) -> bool {
        let found = matches!(&self.tape.tokens[self.at], Token::Key(name, kind)
            if *kind != KeyKind::Foreign
                && self.tape.text.as_bytes()[name.clone()] == *expected.text.as_bytes());
        self.at += usize::from(found);
        found
    }

    #[inline]
    fn key(&mut self) -> Read<(&str, KeyKind)> {
        Ok(self.next_key())
    }

    #[inline]
    fn skip(&mut self) -> Read {
        if let Token::Begin { after, .. } = self.next() {
            self.at = *after;
        }
        Ok(())
    }

    fn copy_json(&mut self, out: &mut Vec<u8>) -> Read {
        match self.peek()? {
            Kind::Object => self.copy_object(out)?,
            Kind::Array => {
                out.push(b'[');
                let mut more = self.open()?;
                while more {
                    self.copy_json(out)?;
                    more = self.more();
                    out.extend(more.then_some(b','));
                }
                out.push(b']');
            }
            Kind::Null | Kind::Scalar => write_scalar(self.scalar()?, out),
        }
        Ok(())
    }
}
