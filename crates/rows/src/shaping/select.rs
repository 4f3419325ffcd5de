//! `select`: the columns that it names, and the row that it makes of another.

use forebay_core::settings::SettingError;
use forebay_sql::{Context, Item, Step, parse_item};

use super::cells::{Manner, put_field};
use super::changes::Gap;
use super::documents::{Documents, Row, is_alike, name_of};
use super::evaluate::{Formula, Values};
use super::input::{Input, Scope};
use crate::envelope::{Part, is_reserved};
use crate::reader::{KeyKind, Kind, Read, Scalar, Stop};
use crate::table::Inherited;
use crate::types::{Field, Type};

pub(super) struct Selection {
    pub(super) columns: Vec<Column>,
    /// What `*` leaves out: the exceptions, and the names that other entries give.
    taken: Vec<String>,
    /// The message's own columns that are kept.
    pub(super) parts: Vec<(Field, Part)>,
}

pub(super) enum Column {
    /// `*`.
    Rest,
    /// It has no `kind` if that is inferred.
    Named { name: String, value: Value, kind: Option<Type> },
}

pub(super) enum Value {
    Copied(Input),
    Computed(Box<Formula>),
}

impl Value {
    pub(super) fn inputs(&self) -> &[Input] {
        match self {
            Self::Copied(input) => std::slice::from_ref(input),
            Self::Computed(formula) => &formula.inputs,
        }
    }
}

impl Selection {
    pub(super) fn new(
        entries: &[String],
        scope: &Scope<'_>,
        context: &Context,
    ) -> Result<Self, SettingError> {
        if entries.is_empty() {
            return Err(
                SettingError::new("this names no column").help("list some, or remove `select`")
            );
        }
        let mut selection = Self { columns: Vec::new(), taken: Vec::new(), parts: Vec::new() };
        let mut except = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            selection.add(entry, &mut except, scope, context).map_err(|error| error.at(index))?;
        }
        selection.taken.extend(except);
        if selection.has_rest() {
            let rest = scope.parts.iter().filter(|it| selection.is_in_rest(&it.0.name)).cloned();
            selection.parts = rest.chain(selection.parts.clone()).collect();
        }
        Ok(selection)
    }

    fn add(
        &mut self,
        entry: &str,
        left_out: &mut Vec<String>,
        scope: &Scope<'_>,
        context: &Context,
    ) -> Result<(), SettingError> {
        let (expression, alias) = match parse_item(entry)? {
            Item::All { .. } if self.has_rest() => {
                return Err(SettingError::new("`*` comes twice"));
            }
            Item::All { except } => {
                let known = scope.names();
                let is_unknown = |name: &&String| {
                    scope.fields.is_some() && !known.iter().any(|it| is_alike(it, name))
                };
                if let Some(name) = except.iter().find(is_unknown) {
                    return Err(SettingError::unknown("column", name, known));
                }
                *left_out = except;
                self.columns.push(Column::Rest);
                return Ok(());
            }
            Item::Value { expression, alias } => (*expression, alias),
        };
        let input = expression.as_reference().map(|it| scope.resolve(it)).transpose()?;
        let own_name = input.as_ref().and_then(|it| match it.reference.steps.last() {
            Some(Step::Key(key)) => Some(key.clone()),
            Some(Step::Index(_)) => None,
            None => Some(scope.spelling(&it.reference.column).to_owned()),
        });
        let is_whole = |it: &&Input| {
            it.reference.steps.is_empty()
                && alias.as_ref().is_none_or(|alias| Some(alias) == own_name.as_ref())
        };
        let part = input.as_ref().filter(is_whole).and_then(|it| it.part);
        let name = alias.or(own_name).ok_or_else(|| {
            SettingError::new("this column has no name")
                .help(format!("write `{} as NAME`", entry.trim()))
        })?;
        if self.taken.iter().any(|it| is_alike(it, &name)) {
            return Err(SettingError::new(format!("`{name}` is an earlier column's name too"))
                .help("give it another with `as`"));
        }
        self.taken.push(name.clone());
        if let Some(part) = part {
            self.parts.push((Field::new(name, part.kind()), part));
            return Ok(());
        }
        if name.is_empty() || is_reserved(&name.to_lowercase()) {
            return Err(SettingError::new(format!("a column cannot be called {name:?}"))
                .help("give it another name with `as`"));
        }
        let (kind, value) = match input.filter(|it| it.part.is_none()) {
            Some(input) => (input.kind.clone(), Value::Copied(input)),
            None => {
                let formula = Formula::new(expression, "select", scope)?;
                (formula.check(context)?, Value::Computed(Box::new(formula)))
            }
        };
        self.columns.push(Column::Named { name, value, kind });
        Ok(())
    }

    pub(super) fn has_rest(&self) -> bool {
        self.columns.iter().any(|it| matches!(it, Column::Rest))
    }

    pub(super) fn is_in_rest(&self, name: &str) -> bool {
        !self.taken.iter().any(|it| is_alike(name, it))
    }

    /// Those that are not in `*`.
    pub(super) fn named(&self) -> impl Iterator<Item = (&str, &Value, Option<&Type>)> {
        self.columns.iter().filter_map(|column| match column {
            Column::Named { name, value, kind } => Some((name.as_str(), value, kind.as_ref())),
            Column::Rest => None,
        })
    }

    /// The name under which it gives a column, or something made of that alone under the same name.
    pub(super) fn name_of<'a>(&'a self, column: &'a str) -> Option<&'a str> {
        if self.has_rest() && self.is_in_rest(column) {
            return Some(column);
        }
        let is_it = |input: &Input| {
            input.reference.steps.is_empty() && is_alike(&input.reference.column, column)
        };
        let made_of_it =
            || self.named().filter(|it| matches!(it.1.inputs(), [only] if is_it(only)));
        let same = made_of_it().find(|it| is_alike(it.0, column));
        same.or_else(|| made_of_it().find(|it| matches!(it.1, Value::Copied(_)))).map(|it| it.0)
    }

    /// The fields that it makes of these, as far as their types are known.
    pub(super) fn fields(&self, fields: &[Field]) -> Vec<Field> {
        let of_column = |column: &Column| match column {
            Column::Rest => fields.iter().filter(|it| self.is_in_rest(&it.name)).cloned().collect(),
            Column::Named { name, value: Value::Copied(input), .. }
                if input.reference.steps.is_empty() =>
            {
                let field = fields.iter().find(|it| is_alike(&it.name, &input.reference.column));
                Vec::from_iter(field.map(|it| Field {
                    name: name.clone(),
                    key: None,
                    ..it.clone()
                }))
            }
            Column::Named { name, kind, .. } => {
                Vec::from_iter(kind.clone().map(|it| Field::new(name, it)))
            }
        };
        self.columns.iter().flat_map(of_column).collect()
    }

    /// Adds the copy to `out`. `values` are those of its columns, and `shared` as in a mask's.
    /// `gap` tells the columns that have no value in this row.
    pub(super) fn row(
        &self,
        from: &Documents,
        (row, index): (&Row, usize),
        values: &[Option<Values>],
        gap: impl Fn(&str, &Value) -> Read<Option<Gap>>,
        out: &mut Documents,
        shared: Option<&Row>,
    ) -> Read<Row> {
        let (tape, mut copy) =
            (&mut out.tape, Row { outer: 0..0, rescued: 0..0, is_bare: false, ..row.clone() });
        copy.at = tape.len();
        tape.begin(Kind::Object)?;
        for (column, values) in self.columns.iter().zip(values) {
            // Each column may copy the same large value.
            tape.check_message(0)?;
            if let Column::Named { name, value, .. } = column
                && let Some(gap) = gap(name, value)?
            {
                if let Gap::Null = gap {
                    tape.key(name, KeyKind::Plain);
                    tape.scalar(Scalar::Null);
                }
                continue;
            }
            match column {
                Column::Rest => from.copy_fields(row, tape, |key| self.is_in_rest(key))?,
                Column::Named { name, value: Value::Copied(input), .. } => {
                    from.copy_field(name, &input.find(from, row)?, tape)?
                }
                Column::Named { name, kind, .. } => {
                    let (array, at) =
                        values.as_ref().and_then(|it| it.get(index)).ok_or(Stop::Full)?;
                    let manner =
                        Manner { is_inferred: kind.is_none(), is_xml: from.is_xml, is_json: false };
                    put_field(tape, name, array, at, manner)?;
                }
            }
        }
        tape.end();
        if !self.has_rest() {
            return Ok(copy);
        }
        let first = out.outer.len();
        let outer = from.outer[row.outer.clone()].iter().filter(|_| shared.is_none());
        for outer in outer.filter(|it| self.is_in_rest(name_of(it).0)) {
            out.outer.push(Inherited { place: tape.place(), ..outer.clone() });
            tape.copy_from(&mut from.tape.reader_at(outer.place.at))?;
        }
        copy.outer = shared.map_or(first..out.outer.len(), |it| it.outer.clone());
        let first = out.rescued.len();
        let is_kept = |(path, _): &&(String, _)| self.is_in_rest(first_key(path));
        out.rescued.extend(from.rescued[row.rescued.clone()].iter().filter(is_kept).cloned());
        Ok(Row { rescued: first..out.rescued.len(), ..copy })
    }
}

/// The column that a path in `_rescued` starts with.
fn first_key(path: &str) -> &str {
    let rest = path.trim_start_matches(|it| it != '.' && it != '[');
    match rest.strip_prefix("['") {
        Some(quoted) => quoted.split("']").next(),
        None => rest.split(['.', '[', '#']).nth(1),
    }
    .unwrap_or_default()
}
