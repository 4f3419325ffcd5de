//! How a part reads its own table of the config.
//!
//! Each part declares a plain struct with `deny_unknown_fields` (no `flatten`, `tag` or
//! `untagged`: they lose the key). An error carries the path to the key at fault, from which the
//! config loader finds the line.

use std::fmt;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use crate::access::Access;

/// One table, with its `env`, `file` and `secret` references already replaced by their text.
#[derive(Clone, Default, derive_more::Debug)]
// The keys alone, since any value may be a secret.
#[debug("{:?}", Vec::from_iter(table.keys()))]
pub struct Settings {
    pub table: Map<String, Value>,
    /// Where relative paths start.
    pub base_dir: PathBuf,
}

impl Settings {
    /// Anything but an object gives an empty table.
    pub fn from_json(table: Value) -> Self {
        let table = if let Value::Object(table) = table { table } else { Map::new() };
        Self { table, base_dir: PathBuf::new() }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, SettingError> {
        parse(&Value::Object(self.table.clone()))
    }

    /// For a part that has no keys.
    pub fn require_empty(&self) -> Result<(), SettingError> {
        refuse_unknown_keys(&self.table, &[])
    }

    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.base_dir.join(path)
    }
}

pub fn refuse_unknown_keys(table: &Map<String, Value>, known: &[&str]) -> Result<(), SettingError> {
    match table.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(SettingError::unknown_key(key, known).at(key)),
        None => Ok(()),
    }
}

/// Reads any value of the config. An error never quotes a string of the wrong type.
pub fn parse<T: DeserializeOwned>(value: &Value) -> Result<T, SettingError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = error.path().iter().filter_map(|segment| match segment {
            Segment::Map { key } => Some(key.clone()),
            Segment::Seq { index } => Some(index.to_string()),
            Segment::Enum { .. } | Segment::Unknown => None,
        });
        SettingError { path: path.collect(), ..explain(&error.inner().to_string()) }
    })
}

/// Rewords serde's fixed phrases for someone who is editing TOML.
fn explain(error: &str) -> SettingError {
    let unknown = |prefix| {
        let (found, known) = error.strip_prefix(prefix)?.split_once("`, ")?;
        Some((found, known.split('`').skip(1).step_by(2).collect::<Vec<_>>()))
    };
    if let Some((found, known)) = unknown("unknown field `") {
        return SettingError::unknown_key(found, &known);
    }
    if let Some((found, known)) = unknown("unknown variant `") {
        return SettingError::unknown("value", found, &known);
    }
    if let Some(key) = error.strip_prefix("missing field ") {
        return SettingError::new(format!("the key {key} is missing"))
            .help(format!("add {key} to this table"));
    }
    let unfit = error.strip_prefix("invalid value: ").and_then(|it| it.rsplit_once(", expected "));
    if let Some((_, expected)) = unfit.filter(|it| toml_word(it.1) != it.1) {
        return SettingError::new("this is out of range")
            .help(format!("write {} here", toml_word(expected)));
    }
    let mistyped = error.strip_prefix("invalid type: ");
    if let Some((found, expected)) = mistyped.and_then(|it| it.rsplit_once(", expected ")) {
        return SettingError::new(format!("this is {}", toml_word(found)))
            .help(format!("write {} here", toml_word(expected)));
    }
    SettingError::new(error)
}

fn toml_word(serde_word: &str) -> &str {
    match serde_word.trim_start_matches("a ").split([' ', '`']).next().unwrap_or("") {
        "string" | "path" => "a string",
        "integer" | "i32" | "i64" | "u8" | "u16" | "u32" | "u64" | "usize" => "a whole number",
        "nonzero" => "a whole number above 0",
        "floating" | "f64" => "a number with a fraction",
        "boolean" => "true or false",
        "sequence" => "a list",
        "map" | "struct" => "a table",
        _ => serde_word,
    }
}

/// The known name that `found` most likely misspells.
pub fn nearest<'a>(found: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let found = found.to_lowercase();
    known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&found, &name.to_lowercase()), name))
        .filter(|(likeness, _)| *likeness > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum SettingErrorKind {
    /// A value is wrong or missing.
    Value,
    /// `has_guess` says whether the remedy names a key that it may misspell.
    UnknownKey { has_guess: bool },
    /// The name of the table itself is wrong.
    Name,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SettingError {
    pub kind: SettingErrorKind,
    /// Keys and list indexes from the table that was parsed; empty for the table itself.
    pub path: Vec<String>,
    pub message: String,
    /// The remedy.
    pub help: Option<String>,
}

impl SettingError {
    pub fn new(message: impl Into<String>) -> Self {
        let kind = SettingErrorKind::Value;
        Self { kind, path: Vec::new(), message: message.into(), help: None }
    }

    /// "a {noun} cannot have such a name".
    pub fn bad_name(noun: &str) -> Self {
        let error = Self::new(format!("a {noun} cannot have such a name"));
        Self { kind: SettingErrorKind::Name, ..error }
    }

    pub fn unknown_key(found: &str, known: &[&str]) -> Self {
        let has_guess = nearest(found, known.iter().copied()).is_some();
        let kind = SettingErrorKind::UnknownKey { has_guess };
        Self { kind, ..Self::unknown("key", found, known) }
    }

    /// For a table that has two readers: suggests one of the other reader's `keys`.
    #[must_use]
    pub fn or_suggest<'a>(self, keys: impl IntoIterator<Item = &'a str>) -> Self {
        let guess = match (self.kind, &self.path[..]) {
            (SettingErrorKind::UnknownKey { has_guess: false }, [key]) => nearest(key, keys),
            _ => None,
        };
        match guess {
            Some(known) => self.help(format!("did you mean `{known}`?")),
            None => self,
        }
    }

    /// "unknown {noun} `{found}`", with the nearest known name or else all of them.
    pub fn unknown(noun: &str, found: &str, known: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let known = Vec::from_iter(known);
        let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
        let help = match nearest(found, known.iter().copied()) {
            Some(name) => format!("did you mean `{name}`?"),
            None if known.is_empty() => format!("no {noun} is known here"),
            None => format!("known here: `{}`", known.join("`, `")),
        };
        Self::new(format!("unknown {noun} `{found}`")).help(help)
    }

    /// Places the error under `key`. Call it from the innermost key outwards.
    #[must_use]
    pub fn at(mut self, key: impl ToString) -> Self {
        self.path.insert(0, key.to_string());
        self
    }

    #[must_use]
    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }
}

impl fmt::Display for SettingError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.path.is_empty() {
            write!(out, "{}: ", self.path.join("."))?;
        }
        out.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(out, "; {help}"))
    }
}

impl std::error::Error for SettingError {}

/// Text that must never be shown: it has no `Display`, and `Debug` hides it.
#[derive(Clone, PartialEq, Eq, Deserialize, JsonSchema, derive_more::Debug)]
// It has a label of its own, so that it never takes `Plain` from the table around it.
#[schemars(inline, description = "", transform = Access::FileOnly)]
#[debug("<secret>")]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    #[allow(dead_code)]
    struct Example {
        endpoint: String,
        ports: Option<Vec<u16>>,
    }

    fn error(table: Value) -> String {
        Settings::from_json(table).parse::<Example>().unwrap_err().to_string()
    }

    #[test]
    fn an_unknown_key_names_the_nearest_known_one() {
        assert_eq!(
            error(json!({"endpont": "x"})),
            "endpont: unknown key `endpont`; did you mean `endpoint`?"
        );
    }

    #[test]
    fn a_part_without_keys_names_the_one_that_it_was_given() {
        assert_eq!(Settings::default().require_empty(), Ok(()));
        let error = Settings::from_json(json!({"a": 1})).require_empty().unwrap_err();
        assert_eq!(error.to_string(), "a: unknown key `a`; no key is known here");
    }

    #[test]
    fn a_count_that_must_not_be_zero_is_asked_for_in_plain_words() {
        let error = parse::<std::num::NonZeroUsize>(&json!("1")).unwrap_err();
        assert_eq!(error.help.as_deref(), Some("write a whole number above 0 here"));
    }

    #[test]
    fn a_mistyped_value_is_located_and_not_quoted() {
        assert_eq!(
            error(json!({"endpoint": "x", "ports": [1, "hunter2"]})),
            "ports.1: this is a string; write a whole number here"
        );
    }
}
