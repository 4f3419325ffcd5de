//! What a keyed table's rows have come from. Changes with another key, or from another source
//! table, would replace and delete rows that are not theirs.

use forebay_core::Rejection;
use serde::{Deserialize, Serialize};

use super::Facts;
use crate::debezium::{Fact, Operation, SourceTable};

const MAX_SOURCES: usize = 1000;

/// It is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Lineage {
    /// The columns that `key = "auto"` has found.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    key: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    sources: Vec<SourceTable>,
}

/// The parts of a source table's name in which the config lets the table's sources differ.
#[derive(Default)]
pub(crate) struct Sharing {
    /// The key or `where` reads these.
    pub(crate) chosen: Vec<Fact>,
    /// Whether the key has any.
    pub(crate) is_in_key: bool,
}

impl Lineage {
    pub(crate) fn is_empty(&self) -> bool {
        self.key.is_empty() && self.sources.is_empty()
    }

    /// Whether a message's changes are for the table, which `is_new` if it has no columns yet.
    pub(crate) fn admit(
        &mut self,
        facts: &Facts,
        sharing: &Sharing,
        is_new: bool,
    ) -> Result<bool, Rejection> {
        let source = facts.table.as_deref();
        if let Some(source) = source {
            // The delete before it has been judged by its table's full name.
            if facts.is_tombstone && !self.has_topic(&source.topic, is_new) {
                return Ok(false);
            } else if !facts.is_tombstone {
                self.check_source(source, sharing)?;
            }
        }
        if let Some(key) = &facts.key {
            self.admit_key(key)?;
        }
        let Some(source) = source.filter(|_| !facts.is_tombstone) else { return Ok(true) };
        let is_shared = || sharing.is_in_key || self.sources.iter().any(|it| !is_same(it, source));
        if facts.operation == Some(Operation::Truncate) && is_shared() {
            return Err(Rejection::new(format!(
                "`{}` was truncated, and the target holds the rows of other tables too; delete its \
                 rows there, and drop this message",
                source.full_name()
            )));
        }
        if self.sources.len() < MAX_SOURCES && !self.sources.contains(source) {
            self.sources.push(source.clone());
        }
        Ok(true)
    }

    fn has_topic(&self, topic: &str, is_new: bool) -> bool {
        match self.sources.len() {
            0 => !is_new,
            MAX_SOURCES => true,
            _ => self.sources.iter().any(|it| it.topic == topic),
        }
    }

    fn check_source(&self, own: &SourceTable, sharing: &Sharing) -> Result<(), Rejection> {
        let Some(first) = self.sources.first() else { return Ok(()) };
        let is_chosen = |fact| sharing.chosen.contains(&fact);
        // Where a database has no schemas, the two names are one.
        let is_flat = own.schema == own.database && first.schema == first.database;
        let differs = |fact, own: &String, first: &String| own != first && !is_chosen(fact);
        let fact = if differs(Fact::Table, &own.table, &first.table) {
            Fact::Table
        } else if differs(Fact::Schema, &own.schema, &first.schema)
            && !(is_flat && is_chosen(Fact::Database))
        {
            Fact::Schema
        } else if !is_flat && differs(Fact::Database, &own.database, &first.database) {
            Fact::Database
        } else {
            return Ok(());
        };
        let (column, own, first) = (fact.column(), own.full_name(), first.full_name());
        Err(Rejection::new(format!(
            "the change is to `{own}`, and the target holds the rows of `{first}`, whose keys may be \
             the same; put `{{{column}}}` in the address, add `{column}` to `key`, or choose the \
             sources by `{column}` in `where`, and replay this message"
        )))
    }

    fn admit_key(&mut self, key: &[String]) -> Result<(), Rejection> {
        if self.key.is_empty() {
            self.key = key.to_vec();
        }
        let is_known = |name: &String| self.key.iter().any(|it| it.eq_ignore_ascii_case(name));
        if key.len() == self.key.len() && key.iter().all(is_known) {
            return Ok(());
        }
        Err(Rejection::new(format!(
            "the message's key is ({}), and the table's is ({}); name the columns in `key`, or \
             drop the target's table and send all its rows again",
            key.join(", "),
            self.key.join(", ")
        )))
    }
}

fn is_same(one: &SourceTable, other: &SourceTable) -> bool {
    (&one.database, &one.schema, &one.table) == (&other.database, &other.schema, &other.table)
}
