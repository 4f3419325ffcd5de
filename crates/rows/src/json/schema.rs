//! The column types that a JSON Schema gives. Nothing is validated against it, and whatever it
//! leaves open is inferred.

use indexmap::IndexMap;
use serde_json::Value;

use super::connect;
use super::types::{JsonTypes, Meaning};
use crate::limits::{MAX_COLUMNS, MAX_TYPE_DEPTH};
use crate::logical::ConnectType;
use crate::types::Type;

struct Walker<'a> {
    /// The schemas that references name.
    others: &'a [(&'a str, Value)],
    /// The schemas that are being read, so that one within itself ends.
    open: Vec<&'a Value>,
    room: usize,
    is_debezium: bool,
}

impl JsonTypes {
    pub(crate) fn of_json_schema(
        schema: &str,
        references: &[(String, String)],
        is_debezium: bool,
    ) -> Result<Self, String> {
        let parse = |text: &str| {
            serde_json::from_str::<Value>(text).map_err(|error| format!("it is not JSON ({error})"))
        };
        let others = references.iter().map(|(name, text)| Ok((&name[..], parse(text)?)));
        let (root, others) = (parse(schema)?, others.collect::<Result<Vec<_>, String>>()?);
        let mut walker =
            Walker { others: &others, open: Vec::new(), room: 4 * MAX_COLUMNS, is_debezium };
        Ok(Self::new(walker.meaning(&root, &root), false))
    }
}

impl<'a> Walker<'a> {
    fn meaning(&mut self, schema: &'a Value, document: &'a Value) -> Meaning {
        let is_open = self.open.iter().any(|it| std::ptr::eq(*it, schema));
        if is_open || self.room == 0 || self.open.len() >= MAX_TYPE_DEPTH {
            return Meaning::Any;
        }
        self.room -= 1;
        self.open.push(schema);
        let meaning = self.read(schema, document).unwrap_or(Meaning::Any);
        self.open.pop();
        meaning
    }

    fn read(&mut self, schema: &'a Value, document: &'a Value) -> Option<Meaning> {
        if let Some(reference) = schema["$ref"].as_str() {
            let (name, pointer) = reference.split_once('#').unwrap_or((reference, ""));
            let document = if name.is_empty() {
                document
            } else {
                &self.others.iter().find(|it| it.0 == name)?.1
            };
            return Some(self.meaning(document.pointer(pointer)?, document));
        }
        // Kafka Connect's converter keeps its own types in these keywords.
        let title = schema["title"].as_str().unwrap_or_default();
        let logical = ConnectType::named(title, &schema["connect.parameters"], self.is_debezium);
        if let Some(meaning) = logical
            .map(Meaning::from)
            .or_else(|| connect::primitive(schema["connect.type"].as_str()?))
        {
            return Some(meaning);
        }
        if schema["type"].is_null()
            && let Some(choices) = schema["oneOf"].as_array().or(schema["anyOf"].as_array())
        {
            return Some(
                self.meaning(only(choices.iter().filter(|it| it["type"] != "null"))?, document),
            );
        }
        let kind = match &schema["type"] {
            Value::Array(kinds) => only(kinds.iter().filter(|it| *it != "null"))?.as_str()?,
            Value::Null => "object",
            kind => kind.as_str()?,
        };
        Some(match (kind, schema["format"].as_str()) {
            ("boolean", _) => Meaning::Plain(Type::Boolean),
            ("integer", _) => Meaning::Plain(Type::BigInt),
            ("number", _) => Meaning::Plain(Type::Double),
            ("string", Some("date-time")) => Meaning::Time(Type::Timestamp),
            ("string", Some("date")) => Meaning::Time(Type::Date),
            ("string", _) => Meaning::Plain(Type::String),
            ("array", _) => Meaning::Array(Box::new(
                self.meaning(schema.get("items").filter(|it| it.is_object())?, document),
            )),
            ("object", _) => self.object(schema, document)?,
            _ => return None,
        })
    }

    fn object(&mut self, schema: &'a Value, document: &'a Value) -> Option<Meaning> {
        let mut fields = IndexMap::new();
        for part in schema["allOf"].as_array().into_iter().flatten() {
            match self.meaning(part, document) {
                Meaning::Struct(inherited) => fields.extend(inherited),
                Meaning::Any => {}
                other => return Some(other),
            }
        }
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            fields.insert(name.clone(), self.meaning(field, document));
        }
        if !fields.is_empty() {
            return Some(Meaning::Struct(fields));
        }
        let values = schema.get("additionalProperties").filter(|it| it.is_object())?;
        Some(Meaning::Map(Box::new(self.meaning(values, document))))
    }
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
