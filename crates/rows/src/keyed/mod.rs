//! Rows as changes to a table that has a key.
//!
//! The decoder gives each row a [`Draft`] of its change. After the last stage, the [`Keyer`] checks
//! the key's columns, reads the `version` column, and makes [`Changes`] of the drafts.

mod changes;
mod draft;
mod keyer;
mod lineage;
mod order;
mod settings;
#[cfg(all(test, feature = "sql"))]
mod tests;
mod version;

pub use self::changes::{Changes, Op};
pub(crate) use self::draft::{Draft, Facts, broker_position};
pub(crate) use self::keyer::Keyer;
pub(crate) use self::lineage::{Lineage, Sharing};
pub use self::settings::Key;
pub(crate) use self::settings::{KeyedKeys, Keying};
pub use self::version::{
    BrokerPosition, Newest, Position, SourceKind, SourcePosition, SpoolPosition, Version,
};
