//! The versions at which keys were deleted and the table was truncated, so that no older change
//! brings a row back. They are a stored format: Parquet files with the binary columns `key`, which
//! is empty for a truncate, and `version`.
//!
//! No commit names these files. Each is written before its batch's commit, and what it says holds
//! whether or not that lands, since the batch is delivered again. Only a bound of each file's
//! versions is in memory.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow_array::builder::BinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use forebay_core::{Fault, blocking};
use forebay_rows::keyed::{Newest, Version};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::index::versions_in;
use super::output::cannot_merge;
use crate::key_hash::KeyHash;
use crate::lake::compaction::groups_to_merge;
use crate::lake::format::{DataFile, View};
use crate::lake::names::FileNames;
use crate::lake::reader::{FileReader, Selection, damaged};

/// The formats' own clean-ups pass over a folder whose name starts so.
const FOLDER: &str = "_forebay";
/// It ends in the version.
const ENDING: &str = "deleted1";
/// In place of the stream of a file that has many batches.
const MERGED: &str = "merged";

pub(in crate::lake) fn is_deleted_keys(name: &str, names: &FileNames) -> bool {
    name.strip_prefix(FOLDER).is_some_and(|it| it.starts_with('/'))
        && FileNames::parse(name).is_some_and(|it| it.table == names.table)
}

#[derive(Default)]
pub(super) struct DeletedKeys {
    /// By name.
    files: HashMap<String, Summary>,
    /// Of all their keys, and of all their truncates.
    newest: [Newest; 2],
    /// Whether `files` are those of the folder, and all of them are committed.
    is_current: bool,
    /// The same, but for those of the batch at hand.
    was_current: bool,
}

#[derive(Default)]
struct Summary {
    size_bytes: u64,
    newest: Newest,
    truncates: Vec<Version>,
}

impl Summary {
    fn add(&mut self, rows: &RecordBatch) {
        let keys = rows.column(0).as_binary::<i32>().iter().flatten();
        for (key, version) in keys.zip(versions_in(rows.column(1))) {
            match version {
                Some(version) if key.is_empty() => self.truncates.push(version),
                Some(version) => self.newest.add(&version),
                None => {}
            }
        }
    }
}

fn schema() -> SchemaRef {
    let fields = ["key", "version"].map(|name| Field::new(name, DataType::Binary, false));
    Arc::new(Schema::new(fields.to_vec()))
}

/// A column of versions.
pub(super) fn stored<'a>(versions: impl Iterator<Item = Option<&'a Version>>) -> ArrayRef {
    let (mut column, mut bytes) = (BinaryBuilder::new(), Vec::new());
    for version in versions {
        bytes.clear();
        version.iter().for_each(|it| it.write(&mut bytes));
        column.append_option(version.map(|_| &bytes));
    }
    Arc::new(column.finish())
}

async fn read(view: &View, name: &str, mut on_rows: impl FnMut(&RecordBatch)) -> Result<(), Fault> {
    let mut reader = open(view, name).await?;
    while let Some(rows) = reader.next_chunk().await? {
        if rows.schema_ref().fields() != schema().fields() {
            return Err(damaged(name, "it has other columns"));
        }
        on_rows(&rows);
    }
    Ok(())
}

async fn open(view: &View, name: &str) -> Result<FileReader, Fault> {
    if !view.folder.exists(name).await? {
        return Err(Fault::retry(format!("another writer has merged the table's file {name}")));
    }
    FileReader::open(view, name, Selection::default()).await
}

/// A file is made in memory and appears whole, since nothing else says whether it was finished.
struct NewKeys(ArrowWriter<Vec<u8>>);

impl NewKeys {
    fn new() -> Self {
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None);
        let writer = ArrowWriter::try_new(Vec::new(), schema(), Some(properties.build()));
        Self(writer.expect("Parquet has these types"))
    }

    fn write(&mut self, rows: &RecordBatch) -> Result<(), Fault> {
        blocking(|| self.0.write(rows)).map_err(cannot_merge)
    }

    /// Gives its name and size.
    async fn store(self, view: &View, names: &FileNames) -> Result<(String, u64), Fault> {
        let content = blocking(|| self.0.into_inner()).map_err(cannot_merge)?;
        let (name, size_bytes) = (format!("{FOLDER}/{}", names.next(ENDING)), content.len() as u64);
        // Its name is random, so only an earlier try of this request can have taken it.
        view.folder.put_new(&name, content.into()).await.map(|_| (name, size_bytes))
    }
}

impl DeletedKeys {
    /// `names` are those of the batch that begins.
    pub(super) async fn follow(
        &mut self,
        view: &View,
        names: &FileNames,
        has_others: bool,
    ) -> Result<(), Fault> {
        self.was_current = false;
        if !std::mem::take(&mut self.is_current) || has_others {
            self.list(view, names).await?;
        }
        self.was_current = true;
        Ok(())
    }

    async fn list(&mut self, view: &View, names: &FileNames) -> Result<(), Fault> {
        let (mut listed, committed) = (HashSet::new(), view.mark.map(|it| it.batch));
        for entry in view.folder.list(FOLDER).await? {
            let Some(own) = FileNames::parse(&entry.name).filter(|it| it.table == names.table)
            else {
                continue;
            };
            if !entry.name.ends_with(&format!(".{ENDING}")) {
                return Err(damaged(&entry.name, "it is from a newer Forebay; upgrade this one"));
            }
            // The batch that left it comes again, and must find the table as it did before.
            if own.stream == names.stream && Some(own.batch) > committed {
                view.folder.remove(&entry.name).await?;
                continue;
            }
            if !self.files.contains_key(&entry.name) {
                let mut summary = Summary { size_bytes: entry.size_bytes, ..Summary::default() };
                read(view, &entry.name, |rows| summary.add(rows)).await?;
                self.files.insert(entry.name.clone(), summary);
            }
            listed.insert(entry.name);
        }
        let files = std::mem::take(self).files;
        files.into_iter().filter(|it| listed.contains(&it.0)).for_each(|it| self.insert(it));
        Ok(())
    }

    fn insert(&mut self, (name, summary): (String, Summary)) {
        summary.newest.bounds().iter().for_each(|it| self.newest[0].add(it));
        summary.truncates.iter().for_each(|it| self.newest[1].add(it));
        self.files.insert(name, summary);
    }

    /// A key of `None` is a truncate.
    pub(super) async fn add(
        &mut self,
        (view, names): (&View, &FileNames),
        deleted: &[(Option<KeyHash>, &Version)],
    ) -> Result<(), Fault> {
        if deleted.is_empty() {
            return Ok(());
        }
        let mut keys = BinaryBuilder::new();
        for (key, _) in deleted {
            keys.append_value(key.as_ref().map_or(&[][..], |it| &it.0));
        }
        let columns =
            vec![Arc::new(keys.finish()) as _, stored(deleted.iter().map(|it| Some(it.1)))];
        let rows = RecordBatch::try_new(schema(), columns).expect("columns match their schema");
        let mut file = NewKeys::new();
        file.write(&rows)?;
        let (name, size_bytes) = file.store(view, names).await?;
        let mut summary = Summary { size_bytes, ..Summary::default() };
        summary.add(&rows);
        self.insert((name, summary));
        Ok(())
    }

    pub(super) fn commit_draft(&mut self) {
        self.is_current = self.was_current;
    }

    pub(super) fn is_truncated(&self, version: &Version) -> bool {
        let mut truncates = self.files.values().flat_map(|it| &it.truncates);
        self.newest[1].may_be_newer_than(version) && truncates.any(|it| version.is_older_than(it))
    }

    pub(super) fn may_be_newer_than(&self, version: &Version) -> bool {
        self.newest[0].may_be_newer_than(version)
    }

    /// The last deletes of these changes' keys, or at least those that are newer than the changes.
    pub(super) async fn find(
        &self,
        view: &View,
        changes: &[(KeyHash, &Version)],
    ) -> Result<HashMap<KeyHash, Version>, Fault> {
        let keys: HashSet<_> = changes.iter().map(|it| it.0).collect();
        let mut found = HashMap::<_, Version>::new();
        let mut note = |rows: &RecordBatch| {
            let versions = rows.column(1).as_binary::<i32>();
            for (row, key) in rows.column(0).as_binary::<i32>().iter().flatten().enumerate() {
                let key = key.try_into().ok().map(KeyHash).filter(|it| keys.contains(it));
                let Some((key, new)) =
                    key.and_then(|it| Some((it, Version::read(versions.value(row))?)))
                else {
                    continue;
                };
                let held = found.entry(key).or_insert(new);
                *held = if new.is_older_than(held) {
                    held.replacing(&new)
                } else {
                    new.replacing(held)
                };
            }
        };
        for (name, summary) in &self.files {
            if changes.iter().any(|it| summary.newest.may_be_newer_than(it.1)) {
                read(view, name, &mut note).await?;
            }
        }
        Ok(found)
    }

    /// Merges small files. Another lane's may be of a batch that it has not committed.
    pub(super) async fn compact(&mut self, view: &View, names: &FileNames) -> Result<(), Fault> {
        if !self.is_current {
            return Ok(());
        }
        let is_own = |name: &str| {
            FileNames::parse(name).is_some_and(|it| [MERGED, &names.stream].contains(&&*it.stream))
        };
        let files = self.files.iter().filter(|it| is_own(it.0)).map(|(name, it)| DataFile {
            name: name.clone(),
            size_bytes: it.size_bytes,
            ..DataFile::default()
        });
        for group in groups_to_merge(files.collect(), false) {
            self.is_current = false;
            let mut merged = NewKeys::new();
            for file in &group {
                let mut reader = open(view, &file.name).await?;
                while let Some(rows) = reader.next_chunk().await? {
                    merged.write(&rows)?;
                }
            }
            merged.store(view, &FileNames { stream: MERGED.to_owned(), ..names.clone() }).await?;
            for file in &group {
                view.folder.remove(&file.name).await?;
            }
        }
        Ok(())
    }
}
