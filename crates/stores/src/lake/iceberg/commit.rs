//! Writes the manifests of one change, and says what the catalog must do to commit it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use forebay_core::{Fault, Timestamp};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::TableUpdate;
use iceberg::spec::{
    DataFile, MAIN_BRANCH, ManifestContentType, ManifestEntry, ManifestFile, ManifestWriter,
    Operation, SchemaRef, Snapshot, SnapshotReference, SnapshotRetention, Summary,
};

use super::manifests::{LiveFile, Manifests};
use super::positions::{replaced_by, write_positions};
use super::schema::{properties, schema_of};
use super::state::{MARK_PREFIX, OFFSETS_KEY, State, checksum};
use crate::lake::format::Change;
use crate::lake::names::FileNames;

/// A manifest with fewer entries is worth merging.
const SMALL_ENTRIES: u32 = 250;
/// An append merges them once there are so many, and a rewrite always.
const MANIFESTS_TO_MERGE: usize = 48;
const CONCURRENT_WRITES: usize = 8;

pub(super) struct Commit<'a> {
    pub(super) state: &'a State,
    pub(super) manifests: &'a Manifests,
    /// It has every current manifest unless the change only appends.
    pub(super) live: &'a HashMap<String, Vec<LiveFile>>,
    pub(super) stream: &'a str,
    pub(super) now: Timestamp,
    pub(super) change: &'a Change<'a>,
    /// Set if they change.
    pub(super) offsets: Option<&'a str>,
}

/// A new snapshot's manifests, with the path of their list.
type List = (String, Vec<ManifestFile>);

/// What a change does to the data files, or to the files of deletes.
struct Files<'a> {
    content: ManifestContentType,
    /// Each with the id of its partition spec.
    added: Vec<(i32, DataFile)>,
    /// By name, each with its rows and bytes.
    removed: HashMap<&'a String, [u64; 2]>,
}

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
        changed.extend(self.offsets.map(|it| (OFFSETS_KEY.to_owned(), it.to_owned())));
        if !changed.is_empty() {
            updates.push(TableUpdate::SetProperties { updates: changed });
        }
        // A batch with no file has a snapshot too, since only that fences off other writers.
        if change.added.is_empty() && change.removed.is_empty() && change.mark.is_none() {
            return Ok((updates, None));
        }
        let id = (uuid::Uuid::new_v4().as_u64_pair().0 >> 1) as i64;
        let (parent_id, sequence_number) =
            (metadata.current_snapshot_id(), metadata.next_sequence_number());
        let (files, mut manifests) = ([self.data_files(), self.delete_files().await?], current);
        let summary = self.summary(&files);
        for files in files {
            manifests = self.write_manifests((id, &schema), files, manifests).await?;
        }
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
            .with_summary(summary)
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

    fn data_files(&self) -> Files<'_> {
        let Change { added, removed, .. } = *self.change;
        let added =
            added.iter().map(|it| (it.file.partition.spec_id, self.manifests.data_file(it)));
        Files {
            content: ManifestContentType::Data,
            added: added.collect(),
            removed: removed.iter().map(|it| (&it.name, [it.rows, it.size_bytes])).collect(),
        }
    }

    /// Writes the new ones.
    async fn delete_files(&self) -> Result<Files<'_>, Fault> {
        let Change { removed, deleted, names, .. } = *self.change;
        let live = self.live.values().flatten();
        let odd_paths: HashMap<_, _> =
            live.filter_map(|it| Some((&it.file.name, it.odd_path.clone()?))).collect();
        let write = |place: usize| {
            let (deletion, file) = (&deleted[place], &deleted[place].file);
            let odd_path = odd_paths.get(&file.name).cloned();
            let path = odd_path.unwrap_or_else(|| self.manifests.path_of(&file.name));
            async move {
                let written = write_positions(self.manifests, names, (deletion, &path)).await?;
                Ok::<_, Fault>((file.partition.spec_id, written))
            }
        };
        let writes = stream::iter(0..deleted.len()).map(write).buffered(CONCURRENT_WRITES);
        let added = writes.try_collect().await?;
        let needless = removed.iter().flat_map(|it| it.own_position_files());
        let removed = needless.chain(deleted.iter().flat_map(replaced_by));
        let removed = removed.map(|it| (&it.name, [it.rows, it.size_bytes])).collect();
        Ok(Files { content: ManifestContentType::Deletes, added, removed })
    }

    /// One new manifest for each partition spec takes the new files, and the entries of the
    /// manifests that lose a file or are merged.
    async fn write_manifests(
        &self,
        (id, schema): (i64, &SchemaRef),
        Files { content, added, removed }: Files<'_>,
        mut current: Vec<ManifestFile>,
    ) -> Result<Vec<ManifestFile>, Fault> {
        current.retain(|it| it.has_added_files() || it.has_existing_files());
        let is_small = |it: &ManifestFile| {
            let entries = it.added_files_count.unwrap_or(0) + it.existing_files_count.unwrap_or(0);
            let is_current = it.partition_spec_id == self.state.layout.partitioning.spec_id;
            is_current && entries < SMALL_ENTRIES && FileNames::parse(&it.manifest_path).is_some()
        };
        let merges = !removed.is_empty()
            || current.iter().filter(|it| it.content == content && is_small(it)).count()
                >= MANIFESTS_TO_MERGE;
        let loses_file = |it: &ManifestFile| {
            !removed.is_empty()
                && self.live[&it.manifest_path].iter().any(|it| removed.contains_key(&it.file.name))
        };
        let (replaced, mut kept): (Vec<_>, Vec<_>) = current
            .into_iter()
            .partition(|it| it.content == content && ((merges && is_small(it)) || loses_file(it)));
        let mut by_spec: BTreeMap<i32, Vec<ManifestEntry>> =
            added.iter().map(|it| (it.0, Vec::new())).collect();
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
                for (_, new) in added.iter().filter(|it| it.0 == spec_id) {
                    // -1 has it inherit the snapshot's.
                    writer.add_file(new.clone(), -1)?;
                }
                entries.into_iter().try_for_each(|entry| {
                    let is_removed =
                        removed.contains_key(&self.manifests.name_of(entry.file_path()));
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
            let names = (self.change.names, id);
            kept.insert(0, self.manifests.write(names, (schema, spec), content, fill).await?);
        }
        Ok(kept)
    }

    fn summary(&self, [data, deletes]: &[Files<'_>; 2]) -> Summary {
        // The count, rows and bytes of the files that are added, and of those that are removed.
        let sums = |files: &Files<'_>| {
            let add = |[count, rows, bytes]: [u64; 3], it: [u64; 2]| {
                [count + 1, rows + it[0], bytes + it[1]]
            };
            let added =
                files.added.iter().map(|it| [it.1.record_count(), it.1.file_size_in_bytes()]);
            [added.fold([0; 3], add), files.removed.values().copied().fold([0; 3], add)]
        };
        let (data, deletes) = (sums(data), sums(deletes));
        let parent =
            self.state.metadata.current_snapshot().map(|it| &it.summary().additional_properties);
        let total = |key: &str| parent.map_or(Some(0), |it| it.get(key)?.parse::<u64>().ok());
        let mut numbers = Vec::new();
        let measures = [
            ("data-files", "deleted", data.map(|it| it[0])),
            ("records", "deleted", data.map(|it| it[1])),
            ("files-size", "removed", [0, 1].map(|side| data[side][2] + deletes[side][2])),
            ("delete-files", "removed", deletes.map(|it| it[0])),
            ("position-deletes", "removed", deletes.map(|it| it[1])),
            ("equality-deletes", "removed", [0, 0]),
        ];
        for (measure, verb, [plus, minus]) in measures {
            let key = format!("total-{measure}");
            let now = total(&key).map(|it| (it + plus).saturating_sub(minus));
            numbers.extend([
                (format!("added-{measure}"), (plus > 0).then_some(plus)),
                (format!("{verb}-{measure}"), (minus > 0).then_some(minus)),
                (key, now),
            ]);
        }
        let mut all: HashMap<_, _> =
            numbers.into_iter().filter_map(|(key, it)| Some((key, it?.to_string()))).collect();
        let mark = self.change.mark.or_else(|| self.state.mark(self.stream));
        all.extend(mark.map(|it| (self.mark_key(), it.to_string())));
        let offsets = self.offsets.or_else(|| self.state.offsets());
        all.extend(offsets.map(|it| (OFFSETS_KEY.to_owned(), checksum(it))));
        let operation = match self.change {
            change if change.mark.is_none() => Operation::Replace,
            change if change.is_append() => Operation::Append,
            change if change.added.is_empty() => Operation::Delete,
            _ => Operation::Overwrite,
        };
        Summary { operation, additional_properties: all }
    }
}
