//! Schemas: as users declare them, as targets have them, and as lanes store them.

mod admit;
mod declared;
mod path;
mod spelling;
mod stored;
mod table;

pub(crate) use admit::Admit;
pub use admit::Conflict;
pub(crate) use declared::Declared;
pub use declared::{ColumnSettings, SchemaSettings, Schemas};
pub(crate) use path::{Path, PathStep, ROOT, push_key};
pub(crate) use spelling::parse_row_type;
pub use spelling::parse_type;
pub use stored::{RouteState, StoredSchema};
pub use table::{TableLimits, TableSchema, Widening};
