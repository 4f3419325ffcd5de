//! Changes a table's schema, and finds out first which of its columns may widen.

use std::sync::Arc;

use forebay_core::Fault;
use forebay_core::units::ByteSize;
use forebay_rows::types::Field;
use forebay_rows::{StoredSchema, TableSchema};

use super::deletes::HAS_EQUALITY_DELETES;
use super::format::{Change, DataFile, Layout, View};
use super::names::is_inside;
use super::reader::footer_of;
use super::rewrite::Retyping;
use super::schema::Wanted;
use super::table::{OpenTable, Verdict};
use crate::table::{Survey, too_large_to_rewrite_files};

pub(super) struct Evolution {
    pub(super) wanted: Wanted,
    pub(super) max_rewrite: ByteSize,
}

impl Evolution {
    pub(super) async fn schema(
        &self,
        table: &OpenTable,
        view: Option<&View>,
        lane: &StoredSchema,
        survey: Survey,
    ) -> Result<TableSchema, Fault> {
        let mut schema = self.wanted.adopt(view.map(|it| &*it.layout), lane)?;
        if view.is_none() || survey == Survey::Nothing {
            return Ok(schema);
        }
        let (view, files) = table.files().await?;
        match self.obstacle(&files, survey) {
            Some(why) if survey == Survey::Everything => {
                return Err(Fault::halt(format!(
                    "{} cannot be rewritten: {why}",
                    self.wanted.label
                )));
            }
            Some(why) => schema.freeze(&why),
            None => {
                let mut counted = schema.bare();
                for file in &files {
                    footer_of(&view, file).await?.count_values(&mut counted);
                }
                schema.recall(&counted);
            }
        }
        Ok(schema)
    }

    /// Why these files must not be rewritten.
    fn obstacle(&self, files: &[DataFile], survey: Survey) -> Option<String> {
        if files.iter().any(DataFile::has_equality_deletes) {
            return Some(HAS_EQUALITY_DELETES.to_owned());
        }
        if files.iter().any(|it| !is_inside(&it.name)) {
            return Some("the table has files outside its folder; deliver to a new one".to_owned());
        }
        too_large_to_rewrite_files(files.iter().map(|it| it.size_bytes), self.max_rewrite)
            .filter(|_| survey == Survey::Unaided)
    }

    /// Makes the table fit for rows with these fields. `None` if another writer has changed it.
    pub(super) async fn bring(
        &self,
        table: &OpenTable,
        view: View,
        (before, needed): (&TableSchema, &TableSchema),
        fields: &[Field],
    ) -> Result<Option<View>, Fault> {
        let base = &*view.layout;
        let (layout, retyped) = self.wanted.next_layout(base, needed, fields)?;
        if layout == *base {
            return Ok(Some(view));
        }
        let layout = Arc::new(layout);
        let is_committed = if retyped.is_empty() {
            extend(table, &view, &layout).await?
        } else {
            Retyping { base, layout: layout.clone(), columns: &retyped, before, wider: needed }
                .carry_out(table)
                .await?
        };
        let is_ours =
            |it: &View| it.layout.record == layout.record && it.layout.takes_files_of(&layout);
        Ok(table.view().await?.filter(|it| is_committed && is_ours(it)))
    }
}

/// Commits a layout that no file has to be rewritten for.
pub(super) async fn extend(table: &OpenTable, view: &View, layout: &Layout) -> Result<bool, Fault> {
    let names = table.names_after(view);
    let change = Change { new_layout: Some(layout), ..Change::of(&view.layout, &names) };
    table.commit(&change, |_, _| Verdict::Commit).await
}
