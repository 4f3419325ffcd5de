//! One column, or one part of it, as inference knows it. Its serde form is a stored format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Change, Fields, Seen};
use crate::limits::YOUNG_VALUES;
use crate::schema::push_key;
use crate::types::{Field, Type};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// Empty for the items of a list or map.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    /// The document's own name for it, where that differs. For an outer value it is a path.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) key: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
    /// Whether a schema gave it its type.
    #[serde(rename = "declared", default, skip_serializing_if = "is_default")]
    pub is_declared: bool,
    #[serde(rename = "type")]
    pub(crate) form: Form,
    #[serde(default, skip_serializing_if = "is_default")]
    pub seen: Seen,
    #[serde(skip)]
    pub(crate) hold: Hold,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Where a column's values come from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// A field of the row.
    #[default]
    Own,
    /// A field of an object around the row.
    Outer,
    /// The table has it, and the first field of its name will fill it.
    Unbound,
    /// Not the payload: metadata, or a stage's result.
    Other,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Form {
    /// It has had no value, as the items of `[]`. It is written as `string`.
    #[default]
    Void,
    /// It has had only placeholders, such as "n/a". It is written as `string`.
    Placeholders,
    /// Any type that has no parts, `json` included.
    Scalar(Type),
    Array(Box<Shape>),
    Map(Box<Shape>),
    /// Parquet has no struct without fields, so that is written as `json`.
    Struct(Fields),
}

/// What keeps a column from following the data.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Hold {
    #[default]
    Free,
    /// It must stay a single value, as a key must.
    Scalar,
    /// It must stay a number, or whatever else it is, as what a window sums must.
    Kind,
    /// Its target cannot be rewritten. This says why, and what to do.
    Frozen(Arc<str>),
    Declared,
    /// A user made it in the target.
    UserMade,
}

/// How far a column's values have settled its type.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Age {
    Void,
    /// It has had only placeholders, or only objects with nothing in them.
    Open,
    Young,
    #[default]
    Established,
}

impl Hold {
    pub(crate) fn allows(&self, change: Change, age: Age) -> bool {
        let is_unsettled = matches!(age, Age::Void | Age::Open);
        match (self, change) {
            (Self::Free | Self::Scalar, Change::Number | Change::Exactness)
            | (Self::Kind, Change::Number) => true,
            (Self::Free, _) | (Self::Scalar, Change::Scalar) => age != Age::Established,
            (Self::Kind, Change::Scalar) => is_unsettled,
            (Self::Frozen(_), _) => age == Age::Void,
            _ => false,
        }
    }
}

impl Form {
    pub(crate) fn of(kind: &Type) -> Self {
        match kind {
            Type::Array(item) => Self::Array(Box::new(Shape::new("", item))),
            Type::Map(value) => Self::Map(Box::new(Shape::new("", value))),
            Type::Struct(fields) => Self::Struct(fields.iter().map(Shape::of_field).collect()),
            scalar => Self::Scalar(scalar.clone()),
        }
    }

    pub(crate) fn is_nested(&self) -> bool {
        matches!(self, Self::Array(_) | Self::Map(_) | Self::Struct(_))
    }
}

impl Shape {
    pub fn new(name: &str, kind: &Type) -> Self {
        Self { name: name.to_owned(), form: Form::of(kind), ..Self::default() }
    }

    pub(crate) fn of_field(field: &Field) -> Self {
        Self { key: field.key.clone(), ..Self::new(&field.name, &field.kind) }
    }

    /// One value of this form.
    pub(crate) fn one(form: Form) -> Self {
        Self { form, seen: Seen::values(1), ..Self::default() }
    }

    pub(crate) fn key(&self) -> &str {
        self.key.as_deref().unwrap_or(&self.name)
    }

    /// What `_rescued` calls a column of the table.
    pub fn path(&self) -> String {
        if self.role == Role::Outer {
            return self.key().to_owned();
        }
        let mut path = "$".to_owned();
        push_key(&mut path, self.key());
        path
    }

    /// The same column with another type.
    #[must_use]
    pub fn with_kind(&self, kind: &Type) -> Self {
        Self { form: Form::of(kind), ..self.flattened() }
    }

    /// The type that it is written as.
    pub fn kind(&self) -> Type {
        match &self.form {
            Form::Void | Form::Placeholders => Type::String,
            Form::Scalar(kind) => kind.clone(),
            Form::Array(item) => Type::Array(Box::new(item.kind())),
            Form::Map(value) => Type::Map(Box::new(value.kind())),
            Form::Struct(fields) if fields.is_empty() => Type::Json,
            Form::Struct(fields) => Type::Struct(fields.iter().map(Self::field).collect()),
        }
    }

    pub(crate) fn field(&self) -> Field {
        Field { key: self.key.clone(), ..Field::new(&self.name, self.kind()) }
    }

    /// How many Parquet columns it takes.
    pub fn leaves(&self) -> usize {
        self.parts().iter().map(Self::leaves).sum::<usize>().max(1)
    }

    pub(crate) fn age(&self) -> Age {
        match &self.form {
            Form::Void => Age::Void,
            Form::Placeholders => Age::Open,
            Form::Struct(fields) if fields.is_empty() => Age::Open,
            _ if self.seen.values < YOUNG_VALUES => Age::Young,
            _ => Age::Established,
        }
    }

    /// Whether it has had nothing but placeholders.
    pub fn has_only_placeholders(&self) -> bool {
        self.form == Form::Placeholders
    }

    /// Its fields, or its items.
    pub(crate) fn parts(&self) -> &[Self] {
        match &self.form {
            Form::Array(item) | Form::Map(item) => std::slice::from_ref(item),
            Form::Struct(fields) => fields,
            _ => &[],
        }
    }

    pub(crate) fn parts_mut(&mut self) -> &mut [Self] {
        match &mut self.form {
            Form::Array(item) | Form::Map(item) => std::slice::from_mut(item),
            Form::Struct(fields) => fields.shapes_mut(),
            _ => &mut [],
        }
    }

    /// Visits it, and then all that is inside.
    pub(crate) fn visit(&mut self, work: &mut impl FnMut(&mut Self)) {
        work(self);
        self.parts_mut().iter_mut().for_each(|part| part.visit(work));
    }

    /// Holds it and all that is inside, unless something holds them already.
    pub fn hold(&mut self, hold: &Hold) {
        self.visit(&mut |shape| {
            if shape.hold != Hold::Free {
                return;
            }
            shape.hold = hold.clone();
            // It is written as `json` already, and cannot become a struct without a rewrite.
            if matches!(&shape.form, Form::Struct(fields) if fields.is_empty()) {
                shape.form = Form::Scalar(Type::Json);
            }
        });
    }

    /// As a database keeps it: without counts, and whatever has parts as `json`.
    #[must_use]
    pub fn flattened(&self) -> Self {
        let form = if self.form.is_nested() { Form::Scalar(Type::Json) } else { self.form.clone() };
        let (name, key, seen, hold) =
            (self.name.clone(), self.key.clone(), Seen::default(), Hold::Free);
        Self { name, key, form, seen, hold, ..*self }
    }
}
