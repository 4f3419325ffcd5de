//! XML's shape is known only by inference. When an element inside a `jsonb` column first repeats or
//! has attributes, the earlier rows get that shape too, in the batch's own transaction.

use forebay_core::{Fault, Notices};
use forebay_rows::TableSchema;
use forebay_rows::types::Type;

use super::Session;
use super::names::{literal, quoted};
use super::schema::Described;
use super::table::Table;

impl Table {
    pub(super) async fn reshape(
        &self,
        session: &Session,
        (found, needed): (&Described, &TableSchema),
        notices: &Notices,
    ) -> Result<(), Fault> {
        let columns = found.each().zip(needed.columns());
        for ((column, from, _), to) in
            columns.filter(|((it, _, is_ours), _)| *is_ours && it.is_jsonb())
        {
            let (name, from) = (quoted(&column.name), from.kind());
            let is_known = matches!(from, Type::Array(_) | Type::Struct(_));
            let Some(value) = reshaped(&name, &from, &to.kind(), 0).filter(|_| is_known) else {
                continue;
            };
            if self.size_bytes(session).await? > self.max_rewrite.0 {
                let message = format!(
                    "an element in {name} has become a list or an object, and the table is too \
                     large to change earlier rows; name such elements in `xml.lists`, or declare them"
                );
                notices.record(&format!("uneven_rows:{name}"), message);
                continue;
            }
            let table = &self.sql;
            session
                .run_script(&format!("UPDATE {table} SET {name} = {value} WHERE {name} <> {value}"))
                .await?;
        }
        Ok(())
    }
}

/// SQL for a value that may have either shape, in the wider one. `None` if it could not change.
fn reshaped(value: &str, from: &Type, to: &Type, depth: usize) -> Option<String> {
    let if_it_is = |kinds: &str, then: String| {
        format!(
            "CASE WHEN pg_catalog.jsonb_typeof({value}) IN ({kinds}) THEN {then} ELSE {value} END"
        )
    };
    Some(match (from, to) {
        (_, Type::Array(item)) => {
            let list =
                if_it_is("'string', 'object'", format!("pg_catalog.jsonb_build_array({value})"));
            let from_item = if let Type::Array(item) = from { item } else { from };
            let Some(item) = reshaped(&format!("item{depth}"), from_item, item, depth + 1) else {
                return (!matches!(from, Type::Array(_))).then_some(list);
            };
            let items = format!(
                "(SELECT COALESCE(pg_catalog.jsonb_agg({item} ORDER BY place), '[]') FROM \
                 pg_catalog.jsonb_array_elements({list}) WITH ORDINALITY AS items(item{depth}, place))"
            );
            if_it_is("'string', 'object', 'array'", items)
        }
        (Type::Struct(old), Type::Struct(new)) => {
            let field = |old: &forebay_rows::types::Field| {
                let (new, key) = (new.iter().find(|it| it.name == old.name)?, literal(&old.name));
                let field = reshaped(&format!("({value} -> {key})"), &old.kind, &new.kind, depth)?;
                Some(format!(" || pg_catalog.jsonb_build_object({key}, {field})"))
            };
            let fields: String = old.iter().filter_map(field).collect();
            if_it_is("'object'", Some(format!("{value}{fields}")).filter(|_| !fields.is_empty())?)
        }
        (Type::String, Type::Struct(_)) => {
            if_it_is("'string'", format!("pg_catalog.jsonb_build_object('#text', {value})"))
        }
        _ => return None,
    })
}
