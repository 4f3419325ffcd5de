//! Turns the config's addresses into sources and targets. Nothing here reaches a service, except
//! the tests in [`checks`].

pub mod checks;
mod conflicts;
mod connect;
mod engine;
pub mod jobs;

use std::{any::Any, sync::Arc};

use forebay_core::connector::NameKind;
use forebay_core::engine::{AckMode, ConsumerSpec, DedupRule, LaneSpec};
use forebay_core::settings::SettingError;
use forebay_core::{Source, Target};
use forebay_jobs::{Setup, Trigger};
use forebay_spark::SparkLane;
use indexmap::IndexSet;

pub use self::conflicts::real_path;
pub use self::connect::{
    change_log, csv_dialect, destination, is_for_spark, lake_table, row_spec, service, source,
    table, template,
};
use crate::Failure;
use crate::catalog::inbox::Inbox;
use crate::config::{AckWhen, Config, ConsumerConfig, TRIGGER};

/// A consumer with its source and targets made.
#[derive(Clone)]
pub struct ConsumerPlan {
    pub config: ConsumerConfig,
    pub source: Arc<dyn Source>,
    /// One for each of the config's lanes.
    pub targets: Vec<Arc<dyn Target>>,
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

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let of_spark: IndexSet<_> = self.spark_lanes().flat_map(|lane| &lane.warnings).collect();
        let place = |warning| format!("in the consumer `{}`, {warning}", self.config.name);
        self.config.warnings().chain(of_spark.into_iter().map(place))
    }

    pub fn spec(&self) -> ConsumerSpec {
        let config = &self.config;
        let mut spec = ConsumerSpec::new(&config.name, &config.from.shown, self.source.clone());
        let lanes = config.lanes.iter().zip(&self.targets).map(|(lane, target)| LaneSpec {
            name: lane.name.clone(),
            address: lane.address.shown.clone(),
            target: target.clone(),
            batch: lane.batch,
            preprocessor: config.preprocessor(lane),
        });
        spec.lanes = lanes.collect();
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

pub fn consumer(config: &Config, name: &str) -> Result<ConsumerPlan, Failure> {
    let consumer = config.consumer(name)?;
    // Before any file is read, so that the next reload sees a change that is made meanwhile.
    let fingerprint = config.fingerprint(&consumer);
    let jobs = if name == TRIGGER { Some(Arc::new(jobs::setup(config, true)?)) } else { None };
    let source = source(config, &consumer).map_err(|error| config.explain(error))?;
    let targets = targets(config, &consumer).map_err(|error| config.explain(error))?;
    let consumer_names = config.consumer_names.clone();
    Ok(ConsumerPlan { config: consumer, source, targets, jobs, fingerprint, consumer_names })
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
            let targets = consumer.lanes.iter().map(|lane| &lane.address);
            let used = targets.chain([&consumer.from]).map(|address| &address.prefix);
            if !used.chain(&consumer.engine).all(|name| has_references(name)) {
                continue;
            }
        }
        plans.push(consumer(config, name)?);
    }
    Ok(plans)
}
