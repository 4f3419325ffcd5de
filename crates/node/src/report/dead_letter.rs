//! Dead letters and late rows. Reading them takes no lock, so it leaves a live consumer running.

use std::ops::Range;
use std::time::{Duration, Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use forebay_core::engine::{AdminError, DeadLetter, Snapshot, SpoolError};
use forebay_core::{Header, blocking};
use forebay_rows::{ConsumerStatus, LaneStatus};
use schemars::JsonSchema;
use serde::Serialize;

use crate::{Failure, data::DataFolder};

/// How long to wait for a live process to store the letters that its status counts.
const LONGEST_LAG: Duration = Duration::from_secs(5);

/// What a lane keeps in place of delivering it. Both kinds are stored as a [`DeadLetter`].
#[derive(Clone, Copy)]
pub struct Kind {
    pub count: fn(&LaneStatus) -> u64,
    /// Those of one lane that have these ids, oldest first.
    pub open: fn(&Snapshot, &str, Range<u64>) -> Result<Letters, AdminError>,
    /// Of one lane's newest, where an order can be bounded by it.
    pub last_id: fn(&Snapshot, &str) -> Option<u64>,
}

type Letters = Box<dyn Iterator<Item = Result<DeadLetter, SpoolError>>>;

pub const DEAD_LETTERS: Kind = Kind {
    count: |lane| lane.dead_letters,
    open: |snapshot, lane, ids| Ok(Box::new(snapshot.dead_letters(lane, ids)?)),
    last_id: |snapshot, lane| Some(snapshot.dead_letter_ids(lane).ok()?.last()?.end - 1),
};
pub const LATE_ROWS: Kind = Kind {
    count: |lane| lane.stages.late_rows_kept,
    open: |snapshot, lane, ids| Ok(Box::new(snapshot.set_aside_rows(lane, ids)?)),
    last_id: |_, _| None,
};

/// What is stored, and how many letters or late rows each lane has.
pub type Stored = (Snapshot, Vec<(String, u64)>);

/// `None` if the consumer has never run.
pub async fn read(
    folder: &DataFolder,
    consumer: &str,
    reported: &ConsumerStatus,
    count: fn(&LaneStatus) -> u64,
) -> Result<Option<Stored>, Failure> {
    let began = Instant::now();
    let reported: u64 = reported.targets.iter().map(count).sum();
    loop {
        let Some(snapshot) = blocking(|| folder.snapshot(consumer))? else { return Ok(None) };
        let counts = blocking(|| snapshot.status())?.with_stages_as().targets.into_iter();
        let counts: Vec<_> = counts.map(|lane| (lane.name.clone(), count(&lane))).collect();
        let stored: u64 = counts.iter().map(|(_, count)| count).sum();
        if stored >= reported || began.elapsed() > LONGEST_LAG {
            return Ok(Some((snapshot, counts)));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "DeadLetterSummary")]
pub struct Summary {
    /// Unique within its lane.
    pub id: u64,
    /// The target's name.
    lane: String,
    reason: String,
    column: Option<String>,
    byte_offset: Option<u64>,
    failed_at: String,
    received_at: String,
    seq: u64,
    message_id: Option<String>,
    size_bytes: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "DeadLetter")]
pub struct Whole {
    #[serde(flatten)]
    summary: Summary,
    published_at: Option<String>,
    headers: Vec<Entry>,
    properties: Vec<Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Option<String>>,
    /// In place of `key`, if that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<Option<String>>,
    /// In place of `body`, if that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Header")]
struct Entry {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    value: String,
}

impl Summary {
    pub fn of(lane: &str, letter: &DeadLetter) -> Self {
        let DeadLetter { id, failed_at, rejection, record, .. } = letter;
        Self {
            id: *id,
            lane: lane.to_owned(),
            reason: rejection.reason.clone(),
            column: rejection.column.clone(),
            byte_offset: rejection.byte_offset,
            failed_at: failed_at.to_string(),
            received_at: record.received_at.to_string(),
            seq: record.seq,
            message_id: record.message.id.clone(),
            size_bytes: record.message.body.as_ref().map(|body| body.len()),
        }
    }
}

impl Whole {
    /// With no more than `max_bytes` of the body.
    pub fn of(lane: &str, letter: &DeadLetter, max_bytes: usize) -> Self {
        let message = &letter.record.message;
        let entry = |Header { name, value, .. }: &Header| Entry {
            name: name.clone(),
            kind: value.type_name(),
            value: value.to_text().into_owned(),
        };
        let (key, key_base64) = text_or_base64(message.key.as_deref(), usize::MAX);
        let (body, body_base64) = text_or_base64(message.body.as_deref(), max_bytes);
        Self {
            summary: Summary::of(lane, letter),
            published_at: message.published_at.map(|time| time.to_string()),
            headers: message.headers.iter().map(entry).collect(),
            properties: message.properties.iter().map(entry).collect(),
            key,
            key_base64,
            body,
            body_base64,
        }
    }
}

fn text_or_base64(bytes: Option<&[u8]>, max: usize) -> (Option<Option<String>>, Option<String>) {
    let Some(bytes) = bytes else { return (Some(None), None) };
    match std::str::from_utf8(bytes) {
        Ok(text) => (Some(Some(text[..text.floor_char_boundary(max)].to_owned())), None),
        Err(_) => (None, Some(BASE64_STANDARD.encode(&bytes[..bytes.len().min(max)]))),
    }
}
