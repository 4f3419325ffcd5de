//! Widens a shape so that it also holds the values of another.
//!
//! Where a hold or a column's age forbids that, the shape stays as it is. The values then fit it as
//! they would fit a declared column, or their message is rejected.

use std::mem::take;

use super::{Change, Fields, Form, Hold, Role, Shape, wider};
use crate::limits::{MAX_COLUMNS, MAX_DATA_KEYS, MAX_FIELDS, MAX_KEY_BYTES, MAX_TYPE_DEPTH};
use crate::table::{Names, TEXT};
use crate::types::{Field, Type};

const JSON: Form = Form::Scalar(Type::Json);

#[derive(Clone)]
pub(crate) struct Joiner {
    pub(crate) xml: bool,
    /// How many more leaf columns the schema may gain.
    pub(crate) room: usize,
    /// A list or object at this depth is kept as `json`.
    pub(crate) max_depth: usize,
    /// Whether a null alone makes a field.
    pub(crate) keeps_nulls: bool,
    /// Whether holds and ages are ignored.
    pub(crate) is_forced: bool,
    /// Whether keys that differ by case never share a field.
    pub(crate) minds_case: bool,
    /// Names that no new column gets.
    pub(crate) reserved: Vec<&'static str>,
    /// The holds of columns that are not there yet.
    pub(crate) holds: Vec<(String, Hold)>,
    /// The types of columns that are not there yet, where they are given.
    pub(crate) typed: Vec<Field>,
    /// A row that would take the table past this many columns adds none.
    pub(crate) max_columns: usize,
    /// Set when a field is added, and when one changes its type.
    pub(crate) has_added: bool,
    pub(crate) has_retyped: bool,
    /// Set when a key gets a field beside one that differs only by case, and took its values so far.
    pub(crate) has_split: bool,
}

impl Joiner {
    pub(crate) fn new(xml: bool) -> Self {
        Self {
            xml,
            room: MAX_COLUMNS,
            // Any XML element may yet become a list, so each counts as two levels.
            max_depth: if xml { MAX_TYPE_DEPTH / 2 - 1 } else { MAX_TYPE_DEPTH },
            keeps_nulls: false,
            is_forced: false,
            minds_case: false,
            reserved: Vec::new(),
            holds: Vec::new(),
            typed: Vec::new(),
            max_columns: usize::MAX,
            has_added: false,
            has_retyped: false,
            has_split: false,
        }
    }

    pub(crate) fn forced(xml: bool) -> Self {
        Self { is_forced: true, ..Self::new(xml) }
    }

    /// Joins a row's fields, its own first, into a table's columns.
    pub(crate) fn row(&mut self, columns: &mut Fields, row: Vec<Shape>) {
        let places = columns.places_of(&row, self.minds_case);
        let is_new = |(new, place): &(&Shape, &Option<usize>)| {
            let is_unbound = |it: usize| columns[it].role == Role::Unbound;
            place.is_none()
                && new.form != Form::Void
                && !columns.named(&new.name).is_some_and(is_unbound)
        };
        let added = row.iter().zip(&places).filter(is_new).count();
        if added == 0 || columns.len() + added <= self.max_columns {
            self.fields(columns, row, places, 0);
        }
    }

    pub(crate) fn join(&mut self, shape: &mut Shape, mut new: Shape, depth: usize) {
        let is_xml_list = self.xml && matches!(new.form, Form::Array(_));
        if depth >= self.max_depth
            && new.form.is_nested()
            && !shape.form.is_nested()
            && !is_xml_list
        {
            new.form = JSON;
        }
        if new.form == Form::Void || !self.make_alike(shape, &mut new, depth) {
            return;
        }
        shape.seen = shape.seen.plus(new.seen);
        match (&mut shape.form, new.form) {
            (Form::Array(item), Form::Array(new)) => {
                self.join(item, *new, depth + usize::from(!self.xml));
            }
            (Form::Map(value), Form::Map(new)) => self.join(value, *new, depth + 1),
            (Form::Map(value), Form::Struct(new)) => {
                new.into_iter().for_each(|field| self.join(value, field, depth + 1));
            }
            (Form::Struct(_), Form::Struct(new)) => self.object(shape, new, depth),
            _ => {}
        }
    }

    /// Changes either of the two until the first can take the second, and says whether it can.
    fn make_alike(&mut self, shape: &mut Shape, new: &mut Shape, depth: usize) -> bool {
        if self.xml && shape.form != Form::Void && !self.make_elements_alike(shape, new) {
            return false;
        }
        if new.seen.is_fraction_text
            && matches!(&shape.form, Form::Scalar(kind) if kind.is_number())
            && !(self.is_forced || shape.hold.allows(Change::Scalar, shape.age()))
        {
            new.form = Form::Scalar(Type::Double);
        }
        let form = match (&shape.form, &new.form) {
            (Form::Array(_), Form::Array(_))
            | (Form::Map(_), Form::Map(_) | Form::Struct(_))
            | (Form::Struct(_), Form::Struct(_))
            | (Form::Scalar(_) | Form::Placeholders, Form::Placeholders)
            | (Form::Scalar(Type::Json), _) => return true,
            (Form::Struct(_), Form::Placeholders) if self.xml => return true,
            (Form::Struct(_), Form::Map(_)) => return self.make_map(shape, depth),
            // Text is text in any file, so these two need no rewrite.
            (Form::Void | Form::Placeholders, Form::Placeholders | Form::Scalar(Type::String)) => {
                shape.form = new.form.clone();
                self.has_retyped = true;
                return true;
            }
            (Form::Void, _) if matches!(shape.hold, Hold::Frozen(_)) && !self.is_forced => JSON,
            (Form::Void, Form::Array(_)) => Form::Array(Box::default()),
            (Form::Void, Form::Map(_)) => Form::Map(Box::default()),
            (Form::Void, Form::Struct(_)) => Form::Struct(Fields::default()),
            (Form::Void | Form::Placeholders, Form::Scalar(_)) => new.form.clone(),
            (Form::Scalar(own), Form::Scalar(kind)) => {
                match wider(own, kind, shape.seen.or(new.seen)) {
                    wider if wider == *own => return true,
                    wider => Form::Scalar(wider),
                }
            }
            _ => JSON,
        };
        let change = match &form {
            Form::Scalar(kind) if !shape.form.is_nested() => Change::between(&shape.kind(), kind),
            _ => Change::Nesting,
        };
        let is_allowed = self.retypes(shape, change);
        if is_allowed {
            shape.form = form;
        }
        is_allowed
    }

    /// In XML one element is a list of one, and text is an element with nothing else.
    fn make_elements_alike(&mut self, shape: &mut Shape, new: &mut Shape) -> bool {
        let wrapped = |inner: &mut Shape, name: &str| {
            let (form, seen) = (take(&mut inner.form), inner.seen);
            Shape { name: name.to_owned(), form, seen, ..Shape::default() }
        };
        let as_struct = |text: &mut Shape| {
            let field = Some(wrapped(text, TEXT)).filter(|it| it.form != Form::Placeholders);
            Form::Struct(field.into_iter().collect())
        };
        match (&shape.form, &new.form) {
            (Form::Array(_), Form::Array(_)) => {}
            (Form::Array(_), _) => new.form = Form::Array(Box::new(wrapped(new, ""))),
            (_, Form::Array(_)) => {
                if !self.retypes(shape, Change::Nesting) {
                    return false;
                }
                shape.form = Form::Array(Box::new(wrapped(shape, "")));
            }
            (Form::Struct(_), Form::Scalar(Type::String)) => new.form = as_struct(new),
            (Form::Placeholders | Form::Scalar(Type::String), Form::Struct(_)) => {
                if !self.retypes(shape, Change::Nesting) {
                    return false;
                }
                shape.form = as_struct(shape);
            }
            _ => {}
        }
        true
    }

    /// Whether the shape may change so. If it may, the caller changes it.
    fn retypes(&mut self, shape: &Shape, change: Change) -> bool {
        let is_allowed = self.is_forced || shape.hold.allows(change, shape.age());
        self.has_retyped |= is_allowed;
        is_allowed
    }

    /// Turns a struct into a map of its fields.
    fn make_map(&mut self, shape: &mut Shape, depth: usize) -> bool {
        if !self.retypes(shape, Change::Nesting) {
            return false;
        }
        self.room += shape.leaves() - 1;
        let (mut value, was_forced) = (Shape::default(), self.is_forced);
        self.is_forced = true;
        if let Form::Struct(fields) = take(&mut shape.form) {
            fields.into_iter().for_each(|field| self.join(&mut value, field, depth + 1));
        }
        self.is_forced = was_forced;
        shape.form = Form::Map(Box::new(value));
        true
    }

    fn object(&mut self, shape: &mut Shape, new: Fields, depth: usize) {
        let Form::Struct(fields) = &shape.form else { return };
        let places = fields.places_of(&new, self.minds_case);
        let added =
            new.iter().zip(&places).filter(|(new, place)| place.is_none() && self.adds(new));
        let added: Vec<&Shape> = added.map(|(new, _)| new).collect();
        let (was_empty, has_added) = (fields.is_empty(), !added.is_empty());
        if has_added && !self.xml {
            let is_too_wide = fields.len() + added.len() > MAX_FIELDS;
            let data_keys = fields.iter().chain(added).filter(|it| is_data(it.key())).count();
            if (is_too_wide || data_keys > MAX_DATA_KEYS) && self.make_map(shape, depth) {
                return self.join(
                    shape,
                    Shape { form: Form::Struct(new), ..Shape::default() },
                    depth,
                );
            }
            if is_too_wide {
                return;
            }
        }
        let Form::Struct(fields) = &mut shape.form else { return };
        // Its first field takes the place of the `json` column that it was.
        self.room += usize::from(was_empty && has_added);
        self.has_retyped |= was_empty && has_added;
        self.fields(fields, new.into_iter().collect(), places, depth + 1);
        if fields.is_empty() && has_added {
            self.room -= 1;
            shape.form = JSON;
        }
    }

    fn adds(&self, new: &Shape) -> bool {
        new.form != Form::Void || self.keeps_nulls
    }

    fn fields(
        &mut self,
        fields: &mut Fields,
        object: Vec<Shape>,
        mut places: Vec<Option<usize>>,
        depth: usize,
    ) {
        // A column that nothing fills yet goes to the field that spells it exactly.
        for (new, place) in object.iter().zip(&mut places).filter(|it| it.1.is_none()) {
            let is_its =
                |it: usize| fields[it].role == Role::Unbound && fields[it].name == new.name;
            if fields.named(&new.name).is_some_and(is_its) {
                *place = self.place_for(fields, new, depth == 0);
            }
        }
        let known = fields.len();
        for (new, place) in object.into_iter().zip(places) {
            if let Some(place) = place {
                self.join(&mut fields.shapes_mut()[place], new, depth);
            } else if let Some(place) = self.place_for(fields, &new, depth == 0) {
                self.has_split |= fields.keyed(new.key()).iter().any(|it| *it < known.min(place));
                // A new field has no column yet, so its types are not changes.
                let has_retyped = self.has_retyped;
                self.join(&mut fields.shapes_mut()[place], new, depth);
                self.has_retyped = has_retyped;
            }
        }
    }

    /// Gives a new field the first name that is free, or that the table has and nothing fills.
    fn place_for(&mut self, fields: &mut Fields, new: &Shape, is_column: bool) -> Option<usize> {
        if new.role == Role::Own && new.key().len() > MAX_KEY_BYTES {
            return None;
        }
        let is_open = |name: &String| {
            !(is_column && self.reserved.iter().any(|it| it.eq_ignore_ascii_case(name)))
                && fields.named(name).is_none_or(|it| fields[it].role == Role::Unbound)
        };
        let name = Names::candidates(&new.name).find(is_open)?;
        let key_for = |name: &str| (new.key() != name).then(|| new.key().to_owned());
        if let Some(place) = fields.named(&name) {
            let column = &mut fields.edit()[place];
            (column.role, column.key) = (new.role, key_for(&column.name));
            self.has_added = true;
            return Some(place);
        }
        if !self.adds(new) {
            return None;
        }
        self.room = self.room.checked_sub(1)?;
        self.has_added = true;
        if let Some(field) = self.typed.iter().find(|it| is_column && it.name == new.name) {
            let mut shape =
                Shape { key: key_for(&name), is_declared: true, ..Shape::new(&name, &field.kind) };
            if self.max_depth == 0 {
                shape = shape.flattened();
            }
            shape.hold(&Hold::Declared);
            return Some(fields.push(shape));
        }
        let held = self.holds.iter().find(|it| is_column && it.0.eq_ignore_ascii_case(&name));
        let hold = held.map_or(Hold::Free, |it| it.1.clone());
        Some(fields.push(Shape {
            key: key_for(&name),
            name,
            role: new.role,
            hold,
            ..Shape::default()
        }))
    }
}

/// Whether a key looks like an id, a date, an address or a path, and not like a field's name.
fn is_data(key: &str) -> bool {
    key.contains(|it: char| it.is_ascii_digit() || matches!(it, '@' | '/'))
}
