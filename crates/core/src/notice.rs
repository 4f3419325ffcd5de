//! What an operator should know, and that stops nothing. A notice is logged when it is raised,
//! and status shows it for as long as it holds. Like a fault, it may not hold a secret.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::Timestamp;

/// How long status shows something that happened once, so that it outlasts a holiday.
const EVENT_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// Keys may come from outside, such as a sender's address.
const MAX_NOTICES: usize = 50;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Notice {
    /// What kind of thing it is about, for scripts.
    pub kind: String,
    pub message: String,
    /// When it was first seen, if that is known.
    #[serde(with = "serde_with::As::<Option<crate::Rfc3339>>")]
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
}

impl Notice {
    pub fn new(kind: &str, message: impl Into<String>) -> Self {
        Self { kind: kind.to_owned(), message: message.into(), since: None }
    }
}

/// The notices of one source or one lane. Clones share them.
///
/// A key is `kind` or `kind:subject`, and names at most one notice. Notices outlast a restart, so
/// whoever raises one must also clear it on finding that all is well.
#[derive(Clone, derive_more::Debug)]
#[debug("{:?}", self.list())]
pub struct Notices(Arc<NoticeList>, Option<Arc<str>>);

struct NoticeList {
    consumer: Option<String>,
    lane: Option<String>,
    clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    changed: Arc<Notify>,
    entries: Mutex<StoredNotices>,
}

pub(crate) type StoredNotices = BTreeMap<String, Entry>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    message: String,
    since: Timestamp,
    /// Only an event has an end.
    until: Option<Timestamp>,
    /// Not stored, so that each run logs the notices that still hold.
    #[serde(skip)]
    is_logged: bool,
}

impl Entry {
    pub(crate) fn is_event(&self) -> bool {
        self.until.is_some()
    }
}

impl Default for Notices {
    fn default() -> Self {
        Self::new(None, None, Arc::new(Timestamp::now), Arc::default(), StoredNotices::new())
    }
}

impl Notices {
    pub(crate) fn new(
        consumer: Option<String>,
        lane: Option<String>,
        clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
        changed: Arc<Notify>,
        stored: StoredNotices,
    ) -> Self {
        Self(
            Arc::new(NoticeList { consumer, lane, clock, changed, entries: Mutex::new(stored) }),
            None,
        )
    }

    /// The same notices, for a part of a target. Its events name it.
    pub(crate) fn about(&self, part: &str) -> Self {
        Self(self.0.clone(), Some(part.into()))
    }

    /// Shows a condition until it is [cleared](Self::clear), or the consumer's settings change.
    pub fn raise(&self, key: &str, message: impl Into<String>) {
        self.put(key, message.into(), None);
    }

    /// Shows something that happened, such as a gap that was skipped, for a week.
    pub fn record(&self, key: &str, message: impl Into<String>) {
        let (message, lifetime) = (message.into(), Some(EVENT_LIFETIME));
        match &self.1 {
            Some(part) => {
                self.put(&format!("{key}:{part}"), format!("in {part}, {message}"), lifetime)
            }
            None => self.put(key, message, lifetime),
        }
    }

    pub fn clear(&self, key: &str) {
        if self.0.entries.lock().remove(key).is_some() {
            self.0.changed.notify_waiters();
        }
    }

    /// Raises the condition if there is a message, and clears it if there is none.
    pub fn set(&self, key: &str, message: Option<String>) {
        match message {
            Some(message) => self.raise(key, message),
            None => self.clear(key),
        }
    }

    /// Makes these the conditions of `kind`, each under its subject, and clears the rest.
    pub fn set_all(&self, kind: &str, messages: BTreeMap<String, String>) {
        let prefix = format!("{kind}:");
        let is_over = |key: &&String| {
            key.strip_prefix(&prefix).is_some_and(|subject| !messages.contains_key(subject))
        };
        self.stored().keys().filter(is_over).for_each(|key| self.clear(key));
        for (subject, message) in &messages {
            self.raise(&format!("{prefix}{subject}"), message);
        }
    }

    pub fn list(&self) -> Vec<Notice> {
        current(&self.0.entries.lock(), (self.0.clock)())
    }

    pub(crate) fn stored(&self) -> StoredNotices {
        self.0.entries.lock().clone()
    }

    fn put(&self, key: &str, message: String, lifetime: Option<Duration>) {
        let (list, now) = (&self.0, (self.0.clock)());
        let mut entries = list.entries.lock();
        entries.retain(|_, entry| entry.until.is_none_or(|until| until > now));
        let earlier = entries.get(key);
        if earlier.is_some_and(|earlier| earlier.message == message && earlier.is_logged) {
            return;
        }
        tracing::warn!(consumer = list.consumer, lane = list.lane, "{message}");
        let since = earlier.map_or(now, |earlier| earlier.since);
        let until = lifetime.map(|lifetime| now.saturating_add(lifetime));
        entries.insert(key.to_owned(), Entry { message, since, until, is_logged: true });
        if entries.len() > MAX_NOTICES {
            let oldest = entries.iter().min_by_key(|(_, it)| (!it.is_event(), it.since));
            let oldest = oldest.map(|(key, _)| key.clone()).unwrap_or_default();
            entries.remove(&oldest);
        }
        drop(entries);
        list.changed.notify_waiters();
    }
}

pub(crate) fn current(stored: &StoredNotices, now: Timestamp) -> Vec<Notice> {
    let holds = stored.iter().filter(|(_, entry)| entry.until.is_none_or(|until| until > now));
    let kind = |key: &'_ str| key.split(':').next().unwrap_or_default().to_owned();
    holds
        .map(|(key, it)| Notice {
            kind: kind(key),
            message: it.message.clone(),
            since: Some(it.since),
        })
        .collect()
}
