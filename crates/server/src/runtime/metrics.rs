//! `/metrics`. Each scrape is made from the status, so the two agree and delivery pays nothing.

use axum::http::{HeaderName, header};
use forebay_core::blocking;
use forebay_core::engine::{ConsumerState, LanePhase, SourcePhase};
use forebay_core::{TableStatus, Timestamp};
use forebay_jobs::{JobStatus, JobsStatus};
use forebay_node::Failure;
use forebay_rows::{ConsumerStatus, LaneStatus};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use self::Read::{Level, Total};
use crate::{ApiError, App};

const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;
/// A name, what it means, and how it is read.
type Metric<T> = (&'static str, &'static str, Read<T>);

enum Read<T> {
    Total(fn(&T) -> u64),
    Level(fn(&T) -> u64),
}

const OF_CONSUMER: &[Metric<ConsumerStatus>] = &[
    ("consumer_running", "1 if it runs", Level(|it| (it.state == ConsumerState::Running).into())),
    (
        "consumer_halted",
        "1 if it is halted",
        Level(|it| (it.state == ConsumerState::Halted).into()),
    ),
    ("source_connected", "1 if the source is being read", Level(is_connected)),
    ("notices", "Its notices in status, and its targets'", Level(notice_count)),
    ("received", "Messages received, duplicates included", Total(|it| it.received)),
    ("duplicates", "Messages received a second time", Total(|it| it.duplicates)),
    ("spool_bytes", "What counts against the spool's quota", Level(|it| it.spool.size_bytes)),
];
const OF_LAG: &[Metric<u64>] =
    &[("source_lag", "Messages that wait at the broker", Level(|it| *it))];
const OF_TARGET: &[Metric<LaneStatus>] = &[
    ("target_paused", "1 if a fault holds it", Level(|it| (it.state == LanePhase::Paused).into())),
    ("accepted", "Messages that it was given", Total(|it| it.accepted)),
    ("delivered", "Messages delivered", Total(|it| it.delivered)),
    ("forwarded", "Dead letters sent to `dead_letters_to`", Total(|it| it.forwarded)),
    ("discarded", "Messages that a user dropped or skipped", Total(|it| it.discarded)),
    ("lost", "Messages that a repair gave up", Total(|it| it.lost)),
    ("rows", "Rows delivered", Total(|it| it.rows)),
    ("no_rows", "Delivered messages that gave no row", Total(|it| it.no_rows)),
    ("filtered", "Delivered messages that `where` held back", Total(|it| it.filtered)),
    ("target_duplicates", "Delivered messages that it had already", Total(|it| it.duplicates)),
    ("stale", "Changes passed over for a newer one of their key", Total(|it| it.stale)),
    ("rescued", "Values kept in _rescued", Total(|it| it.rescued)),
    ("late_rows", "Rows that came after the watermark", Total(|it| it.stages.late_rows)),
    ("pending", "Messages not yet delivered", Level(|it| it.pending)),
    ("dead_letters", "Dead letters that it holds", Level(|it| it.dead_letters)),
    ("open_windows", "Open windows, one for each key", Level(|it| it.stages.open_windows)),
    (
        "window_state_bytes",
        "The size of its open windows",
        Level(|it| it.stages.window_state_bytes),
    ),
    ("oldest_pending_age_seconds", "The age of the oldest pending message", Level(pending_age)),
];
const OF_TABLE: &[Metric<TableStatus>] = &[
    ("table_files", "The data files of its current snapshot", Level(|it| it.files)),
    ("table_bytes", "The size of those files", Level(|it| it.size_bytes)),
    ("table_snapshots", "The snapshots that it keeps", Level(|it| it.snapshots)),
    (
        "table_last_upkeep_timestamp_seconds",
        "When its upkeep last succeeded",
        Level(|it| seconds(it.last_upkeep_at)),
    ),
];
const OF_JOBS: &[Metric<JobsStatus>] = &[
    ("runs_queued", "Runs that wait for their turn", Level(|it| it.queued)),
    ("runs_running", "Runs under way", Level(|it| it.running)),
    ("runs_waiting", "Requests that wait for a switch", Level(|it| it.waiting.values().sum())),
    ("runs_unreported", "Results not yet confirmed by their topic", Level(|it| it.unreported)),
    ("runs_failed", "Runs that failed, and requests that were refused", Total(|it| it.failed)),
];
const OF_JOB: &[Metric<JobStatus>] = &[
    ("job_runs_failed", "Its runs that failed", Total(|it| it.failed)),
    (
        "job_last_success_timestamp_seconds",
        "When a run of it last succeeded",
        Level(|it| seconds(it.last_success_at)),
    ),
];

fn is_connected(status: &ConsumerStatus) -> u64 {
    matches!(status.source.state, SourcePhase::Listening | SourcePhase::Idle).into()
}

fn notice_count(status: &ConsumerStatus) -> u64 {
    let of_targets: usize = status.targets.iter().map(|lane| lane.notices.len()).sum();
    (status.notices.len() + of_targets) as u64
}

fn pending_age(lane: &LaneStatus) -> u64 {
    lane.oldest_pending_at.map_or(0, |at| Timestamp::now().since(at).as_secs())
}

fn seconds(time: Option<Timestamp>) -> u64 {
    time.map_or(0, |at| at.since(Timestamp::from_micros(0)).as_secs())
}

type Scrape = ([(HeaderName, &'static str); 1], String);

pub async fn scrape(app: App) -> Result<Scrape, ApiError> {
    let (mut status, mut registry) = (app.node.status(), Registry::with_prefix("forebay"));
    // Where jobs only run by hand, the queue is closed until the first.
    if status.jobs.is_none() && app.node.folder.ledger_dir().is_dir() {
        let stored = |config| blocking(|| app.node.folder.stored_jobs_status(&config)).ok()?;
        status.jobs = app.config().ok().and_then(stored);
    }
    let (mut consumers, mut targets) = (Vec::new(), Vec::new());
    for (name, consumer) in &status.consumers {
        consumers.push((vec![("consumer", name.clone())], consumer));
        let labels =
            |lane: &LaneStatus| vec![("consumer", name.clone()), ("target", lane.name.clone())];
        targets.extend(consumer.targets.iter().map(|lane| (labels(lane), lane)));
    }
    let jobs: Vec<_> = status.jobs.iter().map(|jobs| (Vec::new(), jobs)).collect();
    registry.register("build", "The program", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
    register(&mut registry, OF_CONSUMER, &consumers);
    let lags =
        consumers.iter().filter_map(|(labels, it)| Some((labels.clone(), it.source.lag.as_ref()?)));
    register(&mut registry, OF_LAG, &lags.collect::<Vec<_>>());
    register(&mut registry, OF_TARGET, &targets);
    let tables =
        targets.iter().filter_map(|(labels, it)| Some((labels.clone(), it.table.as_ref()?)));
    register(&mut registry, OF_TABLE, &tables.collect::<Vec<_>>());
    register(&mut registry, OF_JOBS, &jobs);
    let each_job = status.jobs.iter().flat_map(|it| &it.jobs).map(|it| {
        let names = [&it.group, &it.project, &it.environment, &it.job].map(String::clone);
        (["group", "project", "environment", "job_name"].into_iter().zip(names).collect(), it)
    });
    register(&mut registry, OF_JOB, &each_job.collect::<Vec<_>>());
    let mut text = String::new();
    encode(&mut text, &registry).map_err(Failure::runtime)?;
    Ok(([(header::CONTENT_TYPE, MEDIA_TYPE)], text))
}

fn register<T>(registry: &mut Registry, metrics: &[Metric<T>], subjects: &[(Labels, &T)]) {
    for (name, help, read) in metrics {
        match read {
            Total(read) => {
                let family = Family::<Labels, Counter>::default();
                for (labels, subject) in subjects {
                    family.get_or_create(labels).inc_by(read(subject));
                }
                registry.register(*name, *help, family);
            }
            Level(read) => {
                let family = Family::<Labels, Gauge>::default();
                for (labels, subject) in subjects {
                    family.get_or_create(labels).set(read(subject).try_into().unwrap_or(i64::MAX));
                }
                registry.register(*name, *help, family);
            }
        }
    }
}
