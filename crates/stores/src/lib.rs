//! Internal to Forebay: the change log, files, Postgres and HTTP.

mod file_source;

pub use file_source::FileSource;
