//! The config file as values that know their lines, so that any [`SettingError`] can be shown
//! where it is.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fs, io};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use forebay_core::settings::{SettingError, SettingErrorKind, Settings};
use serde_json::{Map, Value};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{mask, reference, secrets::Secrets, text};
use crate::Failure;

pub struct Document {
    pub path: PathBuf,
    pub text: String,
    /// With its references unresolved.
    pub root: Map<String, Value>,
    pub secrets: Secrets,
    places: HashMap<Vec<String>, Spans>,
}

struct Spans {
    key: Range<usize>,
    value: Range<usize>,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let shown = path.display();
        let bytes = fs::read(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Failure::usage(format!(
                "there is no config at {shown}; `forebay init` writes one, and `-c FILE` names another"
            )),
            _ => Failure::usage(format!("cannot read the config {shown}: {error}")),
        })?;
        let text = text::decode(&bytes).map_err(|why| Failure::usage(format!("{shown} {why}")))?;
        Self::parse(path, &text)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self, Failure> {
        let mut document = Self {
            path: path.to_owned(),
            text: text.to_owned(),
            root: Map::new(),
            secrets: Secrets::default(),
            places: HashMap::new(),
        };
        let table = DeTable::parse(text).map_err(|error| {
            let span = error.span().unwrap_or(0..0);
            let line = &text[document.line_around(span.start)];
            let help = text::syntax_remedy(line, error.message());
            let error = SettingError::new(format!("this is not valid TOML: {}", error.message()));
            document.render(SettingError { help, ..error }, span)
        })?;
        document.root = document.table(table.get_ref(), &[]).map_err(|it| document.explain(it))?;
        Ok(document)
    }

    /// Where relative paths start.
    pub fn base_dir(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub fn get(&self, path: &[impl AsRef<str>]) -> Option<&Value> {
        let (first, rest) = path.split_first()?;
        rest.iter().try_fold(self.root.get(first.as_ref())?, |value, step| match value {
            Value::Array(items) => items.get(step.as_ref().parse::<usize>().ok()?),
            _ => value.get(step.as_ref()),
        })
    }

    /// The value at `path` with its references replaced by their text; null if there is none.
    pub fn resolved(&self, path: &[&str]) -> Result<Value, SettingError> {
        let value = self.get(path).unwrap_or(&Value::Null);
        self.resolve(value).map_err(|error| under(path, error))
    }

    /// A copy of `value` with each reference replaced by its text. A file of `auth` that is read
    /// again when it changes stays a reference, with its whole path.
    pub fn resolve(&self, value: &Value) -> Result<Value, SettingError> {
        if let Some(found) = reference::as_reference(value) {
            return reference::look_up(found, self.base_dir(), &self.secrets).map(Value::String);
        }
        match value {
            Value::Array(items) => (0..)
                .zip(items)
                .map(|(index, item)| self.resolve(item).map_err(|error| error.at(index)))
                .collect(),
            Value::Object(table) => table
                .iter()
                .map(|(key, item)| {
                    let mut resolved = self.resolve(item).map_err(|error| error.at(key))?;
                    if key == "auth" || key == "signature" {
                        reference::keep_rotating(item, &mut resolved, self.base_dir());
                    }
                    Ok((key, resolved))
                })
                .collect(),
            _ => Ok(value.clone()),
        }
    }

    /// The texts of the references under `path` that can be looked up. They may be secrets.
    pub fn referenced_texts(&self, path: &[impl AsRef<str>]) -> Vec<String> {
        let leaves = reference::leaves("", self.get(path).unwrap_or(&Value::Null));
        let found = leaves.into_iter().filter_map(|(_, leaf)| reference::as_reference(leaf));
        found.filter_map(|it| reference::look_up(it, self.base_dir(), &self.secrets).ok()).collect()
    }

    pub fn settings(&self, table: Map<String, Value>) -> Settings {
        Settings { table, base_dir: self.base_dir().to_owned() }
    }

    /// Shows an error, whose path starts at the root, with its file and line.
    pub fn explain(&self, mut error: SettingError) -> Failure {
        let SettingError { path, message, help, kind } = &mut error;
        let referenced = self.get(path).filter(|value| reference::is_reference(value));
        if let Some(Ok(Value::String(secret))) = referenced.map(|value| self.resolve(value)) {
            let quoted = format!("`{secret}`");
            for text in std::iter::once(&mut *message).chain(help.as_mut()) {
                *text = text.replace(&quoted, "`***`");
            }
        }
        let found = (1..=path.len()).rev().find_map(|depth| self.places.get(&path[..depth]));
        let Some(spans) = found else {
            return Failure::setting(error, self.path.display().to_string(), None);
        };
        let span = if *kind == SettingErrorKind::Value { &spans.value } else { &spans.key };
        self.render(error, span.clone())
    }

    fn line_around(&self, offset: usize) -> Range<usize> {
        let offset = self.text.floor_char_boundary(offset);
        let start = self.text[..offset].rfind('\n').map_or(0, |it| it + 1);
        start..self.text[offset..].find('\n').map_or(self.text.len(), |it| offset + it)
    }

    fn render(&self, error: SettingError, span: Range<usize>) -> Failure {
        let SettingError { path, message, help, .. } = &error;
        let key = path.iter().rfind(|step| step.parse::<usize>().is_err()).map_or("", |it| it);
        let title =
            if path.is_empty() { message } else { &format!("{}: {message}", path.join(".")) };
        let line = self.line_around(span.start);
        let number = 1 + self.text[..line.start].matches('\n').count();
        let source = mask::mask(&self.text[line.clone()], key);
        let within = |offset: usize| source.floor_char_boundary(offset - line.start);
        let snippet = Snippet::source(&source)
            .path(self.path.display().to_string())
            .line_start(number)
            .annotation(AnnotationKind::Primary.span(within(span.start)..within(span.end)));
        let report = Level::ERROR
            .no_name()
            .primary_title(title)
            .element(snippet)
            .elements(help.iter().map(|help| Level::HELP.message(help)));
        let excerpt = Renderer::plain().render(&[report]);
        Failure::setting(error, format!("{}:{number}", self.path.display()), Some(excerpt))
    }

    fn table(
        &mut self,
        table: &DeTable<'_>,
        path: &[String],
    ) -> Result<Map<String, Value>, SettingError> {
        let entries = table.iter().map(|(key, value)| {
            let name = key.get_ref().to_string();
            Ok((name.clone(), self.value(key.span(), value, [path, &[name]].concat())?))
        });
        entries.collect()
    }

    fn value(
        &mut self,
        key: Range<usize>,
        value: &Spanned<DeValue<'_>>,
        path: Vec<String>,
    ) -> Result<Value, SettingError> {
        self.places.insert(path.clone(), Spans { key, value: value.span() });
        let out_of_range =
            || SettingError { path: path.clone(), ..SettingError::new("the number is too large") };
        Ok(match value.get_ref() {
            DeValue::String(text) => text.as_ref().into(),
            DeValue::Boolean(flag) => (*flag).into(),
            DeValue::Datetime(time) => time.to_string().into(),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map_err(|_| out_of_range())?
                .into(),
            DeValue::Float(number) => {
                let number = number.as_str().parse().ok().and_then(serde_json::Number::from_f64);
                number.ok_or_else(out_of_range)?.into()
            }
            DeValue::Table(table) => self.table(table, &path)?.into(),
            DeValue::Array(items) => {
                let items = items.iter().enumerate().map(|(index, item)| {
                    self.value(item.span(), item, [&path[..], &[index.to_string()]].concat())
                });
                items.collect::<Result<Vec<_>, _>>()?.into()
            }
        })
    }
}

/// Places an error from a nested table under that table's path.
pub fn under(path: &[impl ToString], error: SettingError) -> SettingError {
    path.iter().rev().fold(error, |error, key| error.at(key.to_string()))
}
