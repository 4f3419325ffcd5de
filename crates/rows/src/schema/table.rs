//! The columns that a target has, and what may become of each.

use std::fmt;

use forebay_core::Notices;
use serde::{Deserialize, Serialize};

use crate::infer::{Fields, Form, Hold, Role, Seen, Shape};
use crate::types::Type;

/// Its serde form is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TableSchema {
    pub(crate) columns: Fields,
    #[serde(skip)]
    pub limits: TableLimits,
}

/// How a target wants its rows.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct TableLimits {
    /// It keeps lists and objects as JSON, and converts values to its own types itself.
    pub is_flat: bool,
    pub max_columns: Option<usize>,
    /// The columns that must stay single values.
    pub scalars: Vec<String>,
    /// It stores [`Rows::originals`](crate::Rows::originals).
    pub keeps_originals: bool,
}

/// A column, or a part of one, whose stored values have to change their type.
#[derive(Debug, Clone, PartialEq)]
pub struct Widening {
    pub column: String,
    /// The column's name, and those of the fields on the way, with dots between.
    pub path: String,
    pub from: Type,
    pub to: Type,
    /// It has had only empty lists or objects, so its type meant nothing to anyone.
    was_empty: bool,
}

impl fmt::Display for Widening {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "`{}` from {} to {}", self.path, self.from.brief(), self.to.brief())
    }
}

impl Widening {
    /// Shows it in status.
    pub fn record(&self, notices: &Notices) {
        if !self.was_empty {
            let key = format!("widened:{} {}", self.path, self.to.brief());
            let rounds = matches!((&self.from, &self.to), (Type::Double, Type::Decimal { .. }));
            let kept = if rounds { "; `_rescued` keeps each value that this rounds" } else { "" };
            notices.record(&key, format!("the data widens the column {self}{kept}"));
        }
    }
}

impl FromIterator<Shape> for TableSchema {
    fn from_iter<T: IntoIterator<Item = Shape>>(columns: T) -> Self {
        Self { columns: columns.into_iter().collect(), limits: TableLimits::default() }
    }
}

impl TableSchema {
    pub fn columns(&self) -> &[Shape] {
        &self.columns
    }

    /// Their names must stay as they are.
    pub fn columns_mut(&mut self) -> &mut [Shape] {
        self.columns.shapes_mut()
    }

    /// The column with this name, or else one that differs only by case.
    pub fn column(&self, name: &str) -> Option<&Shape> {
        self.columns.named(name).map(|place| &self.columns[place])
    }

    pub fn column_mut(&mut self, name: &str) -> Option<&mut Shape> {
        self.columns.named(name).map(|place| &mut self.columns.shapes_mut()[place])
    }

    /// Takes what an earlier view of the same table knew: the values seen so far, and which field
    /// fills a column for which the table does not say.
    pub fn recall(&mut self, earlier: &Self) {
        for column in self.columns.edit() {
            let Some(known) = earlier.column(&column.name) else { continue };
            if column.role == Role::Unbound {
                column.recall_keys(known);
                column.role = known.role;
            }
            column.recall_seen(known);
        }
    }

    /// Takes for `json` the text that `known` has as that. Other writers do not mark it.
    pub fn recall_json(&mut self, known: &Self) {
        for column in self.columns_mut() {
            known.column(&column.name).into_iter().for_each(|it| column.recall_json(it));
        }
    }

    /// Leaves these columns to the first field of their name.
    pub(crate) fn unbind(&mut self, is_chosen: impl Fn(&Shape) -> bool) {
        if self.columns().iter().any(&is_chosen) {
            let chosen = self.columns.edit().iter_mut().filter(|it| is_chosen(it));
            chosen.for_each(|column| (column.role, column.key) = (Role::Unbound, None));
        }
    }

    pub fn clear(&mut self) {
        self.columns.edit().clear();
    }

    /// Takes the counts of these columns' values, where they are higher.
    pub(crate) fn recall_counts(&mut self, columns: impl IntoIterator<Item = Shape>) {
        for known in columns {
            self.column_mut(&known.name).into_iter().for_each(|it| it.recall_seen(&known));
        }
    }

    /// Keeps every column that it has now from changing its type. `why` completes "…, and".
    pub fn freeze(&mut self, why: &str) {
        let hold = Hold::Frozen(why.into());
        self.columns_mut().iter_mut().for_each(|column| column.hold(&hold));
    }

    /// Lets every inferred column follow the data, however old it is.
    pub fn thaw(&mut self) {
        self.visit(|shape| {
            shape.seen.values = 0;
            if matches!(shape.hold, Hold::Frozen(_)) {
                shape.hold = Hold::Free;
            }
        });
    }

    /// Only its names, keys and types.
    #[must_use]
    pub fn bare(&self) -> Self {
        let mut bare = Self { columns: self.columns.clone(), limits: TableLimits::default() };
        bare.visit(|shape| (shape.seen, shape.hold) = (Seen::default(), Hold::Free));
        bare
    }

    pub(crate) fn visit(&mut self, mut work: impl FnMut(&mut Shape)) {
        self.columns_mut().iter_mut().for_each(|column| column.visit(&mut work));
    }

    /// What has to be rewritten for this table to become `wider`.
    pub fn widenings(&self, wider: &Self) -> Vec<Widening> {
        let mut found = Vec::new();
        for old in self.columns() {
            if let Some(new) = wider.column(&old.name).filter(|new| new.form != old.form) {
                compare(old, new, (&old.name, &old.name), &mut found);
            }
        }
        found
    }
}

fn compare(old: &Shape, new: &Shape, (column, path): (&str, &str), found: &mut Vec<Widening>) {
    match (&old.form, &new.form) {
        (Form::Struct(old), Form::Struct(new)) if !old.is_empty() => {
            for old in old.iter() {
                let Some(place) = new.named(&old.name) else { continue };
                compare(old, &new[place], (column, &format!("{path}.{}", old.name)), found);
            }
        }
        (Form::Array(old), Form::Array(new)) | (Form::Map(old), Form::Map(new)) => {
            compare(old, new, (column, path), found);
        }
        // Both are text in a file, and there is none to quote.
        (Form::Void, _) if new.kind() == Type::Json => {}
        _ if old.kind() == new.kind() => {}
        (form, _) => found.push(Widening {
            column: column.to_owned(),
            path: path.to_owned(),
            from: old.kind(),
            to: new.kind(),
            was_empty: *form == Form::Void || matches!(form, Form::Struct(it) if it.is_empty()),
        }),
    }
}

impl Shape {
    /// Calls `work` with each of its parts and the same part of `other`.
    fn each_part_with(&mut self, other: &Self, work: impl Fn(&mut Self, &Self)) {
        match (&mut self.form, &other.form) {
            (Form::Struct(own), Form::Struct(other)) => {
                for field in own.edit() {
                    other.named(&field.name).into_iter().for_each(|it| work(field, &other[it]));
                }
            }
            (Form::Array(own), Form::Array(other)) | (Form::Map(own), Form::Map(other)) => {
                work(own, other);
            }
            _ => {}
        }
    }

    pub(crate) fn recall_keys(&mut self, known: &Self) {
        self.key = (known.key() != self.name).then(|| known.key().to_owned());
        self.each_part_with(known, Self::recall_keys);
    }

    /// Widening keeps every value, so what was seen holds whatever the type has become.
    fn recall_seen(&mut self, known: &Self) {
        self.seen = self.seen.or(known.seen);
        self.each_part_with(known, Self::recall_seen);
    }

    pub(crate) fn recall_json(&mut self, known: &Self) {
        if self.form == Form::Scalar(Type::String) && known.kind() == Type::Json {
            self.form = Form::Scalar(Type::Json);
        }
        self.each_part_with(known, Self::recall_json);
    }

    /// Lets a column that takes any JSON have whatever shape the data gives it, from `known` on.
    pub fn reopen(&mut self, known: Option<&Self>) {
        self.form = known.map(|it| it.form.clone()).unwrap_or_default();
        self.visit(&mut |shape| (shape.seen, shape.hold) = (Seen::default(), Hold::Free));
    }

    /// Adds the values of a file in which this column has the type `kind`. `leaf` gives the count
    /// and the largest magnitude of each of its Parquet columns in turn.
    pub fn count_values(
        mut shape: Option<&mut Self>,
        kind: &Type,
        rows: u64,
        leaf: &mut impl FnMut() -> (u64, u128),
    ) -> u64 {
        let mut part = |name: &str, kind: &Type, leaf: &mut _| {
            let mut parts = shape.iter_mut().flat_map(|it| it.parts_mut());
            Self::count_values(parts.find(|it| it.name == name), kind, rows, leaf)
        };
        let (values, largest) = match kind {
            Type::Struct(fields) => {
                (fields.iter().map(|it| part(&it.name, &it.kind, leaf)).max().unwrap_or(0), 0)
            }
            Type::Array(item) => (part("", item, leaf).min(rows), 0),
            Type::Map(value) => {
                leaf();
                (part("", value, leaf).min(rows), 0)
            }
            _ => leaf(),
        };
        if let Some(shape) = shape {
            shape.seen = shape.seen.plus(Seen::new(kind, values, largest));
        }
        values
    }
}
