//! `where`, `mask`, `select` and routes, which stand between a message and its columns.
//!
//! They work on documents, before any column is made. So a row that is filtered or goes elsewhere
//! teaches its table nothing, and what is masked cannot reach `_rescued` or a `json` column. A
//! declared schema is read first, and its rows become documents again.
//!
//! Without a schema, an expression sees each value with the type that it has in its own message, so
//! its result does not depend on other messages or on where batches end.

mod cells;
mod changes;
mod declared;
mod documents;
mod evaluate;
mod failures;
mod forms;
mod input;
mod mask;
mod mask_columns;
mod mask_message;
mod route;
mod select;
mod settings;
mod shaper;
mod shared;
mod source;
#[cfg(all(test, feature = "sql"))]
mod tests;

pub(crate) use documents::ShapedRows;
pub(crate) use forms::Filtered;
pub use forms::Router;
pub use route::Route;
pub(crate) use settings::{Shaped, Shaping, ShapingKeys};
pub(crate) use shaper::{Shaper, Verdict};
