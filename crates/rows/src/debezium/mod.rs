//! Debezium's change events: what one says, in any format that a [`Reader`](crate::reader::Reader)
//! reads. Shaping makes the rows.

mod event;
mod facts;
mod schemaless;
mod source;
#[cfg(test)]
mod tests;
mod values;

pub(crate) use self::event::{Event, Image, Operation};
pub(crate) use self::facts::Fact;
pub(crate) use self::schemaless::{Hints, as_declared, copy_as_declared, copy_undeclared};
pub(crate) use self::source::SourceTable;
pub(crate) use self::values::{PLACEHOLDER, is_blank};

/// The header of the delete that begins a change of key.
pub(crate) const NEW_KEY: &str = "__debezium.newkey";
/// The header of the create that completes one.
pub(crate) const OLD_KEY: &str = "__debezium.oldkey";
