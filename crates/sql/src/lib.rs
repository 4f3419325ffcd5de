//! Internal to Forebay: the SQL expressions of `where` and `select`, on DataFusion.
//!
//! An expression's inputs are the paths that it names, such as `customer.tier`. The caller finds
//! their values, and compiles the expression for the types that those have.
//!
//! - Nothing wraps: an overflow, a division by zero or a failed cast is an error.
//! - Integers and decimals compare exactly.
//! - The same inputs and [`Context`] give the same result, and nothing else is read.

#[cfg(not(feature = "engine"))]
mod absent;
#[cfg(feature = "engine")]
mod engine;

use std::fmt;

#[cfg(not(feature = "engine"))]
pub use absent::{Compiled, Expression, parse_item};
#[cfg(feature = "engine")]
pub use engine::{Compiled, Expression, parse_item};
use forebay_core::Timestamp;

/// A column, and the way to a value inside it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reference {
    pub column: String,
    pub steps: Vec<Step>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    Key(String),
    /// From 1, or backwards from -1.
    Index(i64),
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.column)?;
        self.steps.iter().try_for_each(|step| match step {
            Step::Key(key) => write!(out, ".{key}"),
            Step::Index(index) => write!(out, "[{index}]"),
        })
    }
}

/// One entry of `select`.
pub enum Item {
    All { except: Vec<String> },
    Value { expression: Box<Expression>, alias: Option<String> },
}

/// What an expression may know besides its inputs.
#[derive(Clone)]
pub struct Context {
    pub now: Timestamp,
    /// The zone of times that name none, and in which days begin.
    pub zone: String,
    /// Which texts stand for no value, where a number is needed.
    pub is_placeholder: fn(&str) -> bool,
}
