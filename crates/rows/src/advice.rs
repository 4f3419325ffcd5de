//! Warnings that a config may not suit the messages. Each is logged once while a consumer runs.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow_array::ArrayRef;
use parking_lot::Mutex;

use crate::SchemaSettings;
use crate::limits::MAX_COLUMNS;

/// Log collectors cut lines at about this length.
const LONGEST_SCHEMA_BYTES: usize = 12_000;

#[derive(Default)]
pub(crate) struct Advice {
    /// The consumer's address, which tells the reader of the log whose warning it is.
    source: String,
    rescued_paths: Mutex<HashSet<String>>,
    has_spoken_of_rows: AtomicBool,
    has_seen_declared_columns: AtomicBool,
}

impl Advice {
    pub(crate) fn new(source: &str) -> Self {
        Self { source: source.to_owned(), ..Self::default() }
    }

    pub(crate) fn values_were_rescued<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a String>,
        schema: impl FnOnce() -> Option<SchemaSettings>,
    ) {
        let mut known = self.rescued_paths.lock();
        let is_new = |path: &&String| known.len() < MAX_COLUMNS && known.insert((*path).clone());
        let paths: Vec<&str> = paths.into_iter().filter(is_new).map(String::as_str).collect();
        if paths.is_empty() {
            return;
        }
        let columns = schema().map(|schema| {
            schema.columns_toml().replace("[\n  ", "[").replace(",\n]", "]").replace("\n ", "")
        });
        let remedy = match columns.filter(|columns| columns.len() <= LONGEST_SCHEMA_BYTES) {
            Some(columns) => format!("paste and edit: schema.columns = {columns}"),
            None => "paste and edit what `forebay schema show CONSUMER` prints".to_owned(),
        };
        tracing::warn!(
            from = self.source,
            "values at {} do not fit the inferred schema, and are kept in `_rescued`. In a change \
             log, a new type needs a new column name (with a `path`) or a new target. To choose \
             the types yourself, {remedy}",
            paths.join(", ")
        );
    }

    /// Notes rows under a declared schema. Only the first are suspect if they hold no value.
    pub(crate) fn declared_columns_filled(&self, columns: &[ArrayRef]) {
        if !self.has_seen_declared_columns.swap(true, Ordering::Relaxed)
            && !columns.is_empty()
            && columns.iter().all(|column| column.null_count() == column.len())
        {
            tracing::warn!(
                from = self.source,
                "every column of the schema is null in the first rows, which are delivered all \
                 the same; check the names' case, `path` and `rows` with `forebay preview`"
            );
        }
    }

    /// Notes a batch that had readable messages. Only a first one without rows is suspect.
    pub(crate) fn row_path_found(&self, rows: u64) {
        if !self.has_spoken_of_rows.swap(true, Ordering::Relaxed) && rows == 0 {
            tracing::warn!(
                from = self.source,
                "`rows` finds no row in the first messages, which count as delivered all the \
                 same; `forebay preview` shows what it finds"
            );
        }
    }
}
