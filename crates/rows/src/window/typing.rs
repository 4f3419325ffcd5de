//! Which columns a watermark and a window may use, and the types of their results, as in Spark.

use forebay_core::settings::SettingError;

use super::{Aggregate, BOUND_NAMES, Function, Watermark, Window};
use crate::types::{Field, Type};

const MAX_PRECISION: u8 = 38;

fn type_of<'a>(fields: &'a [Field], name: &str) -> Result<&'a Type, SettingError> {
    let found = fields.iter().find(|field| field.name == name).map(|field| &field.kind);
    found.ok_or_else(|| {
        let known: Vec<&str> = fields.iter().map(|field| field.name.as_str()).collect();
        SettingError::unknown("column", name, &known)
    })
}

fn is_scalar(kind: &Type) -> bool {
    !matches!(kind, Type::Array(_) | Type::Map(_) | Type::Struct(_) | Type::Json)
}

impl Watermark {
    /// Says why rows with these columns have no event time.
    pub(crate) fn check(&self, fields: &[Field]) -> Result<(), SettingError> {
        let Some(name) = &self.column else { return Ok(()) };
        let error = match type_of(fields, name) {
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

impl Window {
    /// The columns that this window makes of rows with these columns.
    pub fn output(&self, input: &[Field]) -> Result<Vec<Field>, SettingError> {
        let mut output =
            BOUND_NAMES.map(|name| Field::new(name, Type::Timestamp).required()).to_vec();
        for (index, name) in self.by.iter().enumerate() {
            let kind = key_type(input, name).map_err(|it| it.at(index).at("by").at("window"))?;
            output.push(Field::new(name, kind));
        }
        for aggregate in &self.aggregates {
            let located =
                |error: SettingError| error.at(&aggregate.name).at("aggregate").at("window");
            let field = Field::new(&aggregate.name, aggregate.result_type(input).map_err(located)?);
            output.push(Field { nullable: aggregate.function != Function::Count, ..field });
        }
        Ok(output)
    }
}

fn key_type(fields: &[Field], name: &str) -> Result<Type, SettingError> {
    match type_of(fields, name)? {
        kind if is_scalar(kind) => Ok(kind.clone()),
        kind => {
            Err(SettingError::new(format!("rows cannot be grouped by `{name}`, which is {kind}"))
                .help("declare the part that you need as a column, with a `path`"))
        }
    }
}

impl Aggregate {
    fn result_type(&self, fields: &[Field]) -> Result<Type, SettingError> {
        let Some(column) = &self.column else { return Ok(Type::BigInt) };
        let decimal = |precision: u8, scale: u8| Type::Decimal {
            precision: precision.min(MAX_PRECISION),
            scale: scale.min(MAX_PRECISION),
        };
        Ok(match (self.function, type_of(fields, column)?) {
            (Function::Count, _) | (Function::Sum, Type::Int | Type::BigInt) => Type::BigInt,
            (Function::Min | Function::Max, kind) if is_scalar(kind) => kind.clone(),
            (Function::Sum | Function::Avg, Type::Float | Type::Double)
            | (Function::Avg, Type::Int | Type::BigInt) => Type::Double,
            (Function::Sum, Type::Decimal { precision, scale }) => decimal(precision + 10, *scale),
            (Function::Avg, Type::Decimal { precision, scale }) => {
                decimal(precision + 4, scale + 4)
            }
            (_, kind) => {
                return Err(SettingError::new(format!("{self} cannot be taken of {kind}"))
                    .help(format!("declare `{column}` as a number in the consumer's `schema`")));
            }
        })
    }
}
