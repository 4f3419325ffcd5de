//! Cuts a document into tokens.
//!
//! `quick-xml` reads attributes, references, comments, CDATA, instructions and the document type.
//! Tag names and plain text are scanned here: they are nearly all of a data document, and the
//! library copies each name and checks each piece for UTF-8 again, a quarter of a pipeline's CPU.

use forebay_core::Rejection;
use forebay_core::network::causes;
use quick_xml::Reader;
use quick_xml::escape::{EscapeError, resolve_xml_entity};
use quick_xml::events::Event;
use quick_xml::parser::{ElementParser, Parser};

pub enum Token<'a> {
    Start(Tag<'a>),
    /// Holds the name as it is written.
    End(&'a str),
    /// Has no CR in it.
    Text(&'a str),
    CData(&'a str),
    /// What a reference stands for.
    Character(char),
    /// A comment, an instruction, the declaration or the document type.
    Ignored,
}

pub struct Tag<'a> {
    pub name: Name<'a>,
    pub attributes: &'a str,
    pub is_empty: bool,
}

pub struct Name<'a> {
    pub written: &'a str,
    /// Empty if there is none.
    pub prefix: &'a str,
    pub local: &'a str,
}

/// The token that `rest` starts with, and what follows it. `rest` is not empty.
#[inline]
pub fn next(rest: &str) -> Result<(Token<'_>, &str), Rejection> {
    match rest.as_bytes() {
        [b'<', b'!' | b'?', ..] | [b'&', ..] => by_library(rest),
        [b'<', b'/', ..] => {
            let (name, after) = leading_name(&rest[2..]).ok_or_else(bad_tag)?;
            Ok((
                Token::End(name.written),
                after.trim_ascii_start().strip_prefix('>').ok_or_else(bad_tag)?,
            ))
        }
        [b'<', ..] => start_tag(&rest[1..]).ok_or_else(bad_tag),
        [b'\r', b'\n', ..] => Ok((Token::Text("\n"), &rest[2..])),
        [b'\r', ..] => Ok((Token::Text("\n"), &rest[1..])),
        bytes => {
            let end = memchr::memchr3(b'<', b'&', b'\r', bytes).unwrap_or(bytes.len());
            let (text, after) = rest.split_at(end);
            Ok((Token::Text(text), after))
        }
    }
}

#[inline]
fn start_tag(rest: &str) -> Option<(Token<'_>, &str)> {
    let (name, rest) = leading_name(rest)?;
    if let Some(after) = rest.strip_prefix('>') {
        return Some((Token::Start(Tag { name, attributes: "", is_empty: false }), after));
    }
    let (inside, after) = rest.split_at(ElementParser::default().feed(rest.as_bytes())?);
    let attributes = inside.strip_suffix('/').unwrap_or(inside);
    let tag = Tag { name, attributes, is_empty: attributes.len() < inside.len() };
    let is_spaced = attributes.bytes().next().is_none_or(|it| it.is_ascii_whitespace());
    is_spaced.then(|| (Token::Start(tag), &after[1..]))
}

fn by_library(rest: &str) -> Result<(Token<'_>, &str), Rejection> {
    let mut reader = Reader::from_str(rest);
    let event = reader.read_event().map_err(refused)?;
    let (source, after) = rest.split_at(reader.buffer_position() as usize);
    let token = match event {
        Event::CData(_) => Token::CData(&source["<![CDATA[".len()..source.len() - "]]>".len()]),
        Event::GeneralRef(name) => {
            let entity = || resolve_xml_entity(&name)?.chars().next();
            let character = name.resolve_char_ref().map_err(refused)?.or_else(entity);
            Token::Character(character.ok_or_else(|| unknown_entity(&name))?)
        }
        _ => Token::Ignored,
    };
    Ok((token, after))
}

/// The name that `text` starts with, and what follows it.
#[inline]
fn leading_name(text: &str) -> Option<(Name<'_>, &str)> {
    let (first, after) = leading_part(text)?;
    let Some(after_colon) = after.strip_prefix(':') else {
        return Some((Name { written: first, prefix: "", local: first }, after));
    };
    let (local, after) = leading_part(after_colon)?;
    Some((Name { written: &text[..text.len() - after.len()], prefix: first, local }, after))
}

/// Laxer than the specification, but no name that passes can be taken for `@name` or `#text`.
#[inline]
fn leading_part(text: &str) -> Option<(&str, &str)> {
    static IN_A_NAME: [bool; 256] = {
        let (mut table, mut byte) = ([true; 256], 0u8);
        while byte.is_ascii() {
            table[byte as usize] =
                byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.');
            byte += 1;
        }
        table
    };
    let end = text.bytes().position(|byte| !IN_A_NAME[usize::from(byte)]).unwrap_or(text.len());
    (end > 0).then(|| text.split_at(end))
}

pub fn whole_name(text: &str) -> Result<Name<'_>, Rejection> {
    match leading_name(text) {
        Some((name, "")) => Ok(name),
        _ => Err(ill_formed(format!("`{text}` is not a name"))),
    }
}

#[cold]
pub fn ill_formed(why: impl std::fmt::Display) -> Rejection {
    Rejection::new(format!("it is not well-formed: {why}"))
}

#[cold]
fn bad_tag() -> Rejection {
    ill_formed("a tag is cut short or has no valid name; in text, write < as &lt;")
}

/// The library's own text names only the kind of error, and leaves the rest to its source.
#[cold]
pub fn refused(error: quick_xml::Error) -> Rejection {
    match error {
        quick_xml::Error::Escape(EscapeError::UnrecognizedEntity(_, name)) => unknown_entity(&name),
        _ => ill_formed(causes(&error).last().unwrap_or(&error)),
    }
}

fn unknown_entity(name: &str) -> Rejection {
    Rejection::new(format!(
        "only XML's own five entities are read, and a DTD's are never expanded; write the \
         character itself, or its number, in place of `&{name};`"
    ))
}
