//! Warnings about what senders will keep on repeating.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const QUIET_TIME: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 1000;

#[derive(Default)]
pub(super) struct Complaints(Mutex<HashMap<String, Instant>>);

impl Complaints {
    /// Logs it, unless it was logged within the last minute.
    pub(super) fn warn(&self, complaint: String) {
        let mut recent = self.0.lock();
        recent.retain(|_, at| at.elapsed() < QUIET_TIME);
        if recent.len() < MAX_REMEMBERED && !recent.contains_key(&complaint) {
            tracing::warn!("{complaint}");
            recent.insert(complaint, Instant::now());
        }
    }
}

/// Text that may quote a sender, made short and of one line.
pub(super) fn tamed(text: &str) -> String {
    text.chars().take(300).map(|it| if it.is_control() { '\u{fffd}' } else { it }).collect()
}
