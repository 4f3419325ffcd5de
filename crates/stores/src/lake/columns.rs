//! A table's columns, as both formats can have them.

use std::collections::{HashMap, HashSet};

use forebay_rows::types::{Field, Type};
use serde_json::{Map, Value};

use crate::columns::place_among;

/// How a table tells its columns apart in files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Flavor {
    /// By name.
    Delta,
    /// By a name and an id that are only for files. The items of lists and maps have neither.
    MappedDelta,
    /// By id.
    Iceberg,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Column {
    pub(super) name: String,
    pub(super) stored_name: String,
    pub(super) id: Option<i32>,
    pub(super) kind: Kind,
    pub(super) is_required: bool,
    pub(super) limit: Option<Limit>,
    /// What else its format says of it, such as a comment.
    pub(super) notes: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Kind {
    /// Never `json`, which a table keeps as `string`.
    Scalar(Type),
    Array(Box<Column>),
    /// The key, which is a string, and the value.
    Map(Box<[Column; 2]>),
    Struct(Vec<Column>),
}

/// What Spark's narrower types allow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Limit {
    Bits(u8),
    Characters(usize),
}

impl Kind {
    fn of(kind: &Type) -> Self {
        match kind {
            Type::Json => Self::Scalar(Type::String),
            Type::Array(item) => Self::Array(Box::new(Column::of("element", item))),
            Type::Map(value) => {
                Self::Map(Box::new([Column::map_key(), Column::of("value", value)]))
            }
            Type::Struct(fields) => {
                Self::Struct(fields.iter().map(|it| Column::of(&it.name, &it.kind)).collect())
            }
            scalar => Self::Scalar(scalar.clone()),
        }
    }
}

impl Column {
    pub(super) fn new(name: &str, kind: Kind) -> Self {
        let (id, is_required, limit, notes) = Default::default();
        Self { name: name.into(), stored_name: name.into(), id, kind, is_required, limit, notes }
    }

    pub(super) fn of(name: &str, kind: &Type) -> Self {
        Self::new(name, Kind::of(kind))
    }

    pub(super) fn map_key() -> Self {
        Self { is_required: true, ..Self::of("key", &Type::String) }
    }

    pub(super) fn row_type(&self) -> Type {
        match &self.kind {
            Kind::Scalar(kind) => kind.clone(),
            Kind::Array(item) => Type::Array(Box::new(item.row_type())),
            Kind::Map(pair) => Type::Map(Box::new(pair[1].row_type())),
            Kind::Struct(fields) => {
                Type::Struct(fields.iter().map(|it| Field::new(&it.name, it.row_type())).collect())
            }
        }
    }

    pub(super) fn parts(&self) -> &[Self] {
        match &self.kind {
            Kind::Scalar(_) => &[],
            Kind::Array(item) => std::slice::from_ref(item),
            Kind::Map(pair) => &pair[..],
            Kind::Struct(fields) => fields,
        }
    }

    /// Its parts, and whether they are fields, which have names of their own.
    fn parts_mut(&mut self) -> (&mut [Self], bool) {
        match &mut self.kind {
            Kind::Scalar(_) => (&mut [], false),
            Kind::Array(item) => (std::slice::from_mut(item), false),
            Kind::Map(pair) => (&mut pair[..], false),
            Kind::Struct(fields) => (fields, true),
        }
    }

    /// Whether this holds for it or for anything inside it.
    pub(super) fn has(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.parts().iter().any(|it| it.has(test))
    }

    /// The column that these names lead to through structs, in any letter case.
    pub(super) fn at<'a>(columns: &'a [Self], path: &[String]) -> Option<&'a Self> {
        let (name, rest) = path.split_first()?;
        let column = &columns[place_of(columns, name)?];
        match (&column.kind, rest) {
            (_, []) => Some(column),
            (Kind::Struct(fields), _) => Self::at(fields, rest),
            _ => None,
        }
    }

    /// Whether `new` differs from `old` only by names, and by further columns that may be null.
    pub(super) fn all_extend<'a>(new: &'a [Self], old: &'a [Self]) -> bool {
        let mut old: HashMap<_, _> = old.iter().map(|it| (it.identity(), it)).collect();
        let extends = |new: &'a Self| match old.remove(&new.identity()) {
            Some(old) => {
                let is_alike = match (&new.kind, &old.kind) {
                    (Kind::Scalar(new), Kind::Scalar(old)) => new == old,
                    (new, old) => std::mem::discriminant(new) == std::mem::discriminant(old),
                };
                is_alike
                    && (new.is_required, new.limit) == (old.is_required, old.limit)
                    && Self::all_extend(new.parts(), old.parts())
            }
            None => !new.is_required,
        };
        new.iter().all(extends) && old.is_empty()
    }

    fn identity(&self) -> Result<i32, &str> {
        self.id.ok_or(&self.stored_name)
    }

    /// Adds the fields of `kind` that it lacks, and says whether some part has another type. With
    /// `retypes`, such a part is replaced by a new column.
    pub(super) fn take(&mut self, kind: &Type, retypes: bool) -> bool {
        match (&mut self.kind, kind) {
            (Kind::Struct(own), Type::Struct(fields)) => {
                let mut differs = false;
                for field in fields {
                    match place_of(own, &field.name) {
                        Some(place) => differs |= own[place].take(&field.kind, retypes),
                        None => own.push(Self::of(&field.name, &field.kind)),
                    }
                }
                differs
            }
            (Kind::Array(own), Type::Array(item)) => own.take(item, retypes),
            (Kind::Map(pair), Type::Map(value)) => pair[1].take(value, retypes),
            (own, _) if *own == Kind::of(kind) => false,
            _ => {
                if retypes {
                    let notes = std::mem::take(&mut self.notes);
                    *self = Self { notes, ..Self::of(&self.name, kind) };
                }
                true
            }
        }
    }

    /// Gives new columns the ids and names by which files will know them.
    /// `reserved` are the names of Iceberg's partitions.
    pub(super) fn identify(
        columns: &mut [Self],
        flavor: Flavor,
        reserved: &[String],
        last_id: &mut i32,
    ) {
        if flavor == Flavor::Iceberg {
            let mut taken = reserved.iter().map(|it| it.to_lowercase()).collect();
            columns.iter().for_each(|it| it.note_old_paths("", &mut taken));
            columns.iter_mut().for_each(|it| it.choose_names("", true, &mut taken));
        }
        columns.iter_mut().for_each(|it| it.identify_one(flavor, true, last_id));
    }

    fn note_old_paths(&self, prefix: &str, taken: &mut HashSet<String>) {
        if self.id.is_some() {
            let path = prefix.to_owned() + &self.stored_name.to_lowercase();
            self.parts().iter().for_each(|it| it.note_old_paths(&format!("{path}."), taken));
            taken.insert(path);
        }
    }

    /// Iceberg knows each field by its dotted path, so `a.b` cannot stand beside a `b` in `a`. The
    /// newer of the two gets a suffix.
    fn choose_names(&mut self, prefix: &str, is_field: bool, taken: &mut HashSet<String>) {
        let path_of = |name: &str| prefix.to_owned() + &name.to_lowercase();
        if is_field && self.id.is_none() {
            let mut names = std::iter::once(self.name.clone())
                .chain((2..).map(|it| format!("{}_{it}", self.name)));
            self.stored_name =
                names.find(|it| self.is_free(&path_of(it), taken)).expect("they have no end");
        }
        let path = path_of(&self.stored_name);
        let (parts, are_fields) = self.parts_mut();
        parts.iter_mut().for_each(|it| it.choose_names(&format!("{path}."), are_fields, taken));
        taken.insert(path);
    }

    /// The items of lists and maps have fixed names, so their paths must be free too.
    fn is_free(&self, path: &str, taken: &HashSet<String>) -> bool {
        let is_part_free = |it: &Self| it.is_free(&format!("{path}.{}", it.name), taken);
        !taken.contains(path)
            && (matches!(self.kind, Kind::Struct(_)) || self.parts().iter().all(is_part_free))
    }

    fn identify_one(&mut self, flavor: Flavor, is_field: bool, last_id: &mut i32) {
        let is_mapped = flavor == Flavor::MappedDelta && is_field;
        if self.id.is_none() && (is_mapped || flavor == Flavor::Iceberg) {
            *last_id += 1;
            self.id = Some(*last_id);
            if is_mapped {
                self.stored_name = format!("col-{}", uuid::Uuid::new_v4());
            }
        }
        let (parts, are_fields) = self.parts_mut();
        parts.iter_mut().for_each(|it| it.identify_one(flavor, are_fields, last_id));
    }
}

/// The column with this name, or else one that differs only by case.
pub(super) fn place_of(columns: &[Column], name: &str) -> Option<usize> {
    place_among(columns.iter().map(|it| &it.name), name)
}

#[cfg(test)]
mod tests {
    use forebay_rows::parse_type;

    use super::*;

    fn taken(columns: &[Column], kind: &str, last_id: &mut i32) -> Vec<Column> {
        let mut columns = columns.to_vec();
        columns[0].take(&parse_type(kind).unwrap(), true);
        Column::identify(&mut columns, Flavor::Iceberg, &[], last_id);
        columns
    }

    #[test]
    fn a_new_field_extends_a_table_and_a_new_type_gets_a_new_id() {
        let (empty, last_id) = ([Column::new("c", Kind::Struct(Vec::new()))], &mut 0);
        let first = taken(&empty, "struct<a:bigint>", last_id);
        let second = taken(&first, "struct<b:array<json>,A:bigint>", last_id);
        assert_eq!(second[0].row_type().to_string(), "struct<a:bigint,b:array<string>>");
        assert!(Column::all_extend(&second, &first) && !Column::all_extend(&first, &second));

        let third = taken(&second, "struct<a:double>", last_id);
        assert_eq!(third[0].parts().iter().map(|it| it.id).collect::<Vec<_>>(), [Some(5), Some(3)]);
        assert!(!Column::all_extend(&third, &second));
    }
}
