//! Takes a batch through the writers of its routes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::document::newer_version;
use forebay_core::{Batch, Fault, LaneContext, LaneId, Mark, Outcome, Pending, Rejection, Writer};
use forebay_rows::{Route, RouteState, StoredSchema};
use serde::{Deserialize, Serialize};

use super::Routed;
use super::parts::{Part, Parts};

const INTENT_VERSION: u32 = 1;

/// What came of a batch in each route, by name. It is a stored format.
#[derive(Default, Serialize, Deserialize)]
struct Intent {
    version: u32,
    /// Those of all routes.
    rejections: BTreeMap<u64, Rejection>,
    routes: BTreeMap<String, RouteOutcome>,
    /// Whether a route was found to have lost rows, which its commit hides.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_restored_route: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct RouteOutcome {
    #[serde(skip)]
    rejections: Vec<(u64, Rejection)>,
    rows: u64,
    rescued: u64,
    #[serde(default)]
    stale: u64,
    state: Option<String>,
    intent: Vec<u8>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    leaves_no_mark: bool,
}

pub(super) struct RoutedWriter {
    target: Routed,
    lane: LaneContext,
    /// The batch whose commit may have been begun.
    pending: Option<(Mark, Intent)>,
    open: BTreeMap<String, Open>,
    /// What the commit has to do, by name.
    prepared: BTreeMap<String, Prepared>,
    /// See [`Intent::has_restored_route`].
    has_restored_route: bool,
}

struct Open {
    writer: Box<dyn Writer>,
    held: Option<Mark>,
}

struct Prepared {
    route: Route,
    batch: Batch,
    rejections: Vec<(u64, Rejection)>,
}

#[async_trait]
impl Writer for RoutedWriter {
    /// Only the routes know what they hold, and each is asked when it is opened.
    async fn recover(&mut self, pending: Option<&Pending>) -> Result<Option<Mark>, Fault> {
        let Some(Pending { mark, intent }) = pending else { return Ok(None) };
        if newer_version(intent, INTENT_VERSION).is_some() {
            return Err(Fault::halt("a newer Forebay began this lane's last batch; run that one"));
        }
        // Otherwise the lane had another kind of target when it prepared the batch.
        self.pending = serde_json::from_slice(intent).ok().map(|intent| (*mark, intent));
        Ok(None)
    }

    async fn prepare(&mut self, batch: &Batch) -> Result<Outcome, Fault> {
        let mut stored = StoredSchema::read(batch.state())?;
        let Parts { by_name, shared, mut outcome } = self.target.share_out(batch, &stored).await?;
        self.pending.take_if(|(mark, _)| *mark != batch.mark());
        self.prepared.clear();
        self.has_restored_route |= self.pending.as_ref().is_some_and(|it| it.1.has_restored_route);
        // A dead letter is a whole message, so what one route rejects no other may have.
        let mut rejected =
            self.pending.as_ref().map(|it| it.1.rejections.clone()).unwrap_or_default();
        rejected.retain(|seq, _| shared.contains_key(seq));
        let mut intent = Intent { version: INTENT_VERSION, ..Intent::default() };
        let mut waiting: BTreeSet<&String> = by_name.keys().collect();
        while let Some(name) = waiting.pop_first() {
            let own = self.prepare_part(batch, (name, &by_name[name]), &stored, &rejected).await?;
            for (seq, rejection) in &own.rejections {
                if rejected.insert(*seq, rejection.clone()).is_none() {
                    waiting.extend(shared.get(seq).into_iter().flatten().filter(|it| *it != name));
                }
            }
            intent.routes.insert(name.clone(), own);
        }
        for (name, own) in &intent.routes {
            outcome.rows += own.rows;
            outcome.rescued += own.rescued;
            outcome.stale += own.stale;
            if own.leaves_no_mark {
                continue;
            }
            let known = stored.routes.remove(name).map(|it| it.schema);
            if own.rows > 0 || known.is_some() {
                let schema = own.state.clone().or(known).unwrap_or_default();
                let (route, mark) = (by_name[name].route.clone(), batch.mark());
                stored.routes.insert(name.clone(), RouteState { route, mark, schema });
            }
        }
        outcome.rejections.extend(rejected.clone());
        (intent.rejections, intent.has_restored_route) = (rejected, self.has_restored_route);
        outcome.state =
            (!intent.routes.is_empty()).then(|| StoredSchema::of_routes(stored.routes).to_bytes());
        outcome.intent = serde_json::to_vec(&intent).expect("an intent is plain data");
        Ok(outcome)
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        // Those that hold locks go first.
        let (open, others): (Vec<_>, Vec<_>) = std::mem::take(&mut self.prepared)
            .into_iter()
            .partition(|it| self.open.contains_key(&it.0));
        for (name, Prepared { route, batch, rejections }) in open.into_iter().chain(others) {
            if let Some(open) = self.open.get_mut(&name) {
                open.writer.commit().await?;
                open.held = Some(batch.mark());
                continue;
            }
            let mut writer = self.connect(&name, &route, batch.mark(), None).await?.writer;
            let outcome = writer.prepare(&batch).await?;
            if !outcome.rejections.iter().map(|it| it.0).eq(rejections.iter().map(|it| it.0)) {
                return Err(Fault::retry(format!(
                    "{} has changed since the batch was prepared",
                    shown(&name)
                )));
            }
            writer.commit().await?;
        }
        (self.pending, self.has_restored_route) = (None, false);
        Ok(())
    }
}

impl RoutedWriter {
    pub(super) fn new(target: Routed, lane: LaneContext) -> Self {
        let (open, prepared) = Default::default();
        Self { target, lane, pending: None, open, prepared, has_restored_route: false }
    }

    async fn prepare_part(
        &mut self,
        batch: &Batch,
        (name, part): (&String, &Part),
        stored: &StoredSchema,
        rejected: &BTreeMap<u64, Rejection>,
    ) -> Result<RouteOutcome, Fault> {
        // Tables of one schema share their marks' table, where a lane has one row.
        let lane = LaneId(self.lane.lane.0 ^ crc32fast::hash(name.as_bytes()));
        let (mark, known) = (Mark { lane, ..batch.mark() }, stored.routes.get(name));
        if self.prepared.remove(name).is_some() {
            self.open.remove(name);
        }
        let mut open = match self.open.remove(name) {
            Some(open) => open,
            None => self.connect(name, &part.route, mark, known.map(|it| it.mark)).await?,
        };
        if self.has_restored_route {
            batch.forget_earlier_offsets();
        }
        if let Some(outcome) = self.pending_in(name).filter(|_| open.held == Some(mark)) {
            let all = &self.pending.as_ref().expect("it has this route").1.rejections;
            let own =
                part.records.iter().filter_map(|it| Some((it.seq, all.get(&it.seq)?.clone())));
            return Ok(RouteOutcome { rejections: own.collect(), ..outcome.clone() });
        }
        let records = part.records.iter().filter(|it| !rejected.contains_key(&it.seq)).cloned();
        let state = known.map(|it| it.schema.clone()).unwrap_or_default();
        let own = batch.part(&shown(name), mark, records.collect::<Arc<_>>()).with_state(state);
        let Outcome { mut rejections, rows, rescued, stale, state, intent, leaves_no_mark, .. } =
            open.writer.prepare(&own).await?;
        for (_, rejection) in &mut rejections {
            rejection.reason = format!("{} (in {})", rejection.reason, shown(name));
        }
        // Otherwise it was prepared only to see what comes of it, and is again at the commit.
        if !open.writer.is_crowded() {
            self.open.insert(name.clone(), open);
        }
        let prepared =
            Prepared { route: part.route.clone(), batch: own, rejections: rejections.clone() };
        self.prepared.insert(name.clone(), prepared);
        let state = state.map(|it| String::from_utf8_lossy(&it).into_owned());
        Ok(RouteOutcome { rejections, rows, rescued, stale, state, intent, leaves_no_mark })
    }

    fn pending_in(&self, name: &str) -> Option<&RouteOutcome> {
        self.pending.as_ref()?.1.routes.get(name)
    }

    /// Opens a route for the batch with this mark. `last` is the last that it was given.
    async fn connect(
        &mut self,
        name: &str,
        route: &Route,
        mark: Mark,
        last: Option<Mark>,
    ) -> Result<Open, Fault> {
        let target = self.target.route(name, route)?;
        let context = LaneContext { lane: mark.lane, last_mark: None, ..self.lane.clone() };
        let pending = self.pending_in(name).map(|it| Pending { mark, intent: it.intent.clone() });
        let mut writer = target.open(context).await?;
        let held = writer.recover(pending.as_ref()).await?;
        if let Some(held) =
            held.filter(|it| it.batch >= mark.batch && pending.is_none_or(|own| own.mark != *it))
        {
            return Err(Fault::halt(format!(
                "{} holds batch {held}, which this data folder never wrote: the folder was restored \
                 from an older copy, or a copy of it is in use. Nothing was skipped. `forebay spool \
                 fork {}` goes on under a new id, and may deliver some messages again",
                shown(name),
                self.lane.consumer
            )));
        }
        let lacks =
            |last: Mark| last.spool == mark.spool && held.is_none_or(|it| it.batch < last.batch);
        if target.keeps_marks() && last.is_some_and(lacks) {
            let message = format!(
                "{} no longer holds all that it was given: it was dropped, or restored from an older \
                 backup. Its new rows go on there",
                shown(name)
            );
            self.lane.notices.record(&format!("route_restored:{name}"), message);
            self.has_restored_route = true;
        }
        Ok(Open { writer, held })
    }
}

fn shown(name: &str) -> String {
    format!("the route {:?}", name.strip_prefix('.').filter(|it| !it.contains('/')).unwrap_or(name))
}
