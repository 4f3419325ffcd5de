//! Internal to Forebay: the change log, lake tables, files, Postgres and HTTP.

mod cell;
pub mod changelog;
mod columns;
mod file;
mod file_source;
mod file_target;
mod folder;
mod http;
mod key_hash;
#[cfg(feature = "lake")]
pub mod lake;
mod lines;
mod parquet_file;
#[cfg_attr(not(feature = "pgp"), path = "no_pgp.rs")]
mod pgp;
pub mod postgres;
pub mod routed;
mod service;
mod table;
mod waiting;

pub use file::FILE;
pub use file_source::FileSource;
#[cfg(feature = "cloud")]
pub use folder::STORE;
pub use folder::{Entry, Folder, LocalFolder};
pub use http::HTTP;
pub use service::{Request, Service, ServiceConnector, not_offered};
pub use table::{Description, LakeTable, Survey, Table};
