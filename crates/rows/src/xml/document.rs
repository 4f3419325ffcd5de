//! One pass over a document, into the feed.
//!
//! An element is its text until an attribute or a child makes it an object, so its value is begun
//! as late as that, and its text is written at its end.

use std::borrow::Cow;
use std::collections::HashSet;

use forebay_core::Rejection;
use forebay_core::network::causes;
use quick_xml::escape::{EscapeError, resolve_xml_entity};
use quick_xml::events::attributes::{Attribute, Attributes};
use quick_xml::events::{BytesRef, BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use super::namespaces::{
    MAX_BINDINGS, NO_NAMESPACE, Namespace, SCHEMA_INSTANCE, Scope, Sibling, find_strangers,
};
use crate::format::{Feed, Scalar};

/// Elements and attributes. A document is held as tokens, which can take many times its size.
const MAX_NODES: usize = 4_000_000;

/// Kept from one message to the next.
#[derive(Default)]
pub struct Buffers {
    /// The text of each open element, the innermost last.
    text: String,
    key: String,
    open: Vec<Element>,
}

/// An open element. Its starts are where its own part of each stack begins.
struct Element {
    namespace: Namespace,
    bindings_start: usize,
    children_start: usize,
    text_start: usize,
    /// Where the text since its last child begins.
    run_start: usize,
    is_object: bool,
    is_nil: bool,
}

pub struct Document<'a, 'f> {
    source: &'a str,
    lists: &'a [String],
    /// By address. They are found in one pass, and heeded in the next.
    strangers: HashSet<usize>,
    buffers: &'a mut Buffers,
    feed: &'a mut Feed<'f>,
    scope: Scope<'a>,
    /// The children of each open element so far.
    children: Vec<Sibling<'a>>,
    attributes: Vec<Attribute<'a>>,
    attribute_names: Vec<Sibling<'a>>,
    node_count: usize,
}

impl<'a, 'f> Document<'a, 'f> {
    pub fn new(
        source: &'a str,
        lists: &'a [String],
        strangers: HashSet<usize>,
        buffers: &'a mut Buffers,
        feed: &'a mut Feed<'f>,
    ) -> Self {
        buffers.text.clear();
        buffers.open.clear();
        Self {
            source,
            lists,
            strangers,
            buffers,
            feed,
            scope: Scope::default(),
            children: Vec::with_capacity(32),
            attributes: Vec::new(),
            attribute_names: Vec::new(),
            node_count: 0,
        }
    }

    /// Gives the strangers, or what is wrong and at which offset.
    pub fn read(mut self) -> Result<HashSet<usize>, (Rejection, usize)> {
        // The reader would drop a second byte-order mark, and its offsets would be off by that.
        self.source = self.source.trim_start_matches('\u{FEFF}');
        let mut reader = Reader::from_str(self.source);
        self.feed.begin_object().map_err(|rejection| (rejection, 0))?;
        loop {
            let offset = reader.buffer_position() as usize;
            let handled = match reader.read_event() {
                Ok(Event::Start(tag)) => self.start(&tag, offset),
                Ok(Event::Empty(tag)) => self.start(&tag, offset).map(|()| self.end()),
                Ok(Event::End(_)) => {
                    self.end();
                    Ok(())
                }
                Ok(Event::Text(text)) => self.literal(&text),
                Ok(Event::CData(text)) => self.literal(&text),
                Ok(Event::GeneralRef(reference)) => self.reference(&reference),
                Ok(Event::Eof) => return self.finish().map_err(|rejection| (rejection, offset)),
                Ok(_) => Ok(()),
                Err(error) => Err(refused(error)),
            };
            handled.map_err(|rejection| (rejection, offset))?;
        }
    }

    fn finish(self) -> Result<HashSet<usize>, Rejection> {
        if self.node_count == 0 {
            return Err(Rejection::new("there is no element in it"));
        }
        if !self.buffers.open.is_empty() {
            return Err(Rejection::new(
                "it ends before its elements are closed, so it is cut short",
            ));
        }
        self.feed.end();
        Ok(self.strangers)
    }

    fn start(&mut self, tag: &BytesStart, offset: usize) -> Result<(), Rejection> {
        // The same text as the tag's, but borrowed from the document.
        let content = &self.source[offset + 1..][..tag.len()];
        let name = &content[..tag.name().0.len()];
        let (prefix, local_name) = split_name(name)?;
        let bindings_start = self.scope.binding_count();
        self.attributes.clear();
        if content.len() > name.len() {
            self.gather_attributes(content, name.len())?;
        }
        let sibling = Sibling { local_name, namespace: self.scope.resolve(prefix) };
        self.begin_child(sibling)?;
        self.node_count += 1 + self.attributes.len();
        if self.node_count > MAX_NODES {
            return Err(Rejection::new(format!(
                "it has more than {MAX_NODES} elements and attributes; send it in smaller parts"
            )));
        }
        let text_start = self.buffers.text.len();
        let mut element = Element {
            namespace: sibling.namespace,
            bindings_start,
            children_start: self.children.len(),
            text_start,
            run_start: text_start,
            is_object: false,
            is_nil: false,
        };
        if !self.attributes.is_empty() {
            self.write_attributes(&mut element)?;
        }
        self.buffers.open.push(element);
        Ok(())
    }

    fn begin_child(&mut self, child: Sibling<'a>) -> Result<(), Rejection> {
        match self.buffers.open.last_mut() {
            Some(parent) => {
                if !std::mem::replace(&mut parent.is_object, true) {
                    self.feed.begin_object()?;
                }
                drop_indentation(&mut self.buffers.text, parent.run_start);
                parent.run_start = self.buffers.text.len();
            }
            None if self.node_count > 0 => {
                return Err(Rejection::new(
                    "there is a second root element; send each document as a message of its own",
                ));
            }
            None => {}
        }
        self.children.push(child);
        if self.is_stranger(child) {
            self.foreign_key("", child);
        } else if self.lists.iter().any(|list| list == child.local_name) {
            self.feed.list_key(child.local_name);
        } else {
            self.feed.key(child.local_name);
        }
        Ok(())
    }

    fn is_stranger(&self, sibling: Sibling) -> bool {
        !self.strangers.is_empty() && self.strangers.contains(&sibling.address())
    }

    fn foreign_key(&mut self, mark: &str, sibling: Sibling) {
        /// It is written out for every stranger, however briefly the document refers to it.
        const MAX_URI_BYTES: usize = 200;
        let uri = self.scope.uri(sibling.namespace);
        let uri = &uri[..uri.floor_char_boundary(MAX_URI_BYTES)];
        self.feed.foreign_key(&format!("{mark}{{{uri}}}{}", sibling.local_name));
    }

    /// Binds the tag's namespaces, and keeps its other attributes.
    fn gather_attributes(&mut self, content: &'a str, name_bytes: usize) -> Result<(), Rejection> {
        // The library's check for repeats allocates, and does not know namespaces.
        for attribute in Attributes::new(content, name_bytes).with_checks(false) {
            let attribute = attribute.map_err(ill_formed)?;
            match (split_name(attribute.key.0)?, &attribute.value) {
                (("", "xmlns"), Cow::Borrowed(uri)) => self.scope.bind("", uri),
                (("xmlns", prefix), Cow::Borrowed(uri)) => self.scope.bind(prefix, uri),
                _ => self.attributes.push(attribute),
            }
        }
        if self.scope.binding_count() > MAX_BINDINGS {
            return Err(Rejection::new(format!(
                "more than {MAX_BINDINGS} namespaces are in scope"
            )));
        }
        Ok(())
    }

    fn write_attributes(&mut self, element: &mut Element) -> Result<(), Rejection> {
        self.attribute_names.clear();
        for at in 0..self.attributes.len() {
            let (prefix, local_name) = split_name(self.attributes[at].key.0)?;
            let namespace =
                if prefix.is_empty() { NO_NAMESPACE } else { self.scope.resolve(prefix) };
            let name = Sibling { local_name, namespace };
            self.attribute_names.push(name);
            let value =
                self.attributes[at].normalized_value(XmlVersion::Implicit1_0).map_err(refused)?;
            if (namespace, local_name) == (SCHEMA_INSTANCE, "nil") {
                element.is_nil = matches!(value.trim_ascii(), "true" | "1");
                continue;
            }
            if !std::mem::replace(&mut element.is_object, true) {
                self.feed.begin_object()?;
            }
            if self.is_stranger(name) {
                self.foreign_key("@", name);
            } else {
                self.buffers.key.clear();
                self.buffers.key.extend(["@", local_name]);
                self.feed.key(&self.buffers.key);
            }
            self.feed.scalar(Scalar::Text(&value));
        }
        let names = &mut self.attribute_names;
        find_strangers(names, NO_NAMESPACE, &mut self.strangers);
        let is_repeat = |pair: &&[Sibling]| {
            (pair[0].local_name, pair[0].namespace) == (pair[1].local_name, pair[1].namespace)
        };
        match names.windows(2).find(is_repeat) {
            Some(pair) => {
                Err(ill_formed(format!("the attribute `{}` is repeated", pair[0].local_name)))
            }
            None => Ok(()),
        }
    }

    fn end(&mut self) {
        // The reader has matched every end tag with its start.
        let Some(element) = self.buffers.open.pop() else { return };
        let children = &mut self.children[element.children_start..];
        if let [first, rest @ ..] = &children {
            drop_indentation(&mut self.buffers.text, element.run_start);
            if rest.iter().any(|child| child.namespace != first.namespace) {
                find_strangers(children, element.namespace, &mut self.strangers);
            }
        }
        let text = &self.buffers.text[element.text_start..];
        let is_null = element.is_nil && text.trim_ascii().is_empty();
        let value = if is_null { Scalar::Null } else { Scalar::Text(text) };
        if element.is_object {
            if is_null || !text.is_empty() {
                self.feed.key("#text");
                self.feed.scalar(value);
            }
            self.feed.end();
        } else {
            self.feed.scalar(value);
        }
        self.buffers.text.truncate(element.text_start);
        self.children.truncate(element.children_start);
        self.scope.unbind_to(element.bindings_start);
    }

    /// Text as the document spells it, in which every line end stands for LF.
    fn literal(&mut self, text: &str) -> Result<(), Rejection> {
        if self.buffers.open.is_empty() {
            return if text.trim_ascii().is_empty() { Ok(()) } else { Err(outside_the_root()) };
        }
        let mut rest = text;
        while let Some(at) = rest.bytes().position(|byte| byte == b'\r') {
            self.buffers.text.extend([&rest[..at], "\n"]);
            rest = rest[at + 1..].strip_prefix('\n').unwrap_or(&rest[at + 1..]);
        }
        self.buffers.text.push_str(rest);
        Ok(())
    }

    fn reference(&mut self, reference: &BytesRef) -> Result<(), Rejection> {
        if self.buffers.open.is_empty() {
            return Err(outside_the_root());
        }
        match reference.resolve_char_ref().map_err(refused)? {
            Some(character) => self.buffers.text.push(character),
            None => {
                let text =
                    resolve_xml_entity(reference).ok_or_else(|| unknown_entity(reference))?;
                self.buffers.text.push_str(text);
            }
        }
        Ok(())
    }
}

/// Beside a child, text that is only white space is layout.
fn drop_indentation(text: &mut String, run_start: usize) {
    if text.as_bytes()[run_start..].iter().all(u8::is_ascii_whitespace) {
        text.truncate(run_start);
    }
}

/// The prefix, which is empty if there is none, and the local name.
fn split_name(name: &str) -> Result<(&str, &str), Rejection> {
    if is_local_name(name) {
        return Ok(("", name));
    }
    let parts = name.split_once(':').filter(|it| is_local_name(it.0) && is_local_name(it.1));
    parts.ok_or_else(|| ill_formed(format!("`{name}` is not a name; in text, write < as &lt;")))
}

/// Laxer than the specification, but no name that passes can be taken for `@name` or `#text`.
pub fn is_local_name(name: &str) -> bool {
    static ALLOWED: [bool; 256] = {
        let (mut allowed, mut byte) = ([true; 256], 0u8);
        while byte.is_ascii() {
            allowed[byte as usize] =
                byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.');
            byte += 1;
        }
        allowed
    };
    !name.is_empty() && name.bytes().all(|byte| ALLOWED[usize::from(byte)])
}

#[cold]
fn ill_formed(why: impl std::fmt::Display) -> Rejection {
    Rejection::new(format!("it is not well-formed: {why}"))
}

/// The library's own text names only the kind of error, and leaves the rest to its source.
#[cold]
fn refused(error: quick_xml::Error) -> Rejection {
    match error {
        quick_xml::Error::Escape(EscapeError::UnrecognizedEntity(_, name)) => unknown_entity(&name),
        _ => ill_formed(causes(&error).last().unwrap_or(&error)),
    }
}

fn outside_the_root() -> Rejection {
    Rejection::new("there is text outside the root element; if it is not XML, change `format`")
}

fn unknown_entity(name: &str) -> Rejection {
    Rejection::new(format!(
        "only XML's own five entities are read, and a DTD's are never expanded; write the \
         character itself, or its number, in place of `&{name};`"
    ))
}
