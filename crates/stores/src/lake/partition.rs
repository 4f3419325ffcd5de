//! `partition_by`, and the partition of each row.
//!
//! Iceberg hides its partitions in its metadata. In Delta each is a column that files leave out, so
//! `day(at)` adds the column `at_day`.

use std::collections::HashSet;
use std::fmt;

use arrow_array::RecordBatch;
use chrono::{DateTime, Datelike};
use forebay_core::Rejection;
use forebay_core::settings::SettingError;
use forebay_rows::types::Type;
use forebay_rows::{RowSpec, Scalar};
use iceberg::spec::{Datum, PrimitiveLiteral, PrimitiveType, Transform};
use iceberg::transform::{TransformFunction, create_transform_function};

use super::columns::{Column, Flavor};
use crate::cell::{to_micros, to_text};
use crate::columns::{NestedCells, check_column};

/// A value is in the table's metadata once for each file.
const LONGEST_VALUE_BYTES: usize = 1024;

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Partitioning {
    /// Iceberg's, since its tables can have had others.
    pub(super) spec_id: i32,
    pub(super) fields: Vec<PartitionField>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct PartitionField {
    /// A column's name, and those of the fields on the way.
    pub(super) source: Vec<String>,
    pub(super) transform: Transform,
    /// In Delta, the column that has the value.
    pub(super) column: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Partition {
    pub(super) spec_id: i32,
    /// In Delta each is text.
    pub(super) values: Vec<Option<PrimitiveLiteral>>,
}

impl fmt::Display for PartitionField {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self.source.join(".");
        match self.transform {
            Transform::Identity => out.write_str(&source),
            Transform::Bucket(count) => write!(out, "bucket({count}, {source})"),
            Transform::Truncate(width) => write!(out, "truncate({width}, {source})"),
            other => write!(out, "{other}({source})"),
        }
    }
}

impl PartitionField {
    pub(super) fn parse(text: &str) -> Result<Self, SettingError> {
        let call = text.strip_suffix(')').and_then(|call| call.split_once('('));
        let counted = |arguments| {
            let (count, column) = str::split_once(arguments, ',').unwrap_or_default();
            let count = count.trim().parse().ok().filter(|it| (1..=i32::MAX as u32).contains(it));
            let wrong = || {
                SettingError::new("this needs a number and a column")
                    .help("write it like `bucket(16, id)`")
            };
            count.map(|count| (count, column)).ok_or_else(wrong)
        };
        let (transform, column) = match call {
            None => (Transform::Identity, text),
            Some(("hour", column)) => (Transform::Hour, column),
            Some(("day", column)) => (Transform::Day, column),
            Some(("month", column)) => (Transform::Month, column),
            Some(("year", column)) => (Transform::Year, column),
            Some(("bucket", rest)) => counted(rest).map(|it| (Transform::Bucket(it.0), it.1))?,
            Some(("truncate", rest)) => {
                counted(rest).map(|it| (Transform::Truncate(it.0), it.1))?
            }
            Some((other, _)) => {
                let known = ["hour", "day", "month", "year", "bucket", "truncate"];
                return Err(SettingError::unknown("function", other, known));
            }
        };
        let source: Vec<_> = column.trim().split('.').map(str::to_owned).collect();
        if source.iter().any(String::is_empty) {
            return Err(
                SettingError::new("this names no column").help("write it like `day(ordered_at)`")
            );
        }
        Ok(Self { source, transform, column: None })
    }

    pub(super) fn is_of_time(&self) -> bool {
        matches!(
            self.transform,
            Transform::Hour | Transform::Day | Transform::Month | Transform::Year
        )
    }

    /// Whether its value is a column's own.
    pub(super) fn is_plain(&self) -> bool {
        self.transform == Transform::Identity && self.source.len() == 1
    }

    /// A name that Avro takes, since Iceberg's manifests have it.
    pub(super) fn label(&self) -> String {
        let mut label = self.source.join("_").replace(|it: char| !it.is_ascii_alphanumeric(), "_");
        if label.starts_with(|it: char| it.is_ascii_digit()) {
            label.insert(0, '_');
        }
        match self.transform {
            Transform::Identity => label,
            Transform::Bucket(_) => label + "_bucket",
            Transform::Truncate(_) => label + "_trunc",
            other => format!("{label}_{other}"),
        }
    }

    /// The type of its values, or `None` if it does not apply to this one.
    pub(super) fn value_type(&self, source: &Type) -> Option<Type> {
        let is_time = matches!(source, Type::Timestamp | Type::TimestampNtz);
        let is_exact =
            matches!(source, Type::Int | Type::BigInt | Type::Decimal { .. } | Type::String);
        let is_dated = is_time || *source == Type::Date;
        match self.transform {
            Transform::Hour if is_time => Some(Type::String),
            Transform::Day if is_dated => Some(Type::Date),
            Transform::Month if is_dated => Some(Type::String),
            Transform::Year if is_dated => Some(Type::Int),
            Transform::Bucket(_) if is_exact || is_dated || *source == Type::Binary => {
                Some(Type::Int)
            }
            Transform::Truncate(_) if is_exact => Some(source.clone()),
            Transform::Identity
                if is_dated || is_exact || source.is_number() || *source == Type::Boolean =>
            {
                Some(source.clone())
            }
            Transform::Void => Some(source.clone()),
            _ => None,
        }
    }

    /// As Delta's log spells it.
    fn text_of(&self, cell: Scalar<'_>) -> Result<String, &'static str> {
        let text = || to_text(cell).unwrap_or_default();
        let pattern = match (self.transform, cell) {
            (Transform::Hour, _) => "%F-%H",
            (Transform::Day, _) | (Transform::Identity, Scalar::Date(_)) => "%F",
            (Transform::Month, _) => "%Y-%m",
            (Transform::Year, _) => "%-Y",
            (_, Scalar::Timestamp(_)) => "%FT%T%.6fZ",
            (_, Scalar::LocalTimestamp(_)) => "%F %T%.6f",
            (_, Scalar::Text("")) => return Err("is empty, which Delta would read back as null"),
            (_, Scalar::Float(_) | Scalar::Double(_)) => {
                return Ok(text().replace("inf", "Infinity"));
            }
            _ => return Ok(text().into_owned()),
        };
        let time = to_micros(cell).and_then(DateTime::from_timestamp_micros);
        let time = time.filter(|it| (1..=9999).contains(&it.year())).ok_or(NO_TIME)?;
        Ok(time.format(pattern).to_string())
    }
}

const NO_TIME: &str = "is not a time from the year 1 to 9999";

fn transformed(
    cell: Scalar<'_>,
    function: &dyn TransformFunction,
) -> Option<Option<PrimitiveLiteral>> {
    let datum = match cell {
        Scalar::Null => return Some(None),
        Scalar::Bool(value) => Datum::bool(value),
        Scalar::Int(value) => Datum::int(value),
        Scalar::Long(value) => Datum::long(value),
        Scalar::Float(value) => Datum::float(value),
        Scalar::Double(value) => Datum::double(value),
        Scalar::Text(text) | Scalar::Number(text) => Datum::string(text),
        Scalar::Bytes(bytes) => Datum::binary(bytes.iter().copied()),
        Scalar::Date(days) => Datum::date(days),
        Scalar::Timestamp(micros) => Datum::timestamptz_micros(micros),
        Scalar::LocalTimestamp(micros) => Datum::timestamp_micros(micros),
        Scalar::Decimal { unscaled, scale } => {
            let kind = PrimitiveType::Decimal { precision: 38, scale: scale.into() };
            Datum::try_from_bytes(&unscaled.to_be_bytes(), kind).ok()?
        }
    };
    Some(function.transform_literal(&datum).ok()?.map(|it| it.literal().clone()))
}

impl Partitioning {
    pub(super) fn parse(
        entries: &[String],
        spec: &RowSpec,
        flavor: Flavor,
    ) -> Result<Self, SettingError> {
        let mut labels = HashSet::new();
        let mut parse = |text: &str| {
            let field = PartitionField::parse(text)?;
            check_column(spec, &field.source.join("."))?;
            if flavor != Flavor::Iceberg
                && !(field.is_of_time() || field.transform == Transform::Identity)
            {
                return Err(SettingError::new("only Iceberg has this function")
                    .help("compute a column with `select`, and partition by that"));
            }
            if !labels.insert(field.label().to_lowercase()) {
                let error = SettingError::new(format!("two would be named `{}`", field.label()));
                return Err(error.help("remove one"));
            }
            Ok(field)
        };
        let fields =
            entries.iter().enumerate().map(|(index, text)| parse(text).map_err(|it| it.at(index)));
        Ok(Self { spec_id: 0, fields: fields.collect::<Result<_, _>>()? })
    }

    /// As `partition_by` spells them.
    pub(super) fn entries(&self) -> Vec<String> {
        let live = self.fields.iter().filter(|it| it.transform != Transform::Void);
        live.map(ToString::to_string).collect()
    }

    /// The one whose values are this column of a Delta table.
    pub(super) fn field_of(&self, column: &str) -> Option<&PartitionField> {
        self.fields.iter().find(|it| it.column.as_deref() == Some(column))
    }

    /// Whether a column is only there for a partition's value.
    pub(super) fn derives(&self, column: &str) -> bool {
        self.field_of(column).is_some_and(|it| !it.is_plain())
    }

    /// The first whose function does not apply to its column, with that column's type.
    pub(super) fn misfit(&self, columns: &[Column]) -> Option<(&PartitionField, Option<Type>)> {
        let typed = self
            .fields
            .iter()
            .map(|it| (it, Column::at(columns, &it.source).map(Column::row_type)));
        typed
            .into_iter()
            .find(|(field, kind)| kind.as_ref().and_then(|it| field.value_type(it)).is_none())
    }

    /// Calls `place` with each row's number and its partition.
    pub(super) fn route(
        &self,
        rows: &RecordBatch,
        mut place: impl FnMut(usize, Result<&Partition, Rejection>),
    ) {
        let sources = self.fields.iter().map(|field| {
            let function = create_transform_function(&field.transform)
                .expect("a table with an unknown one is refused");
            (field, NestedCells::find(rows, field.source.iter().map(String::as_str)), function)
        });
        let sources: Vec<_> = sources.collect();
        let mut partition = Partition { spec_id: self.spec_id, values: Vec::new() };
        for row in 0..rows.num_rows() {
            partition.values.clear();
            let found = sources.iter().try_for_each(|(field, cells, function)| {
                let value = match cells.as_ref().and_then(|it| it.get(row)) {
                    None | Some(Scalar::Null) => Ok(None),
                    Some(cell) if field.column.is_some() => {
                        field.text_of(cell).map(|it| Some(PrimitiveLiteral::String(it)))
                    }
                    Some(cell) => transformed(cell, &**function).ok_or(NO_TIME),
                };
                let value = value.and_then(|value| match &value {
                    Some(PrimitiveLiteral::String(text)) if text.len() > LONGEST_VALUE_BYTES => {
                        Err("is too long")
                    }
                    _ => Ok(value),
                });
                partition.values.push(value.map_err(|problem| no_partition(field, problem))?);
                Ok(())
            });
            place(row, found.map(|()| &partition));
        }
    }
}

fn no_partition(field: &PartitionField, problem: &str) -> Rejection {
    let reason = format!(
        "the value of `{}` {problem}, so it cannot name a partition; `select` can make another of it",
        field.source.join(".")
    );
    Rejection::new(reason).in_column(&field.source[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_reads_back_as_it_is_spelt() {
        for text in ["a.b", "day(at)", "bucket(16, id)", "truncate(3, name)"] {
            assert_eq!(PartitionField::parse(text).unwrap().to_string(), text);
        }
        for text in ["", "day()", "bucket(id)", "bucket(0, id)", "week(at)"] {
            assert!(PartitionField::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_before_1970_is_in_its_own_hour_in_both_formats() {
        let (field, cell) = (PartitionField::parse("hour(at)").unwrap(), Scalar::Timestamp(-1));
        assert_eq!(field.text_of(cell).unwrap(), "1969-12-31-23");
        let function = create_transform_function(&field.transform).unwrap();
        assert_eq!(transformed(cell, &*function), Some(Some(PrimitiveLiteral::Int(-1))));
    }
}
