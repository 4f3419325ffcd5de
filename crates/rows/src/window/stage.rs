//! A lane's watermark and windows, as a stage of its pipeline.

use std::sync::Arc;

use forebay_core::settings::SettingError;
use forebay_core::{Batch, Fault, Timestamp};

use super::facts::{STAGE, WindowFacts};
use super::layout::Layout;
use super::run::Run;
use super::stored::StateCache;
use super::{Function, Watermark, Window, Windowing};
use crate::Hold;
use crate::pipeline::{Effects, Input, Pass, Stage, StageKind};
use crate::types::Field;

const GROUPED: &str = "open windows are grouped by the column; declare its type in a `schema`";

pub(crate) struct WindowStage {
    pub(crate) windowing: Option<Windowing>,
    pub(super) cache: StateCache,
    pub(super) started_at: Timestamp,
}

impl WindowStage {
    pub(crate) fn new(windowing: Option<Windowing>) -> Arc<Self> {
        Arc::new(Self { windowing, cache: StateCache::default(), started_at: Timestamp::now() })
    }

    /// A lane whose `watermark` was removed still needs this stage, to clear the stored state.
    pub(crate) fn is_needed(&self, batch: &Batch) -> bool {
        let has_leftovers = |facts: WindowFacts| facts.watermark.is_some() || facts.open > 0;
        self.windowing.is_some()
            || WindowFacts::of(&batch.stage_state(STAGE).summary).is_none_or(has_leftovers)
    }

    pub(super) fn window(&self) -> Option<(&Watermark, &Window)> {
        self.windowing.as_ref().and_then(|it| Some((&it.watermark, it.window.as_ref()?)))
    }
}

impl Stage for WindowStage {
    fn kind(&self) -> StageKind {
        if self.window().is_some() { StageKind::Aggregation } else { StageKind::Filter }
    }

    fn output(&self, input: &[Field]) -> Result<Vec<Field>, SettingError> {
        if let Some(windowing) = &self.windowing {
            windowing.watermark.check(input)?;
        }
        match self.window() {
            Some((watermark, window)) => Ok(Layout::new(watermark, window, input)?.output()),
            None => Ok(input.to_vec()),
        }
    }

    fn column_names(&self) -> Option<Vec<&str>> {
        self.window().map(|(_, window)| window.column_names().collect())
    }

    fn holds(&self, batch: &Batch) -> Vec<(String, Hold)> {
        let Some(Windowing { watermark, window }) = &self.windowing else { return Vec::new() };
        let mut holds = Vec::from_iter(watermark.column.iter().map(|it| (it.clone(), Hold::Kind)));
        let Some(window) = window else { return holds };
        let has_open =
            WindowFacts::of(&batch.stage_state(STAGE).summary).is_some_and(|it| it.open > 0);
        let key = if has_open { Hold::Frozen(GROUPED.into()) } else { Hold::Scalar };
        holds.extend(window.by.iter().map(|name| (name.clone(), key.clone())));
        let measured = window.aggregates.iter().filter(|it| it.function != Function::Count);
        holds.extend(measured.filter_map(|it| Some((it.column.clone()?, Hold::Kind))));
        holds
    }

    fn begin(
        self: Arc<Self>,
        input: &Input<'_>,
        effects: &mut Effects,
    ) -> Result<Box<dyn Pass>, Fault> {
        Ok(Box::new(Run::begin(self, input, effects)?))
    }
}
