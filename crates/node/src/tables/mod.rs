//! A lane's schema as its target has it now, for the commands that show, check or widen it.

mod widen;

use std::sync::Arc;

use forebay_core::{Batch, Fault};
use forebay_rows::{Pipeline, RowSpec, StoredSchema, TableSchema};
use forebay_stores::{Survey, Table};

pub use self::widen::{LaneWidening, WideningPlan};
use crate::config::{Config, ConsumerConfig, LaneConfig};
use crate::{Failure, plan, sample};

pub struct LaneTable {
    pub spec: RowSpec,
    /// What the lane remembers, as bytes and as they read.
    pub state: Vec<u8>,
    pub stored: StoredSchema,
    /// There is one if the target owns its schema.
    pub table: Option<Arc<dyn Table>>,
    is_for_spark: bool,
}

impl LaneTable {
    /// It reaches no service.
    pub fn open(
        config: &Config,
        consumer: &ConsumerConfig,
        lane: &LaneConfig,
    ) -> Result<Self, Failure> {
        let state =
            sample::lane_state(config.folder.snapshot(&consumer.name)?.as_ref(), &lane.name);
        Ok(Self {
            spec: plan::row_spec(config, consumer, lane).map_err(|it| config.explain(it))?,
            stored: StoredSchema::read(&state)?,
            state,
            table: plan::table(config, consumer, lane).map_err(|it| config.explain(it))?,
            is_for_spark: plan::is_for_spark(consumer, lane),
        })
    }

    /// Fails if the target has a column whose type the config's cannot join.
    pub async fn check(&self) -> Result<(), Fault> {
        let Some(table) = &self.table else { return Ok(()) };
        let schema = table.schema(&self.stored, Survey::Nothing).await?;
        self.spec.check_against(&schema).map_err(|conflict| Fault::halt(conflict.to_string()))
    }

    /// The target's schema, if the rows before any window are written to it.
    pub async fn target_schema(&self, survey: Survey) -> Result<Option<TableSchema>, Fault> {
        let Some(table) = self.table.as_ref().filter(|_| !self.spec.is_reshaped()) else {
            return Ok(None);
        };
        plan::checks::in_time(table.schema(&self.stored, survey)).await.map(Some)
    }

    /// Decodes a batch as the lane would, up to any window. Without the target's `schema` it goes by
    /// the batch's state.
    pub fn pipeline(&self, batch: &Batch, schema: Option<TableSchema>) -> Pipeline {
        let pipeline = self.spec.without_windowing().pipeline(batch).settled();
        match schema {
            Some(schema) => pipeline.for_table(schema),
            None if self.is_for_spark => pipeline.pinned(),
            None if self.table.is_none() && !self.spec.is_reshaped() => pipeline.for_messages(),
            None => pipeline,
        }
    }
}
