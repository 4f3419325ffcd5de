//! The columns of a struct or a row, and the names that they may have.

use std::collections::HashSet;
use std::sync::Arc;

use super::column::Column;
use super::keys::Keys;
use super::rule::Rule;
use super::time::Pattern;
use crate::types::Field;

#[derive(Default)]
pub(crate) struct Members {
    pub(crate) keys: Keys,
    pub(crate) columns: Vec<Column>,
    names: Vec<String>,
    /// That of the struct, if it is inferred.
    pub(super) rule: Rule,
    /// Whether inference would give it no further member.
    pub(crate) is_full: bool,
}

impl Members {
    pub(crate) fn of(fields: &[Field], pattern: Option<&Arc<Pattern>>) -> Self {
        let mut members = Self::default();
        for field in fields {
            members.add(field.key(), &field.name, Column::new(&field.kind, pattern));
        }
        members
    }

    pub(crate) fn add(&mut self, key: &str, name: &str, column: Column) {
        self.columns.push(column);
        self.names.push(name.to_owned());
        self.keys.add(key);
    }

    pub(crate) fn fields(&self) -> Vec<Field> {
        let field = |(index, name): (usize, &String)| {
            let key = self.keys.text(index);
            let key = (key != name).then(|| key.to_owned());
            Field { key, ..Field::new(name, self.columns[index].kind()) }
        };
        self.names.iter().enumerate().map(field).collect()
    }

    pub(crate) fn width_bytes(&self) -> usize {
        self.columns.iter().map(|column| column.width_bytes).sum()
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.columns.iter_mut().for_each(|column| column.truncate(len));
    }
}

/// Names that are in use. Spark and DuckDB do not tell names apart by case.
#[derive(Default)]
pub(crate) struct Names(HashSet<String>);

impl Names {
    /// Whether the name was free.
    pub(crate) fn insert(&mut self, name: &str) -> bool {
        self.0.insert(name.to_lowercase())
    }

    /// The wished name, then `name_2`, `name_3` and so on.
    pub(crate) fn candidates(wish: &str) -> impl Iterator<Item = String> + use<> {
        let stem =
            if wish.is_empty() { "_".to_owned() } else { wish.replace(char::is_control, "_") };
        (1..).map(move |number| if number == 1 { stem.clone() } else { format!("{stem}_{number}") })
    }

    /// The first of the candidates that is free.
    pub(crate) fn claim(&mut self, wish: &str) -> String {
        Self::candidates(wish).find(|name| self.insert(name)).expect("the candidates have no end")
    }
}
