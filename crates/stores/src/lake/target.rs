//! A table as a lane's target.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Fault, Guarantee, LaneContext, TableStatus, Target, TargetTraits, Writer};
use forebay_rows::types::Field;
use forebay_rows::{RowSpec, StoredSchema, TableSchema};
use parking_lot::Mutex;

use super::evolution::Evolution;
use super::format::Format;
use super::keyed::SharedIndex;
use super::names::stream_of;
use super::options::TableOptions;
use super::partition::Partitioning;
use super::schema::Wanted;
use super::table::OpenTable;
use super::upkeep::Upkeep;
use super::writer::LakeWriter;
use crate::pgp::PrivateKey;
use crate::table::{BATCH_FOR_FILES, MAX_ATTEMPTS, MAX_REWRITE, Survey, Table, unsettled};

pub(crate) struct LakeTarget {
    format: Arc<dyn Format>,
    evolution: Arc<Evolution>,
    compacts: bool,
    /// Set if it is keyed. It outlives a writer, since it takes a reading of the table to build.
    index: Option<SharedIndex>,
    /// That of the latest writer, which it outlives.
    upkeep: Mutex<Option<Arc<Upkeep>>>,
}

impl LakeTarget {
    pub(super) fn new(
        format: Arc<dyn Format>,
        options: &Settings,
        spec: RowSpec,
    ) -> Result<Arc<Self>, SettingError> {
        let TableOptions { partition_by, keep_snapshots, compact, max_rewrite } =
            options.parse()?;
        let is_bare = |it: &serde_json::Value| {
            it.is_number() || it.as_str().is_some_and(|it| it.trim().parse::<f64>().is_ok())
        };
        // Elsewhere a bare number is seconds. Here it may be meant as a count, and would erase history.
        if options.table.get("keep_snapshots").is_some_and(is_bare) {
            return Err(SettingError::new("this is a time, and needs a unit")
                .help("write it like \"7d\"")
                .at("keep_snapshots"));
        }
        let (flavor, max_rewrite) = (format.flavor(), max_rewrite.unwrap_or(MAX_REWRITE));
        let wanted = Wanted {
            label: format.label(),
            flavor,
            partitioning: Partitioning::parse(&partition_by, &spec, flavor)
                .map_err(|it| it.at("partition_by"))?,
            spec,
            keep_snapshots: keep_snapshots.map(|it| Duration::from_secs(it.0.as_secs())),
            keeps_originals: max_rewrite.0 > 0,
        };
        let index = wanted.spec.key().map(|_| SharedIndex::default());
        let evolution = Arc::new(Evolution { wanted, max_rewrite });
        Ok(Arc::new(Self {
            format,
            evolution,
            compacts: compact.unwrap_or(true),
            index,
            upkeep: None.into(),
        }))
    }
}

#[async_trait]
impl Target for LakeTarget {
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
        let format = self.format.reporting_to(&lane.notices);
        let table = Arc::new(OpenTable::new(format, stream_of(lane.spool, lane.lane)));
        let upkeep =
            Arc::new(Upkeep::start(table, self.index.clone(), self.compacts, lane.notices));
        *self.upkeep.lock() = Some(upkeep.clone());
        Ok(Box::new(LakeWriter::new(self.evolution.clone(), upkeep)))
    }

    async fn test(&self) -> Result<(), Fault> {
        self.format.test().await
    }

    fn table_status(&self) -> Option<TableStatus> {
        self.upkeep.lock().as_ref()?.table.status()
    }

    async fn close(&self) {
        let upkeep = self.upkeep.lock().clone();
        if let Some(upkeep) = upkeep {
            upkeep.finish().await;
        }
    }
}

#[async_trait]
impl Table for LakeTarget {
    async fn schema(&self, lane: &StoredSchema, survey: Survey) -> Result<TableSchema, Fault> {
        let table = OpenTable::by_hand(self.format.clone());
        let view = table.view().await?;
        self.evolution.schema(&table, view.as_ref(), lane, survey).await
    }

    async fn widen(
        &self,
        lane: &StoredSchema,
        (before, wider): (&TableSchema, &TableSchema),
        _: Option<PrivateKey>,
    ) -> Result<(), Fault> {
        let (table, wanted) = (OpenTable::by_hand(self.format.clone()), &self.evolution.wanted);
        for _ in 0..MAX_ATTEMPTS {
            let Some(view) = table.view().await? else { return Ok(()) };
            let found = wanted.adopt(Some(&view.layout), lane)?;
            let mut needed = found.clone();
            needed.take_widenings(before, wider, wanted.spec.is_xml());
            let widened =
                found.widenings(&needed).into_iter().filter_map(|it| needed.column(&it.column));
            let fields: Vec<_> = widened.map(|it| Field::new(&it.name, it.kind())).collect();
            if self.evolution.bring(&table, view, (&found, &needed), &fields).await?.is_some() {
                return Ok(());
            }
        }
        Err(unsettled(&wanted.label))
    }
}
