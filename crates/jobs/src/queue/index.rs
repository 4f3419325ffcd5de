//! Finds runs in the history. It reads the ledger from the end, only as far back as a question
//! needs, and remembers where each run is. So a page costs the same however long the history is.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use forebay_spool::SpoolError;
use indexmap::IndexMap;

use super::History;
use super::open_runs::Event;
use crate::{Request, Run, RunState};

const FIRST_STEP_FRAMES: u64 = 64;

/// What is left out fits every run.
#[derive(Default)]
pub struct RunQuery<'a> {
    pub id: Option<&'a str>,
    pub group: Option<&'a str>,
    pub project: Option<&'a str>,
    pub version: Option<&'a str>,
    pub job: Option<&'a str>,
    pub state: Option<RunState>,
    /// Only runs that were queued before the one with this id.
    pub before: Option<&'a str>,
}

/// The group, project, version and job.
type Names = [String; 4];

#[derive(Default)]
pub struct RunIndex {
    /// The frames that have been read.
    frames: Range<u64>,
    /// Oldest first.
    queued: VecDeque<Queued>,
    progress: HashMap<String, Progress>,
    names: HashSet<Arc<Names>>,
}

struct Queued {
    id: String,
    frame: u64,
    names: Arc<Names>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    started_ms: Option<i64>,
    /// The frame with its ending.
    finished: Option<(u64, RunState)>,
}

impl RunIndex {
    /// The newest `count` runs that fit, oldest first.
    pub fn runs(
        &mut self,
        history: &History,
        query: &RunQuery,
        count: usize,
    ) -> Result<Vec<Run>, SpoolError> {
        let stored = history.frames();
        self.catch_up(history, &stored)?;
        let mut step = FIRST_STEP_FRAMES;
        while self.fitting(query).take(count).count() < count && self.frames.start > stored.start {
            let earlier =
                self.frames.start.saturating_sub(step).max(stored.start)..self.frames.start;
            self.read(history, earlier.clone())?
                .into_iter()
                .rev()
                .for_each(|it| self.queued.push_front(it));
            (self.frames.start, step) = (earlier.start, step * 2);
        }
        self.load(history, self.fitting(query).take(count).collect())
    }

    fn catch_up(&mut self, history: &History, stored: &Range<u64>) -> Result<(), SpoolError> {
        if self.frames.is_empty() || self.frames.end < stored.start || self.frames.end > stored.end
        {
            *self = Self { frames: stored.end..stored.end, ..Self::default() };
        }
        let new = self.read(history, self.frames.end..stored.end)?;
        self.queued.extend(new);
        self.frames = self.frames.start.max(stored.start)..stored.end;
        while let Some(expired) = self.queued.pop_front_if(|it| it.frame < stored.start) {
            self.progress.remove(&expired.id);
            if Arc::strong_count(&expired.names) == 2 {
                self.names.remove(&expired.names);
            }
        }
        Ok(())
    }

    /// Notes the progress in these frames, and gives the runs that they queue.
    fn read(&mut self, history: &History, frames: Range<u64>) -> Result<Vec<Queued>, SpoolError> {
        let mut queued = Vec::new();
        history.read(frames, |event, frame| match event {
            Some(Event::Queued(run)) => {
                let Request { project, version, job, .. } = run.request;
                let names = Arc::new([project.group, project.project, version, job]);
                let names = self.names.get(&names).cloned().unwrap_or(names);
                self.names.insert(names.clone());
                queued.push(Queued { id: run.id, frame, names });
            }
            Some(Event::Started { id, at_ms }) => {
                let started_ms = &mut self.progress.entry(id).or_default().started_ms;
                *started_ms = Some(at_ms).max(*started_ms);
            }
            Some(Event::Finished { id, ending }) => {
                let state = RunState::of_outcome(ending.error.is_none());
                self.progress.entry(id).or_default().finished = Some((frame, state));
            }
            _ => {}
        })?;
        Ok(queued)
    }

    fn progress_of(&self, id: &str) -> Progress {
        self.progress.get(id).copied().unwrap_or_default()
    }

    /// Newest first.
    fn fitting(&self, query: &RunQuery) -> impl Iterator<Item = &Queued> {
        let state_of = |id| match self.progress_of(id) {
            Progress { finished: Some((_, state)), .. } => state,
            Progress { started_ms: Some(_), .. } => RunState::Running,
            _ => RunState::Queued,
        };
        let from_bound =
            self.queued.iter().rev().skip_while(|it| query.before.is_some_and(|id| id != it.id));
        from_bound.skip(query.before.iter().len()).filter(move |it| {
            let wanted = [query.group, query.project, query.version, query.job, query.id];
            let names = it.names.iter().chain([&it.id]);
            names.zip(wanted).all(|(name, wanted)| wanted.is_none_or(|it| it == name))
                && query.state.is_none_or(|state| state == state_of(&it.id))
        })
    }

    fn load(&self, history: &History, found: Vec<&Queued>) -> Result<Vec<Run>, SpoolError> {
        let ending_of = |it: &Queued| self.progress_of(&it.id).finished.map(|it| it.0);
        let frames = found.iter().flat_map(|it| ending_of(it).into_iter().chain([it.frame]));
        let frames = BTreeSet::from_iter(frames);
        let mut runs: IndexMap<&str, Option<Run>> =
            found.iter().rev().map(|it| (it.id.as_str(), None)).collect();
        history.read(frames, |event, _| match event {
            Some(Event::Queued(run)) if let Some(place) = runs.get_mut(run.id.as_str()) => {
                *place = Some(Run { started_ms: self.progress_of(&run.id).started_ms, ..*run });
            }
            Some(Event::Finished { id, ending })
                if let Some(Some(run)) = runs.get_mut(id.as_str()) =>
            {
                run.ending = Some(ending);
            }
            _ => {}
        })?;
        Ok(runs.into_values().flatten().collect())
    }
}

#[cfg(test)]
mod tests {
    use forebay_spool::{Env, Keyring, MasterKey};

    use super::*;
    use crate::{Ending, Ledger, testing};

    #[test]
    fn a_page_reads_only_the_end_of_the_history_and_pages_join_up() {
        let (dir, keys) =
            (tempfile::tempdir().unwrap(), Keyring::new(MasterKey::generate(&Env::system())));
        let mut ledger = Ledger::open(dir.path(), &keys).unwrap();
        let finished =
            |n: u32| Event::Finished { id: n.to_string(), ending: Ending::failure("no") };
        let mut add = |numbers: Range<u32>| {
            for n in numbers {
                // Each run but the first ends long after it was queued.
                let queued = Event::Queued(Run::manual(n.to_string(), testing::request()).into());
                let ended = n.checked_sub(100).filter(|it| *it > 0).map(finished);
                ledger.append(&Vec::from_iter([queued].into_iter().chain(ended))).unwrap();
            }
            History::open(dir.path(), &keys).unwrap().unwrap()
        };
        let (history, mut index) = (add(0..400), RunIndex::default());
        let page = |index: &mut RunIndex, history: &History, query: RunQuery| {
            let runs = index.runs(history, &query, 2).unwrap();
            Vec::from_iter(runs.iter().map(|it| format!("{} {:?}", it.id, it.state()))).join(", ")
        };
        assert_eq!(page(&mut index, &history, RunQuery::default()), "398 Queued, 399 Queued");
        assert_eq!(index.frames.clone().count() as u64, FIRST_STEP_FRAMES);

        let before = |id| RunQuery { before: Some(id), ..RunQuery::default() };
        assert_eq!(page(&mut index, &history, before("301")), "299 Failed, 300 Queued");
        let history = add(400..401);
        assert_eq!(page(&mut index, &history, before("301")), "299 Failed, 300 Failed");
        assert_eq!(page(&mut index, &history, before("2")), "0 Queued, 1 Failed");
        assert_eq!(page(&mut index, &history, before("gone")), "");
        let failed = RunQuery { state: Some(RunState::Failed), ..before("2") };
        assert_eq!(page(&mut index, &history, failed), "1 Failed");
    }
}
