//! All the columns of a batch's rows: the payload's, and those of the message around it.

use std::sync::Arc;

use arrow_schema::Schema;
use forebay_core::{Record, Rejection};

use crate::envelope::{Part, is_binary};
use crate::format::{Body, Content};
use crate::infer::{Age, Change, Form, Hold, Learner, Role, Shape, Syntax};
use crate::payload::{Finished, Payload, Written};
use crate::reader::{Read, Stop};
use crate::replay::types_of;
use crate::schema::TableSchema;
use crate::shaping::ShapedRows;
use crate::spec::{Mode, Spec};
use crate::table::Column;
use crate::text::payload_text;
use crate::types::{Field, Type};

pub(crate) struct Columns {
    spec: Arc<Spec>,
    pub(crate) payload: Option<Payload>,
    parts: Vec<(Field, Part, Column)>,
    /// The place among the parts of the message's key, if its type follows the keys.
    key: Option<(usize, Shape)>,
}

impl Columns {
    /// The key's column is `string` while every key is text, and else `binary`. Where its type is
    /// fixed, as it is without `key_follows`, a binary key in a `string` is base64.
    pub(crate) fn new(
        spec: &Arc<Spec>,
        schema: &TableSchema,
        learner: Option<Learner>,
        key_follows: bool,
    ) -> Self {
        let part =
            |(field, part): &(Field, Part)| (field.clone(), *part, Column::new(&field.kind, None));
        let payload = spec.payload.clone().map(|payload| Payload::new(payload, learner));
        let parts = spec.parts.iter().map(part).collect();
        let mut columns = Self { spec: spec.clone(), payload, parts, key: None };
        let Some(place) = spec.parts.iter().position(|it| it.1 == Part::KeyText && key_follows)
        else {
            return columns;
        };
        let name = &spec.parts[place].0.name;
        let new = Shape { role: Role::Other, ..Shape::new(name, &Type::String) };
        let shape = schema.column(name).cloned().unwrap_or(new);
        if shape.kind() == Type::Binary {
            columns.take_binary_keys(place);
        } else if shape.kind() == Type::String && !shape.is_declared && shape.hold != Hold::UserMade
        {
            columns.key = Some((place, shape));
        }
        columns
    }

    fn take_binary_keys(&mut self, place: usize) {
        let (field, part, column) = &mut self.parts[place];
        (field.kind, *part, *column) =
            (Type::Binary, Part::KeyBytes, Column::new(&Type::Binary, None));
    }

    pub(crate) fn may_change(&self) -> bool {
        self.key.is_some() || self.payload.as_ref().is_some_and(|it| it.inferred().is_some())
    }

    /// Whether it needs more of a message than its body.
    pub(crate) fn reads_whole(&self) -> bool {
        !self.parts.is_empty() || self.spec.reads_types
    }

    /// The key's column, if it is `string` and this key is not text.
    fn misfit_key(&self, record: &Record) -> Option<&Shape> {
        let (_, shape) = self.key.as_ref().filter(|(_, shape)| shape.kind() == Type::String)?;
        record.message.key.as_deref().is_some_and(is_binary).then_some(shape)
    }

    fn content<'a>(
        &self,
        record: &'a Record,
        shaped: Option<ShapedRows<'a>>,
    ) -> Option<Content<'a>> {
        let types = self.spec.reads_types.then(|| types_of(&record.message)).flatten();
        shaped.map(Content::from).or(Body::of(record, types).map(Content::from))
    }

    /// Adds a message's rows. After [`Stop::Novelty`] the columns must be cleared.
    #[inline]
    pub(crate) fn write(
        &mut self,
        record: &Record,
        shaped: Option<ShapedRows<'_>>,
        growing: bool,
    ) -> Read<Written> {
        let has_new_key = match self.misfit_key(record) {
            Some(shape) if !shape.hold.allows(Change::Scalar, shape.age()) => {
                return Err(binary_key(shape).into());
            }
            misfit => misfit.is_some(),
        };
        let (message, mut body) = (&record.message, record.message.body.as_deref());
        let typed = self.content(record, shaped);
        if let Some(payload) = self.payload.as_mut().filter(|_| self.parts.is_empty()) {
            return payload.write(typed, growing, 0);
        }
        let has_text = self.parts.iter().any(|it| it.1 == Part::BodyText);
        let mut beside_bytes = message.size_bytes();
        let text = body
            .filter(|_| has_text)
            .map(|body| payload_text(body, self.spec.encoding))
            .transpose()?;
        body = text.as_deref().map(str::as_bytes).or(body);
        let written = match &mut self.payload {
            Some(payload) => {
                if self.spec.mode == Mode::Payload {
                    beside_bytes -= message.body.as_ref().map_or(0, |body| body.len());
                }
                payload.write(typed, growing, beside_bytes + self.spec.source.len())?
            }
            None => Written { rows: 1, size_bytes: beside_bytes, ..Written::default() },
        };
        if has_new_key && written.rows > 0 && growing {
            return Err(Stop::Novelty);
        }
        for (_, part, column) in &mut self.parts {
            (0..written.rows).for_each(|_| part.push(column, record, body, &self.spec));
        }
        Ok(written)
    }

    /// Changes the schema for a message that gave [`Stop::Novelty`]. The columns must be empty.
    pub(crate) fn learn(&mut self, record: &Record, shaped: Option<ShapedRows<'_>>) {
        if self.misfit_key(record).is_some()
            && let Some((place, shape)) = &mut self.key
        {
            shape.form = Form::Scalar(Type::Binary);
            let place = *place;
            self.take_binary_keys(place);
        }
        if let Some(content) = self.content(record, shaped) {
            self.payload.iter_mut().for_each(|payload| payload.learn(content));
        }
    }

    /// Tells the schema of the values in the columns. Says whether later values may be taken
    /// otherwise.
    pub(crate) fn count(&mut self) -> bool {
        let mut has_changed = self.payload.as_mut().is_some_and(Payload::count);
        if let Some((place, shape)) = &mut self.key {
            has_changed |= self.parts[*place].2.report(shape, Syntax::Typed, false);
        }
        has_changed
    }

    /// Empty columns that take a message as these would now.
    pub(crate) fn twin(&self) -> Self {
        let part = |(field, part, _): &(Field, Part, Column)| {
            (field.clone(), *part, Column::new(&field.kind, None))
        };
        Self {
            spec: self.spec.clone(),
            payload: self.payload.as_ref().map(Payload::twin),
            parts: self.parts.iter().map(part).collect(),
            key: self.key.clone(),
        }
    }

    /// Takes the rows of a [`twin`](Self::twin) as its own. Its columns must be empty.
    pub(crate) fn take_rows_of(&mut self, twin: &mut Self) {
        std::mem::swap(&mut self.parts, &mut twin.parts);
        if let (Some(own), Some(other)) = (&mut self.payload, &mut twin.payload) {
            own.take_rows_of(other);
        }
    }

    pub(crate) fn clear(&mut self) {
        self.payload.iter_mut().for_each(Payload::clear);
        self.parts.iter_mut().for_each(|(.., column)| column.truncate(0));
    }

    pub(crate) fn fields(&self) -> Vec<Field> {
        let mut fields = self.payload.as_ref().map(Payload::fields).unwrap_or_default();
        fields.extend(self.parts.iter().map(|(field, ..)| field.clone()));
        fields.extend(self.spec.payload.as_ref().and_then(|it| it.rescued_field()));
        fields
    }

    /// The columns that are not the payload's.
    pub(crate) fn part_shapes(&self) -> impl Iterator<Item = Shape> {
        self.parts.iter().enumerate().map(|(place, (field, ..))| match &self.key {
            Some((own, shape)) if *own == place => shape.clone(),
            _ => Shape { role: Role::Other, ..Shape::of_field(field) },
        })
    }

    pub(crate) fn finish(&mut self, len: usize, schema: &Schema) -> Finished {
        let finished = self.payload.as_mut().map(|payload| payload.finish(schema.fields()));
        let mut finished = finished.unwrap_or_default();
        let parts = self.parts.iter_mut().zip(&schema.fields()[finished.arrays.len()..]);
        finished.arrays.extend(parts.map(|(it, field)| it.2.finish(len, field.data_type())));
        finished.arrays.extend(finished.rescued.take());
        finished
    }
}

#[cold]
fn binary_key(column: &Shape) -> Rejection {
    let remedy = match &column.hold {
        Hold::Frozen(why) => why,
        _ if column.age() == Age::Established => {
            "`forebay schema widen CONSUMER --yes` makes it binary"
        }
        _ => "it must stay so",
    };
    let name = &column.name;
    Rejection::new(format!(
        "column `{name}`: the key is not text, the column is string, and {remedy}"
    ))
    .in_column(name)
}
