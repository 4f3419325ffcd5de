//! `engine = "CONNECTION"`: a lane's watermark, window and change log as a query on Spark.

mod cluster;
mod driver;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use forebay_core::access::plain_keys;
use forebay_core::engine::ErrorStatus;
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::units::ByteSize;
use forebay_core::{Backoff, Fault, Timestamp};
use forebay_rows::RowSpec;
use forebay_rows::window::{Shape, Window};
use forebay_spool::Env;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use self::cluster::{Cluster, ClusterSettings};
use crate::held::HeldRows;
use crate::lane::{LaneOptions, SparkLane};

/// Starting a JVM costs too much to retry as often as a connection.
const LEAST_WAIT: Duration = Duration::from_secs(2);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(transform = plain_keys)]
pub struct EngineOptions {
    /// The target pauses when its rows take this much disk. Default: half `spool.max_size`.
    max_size: Option<ByteSize>,
    /// The id of a lost checkpoint, to let a new one take its place.
    replace_checkpoint: Option<String>,
}

/// What the config says of one change log that Spark writes.
pub struct EngineLane<'a> {
    pub consumer: &'a str,
    /// The target's name.
    pub name: &'a str,
    /// Where executors reach this node.
    pub url: String,
    pub folder: PathBuf,
    pub options: &'a Settings,
    pub spec: RowSpec,
    pub max_messages: Option<usize>,
    pub spool_max_bytes: u64,
}

/// Keeps one lane's query running for as long as the lane does.
pub struct Engine {
    cluster: Cluster,
    consumer: String,
    folder: PathBuf,
    /// What the driver is told.
    query: Value,
    /// Of several nodes, only the first does.
    runs_query: bool,
    error: Mutex<Option<ErrorStatus>>,
    running: Mutex<Option<(CancellationToken, JoinSet<()>)>>,
}

impl Engine {
    /// Refuses the row settings and change log options that Spark cannot honour.
    pub fn shortfalls(spec: &RowSpec, options: &Settings) -> Vec<String> {
        let watermark = spec.windowing().map(|windowing| &windowing.watermark);
        let asked = [
            ("`watermark.idle`", watermark.is_some_and(|it| it.idle.is_some())),
            ("`partition_by`", options.table.contains_key("partition_by")),
            ("`pgp`", options.table.contains_key("pgp")),
        ];
        asked.into_iter().filter(|(_, is_asked)| *is_asked).map(|(it, _)| it.to_owned()).collect()
    }

    /// Where Spark's results differ from the embedded engine's.
    fn differences(spec: &RowSpec) -> Vec<&'static str> {
        let Some(windowing) = spec.windowing().filter(|it| it.window.is_some()) else {
            return Vec::new();
        };
        let mut differences = vec![
            "Spark does not keep late rows: it drops them, and `late_rows` counts only those past \
             `max_future`",
            "Spark stores open windows unencrypted in the change log's folder, and ignores \
             `max_state`",
        ];
        if windowing.watermark.column.is_none() {
            differences.push("on Spark, processing time moves on only when a row comes");
        }
        differences
    }

    pub fn lane(cluster: Cluster, lane: EngineLane) -> Result<SparkLane, SettingError> {
        let EngineOptions { max_size, replace_checkpoint } = lane.options.parse()?;
        let (name, urls, token) = match &cluster.nodes {
            Some((urls, token)) => {
                let name = format!("engine-{:08x}", crc32fast::hash(lane.name.as_bytes()));
                (name, urls.clone(), token.expose().trim().to_owned())
            }
            None => (format!("engine-{}", random_hex()), vec![lane.url.clone()], random_hex()),
        };
        let windowing = lane.spec.windowing();
        let folder = std::path::absolute(&lane.folder).unwrap_or(lane.folder);
        let query = json!({
            "name": format!("forebay {}", lane.consumer),
            "folder": folder.to_string_lossy(),
            "window": windowing.and_then(|it| it.window.as_ref()).map(describe),
            "conf": cluster.session_conf(),
            "urls": urls,
            "source": {
                "token": token,
                "consumer": lane.consumer,
                "lane": name,
                "maxMessages": lane.max_messages,
                "replaceCheckpoint": replace_checkpoint,
                "caFile": cluster.ca_file.as_ref().map(|path| path.to_string_lossy()),
            },
        });
        let options = LaneOptions { token: Secret::new(token), max_size };
        let rows = lane.spec.without_window();
        let mut made = SparkLane::new(&name, options, rows, lane.spool_max_bytes)?;
        if let Some(watermark) = &mut made.watermark {
            // Without a window, no row can be late.
            watermark.waits_for_backlog &= windowing.is_some_and(|it| it.window.is_some());
        }
        made.warnings = Self::differences(&lane.spec);
        made.engine = Some(Arc::new(Self {
            cluster,
            consumer: lane.consumer.to_owned(),
            folder,
            query,
            runs_query: urls[0] == lane.url,
            error: Mutex::default(),
            running: Mutex::default(),
        }));
        Ok(made)
    }

    pub(crate) fn start(self: &Arc<Self>, lane: &SparkLane, held: &Arc<HeldRows>, name: &str) {
        if !self.runs_query {
            return;
        }
        let (stop, mut tasks) = (CancellationToken::new(), JoinSet::new());
        let (engine, lane, held) = (self.clone(), lane.clone(), held.clone());
        let (name, stopped) = (name.to_owned(), stop.clone());
        tasks.spawn(async move {
            // A query's columns are fixed at its start, so an inferred schema needs the first rows.
            let has_columns = || Ok(!lane.columns(&held.state()?.columns)?.is_empty());
            if stopped.run_until_cancelled(held.until(has_columns)).await.is_some() {
                engine.supervise(held.log.dir(), &name, &stopped).await;
            }
        });
        *self.running.lock() = Some((stop, tasks));
    }

    pub(crate) async fn stop(&self) {
        let Some((stop, mut tasks)) = self.running.lock().take() else { return };
        stop.cancel();
        tasks.join_next().await;
    }

    async fn supervise(&self, dir: &Path, lane: &str, stop: &CancellationToken) {
        let mut backoff = Backoff::default();
        let report = |fault: Fault| {
            if ErrorStatus::note(&mut self.error.lock(), &fault, Timestamp::now()) {
                tracing::warn!(consumer = self.consumer, lane, "{fault}");
            }
        };
        while !stop.is_cancelled() {
            tracing::info!(consumer = self.consumer, lane, "submitting its query to Spark");
            let ended = driver::run(&self.cluster, &self.query, dir, stop, &report).await;
            let Err(fault) = ended else { break };
            if self.error().is_none() {
                backoff.reset();
            }
            report(fault);
            stop.run_until_cancelled(tokio::time::sleep(LEAST_WAIT + backoff.next_wait())).await;
        }
    }

    pub(crate) fn note_progress(&self) {
        if self.error.lock().take().is_some() {
            tracing::info!(consumer = self.consumer, "the Spark query is running again");
        }
    }

    pub(crate) fn error(&self) -> Option<ErrorStatus> {
        self.error.lock().clone()
    }

    pub(crate) fn test(&self) -> Result<(), Fault> {
        match self.folder.ancestors().find(|folder| folder.exists()) {
            Some(file) if !file.is_dir() => {
                Err(Fault::halt(format!("{} is not a folder; move it away", file.display())))
            }
            _ => Ok(()),
        }
    }
}

fn random_hex() -> String {
    format!("{:032x}", u128::from_le_bytes(Env::system().random()))
}

fn describe(window: &Window) -> Value {
    let millis = |span: Duration| span.as_millis() as u64;
    let shape = match window.shape {
        Shape::Fixed { size, slide } => json!({"size_ms": millis(size), "slide_ms": millis(slide)}),
        Shape::Session { gap } => json!({"gap_ms": millis(gap)}),
    };
    json!({"shape": shape, "by": window.by, "aggregates": window.aggregates})
}
