//! Turns a column's value back into the value that its document had.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::{Array, StringArray, StructArray};
use forebay_core::Rejection;
use forebay_core::text::UTF_8;
use serde_json::value::RawValue;

use super::rescue::Trail;
use super::{Digits, TEXT};
use crate::Cells;
use crate::infer::{Form, Shape};
use crate::json::JsonReader;
use crate::reader::{KeyKind, Kind, Read, Scalar};
use crate::schema::{Path, PathStep};
use crate::tape::Tape;
use crate::text::BodyText;
use crate::types::Type;

/// A row's values as they were written, by their paths.
#[derive(Clone, Default)]
pub(super) struct Texts<'a> {
    pub(super) rescued: BTreeMap<String, &'a RawValue>,
    pub(super) originals: BTreeMap<String, &'a RawValue>,
}

impl Texts<'_> {
    pub(super) fn keys(&self) -> impl Iterator<Item = &String> {
        self.rescued.keys().chain(self.originals.keys())
    }

    fn is_empty(&self) -> bool {
        self.rescued.is_empty() && self.originals.is_empty()
    }
}

pub(super) fn entries(column: Option<&StringArray>, row: usize) -> BTreeMap<String, &RawValue> {
    let Some(json) = column.filter(|it| it.is_valid(row)).map(|it| it.value(row)) else {
        return BTreeMap::new();
    };
    serde_json::from_str(json).unwrap_or_default()
}

/// Puts a column's value on a tape as its document had it. It takes the texts that it uses.
pub(super) struct Restorer<'a, 'b> {
    pub(super) tape: &'a mut Tape,
    pub(super) texts: &'a mut Texts<'b>,
}

impl Restorer<'_, '_> {
    /// `to` is `None` inside what has become `json`.
    pub(super) fn value(
        &mut self,
        array: &dyn Array,
        row: usize,
        from: &Shape,
        to: Option<&Shape>,
        trail: &Trail<'_>,
    ) -> Read {
        let cell = Cells::new(array).get(row);
        let written = if self.texts.is_empty() { None } else { self.text_at(cell, &trail.path()) };
        let json = match (&from.form, cell) {
            (Form::Scalar(Type::Json), Some(Scalar::Text(json))) => Some(json),
            _ => None,
        };
        let is_text =
            matches!(cell, Some(Scalar::Text(_))) && json.is_none_or(|it| it.starts_with('"'));
        // Only XML widens one value to a list, or text to a struct.
        match to.map(|it| &it.form) {
            _ if cell == Some(Scalar::Null) => {}
            Some(Form::Array(item)) if !matches!(from.form, Form::Array(_)) => {
                return self.list_of_one(array, row, from, item, trail);
            }
            Some(Form::Struct(fields)) if is_text && !fields.is_empty() => {
                self.tape.begin(Kind::Object)?;
                if !fields.keyed(TEXT).is_empty() {
                    self.tape.key(TEXT, KeyKind::Plain);
                    self.value(array, row, from, None, trail)?;
                }
                self.tape.end();
                return Ok(());
            }
            _ => {}
        }
        match (written.as_deref().or(json), cell) {
            (Some(json), _) => self.json(json),
            (_, Some(Scalar::Double(value))) if value.is_finite() => {
                self.tape.scalar(Scalar::Number(&numeral(value, to)));
                Ok(())
            }
            (_, Some(scalar)) => {
                self.tape.scalar(scalar);
                Ok(())
            }
            (_, None) => self.nested(array, row, from, to, trail),
        }
    }

    fn text_at(&mut self, cell: Option<Scalar<'_>>, path: &str) -> Option<String> {
        let original = self.texts.originals.remove(path);
        // Beside a value, `_rescued` has its exact digits, or else an earlier value of its key.
        let is_same = |it: &&&RawValue| match cell {
            Some(Scalar::Null) => true,
            Some(Scalar::Double(value)) => it.get().parse() == Ok(value),
            Some(Scalar::Decimal { unscaled, scale }) => {
                Digits::parse(it.get()).and_then(|it| it.rounded(scale)) == Some(unscaled)
            }
            _ => false,
        };
        let has_rescued = self.texts.rescued.get(path).filter(is_same).is_some();
        let rescued = if has_rescued { self.texts.rescued.remove(path) } else { None };
        rescued.or(original).map(|it| it.get().to_owned())
    }

    fn json(&mut self, json: &str) -> Read {
        let text = BodyText::decode(json.as_bytes(), UTF_8)?;
        self.tape.copy_from(&mut JsonReader::new(&text, &mut String::new()))
    }

    /// An element, and then its repeats, which version 0.1 rescued.
    fn list_of_one(
        &mut self,
        array: &dyn Array,
        row: usize,
        from: &Shape,
        item: &Shape,
        trail: &Trail<'_>,
    ) -> Read {
        self.tape.begin(Kind::Array)?;
        self.value(array, row, from, Some(item), trail)?;
        for index in 1.. {
            let Some(json) = self.texts.rescued.remove(&Trail::Index(trail, index).path()) else {
                break;
            };
            self.json(json.get())?;
        }
        self.tape.end();
        Ok(())
    }

    fn nested(
        &mut self,
        array: &dyn Array,
        row: usize,
        from: &Shape,
        to: Option<&Shape>,
        trail: &Trail<'_>,
    ) -> Read {
        let within = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
        self.tape.begin(if matches!(from.form, Form::Array(_)) {
            Kind::Array
        } else {
            Kind::Object
        })?;
        match &from.form {
            Form::Array(item) => {
                let list = array.as_list::<i32>();
                for (index, at) in within(list.value_offsets()).enumerate() {
                    self.value(list.values(), at, item, part(to, ""), &Trail::Index(trail, index))?;
                }
            }
            Form::Map(value) => {
                let map = array.as_map();
                let keys = map.keys().as_string_opt::<i32>();
                let keys = keys.ok_or_else(|| Rejection::new("a map's keys are not text"))?;
                for at in within(map.value_offsets()) {
                    self.tape.key(keys.value(at), KeyKind::Plain);
                    self.value(
                        map.values(),
                        at,
                        value,
                        part(to, ""),
                        &Trail::Key(trail, keys.value(at)),
                    )?;
                }
            }
            _ => self.fields(array.as_struct(), row, from, to, trail)?,
        }
        self.tape.end();
        Ok(())
    }

    fn fields(
        &mut self,
        array: &StructArray,
        row: usize,
        from: &Shape,
        to: Option<&Shape>,
        trail: &Trail<'_>,
    ) -> Read {
        for (field, column) in from.parts().iter().zip(array.columns()) {
            if column.is_valid(row) {
                self.tape.key(field.key(), KeyKind::Plain);
                self.value(
                    column,
                    row,
                    field,
                    part(to, field.key()),
                    &Trail::Key(trail, field.key()),
                )?;
            }
        }
        if self.texts.is_empty() {
            return Ok(());
        }
        // What is left are its explicit nulls, and the fields that no column held.
        let path = trail.path();
        let is_filled = |key: &str| {
            from.parts()
                .iter()
                .zip(array.columns())
                .any(|it| it.0.key() == key && it.1.is_valid(row))
        };
        let mut others = take_fields(&mut self.texts.originals, &path, is_filled);
        others.extend(take_fields(&mut self.texts.rescued, &path, is_filled));
        others.into_iter().try_for_each(|(key, json)| {
            self.tape.key(&key, KeyKind::Plain);
            self.json(json.get())
        })
    }
}

/// The shape of a field, or of the items.
fn part<'a>(shape: Option<&'a Shape>, key: &str) -> Option<&'a Shape> {
    match &shape?.form {
        Form::Array(item) | Form::Map(item) => Some(item),
        Form::Struct(fields) => {
            let places = fields.keyed(key);
            let exact = places.iter().find(|it| fields[**it].key() == key);
            exact.or(places.first()).map(|it| &fields[*it])
        }
        _ => None,
    }
}

/// A double's shortest digits, with no point if it is whole and becomes text.
fn numeral(value: f64, to: Option<&Shape>) -> String {
    match to.map(|it| &it.form) {
        Some(Form::Scalar(Type::Double)) if value.abs() >= 1e15 => format!("{value:e}"),
        _ => value.to_string(),
    }
}

/// Takes the texts of the fields of the object at `path`, by their keys.
fn take_fields<'a>(
    texts: &mut BTreeMap<String, &'a RawValue>,
    path: &str,
    is_filled: impl Fn(&str) -> bool,
) -> BTreeMap<String, &'a RawValue> {
    let key_of = |own: &str| {
        let steps = Path::parse(&format!("${}", &own[path.len()..]), false).ok()?.steps;
        let [PathStep::Key(key)] = &steps[..] else { return None };
        (Trail::Key(&Trail::Root(path), key).path() == own && !is_filled(key)).then(|| key.clone())
    };
    let inside =
        texts.range(path.to_owned()..).map(|it| it.0).take_while(|it| it.starts_with(path));
    let found: Vec<_> = inside.filter_map(|own| Some((key_of(own)?, own.clone()))).collect();
    found.into_iter().filter_map(|(key, own)| Some((key, texts.remove(&own)?))).collect()
}
