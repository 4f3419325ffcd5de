//! Writes a table's rows again, in fewer files or with wider types, and without the deleted ones.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use forebay_core::{Fault, blocking};
use forebay_rows::{Recast, TableSchema};

use super::conform::Naming;
use super::deletes::deleted_rows;
use super::format::{Change, DataFile, Layout, NewFile, View};
use super::reader::{FileReader, Selection, footer_of};
use super::staged::StagedFiles;
use super::table::{OpenTable, Verdict};
use crate::parquet_file::Footer;
use crate::table::MAX_ATTEMPTS;

fn names_in(footer: &Footer) -> Vec<&String> {
    footer.schema.fields().iter().map(|it| it.name()).collect()
}

/// Puts the rows of files of one partition into one. It does nothing if another writer has changed
/// any of them meanwhile.
pub(super) async fn merge(table: &OpenTable, view: &View, files: &[DataFile]) -> Result<(), Fault> {
    let mut staged =
        StagedFiles::new(view.layout.clone(), view.folder.clone(), table.names_after(view));
    let written = async {
        for file in files {
            if !staged.has_all_columns() {
                staged.include(names_in(&footer_of(view, file).await?).into_iter()).await?;
            }
        }
        for (file, deleted) in files.iter().zip(deleted_rows(view, files).await?) {
            let mut reader = FileReader::open(view, &file.name, Selection::default()).await?;
            while let Some((rows, originals)) = reader.next_live(&deleted).await? {
                staged.write(&file.partition, (&rows, Naming::Files), originals.as_ref()).await?;
            }
        }
        staged.finish().await
    };
    if let Err(fault) = written.await {
        staged.discard().await;
        return Err(fault);
    }
    let unchanged = Change::of(&view.layout, &staged.names);
    let change = Change { added: &staged.finished, removed: files, ..unchanged };
    table.commit(&change, |_, _| Verdict::Commit).await.map(drop)
}

/// A change of types.
pub(super) struct Retyping<'a> {
    pub(super) base: &'a Layout,
    pub(super) layout: Arc<Layout>,
    pub(super) columns: &'a [String],
    pub(super) before: &'a TableSchema,
    pub(super) wider: &'a TableSchema,
}

impl Retyping<'_> {
    /// Replaces the schema and each file that has one of the columns, in one commit. `false` if
    /// another writer has changed the schema, or keeps adding files.
    pub(super) async fn carry_out(&self, table: &OpenTable) -> Result<bool, Fault> {
        // Each of the table's files that has been looked at, with what replaces it.
        let mut done: Vec<(DataFile, Option<Vec<NewFile>>)> = Vec::new();
        for _ in 0..MAX_ATTEMPTS {
            let (view, files) = table.files().await?;
            if *view.layout != *self.base {
                break;
            }
            let live: HashMap<_, _> = files.iter().map(|it| (&it.name, &it.deletes)).collect();
            let is_live = |it: &DataFile| live.get(&it.name) == Some(&&it.deletes);
            done.retain(|it| is_live(&it.0));
            let known: HashSet<_> = done.iter().map(|it| it.0.name.clone()).collect();
            for file in files.iter().filter(|it| !known.contains(&it.name)) {
                done.push((file.clone(), self.rewrite(table, &view, file).await?));
            }
            let mut replaced = (Vec::new(), Vec::new());
            for (file, staged) in &done {
                replaced.0.extend(staged.iter().map(|_| file.clone()));
                replaced.1.extend(staged.iter().flatten().cloned());
            }
            let ((removed, added), names) = (&replaced, &table.names_after(&view));
            let new_layout = Some(&*self.layout);
            let change = Change { new_layout, added, removed, ..Change::of(self.base, names) };
            let judge = |_: &View, now: &[DataFile]| match now.iter().all(is_live) {
                true => Verdict::Commit,
                false => Verdict::GiveUp,
            };
            if table.commit(&change, judge).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `None` for a file that has none of the columns.
    async fn rewrite(
        &self,
        table: &OpenTable,
        view: &View,
        file: &DataFile,
    ) -> Result<Option<Vec<NewFile>>, Fault> {
        let footer = footer_of(view, file).await?;
        if !self.columns.iter().any(|it| footer.schema.index_of(it).is_ok()) {
            return Ok(None);
        }
        let deleted = deleted_rows(view, std::slice::from_ref(file)).await?.remove(0);
        let columns = self.base.stored_columns();
        let schema = Naming::Rows.schema(&columns);
        let mut recast = Recast::new(&schema, false, self.before, self.wider);
        let mut staged =
            StagedFiles::new(self.layout.clone(), view.folder.clone(), table.names_after(view));
        staged.include(names_in(&footer).into_iter()).await?;
        let mut reader = FileReader::open(view, &file.name, Selection::default()).await?;
        while let Some((rows, mut originals)) = reader.next_live(&deleted).await? {
            let mut rows = Naming::Files.conform(&rows, (&columns, &schema))?;
            if let Some(recast) = &mut recast {
                (rows, originals) = blocking(|| recast.apply(&rows, originals))?;
            }
            staged.write(&file.partition, (&rows, Naming::Rows), originals.as_ref()).await?;
        }
        staged.finish().await?;
        Ok(Some(staged.finished))
    }
}
