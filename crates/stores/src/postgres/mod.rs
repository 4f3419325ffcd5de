//! PostgreSQL: rows by binary COPY, with the lane's mark in the same transaction.

mod connection;
mod encode;
mod fit;
mod load;
mod marks;
mod names;
mod number;
mod statements;
mod table;
mod target;
mod unverified;

pub use connection::Postgres;
use connection::Session;
pub use names::column_names;
