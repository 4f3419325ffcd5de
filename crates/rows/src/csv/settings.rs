//! A consumer's `csv` table.

use std::collections::HashSet;

use forebay_core::access::plain_keys;
use forebay_core::settings::{SettingError, Settings};
use schemars::JsonSchema;
use serde::Deserialize;

use super::cells::Punctuation;
use super::layout::plain_name;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub(crate) struct CsvSettings {
    /// The character between cells. The default is whichever of `,`, `;`, `|` and tab the header has.
    delimiter: Option<String>,
    /// Whether a line names the columns. The default is `true`, unless that line looks like data.
    header: Option<bool>,
    /// How many lines stand above the header. The default passes over a title.
    skip_lines: Option<u16>,
    /// Whether each row may end with a delimiter that the header lacks.
    trailing_delimiter: bool,
    /// The character around a cell, `"` by default. `""` means that cells are never quoted.
    quote: Option<String>,
    /// A character that makes a quote inside quotes plain text, such as a backslash.
    escape: Option<String>,
    /// What stands for null, beside an empty cell: `["NULL", "\\N"]`.
    nulls: Vec<String>,
}

/// What the config says of how tables are written.
#[derive(Debug)]
pub struct Dialect {
    pub(super) delimiter: Option<u8>,
    pub(super) header: Option<bool>,
    pub(super) skip_lines: Option<u16>,
    pub(super) trailing_delimiter: bool,
    quote: Option<u8>,
    escape: Option<u8>,
    pub(super) nulls: Vec<String>,
    /// The cells that a declared schema reads, in its order.
    pub(super) names: Vec<String>,
    pub(super) plain_names: HashSet<Vec<u8>>,
    /// The cells that masks name.
    pub(super) masked: Vec<String>,
}

impl Dialect {
    pub(crate) fn new(
        options: &Settings,
        is_tsv: bool,
        (names, masked): (Vec<String>, Vec<String>),
    ) -> Result<Self, SettingError> {
        let CsvSettings { delimiter, header, skip_lines, trailing_delimiter, quote, escape, nulls } =
            options.parse()?;
        let delimiter = delimiter.map(|it| character(&it, "delimiter")).transpose()?;
        let quote = match quote.as_deref() {
            Some("") => None,
            quote => Some(character(quote.unwrap_or("\""), "quote")?),
        };
        let escape = escape.map(|it| character(&it, "escape")).transpose()?;
        if delimiter.is_some() && [quote, escape].contains(&delimiter) {
            return Err(SettingError::new("this is the quote or the escape too").at("delimiter"));
        }
        let plain_names =
            names.iter().map(|it| plain_name(it.as_bytes())).filter(|it| !it.is_empty()).collect();
        let delimiter = delimiter.or(is_tsv.then_some(b'\t'));
        Ok(Self {
            delimiter,
            header,
            skip_lines,
            trailing_delimiter,
            quote,
            escape,
            nulls,
            names,
            plain_names,
            masked,
        })
    }

    pub(super) fn punctuation(&self, delimiter: u8) -> Punctuation {
        Punctuation { delimiter, quote: self.quote, escape: self.escape }
    }

    /// How many cells a row has without a header, if the first has `first`.
    pub(super) fn cells_or(&self, first: usize) -> usize {
        if self.names.is_empty() { first } else { self.names.len() }
    }

    /// Whether only the first row says how many cells the others must have.
    pub fn is_unnamed(&self) -> bool {
        self.header == Some(false) && self.names.is_empty()
    }
}

fn character(text: &str, key: &str) -> Result<u8, SettingError> {
    match *text.as_bytes() {
        // In TOML's single quotes, `\t` is two characters.
        [b'\\', b't'] | [b't', b'a', b'b'] => Ok(b'\t'),
        [byte] if !byte.is_ascii_alphanumeric() && !matches!(byte, b'\n' | b'\r' | 0) => Ok(byte),
        _ => Err(SettingError::new("this is not one ASCII sign")
            .help("write one such as \";\", or \"\\t\" for a tab")
            .at(key)),
    }
}
