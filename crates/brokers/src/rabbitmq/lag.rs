//! How many messages are ready in a queue.

use std::sync::Arc;

use async_trait::async_trait;
use forebay_core::Lag;
use lapin::Channel;
use lapin::options::QueueDeclareOptions;
use lapin::types::{FieldTable, ShortString};

use super::session::Session;

pub(super) struct QueueLag {
    session: Arc<Session>,
    queue: ShortString,
    /// A refusal closes it, and the broker is then not asked again.
    channel: Option<Channel>,
    consumer_count: u32,
}

impl QueueLag {
    pub fn new(session: Arc<Session>, queue: ShortString) -> Self {
        Self { session, queue, channel: None, consumer_count: 0 }
    }
}

#[async_trait]
impl Lag for QueueLag {
    async fn measure(&mut self) -> Option<u64> {
        // The reply waits behind deliveries that are not being read, so it has no limit of its own.
        if self.channel.is_none() {
            self.channel = self.session.connection.create_channel().await.ok();
        }
        let (channel, passive) = (self.channel.as_ref()?, QueueDeclareOptions::default().passive());
        let queue =
            channel.queue_declare(self.queue.clone(), passive, FieldTable::default()).await.ok()?;
        self.consumer_count = queue.consumer_count();
        Some(queue.message_count().into())
    }

    fn is_shared(&self) -> bool {
        self.consumer_count > 1
    }
}
