//! Schemas as the config has them: built into a consumer, or named under `[schemas]`.

use std::fmt::Write;
use std::sync::Arc;

use forebay_core::access::plain_keys;
use forebay_core::settings::{SettingError, Settings};
use indexmap::{IndexMap, IndexSet};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Path, PathStep, parse_type, push_key};
use crate::envelope::RESERVED_NAMES;
use crate::infer::{Role, Shape};
use crate::limits::MAX_COLUMNS;
use crate::table::{Column, Members, Names, Pattern, Route};
use crate::types::{Field, Type};

/// The columns that rows have.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub struct SchemaSettings {
    pub columns: Vec<ColumnSettings>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub struct ColumnSettings {
    /// The column's name.
    pub name: String,
    /// As in Spark SQL: `bigint`, `decimal(18,2)`, `array<string>`. Also `json`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Where the value is, from the row or from the document's root. The default is the name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// `false` makes a message without the value a dead letter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nullable: Option<bool>,
    /// How a date or time is written: `%d.%m.%Y`, or `epoch_` and `days`, `s`, `ms`, `us` or `ns`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// `true` reads a number in text such as `1.234,50`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decimal_comma: Option<bool>,
}

impl ColumnSettings {
    pub(crate) fn new(name: &str, kind: &Type, path: Option<String>) -> Self {
        let (nullable, pattern, decimal_comma) = Default::default();
        Self {
            name: name.to_owned(),
            kind: kind.to_string(),
            path,
            nullable,
            pattern,
            decimal_comma,
        }
    }

    fn parsed_path(&self, xml: bool) -> Result<Path, SettingError> {
        let by_name = || Path {
            above_row: Some(0),
            steps: vec![PathStep::Key(self.name.clone())],
            is_key: false,
        };
        self.path.as_ref().map_or_else(|| Ok(by_name()), |text| Path::parse(text, xml))
    }

    /// The column that reads what an inferred one did.
    pub(crate) fn of_inferred(shape: &Shape, xml: bool) -> Self {
        let path = shape.key.as_ref().map(|key| match (shape.role, xml) {
            (Role::Outer, _) => Path::of_outer(key, xml),
            (_, true) => key.clone(),
            _ => {
                let mut path = "@".to_owned();
                push_key(&mut path, key);
                path
            }
        });
        Self::new(&shape.name, &shape.kind(), path)
    }
}

impl SchemaSettings {
    /// A TOML array with a column on each line: the value of `columns`.
    pub fn columns_toml(&self) -> String {
        // JSON's strings are TOML's, except that TOML also wants DEL escaped.
        let quoted =
            |text: &str| serde_json::Value::from(text).to_string().replace('\x7F', "\\u007f");
        let mut out = "[\n".to_owned();
        for column in &self.columns {
            let (name, kind) = (quoted(&column.name), quoted(&column.kind));
            _ = write!(out, "  {{ name = {name}, type = {kind}");
            for (key, text) in [("path", &column.path), ("pattern", &column.pattern)] {
                out.extend(text.as_ref().map(|text| format!(", {key} = {}", quoted(text))));
            }
            out.extend(column.nullable.map(|nullable| format!(", nullable = {nullable}")));
            out.extend(column.decimal_comma.map(|it| format!(", decimal_comma = {it}")));
            out.push_str(" },\n");
        }
        out + "]"
    }
}

/// The repository of named schemas.
#[derive(Debug, Clone, Default)]
pub struct Schemas(IndexMap<String, SchemaSettings>);

impl Schemas {
    /// Reads the `[schemas]` table.
    pub fn parse(settings: &Settings) -> Result<Self, SettingError> {
        let schemas: IndexMap<String, SchemaSettings> = settings.parse()?;
        for (name, schema) in &schemas {
            Declared::new(schema.clone()).map_err(|error| error.at(name))?;
        }
        Ok(Self(schemas))
    }

    pub fn get(&self, name: &str) -> Result<&SchemaSettings, SettingError> {
        self.0.get(name).ok_or_else(|| {
            let error = SettingError::unknown("schema", name, self.0.keys());
            if self.0.is_empty() {
                error.help(format!("define it as [schemas.{name}]"))
            } else {
                error
            }
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &SchemaSettings)> {
        self.0.iter().map(|(name, schema)| (name.as_str(), schema))
    }
}

/// A schema whose names, types and patterns have been checked.
pub(crate) struct Declared {
    pub(crate) settings: SchemaSettings,
    pub(crate) fields: Vec<Field>,
    patterns: Vec<Option<Arc<Pattern>>>,
}

impl Declared {
    pub(crate) fn new(settings: SchemaSettings) -> Result<Self, SettingError> {
        let (mut fields, mut patterns, mut names) = (Vec::new(), Vec::new(), Names::default());
        for (index, column) in settings.columns.iter().enumerate() {
            let located = |key, error: SettingError| error.at(key).at(index).at("columns");
            check_name(&column.name, &mut names).map_err(|error| located("name", error))?;
            let kind = parse_type(&column.kind).map_err(|error| located("type", error))?;
            let pattern = column.pattern.as_deref().map(|text| pattern(text, &kind)).transpose();
            let pattern = pattern.map_err(|error| located("pattern", error))?;
            let comma = (column.decimal_comma == Some(true)).then(|| decimal_comma(&kind));
            patterns.push(
                pattern.or(comma.transpose().map_err(|error| located("decimal_comma", error))?),
            );
            fields.push(Field {
                nullable: column.nullable.unwrap_or(true),
                ..Field::new(&column.name, kind)
            });
        }
        match fields.iter().map(|field| field.kind.leaves()).sum() {
            1..=MAX_COLUMNS => Ok(Self { settings, fields, patterns }),
            count => Err(SettingError::new(format!("the schema has {count} columns"))
                .help(format!("give it 1 to {MAX_COLUMNS}, counting the fields of structs"))
                .at("columns")),
        }
    }

    /// For each step of the row path, and last for the row, the column paths that start there.
    pub(crate) fn routes(&self, rows: &[PathStep], xml: bool) -> Result<Vec<Route>, SettingError> {
        let mut routes = vec![Route::default(); rows.len() + 1];
        for (index, column) in self.settings.columns.iter().enumerate() {
            let located = |error: SettingError| error.at("path").at(index).at("columns");
            let path = column.parsed_path(xml).map_err(located)?;
            let (depth, steps) = path.anchor(rows, xml).map_err(located)?;
            if !path.is_key {
                routes[depth].add(steps, index);
            } else if steps.is_empty() && depth > 0 {
                routes[depth - 1].key_columns.push(index);
            } else {
                let error = SettingError::new("`~` gives the key at a `*` of `rows`");
                return Err(located(error.help("write the start of `rows` before it")));
            }
        }
        Ok(routes)
    }

    /// The paths, from the document's root, of the columns that start outside the row.
    pub(crate) fn outer_paths(&self, rows: &[PathStep], xml: bool) -> Vec<Vec<PathStep>> {
        let from_root = |path: Path| {
            let (depth, steps) = path.anchor(rows, xml).ok()?;
            (depth < rows.len()).then(|| [&rows[..depth], steps].concat())
        };
        self.settings.columns.iter().filter_map(|it| from_root(it.parsed_path(xml).ok()?)).collect()
    }

    /// The columns whose paths start with a key, each with that key.
    pub(crate) fn first_fields(&self) -> impl Iterator<Item = (String, String)> {
        self.settings.columns.iter().filter_map(|column| {
            match column.parsed_path(false).ok()?.steps.into_iter().next()? {
                PathStep::Key(key) => Some((column.name.clone(), key)),
                _ => None,
            }
        })
    }

    /// Those keys, each once.
    pub(crate) fn first_keys(&self) -> Vec<String> {
        self.first_fields().map(|it| it.1).collect::<IndexSet<_>>().into_iter().collect()
    }

    pub(crate) fn type_without_pattern(&self, column: &str) -> Option<&Type> {
        let place = self.fields.iter().position(|it| it.name == column)?;
        self.patterns[place].is_none().then(|| &self.fields[place].kind)
    }

    pub(crate) fn members(&self) -> Members {
        let mut members = Members::default();
        for (field, pattern) in self.fields.iter().zip(&self.patterns) {
            let mut column = Column::new(&field.kind, pattern.as_ref());
            column.is_top = true;
            members.add(&field.name, &field.name, column);
        }
        members
    }
}

fn check_name(name: &str, taken: &mut Names) -> Result<(), SettingError> {
    let problem = if name.is_empty() || name.contains(char::is_control) {
        "is empty or has a control character"
    } else if RESERVED_NAMES.iter().any(|reserved| reserved.eq_ignore_ascii_case(name)) {
        "belongs to a column that Forebay adds"
    } else if !taken.insert(name) {
        "is an earlier column's too, if case is ignored"
    } else {
        return Ok(());
    };
    Err(SettingError::new(format!("the name {name:?} {problem}"))
        .help("choose another, and say with `path` where its value is"))
}

fn pattern(text: &str, kind: &Type) -> Result<Arc<Pattern>, SettingError> {
    if !holds_times(kind) {
        return Err(SettingError::new(format!("a `pattern` means nothing for {kind}"))
            .help("remove it, or make the type `date`, `timestamp` or `timestamp_ntz`"));
    }
    Pattern::parse(text).map(Arc::new).map_err(|problem| {
        SettingError::new(problem)
            .help("write it like `%d.%m.%Y %H:%M:%S`, or as `epoch_days`, `epoch_s`, `epoch_ms`, `epoch_us` or `epoch_ns`")
    })
}

fn decimal_comma(kind: &Type) -> Result<Arc<Pattern>, SettingError> {
    match kind {
        Type::Array(item) | Type::Map(item) => decimal_comma(item),
        _ if kind.is_number() => Ok(Arc::new(Pattern::DecimalComma)),
        _ => Err(SettingError::new(format!("`decimal_comma` means nothing for {kind}"))
            .help("remove it, or make the type a number, such as `decimal(18,2)`")),
    }
}

fn holds_times(kind: &Type) -> bool {
    match kind {
        Type::Array(item) | Type::Map(item) => holds_times(item),
        Type::Struct(fields) => fields.iter().any(|field| holds_times(&field.kind)),
        _ => matches!(kind, Type::Date | Type::Timestamp | Type::TimestampNtz),
    }
}
