//! The source offsets that a log has, in the record `_forebay/offsets`, which all nodes share.
//!
//! - A batch that has offsets is committed at the instant when this record names it. Its lane's
//!   head follows, and then its files.
//! - That node may never come back. So whoever relies on the record, or replaces it, first finishes
//!   the batch that it names.
//! - A lane's new writer rewrites its head and then this record. An older one looks at the head
//!   between reading the record and swapping it, so it can commit nothing afterwards.

use forebay_core::document::newer_version;
use forebay_core::{Claim, Fault, Mark, Offsets};
use futures::future::OptionFuture;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::commit::{HeadRecord, MAX_SWAPS, crowded, give_way, has_changed, restored_to};
use super::schema::LogSchema;
use super::{FORMAT_VERSION, newer_format};
use crate::folder::{Folder, Move, Revision};

const RECORD: &str = "_forebay/offsets";

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// What the head of the last batch's lane is to become.
    last: HeadRecord,
    offsets: Box<RawValue>,
}

impl Record {
    fn new(last: HeadRecord, offsets: &Offsets) -> Self {
        let offsets = RawValue::from_string(offsets.to_text()).expect("it is JSON");
        Self { version: FORMAT_VERSION, last, offsets }
    }

    async fn read(folder: &dyn Folder) -> Result<Option<(Self, Revision)>, Fault> {
        let Some((content, revision)) = folder.read(RECORD).await? else { return Ok(None) };
        let place = format!("{}/{RECORD}", folder.location());
        if let Some(version) = newer_version(&content, FORMAT_VERSION) {
            return Err(newer_format(&place, version));
        }
        match serde_json::from_slice::<Self>(&content) {
            Ok(record) if record.last.is_sound() => Ok(Some((record, revision))),
            _ => Err(Fault::halt(format!(
                "{place} is damaged; remove it, after which nodes may repeat each other's messages once"
            ))),
        }
    }

    async fn swap(&self, folder: &dyn Folder, expected: Option<&Revision>) -> Result<bool, Fault> {
        let content = serde_json::to_vec(self).expect("strings and numbers are JSON");
        let is_swapped = folder.swap(RECORD, content.into(), expected).await?.is_some();
        if !is_swapped {
            give_way().await;
        }
        Ok(is_swapped)
    }
}

/// The files of the last batch, which may still have their staged names.
pub(super) async fn last_files(folder: &dyn Folder) -> Result<Vec<Move>, Fault> {
    Ok(Record::read(folder).await?.map(|(record, _)| record.last.files).unwrap_or_default())
}

/// Fails each swap that is under way, and finishes the last batch. `false` if there is no record.
pub(super) async fn fence(folder: &dyn Folder, writer: &str) -> Result<bool, Fault> {
    for _ in 0..MAX_SWAPS {
        let Some((mut record, revision)) = Record::read(folder).await? else { return Ok(false) };
        writer.clone_into(&mut record.last.writer);
        if record.swap(folder, Some(&revision)).await? {
            return record.last.finish(folder).await.map(|()| true);
        }
    }
    Err(crowded(folder, RECORD))
}

/// One writer's handle on the record.
pub(super) struct OffsetsRecord {
    log: LogSchema,
    /// The folder of the writer's lane.
    home: String,
    /// The last batch that it has seen finished, and whether the log still had that.
    finished: Option<(Option<Mark>, bool)>,
}

impl OffsetsRecord {
    pub(super) fn new(log: LogSchema, home: &str) -> Self {
        Self { log, home: home.to_owned(), finished: None }
    }

    /// The offsets whose rows the log has.
    pub(super) async fn held(&mut self) -> Result<(Offsets, Option<Revision>), Fault> {
        let folder = &*self.log.folder;
        let Some((Record { last, offsets, .. }, revision)) = Record::read(folder).await? else {
            return Ok(Default::default());
        };
        if self.finished.is_none_or(|(mark, _)| mark != last.mark()) {
            last.finish(folder).await?;
            let names = last.files.iter().map(|file| file.name.as_str());
            self.log.catch_up(names.collect(), None, &self.home).await?;
            let is_held = restored_to(folder, &last.files, |_| true).await?.is_none();
            self.finished = Some((last.mark(), is_held));
        }
        let offsets = match self.finished {
            Some((_, true)) => {
                Offsets::parse(offsets.get(), &format!("{}/{RECORD}", folder.location()))?
            }
            _ => Offsets::default(),
        };
        Ok((offsets, Some(revision)))
    }

    /// Commits a batch, which its writer must then [follow](super::head::Head::follow).
    pub(super) async fn commit(&mut self, batch: &HeadRecord, claim: &Claim) -> Result<(), Fault> {
        let folder = &*self.log.folder.clone();
        for _ in 0..MAX_SWAPS {
            let (held, revision) = self.held().await?;
            let offsets = claim.add_to(&held)?;
            let is_own = batch.stored(folder).await?.is_some_and(|it| it.0.writer == batch.writer);
            let first = batch.files.first().map(|file| folder.exists(&file.staged));
            if !is_own || !OptionFuture::from(first).await.unwrap_or(Ok(true))? {
                return Err(has_changed(folder, &self.home));
            }
            if revision.is_none() {
                // A record that is not there cannot be fenced.
                let none = HeadRecord { mark: None, files: Vec::new(), ..batch.clone() };
                Record::new(none, &held).swap(folder, None).await?;
            } else if Record::new(batch.clone(), &offsets).swap(folder, revision.as_ref()).await? {
                self.finished = Some((batch.mark(), true));
                return Ok(());
            }
        }
        Err(crowded(folder, RECORD))
    }
}
