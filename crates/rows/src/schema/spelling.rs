//! Reads a type as Spark SQL spells it.

use forebay_core::settings::SettingError;

use crate::limits::MAX_TYPE_DEPTH;
use crate::table::Names;
use crate::types::{Field, Type};

const NAMES: &[&str] = &[
    "boolean",
    "int",
    "bigint",
    "float",
    "double",
    "decimal",
    "string",
    "binary",
    "date",
    "timestamp",
    "timestamp_ntz",
    "json",
    "array",
    "struct",
    "map",
];

pub fn parse_type(text: &str) -> Result<Type, SettingError> {
    Spelling { rest: text, max_depth: MAX_TYPE_DEPTH }.whole()
}

/// Reads a struct of a row's columns.
pub(crate) fn parse_row_type(text: &str) -> Result<Type, SettingError> {
    Spelling { rest: text, max_depth: MAX_TYPE_DEPTH + 1 }.whole()
}

struct Spelling<'a> {
    rest: &'a str,
    max_depth: usize,
}

impl<'a> Spelling<'a> {
    fn whole(mut self) -> Result<Type, SettingError> {
        let kind = self.kind(0)?;
        if self.rest.trim().is_empty() { Ok(kind) } else { Err(self.expected("the end")) }
    }

    fn expected(&self, what: &str) -> SettingError {
        let place = match self.rest.trim() {
            "" => "at its end".to_owned(),
            rest => format!("before {rest:?}"),
        };
        SettingError::new(format!("the type needs {what} {place}")).help(
            "write it like `decimal(18,2)`, `array<int>`, `map<string,int>` or `struct<a:int,b:date>`",
        )
    }

    fn take(&mut self, sign: char) -> bool {
        self.rest.trim_start().strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn require(&mut self, sign: char) -> Result<(), SettingError> {
        if self.take(sign) { Ok(()) } else { Err(self.expected(&format!("`{sign}`"))) }
    }

    fn word(&mut self, what: &str) -> Result<&'a str, SettingError> {
        let rest = self.rest.trim_start();
        let len = rest.find(|it: char| it.is_whitespace() || "<>(),:`".contains(it));
        let word;
        (word, self.rest) = rest.split_at(len.unwrap_or(rest.len()));
        if word.is_empty() { Err(self.expected(what)) } else { Ok(word) }
    }

    fn kind(&mut self, depth: usize) -> Result<Type, SettingError> {
        if depth > self.max_depth {
            let problem = format!("the type is nested deeper than {MAX_TYPE_DEPTH} levels");
            return Err(SettingError::new(problem).help("keep the inner part as `json`"));
        }
        let name = self.word("a type's name")?;
        Ok(match name.to_lowercase().as_str() {
            "boolean" => Type::Boolean,
            "int" | "integer" => Type::Int,
            "bigint" | "long" => Type::BigInt,
            "float" => Type::Float,
            "double" => Type::Double,
            "decimal" => self.decimal()?,
            "string" => Type::String,
            "binary" => Type::Binary,
            "date" => Type::Date,
            "timestamp" => Type::Timestamp,
            "timestamp_ntz" => Type::TimestampNtz,
            "json" => Type::Json,
            container @ ("array" | "map" | "struct") => {
                self.require('<')?;
                let kind = match container {
                    "array" => Type::Array(Box::new(self.kind(depth + 1)?)),
                    "map" => self.map(depth + 1)?,
                    _ => self.fields(depth + 1)?,
                };
                self.require('>')?;
                kind
            }
            _ => return Err(SettingError::unknown("type", name, NAMES)),
        })
    }

    fn decimal(&mut self) -> Result<Type, SettingError> {
        self.require('(')?;
        let precision = self.word("a precision")?;
        let scale = if self.take(',') { self.word("a scale")? } else { "0" };
        self.require(')')?;
        match (precision.parse(), scale.parse()) {
            (Ok(precision @ 1..=38), Ok(scale)) if scale <= precision => {
                Ok(Type::Decimal { precision, scale })
            }
            _ => Err(SettingError::new(format!("there is no decimal({precision},{scale})"))
                .help("a decimal has 1 to 38 digits, and at most that many after the point")),
        }
    }

    fn map(&mut self, depth: usize) -> Result<Type, SettingError> {
        if self.kind(depth)? != Type::String {
            return Err(SettingError::new("a map's keys are strings").help("write `map<string,…>`"));
        }
        self.require(',')?;
        Ok(Type::Map(Box::new(self.kind(depth)?)))
    }

    /// A field is named after its key. Keys that differ only by case get a suffix, as inferred
    /// ones do.
    fn fields(&mut self, depth: usize) -> Result<Type, SettingError> {
        let (mut fields, mut names) = (Vec::new(), Names::default());
        let mut keys = std::collections::HashSet::new();
        loop {
            let key = self.field_key()?;
            if !keys.insert(key.clone()) {
                return Err(SettingError::new(format!("the struct has the field {key:?} twice")));
            }
            self.take(':');
            let name = names.claim(&key);
            let key = (key != name).then_some(key);
            fields.push(Field { key, ..Field::new(name, self.kind(depth)?) });
            if !self.take(',') {
                return Ok(Type::Struct(fields));
            }
        }
    }

    fn field_key(&mut self) -> Result<String, SettingError> {
        if !self.take('`') {
            return self.word("a field's name").map(str::to_owned);
        }
        let mut key = String::new();
        loop {
            let (part, rest) =
                self.rest.split_once('`').ok_or_else(|| self.expected("a backtick"))?;
            key.push_str(part);
            self.rest = rest.strip_prefix('`').unwrap_or(rest);
            if self.rest.len() == rest.len() {
                return Ok(key);
            }
            key.push('`');
        }
    }
}
