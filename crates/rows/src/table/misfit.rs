//! The dead letters for values that no column takes.

use forebay_core::Rejection;

use super::column::{Column, Data};
use super::members::Members;
use super::number::{Digits, with_decimal_point};
use super::rescue::Trail;
use super::rule::Rule;
use crate::infer::Hold;
use crate::limits::MAX_FIELDS;
use crate::reader::{Read, ReadPosition, Reader, Stop};

const SHOWN_BYTES: usize = 60;
const NULL_WORDS: [&str; 5] = ["null", "na", "n/a", "none", r"\\N"];
const WIDEN: &str = "`forebay schema widen CONSUMER --yes` widens it and replays this message";

pub(super) fn located(rejection: Rejection, reader: &impl Reader, place: ReadPosition) -> Stop {
    match reader.byte_offset(place) {
        Some(offset) => rejection.at_byte(offset).into(),
        None => rejection.into(),
    }
}

/// Says why an inferred column has not followed the data, and what to do.
fn held(rule: &Rule, problem: &str) -> Rejection {
    let name = rule.column.as_deref().unwrap_or_default();
    let remedy = match &rule.hold {
        Hold::Free => {
            format!(", and the column is too well established to change unaided; {WIDEN}")
        }
        Hold::Frozen(why) => format!(", and {why}"),
        Hold::Scalar => {
            ", and `key`, `version`, `partition_by` or a window needs a single value there; correct \
             the sender"
                .to_owned()
        }
        Hold::Kind => "; a window reads the column, so correct the sender".to_owned(),
        Hold::Declared => format!(
            ", which is the column's declared type; `forebay schema widen CONSUMER {name} TYPE \
             --yes` changes that"
        ),
        Hold::UserMade => {
            "; convert the value with `select`, or change the column's type in the target, and \
             replay this message"
                .to_owned()
        }
    };
    Rejection::new(format!("column `{name}`: {problem}{remedy}")).in_column(name)
}

/// Passes a value that does not fit its column.
#[cold]
pub(super) fn misfit(reader: &mut impl Reader, column: &Column, trail: &Trail<'_>) -> Read {
    let (start, mut value) = (reader.place(), Vec::new());
    reader.copy_json(&mut value)?;
    let (value, kind) = (String::from_utf8_lossy(&value), column.kind().brief());
    let problem = format!("{} at {} does not fit {kind}", cut(&value), trail.path());
    let rejection = match column.data {
        _ if column.rule.column.is_some() => held(&column.rule, &problem),
        _ if NULL_WORDS.iter().any(|it| it.eq_ignore_ascii_case(value.trim_matches('"'))) => {
            Rejection::new(format!(
                "{problem}; check its `type`, or in CSV add it to `csv.nulls` if it means null"
            ))
        }
        Data::Date(_) | Data::Timestamp(_) | Data::TimestampNtz(_) => {
            Rejection::new(format!("{problem}; check its `type` or `pattern`"))
        }
        _ if column.kind().is_number() && column.pattern.is_some() => Rejection::new(format!(
            "{problem} with a decimal comma; check its `type` and `decimal_comma`"
        )),
        _ if column.kind().is_number() && has_decimal_comma(&value) => Rejection::new(format!(
            "{problem}; if that is a decimal comma, give the column `decimal_comma = true`"
        )),
        _ => Rejection::new(format!("{problem}; check its `type`")),
    };
    Err(located(rejection, reader, start))
}

fn has_decimal_comma(json: &str) -> bool {
    let plain = with_decimal_point(json.trim_matches('"')).filter(|_| json.contains(','));
    plain.is_some_and(|it| Digits::parse(&it).is_some())
}

/// Passes a value that has no parts of the kind that a column's path leads to.
#[cold]
pub(super) fn dead_end(reader: &mut impl Reader, place: &str) -> Read<Rejection> {
    let (start, mut value) = (reader.place(), Vec::new());
    reader.copy_json(&mut value)?;
    let value = cut(&String::from_utf8_lossy(&value));
    let reason = format!(
        "a column's `path` leads into {value} at {place}, which has no such part; check the path"
    );
    Ok(reader.byte_offset(start).into_iter().fold(Rejection::new(reason), Rejection::at_byte))
}

pub(crate) fn cut(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(SHOWN_BYTES)];
    [shown, if shown.len() < text.len() { "…" } else { "" }].concat()
}

/// For an XML element that repeats in a column of single values.
#[cold]
pub(super) fn repeated(column: &Column, trail: &Trail<'_>) -> Stop {
    let (path, kind) = (trail.path(), column.kind().brief());
    let problem = format!("{path} comes more than once, and its type {kind} holds one value");
    match column.rule.column {
        Some(_) => held(&column.rule, &problem).into(),
        None => Rejection::new(format!("{problem}; declare it as an array")).into(),
    }
}

/// For a field that inference has refused to add.
#[cold]
pub(super) fn too_many_fields(members: &Members, trail: &Trail<'_>) -> Stop {
    let path = trail.path();
    if members.rule.column.is_none() {
        return Rejection::new(format!(
            "{path} and the message's other new fields would give the table too many columns; \
             declare a `schema` with those that you need"
        ))
        .into();
    }
    let problem = format!("{path} and its like would give a struct more than {MAX_FIELDS} fields");
    held(&members.rule, &problem).into()
}
