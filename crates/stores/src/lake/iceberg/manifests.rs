//! Reads and writes a table's manifests and their lists.

use std::collections::HashMap;
use std::sync::Arc;

use forebay_core::{Cause, Fault, blocking};
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::io::FileIO;
use iceberg::metadata_columns::RESERVED_FIELD_ID_DELETE_FILE_PATH;
use iceberg::spec::{
    DataContentType, DataFileBuilder, DataFileFormat, Datum, FormatVersion, Literal, Manifest,
    ManifestContentType, ManifestEntry, ManifestFile, ManifestList, ManifestListWriter,
    ManifestWriter, ManifestWriterBuilder, PartitionSpec, PrimitiveLiteral, SchemaRef, Snapshot,
};

use super::schema::invalid;
use super::storage::name_in;
use crate::Folder;
use crate::lake::format::{DataFile, NewFile, refusal};
use crate::lake::names::{FileNames, base_name, is_inside};
use crate::lake::partition::Partition;
use crate::lake::statistics::ColumnStatistics;

const CONCURRENT_READS: usize = 8;

/// A file that a manifest names as live, without its statistics.
pub(super) struct LiveFile {
    pub(super) file: DataFile,
    pub(super) sequence_number: i64,
    pub(super) content: DataContentType,
    /// Its path, if that is not the table's location and its name.
    pub(super) odd_path: Option<String>,
    /// For a file of deletes, the only data file that it is for, if it says so.
    pub(super) only_for: Option<String>,
}

#[derive(Clone)]
pub(super) struct Manifests {
    pub(super) folder: Arc<dyn Folder>,
    /// The table's, with no slash at its end.
    pub(super) location: String,
}

impl Manifests {
    pub(super) fn name_of(&self, path: &str) -> String {
        name_in(&self.location, path)
    }

    pub(super) fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.location)
    }

    async fn read(&self, path: &str) -> Result<bytes::Bytes, Fault> {
        let name = self.name_of(path);
        if !is_inside(&name) {
            return Err(refusal(&self.location, "manifests outside its own folder"));
        }
        let content = self.folder.read(&name).await?.map(|it| it.0);
        content.ok_or_else(|| Fault::retry(format!("the table's manifest {path} is missing")))
    }

    pub(super) async fn list_of(&self, snapshot: &Snapshot) -> Result<Vec<ManifestFile>, Fault> {
        parse_list(&self.read(snapshot.manifest_list()).await?)
    }

    /// Its live entries, with what they inherit from it.
    pub(super) async fn entries(
        &self,
        manifest: &ManifestFile,
    ) -> Result<Vec<ManifestEntry>, Fault> {
        let content = self.read(&manifest.manifest_path).await?;
        let (entries, _) =
            blocking(|| Manifest::parse_avro(&content)).map_err(invalid)?.into_parts();
        let live = entries.into_iter().filter(|it| it.is_alive()).map(Arc::unwrap_or_clone);
        let inherited = live.map(|mut entry| {
            entry.snapshot_id.get_or_insert(manifest.added_snapshot_id);
            entry.sequence_number.get_or_insert(manifest.sequence_number);
            entry.file_sequence_number.get_or_insert(manifest.sequence_number);
            entry
        });
        Ok(inherited.collect())
    }

    /// By the path of each manifest.
    pub(super) async fn live_files(
        &self,
        manifests: Vec<&ManifestFile>,
    ) -> Result<HashMap<String, Vec<LiveFile>>, Fault> {
        let reads: Vec<_> = manifests.into_iter().map(|it| self.live_in(it)).collect();
        stream::iter(reads).buffer_unordered(CONCURRENT_READS).try_collect().await
    }

    async fn live_in(&self, manifest: &ManifestFile) -> Result<(String, Vec<LiveFile>), Fault> {
        let live = |entry: &ManifestEntry| {
            let values =
                entry.data_file.partition().iter().map(|it| it?.as_primitive_literal()).collect();
            let file = DataFile {
                name: self.name_of(entry.file_path()),
                size_bytes: entry.file_size_in_bytes(),
                rows: entry.record_count(),
                partition: Partition { spec_id: manifest.partition_spec_id, values },
                deletes: None,
            };
            LiveFile {
                sequence_number: entry.sequence_number.unwrap_or_default(),
                content: entry.content_type(),
                odd_path: Some(entry.file_path().to_owned())
                    .filter(|it| *it != self.path_of(&file.name)),
                only_for: only_for(&entry.data_file).map(|it| self.name_of(&it)),
                file,
            }
        };
        Ok((
            manifest.manifest_path.clone(),
            self.entries(manifest).await?.iter().map(live).collect(),
        ))
    }

    /// All but its content and statistics.
    pub(super) fn entry_of(&self, file: &DataFile) -> DataFileBuilder {
        let values = file.partition.values.iter().map(|it| it.clone().map(Literal::Primitive));
        let mut entry = DataFileBuilder::default();
        entry
            .file_path(self.path_of(&file.name))
            .file_format(DataFileFormat::Parquet)
            .partition(values.collect())
            .partition_spec_id(file.partition.spec_id)
            .record_count(file.rows)
            .file_size_in_bytes(file.size_bytes);
        entry
    }

    pub(super) fn data_file(
        &self,
        NewFile { file, statistics }: &NewFile,
    ) -> iceberg::spec::DataFile {
        fn by_id<T>(
            all: &[ColumnStatistics],
            value: impl Fn(&ColumnStatistics) -> Option<T>,
        ) -> HashMap<i32, T> {
            all.iter().filter_map(|it| it.id.zip(value(it))).collect()
        }
        let bounds =
            |side: usize| by_id::<Datum>(statistics, |it| Some(it.bounds.as_ref()?[side].clone()));
        self.entry_of(file)
            .content(DataContentType::Data)
            .column_sizes(by_id(statistics, |it| Some(it.size_bytes)))
            .value_counts(by_id(statistics, |_| Some(file.rows)))
            .null_value_counts(by_id(statistics, |it| it.nulls))
            .nan_value_counts(by_id(statistics, |it| it.nans))
            .lower_bounds(bounds(0))
            .upper_bounds(bounds(1))
            .build()
            .expect("it has all that is required")
    }

    /// The library writes to memory, and the folder stores that durably. Gives the path that it got.
    async fn store(&self, memory: &FileIO, path: &str) -> Result<(String, bytes::Bytes), Fault> {
        let content = memory.new_input(path).map_err(invalid)?.read().await.map_err(invalid)?;
        let Err(fault) = self.upload(path, &content).await else {
            return Ok((path.to_owned(), content));
        };
        // In `metadata`, a table bucket of SeaweedFS takes only the names that Java gives.
        let other = format!("{}/data/{}", self.location, base_name(path));
        if fault.cause == Some(Cause::Permissions) && self.upload(&other, &content).await.is_ok() {
            return Ok((other, content));
        }
        Err(fault)
    }

    async fn upload(&self, path: &str, content: &[u8]) -> Result<(), Fault> {
        let mut upload = self.folder.create(&self.name_of(path)).await?;
        upload.write(content.to_vec()).await?;
        upload.finish().await
    }

    fn next_path(&self, names: &FileNames) -> String {
        format!("{}/metadata/{}", self.location, names.next("avro"))
    }

    pub(super) async fn write(
        &self,
        (names, snapshot_id): (&FileNames, i64),
        (schema, spec): (&SchemaRef, &PartitionSpec),
        content: ManifestContentType,
        fill: impl FnOnce(&mut ManifestWriter) -> iceberg::Result<()>,
    ) -> Result<ManifestFile, Fault> {
        let (memory, path) = (FileIO::new_with_memory(), self.next_path(names));
        let output = memory.new_output(&path).map_err(invalid)?;
        let builder =
            ManifestWriterBuilder::new(output, Some(snapshot_id), schema.clone(), spec.clone());
        let mut writer = match content {
            ManifestContentType::Data => builder.build_v2_data(),
            ManifestContentType::Deletes => builder.build_v2_deletes(),
        };
        fill(&mut writer).map_err(invalid)?;
        let manifest = writer.write_manifest_file().await.map_err(invalid)?;
        let (manifest_path, _) = self.store(&memory, &path).await?;
        Ok(ManifestFile { manifest_path, ..manifest })
    }

    /// Gives its path, and the manifests with their sequence numbers.
    pub(super) async fn write_list(
        &self,
        (names, snapshot_id): (&FileNames, i64),
        (parent_id, sequence_number): (Option<i64>, i64),
        manifests: Vec<ManifestFile>,
    ) -> Result<(String, Vec<ManifestFile>), Fault> {
        let (memory, path) = (FileIO::new_with_memory(), self.next_path(names));
        let output = memory.new_output(&path).map_err(invalid)?.writer().await.map_err(invalid)?;
        let mut writer = ManifestListWriter::v2(output, snapshot_id, parent_id, sequence_number);
        writer.add_manifests(manifests.into_iter()).map_err(invalid)?;
        writer.close().await.map_err(invalid)?;
        let (path, written) = self.store(&memory, &path).await?;
        Ok((path, parse_list(&written)?))
    }
}

/// The path of the one data file that a file of positions is for.
fn only_for(file: &iceberg::spec::DataFile) -> Option<String> {
    let [least, most] = [file.lower_bounds(), file.upper_bounds()]
        .map(|it| it.get(&RESERVED_FIELD_ID_DELETE_FILE_PATH).map(Datum::literal));
    match least {
        Some(PrimitiveLiteral::String(path)) if least == most => Some(path.clone()),
        _ => file.referenced_data_file(),
    }
}

fn parse_list(content: &[u8]) -> Result<Vec<ManifestFile>, Fault> {
    let list = ManifestList::parse_with_version(content, FormatVersion::V2).map_err(invalid)?;
    Ok(list.consume_entries().into_iter().collect())
}
