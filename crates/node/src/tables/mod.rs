//! A lane's schema as its target has it now, for the commands that show, check or widen it.

mod widen;

use std::sync::Arc;

use forebay_core::{Batch, Fault};
use forebay_rows::{Pipeline, Route, RowSpec, StoredSchema, TableSchema};
use forebay_stores::{Survey, Table};

pub use self::widen::{LaneWidening, WideningPlan};
use crate::config::{Config, ConsumerConfig, LaneConfig};
use crate::{Failure, plan, sample};

pub struct LaneTable {
    /// Its name, if it is one route of the lane's target.
    pub route: Option<String>,
    pub spec: RowSpec,
    /// What the lane remembers, as bytes and as they read.
    pub state: Vec<u8>,
    pub stored: StoredSchema,
    /// There is one if the target owns its schema.
    pub table: Option<Arc<dyn Table>>,
    is_for_spark: bool,
}

impl LaneTable {
    /// The lane's target, or each route that it has written. It reaches no service.
    pub fn all(
        config: &Config,
        consumer: &ConsumerConfig,
        lane: &LaneConfig,
    ) -> Result<Vec<Self>, Failure> {
        let Some(template) = plan::template(config, lane).map_err(|it| config.explain(it))? else {
            return Ok(vec![Self::open(config, consumer, lane, None)?]);
        };
        let routes = StoredSchema::read(&lane_state(config, consumer, lane)?)?.routes;
        let routes = routes.iter().filter(|(name, it)| template.is_name_of(name, &it.route));
        routes
            .map(|(name, it)| Self::open(config, consumer, lane, Some((name, &it.route))))
            .collect()
    }

    /// The lane's target, or the route with this name.
    pub fn open(
        config: &Config,
        consumer: &ConsumerConfig,
        lane: &LaneConfig,
        route: Option<(&str, &Route)>,
    ) -> Result<Self, Failure> {
        let mut state = lane_state(config, consumer, lane)?;
        let mut spec = plan::row_spec(config, consumer, lane).map_err(|it| config.explain(it))?;
        if let Some((name, route)) = route {
            state = StoredSchema::read(&state)?
                .routes
                .remove(name)
                .map(|it| it.schema.into())
                .unwrap_or_default();
            spec = spec.for_route(route);
        }
        let route = route.map(|it| it.0);
        Ok(Self {
            route: route.map(str::to_owned),
            table: plan::table(config, (consumer, lane), route, spec.clone())
                .map_err(|it| config.explain(it))?,
            spec,
            stored: StoredSchema::read(&state)?,
            state,
            is_for_spark: plan::is_for_spark(consumer, lane),
        })
    }

    /// The address of a route, or else the lane's name.
    pub fn label(&self, lane: &LaneConfig) -> String {
        let Some(route) = &self.route else { return lane.name.clone() };
        let name = route.strip_prefix('.').filter(|_| !lane.address.name.starts_with('.'));
        format!("{}:{}", lane.address.prefix, name.unwrap_or(route))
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

/// What a lane remembers of its columns.
pub fn lane_state(
    config: &Config,
    consumer: &ConsumerConfig,
    lane: &LaneConfig,
) -> Result<Vec<u8>, Failure> {
    Ok(sample::lane_state(config.folder.snapshot(&consumer.name)?.as_ref(), &lane.name))
}
