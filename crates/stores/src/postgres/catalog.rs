//! What the server's catalog says about a table. None of it needs a right to read the table.

use forebay_core::{Cause, Fault};
use tokio_postgres::Row;
use tokio_postgres::types::{Kind, Type};

use super::Session;

/// A domain is followed down to its base type, which brings its modifier.
const COLUMNS: &str = "WITH RECURSIVE c AS (\
      SELECT attnum, atttypid AS type, atttypmod AS modifier FROM pg_catalog.pg_attribute \
      WHERE attrelid = pg_catalog.to_regclass($1) AND attnum > 0 AND NOT attisdropped \
      UNION ALL SELECT attnum, typbasetype, typtypmod \
      FROM c JOIN pg_catalog.pg_type t ON t.oid = c.type AND typtype = 'd') \
    SELECT a.attname, modifier, a.attgenerated <> '', a.attidentity = 'a', \
      t.oid, t.typname, tn.nspname, t.typtype, e.oid, e.typname, en.nspname, e.typtype, \
      pg_catalog.format_type(a.atttypid, a.atttypmod), pg_catalog.col_description(a.attrelid, a.attnum), \
      CASE WHEN a.attgenerated <> '' THEN NULL \
        WHEN a.attidentity <> '' THEN pg_catalog.format('pg_catalog.nextval(%L)', \
          pg_catalog.pg_get_serial_sequence($1, a.attname)) \
        WHEN a.atthasdef THEN (SELECT pg_catalog.pg_get_expr(adbin, adrelid) \
          FROM pg_catalog.pg_attrdef WHERE adrelid = a.attrelid AND adnum = a.attnum) \
        WHEN a.atttypid <> c.type THEN (SELECT pg_catalog.pg_get_expr(typdefaultbin, 0) \
          FROM pg_catalog.pg_type WHERE oid = a.atttypid) END, \
      (a.xmin = (SELECT xmin FROM pg_catalog.pg_attribute \
        WHERE attrelid = pg_catalog.to_regclass($1) AND attnum = -1)) IS TRUE, \
      (SELECT pg_catalog.pg_has_role(relowner, 'USAGE') FROM pg_catalog.pg_class \
        WHERE oid = pg_catalog.to_regclass($1)), \
      (SELECT pg_catalog.format('%s.%I', collnamespace::regnamespace, collname) \
        FROM pg_catalog.pg_collation WHERE oid = a.attcollation AND NOT collisdeterministic) \
    FROM c JOIN pg_catalog.pg_type t ON t.oid = c.type AND t.typtype <> 'd' \
    JOIN pg_catalog.pg_attribute a ON a.attrelid = pg_catalog.to_regclass($1) AND a.attnum = c.attnum \
    JOIN pg_catalog.pg_namespace tn ON tn.oid = t.typnamespace \
    LEFT JOIN pg_catalog.pg_type e ON e.oid = t.typelem AND e.typarray = t.oid \
    LEFT JOIN pg_catalog.pg_namespace en ON en.oid = e.typnamespace ORDER BY a.attnum";

/// The commands for which a policy admits some rows of this user, if row-level security applies.
const POLICIES: &str = "SELECT ARRAY(SELECT polcmd::text FROM pg_catalog.pg_policy \
      WHERE polrelid = pg_catalog.to_regclass($1) AND polpermissive \
      AND EXISTS (SELECT FROM pg_catalog.unnest(polroles) AS role \
        WHERE CASE role WHEN 0 THEN true ELSE pg_catalog.pg_has_role(role, 'USAGE') END)) \
    WHERE pg_catalog.row_security_active(pg_catalog.to_regclass($1)::oid)";

#[derive(Clone)]
pub(super) struct TableColumn {
    pub(super) name: String,
    pub(super) kind: Type,
    pub(super) modifier: i32,
    /// `GENERATED ALWAYS AS (…)`: it takes no value.
    pub(super) is_computed: bool,
    /// `GENERATED ALWAYS AS IDENTITY`: it takes a value only in a new row.
    pub(super) is_fixed_identity: bool,
    /// Its own type as SQL spells it, which may be a domain.
    pub(super) sql_type: String,
    pub(super) comment: Option<String>,
    /// The SQL of the value that it gets when it is given none.
    pub(super) default: Option<String>,
    /// Whether it was made together with the table.
    pub(super) is_original: bool,
    /// Whether this user may alter it.
    pub(super) is_owned: bool,
    /// The SQL of its collation, if that takes different texts as equal.
    pub(super) loose_collation: Option<String>,
}

pub(super) async fn columns(session: &Session, table: &str) -> Result<Vec<TableColumn>, Fault> {
    let column = |row: &Row| {
        let element = row.try_get::<_, Option<u32>>(8)?.map(|_| type_at(row, 8, None));
        Ok(TableColumn {
            name: row.try_get(0)?,
            modifier: row.try_get(1)?,
            is_computed: row.try_get(2)?,
            is_fixed_identity: row.try_get(3)?,
            kind: type_at(row, 4, element.transpose()?)?,
            sql_type: row.try_get(12)?,
            comment: row.try_get(13)?,
            default: row.try_get(14)?,
            is_original: row.try_get(15)?,
            is_owned: row.try_get(16)?,
            loose_collation: row.try_get(17)?,
        })
    };
    let rows = session.rows(COLUMNS, &[table]).await?;
    rows.iter().map(|row| column(row).map_err(|error| session.fault(&error))).collect()
}

/// The type whose oid, name, schema and kind start at the column `at`. Only what `ColumnType` looks at is
/// filled in: the client's own look-up keeps named statements.
fn type_at(row: &Row, at: usize, element: Option<Type>) -> Result<Type, tokio_postgres::Error> {
    let oid = row.try_get(at)?;
    if let Some(built_in) = Type::from_oid(oid) {
        return Ok(built_in);
    }
    let kind = match (element, row.try_get::<_, i8>(at + 3)? as u8) {
        (Some(element), _) => Kind::Array(element),
        (_, b'e') => Kind::Enum(Vec::new()),
        (_, b'c') => Kind::Composite(Vec::new()),
        (_, b'd') => Kind::Domain(Type::UNKNOWN),
        _ => Kind::Simple,
    };
    Ok(Type::new(row.try_get(at + 1)?, oid, kind, row.try_get(at + 2)?))
}

/// Whether row-level security applies to this user. It is a fault if it could admit no row at all
/// to one of `commands`.
pub(super) async fn has_row_security(
    session: &Session,
    table: &str,
    commands: &[&str],
) -> Result<bool, Fault> {
    let Some(row) = session.rows(POLICIES, &[table]).await?.pop() else { return Ok(false) };
    let allowed: Vec<&str> = row.try_get(0).map_err(|error| session.fault(&error))?;
    let letters = [("a", "INSERT"), ("r", "SELECT"), ("w", "UPDATE"), ("d", "DELETE")];
    for (letter, command) in letters.iter().filter(|it| commands.contains(&it.1)) {
        if !allowed.contains(letter) && !allowed.contains(&"*") {
            return Err(Fault::halt(format!(
                "{table} has row-level security, and no policy lets the user in `url` {command} \
                 there; create one"
            ))
            .because(Cause::Permissions));
        }
    }
    Ok(true)
}

pub(super) async fn exists(session: &Session, table: &str) -> Result<bool, Fault> {
    // Through the catalog, since `to_regclass` alone may answer from a cache that is behind.
    let sql = "SELECT FROM pg_catalog.pg_class WHERE oid = pg_catalog.to_regclass($1)";
    Ok(!session.rows(sql, &[table]).await?.is_empty())
}

/// If the table is missing, this transaction is the one that may create it.
pub(super) async fn exists_or_lock(session: &Session, table: &str) -> Result<bool, Fault> {
    if exists(session, table).await? {
        return Ok(true);
    }
    let lock = crc32fast::hash(table.as_bytes());
    session.run_script(&format!("SELECT pg_catalog.pg_advisory_xact_lock({lock})")).await?;
    exists(session, table).await
}
