//! `connection:name`, alone or in a table with options.

use forebay_core::connector::NameKind;
use forebay_core::redact::outline_of_webhook;
use forebay_core::settings::{self, SettingError, Settings};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::document::{Document, under};
use super::key::Key;
use super::reference::is_reference;
use super::text::local_path;
use crate::catalog;

#[derive(Clone)]
pub struct Address {
    /// A connection's name, or a built-in prefix.
    pub prefix: String,
    /// What follows the first colon. In a URL it may hold a secret.
    pub name: String,
    /// The address without the parts of a URL that may be secret.
    pub shown: String,
    /// The keys beside `address` that are left for the connector.
    pub options: Settings,
    /// Where it stands in the config.
    pub(super) path: Vec<String>,
    taken_keys: Vec<&'static str>,
}

impl Address {
    pub fn parse(text: &str, options: Settings) -> Result<Self, SettingError> {
        let parts =
            text.split_once(':').filter(|(prefix, name)| !prefix.is_empty() && !name.is_empty());
        let (prefix, name) = parts.ok_or_else(|| {
            SettingError::new("this is not an address")
                .help("write it as CONNECTION:NAME, such as \"bus:orders\" or \"file:incoming\"")
        })?;
        if name.starts_with('\\') {
            return Err(SettingError::new("this is a Windows path, not an address")
                .help("write \"file:PATH\" or \"changelog:PATH\", with / between folders"));
        }
        let address = Self {
            prefix: prefix.to_owned(),
            name: name.to_owned(),
            shown: without_secrets(text, false),
            options,
            path: Vec::new(),
            taken_keys: vec!["address"],
        };
        if address.built_in_name_kind().is_some_and(NameKind::is_local_path) {
            local_path(name)?;
        }
        if name.contains("${") {
            return Err(SettingError::new("variables are not expanded in an address").help(
                "write it in full, or take all of it from one: address = { env = \"NAME\" }",
            ));
        }
        Ok(address)
    }

    /// What the name is, if the prefix is a built-in one.
    pub fn built_in_name_kind(&self) -> Option<NameKind> {
        let connector = catalog::by_prefix(&self.prefix)?;
        Some(connector.source.or(connector.target)?.name)
    }

    /// Reads the address at `path` of the document; `value` is what stands there, resolved.
    pub(super) fn read(
        document: &Document,
        path: &[&str],
        value: &Value,
    ) -> Result<Self, SettingError> {
        let (text, options, text_path) = match value {
            Value::Object(table) => {
                let mut options = table.clone();
                let text = options.shift_remove("address").ok_or_else(|| {
                    let error = SettingError::new("the key `address` is missing");
                    under(path, error.help("add address = \"CONNECTION:NAME\" to this table"))
                })?;
                (text, options, [path, &["address"]].concat())
            }
            _ => (value.clone(), Map::new(), path.to_vec()),
        };
        let text: String = settings::parse(&text).map_err(|error| under(&text_path, error))?;
        let address = Self::parse(&text, document.settings(options));
        let is_referenced = document.get(&text_path).is_some_and(is_reference);
        Ok(Self {
            shown: without_secrets(&text, is_referenced),
            path: path.iter().map(ToString::to_string).collect(),
            ..address.map_err(|error| under(&text_path, error))?
        })
    }

    /// Reads the options that the node uses, and removes them so that the connector sees none.
    pub(super) fn take<T: DeserializeOwned + JsonSchema>(&mut self) -> Result<T, SettingError> {
        let taken = self.take_keys(&Key::table(&T::schema_name()).names());
        settings::parse(&taken.into()).map_err(|error| self.locate(error))
    }

    pub(super) fn take_keys(&mut self, keys: &[&'static str]) -> Map<String, Value> {
        self.taken_keys.extend(keys);
        keys.iter().filter_map(|key| self.options.table.shift_remove_entry(*key)).collect()
    }

    /// Places a connector's complaint about this address or its options in the config.
    pub fn locate(&self, error: SettingError) -> SettingError {
        under(&self.path, error.or_suggest(self.taken_keys.iter().copied()))
    }

    /// The whole address, which may hold a secret.
    pub fn expose(&self) -> String {
        format!("{}:{}", self.prefix, self.name)
    }
}

/// A URL loses its credentials and query, and also its path if it was kept out of the config.
/// A webhook always loses its path. One from a reference keeps its name when its key is changed.
fn without_secrets(address: &str, hide_path: bool) -> String {
    if let Some(outline) = outline_of_webhook(address, !hide_path) {
        return outline;
    }
    let Some((scheme, rest)) = address.split_once("://") else { return address.to_owned() };
    let rest = rest.split(['?', '#']).next().unwrap_or(rest);
    let rest = rest.rsplit_once('@').map_or(rest, |(_, host_and_path)| host_and_path);
    match rest.split_once('/') {
        Some((host, _)) if hide_path => format!("{scheme}://{host}/***"),
        _ => format!("{scheme}://{rest}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_shown_without_what_may_be_secret() {
        let url = "https://user:pass@example.com/hook/abc?token=t";
        assert!(without_secrets(url, false).starts_with("https://example.com/***"));
        assert_eq!(without_secrets(url, true), "https://example.com/***");
        assert_eq!(without_secrets("bus:a@b?c", true), "bus:a@b?c");
    }
}
