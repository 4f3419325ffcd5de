//! JSON in and out. Numbers keep every digit in both directions.

mod connect;
mod connect_schemas;
mod parser;
mod read;
mod schema;
mod types;
mod write;

pub(crate) use connect::connect_key;
pub(crate) use connect_schemas::{ConnectSchema, ConnectSchemas, Content};
pub(crate) use parser::JsonParser;
pub(crate) use read::JsonReader;
pub(crate) use types::JsonTypes;
pub use write::{JsonWriter, write_bare, write_json_lines};
pub(crate) use write::{write_scalar, write_text};
