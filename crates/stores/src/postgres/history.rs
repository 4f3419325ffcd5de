//! Finds out which of a lane's batches a table holds after it was dropped, emptied or restored.
//!
//! The marks are in a table of their own, so they outlive a table that is dropped, and do not go
//! back with one that is restored alone. Each mark therefore says which table it stands for, and
//! has the digests of some batches' last rows. Another table is searched for those rows.

use std::collections::HashSet;
use std::pin::pin;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Buf;
use forebay_core::{Fault, Mark};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::encode::next_field;
use super::load::COPY_HEADER;
use super::names::quoted;
use super::table::{Column, ColumnMapping};
use super::{Session, catalog};

/// The types whose values the server returns in exactly the bytes that it was sent.
const VERBATIM: [Type; 14] = [
    Type::BOOL,
    Type::INT2,
    Type::INT4,
    Type::INT8,
    Type::FLOAT4,
    Type::FLOAT8,
    Type::TEXT,
    Type::VARCHAR,
    Type::BYTEA,
    Type::UUID,
    Type::DATE,
    Type::TIME,
    Type::TIMESTAMP,
    Type::TIMESTAMPTZ,
];
const MAX_COLUMNS: usize = 16;
/// This many of the newest batches have a sample. Each doubling of age then halves the density.
const DENSE_BATCHES: u64 = 8;

/// A table as the catalog knows it. Dropping it changes the first number, and emptying or
/// rewriting it the second.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Relation {
    pub(super) oid: u32,
    pub(super) file: u32,
}

/// What a lane has put into one table. It is stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct History {
    pub(super) table: String,
    pub(super) relation: Option<Relation>,
    /// The last transaction that found all rows in `relation`.
    intact_xid: String,
    /// The transaction that stored this. If another one wrote the row, it is a restored copy.
    pub(super) xid: String,
    /// The columns that digests cover.
    columns: Vec<String>,
    /// How many batches had rows.
    count: u64,
    samples: Vec<BatchSample>,
    /// How many rows the batches had, if that is known.
    pub(super) rows: Option<u64>,
}

/// How much of a lane's work a table has.
#[derive(Clone, Copy)]
pub(super) struct TableContents {
    /// The newest mark whose rows it has.
    pub(super) mark: Option<Mark>,
    /// How many rows it has in all, if they were read.
    pub(super) rows: u64,
}

/// A batch's number among those with rows, its last row's digest, and the batch number, sequence
/// number and tag of the newest mark that added no row to it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct BatchSample(u64, Option<u64>, u64, u64, u32);

/// The last row that a batch loaded. The default stands for one that cannot be searched for.
#[derive(Clone, Default)]
pub(super) struct LastRow {
    columns: Vec<String>,
    digest: Option<u64>,
}

/// Takes one tuple of binary COPY off `tuples`. `None` at the trailer.
fn next_tuple<'a>(tuples: &mut &'a [u8]) -> Option<Vec<Option<&'a [u8]>>> {
    let count = usize::try_from(tuples.try_get_i16().ok()?).ok()?;
    (0..count).map(|_| next_field(tuples)).collect()
}

/// Nulls are left out, so that a column that is added later changes no digest.
fn digest<'a>(row: impl Iterator<Item = (&'a str, Option<&'a [u8]>)>) -> Option<u64> {
    let (mut context, mut is_empty) = (Context::new(&SHA256), true);
    for (name, value) in row.filter_map(|(name, value)| Some((name, value?))) {
        for part in [name.as_bytes(), value] {
            context.update(&(part.len() as u32).to_be_bytes());
            context.update(part);
        }
        is_empty = false;
    }
    (!is_empty).then(|| context.finish().as_ref().get_u64())
}

impl LastRow {
    pub(super) fn of(mapping: &ColumnMapping, mut tuples: &[u8]) -> Self {
        let row = std::iter::from_fn(|| next_tuple(&mut tuples)).last().unwrap_or_default();
        let verbatim =
            mapping.columns.iter().zip(row).filter(|(column @ Column { own, .. }, _)| {
                let is_filled = mapping.marks_absent && column.default().is_some();
                VERBATIM.contains(&own.kind)
                    && !(own.is_computed || own.is_fixed_identity || is_filled)
            });
        let values: Vec<_> =
            verbatim.map(|it| (it.0.own.name.as_str(), it.1)).take(MAX_COLUMNS).collect();
        let columns = values.iter().map(|(name, _)| (*name).to_owned()).collect();
        Self { columns, digest: digest(values.into_iter()) }
    }
}

impl BatchSample {
    fn mark(self, like: Mark) -> Mark {
        Mark { batch: self.2, next_seq: self.3, tag: self.4, ..like }
    }
}

impl History {
    pub(super) fn new(table: &str) -> Self {
        Self { table: table.to_owned(), rows: Some(0), ..Self::default() }
    }

    /// Records a batch. `last_row` is `None` if it loaded no rows.
    pub(super) fn add(&mut self, mark: Mark, last_row: Option<LastRow>) {
        let digest = match last_row {
            Some(row) => {
                if row.digest.is_some() {
                    self.columns = row.columns;
                }
                self.count += 1;
                row.digest
            }
            None => match self.samples.pop() {
                Some(newest) => newest.1,
                None => return,
            },
        };
        self.samples.push(BatchSample(self.count, digest, mark.batch, mark.next_seq, mark.tag));
        let count = self.count;
        self.samples.retain(|BatchSample(number, ..)| {
            let spacing = (count.saturating_sub(*number) * 2 / DENSE_BATCHES).checked_ilog2();
            number.trailing_zeros() >= spacing.unwrap_or(0)
        });
    }

    /// Notes that the transaction `xid` has found all rows in `relation`.
    pub(super) fn confirm(&mut self, relation: Option<Relation>, xid: &str) {
        (self.relation, self.intact_xid) = (relation, xid.to_owned());
    }

    /// Counts rows that were loaded without a sample.
    pub(super) fn add_unknown(&mut self, mark: Mark) {
        self.add(mark, Some(LastRow::default()));
        self.rows = None;
    }

    /// Forgets the batches after `mark`, which the table lacks.
    pub(super) fn cut_after(&mut self, mark: Option<Mark>) {
        self.samples.retain(|sample| mark.is_some_and(|mark| sample.2 <= mark.batch));
        let count = self.samples.last().map_or(0, |sample| sample.0);
        self.rows = if count == 0 { Some(0) } else { self.rows.filter(|_| count == self.count) };
        self.count = count;
    }

    /// The next batch after `held` that has a sample, if batches with rows lie between the two.
    pub(super) fn unsure_until(&self, held: Option<Mark>) -> Option<u64> {
        let is_held = |sample: &BatchSample| held.is_some_and(|held| sample.2 <= held.batch);
        let (present, missing) = self.samples.split_at(self.samples.partition_point(is_held));
        let (next, before) = (missing.first()?, present.last().map_or(0, |sample| sample.0));
        (next.0 > before + 1).then_some(next.3)
    }

    /// What the table has of the batches up to `mark`, now that it is `relation`.
    pub(super) async fn held_by(
        &self,
        session: &Session,
        relation: Option<Relation>,
        mark: Mark,
    ) -> Result<TableContents, Fault> {
        let unread = |mark| Ok(TableContents { mark, rows: 0 });
        if self.samples.is_empty() || (relation.is_some() && relation == self.relation) {
            return unread(Some(mark));
        }
        let Some(relation) = relation else { return unread(None) };
        let is_same_table = self.relation.is_some_and(|old| old.oid == relation.oid);
        let may_read = "SELECT WHERE pg_catalog.has_table_privilege($1, 'SELECT')";
        let may_read = !session.rows(may_read, &[&self.table]).await?.is_empty();
        if !may_read || (is_same_table && self.was_only_moved(session).await?) {
            return unread(is_same_table.then_some(mark));
        }
        let (found, rows) = self.search(session).await?;
        let is_found =
            |sample: &BatchSample| sample.1.is_some_and(|digest| found.contains(&digest));
        // If none of the lane's rows is left, the table's owner has emptied it.
        let is_emptied = is_same_table && found.is_empty();
        let has_last = is_same_table && self.samples.last().is_some_and(is_found);
        // Editing rows changes their digests, but not their count.
        if is_emptied || has_last || (rows > 0 && self.rows == Some(rows)) {
            return Ok(TableContents { mark: Some(mark), rows });
        }
        // If an earlier batch had the same row, finding it proves nothing about the later batch.
        let mut seen = HashSet::new();
        let telling = self.samples.iter().filter(|it| is_found(it) && seen.insert(it.1));
        Ok(TableContents { mark: telling.last().map(|sample| sample.mark(mark)), rows })
    }

    /// Whether the table has all of the batches, now that it is `relation`.
    pub(super) async fn is_whole_in(
        &self,
        session: &Session,
        relation: Option<Relation>,
    ) -> Result<bool, Fault> {
        let last = self.samples.last().map(|it| it.mark(Mark::default())).unwrap_or_default();
        Ok(self.held_by(session, relation, last).await?.mark == Some(last))
    }

    /// `VACUUM FULL` and `CLUSTER` keep the rows' transactions, and `TRUNCATE` leaves no old row.
    async fn was_only_moved(&self, session: &Session) -> Result<bool, Fault> {
        let older = "pg_catalog.age(xmin) >= pg_catalog.age($1::xid)";
        let sql = format!("SELECT FROM {} WHERE {older} LIMIT 1", self.table);
        Ok(!session.rows(&sql, &[&self.intact_xid]).await?.is_empty())
    }

    /// The sampled digests that some row of the table has, and the count of its rows.
    async fn search(&self, session: &Session) -> Result<(HashSet<u64>, u64), Fault> {
        let (table, mut found, mut count) = (self.table.as_str(), HashSet::new(), 0);
        let own = catalog::columns(session, table).await?;
        let columns = self.columns.iter().filter(|name| own.iter().any(|it| it.name == **name));
        let columns: Vec<&str> = columns.map(String::as_str).collect();
        let wanted: HashSet<u64> = self.samples.iter().filter_map(|sample| sample.1).collect();
        let names = columns.iter().map(|name| quoted(name)).collect::<Vec<_>>().join(", ");
        let copy = format!("COPY (SELECT {names} FROM {table}) TO STDOUT (FORMAT binary)");
        let mut rows = pin!(session.run(session.copy_out(copy.as_str())).await?);
        // The server sends a message for each row.
        while let Some(message) = session.run(rows.try_next()).await? {
            let mut tuple = message.strip_prefix(COPY_HEADER).unwrap_or(&message);
            let Some(row) = next_tuple(&mut tuple) else { continue };
            count += 1;
            found.extend(digest(columns.iter().copied().zip(row)).filter(|it| wanted.contains(it)));
        }
        Ok((found, count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(history: &mut History, batch: u64) {
        let row = LastRow { columns: vec!["id".into()], digest: Some(batch) };
        history.add(Mark { batch, next_seq: batch * 10, ..Mark::default() }, Some(row));
    }

    #[test]
    fn a_history_and_a_digest_keep_their_golden_text() {
        let mut history = History::new("t");
        add(&mut history, 1);
        (history.relation, history.xid) = (Some(Relation { oid: 5, file: 6 }), "7".into());
        let golden = r#"{"table":"t","relation":{"oid":5,"file":6},"intact_xid":"","xid":"7","columns":["id"],"count":1,"samples":[[1,1,1,10,0]],"rows":0}"#;
        assert_eq!(serde_json::to_string(&history).unwrap(), golden);
        let row = [("id", Some(&b"a"[..])), ("null", None)];
        assert_eq!(digest(row.into_iter()), Some(0xfea1cb3afa07816c));
    }

    #[test]
    fn samples_are_few_and_cover_every_recent_batch() {
        let mut history = History::default();
        (1..=100_000).for_each(|batch| add(&mut history, batch));
        let numbers: Vec<_> = history.samples.iter().map(|sample| sample.0).collect();
        assert!(numbers.len() < 70, "{}", numbers.len());
        assert!(numbers.ends_with(&(99_993..=100_000).collect::<Vec<_>>()));
        assert!(numbers.windows(2).all(|pair| pair[1] - pair[0] <= 1.max((100_000 - pair[0]) / 3)));
    }
}
