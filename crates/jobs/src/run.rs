//! A run and its tasks, as the ledger stores them. Times are epoch milliseconds.

use forebay_core::redact::CUT;
use forebay_core::{Header, Message, Timestamp, Value};
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::Request;

/// How much of a request's attributes is kept to be echoed.
const MAX_ECHOED_BYTES: usize = 8 << 10;

pub(crate) fn now_ms() -> i64 {
    Timestamp::now().as_micros().div_euclid(1000)
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: String,
    pub request: Request,
    /// Started by `job run`: no switch holds it back, and it has no result message.
    pub is_manual: bool,
    pub request_message_id: Option<String>,
    pub enqueued_ms: i64,
    pub started_ms: Option<i64>,
    pub ending: Option<Ending>,
    /// The request's attributes and correlation id: name, type and text.
    pub(crate) attributes: Vec<(String, String, String)>,
    pub(crate) correlation_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

/// Why Forebay itself has started a run. `cursor` names the schedule or the target in the ledger.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Schedule {
        cursor: String,
    },
    /// `through` is all that had landed when it was queued.
    Commit {
        cursor: String,
        through: Landed,
    },
}

/// What a target has taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landed {
    pub messages: u64,
    pub rows: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Starter {
    Request,
    Hand,
    Schedule,
    Commit,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// `None` is success.
    pub error: Option<String>,
    pub ended_ms: i64,
    pub row_count: u64,
    pub tasks: Vec<Task>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub kind: TaskKind,
    pub job: String,
    pub component: String,
    /// The component of the requested job that this task is part of.
    pub outer_component: String,
    pub succeeded: bool,
    pub row_count: u64,
    pub started_ms: i64,
    pub ended_ms: i64,
    pub message: String,
    /// The value of `for_each` that it ran for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// From 1, for a component that has `retry`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
    /// Whether its `row_count` means something even when it is 0.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub counts_rows: bool,
    #[serde(skip)]
    pub is_running: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    Validate,
    Execute,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema, IntoStaticStr,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE", const_into_str)]
pub enum RunState {
    Queued,
    Running,
    Success,
    Failed,
}

impl RunState {
    pub fn of_outcome(succeeded: bool) -> Self {
        if succeeded { Self::Success } else { Self::Failed }
    }
}

impl Ending {
    /// A failure with no task.
    pub(crate) fn failure(why: impl Into<String>) -> Self {
        Self { error: Some(why.into()), ended_ms: now_ms(), row_count: 0, tasks: Vec::new() }
    }
}

impl Run {
    pub(crate) fn manual(id: String, request: Request) -> Self {
        Self {
            id,
            request,
            is_manual: true,
            request_message_id: None,
            enqueued_ms: now_ms(),
            started_ms: None,
            ending: None,
            attributes: Vec::new(),
            correlation_id: None,
            origin: None,
        }
    }

    pub(crate) fn automatic(id: String, request: Request, origin: Origin) -> Self {
        Self { is_manual: false, origin: Some(origin), ..Self::manual(id, request) }
    }

    pub fn starter(&self) -> Starter {
        match self.origin {
            Some(Origin::Schedule { .. }) => Starter::Schedule,
            Some(Origin::Commit { .. }) => Starter::Commit,
            None if self.is_manual => Starter::Hand,
            None => Starter::Request,
        }
    }

    pub(crate) fn cursor(&self) -> Option<&str> {
        let (Origin::Schedule { cursor } | Origin::Commit { cursor, .. }) = self.origin.as_ref()?;
        Some(cursor)
    }

    pub(crate) fn requested(
        id: String,
        request: Request,
        message: &Message,
        at: Timestamp,
    ) -> Self {
        let mut room = MAX_ECHOED_BYTES;
        let attributes = message.headers.iter().filter_map(|Header { name, value, .. }| {
            room = room.checked_sub(16 + name.len() + value.size_bytes())?;
            Some((name.clone(), value.type_name().to_owned(), value.to_text().into_owned()))
        });
        let short = |text: &String| text.len() <= 255;
        Self {
            is_manual: false,
            request_message_id: message.id.clone().filter(short),
            enqueued_ms: message.published_at.unwrap_or(at).as_micros().div_euclid(1000),
            attributes: attributes.collect(),
            correlation_id: message
                .property("correlation_id")
                .map(Value::to_text)
                .map(Into::into)
                .filter(short),
            ..Self::manual(id, request)
        }
    }

    pub fn state(&self) -> RunState {
        match (&self.ending, self.started_ms) {
            (Some(ending), _) => RunState::of_outcome(ending.error.is_none()),
            (None, Some(_)) => RunState::Running,
            (None, None) => RunState::Queued,
        }
    }

    /// About what it takes in memory.
    pub(crate) fn size_bytes(&self) -> usize {
        let attributes = self.attributes.iter().map(|(name, _, text)| 96 + name.len() + text.len());
        let tasks = self.ending.iter().flat_map(|it| &it.tasks).map(|it| 256 + it.message.len());
        640 + self.request.size_bytes() + attributes.chain(tasks).sum::<usize>()
    }
}

/// The end of the text, where an error usually is, within `max_bytes` and cut at a character.
pub(crate) fn tail(text: &str, max_bytes: usize) -> String {
    match max_bytes.checked_sub(CUT.len()) {
        _ if text.len() <= max_bytes => text.to_owned(),
        Some(kept) => format!("{CUT}{}", &text[text.ceil_char_boundary(text.len() - kept)..]),
        None => String::new(),
    }
}
