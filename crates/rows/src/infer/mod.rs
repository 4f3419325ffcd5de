//! Inference: what is known of each column's values, and how a new value changes that.
//!
//! A column's type is the join of its values' types, so it does not depend on their order or on
//! where batches end. Only a [`Hold`], or a column's age, stops it from following the data.

mod fields;
mod join;
mod learner;
mod read;
mod scalars;
mod shape;

pub(crate) use fields::Fields;
pub(crate) use join::Joiner;
pub(crate) use learner::{Learner, Terms};
pub(crate) use read::ShapeReader;
pub use scalars::Seen;
pub(crate) use scalars::{Change, Syntax, WIDE_DECIMAL, is_plain_numeral, wider};
pub(crate) use shape::{Age, Form};
pub use shape::{Hold, Role, Shape};
