//! Writes a lane's batches to a table.

use std::sync::Arc;

use arrow_schema::Schema;
use async_trait::async_trait;
use forebay_core::{Batch, Fault, Mark, Outcome, Pending, Rejection, Writer};
use forebay_rows::types::{Field, Type};
use forebay_rows::{Step, StoredSchema, TableSchema};

use super::columns::Column;
use super::evolution::Evolution;
use super::format::{Change, DataFile, View};
use super::staged::StagedFiles;
use super::table::Verdict;
use super::upkeep::Upkeep;
use crate::table::{MAX_ATTEMPTS, Survey, note_file_count, unsettled};

pub(super) struct LakeWriter {
    evolution: Arc<Evolution>,
    upkeep: Arc<Upkeep>,
    /// The mark that the table should have.
    held: Option<Mark>,
    prepared: Option<(Mark, StagedFiles)>,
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
            let attempt = self.stage(batch, view, schema, survey).await;
            let is_kept = matches!(&attempt, Ok(Attempt::Done(outcome)) if !outcome.leaves_no_mark);
            if let Some((_, staged)) = self.prepared.take_if(|_| !is_kept) {
                staged.discard().await;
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
        let Some((mark, staged)) = self.prepared.take() else { return Ok(()) };
        let (base, added, names) = (&*staged.layout, &staged.finished[..], &staged.names);
        let change =
            Change { base, new_layout: None, added, removed: &[], mark: Some(mark), names };
        let judge = |view: &View, _: &[DataFile]| match view.mark {
            found if found == Some(mark) => Verdict::Done,
            found if found == self.held => Verdict::Commit,
            _ => Verdict::GiveUp,
        };
        if !self.upkeep.table.commit(&change, judge).await? {
            return Err(self.has_changed());
        }
        self.held = Some(mark);
        self.upkeep.count_commit();
        Ok(())
    }
}

impl LakeWriter {
    pub(super) fn new(evolution: Arc<Evolution>, upkeep: Arc<Upkeep>) -> Self {
        Self { evolution, upkeep, held: None, prepared: None }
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
        let (evolution, table) = (&self.evolution, &*self.upkeep.table);
        let mut pipeline = evolution.wanted.spec.pipeline(batch).for_table(found.clone());
        let mut known = found.clone();
        // While no table can be made, the reason, and the messages that have had rows.
        let mut unplaced: Option<(Rejection, Vec<u64>)> = None;
        let mut outcome = loop {
            let rows = match pipeline.next().await? {
                Step::Start(rows) => rows,
                Step::Rows(rows) => {
                    match &mut unplaced {
                        Some((_, seqs)) => seqs.extend(rows.seqs.chunk_by(u64::eq).map(|it| it[0])),
                        None => {
                            self.prepared.as_mut().expect("rows follow a start").1.add(rows).await?
                        }
                    }
                    continue;
                }
                Step::Done(outcome) => break outcome,
            };
            if let Some((_, staged)) = self.prepared.take() {
                staged.discard().await;
            }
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
            let Some(View { layout, folder, .. }) = view.clone() else {
                return Ok(Attempt::Changed);
            };
            let names = table.names(&layout, batch.mark().batch);
            (known, self.prepared) =
                (needed.clone(), Some((batch.mark(), StagedFiles::new(layout, folder, names))));
        };
        outcome.leaves_no_mark = true;
        if let Some((rejection, seqs)) = unplaced {
            outcome.rejections.extend(seqs.into_iter().map(|seq| (seq, rejection.clone())));
            outcome.rows = 0;
        }
        let Some(((_, staged), view)) = self.prepared.as_mut().zip(view) else {
            return Ok(Attempt::Done(outcome));
        };
        staged.finish().await?;
        let has_rows = outcome.rows > 0;
        if has_rows
            && evolution.bring(table, view, (&known, pipeline.table()), &[]).await?.is_none()
        {
            return Ok(Attempt::Changed);
        }
        note_file_count(staged.finished.len(), batch.notices());
        batch.notices().set("partition_column", only_nulls(staged));
        outcome.rows = staged.finished.iter().map(|it| it.file.rows).sum();
        outcome.rejections.extend(std::mem::take(&mut staged.rejections));
        outcome.leaves_no_mark = outcome.rows == 0;
        Ok(Attempt::Done(outcome))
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
