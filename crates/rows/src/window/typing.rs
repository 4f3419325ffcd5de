//! Which columns a watermark and a window may use, and the types of their results, as in Spark.

use forebay_core::settings::SettingError;

use super::{Aggregate, Function, Watermark};
use crate::types::{Field, Type};

const MAX_PRECISION: u8 = 38;

pub(super) fn field_named(fields: &[Field], name: &str) -> Result<Field, SettingError> {
    let found = fields.iter().find(|field| field.name == name);
    found
        .map(|field| Field::new(name, field.kind.clone()))
        .ok_or_else(|| SettingError::unknown("column", name, fields.iter().map(|it| &it.name)))
}

impl Watermark {
    /// Says why rows with these columns have no event time.
    pub(crate) fn check(&self, fields: &[Field]) -> Result<(), SettingError> {
        let Some(name) = &self.column else { return Ok(()) };
        let error = match field_named(fields, name).map(|field| field.kind) {
            Ok(Type::Timestamp) => return Ok(()),
            Ok(kind) => {
                SettingError::new(format!("the column `{name}` is {kind}, not a timestamp"))
                    .help("declare it with type = \"timestamp\" in the consumer's `schema`")
            }
            Err(error) => error,
        };
        Err(error.at("column").at("watermark"))
    }
}

pub(super) fn key_field(fields: &[Field], name: &str) -> Result<Field, SettingError> {
    let field = field_named(fields, name)?;
    if field.kind.is_scalar() {
        return Ok(field);
    }
    Err(SettingError::new(format!("rows cannot be grouped by `{name}`, which is {}", field.kind))
        .help("declare the part that you need as a column, with a `path`"))
}

impl Aggregate {
    pub(super) fn result_type(&self, column: Option<&Field>) -> Result<Type, SettingError> {
        let Some(Field { name, kind, .. }) = column else { return Ok(Type::BigInt) };
        let decimal = |precision: u8, scale: u8| Type::Decimal {
            precision: precision.min(MAX_PRECISION),
            scale: scale.min(MAX_PRECISION),
        };
        Ok(match (self.function, kind) {
            (Function::Count, _) | (Function::Sum, Type::Int | Type::BigInt) => Type::BigInt,
            (Function::Min | Function::Max, kind) if kind.is_scalar() => kind.clone(),
            (Function::Sum | Function::Avg, Type::Float | Type::Double)
            | (Function::Avg, Type::Int | Type::BigInt) => Type::Double,
            (Function::Sum, Type::Decimal { precision, scale }) => decimal(precision + 10, *scale),
            (Function::Avg, Type::Decimal { precision, scale }) => {
                decimal(precision + 4, scale + 4)
            }
            (_, kind) => {
                return Err(SettingError::new(format!("{self} cannot be taken of {kind}"))
                    .help(format!("declare `{name}` as a number in the consumer's `schema`")));
            }
        })
    }
}
