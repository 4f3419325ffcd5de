//! How far a reader is from the end of a RabbitMQ stream.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_core::Lag;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::stream_cursor::{Inspect, Start};

/// Finding the end takes two connections.
const LOOK_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct StreamLag<S> {
    stream: S,
    /// The offset after the last message that the reader has handed over.
    next_offset: Arc<Mutex<Option<u64>>>,
    /// When it last looked, and the stream's first offset and length.
    seen: Option<(Instant, u64, u64)>,
}

impl<S: Inspect + Send + 'static> StreamLag<S> {
    pub fn boxed(stream: S, next_offset: Arc<Mutex<Option<u64>>>) -> Box<dyn Lag> {
        Box::new(Self { stream, next_offset, seen: None })
    }
}

#[async_trait]
impl<S: Inspect + Send> Lag for StreamLag<S> {
    async fn measure(&mut self) -> Option<u64> {
        if self.seen.is_none_or(|(at, ..)| at.elapsed() >= LOOK_EVERY) {
            let length = self.stream.length().await.ok()?;
            let first = match self.seen {
                Some((_, first, known)) if known == length => first,
                _ if length <= 1 => 0,
                _ => self.stream.offset_from(Start::First).await.ok()??,
            };
            self.seen = Some((Instant::now(), first, length));
        }
        let (_, first, length) = self.seen?;
        Some((first + length).saturating_sub(self.next_offset.lock().unwrap_or(first)))
    }
}
