//! Rewrites a change log's files under a wider schema, each whole and under its own name.
//!
//! A file keeps its rows and their order. Its replacement appears in one step, so a crash leaves each
//! file old or new, and the work can be taken up again by looking at the footers.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::Schema;
use forebay_core::{Fault, blocking};
use forebay_rows::types::Type;
use forebay_rows::{Recast, TableSchema};

use super::ChangeLog;
use super::commit::{STAGED_SUFFIX, stream_of};
use super::head::unsettled_batches;
use super::name::FileName;
use super::reader::damaged;
use crate::folder::Entry;
use crate::parquet_file::Footer;
use crate::parquet_file::OriginalsReader;
use crate::parquet_file::ParquetFile;
use crate::pgp::Recipients;

pub(super) struct Rewriter<'a> {
    pub(super) log: ChangeLog,
    pub(super) recipients: Option<Arc<Recipients>>,
    /// A folder for the file that is being written.
    pub(super) home: &'a str,
}

/// Whether readers could not take this file and the table's newest as one table.
pub(super) fn is_stale(file: &Schema, table: &TableSchema) -> bool {
    file.fields().iter().any(|field| {
        let kinds = Type::from_arrow(field).zip(table.column(field.name()));
        kinds.is_some_and(|(own, column)| lags(&own, &column.kind()))
    })
}

/// Whether files with `old` must be rewritten to stand beside files with `new`. Beyond a changed
/// type, DuckDB 2.0 fails on a struct that lacks a struct which another file's has.
pub(super) fn lags(old: &Type, new: &Type) -> bool {
    match (old, new) {
        (Type::Array(old), Type::Array(new)) | (Type::Map(old), Type::Map(new)) => lags(old, new),
        (Type::Struct(old), Type::Struct(new)) => {
            let old: HashMap<_, _> =
                old.iter().map(|it| (it.name.to_lowercase(), &it.kind)).collect();
            new.iter().any(|field| match old.get(&field.name.to_lowercase()) {
                Some(old) => lags(old, &field.kind),
                None => matches!(field.kind, Type::Struct(_)),
            })
        }
        _ => old != new,
    }
}

impl Rewriter<'_> {
    /// `known` is the table as it was.
    pub(super) async fn all(
        &self,
        mut files: Vec<Entry>,
        known: &TableSchema,
        table: &TableSchema,
    ) -> Result<(), Fault> {
        let ends = unsettled_batches(&*self.log.folder).await?;
        // A batch that is being published is left to its writer, which compares sizes.
        let is_settled = |FileName { mark, .. }| {
            ends.get(&stream_of(mark.spool, mark.lane)).is_none_or(|end| mark.batch < *end)
        };
        files.retain(|file| FileName::parse(&file.name).is_none_or(is_settled));
        // Writers that rewrite side by side then share the work.
        fastrand::shuffle(&mut files);
        for file in files {
            self.one(&file.name, known, table).await?;
        }
        Ok(())
    }

    pub(super) async fn one(
        &self,
        name: &str,
        known: &TableSchema,
        table: &TableSchema,
    ) -> Result<(), Fault> {
        let folder = &*self.log.folder;
        let recipients = self.recipients.clone().filter(|_| name.ends_with(".pgp"));
        if recipients.is_none() {
            let Some(footer) = Footer::read(folder, name).await? else { return Ok(()) };
            let footer =
                footer.map_err(|error| damaged(&format!("{}/{name}", folder.location()), error))?;
            if !(footer.has_known_types() && is_stale(&footer.schema, table)) {
                return Ok(());
            }
        }
        let mut old = self.log.open(name, 1).await?;
        let (schema, is_ours) = (old.schema(), FileName::parse(name).is_some());
        let recast = Recast::new(&schema, is_ours, known, table);
        let Some(mut recast) = recast.filter(|_| is_stale(&schema, table)) else { return Ok(()) };
        let draft = format!("{}/{:016x}{STAGED_SUFFIX}", self.home, fastrand::u64(..));
        let upload = folder.overwrite(name, &draft).await?;
        let mut new = ParquetFile::new(upload, recast.schema().clone(), recipients)?;
        let mut originals = OriginalsReader::of(old.footer());
        let copied = async {
            while let Some(rows) = blocking(|| old.next_chunk())? {
                let texts = originals.as_mut().map(|it| it.take(rows.num_rows()));
                let (rows, texts) = blocking(|| recast.apply(&rows, texts))?;
                new.write(&rows, texts.iter().flatten()).await?;
            }
            // A file that retention or a compaction has removed meanwhile must not come back.
            if folder.exists(name).await? { new.finish().await.map(drop) } else { Ok(()) }
        };
        let copied = copied.await;
        if folder.local_path("").is_some() {
            folder.remove(&draft).await?;
        }
        // A smaller batch would not help.
        copied.map_err(|mut fault| {
            fault.is_too_large = false;
            fault
        })
    }
}
