//! The columns that come from an event's envelope. Reading the event leaves each in a property of
//! its message.

use forebay_core::{Header, Message, Timestamp, Value};

use crate::keyed::Facts;
use crate::reader::Scalar;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fact {
    Op,
    ChangedAt,
    Database,
    Schema,
    Table,
}

impl Fact {
    pub(crate) const ALL: [Self; 5] =
        [Self::Op, Self::ChangedAt, Self::Database, Self::Schema, Self::Table];

    pub(crate) fn column(self) -> &'static str {
        &self.property()["debezium".len()..]
    }

    fn property(self) -> &'static str {
        match self {
            Self::Op => "debezium_op",
            Self::ChangedAt => "debezium_changed_at",
            Self::Database => "debezium_database",
            Self::Schema => "debezium_schema",
            Self::Table => "debezium_table",
        }
    }

    /// Whether it is a part of the source table's name.
    pub(crate) fn names_table(self) -> bool {
        !matches!(self, Self::Op | Self::ChangedAt)
    }

    pub(crate) fn store(self, facts: &Facts, message: &mut Message) {
        let table = facts.table.as_deref();
        let name = |it: &String| (!it.is_empty()).then(|| Value::Text(it.clone()));
        let value = match self {
            Self::Op => facts.operation.map(|it| it.into_str().into()),
            Self::ChangedAt => {
                facts.changed_micros.map(Timestamp::from_micros).map(Value::Timestamp)
            }
            Self::Database => table.and_then(|it| name(&it.database)),
            Self::Schema => table.and_then(|it| name(&it.schema)),
            Self::Table => table.and_then(|it| name(&it.table)),
        };
        message.properties.retain(|it| it.name != self.property());
        message.properties.extend(value.map(|it| Header::new(self.property(), it)));
    }

    pub(crate) fn of(self, message: &Message) -> Scalar<'_> {
        match message.property(self.property()) {
            Some(Value::Text(text)) => Scalar::Text(text),
            Some(Value::Timestamp(time)) => Scalar::Timestamp(time.as_micros()),
            _ => Scalar::Null,
        }
    }
}
