//! The record of one committed batch, as a head and the offsets hold it.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use forebay_core::document::newer_version;
use forebay_core::{Fault, LaneId, Mark, SpoolId};
use serde::{Deserialize, Serialize};

use super::foreign::is_foreign;
use super::name::FileName;
use super::{FORMAT_VERSION, newer_format};
use crate::folder::{Entry, Folder, Move, Revision};

pub(super) const MAX_SWAPS: usize = 50;
/// Spark, Hive and pyarrow skip names that start with an underscore.
pub(super) const HIDDEN: &str = "_forebay";
pub(super) const STAGED_SUFFIX: &str = ".staged";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct HeadRecord {
    pub(super) version: u32,
    pub(super) writer: String,
    pub(super) mark: Option<String>,
    pub(super) files: Vec<Move>,
}

impl HeadRecord {
    pub(super) fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("strings and numbers are JSON").into()
    }

    pub(super) fn decode(content: &[u8], place: &str) -> Result<Self, Fault> {
        if let Some(version) = newer_version(content, FORMAT_VERSION) {
            return Err(newer_format(place, version));
        }
        serde_json::from_slice::<Self>(content).ok().filter(Self::is_sound).ok_or_else(|| {
            Fault::halt(format!(
                "{place} is damaged; remove it, and it is made again from the files' names"
            ))
        })
    }

    pub(super) async fn read(
        folder: &dyn Folder,
        home: &str,
    ) -> Result<Option<(Self, Revision)>, Fault> {
        let name = format!("{home}/head");
        let Some((content, revision)) = folder.read(&name).await? else { return Ok(None) };
        Ok(Some((Self::decode(&content, &format!("{}/{name}", folder.location()))?, revision)))
    }

    pub(super) fn mark(&self) -> Option<Mark> {
        self.mark.as_deref().and_then(Mark::parse)
    }

    pub(super) fn is_sound(&self) -> bool {
        let stays_inside = |name: &str| name.split('/').all(|part| !["", ".."].contains(&part));
        self.mark.is_some() == self.mark().is_some()
            && self.files.iter().all(|it| stays_inside(&it.staged) && stays_inside(&it.name))
    }

    /// The head that its lane has now.
    pub(super) async fn stored(
        &self,
        folder: &dyn Folder,
    ) -> Result<Option<(Self, Revision)>, Fault> {
        match self.mark() {
            Some(mark) => Self::read(folder, &home_of(mark.spool, mark.lane)).await,
            None => Ok(None),
        }
    }

    /// For a batch that is committed: has its lane's head name it, and puts its files in place.
    pub(super) async fn finish(&self, folder: &dyn Folder) -> Result<(), Fault> {
        let Some(mark) = self.mark() else { return Ok(()) };
        let name = format!("{}/head", home_of(mark.spool, mark.lane));
        let is_behind = |(head, _): &(Self, _)| head.mark().is_none_or(|it| it.batch < mark.batch);
        for _ in 0..MAX_SWAPS {
            let Some((head, revision)) = self.stored(folder).await?.filter(is_behind) else {
                return folder.publish(&self.files).await;
            };
            let head = Self { writer: head.writer, ..self.clone() };
            if folder.swap(&name, head.encode(), Some(&revision)).await?.is_none() {
                give_way().await;
            }
        }
        Err(crowded(folder, &name))
    }
}

/// Names the lane that wrote `mark`, among all that write to a folder.
pub(super) fn stream_of(spool: SpoolId, lane: LaneId) -> String {
    format!("{spool}-{lane}")
}

pub(super) fn home_of(spool: SpoolId, lane: LaneId) -> String {
    format!("{HIDDEN}/{}", stream_of(spool, lane))
}

/// Waits for a random time, so that two writers do not meet again.
pub(super) async fn give_way() {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..50))).await;
}

pub(super) fn crowded(folder: &dyn Folder, name: &str) -> Fault {
    let location = folder.location();
    Fault::retry(format!("other nodes keep changing {location}/{name}, or one has it locked"))
}

pub(super) fn has_changed(folder: &dyn Folder, home: &str) -> Fault {
    Fault::retry(format!(
        "{}/{home}/head has changed; if that keeps happening, a copy of this data folder is running \
         too, and must be stopped",
        folder.location()
    ))
}

/// If the files were restored from a backup and the hidden folder was not, gives the newest batch
/// left. The sign is that a batch's `files` are gone while others in their folders remain, which
/// retention would not cause, and that there is no foreign file from a compaction.
pub(super) async fn restored_to(
    folder: &dyn Folder,
    files: &[Move],
    counts: impl Fn(&Mark) -> bool,
) -> Result<Option<Mark>, Fault> {
    if files.is_empty() {
        return Ok(None);
    }
    for file in files {
        if folder.exists(&file.name).await? {
            return Ok(None);
        }
    }
    let entries = folder.list("").await?;
    let folders: HashSet<_> = files.iter().map(|file| folder_of(&file.name)).collect();
    let beside = entries.iter().filter(|entry| folders.contains(folder_of(&entry.name)));
    if newest_among(beside, &counts).is_none() || entries.iter().any(is_foreign) {
        return Ok(None);
    }
    Ok(newest_among(entries.iter(), &counts))
}

pub(super) fn newest_among<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    counts: impl Fn(&Mark) -> bool,
) -> Option<Mark> {
    let marks = entries.filter_map(|it| FileName::parse(&it.name)).map(|it| it.mark);
    marks.filter(counts).max_by_key(|mark| mark.batch)
}

fn folder_of(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(folder, _)| folder)
}
