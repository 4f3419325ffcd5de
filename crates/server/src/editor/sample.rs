//! Messages that a form tries its settings on, and the rows that one target would get of them.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use forebay_core::{Batch, Header, Message, Outcome, Record, Timestamp, blocking};
use forebay_node::config::{Config, ConsumerConfig, LaneConfig};
use forebay_node::sample::{self, FROM_SPOOL_OR_SOURCE};
use forebay_node::tables::{self, LaneTable};
use forebay_node::{Failure, plan};
use forebay_rows::StoredSchema;
use forebay_stores::Survey;
use forebay_stores::routed::{Parts, Routing};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{ApiError, Rows};

pub const BODY_BYTES: usize = 16 << 20;
/// Peeked messages come back with each later request, so they have to fit into one.
const PEEKED_BYTES: usize = BODY_BYTES / 4;
const MAX_MESSAGES: usize = 100;
const SHOWN_ROWS: usize = 100;
/// Past this, rows go by what the lane remembers of its target.
const TARGET_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SampleMessage {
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

impl SampleMessage {
    pub fn of(message: &Message) -> Self {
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

pub fn records_of(messages: Vec<SampleMessage>) -> Result<Vec<Record>, ApiError> {
    let messages = messages.into_iter().take(MAX_MESSAGES).map(|it| Ok((it.into_message()?, None)));
    Ok(sample::numbered(messages.collect::<Result<Vec<_>, ApiError>>()?))
}

/// The newest messages in the spool of a saved consumer, if its source stays the same.
pub fn spooled(saved: &Config, consumer: &ConsumerConfig) -> Result<Option<Vec<Record>>, Failure> {
    if !saved.consumer(&consumer.name).is_ok_and(|saved| saved.from.shown == consumer.from.shown) {
        return Ok(None);
    }
    let records = blocking(|| sample::spooled(saved, &consumer.name, FROM_SPOOL_OR_SOURCE))?;
    Ok(records.map(|all| within_size(all.into_iter().map(|it| (it.message, it.defect)))))
}

/// Numbers the first message, and those after it that fit in `PEEKED_BYTES`.
pub fn within_size(messages: impl Iterator<Item = (Message, Option<String>)>) -> Vec<Record> {
    let mut size_bytes = 0;
    let fitting = messages.enumerate().take_while(|(index, (message, _))| {
        size_bytes += message.size_bytes();
        *index == 0 || size_bytes <= PEEKED_BYTES
    });
    sample::numbered(fitting.map(|(_, message)| message))
}

/// What one target would get, before any window.
#[derive(Default)]
pub struct LaneRows {
    /// The first hundred.
    pub rows: Rows,
    /// For each of those, its route's address, if the target has routes.
    pub routes: Vec<String>,
    pub outcome: Outcome,
}

/// Of a batch that has been read, the names in `where`, `mask` and `select` that no row had.
pub fn unknown_names(batch: &Batch) -> Option<String> {
    let mut notices = batch.notices().list().into_iter();
    notices.find(|it| it.kind == "absent_fields").map(|it| it.message)
}

impl LaneRows {
    /// It goes by the columns that the lane and its target have already, as a run would.
    pub async fn of(
        config: &Config,
        (consumer, lane): (&ConsumerConfig, &LaneConfig),
        batch: &Batch,
    ) -> Result<Self, Failure> {
        let mut found = Self::default();
        let Some(template) = plan::template(config, lane).map_err(|it| config.explain(it))? else {
            let table = blocking(|| LaneTable::open(config, consumer, lane, None))?;
            found.outcome = found.add(&table, batch).await?;
            return Ok(found);
        };
        let spec = plan::row_spec(config, consumer, lane).map_err(|it| config.explain(it))?;
        let stored = StoredSchema::read(&blocking(|| tables::lane_state(config, consumer, lane))?)?;
        let routing = Routing { template, spec, max_routes: lane.max_routes };
        let Parts { by_name, mut outcome, .. } = routing.share_out(batch, &stored).await?;
        outcome.rejections.extend(batch.early_rejections());
        for (name, part) in by_name {
            let table =
                blocking(|| LaneTable::open(config, consumer, lane, Some((&name, &part.route))))?;
            let own =
                found.add(&table, &batch.part(&name, batch.mark(), part.records.into())).await?;
            found.routes.resize(found.rows.rows.len(), table.label(lane));
            (outcome.rows, outcome.rescued) =
                (outcome.rows + own.rows, outcome.rescued + own.rescued);
            outcome.rejections.extend(own.rejections);
        }
        outcome.rejections.sort_by_key(|(seq, _)| *seq);
        outcome.rejections.dedup_by_key(|(seq, _)| *seq);
        Ok(Self { outcome, ..found })
    }

    async fn add(&mut self, table: &LaneTable, batch: &Batch) -> Result<Outcome, Failure> {
        let schema = timeout(TARGET_PATIENCE, table.target_schema(Survey::Nothing)).await;
        let (schema, rows) = (schema.ok().and_then(Result::ok).flatten(), &mut self.rows);
        let batch = batch.clone().with_state(table.state.clone());
        sample::drain(&mut table.pipeline(&batch, schema), &batch, |new| {
            let room = SHOWN_ROWS - rows.rows.len();
            Ok(rows.push(&new.batch.slice(0, room.min(new.batch.num_rows())))?)
        })
        .await
    }
}
