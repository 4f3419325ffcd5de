//! The fields of a struct, or the columns of a table, found by key or by name.

use std::collections::{HashMap, HashSet};
use std::ops::Deref;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::{Role, Shape};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Fields {
    shapes: Vec<Shape>,
    /// Made by the first look-up.
    #[serde(skip)]
    index: OnceLock<Box<Index>>,
}

/// Places by their keys and names in lower case.
#[derive(Debug, Clone, Default)]
struct Index {
    by_key: HashMap<String, Vec<usize>>,
    by_name: HashMap<String, Vec<usize>>,
}

impl Index {
    fn add(&mut self, place: usize, shape: &Shape) {
        self.by_key.entry(shape.key().to_lowercase()).or_default().push(place);
        self.by_name.entry(shape.name.to_lowercase()).or_default().push(place);
    }
}

impl Fields {
    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Box::<Index>::default();
            self.shapes.iter().enumerate().for_each(|(place, shape)| index.add(place, shape));
            index
        })
    }

    /// Their names and keys must stay as they are; [`edit`](Self::edit) may change those.
    pub(crate) fn shapes_mut(&mut self) -> &mut [Shape] {
        &mut self.shapes
    }

    pub(crate) fn edit(&mut self) -> &mut Vec<Shape> {
        self.index.take();
        &mut self.shapes
    }

    pub(crate) fn push(&mut self, shape: Shape) -> usize {
        let place = self.shapes.len();
        if let Some(index) = self.index.get_mut() {
            index.add(place, &shape);
        }
        self.shapes.push(shape);
        place
    }

    /// The place of the field with this name, or else of one that differs only by case.
    pub(crate) fn named(&self, name: &str) -> Option<usize> {
        let places = self.index().by_name.get(&name.to_lowercase())?;
        places.iter().find(|it| self.shapes[**it].name == name).or(places.first()).copied()
    }

    /// The places that a key could have, whatever its case.
    pub(crate) fn keyed(&self, key: &str) -> &[usize] {
        self.index().by_key.get(&key.to_lowercase()).map_or(&[], Vec::as_slice)
    }

    /// For each field of one object, the field that takes it: the one with its key, or else one
    /// that differs only by case and is not taken by another of the object's.
    pub(crate) fn places_of(&self, object: &[Shape], minds_case: bool) -> Vec<Option<usize>> {
        let exact = |new: &Shape| {
            let is_it = |own: &Shape| own.key() == new.key() && own.role == new.role;
            self.keyed(new.key()).iter().copied().find(|it| is_it(&self.shapes[*it]))
        };
        let mut places: Vec<_> = object.iter().map(exact).collect();
        if minds_case {
            return places;
        }
        let mut taken: HashSet<usize> = places.iter().flatten().copied().collect();
        for (new, place) in object.iter().zip(&mut places).filter(|(_, place)| place.is_none()) {
            let mut alike = self.keyed(new.key()).iter().copied();
            let has_own = |it: usize| {
                self.shapes[it].role == Role::Unbound && self.shapes[it].name == new.name
            };
            if !alike.clone().any(has_own) {
                *place = alike.find(|it| self.shapes[*it].role == new.role && taken.insert(*it));
            }
        }
        places
    }
}

impl Deref for Fields {
    type Target = [Shape];

    fn deref(&self) -> &[Shape] {
        &self.shapes
    }
}

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        self.shapes == other.shapes
    }
}

impl FromIterator<Shape> for Fields {
    fn from_iter<T: IntoIterator<Item = Shape>>(shapes: T) -> Self {
        Self { shapes: shapes.into_iter().collect(), index: OnceLock::new() }
    }
}

impl IntoIterator for Fields {
    type Item = Shape;
    type IntoIter = std::vec::IntoIter<Shape>;

    fn into_iter(self) -> Self::IntoIter {
        self.shapes.into_iter()
    }
}
