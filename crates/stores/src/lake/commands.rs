//! What `forebay table` does.

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use forebay_core::Fault;

use super::columns::Flavor;
use super::compaction::compact;
use super::conform::Naming;
use super::deletes::deleted_rows;
use super::format::{DataFile, Format};
use super::names::FileNames;
use super::reader::{FileReader, Selection};
use super::table::OpenTable;
use super::upkeep::tidy;
use crate::{Description, LakeTable};

pub(super) fn lake_table(format: Arc<dyn Format>) -> Arc<dyn LakeTable> {
    Arc::new(OpenTable::by_hand(format))
}

#[async_trait]
impl LakeTable for OpenTable {
    async fn describe(&self) -> Result<Description, Fault> {
        let (view, files) = self.files().await?;
        let (layout, is_iceberg) = (&view.layout, view.layout.flavor == Flavor::Iceberg);
        Ok(Description {
            format: if is_iceberg { "iceberg" } else { "delta" },
            location: view.folder.location(),
            columns: layout
                .columns
                .iter()
                .map(|it| {
                    (
                        if is_iceberg { &it.stored_name } else { &it.name }.clone(),
                        it.row_type().to_string(),
                    )
                })
                .collect(),
            partition_by: layout.partitioning.entries(),
            rows: files.iter().map(DataFile::live_rows).sum(),
            status: self.status().unwrap_or_default(),
        })
    }

    async fn compact(&self) -> Result<(), Fault> {
        compact(self, true, None).await?;
        tidy(self, true, false).await
    }

    async fn read(&self, on_rows: &mut (dyn FnMut(RecordBatch) + Send)) -> Result<(), Fault> {
        let (view, mut files) = self.files().await?;
        files.sort_by_cached_key(|it| FileNames::parse(&it.name).map(|it| it.batch));
        let columns = view.layout.stored_columns();
        let schema = Naming::Rows.schema(&columns);
        for (file, deleted) in files.iter().zip(deleted_rows(&view, &files).await?) {
            let mut reader = FileReader::open(&view, &file.name, Selection::default()).await?;
            while let Some((rows, _)) = reader.next_live(&deleted).await? {
                on_rows(Naming::Files.conform(&rows, (&columns, &schema))?);
            }
        }
        Ok(())
    }
}
