//! Between an inferred column's shape and its buffers: what the shape lets the writer do, and what
//! the written values tell the shape.

use std::sync::Arc;

use super::column::{Column, Data};
use crate::infer::{Age, Change, Form, Hold, Seen, Shape, Syntax, wider};
use crate::limits::MAX_FIELDS;
use crate::types::Type;

/// A column's shape as it was at the start of the chunk.
#[derive(Clone)]
pub(super) struct Rule {
    pub(super) hold: Hold,
    pub(super) age: Age,
    seen: Seen,
    /// The name of the table's column that this is, or is a part of.
    pub(super) column: Option<Arc<str>>,
    /// Whether to keep the text of a value that the column spells otherwise, since it may yet
    /// become `string` or `json`.
    pub(super) keeps_spelling: bool,
    /// The same for an explicit null, which a struct does not tell from an absent field.
    pub(super) keeps_null: bool,
}

impl Default for Rule {
    fn default() -> Self {
        let (age, seen, column, keeps_spelling, keeps_null) = Default::default();
        Self { hold: Hold::Declared, age, seen, column, keeps_spelling, keeps_null }
    }
}

impl Rule {
    pub(super) fn is_inferred(&self) -> bool {
        !matches!(self.hold, Hold::Declared | Hold::UserMade)
    }

    pub(super) fn allows(&self, change: Change) -> bool {
        self.hold.allows(change, self.age)
    }
}

impl Column {
    /// A column of the table. With `keeps_originals`, a young one keeps what it would not spell as
    /// it was written.
    pub(crate) fn of_shape(shape: &Shape, keeps_originals: bool) -> Self {
        let mut column = Self::new(&shape.kind(), None);
        column.adopt(shape, &shape.name.as_str().into(), keeps_originals);
        column.is_top = true;
        column
    }

    fn adopt(&mut self, shape: &Shape, name: &Arc<str>, keeps_originals: bool) {
        let (hold, age) = (shape.hold.clone(), shape.age());
        let may_change = hold.allows(Change::Scalar, age);
        let (keeps_spelling, column) = (keeps_originals && may_change, Some(name.clone()));
        self.rule = Rule { hold, age, seen: shape.seen, column, keeps_spelling, keeps_null: false };
        let is_struct = matches!(self.data, Data::Struct(_));
        if let Data::Struct(members) = &mut self.data {
            members.rule = self.rule.clone();
            members.is_full = members.columns.len() >= MAX_FIELDS && !may_change;
        }
        for (part, shape) in self.data.parts().iter_mut().zip(shape.parts()) {
            part.adopt(shape, name, keeps_originals);
            part.rule.keeps_null = is_struct && keeps_spelling;
        }
    }

    /// Adds what its values show to its shape, and takes the shape's new age. The shape may have
    /// gained fields since the column was made. Says whether the shape has learnt anything.
    pub(crate) fn report(
        &mut self,
        shape: &mut Shape,
        syntax: Syntax,
        keeps_originals: bool,
    ) -> bool {
        let has_learnt = self.len() > 0 && self.tell(shape, syntax);
        if has_learnt && let Some(name) = self.rule.column.clone() {
            self.adopt(shape, &name, keeps_originals);
        }
        has_learnt
    }

    /// Says whether the shape has learnt anything.
    fn tell(&mut self, shape: &mut Shape, syntax: Syntax) -> bool {
        let (was_seen, age) = (shape.seen, shape.age());
        let mut seen = Seen::values(if age == Age::Established { 0 } else { self.count() as u64 });
        match &self.data {
            Data::BigInt(values) if !was_seen.has_large => {
                let is_large = |it: &i64| it.unsigned_abs() > Seen::LARGEST_EXACT_DOUBLE;
                seen.has_large = values.iter().fold(false, |any, it| any | is_large(it));
            }
            Data::Double(values) => seen.has_huge = has_huge(values.iter().copied()),
            Data::Float(values) => seen.has_huge = has_huge(values.iter().map(|it| (*it).into())),
            Data::Decimal { values, scale, .. } => {
                let limit = Seen::LEAST_HUGE.saturating_mul(10_u128.pow((*scale).into()));
                seen.has_huge = values.iter().any(|it| it.unsigned_abs() >= limit);
            }
            Data::String(texts) if seen.values > 0 && matches!(age, Age::Void | Age::Open) => {
                let is_text =
                    |it: &[u8]| !str::from_utf8(it).is_ok_and(|it| syntax.is_placeholder(it));
                if texts.iter().any(is_text) {
                    shape.form = Form::Scalar(Type::String);
                } else {
                    (shape.form, seen.values) = (Form::Placeholders, 0);
                }
            }
            _ => {}
        }
        shape.seen = was_seen.plus(seen);
        let mut has_learnt =
            shape.age() != age || (Seen { values: was_seen.values, ..shape.seen }) != was_seen;
        for (part, shape) in self.data.parts().iter_mut().zip(shape.parts_mut()) {
            has_learnt |= part.len() > 0 && part.tell(shape, syntax);
        }
        has_learnt
    }

    /// Whether inference would change the column for a scalar of this type. `None` is a placeholder.
    pub(super) fn would_change_for(&self, value: Option<&(Type, Seen)>, xml: bool) -> bool {
        let rule = &self.rule;
        match (&self.data, value) {
            (Data::Json(_), None) | (Data::Struct(_), _) if xml => false,
            (Data::Json(_), _) => rule.age == Age::Open,
            _ if !self.is_scalar() => rule.allows(Change::Nesting),
            (_, None) => false,
            _ if matches!(rule.age, Age::Void | Age::Open) => rule.allows(Change::Scalar),
            (_, Some((kind, seen))) => {
                let own = self.kind();
                let is_number =
                    seen.is_fraction_text && own.is_number() && !rule.allows(Change::Scalar);
                let kind = if is_number { &Type::Double } else { kind };
                let wider = wider(&own, kind, rule.seen.or(*seen));
                wider != own && rule.allows(Change::between(&own, &wider))
            }
        }
    }
}

fn has_huge(values: impl Iterator<Item = f64>) -> bool {
    !values.fold(true, |all, it| all & (it.abs() < Seen::LEAST_HUGE as f64))
}
