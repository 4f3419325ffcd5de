//! A table's metadata, as one reply of its catalog has it.

use std::collections::HashMap;
use std::sync::Arc;

use forebay_core::{Fault, Mark};
use iceberg::TableRequirement;
use iceberg::spec::{MAIN_BRANCH, SnapshotRef, SnapshotReference, TableMetadata};
use serde::Deserialize;

use super::replies::TableReply;
use super::schema::layout_of;
use crate::lake::format::{Layout, refusal};

/// With a stream, it names that stream's mark in a snapshot's summary. The table has the same
/// property, since snapshots expire. Both are a stored format.
pub(super) const MARK_PREFIX: &str = "forebay.mark.";
/// The table's property that has its source offsets. In a snapshot's summary it has only their
/// [checksum], since the catalog writes every summary again at each commit. A stored format too.
pub(super) const OFFSETS_KEY: &str = "forebay.offsets";

pub(super) fn checksum(offsets: &str) -> String {
    format!("{:08x}", crc32fast::hash(offsets.as_bytes()))
}

pub(super) struct State {
    pub(super) metadata: TableMetadata,
    pub(super) refs: HashMap<String, SnapshotReference>,
    pub(super) layout: Arc<Layout>,
}

/// What the library does not show, or fails on too late.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Head {
    format_version: u32,
    refs: Option<HashMap<String, SnapshotReference>>,
}

impl State {
    pub(super) fn of(reply: &TableReply, label: &str) -> Result<Self, Fault> {
        let unreadable =
            |error| Fault::halt(format!("cannot read the metadata of {label}: {error}"));
        let Head { format_version, refs } =
            serde_json::from_str(reply.metadata.get()).map_err(unreadable)?;
        if format_version != 2 {
            return Err(Fault::halt(format!(
                "{label} has `format-version` {format_version}, and Forebay writes only 2, so nothing \
                 was written; deliver to a table of that version"
            )));
        }
        let metadata: TableMetadata =
            serde_json::from_str(reply.metadata.get()).map_err(unreadable)?;
        let layout = layout_of(&metadata).map_err(|feature| refusal(label, &feature))?;
        Ok(Self { metadata, refs: refs.unwrap_or_default(), layout: Arc::new(layout) })
    }

    /// A snapshot, and then those before it for as far as they are kept without a gap.
    pub(super) fn history(&self, id: Option<i64>) -> impl Iterator<Item = &SnapshotRef> {
        let find = |id: Option<i64>| self.metadata.snapshot_by_id(id?);
        std::iter::successors(find(id), move |it| find(it.parent_snapshot_id()))
    }

    /// A rollback leaves the property as it is, so the snapshots have the last word.
    pub(super) fn mark(&self, stream: &str) -> Option<Mark> {
        let key = format!("{MARK_PREFIX}{stream}");
        let noted = |snapshot: &SnapshotRef| {
            Mark::parse(snapshot.summary().additional_properties.get(&key)?)
        };
        let history = || self.history(self.metadata.current_snapshot_id());
        history().find_map(noted).or_else(|| {
            let last = Mark::parse(self.metadata.properties().get(&key)?)?;
            let is_whole = history().last().is_none_or(|it| it.parent_snapshot_id().is_none());
            let is_undone = is_whole && self.metadata.snapshots().any(|it| noted(it) == Some(last));
            (!is_undone).then_some(last)
        })
    }

    /// `None` after a rollback, which leaves the property as it is.
    pub(super) fn offsets(&self) -> Option<&str> {
        let offsets = self.metadata.properties().get(OFFSETS_KEY)?;
        let sum = checksum(offsets);
        let has_them = |snapshot: &SnapshotRef| {
            snapshot.summary().additional_properties.get(OFFSETS_KEY).map(|it| *it == sum)
        };
        let history = || self.history(self.metadata.current_snapshot_id());
        let is_held = history().find_map(has_them).unwrap_or_else(|| {
            // Other programs wrote all that is left of its history, and the offsets must be older.
            history().last().is_some_and(|oldest| {
                let is_newer = |it: &&SnapshotRef| it.sequence_number() > oldest.sequence_number();
                let mut newer = self.metadata.snapshots().filter(is_newer);
                oldest.parent_snapshot_id().is_some() && newer.all(|it| has_them(it) != Some(true))
            })
        });
        is_held.then_some(offsets)
    }

    /// That it is the same table, and that its rows and schema are as they were.
    pub(super) fn requirements(&self) -> Vec<TableRequirement> {
        let metadata = &self.metadata;
        vec![
            TableRequirement::UuidMatch { uuid: metadata.uuid() },
            TableRequirement::RefSnapshotIdMatch {
                r#ref: MAIN_BRANCH.to_owned(),
                snapshot_id: metadata.current_snapshot_id(),
            },
            TableRequirement::CurrentSchemaIdMatch {
                current_schema_id: metadata.current_schema_id(),
            },
            TableRequirement::LastAssignedFieldIdMatch {
                last_assigned_field_id: metadata.last_column_id(),
            },
            TableRequirement::DefaultSpecIdMatch {
                default_spec_id: metadata.default_partition_spec_id(),
            },
        ]
    }
}
