//! JSON that comes with a schema, which says what its numbers and strings stand for.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use forebay_core::Rejection;
use indexmap::IndexMap;

use crate::embedded::copy_value;
use crate::format::Visitor;
use crate::logical::{BytesMeaning, ConnectType, NumberMeaning, TextMeaning};
use crate::output::Output;
use crate::reader::{Kind, Read, Reader, Scalar, each_field, each_item};
use crate::table::cut;
use crate::table::{Digits, parse_time};
use crate::tape::Tape;
use crate::types::{Field, Type};
use crate::write_bare;

pub(crate) struct JsonTypes {
    root: Meaning,
    kind: Arc<Type>,
    /// Whether a value that is not what the schema says is rejected. If not, its column widens.
    is_strict: bool,
}

pub(super) enum Meaning {
    /// Its type is inferred.
    Any,
    /// JSON has this type itself.
    Plain(Type),
    Number(NumberMeaning),
    Float,
    Double,
    /// Base64, or for a decimal also a number.
    Bytes(BytesMeaning),
    /// A date or a timestamp in ISO 8601.
    Time(Type),
    Text(TextMeaning),
    /// An object with `scale`, and `value` in base64.
    VariableDecimal,
    Array(Box<Meaning>),
    /// An object, or a list of pairs where its keys are not text.
    Map(Box<Meaning>),
    Struct(IndexMap<String, Meaning>),
}

impl From<ConnectType> for Meaning {
    fn from(logical: ConnectType) -> Self {
        match logical {
            ConnectType::Number(number) => Self::Number(number),
            ConnectType::Bytes(bytes) => Self::Bytes(bytes),
            ConnectType::Text(text) => Self::Text(text),
            ConnectType::VariableDecimal => Self::VariableDecimal,
        }
    }
}

impl JsonTypes {
    pub(super) fn new(root: Meaning, is_strict: bool) -> Self {
        Self { kind: Arc::new(root.kind().unwrap_or(Type::Json)), root, is_strict }
    }

    /// Passes a document, and shows it with its types.
    pub(crate) fn read(
        &self,
        reader: &mut impl Reader,
        tape: &mut Tape,
        visitor: &mut impl Visitor,
    ) -> Read {
        let (mut scratch, mut text) = (String::new(), Vec::new());
        let out = &mut Output::new(tape, &mut scratch);
        out.allow_for(usize::MAX);
        out.begin_record();
        self.copy(reader, &self.root, out, &mut text)?;
        out.end_record(&self.kind, visitor)
    }

    fn copy(
        &self,
        reader: &mut impl Reader,
        meaning: &Meaning,
        out: &mut Output,
        text: &mut Vec<u8>,
    ) -> Read {
        let (kind, start) = (reader.peek()?, reader.place());
        match (meaning, kind) {
            (Meaning::Any | Meaning::Plain(_), _) | (_, Kind::Null) => {
                return copy_value(reader, out.tape());
            }
            (Meaning::Array(item), Kind::Array) => {
                out.begin(kind)?;
                each_item(reader, |reader, _| self.copy(reader, item, out, text))?;
            }
            (Meaning::Struct(_) | Meaning::Map(_), Kind::Object) => {
                out.begin(kind)?;
                each_field(reader, |reader| {
                    let (key, _) = reader.key()?;
                    out.key(key)?;
                    let (name, inner) = meaning.field(key);
                    self.copy(reader, inner, out, text)
                        .map_err(|it| it.within(&format!("`{name}`")))
                })?;
            }
            (Meaning::Map(value), Kind::Array) if self.is_strict => {
                out.begin(Kind::Object)?;
                each_item(reader, |reader, _| self.pair(reader, value, out, text))?;
            }
            _ => {
                text.clear();
                if convert(reader, meaning, out, text)?.is_some() {
                    return Ok(());
                }
                reader.seek(start);
                if !self.is_strict {
                    return copy_value(reader, out.tape());
                }
                let wanted = meaning.kind().unwrap_or(Type::Json).brief();
                text.clear();
                reader.copy_json(text)?;
                let value = cut(&String::from_utf8_lossy(text));
                return Err(Rejection::new(format!(
                    "{value} is not the {wanted} that its schema says; correct the sender, or \
                     read it with `rows = \"$.payload\"` in place of `unwrap`"
                ))
                .into());
            }
        }
        out.end();
        Ok(())
    }

    fn pair(
        &self,
        reader: &mut impl Reader,
        value: &Meaning,
        out: &mut Output,
        text: &mut Vec<u8>,
    ) -> Read {
        let no_pair = || Rejection::new("an entry of a map is not a key and a value").into();
        if reader.peek()? != Kind::Array || !reader.open()? {
            return Err(no_pair());
        }
        text.clear();
        match reader.peek()? {
            Kind::Scalar => write_bare(reader.scalar()?, text),
            _ => reader.copy_json(text)?,
        }
        out.key(&String::from_utf8_lossy(text))?;
        if !reader.more_items()? {
            return Err(no_pair());
        }
        self.copy(reader, value, out, text)?;
        if reader.more_items()? { Err(no_pair()) } else { Ok(()) }
    }
}

/// Passes a value that stands for a single one, and writes that. `None` if it does not.
fn convert(
    reader: &mut impl Reader,
    meaning: &Meaning,
    out: &mut Output,
    text: &mut Vec<u8>,
) -> Read<Option<()>> {
    #[derive(serde::Deserialize)]
    struct Scaled {
        scale: i64,
        value: String,
    }
    if reader.peek()? != Kind::Scalar {
        reader.copy_json(text)?;
        let scaled = serde_json::from_slice(text)
            .ok()
            .filter(|_| matches!(meaning, Meaning::VariableDecimal));
        let written = scaled.and_then(|Scaled { scale, value }| {
            let unscaled = BASE64_STANDARD.decode(value).ok()?;
            Some(BytesMeaning::WideDecimal { scale }.write(&unscaled, out))
        });
        return Ok(written.transpose()?);
    }
    let value = reader.scalar()?;
    write_bare(value, text);
    let spelt = str::from_utf8(text).unwrap_or_default();
    let written = match (meaning, value) {
        (Meaning::Number(number), Scalar::Long(value)) => Some(number.write(value, out)),
        (Meaning::Number(number), Scalar::Number(_)) => {
            spelt.parse().ok().map(|it| number.write(it, out))
        }
        (Meaning::Float, _) => spelt.parse().ok().map(|it| out.scalar(Scalar::Float(it))),
        (Meaning::Double, _) => spelt.parse().ok().map(|it| out.scalar(Scalar::Double(it))),
        (Meaning::Bytes(bytes), Scalar::Text(_)) => {
            BASE64_STANDARD.decode(spelt).ok().map(|it| bytes.write(&it, out))
        }
        (&Meaning::Bytes(BytesMeaning::Decimal { scale, .. }), _) => {
            let unscaled = Digits::parse(spelt).and_then(|it| it.exact(scale));
            unscaled.map(|unscaled| out.scalar(Scalar::Decimal { unscaled, scale }))
        }
        (Meaning::Bytes(BytesMeaning::WideDecimal { .. }), _) => {
            Some(out.scalar(Scalar::Text(spelt)))
        }
        (Meaning::Time(kind), Scalar::Text(_)) => match (kind, parse_time(spelt)) {
            (Type::Date, Some(time @ Scalar::Date(_)))
            | (Type::Timestamp, Some(time @ Scalar::Timestamp(_))) => Some(out.scalar(time)),
            _ => None,
        },
        (Meaning::Text(meaning), Scalar::Text(_)) => {
            return Ok(meaning.write(spelt, out)?.then_some(()));
        }
        _ => None,
    };
    Ok(written.transpose()?)
}

impl Meaning {
    /// The name for errors and the meaning of a struct's field, or of a map's value.
    fn field(&self, key: &str) -> (&str, &Self) {
        match self {
            Self::Struct(fields) => {
                fields.get_key_value(key).map_or(("", &Self::Any), |it| (it.0, it.1))
            }
            Self::Map(value) => ("*", value),
            _ => ("", &Self::Any),
        }
    }

    fn kind(&self) -> Option<Type> {
        Some(match self {
            Self::Any => return None,
            Self::Plain(kind) | Self::Time(kind) => kind.clone(),
            Self::Number(number) => number.column_type(),
            Self::Float => Type::Float,
            Self::Double => Type::Double,
            Self::Bytes(bytes) => bytes.column_type(),
            Self::Text(text) => text.column_type(),
            // No one decimal type holds every scale.
            Self::VariableDecimal => Type::String,
            Self::Array(item) => Type::Array(Box::new(item.kind()?)),
            Self::Map(value) => Type::Map(Box::new(value.kind()?)),
            Self::Struct(fields) => {
                let typed =
                    fields.iter().filter_map(|(name, it)| Some(Field::new(name, it.kind()?)));
                Type::Struct(Some(typed.collect::<Vec<_>>()).filter(|it| !it.is_empty())?)
            }
        })
    }
}
