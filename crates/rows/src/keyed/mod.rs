//! Rows as changes to a table that has a key.

mod changes;
mod version;

pub use self::changes::{Changes, Op};
pub use self::version::{
    BrokerPosition, Newest, Position, SourceKind, SourcePosition, SpoolPosition, Version,
};
