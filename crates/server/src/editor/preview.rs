//! The rows that messages would give under settings that are not saved.

use base64::{Engine, prelude::BASE64_STANDARD};
use forebay_core::{Batch, Header, Message, Record, Rejection, Timestamp, blocking};
use forebay_node::config::{Config, ConsumerConfig, Mode};
use forebay_node::plan::checks;
use forebay_node::sample::FROM_SPOOL_OR_SOURCE;
use forebay_node::{Failure, plan, sample, schemas};
use forebay_rows::{Outline, RowSpec, SchemaSettings, StoredSchema};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::edit::{Proposal, Settings};
use crate::{ApiError, App, Json, Reply, Rows};

const BODY_BYTES: usize = 16 << 20;
/// Peeked messages come back with each later request, so they have to fit into one.
const PEEKED_BYTES: usize = BODY_BYTES / 4;
const MAX_MESSAGES: usize = 100;
const SHOWN_ROWS: usize = 100;

/// It has one of `sample`, `messages` and `peek`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PreviewRequest {
    /// The saved consumer that the settings change, if any.
    name: Option<String>,
    /// A consumer's table. `to` is ignored, and `from` is needed only to peek.
    settings: Settings,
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

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct SampleMessage {
    /// The body, if it is UTF-8.
    text: Option<String>,
    /// The body, if it is not.
    base64: Option<String>,
    headers: IndexMap<String, String>,
    properties: IndexMap<String, String>,
    key: Option<String>,
    message_id: Option<String>,
    published_at: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Preview {
    /// `sample`, `messages`, `spool` or `source`.
    origin: &'static str,
    messages: Vec<SampleMessage>,
    /// The first hundred.
    #[serde(flatten)]
    rows: Rows,
    row_count: u64,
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

impl SampleMessage {
    fn of(message: &Message) -> Self {
        let as_text = |headers: &[Header]| {
            headers.iter().map(|it| (it.name.clone(), it.value.to_text().into_owned())).collect()
        };
        let body = message.body.as_deref();
        let text = body.and_then(|body| str::from_utf8(body).ok());
        Self {
            text: text.map(String::from),
            base64: body.filter(|_| text.is_none()).map(|body| BASE64_STANDARD.encode(body)),
            headers: as_text(&message.headers),
            properties: as_text(&message.properties),
            key: message.key.as_deref().map(|key| String::from_utf8_lossy(key).into_owned()),
            message_id: message.id.clone(),
            published_at: message.published_at.map(|time| time.to_string()),
        }
    }

    fn into_message(self) -> Result<Message, ApiError> {
        let binary = self.base64.map(|text| BASE64_STANDARD.decode(text)).transpose();
        let binary =
            binary.map_err(|_| ApiError::invalid("this is not base64").field("messages"))?;
        let headers = |texts: IndexMap<String, String>| {
            texts.into_iter().map(|(name, text)| Header::new(name, text)).collect()
        };
        let mut message = Message::default();
        message.body = self.text.map(Into::into).or(binary.map(Into::into));
        (message.headers, message.properties) = (headers(self.headers), headers(self.properties));
        (message.key, message.id) = (self.key.map(Into::into), self.message_id);
        message.published_at = self.published_at.as_deref().and_then(Timestamp::parse);
        Ok(message)
    }
}

/// The rows are those before any window or engine, and no target is made.
fn propose(proposal: &mut Proposal, mut settings: Settings, peeks: bool) -> Result<(), ApiError> {
    settings.retain(|key, _| {
        key != "to" && !key.starts_with("dead_letters_") && (peeks || key != "from")
    });
    let mut table = proposal.admit("Consumer", settings)?.value;
    if let Some(table) = table.as_object_mut() {
        table.retain(|key, _| !["watermark", "window", "engine"].contains(&key.as_str()));
        table.insert("to".into(), json!(["file:preview.jsonl"]));
        if !peeks {
            table.insert("from".into(), "file:sample".into());
        }
    }
    proposal.set(Some(&table))
}

pub async fn preview(app: App, Json(body): Json<PreviewRequest, BODY_BYTES>) -> Reply<Preview> {
    let mut proposal = Proposal::of_trial(&app, "consumers", body.name.as_deref())?;
    propose(&mut proposal, body.settings, body.peek)?;
    let config = proposal.draft.config()?;
    let read = || {
        let consumer = config.consumer(proposal.name())?;
        let spec = plan::row_spec(&config, &consumer, &consumer.lanes[0]);
        Ok((spec.map_err(|error| config.explain(error))?, consumer))
    };
    let (spec, consumer) = blocking(read).map_err(|failure| proposal.locate(failure))?;
    let (origin, records) = match (body.sample, body.messages, body.peek) {
        (Some(text), None, false) => {
            ("sample", sample::numbered([(Message::new(spec.body_of(&text)), None)]))
        }
        (None, Some(messages), false) => {
            let messages =
                messages.into_iter().take(MAX_MESSAGES).map(|it| Ok((it.into_message()?, None)));
            ("messages", sample::numbered(messages.collect::<Result<Vec<_>, ApiError>>()?))
        }
        (None, None, true) => peek(&proposal, &config, &consumer, body.allow_redelivery).await?,
        _ => {
            let remedy = "give one of `sample`, `messages` and `peek`";
            return Err(ApiError::invalid(remedy).field("sample"));
        }
    };
    Ok(Json(decode(&config, &consumer, &spec, (origin, records)).await?))
}

async fn peek(
    proposal: &Proposal,
    config: &Config,
    consumer: &ConsumerConfig,
    allow_redelivery: bool,
) -> Result<(&'static str, Vec<Record>), ApiError> {
    let (saved, from) = (&proposal.saved, &consumer.from.shown);
    if saved.consumer(&consumer.name).is_ok_and(|saved| saved.from.shown == *from)
        && let Some(records) =
            blocking(|| sample::spooled(saved, &consumer.name, FROM_SPOOL_OR_SOURCE))?
    {
        return Ok(("spool", within_size(records.into_iter().map(|it| (it.message, it.defect)))));
    }
    let source = blocking(|| plan::source(config, consumer));
    let source = source.map_err(|error| proposal.locate(config.explain(error)))?;
    if !allow_redelivery && checks::peek_is_a_delivery(&*source).await {
        let cost = ApiError::conflict(sample::cost_of_peek(from));
        return Err(cost.field("allow_redelivery"));
    }
    let messages = checks::in_time(source.peek(FROM_SPOOL_OR_SOURCE)).await;
    let messages = messages.map_err(ApiError::unreachable)?;
    Ok(("source", within_size(messages.into_iter().map(|message| (message, None)))))
}

/// Numbers the first message, and those after it that fit in `PEEKED_BYTES`.
fn within_size(messages: impl Iterator<Item = (Message, Option<String>)>) -> Vec<Record> {
    let mut size_bytes = 0;
    let fitting = messages.enumerate().take_while(|(index, (message, _))| {
        size_bytes += message.size_bytes();
        *index == 0 || size_bytes <= PEEKED_BYTES
    });
    sample::numbered(fitting.map(|(_, message)| message))
}

async fn decode(
    config: &Config,
    consumer: &ConsumerConfig,
    spec: &RowSpec,
    (origin, records): (&'static str, Vec<Record>),
) -> Result<Preview, Failure> {
    let messages = records.iter().map(|record| SampleMessage::of(&record.message)).collect();
    let batch =
        sample::batch_of(records).with_preprocessor(consumer.preprocessor(&consumer.lanes[0]));
    let mut rows = Rows::default();
    let outcome = sample::decode(spec, &batch, |new| {
        let room = SHOWN_ROWS - rows.rows.len();
        Ok(rows.push(&new.batch.slice(0, room.min(new.batch.num_rows())))?)
    });
    let outcome = outcome.await?;
    let rejected = |(message, it): (u64, Rejection)| Rejected { message, reason: it.reason };
    Ok(Preview {
        origin,
        messages,
        rows,
        row_count: outcome.rows,
        rescued: outcome.rescued,
        rejections: outcome.rejections.into_iter().map(rejected).collect(),
        tree: spec.outline(&batch).await?,
        inferred: match spec.mode() {
            Mode::Payload => infer(config, consumer, &batch).await,
            _ => None,
        },
    })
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
