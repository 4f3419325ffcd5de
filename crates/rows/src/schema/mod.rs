//! Schemas: as users declare them, and as lanes store them.

mod declared;
mod path;
mod spelling;
mod stored;

pub(crate) use declared::Declared;
pub use declared::{ColumnSettings, SchemaSettings, Schemas};
pub(crate) use path::{Path, PathStep, push_key};
pub(crate) use spelling::parse_type;
pub use stored::StoredSchema;
