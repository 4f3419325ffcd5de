//! What is known of a row's change before its columns are final.

use forebay_core::{Record, SpoolId, Timestamp, Value};

use super::{BrokerPosition, Op, SpoolPosition, Version};
use crate::envelope::number;

/// Where a RabbitMQ stream has a message.
const STREAM_OFFSET: &str = "x-stream-offset";

#[derive(Clone)]
pub(crate) struct Draft {
    pub(crate) op: Op,
    pub(crate) version: Version,
}

impl Draft {
    pub(crate) fn upsert(spool: SpoolId, seq: u64, received_at: Timestamp) -> Self {
        let (scope, received_micros) = (spool.0 as u32, received_at.as_micros());
        let spool = SpoolPosition { scope, seq, received_micros };
        Self { op: Op::Upsert, version: Version { source: None, broker: None, spool } }
    }
}

/// The place of a message that still has all its headers, in Kafka or in the stream at `source`.
pub(crate) fn broker_position(record: &Record, source: &str) -> Option<BrokerPosition> {
    let message = &record.message;
    let (scope, offset) = match number(message, "partition").and(number(message, "offset")) {
        // Kafka's id is `TOPIC:PARTITION:OFFSET`.
        Some(offset) => (message.id.as_deref()?.rsplit_once(':')?.0, offset.try_into().ok()?),
        None => match *message.property(STREAM_OFFSET).or_else(|| message.header(STREAM_OFFSET))? {
            Value::I64(offset) => (source, offset.try_into().ok()?),
            Value::U64(offset) => (source, offset),
            _ => return None,
        },
    };
    // With no time at all, a stream that was made anew would pass for a replay.
    let published_micros = message.published_at.unwrap_or(record.received_at).as_micros();
    Some(BrokerPosition { scope: crc32fast::hash(scope.as_bytes()), offset, published_micros })
}
