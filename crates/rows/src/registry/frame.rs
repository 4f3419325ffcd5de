//! How Confluent's serializers name a schema: before the datum, or in a header.

use std::fmt;

use forebay_core::{Message, Value};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Frame {
    Id(u32),
    Guid(u128),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, derive_more::Display)]
pub(super) enum Side {
    #[display("key")]
    Key,
    #[display("value")]
    Value,
}

impl Frame {
    /// The frame at the start of these bytes, and what follows it.
    pub(crate) fn of(bytes: &[u8]) -> Option<(Self, &[u8])> {
        match bytes.split_first()? {
            (0, rest) => {
                let (id, rest) = rest.split_first_chunk()?;
                Some((Self::Id(i32::from_be_bytes(*id).try_into().ok()?), rest))
            }
            (1, rest) => {
                let (guid, rest) = rest.split_first_chunk()?;
                Some((Self::Guid(u128::from_be_bytes(*guid)), rest))
            }
            _ => None,
        }
    }

    pub(super) fn in_header(message: &Message, side: Side) -> Option<(Self, &[u8])> {
        let name = if side == Side::Key { "__key_schema_id" } else { "__value_schema_id" };
        match &message.headers.iter().rfind(|it| it.name == name)?.value {
            Value::Bytes(bytes) => Self::of(bytes),
            Value::Text(text) => Self::of(text.as_bytes()),
            _ => None,
        }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => write!(out, "{id}"),
            Self::Guid(guid) => {
                let hex = format!("{guid:032x}");
                out.write_str(
                    &[&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"),
                )
            }
        }
    }
}
