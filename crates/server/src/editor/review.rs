//! What saving a consumer would lose, strand or inherit, so that a form can say so beforehand.

use std::time::Duration;

use forebay_core::engine::{LanePhase, unpaired_lanes};
use forebay_core::units::counted;
use forebay_core::{Record, blocking};
use forebay_node::config::{Config, LaneConfig, Mode};
use forebay_node::plan::{self, ConsumerPlan, checks};
use forebay_node::sample::{self, FROM_SPOOL_OR_SOURCE};
use forebay_rows::LaneStatus;
use schemars::JsonSchema;
use serde::Serialize;

use super::sample::{LaneRows, spooled, unknown_names, within_size};
use crate::Rows;

const PEEK_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Default, Serialize, JsonSchema)]
pub struct Review {
    /// What would go wrong for the sample's messages, or for those in the spool.
    consequences: Vec<String>,
    /// For a new consumer, the earlier one whose place and columns it would go on with.
    predecessor: Option<Predecessor>,
}

#[derive(Serialize, JsonSchema)]
struct Predecessor {
    name: String,
    received: u64,
}

impl Review {
    /// Without `records`, it takes the spool's, or the source's if a peek costs nothing.
    pub async fn of(
        saved: &Config,
        config: &Config,
        plan: &ConsumerPlan,
        records: Vec<Record>,
    ) -> Self {
        let (mut review, name) = (Self::default(), &plan.config.name);
        if saved.consumer_names.contains(name) {
            let lanes = blocking(|| config.folder.stored_status(name)).targets;
            let unpaired = unpaired_lanes(&plan.spec().lanes, lanes, |it| it.open_windows > 0);
            review.consequences.extend(unpaired.iter().filter_map(stranding));
        } else if let Some(name) = blocking(|| config.folder.predecessor(plan)) {
            let received = blocking(|| config.folder.stored_status(&name)).received;
            review.predecessor = Some(Predecessor { name, received });
        }
        review.consequences.extend(plan.config.lanes.iter().filter_map(unmasking));
        let lanes = Vec::from_iter(plan.config.lanes.iter().filter(|it| it.mode == Mode::Payload));
        let is_wanted = records.is_empty() && !lanes.is_empty();
        let records = if is_wanted { find_sample(saved, plan).await } else { records };
        for lane in lanes.into_iter().filter(|_| !records.is_empty()) {
            let found = try_lane(config, plan, lane, &records).await;
            review.consequences.extend(found.into_iter().map(|it| format!("`{}` {it}", lane.name)));
        }
        review
    }
}

fn unmasking(LaneConfig { name, unmasked, .. }: &LaneConfig) -> Option<String> {
    (!unmasked.is_empty()).then(|| {
        let fields = unmasked.join("`, `");
        format!(
            "`{name}` would get `{fields}` unmasked, since its own masks replace the consumer's"
        )
    })
}

fn stranding(lane: &LaneStatus) -> Option<String> {
    let held = [
        (lane.pending, "undelivered message"),
        (lane.dead_letters, "dead letter"),
        (lane.stages.open_windows, "open window"),
    ];
    let held = held.into_iter().filter(|it| it.0 > 0).map(|(count, noun)| counted(count, noun));
    let held = held.reduce(|all, more| format!("{all} and {more}"))?;
    (lane.state != LanePhase::Removed).then(|| {
        format!(
            "`{}` has {held}, which no target would get. If another address takes its place, save \
             and start with that change alone first",
            lane.name
        )
    })
}

async fn find_sample(saved: &Config, plan: &ConsumerPlan) -> Vec<Record> {
    if let Ok(Some(records)) = spooled(saved, &plan.config) {
        return records;
    }
    let peek = async {
        let is_free = !checks::peek_is_a_delivery(&*plan.source).await;
        if is_free { plan.source.peek(FROM_SPOOL_OR_SOURCE).await.ok() } else { None }
    };
    let messages = tokio::time::timeout(PEEK_PATIENCE, peek).await.ok().flatten();
    within_size(messages.into_iter().flatten().map(|message| (message, None)))
}

async fn try_lane(
    config: &Config,
    plan: &ConsumerPlan,
    lane: &LaneConfig,
    records: &[Record],
) -> Vec<String> {
    let consumer = &plan.config;
    let batch = sample::batch_of(records.to_vec()).with_preprocessor(consumer.preprocessor(lane));
    // What keeps the rows from being made at all is for the tests of the ends to report.
    let Ok(LaneRows { rows, outcome, .. }) = LaneRows::of(config, (consumer, lane), &batch).await
    else {
        return Vec::new();
    };
    let sample = counted(records.len() as u64, "sample message");
    let misspelt = unknown_names(&batch).map(|text| format!("in {sample}: {text}")).into_iter();
    match outcome.rejections.first() {
        Some((_, first)) if outcome.rejections.len() == records.len() => {
            return vec![format!("would get only dead letters from {sample}: {}", first.reason)];
        }
        _ if outcome.rows == 0 && outcome.filtered == 0 => {
            return vec![format!("would get no row from {sample}; check the row path")];
        }
        _ if outcome.rows == 0 => return misspelt.collect(),
        _ => {}
    }
    let is_declared =
        plan::row_spec(config, consumer, lane).is_ok_and(|it| it.declared_schema().is_some());
    let empty = is_declared.then(|| empty_columns(&rows)).flatten();
    let empty = empty.map(|names| {
        format!("would get only nulls in `{names}`; check the row path and the columns' paths")
    });
    let unknown = unknown_partitions(lane, &rows).filter(|_| !lane.has("window"));
    let unknown =
        unknown.map(|name| format!("is partitioned by `{name}`, which no sample row has"));
    misspelt.chain(empty).chain(unknown).collect()
}

/// A few may be rightly null in a small sample, but not half of them.
fn empty_columns(Rows { columns, rows }: &Rows) -> Option<String> {
    let own = Vec::from_iter(columns.iter().enumerate().filter(|it| !it.1.name.starts_with('_')));
    let empty = own.iter().filter(|(index, _)| rows.iter().all(|row| row[*index].is_none()));
    let empty = Vec::from_iter(empty.map(|(_, column)| column.name.as_str()));
    (empty.len() * 2 >= own.len().max(1)).then(|| empty.join("`, `"))
}

fn unknown_partitions<'a>(lane: &'a LaneConfig, rows: &'a Rows) -> impl Iterator<Item = &'a str> {
    let written = lane.address.options.table.get("partition_by").and_then(|it| it.as_array());
    // It may be written as `day(at)` or `bucket(4, id)`.
    let column_of =
        |text: &'a str| text.trim_end_matches([')', ' ']).rsplit(['(', ',']).next().map(str::trim);
    let names = written.into_iter().flatten().filter_map(move |it| column_of(it.as_str()?));
    names.filter(|name| {
        !name.starts_with('_') && !rows.columns.iter().any(|it| it.name.eq_ignore_ascii_case(name))
    })
}
