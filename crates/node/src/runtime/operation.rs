//! What an operator can do to a consumer's stored data.

use forebay_core::Timestamp;
use forebay_core::engine::{self, LaneCommand, Report, Rewind};
use forebay_core::units::counted;
use forebay_rows::window;
use serde::{Deserialize, Serialize};

use crate::Failure;
use crate::data::{DataFolder, platform};
use crate::plan::ConsumerPlan;
use crate::tables::LaneWidening;

#[derive(Serialize, Deserialize)]
pub enum Operation {
    Verify,
    Repair,
    Fork,
    Replay(Selection),
    Drop(Selection),
    Skip {
        lane: String,
    },
    /// The same, unless the lane's backlog is no longer the one that the user was shown.
    SkipExactly {
        lane: String,
        accepted: u64,
    },
    Rewind {
        lane: String,
        to: Rewind,
    },
    Resume {
        lane: String,
    },
    DropLateRows {
        lane: Option<String>,
        last_id: u64,
    },
    ResetWatermark {
        lane: Option<String>,
        to: Timestamp,
    },
    SetWindowsAside {
        lane: Option<String>,
    },
    Widen {
        lane: String,
        change: Box<LaneWidening>,
    },
}

/// Which dead letters: by default all, of every lane. Ids belong to one lane, so they need `lane`.
#[derive(Serialize, Deserialize)]
pub struct Selection {
    pub lane: Option<String>,
    pub ids: Option<Vec<u64>>,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    /// What was done, in a sentence.
    Done(String),
    Inspected(Report),
}

impl Operation {
    /// Whether it may be about a target that is new in the config, and has no lane yet.
    pub(super) fn needs_lanes(&self) -> bool {
        matches!(self, Self::Rewind { .. })
    }

    /// Its command, and the lanes that are to carry it out: the one that it names, or else `all`.
    /// `None` if it is about the whole spool.
    pub(super) fn for_lanes(&self, all: Vec<String>) -> Option<(LaneCommand, Vec<String>)> {
        let (command, lane) = match self {
            Self::Verify | Self::Repair | Self::Fork => return None,
            Self::Replay(it) => (LaneCommand::ReplayDeadLetters(it.ids.clone()), it.lane.as_ref()),
            Self::Drop(it) => (LaneCommand::DropDeadLetters(it.ids.clone()), it.lane.as_ref()),
            Self::Skip { lane } | Self::SkipExactly { lane, .. } => (LaneCommand::Skip, Some(lane)),
            Self::Rewind { lane, to } => (LaneCommand::Rewind(*to), Some(lane)),
            Self::Resume { lane } => (LaneCommand::Resume, Some(lane)),
            Self::DropLateRows { lane, last_id } => {
                (LaneCommand::DropSetAside { last_id: *last_id }, lane.as_ref())
            }
            Self::ResetWatermark { lane, to } => (window::reset_watermark(*to), lane.as_ref()),
            Self::SetWindowsAside { lane } => (window::set_aside(), lane.as_ref()),
            Self::Widen { lane, change } => (change.command(), Some(lane)),
        };
        Some((command, lane.map_or(all, |lane| vec![lane.clone()])))
    }

    /// Says what the lanes did, given the sum of their counts.
    pub(super) fn report(&self, consumer: &str, count: u64) -> Outcome {
        let counted = |noun| counted(count, noun);
        Outcome::Done(match self {
            Self::Verify | Self::Repair | Self::Fork => unreachable!("these are not for lanes"),
            Self::Replay(_) => {
                format!("Queued {} of `{consumer}` for delivery.", counted("dead letter"))
            }
            Self::Drop(_) => format!("Dropped {} of `{consumer}`.", counted("dead letter")),
            Self::Skip { lane } | Self::SkipExactly { lane, .. } => {
                format!("Skipped {} for `{lane}`.", counted("message"))
            }
            Self::Rewind { lane, .. } => format!("Queued {} for `{lane}`.", counted("message")),
            Self::Widen { lane, .. } => format!("Widened the schema of `{lane}`."),
            Self::Resume { lane } => format!("`{lane}` goes on without {}.", counted("message")),
            Self::DropLateRows { .. } => {
                format!("Dropped {} of `{consumer}`.", counted("late row"))
            }
            Self::ResetWatermark { to, .. } => {
                format!("Moved {} of `{consumer}` back to {to}.", counted("watermark"))
            }
            Self::SetWindowsAside { .. } => format!(
                "`{consumer}` keeps {} as late rows as soon as it runs.",
                counted("open window")
            ),
        })
    }

    /// Carries it out on a consumer that does not run.
    pub(super) fn apply(
        &self,
        folder: &DataFolder,
        consumer: &str,
        plan: Option<&ConsumerPlan>,
    ) -> Result<Outcome, Failure> {
        if matches!(self, Self::Verify | Self::Repair) {
            let inspect =
                if matches!(self, Self::Verify) { engine::verify } else { engine::repair };
            let report = inspect(&platform(), &folder.spool_dir(consumer), &folder.keys()?)?;
            return Ok(Outcome::Inspected(report));
        }
        if let Self::SkipExactly { lane, accepted } = self {
            let status = folder.stored_status(consumer);
            if status.targets.iter().any(|it| it.name == *lane && it.accepted != *accepted) {
                return Err(Failure::usage(format!(
                    "more messages have come for `{lane}` since, so none was skipped; look again, \
                     and stop `{consumer}` first if they keep coming"
                )));
            }
        }
        let mut spool = folder.open_spool(consumer)?;
        if let Some(plan) = plan.filter(|_| self.needs_lanes()) {
            spool.assign_lanes(&plan.spec().lanes)?;
        }
        let Some((command, lanes)) = self.for_lanes(spool.lane_names()) else {
            return Ok(Outcome::Done(format!(
                "`{consumer}` has the new spool id {}. Its targets may get some messages again.",
                spool.fork()?
            )));
        };
        let mut count = 0;
        for lane in lanes {
            count += spool.execute(&lane, command.clone())?;
        }
        Ok(self.report(consumer, count))
    }
}
