//! What the ledger keeps beyond its runs: where each schedule and target has got to, and how each
//! job has fared. It is in the checkpoint, so it outlasts the history.

use std::collections::BTreeMap;

use forebay_core::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Ending, Landed, Request, Run};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cursor {
    /// A schedule has been seen to until this time.
    Time(i64),
    /// A run has ended that was told of this much.
    Landed(Landed),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Totals {
    pub cursors: BTreeMap<String, Cursor>,
    /// With refused requests, whose names may be anything and so are not kept.
    pub failed: u64,
    pub jobs: Vec<JobStatus>,
}

/// A job that has run in one environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobStatus {
    pub group: String,
    pub project: String,
    pub environment: String,
    pub job: String,
    pub failed: u64,
    #[serde(with = "serde_with::As::<Option<forebay_core::Rfc3339>>")]
    #[schemars(with = "Option<String>")]
    pub last_success_at: Option<Timestamp>,
}

impl Totals {
    pub fn count(&mut self, run: &Run, ending: &Ending) {
        let failed = u64::from(ending.error.is_some());
        self.failed += failed;
        if run.started_ms.is_none() {
            return;
        }
        let Request { project, environment, job, .. } = &run.request;
        let names = [&project.group, &project.project, environment, job];
        let found = self
            .jobs
            .binary_search_by(|it| [&it.group, &it.project, &it.environment, &it.job].cmp(&names));
        let index = found.unwrap_or_else(|index| {
            let [group, project, environment, job] = names.map(String::clone);
            let new =
                JobStatus { group, project, environment, job, failed: 0, last_success_at: None };
            self.jobs.insert(index, new);
            index
        });
        self.jobs[index].failed += failed;
        if failed == 0 {
            self.jobs[index].last_success_at = Some(Timestamp::from_micros(ending.ended_ms * 1000));
        }
    }
}
