//! What masks mean for a declared schema: the types that they give, and the other columns that read
//! the same value.

use std::sync::atomic::Ordering;

use forebay_core::settings::SettingError;

use super::mask::{Action, Mask, Masks, Segment, State, is_spelling_of};
use crate::schema::{ColumnSettings, Path, PathStep};
use crate::spec::PayloadSpec;
use crate::types::{Field, Type};

/// The keys from a document's root to a column's value, without XML's root element.
fn keys_to(column: &ColumnSettings, spec: &PayloadSpec) -> Vec<String> {
    let xml = spec.rules.xml();
    let own =
        Path { above_row: Some(0), steps: vec![PathStep::Key(column.name.clone())], is_key: false };
    let path = column.path.as_deref().and_then(|text| Path::parse(text, xml).ok()).unwrap_or(own);
    let around = &spec.rows[..path.above_row.map_or(0, |it| spec.rows.len().saturating_sub(it))];
    let steps = around.iter().chain(&path.steps).skip(xml.into());
    let keys =
        steps.filter_map(|it| if let PathStep::Key(key) = it { Some(key.clone()) } else { None });
    keys.chain(path.is_key.then(|| "~".to_owned())).collect()
}

impl Masks {
    /// The fields as they are once masked. It fails on a mask that names none of them.
    pub(super) fn declare(
        &mut self,
        spec: &PayloadSpec,
        columns: &[ColumnSettings],
        fields: &[Field],
    ) -> Result<Vec<Field>, SettingError> {
        self.cover_overlaps(spec, columns, fields);
        let masked = self.fields(fields, &self.start());
        // An unknown field may yet come to `_rescued`.
        match self.unmatched().next().filter(|_| spec.rescued_field().is_none()) {
            Some(name) => Err(SettingError::unknown("column", name, paths_of(fields, "")).at(name)),
            None => Ok(masked),
        }
    }

    /// Adds masks for the columns whose paths lead to, into or around a masked value.
    fn cover_overlaps(&mut self, spec: &PayloadSpec, columns: &[ColumnSettings], fields: &[Field]) {
        let keys: Vec<_> = columns.iter().map(|column| keys_to(column, spec)).collect();
        let mut in_documents = Self::default();
        for mask in &self.all {
            let is_named = |it: &(&ColumnSettings, &Vec<String>)| matches!(&mask.path[0], Segment::Key(name) if is_spelling_of(&it.0.name, name));
            let path = match columns.iter().zip(&keys).find(is_named) {
                Some((_, keys)) => keys
                    .iter()
                    .cloned()
                    .map(Segment::Key)
                    .chain(mask.path[1..].iter().cloned())
                    .collect(),
                None if mask.path[0] == Segment::Deep => mask.path.clone(),
                None => [vec![Segment::Deep], mask.path.clone()].concat(),
            };
            let path = if path.is_empty() { vec![Segment::Any] } else { path };
            in_documents.all.push(Mask::new(&mask.name, path, mask.action));
        }
        self.leaves.extend(
            in_documents.all.iter().filter_map(|it| Some((it.leaf()?.to_owned(), it.action))),
        );
        for (field, keys) in fields.iter().zip(&keys) {
            let (column, mut states) = (Segment::Key(field.name.clone()), in_documents.start());
            let mut add =
                |mask: &Mask, path| self.all.push(Mask::new(&mask.name, path, mask.action));
            for key in keys {
                let ended;
                (ended, states) = in_documents.step(&states, key);
                ended.into_iter().for_each(|mask| add(mask, vec![column.clone()]));
            }
            for (mask, at) in states.into_iter().map(|(mask, at)| (&in_documents.all[mask], at)) {
                match mask.leaf() {
                    Some(leaf) if !field.kind.is_scalar() => {
                        add(
                            mask,
                            vec![column.clone(), Segment::Deep, Segment::Key(leaf.to_owned())],
                        );
                    }
                    // An element's text has that of its children.
                    Some(leaf) if leaf.starts_with('@') => {}
                    _ if mask.path[at] != Segment::Deep => add(mask, vec![column.clone()]),
                    _ => {}
                }
            }
        }
    }

    pub(super) fn fields(&self, fields: &[Field], states: &[State]) -> Vec<Field> {
        let field = |field: &Field| match self.step(states, &field.name) {
            (Some(mask), _) if mask.action == Action::Drop => None,
            (Some(mask), _) if mask.action == Action::Null => {
                Some(Field::new(&field.name, field.kind.clone()))
            }
            (Some(_), _) => Some(Field::new(&field.name, as_text(&field.kind))),
            (None, inside) => {
                Some(Field { kind: self.kind(&field.kind, &inside), ..field.clone() })
            }
        };
        fields.iter().filter_map(field).collect()
    }

    fn kind(&self, kind: &Type, states: &[State]) -> Type {
        let masks = states.iter().map(|(mask, _)| &self.all[*mask]);
        match kind {
            Type::Array(item) => Type::Array(Box::new(self.kind(item, states))),
            Type::Struct(fields) => match self.fields(fields, states) {
                fields if fields.is_empty() => Type::Json,
                fields => Type::Struct(fields),
            },
            Type::Map(_) | Type::Json => {
                masks.clone().for_each(|mask| mask.has_matched.store(true, Ordering::Relaxed));
                // Some of its values may become text, and others not.
                let is_mixed = masks.clone().any(|it| it.action < Action::Null);
                match kind {
                    Type::Map(value) if is_mixed && **value != Type::String => {
                        Type::Map(Box::new(Type::Json))
                    }
                    _ => kind.clone(),
                }
            }
            _ => kind.clone(),
        }
    }
}

fn as_text(kind: &Type) -> Type {
    match kind {
        Type::Array(item) => Type::Array(Box::new(as_text(item))),
        Type::Json => Type::Json,
        _ => Type::String,
    }
}

fn paths_of(fields: &[Field], prefix: &str) -> Vec<String> {
    let paths = |field: &Field| {
        let (path, mut kind) = (format!("{prefix}{}", field.name), &field.kind);
        while let Type::Array(item) = kind {
            kind = item;
        }
        let inside = if let Type::Struct(fields) = kind {
            paths_of(fields, &format!("{path}."))
        } else {
            Vec::new()
        };
        [vec![path], inside].concat()
    };
    fields.iter().flat_map(paths).collect()
}
