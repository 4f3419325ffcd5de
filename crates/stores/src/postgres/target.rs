//! Writes a lane's batches to a table, one transaction each.

use std::sync::Arc;
use std::time::Duration;

use arrow_schema::Schema;
use async_trait::async_trait;
use forebay_core::access::plain_keys;
use forebay_core::settings::SettingError;
use forebay_core::units::ByteSize;
use forebay_core::{
    Batch, BatchPolicy, Cause, Fault, Guarantee, LaneContext, Mark, Notices, Outcome, Pending,
    Rejection, Target, TargetTraits, Writer,
};
use forebay_rows::{RowSpec, Step, StoredSchema, TableSchema};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

use super::catalog::{exists, exists_or_lock, has_row_security};
use super::keyed::{SideTable, Versions};
use super::marks::{Marks, SearchResult};
use super::offsets::{Addition, OffsetsRow};
use super::pass::Pass;
use super::pool::Lease;
use super::schema::Described;
use super::table::Table;
use super::widen::{Obstacle, alterations};
use super::{Server, Session};
use crate::Request;
use crate::changelog::PrivateKey;
use crate::table::{MAX_ATTEMPTS, Survey, unsettled};

/// A rewrite locks the table, and this much takes a few seconds.
const MAX_REWRITE: ByteSize = ByteSize(256 << 20);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub(super) struct TargetOptions {
    /// The largest table that is rewritten unaided to widen a column. Default: `256MiB`.
    max_rewrite: Option<ByteSize>,
}

pub(super) struct TableTarget {
    postgres: Server,
    table: Arc<Table>,
    spec: RowSpec,
    last_search: Arc<Mutex<Option<SearchResult>>>,
}

impl TableTarget {
    /// The target for `TABLE` or `SCHEMA.TABLE`.
    pub(super) fn new(postgres: Server, to: &Request, spec: RowSpec) -> Result<Self, SettingError> {
        let TargetOptions { max_rewrite } = to.options.parse()?;
        let table = Arc::new(Table::new(to, max_rewrite.unwrap_or(MAX_REWRITE), &spec)?);
        Ok(Self { postgres, table, spec, last_search: Arc::default() })
    }

    /// Leaves no transaction open.
    async fn look(
        &self,
        session: &Session,
        lane: &StoredSchema,
        survey: Survey,
    ) -> Result<(Described, Vec<Obstacle>), Fault> {
        session.run_script("BEGIN; SET LOCAL lock_timeout = '5s'").await?;
        let is_there = exists(session, &self.table.sql).await?;
        let columns = if is_there { Some(self.table.describe(session).await?) } else { None };
        let (mut found, mut obstacles) = (self.table.adopt(columns, lane), Vec::new());
        if survey != Survey::Nothing {
            obstacles = self.table.survey(session, &mut found, survey).await?;
        }
        session.run_script("ROLLBACK").await.map(|()| (found, obstacles))
    }
}

#[async_trait]
impl crate::Table for TableTarget {
    async fn schema(&self, lane: &StoredSchema, survey: Survey) -> Result<TableSchema, Fault> {
        let (mut found, obstacles) =
            self.look(&self.postgres.connect().await?, lane, survey).await?;
        if let Some((fields, columns)) = self.spec.fixed_fields().zip(found.columns.as_ref()) {
            let fields: Vec<_> = fields.iter().map(|field| field.to_arrow()).collect();
            self.table.check_fields(&Schema::new(fields), columns)?;
        }
        if survey == Survey::Unaided {
            obstacles.iter().for_each(|obstacle| obstacle.apply(&mut found));
        }
        Ok(found.schema)
    }

    async fn widen(
        &self,
        lane: &StoredSchema,
        (before, wider): (&TableSchema, &TableSchema),
        _key: Option<PrivateKey>,
    ) -> Result<(), Fault> {
        let session = self.postgres.connect().await?;
        for _ in 0..MAX_ATTEMPTS {
            let (found, _) = self.look(&session, lane, Survey::Everything).await?;
            let mut needed = found.schema.clone();
            needed.take_widenings(before, wider, self.spec.is_xml());
            let changes = alterations(&found, &needed);
            if changes.is_empty() {
                return Ok(());
            }
            match self.table.widen(&session, &changes, &Notices::default()).await? {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(Obstacle { why, .. }) => return Err(Fault::halt(why)),
            }
        }
        Err(unsettled(&self.table.sql))
    }
}

#[async_trait]
impl Target for TableTarget {
    fn traits(&self) -> TargetTraits {
        let default_batch =
            BatchPolicy { messages: 500_000, bytes: 32 << 20, ttl: Duration::from_millis(200) };
        TargetTraits { guarantee: Guarantee::ExactlyOnce, default_batch }
    }

    fn keeps_marks(&self) -> bool {
        true
    }

    fn keeps_offsets(&self) -> bool {
        true
    }

    async fn open(&self, lane: LaneContext) -> Result<Box<dyn Writer>, Fault> {
        Ok(Box::new(TableWriter {
            server: self.postgres.clone(),
            offsets: OffsetsRow::new(&self.table),
            prepared: None,
            marks: Marks::new(&self.table, lane, self.last_search.clone()),
            table: self.table.clone(),
            spec: self.spec.clone(),
            is_in_transaction: false,
            obstacles: Vec::new(),
        }))
    }

    /// Creates what is missing in a transaction that never commits.
    async fn test(&self) -> Result<(), Fault> {
        let session = self.postgres.connect().await?;
        session.run_script("BEGIN READ WRITE").await?;
        for table in [&self.table.sql, &Marks::table_beside(&self.table)] {
            if !exists(&session, table).await? {
                session.run_script(&format!("CREATE TABLE {table} ()")).await?;
            }
            let sql = "SELECT WHERE pg_catalog.has_any_column_privilege($1, 'INSERT')";
            if session.rows(sql, &[table]).await?.is_empty() {
                let message = format!("the user in `url` may not insert into {table}; grant that");
                return Err(Fault::halt(message).because(Cause::Permissions));
            }
        }
        let is_keyed = self.table.key.is_some();
        if is_keyed {
            SideTable::beside(&self.table).test(&session).await?;
        }
        let is_staged =
            has_row_security(&session, &self.table.sql, self.table.commands()).await? || is_keyed;
        let sql =
            "SELECT WHERE pg_catalog.has_database_privilege(pg_catalog.current_database(), 'TEMP')";
        if is_staged && session.rows(sql, &[]).await?.is_empty() {
            let message = "`key` and row-level security need a temporary table; grant TEMPORARY \
                           on the database to the user in `url`";
            return Err(Fault::halt(message).because(Cause::Permissions));
        }
        session.run_script("ROLLBACK").await
    }
}

struct TableWriter {
    server: Server,
    /// The open transaction of a batch, and what its commit adds to the offsets.
    prepared: Option<(Lease, Option<Addition>)>,
    marks: Marks,
    offsets: OffsetsRow,
    table: Arc<Table>,
    spec: RowSpec,
    is_in_transaction: bool,
    /// What has been found to keep columns from widening.
    obstacles: Vec<Obstacle>,
}

/// How a reading of a batch has ended.
#[expect(clippy::large_enum_variant, reason = "there is one for each batch")]
enum Reading {
    Loaded(Outcome, Option<Addition>),
    /// The table must first become this.
    Widens(TableSchema),
}

#[async_trait]
impl Writer for TableWriter {
    async fn recover(&mut self, _pending: Option<&Pending>) -> Result<Option<Mark>, Fault> {
        let session = self.server.lease(&self.marks.lane).await?;
        let held = self.marks.take_over(&session).await?;
        session.give_back();
        Ok(held)
    }

    async fn prepare(&mut self, batch: &Batch) -> Result<Outcome, Fault> {
        (self.prepared, self.is_in_transaction) = (None, false);
        let session = self.server.lease(&self.marks.lane).await?;
        if let Some(refusal) = self.refuse_name(&session, batch).await? {
            session.give_back();
            return Ok(refusal);
        }
        let (lane, mut surveys) = (StoredSchema::read(batch.state())?, false);
        for _ in 0..MAX_ATTEMPTS {
            let found = self.begin(&session, &lane, surveys).await?;
            let needed = match self.load(&session, batch, &found).await? {
                Reading::Loaded(outcome, addition) => {
                    self.prepared = Some((session, addition));
                    return Ok(outcome);
                }
                Reading::Widens(needed) => needed,
            };
            if surveys {
                self.is_in_transaction = false;
                session.run_script("ROLLBACK").await?;
                let changes = alterations(&found, &needed);
                let widened = self.table.widen(&session, &changes, batch.notices()).await?;
                self.obstacles.extend(widened.err());
            }
            surveys = true;
        }
        Err(unsettled(&self.table.sql))
    }

    fn is_crowded(&self) -> bool {
        self.server.pool.is_exhausted()
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        let Some((session, addition)) = self.prepared.take() else { return Ok(()) };
        if let Some(addition) = addition {
            self.offsets.swap(&session, addition).await?;
        }
        self.marks.commit(&session).await?;
        session.give_back();
        Ok(())
    }
}

impl TableWriter {
    /// Rejects the messages of a route whose name something other than a table has.
    async fn refuse_name(
        &mut self,
        session: &Session,
        batch: &Batch,
    ) -> Result<Option<Outcome>, Fault> {
        const IS_TAKEN: &str = "SELECT WHERE COALESCE((SELECT relkind NOT IN ('r', 'p') FROM pg_catalog.pg_class \
            WHERE oid = pg_catalog.to_regclass($1)), EXISTS (SELECT FROM pg_catalog.pg_type WHERE \
            oid = pg_catalog.to_regtype($1) AND typnamespace <> 11 AND typcategory <> 'A'))";
        let table = &self.table.sql;
        if !self.table.is_route || session.rows(IS_TAKEN, &[table]).await?.is_empty() {
            return Ok(None);
        }
        let rejection = Rejection::new(format!(
            "the route {table} is a view, an index, a sequence or a type; give the routes a schema or a prefix of their own"
        ));
        let mut outcome = Outcome::default();
        for records in batch.read_bodies() {
            outcome.rejections.extend(records?.iter().map(|it| (it.seq, rejection.clone())));
        }
        Ok(Some(outcome))
    }

    /// Opens the batch's transaction, in which the table's types cannot change.
    async fn begin(
        &mut self,
        session: &Session,
        lane: &StoredSchema,
        surveys: bool,
    ) -> Result<Described, Fault> {
        let table = &self.table;
        if std::mem::replace(&mut self.is_in_transaction, true) {
            session.run_script("ROLLBACK").await?;
        }
        let side = table.key.as_ref().map(|_| SideTable::beside(table));
        if let Some(side) = &side {
            side.create_if_missing(session).await?;
        }
        self.marks.begin(session).await?;
        // Before any lock on the table, which would keep the holder from adding a column.
        if let Some(side) = &side {
            side.lock(session).await?;
        }
        let is_there = exists_or_lock(session, &table.sql).await?;
        let columns = if is_there { Some(table.describe(session).await?) } else { None };
        let mut found = table.adopt(columns, lane);
        if surveys {
            self.obstacles.extend(table.survey(session, &mut found, Survey::Unaided).await?);
        }
        self.obstacles.iter().for_each(|obstacle| obstacle.apply(&mut found));
        Ok(found)
    }

    async fn load(
        &mut self,
        session: &Arc<Session>,
        batch: &Batch,
        found: &Described,
    ) -> Result<Reading, Fault> {
        let batch = &match batch.has_offsets() {
            true => batch.without(self.offsets.held(session).await?).await?,
            false => batch.clone(),
        };
        let mut pipeline = self.spec.pipeline(batch).for_table(found.schema.clone());
        let table = &self.table;
        let versions = match table.key {
            Some(_) => Some(Versions::open(session, table).await?),
            None => None,
        };
        session.run_script("SAVEPOINT batch").await?;
        let new_pass =
            || Pass::new(session.clone(), table.clone(), found.columns.clone(), versions.clone());
        let (mut pass, mut has_started) = (new_pass(), false);
        let mut outcome = loop {
            match pipeline.next().await? {
                Step::Start(_) => {
                    if std::mem::replace(&mut has_started, true) {
                        std::mem::replace(&mut pass, new_pass()).wait().await?;
                        session.run_script("ROLLBACK TO batch").await?;
                    }
                    if !alterations(found, pipeline.table()).is_empty() {
                        return Ok(Reading::Widens(pipeline.table().clone()));
                    }
                }
                Step::Rows(rows) => pass.add(&rows, pipeline.table()).await?,
                Step::Done(outcome) => break outcome,
            }
        };
        pass.drain().await?;
        outcome.rows = pass.loaded.rows;
        outcome.stale += pass.loaded.stale;
        outcome.rejections.extend(pass.loaded.rejections);
        let columns = pass.columns.as_deref().unwrap_or_default();
        self.table.annotate(session, columns, found, pipeline.table()).await?;
        if self.table.infers_xml {
            self.table.reshape(session, (found, pipeline.table()), batch.notices()).await?;
        }
        session.run_script("RELEASE batch").await?;
        if let Some(versions) = &pass.versions {
            versions.lock().await.save(session, table).await?;
        }
        let (mark, rows, last_row) = (batch.mark(), outcome.rows, pass.last_row);
        self.marks.swap(session, mark, rows, last_row.clone()).await?;
        let addition = batch.claim().map(|claim| Addition { claim, mark, rows, last_row });
        Ok(Reading::Loaded(outcome, addition))
    }
}
