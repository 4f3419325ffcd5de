//! Removes the rows that are not newer than a truncate.
//!
//! It is always a DELETE. A TRUNCATE would block readers until the batch commits, fail on any foreign
//! key, and need a right of its own.

use std::collections::BTreeMap;
use std::error::Error;

use forebay_core::Fault;
use forebay_rows::keyed::Version;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, ToSql, Type};

use super::apply::Failure;
use super::keys::KeyTexts;
use super::versions::{Draft, Known, Versions};
use crate::key_hash::KeyHash;
use crate::postgres::Session;
use crate::postgres::catalog::TableColumn;
use crate::postgres::fit::ColumnType;
use crate::postgres::load::type_sql;
use crate::postgres::names::quoted;
use crate::postgres::table::Table;

const FETCH: &str = "FETCH 50000 FROM forebay_keys";

/// A value in its binary form.
struct Binary<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Binary<'a> {
    fn from_sql(_: &Type, value: &'a [u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Self(value))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// `table` is `None` if it has yet to be made.
pub(super) async fn truncate(
    session: &Session,
    table: Option<(&Table, &[TableColumn])>,
    version: &Version,
    (versions, draft): (&Versions, &mut Draft),
) -> Result<(), Failure> {
    if draft.is_stale(version, None) {
        draft.stale += 1;
        return Ok(());
    }
    draft.rows += 1;
    draft.truncated = Some(*version);
    let Some((table, columns)) = table else { return Ok(()) };
    let with_sent_type = |name: &String| {
        let column = columns.iter().find(|it| it.name == *name)?;
        Some((column, ColumnType::of(&column.kind, column.modifier)?.1))
    };
    let key: Option<Vec<_>> = versions.key().iter().map(with_sent_type).collect();
    match key.filter(|key| !key.is_empty() && draft.may_have_newer(versions, version)) {
        Some(key) => delete_older(session, (table, &key), version, (versions, draft)).await,
        None => delete(session, &format!("DELETE FROM {}", table.sql), &[]).await,
    }
}

/// Only the hashes of keys are stored, so it reads the key of every row.
async fn delete_older(
    session: &Session,
    (table, key): (&Table, &[(&TableColumn, Type)]),
    version: &Version,
    (versions, draft): (&Versions, &Draft),
) -> Result<(), Failure> {
    let as_sent = |(column, sent_type): &(&TableColumn, Type)| match Type::from_oid(sent_type.oid())
        .filter(|it| *it != Type::TEXT)
    {
        Some(built_in) => format!("{}::{}", quoted(&column.name), type_sql(&built_in)),
        None => format!("pg_catalog.concat({})", quoted(&column.name)),
    };
    let (table, values) = (&table.sql, key.iter().map(as_sent).collect::<Vec<_>>().join(", "));
    let select = format!("SELECT {values}, tableoid, ctid::text FROM {table}");
    session.run_script(&format!("DECLARE forebay_keys NO SCROLL CURSOR FOR {select}")).await?;
    while let rows @ [_, ..] = &session.rows(FETCH, &[]).await?[..] {
        let keys: Vec<_> = hashes(rows, key)?.into_iter().map(|it| (it, Some(version))).collect();
        let found = versions.look_up(session, &keys).await?;
        let known = Known { versions, found: &found };
        let mut by_partition = BTreeMap::<u32, Vec<&str>>::new();
        for (row, (hash, _)) in rows.iter().zip(&keys) {
            if draft.held(&known, *hash).is_none_or(|it| !version.is_older_than(&it)) {
                let partition = row.try_get(key.len()).map_err(Failure::Server)?;
                let place = row.try_get(key.len() + 1).map_err(Failure::Server)?;
                by_partition.entry(partition).or_default().push(place);
            }
        }
        for (partition, places) in by_partition {
            let sql = format!("DELETE FROM {table} WHERE tableoid = $1 AND ctid = ANY($2::tid[])");
            delete(session, &sql, &[(&partition, Type::OID), (&places, Type::TEXT_ARRAY)]).await?;
        }
    }
    Ok(session.run_script("CLOSE forebay_keys").await?)
}

fn hashes(rows: &[Row], key: &[(&TableColumn, Type)]) -> Result<Vec<KeyHash>, Fault> {
    let mut texts = KeyTexts::new(key.iter().map(|(column, sent_type)| (*column, sent_type)));
    for row in rows {
        texts.push((0..).map(|place| row.try_get(place).ok().map(|Binary(value)| value)));
    }
    texts.hashes()
}

/// It may take as long as the table is large.
async fn delete(
    session: &Session,
    sql: &str,
    parameters: &[(&(dyn ToSql + Sync), Type)],
) -> Result<(), Failure> {
    session.wait(session.execute_typed(sql, parameters)).await?.map(drop).map_err(Failure::Server)
}
