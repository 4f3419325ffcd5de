//! A change log's schema, in the record `_forebay/schema`.
//!
//! - The record changes only by compare-and-swap, and before any file that needs the change.
//! - While it has `earlier`, files may still have narrower types, and any writer finishes their
//!   rewrite before its own batch.
//! - A rewriter lists the files after the record has changed, and a writer reads the record after it
//!   has published. So one of the two sees a file that was committed meanwhile.
//! - An encrypted log has no record, since names may be secret too. Each lane remembers its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::Fault;
use forebay_core::document::newer_version;
use forebay_core::units::ByteSize;
use forebay_rows::{StoredSchema, TableLimits, TableSchema};
use serde::{Deserialize, Serialize};

use super::commit::{HIDDEN, stream_of};
use super::foreign::is_foreign;
use super::name::FileName;
use super::rewrite::{Rewriter, is_stale};
use super::{ChangeLog, FORMAT_VERSION, PrivateKey, newer_format};
use crate::folder::{Entry, Folder, Revision};
use crate::parquet_file::Footer;
use crate::pgp::Recipients;
use crate::table::{MAX_ATTEMPTS, Survey, Table, too_large_to_rewrite_files, unsettled};

const RECORD: &str = "_forebay/schema";
/// A log with no record gives its schema by this many of its newest files, and by each lane's last.
const SAMPLED_FILES: usize = 64;
const ENCRYPTED: &str = "the log is encrypted; `forebay schema widen CONSUMER --private-key FILE \
                         --yes` rewrites it and replays this message";

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    columns: TableSchema,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    earlier: Option<TableSchema>,
}

#[derive(Clone)]
pub(super) struct LogSchema {
    pub(super) folder: Arc<dyn Folder>,
    pub(super) recipients: Option<Arc<Recipients>>,
    pub(super) max_rewrite: ByteSize,
    pub(super) partition_columns: Vec<String>,
    pub(super) is_xml: bool,
}

/// The schema as one look has found it.
pub(super) struct Found {
    pub(super) schema: TableSchema,
    record: Option<(Record, Revision)>,
    /// Whether a log that has no record has files that disagree.
    pub(super) is_mixed: bool,
}

impl Found {
    pub(super) fn is_being_rewritten(&self) -> bool {
        self.record.as_ref().is_some_and(|(record, _)| record.earlier.is_some())
    }
}

fn is_encrypted(file: &Entry) -> bool {
    file.name.ends_with(".pgp")
}

impl LogSchema {
    async fn record(&self) -> Result<Option<(Record, Revision)>, Fault> {
        let Some((content, revision)) = self.folder.read(RECORD).await? else { return Ok(None) };
        let place = format!("{}/{RECORD}", self.folder.location());
        let record = serde_json::from_slice::<Record>(&content).ok();
        match record.filter(|it| it.version <= FORMAT_VERSION) {
            Some(record) => Ok(Some((record, revision))),
            None => Err(match newer_version(&content, FORMAT_VERSION) {
                Some(version) => newer_format(&place, version),
                None => Fault::halt(format!(
                    "{place} is damaged; remove it, and it is made again from the files"
                )),
            }),
        }
    }

    /// The files that readers take for the table.
    pub(super) async fn files(&self) -> Result<Vec<Entry>, Fault> {
        let mut files = self.folder.list("").await?;
        files.retain(|entry| FileName::parse(&entry.name).is_some() || is_foreign(entry));
        Ok(files)
    }

    /// `has_files` spares an encrypted log a listing.
    pub(super) async fn load(&self, lane: &StoredSchema, has_files: bool) -> Result<Found, Fault> {
        let remembered = lane.table().cloned().unwrap_or_default();
        let mut found = Found { schema: TableSchema::default(), record: None, is_mixed: false };
        if self.recipients.is_none() {
            found.record = self.record().await?;
        }
        if let Some((record, _)) = &found.record {
            found.schema = record.columns.clone();
        } else if self.recipients.is_some() && has_files {
            found.schema = remembered.clone();
        } else {
            self.adopt(&mut found, &remembered).await?;
        }
        found.schema.recall(&remembered);
        found.schema.limits = TableLimits {
            scalars: self.partition_columns.clone(),
            keeps_originals: self.recipients.is_none() && self.max_rewrite.0 > 0,
            ..TableLimits::default()
        };
        Ok(found)
    }

    /// Takes the schema from the files.
    async fn adopt(&self, found: &mut Found, remembered: &TableSchema) -> Result<(), Fault> {
        let (encrypted, mut files): (Vec<_>, Vec<_>) =
            self.files().await?.into_iter().partition(is_encrypted);
        if !encrypted.is_empty() {
            found.schema = remembered.clone();
        }
        files.sort_by_key(|file| (file.modified, file.name.clone()));
        let stream = |file: &Entry| {
            FileName::parse(&file.name).map(|it| stream_of(it.mark.spool, it.mark.lane))
        };
        let last_of_lane: BTreeMap<_, _> =
            files.iter().enumerate().map(|(at, it)| (stream(it), at)).collect();
        let mut footers = Vec::new();
        for (at, file) in files.iter().enumerate() {
            if (at + SAMPLED_FILES >= files.len() || last_of_lane[&stream(file)] == at)
                && let Some(Ok(footer)) = Footer::read(&*self.folder, &file.name).await?
            {
                let mut own = TableSchema::of_file(&footer.schema);
                footer.count_values(&mut own);
                if stream(file).is_none() {
                    own.recall_json(remembered);
                }
                found.schema.join(&own, self.is_xml);
                footers.push(footer.schema);
            }
        }
        found.is_mixed = footers.iter().any(|file| is_stale(file, &found.schema));
        Ok(())
    }

    /// Why a lane must not rewrite these files unaided.
    fn obstacle(&self, files: &[Entry]) -> Option<String> {
        if files.iter().any(is_encrypted) {
            return Some(ENCRYPTED.to_owned());
        }
        too_large_to_rewrite_files(files.iter().map(|file| file.size_bytes), self.max_rewrite)
    }

    /// Counts the files' values into the schema, or says why they cannot be rewritten.
    pub(super) async fn survey(
        &self,
        schema: &mut TableSchema,
        survey: Survey,
    ) -> Result<Option<String>, Fault> {
        let (files, mut counted) = (self.files().await?, schema.bare());
        if let Some(obstacle) = self.obstacle(&files).filter(|_| survey == Survey::Unaided) {
            return Ok(Some(obstacle));
        }
        for file in files.iter().filter(|file| !is_encrypted(file)) {
            let problem = match Footer::read(&*self.folder, &file.name).await? {
                None => continue,
                Some(Ok(footer)) if footer.has_known_types() => {
                    footer.count_values(&mut counted);
                    continue;
                }
                Some(Ok(_)) => "has a type that Forebay does not write",
                Some(Err(_)) => "is damaged",
            };
            let name = &file.name;
            return Ok(Some(format!(
                "{name} {problem}, so the log cannot be rewritten; move that file away"
            )));
        }
        schema.recall(&counted);
        Ok(None)
    }

    /// Puts `needed` in the record, unless that has changed since it was found.
    pub(super) async fn store(
        &self,
        found: &Found,
        needed: &TableSchema,
        rewrites: bool,
    ) -> Result<bool, Fault> {
        let (stored, columns) = (found.record.as_ref(), needed.bare());
        if self.recipients.is_some()
            || (!rewrites && stored.is_some_and(|it| it.0.columns == columns))
        {
            return Ok(true);
        }
        let earlier = rewrites.then(|| found.schema.bare());
        self.swap(&Record { version: FORMAT_VERSION, columns, earlier }, stored.map(|it| &it.1))
            .await
    }

    async fn swap(&self, record: &Record, expected: Option<&Revision>) -> Result<bool, Fault> {
        let content = serde_json::to_vec(record).expect("a schema is plain data");
        Ok(self.folder.swap(RECORD, content.into(), expected).await?.is_some())
    }

    fn rewriter<'a>(&self, home: &'a str, key: Option<PrivateKey>) -> Rewriter<'a> {
        let log = ChangeLog::new(self.folder.clone(), key);
        Rewriter { log, recipients: self.recipients.clone(), home }
    }

    /// Brings every file to the record's types. `home` is a folder for unfinished files.
    pub(super) async fn rewrite(&self, home: &str) -> Result<(), Fault> {
        if self.recipients.is_some() {
            return Ok(());
        }
        let (rewriter, mut known) = (self.rewriter(home, None), TableSchema::default());
        // A slow rewriter may have undone a later one's work, so it goes round until none came.
        for _ in 0..MAX_ATTEMPTS {
            let Some((mut record, revision)) = self.record().await? else { return Ok(()) };
            let was_marked = record.earlier.is_some();
            known = record.earlier.take().unwrap_or(known);
            rewriter.all(self.files().await?, &known, &record.columns).await?;
            let is_done = match was_marked {
                true => self.swap(&record, Some(&revision)).await?,
                false => self.record().await?.is_none_or(|now| now.0.columns == record.columns),
            };
            if is_done {
                return Ok(());
            }
        }
        Err(unsettled(&self.folder.location()))
    }

    /// Rewrites files that were just published, if the log has widened since `written`.
    pub(super) async fn catch_up(
        &self,
        names: Vec<&str>,
        written: Option<&TableSchema>,
        home: &str,
    ) -> Result<(), Fault> {
        if self.recipients.is_some() || names.is_empty() {
            return Ok(());
        }
        let Some((record, _)) = self.record().await? else { return Ok(()) };
        if written == Some(&record.columns) {
            return Ok(());
        }
        let (rewriter, known) = (self.rewriter(home, None), written.unwrap_or(&record.columns));
        for name in names {
            rewriter.one(name, known, &record.columns).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Table for LogSchema {
    async fn schema(&self, lane: &StoredSchema, survey: Survey) -> Result<TableSchema, Fault> {
        let mut schema = self.load(lane, false).await?.schema;
        if survey == Survey::Nothing {
            return Ok(schema);
        }
        match self.survey(&mut schema, survey).await? {
            Some(why) if survey == Survey::Everything => return Err(Fault::halt(why)),
            Some(why) => schema.freeze(&why),
            None => {}
        }
        Ok(schema)
    }

    async fn widen(
        &self,
        lane: &StoredSchema,
        (before, wider): (&TableSchema, &TableSchema),
        key: Option<PrivateKey>,
    ) -> Result<(), Fault> {
        let home = &format!("{HIDDEN}/widen");
        for leftover in self.folder.list(home).await? {
            self.folder.remove(&leftover.name).await?;
        }
        let files = self.files().await?;
        if self.recipients.is_some() {
            return self.rewriter(home, key).all(files, before, wider).await;
        }
        if let Some(file) = files.iter().find(|file| is_encrypted(file)) {
            let why = format!(
                "{} is encrypted, and the target has no `pgp` any more; put that back",
                file.name
            );
            return Err(Fault::halt(why));
        }
        for _ in 0..MAX_ATTEMPTS {
            let found = self.load(lane, true).await?;
            if found.is_being_rewritten() {
                self.rewrite(home).await?;
                continue;
            }
            let mut joined = found.schema.clone();
            joined.take_widenings(before, wider, self.is_xml);
            if files.is_empty() && found.record.is_none() {
                return Ok(());
            }
            if self.store(&found, &joined, true).await? {
                return self.rewrite(home).await;
            }
        }
        Err(unsettled(&self.folder.location()))
    }

    fn is_kept_by_lane(&self) -> bool {
        self.recipients.is_some()
    }
}
