//! The table `_forebay_versions`. For each keyed table it has a head, and the pages of some runs.

use forebay_core::{Cause, Fault};
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

use crate::postgres::Session;
use crate::postgres::catalog::{exists, exists_or_lock};
use crate::postgres::table::Table;

const COLUMNS: &str = "name text COLLATE \"C\", run bigint, page bigint, content bytea NOT NULL, \
    PRIMARY KEY (name, run, page)";
/// The head is the only page of this run.
pub(super) const HEAD_RUN: i64 = 0;

/// The part of it that is about one table.
#[derive(Clone)]
pub(crate) struct SideTable {
    /// Quoted and qualified.
    sql: String,
    /// The keyed table's name, without its schema.
    name: String,
}

/// A page's number and content.
pub(super) type Page = (i64, Vec<u8>);

impl SideTable {
    pub(crate) fn beside(table: &Table) -> Self {
        Self { sql: format!("{}_forebay_versions", table.schema_prefix), name: table.name.clone() }
    }

    /// Makes it in a transaction of its own, since the open batches of other routes need it too.
    pub(crate) async fn create_if_missing(&self, session: &Session) -> Result<(), Fault> {
        if exists(session, &self.sql).await? {
            return Ok(());
        }
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '5s'";
        session.run_script(begin).await?;
        if !exists_or_lock(session, &self.sql).await? {
            self.create(session).await?;
        }
        session.run_script("COMMIT").await
    }

    async fn create(&self, session: &Session) -> Result<(), Fault> {
        // Pages stay in their rows, where they are not compressed.
        let create =
            format!("CREATE TABLE {} ({COLUMNS}) WITH (toast_tuple_target = 8160)", self.sql);
        session.run_script(&create).await.map_err(|fault| match fault.cause {
            Some(Cause::Permissions) => Fault::halt(format!(
                "`key` keeps the version of each key in {}, which the user in `url` may not \
                 create; grant CREATE on the schema, or run `{create}` and grant SELECT, INSERT, \
                 UPDATE and DELETE on it",
                self.sql
            ))
            .because(Cause::Permissions),
            _ => fault,
        })
    }

    /// Fails if this user could not keep versions. The open transaction must not be committed.
    pub(crate) async fn test(&self, session: &Session) -> Result<(), Fault> {
        if !exists(session, &self.sql).await? {
            self.create(session).await?;
        }
        for right in ["SELECT", "INSERT", "UPDATE", "DELETE"] {
            let sql = "SELECT WHERE pg_catalog.has_table_privilege($1, $2)";
            if session.rows(sql, &[&self.sql, right]).await?.is_empty() {
                let message =
                    format!("the user in `url` lacks {right} on {}; grant that", self.sql);
                return Err(Fault::halt(message).because(Cause::Permissions));
            }
        }
        Ok(())
    }

    /// Makes the table's other keyed writers wait until this transaction ends.
    pub(crate) async fn lock(&self, session: &Session) -> Result<(), Fault> {
        let name = crc32fast::hash(self.name.as_bytes()) as i32;
        let sql =
            format!("SELECT pg_catalog.pg_advisory_xact_lock($1::regclass::oid::int, {name})");
        session.rows(&sql, &[&self.sql]).await.map(drop)
    }

    /// The head, and the transaction that wrote it.
    pub(super) async fn head(&self, session: &Session) -> Result<Option<(Vec<u8>, String)>, Fault> {
        let sql = format!("SELECT content, xmin::text FROM {}", self.run(HEAD_RUN));
        let read = |row: Row| Ok((row.try_get(0)?, row.try_get(1)?));
        let row = session.rows(&sql, &[&self.name]).await?.pop();
        row.map(read).transpose().map_err(|error| session.fault(&error))
    }

    pub(super) async fn set_head(&self, session: &Session, head: &[u8]) -> Result<(), Fault> {
        let sql = format!(
            "INSERT INTO {} (name, run, page, content) VALUES ($1, {HEAD_RUN}, 0, $2) \
             ON CONFLICT (name, run, page) DO UPDATE SET content = excluded.content",
            self.sql
        );
        self.query(session, &sql, &[(&head, Type::BYTEA)]).await.map(drop)
    }

    pub(super) async fn clear(&self, session: &Session) -> Result<(), Fault> {
        let sql = format!("DELETE FROM {} WHERE name = $1", self.sql);
        let deleted =
            session.wait(session.execute_typed(&sql, &[(&self.name, Type::TEXT)])).await?;
        deleted.map(drop).map_err(|error| session.fault(&error))
    }

    pub(super) async fn insert(
        &self,
        session: &Session,
        run: i64,
        pages: Vec<Page>,
    ) -> Result<(), Fault> {
        let (numbers, contents): (Vec<_>, Vec<_>) = pages.into_iter().unzip();
        let sql = format!(
            "INSERT INTO {} (name, run, page, content) \
             SELECT $1, {run}, pg_catalog.unnest($2), pg_catalog.unnest($3)",
            self.sql
        );
        let arrays = [(&numbers as _, Type::INT8_ARRAY), (&contents as _, Type::BYTEA_ARRAY)];
        self.query(session, &sql, &arrays).await.map(drop)
    }

    /// Rows whose only column is a page's content.
    pub(super) async fn pages(
        &self,
        session: &Session,
        run: i64,
        numbers: &[i64],
    ) -> Result<Vec<Row>, Fault> {
        let sql = format!("SELECT content FROM {} AND page = ANY($2)", self.run(run));
        self.query(session, &sql, &[(&numbers, Type::INT8_ARRAY)]).await
    }

    /// The same for the pages from `first` to `last`. Those before `kept` are deleted.
    pub(super) async fn take_pages(
        &self,
        session: &Session,
        run: i64,
        [first, last, kept]: [i64; 3],
    ) -> Result<Vec<Row>, Fault> {
        let pages = format!("{} AND page >= {first}", self.run(run));
        let sql = format!(
            "WITH passed AS (DELETE FROM {pages} AND page < {kept}) \
             SELECT content FROM {pages} AND page <= {last} ORDER BY page"
        );
        self.query(session, &sql, &[]).await
    }

    pub(super) fn damaged(&self) -> Fault {
        Fault::halt(format!(
            "the rows of {} with the name `{}` were edited, or written by a newer Forebay; restore \
             them or upgrade, or delete them to forget that table's versions",
            self.sql, self.name
        ))
    }

    fn run(&self, run: i64) -> String {
        format!("{} WHERE name = $1 AND run = {run}", self.sql)
    }

    /// `$1` is the table's name.
    async fn query(
        &self,
        session: &Session,
        sql: &str,
        others: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>, Fault> {
        let parameters = [&[(&self.name as _, Type::TEXT)], others].concat();
        session.run(session.query_typed(sql, &parameters)).await
    }
}
