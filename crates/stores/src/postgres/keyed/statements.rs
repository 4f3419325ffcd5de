//! The SQL that applies changes. Each parameter is an array of records, whose type is that of a
//! temporary table which stays empty. So no row is written twice, and any part can be sent again.

use std::error::Error;

use bytes::{BufMut, BytesMut};
use forebay_core::Fault;
use tokio_postgres::types::{IsNull, Kind, ToSql, Type, to_sql_checked};

use super::change::{ABSENT, UNCHANGED};
use crate::postgres::Session;
use crate::postgres::encode::fields;
use crate::postgres::load::{create_staging_table, list, type_sql};
use crate::postgres::names::quoted;
use crate::postgres::table::{Column, ColumnMapping, Table};

const FLAGS: &str = "\"forebay flags\"";
/// A record's place in its array, from 1.
const PLACE: &str = "\"forebay place\"";
/// The types of the temporary table `$1` and of its array, and whether `$2` has a foreign key to itself.
const LOOK: &str = "SELECT oid, typarray, EXISTS (SELECT FROM pg_catalog.pg_constraint \
      WHERE conrelid = pg_catalog.to_regclass($2) AND confrelid = conrelid) \
    FROM pg_catalog.pg_type WHERE oid = pg_catalog.to_regtype($1)";

pub(super) struct Statements {
    pub(super) array_type: Type,
    record_oid: u32,
    field_oids: Vec<u32>,
    /// The place of one of the key's columns.
    key_place: usize,
    pub(super) refers_to_itself: bool,
    /// The names of the mapping's columns.
    pub(super) columns: Vec<String>,
    /// Gives the rows of `$1` the keys of `$2`, and returns the places of those that it has moved.
    /// `None` if the key's columns cannot be updated.
    pub(super) move_rows: Option<String>,
    pub(super) delete: String,
    /// Returns the place of a record whose key has no row.
    pub(super) find_missing: String,
    /// `None` if all columns are in the key.
    pub(super) patch: Option<String>,
    pub(super) insert_missing: String,
    pub(super) upsert: String,
    /// Returns for each record the place of the first with an equal key. `None` if keys are equal
    /// only when their hashes are.
    pub(super) find_equal_keys: Option<String>,
    /// A COPY of tuples into the temporary table.
    pub(super) copy: String,
}

/// Writes the parts of statements. The table is `t`, and the records of `$1` and `$2` are `a` and `b`.
struct Parts<'a> {
    table: &'a str,
    mapping: &'a ColumnMapping,
}

fn name(column: &Column) -> String {
    quoted(&column.own.name)
}

fn sent(records: &str, column: &Column) -> String {
    let value = format!("{records}.{}", name(column));
    match column.sent_type == column.own.kind {
        true => value,
        false => format!("{value}::{}", type_sql(&column.own.kind)),
    }
}

impl Parts<'_> {
    fn key(&self) -> impl Iterator<Item = &Column> {
        self.mapping.columns.iter().filter(|column| column.is_key)
    }

    /// The columns that an update sets, with their places.
    fn updated(&self) -> impl Iterator<Item = (usize, &Column)> {
        let columns = self.mapping.columns.iter().enumerate();
        columns.filter(|(_, it)| !it.is_key && !it.own.is_fixed_identity)
    }

    fn records(&self, number: usize, alias: &str) -> String {
        let names = list(&self.mapping.columns, name);
        format!("pg_catalog.unnest(${number}) WITH ORDINALITY {alias} ({names}, {FLAGS}, {PLACE})")
    }

    fn has_key_of(&self, rows: &str, records: &str) -> String {
        let equal = self.key().map(|it| format!("{rows}.{} = {}", name(it), sent(records, it)));
        equal.collect::<Vec<_>>().join(" AND ")
    }

    fn is_missing(&self, records: &str) -> String {
        let condition = self.has_key_of("own", records);
        format!("NOT EXISTS (SELECT FROM {} own WHERE {condition})", self.table)
    }

    /// A column's new value. An unchanged one comes from `t` if `has_row`, and else counts as absent.
    fn value(&self, (place, column): (usize, &Column), has_row: bool) -> String {
        let default = column.default().filter(|_| self.mapping.marks_absent);
        let default = default.map(|it| format!("({it})::{}", type_sql(&column.own.kind)));
        let kept = (has_row && !column.is_key).then(|| format!("t.{}", name(column)));
        let cases = [(UNCHANGED, kept.or(default.clone())), (ABSENT, default)];
        let cases = cases.map(|(flag, value)| value.map(|it| format!("WHEN {flag} THEN {it} ")));
        match cases.into_iter().flatten().collect::<String>() {
            cases if cases.is_empty() => sent("a", column),
            cases => format!(
                "CASE pg_catalog.get_byte(a.{FLAGS}, {place}) {cases}ELSE {} END",
                sent("a", column)
            ),
        }
    }

    fn insert(&self, from: &str) -> String {
        let given = || self.mapping.columns.iter().enumerate().filter(|it| !it.1.own.is_computed);
        let names = list(given().map(|it| it.1), name);
        let values = given().map(|it| self.value(it, false)).collect::<Vec<_>>().join(", ");
        let updates = self.updated().map(|it| name(it.1));
        let updates = updates.chain(self.mapping.reset.iter().map(|it| quoted(it)));
        let updates: Vec<_> = updates.map(|name| format!("{name} = excluded.{name}")).collect();
        let action = match updates.is_empty() {
            true => "NOTHING".to_owned(),
            false => format!("UPDATE SET {}", updates.join(", ")),
        };
        format!(
            "INSERT INTO {} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM {from} \
             ON CONFLICT ({}) DO {action}",
            self.table,
            list(self.key(), name)
        )
    }

    fn patch(&self) -> Option<String> {
        let updates = self.updated().map(|it| format!("{} = {}", name(it.1), self.value(it, true)));
        let resets = self.mapping.reset.iter().map(|it| format!("{} = DEFAULT", quoted(it)));
        let updates = updates.chain(resets).reduce(|all, next| format!("{all}, {next}"))?;
        let (records, condition) = (self.records(1, "a"), self.has_key_of("t", "a"));
        Some(format!("UPDATE {} t SET {updates} FROM {records} WHERE {condition}", self.table))
    }

    fn move_rows(&self) -> Option<String> {
        if self.key().any(|it| it.own.is_computed || it.own.is_fixed_identity) {
            return None;
        }
        Some(format!(
            "UPDATE {} t SET {} FROM {} JOIN {} USING ({PLACE}) WHERE {} AND {} RETURNING a.{PLACE}",
            self.table,
            list(self.key(), |it| format!("{} = {}", name(it), sent("b", it))),
            self.records(1, "a"),
            self.records(2, "b"),
            self.has_key_of("t", "a"),
            self.is_missing("b")
        ))
    }

    fn find_equal_keys(&self) -> Option<String> {
        let is_plain = |it: &Column| {
            it.sent_type == it.own.kind
                && it.own.loose_collation.is_none()
                && !matches!(it.sent_type.kind(), Kind::Array(_))
                && it.sent_type != Type::JSONB
        };
        let key = list(self.key(), |it| match &it.own.loose_collation {
            Some(collation) => format!("{} COLLATE {collation}", sent("a", it)),
            None => sent("a", it),
        });
        let (first, records) = (format!("pg_catalog.min({PLACE})"), self.records(1, "a"));
        let sql =
            format!("SELECT {first} OVER (PARTITION BY {key}) FROM {records} ORDER BY {PLACE}");
        (!self.key().all(is_plain)).then_some(sql)
    }
}

impl Statements {
    pub(super) async fn new(
        session: &Session,
        table: &Table,
        mapping: &ColumnMapping,
    ) -> Result<Self, Fault> {
        let (columns, table) = (&mapping.columns, table.sql.as_str());
        let (stage, create) = create_staging_table(columns, &format!(", {FLAGS} bytea"));
        // Compiling a statement takes longer than running it, and its records should not spill.
        let settings = "SET LOCAL jit = off; SET LOCAL work_mem = '32MB'";
        session.run_script(&format!("{create} {settings}")).await?;
        let stage = format!("pg_temp.{stage}");
        let parameters = [(&stage as _, Type::TEXT), (&table as _, Type::TEXT)];
        let row = session.run(session.query_typed_one(LOOK, &parameters)).await?;
        let read = || Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?));
        let (record_oid, array_oid, refers_to_itself) = read().map_err(|it| session.fault(&it))?;
        let sent_types = columns.iter().map(|column| &column.sent_type);
        let parts = Parts { table, mapping };
        let (records, is_missing) = (parts.records(1, "a"), parts.is_missing("a"));
        Ok(Self {
            array_type: Type::new(String::new(), array_oid, Kind::Simple, String::new()),
            record_oid,
            field_oids: sent_types.chain([&Type::BYTEA]).map(Type::oid).collect(),
            key_place: columns.iter().position(|column| column.is_key).unwrap_or(0),
            refers_to_itself,
            columns: columns.iter().map(|column| column.own.name.clone()).collect(),
            move_rows: parts.move_rows(),
            delete: format!(
                "DELETE FROM {table} t USING {records} WHERE {}",
                parts.has_key_of("t", "a")
            ),
            find_missing: format!("SELECT a.{PLACE} FROM {records} WHERE {is_missing} LIMIT 1"),
            patch: parts.patch(),
            insert_missing: parts.insert(&format!("{records} WHERE {is_missing}")),
            upsert: parts.insert(&records),
            find_equal_keys: parts.find_equal_keys(),
            copy: format!("COPY {stage} FROM STDIN (FORMAT binary)"),
        })
    }

    /// Roughly as the key's index has them, so that the server visits each of its pages once.
    pub(super) fn sorted<'a>(&self, tuples: impl Iterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
        let mut tuples: Vec<_> = tuples.collect();
        tuples.sort_by_cached_key(|it| fields(it).nth(self.key_place));
        tuples
    }

    pub(super) fn records<'a>(&'a self, tuples: &'a [&'a [u8]]) -> Records<'a> {
        Records { record_oid: self.record_oid, field_oids: &self.field_oids, tuples }
    }
}

/// Tuples of binary COPY as a parameter.
#[derive(Debug)]
pub(super) struct Records<'a> {
    record_oid: u32,
    field_oids: &'a [u32],
    tuples: &'a [&'a [u8]],
}

impl ToSql for Records<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        // Dimensions, flags, the elements' type, the length, the first index.
        for word in [1, 0, self.record_oid, self.tuples.len() as u32, 1] {
            out.put_u32(word);
        }
        for tuple in self.tuples {
            // Its count of fields takes two more bytes, and each field four for its type.
            out.put_i32((tuple.len() + 2 + 4 * self.field_oids.len()).try_into()?);
            out.put_u32(self.field_oids.len() as u32);
            for (oid, value) in self.field_oids.iter().zip(fields(tuple)) {
                out.put_u32(*oid);
                out.put_i32(value.map_or(-1, |it| it.len() as i32));
                out.extend_from_slice(value.unwrap_or_default());
            }
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
