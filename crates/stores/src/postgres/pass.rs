//! One reading of a batch, under one schema.
//!
//! While the server works on some rows, the next are decoded and encoded.

use std::sync::Arc;

use forebay_core::{Fault, blocking};
use forebay_rows::keyed::Op;
use forebay_rows::{Rows, TableSchema};
use tokio::sync::Mutex;
use tokio::task::{JoinError, JoinSet};

use super::Session;
use super::catalog::TableColumn;
use super::encode::Tuples;
use super::history::LastRow;
use super::keyed::{Applier, Versions};
use super::load::{LoadResult, Loader};
use super::table::{ColumnMapping, Needs, Table};

/// How far encoding may run ahead of the server.
const AHEAD_BYTES: usize = 4 << 20;

#[derive(Clone)]
enum Sender {
    Rows(Arc<Loader>),
    Changes(Arc<Applier>),
}

pub(super) struct Pass {
    session: Arc<Session>,
    table: Arc<Table>,
    /// The table's columns as this transaction has them.
    pub(super) columns: Option<Vec<TableColumn>>,
    /// `None` before the first rows.
    needs: Option<Needs>,
    mapping: ColumnMapping,
    /// Set if the table is keyed.
    pub(super) versions: Option<Arc<Mutex<Versions>>>,
    sender: Option<Sender>,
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
        versions: Option<Versions>,
    ) -> Self {
        let versions = versions.map(|it| Arc::new(Mutex::new(it)));
        let (needs, mapping, sender, encoded, loading, loaded, last_row) = Default::default();
        Self {
            session,
            table,
            columns,
            versions,
            needs,
            mapping,
            sender,
            encoded,
            loading,
            loaded,
            last_row,
        }
    }

    /// Makes the mapping fit these rows. Those that were encoded under another are loaded first.
    async fn map(&mut self, rows: &Rows, shapes: &TableSchema) -> Result<(), Fault> {
        let (mut idle, mut first) = (rows.idle_columns().to_vec(), Needs::default());
        if let Some(changes) = &rows.changes {
            if !changes.ops.contains(&Op::Upsert) {
                return self.map_key(rows, &changes.key).await;
            }
            if !changes.is_partial {
                idle.retain(|place| !changes.unchanged.contains_key(place));
            }
            (first.key, first.is_partial) = (changes.key.clone(), changes.is_partial);
        }
        let known = self.needs.take().filter(|it| it.key == first.key);
        let is_first = known.is_none();
        let mut needs = known.unwrap_or_else(|| Needs { left_out: idle.clone(), ..first });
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
            self.sender = None;
        }
        self.needs = Some(needs);
        if !self.mapping.marks_absent && self.mapping.needs_defaults(rows) {
            self.drain().await?;
            (self.mapping.marks_absent, self.sender) = (true, None);
        }
        Ok(())
    }

    /// The same for rows that write no values, and so must not shape the table.
    async fn map_key(&mut self, rows: &Rows, key: &Arc<[String]>) -> Result<(), Fault> {
        if !key.is_empty() && *key != self.mapping.key {
            self.drain().await?;
            self.mapping =
                self.table.map_key(self.columns.as_deref(), rows.batch.schema_ref(), key)?;
            (self.needs, self.sender) = (None, None);
        }
        Ok(())
    }

    pub(super) async fn add(&mut self, rows: &Rows, shapes: &TableSchema) -> Result<(), Fault> {
        self.map(rows, shapes).await?;
        let rejections = blocking(|| match &rows.changes {
            Some(changes) => self.encoded.append_changes(&self.mapping, rows, changes),
            None => self.encoded.append(&self.mapping, rows),
        })?;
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
        let (session, mapping) = (self.session.clone(), &self.mapping);
        let sender = match (self.sender.take(), self.versions.clone()) {
            (Some(sender), _) => sender,
            (None, None) => Sender::Rows(Loader::new(session, &self.table, mapping).await?.into()),
            (None, Some(versions)) => {
                let (place, columns) = ((session, self.table.clone()), self.columns.clone());
                Sender::Changes(Applier::new(place, columns, mapping, versions).await?.into())
            }
        };
        let tuples = std::mem::take(&mut self.encoded);
        match self.sender.insert(sender).clone() {
            Sender::Rows(loader) => self.loading.spawn(loader.load(tuples)),
            Sender::Changes(applier) => self.loading.spawn(applier.load(tuples)),
        };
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
        } else if loaded.rows > 0 && self.columns.is_some() {
            self.last_row.get_or_insert_default();
        }
        self.loaded.stale += loaded.stale;
        self.loaded.rows += loaded.rows;
        self.loaded.rejections.extend(loaded.rejections);
        Ok(())
    }
}
