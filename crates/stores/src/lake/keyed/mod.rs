//! Upserts and deletes. A changed row is marked as deleted in its file, and written again.
//!
//! - Each row has its version in a column. Those of deleted keys are in [files](deleted_keys) beside
//!   the table's own.
//! - The [index](index) is only a cache of those, and is brought up to date before each batch.
//! - A batch is committed only if no other writer has committed since then.
//! - Delivery and compaction take turns, by the index's lock, since both move rows.

mod deleted_keys;
mod fold;
mod index;
mod output;
mod places;
mod slice;
mod upserts;

use std::sync::Arc;

use forebay_core::{Fault, Rejection};
use forebay_rows::keyed::Key;
use forebay_rows::types::Type;

pub(super) use self::deleted_keys::is_deleted_keys;
pub(super) use self::index::KeyIndex;
pub(super) use self::upserts::Upserts;
use super::columns::{Column, place_of};
use super::format::{Layout, VERSION_COLUMN};

pub(super) type SharedIndex = Arc<tokio::sync::Mutex<KeyIndex>>;

/// What a table must do about the key that some rows have.
pub(super) enum KeyCheck {
    Fits,
    /// It must first become this.
    Needs(Box<Layout>),
    Refuses(Rejection),
}

pub(super) fn check_key(
    label: &str,
    layout: &Layout,
    (wanted, of_rows): (&Key, &[String]),
) -> Result<KeyCheck, Fault> {
    if let Some(setting) = layout.forbids_deletes {
        return Err(Fault::halt(format!(
            "`key` needs to delete rows, and {label} has {setting}, or deliver to another table"
        )));
    }
    let spelt = |key: &[String]| {
        let mut names: Vec<_> = key.iter().map(|it| it.to_lowercase()).collect();
        names.sort();
        names
    };
    let own = layout.key.as_deref().filter(|_| layout.version_column().is_some());
    match own {
        Some(own) if of_rows.is_empty() || spelt(own) == spelt(of_rows) => {
            return Ok(KeyCheck::Fits);
        }
        Some(own @ [_, ..]) if matches!(wanted, Key::Auto) => {
            return Ok(KeyCheck::Refuses(Rejection::new(format!(
                "the message's key has the fields {of_rows:?}, and the table's key is {own:?}; if \
                 the key has changed, name its columns in `key` once, and replay this message"
            ))));
        }
        _ => {}
    }
    let mut needed = Layout { key: Some(of_rows.to_vec()), ..layout.clone() };
    if layout.version_column().is_none() {
        if place_of(&layout.columns, VERSION_COLUMN).is_some() {
            return Err(Fault::halt(format!(
                "`key` needs the name `{VERSION_COLUMN}` for a binary column, and {label} has \
                 another of that name; rename it"
            )));
        }
        needed.columns.push(Column::of(VERSION_COLUMN, &Type::Binary));
        let Layout { columns, flavor, reserved_names, last_id, .. } = &mut needed;
        Column::identify(columns, *flavor, reserved_names, last_id);
    }
    Ok(KeyCheck::Needs(Box::new(needed)))
}
