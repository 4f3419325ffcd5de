//! Makes a table's schema take columns whose types are given, not inferred from values.

use std::fmt;

use forebay_core::settings::SettingError;

use super::TableSchema;
use crate::infer::{Change, Form, Hold, Joiner, Role, Shape};
use crate::types::Type;

/// What becomes of a column that the table has with another type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admit {
    /// It stays, and must be a wider number.
    Declared,
    /// It widens as an inferred column would.
    Inferred,
    /// It becomes that type, which must hold its values.
    Exactly,
    /// It becomes whatever holds both.
    Either,
}

/// A column that cannot take another type as things are.
#[derive(Debug, Clone, PartialEq)]
pub struct Conflict {
    path: String,
    from: Type,
    to: Type,
    /// The narrowest type that holds both.
    wider: Type,
}

impl Conflict {
    pub fn is_widening(&self) -> bool {
        self.to == self.wider
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (path, [from, to, wider]) =
            (&self.path, [&self.from, &self.to, &self.wider].map(Type::brief));
        write!(out, "column `{path}` has been written as {from}, and cannot become {to}")?;
        if self.is_widening() {
            let command = format!("forebay schema widen CONSUMER {path} '{to}' --yes");
            return write!(out, " until its rows are rewritten; `{command}` does that");
        }
        write!(
            out,
            ", which may not hold its values; choose {wider}, give the column a new name, or \
             deliver to a new target"
        )
    }
}

impl TableSchema {
    /// Adds the columns and fields that it lacks. A column that a user made stays as it is, and its
    /// target judges each value.
    pub(crate) fn admit(
        &mut self,
        columns: impl IntoIterator<Item = Shape>,
        how: Admit,
        xml: bool,
    ) -> Result<(), Conflict> {
        for mut new in columns {
            if self.limits.is_flat {
                new = Shape { seen: new.seen, ..new.flattened() };
            }
            match self.column_mut(&new.name) {
                Some(own) if own.hold == Hold::UserMade => {}
                Some(own) => admit(own, &new, &new.name, how, xml)?,
                None => _ = self.columns.push(new),
            }
        }
        Ok(())
    }

    /// Widens it until it also holds the columns of `other`.
    pub fn join(&mut self, other: &Self, xml: bool) {
        let joined = self.admit(other.columns().iter().cloned(), Admit::Either, xml);
        joined.expect("some type holds any two");
    }

    /// Widens the columns that `wider` has widened since `before`.
    pub fn take_widenings(&mut self, before: &Self, wider: &Self, xml: bool) {
        for widening in before.widenings(wider) {
            if let Some((own, new)) =
                self.column_mut(&widening.column).zip(wider.column(&widening.column))
            {
                admit(own, new, &new.name, Admit::Either, xml).expect("some type holds any two");
            }
        }
    }

    /// The columns of a file. Nothing says which fields fill them.
    pub fn of_file(file: &arrow_schema::Schema) -> Self {
        let column = |field: &arrow_schema::FieldRef| {
            let is_ours = crate::envelope::is_reserved(field.name());
            let role = if is_ours { Role::Other } else { Role::Unbound };
            let column = Shape::new(field.name(), &Type::from_arrow(field)?);
            // Its text keys may stand for binary ones, so they cannot be widened.
            let is_declared = is_ours || crate::envelope::is_message_key(file, field.name());
            Some(Shape { role, is_declared, ..column })
        };
        file.fields().iter().filter_map(column).collect()
    }

    /// Gives a column, or a field that a dotted name leads to, a type that holds its values.
    pub fn widen(&mut self, path: &str, kind: &Type, xml: bool) -> Result<(), String> {
        let names: Vec<String> = self.columns().iter().map(|it| it.name.clone()).collect();
        let mut steps = match self.column(path) {
            Some(_) => vec![path],
            None => path.split('.').collect(),
        }
        .into_iter();
        let name = steps.next().unwrap_or_default();
        let mut shape = self.column_mut(name).ok_or_else(|| unknown("column", name, &names))?;
        for name in steps {
            shape = field_of(shape, name)?;
        }
        // A list's items have no name of their own.
        while matches!(shape.form, Form::Array(_) | Form::Map(_)) && kind.is_scalar() {
            shape = &mut shape.parts_mut()[0];
        }
        admit(shape, &Shape::new("", kind), path, Admit::Exactly, xml).map_err(|it| it.to_string())
    }
}

fn unknown(what: &str, name: &str, known: &[String]) -> String {
    SettingError::unknown(what, name, known).to_string()
}

fn field_of<'a>(shape: &'a mut Shape, name: &str) -> Result<&'a mut Shape, String> {
    if matches!(shape.form, Form::Array(_) | Form::Map(_)) {
        return field_of(&mut shape.parts_mut()[0], name);
    }
    let names: Vec<String> = shape.parts().iter().map(|it| it.name.clone()).collect();
    let field = shape.parts_mut().iter_mut().find(|it| it.name.eq_ignore_ascii_case(name));
    field.ok_or_else(|| unknown("field", name, &names))
}

fn admit(own: &mut Shape, new: &Shape, path: &str, how: Admit, xml: bool) -> Result<(), Conflict> {
    match (&mut own.form, &new.form) {
        (Form::Struct(fields), Form::Struct(new)) if !fields.is_empty() => {
            for new in new.iter() {
                let Some(place) = fields.named(&new.name) else {
                    fields.push(new.clone());
                    continue;
                };
                let path = format!("{path}.{}", new.name);
                admit(&mut fields.shapes_mut()[place], new, &path, how, xml)?;
            }
            return Ok(());
        }
        (Form::Array(own), Form::Array(new)) | (Form::Map(own), Form::Map(new)) => {
            return admit(own, new, path, how, xml);
        }
        _ => {}
    }
    let mut joined = own.clone();
    Joiner::forced(xml).join(&mut joined, new.clone(), 0);
    let (from, to, wider) = (own.kind(), new.kind(), joined.kind());
    let is_admitted = match how {
        _ if from == to => true,
        Admit::Declared => {
            wider == from && from.is_number() && (from != Type::Double || to != Type::BigInt)
        }
        Admit::Inferred => {
            wider == from || own.hold.allows(Change::between(&from, &wider), own.age())
        }
        Admit::Exactly => wider == to,
        Admit::Either => true,
    };
    if !is_admitted {
        return Err(Conflict { path: path.to_owned(), from, to, wider });
    }
    *own = joined;
    Ok(())
}
