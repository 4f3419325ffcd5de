//! `{ env = "NAME" }`, `{ file = "PATH" }` and `{ secret = "ID" }`, which may stand for any string.

use std::{env::VarError, path::Path};

use forebay_core::settings::SettingError;
use serde_json::{Value, json};

use super::{secrets::Secrets, text};

pub fn is_reference(value: &Value) -> bool {
    as_reference(value).is_some()
}

/// Its kind, and what it names.
pub fn as_reference(value: &Value) -> Option<(&str, &str)> {
    let (kind, name) = value.as_object().filter(|table| table.len() == 1)?.iter().next()?;
    matches!(kind.as_str(), "env" | "file" | "secret").then_some((kind, name.as_str()?))
}

/// Each string, number and reference in a value, with the key that it or its list stands under.
pub fn leaves<'a>(key: &'a str, value: &'a Value) -> Vec<(&'a str, &'a Value)> {
    match value {
        Value::Object(table) if !is_reference(value) => {
            table.iter().flat_map(|(key, it)| leaves(key, it)).collect()
        }
        Value::Array(items) => items.iter().flat_map(|it| leaves(key, it)).collect(),
        _ => vec![(key, value)],
    }
}

/// The text that a reference stands for. A relative path starts at `base_dir`.
pub fn look_up(
    (kind, name): (&str, &str),
    base_dir: &Path,
    secrets: &Secrets,
) -> Result<String, SettingError> {
    match kind {
        // It is not quoted, since a URL may hold a secret.
        _ if name.contains("://") => Err(SettingError::new(format!("`{kind}` is given a URL"))
            .help("it takes the name of the place that holds the value")),
        "env" => from_environment(name),
        "file" => from_file(&base_dir.join(text::local_path(name)?)),
        _ => secrets.get(name),
    }
}

/// Puts back the references of an `auth` table whose files may be replaced while Forebay runs.
pub fn keep_rotating(table: &Value, resolved: &mut Value, base_dir: &Path) {
    // The second key tells the table from a user's own of that name.
    let keys = [("token", "type"), ("client_secret", "type"), ("secret", "header")];
    for (key, _) in keys.into_iter().filter(|(_, beside)| table.get(beside).is_some()) {
        if let Some(("file", name)) = as_reference(&table[key])
            && let Ok(path) = text::local_path(name)
        {
            resolved[key] = json!({"file": base_dir.join(path).to_string_lossy()});
        }
    }
}

fn from_environment(name: &str) -> Result<String, SettingError> {
    let state = match std::env::var(name) {
        Ok(text) if !text.is_empty() => return Ok(text),
        Ok(_) => "is empty",
        Err(VarError::NotPresent) => "is not set",
        Err(VarError::NotUnicode(_)) => "is not UTF-8",
    };
    Err(SettingError::new(format!("the environment variable {name} {state}"))
        .help(format!("set {name} where Forebay runs")))
}

fn from_file(path: &Path) -> Result<String, SettingError> {
    let fail = |why: String| {
        SettingError::new(format!("the file {} {why}", path.display()))
            .help("put the value in that file; a relative path starts at the config's folder")
    };
    let bytes = std::fs::read(path).map_err(|error| fail(format!("cannot be read: {error}")))?;
    match text::decode(&bytes).map_err(fail)?.trim_end_matches('\n') {
        "" => Err(fail("is empty".into())),
        text => Ok(text.to_owned()),
    }
}
