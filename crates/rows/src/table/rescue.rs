//! The values of one row that its columns do not hold as written, and the paths that name them.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;

use super::column::Column;
use crate::json::write_text;
use crate::reader::{Read, Reader};
use crate::schema::push_key;

/// The way from a row to a value. It lives on the stack, and becomes text only when needed.
#[derive(Clone, Copy)]
pub(crate) enum Trail<'a> {
    Root(&'a str),
    Key(&'a Trail<'a>, &'a str),
    Index(&'a Trail<'a>, usize),
}

impl Trail<'_> {
    pub(crate) const ROW: Trail<'static> = Trail::Root("$");

    pub(super) fn path(&self) -> String {
        let mut path = String::new();
        self.write(true, &mut path);
        path
    }

    /// The path with `[*]` for every index, which is the same for all values of a column.
    pub(super) fn column_path(&self) -> String {
        let mut path = String::new();
        self.write(false, &mut path);
        path
    }

    fn write(&self, indexes: bool, out: &mut String) {
        match self {
            Self::Root(root) => out.push_str(root),
            Self::Key(parent, key) => {
                parent.write(indexes, out);
                push_key(out, key);
            }
            Self::Index(parent, index) => {
                parent.write(indexes, out);
                _ = if indexes { write!(out, "[{index}]") } else { write!(out, "[*]") };
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Rescued {
    entries: Vec<Entry>,
    values: Vec<u8>,
}

struct Entry {
    path: String,
    /// Another value with this path is in a column.
    is_repeat: bool,
    value: Range<usize>,
}

impl Rescued {
    /// Takes the reader's next value, and says how many bytes that holds.
    pub(super) fn add(
        &mut self,
        reader: &mut impl Reader,
        trail: &Trail<'_>,
        is_repeat: bool,
    ) -> Read<usize> {
        let (path, start) = (trail.path(), self.values.len());
        reader.copy_json(&mut self.values)?;
        let size_bytes = size_of::<Entry>() + path.len() + self.values.len() - start;
        self.entries.push(Entry { path, is_repeat, value: start..self.values.len() });
        Ok(size_bytes)
    }

    /// Takes a value that is JSON already.
    pub(crate) fn add_json(&mut self, path: String, json: &str) {
        let start = self.values.len();
        self.values.extend_from_slice(json.as_bytes());
        self.entries.push(Entry { path, is_repeat: false, value: start..self.values.len() });
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.entries.truncate(len);
    }

    /// Moves the row's values into `column`, and says how many there were.
    #[inline]
    pub(crate) fn end_row(&mut self, column: &mut Column, row: usize, xml: bool) -> usize {
        let count = self.entries.len();
        if count > 0 {
            let mut json = Vec::with_capacity(self.values.len() + 32 * count);
            self.write(xml, &mut json);
            self.clear();
            column.pad(row);
            column.push_bytes(Some(&json));
        }
        count
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.values.clear();
    }

    /// Writes one JSON object, in which no key comes twice: the repeats of an XML element get their
    /// index, and those of a JSON key `#2`, `#3` and so on.
    fn write(&self, xml: bool, out: &mut Vec<u8>) {
        let mut counts: HashMap<&str, usize> = HashMap::new();
        for (index, entry) in self.entries.iter().enumerate() {
            out.push(if index == 0 { b'{' } else { b',' });
            let count = counts.entry(&entry.path).or_default();
            let earlier = (*count).max(entry.is_repeat.into());
            *count = earlier + 1;
            match earlier {
                0 => write_text(&entry.path, out),
                _ if xml => write_text(&format!("{}[{earlier}]", entry.path), out),
                _ => write_text(&format!("{}#{count}", entry.path), out),
            }
            out.push(b':');
            out.extend_from_slice(&self.values[entry.value.clone()]);
        }
        out.push(b'}');
    }
}
