//! Gives columns wider types. It is a transaction of its own, so that the table is locked for the
//! rewrite alone, and a crash leaves it old or new.

use forebay_core::{Fault, Notices};
use forebay_rows::types::Type;
use forebay_rows::{Seen, Shape, TableSchema};

use super::Session;
use super::catalog::TableColumn;
use super::marks::Marks;
use super::names::{literal, quoted};
use super::schema::{Described, sql_type};
use super::table::{RESCUED, Table};
use crate::table::{Survey, too_large_to_rewrite};

const SIZE: &str = "SELECT COALESCE((SELECT pg_catalog.sum(pg_catalog.pg_total_relation_size(relid)) \
    FROM pg_catalog.pg_partition_tree($1::regclass)), pg_catalog.pg_total_relation_size($1::regclass))::bigint";
const VIEWS: &str = "SELECT a.attname::text, r.ev_class::regclass::text FROM pg_catalog.pg_depend d \
    JOIN pg_catalog.pg_rewrite r ON r.oid = d.objid AND d.classid = 'pg_catalog.pg_rewrite'::regclass \
    JOIN pg_catalog.pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid \
    WHERE d.refobjid = $1::regclass";
/// `_rescued` as `jsonb`, which cannot hold a NUL.
const RESCUED_JSONB: &str = "(CASE WHEN pg_catalog.strpos(\"_rescued\"::text, E'\\\\u0000') = 0 THEN \"_rescued\"::jsonb END)";

/// A column that has to change its type.
pub(super) struct Alteration<'a> {
    pub(super) column: &'a TableColumn,
    from: &'a Shape,
    to: &'a Shape,
    is_ours: bool,
}

/// What keeps some columns from widening.
#[derive(Clone)]
pub(super) struct Obstacle {
    pub(super) why: String,
    /// `None` stands for all.
    pub(super) columns: Option<Vec<String>>,
}

impl Obstacle {
    pub(super) fn apply(&self, table: &mut Described) {
        table
            .freeze(&self.why, |it| self.columns.as_ref().is_none_or(|all| all.contains(&it.name)));
    }
}

const REMEDY: &str =
    "and `forebay schema widen CONSUMER --yes` widens the column and replays this message";

/// The columns of `found` that `needed` has with another type. It has them in the same places.
pub(super) fn alterations<'a>(
    found: &'a Described,
    needed: &'a TableSchema,
) -> Vec<Alteration<'a>> {
    let columns = found.each().zip(needed.columns());
    let changed = columns.filter(|((column, from, _), to)| {
        !column.is_jsonb() && sql_type(&from.kind()) != sql_type(&to.kind())
    });
    changed.map(|((column, from, is_ours), to)| Alteration { column, from, to, is_ours }).collect()
}

impl Table {
    /// Counts the values of the table into its schema, and says what keeps it from being rewritten.
    pub(super) async fn survey(
        &self,
        session: &Session,
        table: &mut Described,
        survey: Survey,
    ) -> Result<Vec<Obstacle>, Fault> {
        let all = |why: String| Ok(vec![Obstacle { why, columns: None }]);
        let Some(first) = table.columns.iter().flatten().next() else { return Ok(Vec::new()) };
        if !first.is_owned {
            return all(format!("the user in `url` does not own the table; change that, {REMEDY}"));
        }
        if survey == Survey::Unaided && self.size_bytes(session).await? > self.max_rewrite.0 {
            return all(too_large_to_rewrite(self.max_rewrite));
        }
        let counted = self.count_values(session, table.each().map(|it| (it.0, it.1))).await?;
        for (shape, seen) in table.schema.columns_mut().iter_mut().zip(counted) {
            shape.seen = shape.seen.or(seen);
        }
        let obstacle = |row: &tokio_postgres::Row| {
            let (column, view): (String, &str) = (row.try_get(0).ok()?, row.try_get(1).ok()?);
            let why = format!("the view {view} depends on it; drop that for the moment, {REMEDY}");
            Some(Obstacle { why, columns: Some(vec![column]) })
        };
        Ok(session.rows(VIEWS, &[&self.sql]).await?.iter().filter_map(obstacle).collect())
    }

    /// With its indexes and partitions.
    pub(super) async fn size_bytes(&self, session: &Session) -> Result<u64, Fault> {
        let sizes = session.rows(SIZE, &[&self.sql]).await?;
        Ok(sizes.first().and_then(|row| row.try_get::<_, i64>(0).ok()).unwrap_or(0) as u64)
    }

    async fn count_values<'a>(
        &self,
        session: &Session,
        columns: impl Iterator<Item = (&'a TableColumn, &'a Shape)>,
    ) -> Result<Vec<Seen>, Fault> {
        let (mut kinds, mut counts, mut extremes) = (Vec::new(), Vec::new(), Vec::new());
        for (column, shape) in columns {
            let (name, kind) = (quoted(&column.name), shape.kind());
            counts.push(if column.is_jsonb() {
                "0".to_owned()
            } else {
                format!("pg_catalog.count({name})")
            });
            extremes.push(match kind {
                Type::BigInt => {
                    format!("pg_catalog.bool_or(pg_catalog.abs({name}::numeric) > 2::numeric ^ 53)")
                }
                Type::Float | Type::Double => {
                    format!("pg_catalog.bool_or(pg_catalog.abs({name}) >= 1e20)")
                }
                Type::Decimal { .. } => {
                    format!("pg_catalog.bool_or(pg_catalog.abs({name}::numeric) >= 1e20)")
                }
                _ => "false".to_owned(),
            });
            kinds.push(kind);
        }
        let (counts, extremes) = (counts.join(", "), extremes.join(", "));
        let sql = format!(
            "SELECT pg_catalog.count(*), ARRAY[{counts}]::bigint[], ARRAY[{extremes}]::boolean[] FROM {}",
            self.sql
        );
        let row = session.wait(session.query_typed_one(&sql, &[])).await?;
        let read = row.and_then(|row| Ok((row.try_get(1)?, row.try_get(2)?)));
        let (counts, extremes): (Vec<i64>, Vec<Option<bool>>) =
            read.map_err(|it| session.fault(&it))?;
        let seen = |((kind, count), is_extreme): ((Type, i64), Option<bool>)| {
            Seen::new(&kind, count as u64, if is_extreme == Some(true) { u128::MAX } else { 0 })
        };
        Ok(kinds.into_iter().zip(counts).zip(extremes).map(seen).collect())
    }

    /// Alters the columns, unless the table has changed since it was surveyed. No transaction may be
    /// open. The inner error says why the server refuses.
    pub(super) async fn widen(
        &self,
        session: &Session,
        changes: &[Alteration<'_>],
        notices: &Notices,
    ) -> Result<Result<bool, Obstacle>, Fault> {
        // Readers queue behind a lock that waits, so it does not wait for long.
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL client_min_messages = error; \
                     SET LOCAL extra_float_digits = 1; SET LOCAL TimeZone = 'UTC'; SET LOCAL lock_timeout = '1s'";
        session.run_script(&format!("{begin}; LOCK TABLE {}", self.sql)).await?;
        let columns = self.describe(session).await?;
        let is_there = |old: &TableColumn| {
            columns.iter().any(|it| it.name == old.name && it.sql_type == old.sql_type)
        };
        if !changes.iter().all(|it| is_there(it.column))
            || !self.still_fits(session, changes).await?
        {
            return session.run_script("ROLLBACK").await.map(|()| Ok(false));
        }
        let before = Marks::relation_of(session, self).await?;
        let has_rescued = columns.iter().any(|it| it.name == RESCUED && it.sql_type == "json");
        if let Err(error) =
            session.wait(session.batch_execute(&self.alter(changes, has_rescued))).await?
        {
            // A dependent object, a default or a constraint that does not suit the new type, a right.
            let refusal = error
                .as_db_error()
                .filter(|it| ["0A", "22", "23", "2B", "42"].contains(&&it.code().code()[..2]));
            let refusal = refusal.ok_or_else(|| session.fault(&error))?.message();
            let why = format!("Postgres does not alter it: {refusal}; mend that, {REMEDY}");
            let columns = Some(changes.iter().map(|it| it.column.name.clone()).collect());
            return session.run_script("ROLLBACK").await.map(|()| Err(Obstacle { why, columns }));
        }
        Marks::follow_rewrite(session, self, before).await?;
        session.run_script("COMMIT").await?;
        for Alteration { from, to, .. } in changes {
            let [from, to] = [from, to].map(|it| TableSchema::from_iter([it.flattened()]));
            from.widenings(&to).iter().for_each(|widening| widening.record(notices));
        }
        Ok(Ok(true))
    }

    /// Whether no writer has added a number since the survey that the new type would round.
    async fn still_fits(
        &self,
        session: &Session,
        changes: &[Alteration<'_>],
    ) -> Result<bool, Fault> {
        let now = self.count_values(session, changes.iter().map(|it| (it.column, it.from))).await?;
        let mut pairs = changes.iter().zip(now);
        Ok(pairs.all(|(it, now)| it.from.seen.or(now).has_extremes_of(it.from.seen)))
    }

    fn alter(&self, changes: &[Alteration<'_>], has_rescued: bool) -> String {
        let (table, mut actions, mut script) = (&self.sql, Vec::new(), String::new());
        let rescues = changes.iter().any(|it| it.from.has_only_placeholders() || it.may_round());
        if rescues && !has_rescued {
            script = format!("ALTER TABLE {table} ADD COLUMN IF NOT EXISTS {RESCUED} json;");
        }
        let mut rescued = format!("COALESCE({RESCUED_JSONB}, '{{}}')");
        let mut is_changed = vec!["false".to_owned()];
        for change in changes {
            let (name, path) = (quoted(&change.column.name), literal(&change.to.path()));
            let mut value = change.converted(&name, self.infers_xml);
            if change.from.has_only_placeholders() && value == "NULL" {
                rescued = format!(
                    "({rescued} || pg_catalog.jsonb_strip_nulls(pg_catalog.jsonb_build_object({path}, {name})))"
                );
                is_changed.push(format!("{name} IS NOT NULL"));
            } else if let Some((test, restored)) =
                change.restored(&name, &path).filter(|_| has_rescued)
            {
                value = format!("CASE WHEN {test} THEN {restored} ELSE {value} END");
                rescued = format!("({rescued} - CASE WHEN {test} THEN {path} ELSE '' END)");
                is_changed.push(test);
            }
            if change.may_round() {
                let exact = format!("{name}::text::numeric");
                let is_rounded = format!("{exact} <> {exact}::{}", sql_type(&change.to.kind()));
                let digits = format!("pg_catalog.jsonb_build_object({path}, {exact})");
                rescued =
                    format!("(CASE WHEN {is_rounded} THEN {digits} ELSE '{{}}' END || {rescued})");
                is_changed.push(is_rounded);
            }
            actions
                .push(format!("ALTER {name} TYPE {} USING {value}", sql_type(&change.to.kind())));
        }
        if is_changed.len() > 1 {
            let is_readable = format!("({RESCUED} IS NULL OR {RESCUED_JSONB} IS NOT NULL)");
            actions.push(format!(
                "ALTER {RESCUED} TYPE json USING CASE WHEN {is_readable} AND ({}) \
                 THEN NULLIF({rescued}, '{{}}')::json ELSE {RESCUED} END",
                is_changed.join(" OR ")
            ));
        }
        script += &format!("ALTER TABLE {table} {};", actions.join(", "));
        let ours = changes.iter().filter(|it| it.is_ours);
        ours.fold(script, |script, it| script + &self.comment_sql(&it.column.name, it.to))
    }
}

impl Alteration<'_> {
    fn may_round(&self) -> bool {
        matches!(
            (self.from.kind(), self.to.kind()),
            (Type::Float | Type::Double, Type::Decimal { .. })
        )
    }

    /// The column's value in the new type.
    fn converted(&self, name: &str, xml: bool) -> String {
        let (from, to) = (self.from.kind(), self.to.kind());
        let json = match from {
            Type::Binary => format!(
                "pg_catalog.to_jsonb(pg_catalog.replace(pg_catalog.encode({name}, 'base64'), E'\\n', ''))"
            ),
            // Inference chose this scale, so its zeros were never sent.
            Type::Decimal { precision: 38, scale: 18 } => format!(
                "pg_catalog.to_jsonb(pg_catalog.rtrim(pg_catalog.rtrim({name}::text, '0'), '.')::numeric)"
            ),
            _ => format!("pg_catalog.to_jsonb({name})"),
        };
        let text = if from == Type::String {
            format!("{name}::text")
        } else {
            format!("({json} #>> '{{}}')")
        };
        let element = |kind: &Type| match kind {
            Type::Struct(_) if xml => format!("pg_catalog.jsonb_build_object('#text', {json})"),
            _ => json.clone(),
        };
        let if_present = |value: String| format!("CASE WHEN {name} IS NOT NULL THEN {value} END");
        match &to {
            Type::Array(item) => {
                if_present(format!("pg_catalog.jsonb_build_array({})", element(item)))
            }
            Type::Struct(_) | Type::Map(_) | Type::Json => if_present(element(&to)),
            _ if self.from.has_only_placeholders() => "NULL".to_owned(),
            Type::String => text,
            Type::Binary => format!("pg_catalog.convert_to({text}, 'UTF8')"),
            Type::Decimal { .. } => format!("{text}::numeric"),
            _ => format!("{name}::{}", sql_type(&to)),
        }
    }

    /// Whether `_rescued` has the row's value and the new type holds it, and that value.
    fn restored(&self, name: &str, path: &str) -> Option<(String, String)> {
        let (json, text) =
            (format!("({RESCUED_JSONB} -> {path})"), format!("({RESCUED_JSONB} ->> {path})"));
        let is_number = format!(
            "pg_catalog.jsonb_typeof({json}) = 'number' AND pg_catalog.length({text}) < 300"
        );
        let if_number = |test: String| format!("CASE WHEN {is_number} THEN {test} ELSE false END");
        // Beside a value, it has the exact digits of that, or else an earlier value of its key.
        let is_its = match self.from.kind() {
            Type::Double => {
                format!("({name} IS NULL OR {})", if_number(format!("{text}::float8 = {name}")))
            }
            _ => format!("{name} IS NULL"),
        };
        let (fits, value) = match self.to.kind() {
            Type::Double => (
                if_number(format!("{text}::float8::text::numeric = {text}::numeric")),
                format!("{text}::float8"),
            ),
            Type::Decimal { precision, scale } => {
                let (number, whole) = (format!("{text}::numeric"), precision - scale);
                (
                    if_number(format!(
                        "pg_catalog.abs({number}) < 1e{whole} AND pg_catalog.round({number}, {scale}) = {number}"
                    )),
                    number,
                )
            }
            Type::String => (
                format!("pg_catalog.jsonb_typeof({json}) IN ('string', 'number', 'boolean')"),
                text,
            ),
            Type::Json => (format!("{json} IS NOT NULL"), json),
            _ => return None,
        };
        Some((format!("({is_its} AND {fits})"), value))
    }
}
