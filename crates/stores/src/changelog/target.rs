//! Writes a lane's batches to a change log.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::access::Access;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::units::ByteSize;
use forebay_core::{
    Batch, Claim, Fault, Guarantee, LaneContext, Made, Mark, Notices, Outcome, Pending, Target,
    TargetTraits, Writer,
};
use forebay_rows::{RowSpec, Step, StoredSchema, TableSchema};
use schemars::JsonSchema;
use serde::Deserialize;

use super::commit::{HeadRecord, give_way};
use super::head::Head;
use super::offsets::OffsetsRecord;
use super::partition::Partitioning;
use super::rewrite::lags;
use super::schema::{Found, LogSchema};
use super::staged::{Layout, StagedBatch};
use crate::folder::{Folder, Move};
use crate::pgp::Recipients;
use crate::table::{
    BATCH_FOR_FILES, MAX_ATTEMPTS, MAX_REWRITE, Survey, Table, note_file_count, unsettled,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TargetOptions {
    /// Columns, `day(COLUMN)` or `hour(COLUMN)` that name folders.
    #[serde(default)]
    #[schemars(transform = Access::Plain)]
    partition_by: Vec<String>,
    /// The largest log that is rewritten unaided to widen a column. Default: `1GiB`.
    #[schemars(transform = Access::Plain)]
    max_rewrite: Option<ByteSize>,
    /// Encrypts each file.
    #[schemars(transform = Access::Table)]
    pgp: Option<PgpOptions>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct PgpOptions {
    /// The files of the public keys.
    #[schemars(transform = Access::Path)]
    recipients: Vec<PathBuf>,
    /// Allows folder names that show partition values.
    #[serde(default)]
    #[schemars(transform = Access::Plain)]
    clear_partitions: bool,
}

/// The target `changelog:PATH`, or a folder of a `store` connection.
pub(crate) fn target(
    folder: Arc<dyn Folder>,
    options: &Settings,
    spec: RowSpec,
) -> Made<dyn Target> {
    Ok(Arc::new(log_target(folder, options, spec)?))
}

pub(crate) fn table(folder: Arc<dyn Folder>, options: &Settings, spec: RowSpec) -> Made<dyn Table> {
    Ok(Arc::new(log_target(folder, options, spec)?.schema))
}

fn log_target(
    folder: Arc<dyn Folder>,
    options: &Settings,
    spec: RowSpec,
) -> Result<LogTarget, SettingError> {
    let TargetOptions { partition_by, max_rewrite, pgp } = options.parse()?;
    let partitioning =
        Partitioning::parse(&partition_by, &spec).map_err(|it| it.at("partition_by"))?;
    if !partitioning.is_empty() && pgp.as_ref().is_some_and(|pgp| !pgp.clear_partitions) {
        return Err(SettingError::new("folder names would show these values unencrypted")
            .help("remove `partition_by`, or accept that with `clear_partitions = true` in `pgp`")
            .at("partition_by"));
    }
    let recipients = pgp.map(|pgp| {
        let paths: Vec<_> = pgp.recipients.iter().map(|path| options.resolve(path)).collect();
        Recipients::read(&paths).map(Arc::new).map_err(|error| error.at("recipients").at("pgp"))
    });
    let recipients = recipients.transpose()?;
    let schema = LogSchema {
        folder: folder.clone(),
        recipients: recipients.clone(),
        max_rewrite: max_rewrite.unwrap_or(MAX_REWRITE),
        is_xml: spec.is_xml(),
        partition_columns: partitioning.columns().map(String::from).collect(),
    };
    Ok(LogTarget {
        spec,
        schema,
        layout: Layout { folder, partitioning: Arc::new(partitioning), recipients },
    })
}

#[derive(Clone)]
struct LogTarget {
    spec: RowSpec,
    schema: LogSchema,
    layout: Layout,
}

#[async_trait]
impl Target for LogTarget {
    fn traits(&self) -> TargetTraits {
        TargetTraits { guarantee: Guarantee::ExactlyOnce, default_batch: BATCH_FOR_FILES }
    }

    fn keeps_marks(&self) -> bool {
        true
    }

    fn keeps_offsets(&self) -> bool {
        true
    }

    async fn open(&self, lane: LaneContext) -> Result<Box<dyn Writer>, Fault> {
        let (mut target, last_mark) = (self.clone(), lane.last_mark);
        let folder = self.layout.folder.clone().reporting_to(&lane.notices);
        (target.layout.folder, target.schema.folder) = (folder.clone(), folder.clone());
        let head = Head::new(folder, lane.spool, lane.lane);
        let offsets = OffsetsRecord::new(target.schema.clone(), head.home());
        let (frozen, has_files, prepared) = Default::default();
        Ok(Box::new(LogWriter { target, head, offsets, last_mark, frozen, has_files, prepared }))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.layout.folder.test_writing().await
    }
}

struct LogWriter {
    target: LogTarget,
    head: Head,
    offsets: OffsetsRecord,
    last_mark: Option<Mark>,
    /// Why the log cannot be rewritten, once that has been found.
    frozen: Option<String>,
    /// Whether this writer has committed any.
    has_files: bool,
    prepared: Option<Prepared>,
}

struct Prepared {
    mark: Mark,
    files: Vec<Move>,
    /// What the files were written under.
    schema: TableSchema,
    claim: Option<Claim>,
}

#[async_trait]
impl Writer for LogWriter {
    /// The head lists its commit's files, so this needs no intent, and no part of the config.
    async fn recover(&mut self, _pending: Option<&Pending>) -> Result<Option<Mark>, Fault> {
        let mark = self.head.take_over(self.last_mark).await?;
        self.catch_up(None).await?;
        Ok(mark)
    }

    async fn prepare(&mut self, batch: &Batch) -> Result<Outcome, Fault> {
        self.head.begin().await?;
        let batch = &match batch.has_offsets() {
            true => batch.without(&self.offsets.held().await?.0).await?,
            false => batch.clone(),
        };
        let (lane, mut is_surveyed) = (StoredSchema::read(batch.state())?, false);
        for _ in 0..MAX_ATTEMPTS {
            let found = self.look(&lane, is_surveyed).await?;
            let Some((outcome, prepared)) = self.stage(batch, &found.schema, is_surveyed).await?
            else {
                is_surveyed = true;
                continue;
            };
            if prepared.files.is_empty()
                || self.store(&found, &prepared.schema, batch.notices()).await?
            {
                self.head.require_staged(&prepared.files).await?;
                self.prepared = Some(prepared);
                return Ok(outcome);
            }
            for file in prepared.files {
                self.target.layout.folder.remove(&file.staged).await?;
            }
            give_way().await;
        }
        Err(unsettled(&self.target.layout.folder.location()))
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        let Some(Prepared { mark, files, schema, claim }) = self.prepared.take() else {
            return Ok(());
        };
        self.has_files |= !files.is_empty();
        match claim {
            Some(claim) => self.commit_claim(self.head.record(Some(mark), files), &claim).await?,
            None => self.head.commit(mark, files).await?,
        }
        self.catch_up(Some(&schema)).await
    }
}

impl LogWriter {
    async fn commit_claim(&mut self, batch: HeadRecord, claim: &Claim) -> Result<(), Fault> {
        self.offsets.commit(&batch, claim).await?;
        self.head.follow(batch).await
    }

    async fn catch_up(&self, written: Option<&TableSchema>) -> Result<(), Fault> {
        let names = self.head.files().iter().map(|file| file.name.as_str());
        self.target.schema.catch_up(names.collect(), written, self.head.home()).await
    }

    /// The log's schema, once no rewrite is under way.
    async fn look(&mut self, lane: &StoredSchema, surveys: bool) -> Result<Found, Fault> {
        let LogTarget { schema: log, spec, .. } = &self.target;
        let mut found = log.load(lane, self.has_files).await?;
        while found.is_being_rewritten() {
            log.rewrite(self.head.home()).await?;
            found = log.load(lane, self.has_files).await?;
        }
        if spec.check_against(&found.schema).is_err() && log.files().await?.is_empty() {
            found.schema.clear();
        }
        if surveys && self.frozen.is_none() {
            self.frozen = log.survey(&mut found.schema, Survey::Unaided).await?;
        }
        self.frozen.iter().for_each(|why| found.schema.freeze(why));
        Ok(found)
    }

    /// Writes the batch's files. `None` if they would widen a column that was not surveyed.
    async fn stage(
        &mut self,
        batch: &Batch,
        schema: &TableSchema,
        is_surveyed: bool,
    ) -> Result<Option<(Outcome, Prepared)>, Fault> {
        let mut pipeline = self.target.spec.pipeline(batch).for_table(schema.clone()).with_origin();
        let mut staged = StagedBatch::new(&self.target.layout, &mut self.head, batch);
        let filled = async {
            loop {
                match pipeline.next().await? {
                    Step::Start(_) => {
                        staged.discard().await?;
                        if !is_surveyed && !schema.widenings(pipeline.table()).is_empty() {
                            return Ok(None);
                        }
                    }
                    Step::Rows(rows) => staged.add(rows).await?,
                    Step::Done(outcome) => return Ok(Some((outcome, staged.finish().await?))),
                }
            }
        };
        let filled: Result<_, Fault> = filled.await;
        if filled.as_ref().is_err_and(|fault| fault.is_too_large) {
            staged.discard().await?;
        }
        let Some((mut outcome, files)) = filled? else { return Ok(None) };
        note_file_count(files.len(), batch.notices());
        outcome.rows = staged.row_count;
        outcome.rejections.extend(staged.rejections);
        let (schema, claim) = (pipeline.table().bare(), batch.claim());
        Ok(Some((outcome, Prepared { mark: batch.mark(), files, schema, claim })))
    }

    /// Makes the log fit for files of `needed`, unless its schema has changed since it was found.
    async fn store(
        &mut self,
        found: &Found,
        needed: &TableSchema,
        notices: &Notices,
    ) -> Result<bool, Fault> {
        let log = &self.target.schema;
        let mut rewrites = !found.schema.widenings(needed).is_empty();
        let gains_struct = || {
            let columns =
                found.schema.columns().iter().filter_map(|it| Some((it, needed.column(&it.name)?)));
            columns
                .filter(|(old, new)| new.leaves() > old.leaves())
                .any(|(old, new)| lags(&old.kind(), &new.kind()))
        };
        if !rewrites && (found.is_mixed || gains_struct()) {
            if self.frozen.is_none() {
                self.frozen = log.survey(&mut found.schema.clone(), Survey::Unaided).await?;
            }
            rewrites = self.frozen.is_none();
            if !rewrites {
                let message = "earlier files have other types or lack a nested struct, which some readers \
                               refuse; `forebay schema widen CONSUMER --yes` rewrites them";
                notices.record("uneven_files", message);
            }
        }
        if !log.store(found, needed, rewrites).await? {
            return Ok(false);
        }
        if rewrites {
            log.rewrite(self.head.home()).await?;
        }
        Ok(true)
    }
}
