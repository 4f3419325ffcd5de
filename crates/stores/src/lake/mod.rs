//! Delta and Iceberg tables: one layer for rows, files and upkeep, over two [formats](format).
//!
//! - A batch's files and its mark are in one commit, and every commit is conditional on the state of
//!   the table that it was made for. So a commit whose reply was lost cannot land after a later one.
//! - A schema changes in a commit of its own, before any file needs the change. Where a type
//!   changes, that commit also replaces each file that has the column.
//! - A file is never deleted once a commit that names it has been tried, except by
//!   [upkeep](upkeep), which first reads what the table needs.

mod columns;
mod commands;
mod compaction;
mod conform;
mod deletes;
mod delta;
mod evolution;
mod format;
mod iceberg;
mod keyed;
mod names;
mod options;
mod partition;
mod reader;
mod rewrite;
mod schema;
mod staged;
mod statistics;
mod table;
mod target;
mod upkeep;
mod writer;

pub use self::delta::DELTA;
pub(crate) use self::delta::{delta_table, delta_target};
pub use self::iceberg::ICEBERG;
pub(crate) use self::options::{StoreOptions, delta_options};
