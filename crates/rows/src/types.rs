//! Column types: their Spark SQL spelling and their Arrow form.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow_schema::{DataType, Field as ArrowField, Fields, Schema, SchemaRef, TimeUnit};
use serde::{Deserialize, Serialize};

/// The key of the Arrow field metadata that marks JSON text.
const TYPE_KEY: &str = "forebay.type";

/// Its serde form is part of the stored schema.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Type {
    Boolean,
    Int,
    #[serde(rename = "bigint")]
    BigInt,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    String,
    Binary,
    Date,
    Timestamp,
    TimestampNtz,
    Json,
    Array(Box<Type>),
    /// From strings to this type.
    Map(Box<Type>),
    Struct(Vec<Field>),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Type,
    #[serde(skip, default = "nullable_by_default")]
    pub nullable: bool,
    /// The document's own name for it, where that could not be the column's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

fn nullable_by_default() -> bool {
    true
}

impl Field {
    pub fn new(name: impl Into<String>, kind: Type) -> Self {
        Self { name: name.into(), kind, nullable: true, key: None }
    }

    #[must_use]
    pub(crate) fn required(self) -> Self {
        Self { nullable: false, ..self }
    }

    pub(crate) fn key(&self) -> &str {
        self.key.as_deref().unwrap_or(&self.name)
    }

    pub fn to_arrow(&self) -> ArrowField {
        self.kind.arrow_field(&self.name).with_nullable(self.nullable)
    }
}

pub(crate) fn schema_of(fields: &[Field]) -> SchemaRef {
    Arc::new(Schema::new(fields.iter().map(Field::to_arrow).collect::<Fields>()))
}

impl Type {
    /// How many Parquet columns it takes.
    pub(crate) fn leaves(&self) -> usize {
        match self {
            Self::Array(item) | Self::Map(item) => item.leaves(),
            Self::Struct(fields) => fields.iter().map(|field| field.kind.leaves()).sum(),
            _ => 1,
        }
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Int | Self::BigInt | Self::Float | Self::Double | Self::Decimal { .. })
    }

    pub(crate) fn is_scalar(&self) -> bool {
        !matches!(self, Self::Array(_) | Self::Map(_) | Self::Struct(_) | Self::Json)
    }

    /// Its spelling for a message, in which a large struct would drown the rest.
    pub fn brief(&self) -> String {
        const LONGEST_BYTES: usize = 60;
        let text = self.to_string();
        let end = text.floor_char_boundary(LONGEST_BYTES);
        if end < text.len() { format!("{}…", &text[..end]) } else { text }
    }

    fn arrow_field(&self, name: &str) -> ArrowField {
        let field = ArrowField::new(name, self.data_type(), true);
        match self {
            Self::Json => {
                field.with_metadata(HashMap::from([(TYPE_KEY.to_owned(), "json".to_owned())]))
            }
            _ => field,
        }
    }

    fn data_type(&self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::BigInt => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
            Self::String | Self::Json => DataType::Utf8,
            Self::Binary => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::TimestampNtz => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Array(item) => DataType::List(Arc::new(item.arrow_field("element"))),
            Self::Map(value) => {
                let key = ArrowField::new("key", DataType::Utf8, false);
                let entry = DataType::Struct(Fields::from(vec![key, value.arrow_field("value")]));
                DataType::Map(Arc::new(ArrowField::new("key_value", entry, false)), false)
            }
            Self::Struct(fields) => DataType::Struct(
                fields.iter().map(|field| field.kind.arrow_field(&field.name)).collect(),
            ),
        }
    }

    /// `None` for an Arrow type that Forebay never writes.
    pub fn from_arrow(field: &ArrowField) -> Option<Self> {
        Some(match field.data_type() {
            DataType::Boolean => Self::Boolean,
            DataType::Int32 => Self::Int,
            DataType::Int64 => Self::BigInt,
            DataType::Float32 => Self::Float,
            DataType::Float64 => Self::Double,
            DataType::Decimal128(precision, scale) => {
                Self::Decimal { precision: *precision, scale: u8::try_from(*scale).ok()? }
            }
            DataType::Utf8 if is_json(field) => Self::Json,
            DataType::Utf8 => Self::String,
            DataType::Binary => Self::Binary,
            DataType::Date32 => Self::Date,
            DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => Self::Timestamp,
            DataType::Timestamp(TimeUnit::Microsecond, None) => Self::TimestampNtz,
            DataType::List(item) => Self::Array(Box::new(Self::from_arrow(item)?)),
            DataType::Map(entry, _) => {
                let DataType::Struct(pair) = entry.data_type() else { return None };
                Self::Map(Box::new(Self::from_arrow(pair.get(1)?)?))
            }
            DataType::Struct(fields) => {
                let field =
                    |it: &Arc<ArrowField>| Some(Field::new(it.name(), Self::from_arrow(it)?));
                Self::Struct(fields.iter().map(field).collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Boolean => "boolean",
            Self::Int => "int",
            Self::BigInt => "bigint",
            Self::Float => "float",
            Self::Double => "double",
            Self::String => "string",
            Self::Binary => "binary",
            Self::Date => "date",
            Self::Timestamp => "timestamp",
            Self::TimestampNtz => "timestamp_ntz",
            Self::Json => "json",
            Self::Decimal { precision, scale } => {
                return write!(out, "decimal({precision},{scale})");
            }
            Self::Array(item) => return write!(out, "array<{item}>"),
            Self::Map(value) => return write!(out, "map<string,{value}>"),
            Self::Struct(fields) => {
                let spell = |field: &Field| format!("{}:{}", quoted(field.key()), field.kind);
                let fields: Vec<String> = fields.iter().map(spell).collect();
                return write!(out, "struct<{}>", fields.join(","));
            }
        })
    }
}

fn quoted(name: &str) -> String {
    if !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || it == '_') {
        return name.to_owned();
    }
    format!("`{}`", name.replace('`', "``"))
}

/// Whether a text column holds JSON.
pub fn is_json(field: &ArrowField) -> bool {
    field.metadata().get(TYPE_KEY).is_some_and(|kind| kind == "json")
}

/// A field's type as a schema spells it.
pub fn type_name(field: &ArrowField) -> String {
    Type::from_arrow(field).map_or_else(|| field.data_type().to_string(), |kind| kind.to_string())
}
