//! What each lane guarantees, and tests of whether addresses can be used. They take no message.

use std::time::Duration;

use forebay_core::{Cause, Fault, Guarantee, Source, Target};
use futures::FutureExt;
use futures::future::join_all;
use schemars::JsonSchema;
use serde::Serialize;

use super::ConsumerPlan;
use crate::config::{AckWhen, Config};
use crate::tables::LaneTable;

const LONGEST_TEST: Duration = Duration::from_secs(30);

#[derive(Serialize, JsonSchema)]
pub struct LaneReport {
    pub name: String,
    pub address: String,
    pub mode: &'static str,
    /// `exactly once` or `at least once`.
    pub guarantee: &'static str,
    /// Why it is not exactly once.
    pub reason: Option<&'static str>,
    /// The guarantee when several nodes run the consumer, or `partial windows`.
    pub several_nodes: &'static str,
    pub several_nodes_reason: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
pub struct Test {
    pub subject: String,
    pub ok: bool,
    #[schemars(with = "Option<String>")]
    pub cause: Option<Cause>,
    pub error: Option<String>,
}

impl Test {
    pub async fn run(subject: String, test: impl Future<Output = Result<(), Fault>>) -> Self {
        let fault = in_time(test).await.err();
        let cause = fault.as_ref().and_then(|fault| fault.cause);
        Self { subject, ok: fault.is_none(), cause, error: fault.map(|fault| fault.message) }
    }
}

pub async fn in_time<T>(call: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    forebay_core::network::within(LONGEST_TEST, "the service", call).await?
}

/// Tests the source, every target and whether it can take the schema, and a trigger's result topics.
pub async fn test_endpoints(config: &Config, plan: &ConsumerPlan) -> Vec<Test> {
    let ConsumerPlan { config: consumer, source, targets, .. } = plan;
    let mut tests =
        vec![Test::run(format!("{} from {}", consumer.name, consumer.from.shown), source.test())];
    for (lane, target) in consumer.lanes.iter().zip(targets) {
        let test = async {
            target.test().await?;
            if let Ok(spec) = super::row_spec(config, consumer, lane) {
                spec.test_registry().await?;
            }
            // What keeps the lane's own data from being read shows in status.
            for table in LaneTable::all(config, consumer, lane).unwrap_or_default() {
                table.check().await?;
            }
            Ok(())
        };
        tests.push(Test::run(format!("{} to {}", consumer.name, lane.name), test.boxed()));
    }
    if let Some(target) = &plan.dead_letters_to {
        tests.push(Test::run(format!("{} dead letters", consumer.name), target.test()));
    }
    if let Some(jobs) = &plan.jobs {
        for (key, topic) in [("success", &jobs.success), ("failure", &jobs.failure)] {
            let Some(topic) = topic else { continue };
            let subject = format!("{key} results to {}", topic.address);
            let test = async {
                let (prefix, name) = topic.address.split_once(':').unwrap_or_default();
                if prefix == consumer.from.prefix && source.is_fed_by(name).await {
                    return Err(Fault::halt(super::jobs::feeds_requests().to_string()));
                }
                topic.destination.test().await
            };
            tests.push(Test::run(subject, test.boxed()));
        }
    }
    join_all(tests).await
}

pub fn guarantees(plan: &ConsumerPlan) -> Vec<LaneReport> {
    let word = |reason: Option<_>| if reason.is_none() { "exactly once" } else { "at least once" };
    let lanes = plan.config.lanes.iter().zip(&plan.targets).zip(&plan.shared_as);
    let targets = lanes.map(|((lane, target), shared_as)| {
        let unshared = why_nodes_may_repeat(plan, shared_as.is_some());
        let reason = why_it_may_repeat(plan, target.as_ref(), unshared.is_none());
        let (several_nodes, several_nodes_reason) = match reason.or(unshared) {
            _ if plan.has_partial_windows(lane) => (
                "partial windows",
                Some("each node has its own; Spark as the `engine` can join them"),
            ),
            reason => (word(reason), reason),
        };
        LaneReport {
            name: lane.name.clone(),
            address: lane.address.shown.clone(),
            mode: lane.mode.into_str(),
            guarantee: word(reason),
            reason,
            several_nodes,
            several_nodes_reason,
        }
    });
    targets.collect()
}

/// Asks the broker, since one address may be a queue or a stream.
pub async fn peek_is_a_delivery(source: &dyn Source) -> bool {
    if source.peek_is_a_delivery() {
        // The peek itself reports a fault.
        let _ = in_time(source.test()).await;
    }
    source.peek_is_a_delivery()
}

pub fn has_ids(plan: &ConsumerPlan) -> bool {
    let dedup = &plan.config.dedup;
    plan.source.identifies_messages() || dedup.header.is_some() || dedup.property.is_some()
}

fn why_nodes_may_repeat(plan: &ConsumerPlan, keeps_offsets: bool) -> Option<&'static str> {
    match (plan.source.shares_offsets(), keeps_offsets) {
        (false, _) => Some("the source has no offsets that nodes share"),
        (_, false) => Some("the target keeps no offsets"),
        _ => None,
    }
}

fn why_it_may_repeat(
    plan: &ConsumerPlan,
    target: &dyn Target,
    has_offsets: bool,
) -> Option<&'static str> {
    match target.traits().guarantee {
        Guarantee::AtLeastOnce => Some("the target may get a message again after a crash"),
        Guarantee::RepeatsWholeBatches => Some("a repeated batch has the same idempotency key"),
        Guarantee::ExactlyOnce if plan.config.ack == AckWhen::Delivered && !has_offsets => {
            Some("with ack = \"delivered\" the spool is not relied on to last")
        }
        Guarantee::ExactlyOnce if !has_ids(plan) => {
            Some("the source has no ids; `dedup` can name one")
        }
        Guarantee::ExactlyOnce => None,
    }
}
