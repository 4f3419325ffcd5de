//! Applies changes to a table that has a key, and passes over those that are older than what it has.
//!
//! The rows are encoded, folded to one write for each key, and sent as arrays of records. Each key's
//! version is stored in a side table, in the same transaction.

mod apply;
mod change;
mod keys;
mod runs;
mod side_table;
mod statements;
mod step;
mod truncate;
mod versions;

pub(super) use self::apply::Applier;
pub(super) use self::change::Change;
pub(super) use self::side_table::SideTable;
pub(super) use self::versions::Versions;
