//! Writes the manifests of one change, and says what the catalog must do to commit it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use forebay_core::{Fault, Timestamp};
use iceberg::TableUpdate;
use iceberg::spec::{
    MAIN_BRANCH, ManifestContentType, ManifestEntry, ManifestFile, ManifestWriter, Operation,
    SchemaRef, Snapshot, SnapshotReference, SnapshotRetention, Summary,
};

use super::manifests::{LiveFile, Manifests};
use super::schema::{properties, schema_of};
use super::state::{MARK_PREFIX, State};
use crate::lake::format::{Change, DataFile};
use crate::lake::names::FileNames;

/// A manifest with fewer entries is worth merging.
const SMALL_ENTRIES: u32 = 250;
/// An append merges them once there are so many, and a rewrite always.
const MANIFESTS_TO_MERGE: usize = 48;

pub(super) struct Commit<'a> {
    pub(super) state: &'a State,
    pub(super) manifests: &'a Manifests,
    /// It has every current manifest if the change removes files.
    pub(super) live: &'a HashMap<String, Vec<LiveFile>>,
    pub(super) stream: &'a str,
    pub(super) now: Timestamp,
    pub(super) change: &'a Change<'a>,
}

/// A new snapshot's manifests, with the path of their list.
type List = (String, Vec<ManifestFile>);

impl Commit<'_> {
    pub(super) async fn prepare(
        &self,
        current: Vec<ManifestFile>,
    ) -> Result<(Vec<TableUpdate>, Option<List>), Fault> {
        let (metadata, change, mut updates) = (&self.state.metadata, self.change, Vec::new());
        let (mut schema, mut changed) = (metadata.current_schema().clone(), HashMap::new());
        if let Some(layout) = change.new_layout {
            changed = properties(Some(change.base), layout);
            if layout.columns != change.base.columns {
                let id = metadata.schemas_iter().map(|it| it.schema_id()).max().unwrap_or(0) + 1;
                let new = schema_of(&layout.columns, id, schema.identifier_field_ids().collect())?;
                // -1 stands for the schema that the same commit has added.
                updates.extend([
                    TableUpdate::AddSchema { schema: new.clone() },
                    TableUpdate::SetCurrentSchema { schema_id: -1 },
                ]);
                schema = Arc::new(new);
            }
        }
        changed.extend(change.mark.map(|it| (self.mark_key(), it.to_string())));
        if !changed.is_empty() {
            updates.push(TableUpdate::SetProperties { updates: changed });
        }
        if change.added.is_empty() && change.removed.is_empty() {
            return Ok((updates, None));
        }
        let id = (uuid::Uuid::new_v4().as_u64_pair().0 >> 1) as i64;
        let (parent_id, sequence_number) =
            (metadata.current_snapshot_id(), metadata.next_sequence_number());
        let manifests = self.write_manifests(id, &schema, current).await?;
        let list = self
            .manifests
            .write_list((change.names, id), (parent_id, sequence_number), manifests)
            .await?;
        let snapshot = Snapshot::builder()
            .with_snapshot_id(id)
            .with_parent_snapshot_id(parent_id)
            .with_sequence_number(sequence_number)
            .with_timestamp_ms((self.now.as_micros() / 1000).max(metadata.last_updated_ms()))
            .with_manifest_list(&list.0)
            .with_summary(self.summary())
            .with_schema_id(schema.schema_id())
            .build();
        let retention = self.state.refs.get(MAIN_BRANCH).map(|it| it.retention.clone());
        let reference = SnapshotReference::new(
            id,
            retention.unwrap_or(SnapshotRetention::branch(None, None, None)),
        );
        updates.extend([
            TableUpdate::AddSnapshot { snapshot },
            TableUpdate::SetSnapshotRef { ref_name: MAIN_BRANCH.to_owned(), reference },
        ]);
        Ok((updates, Some(list)))
    }

    fn mark_key(&self) -> String {
        format!("{MARK_PREFIX}{}", self.stream)
    }

    /// One new manifest for each partition spec takes the new files, and the entries of the
    /// manifests that lose a file or are merged.
    async fn write_manifests(
        &self,
        id: i64,
        schema: &SchemaRef,
        mut current: Vec<ManifestFile>,
    ) -> Result<Vec<ManifestFile>, Fault> {
        let Change { added, removed, names, .. } = *self.change;
        let removed: HashSet<_> = removed.iter().map(|it| &it.name).collect();
        current.retain(|it| it.has_added_files() || it.has_existing_files());
        let is_small = |it: &ManifestFile| {
            let entries = it.added_files_count.unwrap_or(0) + it.existing_files_count.unwrap_or(0);
            let is_current = it.partition_spec_id == self.state.layout.partitioning.spec_id;
            is_current && entries < SMALL_ENTRIES && FileNames::parse(&it.manifest_path).is_some()
        };
        let merges = !removed.is_empty()
            || current.iter().filter(|it| is_small(it)).count() >= MANIFESTS_TO_MERGE;
        let loses_file = |it: &ManifestFile| {
            !removed.is_empty()
                && self.live[&it.manifest_path].iter().any(|it| removed.contains(&it.file.name))
        };
        let (replaced, mut kept): (Vec<_>, Vec<_>) = current.into_iter().partition(|it| {
            it.content == ManifestContentType::Data && ((merges && is_small(it)) || loses_file(it))
        });
        let mut by_spec: BTreeMap<i32, Vec<ManifestEntry>> =
            added.iter().map(|it| (it.file.partition.spec_id, Vec::new())).collect();
        for manifest in &replaced {
            by_spec
                .entry(manifest.partition_spec_id)
                .or_default()
                .extend(self.manifests.entries(manifest).await?);
        }
        for (spec_id, entries) in by_spec {
            let spec = self.state.metadata.partition_spec_by_id(spec_id);
            let spec = spec.ok_or_else(|| {
                Fault::halt(format!("the table has lost its partition spec {spec_id}"))
            })?;
            let fill = |writer: &mut ManifestWriter| {
                for new in added.iter().filter(|it| it.file.partition.spec_id == spec_id) {
                    // -1 has it inherit the snapshot's.
                    writer.add_file(self.manifests.data_file(new), -1)?;
                }
                entries.into_iter().try_for_each(|entry| {
                    let is_removed = removed.contains(&self.manifests.name_of(entry.file_path()));
                    let (added_in, number) =
                        (entry.snapshot_id.unwrap_or(id), entry.sequence_number.unwrap_or(0));
                    match is_removed {
                        true => writer.add_delete_file(
                            entry.data_file,
                            number,
                            entry.file_sequence_number,
                        ),
                        false => writer.add_existing_file(
                            entry.data_file,
                            added_in,
                            number,
                            entry.file_sequence_number,
                        ),
                    }
                })
            };
            kept.insert(0, self.manifests.write((names, id), (schema, spec), fill).await?);
        }
        Ok(kept)
    }

    fn summary(&self) -> Summary {
        let Change { added, removed, mark, .. } = *self.change;
        let sums = |files: &mut dyn Iterator<Item = &DataFile>| {
            files.fold([0; 3], |[count, rows, bytes], it| {
                [count + 1, rows + it.rows, bytes + it.size_bytes]
            })
        };
        let (plus, minus) = (sums(&mut added.iter().map(|it| &it.file)), sums(&mut removed.iter()));
        let parent =
            self.state.metadata.current_snapshot().map(|it| &it.summary().additional_properties);
        let total = |key: &str| parent.map_or(Some(0), |it| it.get(key)?.parse::<u64>().ok());
        let mut numbers = Vec::new();
        let measures =
            [("data-files", "deleted"), ("records", "deleted"), ("files-size", "removed")];
        for (((measure, verb), plus), minus) in measures.into_iter().zip(plus).zip(minus) {
            let key = format!("total-{measure}");
            let now = total(&key).map(|it| (it + plus).saturating_sub(minus));
            numbers.extend([
                (format!("added-{measure}"), Some(plus)),
                (format!("{verb}-{measure}"), (minus > 0).then_some(minus)),
                (key, now),
            ]);
        }
        numbers.extend(
            ["total-delete-files", "total-position-deletes", "total-equality-deletes"]
                .map(|key| (key.to_owned(), total(key))),
        );
        let mut all: HashMap<_, _> =
            numbers.into_iter().filter_map(|(key, it)| Some((key, it?.to_string()))).collect();
        all.extend(
            mark.or_else(|| self.state.mark(self.stream))
                .map(|it| (self.mark_key(), it.to_string())),
        );
        Summary {
            operation: if mark.is_some() { Operation::Append } else { Operation::Replace },
            additional_properties: all,
        }
    }
}
