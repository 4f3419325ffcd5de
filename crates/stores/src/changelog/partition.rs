//! Hive-style folders: `country=DE/ordered_at_day=2025-03-30/`.
//!
//! A value stands behind `NAME=`, with ASCII other than letters, digits and `-_.` percent-encoded,
//! so no value can be a path of its own. The column also stays in the files.

use std::collections::HashSet;
use std::fmt::Write;

use arrow_array::RecordBatch;
use chrono::DateTime;
use forebay_core::Rejection;
use forebay_core::settings::SettingError;
use forebay_rows::{RowSpec, Scalar};
use percent_encoding::percent_encode_byte;

use crate::cell::{to_micros, to_text};
use crate::columns::{NestedCells, check_column};

const NULL_FOLDER: &str = "__HIVE_DEFAULT_PARTITION__";
/// What common file systems allow.
const LONGEST_NAME_BYTES: usize = 255;
/// Leaves room for the log's folder and the file's name in the 1,024 bytes of an object's key.
const LONGEST_PATH_BYTES: usize = 640;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Transform {
    Value,
    Day,
    Hour,
}

#[derive(Debug)]
struct PartitionField {
    column: String,
    transform: Transform,
    /// The escaped text before `=`.
    label: String,
}

#[derive(Debug)]
pub(super) struct Partitioning(Vec<PartitionField>);

/// Only ASCII is escaped, since Spark and Hive read an escaped byte as a character of its own.
fn escape(text: &str, path: &mut String) {
    for character in text.chars() {
        match u8::try_from(character) {
            Ok(byte @ ..0x80) if !byte.is_ascii_alphanumeric() && !b"-_.".contains(&byte) => {
                path.push_str(percent_encode_byte(byte));
            }
            _ => path.push(character),
        }
    }
}

impl PartitionField {
    fn parse(text: &str) -> Result<Self, SettingError> {
        let call = text.strip_suffix(')').and_then(|call| call.split_once('('));
        let (column, transform, suffix) = match call {
            None => (text, Transform::Value, ""),
            Some(("day", column)) => (column.trim(), Transform::Day, "_day"),
            Some(("hour", column)) => (column.trim(), Transform::Hour, "_hour"),
            Some((other, _)) => {
                return Err(SettingError::unknown("function", other, &["day", "hour"]));
            }
        };
        // Readers skip folders that start with `_` or `.`.
        let label = column.replace('.', "_");
        let label = label.trim_start_matches('_');
        if label.is_empty() {
            return Err(SettingError::new("this names no column")
                .help("write a column's name, `day(COLUMN)` or `hour(COLUMN)`"));
        }
        let mut escaped = String::new();
        escape(label, &mut escaped);
        Ok(Self { column: column.to_owned(), transform, label: escaped + suffix })
    }

    /// The column, or else the field of a struct that a dotted name leads to.
    fn find<'a>(&self, rows: &'a RecordBatch) -> Option<NestedCells<'a>> {
        let whole = NestedCells::find(rows, [self.column.as_str()].into_iter());
        whole.or_else(|| NestedCells::find(rows, self.column.split('.')))
    }

    /// `cell` is `None` for a list, struct or map.
    fn write_folder(&self, cell: Option<Scalar>, path: &mut String) -> Result<(), &'static str> {
        let start = path.len();
        path.push_str(&self.label);
        path.push('=');
        match (cell, self.transform) {
            // Spark refuses a folder with no value.
            (Some(Scalar::Null), _) | (Some(Scalar::Text("")), Transform::Value) => {
                path.push_str(NULL_FOLDER)
            }
            (_, Transform::Value) => {
                let text = cell.and_then(to_text).ok_or("is not a single value")?;
                let mut text = text.as_ref();
                // A whole number keeps its folder when its column widens.
                if matches!(cell, Some(Scalar::Double(_))) {
                    text = text.strip_suffix(".0").unwrap_or(text);
                }
                if text == NULL_FOLDER || text.eq_ignore_ascii_case("null") {
                    path.push_str(percent_encode_byte(text.as_bytes()[0]));
                    text = &text[1..];
                }
                escape(text, path);
            }
            (_, Transform::Day | Transform::Hour) => {
                let time = cell.and_then(to_micros).and_then(DateTime::from_timestamp_micros);
                let time = time.ok_or("is not a date or a time")?.naive_utc();
                let _ = write!(path, "{}", time.date());
                if self.transform == Transform::Hour {
                    let _ = write!(path, "-{:02}", chrono::Timelike::hour(&time));
                }
            }
        }
        if path.len() - start > LONGEST_NAME_BYTES || path.len() > LONGEST_PATH_BYTES {
            return Err("is too long");
        }
        path.push('/');
        Ok(())
    }
}

impl Partitioning {
    pub(super) fn parse(entries: &[String], spec: &RowSpec) -> Result<Self, SettingError> {
        let mut labels = HashSet::new();
        let levels = entries.iter().enumerate().map(|(index, text)| {
            let level = PartitionField::parse(text).map_err(|error| error.at(index))?;
            check_column(spec, &level.column).map_err(|error| error.at(index))?;
            if labels.insert(level.label.to_lowercase()) {
                return Ok(level);
            }
            let error = SettingError::new(format!("two levels would be named `{}`", level.label));
            Err(error.help("remove one").at(index))
        });
        levels.collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|level| level.column.as_str())
    }

    /// The first of its columns that `rows` lacks. Its rows go to the folder for null.
    pub(super) fn missing_column(&self, rows: &RecordBatch) -> Option<&str> {
        self.0.iter().find(|level| level.find(rows).is_none()).map(|level| level.column.as_str())
    }

    /// Calls `place` with each row's number and its folder, which ends in `/`.
    pub(super) fn route(
        &self,
        rows: &RecordBatch,
        mut place: impl FnMut(usize, Result<&str, Rejection>),
    ) {
        let columns: Vec<_> = self.0.iter().map(|level| level.find(rows)).collect();
        let mut path = String::new();
        for row in 0..rows.num_rows() {
            path.clear();
            let written = self.0.iter().zip(&columns).try_for_each(|(level, column)| {
                let cell = column.as_ref().map_or(Some(Scalar::Null), |cells| cells.get(row));
                level.write_folder(cell, &mut path).map_err(|problem| {
                    Rejection::new(format!(
                        "the value of `{}` {problem}, so it cannot name a folder; change \
                         `partition_by` or the schema, and replay it",
                        level.column
                    ))
                    .in_column(&level.column)
                })
            });
            place(row, written.map(|()| path.as_str()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder(level: &str, cell: Scalar) -> Result<String, &'static str> {
        let mut path = String::new();
        PartitionField::parse(level).unwrap().write_folder(Some(cell), &mut path).map(|()| path)
    }

    #[test]
    fn a_value_stays_one_folder_name() {
        assert_eq!(folder("k", Scalar::Text("../ä b\0")).unwrap(), "k=..%2Fä%20b%00/");
        assert_eq!(folder("k", Scalar::Text(&"x".repeat(254))), Err("is too long"));
    }

    #[test]
    fn text_that_spells_null_is_told_from_null() {
        assert_eq!(folder("k", Scalar::Null).unwrap(), format!("k={NULL_FOLDER}/"));
        assert_eq!(folder("k", Scalar::Text("NULL")).unwrap(), "k=%4EULL/");
        assert!(folder("k", Scalar::Text(NULL_FOLDER)).unwrap().starts_with("k=%5F_HIVE"));
    }

    #[test]
    fn days_and_hours_are_in_utc_under_a_name_that_readers_do_not_skip() {
        let late = Scalar::Text("2025-03-30T23:30:00-02:00");
        assert_eq!(folder("day(_at)", late).unwrap(), "at_day=2025-03-31/");
        assert_eq!(folder("hour(at)", Scalar::Timestamp(-1)).unwrap(), "at_hour=1969-12-31-23/");
        assert_eq!(folder("day(at)", Scalar::Long(5)), Err("is not a date or a time"));
    }
}
