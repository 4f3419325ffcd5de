//! An event's `source`: its table, and its place in the database's log.

use std::sync::Arc;

use forebay_core::Message;
use serde::{Deserialize, Serialize};

use super::Operation;
use crate::envelope::topic_of;
use crate::keyed::{Position, SourceKind, SourcePosition};
use crate::reader::{Kind, Read, Reader, Scalar, each_field};

/// A name that is not known is empty. It is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SourceTable {
    pub(crate) database: String,
    /// The database, where that has no schemas.
    pub(crate) schema: String,
    pub(crate) table: String,
    pub(crate) topic: String,
}

impl SourceTable {
    /// A tombstone has only its topic, `PREFIX.SCHEMA.TABLE`, or the name of its key's schema.
    pub(crate) fn of_tombstone(message: &Message, key_schema: Option<&str>) -> Self {
        let topic = topic_of(message);
        let name = topic.or_else(|| key_schema?.strip_suffix(".Key")).unwrap_or_default();
        let mut parts = name.rsplit('.').map(str::to_owned);
        let [table, schema] = [(); 2].map(|()| parts.next().unwrap_or_default());
        Self { database: String::new(), schema, table, topic: topic.unwrap_or_default().to_owned() }
    }

    pub(crate) fn full_name(&self) -> String {
        let mut parts = vec![&self.database[..], &self.schema];
        parts.dedup();
        parts.push(&self.table);
        parts.retain(|it| !it.is_empty());
        parts.join(".")
    }
}

#[derive(Default)]
pub(crate) struct Source {
    connector: String,
    name: String,
    db: String,
    schema: String,
    table: String,
    snapshot: String,
    sequence: String,
    file: String,
    numbers: Numbers,
    /// That of the last event, since the next tends to have the same.
    latest: Arc<SourceTable>,
}

#[derive(Default)]
struct Numbers {
    ts_ms: Option<i64>,
    ts_us: Option<i64>,
    lsn: Option<i64>,
    server_id: Option<i64>,
    pos: Option<i64>,
    row: Option<i64>,
}

/// Passes a value, and keeps it if it is text.
pub(super) fn read_text(reader: &mut impl Reader, out: &mut String) -> Read {
    out.clear();
    if reader.peek()? != Kind::Scalar {
        return reader.skip();
    }
    if let Scalar::Text(text) = reader.scalar()? {
        out.push_str(text);
    }
    Ok(())
}

fn read_number(reader: &mut impl Reader, out: &mut Option<i64>) -> Read {
    if reader.peek()? != Kind::Scalar {
        return reader.skip();
    }
    *out = match reader.scalar()? {
        Scalar::Int(number) => Some(number.into()),
        Scalar::Long(number) => Some(number),
        Scalar::Number(digits) => digits.parse().ok(),
        _ => None,
    };
    Ok(())
}

impl Source {
    pub(super) fn clear(&mut self) {
        let Self { connector, name, db, schema, table, snapshot, sequence, file, .. } = self;
        for text in [connector, name, db, schema, table, snapshot, sequence, file] {
            text.clear();
        }
        self.numbers = Numbers::default();
    }

    /// Passes a value, and says whether it is an object.
    pub(super) fn read(&mut self, reader: &mut impl Reader) -> Read<bool> {
        if reader.peek()? != Kind::Object {
            return reader.skip().map(|()| false);
        }
        each_field(reader, |reader| match reader.key()?.0 {
            "connector" => read_text(reader, &mut self.connector),
            "name" => read_text(reader, &mut self.name),
            "db" => read_text(reader, &mut self.db),
            "schema" => read_text(reader, &mut self.schema),
            "table" => read_text(reader, &mut self.table),
            "snapshot" => read_text(reader, &mut self.snapshot),
            "sequence" => read_text(reader, &mut self.sequence),
            "file" => read_text(reader, &mut self.file),
            "ts_ms" => read_number(reader, &mut self.numbers.ts_ms),
            "ts_us" => read_number(reader, &mut self.numbers.ts_us),
            "lsn" => read_number(reader, &mut self.numbers.lsn),
            "server_id" => read_number(reader, &mut self.numbers.server_id),
            "pos" => read_number(reader, &mut self.numbers.pos),
            "row" => read_number(reader, &mut self.numbers.row),
            _ => reader.skip(),
        })?;
        Ok(true)
    }

    pub(crate) fn is_postgres(&self) -> bool {
        self.connector == "postgresql" || self.connector.is_empty() && self.numbers.lsn.is_some()
    }

    pub(crate) fn changed_micros(&self) -> Option<i64> {
        self.numbers.ts_us.or_else(|| self.numbers.ts_ms?.checked_mul(1000))
    }

    pub(crate) fn table(&mut self, message: &Message) -> Arc<SourceTable> {
        let schema = if self.schema.is_empty() { &self.db } else { &self.schema };
        let own = [&self.db, schema, &self.table, topic_of(message).unwrap_or_default()];
        let SourceTable { database, schema, table, topic } = &*self.latest;
        if own != [database, schema, table, topic] {
            let [database, schema, table, topic] = own.map(str::to_owned);
            self.latest = Arc::new(SourceTable { database, schema, table, topic });
        }
        self.latest.clone()
    }

    /// `None` for other databases than Postgres, MySQL and MariaDB, and in an incremental snapshot.
    pub(crate) fn position(&self, operation: Operation) -> Option<SourcePosition> {
        if self.snapshot == "incremental" {
            return None;
        }
        let (numbers, kind) =
            if self.is_postgres() { self.in_wal()? } else { (self.in_binlog()?, SourceKind::Log) };
        let mut scope = crc32fast::Hasher::new();
        for name in [&self.connector, &self.name, &self.db] {
            scope.update(name.as_bytes());
            scope.update(&[0]);
        }
        // Each server numbers its own binlog.
        scope.update(&self.numbers.server_id.unwrap_or(0).to_be_bytes());
        Some(SourcePosition {
            kind: if operation == Operation::Snapshot { SourceKind::Snapshot } else { kind },
            scope: scope.finalize(),
            position: Position::new(numbers.map(u64::to_be_bytes).as_flattened())?,
            changed_micros: self.changed_micros().unwrap_or(0),
        })
    }

    /// `sequence` has the position of the commit before, and then the change's own. The first puts a
    /// long transaction after those that were committed while it ran.
    fn in_wal(&self) -> Option<([u64; 3], SourceKind)> {
        let number = |text: &str| text.trim_matches(['[', ']', '"', ' ']).parse::<u64>().ok();
        let sequence = self.sequence.split_once(',').map(|it| (number(it.0), number(it.1)));
        let (commit, lsn, kind) = match sequence {
            Some((Some(commit), Some(lsn))) => (commit, lsn, SourceKind::Log),
            Some((None, Some(lsn))) => (0, lsn, SourceKind::FirstInLog),
            _ => (0, self.numbers.lsn?.try_into().ok()?, SourceKind::Log),
        };
        Some(([commit.max(lsn), lsn, 0], kind))
    }

    fn in_binlog(&self) -> Option<[u64; 3]> {
        let file = self.file.rsplit_once('.')?.1.parse().ok()?;
        let Numbers { pos, row, .. } = self.numbers;
        Some([file, pos?.try_into().ok()?, row.unwrap_or(0).try_into().ok()?])
    }
}
