//! What status shows of a lane's windows, and what an operator can change.

use std::sync::Arc;

use forebay_core::engine::{LaneCommand, StageStatus};
use forebay_core::{StageSummary, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The name under which the lane stores the stage's state.
pub(super) const STAGE: &str = "windows";

/// The stage's summary, with its own fields typed. It is stored.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct WindowFacts {
    pub(super) watermark: Option<Timestamp>,
    /// One for each window and key.
    pub(super) open: u64,
    /// It means nothing while no window is open.
    pub(super) next_end: Option<Timestamp>,
    pub(super) size_bytes: u64,
    /// How many windows have ever closed, which is the next one's number.
    pub(super) closed: u64,
    /// The next batch is to keep the open windows as late rows, and begin anew.
    pub(super) must_set_aside: bool,
    /// Rows are ahead of the watermark's time, and it waits for a backlog before it follows them.
    pub(super) waits_for_backlog: bool,
}

impl WindowFacts {
    /// `None` if the summary cannot be read.
    pub(super) fn of(summary: &StageSummary) -> Option<Self> {
        serde_json::to_value(summary).and_then(serde_json::from_value).ok()
    }

    pub(super) fn to_summary(self) -> StageSummary {
        let summary = serde_json::to_value(self).and_then(serde_json::from_value);
        summary.expect("the facts have every field of a summary")
    }
}

// The fields of a target's status that are about its windows. A doc comment here would become the
// description of the whole status in the API's schema.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WindowStatus {
    /// Rows that no delivered window holds, since the lane was made.
    pub late_rows: u64,
    /// Those of them that were not dropped.
    #[serde(default)]
    pub late_rows_kept: u64,
    #[serde(default, with = "serde_with::As::<Option<forebay_core::Rfc3339>>")]
    #[schemars(with = "Option<String>")]
    pub watermark: Option<Timestamp>,
    /// One for each window and key.
    #[serde(default)]
    pub open_windows: u64,
    #[serde(default, with = "serde_with::As::<Option<forebay_core::Rfc3339>>")]
    #[schemars(with = "Option<String>")]
    pub next_window_end: Option<Timestamp>,
    #[serde(default)]
    pub window_state_bytes: u64,
    /// Whether the next batch makes late rows of the open windows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_setting_aside: bool,
}

impl From<StageStatus> for WindowStatus {
    fn from(stages: StageStatus) -> Self {
        let facts = stages.summaries.get(STAGE).and_then(WindowFacts::of).unwrap_or_default();
        Self {
            late_rows: stages.set_aside,
            late_rows_kept: stages.set_aside_kept,
            watermark: facts.watermark,
            open_windows: facts.open,
            next_window_end: facts.next_end.filter(|_| facts.open > 0),
            window_state_bytes: facts.size_bytes,
            is_setting_aside: facts.must_set_aside,
        }
    }
}

/// Moves a lane's watermark back to `to`, and counts 1 if it was past that.
pub fn reset_watermark(to: Timestamp) -> LaneCommand {
    let edit = move |summary: &mut StageSummary| match WindowFacts::of(summary) {
        Some(facts) if facts.watermark > Some(to) => {
            *summary = WindowFacts { watermark: Some(to), ..facts }.to_summary();
            1
        }
        _ => 0,
    };
    LaneCommand::EditStage { stage: STAGE, edit: Arc::new(edit), action: "moved watermarks back" }
}

/// Has the lane's next batch keep its open windows as late rows, and counts them.
pub fn set_aside() -> LaneCommand {
    let edit = |summary: &mut StageSummary| {
        summary.must_set_aside |= summary.open > 0;
        summary.open
    };
    LaneCommand::EditStage { stage: STAGE, edit: Arc::new(edit), action: "set aside open windows" }
}
