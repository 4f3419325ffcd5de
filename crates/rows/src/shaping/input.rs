//! What a name in an expression or a route stands for.

use std::sync::atomic::{AtomicBool, Ordering};

use forebay_core::settings::SettingError;
use forebay_core::{Header, Record};
use forebay_sql::{Reference, Step};

use super::documents::{Documents, Found, Row, is_alike};
use crate::envelope::{Part, joined};
use crate::reader::{KeyKind, Kind, Read, Scalar};
use crate::replay::types_of;
use crate::spec::{Mode, Spec};
use crate::tape::Tape;
use crate::types::{Field, Type};

pub(super) struct Input {
    pub(super) reference: Reference,
    /// Set if it names something of the message around the body.
    pub(super) part: Option<Part>,
    /// Its type, unless that is each value's own.
    pub(super) kind: Option<Type>,
    /// Whether any row has had it.
    pub(super) was_found: AtomicBool,
}

/// The columns that names may refer to.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub(super) mode: Mode,
    /// The message's own columns in this mode.
    pub(super) parts: &'a [(Field, Part)],
    /// `None` if the body may have any field.
    pub(super) fields: Option<&'a [Field]>,
    /// The columns that the body's envelopes offer.
    pub(super) of_envelopes: &'a [(&'static str, Part)],
}

impl Scope<'_> {
    pub(super) fn part(&self, name: &str) -> Option<Part> {
        let own = self
            .parts
            .iter()
            .filter(|_| self.mode == Mode::Message)
            .map(|(field, part)| (field.name.as_str(), *part));
        let is_declared =
            self.fields.is_some_and(|all| all.iter().any(|it| is_alike(&it.name, name)));
        own.chain(Part::METADATA)
            .chain(self.of_envelopes.iter().copied())
            .find(|it| is_alike(it.0, name) && !is_declared)
            .map(|it| it.1)
    }

    pub(super) fn names(&self) -> Vec<&str> {
        let fields =
            self.fields.unwrap_or_default().iter().chain(self.parts.iter().map(|it| &it.0));
        fields.map(|it| it.name.as_str()).collect()
    }

    /// A column's name as the config spells it.
    pub(super) fn spelling<'a>(&'a self, name: &'a str) -> &'a str {
        let mut known = self
            .names()
            .into_iter()
            .chain(Part::METADATA.map(|it| it.0))
            .chain(self.of_envelopes.iter().map(|it| it.0));
        known.find(|it| is_alike(it, name)).unwrap_or(name)
    }

    pub(super) fn resolve(&self, reference: &Reference) -> Result<Input, SettingError> {
        let (name, part) = (&reference.column, self.part(&reference.column));
        let kind = match (part, self.fields) {
            (Some(part), _) => Some(part.kind()),
            (None, Some(fields)) => {
                let field = fields.iter().find(|it| is_alike(&it.name, name));
                Some(
                    field
                        .ok_or_else(|| SettingError::unknown("column", name, self.names()))?
                        .kind
                        .clone(),
                )
            }
            (None, None) => None,
        };
        let inside = |kind| {
            reference.steps.iter().try_fold(kind, |kind, step| type_at(kind, step, reference))
        };
        let kind = kind.map(inside).transpose()?;
        Ok(Input { reference: reference.clone(), part, kind, was_found: AtomicBool::new(false) })
    }
}

fn type_at(kind: Type, step: &Step, reference: &Reference) -> Result<Type, SettingError> {
    match (kind, step) {
        (Type::Json, _) => Ok(Type::Json),
        (Type::Array(item), Step::Index(_)) | (Type::Map(item), Step::Key(_)) => Ok(*item),
        (Type::Array(item), _) => {
            Ok(match (matches!(*item, Type::Array(_)), type_at(*item, step, reference)?) {
                (true, flattened) => flattened,
                (false, kind) => Type::Array(Box::new(kind)),
            })
        }
        (Type::Struct(fields), Step::Key(key)) => {
            let field = fields.iter().find(|it| is_alike(&it.name, key)).map(|it| it.kind.clone());
            field.ok_or_else(|| {
                SettingError::unknown("field", key, fields.iter().map(|it| &it.name))
            })
        }
        (kind, _) => Err(SettingError::new(format!(
            "`{reference}` leads into {}, which has no such part",
            kind.brief()
        ))),
    }
}

impl Input {
    /// The part of the message that it stands for. A replayed row has such columns itself.
    pub(super) fn part_of(&self, record: &Record, spec: &Spec) -> Option<Part> {
        self.part.filter(|_| !(spec.reads_types && types_of(&record.message).is_some()))
    }

    pub(super) fn find(&self, documents: &Documents, row: &Row) -> Read<Found> {
        let found = documents.find(row, &self.reference)?;
        if !matches!(found, Found::Nothing) {
            self.was_found.store(true, Ordering::Relaxed);
        }
        Ok(found)
    }

    /// Adds the value of a part to a tape.
    pub(super) fn put_part(
        &self,
        part: Part,
        record: &Record,
        spec: &Spec,
        tape: &mut Tape,
    ) -> Read {
        let named = match part {
            Part::HeaderMap => &record.message.headers,
            Part::PropertyMap | Part::ChosenProperties => &record.message.properties,
            _ => return part.with_scalar(record, spec, |value| tape.scalar(value)),
        };
        if let [Step::Key(name)] = &self.reference.steps[..] {
            let is_exact = named.iter().any(|it| it.name == *name);
            let is_it =
                |it: &&Header| if is_exact { it.name == *name } else { is_alike(&it.name, name) };
            let text = joined(named.iter().filter(is_it)).into_values().next().flatten();
            tape.scalar(text.as_deref().map_or(Scalar::Null, Scalar::Text));
            return Ok(());
        }
        tape.begin(Kind::Object)?;
        for (name, text) in joined(named) {
            tape.key(name, KeyKind::Plain);
            tape.scalar(text.as_deref().map_or(Scalar::Null, Scalar::Text));
        }
        tape.end();
        Ok(())
    }
}
