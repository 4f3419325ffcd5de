//! The common message types that stand for one value.

use std::fmt::Write;

use chrono::{NaiveDate, NaiveTime};
use forebay_core::Rejection;
use prost_reflect::MessageDescriptor;

use crate::infer::WIDE_DECIMAL;
use crate::logical::BytesMeaning;
use crate::output::Output;
use crate::reader::Scalar;
use crate::types::Type;

/// The years 1 to 9999.
const SECONDS: std::ops::Range<i64> = -62_135_596_800..253_402_300_800;

#[derive(Clone, Copy)]
pub(super) enum WellKnown {
    /// Its one field's value.
    Wrapper,
    /// `Struct` or `ListValue`.
    Collection,
    Value,
    Timestamp,
    Duration,
    FieldMask,
    Date,
    TimeOfDay,
    Decimal,
}

impl WellKnown {
    pub(super) fn of(message: &MessageDescriptor) -> Option<Self> {
        const WRAPPED: [&str; 9] =
            ["Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes"];
        let is_wrapper =
            |name: &str| name.strip_suffix("Value").is_some_and(|it| WRAPPED.contains(&it));
        // A schema may define such a name itself, and a wrapper of a message could be endless.
        let is_scalar = message.fields().next()?.kind().as_message().is_none();
        Some(match (message.package_name(), message.name()) {
            ("google.protobuf", name)
                if is_wrapper(name) && is_scalar && message.fields().len() == 1 =>
            {
                Self::Wrapper
            }
            _ if message.package_name() == "google.protobuf"
                && !message.parent_file().name().starts_with("google/protobuf/") =>
            {
                return None;
            }
            ("google.protobuf", "Struct" | "ListValue") => Self::Collection,
            ("google.protobuf", "Value") => Self::Value,
            ("google.protobuf", "Timestamp") => Self::Timestamp,
            ("google.protobuf", "Duration") => Self::Duration,
            ("google.protobuf", "FieldMask") => Self::FieldMask,
            ("google.type", "Date") => Self::Date,
            ("google.type", "TimeOfDay") => Self::TimeOfDay,
            ("confluent.type", "Decimal") => Self::Decimal,
            _ => return None,
        })
    }

    pub(super) fn column_type(self) -> Type {
        match self {
            Self::Wrapper | Self::Collection | Self::Value => Type::Json,
            Self::Timestamp => Type::Timestamp,
            Self::Duration => Type::Decimal { precision: 21, scale: 9 },
            Self::FieldMask | Self::TimeOfDay => Type::String,
            Self::Date => Type::Date,
            Self::Decimal => WIDE_DECIMAL,
        }
    }

    /// Writes the value that these fields make, which come with their numbers.
    pub(super) fn write(
        self,
        fields: &[(u32, Scalar<'_>)],
        out: &mut Output,
    ) -> Result<(), Rejection> {
        let field = |number| fields.iter().rfind(|it| it.0 == number).map(|it| it.1);
        let whole = |number| match field(number) {
            Some(Scalar::Int(it)) => it.into(),
            Some(Scalar::Long(it)) => it,
            _ => 0,
        };
        let part = |number| u32::try_from(whole(number)).unwrap_or(u32::MAX);
        let invalid = |what| Rejection::new(format!("{what} is out of its range"));
        match self {
            Self::Timestamp if SECONDS.contains(&whole(1)) && part(2) < 1_000_000_000 => {
                out.scalar(Scalar::Timestamp(whole(1) * 1_000_000 + whole(2) / 1000))
            }
            Self::Timestamp => Err(invalid("a timestamp")),
            Self::Duration => {
                let unscaled = i128::from(whole(1)) * 1_000_000_000 + i128::from(whole(2));
                out.scalar(Scalar::Decimal { unscaled, scale: 9 })
            }
            Self::Date if fields.is_empty() => out.scalar(Scalar::Null),
            Self::Date => match NaiveDate::from_ymd_opt(part(1) as i32, part(2), part(3)) {
                Some(date) if (1..10_000).contains(&part(1)) => {
                    out.scalar(Scalar::Date(date.to_epoch_days()))
                }
                // The type allows a zero for the year, or for the day and month.
                _ => {
                    out.text(|text| write!(text, "{:04}-{:02}-{:02}", whole(1), whole(2), whole(3)))
                }
            },
            Self::TimeOfDay => {
                match NaiveTime::from_hms_nano_opt(part(1), part(2), part(3), part(4)) {
                    Some(time) => out.text(|text| write!(text, "{time}")),
                    None => out.text(|text| {
                        write!(text, "{:02}:{:02}:{:02}", whole(1), whole(2), whole(3))
                    }),
                }
            }
            Self::Decimal => {
                let scale = usize::try_from(whole(3)).map_err(|_| invalid("a decimal's scale"))?;
                let bytes = if let Some(Scalar::Bytes(bytes)) = field(1) { bytes } else { &[] };
                BytesMeaning::decimal(1, scale).write(bytes, out)
            }
            _ => {
                let paths = fields
                    .iter()
                    .filter_map(|it| if let Scalar::Text(path) = it.1 { Some(path) } else { None });
                out.scalar(Scalar::Text(&paths.collect::<Vec<_>>().join(",")))
            }
        }
    }
}
