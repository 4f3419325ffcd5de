//! The promised API. It wraps the internal crates, so that none of their traits shows in it.

pub(crate) mod builder;
pub(crate) mod connection;
pub(crate) mod error;
pub(crate) mod publisher;
