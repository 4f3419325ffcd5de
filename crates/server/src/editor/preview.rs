//! The rows that messages would give under settings that are not saved.

use forebay_core::{Batch, Message, Record, Rejection, blocking};
use forebay_node::config::{Config, ConsumerConfig, Key, Mode};
use forebay_node::plan::checks;
use forebay_node::sample::FROM_SPOOL_OR_SOURCE;
use forebay_node::tables::LaneTable;
use forebay_node::{Failure, plan, sample, schemas};
use forebay_rows::{Outline, RowSpec, SchemaSettings, StoredSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::edit::{Proposal, Settings};
use super::sample::{
    BODY_BYTES, LaneRows, SampleMessage, records_of, spooled, unknown_names, within_size,
};
use crate::{ApiError, App, Json, Reply, Rows};

/// It has one of `sample`, `messages` and `peek`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PreviewRequest {
    /// The saved consumer that the settings change, if any.
    name: Option<String>,
    /// A consumer's table. `to` is ignored, and `from` is needed only to peek.
    settings: Settings,
    /// One entry of `to`, as a table, whose own keys, routes and stored columns then count.
    target: Option<Settings>,
    /// The body of one message.
    sample: Option<String>,
    /// As an earlier preview returned them.
    messages: Option<Vec<SampleMessage>>,
    /// Take the spool's newest messages, or else those that wait at the source.
    #[serde(default)]
    peek: bool,
    /// Peek even where the broker counts that as a delivery.
    #[serde(default)]
    allow_redelivery: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Preview {
    /// `sample`, `messages`, `spool` or `source`.
    origin: &'static str,
    messages: Vec<SampleMessage>,
    /// The first hundred.
    #[serde(flatten)]
    rows: Rows,
    /// For each of those rows, the address that it goes to, if the target has routes.
    routes: Vec<String>,
    row_count: u64,
    /// How many messages `where` held back.
    filtered: u64,
    /// Says which names in `where`, `mask` and `select` no row has had.
    unknown_names: Option<String>,
    /// How many values went to `_rescued`.
    rescued: u64,
    /// The messages that would be dead letters.
    rejections: Vec<Rejected>,
    /// In payload mode, the shape of the messages.
    tree: Option<Outline>,
    /// In payload mode, a schema that takes these messages.
    inferred: Option<SchemaSettings>,
}

#[derive(Serialize, JsonSchema)]
struct Rejected {
    /// Its place in `messages`, from 1.
    message: u64,
    reason: String,
}

/// A consumer with one target, and how that makes its rows.
struct Trial {
    proposal: Proposal,
    config: Config,
    consumer: ConsumerConfig,
    spec: RowSpec,
}

impl Trial {
    /// The rows are those before any window or engine, and no target is made. Without
    /// `has_address`, only the target's keys that shape rows are taken.
    fn new(app: &App, asked: &PreviewRequest, has_address: bool) -> Result<Self, ApiError> {
        const LATER: [&str; 3] = ["watermark", "window", "engine"];
        let mut proposal = Proposal::of_trial(app, "consumers", asked.name.as_deref())?;
        let (mut settings, mut target) =
            (asked.settings.clone(), asked.target.clone().unwrap_or_default());
        settings.retain(|key, _| {
            key != "to" && !key.starts_with("dead_letters_") && (asked.peek || key != "from")
        });
        let row_keys = Key::table("RowSettings").names();
        target.retain(|key, _| {
            !LATER.contains(&&**key) && (has_address || row_keys.contains(&&**key))
        });
        settings.insert("to".into(), json!([target]));
        let mut table = proposal.admit("Consumer", settings)?.value;
        if let Some(table) = table.as_object_mut() {
            table.retain(|key, _| !LATER.contains(&key.as_str()));
            table.entry("from").or_insert("file:sample".into());
        }
        if !has_address {
            table["to"][0]["address"] = "file:preview.jsonl".into();
        }
        proposal.set(Some(&table))?;
        let config = proposal.draft.config()?;
        let read = || {
            let consumer = config.consumer(proposal.name())?;
            let (spec, lane) =
                (plan::row_spec(&config, &consumer, &consumer.lanes[0]), &consumer.lanes[0]);
            let spec = spec.map_err(|error| config.explain(error))?;
            LaneTable::all(&config, &consumer, lane).map(|_| (spec, consumer.clone()))
        };
        let (spec, consumer) = blocking(read).map_err(|failure| proposal.locate(failure))?;
        Ok(Self { proposal, config, consumer, spec })
    }

    async fn peek(&self, allow_redelivery: bool) -> Result<(&'static str, Vec<Record>), ApiError> {
        let Self { proposal, config, consumer, .. } = self;
        if let Some(records) = spooled(&proposal.saved, consumer)? {
            return Ok(("spool", records));
        }
        let source = blocking(|| plan::source(config, consumer));
        let source = source.map_err(|error| proposal.locate(config.explain(error)))?;
        if !allow_redelivery && checks::peek_is_a_delivery(&*source).await {
            let cost = ApiError::conflict(sample::cost_of_peek(&consumer.from.shown));
            return Err(cost.field("allow_redelivery"));
        }
        let messages = checks::in_time(source.peek(FROM_SPOOL_OR_SOURCE)).await;
        let messages = messages.map_err(ApiError::unreachable)?;
        Ok(("source", within_size(messages.into_iter().map(|message| (message, None)))))
    }

    async fn decode(&self, origin: &'static str, records: Vec<Record>) -> Result<Preview, Failure> {
        let (Self { config, consumer, spec, .. }, lane) = (self, &self.consumer.lanes[0]);
        let messages = records.iter().map(|record| SampleMessage::of(&record.message)).collect();
        let batch = sample::batch_of(records).with_preprocessor(consumer.preprocessor(lane));
        let LaneRows { rows, routes, outcome } =
            LaneRows::of(config, (consumer, lane), &batch).await?;
        let rejected = |(message, it): (u64, Rejection)| Rejected { message, reason: it.reason };
        Ok(Preview {
            origin,
            messages,
            rows,
            routes,
            row_count: outcome.rows,
            filtered: outcome.filtered,
            unknown_names: unknown_names(&batch),
            rescued: outcome.rescued,
            rejections: outcome.rejections.into_iter().map(rejected).collect(),
            tree: spec.outline(&batch).await?,
            inferred: match spec.mode() {
                Mode::Payload => infer(config, consumer, &batch).await,
                _ => None,
            },
        })
    }
}

pub async fn preview(app: App, Json(body): Json<PreviewRequest, BODY_BYTES>) -> Reply<Preview> {
    // An address that is half typed must not spoil the preview.
    let with_address = body.target.as_ref().and_then(|_| Trial::new(&app, &body, true).ok());
    let trial = with_address.map_or_else(|| Trial::new(&app, &body, false), Ok)?;
    let (origin, records) = match (body.sample, body.messages, body.peek) {
        (Some(text), None, false) => {
            ("sample", sample::numbered([(Message::new(trial.spec.body_of(&text)), None)]))
        }
        (None, Some(messages), false) => ("messages", records_of(messages)?),
        (None, None, true) => trial.peek(body.allow_redelivery).await?,
        _ => {
            let remedy = "give one of `sample`, `messages` and `peek`";
            return Err(ApiError::invalid(remedy).field("sample"));
        }
    };
    Ok(Json(trial.decode(origin, records).await?))
}

/// `None` also where the messages cannot be read without the declared schema, as bare Avro.
async fn infer(
    config: &Config,
    consumer: &ConsumerConfig,
    batch: &Batch,
) -> Option<SchemaSettings> {
    let lane = schemas::inferring(&consumer.lanes[0]);
    let spec = blocking(|| plan::row_spec(config, consumer, &lane)).ok()?;
    let outcome = sample::decode(&spec, batch, |_| Ok(())).await.ok()?;
    spec.columns_of(&StoredSchema::read(outcome.state.as_deref()?).ok()?)
}
