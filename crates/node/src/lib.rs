//! Internal to Forebay: all that one `forebay run` is, without its commands and its server.
//!
//! Each of these modules uses only those before it:
//!
//! 1. [`data`] is the data folder and the master key.
//! 2. [`catalog`] lists the connectors.
//! 3. [`config`] reads and edits `forebay.toml`.
//! 4. [`plan`] makes each consumer's source and targets, and reaches no service.
//! 5. [`sample`], [`schemas`] and [`report`] read what is stored, for commands and the API.
//! 6. [`runtime`] runs the consumers, and carries out requests to change them.

pub mod catalog;
pub mod config;
pub mod data;
mod failure;
pub mod plan;
pub mod report;
pub mod runtime;
pub mod sample;
pub mod schemas;
pub mod tables;
pub mod token;

pub use failure::Failure;
