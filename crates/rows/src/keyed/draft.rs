//! What is known of a row's change before its columns are final.

use std::sync::Arc;

use forebay_core::{Record, SpoolId, Timestamp, Value};

use super::{BrokerPosition, Op, SourcePosition, SpoolPosition, Version};
use crate::debezium::{Operation, SourceTable};
use crate::envelope::number;

/// Where a RabbitMQ stream has a message.
const STREAM_OFFSET: &str = "x-stream-offset";

/// What shaping has found out about one message.
#[derive(Default)]
pub(crate) struct Facts {
    /// This and the next three are Debezium's.
    pub(crate) operation: Option<Operation>,
    pub(crate) changed_micros: Option<i64>,
    pub(crate) table: Option<Arc<SourceTable>>,
    pub(crate) source: Option<SourcePosition>,
    /// The columns that `key = "auto"` stands for.
    pub(crate) key: Option<Arc<[String]>>,
    /// The columns that its upsert leaves as they are.
    pub(crate) unchanged: Vec<String>,
    pub(crate) is_tombstone: bool,
    /// Whether it changes a row that the source had already.
    pub(crate) replaces: bool,
}

#[derive(Clone)]
pub(crate) struct Draft {
    pub(crate) op: Op,
    pub(crate) version: Version,
    pub(super) key: Option<Arc<[String]>>,
    pub(super) unchanged: Vec<String>,
    /// Whether its sender could have given it a value in the `version` column.
    pub(super) needs_version: bool,
}

impl Draft {
    pub(crate) fn upsert(spool: SpoolId, seq: u64, received_at: Timestamp) -> Self {
        let (scope, received_micros) = (spool.0 as u32, received_at.as_micros());
        let spool = SpoolPosition { scope, seq, received_micros };
        let version = Version { source: None, broker: None, spool };
        Self { op: Op::Upsert, version, key: None, unchanged: Vec::new(), needs_version: true }
    }

    /// The same message's row with this operation.
    pub(crate) fn with(&self, op: Op, facts: &Facts) -> Self {
        let is_upsert = op == Op::Upsert;
        Self {
            op,
            version: Version { source: facts.source, ..self.version },
            key: facts.key.clone(),
            unchanged: if is_upsert { facts.unchanged.clone() } else { Vec::new() },
            needs_version: is_upsert || !(facts.is_tombstone || facts.operation.is_some()),
        }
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
    let scope = crc32fast::hash(scope.as_bytes()) ^ record.incarnation;
    Some(BrokerPosition { scope, offset, published_micros })
}
