//! Each lane's commit record, `_forebay/SPOOL-LANE/head`.
//!
//! - A batch is committed at the instant when the head names it, unless it has
//!   [offsets]. Its files are then complete
//!   under their staged names, and whoever reads the head can finish moving them.
//! - The head only changes by compare-and-swap, and a new writer rewrites it first, so an older
//!   writer, or a request of its that is still on the way, can commit nothing.
//! - A log that is behind its lane may be in the middle of a restore, so it gets no new head
//!   until the lane goes on.
//! - Staged names hold their writer's random id, and no writer reuses one.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use forebay_core::{Fault, FaultKind, LaneId, Mark, SpoolId};

use super::commit::{
    HIDDEN, HeadRecord, MAX_SWAPS, STAGED_SUFFIX, crowded, has_changed, home_of, newest_among,
    restored_to,
};
use super::{FORMAT_VERSION, offsets};
use crate::folder::{Entry, Folder, Move, Revision};

/// One writer's handle on a lane's head, through which it commits batches.
pub(super) struct Head {
    folder: Arc<dyn Folder>,
    home: String,
    writer: String,
    revision: Option<Revision>,
    /// The newest batch that the log is known to hold.
    mark: Option<Mark>,
    /// That batch's files. Empty if the mark came from a file's name and not from the head.
    files: Vec<Move>,
    staged_count: u64,
}

fn batch_of(mark: Option<Mark>) -> Option<u64> {
    mark.map(|mark| mark.batch)
}

impl Head {
    pub(super) fn new(folder: Arc<dyn Folder>, spool: SpoolId, lane: LaneId) -> Self {
        let home = home_of(spool, lane);
        let writer = format!("{:016x}", fastrand::u64(..));
        Self { folder, home, writer, revision: None, mark: None, files: vec![], staged_count: 0 }
    }

    /// Fences older writers, finishes the last commit, clears what was never committed, and
    /// returns the newest mark. `expected` is the last one that the lane knows of.
    pub(super) async fn take_over(
        &mut self,
        expected: Option<Mark>,
    ) -> Result<Option<Mark>, Fault> {
        // Listed before the fence, so that nothing here can belong to a writer that outlives it.
        let mut leftovers = self.folder.list(&self.home).await?;
        leftovers.retain(|entry| entry.name.ends_with(STAGED_SUFFIX));
        if self.fence(&mut leftovers).await? {
            self.folder.publish(&self.files).await?;
            self.remove(&leftovers).await?;
        }
        let mark = self.mark;
        if let Some(older) = self.restored_to().await? {
            (self.mark, self.files) = (Some(older), Vec::new());
        } else if self.revision.is_none() || batch_of(mark) < batch_of(expected) {
            // A first start, a copy without the hidden folder, or a backup copied over newer files.
            let named = newest_among(self.folder.list("").await?.iter(), |it| self.is_ours(it));
            if batch_of(named) > batch_of(mark) {
                (self.mark, self.files) = (named, Vec::new());
            }
            let is_behind = batch_of(self.mark) < batch_of(expected);
            if !is_behind {
                self.write(self.mark, Vec::new()).await?;
                self.remove(&leftovers).await?;
            }
        }
        Ok(self.mark)
    }

    /// Makes the head this writer's, and takes committed files out of `leftovers`. `false` if the
    /// lane has no head.
    async fn fence(&mut self, leftovers: &mut Vec<Entry>) -> Result<bool, Fault> {
        let folder = self.folder.clone();
        let mut keep = |files: &[Move]| {
            leftovers.retain(|entry| files.iter().all(|file| file.staged != entry.name));
            leftovers.clone()
        };
        for _ in 0..MAX_SWAPS {
            let Some((record, revision)) = HeadRecord::read(&*folder, &self.home).await? else {
                return Ok(false);
            };
            self.revision = Some(revision);
            keep(&record.files);
            if let Err(fault) = self.write(record.mark(), record.files).await {
                if fault.kind == FaultKind::Halt && folder.local_path("").is_some() {
                    // Staged files may fill the disk. If their writer is alive, its commit finds them gone.
                    self.remove(&keep(&offsets::last_files(&*folder).await?)).await?;
                }
                return Err(fault);
            }
            if !offsets::fence(&*folder, &self.writer).await? {
                return Ok(true);
            }
            // An older writer may have committed a batch there, which the head names by now.
            let stored = HeadRecord::read(&*folder, &self.home).await?;
            if stored.is_some_and(|(record, _)| record.mark() == self.mark) {
                return Ok(true);
            }
        }
        Err(crowded(&*folder, &self.home))
    }

    async fn remove(&self, entries: &[Entry]) -> Result<(), Fault> {
        for entry in entries {
            self.folder.remove(&entry.name).await?;
        }
        Ok(())
    }

    fn is_ours(&self, mark: &Mark) -> bool {
        self.home == home_of(mark.spool, mark.lane)
    }

    async fn restored_to(&self) -> Result<Option<Mark>, Fault> {
        restored_to(&*self.folder, &self.files, |mark| self.is_ours(mark)).await
    }

    /// Makes sure that the log is as it was left, and that it has a head.
    pub(super) async fn begin(&mut self) -> Result<(), Fault> {
        if self.revision.is_none() {
            return self.write(self.mark, Vec::new()).await;
        }
        if self.restored_to().await?.is_some() {
            return Err(self.replaced());
        }
        Ok(())
    }

    fn replaced(&self) -> Fault {
        Fault::retry(format!("files of {} were removed or replaced", self.folder.location()))
    }

    /// The lane's own folder. The next writer removes the staged files in it.
    pub(super) fn home(&self) -> &str {
        &self.home
    }

    /// Those of the newest batch.
    pub(super) fn files(&self) -> &[Move] {
        &self.files
    }

    pub(super) fn next_staged_name(&mut self) -> String {
        self.staged_count += 1;
        format!("{}/{}-{}{STAGED_SUFFIX}", self.home, self.writer, self.staged_count)
    }

    /// Fails if the folder was replaced by a copy, which may have the same head but lacks `files`.
    pub(super) async fn require_staged(&self, files: &[Move]) -> Result<(), Fault> {
        if let Some(first) = files.first()
            && !self.folder.exists(&first.staged).await?
        {
            return Err(self.replaced());
        }
        Ok(())
    }

    pub(super) async fn commit(&mut self, mark: Mark, files: Vec<Move>) -> Result<(), Fault> {
        // A rename can replace a local folder at any time, and checking again is cheap there.
        if self.folder.local_path("").is_some() {
            self.require_staged(&files).await?;
        }
        self.write(Some(mark), files).await?;
        self.folder.publish(&self.files).await
    }

    /// Takes up a batch that the [offsets] have committed. Another node may be finishing it too.
    pub(super) async fn follow(&mut self, record: HeadRecord) -> Result<(), Fault> {
        record.finish(&*self.folder).await?;
        let stored = record.stored(&*self.folder).await?.filter(|(head, _)| *head == record);
        self.revision = Some(stored.ok_or_else(|| self.has_changed())?.1);
        (self.mark, self.files) = (record.mark(), record.files);
        Ok(())
    }

    pub(super) fn record(&self, mark: Option<Mark>, files: Vec<Move>) -> HeadRecord {
        let (writer, mark) = (self.writer.clone(), mark.map(|mark| mark.to_string()));
        HeadRecord { version: FORMAT_VERSION, writer, mark, files }
    }

    fn has_changed(&self) -> Fault {
        has_changed(&*self.folder, &self.home)
    }

    async fn write(&mut self, mark: Option<Mark>, files: Vec<Move>) -> Result<(), Fault> {
        let record = self.record(mark, files);
        let name = format!("{}/head", self.home);
        let swapped = self.folder.swap(&name, record.encode(), self.revision.as_ref()).await?;
        self.revision = Some(swapped.ok_or_else(|| self.has_changed())?);
        (self.mark, self.files) = (mark, record.files);
        Ok(())
    }
}

/// How far a lane has written.
pub(super) struct Reached {
    /// The first batch whose files may not all be in place.
    pub(super) unsettled: u64,
    /// The files of the batch before that one, if the head names them.
    pub(super) last_files: Vec<String>,
}

/// For each lane that has a head, the first batch whose files may not all be in place.
pub(super) async fn unsettled_batches(folder: &dyn Folder) -> Result<BTreeMap<String, u64>, Fault> {
    Ok(heads(folder).await?.into_iter().map(|(stream, it)| (stream, it.unsettled)).collect())
}

pub(super) async fn heads(folder: &dyn Folder) -> Result<BTreeMap<String, Reached>, Fault> {
    let mut records = Vec::new();
    for entry in folder.list(HIDDEN).await? {
        if let Some(home) = entry.name.strip_suffix("/head")
            && let Some((record, _)) = HeadRecord::read(folder, home).await?
        {
            records.push((home.trim_start_matches(HIDDEN).trim_matches('/').to_owned(), record));
        }
    }
    // Listed after the heads were read: a staged file that is gone by now has been published.
    let staged: HashSet<_> = folder.list(HIDDEN).await?.into_iter().map(|it| it.name).collect();
    let bounds = records.into_iter().map(|(stream, record)| {
        let settled = !record.files.iter().any(|file| staged.contains(&file.staged));
        let unsettled = record.mark().map_or(0, |mark| mark.batch + u64::from(settled));
        let last_files = record.files.into_iter().filter(|_| settled).map(|it| it.name).collect();
        (stream, Reached { unsettled, last_files })
    });
    Ok(bounds.collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::changelog::FileName;
    use crate::folder::LocalFolder;

    const GOLDEN: &str = concat!(
        r#"{"version":1,"writer":"00000000000000aa","#,
        r#""mark":"00000000000000ab-00000001-000000000007-90-0000000f","#,
        r#""files":[{"staged":"_forebay/x/a-1.staged","name":"k=v/f.parquet"}]}"#
    );

    #[test]
    fn a_head_keeps_its_golden_bytes() {
        let record = HeadRecord::decode(GOLDEN.as_bytes(), "head").unwrap();
        assert_eq!(record.mark().unwrap().batch, 7);
        assert_eq!(record.encode(), GOLDEN);
    }

    #[test]
    fn a_newer_or_damaged_head_is_refused() {
        let refusal = |text: &str| HeadRecord::decode(text.as_bytes(), "head").unwrap_err().message;
        assert!(refusal(r#"{"version":2}"#).contains("newer Forebay"));
        assert!(refusal(&GOLDEN[..40]).contains("damaged"));
        assert!(refusal(&GOLDEN.replace("k=v", "..")).contains("damaged"));
    }

    async fn stage(head: &mut Head, mark: Mark, part: u32) -> Move {
        let time = forebay_core::Timestamp::from_micros(0);
        let name = format!("p={part}/{}", FileName { time, mark, part, encrypted: false });
        let staged = head.next_staged_name();
        let mut upload = head.folder.create(&staged).await.unwrap();
        upload.write(b"rows".to_vec()).await.unwrap();
        upload.finish().await.unwrap();
        Move { staged, name }
    }

    async fn writer(root: &std::path::Path) -> (Head, Option<Mark>) {
        let mut head = Head::new(Arc::new(LocalFolder::new(root)), SpoolId(0), LaneId(0));
        let mark = head.take_over(None).await.unwrap();
        (head, mark)
    }

    #[tokio::test]
    async fn a_commit_that_broke_off_between_two_files_is_finished_by_the_next_writer() {
        let root = tempfile::tempdir().unwrap();
        let mark = Mark { batch: 3, ..Mark::default() };
        let (mut head, _) = writer(root.path()).await;
        let files = vec![stage(&mut head, mark, 0).await, stage(&mut head, mark, 1).await];
        std::fs::write(root.path().join("p=1"), "in the way").unwrap();
        head.commit(mark, files.clone()).await.unwrap_err();
        let bounds = async || unsettled_batches(&*head.folder).await.unwrap().into_values().next();
        assert_eq!(bounds().await, Some(3));

        std::fs::remove_file(root.path().join("p=1")).unwrap();
        assert_eq!(writer(root.path()).await.1, Some(mark));
        assert!(files.iter().all(|file| root.path().join(&file.name).exists()));
        assert_eq!(bounds().await, Some(4));
    }

    #[tokio::test]
    async fn a_replaced_writer_can_commit_nothing_and_its_staged_files_are_cleared() {
        let root = tempfile::tempdir().unwrap();
        let (mut old, _) = writer(root.path()).await;
        let file = stage(&mut old, Mark::default(), 0).await;
        assert_eq!(writer(root.path()).await.1, None);
        assert!(!root.path().join(&file.staged).exists());
        old.commit(Mark::default(), vec![file]).await.unwrap_err();
        assert_eq!(writer(root.path()).await.1, None);
    }

    #[tokio::test]
    async fn a_batch_whose_staged_files_are_gone_is_not_committed() {
        let root = tempfile::tempdir().unwrap();
        let (mut head, _) = writer(root.path()).await;
        let file = stage(&mut head, Mark::default(), 0).await;
        std::fs::remove_file(root.path().join(&file.staged)).unwrap();
        head.commit(Mark::default(), vec![file]).await.unwrap_err();
        assert_eq!(writer(root.path()).await.1, None);
    }

    #[tokio::test]
    async fn a_log_without_its_hidden_folder_still_gives_its_newest_mark() {
        let root = tempfile::tempdir().unwrap();
        let (mut head, _) = writer(root.path()).await;
        let marks = [9, 10].map(|batch| Mark { batch, ..Mark::default() });
        for mark in marks {
            let file = stage(&mut head, mark, 0).await;
            head.commit(mark, vec![file]).await.unwrap();
        }
        std::fs::remove_dir_all(root.path().join(HIDDEN)).unwrap();
        assert_eq!(writer(root.path()).await.1, Some(marks[1]));
    }
}
