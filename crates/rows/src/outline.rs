//! The shape that some messages share, for someone who is choosing a row path.
//!
//! A list and its items are one node, as are the repeats of an XML element.

use std::collections::HashSet;

use forebay_core::{Batch, Fault};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::RowSpec;
use crate::format::{Body, Parser, Visitor};
use crate::reader::{KeyKind, Kind, Read, Reader, each_field, each_item};
use crate::schema::push_key;

/// An object that is used as a map can have any number of keys.
const MAX_NODES: usize = 2000;
const LONGEST_EXAMPLE: usize = 200;

/// One field, element or attribute.
#[derive(Serialize, JsonSchema)]
pub struct Outline {
    name: String,
    /// From the document's root.
    path: String,
    /// `object` or `value`.
    kind: &'static str,
    /// Where it repeats, the `rows` that gives a row for each.
    row_path: Option<String>,
    /// How often it occurs.
    count: u64,
    /// The first value that it has.
    value: Option<String>,
    children: Vec<Outline>,
}

impl RowSpec {
    /// `None` outside payload mode. A message that does not parse is counted as far as it could be read.
    pub async fn outline(&self, batch: &Batch) -> Result<Option<Outline>, Fault> {
        let unshaped = self.decoding.shaping.as_ref().and_then(|it| it.payload());
        let Some(payload) = unshaped.or(self.decoding.payload.as_deref()) else { return Ok(None) };
        let mut parser = Parser::new(&payload.format);
        let mut survey = Survey { root: Shape::default(), room: MAX_NODES };
        for records in self.decoding.opened(batch.read_with_all_headers()) {
            let mut records = records?;
            parser.prepare(&mut records, false, batch.notices()).await?;
            for body in records.iter().filter_map(|record| Body::of(record, None)) {
                _ = parser.read(body, &mut survey);
            }
        }
        let xml = payload.rules.xml();
        let root = if xml { "" } else { "$" };
        Ok(Some(survey.root.into_outline(if xml { "/" } else { root }, root.to_owned(), xml)))
    }
}

struct Survey {
    root: Shape,
    room: usize,
}

impl Visitor for Survey {
    fn document(&mut self, reader: &mut impl Reader) -> Read {
        self.root.take(reader, 0, &mut self.room)
    }
}

#[derive(Default)]
struct Shape {
    /// How many lists lie between its key and its values.
    lists: usize,
    key_repeats: bool,
    count: u64,
    example: Option<String>,
    fields: IndexMap<String, Shape>,
}

impl Shape {
    fn take(&mut self, reader: &mut impl Reader, lists: usize, room: &mut usize) -> Read {
        let kind = reader.peek()?;
        self.count += u64::from(kind != Kind::Array);
        match kind {
            Kind::Array => {
                self.lists = self.lists.max(lists + 1);
                each_item(reader, |reader, _| self.take(reader, lists + 1, room))?;
            }
            Kind::Object => self.take_fields(reader, room)?,
            Kind::Scalar if self.example.is_none() => {
                let mut json = Vec::new();
                reader.copy_json(&mut json)?;
                let text: String = serde_json::from_slice(&json)
                    .unwrap_or_else(|_| String::from_utf8_lossy(&json).into_owned());
                let end = text.floor_char_boundary(LONGEST_EXAMPLE);
                let mark = if end < text.len() { "…" } else { "" };
                self.example = Some([&text[..end], mark].concat());
            }
            Kind::Scalar | Kind::Null => reader.skip()?,
        }
        Ok(())
    }

    fn take_fields(&mut self, reader: &mut impl Reader, room: &mut usize) -> Read {
        let mut seen = HashSet::new();
        each_field(reader, |reader| {
            let (key, kind) = reader.key()?;
            if *room > 0 && !self.fields.contains_key(key) {
                *room -= 1;
                self.fields.insert(key.to_owned(), Self::default());
            }
            match self.fields.get_full_mut(key).filter(|_| kind != KeyKind::Foreign) {
                Some((index, _, field)) => {
                    field.key_repeats |= !seen.insert(index) || kind == KeyKind::List;
                    field.take(reader, 0, room)
                }
                None => reader.skip(),
            }
        })
    }

    fn into_outline(self, name: &str, mut path: String, xml: bool) -> Outline {
        let repeats = if xml { self.key_repeats && name != "#text" } else { self.lists > 0 };
        path.push_str(&"[*]".repeat(if xml { 0 } else { self.lists }));
        let child = |(key, shape): (String, Self)| {
            let mut path = path.clone();
            match (xml, key.as_str()) {
                (true, "#text") => path.push_str("/text()"),
                (true, key) => path.extend(["/", key]),
                (false, key) => push_key(&mut path, key),
            }
            shape.into_outline(&key, path, xml)
        };
        let children: Vec<Outline> = self.fields.into_iter().map(child).collect();
        Outline {
            name: name.to_owned(),
            kind: if children.is_empty() { "value" } else { "object" },
            row_path: repeats.then(|| path.clone()),
            path,
            count: self.count,
            value: self.example,
            children,
        }
    }
}
