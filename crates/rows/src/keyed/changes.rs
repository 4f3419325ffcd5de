//! What each row of a chunk asks of a keyed table.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_buffer::BooleanBuffer;
use forebay_core::Rejection;

use super::Version;

/// Except in an upsert, only the key's columns mean anything.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Op {
    /// Replaces the row with the same key, or adds one.
    #[default]
    Upsert,
    Delete,
    /// Removes every row that is not newer, and refuses older changes from then on. It has no key.
    Truncate,
    /// Follows a delete in its message, and gives the row which that removed this key, unless the
    /// key has a row or a newer delete. The row keeps its version. So its values are still there
    /// for the upsert that completes a change of key.
    Move,
}

/// The key's columns have a value in every row but a truncate.
pub struct Changes {
    /// The names of the key's columns. There are none if a chunk has only truncates.
    pub key: Arc<[String]>,
    pub ops: Vec<Op>,
    pub versions: Vec<Version>,
    /// By a column's place, the upserts that leave it as it is. They have a null there.
    pub unchanged: BTreeMap<usize, BooleanBuffer>,
    /// If so, a column that the rows lack is unchanged too, and a new key's unchanged columns are
    /// as if they were absent. If not, an upsert whose unchanged value is in no row is
    /// [rejected](Self::unavailable).
    pub is_partial: bool,
}

impl Changes {
    pub fn unavailable(column: &str) -> Rejection {
        let reason = format!(
            "the value of `{column}` was left out as unchanged, and the table has no row to take it \
             from; if the row's key has just changed, replay this message, and otherwise snapshot \
             the source table again, or give it `REPLICA IDENTITY FULL`"
        );
        Rejection::new(reason).in_column(column)
    }

    pub(crate) fn take(self, kept: &[u32]) -> Self {
        let rows = || kept.iter().map(|row| *row as usize);
        let of_kept =
            |(place, it): (_, BooleanBuffer)| (place, rows().map(|row| it.value(row)).collect());
        Self {
            ops: rows().map(|row| self.ops[row]).collect(),
            versions: rows().map(|row| self.versions[row]).collect(),
            unchanged: self.unchanged.into_iter().map(of_kept).collect(),
            ..self
        }
    }
}
