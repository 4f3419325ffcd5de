//! One pass over a document, onto the tape.
//!
//! An element is its text until an attribute or a child makes it an object, so its value is begun
//! as late as that, and its text is written at its end. Where text stands beside children, it is
//! all the text inside the element, in order.

use std::borrow::Cow;
use std::collections::HashSet;

use forebay_core::{Rejection, memory};
use quick_xml::XmlVersion;
use quick_xml::events::attributes::{Attribute, Attributes};

use super::namespaces::{
    MAX_BINDINGS, NO_NAMESPACE, Namespace, SCHEMA_INSTANCE, Scope, Sibling, find_strangers,
};
use super::tokens::{self, Name, Tag, Token, ill_formed, refused, whole_name};
use crate::limits::fits;
use crate::reader::{KeyKind, Kind, Scalar};
use crate::tape::Tape;

/// Elements and attributes. A document is held as tokens, which can take many times its size.
const MAX_NODES: usize = 4_000_000;

/// What those tokens may take. A long namespace is written out for each of its strangers.
const MAX_TAPE_BYTES: usize = 384 << 20;

/// The text of mixed content, which each element around it has again.
const MAX_MIXED_BYTES: usize = 256 << 20;

/// Kept from one message to the next.
#[derive(Default, Clone)]
pub struct Buffers {
    /// All the text so far.
    text: String,
    key: String,
}

/// An open element. Its starts are where its own part of each stack begins.
struct Element<'a> {
    written_name: &'a str,
    namespace: Namespace,
    bindings_start: usize,
    children_start: usize,
    text_start: usize,
    /// Where the text since its last child begins.
    run_start: usize,
    /// Whether the text before that has more than layout.
    has_text: bool,
    is_object: bool,
    is_nil: bool,
}

pub struct Document<'a> {
    lists: &'a [String],
    /// The addresses of the strangers. The first pass finds them, and the second marks their keys.
    strangers: HashSet<usize>,
    buffers: &'a mut Buffers,
    tape: &'a mut Tape,
    open: Vec<Element<'a>>,
    scope: Scope<'a>,
    /// The children of each open element so far.
    children: Vec<Sibling<'a>>,
    attributes: Vec<Attribute<'a>>,
    attribute_names: Vec<Sibling<'a>>,
    node_count: usize,
    mixed_bytes: usize,
    max_tape_bytes: usize,
}

impl<'a> Document<'a> {
    pub fn new(
        lists: &'a [String],
        strangers: HashSet<usize>,
        buffers: &'a mut Buffers,
        tape: &'a mut Tape,
    ) -> Self {
        buffers.text.clear();
        tape.clear();
        Self {
            lists,
            strangers,
            buffers,
            tape,
            open: Vec::with_capacity(8),
            scope: Scope::default(),
            children: Vec::with_capacity(32),
            attributes: Vec::new(),
            attribute_names: Vec::new(),
            node_count: 0,
            mixed_bytes: 0,
            max_tape_bytes: MAX_TAPE_BYTES.min(memory::max_document_bytes()),
        }
    }

    /// Gives the strangers, or what is wrong and at which offset.
    pub fn read(mut self, source: &'a str) -> Result<HashSet<usize>, (Rejection, usize)> {
        // A marked file that is transcoded and marked again has two byte-order marks.
        let mut rest = source.trim_start_matches('\u{FEFF}');
        self.tape.begin(Kind::Object).map_err(|rejection| (rejection, 0))?;
        while !rest.is_empty() {
            rest = self.take_token(rest).map_err(|it| (it, source.len() - rest.len()))?;
        }
        self.finish().map_err(|rejection| (rejection, source.len()))
    }

    #[inline]
    fn take_token(&mut self, rest: &'a str) -> Result<&'a str, Rejection> {
        let (token, after) = tokens::next(rest)?;
        match token {
            Token::Start(tag) => self.start(&tag)?,
            Token::End(name) => match self.open.pop() {
                Some(element) if element.written_name == name => self.end(&element)?,
                Some(Element { written_name, .. }) => {
                    return Err(ill_formed(format!(
                        "expected `</{written_name}>`, found `</{name}>`"
                    )));
                }
                None => return Err(ill_formed(format!("`</{name}>` closes nothing"))),
            },
            Token::Ignored => {}
            Token::Text(text) if self.open.is_empty() && text.trim_ascii().is_empty() => {}
            _ if self.open.is_empty() => {
                return Err(Rejection::new(
                    "there is text outside the root element; if it is not XML, change `format`",
                ));
            }
            Token::Text(text) => self.buffers.text.push_str(text),
            Token::Character(character) => self.buffers.text.push(character),
            Token::CData(text) if text.contains('\r') => {
                self.buffers.text.push_str(&text.replace("\r\n", "\n").replace('\r', "\n"));
            }
            Token::CData(text) => self.buffers.text.push_str(text),
        }
        Ok(after)
    }

    fn finish(self) -> Result<HashSet<usize>, Rejection> {
        if self.node_count == 0 {
            return Err(Rejection::new("there is no element in it"));
        }
        if !self.open.is_empty() {
            return Err(Rejection::new(
                "it ends before its elements are closed, so it is cut short",
            ));
        }
        self.tape.end();
        Ok(self.strangers)
    }

    fn start(&mut self, tag: &Tag<'a>) -> Result<(), Rejection> {
        let Name { written: written_name, prefix, local: local_name } = tag.name;
        let bindings_start = self.scope.binding_count();
        self.attributes.clear();
        if !tag.attributes.is_empty() {
            self.gather_attributes(tag.attributes)?;
        }
        let sibling = Sibling { local_name, namespace: self.scope.resolve(prefix) };
        self.begin_child(sibling)?;
        self.node_count += 1 + self.attributes.len();
        if self.node_count > MAX_NODES {
            return Err(Rejection::new(format!(
                "it has more than {MAX_NODES} elements and attributes; send it in smaller parts"
            )));
        }
        self.check_size()?;
        let text_start = self.buffers.text.len();
        let mut element = Element {
            written_name,
            namespace: sibling.namespace,
            bindings_start,
            children_start: self.children.len(),
            text_start,
            run_start: text_start,
            has_text: false,
            is_object: false,
            is_nil: false,
        };
        if !self.attributes.is_empty() {
            self.write_attributes(&mut element)?;
        }
        if tag.is_empty {
            self.end(&element)?;
        } else {
            self.open.push(element);
        }
        Ok(())
    }

    #[inline]
    fn check_size(&self) -> Result<(), Rejection> {
        match self.tape.size_bytes() {
            size if fits(size, self.max_tape_bytes) => Ok(()),
            ..=MAX_TAPE_BYTES => {
                Err(Rejection::new(format!("the document {}", memory::document_remedy())))
            }
            _ => Err(Rejection::new(format!(
                "its names and text would take more than {}MiB; send it in smaller parts",
                MAX_TAPE_BYTES >> 20
            ))),
        }
    }

    fn begin_child(&mut self, child: Sibling<'a>) -> Result<(), Rejection> {
        match self.open.last_mut() {
            Some(parent) => {
                if !std::mem::replace(&mut parent.is_object, true) {
                    self.tape.begin(Kind::Object)?;
                }
                parent.has_text |= !is_layout(&self.buffers.text[parent.run_start..]);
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
            self.tape.key(child.local_name, KeyKind::List);
        } else {
            self.tape.key(child.local_name, KeyKind::Plain);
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
        self.tape.key(&format!("{mark}{{{uri}}}{}", sibling.local_name), KeyKind::Foreign);
    }

    /// Binds the tag's namespaces, and keeps its other attributes.
    fn gather_attributes(&mut self, text: &'a str) -> Result<(), Rejection> {
        // The library's check for repeats allocates, and does not know namespaces.
        for attribute in Attributes::new(text, 0).with_checks(false) {
            let attribute = attribute.map_err(ill_formed)?;
            let name = whole_name(attribute.key.0)?;
            match ((name.prefix, name.local), &attribute.value) {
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
            let Name { prefix, local: local_name, .. } = whole_name(self.attributes[at].key.0)?;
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
                self.tape.begin(Kind::Object)?;
            }
            if self.is_stranger(name) {
                self.foreign_key("@", name);
            } else {
                self.buffers.key.clear();
                self.buffers.key.extend(["@", local_name]);
                self.tape.key(&self.buffers.key, KeyKind::Plain);
            }
            self.tape.scalar(Scalar::Text(&value));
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

    fn end(&mut self, element: &Element) -> Result<(), Rejection> {
        let mut text = &self.buffers.text[element.text_start..];
        let children = &mut self.children[element.children_start..];
        if let [first, rest @ ..] = &children {
            if !element.has_text && is_layout(&self.buffers.text[element.run_start..]) {
                text = "";
            }
            self.mixed_bytes += text.len();
            if self.mixed_bytes > MAX_MIXED_BYTES {
                return Err(Rejection::new(
                    "it has too much text beside nested elements; keep it whole with `mode = \"message\"`",
                ));
            }
            if rest.iter().any(|child| child.namespace != first.namespace) {
                find_strangers(children, element.namespace, &mut self.strangers);
            }
        }
        let is_null = element.is_nil && text.trim_ascii().is_empty();
        let value = if is_null { Scalar::Null } else { Scalar::Text(text) };
        if element.is_object {
            if is_null || !text.is_empty() {
                self.tape.key("#text", KeyKind::Plain);
                self.tape.scalar(value);
            }
            self.tape.end();
        } else {
            self.tape.scalar(value);
        }
        if let Some(parent) = self.open.last_mut() {
            parent.run_start = self.buffers.text.len();
        }
        self.children.truncate(element.children_start);
        self.scope.unbind_to(element.bindings_start);
        self.check_size()
    }
}

/// Beside a child, text that is only white space is layout.
fn is_layout(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_whitespace())
}
