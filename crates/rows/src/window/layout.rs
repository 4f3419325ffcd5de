//! A window's definition together with the types of its columns. It is stored with the open
//! windows, which can thus be read whatever has become of the config.

use forebay_core::settings::SettingError;
use serde::{Deserialize, Serialize};

use super::typing::{field_named, key_field};
use super::{Aggregate, BOUND_NAMES, Function, Shape, Watermark, Window};
use crate::infer::{Change, Seen, wider};
use crate::types::{Field, Type};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Layout {
    /// The event time's column.
    pub(super) time: Option<String>,
    pub(super) spans: Spans,
    pub(super) by: Vec<Field>,
    pub(super) measures: Vec<Measure>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Spans {
    Fixed { size_us: i64, slide_us: i64 },
    Session { gap_us: i64 },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Measure {
    pub(super) function: Function,
    pub(super) column: Option<Field>,
    pub(super) result: Field,
}

/// The cast is exact, since the config limits a span to 100 years.
pub(super) fn micros(span: std::time::Duration) -> i64 {
    span.as_micros() as i64
}

impl Measure {
    fn new(aggregate: &Aggregate, input: &[Field]) -> Result<Self, SettingError> {
        let column = aggregate.column.as_ref().map(|name| field_named(input, name)).transpose()?;
        let result = Field::new(&aggregate.name, aggregate.result_type(column.as_ref())?);
        Ok(Self { function: aggregate.function, column, result })
    }

    /// Whether `new` reads a wider number, to which the running values can be converted.
    pub(super) fn widens_to(&self, new: &Self) -> bool {
        let Some((old, new)) = self.column.as_ref().zip(new.column.as_ref()) else { return false };
        let is_wider =
            old.kind != new.kind && wider(&old.kind, &new.kind, Seen::default()) == new.kind;
        is_wider && Change::between(&old.kind, &new.kind) == Change::Number
    }
}

impl Layout {
    pub(super) fn new(
        watermark: &Watermark,
        window: &Window,
        input: &[Field],
    ) -> Result<Self, SettingError> {
        let (mut by, mut measures) = (Vec::new(), Vec::new());
        for (index, name) in window.by.iter().enumerate() {
            by.push(key_field(input, name).map_err(|it| it.at(index).at("by").at("window"))?);
        }
        for aggregate in &window.aggregates {
            let located = |it: SettingError| it.at(&aggregate.name).at("aggregate").at("window");
            measures.push(Measure::new(aggregate, input).map_err(located)?);
        }
        let spans = match window.shape {
            Shape::Fixed { size, slide } => {
                Spans::Fixed { size_us: micros(size), slide_us: micros(slide) }
            }
            Shape::Session { gap } => Spans::Session { gap_us: micros(gap) },
        };
        Ok(Self { time: watermark.column.clone(), spans, by, measures })
    }

    /// The columns that keys and aggregates are made of.
    pub(super) fn input(&self) -> impl Iterator<Item = &Field> {
        self.by.iter().chain(self.measures.iter().filter_map(|it| it.column.as_ref()))
    }

    pub(super) fn output(&self) -> Vec<Field> {
        let bounds = BOUND_NAMES.map(|name| Field::new(name, Type::Timestamp).required());
        let results = self.measures.iter().map(|measure| Field {
            nullable: measure.function != Function::Count,
            ..measure.result.clone()
        });
        bounds.into_iter().chain(self.by.iter().cloned()).chain(results).collect()
    }

    pub(super) fn is_widened_by(&self, new: &Self) -> bool {
        self.measures.iter().zip(&new.measures).any(|(old, new)| old.widens_to(new))
    }

    /// What keeps windows that were opened under this layout from going on under `new`.
    pub(super) fn conflict_with(&self, new: &Self) -> Option<&'static str> {
        // A struct that is only counted may gain fields.
        let same = |old: &Measure, new: &Measure| {
            let name = |measure: &Measure| measure.column.as_ref().map(|it| it.name.clone());
            (old.function, name(old)) == (new.function, name(new))
                && (old.function == Function::Count
                    || old.column == new.column
                    || old.widens_to(new))
        };
        let same_measures = self.measures.len() == new.measures.len()
            && self.measures.iter().zip(&new.measures).all(|(old, new)| same(old, new));
        [
            (self.time == new.time, "the watermark's time"),
            (self.spans == new.spans, "the window's `size`, `slide` or `gap`"),
            (self.by == new.by, "`by` or the type of one of its columns"),
            (same_measures, "`aggregate` or the type of one of its columns"),
        ]
        .into_iter()
        .find_map(|(is_same, what)| (!is_same).then_some(what))
    }
}
