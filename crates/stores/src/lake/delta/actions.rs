//! The lines of a commit.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use chrono::{DateTime, Datelike};
use delta_kernel::actions::deletion_vector::DeletionVectorDescriptor;
use delta_kernel::scan::state::Stats;
use forebay_core::{LaneId, Mark, SpoolId, Timestamp};
use iceberg::spec::{Datum, PrimitiveLiteral, PrimitiveType};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::schema::{Metadata, Protocol};
use super::vectors::to_json;
use crate::cell::DAY_MICROS;
use crate::lake::columns::Column;
use crate::lake::deletes::Deletes;
use crate::lake::format::{DataFile, Layout, NewFile};
use crate::lake::partition::Partition;

/// In a commit's information, the checksum of the commit before. It is a stored format.
const EARLIER_CHECKSUM: &str = "forebayFollows";
/// The key in `commitInfo` that has the table's source offsets, and the transaction whose number is
/// the version of the last such commit. Both are a stored format.
const OFFSETS: &str = "forebayOffsets";
pub(super) const OFFSETS_TRANSACTION: &str = "forebay.offsets";

pub(super) fn now_ms() -> i64 {
    Timestamp::now().as_micros() / 1000
}

pub(super) fn lines(actions: impl IntoIterator<Item = Value>) -> Bytes {
    actions.into_iter().flat_map(|it| format!("{it}\n").into_bytes()).collect()
}

pub(super) fn commit_info(
    operation: &str,
    is_append: bool,
    earlier_checksum: Option<u32>,
) -> Value {
    json!({"commitInfo": {
        "timestamp": now_ms(),
        "operation": operation,
        "operationParameters": if is_append { json!({"mode": "Append"}) } else { json!({}) },
        "isBlindAppend": is_append,
        "engineInfo": concat!("Forebay/", env!("CARGO_PKG_VERSION")),
        EARLIER_CHECKSUM: earlier_checksum,
    }})
}

/// `commit_info` must be the first of the actions.
pub(super) fn add_offsets(actions: &mut Vec<Value>, offsets: &str, version: u64) {
    actions[0]["commitInfo"][OFFSETS] = offsets.into();
    let id = OFFSETS_TRANSACTION;
    actions.push(json!({"txn": {"appId": id, "version": version, "lastUpdated": now_ms()}}));
}

pub(super) fn creation(layout: &Layout) -> Bytes {
    lines([
        commit_info("CREATE TABLE", false, None),
        json!({"protocol": Protocol::OLDEST.for_layout(layout)}),
        json!({"metaData": Metadata::new(layout, now_ms())}),
    ])
}

/// A transaction holds one number, so a mark takes three. The last is the version of its commit.
/// They are a stored format.
pub(super) fn transaction_ids(stream: &str) -> [String; 4] {
    ["", ".next_seq", ".tag", ".commit"].map(|part| format!("forebay.{stream}{part}"))
}

pub(super) fn transactions(stream: &str, mark: Mark, version: u64) -> impl Iterator<Item = Value> {
    let numbers = [mark.batch, mark.next_seq, mark.tag.into(), version];
    let action =
        |(id, number)| json!({"txn": {"appId": id, "version": number, "lastUpdated": now_ms()}});
    transaction_ids(stream).into_iter().zip(numbers).map(action)
}

/// The mark in the numbers of [`transaction_ids`], and the version of its commit.
pub(super) fn mark_of(
    stream: &str,
    [batch, next_seq, tag, version]: [Option<i64>; 4],
) -> Option<(Mark, u64)> {
    let (spool, lane) = stream.split_at_checked(16)?;
    let (spool, lane) = (
        SpoolId(u64::from_str_radix(spool, 16).ok()?),
        LaneId(u32::from_str_radix(lane, 16).ok()?),
    );
    Some((
        Mark { spool, lane, batch: batch? as u64, next_seq: next_seq? as u64, tag: tag? as u32 },
        version? as u64,
    ))
}

/// The names by which the log knows the partitions' columns.
fn partition_keys(layout: &Layout) -> impl Iterator<Item = &String> {
    let columns = layout
        .partitioning
        .fields
        .iter()
        .map(|it| Column::at(&layout.columns, it.column.as_slice()));
    columns.map(|it| &it.expect("a partition has its column").stored_name)
}

fn partition_values(file: &DataFile, layout: &Layout) -> Map<String, Value> {
    let text = |value: &Option<PrimitiveLiteral>| match value {
        Some(PrimitiveLiteral::String(text)) => text.clone().into(),
        _ => Value::Null,
    };
    partition_keys(layout).cloned().zip(file.partition.values.iter().map(text)).collect()
}

fn partition_of(layout: &Layout, value_of: impl Fn(&str) -> Option<String>) -> Partition {
    let value =
        |key: &String| value_of(key).filter(|it| !it.is_empty()).map(PrimitiveLiteral::String);
    Partition { spec_id: 0, values: partition_keys(layout).map(value).collect() }
}

/// The log has each path as a URL.
pub(super) fn name_of(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

fn stats_of(new: &NewFile) -> String {
    let mut stats =
        json!({"numRecords": new.file.rows, "minValues": {}, "maxValues": {}, "nullCount": {}});
    for column in &new.statistics {
        let mut set = |kind: &str, value: Value| {
            *column.path.iter().fold(&mut stats[kind], |it, name| &mut it[name]) = value
        };
        column.nulls.into_iter().for_each(|it| set("nullCount", it.into()));
        // Spark takes NaN for the greatest number, and Parquet leaves it out.
        let bounds = column.bounds.as_ref().filter(|it| {
            !matches!(it[0].data_type(), PrimitiveType::Float | PrimitiveType::Double)
                || column.nans == Some(0)
        });
        if let Some([Some(least), Some(most)]) = bounds.map(|it| it.each_ref().map(bound)) {
            set("minValues", least);
            set("maxValues", most);
        }
    }
    stats.to_string()
}

/// `None` where a reader might take it for another value.
fn bound(datum: &Datum) -> Option<Value> {
    const EXACT_DIGITS: u32 = 15;
    let time = |micros, pattern| {
        let time =
            DateTime::from_timestamp_micros(micros).filter(|it| (1..=9999).contains(&it.year()))?;
        Some(time.format(pattern).to_string().into())
    };
    let value = match (datum.data_type(), datum.literal()) {
        (PrimitiveType::Date, PrimitiveLiteral::Int(days)) => {
            time(i64::from(*days).checked_mul(DAY_MICROS)?, "%F")?
        }
        (PrimitiveType::Timestamptz, PrimitiveLiteral::Long(micros)) => {
            time(*micros, "%FT%T%.6fZ")?
        }
        (PrimitiveType::Timestamp, PrimitiveLiteral::Long(micros)) => time(*micros, "%FT%T%.6f")?,
        (PrimitiveType::Decimal { scale, .. }, PrimitiveLiteral::Int128(unscaled)) => {
            let (mut digits, mut scale) = (*unscaled, *scale);
            while scale > 0 && digits % 10 == 0 {
                (digits, scale) = (digits / 10, scale - 1);
            }
            let number = format!("{digits}e-{scale}").parse::<f64>().ok();
            number.filter(|_| digits.unsigned_abs() < 10_u128.pow(EXACT_DIGITS))?.into()
        }
        (_, PrimitiveLiteral::Int(value)) => (*value).into(),
        (_, PrimitiveLiteral::Long(value)) => (*value).into(),
        (_, PrimitiveLiteral::Float(value)) => f64::from(value.0).into(),
        (_, PrimitiveLiteral::Double(value)) => value.0.into(),
        (_, PrimitiveLiteral::String(text)) => text.clone().into(),
        _ => Value::Null,
    };
    (!value.is_null()).then_some(value)
}

/// A file that the table has, with what it takes to remove it or to add it again.
#[derive(Clone)]
pub(super) struct LiveFile {
    pub(super) file: DataFile,
    /// As the log spells it.
    pub(super) path: String,
    /// Kept only for a keyed table.
    pub(super) stats: Option<String>,
}

impl LiveFile {
    pub(super) fn of(new: &NewFile) -> Self {
        Self { file: new.file.clone(), path: new.file.name.clone(), stats: Some(stats_of(new)) }
    }

    /// Its statistics then count rows that are gone.
    pub(super) fn with_vector(mut self, vector: DeletionVectorDescriptor, rows: u64) -> Self {
        let stats = self.stats.and_then(|it| serde_json::from_str::<Map<_, _>>(&it).ok());
        let mut stats = stats.unwrap_or_default();
        stats.extend([("numRecords".into(), rows.into()), ("tightBounds".into(), false.into())]);
        (self.file.rows, self.file.deletes) = (rows, Some(Deletes::Vector(Arc::new(vector))));
        Self { stats: Some(Value::from(stats).to_string()), ..self }
    }

    pub(super) fn add(&self, layout: &Layout, changes_data: bool) -> Value {
        let mut action = self.action(layout, changes_data);
        action["modificationTime"] = now_ms().into();
        action["stats"] = self.stats.as_deref().into();
        json!({"add": action})
    }

    pub(super) fn remove(&self, layout: &Layout, changes_data: bool) -> Value {
        let mut action = self.action(layout, changes_data);
        action["deletionTimestamp"] = now_ms().into();
        action["extendedFileMetadata"] = true.into();
        json!({"remove": action})
    }

    fn action(&self, layout: &Layout, changes_data: bool) -> Value {
        let mut action = json!({
            "path": self.path,
            "partitionValues": partition_values(&self.file, layout),
            "size": self.file.size_bytes,
            "dataChange": changes_data,
        });
        if let Some(Deletes::Vector(vector)) = &self.file.deletes {
            action["deletionVector"] = to_json(vector);
        }
        action
    }
}

/// What we read of a line of another writer's commit.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Action {
    pub(super) add: Option<Add>,
    pub(super) remove: Option<Remove>,
    pub(super) txn: Option<Transaction>,
    pub(super) commit_info: Option<Value>,
    pub(super) meta_data: Option<Value>,
    pub(super) protocol: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Add {
    pub(super) path: String,
    pub(super) size: u64,
    #[serde(default)]
    pub(super) partition_values: HashMap<String, Option<String>>,
    pub(super) stats: Option<String>,
    pub(super) deletion_vector: Option<DeletionVectorDescriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Remove {
    pub(super) path: String,
    pub(super) deletion_timestamp: Option<i64>,
    pub(super) deletion_vector: Option<DeletionVectorDescriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Transaction {
    pub(super) app_id: String,
}

impl Action {
    pub(super) fn offsets(&self) -> Option<&str> {
        self.commit_info.as_ref()?[OFFSETS].as_str()
    }

    /// `None` for a commit that we cannot read.
    pub(super) fn all_in(commit: &[u8]) -> Option<Vec<Self>> {
        serde_json::Deserializer::from_slice(commit).into_iter().collect::<Result<_, _>>().ok()
    }

    pub(super) fn is_restore(&self) -> bool {
        self.commit_info.as_ref().is_some_and(|it| it["operation"] == "RESTORE")
    }

    pub(super) fn earlier_checksum(&self) -> Option<u32> {
        self.commit_info.as_ref()?[EARLIER_CHECKSUM].as_u64()?.try_into().ok()
    }

    /// A file with its count of deleted rows, and 1 if it is added or -1 if it is removed.
    pub(super) fn file_change(&self) -> Option<((String, i64), i64)> {
        let added = self.add.as_ref().map(|it| (&it.path, &it.deletion_vector, 1));
        let removed = self.remove.as_ref().map(|it| (&it.path, &it.deletion_vector, -1));
        let (path, vector, change) = added.or(removed)?;
        Some(((name_of(path), vector.as_ref().map_or(0, |it| it.cardinality)), change))
    }

    /// The version that a `RESTORE` went back to, unless it named a time.
    pub(super) fn restored_version(&self) -> Option<u64> {
        let version = &self.commit_info.as_ref().filter(|_| self.is_restore())?["operationParameters"]
            ["version"];
        version.as_u64().or_else(|| version.as_str()?.parse().ok())
    }
}

impl Add {
    pub(super) fn into_live(self, layout: &Layout) -> LiveFile {
        let stats = self.stats.as_deref().and_then(|it| serde_json::from_str::<Stats>(it).ok());
        let file = DataFile {
            name: name_of(&self.path),
            size_bytes: self.size,
            rows: stats.map_or(0, |it| it.num_records),
            partition: partition_of(layout, |key| self.partition_values.get(key)?.clone()),
            deletes: self.deletion_vector.map(|it| Deletes::Vector(Arc::new(it))),
        };
        LiveFile { file, path: self.path, stats: self.stats.filter(|_| layout.key.is_some()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lake::names::stream_of;

    #[test]
    fn a_mark_keeps_its_golden_transactions() {
        let mark =
            Mark { spool: SpoolId(0xAB), lane: LaneId(1), batch: 7, next_seq: 90, tag: u32::MAX };
        let stream = stream_of(mark.spool, mark.lane);
        let written: Vec<_> = transactions(&stream, mark, 12).map(|it| it["txn"].clone()).collect();
        assert_eq!(written[1]["appId"], "forebay.00000000000000ab00000001.next_seq");
        let numbers = std::array::from_fn(|it| written[it]["version"].as_i64());
        assert_eq!(mark_of(&stream, numbers), Some((mark, 12)));
    }
}
