//! Stages one batch of changes, a slice at a time.

use std::collections::BTreeMap;

use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use forebay_core::{Claim, Fault, Mark, Outcome, Rejection, blocking};
use forebay_rows::Rows;
use forebay_rows::keyed::{Op, Version};
use roaring::RoaringBitmap;
use tokio::sync::OwnedMutexGuard;

use super::SharedIndex;
use super::fold::{Fold, Tally};
use super::index::{KeyIndex, versions_in};
use super::output::{NewRow, by_partition, cannot_merge, originals_of, values_of};
use super::slice::{Chunk, Slice};
use crate::lake::columns::Column;
use crate::lake::conform::Naming;
use crate::lake::format::{Change, DataFile, View};
use crate::lake::partition::Partition;
use crate::lake::reader::ColumnReader;
use crate::lake::staged::StagedFiles;
use crate::lake::table::{Epoch, OpenTable, Verdict};

const ROWS_A_WRITE: usize = 8192;

pub(in crate::lake) struct Upserts {
    staged: StagedFiles,
    index: OwnedMutexGuard<KeyIndex>,
    view: View,
    epoch: Epoch,
    /// Those that rows fill.
    columns: Vec<Column>,
    slice: Slice,
    tally: Tally,
}

impl Upserts {
    /// `None` if the table is no longer as `view` has it.
    pub(in crate::lake) async fn begin(
        (table, index): (&OpenTable, &SharedIndex),
        view: View,
        mut staged: StagedFiles,
    ) -> Result<Option<Self>, Fault> {
        let mut index = index.clone().lock_owned().await;
        let (epoch, (now, files)) = (table.epoch(), table.files().await?);
        if (&now.layout, now.mark, table.epoch()) != (&view.layout, view.mark, epoch) {
            return Ok(None);
        }
        index.follow((&view, &staged.names), files, epoch).await?;
        staged.include(view.layout.columns.iter().map(|it| &it.name)).await?;
        let (columns, slice, tally) =
            (view.layout.row_columns().cloned().collect(), Slice::default(), Tally::default());
        Ok(Some(Self { staged, index, view, epoch, columns, slice, tally }))
    }

    pub(in crate::lake) fn reject(&mut self, seqs: &[u64], rejection: &Rejection) {
        self.tally.rejections.extend(seqs.iter().map(|seq| (*seq, rejection.clone())));
    }

    pub(in crate::lake) async fn add(&mut self, rows: &Rows) -> Result<(), Fault> {
        let chunk = blocking(|| Chunk::new(rows, &self.columns))?;
        blocking(|| chunk.check((&self.view.layout, &self.columns), &mut self.tally.rejections));
        let (ops, mut first) = (&chunk.changes.ops, 0);
        for row in (0..ops.len()).filter(|row| ops[*row] == Op::Truncate) {
            self.slice.push(&chunk, first..row);
            self.write_slice().await?;
            self.truncate(&chunk.changes.versions[row]).await?;
            first = row + 1;
        }
        self.slice.push(&chunk, first..ops.len());
        if self.slice.is_full() { self.write_slice().await } else { Ok(()) }
    }

    pub(in crate::lake) async fn finish(
        &mut self,
        outcome: &mut Outcome,
    ) -> Result<&StagedFiles, Fault> {
        self.write_slice().await?;
        self.staged.finish().await?;
        let Tally { applied, stale, rejections } = std::mem::take(&mut self.tally);
        (outcome.rows, outcome.stale) = (applied, stale);
        outcome.rejections.extend(rejections);
        // A batch that is staged again may turn out stale, and the lane then expects its mark.
        outcome.leaves_no_mark = false;
        Ok(&self.staged)
    }

    /// Ends the batch's turn.
    pub(in crate::lake) fn into_staged(self) -> StagedFiles {
        self.staged
    }

    /// `false` if another writer has committed since the batch began.
    pub(in crate::lake) async fn commit(
        &mut self,
        table: &OpenTable,
        mark: Mark,
        claim: Option<&Claim>,
    ) -> Result<bool, Fault> {
        let mut added = self.staged.finished.clone();
        let (removed, deleted) = self.index.draft_deletes(&mut added);
        let change = Change {
            added: &added,
            removed: &removed,
            deleted: &deleted,
            mark: Some(mark),
            claim,
            ..Change::of(&self.view.layout, &self.staged.names)
        };
        let judge = |view: &View, _: &[DataFile]| match view.mark == Some(mark) {
            true => Verdict::Done,
            false if table.epoch() == self.epoch => Verdict::Commit,
            false => Verdict::GiveUp,
        };
        let is_committed = table.commit(&change, judge).await?;
        if is_committed {
            blocking(|| self.index.commit_draft(&added));
        }
        Ok(is_committed)
    }

    async fn write_slice(&mut self) -> Result<(), Fault> {
        let (slice, columns) = (std::mem::take(&mut self.slice), self.columns.clone());
        let mut fold = blocking(|| Fold::new(&slice, &columns, |key| self.index.find(key)));
        self.look_up_versions(&mut fold).await?;
        let deleted_keys = &self.index.deleted_keys;
        blocking(|| fold.run(|it| deleted_keys.is_truncated(it), &mut self.tally));
        let (mut whole, mut by_file, mut deleted) =
            (Vec::new(), BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for state in fold.keys.iter().filter(|it| it.is_changed()) {
            state.found.into_iter().for_each(|place| self.index.delete(state.key, place));
            let Some(change) = state.last_change() else {
                deleted.push((Some(state.key), state.version().expect("a delete has one")));
                continue;
            };
            let row = NewRow { state, change, stored_row: 0 };
            match fold.stored_row_of(change) {
                Some(place) => by_file.entry(place.file).or_default().push((place.row, row)),
                None => whole.push(row),
            }
        }
        self.finish_files(by_file.keys().copied().collect()).await?;
        // A partition's rows should not be cut into small row groups or files.
        let is_partitioned = !self.view.layout.partitioning.fields.is_empty();
        for rows in whole.chunks(if is_partitioned { usize::MAX } else { ROWS_A_WRITE }) {
            self.write(&fold, rows, None).await?;
        }
        for (file, rows) in by_file {
            self.complete(&fold, file, rows).await?;
        }
        self.index.deleted_keys.add((&self.view, &self.staged.names), &deleted).await
    }

    /// Only for the keys whose version can make a difference.
    async fn look_up_versions(&mut self, fold: &mut Fold<'_>) -> Result<(), Fault> {
        let (changes, mut absent) = (&fold.slice.changes, Vec::new());
        let mut by_file = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (number, (change, &key)) in changes.iter().zip(&fold.key_of).enumerate() {
            let Some(place) = fold.keys[key].found else {
                if self.index.deleted_keys.may_be_newer_than(&change.version) {
                    absent.push((change.key, &change.version));
                }
                continue;
            };
            let newest = &self.index.file(place.file).newest;
            let is_moved = changes.get(number + 1).is_some_and(|it| it.op == Op::Move);
            let inherits = change.version.source.is_none()
                && newest.bounds().iter().any(|it| it.source.is_some());
            if is_moved || inherits || newest.may_be_newer_than(&change.version) {
                by_file.entry(place.file).or_default().insert(place.row, key);
            }
        }
        self.finish_files(by_file.keys().copied().collect()).await?;
        for (file, keys) in by_file {
            let (rows, mut keys) = (keys.keys().collect(), keys.into_values());
            let learn = |version| fold.keys[keys.next().expect("it was asked for")].learn(version);
            self.read_versions(file, &rows, learn).await?;
        }
        if !absent.is_empty() {
            let mut deletes = self.index.deleted_keys.find(&self.view, &absent).await?;
            for state in fold.keys.iter_mut().filter(|it| it.found.is_none()) {
                state.learn(deletes.remove(&state.key));
            }
        }
        Ok(())
    }

    /// Makes sure that these can be read.
    async fn finish_files(&mut self, numbers: Vec<u32>) -> Result<(), Fault> {
        match numbers.iter().any(|it| self.staged.is_open(&self.index.file(*it).file.name)) {
            true => self.staged.finish().await,
            false => Ok(()),
        }
    }

    async fn read_versions(
        &mut self,
        file: u32,
        rows: &RoaringBitmap,
        mut on_version: impl FnMut(Option<Version>),
    ) -> Result<(), Fault> {
        let column = self.view.layout.version_column().expect("a keyed table has it");
        let (file, columns) = (&self.index.file(file).file, std::slice::from_ref(column));
        let mut reader = ColumnReader::open(&self.view, file, columns, Some(rows)).await?;
        while let Some(chunk) = reader.next_chunk().await? {
            versions_in(chunk.column(0)).for_each(&mut on_version);
        }
        Ok(())
    }

    /// Writes rows that have values of these rows of a file.
    async fn complete(
        &mut self,
        fold: &Fold<'_>,
        file: u32,
        mut rows: Vec<(u32, NewRow<'_>)>,
    ) -> Result<(), Fault> {
        rows.sort_by_key(|it| it.0);
        let wanted: RoaringBitmap = rows.iter().map(|it| it.0).collect();
        let columns: Vec<_> =
            fold.slice.unchanged.keys().map(|it| self.columns[*it].clone()).collect();
        let file = self.index.file(file).file.clone();
        let mut reader = ColumnReader::open(&self.view, &file, &columns, Some(&wanted)).await?;
        let mut by_stored_row = rows.chunk_by(|a, b| a.0 == b.0);
        while let Some(earlier) = reader.next_chunk().await? {
            let mut own = Vec::new();
            for (stored_row, rows) in (0..earlier.num_rows()).zip(&mut by_stored_row) {
                own.extend(rows.iter().map(|it| NewRow { stored_row, ..it.1 }));
            }
            self.write(fold, &own, Some(&earlier)).await?;
        }
        assert!(by_stored_row.next().is_none(), "the file has the rows that were indexed");
        Ok(())
    }

    async fn write(
        &mut self,
        fold: &Fold<'_>,
        rows: &[NewRow<'_>],
        earlier: Option<&RecordBatch>,
    ) -> Result<(), Fault> {
        let (values, layout) =
            (blocking(|| values_of(fold, rows, earlier))?, self.view.layout.clone());
        if layout.partitioning.fields.is_empty() {
            let partition = Partition { spec_id: layout.partitioning.spec_id, values: Vec::new() };
            return self.write_to(&partition, fold, (rows, &values)).await;
        }
        for (partition, own) in blocking(|| by_partition(&layout.partitioning, &values))? {
            let rows: Vec<_> = own.iter().map(|it| rows[*it as usize]).collect();
            let values =
                take_record_batch(&values, &UInt32Array::from(own)).map_err(cannot_merge)?;
            self.write_to(&partition, fold, (&rows, &values)).await?;
        }
        self.staged.end_row_groups().await
    }

    async fn write_to(
        &mut self,
        partition: &Partition,
        fold: &Fold<'_>,
        (rows, values): (&[NewRow<'_>], &RecordBatch),
    ) -> Result<(), Fault> {
        let originals = originals_of(fold, rows);
        let name = self.staged.write(partition, (values, Naming::Rows), originals.as_ref()).await?;
        self.index
            .append((name, partition), rows.iter().map(|it| (it.state.key, it.state.version())));
        Ok(())
    }

    async fn truncate(&mut self, version: &Version) -> Result<(), Fault> {
        if self.index.deleted_keys.is_truncated(version) {
            self.tally.stale += 1;
            return Ok(());
        }
        for file in self.index.file_numbers() {
            let mut rows = self.index.file(file).live_rows();
            if !rows.is_empty() && self.index.file(file).newest.may_be_newer_than(version) {
                self.finish_files(vec![file]).await?;
                let live = rows.clone();
                let mut numbers = live.iter();
                let spare_newer = |held: Option<Version>| {
                    let row = numbers.next().expect("it was asked for");
                    if held.is_some_and(|it| version.is_older_than(&it)) {
                        rows.remove(row);
                    }
                };
                self.read_versions(file, &live, spare_newer).await?;
            }
            self.index.delete_rows(file, rows);
        }
        self.tally.applied += 1;
        self.index.deleted_keys.add((&self.view, &self.staged.names), &[(None, version)]).await
    }
}
