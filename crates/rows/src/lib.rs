//! Internal to Forebay: schemas and the decoders that turn payloads into rows.
//!
//! A [`RowSpec`] is what a target's keys say about rows, and its [`Pipeline`] turns a batch into
//! Arrow record batches: a decoder, and then stages such as windows. Every format is read through
//! one `Reader` interface, so row paths, inference, fitting and rescue are the same code for all.
//!
//! - A column is null only where its message had no value. Otherwise the column widens, or the
//!   message is rejected.
//! - A rejected message leaves no row behind.
//! - A target that keeps types owns its [`TableSchema`], and the pipeline says how that must grow.

mod advice;
pub mod avro;
mod columns;
pub mod csv;
mod debezium;
mod decoder;
mod embedded;
mod envelope;
mod format;
pub mod fuzz;
mod infer;
mod json;
mod json_rows;
pub mod keyed;
mod limits;
mod logical;
mod outline;
mod output;
mod payload;
pub mod pipeline;
mod protobuf;
mod reader;
mod registry;
mod replay;
mod scalars;
mod schema;
mod shaping;
mod sharing;
mod spec;
mod table;
mod tape;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod text;
pub mod types;
mod unwrap;
pub mod window;
mod xml;

pub use advice::MISSPELT_COLUMNS;
pub use envelope::is_reserved;
pub use infer::{Hold, Role, Seen, Shape};
pub use json::{JsonWriter, write_bare, write_json_lines};
pub use json_rows::RowWriter;
pub use logical::Infinity;
pub use outline::Outline;
pub use pipeline::{Pipeline, Rows, Step};
pub use reader::Scalar;
pub use replay::{is_passthrough, to_messages};
pub use scalars::Cells;
pub use schema::{
    ColumnSettings, Conflict, RouteState, SchemaSettings, Schemas, StoredSchema, TableLimits,
    TableSchema, Widening, parse_type,
};
pub use shaping::{Route, Router};
pub use spec::{Mode, RowSettings, RowSpec};
pub use table::{Digits, Recast, parse_time};
pub use types::{is_json, type_name};

/// The engine's status, with the fields that this crate's stages add to each target.
pub type ConsumerStatus = forebay_core::engine::ConsumerStatus<window::WindowStatus>;
pub type LaneStatus = forebay_core::engine::LaneStatus<window::WindowStatus>;
