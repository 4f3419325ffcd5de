//! The rules for rows, tested from a consumer's keys to the rows that a target gets.

mod ahead;
mod declared;
mod embedded;
mod inferred;
mod joins;
mod json;
mod modes;
mod parts;
mod properties;
mod sharing;
mod widening;
