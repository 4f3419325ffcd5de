//! Columns being built, and the rules by which a document's values get into them.

mod column;
mod elements;
mod fit;
mod keys;
mod members;
mod misfit;
mod number;
mod recast;
mod rescue;
mod restore;
mod route;
mod rule;
mod select;
mod strays;
mod strings;
mod time;
mod write;

pub(crate) use column::Column;
pub(crate) use fit::Rules;
pub(crate) use members::{Members, Names};
pub(crate) use misfit::cut;
pub use number::Digits;
pub use recast::Recast;
pub(crate) use rescue::Trail;
pub(crate) use route::Route;
pub(crate) use select::{Inherited, Parents, Selector, Source};
pub use time::parse_time;
pub(crate) use time::{Pattern, Zone};
pub(crate) use write::Writer;

/// The column of a row that is not an object.
pub(crate) const VALUE: &str = "value";

/// The key of an XML element's text, beside attributes or children.
pub(crate) const TEXT: &str = "#text";

/// The payload's columns.
#[derive(Default)]
pub(crate) struct Table {
    /// The row's own fields, or the declared columns.
    pub(crate) own: Members,
    /// The inferred fields of the objects around a row, each keyed by its path from the root.
    pub(crate) parents: Members,
}

impl Table {
    pub(crate) fn columns(&mut self) -> impl Iterator<Item = &mut Column> {
        self.own.columns.iter_mut().chain(&mut self.parents.columns)
    }
}
