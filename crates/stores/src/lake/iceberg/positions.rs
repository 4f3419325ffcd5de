//! Files of position deletes. Each of ours is for one data file, so that readers and compaction
//! need open no other.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Int64Array, RecordBatch, StringArray};
use arrow_schema::SchemaRef;
use forebay_core::Fault;
use forebay_rows::types::Type;
use iceberg::metadata_columns::{
    RESERVED_FIELD_ID_DELETE_FILE_PATH as PATH_ID, RESERVED_FIELD_ID_DELETE_FILE_POS as POSITION_ID,
};
use iceberg::spec::{DataContentType, Datum};
use roaring::RoaringBitmap;

use super::manifests::{LiveFile, Manifests};
use super::storage::name_in;
use crate::lake::columns::Column;
use crate::lake::conform::Naming;
use crate::lake::deletes::{Deletes, Deletion, PositionFile};
use crate::lake::format::{DataFile, View};
use crate::lake::names::FileNames;
use crate::lake::reader::{FileReader, Selection, damaged};
use crate::parquet_file::ParquetFile;

/// A data file that has this many gets one in their place.
const FILES_TO_REPLACE: usize = 4;
const ROWS_A_WRITE: usize = 8192;

fn columns() -> ([Column; 2], SchemaRef) {
    let columns = [("file_path", Type::String, PATH_ID), ("pos", Type::BigInt, POSITION_ID)].map(
        |(name, kind, id)| Column { id: Some(id), is_required: true, ..Column::of(name, &kind) },
    );
    let schema = Naming::Files.schema(&columns);
    (columns, schema)
}

/// Each data file, with the deletes that may be for it.
pub(super) fn with_deletes<'a>(
    data: impl Iterator<Item = &'a LiveFile>,
    deletes: impl Iterator<Item = &'a LiveFile>,
) -> Vec<DataFile> {
    let (mut of_file, mut of_partition, mut of_all) =
        (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new(), Vec::new());
    for it in deletes {
        match &it.only_for {
            Some(name) => of_file.entry(name).or_default().push(it),
            None if it.file.partition.values.iter().all(Option::is_none) => of_all.push(it),
            None => of_partition.entry(&it.file.partition).or_default().push(it),
        }
    }
    let with_own = |LiveFile { file, sequence_number, .. }: &LiveFile| {
        let groups = [of_file.get(&file.name), of_partition.get(&file.partition), Some(&of_all)];
        let mut positions = Vec::new();
        for it in groups.into_iter().flatten().flatten() {
            let DataFile { name, size_bytes, rows, .. } = &it.file;
            if it.content == DataContentType::EqualityDeletes {
                if it.sequence_number > *sequence_number {
                    return DataFile { deletes: Some(Deletes::Equality), ..file.clone() };
                }
            } else if it.sequence_number >= *sequence_number {
                let (name, is_shared) = (name.clone(), it.only_for.is_none());
                positions.push(PositionFile {
                    name,
                    size_bytes: *size_bytes,
                    rows: *rows,
                    is_shared,
                });
            }
        }
        positions.sort_by(|a, b| a.name.cmp(&b.name));
        let deletes = (!positions.is_empty()).then_some(Deletes::Positions(positions));
        DataFile { deletes, ..file.clone() }
    };
    data.map(with_own).collect()
}

/// By the name of each data file.
pub(in crate::lake) async fn read_positions(
    view: &View,
    name: &str,
) -> Result<HashMap<String, RoaringBitmap>, Fault> {
    let ((columns, schema), mut found) = (columns(), HashMap::<_, RoaringBitmap>::new());
    let part = Selection { columns: Some(&columns), rows: None };
    let mut reader = FileReader::open(view, name, part).await?;
    while let Some(rows) = reader.next_chunk().await? {
        let rows = Naming::Files.conform(&rows, (&columns, &schema))?;
        let paths = rows.column(0).as_string::<i32>().iter().flatten();
        let pairs: Vec<_> =
            paths.zip(rows.column(1).as_primitive::<Int64Type>().values()).collect();
        for run in pairs.chunk_by(|a, b| a.0 == b.0) {
            let own = found.entry(name_in(&view.location, run[0].0)).or_default();
            for (_, position) in run {
                own.insert(u32::try_from(**position).map_err(|it| damaged(name, it))?);
            }
        }
    }
    Ok(found)
}

/// Those that a deletion's new file replaces.
pub(super) fn replaced_by(deletion: &Deletion) -> Vec<&PositionFile> {
    let own: Vec<_> = deletion.file.own_position_files().collect();
    if own.len() >= FILES_TO_REPLACE { own } else { Vec::new() }
}

/// `path` is the data file's, as its manifest spells it.
pub(super) async fn write_positions(
    manifests: &Manifests,
    names: &FileNames,
    (deletion, path): (&Deletion, &str),
) -> Result<iceberg::spec::DataFile, Fault> {
    let positions = if replaced_by(deletion).is_empty() { &deletion.new } else { &deletion.all };
    let (name, schema) = (format!("data/{}", names.next("deletes.parquet")), columns().1);
    let mut file = ParquetFile::new(manifests.folder.create(&name).await?, schema.clone(), None)?;
    let mut rest = positions.iter().map(i64::from);
    while rest.len() > 0 {
        let numbers = Int64Array::from_iter_values(rest.by_ref().take(ROWS_A_WRITE));
        let paths = StringArray::new_repeated(path, numbers.len());
        let rows = RecordBatch::try_new(schema.clone(), vec![Arc::new(paths), Arc::new(numbers)]);
        file.write(&rows.expect("columns match their schema"), None).await?;
    }
    let ((_, size_bytes), partition) = (file.finish().await?, deletion.file.partition.clone());
    let own = DataFile { name, size_bytes, rows: positions.len(), partition, deletes: None };
    // Older readers find the data file by these bounds.
    let bounds = HashMap::from([(PATH_ID, Datum::string(path))]);
    let mut entry = manifests.entry_of(&own);
    entry.content(DataContentType::PositionDeletes).referenced_data_file(Some(path.to_owned()));
    Ok(entry.lower_bounds(bounds.clone()).upper_bounds(bounds).build().expect("it is complete"))
}
