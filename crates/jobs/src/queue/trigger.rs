//! The trigger's target: it queues a run for each request, exactly once.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::{
    Batch, BatchPolicy, Fault, Guarantee, LaneContext, Mark, Message, Outcome, Pending, Target,
    TargetTraits, Writer,
};

use super::open_runs::Event;
use super::runner::{Shared, finish, new_run_id};
use super::{Runner, Setup};
use crate::{Ending, Request, Run, result};

/// About 100,000 plain requests. More wait in the trigger's spool.
pub(super) const MAX_QUEUED_BYTES: usize = 64 << 20;

const FEEDS_ITSELF: &str = "this is a run's result, not a request, so a result topic feeds the \
    trigger's own source; send results to another topic";

#[derive(Default)]
pub struct Trigger {
    runner: OnceLock<Arc<Shared>>,
}

impl Trigger {
    /// Gives it the runner to queue for. Until then it can only be tested.
    pub fn attach(&self, runner: &Runner) {
        self.runner.get_or_init(|| runner.shared.clone());
    }
}

#[async_trait]
impl Target for Trigger {
    fn traits(&self) -> TargetTraits {
        let default_batch = BatchPolicy { messages: 1000, bytes: 1 << 20, ttl: Duration::ZERO };
        TargetTraits { guarantee: Guarantee::ExactlyOnce, default_batch }
    }

    async fn open(&self, lane: LaneContext) -> Result<Box<dyn Writer>, Fault> {
        let shared = self.runner.get().ok_or_else(stopped)?.clone();
        Ok(Box::new(TriggerWriter { shared, lane, prepared: Vec::new() }))
    }

    /// The ledger is local. The result topics are tested by their own names.
    async fn test(&self) -> Result<(), Fault> {
        Ok(())
    }
}

fn stopped() -> Fault {
    Fault::retry("the run queue is not open")
}

struct TriggerWriter {
    shared: Arc<Shared>,
    lane: LaneContext,
    prepared: Vec<Event>,
}

impl TriggerWriter {
    /// A run with a `problem` fails in the same frame that queues it.
    fn queue(&mut self, run: Run, problem: Option<String>, setup: &Setup) {
        let refusal = problem.map(|why| finish(&run, Ending::failure(why), setup));
        self.prepared.push(Event::Queued(run.into()));
        self.prepared.extend(refusal.unwrap_or_default());
    }
}

#[async_trait]
impl Writer for TriggerWriter {
    async fn recover(&mut self, _: Option<&Pending>) -> Result<Option<Mark>, Fault> {
        // An earlier writer's commit may still be on its way to the disk.
        self.shared.write(Vec::new()).await.map_err(|_| stopped())?;
        let mark = self.shared.state.lock().open_runs.last_mark;
        Ok(mark.filter(|mark| (mark.spool, mark.lane) == (self.lane.spool, self.lane.lane)))
    }

    async fn prepare(&mut self, batch: &Batch) -> Result<Outcome, Fault> {
        let setup = {
            let state = self.shared.state.lock();
            if state.open_runs.queued_bytes + state.open_runs.unreported_bytes >= MAX_QUEUED_BYTES {
                return Err(Fault::retry("the run queue is full; requests wait in the spool"));
            }
            state.setup.clone()
        };
        self.prepared = vec![Event::Batch(batch.mark())];
        for records in batch.read() {
            for record in records? {
                let (request, problem) =
                    Request::parse(record.message.body.as_deref().unwrap_or_default());
                let run =
                    Run::requested(new_run_id(), request, &record.message, record.received_at);
                if problem.is_some() && result::is_result(&record.message) {
                    // An answer would come back too, and so on for ever.
                    let (id, ending) = (run.id.clone(), Ending::failure(FEEDS_ITSELF));
                    let ended =
                        [Event::Finished { id: id.clone(), ending }, Event::Reported { id }];
                    self.prepared.extend([Event::Queued(run.into())].into_iter().chain(ended));
                    self.lane.notices.raise("results_feed_requests", FEEDS_ITSELF.to_owned());
                    continue;
                }
                // A project whose schedules are off may be in the middle of an edit.
                let unmatched = || {
                    setup.catalog.resolve(&run.request).err().filter(|_| !setup.holds_back(&run))
                };
                let problem = problem.or_else(unmatched);
                self.queue(run, problem, &setup);
            }
        }
        // Messages that could not be read become dead letters, but their senders still wait for a
        // result.
        for (_, rejection) in batch.early_rejections() {
            let (request, message) = (Request::default(), Message::default());
            let run = Run::requested(new_run_id(), request, &message, batch.planned_at());
            self.queue(run, Some(rejection.reason), &setup);
        }
        Ok(Outcome::default())
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        self.shared.write(std::mem::take(&mut self.prepared)).await.map_err(|_| stopped())
    }
}
