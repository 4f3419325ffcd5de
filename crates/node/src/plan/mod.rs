//! Turns the config's addresses into sources and targets. Nothing here reaches a service, except
//! the tests in [`checks`].

pub mod checks;
mod conflicts;
mod connect;
mod engine;
pub mod jobs;

use std::{any::Any, sync::Arc};

use forebay_core::connector::NameKind;
use forebay_core::engine::{AckMode, ConsumerSpec, DedupRule, LaneSpec, SharedLane};
use forebay_core::settings::SettingError;
use forebay_core::{Source, Target};
use forebay_jobs::{Setup, Trigger};
use forebay_rows::RowSpec;
use forebay_spark::SparkLane;
use indexmap::IndexSet;

pub use self::conflicts::real_path;
pub use self::connect::{
    change_log, csv_dialect, destination, is_for_spark, lake_table, row_spec, service, source,
    table, template,
};
use crate::Failure;
use crate::catalog::inbox::Inbox;
use crate::config::{AckWhen, Config, ConsumerConfig, LaneConfig, TRIGGER};

const PARTIAL_WINDOWS: &str = "other nodes read this source too, so each window holds only this \
    node's rows, and the target gets one from each node. For whole windows run one node, or make \
    Spark the `engine` and list the `nodes` on its connection";

/// A consumer with its source and targets made.
#[derive(Clone)]
pub struct ConsumerPlan {
    pub config: ConsumerConfig,
    pub source: Arc<dyn Source>,
    /// One for each of the config's lanes.
    pub targets: Vec<Arc<dyn Target>>,
    /// For each of them, its [`LaneSpec::shared_as`].
    pub shared_as: Vec<Option<SharedLane>>,
    pub dead_letters_to: Option<Arc<dyn Target>>,
    /// Whether one Spark query runs its windows over several nodes.
    pub has_shared_engine: bool,
    /// What the run queue needs, if this is the trigger.
    pub jobs: Option<Arc<Setup>>,
    /// See [`Config::fingerprint`].
    pub fingerprint: u64,
    /// The names of all consumers in the config, this one included.
    pub consumer_names: Vec<String>,
}

impl ConsumerPlan {
    // The node hands these three to its server and to its run queue.
    pub fn inbox(&self) -> Option<Arc<Inbox>> {
        (self.source.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    pub fn spark_lanes(&self) -> impl Iterator<Item = &SparkLane> {
        self.targets_of_type()
    }

    pub fn run_queue(&self) -> Option<&Trigger> {
        self.targets_of_type().next()
    }

    fn targets_of_type<T: Target>(&self) -> impl Iterator<Item = &T> {
        self.targets.iter().filter_map(|target| (target.as_ref() as &dyn Any).downcast_ref())
    }

    /// Whether the user's own query reads this target, through the server.
    pub fn is_read_by_query(&self, target: &str) -> bool {
        let lane = self.config.lanes.iter().find(|lane| lane.name == target);
        lane.and_then(|lane| lane.address.built_in_name_kind()) == Some(NameKind::Route)
    }

    /// Whether each node would have windows of its own rows alone.
    pub fn has_partial_windows(&self, lane: &LaneConfig) -> bool {
        lane.has("window") && !self.has_shared_engine
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let of_spark: IndexSet<_> = self.spark_lanes().flat_map(|lane| &lane.warnings).collect();
        let place = |warning| format!("in the consumer `{}`, {warning}", self.config.name);
        self.config.warnings().chain(of_spark.into_iter().map(place))
    }

    pub fn spec(&self) -> ConsumerSpec {
        let config = &self.config;
        let mut spec = ConsumerSpec::new(&config.name, &config.from.shown, self.source.clone());
        let lanes = config.lanes.iter().zip(&self.targets).zip(&self.shared_as);
        let lanes = lanes.map(|((lane, target), shared_as)| LaneSpec {
            shared_as: shared_as.clone(),
            name: lane.name.clone(),
            address: lane.address.shown.clone(),
            target: target.clone(),
            batch: lane.batch,
            preprocessor: config.preprocessor(lane),
        });
        spec.lanes = lanes.collect();
        let address = config.dead_letters_to.as_ref().map(|to| to.address.shown.clone());
        spec.dead_letters_to = address.zip(self.dead_letters_to.clone());
        let is_partial = config.lanes.iter().any(|lane| self.has_partial_windows(lane));
        spec.warning_if_shared = is_partial.then(|| PARTIAL_WINDOWS.to_owned());
        if config.ack == AckWhen::Delivered {
            spec.ack = AckMode::Delivered;
        }
        let (header, property) = (config.dedup.header.clone(), config.dedup.property.clone());
        spec.dedup.rule = header.map(DedupRule::Header).or(property.map(DedupRule::Property));
        spec.dedup.window = config.dedup.window.map_or(spec.dedup.window, |span| span.0);
        spec.dedup.max_ids = config.dedup.max_ids.map_or(spec.dedup.max_ids, usize::from);
        spec.max_in_flight =
            config.source_limits.max_in_flight.map_or(spec.max_in_flight, usize::from);
        spec.max_messages = config.source_limits.max_messages.map(usize::from);
        spec.max_message_bytes = config.max_message_bytes;
        spec.needs_even_partitions = config.lanes.iter().any(|lane| lane.has("watermark"));
        spec.spool_max_bytes = config.spool_max_bytes();
        if let Some(keep) = config.spool.keep {
            (spec.spool_keep, spec.spool_keep_bytes) = (keep.0, u64::MAX);
        }
        (spec.fingerprint, spec.warnings) = (self.fingerprint, self.warnings().collect());
        spec.watchdog = config.watchdog.unwrap_or(spec.watchdog);
        spec
    }
}

/// A route's offsets cover the messages of the other routes too. So they hold only for a node that
/// sends each message to the same route, and their name has whatever decides that.
fn shared(config: &Config, lane: &LaneConfig) -> SharedLane {
    let mut name = lane.name.clone();
    if let Ok(Some(template)) = template(config, lane) {
        let settings = lane.row_settings().table;
        let select = settings.get("select").and_then(|it| it.as_array()).into_iter().flatten();
        let formulas = select.filter_map(|item| {
            let (formula, column) = item.as_str()?.trim().rsplit_once(char::is_whitespace)?;
            let is_named = |it: &String| it.eq_ignore_ascii_case(column.trim_matches(['"', '`']));
            template.columns.iter().any(is_named).then_some(formula)
        });
        let routing: String = formulas.chain([lane.address.name.as_str()]).collect();
        name += &format!(" {:08x}", crc32fast::hash(routing.as_bytes()));
    }
    SharedLane { name, settings: config.row_digest(lane) }
}

/// Makes the trigger's jobs.
pub type MakeJobs<'a> = &'a dyn Fn() -> Result<Setup, Failure>;

pub fn consumer(config: &Config, name: &str) -> Result<ConsumerPlan, Failure> {
    consumer_with(config, name, &|| jobs::setup(config, true))
}

pub fn consumer_with(config: &Config, name: &str, jobs: MakeJobs) -> Result<ConsumerPlan, Failure> {
    let consumer = config.consumer(name)?;
    // Before any file is read, so that the next reload sees a change that is made meanwhile.
    let fingerprint = config.fingerprint(&consumer);
    let jobs = if name == TRIGGER { Some(Arc::new(jobs()?)) } else { None };
    let source = source(config, &consumer).map_err(|error| config.explain(error))?;
    let targets = targets(config, &consumer).map_err(|error| config.explain(error))?;
    let dead_letters_to = dead_letter_target(config, &consumer).map_err(|it| config.explain(it))?;
    // Rows in an open window are not in the target.
    let shared_as = consumer.lanes.iter().zip(&targets).map(|(lane, target)| {
        (target.keeps_offsets() && !lane.has("window")).then(|| shared(config, lane))
    });
    let has_nodes = |name: &String| config.document.get(&["connections", name, "nodes"]).is_some();
    Ok(ConsumerPlan {
        shared_as: shared_as.collect(),
        has_shared_engine: consumer.engine.iter().any(has_nodes),
        consumer_names: config.consumer_names.clone(),
        config: consumer,
        source,
        targets,
        dead_letters_to,
        jobs,
        fingerprint,
    })
}

fn dead_letter_target(
    config: &Config,
    consumer: &ConsumerConfig,
) -> Result<Option<Arc<dyn Target>>, SettingError> {
    let Some(to) = &consumer.dead_letters_to else { return Ok(None) };
    conflicts::check_dead_letter_target(config, consumer, to)?;
    let rows =
        RowSpec::parse_routed(&to.row_settings(), &config.schemas()?, &consumer.from.shown, &[]);
    connect::target(config, consumer, to, rows.map_err(|error| to.locate(error))?).map(Some)
}

fn targets(
    config: &Config,
    consumer: &ConsumerConfig,
) -> Result<Vec<Arc<dyn Target>>, SettingError> {
    consumer.check_keyed_keys()?;
    let engine = engine::SparkEngine::of(config, consumer)?;
    let target = |lane| {
        let rows = row_spec(config, consumer, lane)?;
        connect::check_key(config, lane, &rows)?;
        let target = match engine.as_ref().filter(|_| engine::runs(lane)) {
            Some(engine) => engine.target(consumer, lane, rows)?,
            None => connect::target(config, consumer, lane, rows)?,
        };
        conflicts::check_target(config, consumer, lane).map(|()| target)
    };
    consumer.lanes.iter().map(target).collect()
}

/// Validates the whole config, and returns each consumer that can be made here. One that is not
/// `needed`, and a connection that only such consumers use, may lack what its references name.
pub fn all(config: &Config, needed: &[String]) -> Result<Vec<ConsumerPlan>, Failure> {
    all_with(config, needed, &|| jobs::setup(config, true))
}

pub fn all_with(
    config: &Config,
    needed: &[String],
    jobs: MakeJobs,
) -> Result<Vec<ConsumerPlan>, Failure> {
    let has_references = |name: &str| config.can_resolve(&["connections", name]);
    for name in config.connection_names.iter().filter(|name| has_references(name)) {
        service(config, name).map_err(|error| config.explain(error))?;
    }
    let mut plans = Vec::new();
    for name in &config.consumer_names {
        if !needed.contains(name) {
            if name == TRIGGER || !config.can_resolve(&["consumers", name]) {
                continue;
            }
            let consumer = config.consumer(name)?;
            let used = consumer.addresses().map(|address| &address.prefix);
            if !used.chain(&consumer.engine).all(|name| has_references(name)) {
                continue;
            }
        }
        plans.push(consumer_with(config, name, jobs)?);
    }
    Ok(plans)
}
