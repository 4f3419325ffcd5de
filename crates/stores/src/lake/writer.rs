//! Writes a lane's batches to a table.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_schema::Schema;
use async_trait::async_trait;
use forebay_core::{Batch, Fault, Mark, Offsets, Outcome, Pending, Rejection, Writer};
use forebay_rows::types::{Field, Type};
use forebay_rows::{Rows, Step, StoredSchema, TableSchema};

use super::columns::Column;
use super::evolution::{Evolution, extend};
use super::format::{Change, DataFile, View};
use super::keyed::{KeyCheck, Upserts, check_key};
use super::staged::StagedFiles;
use super::table::{Verdict, give_way};
use super::upkeep::Upkeep;
use crate::table::{MAX_ATTEMPTS, Survey, note_file_count, unsettled};

/// How often a keyed batch is staged again because another writer has committed first.
const MAX_RESTAGINGS: u32 = 10;

pub(super) struct LakeWriter {
    evolution: Arc<Evolution>,
    upkeep: Arc<Upkeep>,
    /// The mark that the table should have.
    held: Option<Mark>,
    prepared: Option<Prepared>,
}

struct Prepared {
    batch: Batch,
    staging: Staging,
    /// The messages that the lane has been told are dead letters.
    rejected: BTreeSet<u64>,
}

impl Prepared {
    fn new(batch: &Batch, staging: Staging) -> Self {
        Self { batch: batch.clone(), staging, rejected: BTreeSet::new() }
    }
}

enum Staging {
    Appends(Box<StagedFiles>),
    Upserts(Box<Upserts>),
}

/// How one reading of a batch has ended.
enum Attempt {
    Done(Outcome),
    /// It would widen a column whose values have not been looked at.
    NeedsSurvey,
    /// The table is no longer what the reading began with.
    Changed,
}

#[async_trait]
impl Writer for LakeWriter {
    async fn recover(&mut self, _pending: Option<&Pending>) -> Result<Option<Mark>, Fault> {
        self.held = self.upkeep.table.view().await?.and_then(|it| it.mark);
        Ok(self.held)
    }

    async fn prepare(&mut self, batch: &Batch) -> Result<Outcome, Fault> {
        let (lane, mut survey) = (StoredSchema::read(batch.state())?, Survey::Nothing);
        for _ in 0..MAX_ATTEMPTS {
            let view = self.upkeep.table.view().await?;
            if view.as_ref().and_then(|it| it.mark) != self.held {
                return Err(self.has_changed());
            }
            let schema =
                self.evolution.schema(&self.upkeep.table, view.as_ref(), &lane, survey).await?;
            let held = view.as_ref().filter(|_| batch.has_offsets()).map(View::offsets);
            let batch = &batch.without(&held.unwrap_or_else(|| Ok(Offsets::default()))?).await?;
            let attempt = self.stage(batch, view, schema, survey).await;
            match (&attempt, &mut self.prepared) {
                (Ok(Attempt::Done(outcome)), Some(prepared)) if !outcome.leaves_no_mark => {
                    prepared.rejected = rejected_in(outcome);
                }
                _ => self.discard().await,
            }
            match attempt? {
                Attempt::Done(outcome) => return Ok(outcome),
                Attempt::NeedsSurvey => survey = Survey::Unaided,
                Attempt::Changed => {}
            }
        }
        Err(unsettled(&self.evolution.wanted.label))
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        for conflicts in 0..MAX_RESTAGINGS {
            let Some(Prepared { batch, staging, rejected }) = self.prepared.take() else {
                return Ok(());
            };
            let claim = batch.claim();
            let lost = match staging {
                Staging::Appends(staged) => return self.append(*staged, &batch).await,
                Staging::Upserts(mut upserts) => {
                    match upserts.commit(&self.upkeep.table, batch.mark(), claim.as_ref()).await {
                        Ok(true) => {
                            self.note_commit(batch.mark());
                            return Ok(());
                        }
                        Err(fault) if !fault.is_overtaken => return Err(fault),
                        _ => upserts.into_staged(),
                    }
                }
            };
            // No attempt at its commit can land after the other writer's.
            lost.discard().await;
            give_way(conflicts + 3).await;
            let outcome = self.prepare(&batch).await?;
            // The lane has stored what came of the messages that the table lacked at first.
            if let Some((claim, view)) = claim.zip(self.upkeep.table.view().await?)
                && let Err(fault) = claim.add_to(&view.offsets()?)
            {
                self.discard().await;
                return Err(fault);
            }
            if outcome.leaves_no_mark || rejected_in(&outcome) != rejected {
                break;
            }
        }
        self.discard().await;
        Err(Fault::retry(format!(
            "another program keeps changing {} while a batch with `key` is written, so the batch \
             is tried again; a keyed table is quickest with one writer",
            self.evolution.wanted.label
        )))
    }
}

fn rejected_in(outcome: &Outcome) -> BTreeSet<u64> {
    outcome.rejections.iter().map(|it| it.0).collect()
}

/// Such a batch is committed even if it has no row, so that no other node keeps the same letters.
fn owns_dead_letters(batch: &Batch, outcome: &Outcome) -> bool {
    !(outcome.rejections.is_empty() && batch.early_rejections().is_empty())
        && batch.claim().is_some()
}

impl LakeWriter {
    pub(super) fn new(evolution: Arc<Evolution>, upkeep: Arc<Upkeep>) -> Self {
        Self { evolution, upkeep, held: None, prepared: None }
    }

    async fn append(&mut self, staged: StagedFiles, batch: &Batch) -> Result<(), Fault> {
        let (mark, claim) = (batch.mark(), batch.claim());
        let change = Change {
            added: &staged.finished,
            mark: Some(mark),
            claim: claim.as_ref(),
            ..Change::of(&staged.layout, &staged.names)
        };
        let judge = |view: &View, _: &[DataFile]| match view.mark {
            found if found == Some(mark) => Verdict::Done,
            found if found == self.held => Verdict::Commit,
            _ => Verdict::GiveUp,
        };
        match self.upkeep.table.commit(&change, judge).await {
            Ok(true) => {}
            Ok(false) => return Err(self.has_changed()),
            Err(fault) if fault.is_overtaken => {
                staged.discard().await;
                return Err(fault);
            }
            Err(fault) => return Err(fault),
        }
        self.note_commit(mark);
        Ok(())
    }

    fn new_files(&self, batch: &Batch, view: &View) -> StagedFiles {
        let names = self.upkeep.table.names(&view.layout, batch.mark().batch);
        StagedFiles::new(view.layout.clone(), view.folder.clone(), names)
    }

    fn note_commit(&mut self, mark: Mark) {
        self.held = Some(mark);
        self.upkeep.count_commit();
    }

    async fn discard(&mut self) {
        match self.prepared.take().map(|it| it.staging) {
            Some(Staging::Appends(staged)) => staged.discard().await,
            Some(Staging::Upserts(upserts)) => upserts.into_staged().discard().await,
            None => {}
        }
    }

    /// The lane's next writer finds out what has become of the table.
    fn has_changed(&self) -> Fault {
        Fault::retry(format!(
            "{} was changed while a batch was written",
            self.evolution.wanted.label
        ))
    }

    async fn stage(
        &mut self,
        batch: &Batch,
        mut view: Option<View>,
        found: TableSchema,
        survey: Survey,
    ) -> Result<Attempt, Fault> {
        let (evolution, table) = (self.evolution.clone(), &*self.upkeep.table.clone());
        let pipeline = evolution.wanted.spec.pipeline(batch).for_table(found.clone());
        let mut pipeline = pipeline.first_in_table(self.held.is_none());
        let mut known = found.clone();
        // While no table can be made, the reason, and the messages that have had rows.
        let mut unplaced: Option<(Rejection, Vec<u64>)> = None;
        let mut outcome = loop {
            let rows = match pipeline.next().await? {
                Step::Start(rows) => rows,
                Step::Rows(rows) => {
                    if let Some((_, seqs)) = &mut unplaced {
                        seqs.extend(rows.seqs.chunk_by(u64::eq).map(|it| it[0]));
                    } else if !self
                        .add(batch, view.as_ref().expect("a start has one"), rows)
                        .await?
                    {
                        return Ok(Attempt::Changed);
                    }
                    continue;
                }
                Step::Done(outcome) => break outcome,
            };
            self.discard().await;
            let (needed, fields) = (pipeline.table(), fields_of(&rows));
            let Some(base) = view.take() else {
                if let Some(column) = evolution.wanted.unknown_partition(&fields) {
                    unplaced = Some((no_table_yet(column), Vec::new()));
                    continue;
                }
                table.format.create(&evolution.wanted.first_layout(needed, &fields)?).await?;
                return Ok(Attempt::Changed);
            };
            if survey == Survey::Nothing && !found.widenings(needed).is_empty() {
                return Ok(Attempt::NeedsSurvey);
            }
            view = evolution.bring(table, base, (&known, needed), &fields).await?;
            if view.is_none() {
                return Ok(Attempt::Changed);
            }
            known = needed.clone();
        };
        outcome.leaves_no_mark = true;
        if let Some((rejection, seqs)) = unplaced {
            outcome.rejections.extend(seqs.into_iter().map(|seq| (seq, rejection.clone())));
            outcome.rows = 0;
        }
        let Some(view) = view else { return Ok(Attempt::Done(outcome)) };
        let Some(prepared) = &mut self.prepared else {
            if owns_dead_letters(batch, &outcome) {
                let staging = Staging::Appends(Box::new(self.new_files(batch, &view)));
                (self.prepared, outcome.leaves_no_mark) =
                    (Some(Prepared::new(batch, staging)), false);
            }
            return Ok(Attempt::Done(outcome));
        };
        let staged = prepared.staging.finish(&mut outcome).await?;
        outcome.leaves_no_mark = outcome.leaves_no_mark && !owns_dead_letters(batch, &outcome);
        note_file_count(staged.finished.len(), batch.notices());
        batch.notices().set("partition_column", only_nulls(staged));
        Ok(match evolution.bring(table, view, (&known, pipeline.table()), &[]).await? {
            Some(_) => Attempt::Done(outcome),
            None => Attempt::Changed,
        })
    }

    /// `false` if the batch must be read again, for a table that is no longer as `view` has it.
    async fn add(&mut self, batch: &Batch, view: &View, rows: Rows) -> Result<bool, Fault> {
        let (wanted, table) = (&self.evolution.wanted, &*self.upkeep.table);
        let mut refusal = None;
        if let Some((key, changes)) = wanted.spec.key().zip(rows.changes.as_ref()) {
            match check_key(&wanted.label, &view.layout, (key, &changes.key))? {
                KeyCheck::Fits => {}
                KeyCheck::Needs(layout) => {
                    return extend(table, view, &layout).await.map(|_| false);
                }
                KeyCheck::Refuses(rejection) => refusal = Some(rejection),
            }
        }
        if self.prepared.is_none() {
            let staged = self.new_files(batch, view);
            let staging = match &self.upkeep.index {
                Some(index) => match Upserts::begin((table, index), view.clone(), staged).await? {
                    Some(upserts) => Staging::Upserts(Box::new(upserts)),
                    None => return Ok(false),
                },
                None => Staging::Appends(Box::new(staged)),
            };
            self.prepared = Some(Prepared::new(batch, staging));
        }
        match (&mut self.prepared.as_mut().expect("it has been begun").staging, refusal) {
            (Staging::Appends(staged), _) => staged.add(rows).await?,
            (Staging::Upserts(upserts), None) => upserts.add(&rows).await?,
            (Staging::Upserts(upserts), Some(rejection)) => upserts.reject(&rows.seqs, &rejection),
        }
        Ok(true)
    }
}

impl Staging {
    async fn finish(&mut self, outcome: &mut Outcome) -> Result<&StagedFiles, Fault> {
        match self {
            Self::Appends(staged) => {
                staged.finish().await?;
                outcome.rows = staged.finished.iter().map(|it| it.file.rows).sum();
                outcome.rejections.extend(std::mem::take(&mut staged.rejections));
                outcome.leaves_no_mark = outcome.rows == 0;
                Ok(staged)
            }
            Self::Upserts(upserts) => upserts.finish(outcome).await,
        }
    }
}

/// A guess at the column's type would hold for ever, and so would a misspelt name.
fn no_table_yet(column: &str) -> Rejection {
    Rejection::new(format!(
        "the table is to be partitioned by `{column}`, and cannot be made until a row has that; check \
         `partition_by` or declare a `schema`, and replay this message"
    ))
}

fn fields_of(rows: &Schema) -> Vec<Field> {
    let field = |it: &arrow_schema::FieldRef| Some(Field::new(it.name(), Type::from_arrow(it)?));
    rows.fields().iter().filter_map(field).collect()
}

/// A misspelt `partition_by` shows in no other way.
fn only_nulls(staged: &StagedFiles) -> Option<String> {
    let is_null =
        |place: usize| staged.finished.iter().all(|it| it.file.partition.values[place].is_none());
    let mut fields = staged.layout.partitioning.fields.iter().enumerate();
    let (_, field) = fields
        .find(|(place, it)| it.transform != iceberg::spec::Transform::Void && is_null(*place))?;
    let name = &Column::at(&staged.layout.columns, &field.source)?.name;
    (!staged.finished.is_empty()).then(|| {
        format!("the table is partitioned by `{name}`, and no row of the last batch had it")
    })
}
