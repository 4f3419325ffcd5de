//! XML payloads.
//!
//! A document type is skipped unread, so no entity of its is ever expanded or fetched. Text stays
//! text: only a declared column turns it into a number or a time.

mod document;
mod encoding;
mod namespaces;
#[cfg(test)]
mod tests;
mod tokens;

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Message, Rejection};
use schemars::JsonSchema;
use serde::Deserialize;

use self::document::{Buffers, Document};
use crate::format::{Feed, Format, Parser};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct XmlSettings {
    /// The local names of elements that are lists even where they occur once.
    #[serde(default)]
    lists: Vec<String>,
}

pub(crate) fn format(options: &Settings) -> Result<Arc<dyn Format>, SettingError> {
    let XmlSettings { lists } = options.parse()?;
    if let Some(at) =
        lists.iter().position(|name| !tokens::whole_name(name).is_ok_and(|it| it.prefix.is_empty()))
    {
        let name = &lists[at];
        let error = SettingError::new(format!("`{name}` is not an element's local name"));
        return Err(error.help("write the name alone, with no path or prefix").at(at).at("lists"));
    }
    Ok(Arc::new(Xml { lists: lists.into() }))
}

struct Xml {
    lists: Arc<[String]>,
}

impl Format for Xml {
    fn parser(&self) -> Box<dyn Parser> {
        Box::new(XmlParser { lists: Arc::clone(&self.lists), buffers: Buffers::default() })
    }
}

struct XmlParser {
    lists: Arc<[String]>,
    buffers: Buffers,
}

#[async_trait]
impl Parser for XmlParser {
    fn parse(&mut self, _: &Message, body: &[u8], feed: &mut Feed<'_>) -> Result<(), Rejection> {
        let text = encoding::decode(body)?;
        let mut read = |strangers, feed: &mut Feed<'_>| {
            let document = Document::new(&self.lists, strangers, &mut self.buffers, feed);
            document
                .read(&text)
                .map_err(|(reason, offset)| placed(reason, &text, offset, body.len()))
        };
        // A stranger is known only at its parent's end. They are rare, so reading such a document
        // twice costs less than holding every document back.
        let strangers = read(HashSet::new(), feed)?;
        if !strangers.is_empty() {
            feed.discard_document();
            read(strangers, feed)?;
        }
        feed.end_document()
    }
}

/// Adds the line and, unless the text was transcoded, the offset in the body.
#[expect(clippy::ptr_arg, reason = "it asks whether the text is borrowed")]
fn placed(
    mut rejection: Rejection,
    text: &Cow<str>,
    offset: usize,
    body_bytes: usize,
) -> Rejection {
    let offset = offset.min(text.len());
    let line = memchr::memchr_iter(b'\n', &text.as_bytes()[..offset]).count() + 1;
    rejection.reason.insert_str(0, &format!("XML line {line}: "));
    match text {
        Cow::Borrowed(text) => rejection.at_byte(body_bytes - text.len() + offset),
        Cow::Owned(_) => rejection,
    }
}
