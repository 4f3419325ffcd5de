//! One reading of a batch, under one schema.
//!
//! While the server works on some rows, the next are decoded and encoded.

use std::sync::Arc;

use forebay_core::{Fault, blocking};
use forebay_rows::{Rows, TableSchema};
use tokio::task::{JoinError, JoinSet};

use super::Session;
use super::catalog::TableColumn;
use super::encode::Tuples;
use super::history::LastRow;
use super::load::{LoadResult, Loader};
use super::table::{ColumnMapping, Needs, Table};

/// How far encoding may run ahead of the server.
const AHEAD_BYTES: usize = 4 << 20;

pub(super) struct Pass {
    session: Arc<Session>,
    table: Arc<Table>,
    /// The table's columns as this transaction has them.
    pub(super) columns: Option<Vec<TableColumn>>,
    /// `None` before the first rows.
    needs: Option<Needs>,
    mapping: ColumnMapping,
    loader: Option<Arc<Loader>>,
    encoded: Tuples,
    /// At most one load. Dropping the set ends it.
    loading: JoinSet<Result<LoadResult, Fault>>,
    pub(super) loaded: LoadResult,
    pub(super) last_row: Option<LastRow>,
}

impl Pass {
    pub(super) fn new(
        session: Arc<Session>,
        table: Arc<Table>,
        columns: Option<Vec<TableColumn>>,
    ) -> Self {
        let (needs, mapping, loader, encoded, loading, loaded, last_row) = Default::default();
        Self { session, table, columns, needs, mapping, loader, encoded, loading, loaded, last_row }
    }

    /// Makes the mapping fit these rows. Those that were encoded under another are loaded first.
    async fn map(&mut self, rows: &Rows, shapes: &TableSchema) -> Result<(), Fault> {
        let (idle, is_first) = (rows.idle_columns(), self.needs.is_none());
        let mut needs = self
            .needs
            .take()
            .unwrap_or_else(|| Needs { left_out: idle.to_vec(), has_rescued: false });
        let count = needs.left_out.len();
        needs.left_out.retain(|place| idle.binary_search(place).is_ok());
        let mut is_stale = is_first || needs.left_out.len() < count;
        loop {
            if !needs.has_rescued && self.mapping.lacks_rescued(&rows.batch) {
                (needs.has_rescued, is_stale) = (true, true);
            }
            if !std::mem::take(&mut is_stale) {
                break;
            }
            self.drain().await?;
            let schema = (&**rows.batch.schema_ref(), shapes);
            self.mapping =
                self.table.lay_out(&self.session, &mut self.columns, schema, &needs).await?;
            self.loader = None;
        }
        self.needs = Some(needs);
        if !self.mapping.marks_absent && self.mapping.needs_defaults(rows) {
            self.drain().await?;
            (self.mapping.marks_absent, self.loader) = (true, None);
        }
        Ok(())
    }

    pub(super) async fn add(&mut self, rows: &Rows, shapes: &TableSchema) -> Result<(), Fault> {
        self.map(rows, shapes).await?;
        let rejections = blocking(|| self.encoded.append(&self.mapping, rows))?;
        self.loaded.rejections.extend(rejections);
        if let Some(finished) = self.loading.try_join_next() {
            self.count(finished)?;
        }
        if self.loading.is_empty() || self.encoded.bytes.len() >= AHEAD_BYTES {
            self.send().await?;
        }
        Ok(())
    }

    async fn send(&mut self) -> Result<(), Fault> {
        self.wait().await?;
        if self.encoded.messages.is_empty() {
            return Ok(());
        }
        let loader = match self.loader.take() {
            Some(loader) => loader,
            None => Loader::new(self.session.clone(), &self.table, &self.mapping).await?.into(),
        };
        self.loading.spawn(loader.clone().load(std::mem::take(&mut self.encoded)));
        self.loader = Some(loader);
        Ok(())
    }

    pub(super) async fn drain(&mut self) -> Result<(), Fault> {
        self.send().await?;
        self.wait().await
    }

    pub(super) async fn wait(&mut self) -> Result<(), Fault> {
        self.loading.join_next().await.map_or(Ok(()), |finished| self.count(finished))
    }

    fn count(
        &mut self,
        finished: Result<Result<LoadResult, Fault>, JoinError>,
    ) -> Result<(), Fault> {
        let loaded =
            finished.map_err(|error| Fault::retry(format!("a COPY broke off: {error}")))??;
        if let Some(tuples) = loaded.last_message {
            self.last_row = Some(LastRow::of(&self.mapping, &tuples));
        }
        self.loaded.rows += loaded.rows;
        self.loaded.rejections.extend(loaded.rejections);
        Ok(())
    }
}
